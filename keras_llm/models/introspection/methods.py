"""The methods with which one looks inside a model, and changes what happens there."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from keras_llm.backends import Tensor
from keras_llm.layers.hooks import Hook, matches
from keras_llm.models.activations import SITES, Activations, activations_of
from keras_llm.models.decoder import Decoder
from keras_llm.models.edits import edits_of_code
from keras_llm.models.hooks.scope import Site, adding
from keras_llm.models.introspection import traces
from keras_llm.models.introspection.sites import as_patterns, find_sites, named_by
from keras_llm.models.introspection.traces import Trace
from keras_llm.utils.fields import Config


class Hookable:
    """A mixin of `CausalLM`."""

    _decoder: Decoder

    def sites(self) -> dict[str, tuple[int | None, ...]]:
        """List the named points of the forward pass, in their order.

        Returns:
            Each one's shape, with None for the batch and the tokens.

        Example:
            >>> batch, tokens, width = model.sites()["layers.0.output"]
        """
        return {name: site.shape for name, site in self._sites().items()}

    def trace(
        self, inputs: Any, sites: str | Iterable[str] = "**", *, batch_size: int | None = None
    ) -> Trace:
        """Run the model, and keep the values at some sites, after any hooks there.

        Args:
            inputs: A text, a conversation or a row of token ids, or a list of those.
            sites: Their names. `*` stands for one part of a name, `**` for any, and `{a,b}` for
                either.
            batch_size: The most rows in one pass. By default all go together.

        Returns:
            A dict from names to NumPy arrays, batch first.

        Example:
            >>> stream = model.trace("The river", ["layers.*.output"])["layers.0.output"]
        """
        rows, patterns = traces.rows_of(self, inputs), as_patterns(sites)
        size = Config({"batch_size": batch_size}).optional_count("batch_size")
        found = traces.trace(self, rows, patterns, size or len(rows))
        for pattern in patterns:
            if not any(matches(pattern, name) for name in found):
                named_by(pattern, self._sites())
        return found

    def hooks(self, hooks: Mapping[str, Hook]) -> AbstractContextManager[None]:
        """Within a `with` block, and in this thread alone, replace the values at some sites.

        Args:
            hooks: For each site or pattern, a function of its value and a `HookContext`, written in
                `keras.ops`. It returns the new value, or None to leave it.

        Returns:
            A context manager.

        Example:
            >>> def silence(value, context):
            ...     return keras.ops.where(context.at(2), 0.0, value)
            >>> with model.hooks({"layers.0.mlp.output": silence}):
            ...     text = model.generate("The river rose", max_new_tokens=4)
        """
        if not isinstance(hooks, Mapping) or not all(map(callable, hooks.values())):
            raise TypeError('Give hooks a dict such as {"layers.5.output": function}.')
        known = self._sites()
        patterns = as_patterns(hooks) if hooks else []
        pairs = [(name, hooks[each]) for each in patterns for name in named_by(each, known)]
        return adding(self._decoder, *pairs, sites={name: known[name] for name, _ in pairs})

    def gradients(
        self,
        inputs: Any,
        scalar: Callable[..., Tensor],
        sites: str | Iterable[str],
        *,
        reads: str | Sequence[str] = "logits",
    ) -> Trace:
        """Take the gradients of a number with respect to the values at some sites.

        Args:
            inputs: As for `trace`.
            scalar: Makes the number, in `keras.ops`, from the logits `[batch, tokens, vocab]`.
                Shorter rows are padded on the right.
            sites: As for `trace`.
            reads: The sites whose values `scalar` takes, in place of the logits.

        Returns:
            A dict from names to NumPy arrays, which have the values' shapes.

        Example:
            >>> slopes = model.gradients("The river", lambda logits: logits[0, -1, 7], "embed")
        """
        known = self._sites()
        wanted, read = (
            [name for pattern in as_patterns(given) for name in named_by(pattern, known)]
            for given in (sites, reads)
        )
        rows = traces.rows_of(self, inputs)
        return traces.gradients(self, rows, scalar, {name: known[name] for name in wanted}, read)

    def activations(self, prompt: str | Sequence[int]) -> Activations:
        """The usual parts of one sequence's `trace`.

        Args:
            prompt: A text, or a row of token ids.

        Returns:
            The hidden states, attention maps, chosen experts and logits.

        Example:
            >>> first_block = model.activations("The river").attention[0]
        """
        found = traces.trace(self, traces.rows_of(self, [prompt]), SITES, 1)
        return activations_of(found.token_ids[0], found)

    def _sites(self) -> dict[str, Site]:
        decoder, edits = self._decoder, edits_of_code(self)
        if edits.eager or decoder.known_sites[0] != edits:
            decoder.known_sites = edits, find_sites(decoder, edits.eager)
        return decoder.known_sites[1]
