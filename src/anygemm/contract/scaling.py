"""How an operand's codes become values: `(code - zero) * scale * global_scale`."""

from dataclasses import dataclass
from typing import NamedTuple

from anygemm.contract.fields import whole_numbers
from anygemm.errors import InvalidProblem
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

WHOLE_AXIS = -1


@dataclass(frozen=True, slots=True, kw_only=True)
class Scaling:
    """The scales of one operand, without their data. A format is None where that array is absent.

    `block` is the rows and columns that share a scale and a zero point, in the operand's own axes (`[m, k]` or
    `[k, n]`), with -1 for a whole axis. With a `group_axis` (-1 or -2), an element's block along that axis is read
    from the group index, and `block` there only says how many blocks there are.
    """

    block: tuple[int, int] = (WHOLE_AXIS, WHOLE_AXIS)
    scale_format: Format | None = None
    zero_format: Format | None = None
    global_scale_format: Format | None = None
    group_index_format: Format | None = None
    group_axis: int | None = None

    def __post_init__(self) -> None:
        for name in ("scale_format", "zero_format", "global_scale_format", "group_index_format"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, Format(getattr(self, name)))
        object.__setattr__(self, "block", whole_numbers("block", self.block))
        if len(self.block) != 2 or not all(size > 0 or size == -1 for size in self.block):
            raise InvalidProblem(f"block is {self.block!r}; use two sizes, each positive or -1 for the whole axis")
        if self.group_axis not in ((-1, -2) if self.group_index_format else (None,)):
            raise InvalidProblem(f"group_axis is {self.group_axis!r}; it is -1 or -2 with a group index, else None")

    @property
    def mT(self) -> "Scaling":
        """The scaling of the transposed operand."""
        return Scaling(
            block=(self.block[1], self.block[0]),
            scale_format=self.scale_format,
            zero_format=self.zero_format,
            global_scale_format=self.global_scale_format,
            group_index_format=self.group_index_format,
            group_axis=self.group_axis and -3 - self.group_axis,
        )

    def blocks(self, rows: int, columns: int) -> tuple[int, int]:
        """The last two sizes of `scale` and `zero` for a matrix of this size."""
        down, across = (
            1 if size == WHOLE_AXIS else -(-extent // size)
            for size, extent in zip(self.block, (rows, columns), strict=True)
        )
        return down, across


class Scales(NamedTuple):
    """The strides of one operand's scale arrays. Their formats have 8 bits or more, and their elements are aligned.

    `scale`, `zero` and `global_scale` have all the operand's batch axes, with stride 0 where they repeat.
    """

    scale: Storage | None = None  # [*batch, *scaling.blocks(rows, columns)]
    zero: Storage | None = None  # The same shape.
    global_scale: Storage | None = None  # [*batch, 1, 1]
    group_index: Storage | None = None  # [length of the group axis]; a GPU clamps entries that are out of range.

    @property
    def mT(self) -> "Scales":
        """The scales of the transposed operand."""
        return self._replace(scale=self.scale and self.scale.mT, zero=self.zero and self.zero.mT)


NO_SCALES = (Scales(), Scales())
