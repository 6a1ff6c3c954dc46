"""Random configs of every family against transformers. `make differential` runs 1,000."""

import json
import os
import random
import re
from importlib import import_module

import keras
import numpy as np
import pytest
import torch

import keras_llm
from helpers import (
    assert_close,
    copy_of,
    engine_of,
    log_softmax,
    logits_of,
    random_ids,
    scheduled,
    tensors_of,
)
from keras_llm.backends import backend
from keras_llm.families.tiny import CONFIGS
from random_configs import FITTED, choices_for, draw, fields_of
from stepping import sgd_step
from tiny import judge, judged_logits, write_checkpoint

NAMES = list(CONFIGS)
# Torch compiles nothing, so it takes a config of each family, and the others a few more.
USUAL = {"torch": range(len(NAMES)), "jax": (57, 65), "tensorflow": (58,)}
COUNT = int(os.environ.get("RANDOM_CONFIGS", len(NAMES) if "THOROUGH" in os.environ else 0))
SEEDS = range(COUNT) or USUAL[keras.config.backend()]


def theirs_alone(model, tokens):
    model(torch.tensor([[3]]), use_cache=False)  # a dynamic RoPE remembers the longest text
    return model(torch.tensor(tokens[None]).long(), use_cache=False).logits[0]


def theirs_by_steps(model, tokens, prompt, kind):
    """The logits at the prompt's end, and after each later token."""
    if kind is None:
        return theirs_alone(model, tokens)[prompt - 1 :]
    theirs_alone(model, tokens[:1])
    ids, logits, cache = torch.tensor(tokens[None]).long(), [], {}
    for part in (ids[:, :prompt], *ids[:, prompt:].split(1, dim=1)):
        output = model(part, use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if re.match("past_key|cache", name)}
        logits.append(output.logits[0, -1])
    return np.stack(logits)


def check_steps(model, theirs, rows, prompts):
    ropes = model._decoder.architecture.ropes_that_follow_length
    kind, steps = ropes[0].kind if ropes else None, len(rows[0]) - prompts[0]
    starts = [row[:length] for row, length in zip(rows, prompts, strict=True)]
    if kind == "longrope":  # the scheduler reads a text again when it crosses the length
        made = scheduled(model, starts, max_new_tokens=steps + 1, stop_token_ids=[])
        for start, (new, logprobs) in zip(starts, made, strict=True):
            texts = [np.array([*start, *new[:count]]) for count in range(len(new))]
            assert_close(
                logprobs, log_softmax([theirs_alone(theirs, t)[-1].numpy() for t in texts])
            )
        return
    expected = [theirs_by_steps(theirs, *each, kind) for each in zip(rows, prompts, strict=True)]
    cache, *logits = (engine := engine_of(model)).prefilled(starts)
    for tokens in np.stack([row[-steps:] for row in rows], axis=1):
        logits.append(engine.decode(cache, tokens))
    assert_close(np.stack(list(map(backend.to_numpy, logits)), axis=1), np.stack(expected))


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{NAMES[seed % len(NAMES)]}-{seed}")
@pytest.mark.further
def test_a_random_config(seed, tmp_path):
    config, rng = draw(NAMES[seed % len(NAMES)], seed), random.Random(seed)
    print(json.dumps(config))
    config |= {k: 0.0 for k in ("resid_pdrop", "embd_pdrop", "attn_pdrop") if "n_embd" in config}
    folder = write_checkpoint(tmp_path / "theirs", config, seed=seed, std=0.15)
    theirs = judge(folder)
    # As it was drawn, and not as transformers respells it.
    (folder / "config.json").write_text(json.dumps(config))
    model = keras_llm.from_pretrained(folder)
    assert model._decoder.config.unknown == ()
    assert keras_llm.inspect(folder).parameters == theirs.num_parameters()

    # Rows that may cross the switching lengths of 12, 16, 36 and 40 while they are decoded.
    prompts, steps = np.array([rng.choice([1, 10, 15]), rng.choice([34, 38, 70])]), 4
    ids, lengths = random_ids(2, prompts[1] + steps, seed=seed), prompts + steps
    rows = [row[:length] for row, length in zip(ids, lengths, strict=True)]
    with torch.no_grad():
        alone = [theirs_alone(theirs, row) for row in rows]
        check_steps(model, theirs, rows, prompts)

    assert_close(logits_of(model, ids[1:])[0], alone[1])
    pad = lengths[1] - lengths[0]
    mask = np.arange(lengths[1]) >= np.array([[pad], [0]])
    padded = {"token_ids": np.stack([np.roll(ids[0], pad), ids[1]]), "padding_mask": mask}
    assert_close(model.predict_on_batch(padded)[mask], np.concatenate(alone))

    model.save_pretrained(tmp_path / "ours")
    exported, original = (tensors_of(tmp_path / each) for each in ("ours", "theirs"))
    assert {k: v.tobytes() for k, v in exported.items()} == {
        k: v.tobytes() for k, v in original.items()
    }

    # With a rate of 1, the weights fall by their gradients.
    for row in rows:
        logits, targets = theirs_alone(theirs, row[:-1]), torch.tensor(row[1:]).long()
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        (loss / (lengths - 1).sum()).backward()
    torch.optim.SGD(theirs.parameters(), 1.0).step()
    sgd_step(model, rows, context=int(max(lengths)))
    model.save_pretrained(tmp_path / "ours")
    trained = judge(tmp_path / "ours").state_dict()
    for name, expected in theirs.state_dict().items():
        np.testing.assert_allclose(trained[name], expected, rtol=0, atol=1e-4, err_msg=name)


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("name", ["ministral3", "mistral4"])
def test_queries_grow_by_their_own_period_under_a_dynamic_rope(name, tmp_path):
    rope = CONFIGS[name]["rope_parameters"] | {"rope_type": "dynamic"}
    folder, ids = copy_of(name, tmp_path, rope_parameters=rope), random_ids(1, 40)
    assert_close(logits_of(keras_llm.from_pretrained(folder), ids), judged_logits(folder, ids))


# They are about training, tokens or files, or transformers' numbers do not depend on them.
UNVARIED = (
    r"_.*|.*(dropout|pdrop|_token_id)|model_type|use_cache|initializer_range|output_.*|summary_.*"
    r"|.*mtp.*|num_nextn_predict_layers|router_(aux_loss_coef|jitter_noise)|pretraining_tp"
    r"|time_step_(min|max|floor)|qk_head_dim|altup_coef_clip|reorder_and_upcast_attn|is_decoder"
    r"|use_mamba_kernels|num_logits_to_keep|expand|mamba_ssm_cache_dtype|residual_in_fp32"
    r"|moe_shared_expert_overlap|rescale_prenorm_residual|partial_rotary_factor|number_of_conv_states"
    r"|use_bidirectional_attention|add_cross_attention"  # refused
)


@pytest.mark.only_on("torch")
def test_every_field_is_varied():
    generic = import_module("transformers").PreTrainedConfig().to_dict()
    known = import_module("transformers").CONFIG_MAPPING
    names = [name for name, config in CONFIGS.items() if config["model_type"] in known]
    fields = {field for name in names for field in fields_of(name) if field not in generic}
    left = [f for f in fields if not (choices_for(f) or re.fullmatch(f"{FITTED}|{UNVARIED}", f))]
    assert sorted(left) == []
