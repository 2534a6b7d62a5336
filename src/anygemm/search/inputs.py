"""Reading and checking the arguments of a search."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.arrays.buffer import HOST, Buffer
from anygemm.arrays.coded import adopt, adopt_operand
from anygemm.arrays.reading import Reading, capacity
from anygemm.contract.metrics import METRICS, Metric
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.formats.strides import with_rank
from anygemm.formats.table import Format
from anygemm.runtime.devices import choose_device, require_gpu
from anygemm.runtime.site import to_host
from anygemm.search.chunks import take_rows

_OTHER_METRICS = {
    "jaccard": "use 'tanimoto', which is 1 minus the Jaccard distance",
    **dict.fromkeys(("euclidean", "sqeuclidean"), "use 'l2', which is the squared Euclidean distance"),
    **dict.fromkeys(("ip", "inner_product"), "use 'dot'"),
}
_SAMPLED_BYTES = 1 << 13
_TELLING_BITS = 48  # Packed bits would not leave so many of the high ones clear.


class Kind(NamedTuple):
    """What two sets of rows must share to be compared."""

    length: int
    # The type of plain unsigned codes. Their bit order is unknown, and harmless only if both sides share it.
    raw: Format | None


class Rows(NamedTuple):
    """An argument `[rows, K]`. Under a metric of bits it is `bin`, or `bool` that is packed a chunk at a time."""

    buffer: Buffer
    kind: Kind
    is_vector: bool = False  # It was given as `[K]`.


def read_metric(metric: Any) -> Metric:
    """The `metric=` argument."""
    if isinstance(metric, str) and metric in METRICS:
        return METRICS[metric]
    remedy = _OTHER_METRICS.get(
        str(metric), "use 'hamming', 'tanimoto' or 'dice' for bits, or 'dot', 'cosine' or 'l2' for values"
    )
    raise InvalidProblem(f"metric is {metric!r}; {remedy}")


def read_count(value: Any, name: str) -> int:
    """A number of rows to find."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise InvalidProblem(f"{name} is {value!r}; use a whole number, 1 or more")
    return int(value)


def read_flag(value: Any, name: str) -> bool:
    """An option that is on or off."""
    if not isinstance(value, bool | np.bool_):
        raise InvalidProblem(f"{name} is {value!r}; use True or False")
    return bool(value)


def read_vector(value: Any, name: str, meaning: str) -> Buffer:
    """Whole numbers or bools: an array of any library, a collection, or one number."""
    if isinstance(value, Set | numbers.Integral):
        value = list(value) if isinstance(value, Set) else [value]
    buffer = adopt(np.empty(0, np.int64) if isinstance(value, list | tuple | range) and not value else value, name)
    storage = buffer.storage
    if len(storage.shape) > 1 or not storage.format.is_integer or storage.format.is_packed:
        raise InvalidProblem(f"{name} is {storage.format} of shape {storage.shape}; use a vector of {meaning}")
    return buffer._replace(storage=with_rank(storage, 1))


def read_ids(value: Any, name: str, *, skips_huge: bool = False) -> NDArray[np.int64]:
    """Ids, in a new array on the host."""
    buffer = read_vector(value, name, "whole numbers")
    if buffer.storage.format is Format.bool:
        raise InvalidProblem(f"{name} is bool; use whole numbers, such as index.ids[mask]")
    ids = to_host(buffer)
    if ids.dtype == np.uint64 and (is_huge := ids >= 2**63).any():
        if not skips_huge:
            raise InvalidProblem(f"{name} has {ids[is_huge][0]}, which int64 does not hold; view them as int64")
        ids = ids[~is_huge]
    return ids.astype(np.int64, copy=False)


def check_enough_rows(k: int, rows: int, limit: str = "the database has", *, can_pad: bool = True) -> None:
    """Refuse to find more rows than there are."""
    if k > rows:
        remedy = f"use a number from 1 to {rows:,}" if rows else "add some first"
        raise InvalidProblem(f"k is {k:,}, but {limit} {rows:,} rows; {remedy}{', or pass pad=True' * can_pad}")


def read_device(home: int, requested: object) -> int:
    """Where to search arrays that are on `home`."""
    device = choose_device(home, requested)
    if isinstance(device, str):
        raise Unsupported(f"device is {requested!r}, a chip that only ag.plan takes; use 'cuda' to search")
    if device != home:
        require_gpu(device)
    return device


