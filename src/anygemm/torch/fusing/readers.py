"""Which of a module's children its `forward` gives the same variable. It is read from the source, and only a hint."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any


@functools.lru_cache(256)
def common_readers(forward: Callable[..., Any]) -> list[list[str]]:
    """Such as `[["q_proj", "k_proj", "v_proj"]]`. A function with no source has none."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    except (OSError, SyntaxError, TypeError):
        return []
    blocks = (each for node in ast.walk(function) for _, each in ast.iter_fields(node) if _is_block(each))
    return [names for block in blocks for names in _runs(block) if len(names) > 1]


def _is_block(field: Any) -> bool:
    return isinstance(field, list) and all(isinstance(each, ast.stmt) for each in field)


def _runs(block: Sequence[ast.stmt]) -> list[list[str]]:
    """A variable's run of readers ends where anything else uses it, or anything is changed in place."""
    runs, current = list[list[str]](), dict[str, list[str]]()
    for statement in block:
        for node, reader in _in_order(statement, not hasattr(statement, "body")):
            if isinstance(node, ast.Name) and reader:
                if node.id not in current:
                    runs.append(current.setdefault(node.id, []))
                current[node.id].append(reader)
            elif isinstance(node, ast.Name):
                current.pop(node.id, None)
            elif _writes(node):
                current.clear()
    return runs


def _in_order(node: ast.AST, always_runs: bool) -> Iterator[tuple[ast.AST, str | None]]:
    """The nodes as they are evaluated. A variable that a child is called on comes with that child's name."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), reader), [ast.Name() as variable], []) if always_runs:
            yield variable, reader
        case ast.Attribute(ast.Name(), "shape" | "dtype" | "device"):
            pass
        case _:
            children = [node.value, *node.targets] if isinstance(node, ast.Assign) else ast.iter_child_nodes(node)
            for child in children:
                yield from _in_order(child, always_runs and not isinstance(node, ast.IfExp))
            yield node, None


def _writes(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.keyword("out" | "inplace"):
            return True
    return isinstance(node, ast.Attribute) and node.attr.endswith("_")
