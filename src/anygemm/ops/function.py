"""A public operation: it can be called, or asked what the call would run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, Protocol

from anygemm.contract.sku import KernelSku
from anygemm.formats.storage import Storage
from anygemm.product.guarantee import PrecisionGuarantee
from anygemm.runtime.following import untraced

Arguments = ParamSpec("Arguments")


@dataclass(frozen=True, slots=True)
class Plan:
    """What one call of an operation runs, and what it promises."""

    sku: KernelSku
    precision_guarantee: PrecisionGuarantee


class Request(Protocol):
    """An operation with its arguments."""

    def run(self) -> Any:
        """The result."""

    def plan(self) -> Plan:
        """What `run` would do."""


class Function(Generic[Arguments]):
    """Wraps the function that turns an operation's arguments into a request."""

    __name__: str

    def __init__(self, request: Callable[Arguments, Request], name: str = "", doc: str = "") -> None:
        request.__name__ = request.__qualname__ = name or request.__name__  # A TypeError names the request.
        functools.update_wrapper(self, request)
        self._request = request
        self.__module__, self.__doc__ = "anygemm.ops", doc or request.__doc__

    @untraced
    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Any:
        return self._request(*arguments, **options).run()

    @untraced
    def plan(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Plan:
        """The `sku` and `precision_guarantee` of the call with these arguments. It computes nothing."""
        return self._request(*arguments, **options).plan()

    def __repr__(self) -> str:
        return f"anygemm.ops.{self.__name__}"

    def __reduce__(self) -> str:
        return self.__name__


def order_of(storage: Storage) -> str:
    """A SKU's word for the strides of an array."""
    steps = [stride for slots, stride in zip(storage.slots, storage.strides, strict=True) if slots > 1]
    if not steps or steps[-1] == storage.slot_bytes:
        return "row"
    return "column" if storage.slot_bytes in steps else "strided" if any(steps) else "scalar"
