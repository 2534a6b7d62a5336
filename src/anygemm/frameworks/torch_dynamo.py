"""A public call in Dynamo's graph. Dynamo traces `call`, which only takes the arguments apart and the results together.

The operator between them is composite: AOTAutograd sees through it, to the same code that eager autograd runs.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.exc import TorchRuntimeError
from torch.fx.experimental.symbolic_shapes import guard_scalar

from anygemm.arrays.coded import Coded
from anygemm.arrays.libraries.torch import is_traced
from anygemm.contract.planes import PlaneFlowPartition
from anygemm.contract.preference import Preference
from anygemm.errors import Error
from anygemm.frameworks.flat import Flat, Forms, as_result, flatten, flatten_result
from anygemm.frameworks.operations import OPERATIONS, arguments_of
from anygemm.frameworks.text import read_statement, record_of, write_statement
from anygemm.frameworks.torch_calls import FRAMEWORK, OPERATORS
from anygemm.tensors.views import view

_SEEDS = 2**63 - 1

# The forms of the results of the operator that Dynamo has just run on fake tensors, or else its error.
_traced: dict[str, Forms | Error] = {}
_numbers: dict[Forms, int] = {}
_RESULT_FORMS = types.SimpleNamespace()


def call(name: str, arguments: dict[str, Any]) -> Any:
    """The public function `name`."""
    given = {key: value for key, value in arguments.items() if value is not None}
    values = {key: value for key, value in given.items() if isinstance(value, Coded | torch.Tensor | np.ndarray)}
    if not any(isinstance(array, torch.Tensor) for array in flatten(values).arrays):
        return _outside_graph(name, given)
    if given.get("rounding") == "stochastic" and "seed" not in values:
        # As a tensor, a new seed needs no new graph.
        if "seed" not in given:
            values["seed"] = torch.randint(_SEEDS, (), device="cpu")
        elif type(given["seed"]) is int and 0 <= given["seed"] < _SEEDS:
            values["seed"] = torch.full((), given["seed"], dtype=torch.int64, device="cpu")
    forms, arrays, sizes = flatten(values)
    options = tuple([(key, value) for key, value in given.items() if key not in values])
    text = _text_of(_fixed((name, forms, options)))
    outputs = torch.ops.anygemm.call(text, [torch.as_tensor(array) for array in arrays], list(sizes))
    result_forms = getattr(_RESULT_FORMS, _name_result_forms(text))
    *made, measure = outputs
    if "out" in values:
        return given["out"].copy_(made[0])
    return as_result(Flat(result_forms, made, measure.shape[1:]).values())


@torch.compiler.disable
def _outside_graph(name: str, arguments: dict[str, Any]) -> Any:
    """No argument is PyTorch's, so the result will not be either."""
    return OPERATIONS[name].run(**arguments) if name in OPERATIONS else view(**arguments)


def _fixed(value: Any) -> Any:
    """Dynamo makes symbols of numbers that change, but kernels are chosen for these."""
    if isinstance(value, tuple | list | set | range):
        return tuple([_fixed(each) for each in value])
    if isinstance(value, dict):
        return {key: _fixed(each) for key, each in value.items()}
    if isinstance(value, Preference | PlaneFlowPartition):
        return _fixed(record_of(value))
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result
def _text_of(fields: Any) -> str:
    return write_statement(fields)


@torch.compiler.assume_constant_result
def _name_result_forms(text: str) -> str:
    """Dynamo takes text for a constant in every version, but can follow a record only from where it lies."""
    if isinstance(found := _traced[text], Error):
        raise _passing_dynamo(type(found))(*found.args)
    name = f"forms_{_numbers.setdefault(found, len(_numbers))}"
    vars(_RESULT_FORMS).setdefault(name, found)
    return name


def _passing_dynamo(kind: type[Error]) -> type[Error]:
    """Dynamo hides an exception inside one of its own, unless it is one of those too."""

    def initialize(error: Any, *arguments: Any) -> None:
        TorchRuntimeError.__init__(error, arguments[0])
        vars(error).update(vars(kind(*arguments)))

    return type(kind.__name__, (kind, TorchRuntimeError), {"__init__": initialize, "__module__": kind.__module__})


def _operator(text: str, arrays: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    """The arrays of the results, and last an empty one whose other sizes are those of their `Flat`."""
    is_fake = any(map(is_traced, arrays))
    try:
        statement = read_statement(text)
        arguments = arguments_of(statement, arrays, [*map(int, sizes)] if statement.name == "view" else sizes)
        if isinstance(out := arguments.get("out"), torch.Tensor):
            arguments["out"] = out.clone()  # The operator's schema says that it writes to nothing.
        forms, made, result_sizes = flatten_result(FRAMEWORK.call(statement.name, arguments))
    except Error as error:
        if not (is_fake and torch._guards.TracingContext.try_get()):
            raise
        _traced[text] = error
        return []
    if is_fake:
        _traced[text] = forms
    return [*(array.view_as(array) for array in made), torch.empty((0, *result_sizes), device="meta")]


OPERATORS.define("call(str text, Tensor[] arrays, SymInt[] sizes) -> Tensor[]")
OPERATORS.impl("call", _operator, "CompositeImplicitAutograd")
