"""`/v1/models`, with the fields that OpenAI's and Anthropic's clients read."""

from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from keras_llm.serving.protocol.refusals import Json, as_json
from keras_llm.serving.service import Service, Target


async def every(service: Service, request: Request) -> Response:
    cards = [_card(service, target) for target in service.targets.values()]
    return as_json({"object": "list", "data": cards, "has_more": False})


async def one(service: Service, request: Request) -> Response:
    return as_json(_card(service, service.named(request.path_params["name"])))


def _card(service: Service, target: Target) -> Json:
    context = target.runner.limits.context
    return {
        **{"id": target.name, "object": "model", "created": service.started},
        **{"owned_by": "keras_llm", "max_model_len": context},
        "parent": target.model.name if target.preparer.adapter else None,
        **{"type": "model", "display_name": target.name, "max_input_tokens": context},
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
    }
