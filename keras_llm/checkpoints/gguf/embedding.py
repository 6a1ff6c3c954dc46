"""How an embedding model makes its vectors, in a file's settings and back."""

import json
from collections.abc import Mapping
from typing import Any

from keras_llm.utils.fields import Config

_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
# llama.cpp leaves these to each request, so they have a key of our own.
_KEY = "keras_llm.embedder"
_OF_A_REQUEST = {"normalize": True, "prompts": {}, "max_length": None, "truncate_dim": None}


def recipe_of(own: Config, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments of an `Embedder`. `own` are the settings under the architecture's name."""
    if not (pooling := _POOLINGS.get(own.choice("pooling_type", [None, *range(5)]))):
        return None
    stored = Config({_KEY: json.loads(str(settings.get(_KEY, "{}")))}).section(_KEY)
    of_a_request = {name: stored.get(name, usual) for name, usual in _OF_A_REQUEST.items()}
    return of_a_request | {"pooling": pooling}


def embedding_settings(recipe: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    numbers = {(name,): number for number, name in _POOLINGS.items()}
    unsaid = {
        f"the pooling {', '.join(recipe['pooling'])}": tuple(recipe["pooling"]) not in numbers,
        "Dense layers after the pooling": recipe["dense"],
        "a default prompt": recipe["prompts"].get(recipe["default_prompt_name"]),
        "a pooling that leaves out the prompt": not recipe["include_prompt"],
        "texts in lower case": recipe["lower_case"],
        "texts that go through the chat template": recipe["as_messages"],
    }
    if found := [what for what, is_used in unsaid.items() if is_used]:
        raise ValueError(f"This embedding model cannot be written as GGUF, which lacks {found[0]}.")
    stored = json.dumps({name: recipe[name] for name in _OF_A_REQUEST})
    return {f"{architecture}.pooling_type": numbers[tuple(recipe["pooling"])], _KEY: stored}
