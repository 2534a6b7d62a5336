"""Passing a checkpoint's entries through transformers' renamings and converters."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from anygemm.checkpoints.entry import Entry
from anygemm.errors import Error, InvalidProblem
from anygemm.files.stored import StoredFile
from anygemm.torch.receiving import Receiver, read_tensor

# In the metadata of files that hold the model's own names, which transformers otherwise turns back into the original's.
OWN_NAMES = {"anygemm.names": "model"}
SPARE = "anygemm_spare"  # The name of every stored tensor that transformers need not read.


class Unread:
    """An entry, where transformers expects a slice of a file."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def __getitem__(self, everything: Any) -> Any:
        return read_tensor(self._entry)


class Deliver(core.ConversionOps):
    """The last step of a conversion. transformers would turn an error into a line of its report, so it is kept."""

    def __init__(self, take: Callable[..., Any], errors: list[Error]) -> None:
        self._take, self._errors = take, errors

    def convert(self, input_dict: Mapping[str, Any], source_patterns: list[str], **kwargs: Any) -> dict[str, Any]:
        results = {}
        for name, value in input_dict.items():
            try:
                result = self._take(name, value[0] if isinstance(value, list) else value, source_patterns[0])
            except Error as error:
                self._errors.append(error)
                result = None
            if result is None:
                kwargs["missing_keys"].discard(name)
            else:
                results[name] = result
        return results


def renamer(model: Any, names: Any, conversions: Iterable[Any]) -> Callable[[str], list[str]]:
    """Gives the model's tensors that a stored one becomes, or becomes a part of. `names` is the model's state."""
    renamings = [each for each in conversions if isinstance(each, core.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, core.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def rename(stored: str) -> list[str]:
        name, pattern = core.rename_source_key(stored, renamings, converters, model.base_model_prefix, names)
        if name not in names and stored in names:
            return [stored]
        if pattern is None:
            return [name]
        targets = by_pattern[pattern].target_patterns
        if "*" in targets[0]:  # It is split into as many as the model has.
            every = re.compile(re.escape(name).replace(r"\*", r"\d+"))
            return [each for each in names if every.fullmatch(each)] or [name]
        return [name.replace(targets[0], each) for each in targets]

    return rename


def fitting_conversions(model: Any, files: Mapping[str, StoredFile], receiver: Receiver, usual: list[Any]) -> list[Any]:
    """None are wanted for files that hold the model's own names, unless transformers has changed those since."""
    if not all(OWN_NAMES.items() <= file.metadata.items() for file in files.values()):
        return usual

    def placed(conversions: list[Any]) -> int:
        rename = renamer(model, receiver.targets, conversions)
        return sum(rename(name)[0] in receiver.targets for name in files)

    return usual if placed(usual) > placed([]) else []


def with_entries(
    conversions: list[Any], stand_ins: Mapping[str, Entry], names: Mapping[str, str], where: Any
) -> list[Any]:
    """Conversions for transformers' own reading of the files.

    It reads one key of each quantized weight, a stand-in, which shows where the weight goes, in which type and to which
    device. `names` gives each stand-in its weight's name, and other parts `SPARE`.
    """

    class Naming(core.WeightRenaming):
        __slots__ = ()

        def rename_source_key(self, source_key: str) -> tuple[str, None]:
            return names.get(source_key, source_key), None

    class Opening(core.WeightConverter):
        __slots__ = ()

        def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
            read = (lambda: read_tensor(stand_ins[source_key], future())) if source_key in stand_ins else future
            super().add_tensor(target_key, source_key, source_pattern, read)

        def convert(self, layer_name: str, **kwargs: Any) -> Any:
            try:
                return super().convert(layer_name, **kwargs)
            except core.SkipParameters:
                raise _misfit(where, layer_name, kwargs["loading_info"]) from None

    for each in conversions:
        if type(each) is core.WeightConverter:
            each.__class__ = Opening
    return [Naming(SPARE, SPARE), *conversions]


def convert(
    model: Any, files: Mapping[str, StoredFile], entries: Mapping[str, Entry], receiver: Receiver, where: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """For `load_`: what the receiver makes of each tensor, and the types of those that transformers keeps wide."""
    conversions = fitting_conversions(model, files, receiver, get_model_conversion_mapping(model))
    spare = set(receiver.match(renamer(model, receiver.targets, conversions)))
    receiver.check_complete(where, receiver.targets)
    values, errors = {}, list[Error]()

    def take(name: str, value: Any, source: str) -> None:
        values[name] = receiver.receive(name, value)

    taker = SimpleNamespace(
        pre_quantized=False, param_needs_quantization=lambda *_: True, get_quantize_ops=lambda: Deliver(take, errors)
    )
    state = {name: Unread(entry) for name, entry in entries.items() if name not in spare}
    before, plan = getattr(model, "_weight_conversions", None), model._get_dtype_plan(model.dtype)
    try:
        config = LoadStateDictConfig(hf_quantizer=taker, weight_mapping=conversions, dtype_plan=plan)
        report, _ = core.convert_and_load_state_dict_in_model(model, state, config)
    finally:
        model._weight_conversions = before
    if errors or report.conversion_errors:
        raise errors[0] if errors else _misfit(where, min(report.conversion_errors), report)
    patterns = [each.replace("*", ".*") for each in plan]
    return values, {name: torch.float32 for name in receiver.targets if any(re.search(each, name) for each in patterns)}


def _misfit(where: Any, name: str, report: Any) -> InvalidProblem:
    cause = report.conversion_errors[name].splitlines()[-2]
    return InvalidProblem(f"{where}: the stored parts of {name!r} cannot be joined: {cause}")
