"""Tiny multimodal checkpoints, with transformers' pixels, ids and logits for one conversation.

Two of its processors need torchvision, which conda-forge has for the CPU. To record, with AVX2:

    micromamba create -p ENV -c conda-forge pytorch-cpu torchvision pip
    ENV/bin/pip install transformers num2words lazy-loader ml_dtypes "pillow>=13"
    PYTHONPATH=. ENV/bin/python tests/tiny_vision.py [NAME ...]
"""

import json
import sys

import numpy as np

from keras_llm.families.tiny import CONFIGS
from tiny import FIXTURES, write_checkpoint

FOLDER = FIXTURES / "vision"
NEW_TOKENS, CHUNK = 6, 256
# They follow the 96 of the tiny tokenizer.
TOKENS = [
    *"<image> <fake_token_around_image> <global-img> <end_of_utterance>".split(),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    *"<start_of_image> <end_of_image> <image_soft_token> [IMG] [IMG_BREAK] [IMG_END]".split(),
    *"<|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|> <|video|> <|image|>".split(),
    *"<|patch|> <|image_start|> <|image_end|> <|tile_x_separator|> <|tile_y_separator|>".split(),
    "\n",
]
ID = {token: 96 + index for index, token in enumerate(TOKENS)}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{% if part.type == 'image' %}MARKER"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "patch_size": 4}
TOWER |= {"num_attention_heads": 2}
SIGLIP = TOWER | {"image_size": 16}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
GEMMA_IDS = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}


def _text(name, **changes):
    return CONFIGS[name] | {"vocab_size": 128, "pad_token_id": 0} | changes


def _smolvlm(model_type, stem, **settings):
    config = {"model_type": model_type, "image_token_id": ID["<image>"], "pad_token_id": 0}
    config |= {"text_config": _text("llama", tie_word_embeddings=False), "vision_config": SIGLIP}
    settings |= {"size": {"longest_edge": 40}, "max_image_size": {"longest_edge": 16}}
    return config, (stem, stem), settings, {"image_seq_len": 4}, "<image>"


def _gemma3():
    config = {f"{name}_token_index": ID[token] for name, token in GEMMA_IDS.items()}
    config |= {"model_type": "gemma3", "mm_tokens_per_image": 16}
    # Heads of 16, which the attention kernel takes.
    config |= {"text_config": _text("gemma3", head_dim=16, sliding_window=12)}
    config |= {"vision_config": SIGLIP | {"image_size": 32, "vision_use_head": False}}
    settings = {"size": {"height": 32, "width": 32}}
    return config, ("Gemma3", "Gemma3"), settings, {"image_seq_length": 16}, "<start_of_image>"


def _gemma4(name, attention, **vision):
    kind, stem = ("gemma4", "Gemma4") if "unified" not in name else (name, "Gemma4Unified")
    config = {f"{key}_token_id": ID[token] for key, token in GEMMA_IDS.items()}
    text = _text(name, use_bidirectional_attention=attention, pad_token_id=3)
    text |= {"vocab_size_per_layer_input": 128} if kind == "gemma4" else {}
    sizes = {"patch_size": 2, "pooling_kernel_size": 3}
    config |= {"model_type": kind, "text_config": text, "vision_config": vision | sizes}
    return config, (stem, stem), sizes | {"max_soft_tokens": 70}, {}, "<image_soft_token>"


def _mistral3(name, **fields):
    config = {"model_type": "mistral3", "image_token_index": ID["[IMG]"], **fields}
    config |= {"text_config": _text(name), "vision_config": TOWER | {"model_type": "pixtral"}}
    settings = {"size": {"longest_edge": 44}, "patch_size": 4}
    own = {"patch_size": 4, "spatial_merge_size": 2}
    return config, ("Pixtral", "Pixtral"), settings, own, "[IMG]"


def _llama4():
    vision = SIGLIP | {"intermediate_size": 64, "vision_output_dim": 24}
    vision |= {"projector_input_dim": 24, "projector_output_dim": 24}
    config = {"model_type": "llama4", "image_token_index": ID["<|patch|>"]}
    config |= {"text_config": _text("llama4"), "vision_config": vision}
    settings = {"size": {"height": 16, "width": 16}, "max_patches": 6}
    return config, ("Llama4", "Llama4"), settings, {"patch_size": 4}, "<|image|>"


