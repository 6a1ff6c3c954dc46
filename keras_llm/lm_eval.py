"""The model `keras_llm` for lm-eval. Importing this registers it, and running it starts lm-eval."""

# ruff: noqa: E402
from dataclasses import replace
from typing import Any

from keras_llm.utils import extras

extras.require("eval", "Running a benchmark's tasks", "lm_eval")

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models import utils as model_utils

from keras_llm.models import CausalLM
from keras_llm.models.decoder import decoder_of
from keras_llm.models.generation.methods import caller_of
from keras_llm.text.streaming import TextStream

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@register_model("keras_llm")
class KerasLM(TemplateLM):
    """It splits, cuts and scores texts as lm-eval's `hf` does.

    Args:
        pretrained: A model, or what `from_pretrained` takes, with its `options`.
        max_length: The most tokens that are read. The default is the model's context.
        batch_size: The requests in progress at once.
        add_bos_token: Whether a text gets the tokenizer's own first token. The default is yes.
    """

    def __init__(
        self,
        pretrained: CausalLM | str,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        add_bos_token: bool | None = None,
        device: str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, CausalLM):
            pretrained = CausalLM.from_pretrained(pretrained, **options)
        self.model = pretrained
        decoder = decoder_of(self.model)
        self.tokenizer, self._name = decoder.required_tokenizer(), decoder.provenance.source
        self._context = decoder.architecture.context
        self.max_length = min(max_length or self._context, self._context)
        self._adds_bos = add_bos_token is not False
        # lm-eval's default is 1, and here a batch changes no score.
        asked = int(str(batch_size)) if str(batch_size).isdigit() else 1
        self._batch = asked if asked > 1 else 8

    @property
    def eot_token_id(self) -> int | None:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int | None:
        first = self.tokenizer.bos_token_id
        return self.eot_token_id if first is None else first

    @property
    def tokenizer_name(self) -> str:
        return str(self._name).replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        adds = self._adds_bos if add_special_tokens is None else add_special_tokens
        return self.tokenizer.encode(string, adds)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history, add_generation_prompt, continue_final_message=not add_generation_prompt
        )

    def _loglikelihood_tokens(self, requests: Any, disable_tqdm: bool = False, **_: Any) -> Any:
        pairs = [
            ((before + after)[-self.max_length - 1 : -len(after) or None], after)
            for _, before, after in requests
        ]
        call = caller_of(self.model).scoring(pairs, self._batch, not disable_tqdm, unread=1)
        found = {}
        for index, row, _event in call.repeated(1, logprobs=1).events():
            is_greedy = all(event.token == next(iter(event.top or ())) for event in row.scores)
            found[index] = sum(event.logprob or 0.0 for event in row.scores), is_greedy
        for index, (key, *_) in enumerate(requests):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, found[index])
        return [found[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, (text,) in enumerate(request.args for request in requests):
            ids, first = self.tok_encode(text), self.prefix_token_id
            for window in utils.get_rolling_token_windows(ids, first, self.max_length, 1):
                owners.append(index)
                windows.append((None, *utils.make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        scores = self._loglikelihood_tokens(windows, disable_tqdm)
        for owner, (score, _) in zip(owners, scores, strict=True):
            totals[owner] += score
        return totals

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            alike.setdefault(repr(request.args[1]), []).append(index)
        found: dict[int, str] = {}
        for indices in alike.values():
            given = model_utils.normalize_gen_kwargs(requests[indices[0]].args[1], 256)
            if (room := self.max_length - given["max_gen_toks"]) < 1:
                raise ValueError(
                    f"max_gen_toks leaves no room for a prompt in {self.max_length} tokens."
                )
            options = {name: given[name] for name in _SAMPLING if name in given}
            options |= {} if given.get("do_sample") else {"temperature": 0}
            options |= {"max_new_tokens": given["max_gen_toks"], "batch_size": self._batch}
            options |= {"stop": [*filter(None, given["until"])], "progress": not disable_tqdm}
            prompts = [self.tok_encode(requests[index].args[0])[-room:] for index in indices]
            found |= dict(zip(indices, self._replies(prompts, options), strict=True))
        return [found[index] for index in range(len(requests))]

    def _replies(self, prompts: list[list[int]], options: dict[str, Any]) -> list[str]:
        """`hf` decodes the new tokens alone, so SentencePiece drops their first space."""
        call = caller_of(self.model).texts(prompts, options)
        return replace(call, text_of=lambda _, stop: TextStream(self.tokenizer, stop)).texts()


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
