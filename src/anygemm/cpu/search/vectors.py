"""Rows as the native loops read them, and their int8 copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from anygemm.contract import screening
from anygemm.contract.metrics import Metric
from anygemm.contract.operand import Operand
from anygemm.contract.program import Binding, HostStep
from anygemm.contract.scaling import PARTS
from anygemm.contract.screening import Encoding
from anygemm.cpu import matrices
from anygemm.cpu.scales import native_scales
from anygemm.cpu.settings import get_instruction_set, get_num_threads
from anygemm.native import native

Addresses = Mapping[str, int]


def vector_bits(instruction_set: str) -> int:
    """The width of the loops that go with a set of kernels."""
    return 512 if instruction_set.startswith(("amx", "avx512")) else 256 if instruction_set.startswith("avx") else 128


def reader(rows: Operand, slot: str) -> Callable[[Addresses], native.Vectors]:
    """What finds the rows `[n, K]` of a slot among a run's addresses."""
    get_num_threads()  # The first call tells the native module.
    matrix = native.ScaledMatrix(matrices.matrix(rows.storage), native_scales(rows))
    length, parts = rows.storage.shape[1], [f"{slot}.{name}" for name in PARTS]
    return lambda at: native.Vectors(matrix, length, at[slot], [at.get(part, 0) for part in parts])


def find_centre(encoding: Encoding) -> Binding:
    """Writes the "centre" of one or more vectors."""
    read, count = reader(encoding.vectors, "vectors"), encoding.vectors.storage.shape[0]
    samples = screening.CENTRE_GROUPS, screening.CENTRE_GROUP_ROWS
    return Binding([HostStep(lambda at, *_: read(at).find_centre(count, *samples, at["centre"]))])


def encode(encoding: Encoding) -> Binding:
    """Writes the "codes" and "terms" of one or more rows."""
    write = encoder(encoding.vectors, "vectors", encoding.metric, get_instruction_set(), is_query=False)
    return Binding([HostStep(lambda at, *_: write(at, 0, encoding.vectors.storage.shape[0]))])


def encoder(
    rows: Operand, slot: str, metric: Metric, instruction_set: str, *, is_query: bool
) -> Callable[[Addresses, int, int], None]:
    """What encodes some rows, given the first and their number. The slots of queries start with "query_"."""
    read, bits, prefix = reader(rows, slot), vector_bits(instruction_set), "query_" * is_query
    rounding = screening.rounding_share(rows.storage.shape[1], bits // 32)
    fixed = native.search_loops(bits), native.Metric[metric.name], is_query, screening.RHO, rounding

    def write(at: Addresses, first: int, count: int) -> None:
        read(at).encode(*fixed, first, count, at["centre"], at[f"{prefix}codes"], at[f"{prefix}terms"])

    return write
