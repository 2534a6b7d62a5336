"""A call as frameworks hold it: a list of arrays, and a hashable value for all the rest. Dynamo traces this file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from anygemm.arrays.coded import Coded
from anygemm.arrays.reading import Reading
from anygemm.formats.table import Format
from anygemm.tensors import Prepared, Tensor


class Form(NamedTuple):
    """A Tensor or a prepared weight, without its arrays and its shape. A plain array has the form None."""

    is_prepared: bool
    format: Format
    axis: int | None
    bitorder: Any
    block: tuple[int, int] | None
    group_axis: int | None
    is_transposed: bool
    parts: Forms


Forms = tuple[tuple[str, Form | None], ...]


class Statement(NamedTuple):
    """A public function, the forms of the arguments that are arrays, and the other arguments."""

    name: str
    forms: Forms
    options: tuple[tuple[str, Any], ...]


class Flat(NamedTuple):
    """Named values. `sizes` has the shapes of the Tensors among them, end to end, since those may be symbolic."""

    forms: Forms
    arrays: Sequence[Any]
    sizes: Sequence[Any]

    def values(self) -> dict[str, Any]:
        """The inverse of `flatten`."""
        return _built(self.forms, iter(self.arrays), iter(self.sizes))

    def with_arrays(self, arrays: Sequence[Any]) -> Flat:
        """The same values of other arrays."""
        return Flat(self.forms, arrays, self.sizes)

    def owners(self) -> list[str]:
        """The name of the value that each array belongs to."""
        return [name for name, form in self.forms for _ in range(_array_count(form))]


def flatten(values: dict[str, Any]) -> Flat:
    """Take arrays, Tensors and prepared weights apart."""
    arrays: list[Any] = []
    sizes: list[Any] = []
    return Flat(_taken_apart(values, arrays, sizes), arrays, tuple(sizes))


def changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value with each of its arrays put through a function that keeps shapes."""
    if not isinstance(value, Coded):
        return change(value)
    parts = {name: changed(part, change) for name, part in value._parts.items()}
    return type(value)(change(value._array), value._reading, value._transposed, parts)


def as_result(values: dict[str, Any]) -> Any:
    """What a public function returns of its results."""
    results = tuple(values.values())
    return results[0] if len(results) == 1 else results


def flatten_result(result: Any) -> Flat:
    """The inverse of `as_result`, taken apart."""
    return flatten({str(place): each for place, each in enumerate(result if isinstance(result, tuple) else (result,))})


def _taken_apart(values: dict[str, Any], arrays: list[Any], sizes: list[Any]) -> Forms:
    forms: list[tuple[str, Form | None]] = []
    for name, value in values.items():
        if not isinstance(value, Coded):
            arrays.append(value)
            forms.append((name, None))
            continue
        format, shape, axis, bitorder, block, group_axis = value._reading
        arrays.append(value._array)
        sizes.extend(shape)
        parts = _taken_apart(value._parts, arrays, sizes)
        form = Form(isinstance(value, Prepared), format, axis, bitorder, block, group_axis, value._transposed, parts)
        forms.append((name, form))
    return tuple(forms)


def _built(forms: Forms, arrays: Iterator[Any], sizes: Iterator[Any]) -> dict[str, Any]:
    values = {}
    for name, form in forms:
        values[name] = array = next(arrays)
        if form is not None:
            is_prepared, format, axis, bitorder, block, group_axis, is_transposed, parts = form
            shape = tuple([next(sizes) for _ in array.shape])
            reading = Reading(format, shape, axis, bitorder, block, group_axis)
            kind = Prepared if is_prepared else Tensor
            values[name] = kind(array, reading, is_transposed, _built(parts, arrays, sizes))
    return values


def _array_count(form: Form | None) -> int:
    return 1 if form is None else 1 + sum(_array_count(part) for _, part in form.parts)
