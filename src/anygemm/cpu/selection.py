"""The back end's entry point."""

from __future__ import annotations

import contextlib
from typing import Any

from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.gating import GatedProgram
from anygemm.contract.panels import PanelledProgram
from anygemm.contract.preference import Preference
from anygemm.contract.program import Program
from anygemm.contract.residues import needs_residues
from anygemm.cpu.program import CpuProgram
from anygemm.cpu.settings import get_instruction_set
from anygemm.cpu.wide import WANTED_BYTES, CpuWideProgram, planes_are_faster
from anygemm.errors import Unsupported


def select(descriptor: GemmDescriptor, preference: Preference) -> Program[Any]:
    """The program for a product on the current instruction set. It runs nothing."""
    check_preference(preference)
    if descriptor.epilogue.gate:
        return GatedProgram(descriptor, lambda each: select(each, preference))
    instruction_set, limit = get_instruction_set(), preference.max_workspace_bytes
    by_residues = needs_residues(descriptor, preference)
    if by_residues or planes_are_faster(descriptor, instruction_set):
        with contextlib.suppress(*[] if by_residues else [Unsupported]):
            return PanelledProgram(descriptor, lambda each: CpuWideProgram(each, instruction_set), WANTED_BYTES, limit)
    return CpuProgram(descriptor, instruction_set, preference.batch_invariant)


def check_preference(preference: Preference) -> None:
    """Refuse what only a GPU can meet."""
    for name in ("pipeline", "partition", "load_flows"):
        if (value := getattr(preference, name)) is not None:
            raise Unsupported(f"the preference {name}={value!r} applies to GPU kernels; leave it out on the CPU")
