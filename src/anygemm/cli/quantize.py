"""Converts a safetensors file, or a model's folder, one tensor at a time."""

import json
import math
import re
import shutil
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import anygemm as ag
from anygemm.checkpoints.folder import INDEX_SUFFIX, locate_tensors, read_json
from anygemm.checkpoints.loading import OWN_METHOD, TELLTALES
from anygemm.checkpoints.patterns import skipped
from anygemm.checkpoints.settings import read_settings
from anygemm.cli.quantize_model import write_model
from anygemm.console.output import check_output
from anygemm.errors import InvalidProblem, printable
from anygemm.files.atomic import check_new_folder, write_atomically
from anygemm.files.paths import kind_of
from anygemm.files.stored import StoredFile, check_finite, write_tensors
from anygemm.forks import import_module
from anygemm.formats.quantizing import RECIPES

# Embeddings are looked up, not multiplied.
_EMBEDDINGS = ("embed", "wte", "wpe", "shared", "relative_attention_bias")
# What a tokenizer, a processor or a licence is kept in. Weights in other containers stay behind.
_COMPANIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".md", ".py", "")
_VALUES_AT_ONCE = 1 << 22


class Flags(NamedTuple):
    """Those of the command."""

    format: str
    block: str | None
    zero_point: bool
    scale_format: str | None
    method: str
    skip: Sequence[str]
    embeddings: str | None
    calibration: Path | None
    tokens: int
    export: bool
    device: str
    force: bool

    @property
    def needs_model(self) -> str | None:
        """A flag for which the model must be loaded."""
        given = {"--calibration": self.calibration, "--export": self.export, "--embeddings": self.embeddings}
        return next((flag for flag, value in (given | {"--device": self.device != "cpu"}).items() if value), None)


class Converter:
    """Quantizes the matrices of a model, and prints a line for each tensor as it is done.

    `axes` has the axis of the inputs of each tensor to quantize. Without it, tensors are chosen by their names.
    """

    def __init__(
        self,
        files: dict[str, StoredFile],
        quantize: Callable[[Any, int], ag.Tensor],
        skip: Sequence[str],
        axes: dict[str, int] | None,
    ) -> None:
        self.files, self._quantize = files, quantize
        left = skipped(files, skip)
        for name, file in files.items():
            if name.endswith(TELLTALES) or file.is_scaled(name):
                raise InvalidProblem(f"{file.path}: {name!r} is already quantized; start from the original model")
        axes = {name: -1 for name, file in files.items() if _is_weight(name, file)} if axes is None else axes
        self._chosen = {name: axis for name, axis in axes.items() if name not in left and _is_wide(name, files[name])}
        if not self._chosen:
            raise InvalidProblem("the input has no matrix of floats to quantize, other than embeddings and any skipped")
        self._labels = {name: printable(name) for name in files}
        self._width = max(map(len, self._labels.values()))
        self._done = self.bytes_read = self.bytes_written = 0

    def convert(self, file: StoredFile, destination: Path, *, with_notices: bool) -> None:
        """Write the tensors of one file."""
        tensors = {name: self._convert(name, file) for name in file.names if self.files.get(name) is file}
        write_tensors(destination, tensors, with_notices=with_notices)

    def _convert(self, name: str, file: StoredFile) -> Any:
        result = original = file.read(name)
        if name in self._chosen or name.rpartition(".")[2] in ("weight", "bias"):
            check_finite(original, f"{file.path}: {name!r}")
        outcome = "kept"
        if name in self._chosen:
            result = self._quantize(original, self._chosen[name])
            check_finite(result.scale, f"{file.path}: the scale of {name!r}")
            outcome = f"-> {_size(_bytes(result)):>9}  error {_relative_error(result, original):.2%}"
        self._done += 1
        self.bytes_read += _bytes(original)
        self.bytes_written += _bytes(result)
        count, shape = str(len(self.files)), "x".join(map(str, original.shape))
        progress = f"[{self._done:>{len(count)}}/{count}] {self._labels[name]:<{self._width}}"
        print(f"{progress} {shape:>12} {_size(_bytes(original)):>9} {outcome}", flush=True)
        return result


