"""The methods of a model that generate."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack, overload

import keras

from keras_llm.backends import backend
from keras_llm.backends.devices import SWITCH, tries
from keras_llm.generation import options as generation_options
from keras_llm.generation.engine import Engine
from keras_llm.generation.generator import Generator
from keras_llm.generation.loop import check_length
from keras_llm.generation.options import GenerationOptions, Options, check_ids
from keras_llm.models.decoder import Decoder
from keras_llm.text import Tokenizer
from keras_llm.text.chat import Chat
from keras_llm.text.streaming import TextStream
from keras_llm.text.tokenizer import Messages, codec_of

CONTINUATION_TOKENS, REPLY_TOKENS = 256, 1024
_making_generator = threading.Lock()


class Generating:
    """Every method takes these options. An omitted one comes from generation_config.json.

    max_new_tokens: The most tokens to add. Else 256, or 1,024 for a conversation.
    temperature: Divides the logits. 0 is greedy.
    top_k: Sample among this many of the likeliest tokens. 0 allows all. Else 50.
    top_p: Sample among the fewest tokens whose probabilities reach this sum.
    min_p: Drop tokens less likely than this share of the likeliest.
    repetition_penalty: Above 1, makes tokens that have occurred less likely.
    seed: Makes sampling repeatable.
    stop_token_ids: Tokens that end a row. `[]` never stops early.
    stop: A string or several that end a text, and are left out of it.
    """

    weights: list[keras.Variable]
    _decoder: Decoder
    _generator: Generator | None = None

    @overload
    def generate(self, prompt: str, **options: Unpack[GenerationOptions]) -> str: ...
    @overload
    def generate(self, prompt: list[str], **options: Unpack[GenerationOptions]) -> list[str]: ...
    def generate(
        self, prompt: str | list[str], **options: Unpack[GenerationOptions]
    ) -> str | list[str]:
        """Continue a text, or each of a list, and return the new text only."""
        if isinstance(prompt, str):
            return self.generate([prompt], **options)[0]
        if not isinstance(prompt, list | tuple) or not all(isinstance(p, str) for p in prompt):
            raise TypeError(
                "generate takes a string or a list of strings. Use chat for messages, and "
                "generate_ids for token ids."
            )
        return _join(self._pieces(prompt, options, chat=False), len(prompt))

    @overload
    def chat(self, messages: Messages, **options: Any) -> str: ...
    @overload
    def chat(self, messages: Sequence[Messages], **options: Any) -> list[str]: ...
    def chat(self, messages: Any, **options: Any) -> str | list[str]:
        """Reply to `[{"role": "user", "content": "Hi"}, ...]`, or to each of a list of such lists.

        Other keywords than the options go to the chat template, as `enable_thinking=False` does.
        These three do not:

        continue_final_message: Go on with the last message, and open no new turn.
        chat_template: A template, or the name of one of the checkpoint's.
        sanitize_control_tokens: False lets a message hold special tokens, as transformers does.
        """
        if isinstance(messages, list) and all(isinstance(m, list | tuple) for m in messages):
            return _join(self._pieces(messages, options, chat=True), len(messages))
        return _join(self._pieces([messages], options, chat=True), 1)[0]

    def stream(self, prompt: str | Messages, **options: Any) -> Iterator[str]:
        """Yield, piece by piece, what `generate` returns for a text or `chat` for messages."""
        pieces = self._pieces([prompt], options, chat=not isinstance(prompt, str))
        return (piece for _, piece in pieces)

    def generate_ids(
        self, prompts: Sequence[Sequence[int]], **options: Unpack[GenerationOptions]
    ) -> list[list[int]]:
        """Continue rows of token ids, of any lengths. A row's result ends with its stop token."""
        if options.get("stop"):
            raise ValueError("stop strings apply to text. Use stop_token_ids with generate_ids.")
        if keras.ops.is_tensor(prompts):
            prompts = keras.ops.convert_to_numpy(prompts)
        resolved = self._decoder.generation_options(options, CONTINUATION_TOKENS)
        return self._current_generator().ids(self._checked(prompts, resolved), resolved)

    def _pieces(
        self, prompts: Sequence[Any], options: Mapping[str, Any], chat: bool
    ) -> Iterator[tuple[int, str]]:
        """Checks everything now, and generates when the result is read."""
        tokenizer = self._decoder.required_tokenizer()
        variables = {k: v for k, v in options.items() if chat and k not in generation_options.NAMES}
        options = {k: v for k, v in options.items() if k not in variables}
        resolved = self._decoder.generation_options(
            options, REPLY_TOKENS if chat else CONTINUATION_TOKENS
        )
        rows = [
            _chat_ids(tokenizer, p, variables) if chat else tokenizer.encode(p) for p in prompts
        ]
        rows = self._checked(rows, resolved)
        shown = codec_of(tokenizer).markers(self._decoder.end_ids()) if chat else ()
        # A reply starts afresh, and a continuation keeps its leading space.
        afresh = chat and not variables.get("continue_final_message")
        texts = [TextStream(tokenizer, resolved.stop, () if afresh else row, shown) for row in rows]
        return self._current_generator().pieces(rows, resolved, texts, chat)

    def _checked(
        self, prompts: Sequence[Sequence[int]], options: Options | None = None
    ) -> list[list[int]]:
        architecture = self._decoder.architecture
        rows = [check_ids(p, architecture.vocab_size, f"Prompt {i}") for i, p in enumerate(prompts)]
        for row in rows:
            check_length(row, architecture.longest_text)
            if options:
                options.check_room(row)
        return rows

    def _current_generator(self) -> Generator:
        """Steps read the weights' present values, but LoRA or `quantize` adds weights."""
        with _making_generator:
            variables = self.weights
            known = self._generator.engine.variables if self._generator else []
            if self._generator is None or list(map(id, known)) != list(map(id, variables)):
                with backend.beside(variables[0]):
                    warn_if_slow(variables)
                    engine = Engine(self._decoder, variables)
                self._generator = Generator(engine, self._decoder.architecture)
            return self._generator


