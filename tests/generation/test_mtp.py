"""Drafts by a checkpoint's multi-token-prediction layer, against the same sum in transformers."""

import re
from unittest import mock

import gguf
import numpy as np
import pytest

import keras_llm
from helpers import edit_tensors, on_torch, random_ids, shared_model, tensors_of
from keras_llm.families.tiny import CONFIGS
from keras_llm.generation.speculative.mtp import MtpDrafter
from keras_llm.generation.speculative.policy import DraftLengthPolicy
from llama_cpp import rewrite
from tiny import FIXTURES, judge, write_checkpoint

ENDLESS = {"max_new_tokens": 16, "stop_token_ids": []}
JOINING = ("enorm", "hnorm", "eh_proj")
# The config of the layer as a model, where its blocks go, and the names of its four other tensors.
LAYOUTS = {
    "deepseek_v3": (
        {"num_hidden_layers": 1, "first_k_dense_replace": 0},
        ("model.layers.0.", "model.layers.2."),
        [f"model.layers.2.{name}" for name in (*JOINING, "shared_head.norm")],
    ),
    "qwen3_5_moe": (
        {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
        ("model.layers.", "mtp.layers."),
        ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"],
    ),
    "nemotron_h": (
        {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
        ("backbone.layers.", "mtp.layers."),
        [*(f"mtp.layers.0.{name}" for name in JOINING), "mtp.layers.1.final_layernorm"],
    ),
}
LAYOUTS["glm4_moe"] = LAYOUTS["deepseek_v3"]


@pytest.fixture(autouse=True)
def always_drafting():
    with mock.patch.object(DraftLengthPolicy, "width", lambda _, b, r, offers: 4 if offers else 1):
        yield


class Written:
    """A checkpoint with such a layer, which is also a model of its own in another folder."""

    def __init__(self, name, folder):
        changes, (old, new), names = LAYOUTS[name]
        self.main = write_checkpoint(folder / "main", CONFIGS[name])
        self.layer = write_checkpoint(folder / "layer", CONFIGS[name] | changes, seed=1)
        self.judges, own = (judge(self.main), judge(self.layer)), tensors_of(self.layer)
        random, self.added = np.random.default_rng(0), float(name == "qwen3_5_moe")
        norms = random.normal(1 - self.added, 0.3, (2, 16)).astype("float32")
        self.joining = [*norms, random.normal(0, 0.25, (16, 32)).astype("float32")]
        (last,) = (tensor for key, tensor in own.items() if re.match(r"\w+\.norm(_f)?\.", key))
        extra = {f"{n}.weight": t for n, t in zip(names, [*self.joining, last], strict=True)}
        blocks = {key.replace(old, new): t for key, t in own.items() if key.startswith(old)}
        edit_tensors(self.main, extra | blocks)

    def drafts(self, text, count):
        import torch

        (main, layer), (enorm, hnorm, eh_proj) = self.judges, map(torch.tensor, self.joining)
        text, epsilon = list(text), getattr(main.config, "rms_norm_eps", 1e-5)
        with torch.no_grad():
            states = main.base_model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
            for _ in range(count):
                vectors = main.get_input_embeddings()(torch.tensor([text[1:]]))
                pairs = (vectors, enorm), (states, hnorm)
                both = [
                    torch.rms_norm(x, [16], weight + self.added, epsilon) for x, weight in pairs
                ]
                inputs = torch.cat(both, -1) @ eh_proj.T
                own = layer.base_model(inputs_embeds=inputs, use_cache=False).last_hidden_state
                states = torch.cat([states, own[:, -1:]], 1)
                text.append(int(main.lm_head(own[0, -1]).argmax()))
        return text[-count:]

    def check(self, model, prompts):
        proposals, propose = [], MtpDrafter.propose

        def noted(drafter, text, count):
            proposals.append((list(text), propose(drafter, text, count)))
            return proposals[-1][1]

        with mock.patch.object(MtpDrafter, "propose", noted):
            rows = model.generate_ids(prompts, draft="auto", **ENDLESS)
        assert rows == model.generate_ids(prompts, **ENDLESS) and len(proposals) > 4
        for text, drafts in proposals:
            assert drafts == self.drafts(text, len(drafts))


@pytest.mark.parametrize("name", ["deepseek_v3", *map(on_torch, list(LAYOUTS)[1:])])
def test_the_drafts_are_the_layers_and_the_text_is_unchanged(name, tmp_path):
    written = Written(name, tmp_path)
    written.check(keras_llm.from_pretrained(written.main), random_ids(1, 40).tolist())


@pytest.mark.only_on("torch")
def test_from_a_gguf_file(tmp_path):
    written, files = Written("qwen3_5_moe", tmp_path), [tmp_path / "a.gguf", tmp_path / "b.gguf"]
    # GGUF cannot hold the layer alone, so it goes in as the second of two.
    second, own = (
        write_checkpoint(tmp_path / "c", CONFIGS["qwen3_5_moe"]),
        tensors_of(written.layer),
    )
    edit_tensors(second, {name.replace("layers.0", "layers.1"): own[name] for name in own})
    for folder, file in zip((written.main, second), files, strict=True):
        model = keras_llm.from_pretrained(folder)
        model.tokenizer = keras_llm.Tokenizer.from_folder(FIXTURES / "tokenizer")
        model.save_gguf(file, strict=False)
    own = {t.name: (t.tensor_type, t.data) for t in gguf.GGUFReader(files[1]).tensors}
    more = {n.replace("blk.1", "blk.2"): t for n, t in own.items() if n.startswith("blk.1")}
    more["blk.2.nextn.shared_head_norm.weight"] = own["output_norm.weight"]
    for name, value in zip(JOINING, written.joining, strict=True):
        more[f"blk.2.nextn.{name}.weight"] = None, value + np.float32(value.ndim == 1)
    settings = {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    file = rewrite(files[0], tmp_path / "both.gguf", settings, lambda found: found | more)
    written.check(keras_llm.from_pretrained(file), random_ids(1, 40).tolist())


@pytest.mark.only_on("torch")
def test_in_a_quantized_batch_and_after_plain_steps(tmp_path):
    model = keras_llm.from_pretrained(Written("glm4_moe", tmp_path).main, quantize="q8")
    prompts, widths = [random_ids(n).tolist() for n in (1, 40, 300)], iter([1, 1, 4, 4, 2] * 99)
    with mock.patch.object(DraftLengthPolicy, "width", lambda *_: next(widths)):
        rows = model.generate_ids(prompts, draft="mtp", **ENDLESS)
    assert rows == model.generate_ids(prompts, **ENDLESS)


@pytest.mark.only_on("torch")
def test_a_model_without_the_layer():
    model, prompts = shared_model("llama"), [[5, 6, 7] * 4]
    with pytest.raises(ValueError, match="MTP layers"):
        model.generate_ids(prompts, draft="mtp")
    rows = model.generate_ids(prompts, draft="auto", **ENDLESS)
    assert rows == model.generate_ids(prompts, **ENDLESS)
