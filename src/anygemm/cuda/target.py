"""What selection needs to know about a GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from anygemm.cuda.runtime import driver
from anygemm.errors import DeviceError, InvalidProblem, Unsupported

# One card for each compute capability: its name, its SMs, and the KiB of shared memory that a block may have.
CARDS = {
    80: ("A100", 108, 163),
    86: ("A10", 72, 99),
    89: ("L40S", 142, 99),
    90: ("H100", 132, 227),
    100: ("B200", 148, 227),
    120: ("RTX 5090", 170, 99),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """A GPU. `capability` picks the instructions, and `architecture` is what NVRTC compiles them for."""

    name: str
    capability: int
    architecture: str
    multiprocessors: int
    shared_bytes: int
    memory_bytes: int = 0
    device: int | None = None  # None for a chip that is only planned for.

    @classmethod
    def named(cls, chip: str) -> Target:
        """A typical card of a chip such as "sm_90"."""
        digits = chip.removeprefix("sm_").removesuffix("a")
        capability = int(digits) if digits.isdecimal() else None
        architecture = _architecture(chip, capability) if capability else ""
        if capability not in CARDS:
            raise InvalidProblem(f"unknown chip {chip!r}; use one of {', '.join(f'sm_{each}' for each in CARDS)}")
        name, multiprocessors, kibibytes = CARDS[capability]
        return cls(
            name=name,
            capability=capability,
            architecture=architecture,
            multiprocessors=multiprocessors,
            shared_bytes=1024 * kibibytes,
        )


@functools.cache
def target_of(device: int) -> Target:
    """The GPU with this index."""
    if not 0 <= device < driver.device_count():
        raise DeviceError(f"there is no cuda:{device}; this machine has {driver.device_count()} GPU(s)")
    name = driver.call("cuDeviceGetName", 128, driver.handle(device)).partition(b"\0")[0].decode()
    major, minor = (driver.attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return Target(
        name=name,
        capability=10 * major + minor,
        architecture=_architecture(name, 10 * major + minor),
        multiprocessors=driver.attribute(device, "MULTIPROCESSOR_COUNT"),
        shared_bytes=driver.attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        memory_bytes=int(driver.call("cuDeviceTotalMem", driver.handle(device))),
        device=device,
    )


def _architecture(name: str, capability: int) -> str:
    if capability < 80:
        raise Unsupported(f"{name} has compute capability {capability / 10}; anygemm needs Ampere (8.0) or newer")
    return "sm_90a" if capability == 90 else f"sm_{capability}"
