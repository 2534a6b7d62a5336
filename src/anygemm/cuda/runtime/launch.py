"""Kernel launches, prepared so that a repeated one costs a look-up and one driver call."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.cuda.runtime import compiler, driver
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.errors import Unsupported

_MAP_BYTES = 128
_MOST_BLOCKS = 2**31 - 1

# A kernel stays loaded, because a captured graph may point to it. New shapes and addresses add none.
_functions: dict[tuple[KernelSource, int], Any] = {}


class Address(NamedTuple):
    """A place relative to one of the pointers that come with each run."""

    pointer: int
    offset: int = 0


class Scalar(NamedTuple):
    """One of the numbers that come with each run, passed as two doubles."""

    number: int


class TensorMap(NamedTuple):
    """Bytes in three dimensions, innermost first, as TMA sees them. A box's rows are swizzled over their width."""

    address: Address
    sizes: tuple[int, int, int]
    strides: tuple[int, int]
    box: tuple[int, int]


Field = int | Address | Scalar


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel whose one parameter is its tensor maps (None leaves one blank) and then its 64-bit fields."""

    source: KernelSource
    blocks: int
    threads: tuple[int, int]
    fields: Sequence[Field]
    maps: Sequence[TensorMap | None] = ()
    shared_bytes: int = 0


class Launcher:
    """Runs a sequence of launches on one device."""

    def __init__(self, device: int, launches: Sequence[Launch]) -> None:
        self._device = device
        self._context = int(driver.primary_context(device))
        self._get_context, self._launch = driver.api().cuCtxGetCurrent, driver.api().cuLaunchKernelEx
        missing = [launch.source for launch in launches if (launch.source, device) not in _functions]
        for source, code in compiler.machine_codes(missing).items():
            _functions[source, device] = _load(code, source.name, device)
        self.templates = [_Template(device, launch) for launch in launches]

    def __call__(self, pointers: tuple[int, ...], first: complex, second: complex, stream: int) -> None:
        status, context = self._get_context()
        if status:
            raise driver.failure("cuCtxGetCurrent", status)
        if int(context) != self._context:
            with driver.current(self._device):
                return self(pointers, first, second, stream)
        # 0.0 and -0.0 are equal as keys, but not as factors.
        zero_sign = first == 0 and repr(first)
        for config, function, arguments, _ in _filled(self, pointers, first, second, stream, zero_sign):
            (status,) = self._launch(config, function, arguments, 0)
            if status:
                raise driver.failure("cuLaunchKernelEx", status)


@functools.lru_cache(maxsize=4096)
def _filled(
    launcher: Launcher, pointers: tuple[int, ...], first: complex, second: complex, stream: int, _: object
) -> list[tuple[Any, Any, int, object]]:
    """Allocators hand out the same addresses again and again, so most runs find their parameters ready."""
    return [template.fill(pointers, (first, second), stream) for template in launcher.templates]


class _Template:
    """A launch with everything packed but its pointers, scalars and stream."""

    def __init__(self, device: int, launch: Launch) -> None:
        if launch.blocks > _MOST_BLOCKS:
            raise Unsupported(
                f"the problem needs {launch.blocks:,} blocks, more than one launch has; cut it into parts"
            )
        self._launch = launch
        self._function = _functions[launch.source, device]
        self._attributes = _launch_attributes(device)
        self._maps = [
            (_MAP_BYTES * i, each.address, _map_arguments(each)) for i, each in enumerate(launch.maps) if each
        ]
        self._addresses: list[tuple[int, Address]] = []
        self._scalars: list[tuple[int, Scalar]] = []
        packed = bytearray(_MAP_BYTES * len(launch.maps))
        for field in launch.fields:
            if isinstance(field, Address):
                self._addresses.append((len(packed), field))
                packed += bytes(8)
            elif isinstance(field, Scalar):
                self._scalars.append((len(packed), field))
                packed += bytes(16)
            else:
                packed += struct.pack("q", field)
        # The driver reads the parameter's padding too. After that comes the list of arguments, which has one entry.
        self._list_offset = -(-len(packed) // 64) * 64
        self._packed = bytes(packed.ljust(self._list_offset + 8, b"\0"))
        self._buffer_type = ctypes.c_char * len(self._packed)

    def fill(
        self, pointers: tuple[int, ...], scalars: tuple[complex, ...], stream: int
    ) -> tuple[Any, Any, int, object]:
        """The arguments of `cuLaunchKernelEx`, and the buffer that they point into."""
        api, launch = driver.api(), self._launch
        buffer = self._buffer_type.from_buffer_copy(self._packed)
        start = ctypes.addressof(buffer)
        struct.pack_into("Q", buffer, self._list_offset, start)
        for place, (pointer, offset) in self._addresses:
            struct.pack_into("Q", buffer, place, pointers[pointer] + offset)
        for place, (number,) in self._scalars:
            struct.pack_into("dd", buffer, place, scalars[number].real, scalars[number].imag)
        for place, (pointer, offset), (data_type, rest) in self._maps:
            status, encoded = api.cuTensorMapEncodeTiled(data_type, 3, pointers[pointer] + offset, *rest)
            if status:
                raise driver.failure("cuTensorMapEncodeTiled", status)
            ctypes.memmove(start + place, encoded.getPtr(), _MAP_BYTES)

        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = *launch.threads, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, api.CUstream(stream)
        if self._attributes:
            config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        return config, self._function, start + self._list_offset, buffer


def _map_arguments(tensor_map: TensorMap) -> tuple[Any, tuple[Any, ...]]:
    api = driver.api()
    # Fetching two lines at once helps only where rows start on a line.
    promotion = 128 if tensor_map.strides[0] % 128 else 256
    return api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8, (
        [api.cuuint64_t(size) for size in tensor_map.sizes],
        [api.cuuint64_t(stride) for stride in tensor_map.strides],
        [api.cuuint32_t(size) for size in (*tensor_map.box, 1)],
        [api.cuuint32_t(1)] * 3,
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor_map.box[0]}B"),
        getattr(api.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}B"),
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@functools.cache
def _launch_attributes(device: int) -> list[Any]:
    """From Hopper on, a kernel may start early: each one calls `await_earlier_kernels` before it touches memory."""
    if driver.attribute(device, "COMPUTE_CAPABILITY_MAJOR") < 9:
        return []
    attribute = driver.api().CUlaunchAttribute()
    attribute.id = driver.api().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return [attribute]


def _load(code: bytes, name: str, device: int) -> Any:
    with driver.current(device):
        function = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", code), name.encode())
        attributes = driver.api().CUfunction_attribute
        fixed = driver.call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        most = driver.attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - fixed
        driver.call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
    return function
