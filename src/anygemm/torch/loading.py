"""Loading a quantized checkpoint: into a model that exists, or as a new one."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import nn

from anygemm.checkpoints.folder import locate_tensors
from anygemm.checkpoints.loading import open_checkpoint
from anygemm.checkpoints.settings import read_settings
from anygemm.errors import DeviceError
from anygemm.files.paths import as_path
from anygemm.torch.linear import read_activations, read_dtype
from anygemm.torch.pretrained import is_pretrained, mark_pretrained, with_transformers
from anygemm.torch.receiving import Receiver, read_tensor
from anygemm.torch.swapping import Replacement, check_model, install


def load_(model: Any, folder: str | os.PathLike[str], *, activations: Any = None) -> Any:
    """Load a checkpoint into any module, replacing each layer whose weight is quantized, and return the model.

    Parameters on the meta device are made on the CPU. After an error the model is unchanged.
    """
    check_model(model)
    activations, folder = read_activations(activations), as_path(folder, "folder")
    files = locate_tensors(folder)
    entries = open_checkpoint(files, read_settings(folder))
    receiver, dtypes = Receiver(model, entries, activations, is_loaded=True), {}
    if is_pretrained(model):
        values, dtypes = with_transformers("converting").convert(model, files, entries, receiver, folder)
    else:
        receiver.match(lambda name: [name])
        receiver.check_complete(folder, receiver.targets)
        values = {name: receiver.receive(name, read_tensor(entries[name])) for name in receiver.sources}
    _fill(model, receiver, values, dtypes)
    receiver.finish()
    mark_pretrained(model)
    return model


def from_pretrained(
    folder: str | os.PathLike[str],
    *,
    device: Any = "cpu",
    dtype: Any = None,
    activations: Any = None,
    **as_transformers: Any,
) -> Any:
    """The transformers model of a quantized checkpoint in any scheme that anygemm reads, ready to evaluate.

    Args:
        folder: A folder, a name on the Hugging Face hub, or a GGUF file.
        device: Where to put the model, unless `device_map` is given.
        dtype: That of the other weights; by default, the one in config.json.
        activations: A format or recipe to which each layer quantizes its input; by default, the one it was saved with.
        as_transformers: Passed to transformers' own `from_pretrained`, such as `revision` or `gguf_file`.
    """
    as_path(folder, "folder")
    _check_device(device)
    dtype = dtype if isinstance(dtype, str) else read_dtype(dtype)
    load = with_transformers("models").load
    return load(os.fspath(folder), torch.device(device), dtype, read_activations(activations), as_transformers)


def _check_device(device: Any) -> None:
    """Fail before the weights are read, which may take minutes."""
    try:
        torch.empty(0).to(device)
    except (AssertionError, RuntimeError, TypeError) as error:  # A build with no CUDA raises the first.
        remedy = "try 'cpu' or 'cuda', or device_map='auto'"
        raise DeviceError(f"device is {device!r}, which PyTorch cannot use ({error}); {remedy}") from error


def _fill(model: Any, receiver: Receiver, values: dict[str, Any], dtypes: dict[str, Any]) -> None:
    """A tied tensor takes its own stored value if it has one, and otherwise that of another of its names."""
    replacements, made = [], dict[str, Any]()
    for name, target in receiver.targets.items():
        names = receiver.ties.get(name, (name,))
        source = next((each for each in (name, *names) if each in values), None)
        if source is None:
            continue
        value, dtype = values[source], dtypes.get(name, target.dtype) if target.is_meta else target.dtype
        first = next(each for each in names if each in values)
        if isinstance(value, Replacement):
            if source == name:
                sharing = [each for each in names if each == name or (name == first and each not in values)]
                replacements.append(value._replace(places=[receiver.places[each] for each in sharing]))
            value = torch.zeros((), dtype=dtype, device="cpu" if target.is_meta else target.device).expand(target.shape)
        else:
            is_apart = source != first and (isinstance(values[first], Replacement) or not value.equal(values[first]))
            source = source if is_apart else first
            if not target.is_meta and not is_apart:
                target.detach().copy_(value)
                continue
            value = value.to("cpu" if target.is_meta else target.device, dtype)
        if source not in made:
            made[source] = nn.Parameter(value, target.requires_grad) if isinstance(target, nn.Parameter) else value
        owner, _, part = name.rpartition(".")
        setattr(model.get_submodule(owner), part, made[source])
    install(model, replacements)
