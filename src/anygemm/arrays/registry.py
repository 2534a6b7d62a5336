"""Finds the library of an array, without importing any that the caller has not."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

from anygemm.arrays.library import Library, Signer
from anygemm.arrays.numpy_arrays import NUMPY

# The types seen so far that have a cheap signature.
SIGNERS: dict[type, Signer] = {}

_FRAMEWORKS = {"torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
_libraries: dict[type, Library] = {}


def library_of(array: Any) -> Library:
    """The adapter for an array, or for nested lists."""
    kind = type(array)
    if (library := _libraries.get(kind)) is None:
        library = _libraries[kind] = _find(array)
        if library.signer and (library is not NUMPY or kind in (np.ndarray, np.memmap)):
            SIGNERS[kind] = library.signer
    return library


def _find(array: Any) -> Library:
    if isinstance(array, np.ndarray):
        return NUMPY
    for framework, type_name in _FRAMEWORKS.items():
        if isinstance(array, getattr(sys.modules.get(framework), type_name, ())):
            library: Library = importlib.import_module(f"anygemm.arrays.{framework}_arrays").LIBRARY
            return library
    if hasattr(array, "__dlpack__"):
        from anygemm.arrays.foreign_arrays import ForeignLibrary

        return ForeignLibrary(array)
    return NUMPY
