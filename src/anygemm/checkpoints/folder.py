"""The files of a model folder: its JSON settings and its shards."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from anygemm.errors import InvalidProblem
from anygemm.files.container import reading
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
    if not folder.is_dir():
        remedy = "pass the folder that holds it" if folder.exists() else "download the model first, and pass its folder"
        raise InvalidProblem(f"{folder} is not a folder; {remedy}")


def locate_tensors(folder: Path) -> dict[str, StoredFile]:
    """The file that holds each tensor. Every shard is validated, and no tensor is read."""
    check_folder(folder)
    for stem in ("model", "*"):  # A folder may hold the same weights twice, under another program's name as well.
        found = sorted(folder.glob(stem + INDEX_SUFFIX)) or sorted(folder.glob(f"{stem}.safetensors"))
        if len(found) > 1:
            raise InvalidProblem(
                f"{folder} holds {found[0].name} and {found[1].name}, but no model{INDEX_SUFFIX}; restore that "
                "index, or keep one model in the folder"
            )
        if found and found[0].name.endswith(INDEX_SUFFIX):
            return _follow_index(found[0])
        if found:
            file = StoredFile(found[0])
            return dict.fromkeys(file.names, file)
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
            if not (index.parent / shard).is_file():
                raise InvalidProblem(f"{index.parent / shard} is missing, and {index.name} puts {name!r} there")
            shards[shard] = StoredFile(index.parent / shard)
        if name not in shards[shard].names:
            raise InvalidProblem(f"{shards[shard].path} has no tensor {name!r}, which {index.name} puts there")
    return {name: shards[shard] for name, shard in shard_names.items()}
