"""Runs a model on many batches together, so that all of them pass one block before any meets the next.

Each batch's `forward` is a coroutine, which needs no knowledge of how the model joins its blocks. A thread holds its
stack and nothing more: all work runs on the caller's, since each thread that computes gets its own pool of workers and
its own cuBLAS workspace.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_current = threading.local()


class _Stopped(BaseException):
    """Unwinds a forward pass that is no longer needed."""


class Forward(TorchFunctionMode):
    """One batch's pass. `block` is where it waits, or None when it has ended."""

    def __init__(self, run: Callable[[], Any]) -> None:
        super().__init__()
        self.block: Any = None
        self._asked, self._answers = SimpleQueue[tuple[Any, Any]](), SimpleQueue[tuple[Any, Any]]()
        self._thread = threading.Thread(target=self._main, args=(run,), name="anygemm-forward", daemon=True)
        self._is_stopped = False
        self._work: Any = None

    def start(self) -> None:
        """Run up to the first block."""
        self._thread.start()
        self._serve()

    def advance(self) -> None:
        """Run the block, and on to the next."""
        self._answer()
        self._serve()

    def stop(self) -> None:
        """End the pass wherever it is."""
        self._is_stopped = True
        self._answers.put((None, _Stopped()))
        if self._thread.ident is not None:
            self._thread.join()

    def ask(self, block: Any, work: Callable[[], Any]) -> Any:
        """Have the caller's thread do some work."""
        if self._is_stopped:
            return work()
        self._asked.put((block, work))
        result, error = self._answers.get()
        if error is not None:
            raise error
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        work = partial(function, *args, **(kwargs or {}))
        is_mapped = torch._C._are_functorch_transforms_active()  # `vmap`, which builds masks, belongs to its thread.
        return work() if is_mapped else self.ask(None, work)

    def _main(self, run: Callable[[], Any]) -> None:
        _current.forward, failure = self, None
        try:
            with torch.no_grad(), self:
                run()
        except BaseException as error:
            failure = error
        self._asked.put((self, failure))

    def _answer(self) -> None:
        work, self._work = self._work, None
        try:
            self._answers.put((work(), None))
        except Exception as error:
            self._answers.put((None, error))

    def _serve(self) -> None:
        while True:
            self.block, self._work = self._asked.get()
            if self.block is self:
                failure, self.block, self._work = self._work, None, None
                if failure is not None:
                    raise failure
                return
            if self.block is not None:
                return
            self._answer()


@contextlib.contextmanager
def wrapped(module: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, a call of the module is `wrapper(forward, *args, **kwargs)`."""
    own, module.forward = vars(module).get("forward"), partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


@contextlib.contextmanager
def in_lockstep(runs: Sequence[Callable[[], Any]], blocks: Sequence[Any]) -> Iterator[list[Forward]]:
    """A pass for each run, which waits before each of the blocks."""

    def wait(block: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = getattr(_current, "forward", None)  # There is none for a block that another one calls.
        return forward(*args, **kwargs) if own is None else own.ask(block, partial(forward, *args, **kwargs))

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for block in blocks:
            stack.enter_context(wrapped(block, partial(wait, block)))
        passes = [Forward(run) for run in runs]
        for each in passes:
            stack.callback(each.stop)
            each.start()
        yield passes
