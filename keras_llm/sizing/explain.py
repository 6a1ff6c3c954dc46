"""What the fields of a config.json mean, and where they mislead."""

import re
from collections.abc import Iterator

from keras_llm.families import ModelConfig

# A pattern for the field's name, then its meaning. The first match counts.
_MEANINGS = r"""
model_type                          The family, which decides what every other field means.
architectures|auto_map              The class that transformers builds.
vocab_size                          Rows of the embedding, and so logits per token.
hidden_size|n_embd                  The width of the residual stream.
intermediate_size(_mlp)?|n_inner    The inner width of a dense MLP, or in some families an expert.
block_ff_dim                        The MLP's width, before any adjustment.
block_(auto.*|ffn.*|multiple_of)    The MLP gets two thirds of its width, multiplied and rounded up.
num_hidden_layers|n_layer           The number of blocks.
num_attention_heads|n_head          Query heads in a block.
num_key_value_heads                 Key and value heads. The cache grows in proportion.
head_dim|qk_head_dim                Channels in a head.
global_head_dim                     Channels in a head of a global layer.
num_global_key_value_heads          Key heads of a global layer, where K = V.
per_layer_config                    Head sizes that differ from layer to layer.
max_position_embeddings|n_positions The longest sequence, prompt and reply together.
.*hidden_act.*|activation_function  The MLP's non-linearity.
(rms_|layer_)?norm_eps(ilon)?       Added under a norm's square root, to avoid dividing by zero.
tie_word_embeddings|tie_embedding   Whether the output head reuses the embedding.
original_max_position_embeddings    The length past which LongRoPE changes its frequencies.
position_embedding_type             Whether attention has RoPE.
rope_theta|rotary_emb_base          RoPE's base. A larger one turns more slowly and reaches further.
rope_local_base_freq                RoPE's base in the sliding layers.
rope_scaling|rope_parameters        How RoPE is set, and stretched past its trained length.
rope_interleaved?                   Whether RoPE pairs neighbouring channels.
partial_rotary_factor|rotary_pct    The share of a head's channels that RoPE turns.
no_rope_layers                      A 1 for each layer that does use RoPE, despite the name.
no_rope_layer_interval              Every this many layers, one has no position encoding.
use_mrope                           Whether RoPE has separate axes for images.
sliding_window(_size)?              Tokens that a sliding layer sees, and caches.
use_sliding_window                  Whether sliding_window applies at all.
max_window_layers                   With the window on, the layers from this one on slide.
_?sliding_window_pattern            Every this many layers, one is global.
layer_types|layers_block_type       Each layer's kind.
hybrid_override_pattern             A letter for each layer: Mamba-2, * attention, - MLP, Experts.
full_attn_idxs                      The layers that have attention in place of a convolution.
attention_chunk_size                Tokens in a chunk, beyond which a local layer cannot see.
attn_(scale|temp.*)|floor_scale     How queries grow with their position in layers without RoPE.
use_qk_norm                         Whether queries and keys are normalised.
use_post_norm                       Whether each branch's output is normalised too.
use_parallel_residual               Whether attention and the MLP read the same input.
(embedding|residual)_multiplier     Multiplies the embeddings, or each branch's output.
attention_multiplier                Multiplies attention scores, in place of head_dim's root.
logits_scaling                      Divides the logits in Granite, and multiplies in HyperCLOVA X.
full_attention_interval             Every this many layers, one has softmax attention.
num_kv_shared_layers                The last layers, which read an earlier layer's cache.
attention_k_eq_v                    Whether global layers use one projection for keys and values.
attn_output_gate                    Whether a sigmoid gates each head's output.
use_bidirectional_attention         Whether tokens may see later ones.
use_expert_bias                     Whether an untrained bias steers the choice of experts.
.*_bias                             Whether those projections have a bias.
query_pre_attn_scalar               Scores are divided by its root, in place of head_dim's.
scale_attn_.*                       How attention scores are scaled.
attn_logit_softcapping              A bound on attention scores, through tanh.
final_logit_softcapping             A bound on the logits, through tanh.
q_lora_rank                         The width of the queries' bottleneck. It is not a LoRA adapter.
kv_lora_rank                        The width of the latent that is cached for each token.
qk_nope_head_dim                    Channels of a query or key head that RoPE leaves alone.
qk_rope_head_dim                    Channels that RoPE turns. They are cached beside the latent.
v_head_dim                          Channels of a value head.
conv_(L_cache|kernel)|mamba_d_conv  Tokens seen by a convolution.
mamba_(n|num)_heads                 Heads of a Mamba-2 layer.
mamba_(d_head|head_dim)             Channels in each.
mamba_expand                        Their total, over hidden_size.
mamba_d_state|ssm_state_size        The numbers that each of those channels remembers.
(mamba_)?n_groups                   Groups of heads that write and read their states alike.
time_step_limit                     The bounds of a token's time step.
altup_.*                            The residual streams, of which a block computes one.
hc_count                            Residual streams. Each branch reads a mixture of them.
hc_lowrank                          The inner width of the MLP that mixes them.
indexer_budget                      Tokens that the indexer picks for a query to attend to.
indexer_compress_ratio              It picks them in groups of this many.
indexer_.*                          A size of the light attention that scores those groups.
ple_layer_ids                       The layers, counted from 1, that look up hashed n-grams.
ple_embed_dim|heads_per_ngram       The width of what they look up, and its parts for each length.
ple_conv_kernel_size                The taps of the convolution over it.
ngram_size                          Tokens in the longest n-gram.
.*ngram_vocab_size.*                The rows of each part of the n-grams' table, or its padding.
seed                                Decides the n-grams' hash function.
split_ngram_parts                   The tensors into which that table is cut.
output_gate_type                    The activation of the gate after linear attention.
laurel_rank                         The width of the bypass beside attention.
activation_sparsity_pattern         For each layer, the share of the MLP's gates that is cut off.
linear_conv_kernel_dim              Tokens seen by the convolution before linear attention.
linear_.*_head_dim                  One side of a linear-attention head's state matrix.
linear_num_.*_heads                 Heads of a linear-attention layer.
num_(local_)?experts|n_routed_experts  Experts in a layer. All are in memory.
num_experts_per_tok|top_k_experts   Experts that a token uses. They set its cost.
(moe|expert)_intermediate_size      The inner width of one expert.
n_shared_experts                    Experts that every token uses.
.*shared_.*intermediate_size        The inner width of the expert that every token uses.
moe_latent_size                     The width in which the routed experts work.
swiglu_(limit|alpha)                The bound on an expert's gate, and the slope of its sigmoid.
moe_layers|mlp_layer_types          Which layers have experts.
interleave_moe_layer_step           Every this many layers, one has experts.
first_k_dense_.*|num_dense_layers   The first layers, which have a dense MLP.
decoder_sparse_step|moe_layer_freq  Every this many layers, one has experts.
mlp_only_layers                     Layers with a dense MLP in place of experts.
enable_moe_block                    Whether experts run beside each dense MLP.
use_double_wide_mlp                 Whether layers that share a cache have twice the MLP.
n_group                             Groups into which the experts are divided.
topk_group                          Groups within which a token may choose.
norm_topk_prob                      Whether the chosen experts' weights are made to sum to 1.
routed_scaling_factor               Multiplies the routed experts' output.
scoring_func|topk_method            How the router scores and chooses experts.
router_aux_loss_coef                The weight of the loss that spreads tokens over the experts.
router_jitter_noise                 Noise on the router's input in training.
.*_per_layer_input                  A size of the further embedding that each block gets.
num_nextn_predict_layers|.*mtp.*    Layers that predict further tokens. Only draft="mtp" runs them.
.*(dropout|pdrop)                   A dropout rate. It acts in training only.
initializer_range                   The standard deviation of fresh weights.
(bos|eos|pad)_token_id              The token that begins, ends or pads a sequence.
(torch_)?dtype                      The type in which the weights are stored.
quantization(_config)?              How the stored weights are quantized.
transformers_version                The version that wrote the file.
"""
_TABLE = [line.split(maxsplit=1) for line in _MEANINGS.strip().splitlines()]


