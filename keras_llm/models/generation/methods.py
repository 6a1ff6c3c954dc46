"""The methods of a model that generate.

The loop is `generation/scheduler.py`, and its plainest form `generation/eager.py`.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack, overload

import keras

from keras_llm.generation.cache.settings import checked
from keras_llm.generation.calls import Call
from keras_llm.generation.options import ChatOptions, GenerationOptions
from keras_llm.generation.transcripts import Completion
from keras_llm.models.decoder import Decoder
from keras_llm.models.generation.calling import Caller
from keras_llm.models.generation.generators import generator_for
from keras_llm.models.hooks.scope import scope_of
from keras_llm.text.tokenizer import Messages
from keras_llm.utils.fields import Config
from keras_llm.utils.keywords import with_keywords


def _setting(name: str, doc: str) -> Any:
    def get(model: Any) -> Any:
        return getattr(model._decoder.cache_settings, name)

    def put(model: Any, value: Any) -> None:
        decoder = model._decoder
        decoder.cache_settings = replace(decoder.cache_settings, **{name: checked(name, value)})

    return property(get, put, doc=f"{doc} It can be set, and None is the default.")


class Generating:
    """A mixin of `CausalLM`."""

    _decoder: Decoder

    kv_cache_memory = _setting("kv_cache_memory", "The KV cache's budget, in bytes or as `4GB`.")
    kv_cache_dtype = _setting("kv_cache_dtype", "`float32`, `bfloat16`, `float16` or `q8`.")
    prompt_cache = _setting("prompt_cache", "A folder that keeps prefixes for later processes.")
    prompt_cache_size = _setting("prompt_cache_size", "The most that that folder may hold.")

    @overload
    def generate(
        self,
        prompt: str,
        *,
        inputs_embeds: Any = None,
        images: Any = None,
        **options: Unpack[GenerationOptions],
    ) -> str: ...
    @overload
    def generate(
        self,
        prompt: list[str],
        *,
        inputs_embeds: Any = None,
        images: Any = None,
        **options: Unpack[GenerationOptions],
    ) -> list[str]: ...
    @overload
    def generate(self, *, inputs_embeds: Any, **options: Unpack[GenerationOptions]) -> Any: ...
    @with_keywords(GenerationOptions)
    def generate(
        self,
        prompt: Any = None,
        *,
        inputs_embeds: Any = None,
        images: Any = None,
        **options: Unpack[GenerationOptions],
    ) -> str | list[str]:
        """Continue a text.

        Args:
            prompt: A text, or a list of them.
            inputs_embeds: The prompt's vectors, `[length, width]`; or several, of any lengths.
            images: For each text, a list. The text has the family's marker in each one's place.

        Returns:
            The new text only, or a list.

        Example:
            >>> text = model.generate("The river", max_new_tokens=8)
        """
        if isinstance(prompt, str):
            return self.generate([prompt], inputs_embeds=inputs_embeds, images=images, **options)[0]
        are_texts = isinstance(prompt, list | tuple) and all(isinstance(p, str) for p in prompt)
        if not are_texts and (prompt is not None or inputs_embeds is None):
            raise TypeError(
                "generate takes a string or a list of strings. Use chat for messages, and "
                "generate_ids for token ids."
            )
        given = _with_caller_of_draft(options)
        texts = caller_of(self).texts(prompt, given, inputs_embeds, images).texts()
        is_one = prompt is None and len(getattr(inputs_embeds, "shape", ())) == 2
        return texts[0] if is_one else texts

    @overload
    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> str: ...
    @overload
    def chat(self, messages: Sequence[Messages], **options: Unpack[ChatOptions]) -> list[str]: ...
    @with_keywords(GenerationOptions, ChatOptions)
    def chat(self, messages: Any, **options: Unpack[ChatOptions]) -> str | list[str]:
        """Reply to a conversation.

        Args:
            messages: A conversation, or a list of them. A content may be a list of parts, such as
                `{"type": "text", "text": ...}` and `{"type": "image", "image": ...}`.

        Returns:
            The reply, or a list.

        Example:
            >>> reply = model.chat([{"role": "user", "content": "Hi"}], max_new_tokens=8)
        """
        if isinstance(messages, list) and all(isinstance(m, list | tuple) for m in messages):
            return self._text_call(messages, options, chat=True).texts()
        return self._text_call([messages], options, chat=True).texts()[0]

    @with_keywords(GenerationOptions, ChatOptions)
    def stream(self, prompt: str | Messages, **options: Unpack[ChatOptions]) -> Iterator[str]:
        """`generate` or `chat`, piece by piece.

        Args:
            prompt: A text, or a conversation.

        Returns:
            An iterator of the pieces.

        Example:
            >>> text = "".join(model.stream("The river", max_new_tokens=8))
        """
        return self._text_call([prompt], options, chat=not isinstance(prompt, str)).stream()

    @with_keywords(GenerationOptions)
    def generate_ids(
        self,
        prompts: Sequence[Sequence[int]] | None = None,
        *,
        inputs_embeds: Any = None,
        images: Any = None,
        **options: Unpack[GenerationOptions],
    ) -> list[list[int]]:
        """Continue rows of token ids.

        Args:
            prompts: Rows of ids, of any lengths.
            inputs_embeds: Each row's vectors, `[length, width]`, in the place of its tokens'.
            images: For each row, a list. The row has the image token for each of their tokens.

        Returns:
            Each row's new ids, with the stop token that ended it.

        Example:
            >>> rows = model.generate_ids([[5, 9], [7]], max_new_tokens=8)
        """
        if options.get("stop"):
            raise ValueError("stop strings apply to text. Use stop_token_ids with generate_ids.")
        if keras.ops.is_tensor(prompts):
            prompts = keras.ops.convert_to_numpy(prompts)
        given = _with_caller_of_draft(options)
        return caller_of(self).ids(prompts, given, inputs_embeds, images).ids()

    @with_keywords(GenerationOptions, ChatOptions)
    def complete(
        self, prompt: str | Messages, n: int = 1, logprobs: int = 0, **options: Unpack[ChatOptions]
    ) -> list[Completion]:
        """`generate` or `chat`, with how likely each token was.

        Args:
            prompt: A text, or a conversation.
            n: How many samples to draw.
            logprobs: How many of the likeliest tokens to list at each place.

        Returns:
            A `Completion` for each sample, with any reasoning and tool calls apart.

        Example:
            >>> first, second = model.complete("The river", n=2, temperature=1, max_new_tokens=8)
        """
        given = Config({"n": n, "logprobs": logprobs})
        size = self._decoder.architecture.vocab_size
        n, logprobs = given.count("n"), given.count("logprobs", least=0, most=size)
        call = self._text_call([prompt], options, chat=not isinstance(prompt, str))
        return call.repeated(n, logprobs).completions()

    def score(
        self,
        prompts: Any,
        continuations: Any,
        *,
        adapter: Any = None,
        batch_size: int | None = None,
        progress: bool | None = None,
    ) -> Any:
        """The log-probability of each continuation after its prompt, summed over its tokens.

        Args:
            prompts: A list of texts, of conversations or of lists of ids. One text serves for all.
            continuations: A list of texts, or of lists of ids. One text gives one number.
            adapter: As for `generate`.
            batch_size: The most pairs in progress at once.
            progress: Whether to show a bar.

        Returns:
            A number for each continuation.

        Example:
            >>> rose, fell = model.score("The river", [" rose", " fell"])
        """
        if isinstance(continuations, str) and isinstance(prompts, str):
            return self.score([prompts], [continuations], adapter=adapter)[0]
        if isinstance(prompts, str):
            prompts = [prompts] * len(continuations)
        if isinstance(continuations, str) or len(prompts) != len(continuations):
            raise ValueError("Give score a list of continuations, with one for each prompt.")
        pairs = zip(prompts, continuations, strict=True)
        return caller_of(self).scoring(pairs, batch_size, progress, adapter=adapter).scores()

    def _text_call(self, prompts: Sequence[Any], options: Mapping[str, Any], chat: bool) -> Call:
        caller, options = caller_of(self), _with_caller_of_draft(options)
        return caller.chats(prompts, options) if chat else caller.texts(prompts, options)


def caller_of(model: Any) -> Caller:
    """The model's `Caller`. It keeps this thread's present hooks, whichever thread uses it."""
    decoder = model._decoder
    return Caller(decoder, functools.partial(generator_for, model, scope_of(decoder)))


def reply_call(model: Generating, messages: Messages, options: dict[str, Any]) -> Call:
    return model._text_call([messages], options, chat=True)


def _with_caller_of_draft(options: Mapping[str, Any]) -> dict[str, Any]:
    draft = options.get("draft")
    return {**options, "draft": caller_of(draft) if isinstance(draft, Generating) else draft}
