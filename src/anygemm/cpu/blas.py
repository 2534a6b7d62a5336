"""The engine through NumPy's BLAS: decode a block of each operand, multiply, and finish."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.layout import Layout
from anygemm.contract.operand import Operand, Operands
from anygemm.contract.program import HostStep, Step, run_on_host
from anygemm.contract.scaling import PARTS
from anygemm.cpu import matrices
from anygemm.cpu.converting import SLOTS, converting_step
from anygemm.cpu.engine import COLUMNS, OFFSET_FIELDS, ROW, Pieces, Summary, cut, even_part
from anygemm.cpu.settings import get_num_threads
from anygemm.formats import codec
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.native import native

PIECE_BYTES = 64 << 20  # The most of one operand, or of the sums, that is held at a time.
# About a second on one core: BLAS cannot be interrupted.
_PIECE_PRODUCTS = {"float32": 1 << 36, "float64": 1 << 35, "complex64": 1 << 34, "complex128": 1 << 33}
_COLUMN_STEP = 8  # Whole bytes of a packed result.

_Block = tuple[int, int, int, int]  # Row, rows, column, columns.


def blas_takes(format: Format, layout: Layout, total: Format) -> bool:
    """Whether BLAS can use such a matrix where it lies, in a product whose sums are `total`."""
    part_bytes = total.bits // (16 if total.family == "complex" else 8)
    same = format is total or (format, total) == (Format.tf32, Format.float32)
    return same and layout.order != "strided" and layout.alignment >= part_bytes


class BlasEngine:
    """Float products. Only what BLAS cannot read or write in place passes through the workspace."""

    def __init__(self, descriptor: GemmDescriptor) -> None:
        self._descriptor = descriptor
        m, n, k, total = descriptor.m, descriptor.n, descriptor.k, descriptor.sum_format
        self._decodes_a = bool(descriptor.a_scaling) or not blas_takes(descriptor.a_format, descriptor.a_layout, total)
        self._decodes_b = bool(descriptor.b_scaling) or not blas_takes(descriptor.b_format, descriptor.b_layout, total)
        direct = descriptor.out_format is total and blas_takes(total, descriptor.out_layout, total)
        self._finishes = bool(descriptor.epilogue) or not direct

        size = total.bits // 8
        most = PIECE_BYTES // size
        area = min(max(_PIECE_PRODUCTS[total] // k, 1), most if self._finishes else m * n)
        most_rows = min(most // k if self._decodes_a else m, max(int(area**0.5), area // n))
        self._rows = even_part(m, m if area >= m * n and not self._decodes_a else most_rows, 1)
        most_columns = min(most // k if self._decodes_b else n, area // self._rows)
        self._columns = n if most_columns >= n else min(even_part(n, most_columns, _COLUMN_STEP), n)

        a_bytes = self._decodes_a * self._rows * k * size
        b_bytes = self._decodes_b * self._columns * k * size
        self._b_offset, self._sums_offset = a_bytes, a_bytes + b_bytes
        steps = {
            f"decode a to {total}": self._decodes_a,
            f"decode b to {total}": self._decodes_b,
            "epilogue": self._finishes,
        }
        self.summary = Summary(
            architecture="blas",
            kernel="numpy.matmul",
            instruction=f"{total} gemm",
            passes=tuple(name for name, needed in steps.items() if needed),
            math_precision=(total, total),
            accumulator=total,
            bit_stable=False,
            workspace_size=self._sums_offset + self._finishes * self._rows * self._columns * size,
            notes=(f"NumPy's BLAS, on its own threads, in blocks of {self._rows} x {self._columns}",),
        )

    def bind(self, operands: Operands) -> Callable[[Pieces], HostStep]:
        """Fix the strides. What is decoded or summed passes through the slot "panels"."""
        descriptor, out = self._descriptor, operands["out"].storage
        k, total = descriptor.k, descriptor.sum_format
        products = math.prod(out.shape) * k
        if not self.summary.passes and not descriptor.grouped and products <= _PIECE_PRODUCTS[total]:
            return lambda whole_batch: _in_one_call(operands)

        get_num_threads()  # The first call tells the native module.
        number = native.Number[total]
        read_a = _reader(operands["a"], descriptor, self._decodes_a)
        read_b = _reader(operands["b"], descriptor, self._decodes_b)
        epilogue = matrices.epilogue(descriptor, operands)

        def prepare(products: Pieces) -> HostStep:
            pieces = cut(products, self._rows, self._columns).tolist()

            def run(bases: dict[str, int], alpha: complex, beta: complex) -> None:
                workspace, held_a, held_b = bases.get("panels", 0), None, None
                scratch = workspace + self._sums_offset
                for piece in pieces:
                    row, rows, column, columns = piece[ROW : COLUMNS + 1]
                    at = bases | {slot: bases.get(slot, 0) + piece[field] for slot, field in OFFSET_FIELDS.items()}
                    a_parts, b_parts = (tuple(at.get(f"{each}.{name}", 0) for name in PARTS) for each in "ab")
                    if held_a != (at["a"], a_parts, row, rows):
                        a = read_a(at["a"], a_parts, (row, rows, 0, k), workspace)
                        held_a = (at["a"], a_parts, row, rows)
                    if held_b != (at["b"], b_parts, column):
                        b = read_b(at["b"], b_parts, (0, k, column, columns), workspace + self._b_offset)
                        held_b = (at["b"], b_parts, column)
                    block = row, rows, column, columns
                    sums = _dense(total, scratch, rows, columns) if self._finishes else _view(out, at["out"], block)
                    with np.errstate(all="ignore"):
                        np.matmul(a, b, out=sums)
                    if self._finishes:
                        epilogue.apply(scratch, number, block, (at["out"], at["c"], at["bias"]), alpha, beta)

            return HostStep(run)

        return prepare


def _in_one_call(operands: Operands) -> HostStep:
    """Lets NumPy loop over the batch, which it does far faster than Python."""

    def run(at: dict[str, int], alpha: complex, beta: complex) -> None:
        a, b, out = (codec.slots_at(operands[slot].storage, at[slot]) for slot in ("a", "b", "out"))
        with np.errstate(all="ignore"):
            np.matmul(a, b, out=out)

    return HostStep(run)


def _reader(
    operand: Operand, descriptor: GemmDescriptor, decodes: bool
) -> Callable[[int, tuple[int, ...], _Block, int], NDArray[Any]]:
    """A function from the addresses of a matrix and its parts, a block and a scratch address to the block's values."""
    storage = operand.storage
    if not decodes:
        return lambda pointer, addresses, block, scratch: _view(storage, pointer, block)
    total = descriptor.sum_format
    turned = abs(storage.strides[-2]) < abs(storage.strides[-1]) and storage.shape[-2] > 1  # BLAS takes either order.
    source, signs = operand.mT if turned else operand, descriptor.bit_op == "sign"

    @functools.lru_cache(16)
    def step_for(block: _Block) -> Step:
        return converting_step(source, Storage.dense(total, block[1::2]), total, block[::2], signs=signs)

    def decode(pointer: int, addresses: tuple[int, ...], block: _Block, scratch: int) -> NDArray[Any]:
        block = (*block[2:], *block[:2]) if turned else block
        run_on_host(step_for(block), dict(zip(SLOTS, (pointer, scratch, *addresses), strict=True)))
        values = _dense(total, scratch, block[1], block[3])
        return values.T if turned else values

    return decode


def _view(storage: Storage, pointer: int, block: _Block) -> NDArray[Any]:
    row, rows, column, columns = block
    strides = storage.strides[-2:]
    part = Storage(storage.format, (rows, columns), strides, storage.slot_bytes)
    return codec.slots_at(part, pointer + row * strides[0] + column * strides[1])


def _dense(format: Format, pointer: int, rows: int, columns: int) -> NDArray[Any]:
    size = format.bits // 8
    return codec.slots_at(Storage(format, (rows, columns), (columns * size, size), size), pointer)
