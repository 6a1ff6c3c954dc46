"""From a request to a call. This tokenizes, so it runs beside the event loop."""

import functools
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from keras_llm.generation import options
from keras_llm.generation.calls import Call
from keras_llm.generation.options import PromptTooLongError
from keras_llm.generation.rules import ReasoningBudget
from keras_llm.models.generation.calling import Caller
from keras_llm.models.vision.inputs import preparer
from keras_llm.serving.conversation import roles
from keras_llm.serving.conversation.chats import ChatRequest, DataUrl
from keras_llm.serving.limits import IMAGES, Limits
from keras_llm.serving.protocol.refusals import Json, Refusal, at_field
from keras_llm.text.chat import conversation, dialogue, parts
from keras_llm.text.chat_template import variables_of

# Through these a request could bring a template, or set what has a field or a flag of its own.
_NOT_VARIABLES = {*options.NAMES, *conversation.OPTIONS, *dialogue.OPTIONS, "messages", "tools"}
_REASONING_SWITCHES = ("enable_thinking", "thinking")
_decoding = threading.Lock()  # one image at a time, which bounds their memory


@dataclass
class Preparer:
    """For one model, with the named `adapter` or none."""

    caller: Caller
    limits: Limits
    draft: Any = None
    adapter: str | None = None

    def chat(self, request: ChatRequest) -> Call:
        self.check_size(_text_of(request))
        length = self.limits.context if request.max_tokens is None else request.max_tokens
        messages, given = self._for_template(request)
        given |= self._options(request.options | {"max_new_tokens": length})
        call = self.caller.chats([messages], given, request.schema)
        own = call.prompts[0].dialogue
        if request.must_not_think and own and own.is_thinking:
            raise at_field(request.must_not_think, "It cannot be none: this model always reasons")
        if request.thinking_budget is not None and own and (own.is_thinking or own.may_think):
            budget = self._reasoning_budget(own, request.thinking_budget)
            call = replace(call, options=replace(call.options, reasoning_budget=budget))
        call = self._checked(call, request.max_tokens if request.needs_room else None)
        return call.repeated(request.samples, request.logprobs)

    def count(self, request: ChatRequest) -> int:
        """The prompt's tokens, even past the context."""
        adapter = self.caller.decoder.adapters.get(self.adapter or "")
        return len(self.caller.dialogue(*self._for_template(request), adapter).ids)

    def texts(self, prompts: list[Any], given: Json, asked: int | None) -> Call:
        for prompt in prompts:
            self.check_size(prompt)
        return self._checked(self.caller.texts(prompts, self._options(given)), asked)

    def _for_template(self, request: ChatRequest) -> tuple[list[Json], Json]:
        """The messages, and the template's variables and options."""
        adapter, tools = self.caller.decoder.adapters.get(self.adapter or ""), [*request.tools]
        if not (self.caller.codec.templates or (adapter and adapter.templates)):
            raise at_field("model", "It has no chat template. Use /v1/completions")
        if barred := sorted(request.variables.keys() & _NOT_VARIABLES):
            message = f"chat_template_kwargs cannot set {barred[0]}."
            raise Refusal(message, param="chat_template_kwargs")
        template, messages = self.caller.template(adapter, tools or None), request.messages
        if request.fits_roles:
            messages = roles.fitted(messages, self.caller.codec, template)
        told: Json = {"reasoning_effort": request.effort, "verbosity": request.verbosity}
        told |= dict.fromkeys(_REASONING_SWITCHES, request.thinks)
        told = {k: v for k, v in told.items() if v is not None} | request.variables
        given = {k: v for k, v in told.items() if k in variables_of(template)}
        given |= {name: getattr(request, name) for name in dialogue.OPTIONS}
        given |= {"continue_final_message": request.continue_final_message}
        return parts.with_images(messages, self._decoder()), given | (
            {"tools": tools} if tools else {}
        )

    def _decoder(self) -> Callable[[DataUrl], Any]:
        """Only the bytes of a data URL go on: the library would take a string for a path."""
        prepare, left = preparer(self.caller.decoder), IMAGES

        def decode(image: DataUrl) -> Any:
            from keras_llm.vision.files import from_data_url  # a text model does without Pillow

            nonlocal left
            if (left := left - 1) < 0:
                raise at_field(image.field, f"A request may have {IMAGES} images")
            try:
                with _decoding:
                    return prepare(from_data_url(image.url))
            except PromptTooLongError:
                raise
            except ValueError as error:
                raise at_field(image.field, str(error)) from error

        return decode

    def _reasoning_budget(self, own: dialogue.Dialogue, tokens: int) -> ReasoningBudget | None:
        encode, thought = self.caller.codec.encode, own.format.thought
        (opening, *_), (closing, *rest) = (
            encode(t, False)[0] for t in (thought.opening, thought.closing)
        )
        if rest:
            raise at_field("thinking.budget_tokens", "This model has no token that ends reasoning")
        return ReasoningBudget(tokens, None if own.is_thinking else opening, closing)

    def check_size(self, prompt: str | list[int]) -> None:
        """Tokenizing a long text takes seconds, so one that cannot fit is refused unread."""
        is_text = isinstance(prompt, str)
        if len(prompt) > self.limits.context * (self._longest_token if is_text else 1):
            if not is_text and len(prompt) < self.caller.decoder.architecture.longest_text:
                self.caller.generator().scheduler.check_fits(len(prompt), 1)
            unit = "characters" if is_text else "tokens"
            raise PromptTooLongError(f"{len(prompt)} {unit}", self.limits.context)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.caller.codec.pipeline.get_vocab()))

    def _options(self, given: Json) -> Json:
        return given | {
            "draft": self.draft,
            "adapter": self.adapter,
            "batch_size": self.limits.slots,
        }

    def _checked(self, call: Call, asked: int | None) -> Call:
        if (longest := max(len(prompt.ids) for prompt in call.prompts)) >= self.limits.context:
            raise PromptTooLongError(f"{longest} tokens", self.limits.context)
        # A reply ends at the model's context or at --context, but is not cut for a chosen budget.
        budget = call.generator.scheduler.budget
        if asked and budget and budget.is_chosen and budget.tokens == self.limits.context:
            budget.check(
                longest, min(asked, self.caller.decoder.architecture.longest_text - longest)
            )
        return call


def _text_of(request: ChatRequest) -> str:
    """The text of the messages and tools, for a size check before tokenizing."""
    each = (part for message in request.messages for part in parts.as_parts(message["content"]))
    return "".join([*(part.get("text", "") for part in each), *map(json.dumps, request.tools)])
