"""Chemists' .fps files: a header of lines that start with "#", and then hexadecimal digits, a tab and an id a line."""

import gzip
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

import anygemm as ag
from anygemm.errors import InvalidProblem
from anygemm.files.container import reading


class Fingerprints(NamedTuple):
    """The rows of a file, and the id of each."""

    bits: ag.Tensor
    ids: list[str]


def is_fps(path: Path) -> bool:
    """Whether its name says so."""
    return path.name.lower().endswith((".fps", ".fps.gz"))


def read_fps(path: Path) -> Fingerprints:
    """The whole file. Fields after the id are passed over."""
    data, ids, length = bytearray(), list[str](), None
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path), opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        try:
            for number, line in enumerate(file, 1):
                try:
                    if line.startswith("#"):
                        length = _read_header(line.strip(), length)
                    elif line.strip():
                        row, name = _read_record(line.lstrip().rstrip("\n"), length)
                        data += row
                        ids.append(name)
                        length = length or 8 * len(row)
                except InvalidProblem as error:
                    raise InvalidProblem(f"line {number} {error}") from None
        except (EOFError, zlib.error) as error:
            raise InvalidProblem(f"it is damaged ({error})") from error
        if length is None:
            raise InvalidProblem("it has no fingerprints")
    codes = np.frombuffer(data, np.uint8).reshape(len(ids), -(-length // 8))
    return Fingerprints(ag.view(codes, "bin", shape=(len(ids), length)), ids)


def _read_header(line: str, length: int | None) -> int | None:
    name, _, value = (each.strip() for each in line.partition("="))
    if name != "#num_bits":
        return length
    if not value.isdecimal() or len(value) > 9 or not int(value):
        raise InvalidProblem(f"gives num_bits as {value[:20]!r}; it must be a positive whole number")
    if length not in (None, int(value)):
        raise InvalidProblem(f"gives num_bits as {value}, but the lines before it have {length}")
    return int(value)


def _read_record(line: str, length: int | None) -> tuple[bytes, str]:
    digits, *fields = line.split("\t") if "\t" in line else line.split(None, 1)
    try:
        row = bytes.fromhex(digits)
    except ValueError:
        raise InvalidProblem(f"does not start with pairs of hexadecimal digits: {line[:40]!r}") from None
    if length and len(row) != -(-length // 8):
        raise InvalidProblem(f"has {2 * len(row)} digits, but a fingerprint of {length} bits has {-(-length // 8) * 2}")
    if length and row[-1] >> ((length - 1) % 8 + 1):
        raise InvalidProblem(f"sets a bit past the {length} that num_bits gives")
    if not (fields and fields[0].strip()):
        raise InvalidProblem("has no id; put one after the digits and a tab")
    return row, fields[0].strip()
