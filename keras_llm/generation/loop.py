"""The generation loop: prefill, then sample and decode until every row has ended."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from keras import ops

from keras_llm.architecture import Architecture
from keras_llm.backends import backend
from keras_llm.generation.options import Options
from keras_llm.generation.sampling import INVALID
from keras_llm.generation.sequences import Sequences


def check_length(prompt: Sequence[int], context: int) -> None:
    if not prompt:
        raise ValueError("The prompt is empty. Give at least one token to continue from.")
    if len(prompt) >= context:
        raise ValueError(
            f"The prompt has {len(prompt)} tokens, which leaves no room in the model's context of "
            f"{context}. Shorten it."
        )


def generate_tokens(
    sequences: Sequences,
    prompts: Sequence[Sequence[int]],
    options: Options,
    architecture: Architecture,
    is_finished: Callable[[int], bool] = lambda row: False,
) -> Iterator[tuple[int, int]]:
    """Yield (row, token) as tokens are chosen, a row's stop token included.

    `is_finished(row)` is asked after each, so that the consumer can end a row.
    """
    vocab_size, context = architecture.vocab_size, architecture.longest_text
    limit = min(options.max_length or context, context)
    budgets = [min(options.max_new_tokens, limit - len(prompt)) for prompt in prompts]
    active = np.array([budget > 0 for budget in budgets])
    if not active.any():
        return

    top_k = (options.top_k or vocab_size) if options.temperature else 1
    choose = sequences.engine.sampler(top_k, vocab_size)
    settings = np.array(
        [options.temperature, top_k, options.top_p, options.min_p, options.repetition_penalty],
        "float32",
    )
    in_prompt = np.zeros((len(prompts), vocab_size), bool)
    for row, prompt in enumerate(prompts):
        in_prompt[row, list(prompt)] = True
    seen = backend.buffer(ops.convert_to_tensor(in_prompt))
    randoms = _random_streams(prompts, options.seed)

    logits, queues = sequences.prefill(prompts), backend.queues_steps()
    for made in range(1, max(budgets) + 1):
        uniform = np.array([random.random(dtype=np.float32) for random in randoms], "float32")
        seen, chosen = choose(seen, logits, settings, uniform)
        # The device need not wait while Python reads this token, though a stop then wastes a step.
        unspent = active & (made < np.array(budgets))
        ahead, fetched = queues and made > 1 and unspent.any(), backend.fetch(chosen)
        if ahead:
            logits = sequences.decode(chosen, unspent)
        tokens = fetched()
        if INVALID in tokens[active]:
            raise FloatingPointError(
                "The model's logits are NaN or infinite. In float16 this is usually overflow: use "
                "bfloat16 or float32. Otherwise the weights are damaged."
            )
        for row in np.flatnonzero(active).tolist():
            yield row, int(tokens[row])
            ended = tokens[row] in options.stop_token_ids or is_finished(row)
            active[row] = unspent[row] and not ended
            if not ended and made < options.max_new_tokens and len(prompts[row]) + made == context:
                warnings.warn(
                    f"The context of {context} tokens is full, so the text ends here.", stacklevel=2
                )
        if not active.any():
            return
        if not ahead:
            logits = sequences.decode(chosen, active)


def _random_streams(
    prompts: Sequence[Sequence[int]], seed: int | None
) -> list[np.random.Generator]:
    """A row draws the same numbers alone and in a batch, yet copies of one prompt differ."""
    copies: Counter[tuple[int, ...]] = Counter()
    streams = []
    for prompt in map(tuple, prompts):
        streams.append(
            np.random.default_rng(None if seed is None else [seed, copies[prompt], *prompt])
        )
        copies[prompt] += 1
    return streams
