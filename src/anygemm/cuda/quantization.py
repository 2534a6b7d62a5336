"""The launches of `quantize`: how blocks are cut into pieces, and which threads hold each piece."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from anygemm.contract.layout import FULL_ALIGNMENT
from anygemm.contract.program import Binding
from anygemm.contract.rows import Count, Formula, at_most_rows, larger
from anygemm.contract.scaling import WHOLE, WHOLE_AXIS
from anygemm.cuda.constants import Constants, config_header, float_literal, format_type, rounding_constants
from anygemm.cuda.conversion import conversion_launch
from anygemm.cuda.parameters import Placed, batch_fields, batch_rank, ceil_div, dice_fields, matrix_fields, power_of_two
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Field, Launch
from anygemm.errors import Unsupported
from anygemm.formats.codec import encode
from anygemm.formats.quantizing import Scheme
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

_HELD_AS_THEY_ARE = (Format.float16, Format.bfloat16, Format.float32)
_WIDTH = 16  # Sixteen 8-bit codes are the widest store.
_THREADS, _MOST_THREADS = 256, 512
_SECTOR_BYTES, _STORE_BYTES = 32, 16
_PARTIAL_BYTES, _MAGNITUDE_BYTES = 8, 4
_TILE = 128
_SKEW = 8  # Elements: the neighbouring columns of a tile that a warp reads at once.
_PARTIALS_EACH = 2  # How many of the survey's results one thread reads.
_MOST_TEAMS = 2**32 - _MOST_THREADS


class _Cut(NamedTuple):
    """A team of threads holds a piece, `runs` runs of `width` elements a thread, `runs_across` runs to a row."""

    block: tuple[int, int]
    width: int
    team: int
    runs: int
    runs_across: int
    threads: int
    rows_are_fast: bool
    interleaved: bool  # Neighbouring threads are in different teams.

    @property
    def pieces_across(self) -> int:
        return ceil_div(self.block[1], self.runs_across * self.width)

    @property
    def pieces(self) -> int:
        return ceil_div(self.block[0], self.team * self.runs // self.runs_across) * self.pieces_across


def quantize(
    scheme: Scheme, arrays: Mapping[str, Storage], alignment: int, architecture: str, rows: Formula | None = None
) -> Binding:
    """The twin of `formats.quantizing.quantize`, whose choice needs no GPU. `alignment` divides the source's pointer.

    With `rows`, it serves any number of rows up to the arrays', each of which must have its own blocks.
    If there is an array of "values", it alone is written, with what the codes stand for.
    """
    source = Placed(arrays["source"], Address("source"), alignment, rows)
    slot = "values" if "values" in arrays else "codes"
    result = codes = Placed(arrays[slot], Address(slot), FULL_ALIGNMENT, rows)
    cut, most_blocks = _cut(scheme, source, slot == "values"), math.prod(arrays["scale"].shape)
    if not most_blocks and not scheme.has_global_scale:
        return Binding()
    blocks = most_blocks if rows is None else most_blocks // rows.at_most_rows * rows

    surveyed, surveyed_blocks, partial_count = cut, blocks, 0
    if scheme.has_global_scale:
        surveyed, partial_count = _global_survey(scheme, source, cut.threads)
        surveyed_blocks = 1
    elif cut.pieces > 1 and scheme.needs_extremes:
        partial_count = min(cut.pieces, _PARTIALS_EACH * cut.team)
    scratch = {"partials": partial_count * at_most_rows(surveyed_blocks) * _PARTIAL_BYTES}

    # Where two blocks share a byte, each code gets its own, and a last launch packs them.
    if cut.width * result.storage.format.bits % 8:
        spread = Storage.dense(Format.uint8, result.storage.shape)
        codes, scratch["spread"] = Placed(spread, Address("spread"), FULL_ALIGNMENT, rows), spread.extent[1]

    indices = arrays["indices"] if scheme.is_stochastic else None
    launch = functools.partial(_launch, scheme, source, codes, indices, partial_count, architecture)
    launches = [launch(surveyed, surveyed_blocks, survey=True)] if partial_count else []
    launches.append(launch(cut, blocks, survey=False))
    if codes is not result:
        unpacked = codes._replace(storage=codes.storage._replace(format=scheme.format))
        launches.append(conversion_launch(unpacked, result, architecture, copies=True))
    return Binding(launches, scratch)


def quantize_both_ways(
    scheme: Scheme, ways: Mapping[str, Mapping[str, Storage]], alignment: int, architecture: str
) -> Binding | None:
    """`quantize` of a matrix and of its transpose, from one read. None if it or its blocks cannot be cut into tiles.

    `ways` has the arrays of those two, by the prefixes of their slots. The first has no prefix.
    """
    source = Placed(ways[""]["source"], Address("source"), alignment)
    if not _fits_tiles(scheme, source):
        return None
    cut, (rows, columns) = _tile_cut(scheme), source.storage.shape
    surveyed, partial_count = _global_survey(scheme, source, cut.threads) if scheme.has_global_scale else (cut, 0)
    fields, scratch, results, most_blocks = list[Field](), {}, [], 0
    for way, arrays in ways.items():
        results.append(codes := Placed(arrays["codes"], Address(f"{way}codes"), FULL_ALIGNMENT))
        own, blocks = cut._replace(block=scheme.block_sizes(codes.storage.shape)), math.prod(arrays["scale"].shape)
        indices = arrays["indices"] if scheme.is_stochastic else None
        fields += _fields(source._replace(storage=arrays["source"]), codes, indices, own, blocks, partial_count, way)
        if WHOLE_AXIS in scheme.block:
            scratch[f"{way}partials"], most_blocks = blocks * _MAGNITUDE_BYTES, max(most_blocks, blocks)

    element_bytes = source.storage.slot_bytes
    pitch = _TILE * element_bytes + _STORE_BYTES
    tile_bytes = _TILE * pitch + _TILE // _WIDTH * _SKEW * element_bytes
    tiles = ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
    tiling = {
        "ONE_PIECE": WHOLE_AXIS not in scheme.block,
        "WHOLE_RUNS": rows % _WIDTH == columns % _WIDTH == 0,
        "CODE_ALIGNMENT": math.gcd(FULL_ALIGNMENT, *(each.row_bytes for each in results)),
        "ALL_ROWS": scheme.block[0] == WHOLE_AXIS,
        "ALL_COLUMNS": scheme.block[1] == WHOLE_AXIS,
        "TILE": _TILE,
        "PITCH": pitch,
        "SKEW": _SKEW,
    }

    def launch(*, clears: bool = False, survey: bool = False) -> Launch:
        constants = {**_constants(scheme, source, results[0], cut, survey), **tiling, "CLEARS": clears}
        return Launch(
            KernelSource("passes/quantize_both_ways.cuh", config_header(constants), architecture),
            ceil_div(most_blocks, cut.threads) if clears else tiles,
            (cut.threads, 1),
            [*fields, ceil_div(columns, _TILE)],
            shared_bytes=0 if clears else tile_bytes,
        )

    if scheme.has_global_scale:
        first = _launch(scheme, source, results[0], None, partial_count, architecture, surveyed, 1, survey=True)
        return Binding([first, launch()], {"partials": partial_count * _PARTIAL_BYTES})
    return Binding([launch(clears=True), launch(survey=True), launch()] if scratch else [launch()], scratch)


def _fits_tiles(scheme: Scheme, source: Placed) -> bool:
    height, width = (_TILE if size == WHOLE_AXIS else size for size in scheme.block)
    shape, is_plain = source.storage.shape, not (scheme.zero_format or scheme.is_scale_given)
    is_copied = _reads_runs(source) and source.unit == FULL_ALIGNMENT and all(0 < size < 2**30 for size in shape)
    return is_plain and is_copied and len(shape) == 2 and _TILE % height == _TILE % width == width % _WIDTH == 0


def _tile_cut(scheme: Scheme) -> _Cut:
    """A piece is what a block has in one tile."""
    height, width = (_TILE if size == WHOLE_AXIS else size for size in scheme.block)
    all_runs = height * width // _WIDTH
    runs = min(all_runs, max(2, all_runs // _THREADS))
    return _Cut((height, width), _WIDTH, all_runs // runs, runs, width // _WIDTH, _THREADS, False, False)


def _global_survey(scheme: Scheme, source: Placed, threads: int) -> tuple[_Cut, int]:
    """The cut of the survey for a global scale, and how many results it leaves for so many threads to read."""
    cut = _cut(scheme._replace(block=WHOLE), source)
    return cut, min(cut.pieces * math.prod(source.storage.shape[:-2]), _PARTIALS_EACH * threads)


def _cut(scheme: Scheme, source: Placed, writes_values: bool = False) -> _Cut:
    storage = source.storage
    (rows, columns), block = storage.shape[-2:], scheme.block_sizes(storage.shape)
    is_copy_like = writes_values and _reads_runs(source)
    widest = _STORE_BYTES // storage.slot_bytes if is_copy_like else _WIDTH
    width = widest if block[1] >= columns or not rows else math.gcd(widest, block[1])
    # The number of rows is left out, so that a new one needs no new kernel.
    down = power_of_two(1 << 30 if scheme.block[0] == -1 else scheme.block[0])
    across = power_of_two(ceil_div(block[1], width))

    row_stride, column_stride = (abs(stride) for stride in storage.strides[-2:])
    rows_are_fast = not source.has_contiguous_rows and rows > 1 and row_stride < column_stride
    fast_size, fast_extent = (block[0], rows) if rows_are_fast else (block[1], columns)
    # Blocks too narrow to fill a sector are read side by side.
    is_narrow = fast_size * storage.slot_bytes < _SECTOR_BYTES
    abreast = min(power_of_two(ceil_div(fast_extent, fast_size)), 32) if is_narrow else 1

    # 32 elements a thread repay the work on the scale; 64 keep a long row in registers.
    runs = min(2 * _WIDTH // width, 16, down * across)
    if _reads_runs(source) and width == widest and down * across > runs * _THREADS:
        runs *= 2
    elif is_copy_like and runs == down * across and runs * width > _WIDTH:
        runs //= 2  # It takes two neighbours to fill a sector in one store.
    team = down * across // runs
    if team * abreast > _MOST_THREADS:
        team = _THREADS // abreast
    runs_across = max(team * runs // down, 1) if rows_are_fast else min(team * runs, across)
    return _Cut(block, width, team, runs, runs_across, max(team * abreast, _THREADS), rows_are_fast, abreast > 1)


def _launch(
    scheme: Scheme,
    source: Placed,
    codes: Placed,
    indices: Storage | None,
    partial_count: int,
    architecture: str,
    cut: _Cut,
    blocks: Count,
    *,
    survey: bool,
) -> Launch:
    teams = blocks * (partial_count if survey else cut.pieces)
    if at_most_rows(teams) > _MOST_TEAMS:
        raise Unsupported(
            f"x has {at_most_rows(blocks):,} blocks, more than one launch can number; quantize it in parts"
        )
    constants = _constants(scheme, source, codes, cut, survey)
    return Launch(
        KernelSource("passes/quantize.cuh", config_header(constants), architecture),
        larger(ceil_div(teams, cut.threads // cut.team), 1),  # An empty array has a global scale too.
        (cut.threads, 1),
        _fields(source, codes, indices, cut, blocks, partial_count),
    )


def _fields(
    source: Placed, codes: Placed, indices: Storage | None, cut: _Cut, blocks: Count, partial_count: int, way: str = ""
) -> list[Field]:
    """`struct Parameters`. The names of its slots start with `way`."""
    batch, extents = source.storage.shape[:-2], (source.rows, source.storage.shape[-1])
    arrays = [*matrix_fields(source, batch), *matrix_fields(codes, batch), *dice_fields(indices, batch)]
    arrays += [*batch_fields(batch), *(Address(way + name) for name in ("scale", "zero", "global_scale", "partials"))]
    counts = [larger(ceil_div(extent, size), 1) for extent, size in zip(extents, cut.block, strict=True)]
    grid = [*extents, *cut.block, *counts, blocks]
    return [*arrays, *grid, cut.pieces_across, cut.pieces, math.prod(batch), partial_count]


def _constants(scheme: Scheme, source: Placed, codes: Placed, cut: _Cut, survey: bool) -> Constants:
    """Those of `passes/quantizing.cuh`."""
    format, reads_runs = source.storage.format, _reads_runs(source)
    return {
        **_scheme_constants(scheme),
        "SourceFormat": format_type(format),
        "HeldFormat": format_type(format if format in _HELD_AS_THEY_ARE else Format.float32),
        "SlotFormat": format_type(codes.storage.format),
        "WRITES_VALUES": codes.address.slot == "values",
        "SURVEY": survey,
        "ONE_PIECE": not survey and cut.pieces == 1,
        "READS_RUNS": reads_runs,
        "WHOLE_RUNS": source.storage.shape[-1] % cut.width == 0,
        "ROWS_ARE_FAST": cut.rows_are_fast,
        "INTERLEAVED": cut.interleaved,
        "SOURCE_ALIGNMENT": source.unit if reads_runs else math.gcd(source.unit, ceil_div(format.bits, 8)),
        "CODE_ALIGNMENT": math.gcd(FULL_ALIGNMENT, codes.row_bytes),
        "WIDTH": cut.width,
        "RUNS": cut.runs,
        "RUNS_ACROSS": cut.runs_across,
        "TEAM": cut.team,
        "THREADS": cut.threads,
        "PARTIALS_EACH": _PARTIALS_EACH,
        "BATCH_RANK": batch_rank(source.storage.shape[:-2]),
    }


def _scheme_constants(scheme: Scheme) -> Constants:
    numbers = {
        "SPAN": scheme.span,
        "LOWEST_CODE": scheme.format.lowest,
        "LARGEST_CODE": scheme.format.largest,
        "SMALLEST_SCALE": scheme.smallest_scale,
        "LARGEST_SCALE": scheme.scale_format.largest,
    }
    nan_code = int.from_bytes(encode(np.float32(np.nan), scheme.scale_format).tobytes(), "little")
    return {
        "CodeFormat": format_type(scheme.format),
        "ScaleFormat": format_type(scheme.scale_format),
        "HAS_ZERO": scheme.zero_format is not None,
        "HAS_GLOBAL_SCALE": scheme.has_global_scale,
        "IS_MICROSCALED": scheme.is_microscaled,
        "IS_SCALE_GIVEN": scheme.is_scale_given,
        "NEEDS_EXTREMES": scheme.needs_extremes,
        **rounding_constants(scheme.format, scheme.is_stochastic),
        "NAN_SCALE_CODE": f"{nan_code}u",
        **{name: float_literal(number) for name, number in numbers.items()},
    }


def _reads_runs(source: Placed) -> bool:
    return source.storage.format in _HELD_AS_THEY_ARE and source.has_contiguous_rows
