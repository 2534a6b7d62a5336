"""What keeps a child that was forked at any moment from waiting for a thread that it does not have.

The library takes its locks, its late imports and its lazy attributes from here, and a test holds it to that.
"""

from __future__ import annotations

import contextlib
import importlib
import logging  # noqa: F401 (its own fork hook must be the older, or it would hold a lock that an import needs)
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")

_LONGEST_WAIT_SECONDS = 60  # An import may itself be waiting for one that the forking thread has begun.

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_delaying: list[int] = []  # Threads, once for each `delaying_forks` that they are in.
_forking: list[int] = []
_changed = threading.Condition(threading.Lock())


class Lock:
    """A lock that a forked child finds open. What it guards must be whole at every moment."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class lazy(Generic[_Value]):
    """`functools.cached_property` without the lock that it has before Python 3.12."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._name] = self._compute(instance)
        return value


@contextlib.contextmanager
def delaying_forks(*, gives_way: bool = False) -> Iterator[None]:
    """Around work that holds locks which are not ours, and which a child would find shut. A fork waits for its end.

    With `gives_way`, the work does not begin while a fork is waiting, so that a long queue of it cannot starve one.
    """
    thread = threading.get_ident()
    with _changed:
        if gives_way and thread not in _delaying:
            _changed.wait_for(lambda: not _forking)
        _delaying.append(thread)
    try:
        yield
    finally:
        with _changed:
            _delaying.remove(thread)
            _changed.notify_all()


def import_module(name: str) -> Any:
    """Import a module, which no child may find half made."""
    with delaying_forks():
        return importlib.import_module(name)


def _before_fork() -> None:
    thread = threading.get_ident()
    _changed.acquire()
    _forking.append(thread)
    try:
        _changed.wait_for(lambda: set(_delaying) <= {thread}, _LONGEST_WAIT_SECONDS)
    finally:
        _forking.remove(thread)
        _changed.notify_all()


def _in_child() -> None:
    _forking.clear()
    _delaying[:] = [thread for thread in _delaying if thread == threading.get_ident()]
    _changed.release()
    for each in _locks:
        each._lock = threading.Lock()


os.register_at_fork(before=_before_fork, after_in_parent=_changed.release, after_in_child=_in_child)
