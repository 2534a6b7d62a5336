"""The files of a model folder: its JSON settings and its shards."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from anygemm.errors import InvalidProblem
from anygemm.files.container import reading
from anygemm.files.paths import kind_of
from anygemm.files.stored import StoredFile

INDEX_SUFFIX = ".safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    with reading(path):
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InvalidProblem(f"it is not valid JSON ({error})") from error
        if not isinstance(content, dict):
            raise InvalidProblem(f"it holds a {type(content).__name__}, not a JSON object")
    return content


def check_folder(folder: Path) -> None:
    """Refuse a file, or the name of a model on a hub."""
    if (kind := kind_of(folder)) != "folder":
        remedy = "pass the folder that holds it" if kind else "download the model first, and pass its folder"
        raise InvalidProblem(f"{folder} is not a folder; {remedy}")


def locate_tensors(folder: Path) -> dict[str, StoredFile]:
    """The file that holds each tensor. Every shard is validated, and no tensor is read."""
    path = find_weights(folder)
    return _follow_index(path) if path.name.endswith(INDEX_SUFFIX) else tensors_in([path])


def tensors_in(paths: Iterable[Path]) -> dict[str, StoredFile]:
    """The same for the shards that are given."""
    return {name: file for file in map(StoredFile, paths) for name in file.names}


def find_weights(folder: Path) -> Path:
    """The one file of weights, or the index. As in transformers, a `model.safetensors` goes before any index."""
    check_folder(folder)
    # A folder may hold the same weights twice, under another program's name as well.
    for pattern in ("model.safetensors", f"model{INDEX_SUFFIX}", f"*{INDEX_SUFFIX}", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise InvalidProblem(
                f"{folder} holds {found[0].name} and {found[1].name}, but no model{INDEX_SUFFIX}; restore that "
                "index, or keep one model in the folder"
            )
        if found and (shard := re.search(r"-(\d+)-of-(\d+)\.safetensors$", found[0].name)) and int(shard[2]) > 1:
            raise InvalidProblem(
                f"{found[0]} is one shard of {int(shard[2])}, and the others and model{INDEX_SUFFIX} are missing; "
                "download the whole model"
            )
        if found:
            return found[0]
    raise InvalidProblem(f"{folder} holds no .safetensors file; convert .bin and .pt files, which are never unpickled")


def _follow_index(index: Path) -> dict[str, StoredFile]:
    shard_names = read_json(index).get("weight_map")
    if not isinstance(shard_names, dict):
        raise InvalidProblem(f"{index} has no 'weight_map' from tensors to shards; download it again")
    shards: dict[str, StoredFile] = {}
    for name, shard in shard_names.items():
        # The name is checked and not where it leads, since the Hugging Face cache links every file to elsewhere.
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise InvalidProblem(f"{index} puts {name!r} in {shard!r}, which is not a .safetensors file of that folder")
        if shard not in shards:
            with reading(index):
                kind = kind_of(index.parent / shard)
            if kind != "file":
                raise InvalidProblem(f"{index.parent / shard} is missing, and {index.name} puts {name!r} there")
            shards[shard] = StoredFile(index.parent / shard)
        if name not in shards[shard].names:
            raise InvalidProblem(f"{shards[shard].path} has no tensor {name!r}, which {index.name} puts there")
    unlisted = {name: file for file in shards.values() for name in file.names}
    return unlisted | {name: shards[shard] for name, shard in shard_names.items()}