def quantize_model(source: Path, destination: Path, flags: Flags) -> str:
    """Convert a file to a file or a folder to a folder, which appears whole or not at all. Returns a summary."""
    format, block = flags.format, flags.block
    sizes = _read_block(block) if block is not None else None if format.lower() in RECIPES else (1, 128)
    options: dict[str, Any] = {
        "zero_point": flags.zero_point,
        "scale_format": flags.scale_format,
        "method": flags.method,
    }

    def quantize(values: Any, axis: int) -> ag.Tensor:
        return ag.quantize(values, format, block=sizes and (sizes if axis == -1 else sizes[::-1]), axis=axis, **options)

    quantize(np.zeros((1, 1), np.float32), -1)  # Refuses bad options before any file is read.
    if not (kind := kind_of(source)):
        raise InvalidProblem(f"{source} does not exist; pass a .safetensors file, or the folder of a downloaded model")
    if kind != "folder":
        if flags.needs_model:
            raise InvalidProblem(f"{source} is a file, but {flags.needs_model} needs a model's folder")
        if destination.suffix.lower() != ".safetensors":
            raise InvalidProblem(f"cannot write {destination}: the name must end in .safetensors")
        check_output(destination, force=flags.force, inputs=[source])
        file = StoredFile(source)
        converter = Converter(dict.fromkeys(file.names, file), quantize, flags.skip, None)
        converter.convert(file, destination, with_notices=False)
        return f"{destination}: {_size(converter.bytes_read)} -> {_size(converter.bytes_written)}"

    check_new_folder(destination)
    if (settings := read_settings(source)).values:
        raise InvalidProblem(f"{settings.path} says that the model is already quantized; start from the original")
    files = locate_tensors(source)
    if not flags.needs_model:
        converter = Converter(files, quantize, flags.skip, _planned_axes(source, files))
        write_atomically(destination, lambda folder: _write_folder(source, folder, converter))
        return f"{destination}: {_size(converter.bytes_read)} -> {_size(converter.bytes_written)}"

    options |= {"weights": format, "block": sizes, "skip": flags.skip, "embeddings": flags.embeddings}
    if flags.export and not flags.scale_format:  # Its readers round the scales to the model's type.
        options["scale_format"] = "auto"

    def write(folder: Path) -> None:
        write_model(source, folder, options, flags.calibration, flags.tokens, flags.export, flags.device)
        _copy_companions(source, folder)

    write_atomically(destination, write)
    before, after = (
        sum(file.bytes_of(name) for name, file in each.items()) for each in (files, locate_tensors(destination))
    )
    return f"{destination}: {_size(before)} -> {_size(after)}"


def _planned_axes(source: Path, files: dict[str, StoredFile]) -> dict[str, int] | None:
    """What transformers' model says of its tensors, if there is one."""
    path = source / "config.json"
    if not (path.exists() and read_json(path).get("architectures")):
        return None
    try:
        planning = import_module("anygemm.torch.pretrained").with_transformers("planning")
        axes: dict[str, int] = planning.plan(path, {name: each.shape_of(name) for name, each in files.items()})
    except Exception as error:  # Building a model runs its own code, on a config that may be anything.
        warnings.warn(
            f"tensors are chosen by their names, so routers are quantized and stacked experts are not: {error}",
            stacklevel=1,
        )
        return None
    return axes or None


def _write_folder(source: Path, folder: Path, converter: Converter) -> None:
    config = read_json(source / "config.json") if (source / "config.json").exists() else {}
    folder.mkdir()
    _write_json(folder / "config.json", config | {"quantization_config": {"quant_method": OWN_METHOD}})
    _copy_companions(source, folder)
    shards = dict.fromkeys(converter.files.values())
    for shard in shards:
        converter.convert(shard, folder / shard.path.name, with_notices=True)
    if len(shards) > 1:
        places = {name: file.path.name for name, file in converter.files.items()}
        index = {"metadata": {"total_size": converter.bytes_written}, "weight_map": places}
        _write_json(folder / f"model{INDEX_SUFFIX}", index)


def _copy_companions(source: Path, folder: Path) -> None:
    for path in source.iterdir():
        if path.is_file() and path.suffix in _COMPANIONS and not path.name.endswith(".index.json"):
            if not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)
        elif path.is_dir() and re.fullmatch(r"\d+_\w+", path.name):  # The later steps of a SentenceTransformer.
            shutil.copytree(path, folder / path.name)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _read_block(text: str) -> tuple[int, int]:
    try:
        rows, columns = map(int, text.split(","))
    except ValueError:
        raise InvalidProblem(f"--block is {text!r}; use ROWS,COLUMNS, such as 1,128, or 1,-1 for whole rows") from None
    return rows, columns


def _is_wide(name: str, file: StoredFile) -> bool:
    return file.format_of(name).family == "float" and file.format_of(name).bits >= 16


def _is_weight(name: str, file: StoredFile) -> bool:
    shape = file.shape_of(name)
    is_embedding = any(word in part for part in name.split(".")[-2:] for word in _EMBEDDINGS)
    is_matrix = len(shape) == 2 and min(shape) > 1 and not name.endswith("bias")
    return is_matrix and not is_embedding


def _relative_error(quantized: ag.Tensor, original: Any) -> float:
    """The root mean square of the error, over that of the values."""
    values, error, total = ag.dequantize(quantized), 0.0, 0.0
    step = max(_VALUES_AT_ONCE // math.prod(original.shape[1:]), 1)
    for start in range(0, len(values), step):
        exact = np.asarray(original[start : start + step], np.float64)
        error += float(np.square(values[start : start + step] - exact).sum())
        total += float(np.square(exact).sum())
    return math.sqrt(error / total) if total else 0.0


def _bytes(value: Any) -> int:
    if not isinstance(value, ag.Tensor):
        return 0 if value is None else int(value.nbytes)
    return sum(map(_bytes, (value.data, value.scale, value.zero, value.global_scale, value.offset)))


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"
