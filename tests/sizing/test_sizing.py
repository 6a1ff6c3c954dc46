import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_llm
from helpers import BLOCK, engine_of, parameters_of, run, thorough
from keras_llm.families import presets, read_config
from keras_llm.families.tiny import CONFIGS
from keras_llm.models.building import zero_weights
from keras_llm.sizing import explain
from keras_llm.sizing.training import training_memory
from keras_llm.utils import units
from random_configs import draw

SHARED = Path(__file__).parents[3] / "shared"
PUBLISHED = sorted((SHARED / "configs").glob("*.json"))
GIB = 2**30
once = pytest.mark.once


def inspected(folder, fields, **options):
    (folder / "config.json").write_text(json.dumps(fields))
    return keras_llm.inspect(folder / "config.json", **options)


@once
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_a_published_config_has_its_published_size_and_equals_its_preset(path):
    counts = json.loads((SHARED / "parameters.json").read_text())
    counts["gemma-3-27b-it"] = 27_432_406_640  # with its tower, as on the Hub
    assert keras_llm.inspect(path).parameters == counts[path.stem]
    config = read_config(json.loads(path.read_text()))
    preset = presets.preset(re.sub("-it$|-FP8$", "", path.stem))
    assert read_config(preset).architecture == config.architecture
    assert config.unknown == ()
    vague = [k for k in config.fields if "other software" in explain.meaning(config, k)]
    assert set(vague) <= {
        "use_cache",
        "_name_or_path",
        "pretraining_tp",
        "cache_implementation",
        "ep_size",
        "output_router_logits",
    }


@once
def test_known_figures():
    sizes = {name: keras_llm.inspect(name, context="32k") for name in presets.NAMES}
    counts = {
        "qwen3-8b": 8_190_735_360,
        "mixtral-8x7b": 46_702_792_704,
        "deepseek-v3": 671_026_404_352,
        "llama-3.1-405b": 405_853_388_800,
        "hamster-88m": 88_099_584,
        "gpt2": 124_439_808,
        "gpt-oss-20b": 20_914_757_184,
        "gpt-oss-120b": 116_829_156_672,
        "lfm2-350m": 354_483_968,
        "smolvlm-256m": 256_484_928,
    }
    assert {name: sizes[name].parameters for name in counts} == counts
    assert sizes["mixtral-8x7b"].active_parameters == pytest.approx(13e9, rel=0.02)
    assert sizes["deepseek-v3"].active_parameters == pytest.approx(37e9, rel=0.02)
    qwen = sizes["qwen3-8b"]
    assert qwen.kv_cache_elements_per_token == 73_728
    assert (qwen.kv_cache_bytes, qwen.mha_cache_bytes) == (4.5 * GIB, 18 * GIB)
    assert sizes["deepseek-v3"].kv_cache_elements_per_token == 35_136
    assert keras_llm.inspect("llama-3.1-8b").kv_cache_bytes == 17_179_869_184
    narrow = keras_llm.inspect("qwen3-8b", context=32768, kv_dtype="float8", batch_size=4)
    assert (narrow.kv_cache_bytes, narrow.weight_bytes) == (9 * GIB, 2 * 8_190_735_360)
    assert not any(size.notes for size in map(keras_llm.inspect, presets.NAMES))


@pytest.mark.only_on("torch")  # models build most quickly on Torch
@pytest.mark.parametrize("name", CONFIGS)
@settings(max_examples=2)
@given(data=st.data(), batch=st.integers(1, 3), dtype=st.sampled_from(["float32", "bfloat16"]))
def test_counts_equal_a_built_model_and_its_full_cache(tmp_path_factory, name, data, batch, dtype):
    folder, context = (
        tmp_path_factory.mktemp("config"),
        32 * data.draw(st.integers(1, 30)),
    )
    sizes = inspected(
        folder,
        draw(name, data.draw(st.integers(0, 10**6))),
        context=context,
        batch_size=batch,
        dtype=dtype,
    )
    with zero_weights():
        model = keras_llm.from_pretrained(folder, dtype, load_weights=False)
    assert sizes.parameters == parameters_of(model)
    engine = engine_of(model)
    engine.extend([cache := engine.new_cache()], [[1]], 32)
    held = 0
    for pool in cache.tables:
        blocks = 1 if pool.kind.is_state else min(context, pool.kind.window or context) / 32
        held += blocks * sum(cache.state[i][array][0].nbytes for i, array in pool.kind.arrays)
    assert sizes.kv_cache_bytes == batch * held


