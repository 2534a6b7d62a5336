"""One run of transformers' `from_pretrained`, as weights arrive.

A quantized weight is kept aside, and its parameter becomes a placeholder with its shape and no memory. So transformers
initializes, ties and places a model that it knows, and the modules are swapped when it has done.
"""

from __future__ import annotations

import contextlib
import ctypes
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from transformers.integrations.accelerate import get_device

from anygemm.checkpoints.folder import tensors_in
from anygemm.checkpoints.loading import TELLTALES, open_checkpoint
from anygemm.checkpoints.settings import read_settings
from anygemm.errors import Error, InvalidProblem, Unsupported
from anygemm.files.container import reading
from anygemm.formats.quantizing import RECIPES
from anygemm.formats.table import Format
from anygemm.torch.calibration import block_of, round_all
from anygemm.torch.choosing import choose
from anygemm.torch.hub.config import Config, Restoration
from anygemm.torch.hub.converting import SPARE, fitting_conversions, renamer, with_entries
from anygemm.torch.places import Place, find_ties
from anygemm.torch.receiving import Receiver, read_tensor
from anygemm.torch.swapping import Replacement, install
from anygemm.torch.weights import Weight

# glibc keeps the freed temporaries that lie between kept weights, which would outgrow the model at full size.
_return_free_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda spare: None)


class Arrivals:
    """What both ways of loading share. `sizes` has the bytes for each element of the weights that they take."""

    def __init__(self, model: Any, places: Mapping[str, Place]) -> None:
        self.model, self.errors, self.device_map = model, list[Error](), dict[str, Any]()
        self.sizes: dict[str, float] = {}
        self._places, self._ties = places, find_ties(model, is_loaded=False)
        self._kept: dict[str, Replacement] = {}
        self._folder: Any = None

    def conversions(self, usual: list[Any]) -> list[Any]:
        """The renamings and converters to load with."""
        return usual

    def take(self, name: str, value: Any, source: str) -> Any:
        """Keep a tensor, or give back what transformers is to set."""
        raise NotImplementedError

    def finish(self) -> None:
        """Swap the modules."""
        if self.errors:
            raise self.errors[0]
        replacements, ties = [], find_ties(self.model, is_loaded=False)
        for names in dict.fromkeys(ties[name] for name in self._kept):
            kept = next(self._kept[name] for name in names if name in self._kept)
            places = sorted((self._places[name] for name in names), key=lambda each: each.kind != "embedding")
            replacements.append(kept._replace(places=places))
        self._kept.clear()
        install(self.model, replacements)

    def _keep(self, name: str, replacement: Replacement, like: Any) -> None:
        held, twins = replacement.held, [each for each in self._ties[name] if each in self._kept]
        held = held.map(self._on_disk if self._is_on_disk(name) else lambda each: each.to(like.device))
        # transformers unties weights that a checkpoint stores with different values, so the placeholders must differ.
        same = next((each for each in twins if _are_equal(self._kept[each].held, held)), None)
        self._kept[name] = replacement._replace(held=held) if same is None else self._kept[same]
        self._hold_place(name, like, len(twins) if same is None else twins.index(same))
        if like.is_cpu:
            _return_free_memory(0)

    def _hold_place(self, name: str, like: Any, value: int = 0) -> None:
        owner, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(owner)
        blank = torch.full((), value, dtype=like.dtype, device=like.device).expand(getattr(module, attribute).shape)
        setattr(module, attribute, placeholder := nn.Parameter(blank, requires_grad=False))
        placeholder._is_hf_initialized = True

    def _is_on_disk(self, name: str) -> bool:
        return bool(self.device_map) and get_device(self.device_map, name) == "disk"

    def _new_file(self) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="anygemm-")
        with tempfile.NamedTemporaryFile(dir=self._folder.name, delete=False) as file:
            return Path(file.name)

    def _on_disk(self, tensor: Any) -> Any:
        """A copy in a mapped file, which outlives its name."""
        mapped = torch.from_file(str(self._new_file()), shared=True, size=tensor.numel(), dtype=tensor.dtype)
        return mapped.view(tensor.shape).copy_(tensor)


