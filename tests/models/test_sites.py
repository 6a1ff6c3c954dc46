"""Every family's sites hold what transformers' modules take and give."""

import functools
import re
import sys

import numpy as np
import pytest
import torch
from keras import ops

from helpers import HELLO, assert_close, checkpoint, families, on_torch, random_ids, shared_model
from tiny import judge

IDS = random_ids(2, 9)
MIXERS = "self_attn attn attention linear_attn mamba conv".split()
MLPS = "mlp feed_forward block_sparse_moe".split()
LAST_NORMS = "norm ln_f final_layer_norm embedding_norm norm_f hyper_connection_mixer".split()
OUTPUT_PROJECTIONS = "o_proj c_proj dense out_proj".split()
DOWN_PROJECTIONS = "down_proj c_proj dense_4h_to_h w2 output_linear".split()


def child(module, names):
    return next((getattr(module, n) for n in names if getattr(module, n, None) is not None), None)


def first(value):
    return value[0] if isinstance(value, tuple) else value


class Witness:
    """Runs transformers' model, and notes each value under our name for it."""

    def __init__(self, name, patch):
        self.model, self.patch, self.values = judge(checkpoint(name)), patch, {}
        self.sites = shared_model(name).sites()
        self.block = None

    def note(self, name, value):
        if name in self.sites:
            self.values[name] = value

    def on_output(self, module, name, pick=first):
        module.register_forward_hook(lambda _, given, output: self.note(name, pick(output)))

    def on_input(self, module, name):
        module.register_forward_pre_hook(lambda _, given: self.note(name, given[0]))

    def run(self):
        body = child(self.model, ["model", "transformer", "gpt_neox"])
        body, config = getattr(body, "language_model", body), self.model.config
        multiplier = getattr(config, "embedding_multiplier", 1)  # which is outside the module
        scaled = first if multiplier == 1 else lambda x: x * multiplier
        self.on_output(self.model.get_input_embeddings(), "embed", scaled)
        self.on_output(child(body, LAST_NORMS), "final_norm")
        for index, block in enumerate(child(body, ["layers", "h"])):
            self.watch_block(block, f"layers.{index}.")
        self.watch_functions(sys.modules[type(body).__module__])
        self.note("logits", self.model(torch.tensor(IDS).long(), use_cache=False).logits)
        return self.values

    def watch_block(self, block, prefix):
        def side_by_side(x):  # Gemma 3n's streams
            return torch.cat([*x], -1) if x.ndim == 4 else x

        def enter(_, given):
            self.block = prefix
            self.note(f"{prefix}input", side_by_side(given[0]))

        block.register_forward_pre_hook(enter)
        self.on_output(block, f"{prefix}output", lambda output: side_by_side(first(output)))
        has_mlp = f"{prefix}mlp.output" in self.sites
        mixer = child(block, MIXERS + ["mixer"] * (not has_mlp))
        for kind in ("attention", "delta_net", "mamba", "convolution") if mixer else ():
            self.on_output(mixer, f"{prefix}{kind}.output")
            for name in ("heads", "hidden"):
                self.on_input(child(mixer, OUTPUT_PROJECTIONS), f"{prefix}{kind}.{name}")
        if mixer and hasattr(mixer, "in_proj"):
            mixer.in_proj.register_forward_hook(functools.partial(self.projected, mixer))
        if hasattr(block, "attn_hyper_connection"):
            self.watch_streams(block, prefix)
        else:
            self.watch_additions(block, prefix)
        if hasattr(block, "laurel"):
            self.on_output(block.laurel, f"{prefix}laurel.output")
        if has_mlp:
            self.watch_mlp(block, child(block, [*MLPS, "mixer", "shared_mlp"]), prefix)

    def projected(self, mixer, module, given, output):
        if hasattr(mixer, "dt_bias"):
            step = torch.nn.functional.softplus(output[..., -mixer.num_heads :] + mixer.dt_bias)
            least, most = getattr(mixer, "time_step_limit", (0, None))
            least = getattr(mixer, "time_step_min", least) if "Nemo" in str(type(mixer)) else least
            self.note(f"{self.block}mamba.step", step.clamp(least, most))
        else:
            before, _, x = output.chunk(3, -1)
            self.note(f"{self.block}convolution.input", before * x)

    def watch_additions(self, block, prefix):
        """What a branch adds is its output after any norm, times any multiplier."""
        scale = getattr(block, "residual_multiplier", 1)
        norms = {
            "attention": ["post_self_attn_layernorm", "post_norm1", "post_attention_layernorm"],
            "mlp": ["post_mlp_layernorm", "post_norm2", "post_feedforward_layernorm"],
        }
        for kind in ("attention", "mamba", "mlp"):
            added, output = f"{prefix}{kind}.added", f"{prefix}{kind}.output"
            if child(block, norms["mlp"]):
                if kind in norms:
                    self.on_output(child(block, norms[kind]), added, lambda y: y * scale)
            elif added in self.sites:
                self.on_output(block, added, lambda _, output=output: self.values[output] * scale)

    def watch_streams(self, block, prefix):
        """What a branch adds is how the streams differ after it."""

        def added(_, given, output):
            for kind in ("attention", "delta_net"):
                self.note(f"{prefix}{kind}.added", streams[1] - streams[0])
            self.note(f"{prefix}mlp.added", output - streams[1])

        streams = []
        for connection in (block.attn_hyper_connection, block.mlp_hyper_connection):
            connection.register_forward_pre_hook(lambda _, given: streams.append(given[0]))
        block.register_forward_hook(added)
        if ple := getattr(block, "ple", None):
            self.on_output(ple.ple_embedding, f"{prefix}ple.embed")
            self.on_output(ple, f"{prefix}ple.output")

    def watch_mlp(self, block, mlp, prefix):
        if f"{prefix}router.logits" not in self.sites:
            self.on_output(mlp, f"{prefix}mlp.output")
            return self.on_input(child(mlp, DOWN_PROJECTIONS), f"{prefix}mlp.hidden")
        shared = child(mlp, ["shared_experts", "shared_expert"])
        if hasattr(block, "router"):  # Gemma 4 has no module around its two MLPs
            self.on_input(block.post_feedforward_layernorm, f"{prefix}mlp.output")
            shared, mlp = mlp, block
        elif hasattr(block, "shared_mlp"):  # nor has Granite
            self.on_output(mlp, key := f"{prefix}mlp.output")
            self.on_output(shared := block.shared_mlp, key, lambda y: self.values[key] + y)
        else:
            self.on_output(mlp, f"{prefix}mlp.output")
        if shared:
            self.on_input(child(shared, DOWN_PROJECTIONS), f"{prefix}shared_mlp.hidden")
        count = self.sites[f"{prefix}router.logits"][-1]

        def routed(router, given, output):
            floats = (
                [x for x in output if x.is_floating_point() and x.shape[-1] == count]
                if isinstance(output, tuple)
                else [output]
            )
            self.note(f"{prefix}router.logits", floats[-1])
            if "Llama4" in str(type(router)):  # its experts are all given every token
                self.note(f"{prefix}router.experts", floats[-1].topk(router.top_k).indices)

        router = child(mlp, ["router", "gate"])
        getattr(router, "proj", router).register_forward_hook(routed)

        def chosen(_, given):
            for x in given:
                if torch.is_tensor(x) and not x.is_floating_point():
                    self.note(f"{prefix}router.experts", x)

        mlp.experts.register_forward_pre_hook(chosen)

    def watch_functions(self, module):
        """Queries and keys are rotated by no module, so they are taken as attention gets them."""

        def attention(own, layer, query, key, value, *rest, **options):
            output, weights = own(layer, query, key, value, *rest, **options)
            keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
            scores = query @ keys.mT * (options.get("scaling") or layer.scaling)
            if cap := options.get("softcap"):
                scores = cap * torch.tanh(scores / cap)
            self.note(f"{self.block}attention.scores", scores.where(weights > 0, -1e30))
            if getattr(layer.config, "rope_interleave", False):  # they move each pair apart
                size = layer.qk_rope_head_dim
                order = [
                    *range(-query.shape[-1], -size),
                    *np.arange(-size, 0).reshape(2, -1).T.flat,
                ]
                query, key = query[..., order], key[..., order]
            for name, x in {"query": query, "key": key, "value": value}.items():
                self.note(f"{self.block}attention.{name}", x.transpose(1, 2))
            self.note(f"{self.block}attention.weights", weights)
            return output, weights

        def delta_rule(own, query, key, value, **options):
            normed = {"query": module.l2norm(query), "key": module.l2norm(key), "value": value}
            for name, x in normed.items():
                self.note(
                    f"{self.block}delta_net.{name}",
                    x.repeat_interleave(value.shape[2] // x.shape[2], 2),
                )
            return own(query, key, value, **options)

        spies = {"eager_attention_forward": attention, "torch_chunk_gated_delta_rule": delta_rule}
        for name in spies.keys() & vars(module).keys():
            self.patch.setattr(module, name, functools.partial(spies[name], getattr(module, name)))


@families("llama")
def test_sites_hold_transformers_values(name, monkeypatch):
    with torch.no_grad():
        theirs = Witness(name, monkeypatch).run()
    model = shared_model(name)
    ours, sites = model.trace(IDS), model.sites()
    assert list(ours) == list(sites)
    for site, shape in sites.items():
        assert ours[site].shape == (2, *(size or 9 for size in shape[1:]))
    for site, value in theirs.items():
        own, value = ours[site], value.numpy().reshape(ours[site].shape)
        if site.endswith("experts"):
            own, value = np.sort(own), np.sort(value)
        np.testing.assert_allclose(own, value, rtol=1e-4, atol=2e-4, err_msg=site)
    # transformers' experts keep their hidden values to themselves. The next test has them.
    unseen = sites.keys() - theirs.keys()
    assert unseen == {n.replace("router.logits", "mlp.hidden") for n in sites if "router.lo" in n}


@pytest.mark.only_on("torch")
def test_experts_hidden_values_are_those_of_the_chosen_ones():
    theirs, given = judge(checkpoint("mixtral")), []
    experts = theirs.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda _, arguments: given.extend(arguments))
    with torch.no_grad():
        theirs(torch.tensor(IDS).long())
        gate, up = torch.einsum("nw,nkow->nko", given[0], experts.gate_up_proj[given[1]]).chunk(
            2, -1
        )
        expected = experts.act_fn(gate) * up
    (ours,) = shared_model("mixtral").trace(IDS, "layers.1.mlp.hidden").values()
    assert_close(ours.reshape(expected.shape), expected)


