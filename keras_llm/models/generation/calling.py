"""From texts, conversations or ids, and options, to a call that has been checked."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from keras import ops

from keras_llm.backends import backend
from keras_llm.generation.calls import Call, Prompt
from keras_llm.generation.generator import Generator
from keras_llm.generation.options import NAMES, TOP_K, Options, check_length, resolve
from keras_llm.generation.speculative.drafters import DRAFTS, Drafter, ModelDrafter, NgramDrafter
from keras_llm.generation.speculative.mtp import MtpDrafter
from keras_llm.generation.structured import reply_grammar
from keras_llm.generation.structured.grammar import Grammar
from keras_llm.generation.tokens import check_ids, shared_length
from keras_llm.models.changes.named_adapters import NamedAdapter, chosen
from keras_llm.models.decoder import Decoder
from keras_llm.models.generation.mtp import prediction_layer_of
from keras_llm.models.inputs import check_embeds
from keras_llm.models.vision.inputs import (
    by_row,
    ids_of_text,
    is_conversation,
    with_images,
    with_prepared_images,
)
from keras_llm.text.chat.dialogue import Dialogue
from keras_llm.text.chat.schemas import Schema
from keras_llm.text.codec import Codec
from keras_llm.text.streaming import TextStream
from keras_llm.text.tokenizer import Messages, codec_of
from keras_llm.vision.prompts import images_of

CONTINUATION_TOKENS, REPLY_TOKENS = 256, 1024


@dataclass(frozen=True)
class Caller:
    """Makes one model's `Call`s. The option `draft` is one of `DRAFTS`, or another's caller.

    `as_openai` takes that API's defaults: no `top_k`, and a tool is strict only if it says so.
    """

    decoder: Decoder
    generator: Callable[[], Generator]
    as_openai: bool = False

    @property
    def vocab_size(self) -> int:
        return self.decoder.architecture.vocab_size

    @property
    def codec(self) -> Codec:
        return codec_of(self.decoder.required_tokenizer())

    def options(self, given: Mapping[str, Any], default_length: int) -> Options:
        return self.decoder.generation_options(
            given, default_length, 0 if self.as_openai else TOP_K
        )

    def ids(
        self, rows: Any, given: Mapping[str, Any], inputs_embeds: Any = None, images: Any = None
    ) -> Call:
        if rows is None and inputs_embeds is None:
            raise TypeError("Give prompts or inputs_embeds.")
        if images is not None:
            each = zip(rows := list(rows), _images_by_row(images, rows, inputs_embeds), strict=True)
            rows = [with_images(self.decoder, row, own) for row, own in each]
        prompts = map(Prompt, rows) if inputs_embeds is None else self._soft(rows, inputs_embeds)
        return self._call(prompts, given, CONTINUATION_TOKENS)

    def texts(
        self, prompts: Any, given: Mapping[str, Any], inputs_embeds: Any = None, images: Any = None
    ) -> Call:
        """A prompt is a text, or its ids."""
        tokenizer = self.decoder.required_tokenizer()
        if images is not None:
            each = zip(prompts, _images_by_row(images, prompts, inputs_embeds), strict=True)
            prompts = [ids_of_text(self.decoder, text, own) for text, own in each]
        rows = prompts and (tokenizer.encode(p) if isinstance(p, str) else p for p in prompts)
        call = self.ids(rows, given, inputs_embeds)
        return replace(call, text_of=lambda ids, stop: TextStream(tokenizer, stop, ids.tolist()))

    def chats(
        self, chats: Iterable[Messages], given: Mapping[str, Any], answer: Schema | None = None
    ) -> Call:
        """`answer` is a schema that, unlike the option, leaves room for reasoning and calls."""
        tokenizer = self.decoder.required_tokenizer()
        variables = {name: value for name, value in given.items() if name not in NAMES}
        chats = list(chats)
        each = zip(chats, chosen(self.decoder, given.get("adapter"), len(chats)), strict=True)
        prompts = (self._turn(self.dialogue(chat, variables, own), answer) for chat, own in each)
        asked = {name: given[name] for name in NAMES if given.get(name) is not None}
        if answer is not None:
            asked.setdefault("stop", ())  # the checkpoint's could cut the JSON short
        call = self._call(prompts, asked, REPLY_TOKENS)
        shown = self.codec.markers(self.decoder.end_ids())

        def text_of(ids: np.ndarray, stop: Sequence[str]) -> TextStream:
            # A reply starts afresh, and a continuation keeps its leading space.
            before = ids.tolist() if variables.get("continue_final_message") else ()
            return TextStream(tokenizer, stop, before, shown)

        return replace(call, text_of=text_of, is_chat=True)

    def scoring(
        self,
        pairs: Iterable[Any],
        batch_size: int | None,
        progress: bool | None,
        unread: int = 0,
        adapter: Any = None,
    ) -> Call:
        """A pair may pass the context by `unread`: its last token is predicted, and never read."""
        prompts, context = [], self.decoder.architecture.longest_text
        adapters = chosen(self.decoder, adapter, len(pairs := list(pairs)))
        for index, (pair, own) in enumerate(zip(pairs, adapters, strict=True)):
            pair = self._ids(pair[0], pair[1], own)
            before, after = (check_ids(ids, self.vocab_size, f"Pair {index}") for ids in pair)
            if not before or len(before + after) > context + unread:
                raise ValueError(
                    f"Pair {index} has {len(before)} and {len(after)} tokens. A prompt needs at "
                    f"least one, and both have to fit in the context of {context}."
                )
            ids = np.array(before + after, "int32")
            prompt = Prompt(ids, scored=len(after), images=images_of(pair[0]))
            prompts.append(prompt._replace(adapter=own.digest) if own else prompt)
        given = {"max_new_tokens": 0, "batch_size": batch_size, "progress": progress}
        options = resolve(given, {}, end_ids=[], vocab_size=self.vocab_size, default_length=0)
        return Call(self._generator_for(prompts, 0), prompts, options, logprobs=0)

    def _generator_for(self, prompts: Sequence[Prompt], least: int, asked: int = 0) -> Generator:
        """The generator, once each prompt is seen to fit its KV cache with `least` new tokens.

        A user who has chosen the budget is also held to the most that they `asked` for.
        """
        generator, context = self.generator(), self.decoder.architecture.longest_text
        scheduler = generator.scheduler
        scheduler.refresh_budget()
        new = max(least, asked if scheduler.budget and scheduler.budget.is_chosen else 0)
        for prompt in prompts:
            scheduler.check_fits(len(prompt.ids), min(new, max(context - len(prompt.ids), 0)))
        return generator

    def checked(self, prompt: Any, index: int = 0, options: Options | None = None) -> list[int]:
        row = check_ids(prompt, self.vocab_size, f"Prompt {index}")
        check_length(row, self.decoder.architecture.longest_text)
        if options:
            options.check_room(row)
        return prompt if images_of(prompt) else row

    def _call(self, given: Iterable[Prompt], asked: Mapping[str, Any], default_length: int) -> Call:
        options, prompts = self.options(asked, default_length), []
        grammar = options.constraint and Grammar.of(options.constraint, self.codec, self.vocab_size)
        for index, prompt in enumerate(given):
            if prompt.grammar and grammar:
                raise ValueError("Enforced tools cannot be combined with another constraint.")
            ids = np.array(self.checked(prompt.ids, index, options), "int32")
            prompt = prompt._replace(grammar=grammar, dialogue=None) if grammar else prompt
            prompts.append(prompt._replace(ids=ids, images=images_of(prompt.ids)))
        for index, own in enumerate(chosen(self.decoder, asked.get("adapter"), len(prompts))):
            if own:
                ends = own.ends if asked.get("stop_token_ids") is None else frozenset()
                prompts[index] = prompts[index]._replace(adapter=own.digest, ends=ends)
        drafter = self._drafter(asked.get("draft"))
        least = min(max(options.min_new_tokens, 1), options.max_new_tokens)
        is_asked = asked.get("max_new_tokens") is not None and not self.as_openai
        generator = self._generator_for(prompts, least, options.max_new_tokens if is_asked else 0)
        return Call(generator, prompts, options, new_drafter=drafter)

    def _soft(self, rows: Any, inputs_embeds: Any) -> Iterator[Prompt]:
        """Without `rows` of ids, zeros hold the vectors' places."""
        is_one = len(getattr(inputs_embeds, "shape", ())) == 2
        each = [inputs_embeds] if is_one else list(inputs_embeds)
        rows = [None] * len(each) if rows is None else list(rows)
        if len(rows) != len(each):
            raise ValueError(f"There are {len(rows)} prompts, and inputs_embeds for {len(each)}.")
        for ids, vectors in zip(rows, each, strict=True):
            vectors = np.array(backend.to_numpy(ops.convert_to_tensor(vectors)), "float32")
            ids_shape = None if ids is None else (1, len(ids))
            check_embeds((1, *vectors.shape), ids_shape, self.decoder.architecture)
            unknown = len(vectors) if ids is None else 0
            yield Prompt(
                [0] * unknown if ids is None else ids, inputs_embeds=vectors, placeholders=unknown
            )

    def template(self, adapter: NamedAdapter | None, tools: Any) -> str:
        """The chat template. An adapter may have been trained with one of its own."""
        own = adapter.templates if adapter else {}
        for_tools = None if tools is None else own.get("tool_use")
        return self.codec.template_for(for_tools or own.get("default"), tools)

    def dialogue(
        self, messages: Messages, variables: dict[str, Any], adapter: NamedAdapter | None = None
    ) -> Dialogue:
        if adapter and not variables.get("chat_template"):
            variables = variables | {
                "chat_template": self.template(adapter, variables.get("tools"))
            }
        messages = with_prepared_images(self.decoder, messages)
        dialogue = Dialogue(self.codec, messages, variables, not self.as_openai)
        if "tools" in dialogue.unread:
            raise TypeError(
                "'tools' is neither a variable of this chat template nor an option. With "
                'tool_choice="auto", they are described in the first message.'
            )
        if dialogue.unread:
            raise TypeError(
                f"{dialogue.unread[0]!r} is neither a variable of this chat template nor one of "
                f"the options {', '.join(NAMES)}."
            )
        return dialogue

    def _turn(self, dialogue: Dialogue, answer: Schema | None) -> Prompt:
        grammar = None
        if dialogue.must_call or dialogue.strict or answer is not None:
            grammar = reply_grammar.for_reply(dialogue, answer, self.codec, self.vocab_size)
        return Prompt(self._ids_of(dialogue), grammar=grammar, dialogue=dialogue)

    def _ids_of(self, dialogue: Dialogue) -> list[int]:
        return with_images(self.decoder, dialogue.ids.tolist(), dialogue.images)

    def _ids(self, prompt: Any, continuation: Any, adapter: NamedAdapter | None) -> tuple[Any, Any]:
        """Texts are encoded together, as in training. A token across the seam counts as new."""
        if is_conversation(prompt):
            prompt = self._ids_of(self.dialogue(prompt, {}, adapter))
        if not (isinstance(prompt, str) or isinstance(continuation, str)):
            return prompt, continuation
        encode = self.decoder.required_tokenizer().encode
        if not isinstance(prompt, str):
            return prompt, encode(continuation, add_special_tokens=False)
        if not isinstance(continuation, str):
            return encode(prompt), continuation
        alone, both = encode(prompt), encode(prompt + continuation)
        if shared := shared_length(alone, both):
            return both[:shared], both[shared:]
        return alone, encode(continuation, add_special_tokens=False)

    def _drafter(self, draft: Any) -> Callable[[], Drafter] | None:
        if draft is None:
            return None
        if isinstance(draft, str) and draft in DRAFTS:
            return self._own_drafter(draft)
        if not isinstance(draft, Caller):
            raise ValueError(f"draft is {draft!r:.60}, but must be a model or one of {DRAFTS}.")
        if not (
            self.codec.vocabulary_digest == draft.codec.vocabulary_digest
            if self.decoder.tokenizer and draft.decoder.tokenizer
            else self.vocab_size == draft.vocab_size
        ):
            raise ValueError(
                "The draft model has another tokenizer. Give one with the same tokens."
            )
        return functools.partial(ModelDrafter, draft.generator().as_draft)

    def _own_drafter(self, kind: str) -> Callable[[], Drafter]:
        if kind != "ngram" and (layer := prediction_layer_of(self.decoder)):
            return functools.partial(MtpDrafter, layer)
        if kind == "mtp":
            raise ValueError(
                'This model was not loaded from a checkpoint with MTP layers. Use draft="ngram".'
            )
        return NgramDrafter


def _images_by_row(images: Any, rows: Any, inputs_embeds: Any) -> list[Sequence[Any]]:
    if inputs_embeds is not None:
        raise ValueError("Choose one of images and inputs_embeds.")
    return by_row(images, len(rows))
