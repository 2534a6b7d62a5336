"""Each packed parameter block has the size of its kernel's struct. No GPU."""

from pathlib import Path

import pytest
from support.kernels import dense_operands, launches_of, parameter_bytes, program_for
from support.quantizing import both_ways_launches

import anygemm as ag
from anygemm import cuda
from anygemm.contract.metrics import HAMMING, L2
from anygemm.contract.search import GatherDescriptor, MarkDescriptor, MergeDescriptor, SearchDescriptor
from anygemm.cuda import routing, search
from anygemm.cuda.runtime.compiler import machine_code
from anygemm.formats.quantizing import RECIPES
from anygemm.formats.storage import Storage
from anygemm.ops import gpu
from anygemm.ops.descriptor import OpOptions, describe_op
from anygemm.ops.table import OPERATIONS
from anygemm.tensors.quantization import outputs_of

pytest.importorskip("cuda.bindings")

HOPPER = cuda.Target.named("sm_90")
INT4 = {"b_scaling": ag.Scaling(block=(128, 1), scale_format="float32")}
GATED = {"epilogue": ag.Epilogue(gate=True)}


def every_kind_of_launch():
    for batch in ((), (2, 3)):
        for pipeline, m, a, b, options in [
            ("wgmma", 64, "bf16", "int8", {"out_format": "int4"}),
            ("wgmma", 256, "bf16", "bf16", GATED),
            ("mma_sync", 64, "bf16", "bf16", {}),
            ("mma_sync", 64, "bf16", "int4", INT4 | GATED),
            ("skinny", 4, "bf16", "bf16", {}),
            ("skinny", 4, "bf16", "int4", INT4),
            ("skinny", 4, "f32", "int4", INT4),
            ("direct", 4, "f32", "f32", {}),
            ("weight_only", 64, "bf16", "int4", INT4),
            ("weight_only", 64, "bf16", "int4", INT4 | GATED),
        ]:
            preference = ag.Preference(pipeline=pipeline)
            yield from launches_of(program_for("sm_90", m, 8192, 2048, a, b, preference, batch=batch, **options))
        yield from launches_of(
            program_for("sm_90", 9, 9, 99, "f32", "f32", ag.Preference(reproducible=True), batch=batch)
        )
        arrays = {
            "source": Storage.dense(ag.Format.float32, (*batch, 8, 64)),
            **outputs_of(RECIPES["mxfp4"], (*batch, 8, 64)),
        }
        yield from cuda.quantize(RECIPES["mxfp4"], arrays, 16, "sm_90a").steps
    yield from both_ways_launches(RECIPES["mxfp4"], "sm_90a")
    for pipeline in ("wgmma", "mma_sync"):
        product = ag.GemmDescriptor(8, 5000, 256, "bin", "bin", b_layout="column")
        descriptor = SearchDescriptor(product=product, metric=HAMMING, k=5)
        yield from launches_of(search.select(descriptor, HOPPER, ag.Preference(pipeline=pipeline)))
    product = ag.GemmDescriptor(4096, 5000, 256, "float32", "float32", b_layout="column")
    for k in (1, 5):
        program = search.select(SearchDescriptor(product=product, metric=L2, k=k), HOPPER, ag.Preference())
        yield from program.bind(dense_operands(product)).steps
    yield from search.gather(
        GatherDescriptor(count=3, row_bytes=8, source_stride=8, destination_stride=8), HOPPER
    ).steps
    marking = MarkDescriptor(count=3, stride=8, format=ag.Format.int64, size=9, is_numbered=True)
    yield from search.mark(marking, HOPPER).steps
    yield from routing.sort_choices(Storage.dense(ag.Format.int64, (9, 2)), 8, HOPPER).steps
    yield from routing.mix_rows(Storage.dense(ag.Format.bfloat16, (9, 64)), 0, 9, None, HOPPER).steps
    yield from search.count_rows(Storage.dense(ag.Format.bin, (9, 77)), HOPPER).steps
    yield from search.merge(
        MergeDescriptor(m=3, widths=(4, 5), k=5, metric=HAMMING, score_format=ag.Format.int32), HOPPER
    ).steps
    matrix, vector = (Storage.dense(ag.Format.int32, shape) for shape in ((4, 8), (4,)))
    for name, inputs in [
        ("bitwise_and", {"a": matrix, "b": matrix.mT._replace(shape=(4, 8))}),
        ("cumsum", {"x": matrix}),
        ("scatter_add", {"target": matrix, "index": vector, "values": matrix}),
    ]:
        op = describe_op(OPERATIONS[name], inputs, None, OpOptions(axis=0))
        yield from gpu.select(op, (16,) * 4, "sm_90a").launches


LAUNCHES = {}
for each in every_kind_of_launch():
    LAUNCHES.setdefault(f"{each.source.file} of {each.parameter_bytes}", each)


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_block_is_as_long_as_the_struct(name):
    assert LAUNCHES[name].parameter_bytes == parameter_bytes(machine_code(LAUNCHES[name].source))


def test_no_kernel_is_left_out():
    folder = Path(cuda.__file__).with_name("kernels")
    kernels = {path.relative_to(folder).as_posix() for path in folder.glob("*/*") if "KERNEL_NAME" in path.read_text()}
    assert {launch.source.file for launch in LAUNCHES.values()} == kernels
