"""GRPO, and its batches: replies that the model draws now, each compared within its group."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from keras_llm.backends import backend
from keras_llm.data.corpus import Corpus, RowFormat
from keras_llm.data.datafiles import Data
from keras_llm.data.packing import Text, plain_ids
from keras_llm.models.causal_lm import CausalLM
from keras_llm.training.batches import Batches, Passes, by_token
from keras_llm.training.jobs import PathLike
from keras_llm.training.methods.rewards import Reward, advantages, checked_rewards, total_rewards
from keras_llm.training.methods.tuning import tune
from keras_llm.training.objectives import GrpoLoss
from keras_llm.training.options import RunSettings, TuningOptions
from keras_llm.training.output.log import Row
from keras_llm.training.plan import Method
from keras_llm.training.settings import Settings
from keras_llm.training.step import Step
from keras_llm.utils.fields import Config
from keras_llm.utils.keywords import with_keywords


@with_keywords(RunSettings, TuningOptions)
def grpo(
    source: CausalLM | PathLike,
    prompts: Data,
    output: PathLike | None = None,
    *,
    reward: Reward | Sequence[Reward],
    generations: int = 8,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    beta: float = 0.0,
    **options: Unpack[TuningOptions],
) -> Any:
    """Draw several replies to each prompt, and make those with the higher rewards likelier.

    Args:
        source: A model, or what `from_pretrained` takes.
        prompts: The data. A batch counts replies.
        output: As for `finetune`.
        reward: A function, or several whose results add up. Each gives a number or None for every
            reply. It may take `completions`, `prompts`, `completion_ids` and the data's columns.
        generations: The replies to each prompt.
        max_new_tokens: The most tokens in a reply.
        temperature: At which they are drawn.
        beta: The weight of the divergence from the starting model.

    Returns:
        The model, as `finetune` does.

    Example:
        >>> options = {"max_new_tokens": 4, "steps": 1, "verbose": False}
        >>> brief = lambda completions: [-len(text) for text in completions]
        >>> tuned = keras_llm.grpo(model, ["Hello!"], reward=brief, **options)
    """
    choices: dict[str, Any] = {"generations": generations, "max_new_tokens": max_new_tokens}
    choices |= {"temperature": temperature, "beta": beta}
    given = Config(choices)
    sampling = Sampling(
        checked_rewards(reward),
        given.count("generations", least=2),
        given.count("max_new_tokens"),
        given.number("temperature"),
        given.number("beta", zero=True),
    )
    if options.get("batch_size") is None:
        options["batch_size"] = sampling.generations * 2

    def plan(layout: RowFormat, settings: Settings) -> tuple[RowFormat, Method]:
        if settings.batch_size * settings.accumulation % generations:
            raise ValueError(
                f"batch_size * accumulation must be a multiple of {generations} generations."
            )
        if max_new_tokens >= (context := layout.longest or layout.length):
            raise ValueError(
                f"max_new_tokens leaves no room for a prompt in a context of {context}."
            )
        batches = functools.partial(Rollouts, sampling)
        method = Method(GrpoLoss(temperature, beta), batches, choices, generations)
        longest = layout.longest and layout.longest - max_new_tokens
        return replace(layout, length=layout.length - max_new_tokens, longest=longest), method

    return tune("prompts", plan, source, prompts, output, **options)


@dataclass(frozen=True)
class Sampling:
    """`generations` replies to each prompt are scored by `rewards`, which add up."""

    rewards: Sequence[Reward]
    generations: int
    max_new_tokens: int
    temperature: float
    beta: float


class Rollouts(Batches):
    columns = ("reward", "length", "val_reward")
    watched = "val_reward"

    def __init__(self, sampling: Sampling, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sampling = sampling

    def prepare(self, step: Step, kept: dict[str, np.ndarray]) -> None:
        """With a `beta`, it keeps the start of what is trained. With LoRA that is the adapters."""
        self._step = step
        variables = step.trainable_weights if self.sampling.beta else []
        self._start = [kept.setdefault(v.path, backend.to_numpy(v).copy()) for v in variables]

    def of_step(self, step: int) -> Passes:
        group, settings = self.sampling.generations, self.settings
        drawn = self._drawn(step, settings.batch_size * settings.accumulation // group)
        texts, rewards = self._replies(self.corpus, np.repeat(drawn, group).tolist(), step + 1)
        gains = advantages(rewards.reshape(-1, group)).ravel()
        texts = [
            Text(text.tokens, {"advantages": np.full(len(text), gain, "float32")})
            for text, gain in zip(texts, gains, strict=True)
        ]
        if self.sampling.beta:
            with self._as_it_started():
                scores = list(self.logprobs(self._step.scorer, [[text] for text in texts]))
            pairs = zip(texts, scores, strict=True)
            texts = [Text(text.tokens, {**text.columns, "reference": own}) for text, own in pairs]
        length = float(np.mean([text.learned.sum() for text in texts]))
        about = {"reward": _mean(rewards), "length": length}
        return self.passes(by_token(texts), step)._replace(about=about)

    def validate(self, step: Step) -> Row:
        """One reply to each prompt, from the same random numbers every time."""
        return {"val_reward": _mean(self._replies(*self._held_out(), 0)[1])}

    def _replies(
        self, corpus: Corpus, indices: Sequence[int], draw: int
    ) -> tuple[list[Text], np.ndarray]:
        model, sampling = self._step.model, self.sampling
        prompts = [plain_ids(row) for index in indices for row in corpus[index]]
        seed = int(np.random.default_rng([self.settings.seed, draw]).integers(2**31))
        with _unrestricted(model):
            replies = model.generate_ids(
                [prompt.tolist() for prompt in prompts],
                max_new_tokens=sampling.max_new_tokens,
                temperature=sampling.temperature,
                top_k=0,
                seed=seed,
                progress=False,
            )
        rows = [corpus.row(index) for index in indices]
        decode = self.decoder.required_tokenizer().decode
        said = [decode(reply, skip_special_tokens=True) for reply in replies]
        names = dict.fromkeys(name for row in rows for name in row if name != "prompt")
        arguments: dict[str, list[Any]] = {name: [row.get(name) for row in rows] for name in names}
        arguments |= {"prompts": [row["prompt"] for row in rows], "completion_ids": replies}
        arguments["completions"] = [
            text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
            for text, row in zip(said, rows, strict=True)
        ]
        pairs = zip(prompts, replies, strict=True)
        texts = [Text(np.concatenate([~prompt, reply], dtype="int32")) for prompt, reply in pairs]
        return texts, total_rewards(sampling.rewards, arguments)

    @contextmanager
    def _as_it_started(self) -> Iterator[None]:
        variables = self._step.trainable_weights
        present = [backend.to_numpy(variable).copy() for variable in variables]
        try:
            for variable, value in zip(variables, self._start, strict=True):
                backend.assign(variable, value.copy())
            yield
        finally:
            for variable, value in zip(variables, present, strict=True):
                backend.assign(variable, value)


@contextmanager
def _unrestricted(model: CausalLM) -> Iterator[None]:
    """Drop the checkpoint's sampling defaults, so that replies are drawn on-policy."""
    own = model.generation_config
    model.generation_config = {k: own[k] for k in ("eos_token_id", "stop_strings") if k in own}
    try:
        yield
    finally:
        model.generation_config = own


def _mean(rewards: np.ndarray) -> float:
    known = rewards[~np.isnan(rewards)]
    return float(known.mean()) if len(known) else 0.0
