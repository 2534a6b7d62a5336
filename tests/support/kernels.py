"""Compiling a product's kernels with no GPU, and reading what the compiler made."""

import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path

from anygemm import cuda
from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.operand import Operand, Parts
from anygemm.contract.preference import Preference
from anygemm.contract.program import Renamed, Shifted, Slots, lay_out
from anygemm.contract.scaling import formats_of, part_shape
from anygemm.cuda.runtime import nvrtc
from anygemm.cuda.runtime.compiler import compile_kernel
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.native import native


def dense_operands(d):
    """The strides of newly allocated arrays in the descriptor's orders. Parts lie as those of `a @ w.T` do."""

    def matrix(format, order, rows, columns, repeats=False):
        batch = (1,) if repeats else d.batch
        if order == "column":
            storage = Storage.dense(format, (*batch, columns, rows)).mT
        else:
            storage = Storage.dense(format, (*batch, rows, columns))
        return (
            storage._replace(shape=(*d.batch, rows, columns), strides=(0, *storage.strides[1:])) if repeats else storage
        )

    def scaled(storage, scaling):
        if scaling is None:
            return Operand(storage)
        shapes = {
            name: part_shape(name, storage.shape, scaling.block, scaling.group_axis) for name in formats_of(scaling)
        }
        return Operand(
            storage,
            scaling,
            Parts({name: Storage.dense(each, shapes[name]) for name, each in formats_of(scaling).items()}),
        )

    c, bias = d.epilogue.c_format, d.epilogue.bias_format
    others = {
        "out": matrix(d.out_format, d.out_layout.order, d.m, d.n, d.grouped),
        "c": c and matrix(c, "row", d.m, d.n, d.grouped),
        "bias": bias and matrix(bias, "row", 1, d.n),
        "offsets": Storage.dense(Format.int32, d.batch) if d.grouped else None,
    }
    b = scaled(matrix(d.b_format, d.b_layout.order, d.k, d.n).mT, d.b_scaling and d.b_scaling.mT).mT
    return {
        "a": scaled(matrix(d.a_format, d.a_layout.order, d.m, d.k, d.grouped), d.a_scaling),
        **dict.fromkeys(("b", "gate") if d.epilogue.gate else ("b",), b),
        **{name: Operand(storage) for name, storage in others.items() if storage},
    }


def run_at(binding, device, addresses, workspace=0, first=1, second=1):
    """Run some steps on raw addresses."""
    scratch = {name: workspace + offset for name, offset in lay_out(binding.scratch)[0].items()}
    slots = Slots.at(addresses | scratch)
    native.Runner([step.link(slots, device) for step in binding.steps]).run((), first, second, 0, 0)


def program_for(chip, m, n, k, a, b, preference=None, **options):
    """The program for K-major operands, unless the options say otherwise."""
    descriptor = GemmDescriptor(m, n, k, a, b, **{"b_layout": "column", **options})
    return cuda.select(descriptor, cuda.Target.named(chip), preference or Preference())


def launches_of(program):
    descriptor = program.kernel.task.descriptor if hasattr(program, "kernel") else program.accuracy.descriptor
    return [_unwrapped(step) for step in program.bind(dense_operands(descriptor)).steps]


def _unwrapped(step):
    return _unwrapped(step.step) if isinstance(step, Renamed | Shifted) else step


def compile_cleanly(source):
    """The cubin, after checking that nothing spilled and that ptxas dropped or serialised nothing."""
    cubin, log = compile_kernel(source)
    assert "C75" not in log, log
    # NVRTC 12 keeps a few addresses of sm_100's largest tile on the stack.
    most = 128 if source.architecture == "sm_100" and nvrtc.version().startswith("12.") else 0
    sizes = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log).groups()
    assert max(map(int, sizes)) <= most, log
    return cubin


def parameter_bytes(cubin):
    """The `sizeof` of the kernel's parameter, as the compiler recorded it."""
    record = re.search(
        r"EIATTR_KPARAM_INFO.*?\.byte\s+(0x\w+), (0x\w+), (0x\w+), (0x\w+)", disassemble(cubin, ()), re.DOTALL
    )
    return int.from_bytes(bytes(int(each, 16) for each in record.groups()), "little") >> 18


def disassemble(cubin, options=("-c",)):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    tool = next(file for file in files if file.name == "nvdisasm").locate()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.run([tool, *options, path], capture_output=True, text=True, check=True).stdout
