"""Which checks run, in what order, and what counts as a fault."""

import math
import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from keras_llm.backends import backend
from keras_llm.doctor.checks import EXACT, ROUNDED, TYPICAL, FamilyChecks

Checks = dict[str, tuple[Callable[[FamilyChecks], float], float]]
_CACHED: Checks = {
    "generation": (FamilyChecks.generation, EXACT),
    "quantized": (FamilyChecks.quantized, ROUNDED),
}
_ON_A_CPU: Checks = _CACHED | {"training": (FamilyChecks.loss, EXACT)}
_ELSEWHERE: Checks = {"logits": (FamilyChecks.logits, EXACT), **_CACHED}
_ELSEWHERE["training"] = FamilyChecks.training, EXACT
_NARROW: Checks = {
    "16-bit generation": (FamilyChecks.generation_16_bit, ROUNDED),
    "16-bit training": (FamilyChecks.training_16_bit, ROUNDED),
}


@dataclass(frozen=True)
class Finding:
    family: str
    check: str
    error: float | None
    allowed: float
    raised: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.allowed

    def as_json(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if v is not None} | {"passed": self.passed}


def examine(families: Sequence[str]) -> Iterator[list[Finding]]:
    """The findings of each family in turn."""
    on_cpu = backend.device() == "cpu"

    def findings(name: str) -> list[Finding]:
        checks = _ON_A_CPU if on_cpu else _ELSEWHERE | (_NARROW if name in TYPICAL else {})
        patient = FamilyChecks(name)
        return [_run(patient, check, *how) for check, how in checks.items()]

    threads = min(os.cpu_count() or 1, 8) if backend.compiles_shapes else 1  # to compile in
    with (
        warnings.catch_warnings(action="ignore"),
        backend.exact_products(),  # where it is global, one thread must not end it for another
        ThreadPoolExecutor(threads) as pool,
    ):
        yield from pool.map(findings, families)


def _run(
    patient: FamilyChecks, check: str, measure: Callable[[FamilyChecks], float], allowed: float
) -> Finding:
    try:
        error = measure(patient)
        raised = None if math.isfinite(error) else "The result is not finite."
    except Exception as fault:  # the other checks still tell something
        where = traceback.extract_tb(fault.__traceback__)[-1]
        raised = f"{type(fault).__name__} in {where.name}: {fault}"[:600]
    return Finding(patient.name, check, None if raised else error, allowed, raised)
