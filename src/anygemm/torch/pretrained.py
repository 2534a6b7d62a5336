"""The way to transformers, which the rest of `ag.torch` can do without."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from anygemm.errors import Unsupported
from anygemm.forks import import_module


def with_transformers(name: str) -> Any:
    """One of the modules in `hub/`, which import transformers."""
    try:
        return import_module(f"anygemm.torch.hub.{name}")
    except ImportError as error:
        raise Unsupported(f"this needs transformers 5.17 or later; pip install 'anygemm[models]' ({error})") from error


def is_pretrained(module: Any) -> bool:
    """Whether it is a model of transformers 5."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return hasattr(modeling, "LoadStateDictConfig") and isinstance(module, modeling.PreTrainedModel)  # type: ignore[union-attr]


def pretrained_in(module: Any) -> Iterator[Any]:
    """The outermost models of transformers in a module."""
    if is_pretrained(module):
        yield module
    else:
        for child in module.children():
            yield from pretrained_in(child)


def mark_pretrained(module: Any, rounding: Any = None) -> None:
    """Tell transformers whether each of its models in a module now has quantized weights."""
    for each in pretrained_in(module):
        with_transformers("quantizer").mark(each, rounding)