@once
def test_flops_equal_torchs_count_for_transformers(tmp_path):
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    sizes = inspected(tmp_path, CONFIGS["qwen3"], context=40)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    cache = model(torch.ones(1, 39, dtype=torch.long)).past_key_values
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(1, 1, dtype=torch.long), past_key_values=cache)
    assert sizes.flops_per_token == pytest.approx(counter.get_total_flops(), rel=0.002)


@once
@pytest.mark.slow
@pytest.mark.parametrize(
    ("remat", "rank"), [(False, None), thorough(True, None), thorough(False, 16), (True, 16)]
)
def test_training_memory_against_xlas_analysis(remat, rank):
    import jax

    from keras_llm.training.run import compiled_step
    from keras_llm.training.settings import read_settings

    with zero_weights():
        model = keras_llm.Llama(**presets.preset("hamster-1m") | {"num_hidden_layers": 6})
    if rank:
        model.enable_lora(rank)
    defaults = {"steps": 1, "batch_size": 8, "learning_rate": 1, "weight_decay": 0.1}
    ones = np.ones((8, 128), "float32")
    batch = dict.fromkeys(("tokens", "targets"), ones.astype("int32"))
    batch |= {"weights": ones, "real": ones}
    objective = compiled_step(model, read_settings({"remat": remat}, defaults, 128))
    groups = (objective.trainable_variables, objective.non_trainable_variables)
    groups += (objective.optimizer.variables, objective.metrics_variables)
    state = tuple([variable.value for variable in group] for group in groups)
    step = jax.jit(objective.train_step, donate_argnums=0)
    xla = step.lower(state, (batch | {"seed": np.ones(8, "int32")},)).compile().memory_analysis()
    ours = training_memory(model._decoder.config, 128, 8, "float32", remat, rank)
    assert ours.weights + ours.optimizer == pytest.approx(xla.argument_size_in_bytes, rel=0.01)
    assert ours.total == pytest.approx(
        xla.argument_size_in_bytes + xla.temp_size_in_bytes, rel=0.25
    )


@once
@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GB", 24e9),
        ("24 GiB", 24 * GIB),
        ("24g", 24e9),
        ("3.35TB/s", 3.35e12),
        ("1,024 mb", 1024e6),
        (8e9, 8e9),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert units.parse_bytes(text, "memory") == size


@pytest.mark.parametrize("text", ["400Gbps", "400 Gb/s"])
def test_a_rate_in_bits_is_not_taken_for_bytes(text):
    with pytest.raises(ValueError, match="in bits"):
        units.parse_bytes(text, "bandwidth")


def test_a_rope_that_loads_under_another_name_gets_no_note(tmp_path):
    factors = {"type": "su", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    fields = {"model_type": "phi3", "max_position_embeddings": 8192, "rope_scaling": factors}
    (file := tmp_path / "config.json").write_text(json.dumps(fields))
    assert not any("cannot be loaded" in note for note in keras_llm.inspect(file).notes)


@once
def test_counts_as_people_type_them_and_mistakes():
    texts = ("32k", "32K", "32,768", 32768, " 1m", "1.5k")
    assert [units.parse_count(t, "context") for t in texts] == [32768] * 4 + [2**20, 1536]
    for bad in ("80", "lots", "-1GB", "0GB", "1,5GB", "nan"):
        with pytest.raises(ValueError, match="memory is"):
            keras_llm.pick(bad, 10)
    for bad in ("0", "32kb", "1.5", True):
        with pytest.raises(ValueError, match="context is"):
            keras_llm.inspect("gpt2", context=bad)


@once
def test_excerpts_and_mistyped_fields(tmp_path):
    excerpt = {k: v for k, v in presets.preset("qwen3-8b").items() if k != "model_type"}
    with pytest.raises(ValueError, match="--family"):
        inspected(tmp_path, excerpt)
    assert inspected(tmp_path, excerpt, family="Qwen3").parameters == 8_190_735_360
    with pytest.raises(ValueError, match='hidden_size is "4096"'):
        inspected(tmp_path, excerpt | {"hidden_size": "4096"}, family="qwen3")
    excerpt["hiden_size"] = excerpt.pop("hidden_size")
    misspelt, missing = inspected(tmp_path, excerpt, family="qwen3").notes
    assert "hiden_size" in misspelt and "of hidden_size?" in misspelt
    assert missing.startswith("hidden_size is missing")


@once
@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: text | {"quantization_config": {"quant_method": "awq"}},
        lambda text: text | {"rope_scaling": {"type": "axial", "factor": 2}},
        lambda text: {"model_type": "llava", "text_config": text, "vision_config": {}},
        lambda text: {
            "model_type": "qwen3_vl",
            "text_config": text | {"model_type": "qwen3_vl_text"},
        },
    ],
)
def test_configs_that_cannot_be_loaded_are_counted(wrap, tmp_path):
    sizes = inspected(tmp_path, wrap(presets.preset("qwen3-8b")))
    assert sizes.parameters == 8_190_735_360 and len(sizes.notes) == 1