@pytest.mark.parametrize("name", ["llama", *map(on_torch, ["qwen3_5_moe", "deepseek_v3", "gpt2"])])
def test_gradients_are_torchs_through_transformers(name, monkeypatch):
    witness = Witness(name, monkeypatch)
    theirs, wanted = (
        witness.run(),
        ["layers.1.attention.{heads,weights}", "layers.0.*.output", "embed"],
    )
    score = theirs["logits"][:, 6, 7].square().sum() + theirs["final_norm"][0, 8].sum()
    ours = shared_model(name).gradients(
        IDS,
        lambda logits, normed: ops.sum(logits[:, 6, 7] ** 2) + ops.sum(normed[0, 8]),
        wanted,
        reads=["logits", "final_norm"],
    )
    assert len(ours) == 5
    for site, own in ours.items():
        (expected,) = torch.autograd.grad(score, theirs[site], retain_graph=True)
        expected = expected.tril() if site.endswith("weights") else expected.reshape(own.shape)
        assert_close(own, expected, 1e-4 * expected.abs().max().item())


@pytest.mark.further
def test_unequal_rows_of_any_form_give_what_each_gives_alone():
    model, sites = shared_model("llama"), ["layers.1.attention.{weights,key}", "logits"]
    chat = model.tokenizer.apply_chat_template(HELLO, tokenize=True)
    rows = [model.tokenizer.encode("a river"), chat, [5]]

    def loss(logits):
        return ops.sum(logits[:, 0] ** 2)

    together = model.trace(["a river", HELLO, [5]], sites, batch_size=2)
    slopes = model.gradients(rows, loss, sites)
    assert together.lengths.tolist() == [*map(len, rows)] and len(together) == 3
    for index, row in enumerate(rows):
        pairs = (together, model.trace(row, sites)), (slopes, model.gradients(row, loss, sites))
        for found, alone in pairs:
            for site, x in alone.items():
                margins = [
                    (0, a - b) for a, b in zip(found[site].shape[1:], x.shape[1:], strict=True)
                ]
                assert_close(found[site][index], np.pad(x[0], margins))
                assert_close(found.last(site)[index][..., : x.shape[-1]], alone.last(site)[0])


@pytest.mark.only_on("torch")
@pytest.mark.parametrize(
    ("given", "nearest"),
    [
        ("layers.1.attn.weights", "layers.1.attention.weights"),
        ("layers.7.output", "layers.1.output"),
        ("layers.*.mlp.outputs", r"layers.\*.mlp.output"),
        ("embeddings", "embed"),
    ],
)
def test_an_unknown_site_is_refused_with_the_nearest(given, nearest):
    model = shared_model("llama")
    for call in (
        lambda: model.trace([5], ["logits", given]),
        lambda: model.hooks({given: print}),
        lambda: model.gradients([5], ops.sum, given),
    ):
        with pytest.raises(ValueError, match=f"no site '{re.escape(given)}'.*is '{nearest}'"):
            call()
