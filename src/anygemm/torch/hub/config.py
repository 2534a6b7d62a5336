"""`Config`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from anygemm.checkpoints.entry import Entry
from anygemm.checkpoints.loading import OWN_METHOD
from anygemm.errors import Unsupported
from anygemm.files.stored import StoredFile
from anygemm.torch.options import Rounding, read_batches, read_rounding

_GROUPS = (1, 32)


class Restoration(NamedTuple):
    """How to read a checkpoint that is already quantized."""

    activations: str | None = None
    checks_shapes: bool = False
    entries: Mapping[str, Entry] | None = None  # If transformers is not to read the files itself.
    files: Mapping[str, StoredFile] | None = None
    conversions: list[Any] | None = None  # If not the model's usual ones.


@register_quantization_config(OWN_METHOD)
class Config(QuantizationConfigMixin):
    """A `quantization_config` for transformers' `from_pretrained`, which then quantizes each weight as it is loaded.

    The arguments are those of `quantize_`, with other defaults: int4 takes 4.5 bits, and its scales are searched for.
    """

    _restoration: Restoration | None = None
    _is_blank = False  # The weights were rounded elsewhere, so its options say nothing of them.

    def __init__(
        self,
        weights: Any = "int4",
        block: Sequence[int] | None = _GROUPS,
        activations: Any = None,
        *,
        method: str = "search",
        zero_point: bool = False,
        scale_format: Any = "auto",
        skip: str | Iterable[str] = (),
        calibration: Iterable[Any] | None = None,
        embeddings: Any = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in Rounding._fields}
        self.quant_method = OWN_METHOD
        self.__dict__.update(read_rounding(_GROUPS, **given)._asdict())
        self.calibration = read_batches(calibration)

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """The config that a folder's config.json holds."""
        options = {name: value for name, value in config_dict.items() if name != "quant_method"}
        if unknown := options.keys() - inspect.signature(cls).parameters.keys():
            raise Unsupported(
                f"config.json: 'quantization_config' has the unknown key {min(unknown)!r}; upgrade anygemm"
            )
        result = super().from_dict(options, return_unused_kwargs, **kwargs)
        (result[0] if return_unused_kwargs else result)._is_blank = not options
        return result

    def to_dict(self) -> dict[str, Any]:
        """All but the calibration data."""
        values = {name: getattr(self, name) for name in ("quant_method", *Rounding._fields * (not self._is_blank))}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.to_dict() == other.to_dict()

    def __deepcopy__(self, memo: Any) -> Config:
        return copy.copy(self)  # transformers copies it often, and the batches are never changed.

    def _rounding(self) -> Rounding:
        return read_rounding(_GROUPS, **{name: getattr(self, name) for name in Rounding._fields})
