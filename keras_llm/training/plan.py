"""What a training method asks `run.py` to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from keras_llm.data.corpus import RowFormat
from keras_llm.models import CausalLM
from keras_llm.training.batches import Batches
from keras_llm.training.objectives import Objective
from keras_llm.training.settings import Settings


@dataclass(frozen=True)
class Lora:
    """`token_ids` are those whose vectors are trained beside the adapters."""

    rank: int
    alpha: float
    targets: Sequence[str] | None = None
    token_ids: Sequence[int] = ()


@dataclass(frozen=True)
class Method:
    """A way to train.

    Attributes:
        choices: Its own settings, which a resumed run has to share.
        copies: How many places of a batch one example fills.
    """

    objective: Objective = field(default_factory=Objective)
    batches: Callable[..., Batches] = Batches
    choices: Mapping[str, Any] = field(default_factory=dict)
    copies: int = 1


@dataclass(frozen=True)
class Run:
    """All but the data that decides a result.

    Attributes:
        settings_for: Gives the settings, for so many examples to train on.
        tunes: The weights that it starts from are a given model's.
        trains_vision: The vision tower is trained too.
    """

    model: CausalLM
    layout: RowFormat
    settings_for: Callable[[int], Settings]
    lora: Lora | None = None
    tunes: bool = False
    method: Method = field(default_factory=Method)
    trains_vision: bool = False
