"""The passes that stand alone: counting a database's bits, and merging two results."""

from collections.abc import Sequence

from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.search import MergeDescriptor, Merger, RowCounter
from anygemm.cuda.constants import SUM_TYPES, Constants, config_header, format_type
from anygemm.cuda.conversion import row_counts_launch
from anygemm.cuda.parameters import Placed, ceil_div, matrix_fields
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Field, Launch, Launcher
from anygemm.cuda.target import Target
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

THREADS = 256


def row_counter(rows: Storage, target: Target, alignment: int = 1) -> RowCounter:
    """Counts the set bits of each row. `alignment` divides the pointer to the bits."""
    run = launcher(target, row_counter_launches(rows, target, alignment))
    return lambda bits, counts, stream: run((bits, counts), 1, 1, stream)


def row_counter_launches(rows: Storage, target: Target, alignment: int) -> list[Launch]:
    """The launches of `row_counter`."""
    (count, length), bits = rows.shape, Placed(rows, Address(0), min(alignment, FULL_ALIGNMENT))
    if count == 0:
        return []
    if length and length % 8 == 0 and bits.has_contiguous_rows and bits.unit == FULL_ALIGNMENT:
        counts = Placed(Storage.dense(Format.int32, (1, count)), Address(1), 4)
        return [row_counts_launch(bits, counts, target.architecture)]
    fields = [*matrix_fields(bits, ()), Address(1), count, length]
    constants: Constants = {"BitFormat": format_type(Format.bin), "BATCH_RANK": 1}
    return [plain_launch("search_counts.cuh", constants, target, 32 * count, fields)]


def merger(descriptor: MergeDescriptor, target: Target) -> Merger:
    """Merges two results."""
    run = launcher(target, merger_launches(descriptor, target))
    return lambda pointers, stream: run(pointers, 1, 1, stream)


def merger_launches(descriptor: MergeDescriptor, target: Target) -> list[Launch]:
    """The launches of `merger`."""
    constants: Constants = {
        "Score": SUM_TYPES[descriptor.score_format],
        "Index": SUM_TYPES[descriptor.index_format],
        "HAMMING": descriptor.metric == "hamming",
    }
    fields: list[Field] = []
    for i, width in enumerate((*descriptor.widths, descriptor.k)):
        fields += [Address(2 * i), Address(2 * i + 1), width]
    entries = descriptor.m * sum(descriptor.widths)
    return [plain_launch("search_merge.cuh", constants, target, entries, [*fields, descriptor.m])] if entries else []


def plain_launch(file: str, constants: Constants, target: Target, threads: int, fields: Sequence[Field]) -> Launch:
    """A launch of at least this many threads, in blocks of `THREADS`."""
    source = KernelSource(file, config_header({**constants, "THREADS": THREADS}), target.architecture)
    return Launch(source, ceil_div(threads, THREADS), (THREADS, 1), fields)


def launcher(target: Target, launches: Sequence[Launch]) -> Launcher:
    """Compile and load the kernels."""
    if target.device is None:
        raise Unsupported(f"this search is for sm_{target.capability} in general; select it for 'cuda' to run it")
    return Launcher(target.device, launches)
