"""What a sentence-transformers folder says to do around its model. No Keras is imported."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from keras_llm.checkpoints.source import Source
from keras_llm.checkpoints.tensors import SINGLE, read_header
from keras_llm.checkpoints.writer import write_file
from keras_llm.utils.fields import Config
from keras_llm.utils.files import read_optional_json, read_text, write_json
from keras_llm.utils.links import stays_inside

# Each with its older flag, in the order in which several are joined.
POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": "linear", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
_MODULES, _READING, _GENERAL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


def _class_name(source: Source) -> str:
    return str((source.config().get("architectures") or [""])[0])


def is_for_embedding(source: Source) -> bool:
    """It is sentence-transformers', or was saved with no head."""
    kind = _class_name(source)
    is_bare = kind.endswith("Model") and not kind.endswith("LMHeadModel")
    return is_bare or source.config().architecture.is_two_way or has_recipe(source)


def reranking_recipe(source: Source) -> dict[str, Any] | None:
    """The arguments of a `Reranker`, for a `CrossEncoder`'s folder or a classifier's."""
    general = _settings(source, PurePath(_GENERAL)) if source.holds(_MODULES) else Config({})
    kind = _class_name(source)
    if general.get("model_type") != "CrossEncoder" and not kind.endswith("SequenceClassification"):
        return None
    variables = Config(_settings(source, PurePath(_READING)).section("processing_kwargs"))
    words = _settings(source, PurePath("1_LogitScore/config.json"))
    answers = [words.get(f"{truth}_token_id") for truth in ("true", "false")]
    return {
        "prompt": general.section("prompts").get(general.get("default_prompt_name")),
        "variables": variables.section("chat_template"),
        "answers": [token for token in answers if token is not None],
    }


def has_recipe(source: Source) -> bool:
    return source.holds(_MODULES) or bool(source.embedding_recipe())


def read_recipe(source: Source) -> tuple[dict[str, Any], list[np.ndarray]] | None:
    """The arguments of an `Embedder` and its own weights. None for a plain checkpoint."""
    if own := source.embedding_recipe():
        return own, []
    if not source.holds(_MODULES):
        return None
    try:
        listed = json.loads(read_text(source.folder / _MODULES))
        modules = [(m["type"].rpartition(".")[2], PurePath(m["path"])) for m in listed]
        foreign = [m["type"] for m in listed if not m["type"].startswith("sentence_transformers.")]
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{source.name}: {_MODULES} is malformed: {error!r}.") from error
    kinds = [kind for kind, _ in modules]
    normalize = kinds[-1:] == ["Normalize"]
    usual = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense")]
    usual += ["Normalize"] if normalize else []
    if foreign or kinds != usual or not all(stays_inside(path) for _, path in modules):
        raise ValueError(
            f"{source.name} has the modules {', '.join(foreign or kinds)}. Supported are its own "
            "Transformer and Pooling, then any Dense, and then Normalize."
        )
    general = _settings(source, PurePath(_GENERAL))
    general.choice("model_type", ["SentenceTransformer", None])
    pooling = _settings(source, modules[1][1] / "config.json", include_prompt=True)
    flagged = [mode for mode, flag in POOLINGS.items() if pooling.flag(f"pooling_mode_{flag}")]
    dense = [_dense(source, path) for kind, path in modules if kind == "Dense"]
    recipe = _reading(_settings(source, PurePath(_READING))) | {
        "pooling": pooling.get("pooling_mode") or flagged or "mean",
        "include_prompt": pooling.flag("include_prompt"),
        "dense": [options for options, _ in dense],
        "normalize": normalize,
        "prompts": general.section("prompts"),
        "default_prompt_name": general.get("default_prompt_name"),
        "truncate_dim": general.optional_count("truncate_dim"),
    }
    return recipe, [array for _, arrays in dense for array in arrays]


def _settings(source: Source, file: PurePath, **defaults: Any) -> Config:
    source.fetch([file.as_posix()])
    return Config(read_optional_json(source.folder / file), defaults, f"{file}: ")


