"""`keras-llm generate` and `keras-llm chat`."""

from __future__ import annotations

import functools
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_llm.cli import devices
from keras_llm.cli.common import (
    Backend,
    Reference,
    Revision,
    Sanitize,
    SourceName,
    Token,
    option_in,
    taking,
    use_backend,
)
from keras_llm.cli.conversation import converse
from keras_llm.cli.models import (
    Draft,
    Dtype,
    Quantize,
    Steer,
    cache_options,
    draft_of,
    steered_model,
)
from keras_llm.generation import options as generation_options
from keras_llm.utils.files import read_json

_option = functools.partial(option_in, "Generation (defaults: the checkpoint's)")


MaxNewTokens = Annotated[int | None, _option("The most tokens to add.")]
Temperature = Annotated[float | None, _option("Divides the logits. 0 is greedy.")]
TopK = Annotated[int | None, _option("Sample among this many tokens. 0 allows all.")]
TopP = Annotated[
    float | None, _option("Sample among the fewest tokens that reach this probability.")
]
MinP = Annotated[float | None, _option("Drop tokens less likely than this share of the likeliest.")]
Penalty = Annotated[float | None, _option("Above 1, makes repeated tokens less likely.")]
Seed = Annotated[int | None, _option("Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, _option("A string that ends the text. Can be repeated.")]
StopIds = Annotated[
    str | None, _option("Ids that end the text, such as 2,13. '' never stops early.")
]
MinNewTokens = Annotated[int | None, _option("No stop token comes before so many others.")]
Presence = Annotated[float | None, _option("Taken off the logits of the tokens written so far.")]
Frequency = Annotated[float | None, _option("The same, for each time that one was written.")]
LogitBias = Annotated[list[str] | None, _option("ID=VALUE, added to its logit. Can be repeated.")]
Schema = Annotated[str | None, _option("Write JSON that satisfies this schema: JSON, or a file.")]
Regex = Annotated[str | None, _option("Write a text that matches this regular expression.")]
Choices = Annotated[
    list[str] | None,
    _option("Write one of these texts. Repeat it for each."),
]


def _shared(
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: Penalty = None,
    seed: Seed = None,
    stop: Stop = None,
    stop_token_ids: StopIds = None,
    min_new_tokens: MinNewTokens = None,
    presence_penalty: Presence = None,
    frequency_penalty: Frequency = None,
    logit_bias: LogitBias = None,
    json_schema: Schema = None,
    regex: Regex = None,
    choices: Choices = None,
    draft: Draft = None,
    steer: Steer = None,
    dtype: Dtype = "auto",
    quantize: Quantize = None,
    backend: Backend = None,
    reference: Reference = False,
    revision: Revision = None,
    token: Token = None,
) -> None:
    """The options of both commands."""


@taking(_shared, cache_options, devices.mesh_options)
def generate(
    source: SourceName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    **params: Any,
) -> None:
    """Continue a text, and print the continuation as it comes."""
    options = _generation_options(params)
    use_backend(params["backend"])
    from keras_llm.backends import backend

    devices.take_mesh(params)
    with steered_model(params | {"source": source}) as model:
        options["draft"] = draft_of(params)
        pieces = model.stream(prompt, **options)
    if not backend.is_first_process():  # it takes its part in every step, and says nothing
        list(pieces)
        return
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


@taking(_shared, cache_options)
def chat(
    source: SourceName,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Goes with the first message. Can be repeated."),
    ] = None,
    template_variable: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="For the chat template: enable_thinking=false."),
    ] = None,
    sanitize_control_tokens: Sanitize = True,
    **params: Any,
) -> None:
    """Talk with a model. Ctrl-C stops a reply, /new starts over, and Ctrl-D or /exit leaves.

    /image FILE adds an image to the next message.
    """
    for file in image or ():  # a mistake shows now, and not after a download
        file.expanduser().open("rb").close()
    options = _generation_options(params)
    options["sanitize_control_tokens"] = sanitize_control_tokens
    options |= dict(map(_variable, template_variable or []))
    opening = [{"role": "system", "content": system}] if system else []
    with steered_model(params | {"source": source}) as model:
        converse(model, opening, image or [], options | {"draft": draft_of(params)})


def _generation_options(params: dict[str, Any]) -> dict[str, Any]:
    options = {name: params.get(name) for name in generation_options.NAMES}
    options["stop"], options["choices"] = options["stop"] or None, options["choices"] or None
    pairs = (_variable(pair, "--logit-bias takes ID=VALUE") for pair in options["logit_bias"] or ())
    options["logit_bias"] = dict(pairs)
    if (schema := options["json_schema"]) is not None:
        options["json_schema"] = _schema(schema)
    if (listed := options["stop_token_ids"]) is not None:
        words = listed.strip("[]").replace(",", " ").split()
        options["stop_token_ids"] = [int(word) if word.isdecimal() else word for word in words]
    # A mistake shows now, and not after a download.
    generation_options.resolve(options, {}, end_ids=[], vocab_size=sys.maxsize, default_length=1)
    return options


def _schema(given: str) -> dict[str, Any]:
    if not given.lstrip().startswith("{"):
        return read_json(Path(given).expanduser())
    try:
        return json.loads(given)
    except json.JSONDecodeError as error:
        raise ValueError(f"--json-schema is not valid JSON: {error}.") from error


def _variable(
    assignment: str, usage: str = "--template-variable takes NAME=VALUE"
) -> tuple[str, Any]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise ValueError(f"{usage}, not {assignment!r}.")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except json.JSONDecodeError:
        return name, value
