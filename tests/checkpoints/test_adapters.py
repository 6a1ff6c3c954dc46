"""LoRA adapters, against PEFT."""

import shutil

import keras
import numpy as np
import peft
import pytest
import torch
import transformers

import keras_llm
from helpers import (
    PROSE,
    TEMPLATE,
    assert_close,
    assert_greedy,
    checkpoint,
    fresh_model,
    logits_of,
    on_torch,
    random_ids,
    run,
    shared_model,
)
from keras_llm.families.tiny import CONFIGS
from tiny import FIXTURES, MULTIMODAL, judge, judged_logits, write_checkpoint

IDS = random_ids(1, 9)
DATA = [{"prompt": "a b", "completion": "c d"}]
RUN = {"lora_rank": 2, "steps": 2, "batch_size": 1, "learning_rate": 0.05, "verbose": False}


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|base_model_name)")
@pytest.mark.parametrize("name", CONFIGS if keras.config.backend() == "torch" else ["qwen3"])
@pytest.mark.further
def test_peft_loads_our_adapter_and_transformers_the_merged_model(name, tmp_path):
    model, ids = fresh_model(name), random_ids(1, 9)
    keras_llm.finetune(model, DATA, tmp_path, remat=name in ("qwen3", "gemma4"), **RUN)
    ours = logits_of(model, ids)
    assert np.abs(ours - judged_logits(checkpoint(name), ids)).max() > 0.05
    assert_close(judged_logits(tmp_path, ids), ours)
    adapted = peft.PeftModel.from_pretrained(judge(checkpoint(name)), tmp_path / "adapter")
    assert_close(adapted(input_ids=torch.tensor(ids).long()).logits.detach(), ours)
    assert len(model.trainable_weights) == len(shared_model(name).trainable_weights)


RELOAD = """
import sys, keras_llm
model = keras_llm.from_pretrained(sys.argv[1])
model.load_adapter(sys.argv[2])
model.save_pretrained(sys.argv[3])
"""


