"""From a request's body to a call. This tokenizes, so it runs beside the event loop."""

import functools
import json
import threading
from dataclasses import dataclass, replace
from typing import Any

from keras_llm.generation import options
from keras_llm.generation.calls import Call
from keras_llm.models.calling import Caller
from keras_llm.models.images import preparer
from keras_llm.serving.bodies import ChatBody, CompletionBody, Message, Part, as_list
from keras_llm.serving.limits import IMAGES, Limits
from keras_llm.serving.refusals import Refusal, too_long
from keras_llm.text.chat import conversation, dialogue
from keras_llm.text.chat_template import variables_of

# Through these a request could bring a template, or set what has a field or a flag of its own.
_NOT_VARIABLES = {*options.NAMES, *conversation.OPTIONS, *dialogue.OPTIONS, "messages", "tools"}
_REASONING_SWITCHES = ("enable_thinking", "thinking")
_COMPLETION_TOKENS = 16  # OpenAI's default
_decoding = threading.Lock()  # one image at a time, which bounds their memory


@dataclass
class Preparer:
    caller: Caller
    limits: Limits
    draft: Any = None

    def chat(self, body: ChatBody) -> Call:
        if not self.caller.codec.templates:
            raise Refusal("This model has no chat template. Use /v1/completions.")
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", param="top_logprobs")
        parts = [p for m in body.messages if not isinstance(m.content, str) for p in m.content]
        if sum(part.type == "image_url" for part in parts) > IMAGES:
            raise Refusal(f"A request may have {IMAGES} images.", param="messages")
        tools: list[Any] = body.tools
        said = [m.content for m in body.messages if isinstance(m.content, str)]
        said += [part.text or "" for part in parts]
        self.check_size("".join([*said, *map(json.dumps, tools)]))
        messages = [self._message(message, index) for index, message in enumerate(body.messages)]
        same = {"tool_choice", "parallel_tool_calls", "continue_final_message"}
        given = self._variables(body) | body.model_dump(include=same, exclude_none=True)
        asked = (
            body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        )
        given |= self._options(body, self.limits.context if asked is None else asked)
        given |= {"tools": tools} if tools else {}
        call = self.caller.chats([messages], given, body.answer_schema())
        dialogue = call.prompts[0].dialogue
        if body.reasoning_effort == "none" and dialogue and dialogue.is_thinking:
            message = "reasoning_effort cannot be none: this model always reasons."
            raise Refusal(message, param="reasoning_effort")
        logprobs = body.top_logprobs if body.logprobs else None
        return self._checked(call, asked).repeated(body.n, logprobs)

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        """Those that the template reads. The others change no answer."""
        if barred := sorted(body.chat_template_kwargs.keys() & _NOT_VARIABLES):
            message = f"chat_template_kwargs cannot set {barred[0]}."
            raise Refusal(message, param="chat_template_kwargs")
        read = variables_of(self.caller.codec.template_for(None, body.tools or None))
        given = body.model_dump(include={"reasoning_effort", "verbosity"}, exclude_none=True)
        if body.reasoning_effort:
            given |= dict.fromkeys(_REASONING_SWITCHES, body.reasoning_effort != "none")
        return {k: v for k, v in (given | body.chat_template_kwargs).items() if k in read}

    def completion(self, body: CompletionBody) -> Call:
        prompts = as_list(body.prompt)
        for prompt in prompts:
            self.check_size(prompt)
        length = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
        given = self._options(body, length) | {"json_schema": body.answer_schema()}
        stop = given.pop("stop")  # the library keeps it from a constraint, and OpenAI does not
        call = self._checked(self.caller.texts(prompts, given), body.max_tokens)
        call = replace(call, options=replace(call.options, stop=tuple(stop or call.options.stop)))
        if body.echo and body.logprobs is not None:
            call = replace(call, prompts=[p._replace(scored=len(p.ids) - 1) for p in call.prompts])
        return call.repeated(body.n, body.logprobs)

    def check_size(self, prompt: str | list[int]) -> None:
        """Tokenizing a long text takes seconds, so one that cannot fit is refused unread."""
        is_text = isinstance(prompt, str)
        if len(prompt) > self.limits.context * (self._longest_token if is_text else 1):
            if not is_text and len(prompt) < self.caller.decoder.architecture.longest_text:
                self.caller.generator().scheduler.check_fits(len(prompt), 1)
            unit = "characters" if is_text else "tokens"
            raise too_long(f"{len(prompt)} {unit}", self.limits.context)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.caller.codec.pipeline.get_vocab()))

    def _options(self, body: Any, length: int) -> dict[str, Any]:
        own = {"max_new_tokens": length, "draft": self.draft, "batch_size": self.limits.slots}
        return body.options() | own

    def _checked(self, call: Call, asked: int | None) -> Call:
        if (longest := max(len(prompt.ids) for prompt in call.prompts)) >= self.limits.context:
            raise too_long(f"{longest} tokens", self.limits.context)
        # A reply ends at the model's context or at --context, but is not cut for a chosen budget.
        budget = call.generator.scheduler.budget
        if asked and budget and budget.is_chosen and budget.tokens == self.limits.context:
            budget.check(
                longest, min(asked, self.caller.decoder.architecture.longest_text - longest)
            )
        return call

    def _message(self, message: Message, index: int) -> dict[str, Any]:
        fields = {k: v for k, v in message.model_dump(exclude_none=True).items() if v != []}
        if not isinstance(parts := message.content, str):
            fields["content"] = "\n".join(part.text or "" for part in parts)
            if any(part.type == "image_url" for part in parts):
                names = (f"messages.{index}.content.{at}.image_url" for at in range(len(parts)))
                fields["content"] = [*map(self._part, parts, names)]
        return fields | {"role": "system"} if message.role == "developer" else fields

    def _part(self, part: Part, name: str) -> dict[str, Any]:
        """Only the bytes of a data URL go on: the library would take a string for a path."""
        from keras_llm.vision.files import from_data_url  # a text model does without Pillow

        if part.image_url is None:
            return {"type": "text", "text": part.text}
        url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
        try:
            with _decoding:
                return {"type": "image", "image": preparer(self.caller.decoder)(from_data_url(url))}
        except ValueError as error:
            raise Refusal(f"{name}: {error}", param=name) from error