class Quantizing(Arrivals):
    """The checkpoint is at full size."""

    def __init__(self, model: Any, config: Config, paths: Sequence[Path]) -> None:
        for name, file in tensors_in(paths).items():
            if name.endswith(TELLTALES) or file.is_scaled(name):
                raise InvalidProblem(
                    f"{file.path}: {name!r} is already quantized; load it with ag.torch.from_pretrained"
                )
        self._rounding, self._batches = config._rounding(), config.calibration
        self._choice = choose(model, self._rounding.skip, self._rounding.embeddings is not None, is_loaded=False)
        self._groups = {place.name: group for group in self._choice.groups for place in group}
        super().__init__(model, {place.name: place for group in self._choice.groups for place in group})
        self.sizes = {name: self._element_bytes(group[0]) for name, group in self._groups.items()}
        self._parked: dict[str, Path] = {}
        self._arrived: set[str] = set()

    def conversions(self, usual: list[Any]) -> list[Any]:
        self._choice.warn()
        return usual

    def take(self, name: str, value: Any, source: str) -> Any:
        place = self._places.get(name)
        if place is None:
            return value
        if value.shape != (shape := place.parameter.shape):
            raise InvalidProblem(
                f"{name!r} has shape {tuple(value.shape)}, but the model's is {tuple(shape)}; to replace it, skip it"
            )
        self._arrived.add(name)
        if self.errors:
            self._hold_place(name, value)
        elif not self._batches:
            held = self._rounding.round(self._groups[name][0], value)
            self._keep(name, Replacement([place], held, self._rounding.activations), value)
        elif block_of(self.model, place) is None or len(self._groups[name]) > 1:
            return value
        else:  # Calibration needs the whole model in place, so the weight waits on disk for its block's turn.
            self._parked[name] = path = self._new_file()
            try:
                safetensors.torch.save_file({"weight": value.contiguous()}, path)
            except safetensors.SafetensorError as error:
                raise InvalidProblem(f"cannot write {path} ({error}); set TMPDIR to a folder with room") from error
            self._hold_place(name, value)
        return None

    def finish(self) -> None:
        if self._batches and not self.errors:
            if any(parameter.is_meta for parameter in self.model.parameters()):
                raise Unsupported("calibration cannot run a model that is offloaded; use a device_map that holds it")
            ties = find_ties(self.model)
            groups = [
                tuple(place for place in self._groups[names[0]] if place.name in names)
                for names in dict.fromkeys(ties[name] for name in self._places if name in self._arrived)
            ]
            install(self.model, round_all(self.model, groups, self._rounding, self._batches, self._fetch))
        super().finish()

    @contextlib.contextmanager
    def _fetch(self, place: Place) -> Iterator[None]:
        path, placeholder = self._parked.pop(place.name, None), place.parameter
        if path is None:
            yield
            return
        with reading(path):
            values = safetensors.torch.load_file(path)["weight"].to(placeholder.device)
        place.module._parameters[place.attribute] = nn.Parameter(values, requires_grad=False)
        yield
        place.module._parameters[place.attribute], self._parked[place.name] = placeholder, path
        _return_free_memory(0)

    def _element_bytes(self, place: Place) -> float:
        rounding = self._rounding
        name = str(rounding.embeddings) if place.kind == "embedding" else rounding.weights
        format, (rows, columns) = RECIPES[name][:2] if name in RECIPES else (Format(name), rounding.block or (-1, -1))
        return format.bits / 8 + (4 + rounding.zero_point) / (rows * columns if min(rows, columns) > 0 else 1024)


