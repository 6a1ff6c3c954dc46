"""The training loss, its gradients and its optimizer, against transformers and Torch's AdamW."""

import math

import numpy as np
import pytest
import torch

import keras_llm
from helpers import (
    KINDS,
    assert_close,
    checkpoint,
    copy_of,
    fresh_model,
    on_torch,
    random_ids,
)
from keras_llm.families.tiny import CONFIGS
from keras_llm.training import losses
from keras_llm.training.batches import Batches
from keras_llm.training.run import compiled_step
from stepping import Rows, losses_of, settings, sgd_step
from tiny import judge

BALANCED = (  # where transformers has the balancing loss
    "mixtral qwen2_moe qwen3_moe qwen3_5_moe qwen3_next qwen4_moe gpt_oss granitemoehybrid".split()
)
NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)


def rows_with_targets(*counts, seed=0):
    """Rows of unequal lengths, of which only the last tokens are learned."""
    rows = [random_ids(min(n + 4, 25), seed=seed + i) for i, n in enumerate(counts)]
    for row, count in zip(rows, counts, strict=True):
        row[: len(row) - count] = ~row[: len(row) - count]
    return rows


def their_loss(model, rows, **options):
    width = max(map(len, rows))
    marked = torch.tensor(
        np.array([np.pad(r, (0, width - len(r)), constant_values=-1) for r in rows])
    )
    # A row's last token is a target only: it is no input, so no expert is chosen for it.
    real = torch.tensor([[i < len(row) - 1 for i in range(width)] for row in rows])
    ids, labels = torch.maximum(marked, ~marked).long(), marked.masked_fill(marked < 0, -100).long()
    return model(input_ids=ids, attention_mask=real, labels=labels, use_cache=False, **options).loss


def assert_weights_equal(model, theirs, folder, tolerance):
    model.save_pretrained(folder)
    ours = judge(folder).state_dict()
    for name, expected in theirs.state_dict().items():
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("name", "remat"),
    [(name, False) if name in KINDS else on_torch(name, False) for name in CONFIGS]
    + [("gemma3n", True), on_torch("gemma4", True), on_torch("qwen4_moe", True)],
)
def test_loss_and_gradients(name, remat, tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 1000 if name.startswith(("g", "l")) else 10**6)
    folder = copy_of(name, tmp_path / "start", **NO_DROPOUT if name == "gpt2" else {})
    model, theirs = keras_llm.from_pretrained(folder), judge(folder)
    rows = rows_with_targets(20, 3, 1, 5)  # ours share rows, and theirs are padded
    balancing = 0.5 * (name in BALANCED)
    theirs.router_aux_loss_coef = theirs.config.router_aux_loss_coef = balancing
    expected = their_loss(theirs, rows).item()
    their_loss(theirs, rows, **{"output_router_logits": True} if balancing else {}).backward()
    torch.optim.SGD(theirs.parameters(), 1.0).step()
    assert sgd_step(model, rows, balancing, remat, batch_size=4) == pytest.approx(
        expected, abs=1e-4
    )
    assert_weights_equal(model, theirs, tmp_path / "end", 1e-4)


def test_micro_batches_of_2_20_and_0_targets_give_the_update_of_all(tmp_path):
    model, theirs, rows = (
        fresh_model("llama"),
        judge(checkpoint("llama")),
        rows_with_targets(2, 20, 0),
    )
    sgd_step(model, rows, batch_size=1, accumulation=3)
    their_loss(theirs, rows).backward()
    torch.optim.SGD(theirs.parameters(), 1.0).step()
    assert_weights_equal(model, theirs, tmp_path, 1e-5)


def fit(model, rows, chosen):
    batches = Batches(Rows(rows), None, chosen, model._decoder)
    return batches, losses_of(compiled_step(model, chosen), batches)


@pytest.mark.parametrize(("name", "accumulation"), [on_torch("llama", 1), ("qwen3", 2)])
def test_twenty_adamw_steps(name, accumulation, tmp_path):
    model, theirs = fresh_model(name), judge(checkpoint(name))
    chosen = settings(steps=20, warmup_steps=4, accumulation=accumulation)
    batches, curve = fit(model, rows := rows_with_targets(20, 3, 9, 14, 1, 7), chosen)

    groups = [
        {
            "params": [p for p in theirs.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer, expected = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step in range(1, 21):
        share = step / 4 if step < 4 else 0.55 + 0.45 * math.cos(math.pi * (step - 4) / 16)
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * share
        optimizer.zero_grad()
        (loss := their_loss(theirs, [rows[i] for i in batches._drawn(step - 1)])).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        expected.append(loss.item())
    assert expected[-1] < expected[0] - 0.5
    assert_close(curve, expected, 1e-3)


@pytest.mark.parametrize("dtype", [on_torch("mixed_bfloat16"), "mixed_float16"])
def test_mixed_precision_follows_float32(dtype):
    rows, chosen = rows_with_targets(20, 9), settings(steps=6)
    _, curve = fit(fresh_model("qwen2", dtype=dtype), rows, chosen)
    assert curve[0] == pytest.approx(their_loss(judge(checkpoint("qwen2")), rows).item(), abs=0.03)
    assert curve[-1] < curve[0] - 0.3


def test_a_recomputed_block_drops_the_same_units(tmp_path):
    folder = copy_of("mistral", tmp_path, attention_dropout=0.3, residual_dropout=0.3)
    rows, models = rows_with_targets(20, 9), [keras_llm.from_pretrained(folder) for _ in range(2)]
    kept, recomputed = (sgd_step(m, rows, remat=bool(i)) for i, m in enumerate(models))
    assert kept == pytest.approx(recomputed, abs=1e-5)
    assert kept != pytest.approx(their_loss(judge(folder), rows).item(), abs=1e-3)
    for a, b in zip(*(model.get_weights() for model in models), strict=True):
        assert_close(a, b, 1e-5)
