"""Compiling a product's kernels with no GPU, and reading what the compiler made."""

import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path

from anygemm import cuda
from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.preference import Preference
from anygemm.contract.program import Geometry
from anygemm.contract.scaling import Scales, Scaling
from anygemm.cuda.runtime.compiler import compile_kernel
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format


def dense_geometry(d):
    """The strides of newly allocated arrays in the descriptor's orders."""

    def matrix(format, order, rows, columns, repeats=False):
        batch = (1,) if repeats else d.batch
        if order == "column":
            storage = Storage.dense(format, (*batch, columns, rows)).mT
        else:
            storage = Storage.dense(format, (*batch, rows, columns))
        return (
            storage._replace(shape=(*d.batch, rows, columns), strides=(0, *storage.strides[1:])) if repeats else storage
        )

    c, bias = d.epilogue.c_format, d.epilogue.bias_format
    return Geometry(
        matrix(d.a_format, d.a_layout.order, d.m, d.k, d.grouped),
        matrix(d.b_format, d.b_layout.order, d.k, d.n),
        matrix(d.out_format, d.out_layout.order, d.m, d.n, d.grouped),
        c and matrix(c, "row", d.m, d.n, d.grouped),
        bias and matrix(bias, "row", 1, d.n),
        Storage.dense(Format.int32, d.batch) if d.grouped else None,
    )


def dense_scales(d):
    """The same for both operands' scales, which lie as those of `a @ w.T` do."""

    def scales(scaling, rows):
        shapes = [(*d.batch, *scaling.blocks(rows, d.k))] * 2 + [(*d.batch, 1, 1), (d.k,)]
        formats = scaling.scale_format, scaling.zero_format, scaling.global_scale_format, scaling.group_index_format
        return Scales(*(format and Storage.dense(format, shape) for format, shape in zip(formats, shapes, strict=True)))

    return scales(d.a_scaling or Scaling(), d.m), scales((d.b_scaling or Scaling()).mT, d.n).mT


def program_for(chip, m, n, k, a, b, preference=None, **options):
    """The program for K-major operands, unless the options say otherwise."""
    descriptor = GemmDescriptor(m, n, k, a, b, **{"b_layout": "column", **options})
    return cuda.select(descriptor, cuda.Target.named(chip), preference or Preference())


def launches_of(program):
    descriptor = program.kernel.task.descriptor
    return program.launches(dense_geometry(descriptor), dense_scales(descriptor))


def compile_cleanly(source):
    """The cubin, after checking that nothing spilled and that ptxas dropped or serialised nothing."""
    cubin, log = compile_kernel(source)
    assert "C75" not in log, log
    assert re.search(r"\b0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", log), log
    return cubin


def disassemble(cubin):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    tool = next(file for file in files if file.name == "nvdisasm").locate()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.run([tool, "-c", path], capture_output=True, text=True, check=True).stdout
