"""A reply as a list of blocks, each of which opens, grows and closes before the next."""

import base64
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from keras_llm.generation.requests import Event
from keras_llm.generation.transcripts import Piece
from keras_llm.serving.runner import Job

_SEAL = "keras_llm:"


@dataclass(eq=False)
class Block:
    """The `text` of a call is its arguments, as JSON. One that is cut or broken is not whole."""

    kind: Literal["content", "reasoning", "call"]
    name: str = ""
    id: str = ""
    is_whole: bool = True
    pieces: list[str] = field(default_factory=list)
    spelling: list[Event] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Change(NamedTuple):
    """`place` is the block's, and `text` and `spelling` are what it gains."""

    what: Literal["open", "grow", "close"]
    place: int
    block: Block
    text: str = ""
    spelling: Sequence[Event] = ()


class Reply:
    """Groups one request's output into blocks of text, reasoning and tool calls.

    Attributes:
        reasoning_tokens: Those up to the end of its reasoning.
    """

    def __init__(self, job: Job, shows_reasoning: bool = True) -> None:
        self.job, self._shows_reasoning = job, shows_reasoning
        self._blocks, self._is_open = list[Block](), False
        self.reasoning_tokens = self._tokens = 0

    @property
    def blocks(self) -> list[Block]:
        return [block for block in self._blocks if block.is_whole]

    async def changes(self) -> AsyncIterator[list[Change]]:
        """Those of each step."""
        async for pieces in self.job.steps():
            yield [change for _, piece in pieces for change in self._push(piece)]
        yield list(self._close())

    async def finish(self) -> None:
        async for _ in self.changes():
            pass

    def _push(self, piece: Piece) -> Iterator[Change]:
        self._tokens += bool(piece.event)
        spelling = piece.spelling
        for kind, value in piece.parts:
            if kind == "reasoning":
                self.reasoning_tokens = self._tokens
            if kind == "content" or (kind == "reasoning" and self._shows_reasoning):
                if not self._is_open or self._blocks[-1].kind != kind:
                    yield from self._open(Block(kind))
                yield self._grow(value, spelling if kind == "content" else ())
                spelling = () if kind == "content" else spelling
            elif kind == "delta" and value.kind == "open":
                yield from self._open(Block("call", value.text, value.id, is_whole=False))
            elif kind == "delta" and value.kind == "arguments":
                yield self._grow(value.text, ())
            elif kind == "delta":
                self._blocks[-1].is_whole = True
                yield from self._close()

    def _open(self, block: Block) -> Iterator[Change]:
        yield from self._close()
        self._blocks.append(block)
        self._is_open = True
        yield Change("open", len(self._blocks) - 1, block)

    def _grow(self, text: str, spelling: Sequence[Event]) -> Change:
        (block := self._blocks[-1]).pieces.append(text)
        block.spelling += spelling
        return Change("grow", len(self._blocks) - 1, block, text, spelling)

    def _close(self) -> Iterator[Change]:
        if self._is_open:
            self._is_open = False
            yield Change("close", len(self._blocks) - 1, self._blocks[-1])


def encode_reasoning(reasoning: str) -> str:
    """Reasoning in base64, for `signature` or `encrypted_content`. It is not encrypted."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def decode_reasoning(field: str) -> str:
    """The reverse of `encode_reasoning`. Empty if another server wrote the field."""
    with contextlib.suppress(ValueError):
        return base64.b64decode(field[len(_SEAL) :]).decode() if field.startswith(_SEAL) else ""
    return ""
