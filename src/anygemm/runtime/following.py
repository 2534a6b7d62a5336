"""How a public call passes to a framework that follows it, to differentiate, trace or compile it.

Dynamo traces this file, and may do so before anything has loaded `frameworks/`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from anygemm.arrays.libraries.base import NeedsFramework
from anygemm.forks import import_module

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_modules = sys.modules
_FRAME_HOOK = "torch._C._dynamo.eval_frame"


def is_compiling() -> bool:
    """Whether `torch.compile` is reading this code, not running it."""
    return "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling()


def _is_watched() -> bool:
    """Whether `torch.compile` is reading this code, or would read what it calls, as it does after a graph break."""
    return "torch._dynamo" in _modules and (
        _modules["torch"].compiler.is_dynamo_compiling() or _modules[_FRAME_HOOK].get_eval_frame_callback() is not None
    )


def untraced(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, with no need of PyTorch: a compiled caller breaks its graph, and makes the call."""

    @functools.wraps(function)
    def call(*values: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        if not _is_watched():
            return function(*values, **options)
        if is_compiling():  # All such functions share this code, which would soon pass the limit on compiling again.
            _modules["torch._dynamo"].skip_frame()
        hook = _modules[_FRAME_HOOK].set_eval_frame(None)
        try:
            return function(*values, **options)
        finally:
            _modules[_FRAME_HOOK].set_eval_frame(hook)

    # The marks that keep Dynamo from inlining it, and that `fullgraph=True` then reports.
    vars(call).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="anygemm runs this call outside the graph")
    return call


@untraced
def follow(framework: str, name: str, arguments: dict[str, Any]) -> Any:
    """The public function `name`, as "torch" or "jax" runs it."""
    return _framework(framework).call(name, {key: value for key, value in arguments.items() if value is not None})


@functools.cache
def _framework(name: str) -> Any:
    return import_module(f"anygemm.frameworks.{name}_calls").FRAMEWORK


def compile_call(name: str, arguments: dict[str, Any]) -> Any:
    """The same as an operator in Dynamo's graph."""
    _load_operators()
    return _modules["anygemm"].frameworks.torch_dynamo.call(name, arguments)


def _load_operators() -> None:
    import_module("anygemm.frameworks.torch_dynamo")


# The mark of `torch.compiler.assume_constant_result`, which has Dynamo run a function that it could not trace.
vars(_load_operators)["_dynamo_marked_constant"] = True


def followed(name: str) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Let frameworks follow a function, which `frameworks/operations.py` knows by this name."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]

        @functools.wraps(function)
        def call(*values: Any, **options: Any) -> Any:
            if _is_watched():
                if is_compiling() and len(values) <= len(positional):
                    return compile_call(name, dict(zip(positional, values, strict=False)) | options)
                return unwatched(*values, **options)
            try:
                return function(*values, **options)
            except NeedsFramework as need:
                framework = need.framework
            return follow(framework, name, dict(zip(positional, values, strict=False)) | options)

        call.__module__ = "anygemm"  # Where a pickle finds it.
        unwatched = untraced(call)
        return call

    return decorate