def read_rows(value: Any, name: str, metric: Metric, *, or_one: bool = False) -> Rows:
    """The argument `name`, as the metric reads it. With `or_one` it may be a vector."""
    buffer = adopt_operand(value, name)
    if is_vector := or_one and len(buffer.storage.shape) == 1 and buffer.storage.shape != (0,):
        buffer = buffer._replace(storage=with_rank(buffer.storage, 2))
    storage = buffer.storage
    format, shape = storage.format, storage.shape
    if len(shape) != 2:
        remedy = f"pass one row as {name}[None]" if len(shape) == 1 else "reshape it"
        if shape in ((), (0,)):
            remedy = "for no rows, pass an array of shape (0, K)"
        raise InvalidProblem(f"{name} has shape {shape}, but a search takes [rows, K]; {remedy}")
    if format.family == "complex":
        raise InvalidProblem(f"{name} is {format}, and complex scores have no order; use real numbers")
    if not metric.on_bits or (format in (Format.bin, Format.bool) and not buffer.scaling):
        return Rows(buffer, Kind(shape[1], None), is_vector)
    if format.family == "unsigned" and not format.is_packed and not buffer.scaling:
        bits = Reading(Format.bin, capacity(storage, Format.bin, -1), -1).apply(storage)
        return Rows(buffer._replace(storage=bits), Kind(bits.shape[1], format), is_vector)
    remedy = f"use ag.cast({name}, 'bin') to set a bit where x > 0, or metric='dot' for the values"
    if buffer.scaling:
        raise InvalidProblem(f"{name} has scales, but {metric} compares plain bits; {remedy}")
    if format is Format.int8:
        remedy = f"use ag.view({name}, 'binary') for sentence-transformers' packed bytes. Otherwise {remedy}"
    elif format.family == "signed" and not format.is_packed:
        remedy = f"use ag.view({name}, 'bin') if they are packed in it. Otherwise {remedy}"
    raise InvalidProblem(f"{name} is {format}, but {metric} compares bits; {remedy}")


def check_comparable(given: Kind, name: str, database: Kind, metric: Metric, other_name: str = "database") -> None:
    """Refuse rows whose elements do not line up with those of the database."""
    if given.raw is not database.raw:
        raw_name, raw, other = (name, given.raw, other_name) if given.raw else (other_name, database.raw, name)
        raise InvalidProblem(
            f"{raw_name} is plain {raw}, whose bit order need not be that of {other}; use ag.view({raw_name}, 'bin') "
            "for faiss codes, 'ubinary' for numpy.packbits and sentence-transformers, "
            f"or ag.cast({raw_name}, 'bin') if each item is one 0 or 1"
        )
    if given.length != database.length:
        unit, remedy = "elements", "both must be [rows, K], with the same K"
        if metric.on_bits:
            unit = "bits"
            if -(-given.length // 8) == -(-database.length // 8):
                remedy = "if the longer is padded, give its true length with ag.view(..., shape=(rows, bits))"
        other = "the database" if other_name == "database" else other_name
        raise InvalidProblem(f"K is {given.length:,} {unit} in {name}, but {database.length:,} in {other}; {remedy}")


def may_be_counts(kind: Kind, metric: Metric) -> bool:
    """Whether plain codes could be a chemist's count fingerprints, which such a metric would read as bits."""
    return kind.raw is not None and metric.is_ratio


def warn_of_counts(arguments: Mapping[str, Rows], metric: Metric, *, waits: bool = False) -> None:
    """Warn of plain codes whose items all look like small counts. Those on a GPU are looked at only if it `waits`."""
    samples = {}
    for name, (buffer, kind, _) in arguments.items():
        if kind.raw and may_be_counts(kind, metric) and (waits or buffer.device == HOST):
            some = take_rows(buffer, 0, min(buffer.storage.shape[0], 8 * _SAMPLED_BYTES // max(kind.length, 1) + 1))
            bits = to_host(some).reshape(-1, raw_bits := kind.raw.bits)
            samples[name] = bits[bits.any(axis=1)]
    if not samples:
        return
    items, half = np.concatenate(list(samples.values())), raw_bits // 2
    if items[:, 1:].any() and not items[:, half:].any() and len(items) * half >= _TELLING_BITS:
        name = next(iter(samples))
        warnings.warn(
            f"{name} is plain uint{raw_bits} and holds only small numbers, which {metric} reads as {raw_bits} packed "
            f"bits each. If they are counts, use ag.cast({name}, 'bin') for one bit where a count is not 0; if they "
            f"are packed bits, say so with ag.view({name}, 'bin')",
            stacklevel=6 if "queries" in arguments else 4,
        )
