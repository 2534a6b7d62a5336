"""`among`: from the caller's ids or mask to a byte for each row, on the device that searches."""

from __future__ import annotations

from typing import Any

from anygemm.arrays.buffer import HOST, Buffer, device_name
from anygemm.contract.search import GatherDescriptor, MarkDescriptor
from anygemm.errors import InvalidProblem
from anygemm.formats.table import Format
from anygemm.runtime.site import Site
from anygemm.search.chunks import row_count
from anygemm.search.inputs import read_vector
from anygemm.search.ledger import Ledger
from anygemm.search.programs import gather, run_pass


def read_among(among: Any, ledger: Ledger, device: int) -> Buffer:
    """The checked argument: a vector of bools or of whole numbers."""
    buffer = read_vector(among, "among", "the allowed ids, or a bool mask")
    format, length = buffer.storage.format, row_count(buffer)
    if buffer.device not in (HOST, device):
        raise InvalidProblem(
            f"among is on {device_name(buffer.device)}, but the search is on {device_name(device)}; "
            "move it there or to the host"
        )
    if format is Format.bool and length not in ledger.lengths:
        lengths = " or, with one for each row that was ever added, ".join(f"{each:,}" for each in ledger.lengths)
        raise InvalidProblem(f"among is a mask of length {length:,}; give it one entry for each row: {lengths}")
    if format is not Format.bool and format.bits == 8 and length > 256 and length in ledger.lengths:
        raise InvalidProblem(f"among is {format} with an entry for each row, but holds ids; for a mask, make it bool")
    return buffer


def allowed_rows(site: Site, ledger: Ledger, among: Buffer | None) -> Buffer | None:
    """A byte for each row, which is zero for those that are removed or not allowed. None allows all."""
    alive = ledger.alive and ledger.alive.buffer
    if among is None or not ledger.size:
        return alive
    among, size = site.bring(among), ledger.size
    if among.storage.format is Format.bool:
        if among.storage.strides != (1,):
            site.copy(among, among := site.dense(Format.bool, row_count(among)))
        if not (places := ledger.places_in(row_count(among))):
            return among
        gather(site, among, places.buffer, allowed := site.dense(Format.uint8, size))
        return allowed

    allowed = site.dense(Format.uint8, size)
    clearing = GatherDescriptor(count=size, row_bytes=1, source_stride=1, destination_stride=1)
    run_pass(site, "gather", clearing, {"destination": allowed})
    wanted, slots = among.storage, {"wanted": among, "allowed": allowed, **({"alive": alive} if alive else {})}
    for count, own in [(len(run.ids), run.slots) for run in ledger.runs] if ledger.ids else [(size, {})]:
        marking = MarkDescriptor(
            count=wanted.shape[0], stride=wanted.strides[0], format=wanted.format, size=count, is_numbered=not own
        )
        run_pass(site, "mark", marking, slots | own)
    return allowed