@once
def test_explanations_plots_and_notebooks(tmp_path):
    window = {"sliding_window": 4096, "use_sliding_window": False, "<b>": 1}
    sizes = inspected(tmp_path, presets.preset("qwen2.5-72b") | window, explain=True)
    for trap in ("not the tokenizer's", "such as YaRN", "sliding_window is 4096, but it is off"):
        assert trap in str(sizes)
    assert "&lt;b&gt;" in sizes._repr_html_() and "<b>" not in sizes._repr_html_()
    assert "stretches 40 times, to 163,840" in str(keras_llm.inspect("deepseek-v3", explain=True))
    both = keras_llm.inspect("mistral-7b-v0.1", "mistral-7b-v0.3")
    assert re.search(r"Window +4,096 tokens +none", str(both))
    windowed, full = (line.get_ydata() for line in both.plot(tmp_path / "a.png").axes[0].lines)
    assert (windowed[-1] - windowed[0], full[-1] - full[0]) == pytest.approx((0.5, 4))
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@once
def test_pick():
    picks = keras_llm.pick("24GiB", "32k", bandwidth="1TB/s")
    fits = {fit.name: fit for fit in picks}
    assert [fit.parameters for fit in picks] == sorted((f.parameters for f in picks), reverse=True)
    assert not fits.keys() & {"qwen2.5-72b", "llama-2-7b"}  # too large, too short
    qwen = fits["qwen3-8b"]
    assert (qwen.dtype, qwen.sequences, qwen.because) == ("bfloat16", 1, ("GQA",))
    assert qwen.headroom_bytes == int(21.6 * GIB) - 2 * 8_190_735_360 - 4.5 * GIB
    read = 2 * (8_190_735_360 - 151_936 * 4096) + 4.5 * GIB
    assert qwen.tokens_per_second == pytest.approx(1e12 / read, rel=1e-4)
    assert "upper bound" in str(picks) and "nothing of quality" in str(picks)
    fast = keras_llm.pick("24GiB", "32k", bandwidth="1TB/s", min_tokens_per_second=150)
    assert all(fit.tokens_per_second >= 150 for fit in fast)
    assert "experts" in next(fit for fit in fast if fit.name == "qwen3-30b-a3b").because
    assert keras_llm.pick("80GB", "32k", devices=8)[0].name == "deepseek-v3"
    assert (qwen.source, qwen.takes_images) == ("Qwen/Qwen3-8B", False) and qwen.source in str(
        picks
    )
    assert fits["gemma-4-e2b"].takes_images
    with pytest.raises(FileNotFoundError, match=r"a preset.*Load Qwen/Qwen3-8B"):
        keras_llm.from_pretrained(qwen.name)
    assert "No preset fits" in str(keras_llm.pick("10MB", "1k"))


@once
def test_the_commands_need_no_backend():
    script = (
        BLOCK.format(["keras", "jax", "torch", "tensorflow"])
        + "import keras_llm.cli as c; c.main()"
    )
    result = run(
        "-c", script, "inspect", "qwen3-8b", "--context", "32k", "--dtype", "float32", "--json"
    )
    figures = json.loads(result.stdout)
    assert (figures["active_parameters"], figures["kv_cache_bytes"]) == (8_190_735_360, 9 * GIB)
    assert "74.51 GiB" in run("-c", script, "pick", "--memory", "80GB", "--context", "32768").stdout
