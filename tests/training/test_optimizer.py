"""Muon takes the blocks' projections, and AdamW all else."""

import numpy as np
import pytest

import keras_llm
from helpers import assert_close, fresh_model, thorough

ROWS = [{"prompt": f"Say {n}.", "completion": f"The river rose {n * 37} feet."} for n in range(8)]
RUN = {"steps": 1, "batch_size": 8, "learning_rate": 0.01, "warmup_steps": 1, "verbose": False}
RUN |= {"validation_fraction": 0}


def changes(name, **options):
    model = fresh_model(name)
    before = {w.path: w.numpy() for w in model.weights}
    before = {path: array.copy() for path, array in before.items()}
    keras_llm.finetune(model, ROWS, **RUN, **options)
    return {w.path: w.numpy() - before[w.path] for w in model.weights}


@pytest.mark.slow
@pytest.mark.parametrize("name", [thorough("llama"), "qwen3_moe"])
def test_muon_leaves_the_head_and_routers_to_adamw_with_the_same_decay(name):
    adamw, muon = (changes(name, optimizer=kind, weight_decay=0.5) for kind in (None, "muon"))
    others = [path for path in adamw if not path.endswith("_proj/kernel")]
    assert any(path.startswith("lm_head") for path in others)
    for path in others:
        assert_close(muon[path], adamw[path], 1e-5)


@pytest.mark.slow
@pytest.mark.only_on("torch")
def test_muons_step_is_nearly_orthogonal():
    """Five Newton-Schulz steps leave singular values of 0.68 to 1.21, where they were not tiny."""
    found = changes("llama", optimizer="muon", weight_decay=0)
    kernels = [change for path, change in found.items() if path.endswith("_proj/kernel")]
    assert len(kernels) == 8
    for change in kernels:
        scale = 0.01 * 0.2 * np.sqrt(max(change.shape))  # Liu et al. 2025, for AdamW's RMS
        values = np.linalg.svd(change / scale, compute_uv=False)
        assert values[0] < 1.21 and np.median(values) > 0.68
