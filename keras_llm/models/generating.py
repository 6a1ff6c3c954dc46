"""The methods of a model that generate."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack, overload

import keras
import numpy as np

from keras_llm.backends import backend
from keras_llm.backends.devices import SWITCH, tries
from keras_llm.generation import options as generation_options
from keras_llm.generation.calls import Call, Completion
from keras_llm.generation.drafters import Drafter, ModelDrafter, NgramDrafter
from keras_llm.generation.engine import Engine
from keras_llm.generation.generator import Generator
from keras_llm.generation.grammar import Grammar
from keras_llm.generation.options import (
    GenerationOptions,
    Options,
    check_ids,
    check_length,
    resolve,
)
from keras_llm.generation.tokens import shared_length
from keras_llm.models.decoder import Decoder
from keras_llm.support.fields import Config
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
    min_new_tokens: No stop token is chosen before so many others.
    presence_penalty: Taken off the logit of every token that the new text has.
    frequency_penalty: Taken off it for each time that it has it.
    logit_bias: Added to the logits of some tokens, by their ids.
    json_schema: A dict or a Pydantic class, which the new text then satisfies.
    regex: Or a regular expression that it matches whole.
    choices: Or strings of which it is one.
    draft: `"ngram"` or a small model, whose guesses make decoding quicker and change no token.
    batch_size: The most prompts of this call that are in progress at once. Else 32.
    progress: Whether to show a bar. By default it does for more prompts than `batch_size`.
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
        return self._text_call(prompt, options, chat=False).texts()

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
            return self._text_call(messages, options, chat=True).texts()
        return self._text_call([messages], options, chat=True).texts()[0]

    def stream(self, prompt: str | Messages, **options: Any) -> Iterator[str]:
        """Yield, piece by piece, what `generate` returns for a text or `chat` for messages."""
        return self._text_call([prompt], options, chat=not isinstance(prompt, str)).stream()

    def generate_ids(
        self, prompts: Sequence[Sequence[int]], **options: Unpack[GenerationOptions]
    ) -> list[list[int]]:
        """Continue rows of token ids, of any lengths. A row's result ends with its stop token."""
        if options.get("stop"):
            raise ValueError("stop strings apply to text. Use stop_token_ids with generate_ids.")
        if keras.ops.is_tensor(prompts):
            prompts = keras.ops.convert_to_numpy(prompts)
        return self._call(prompts, options, CONTINUATION_TOKENS).ids()

    def complete(
        self, prompt: str | Messages, n: int = 1, logprobs: int = 0, **options: Any
    ) -> list[Completion]:
        """Continue a text or reply to messages `n` times, and say how likely each token was.

        `logprobs` is how many of the likeliest tokens to list at each place.
        """
        given, size = Config({"n": n, "logprobs": logprobs}, {}), self._vocab_size
        n, logprobs = given.count("n"), given.count("logprobs", least=0, most=size)
        call = self._text_call([prompt], options, chat=not isinstance(prompt, str))
        return replace(call, prompts=list(call.prompts) * n, logprobs=logprobs).completions()

    def score(
        self,
        prompts: Any,
        continuations: Any,
        *,
        batch_size: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """The log-probability of each continuation after its prompt, summed over its tokens.

        Args:
            prompts: A list of texts, of conversations or of lists of ids. One text serves for all.
            continuations: A list of texts, or of lists of ids. One text gives one number.
        """
        if isinstance(continuations, str) and isinstance(prompts, str):
            return self.score([prompts], [continuations])[0]
        if isinstance(prompts, str):
            prompts = [prompts] * len(continuations)
        if isinstance(continuations, str) or len(prompts) != len(continuations):
            raise ValueError("Give score a list of continuations, with one for each prompt.")
        rows, scored, context = [], [], self._decoder.architecture.longest_text
        for index, pair in enumerate(zip(prompts, continuations, strict=True)):
            before, after = (
                check_ids(p, self._vocab_size, f"Pair {index}") for p in self._ids(*pair)
            )
            if not before or len(before + after) > context:
                raise ValueError(
                    f"Pair {index} has {len(before)} and {len(after)} tokens. A prompt needs at "
                    f"least one, and both have to fit in the context of {context}."
                )
            rows.append(np.array(before + after, "int32"))
            scored.append(len(after))
        given = {"max_new_tokens": 0, "batch_size": batch_size, "progress": progress}
        options = resolve(given, {}, end_ids=[], vocab_size=self._vocab_size, default_length=0)
        return Call(self._current_generator(), rows, options, logprobs=0, scored=scored).scores()

    def _ids(self, prompt: Any, continuation: Any) -> tuple[Any, Any]:
        """Texts are encoded together, as in training. A token across the seam counts as new."""
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        if not (is_chat or isinstance(prompt, str) or isinstance(continuation, str)):
            return prompt, continuation
        tokenizer = self._decoder.required_tokenizer()
        if is_chat:
            prompt = _chat_ids(tokenizer, prompt, {})
        if not isinstance(prompt, str):
            is_text = isinstance(continuation, str)
            return prompt, tokenizer.encode(continuation, False) if is_text else continuation
        alone = tokenizer.encode(prompt)
        if not isinstance(continuation, str):
            return alone, continuation
        both = tokenizer.encode(prompt + continuation)
        if shared := shared_length(alone, both):
            return both[:shared], both[shared:]
        return alone, tokenizer.encode(continuation, add_special_tokens=False)

    @property
    def _vocab_size(self) -> int:
        return self._decoder.architecture.vocab_size

    def _text_call(self, prompts: Sequence[Any], options: Mapping[str, Any], chat: bool) -> Call:
        tokenizer = self._decoder.required_tokenizer()
        variables = {k: v for k, v in options.items() if chat and k not in generation_options.NAMES}
        options = {k: v for k, v in options.items() if k not in variables}
        rows = (
            _chat_ids(tokenizer, p, variables) if chat else tokenizer.encode(p) for p in prompts
        )
        call = self._call(rows, options, REPLY_TOKENS if chat else CONTINUATION_TOKENS)
        shown = codec_of(tokenizer).markers(self._decoder.end_ids()) if chat else ()
        # A reply starts afresh, and a continuation keeps its leading space.
        afresh = chat and not variables.get("continue_final_message")

        def text_of(prompt: np.ndarray) -> TextStream:
            return TextStream(
                tokenizer, call.options.stop, () if afresh else prompt.tolist(), shown
            )

        return replace(call, text_of=text_of, is_chat=chat)

    def _call(self, prompts: Iterable[Any], given: Mapping[str, Any], default_length: int) -> Call:
        options, grammar = self._decoder.generation_options(given, default_length), None
        rows = [np.array(row, "int32") for row in self._checked(prompts, options)]
        if options.constraint:
            codec = codec_of(self._decoder.required_tokenizer())
            grammar = Grammar.of(options.constraint, codec, self._vocab_size)
        drafter = self._drafter(given.get("draft"))
        return Call(self._current_generator(), rows, options, grammar=grammar, new_drafter=drafter)

    def _drafter(self, draft: Any) -> Callable[[], Drafter] | None:
        if draft is None:
            return None
        if isinstance(draft, str) and draft == "ngram":
            return NgramDrafter
        if not isinstance(draft, Generating):
            raise ValueError(f'draft is {draft!r:.60}, but must be "ngram" or a model.')
        ours, theirs = self._decoder.tokenizer, draft._decoder.tokenizer
        if not (
            codec_of(ours).vocabulary_digest == codec_of(theirs).vocabulary_digest
            if ours and theirs
            else self._vocab_size == draft._vocab_size
        ):
            raise ValueError(
                "The draft model has another tokenizer. Give one with the same tokens."
            )
        return functools.partial(ModelDrafter, draft._current_generator().as_draft)

    def _checked(
        self, prompts: Iterable[Any], options: Options | None = None
    ) -> Iterator[list[int]]:
        for index, prompt in enumerate(prompts):
            row = check_ids(prompt, self._vocab_size, f"Prompt {index}")
            check_length(row, self._decoder.architecture.longest_text)
            if options:
                options.check_room(row)
            yield row

    def _current_generator(self) -> Generator:
        """Steps read the weights' present values, but LoRA or `quantize` adds weights."""
        with _making_generator:
            variables = self.weights
            known = self._generator.engine.variables if self._generator else []
            if self._generator is None or list(map(id, known)) != list(map(id, variables)):
                with backend.beside(variables[0]):
                    warn_if_slow(variables)
                    engine = Engine(self._decoder, variables)
                self._generator = Generator(engine)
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
