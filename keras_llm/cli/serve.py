"""`keras-llm serve`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keras_llm.cli.common import (
    Backend,
    Reference,
    Revision,
    SourceName,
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
    source: SourceName,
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
    """Serve a model with OpenAI's API, and a chat page."""
    extras.require("serve", "The server", "fastapi", "uvicorn", "prometheus_client")
    if api_key == "":
        raise ValueError("--api-key is empty. Give a key, or leave the option out.")
    use_backend(backend)
    with collector_paused():
        from keras_llm.models.generating import caller_of
        from keras_llm.serving import app, guard, limits, service, warming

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

    model = _served(params)
    longest = model.caller.decoder.architecture.longest_text
    if tokens and tokens > longest:
        raise ValueError(f"--context is {tokens}, but this model's is {longest}.")
    drafter = caller_of(own) if (own := draft_of(params)) and not isinstance(own, str) else draft
    if (budget := model.caller.generator().scheduler.budget) and budget.tokens < 2:
        needed = show_bytes(model.caller.generator().engine.layout.bytes_for(2))
        raise ValueError(
            f"--kv-cache-memory is {show_bytes(budget.bytes)}, and one token needs {needed}."
        )
    wanted = tokens or min(longest, LONGEST_USUAL_CONTEXT)
    chosen = limits.Limits(min(wanted, model.tokens_that_fit()), slots, queue)
    note("Warming up. The first time, that can take a minute.")
    with warming.warmed_up(model, chosen, drafter):
        application = app.make_app(service.Service(model, chosen, drafter), access)
        bound.listen()
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        print(f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/", flush=True)
        why = ", which is what --kv-cache-memory holds" * (chosen.context < wanted)
        note(f"Ready, with a context of {chosen.context:,} tokens{why}.")
        note("The API is at /v1. Ctrl-C stops the server.")
        app.run(application, bound)


def _served(params: dict[str, Any]) -> Served:
    from keras_llm.checkpoints.opening import open_source
    from keras_llm.checkpoints.sentence_folder import is_for_embedding
    from keras_llm.models import Embedder
    from keras_llm.models.decoder import decoder_of
    from keras_llm.serving.served import Served

    source, path = params["source"], Path(params["source"]).expanduser()
    name = path.resolve().name if path.exists() else source  # clients are told no path
    try:
        embeds = is_for_embedding(open_source(source, params["revision"], params["token"]))
    except OSError:  # an adapter or a .keras file. Of anything else, loading says what is wrong
        embeds = False
    if not embeds:
        with steered_model(params) as model:
            return Served(model, name)  # which keeps the hooks
    if params["steer"]:
        raise ValueError(f"--steer is for a model that generates, and {name} only embeds.")
    given = {key: params[key] for key in ("dtype", "revision", "token", "quantize")}
    settings, embedder = cache_settings(params), Embedder.from_pretrained(source, **given)
    decoder_of(embedder).cache_settings = settings
    return Served(embedder, name)
