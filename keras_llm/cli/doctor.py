"""`keras-llm doctor`."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_llm.cli.common import Backend, use_backend
from keras_llm.families.tiny import CONFIGS
from keras_llm.utils.fields import Config
from keras_llm.utils.units import show_bytes

if TYPE_CHECKING:
    from keras_llm.doctor.examination import Finding


def doctor(
    family: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Check only this one. Repeat for more.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a report to paste into an issue.")
    ] = False,
    backend: Backend = None,
) -> None:
    """Describe this machine, and check every family on its device. Exits with 1 on a fault."""
    started = time.monotonic()
    families = [Config({"family": name}).choice("family", CONFIGS) for name in family or CONFIGS]
    use_backend(backend)
    # The tiny models run once, so tuning is not worth its time. A GPU's code is optimised as usual.
    quick = "gpu_autotune" if shutil.which("nvidia-smi") else "backend_optimization"
    os.environ["XLA_FLAGS"] = f"--xla_{quick}_level=0 {os.environ.get('XLA_FLAGS', '')}"
    from keras_llm.doctor.examination import examine
    from keras_llm.doctor.machine import describe_machine

    out, machine = sys.stderr if as_json else sys.stdout, describe_machine()
    print(*_described(machine), "", sep="\n", file=out, flush=True)
    findings: list[Finding] = []
    for row in examine(families):
        findings += row
        print(*_lines(row), sep="\n", file=out, flush=True)
    faults = sum(not finding.passed for finding in findings)
    seconds = round(time.monotonic() - started)
    if faults:
        verdict = f"{faults} of {len(findings)} checks failed. Please report what --json prints."
    else:
        verdict = f"All {len(findings)} checks passed, in {seconds} s."
    print(f"\n{verdict}", file=out)
    if as_json:
        checks = [finding.as_json() for finding in findings]
        report = {"passed": not faults, "seconds": seconds, **machine, "checks": checks}
        print(json.dumps(report, indent=1))
    if faults:
        raise typer.Exit(1)


def _described(machine: dict[str, Any]) -> list[str]:
    device, cpu = machine["device"], machine["cpu"]
    free = f", {show_bytes(device['free_bytes'])} free" if device["free_bytes"] else ""
    return [
        f"Backend   {machine['backend']}, on {device['name']}{free}",
        f"Devices   {', '.join(machine['devices'])}",
        f"CPU       {cpu['name']}, {cpu['cores']} cores, {show_bytes(cpu['memory_bytes'])}, "
        f"{' '.join(cpu['features'])} ({machine['system']})",
        f"Versions  {', '.join(' '.join(pair) for pair in machine['versions'].items())}",
    ]


def _lines(row: list[Finding]) -> list[str]:
    def cell(finding: Finding) -> str:
        error = "" if finding.error is None else f" {finding.error:.0e}"
        return f"{finding.check}{error}{'' if finding.passed else ' FAILED'}"

    problems = [
        f"    {f.check}: {f.raised or f'{f.allowed:.0e} is allowed.'}" for f in row if not f.passed
    ]
    return [f"{row[0].family:<16}  {'   '.join(map(cell, row))}", *problems]
