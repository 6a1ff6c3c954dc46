"""What the server takes at most."""

from dataclasses import dataclass

BODY_BYTES, BODY_SECONDS = 4 * 2**20, 30
BODY_BYTES_WITH_IMAGES, IMAGES = 32 * 2**20, 64
NESTING = 64
CHOICES = 16
TOP_LOGPROBS = 20
STOPS, STOP_LENGTH = 16, 256
TOOLS = 512
EMBEDDED_TEXTS = 2048  # or documents to rank
STORED_RESPONSES, STORED_BYTES = 1024, 256 * 2**20
PING_SECONDS = 2
DRAIN_SECONDS = 120


@dataclass(frozen=True)
class Limits:
    """Those that the operator chooses.

    Attributes:
        context: Tokens of a prompt and its reply.
        slots: Rows in one step.
        queue: Rows that may wait besides.
    """

    context: int
    slots: int
    queue: int
