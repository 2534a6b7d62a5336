"""Random damage to a folder's files. Most of it keeps the outer syntax whole, so that it reaches our own checks."""

import copy
import gzip
import json
import math

from support.containers import read_raw, write_raw

NUMBERS = [0, 1, -1, 2, -2, 3, 7, 64, 2**31, 2**40, 2**62, 2**63, 2**64, -(2**63) - 1, 10**400, 0.5, 1e308, math.nan]
WORDS = [
    *("", "x", "\0", "\ud800", "\x1b[2J", "../x.safetensors", "n" * 300 + ".safetensors", "9" * 5000, "[" * 5000),
    *("re:(", "re:a{99999999999999999999}", "re:" + "(" * 2000, "+:(?P<", "codes", "scale", "zero", "offset"),
    *("group_index", "global_scale", "bin", "ubinary", "bool", "int4", "uint8", "e2m3", "e8m0", "nf4", "nvfp4", "tf32"),
    *("float32", "float64", "complex64", "complex128", "uint64", "e9m9", "values()", "values(1e999,0)", "values(0,1)"),
    *("hamming", "tanimoto", "dot", "l2", "cosine", "gptq", "awq", "fp8", "mxfp4", "modelopt", "bitsandbytes"),
    *("compressed-tensors", "anygemm", "tensor", "channel", "group", "block", "row", "inverse", "MIXED_PRECISION"),
]
OTHERS = [None, True, False, [], {}, [[]], [None], [0, 0], [-1, -1], [1, 2**62], [1] * 65, {"": {}}]
ITEM_BITS = {"BOOL": 8, "U8": 8, "I8": 8, "F4": 4, "F6_E2M3": 6, "F8_E4M3": 8, "F8_E8M0": 8, "F16": 16, "BF16": 16}
ITEM_BITS |= {"U16": 16, "I32": 32, "U32": 32, "F32": 32, "I64": 64, "U64": 64, "F64": 64, "C64": 64}
LINES = [b"#num_bits=" + each for each in (b"0", b"7", b"999999999", b"-8", "\u0663\xb2".encode(), b"9" * 5000)]
LINES += [b"", b"\tid", b" \t \tid", b"00", b"0\tid", b"ff ff\tid", b"\xff\xfe\tid", b"\x1c", b"#", b"00\t\0"]


def damage(chance, folder):
    """Change one file, and say how."""
    path = chance.choice(sorted(folder.iterdir()))
    ways = {".json": _in_json, ".safetensors": _in_container, ".fps": _in_lines, ".gz": _in_lines}
    if chance.random() < 0.85:
        try:
            return f"{path.name}: {ways[path.suffix](chance, path)}"
        except Exception:  # Earlier damage has left nothing to parse.
            pass
    path.write_bytes(_mangled(chance, path.read_bytes()))
    return f"{path.name}: bytes"


def _mangled(chance, content):
    at, size = chance.randrange(len(content) + 1), chance.choice([1, 1, 2, 8])
    filling = chance.choice([chance.randbytes(size), b"\xff" * size, bytes(size), b"9" * size])
    return content[:at] + chance.choice([filling + content[at + size :]] * 4 + [filling + content[at:], b""])


def _changed(chance, value):
    """A JSON value with one part of it replaced, dropped or repeated, and which."""
    root = [value]
    parent, key, trail = chance.choice(list(_places(root, "")))
    old, way = parent[key], chance.random()
    if way < 0.12 and parent is not root:
        del parent[key]
        return root[0], f"no {trail}"
    if way < 0.18 and isinstance(old, list):
        old += copy.deepcopy(old[-1:])
        return root[0], f"longer {trail}"
    alike = NUMBERS if type(old) is int else WORDS if isinstance(old, str) else OTHERS
    parent[key] = copy.deepcopy(chance.choice(chance.choice([alike, alike, alike, NUMBERS, WORDS, OTHERS])))
    return root[0], f"{trail} = {parent[key]!a:.50}"


def _places(parent, trail):
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        yield parent, key, f"{trail}/{key}"
        if isinstance(value, dict | list):
            yield from _places(value, f"{trail}/{key}")


def _changed_text(chance, text):
    if chance.random() < 0.03:
        return "[" * 100_000, "deep nesting"
    value, change = _changed(chance, json.loads(text))
    return json.dumps(value), change


def _in_json(chance, path):
    text, change = _changed_text(chance, path.read_text())
    path.write_text(text)
    return change


def _in_lines(chance, path):
    is_packed = path.suffix == ".gz"
    lines = (gzip.decompress if is_packed else bytes)(path.read_bytes()).split(b"\n")
    at, line = chance.randrange(len(lines)), chance.choice(LINES)
    lines[chance.choice([slice(at, at), slice(at, at + 1), slice(at, None), slice(at)])] = [line]
    path.write_bytes((gzip.compress if is_packed else bytes)(b"\n".join(lines)))
    return f"{line!a:.50} at line {at}"


def _in_container(chance, path):
    header, data = read_raw(path)
    metadata = header.pop("__metadata__", {})
    contents = {name: data[slice(*entry["data_offsets"])] for name, entry in header.items()}
    texts = [name for name in contents if contents[name].startswith(b'{"')]
    if metadata and chance.random() < 0.6:
        key = max(sorted(metadata), key=lambda each: len(metadata[each]) ** 0.5 * chance.random())
        metadata[key], change = _changed_text(chance, metadata[key])
    elif texts and chance.random() < 0.5:
        name = chance.choice(texts)
        text, change = _changed_text(chance, contents[name])
        contents[name], header[name]["shape"] = text.encode(), [len(text)]
    else:
        name = chance.choice(sorted(header))
        change = f"{name}: {_in_tensor(chance, header, contents, name)}"
    end = 0
    for name, entry in header.items():
        entry["data_offsets"] = [end, end := end + len(contents[name])]
    write_raw(path, header | {"__metadata__": metadata}, b"".join(map(contents.get, header)))
    return change


def _in_tensor(chance, header, contents, name):
    entry, way = header[name], chance.random()
    if way < 0.1:
        del header[name]
        return "dropped"
    if way < 0.3:
        contents[name] = _mangled(chance, contents[name]).ljust(len(contents[name]), b"\xff")[: len(contents[name])]
        return "values"
    if way < 0.55:
        entry["dtype"] = chance.choice(list(ITEM_BITS))
    else:
        shape, huge = entry["shape"], chance.choice([2**20, 2**31, 2**40, 2**62])
        shapes = [[], [0], [1], [0, 0], [0, huge], [huge, 0], [huge, 0, 1], [1] * 40 + shape, [1] * 62 + shape]
        shapes += [shape[::-1], shape[1:], [*shape, 1], [2, *shape], [*shape[:-1], 0], [0, *shape[1:]]]
        entry["shape"] = chance.choice([*shapes, [max(size + chance.choice([-1, 1]), 0) for size in shape]])
    size = math.prod(entry["shape"]) * ITEM_BITS.get(entry["dtype"], 8) // 8
    contents[name] = (contents[name] * 2).ljust(size, b"\1")[:size]
    return f"{entry['dtype']} {entry['shape']!a:.50}"
