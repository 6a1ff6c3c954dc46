"""Typed access to the fields of a config.json, with errors that name the field."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

MAX_SIZE = 2**24
MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_CONTEXT = 2**30


class Config:
    """The fields of a config over a family's defaults. A null is a value, not an omission."""

    def __init__(
        self, fields: Mapping[str, Any], defaults: Mapping[str, Any] = {}, prefix: str = ""
    ) -> None:
        self.fields, self.defaults, self.prefix = fields, defaults, prefix
        self._known = set(defaults)

    def __contains__(self, name: str) -> bool:
        """Whether the config itself, and not a default, gives the field."""
        self._known.add(name)
        return name in self.fields

    def get(self, name: str) -> Any:
        return self.fields[name] if name in self else self.defaults.get(name)

    def unread(self) -> list[str]:
        """The fields that the family neither asked for nor has a default for."""
        return [name for name in self.fields if name not in self._known]

    def refuse(self, name: str, wanted: str) -> NoReturn:
        value = json.dumps(self.get(name), default=repr)[:80] if name in self else "missing"
        raise ValueError(f"{self.prefix}{name} is {value}, but must be {wanted}.")

    def count(self, name: str, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(name)
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        if not whole or not least <= value <= most:
            self.refuse(name, f"a whole number from {least} to {most:,}")
        return int(value)

    def optional_count(self, name: str, *, most: int = MAX_SIZE) -> int | None:
        return None if self.get(name) is None else self.count(name, most=most)

    def number(self, name: str, *, zero: bool = False, most: float = math.inf) -> float:
        """A finite number above 0, or from 0 with `zero`."""
        value = self.get(name)
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not real or not (0 <= value <= most and value < 1e38) or (value == 0 and not zero):
            upper = "" if most == math.inf else f" and at most {most:g}"
            self.refuse(name, f"a number {'of at least' if zero else 'above'} 0{upper}")
        return float(value)

    def signed_number(self, name: str) -> float:
        value = self.get(name)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and abs(value) < 1e30):
            self.refuse(name, "a finite number")
        return float(value)

    def optional_number(self, name: str, *, zero: bool = False) -> float | None:
        return None if self.get(name) is None else self.number(name, zero=zero)

    def rate(self, name: str) -> float:
        """A dropout rate."""
        return 0.0 if self.get(name) is None else self.number(name, zero=True, most=1)

    def flag(self, name: str) -> bool:
        if self.get(name) not in (True, False, None):
            self.refuse(name, "true or false")
        return bool(self.get(name))

    def choice(self, name: str, options: Collection[Any]) -> Any:
        if self.get(name) not in list(options):
            listed = " or ".join(json.dumps(option) for option in options)
            self.refuse(name, f"{listed}: nothing else is supported")
        return self.get(name)

    def section(self, name: str) -> dict[str, Any]:
        """A nested object, empty where it is null or omitted."""
        if not isinstance(self.get(name), Mapping | None):
            self.refuse(name, "an object")
        return dict(self.get(name) or {})

    def per_layer(self, name: str, options: Collection[Any]) -> list[Any] | None:
        """A list with one of `options` for each layer, or None where there is no list."""
        values, layers = self.get(name), len(self.layers)
        if values is None:
            return None
        if not isinstance(values, list | tuple) or len(values) != layers:
            self.refuse(name, f"a list with an entry for each of num_hidden_layers ({layers})")
        return [each.choice(key, options) for key, each in self.entries(name)]

    def numbers(self, name: str, *, zero: bool = False) -> tuple[float, ...]:
        return tuple(each.number(key, zero=zero) for key, each in self.entries(name))

    def token_ids(self, name: str) -> list[int]:
        """One, a list of them, or null."""
        given = value if isinstance(value := self.get(name), list | tuple) else [value]
        ids = [each for each in given if each is not None]
        for each in ids:
            if not isinstance(each, numbers.Real) or isinstance(each, bool) or each % 1 != 0:
                self.refuse(name, "a token id or a list of them")
        return [*map(int, ids)]

    def indices(self, name: str) -> set[int]:
        """Of layers. Null is none."""
        listed = () if self.get(name) is None else self.entries(name)
        return {each.count(key, least=0) for key, each in listed}

    def entries(self, name: str) -> list[tuple[str, Config]]:
        """Each entry of a list: its name, and a config in which to check it."""
        if not isinstance(values := self.get(name), list | tuple):
            self.refuse(name, "a list")
        named = {f"{name}[{index}]": value for index, value in enumerate(values)}
        return [(key, Config({key: value}, {}, self.prefix)) for key, value in named.items()]

    def spelling(self, *names: str) -> str:
        """The first of several names for one field that the config uses, else the last."""
        return next(iter([name for name in names if name in self]), names[-1])

    @property
    def layers(self) -> range:
        return range(self.count("num_hidden_layers", most=MAX_LAYERS))
