"""`keras-llm serve`."""

from __future__ import annotations

import contextlib
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_llm.cli.common import (
    Backend,
    Reference,
    Revision,
    Token,
    note,
    taking,
    use_backend,
)
from keras_llm.cli.models import (
    Draft,
    Dtype,
    Quantize,
    Steer,
    cache_options,
    cache_settings,
    draft_of,
    steered_model,
)
from keras_llm.utils import extras
from keras_llm.utils.collector import collector_paused
from keras_llm.utils.units import show_bytes

if TYPE_CHECKING:
    from keras_llm.serving.served import Served

LONGEST_USUAL_CONTEXT = 32768


@taking(cache_options)
def serve(
    context: typer.Context,
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="Models that chat, embed or rerank. NAME=SOURCE gives one a name for requests.",
        ),
    ],
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SOURCE", help="LoRA for the first model. Can be repeated."),
    ] = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="KERAS_LLM_API_KEY", help="Clients have to send it.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A name by which clients reach it. Can be repeated.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web site whose pages may call it. Can be repeated.")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            "--context", min=2, help="Tokens of a prompt and its reply. Else up to 32,768."
        ),
    ] = None,
    slots: Annotated[int, typer.Option(min=1, max=256, help="Replies in one step.")] = 16,
    queue: Annotated[int, typer.Option(min=0, max=4096, help="Replies that may wait.")] = 256,
    quantize: Quantize = None,
    draft: Draft = None,
    steer: Steer = None,
    dtype: Dtype = "auto",
    backend: Backend = None,
    reference: Reference = False,
    revision: Revision = None,
    token: Token = None,
    **_: Any,
) -> None:
    """Serve models with OpenAI's and Anthropic's APIs, and a chat page."""
    extras.require("serve", "The server", "fastapi", "uvicorn", "prometheus_client")
    if api_key == "":
        raise ValueError("--api-key is empty. Give a key, or leave the option out.")
    use_backend(backend)
    with collector_paused():
        from keras_llm.models.generation.methods import caller_of
        from keras_llm.serving import app, limits, service, warming
        from keras_llm.serving.protocol import guard

    bound, params = app.bind(host, port), context.params
    address, port = bound.getsockname()[:2]
    is_local = guard.is_loopback(address)
    if not (is_local or api_key):
        warnings.warn(
            f"Anyone who can reach {host} can use this server. Set --api-key.", stacklevel=1
        )
    hosts = [host, *allow_host] if allow_host else [host if is_local else "*"]
    origins = [origin.rstrip("/") for origin in allow_origin or ()]
    access = guard.Access(api_key, [name.lower() for name in hosts], origins)

    models = _models(params)
    first = models[0]
    if tokens and tokens > (longest := first.caller.decoder.architecture.longest_text):
        raise ValueError(f"--context is {tokens}, but this model's is {longest}.")
    chosen = {model: limits.Limits(_context(model, tokens), slots, queue) for model in models}
    drafter = caller_of(own) if (own := draft_of(params)) and not isinstance(own, str) else draft
    note("Warming up. The first time, that can take a minute.")
    with contextlib.ExitStack() as stack:
        for model, each in chosen.items():
            stack.enter_context(warming.warmed_up(model, each, drafter if model is first else None))
        application = app.make_app(service.Service(chosen, drafter), access)
        bound.listen()
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        print(f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/", flush=True)
        for model, each in chosen.items():
            is_limited = each.context == model.tokens_that_fit()
            why = ", which is what --kv-cache-memory holds" if is_limited else ""
            names = ", ".join([model.name, *model.caller.decoder.adapters])
            note(f"Ready: {names}, with a context of {each.context:,} tokens{why}.")
        note("The API is at /v1. Ctrl-C stops the server.")
        app.run(application, bound)


def _named(given: str) -> tuple[str, str]:
    """Split `NAME=SOURCE`. An unnamed path is served under its last part only."""
    name, has_name, source = given.partition("=")
    if has_name and not Path(given).expanduser().exists():
        if not (name and source):
            raise ValueError(f"{given!r} is not NAME=SOURCE.")
        return name, source
    if not (path := Path(given).expanduser()).exists():
        return given, given
    return Path(os.path.abspath(path)).name, given  # noqa: PTH100  a link keeps its own name


def _models(params: dict[str, Any]) -> list[Served]:
    """--revision, --steer, --draft and --adapter are for the first."""
    sources, adapters = ([*map(_named, params[key] or ())] for key in ("sources", "adapter"))
    names = [name for name, _ in sources + adapters]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two models are named {twice[0]}. Name each, as in NAME=SOURCE.")
    first, *others = sources
    models = [_served(first[0], params | {"source": first[1]}, adapters)]
    plain = params | {"revision": None, "steer": None}
    models += [_served(name, plain | {"source": source}, []) for name, source in others]
    for model in models:
        if budget := model.caller.generator().scheduler.budget:
            budget.share_among(max(sum(each.purpose == "generate" for each in models), 1))
    return models


def _kind_of(params: dict[str, Any]) -> tuple[Any, Any]:
    """Its class, unless it is a language model, and its recipe if it reranks."""
    from keras_llm.checkpoints.opening import open_source
    from keras_llm.checkpoints.sentence_folder import is_for_embedding, reranking_recipe
    from keras_llm.models import Classifier, Embedder
    from keras_llm.models.heads.saved import saved_head

    if (path := Path(params["source"]).expanduser()).suffix == ".keras":
        return saved_head(path), None
    try:
        source = open_source(params["source"], params["revision"], params["token"])
        if not (recipe := reranking_recipe(source)):
            return Embedder if is_for_embedding(source) else None, None
        classifies = "Classification" in str(source.config().get("architectures"))
        return Classifier if classifies else None, recipe
    except OSError:  # an adapter. Of anything else, loading says what is wrong
        return None, None


def _served(name: str, params: dict[str, Any], adapters: list[tuple[str, str]]) -> Served:
    from keras_llm.models.decoder import decoder_of
    from keras_llm.serving.served import Served

    kind, recipe = _kind_of(params)
    if (recipe or kind) and (params["steer"] or adapters):
        raise ValueError(f"--steer and --adapter are for a model that generates, unlike {name}.")
    if not kind:
        with steered_model(params) as model:
            for own, folder in adapters:
                model.load_adapter(folder, name=own)
            return Served(model, name, recipe)  # which keeps the hooks
    given = {key: params[key] for key in ("dtype", "revision", "token", "quantize")}
    settings, headed = cache_settings(params), kind.from_pretrained(params["source"], **given)
    decoder_of(headed).cache_settings = settings
    return Served(headed, name, recipe)


def _context(model: Served, asked: int | None) -> int:
    longest = model.caller.decoder.architecture.longest_text
    if (budget := model.caller.generator().scheduler.budget) and budget.tokens < 2:
        needed = show_bytes(model.caller.generator().engine.layout.bytes_for(2))
        raise ValueError(
            f"--kv-cache-memory is {show_bytes(budget.bytes)}, and one token needs {needed}."
        )
    return min(asked or LONGEST_USUAL_CONTEXT, longest, model.tokens_that_fit())
