"""A statement as JSON, since text is the only such constant that an operator in PyTorch's graphs can take."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from typing import Any

from anygemm.contract.planes import InputLoadFlow, PlaneFlowPartition
from anygemm.contract.preference import Preference
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format
from anygemm.frameworks.flat import Form, Forms, Statement

_RECORDS = {each.__name__: each for each in (complex, Preference, PlaneFlowPartition, InputLoadFlow)}
_FIELDS = {
    "complex": ("real", "imag"),
    "InputLoadFlow": ("value",),
    "PlaneFlowPartition": ("kind", "threshold"),
    "Preference": tuple(field.name for field in dataclasses.fields(Preference)),
}


def write_statement(statement: Any) -> str:
    """The text of a statement, or of the same fields in plain tuples."""
    return json.dumps(statement, default=_written)


@functools.lru_cache(4096)
def read_statement(text: str) -> Statement:
    """The inverse of `write_statement`."""
    name, forms, options = _values(json.loads(text))
    return Statement(name, _forms(forms), options)


def record_of(value: Any) -> dict[str, Any]:
    """An option that JSON has no type for, as its kind and its fields. Dynamo traces this."""
    kind = type(value).__name__
    return {"kind": kind, "fields": {name: getattr(value, name) for name in _FIELDS[kind]}}


def _written(value: Any) -> Any:
    """A dtype or a device goes by its name, and so does a mistake, which the call then refuses."""
    if type(value) in _RECORDS.values():
        return record_of(value)
    with contextlib.suppress(InvalidProblem):
        return Format(value)
    return str(value)


def _values(parsed: Any) -> Any:
    if isinstance(parsed, list):
        return tuple(map(_values, parsed))
    if not isinstance(parsed, dict):
        return parsed
    return _RECORDS[parsed["kind"]](**{name: _values(each) for name, each in parsed["fields"].items()})


def _forms(parsed: Any) -> Forms:
    return tuple(
        (name, form and Form(*form)._replace(format=Format(form[1]), parts=_forms(form[-1]))) for name, form in parsed
    )