def _chat_ids(tokenizer: Tokenizer, messages: Messages, variables: dict[str, Any]) -> list[int]:
    chat = Chat(codec_of(tokenizer), messages, variables)
    if unread := chat.unread():
        raise TypeError(
            f"{unread[0]!r} is neither a variable of this chat template nor one of the "
            f"options {', '.join(generation_options.NAMES)}."
        )
    return chat.ids()


def warn_if_slow(variables: list[keras.Variable]) -> None:
    dtypes = {variable.dtype for variable in variables if "/packed_" not in variable.path}
    narrow = sorted(dtypes & {"bfloat16", "float16", "int8"})
    if narrow and backend.device() == "cpu" and not backend.narrow_types_on_cpu:
        kind = "quantised" if "int8" in narrow else narrow[-1]  # int4 is packed in int8
        warnings.warn(
            f"On a CPU, {keras.config.backend()} multiplies {kind} weights more slowly "
            'than float32. For speed, load the model with quantize="bf16", "q8" or "q4".',
            stacklevel=2,
        )
    unpacks = any("/packed_" in variable.path for variable in variables) and not tries("kernels")
    if unpacks and keras.config.backend() == "torch" and "kernels" in backend.trial_routes():
        warnings.warn(
            "On a GPU, Torch unpacks the weights in every step, which is slow. If `keras-llm "
            f"doctor` passes the kernels here, set {SWITCH}=kernels.",
            stacklevel=2,
        )


def _join(pieces: Iterator[tuple[int, str]], rows: int) -> list[str]:
    texts: list[list[str]] = [[] for _ in range(rows)]
    for row, piece in pieces:
        texts[row].append(piece)
    return ["".join(text) for text in texts]
