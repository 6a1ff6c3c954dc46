"""What a device can do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """The one that new variables go to.

    Attributes:
        kind: As `Backend.device` gives it.
        name: Its maker's.
        generation: An NVIDIA GPU's major compute capability: 7 for a T4, and 8 from Ampere on.
            It is 0 for anything else.
        computes_bfloat16: At full speed.
        free_bytes: What the backend may still allocate there, if it says.
    """

    kind: str
    name: str
    generation: int = 0
    computes_bfloat16: bool = True
    free_bytes: int | None = None
