"""What the gradient rules need from a framework, and the part of a call that every framework shares."""

from __future__ import annotations

import abc
import numbers
from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from anygemm.arrays.coded import Coded
from anygemm.arrays.libraries.base import Library
from anygemm.arrays.libraries.numpy import NUMPY, numpy_dtype
from anygemm.arrays.libraries.stand_ins import items_of, stand_ins_for
from anygemm.contract.preference import Preference
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format
from anygemm.frameworks.flat import Flat, Statement, changed, flatten
from anygemm.frameworks.operations import ANY_GPU, ARRAY_NAMES, NUMBER_NAMES, ArrayType
from anygemm.product.checks import adopt_offsets, check_offsets
from anygemm.runtime.rehearsal import rehearsing
from anygemm.tensors import views
from anygemm.tensors.scale_arguments import narrowest_integers

_SCALES = ("scale", "zero", "global_scale", "offset")


class Framework(abc.ABC):
    """One framework. `xp` is its module of array functions."""

    library: Library
    xp: Any
    detaching: str  # How a user makes a constant of the argument `{}`.

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """The public function `name`, in a way that the framework can follow."""
        given = {key: value for key, value in arguments.items() if value is not None}
        values: dict[str, Any] = {}
        for key in filter(given.__contains__, ARRAY_NAMES):  # An operand comes first.
            values[key] = self._own(given[key], key, next(iter(values.values()), None))
        values |= {key: given[key] for key in NUMBER_NAMES if self.is_array(given.get(key))}
        options = {key: _constant(value, key) for key, value in given.items() if key not in values}
        flat = flatten(values)
        if name == "view":
            return self._view(flat, options)
        result = self.apply(Statement(name, flat.forms, tuple(options.items())), flat)
        if isinstance(offsets := given.get("offsets"), list | tuple | np.ndarray):  # A GPU would only clamp them.
            known = adopt_offsets(offsets)
            check_offsets(known.storage, known.pointer, values["a"].shape[0])
        return result

    @abc.abstractmethod
    def apply(self, statement: Statement, flat: Flat) -> Any:
        """`call`, for arguments that are taken apart."""

    @abc.abstractmethod
    def is_array(self, value: Any) -> bool:
        """Whether it is one of the framework's."""

    @abc.abstractmethod
    def from_host(self, array: Any, name: str, like: Any) -> Any:
        """The framework's array of a NumPy array, which is the argument `name`; on the device of `like`, if any."""

    @abc.abstractmethod
    def type_of(self, array: Any, name: str) -> ArrayType:
        """The format of an array, and its shape in plain numbers."""

    @abc.abstractmethod
    def dtype(self, format: Format) -> Any:
        """That of a format that has one."""

    @abc.abstractmethod
    def convert(self, array: Any, format: Format) -> Any:
        """The framework's own conversion, to a format that has a dtype."""

    @abc.abstractmethod
    def activate(self, activation: str, array: Any) -> Any:
        """The framework's own activation of this name."""

    @abc.abstractmethod
    def arange(self, count: Any, like: Any) -> Any:
        """The numbers from 0, on the device of `like`."""

    @abc.abstractmethod
    def group_ends(self, offsets: Any, rows: Any) -> Any:
        """Offsets as the kernels clamp them, in the type of `arange` and on the device of the array `rows`."""

    @abc.abstractmethod
    def add_at(self, array: Any, places: Any, count: Any) -> Any:
        """`count` entries, each the sum of those of the array's first axis that have its place."""

    @abc.abstractmethod
    def with_zero_row(self, matrix: Any) -> Any:
        """A matrix with one more row."""

    def is_column_major(self, array: Any) -> bool:
        """Whether its gradient is best made as a transpose."""
        return False

    def _own(self, value: Any, name: str, first: Any = None) -> Any:
        """An argument in the framework's arrays. Numbers and lists of them join the first operand."""
        if self.is_array(value):
            return value
        if isinstance(value, Coded):
            return changed(value, lambda array: self._own(array, name))
        if isinstance(value, list | tuple) and any(self.is_array(each) or isinstance(each, Coded) for each in value):
            raise InvalidProblem(f"{name} is a list of arrays; stack them first")
        if name == "among" and isinstance(value, Set | numbers.Integral):
            value = list(value) if isinstance(value, Set) else [value]
        is_literal = not hasattr(value, "dtype")
        array = NUMPY.adopt(value, name).owner
        if is_literal and name in ("among", "offsets") and not array.size:
            array = array.astype(np.int32)
        elif is_literal and name in _SCALES and array.dtype.kind in "if":
            is_whole = array.dtype.kind == "i" and name in ("zero", "offset")
            array = array.astype(numpy_dtype(narrowest_integers(array) if is_whole else Format.float32))
        return self.from_host(array, name, getattr(first, "_array", first) if is_literal else None)

    def _view(self, flat: Flat, options: dict[str, Any]) -> Any:
        """It computes nothing, so its result is made of the arguments themselves."""
        with rehearsing():
            stand_ins = [
                stand_ins_for(self.library).new(items_of(*self.type_of(array, name)), ANY_GPU, array)
                for name, array in zip(flat.owners(), flat.arrays, strict=True)
            ]
            tensor = views.view(**flat.with_arrays(stand_ins).values(), **options)
        return changed(tensor, lambda array: array.original)


def _constant(value: Any, name: str) -> Any:
    """An option as a value that hashes."""
    if isinstance(value, str | int | float | complex | Preference):
        return value
    if isinstance(value, np.generic | np.ndarray) and value.size == 1 and name not in ("block", "shape"):
        return value.item()
    if isinstance(value, Sequence | np.ndarray):
        return tuple([_constant(each, name) for each in value])
    if name == "device":
        return str(value)
    if name in ("format", "out_format", "scale_format", "dtype"):
        return Format(value)
    raise InvalidProblem(f"{name} is {value!r}; use a plain Python value, which is fixed while a call is traced")