def _qwen(kind, name, sections, processor="Qwen3VL", text=(), **vision):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections}
    text = _text(name, model_type=f"{kind}_text", rope_parameters=rope, **dict(text))
    for field in ("rope_scaling", "rope_theta", "use_sliding_window", "max_window_layers"):
        text.pop(field, None)
    vision |= {"hidden_size": 16, "intermediate_size": 24, "depth": 3, "num_heads": 2}
    vision |= {"patch_size": 4, "out_hidden_size": text["hidden_size"]}
    vision |= {} if kind == "qwen2_5_vl" else {"num_position_embeddings": 25}
    config = {"model_type": kind, "text_config": text, "vision_config": vision}
    config |= {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]}
    settings = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1600}}
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return config, (processor, "Qwen2VL"), settings, {}, marker


_GEMMA4 = TOWER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 256}
_WINDOWS = {"window_size": 16, "fullatt_block_indexes": [1]}
CASES = {
    "idefics3": _smolvlm("idefics3", "Idefics3"),
    "smolvlm": _smolvlm("smolvlm", "SmolVLM", do_image_splitting=False),
    "gemma3": _gemma3(),
    "gemma4": _gemma4("gemma4", None, **_GEMMA4, use_clipped_linears=True),
    "gemma4_moe": _gemma4("gemma4_moe", "vision", **_GEMMA4, standardize=True),
    "gemma4_unified": _gemma4(
        "gemma4_unified", "vision", mm_embed_dim=24, output_proj_dims=24, mm_posemb_size=70
    ),
    "mistral3": _mistral3("ministral3", multimodal_projector_bias=True),
    "mistral4": _mistral3("mistral4"),
    "llama4": _llama4(),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl", "qwen2", [1, 1, 2], "Qwen2_5_VL", {"hidden_size": 32}, **_WINDOWS
    ),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3", [2, 1, 1], deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe",
        "qwen3_moe",
        [2, 1, 1],
        text={"moe_intermediate_size": 12},
        deepstack_visual_indexes=[1],
    ),
    "qwen3_5": _qwen("qwen3_5", "qwen3_5", [1, 1, 1], text={"partial_rotary_factor": 0.5}),
    "qwen3_5_moe": _qwen("qwen3_5_moe", "qwen3_5_moe", [1, 1, 0]),
    "qwen4": _qwen("qwen4", "qwen4", [1, 1, 1]),
    "qwen4_moe": _qwen("qwen4_moe", "qwen4_moe", [1, 1, 1]),
}
NEED_TORCHVISION = ("gemma4_unified", "llama4")