def pefts_adapter(name, folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(judge(checkpoint(name)), config).eval()
    for key, parameter in adapted.named_parameters():
        if parameter.requires_grad and "lora_A" not in key and "lora_B" not in key:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted(input_ids=torch.tensor(random_ids(1, 9)).long()).logits.detach()


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie)")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": ["v_proj", "up_proj", "lm_head"], "use_rslora": True}),
        ("qwen3", {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"1.self_attn.q_proj": 7}}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("qwen3_5", {"target_modules": "all-linear"}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj", "q_a_proj"]}),
        ("llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "use_dora": True}),
        ("gpt2", {"target_modules": ["c_attn"], "use_dora": True}),
        ("gemma2", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("qwen3", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3", {"modules_to_save": ["lm_head", "norm"]}),
        ("qwen3", {"trainable_token_indices": [int(IDS[0, 2]), 7]}),
    ],
)
def test_we_load_pefts_adapter(name, options, tmp_path):
    expected, model = pefts_adapter(name, tmp_path, **options), fresh_model(name)
    model.load_adapter(tmp_path)
    assert_close(logits_of(model, random_ids(1, 9)), expected)


@pytest.mark.once
@pytest.mark.slow
def test_an_adapter_loads_in_a_new_process(tmp_path):
    expected = pefts_adapter("qwen3", tmp_path / "adapter")
    result = run("-c", RELOAD, checkpoint("qwen3"), tmp_path / "adapter", tmp_path / "merged")
    assert result.returncode == 0, result.stderr
    assert_close(judged_logits(tmp_path / "merged", random_ids(1, 9)), expected)


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}, "lora_bias"),
        ("qwen3", {"modules_to_save": ["q_norm"]}, "adapts no part of this model"),
        ("gemma", {"target_modules": ["k_proj"]}, "another model's adapter"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(name, options, message, tmp_path):
    pefts_adapter(name, tmp_path, **options)
    with pytest.raises(ValueError, match=message):
        shared_model("llama").load_adapter(tmp_path)


@pytest.mark.further
@pytest.mark.parametrize("size", [90, 99])
def test_an_adapter_of_a_resized_model(size, tmp_path):
    (base := judge(checkpoint("llama"))).resize_token_embeddings(size)
    config = peft.LoraConfig(r=2, modules_to_save=["embed_tokens", "lm_head"])
    (adapted := peft.get_peft_model(base, config)).save_pretrained(tmp_path)
    (model := fresh_model("llama")).load_adapter(tmp_path)
    ids = np.array([[size - 1, 5]])
    expected = adapted(input_ids=torch.tensor(ids)).logits.detach()
    assert_close(logits_of(model, ids)[..., :size], expected)


def their_logits(model):
    return model.eval()(input_ids=torch.tensor(IDS).long()).logits.detach()


def with_lora(model, targets):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.filterwarnings("ignore:.*(embedding|tie)")
@pytest.mark.parametrize("name", [on_torch("llama"), "qwen3"])  # the second is tied
def test_an_adapter_on_the_head_as_peft_saves_it(name, tmp_path):
    (adapted := with_lora(judge(checkpoint(name)), ".*q_proj|lm_head")).save_pretrained(tmp_path)
    model = fresh_model(name)
    logits_of(model, IDS)
    model.load_adapter(tmp_path)
    assert_close(logits_of(model, IDS), their_logits(adapted))
    assert_greedy(model, IDS.tolist(), model.generate_ids(IDS, max_new_tokens=1))
    model.save(tmp_path / "m.keras")
    reloaded = keras_llm.from_pretrained(tmp_path / "m.keras")
    assert_close(logits_of(reloaded, IDS), their_logits(adapted))


@pytest.mark.only_on("torch")
def test_an_adapter_beside_the_weights_or_naming_its_base_is_merged(tmp_path):
    expected = pefts_adapter("qwen3", tmp_path)
    assert_close(logits_of(keras_llm.from_pretrained(tmp_path), IDS), expected)
    shutil.copytree(checkpoint("qwen3"), tmp_path, dirs_exist_ok=True)
    assert_close(logits_of(keras_llm.from_pretrained(tmp_path), IDS), expected)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        shared_model("qwen3").save_pretrained(tmp_path)


@pytest.mark.only_on("torch")
@pytest.mark.filterwarnings("ignore:.*(multimodal|vision)")
@pytest.mark.parametrize("name", MULTIMODAL)
def test_adapters_of_a_multimodal_checkpoint_go_both_ways(name, tmp_path):
    def whole():
        return transformers.AutoModelForImageTextToText.from_pretrained(base, dtype="float32")

    base = write_checkpoint(tmp_path / "base", MULTIMODAL[name])
    shutil.copytree(FIXTURES / "tokenizer", base, dirs_exist_ok=True)
    tuned = keras_llm.finetune(base, DATA, tmp_path / "run", **RUN)
    adapted = peft.PeftModel.from_pretrained(whole(), tmp_path / "run/adapter")
    assert_close(logits_of(tuned, IDS), their_logits(adapted))

    adapted = with_lora(whole(), r".*(language.*q(_b)?_proj|vis.*(qkv|q_proj\.linear|out_proj))")
    adapted.save_pretrained(tmp_path / "theirs")
    model = keras_llm.from_pretrained(base)
    model.load_adapter(tmp_path / "theirs")
    assert_close(logits_of(model, IDS), their_logits(adapted))


@pytest.mark.further("jax")
def test_generating_in_a_callback_reads_the_adapters_and_leaves_nothing_behind(tmp_path):
    model, options, during = fresh_model("qwen3"), {"max_new_tokens": 1}, []
    prompts = random_ids(6, 5).tolist()

    class Sample(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            during.append((model.generate_ids(prompts, **options), logits_of(model, IDS)))

    keras_llm.finetune(model, DATA, tmp_path, callbacks=[Sample()], **RUN)
    expected = judged_logits(tmp_path, prompts)[:, -1:].argmax(-1).tolist()
    assert expected != judged_logits(checkpoint("qwen3"), prompts)[:, -1:].argmax(-1).tolist()
    assert model.generate_ids(prompts, **options) == during[-1][0] == expected
    assert_close(during[-1][1], judged_logits(tmp_path, IDS))


@pytest.mark.only_on("torch")
@pytest.mark.parametrize("change", ["none", "adapter", "weights"])
def test_an_adapter_names_its_base_only_if_it_fits_that(change, tmp_path):
    model = fresh_model("qwen3")
    if change == "adapter":
        pefts_adapter("qwen3", tmp_path / "first", target_modules=["0.self_attn.q_proj"])
        model.load_adapter(tmp_path / "first")
    elif change == "weights":
        model.set_weights([weight / 2 for weight in model.get_weights()])
    keras_llm.finetune(model, DATA, tmp_path / "run", **RUN)
    if change == "none":
        loaded = keras_llm.from_pretrained(tmp_path / "run/adapter")
        assert_close(logits_of(loaded, IDS), judged_logits(tmp_path / "run", IDS))
    else:
        with pytest.raises(ValueError, match="names no base model"):
            keras_llm.from_pretrained(tmp_path / "run/adapter")


@pytest.mark.only_on("torch")
def test_an_adapter_keeps_the_template_that_it_was_trained_with(tmp_path):
    for separator in ("=", "-"):
        model = fresh_model("llama")
        template = model.tokenizer.chat_template = TEMPLATE.replace(": ", separator)
        keras_llm.finetune(model, [PROSE], tmp_path, steps=1, lora_rank=2, overwrite=True)
        assert keras_llm.from_pretrained(tmp_path / "adapter").tokenizer.chat_template == template