class Restoring(Arrivals):
    """The checkpoint is quantized."""

    def __init__(self, model: Any, restoration: Restoration, paths: Sequence[Path]) -> None:
        self._restoration, self._files = restoration, restoration.files or tensors_in(paths)
        if restoration.entries is None and not paths:
            raise Unsupported(
                "a quantized model is read from .safetensors files, and its .bin files are never unpickled"
            )
        self._entries = restoration.entries or open_checkpoint(self._files, read_settings(paths[0].parent))
        self._receiver = Receiver(model, self._entries, restoration.activations, is_loaded=False)
        self._stand_ins: dict[str, Any] = {}
        super().__init__(model, self._receiver.places)

    def conversions(self, usual: list[Any]) -> list[Any]:
        model, receiver, entries = self.model, self._receiver, self._entries
        if (conversions := self._restoration.conversions) is None:
            conversions = fitting_conversions(model, self._files, receiver, usual)
        where = next(iter(entries.values())).path.parent
        spare = receiver.match(renamer(model, receiver.targets, conversions))
        if type(model).__name__ in (model.config.architectures or ()):  # Another class may well need a new head.
            receiver.check_complete(where, receiver.ties)
        for target, sources in receiver.sources.items():
            self._check_plain(target, sources, conversions)
            if any(entries[each].is_quantized for each in sources):
                stored = sum(entries[each].nbytes for each in sources)
                self.sizes[target] = min(stored / max(receiver.targets[target].numel(), 1), 4)
        names = {key: SPARE for name in spare for key in entries[name].keys}
        for name, entry in entries.items() if self._restoration.entries is None else ():
            if entry.is_quantized and entry.keys[0] not in names:
                stand_in = name if name in entry.keys else self._smallest(entry.keys)
                names |= dict.fromkeys(entry.keys, SPARE) | {stand_in: name}
                self._stand_ins[stand_in] = entry
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), SPARE}
        return with_entries(conversions, self._stand_ins, names, where)

    def take(self, name: str, value: Any, source: str) -> Any:
        try:
            if not self.errors:
                stored = read_tensor(self._stand_ins[source], value) if source in self._stand_ins else value
                result = self._receiver.receive(name, stored)
                if isinstance(result, Replacement):
                    return self._keep(name, result, value)
                if self._is_on_disk(name):
                    raise Unsupported(f"{name!r} must be dequantized, so it cannot stay on disk; map it to 'cpu'")
                return result
        except Error as error:
            self.errors.append(error)
        return self._hold_place(name, value)

    def finish(self) -> None:
        super().finish()
        self._receiver.finish()
        for name, parameter in self.model.named_parameters():
            if name in self._receiver.sources and not parameter.is_meta and parameter.is_floating_point():
                extremes = torch.stack([parameter.amin(), parameter.amax()]) if parameter.numel() else parameter
                if name.endswith(("weight", "bias")) and not extremes.isfinite().all():
                    path = self._entries[self._receiver.sources[name][0]].path
                    raise InvalidProblem(f"{path}: {name!r} holds {extremes.sum()}; weights must be finite")

    def _smallest(self, keys: Sequence[str]) -> str:
        return min(keys, key=lambda key: self._files[key].bytes_of(key) if key in self._files else 0)

    def _check_plain(self, target: str, sources: Sequence[str], conversions: Sequence[Any]) -> None:
        """Some versions of transformers check no shape beside a quantizer."""
        entry, wanted = self._entries[sources[0]], self._receiver.targets[target]
        if entry.is_quantized or sources[0] not in self._files:
            return
        is_converted = any(each._scoped_match(sources[0]) for each in conversions) or len(sources) > 1
        if self._restoration.checks_shapes and not is_converted and entry.shape != tuple(wanted.shape):
            raise InvalidProblem(
                f"{entry.path}: {target!r} has shape {entry.shape}, but the model's is {tuple(wanted.shape)}"
            )


def _are_equal(first: Weight, second: Weight) -> bool:
    pairs = zip(first.tensors, second.tensors, strict=True)
    return first.layout == second.layout and all(
        a is b or (a is not None and b is not None and a.cpu().equal(b.cpu())) for a, b in pairs
    )
