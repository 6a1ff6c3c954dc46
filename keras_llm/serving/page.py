"""The chat page: the exported one's files, but for the one that reaches the model."""

from importlib import resources
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from keras_llm.export.page import SHARED_FILES
from keras_llm.serving.protocol.refusals import as_json
from keras_llm.serving.service import Service

_HOMES = dict.fromkeys(SHARED_FILES, "export") | {"worker.js": "serving"}
PATHS = {"/": "index.html"} | {f"/{name}": name for name in _HOMES}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"


def routes(service: Service) -> APIRouter:
    model = service.target("", "generate", or_any=True).model
    router, defaults = APIRouter(), model.caller.options({}, 1)
    manifest: dict[str, Any] = {"name": model.name, "temperature": defaults.temperature}
    manifest |= {"topK": defaults.top_k, "template": bool(model.caller.codec.templates)}
    manifest["images"] = bool(model.caller.decoder.vision and model.caller.codec.templates)

    async def file(request: Request) -> Response:
        name = PATHS[request.scope["path"]]
        content = (resources.files(f"keras_llm.{_HOMES[name]}") / "web" / name).read_bytes()
        headers = {"Cache-Control": "no-cache", "Content-Security-Policy": _POLICY}
        return Response(content, headers=headers, media_type=_TYPES[PurePath(name).suffix])

    for path in PATHS:
        router.get(path)(file)

    @router.get("/web.json")
    async def settings() -> Response:
        return as_json(manifest)

    return router
