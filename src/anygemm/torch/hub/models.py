"""`ag.torch.from_pretrained`: transformers' own, with our quantizer in place of the one that a checkpoint names."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file, find_adapter_config_file

from anygemm.checkpoints.folder import INDEX_SUFFIX, find_weights, locate_tensors, read_json
from anygemm.checkpoints.gguf_file import is_gguf
from anygemm.checkpoints.loading import open_checkpoint
from anygemm.checkpoints.settings import SETTINGS_FILES, Settings, read_settings
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.torch.hub.config import Config, Restoration
from anygemm.torch.hub.converting import Unread
from anygemm.torch.hub.gguf_models import open_model

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_PLACE = {"revision", "subfolder"}  # Of an adapter, and not of its base.


def load(name: str, device: Any, dtype: Any, activations: str | None, options: dict[str, Any]) -> Any:
    """The model on its device; and the loading report too, if that is asked for."""
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    is_stored = options.get("quantization_config") is None
    if not is_stored and activations:
        raise InvalidProblem("activations is given beside quantization_config; pass it to ag.torch.Config instead")
    if not is_stored and device.type != "cpu":
        options.setdefault("device_map", device)  # It is quantized there.
    restoration = Restoration(activations, checks_shapes=not options.get("ignore_mismatched_sizes"))
    try:
        if is_gguf(Path(name)) or options.get("gguf_file"):
            if not is_stored:
                raise InvalidProblem(
                    f"{name} is a GGUF file, which is already quantized; leave quantization_config out"
                )
            file = options.pop("gguf_file", None)
            kind, config, entries, conversions = open_model(
                Path(name if file is None else cached_file(name, file, **hub))
            )
            restoration = restoration._replace(entries=entries, conversions=conversions)
            config, options = config_of(type(config), config.to_dict(), options, name)
        elif base := _base_of_adapter(name, hub):
            result = load(base, device, dtype, activations, {key: options[key] for key in options.keys() - _PLACE})
            (result[0] if isinstance(result, tuple) else result).load_adapter(name, adapter_kwargs=hub)
            return result
        else:
            kind, config, options = _open_folder(name, hub, options, is_stored)
            if is_stored and "variant" not in options:
                restoration = _with_unusual_files(Path(name, hub.get("subfolder", "")), restoration, options)
        if restoration.entries is not None:
            options["state_dict"] = {key: Unread(entry) for key, entry in restoration.entries.items()}
            dtype = (config.dtype or torch.float32) if dtype in (None, "auto") else dtype
        if is_stored:
            options["quantization_config"] = Config.from_dict({})
            options["quantization_config"]._restoration = restoration
        source = name if restoration.entries is None else None
        result = kind.from_pretrained(source, config=config, **{"dtype": dtype or "auto", **options})
    except OSError as error:
        raise InvalidProblem(f"cannot load {name}: {error}") from error
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = name
    if options.get("device_map") is None:
        model.to(device)
    return result


def read_config_file(path: Path) -> dict[str, Any]:
    """A config.json as transformers reads it, with its spelling of infinity."""
    read_json(path)  # Its errors name the fault.
    settings: dict[str, Any] = transformers.PreTrainedConfig.get_config_dict(path.parent)[0]
    return settings


def model_class(settings: dict[str, Any], where: Any) -> Any:
    """The class of transformers that a config.json names."""
    names = settings.get("architectures")
    kind: Any = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if not (isinstance(kind, type) and transformers.PreTrainedModel in kind.__mro__):
        raise Unsupported(
            f"{where}: 'architectures' is {names!r}, which names no model of transformers; pass trust_remote_code=True "
            "if it brings its own code, or build the model yourself and use ag.torch.load_"
        )
    return kind


def _base_of_adapter(name: str, hub: dict[str, Any]) -> str | None:
    if Path(name).is_file() or Path(name, hub.get("subfolder", ""), "config.json").exists():
        return None
    path = find_adapter_config_file(name, **hub)
    if path is None:
        return None
    base = read_json(Path(path)).get("base_model_name_or_path")
    if not base or not isinstance(base, str) or base == name:
        raise InvalidProblem(f"{path} names no base model; load that first, and then call its load_adapter")
    return base


def _open_folder(
    name: str, hub: dict[str, Any], options: dict[str, Any], is_stored: bool
) -> tuple[Any, Any, dict[str, Any]]:
    if Path(name).is_file():
        raise InvalidProblem(f"{name} is not a folder or a GGUF file; pass the folder that holds it")
    folder = Path(name, hub.get("subfolder", ""))
    is_local = folder.is_dir()
    path = folder / "config.json" if is_local else Path(cached_file(name, "config.json", **hub))
    for each in () if is_local else SETTINGS_FILES:  # They land beside config.json.
        cached_file(name, each, _raise_exceptions_for_missing_entries=False, **hub)
    settings, config = read_config_file(path), options.pop("config", None)
    remote = [each for each in Settings(path, settings).get("auto_map", dict, {}) if each.startswith("AutoModel")]
    if options.get("trust_remote_code") and remote:
        kind = getattr(transformers, max(remote, key=len))
        config = config or transformers.AutoConfig.from_pretrained(name, trust_remote_code=True, **hub)
    else:
        kind = model_class(settings, path)
    settings, config_class = (settings, kind.config_class) if config is None else (config.to_dict(), type(config))
    for section in (settings, Settings(path, settings).get("text_config", dict, {})):
        if section.pop("quantization_config", None) and not is_stored:  # transformers would look for its own kernels.
            raise InvalidProblem(f"{path} says that the model is already quantized; leave quantization_config out")
    return kind, *config_of(config_class, settings, options, path)


def _with_unusual_files(folder: Path, restoration: Restoration, options: dict[str, Any]) -> Restoration:
    """Read here what transformers would not find: weights under another name, or an index with no metadata."""
    if not folder.is_dir() or (any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("*.safetensors*"))):
        return restoration
    files, path = locate_tensors(folder), find_weights(folder)  # Their errors name the shard and the tensor.
    if path.name == "model.safetensors" or (path.name == f"model{INDEX_SUFFIX}" and "metadata" in read_json(path)):
        return restoration
    if (generation := folder / "generation_config.json").exists():
        options.setdefault("generation_config", transformers.GenerationConfig.from_dict(read_json(generation)))
    return restoration._replace(entries=open_checkpoint(files, read_settings(folder)), files=files)


def config_of(
    config_class: Any, settings: dict[str, Any], options: dict[str, Any], where: Any
) -> tuple[Any, dict[str, Any]]:
    """The config, changed by the options that name its fields; and the other options."""
    own = {key: options.pop(key) for key in ("quantization_config", "torch_dtype") if key in options}
    settings = {key: value for key, value in settings.items() if not (key.endswith("dtype") and value == "auto")}
    try:
        config, others = config_class.from_dict(copy.deepcopy(settings), return_unused_kwargs=True, **options)
    except Exception as error:  # Each model checks its own fields, and raises what it likes.
        raise InvalidProblem(f"{where} does not describe a {config_class.__name__} ({error})") from error
    return config, others | own
