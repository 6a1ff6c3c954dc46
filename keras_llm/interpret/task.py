"""Prompts with their right answers, and how strongly a model gives those."""

import functools
import numbers
from typing import Any

import numpy as np
from keras import ops

from keras_llm.backends import Tensor, backend
from keras_llm.generation.tokens import check_ids
from keras_llm.interpret.replay import Replay, can_replay, tiled
from keras_llm.layers.hooks import Hook
from keras_llm.layers.padding import take_tokens
from keras_llm.models import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.models.introspection.traces import Trace, rows_of

_TOKENS = 2048  # in one pass


class Task:
    """The metric is the mean, over the prompts, of one number about each one's next token.

    For a pair of answers that is the right one's logit less the wrong one's. For a single answer it
    is its log-probability.
    """

    def __init__(self, model: CausalLM, prompts: Any, answers: Any) -> None:
        self.model, self.rows = model, rows_of(model, prompts)
        self.batch, self._decoder = Trace(self.rows), decoder_of(model)
        if not isinstance(answers, list | np.ndarray) or (len(self.rows) == 1 < len(answers)):
            answers = [answers] * len(self.rows)
        each = [own if isinstance(own, list | tuple | np.ndarray) else [own] for own in answers]
        if len(each) != len(self.rows) or set(map(len, each)) not in ({1}, {2}):
            raise ValueError(
                f"Give a list with an answer, or with a pair (right, wrong), for each of the "
                f"{len(self.rows)} prompts."
            )
        self.answers = np.array([[*map(self._token, own)] for own in each], "int32")
        self.unchanged = 0
        self.name = "logit difference" if self.answers.shape[1] == 2 else "log-probability"

    def _token(self, answer: Any) -> int:
        ids = [answer]
        if not isinstance(answer, numbers.Integral):
            ids = self._decoder.required_tokenizer().encode(answer, add_special_tokens=False)
        if len(ids) != 1:
            raise ValueError(f"The answer {answer!r} has {len(ids)} tokens. Give one, or its id.")
        return check_ids(ids, self._decoder.architecture.vocab_size, "An answer")[0]

    def last(self, x: Tensor) -> Tensor:
        """[B, T, ...] -> [B, 1, ...], at each prompt's last token."""
        return take_tokens(x, ops.convert_to_tensor(self.batch.lengths[:, None] - 1, "int32"))

    def metrics(self, logits: Tensor) -> Tensor:
        """[copies], of the `last` logits of so many copies of the batch."""
        copies = logits.shape[0] // len(self.rows)
        logprobs = ops.log_softmax(ops.cast(logits[:, 0], "float32"))
        chosen = ops.take_along_axis(logprobs, tiled(self.answers, copies), axis=-1)
        each = chosen[:, 0] - ops.sum(chosen[:, 1:], axis=-1)
        return ops.mean(ops.reshape(each, (copies, -1)), axis=1)

    def measure(self, site: str = "logits", hook: Hook = lambda x, _: x, copies: int = 1) -> Any:
        """`metrics` under one hook, which leaves the first `unchanged` tokens as they are."""
        with self._decoder.on_its_device(), backend.no_gradients():
            if self._replay:
                return backend.to_numpy(self.metrics(self._replay.last_logits(site, hook, copies)))
            with self.model.hooks({site: hook}):
                return backend.to_numpy(self.metrics(self.last(self.model(self.batch.inputs()))))

    def most_copies(self) -> int:
        """How many patched copies of the batch go into one forward pass."""
        with self._decoder.on_its_device(), backend.no_gradients():
            return max(_TOKENS // self.batch.token_ids.size, 1) if self._replay else 1

    @functools.cached_property
    def _replay(self) -> Replay | None:
        replays = can_replay(self.model) and not self.batch.has_images
        return Replay(self.model, self.batch, self.unchanged) if replays else None