def picture(height, width, seed=0):
    """Blotches of colour, under noise."""
    random = np.random.default_rng([height, width, seed])
    blotches = random.integers(32, 224, (height // 5 + 1, width // 5 + 1, 3))
    smooth = blotches.repeat(5, 0).repeat(5, 1)[:height, :width]
    return (smooth + random.integers(-32, 32, smooth.shape)).astype("uint8")


PICTURES = [picture(37, 61), picture(50, 23)]


def asking(text, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def conversation(filler, pictures=PICTURES):
    """Two turns with an image each. The reply between them has so many more tokens."""
    reply = "It is" + "".join(chr(97 + n * n % 26) for n in range(filler))
    said = [{"role": "assistant", "content": reply}]
    return asking("What is it?", pictures[0]) + said + asking("And that?", pictures[1])


def _write_tokenizer(folder, marker):
    import tokenizers

    pipeline = tokenizers.Tokenizer.from_file(str(FIXTURES / "tokenizer/tokenizer.json"))
    pipeline.add_special_tokens(TOKENS[:-1])
    pipeline.add_tokens(TOKENS[-1:])
    (folder / "tokenizer.json").write_text(pipeline.to_str())
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if marker in GEMMA_IDS.values():
        named = GEMMA_IDS | dict.fromkeys(("audio", "boa", "eoa"), "<|video_pad|>")
        settings["extra_special_tokens"] = {f"{name}_token": v for name, v in named.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKER", marker))


def image_processor(name, **changes):
    """transformers', on Pillow where it has one."""
    import transformers

    _, (_, stem), settings, *_ = CASES[name]
    kind = f"{stem}ImageProcessor{'' if name in NEED_TORCHVISION else 'Pil'}"
    return getattr(transformers, kind)(**settings | changes)


def _processor(name, folder):
    import inspect

    import transformers

    _, (stem, _), _, own, marker = CASES[name]
    kind = getattr(transformers, f"{stem}Processor")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    own = own | {"image_processor": image_processor(name), "tokenizer": tokenizer}
    others = {
        "video_processor": f"{'Qwen2VL' if stem == 'Qwen2_5_VL' else stem}VideoProcessor",
        "feature_extractor": f"{stem}AudioFeatureExtractor",
    }
    for key in others.keys() & inspect.signature(kind.__init__).parameters.keys():
        own[key] = getattr(transformers, others[key])()
    return kind(**own, chat_template=TEMPLATE.replace("MARKER", marker))


def _write(name, folder):
    from safetensors.torch import load_file, save_file

    # Gemma 4's scores are unscaled. With larger weights, float32's own error would pass 1e-4.
    write_checkpoint(folder, CASES[name][0], "bfloat16", std=0.15 if name == "gemma4" else 0.25)
    tensors = load_file(file := folder / "model.safetensors")
    for key, tensor in tensors.items():  # bounds that bind, and that differ
        if key.endswith(("_min", "_max")):
            tensors[key] = (1 + tensor.abs() * 4) * (1 if key.endswith("_max") else -1)
        elif ".std_" in key:
            tensors[key] = tensor.normal_()
    save_file(tensors, file, {"format": "pt"})
    _write_tokenizer(folder, CASES[name][-1])
    processor = _processor(name, folder).to_dict()
    processor["image_processor"]["image_processor_type"] = f"{CASES[name][1][1]}ImageProcessor"
    (folder / "processor_config.json").write_text(json.dumps(processor))


def judged(folder, inputs):
    """The whole model, and its logits."""
    import torch
    import transformers

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(folder, dtype="float32", **options).eval()
    with torch.no_grad():
        logits = model(**{k: torch.as_tensor(v) for k, v in inputs.items()}).logits
    return model, logits[0].numpy()


def record(name):
    from PIL import Image

    if not (folder := FOLDER / name).exists():
        _write(name, folder)
    processor, images = _processor(name, folder), [*map(Image.fromarray, PICTURES)]

    def inputs_for(filler):
        text = processor.apply_chat_template(conversation(filler), add_generation_prompt=True)
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        found = processor(text=[text], images=[images], **options)
        return {k: v.float() if v.is_floating_point() else v for k, v in found.items()}

    config = CASES[name][0]
    token = config.get("image_token_id") or config["image_token_index"]
    # The last image's last token but two begins a chunk.
    filler = CHUNK - int(np.flatnonzero(inputs_for(0)["input_ids"][0] == token)[-3])
    model, logits = judged(folder, inputs := inputs_for(filler))
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(**inputs, **options, max_new_tokens=NEW_TOKENS, eos_token_id=None)
    places = np.union1d(np.arange(0, len(logits), 7), np.arange(CHUNK - 6, len(logits)))
    arrays = {f"inputs.{key}": value.numpy() for key, value in inputs.items()}
    arrays |= {"places": places, "logits": logits[places], "filler": np.array([filler])}
    arrays |= {"new_ids": made.sequences[0, -NEW_TOKENS:].numpy()}
    arrays |= {"new_logits": np.concatenate([step.numpy() for step in made.logits])}
    np.savez_compressed(folder / "expected.npz", **arrays)


def expected(name):
    arrays = dict(np.load(FOLDER / name / "expected.npz"))
    inputs = {k.removeprefix("inputs."): v for k, v in arrays.items() if k.startswith("inputs.")}
    return arrays | {"inputs": inputs, "messages": conversation(int(arrays["filler"][0]))}


if __name__ == "__main__":
    for each in sys.argv[1:] or CASES:
        record(each)
