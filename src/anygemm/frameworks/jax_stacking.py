"""A call under `vmap` as one call with a batch axis, where that gives the same results as a loop."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from anygemm.arrays.coded import Coded
from anygemm.contract.scaling import PARTS
from anygemm.formats.quantizing import RECIPES
from anygemm.frameworks.flat import Flat, flatten


class Stacked:
    """An array that is mapped over its first axis, with the shape of one entry."""

    def __init__(self, stack: Any) -> None:
        self.stack, self.shape = stack, stack.shape[1:]


def stacked_call(name: str, arguments: dict[str, Any], count: int, results: Flat) -> dict[str, Any] | None:
    """The arguments of a call whose arrays hold `count` results end to end, or None if there is none."""
    mapped = {key for key, value in arguments.items() if _is_mapped(value)}
    if any(isinstance(getattr(arguments[key], "_parts", {}).get("group_index"), Stacked) for key in mapped):
        return None
    if name == "matmul":
        return _stacked_product(dict(arguments), mapped, count, results)
    if name == "topk":
        return _stacked_search(arguments, count) if mapped == {"queries"} else None
    return None if name == "grouped_matmul" else _stacked_rounding(arguments, mapped, count)


def _stacked_product(arguments: dict[str, Any], mapped: set[str], count: int, results: Flat) -> dict[str, Any] | None:
    a_rank, b_rank = (len(arguments[name].shape) for name in "ab")
    rank = max(a_rank, b_rank, 2)
    if "bias" in mapped:
        if "c" in arguments or b_rank == 1:
            return None
        arguments["c"], arguments["beta"], mapped = arguments.pop("bias"), None, mapped - {"bias"} | {"c"}
    has_vector = 1 in (a_rank, b_rank)
    if (b_rank == 1 and results.forms[0][1]) or (has_vector and isinstance(arguments.get("c"), Coded)):
        return None  # Packed elements would need another axis.
    if "gate" in mapped or ("b" in mapped and "gate" in arguments):
        mapped |= {"b", "gate"}
    if not mapped & {"a", "b"}:
        mapped |= {"a"}
    if has_vector and "c" in arguments:
        c = arguments["c"]
        shape = [*(1,) * (rank - (a_rank, b_rank).count(1) - len(c.shape)), *c.shape, *[1] * (b_rank == 1)]
        shape[-1:-1] = [1] * (a_rank == 1)
        arguments["c"] = Stacked(c.stack.reshape(count, *shape)) if "c" in mapped else c.reshape(shape)
    for name in arguments.keys() & {"a", "b", "gate", "c"}:
        value = arguments[name]
        is_column = name in ("b", "gate") and b_rank == 1
        if name in mapped:
            value = _stacked(value, count, rank)
        elif is_column or (name == "a" and a_rank == 1):
            value = _stacked(value, 1, 1)
        arguments[name] = value.mT if is_column else value
    return arguments


def _stacked_search(arguments: dict[str, Any], count: int) -> dict[str, Any] | None:
    queries = arguments["queries"]
    is_coded = isinstance(queries, Coded)
    if is_coded and (queries._parts or queries._transposed or queries._reading.axis == -2):
        return None
    stack = (queries._array if is_coded else queries).stack
    rows = stack.reshape(count * (1, *queries.shape)[-2], stack.shape[-1])
    if is_coded:
        rows = type(queries)(rows, queries._reading._replace(shape=(len(rows), queries.shape[-1])))
    return arguments | {"queries": rows}


def _stacked_rounding(arguments: dict[str, Any], mapped: set[str], count: int) -> dict[str, Any] | None:
    name, recipe = "x" if "x" in arguments else "tensor", RECIPES.get(str(arguments.get("format")).lower())
    # Dice follow an element's index, and these scales or fits span the whole array.
    is_coupled = arguments.keys() & {"seed", "scale", "hessian"} or (recipe and recipe.has_global_scale)
    rank = len(arguments[name].shape)
    if mapped != {name} or is_coupled or not rank:
        return None
    stacked = arguments | {name: _stacked(arguments[name], count, max(rank, 2))}
    if "axis" in arguments:
        stacked["axis"] = arguments["axis"] % rank - rank
    if len(arguments.get("block", ())) == 1:
        stacked["block"] = (1, *arguments["block"])
    return stacked


def _stacked(value: Any, count: int, rank: int, *, may_broadcast: bool = False) -> Any:
    """A value with a first axis of `count`, and then `rank` more, of which the new ones have size 1."""
    if isinstance(value, Coded):
        if may_broadcast and not _is_mapped(value):
            return value
        reading = value._reading
        shape = (count, *(1,) * (rank - len(reading.shape)), *reading.shape)
        parts = {
            name: part if PARTS[name] == "line" else _stacked(part, count, rank, may_broadcast=True)
            for name, part in value._parts.items()
        }
        return type(value)(_stacked(value._array, count, rank), reading._replace(shape=shape), value._transposed, parts)
    shape = (count, *(1,) * (rank - len(value.shape)), *value.shape)
    if isinstance(value, Stacked):
        return value.stack.reshape(shape)
    return value if may_broadcast else jnp.broadcast_to(value, shape)


def _is_mapped(value: Any) -> bool:
    return any(isinstance(array, Stacked) for array in flatten({"": value}).arrays)
