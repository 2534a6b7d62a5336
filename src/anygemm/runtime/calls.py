"""A call that is ready to run: its steps, its slots, and the arrays that it makes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.libraries.base import Allocator, Library
from anygemm.arrays.libraries.numpy import CACHE_LINE, NUMPY
from anygemm.arrays.libraries.stand_ins import NOTES, NotedRun
from anygemm.arrays.results import Output, scratch_allocator
from anygemm.contract.program import NOWHERE, Binding, Slots, lay_out
from anygemm.forks import lazy
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.native import native
from anygemm.runtime.devices import ordered

_NO_MEMORY = Storage.dense(Format.uint8, (0,))


@dataclass(eq=False)
class Call:
    """It holds no array. `run` takes arguments of any kind, and `twin` is the same for the launcher.

    Attributes:
        library: The one whose allocator and stream it uses.
        slots: Those of the arguments, in the order in which the launcher finds their arrays.
        bind: Gives the steps. It is put off until they are needed, which a plan alone never does.
        results: The new arrays, by slot.
        assemble: Makes what the caller gets of the delivered results. By default that is the only one, or a tuple.
        fixed: The addresses, or numbers in place of addresses, of the slots that are the same in every run.
        written: The library of an "out" among the arguments.
        read_scalar: Makes a number of the first or second scalar, where that is not a float.
        rung: The numbers of rows that it serves. Results then have the leading axes of the first argument.
    """

    library: Library
    device: int
    slots: Sequence[str]
    bind: Callable[[], Binding]
    _: KW_ONLY
    results: Mapping[str, Output] = field(default_factory=dict)
    assemble: Callable[[list[Any]], Any] | None = None
    fixed: Mapping[str, int] = field(default_factory=dict)
    written: Library | None = None
    read_scalar: Callable[[Any, int], complex] | None = None
    rung: range | None = None

    def run(
        self,
        buffers: Mapping[str, Buffer],
        first: complex = 1,
        second: complex = 1,
        *,
        like: Any = None,
        stream: int | None = None,
    ) -> Any:
        """Queue the work on the buffer of each slot, and any "workspace". Results are arrays like `like`."""
        # Before binding, so that too much is refused at once.
        made = [result.new() for result in self.results.values()]
        if not self.library.has_memory:
            arrays = {slot: buffers[slot] for slot in self.slots} | dict(zip(self.results, made, strict=True))
            pointers = {**self.fixed, **{slot: each.pointer for slot, each in arrays.items()}}
            NOTES.get().runs.append(NotedRun(self, pointers, (first, second)))
            return _deliver(self.results, self.assemble, like, [each.array for each in made])
        runner, size = self._linked
        workspace = buffers.get("workspace")
        if size and workspace is None:
            owner, pointer = self._new_workspace()
            workspace = Buffer(self.library, self.device, _NO_MEMORY, pointer, owner, owner, True)
        used = [*(buffers[slot] for slot in self.slots), *made, *([workspace] if workspace else [])]
        with ordered(used, self.library, self.device, stream) as handle:
            runner.run([each.pointer for each in used], first, second, handle, 0)
        return _deliver(self.results, self.assemble, like, [each.array for each in made])

    @lazy
    def twin(self) -> native.Call:
        """For direct libraries. It must not refer to this object, since the collector cannot see inside it."""
        runner, size = self._linked
        rung, on_host, allocations = self.rung or range(0), self.device == HOST, []
        for result in self.results.values():
            sizes = result.storage.slots[-1:] if self.rung else result.storage.slots
            maker = result.library.maker(result.item_format, sizes, self.device)
            shortcut = result.library.shortcut(result.item_format, self.device) if sizes else None
            allocations.append(native.Allocation(*maker, after_rows=bool(self.rung), shortcut=shortcut))
        exchange = None if on_host else self.library.exchange
        if size and not exchange:
            maker = (NUMPY if on_host else self.library).maker(
                Format.uint8, (size + on_host * CACHE_LINE,), self.device
            )
            allocations.append(native.Allocation(*maker, alignment=on_host * CACHE_LINE))
        is_plain = not self.assemble and all(result.is_plain for result in self.results.values())
        return native.Call(
            runner=runner,
            allocations=allocations,
            results=len(self.results),
            scratch=native.Scratch(exchange, size) if size and exchange else None,
            least_rows=rung.start,
            most_rows=rung.stop - 1,
            device=self.device,
            current_stream=None if on_host else self.library.current_stream,
            note_write=self.written.note_write if self.written else None,
            read_scalar=self.read_scalar,
            deliver=None if is_plain else functools.partial(_deliver, self.results, self.assemble, None),
        )

    @lazy
    def _linked(self) -> tuple[native.Runner, int]:
        """The steps, and the bytes of the workspace. A run's pointers are the slots', the results' and that one's."""
        steps, scratch = self.bind()
        offsets, size = lay_out(scratch)
        names = [*self.slots, *self.results]
        slots = Slots.at(self.fixed)
        slots |= {name: (index, 0) for index, name in enumerate(names)}
        slots |= {name: (len(names), offset) if size else NOWHERE for name, offset in offsets.items()}
        return native.Runner([step.link(slots, self.device) for step in steps]), size

    @lazy
    def _new_workspace(self) -> Allocator:
        return scratch_allocator(self.library, self._linked[1], self.device)


def _deliver(
    results: Mapping[str, Output], assemble: Callable[[list[Any]], Any] | None, like: Any, arrays: list[Any]
) -> Any:
    delivered = [result.deliver(array, like) for result, array in zip(results.values(), arrays, strict=True)]
    return assemble(delivered) if assemble else delivered[0] if len(delivered) == 1 else tuple(delivered)