def _reading(settings: Config) -> dict[str, Any]:
    """How a text becomes tokens."""
    settings.choice("transformer_task", ["feature-extraction", None])
    settings.choice("module_output_name", ["token_embeddings", None])
    for name in ("model", "tokenizer", "config", "processor"):
        for suffix in ("args", "kwargs"):
            settings.choice(f"{name}_{suffix}", [None, {}])
    processing = Config(
        settings.section("processing_kwargs"), {}, f"{settings.prefix}processing_kwargs."
    )
    variables = processing.section("chat_template")
    for name in processing.unread():
        processing.choice(name, [None, {}])
    message = Config(settings.section("modality_config"), {}, settings.prefix).section("message")
    return {
        "max_length": settings.optional_count("max_seq_length", most=2**30),
        "lower_case": settings.flag("do_lower_case"),
        "as_messages": bool(message),
        "template_variables": variables,
    }


def _dense(source: Source, folder: PurePath) -> tuple[dict[str, Any], list[np.ndarray]]:
    settings = _settings(source, folder / "config.json", bias=True, activation_function="Tanh")
    settings.choice("module_input_name", ["sentence_embedding", None])
    settings.choice("use_residual", [False, None])
    activation = str(settings.get("activation_function")).rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        settings.refuse("activation_function", f"one of Torch's {', '.join(_ACTIVATIONS)}")
    source.fetch([(folder / SINGLE).as_posix()])
    if not (file := source.folder / folder / SINGLE).is_file():
        raise FileNotFoundError(f"{source.name} has no {folder / SINGLE}.")
    tensors = {tensor.name: tensor.read().astype("float32").T for tensor in read_header(file)}
    options = {"units": settings.count("out_features"), "use_bias": settings.flag("bias")}
    arrays = [tensors[name] for name in ("linear.weight", "linear.bias") if name in tensors]
    return options | {"activation": _ACTIVATIONS[activation]}, arrays


def write_recipe(
    folder: Path, recipe: dict[str, Any], arrays: list[np.ndarray], width: int
) -> None:
    """The reverse of `read_recipe`. `width` is that of the hidden states."""
    pooling = {"embedding_dimension": width, "pooling_mode": recipe["pooling"]}
    modules = [("Pooling", pooling | {"include_prompt": recipe["include_prompt"]})]
    tensors, weights = dict[int, dict[str, np.ndarray]](), iter(arrays)
    activations = {ours: theirs for theirs, ours in _ACTIVATIONS.items()}
    for dense in recipe["dense"]:
        own = tensors[len(modules) + 1] = {"linear.weight": next(weights).T}
        own |= {"linear.bias": next(weights)} if dense["use_bias"] else {}
        shape = dict(zip(("out_features", "in_features"), own["linear.weight"].shape, strict=True))
        name = activations[Config(dense, {}, "A Dense layer's ").choice("activation", activations)]
        activation = f"torch.nn.modules.{'linear' if name == 'Identity' else 'activation'}.{name}"
        modules += [
            ("Dense", shape | {"bias": dense["use_bias"], "activation_function": activation})
        ]
    modules += [("Normalize", {})] * recipe["normalize"]

    listed = []
    for index, (kind, settings) in enumerate([("Transformer", {}), *modules]):
        path, module = f"{index}_{kind}" if index else "", f"sentence_transformers.models.{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": module})
        if settings:
            (folder / path).mkdir()
            write_json(folder / path / "config.json", settings)
        if index in tensors:
            write_file(folder / path / SINGLE, tensors[index], {"format": "pt"})
    write_json(folder / _MODULES, listed)
    general = {name: recipe[name] for name in ("prompts", "default_prompt_name", "truncate_dim")}
    write_json(folder / _GENERAL, general | {"model_type": "SentenceTransformer"})
    write_json(folder / _READING, _reading_settings(recipe))


def _reading_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    hidden = {"method": "forward", "method_output_name": "last_hidden_state"}
    inputs = {"text": hidden} | (
        {"message": hidden | {"format": "flat"}} if recipe["as_messages"] else {}
    )
    return {
        "max_seq_length": recipe["max_length"],
        "do_lower_case": recipe["lower_case"],
        "modality_config": inputs,
        "module_output_name": "token_embeddings",
        "processing_kwargs": {"chat_template": recipe["template_variables"]},
    }


def recipe_files(folder: Path) -> list[Path]:
    """Those of an earlier output."""
    if not (folder / _MODULES).is_file():
        return []
    modules = (
        p for p in folder.iterdir() if re.fullmatch(r"\d+_(Pooling|Dense|Normalize)", p.name)
    )
    inner = [module / name for module in modules for name in ("config.json", SINGLE)]
    return [folder / _MODULES, folder / _READING, folder / _GENERAL, *inner]
