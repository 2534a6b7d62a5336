"""What a checkpoint says of its own quantization."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from anygemm.checkpoints.folder import read_json
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.files.paths import kind_of

T = TypeVar("T")
_KINDS = {int: "a whole number", str: "a string", dict: "an object", list: "a list", bool: "true or false"}
# Writers that keep their settings in a file of their own.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
SETTINGS_FILES = ("hf_quant_config.json", *_OWN_FILES)


class Settings(NamedTuple):
    """A JSON object, and the file to name when it is wrong."""

    path: Path
    values: dict[str, Any]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A value of one type, which must be there unless it has a default."""
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) is not kind:
            raise InvalidProblem(f"{self.path}: {key!r} is {value!r}; it must be {_KINDS[kind]}")
        return value

    def choice(self, key: str, choices: Collection[T], default: T | None = None) -> T:
        """A value among those that anygemm reads, in any letter case."""
        value = default if self.values.get(key) is None else self.values[key]
        for choice in choices:
            if str(choice).lower() == str(value).lower():
                return choice
        raise Unsupported(f"{self.path}: {key!r} is {value!r}; anygemm reads {', '.join(map(str, choices))}")

    def section(self, key: str) -> Settings:
        """A nested object, which is empty if absent."""
        return Settings(self.path, self.get(key, dict, {}))

    def group_size(self, default: int | None = None) -> int:
        """How many inputs share a scale; -1 for all."""
        size = self.get("group_size", int, default)
        if size <= 0 and size != -1:
            raise InvalidProblem(f"{self.path}: 'group_size' is {size}; it must be positive, or -1 for one group")
        return size

    def block(self, key: str) -> tuple[int, int]:
        """The outputs and inputs that share a scale."""
        sizes = self.get(key, list)
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise InvalidProblem(f"{self.path}: {key!r} is {sizes!r}; it must be two positive sizes")
        return sizes[0], sizes[1]

    def for_layer(self, layer: str) -> Settings:
        """GPTQModel's "dynamic" gives the layers that match a pattern their own settings."""
        overrides = self.section("dynamic")
        for pattern in overrides.values:
            if not pattern.startswith("-:") and self.matches(pattern.removeprefix("+:"), layer):
                return self._replace(values=self.values | overrides.get(pattern, dict))
        return self

    def matches(self, pattern: str, layer: str) -> bool:
        """Whether one of the file's regular expressions matches the start of a layer's name."""
        try:
            return re.match(pattern, layer) is not None
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidProblem(f"{self.path}: {pattern!r} is not a regular expression ({error})") from error


def read_settings(folder: Path) -> Settings:
    """The quantization settings, which are empty for a model that has none."""
    if kind_of(path := folder / "hf_quant_config.json"):
        return Settings(path, {**Settings(path, read_json(path)).get("quantization", dict), "quant_method": "modelopt"})
    path = folder / "config.json"
    config = Settings(path, read_json(path) if kind_of(path) else {})
    for settings in (config, config.section("text_config")):
        if (found := settings.section("quantization_config")).values:
            is_old = "quant_method" not in found.values and "load_in_4bit" in found.values
            return found._replace(values=found.values | {"quant_method": "bitsandbytes"}) if is_old else found
    for name, method in _OWN_FILES.items():
        if kind_of(own := folder / name):
            values = read_json(own)
            spelled_by_awq = {"bits": values.get("w_bit"), "group_size": values.get("q_group_size")}
            return Settings(own, {"quant_method": method, **spelled_by_awq, **values})
    return Settings(path, {})
