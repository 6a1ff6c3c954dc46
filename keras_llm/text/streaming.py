"""Turns tokens into text as they arrive."""

from collections.abc import Collection, Sequence

from keras_llm.text.stop_strings import StopStrings
from keras_llm.text.tokenizer import Tokenizer, codec_of

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_PROMPT_CONTEXT = 8


class TextStream:
    """Gives out text once it is final: whole characters that cannot begin a stop string.

    A token's text can depend on what precedes it (a leading space, a character split into bytes),
    so new tokens are decoded after the last ones given out, and the difference is taken.
    Special tokens are left out, but for the `shown` ones.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        prompt: Sequence[int] = (),
        shown: Collection[int] = (),
    ) -> None:
        self.tokenizer, self._stop = tokenizer, StopStrings(stop)
        unseen = {
            i: text for i, text in codec_of(tokenizer).special_tokens.items() if i not in shown
        }
        # One that a stop string holds stays in the text until that has been searched.
        self._watched = [text for text in unseen.values() if any(text in s for s in stop)]
        self._skipped = {i for i, text in unseen.items() if text not in self._watched}
        self.hidden = unseen.keys()
        self._context = list(prompt[-_PROMPT_CONTEXT:])
        while self._decode(self._context).startswith(_INCOMPLETE):  # cut inside a character
            del self._context[0]
        self._pending: list[int] = []

    @property
    def stopped(self) -> str:
        return self._stop.stopped

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return self._visible(self._stop.push(text))

    def finish(self) -> str:
        """Whatever is still held back."""
        if self.stopped:
            return ""
        return self._visible(self._stop.push(self._pending_text()) + self._stop.finish())

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        # A stray byte can spoil the characters before it, which have been given out already.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(token for token in ids if token not in self._skipped)

    def _visible(self, text: str) -> str:
        for token in self._watched:
            text = text.replace(token, "")
        return text
