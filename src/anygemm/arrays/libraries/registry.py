"""Finds the library of an array, without importing any that the caller has not."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from anygemm.arrays.libraries.base import Library
from anygemm.arrays.libraries.foreign import ForeignLibrary
from anygemm.arrays.libraries.numpy import NUMPY
from anygemm.forks import import_module

_FRAMEWORKS = {"torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
_TREES = "anygemm.arrays.libraries.jax_trees"
_libraries: dict[type, Library] = {}


def library_of(array: Any) -> Library:
    """The adapter for an array, or for nested lists."""
    return _libraries.get(type(array)) or add_library(type(array), _find(array))


def meet_jax() -> None:
    """Make Tensors pytrees if JAX is loaded. One of NumPy arrays may be the first thing of ours that it gets."""
    if _TREES not in sys.modules and sys.modules.get("jax"):
        import_module(_TREES)


def _find(array: Any) -> Library:
    if isinstance(array, np.ndarray):
        return NUMPY
    for framework, type_name in _FRAMEWORKS.items():
        if isinstance(array, plain := getattr(sys.modules.get(framework), type_name, ())):
            # The results of a subclass are plain arrays, which the launcher must read too.
            return add_library(plain, import_module(f"anygemm.arrays.libraries.{framework}").LIBRARY)  # type: ignore[arg-type]
    return ForeignLibrary(array) if hasattr(array, "__dlpack__") else NUMPY


def add_library(kind: type, library: Library) -> Library:
    """Note the adapter of a type of array, unless it has one."""
    if kind not in _libraries:
        library.teach_launcher(kind)
    return _libraries.setdefault(kind, library)


add_library(np.ndarray, NUMPY)  # Any call on the host may take its workspace from NumPy.
