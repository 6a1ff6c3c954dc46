"""The dials of a whole decoder."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

from keras_llm.architecture.base import Body, Dials
from keras_llm.architecture.block import Block
from keras_llm.architecture.hyper_connections import HyperConnections
from keras_llm.architecture.ngrams import NGrams
from keras_llm.architecture.norm import Norm
from keras_llm.architecture.per_layer import PerLayerInputs
from keras_llm.architecture.rope import Rope
from keras_llm.architecture.streams import Streams
from keras_llm.utils.fields import MAX_CONTEXT

Kind = TypeVar("Kind", bound=Body)


@dataclass(frozen=True)
class Architecture(Dials):
    """A whole decoder.

    Attributes:
        vocab_size: Rows of the embedding.
        hidden_size: The width of the residual stream.
        context: The most tokens that a sequence may have.
        blocks: One entry for each layer.
        norm: The norm after the blocks.
        tied: The output head reuses the embedding.
        embedding_scale: Multiplies the embeddings.
        learned_positions: A learned vector for each position is added to them.
        embedding_dropout: The rate on them, in training.
        per_layer_inputs: A further embedding for each block.
        logit_soft_cap: Logits become `cap * tanh(logits / cap)`.
        initializer_range: The standard deviation of fresh weights.
        headless: It ends with the hidden states, and gives no logits.
        logit_scale: Multiplies the logits, before any cap.
        streams: There are several residual streams.
    """

    vocab_size: int
    hidden_size: int
    context: int
    blocks: tuple[Block, ...]
    norm: Norm = Norm()
    tied: bool = False
    embedding_scale: float = 1.0
    learned_positions: bool = False
    embedding_dropout: float = 0.0
    per_layer_inputs: PerLayerInputs | None = None
    logit_soft_cap: float | None = None
    initializer_range: float = 0.02
    headless: bool = False
    logit_scale: float = 1.0
    streams: Streams | HyperConnections | None = None

    logical_axes: ClassVar = {  # not `embed`: tensor parallelism splits their width
        "table/embeddings": ("vocab", "channels"),
        "lm_head/project/kernel": ("channels", "vocab"),
    }

    @property
    def bodies(self) -> list[Body]:
        return [body for block in self.blocks for body in block.bodies]

    def first(self, kind: type[Kind]) -> Kind:
        return next(body for body in self.bodies if isinstance(body, kind))

    @property
    def blocks_read_token_ids(self) -> bool:
        return bool(self.per_layer_inputs) or any(isinstance(b, NGrams) for b in self.bodies)

    @property
    def ropes_that_follow_length(self) -> list[Rope]:
        ropes = dict.fromkeys(getattr(body, "rope", None) for body in self.bodies)
        return [rope for rope in ropes if rope and rope.follows_length]

    @property
    def is_two_way(self) -> bool:
        return any(getattr(body, "two_way", False) for body in self.bodies)

    @property
    def needs_lengths(self) -> bool:
        """Its layers have to know where each row ends."""
        return self.is_two_way or bool(self.ropes_that_follow_length)

    @property
    def has_mrope(self) -> bool:
        return any(rope.sections for body in self.bodies if (rope := getattr(body, "rope", None)))

    @property
    def longest_text(self) -> int:
        """The most tokens that generation allows: `context`, unless RoPE is dynamic NTK."""
        stretches = any(rope.kind == "dynamic" for rope in self.ropes_that_follow_length)
        return MAX_CONTEXT if stretches else self.context

    @property
    def steady_context(self) -> int:
        """The longest text within which RoPE's frequencies stay as they are."""
        return min([self.context, *(r.original_context for r in self.ropes_that_follow_length)])

    @property
    def stream_width(self) -> int:
        return self.hidden_size * (self.streams.count if self.streams else 1)
