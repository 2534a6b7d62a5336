"""Giving each row its own scales, so that rows of different batches can lie in one array and move by themselves."""

from __future__ import annotations

import numpy as np

from anygemm.arrays.buffer import Buffer
from anygemm.contract.scaling import PARTS, WHOLE_AXIS, Scaling, formats_of, scaling_of
from anygemm.formats import codec
from anygemm.formats.scaling import scaling_format
from anygemm.formats.table import Format
from anygemm.runtime.site import host_buffer, to_host
from anygemm.search.chunks import row_count


def scaling_by_rows(rows: Buffer, *, folds: bool = True) -> Scaling | None:
    """The scaling that `with_row_scales` gives."""
    if not (scaling := rows.scaling):
        return None
    formats, width = formats_of(scaling), scaling.block[1]
    if folds and "global_scale" in formats:
        formats["scale"] = scaling_format(Format.float32, rows.storage.format, formats)
        del formats["global_scale"]
    if scaling.group_axis == -2:
        del formats["group_index"]
    block = 1, WHOLE_AXIS if width >= rows.storage.shape[1] and scaling.group_axis != -1 else width
    ordered = [(name, formats[name]) for name in PARTS if name in formats]
    return scaling_of(block, -1 if scaling.group_axis == -1 else None, *ordered)


def with_row_scales(rows: Buffer, *, folds: bool = True) -> Buffer:
    """The same codes, with any new parts on the host. With `folds`, the scales take in the global one."""
    old, new = rows.scaling, scaling_by_rows(rows, folds=folds)
    if old is None or new is None or old == new:
        return rows
    values = {name: to_host(part) for name, part in rows.parts.items()}
    count, height, (down, across) = row_count(rows), old.block[0], old.blocks(*rows.storage.shape)
    blocks = np.zeros(count, np.int64) if height == WHOLE_AXIS else np.arange(count) // height
    if old.group_axis == -2:
        blocks = np.clip(values["group_index"], 0, down - 1)
    if old.global_scale_format and not new.global_scale_format:
        values["scale"] = values.get("scale", np.ones((down, across))).astype(np.float64) * values["global_scale"]
    parts = {}
    for name, format in formats_of(new).items():
        if PARTS[name] == "block":
            part = host_buffer(np.ascontiguousarray(codec.encode(values[name][blocks], format)))
            parts[name] = part._replace(storage=part.storage._replace(format=format))
        else:
            parts[name] = rows.parts[name]
    return rows._replace(scaling=new, parts=parts)