def meaning(config: ModelConfig, field: str) -> str:
    if field in config.unknown:
        return f"Not a field of {config.family.name}. It is ignored."
    found = (text for pattern, text in _TABLE if re.fullmatch(pattern, field))
    return next(found, "A setting for other software. It changes neither sizes nor logits.")


def traps(config: ModelConfig) -> Iterator[str]:
    a, named = config.architecture, config.fields.get("sliding_window")
    attentions = [body for body in a.bodies if body.mixes_tokens]
    yield (
        f"vocab_size ({a.vocab_size:,}) is the embedding's size, not the tokenizer's. It is often "
        "rounded up, and then the tokenizer has fewer tokens."
    )
    ropes = [rope for d in attentions if (rope := getattr(d, "rope", None))]
    positions = config.get("max_position_embeddings")
    if yarn := next((rope for rope in ropes if rope.kind == "yarn"), None):
        yield (
            f"max_position_embeddings is {positions:,}. The model was trained on "
            f"{yarn.original_context:,} tokens, which YaRN stretches {yarn.factor:g} times, to "
            f"{int(yarn.original_context * yarn.factor):,}."
        )
    elif switch := next((rope for rope in ropes if rope.kind == "longrope"), None):
        yield (
            f"Past {switch.original_context:,} tokens every position turns at other frequencies, "
            "so a text that grows past that length is read a second time."
        )
    elif ropes and all(rope.factor == 1 for rope in ropes):
        yield (
            f"max_position_embeddings ({positions:,}) is the limit as configured. If the model "
            "card names a longer context, that needs rope_scaling, such as YaRN, which is off here."
        )
    if named and not any(getattr(d, "window", None) for d in attentions):
        yield f"sliding_window is {named}, but it is off: every layer sees and caches all tokens."
    last = [a.bodies[0], *(d for d in attentions if hasattr(d, "num_kv_heads"))][-1]
    heads, head_dim = (getattr(last, n, 0) for n in ("num_heads", "head_dim"))
    if hasattr(last, "num_kv_heads") and heads * head_dim != a.hidden_size:
        yield (
            f"head_dim is {head_dim}, not hidden_size / num_attention_heads "
            f"({a.hidden_size / heads:g}). Counts that assume the quotient are wrong."
        )
    if config.get("kv_lora_rank"):
        yield "num_key_value_heads does not size the cache here: kv_lora_rank does."
    if config.family.model_type == "gemma" and config.fields.get("hidden_act") == "gelu":
        yield 'hidden_act says "gelu", but Gemma was trained with its tanh approximation.'
