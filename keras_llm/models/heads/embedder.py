"""A vector for each text."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.checkpoints.sentence_folder import POOLINGS, read_recipe, write_recipe
from keras_llm.generation.options import PromptTooLongError
from keras_llm.generation.tokens import power_of_two
from keras_llm.layers.base import register
from keras_llm.models.backbone import Backbone
from keras_llm.models.decoder import Decoder
from keras_llm.models.heads import feeding
from keras_llm.models.heads.pooling import pool
from keras_llm.models.heads.task import Task
from keras_llm.models.inputs import MASK, with_mask
from keras_llm.models.io import saving
from keras_llm.text.tokenizer import codec_of
from keras_llm.utils.fields import Config

_SKIPPED = "prompt_length"  # an input [B, 1]: the first tokens, which the pooling leaves out


def usual_recipe(decoder: Decoder) -> dict[str, Any]:
    """What sentence-transformers does with a checkpoint that says nothing about it."""
    kind = (decoder.config.get("architectures") or ["ForCausalLM"])[0]
    templated = bool(decoder.tokenizer and decoder.tokenizer.chat_template)
    pooling = "lasttoken" if kind.endswith("ForCausalLM") else "mean"
    return {"pooling": pooling, "as_messages": templated}


@register
class Embedder(Task):
    """Gives a vector for each text, as sentence-transformers does.

    Args:
        backbone: A model's `backbone`. Its weights are shared, not copied.
        pooling: `"lasttoken"`, `"mean"`, `"weightedmean"`, `"mean_sqrt_len_tokens"`, `"max"` or
            `"cls"`; or several, whose results are joined.
        normalize: Give vectors of length 1.
        prompts: Texts to put before the input, by name.
        default_prompt_name: The one to use unless another is named.
        include_prompt: Pool over a prompt's tokens too.
        as_messages: Pass each text through the chat template, with its prompt as the system's.
        template_variables: For that template.
        lower_case: Turn texts into lower case.
        dense: The arguments of each `Dense` layer that follows the pooling.
        truncate_dim: `encode` keeps only so many dimensions.
        max_length: Longer texts are cut. The default is the tokenizer's limit, or the context.
    """

    def __init__(
        self,
        backbone: Backbone,
        pooling: str | Sequence[str] = "lasttoken",
        normalize: bool = False,
        *,
        prompts: Mapping[str, str] | None = None,
        default_prompt_name: str | None = None,
        include_prompt: bool = True,
        as_messages: bool = False,
        template_variables: Mapping[str, Any] | None = None,
        lower_case: bool = False,
        dense: Sequence[Mapping[str, Any]] = (),
        truncate_dim: int | None = None,
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, max_length, **kwargs)
        modes = [pooling] if isinstance(pooling, str) else list[Any](pooling) or [None]
        self.pooling = tuple(Config({"pooling": m}).choice("pooling", POOLINGS) for m in modes)
        self.normalize, self.include_prompt, self.lower_case = normalize, include_prompt, lower_case
        self.prompts, self.default_prompt_name = dict(prompts or {}), default_prompt_name
        self.as_messages, self.template_variables = as_messages, dict(template_variables or {})
        self.truncate_dim, width = truncate_dim, self._decoder.architecture.hidden_size * len(modes)
        self.dense = []
        for index, options in enumerate(dense):
            self.dense.append(keras.layers.Dense(**options, dtype="float32", name=f"dense_{index}"))
            with self._decoder.on_its_device():
                self.dense[-1].build((None, width))
            width = options["units"]
        self._width = width

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        dtype: Any = "auto",
        revision: str | None = None,
        token: str | bool | None = None,
        quantize: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a checkpoint with or without a head, and what sentence-transformers keeps beside it.

        Without those files, it does as that library does: a language model gives its last token
        and another its mean, and texts go through the chat template if there is one.

        Args:
            source: A Hub id, a folder or a `.keras` file.
            dtype: As in `keras_llm.from_pretrained`, and so are `revision`, `token`, `quantize`.
            **options: The constructor's. They overrule the folder's.

        Returns:
            The `Embedder`.

        Example:
            >>> embedder = keras_llm.Embedder.from_pretrained(source, pooling="mean")
        """
        backbone, loaded, saved = cls._load(source, dtype, revision, token, quantize)
        if saved is not None and not options:
            return saved
        decoder, values = loaded.decoder, list[np.ndarray]()
        if saved is not None:
            recipe, values = saved._settings(), list(map(backend.to_numpy, saved._own_weights()))
        elif found := loaded.source and read_recipe(loaded.source):
            recipe, values = found
            if recipe["max_length"]:
                recipe["max_length"] = min(recipe["max_length"], decoder.architecture.context)
        else:
            recipe = usual_recipe(decoder)
        model = cls(backbone, **recipe | options)
        if "dense" not in options:
            model._set_own_weights(values)
        return model

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        skipped = inputs.get(_SKIPPED, 0) if isinstance(inputs, Mapping) else 0
        inputs = with_mask(inputs)
        real = ops.cast(inputs[MASK], "bool")
        return self._pooled(self.backbone(inputs, training=training), real, skipped)

    def _pooled(self, hidden: Tensor, real: Tensor, skipped: Tensor) -> Tensor:
        positions = ops.cumsum(ops.cast(real, "int32"), 1)
        counted = real & (positions > skipped)
        x = ops.concatenate([pool(hidden, counted, mode, positions) for mode in self.pooling], -1)
        for layer in self.dense:
            x = layer(x)
        if self.normalize:
            x = x * ops.rsqrt(ops.maximum(ops.sum(x * x, axis=-1, keepdims=True), 1e-24))
        return x

    def encode(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> np.ndarray:
        """Embed texts.

        Args:
            texts: They are batched by length.
            prompt_name: A key of `prompts`, such as `"query"`.
            prompt: A text in place of those.
            batch_size: The most texts in one pass.
            normalize_embeddings: Give vectors of length 1, after any truncation.
            truncate_dim: Keep only so many dimensions.

        Returns:
            Float32 vectors `[texts, dimensions]`, in order; or one vector for one string.

        Example:
            >>> vectors = keras_llm.Embedder(model.backbone).encode(["A cat.", "A dog."])
        """
        given = Config(
            {"batch_size": batch_size, "truncate_dim": truncate_dim or self.truncate_dim}
        )
        size, kept = given.count("batch_size"), given.optional_count("truncate_dim")
        if prompt is not None and prompt_name is not None:
            raise ValueError("Choose one of prompt and prompt_name.")
        if prompt is None and (name := prompt_name or self.default_prompt_name):
            name = Config({"prompt_name": name}).choice("prompt_name", [None, *self.prompts])
            prompt = self.prompts[name]
        items = [texts] if isinstance(texts, str) else feeding.as_items(list(texts))
        rows, skipped = self._rows(items or [], prompt=prompt or ""), self._prompt_length(prompt)
        vectors = np.empty((len(rows), self._width), "float32")
        for chosen in feeding.by_length(rows, size):
            batch = [rows[index] for index in chosen]
            if backend.compiles_shapes:  # so that few sizes need a program
                batch += [[]] * (min(power_of_two(len(batch), 1), size) - len(batch))
            inputs = feeding.padded(batch, self._decoder.architecture.context)
            inputs[_SKIPPED] = np.full((len(batch), 1), skipped, "int32")
            with self._decoder.on_its_device():
                vectors[chosen] = self.predict_on_batch(inputs)[: len(chosen)]
        vectors = np.ascontiguousarray(vectors[:, :kept])
        if normalize_embeddings:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors[0] if isinstance(texts, str) else vectors

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        max_shard_size: float = 2.0,
    ) -> None:
        """Write a folder for sentence-transformers, with any adapters merged.

        Args:
            folder: As for `CausalLM.save_pretrained`, and so are `dtype` and `max_shard_size`.

        Example:
            >>> keras_llm.Embedder(model.backbone).save_pretrained("embedder")
        """
        path = Path(folder).expanduser()
        saving.save_pretrained(self._decoder, path, dtype, max_shard_size, head=head_of(self))

    def save_gguf(
        self, path: str | os.PathLike[str], *, quantize: str | None = None, strict: bool = True
    ) -> None:
        """Write a file for llama.cpp, with the pooling.

        Args:
            path: As for `CausalLM.save_gguf`, and so are `quantize` and `strict`.

        Example:
            >>> keras_llm.Embedder(model.backbone).save_gguf("embedder.gguf")
        """
        from keras_llm.models.io.gguf_files import save_gguf  # its library is slow to import

        save_gguf(self._decoder, Path(path).expanduser(), quantize, strict, self._settings())

    def _row(self, item: Any, **variables: Any) -> tuple[list[int], bool]:
        prompt = variables.get("prompt", self.prompts.get(self.default_prompt_name or "", ""))
        if isinstance(item, str):
            prompt, item = (text.lower() if self.lower_case else text for text in (prompt, item))
            turns = [{"role": "system", "content": prompt}] if prompt else []
            item = (
                [*turns, {"role": "user", "content": item}] if self.as_messages else prompt + item
            )
        return super()._row(item, **self.template_variables)

    def _prompt_length(self, prompt: str | None) -> int:
        if not prompt or self.include_prompt or self.as_messages:
            return 0
        ids = self._row("", prompt=prompt)[0]
        return len(ids) - (ids[-1] in codec_of(self._decoder.required_tokenizer()).special_tokens)

    def _settings(self) -> dict[str, Any]:
        names = "normalize default_prompt_name include_prompt as_messages lower_case truncate_dim"
        kept = ("units", "use_bias", "activation")
        return super()._settings() | {
            **{name: getattr(self, name) for name in names.split()},
            "pooling": list(self.pooling),
            "prompts": dict(self.prompts),
            "template_variables": dict(self.template_variables),
            "dense": [{name: layer.get_config()[name] for name in kept} for layer in self.dense],
        }


def head_of(embedder: Embedder) -> saving.Head:
    config = embedder._decoder.config
    write = functools.partial(
        write_recipe,
        recipe=embedder._settings(),
        arrays=list(map(backend.to_numpy, embedder._own_weights())),
        width=config.architecture.hidden_size,
    )
    return saving.Head(None, {"architectures": [f"{config.family.transformers_stem}Model"]}, write)


def row_to_embed(embedder: Embedder, item: str | list[int], context: int) -> list[int]:
    """For a server, which refuses what `encode` would cut."""
    row, was_cut = embedder._row(item)
    if was_cut or len(row) > context:
        size = f"over {len(row)} tokens" if was_cut else f"{len(row)} tokens"
        raise PromptTooLongError(size, min(embedder._limit, context))
    return row


def vector_of(embedder: Embedder, hidden: Tensor, length: int) -> np.ndarray:
    """From the hidden states [1, T, width] of such a row, which is padded on the right."""
    real = ops.arange(hidden.shape[1])[None] < length
    skipped = embedder._prompt_length(embedder.prompts.get(embedder.default_prompt_name or ""))
    return backend.to_numpy(embedder._pooled(hidden, real, skipped))[0, : embedder.truncate_dim]
