"""A layer's weight as the entries of a state dict: `weight_codes` and its other parts, and `weight_description`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from anygemm.contract.scaling import PARTS
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.files.container import DAMAGE
from anygemm.files.parts import stored_format, tensor_of
from anygemm.files.stored import VERSION
from anygemm.formats.table import Format
from anygemm.tensors import Tensor, view

ARRAYS = ("codes", *PARTS)
ENTRIES = tuple(f"weight_{part}" for part in (*ARRAYS, "description"))


def from_state(state: Mapping[str, Any], prefix: str) -> Tensor:
    """The weight under a prefix, in arrays of any library."""
    names = {part: name for part in (*ARRAYS, "description") if (name := f"{prefix}weight_{part}") in state}
    parts = {part: state[name] for part, name in names.items()}
    try:
        description = json.loads(bytes(parts.pop("description").reshape(-1).tolist()))
        if description["version"] not in range(1, VERSION + 1):
            raise Unsupported(f"'{prefix}weight' has format version {description['version']!r}; upgrade anygemm")
        codes, format = parts.pop("codes"), Format(description["format"])
        if Format(codes.dtype) is not stored_format(format):
            raise InvalidProblem(f"its {format} codes have been converted to {codes.dtype}")
        if missing := set(description["parts"]) - names.keys():
            raise InvalidProblem(f"it has no {missing.pop()!r}")
        tensor = tensor_of({"codes": codes, **parts}, description)
    except DAMAGE as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InvalidProblem(f"'{prefix}weight' is damaged: {fault}") from error
    for part in parts:
        array = getattr(tensor, part)
        if not np.isfinite(np.asarray(array if isinstance(array, Tensor) else view(array, array.dtype))).all():
            raise InvalidProblem(f"{names[part]!r} holds NaN or infinity; scales must be finite")
    return tensor
