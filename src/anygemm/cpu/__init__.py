"""The CPU back end."""

from anygemm.cpu.converting import bind_conversion, bind_int8_quantizing
from anygemm.cpu.selection import select
from anygemm.cpu.settings import (
    borrow_threads,
    get_instruction_set,
    get_num_threads,
    instruction_sets,
    set_instruction_set,
    set_num_threads,
)

__all__ = [
    "bind_conversion",
    "bind_int8_quantizing",
    "borrow_threads",
    "get_instruction_set",
    "get_num_threads",
    "instruction_sets",
    "select",
    "set_instruction_set",
    "set_num_threads",
]
