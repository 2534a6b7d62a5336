"""Each route compiles to the tensor-core opcode that it names, with no spills and nothing serialised. No GPU."""

import itertools
import os
import re

import pytest
from support.kernels import compile_cleanly, dense_operands, disassemble, launches_of, program_for

from anygemm import Epilogue, Format, GemmDescriptor, InputLoadFlow, PlaneFlowPartition, Preference
from anygemm.contract.scaling import Scaling
from anygemm.cuda import Target, bind_jointly, routing
from anygemm.cuda.constants import config_header
from anygemm.cuda.program import CudaProgram
from anygemm.cuda.runtime import nvrtc
from anygemm.cuda.runtime.compiler import KernelSource, compile_kernel
from anygemm.cuda.runtime.driver import cuda_release
from anygemm.cuda.selection import candidates

pytest.importorskip("cuda.bindings")

LARGE = 4096, 4096, 4096
GROUPS_OF_128 = Scaling(block=(128, 1), scale_format="float32")
MX = Scaling(block=(32, 1), scale_format="e8m0")
PARTITIONS = [
    PlaneFlowPartition.main_flow_only(),
    PlaneFlowPartition.load_only_first(4),
    PlaneFlowPartition.load_only_last(8),
]


def test_the_compiler_is_the_one_that_was_asked_for():
    """`make cuda12` names 12.8."""
    assert nvrtc.version().startswith(os.environ.get("EXPECTED_NVRTC", str(cuda_release())))


def assert_no_spills_between(opcode, cubin):
    code = disassemble(cubin)
    assert not re.search("LDL|STL", code[code.index(opcode) : code.rindex(opcode)])


def assert_compiles_to(program, opcode):
    """Every pass is clean, and the main kernel has the opcode. Returns that kernel's machine code."""
    cubins = {launch.source.file: compile_cleanly(launch.source) for launch in launches_of(program)}
    (main,) = (cubin for file, cubin in cubins.items() if file.partition("/")[2].startswith(program.kernel.pipeline))
    code = disassemble(main)
    assert re.search(rf"\b{opcode}", code), f"{program.sku} has only {set(re.findall(r'[A-Z]*MMA[.A-Z0-9x]*', code))}"
    return code


@pytest.mark.parametrize(
    ("a", "b", "options", "opcode"),
    [
        ("bin", "bin", {}, r"BGMMA\.64x256x256\.AND\.POPC"),
        ("bin", "bin", {"bit_op": "and"}, r"BGMMA\.64x256x256\.AND\.POPC"),
        ("bin", "bin", {"bit_op": "sign"}, r"BGMMA\.64x256x256\.AND\.POPC"),
        ("int8", "int8", {}, r"IGMMA\.64x256x32\.S8\.S8"),
        ("uint8", "int8", {"b_layout": "row"}, r"IGMMA\.64x256x32\.U8\.S8"),
        ("int4", "uint2", {"out_format": "int4"}, r"IGMMA\.64x256x32\.S8\.S8"),
        ("e2m1", "e2m3", {}, r"IGMMA\.64x256x32\.S8\.S8"),
        ("e4m3", "e5m2", {"out_format": "e4m3"}, r"QGMMA\.64x128x32\.F32\.E4M3\.E5M2"),
        ("e3m2", "e4m3", {"preference": Preference(fast_accumulate=True)}, r"QGMMA\.64x256x32\.F32\.E4M3\.E4M3"),
        ("float16", "float16", {"a_layout": "column", "b_layout": "row"}, r"HGMMA\.64x256x16\.F32 "),
        ("bfloat16", "bfloat16", {"batch": (8,), "grouped": True}, r"HGMMA\.64x256x16\.F32\.BF16"),
        ("tf32", "tf32", {}, r"HGMMA\.64x256x8\.F32\.TF32"),
        ("e2m1", "e2m1", {"a_scaling": MX.mT, "b_scaling": MX}, r"HGMMA\.64x256x16\.F32\.BF16"),
    ],
)
def test_hopper_routes(a, b, options, opcode):
    assert "UTMALDG" in assert_compiles_to(program_for("sm_90", *LARGE, a, b, **options), opcode)


@pytest.mark.parametrize("out_format", ["int8", "uint8", "e5m2", "float16", "bfloat16", "float32"])
def test_the_fused_epilogue(out_format):
    epilogue = Epilogue(alpha=True, c_format="float16", bias_format="int32", activation="relu")
    program = program_for("sm_90", *LARGE, "int8", "int8", epilogue=epilogue, out_format=out_format)
    code = assert_compiles_to(program, "IGMMA")
    assert program.sku.passes == ()
    assert "UTMASTG" in code
    assert "FFMA" not in code  # Each step is rounded by itself.


@pytest.mark.parametrize("partition", PARTITIONS, ids=repr)
@pytest.mark.parametrize(("chip", "pipeline", "opcode"), [("sm_90", "wgmma", "HGMMA"), ("sm_86", "mma_sync", "HMMA")])
def test_every_partition(chip, pipeline, opcode, partition):
    flows = None if partition == PARTITIONS[0] else (InputLoadFlow.MAIN_ONLY, InputLoadFlow.LOAD_ONLY)
    preference = Preference(pipeline=pipeline, partition=partition, load_flows=flows)
    assert_compiles_to(program_for(chip, *LARGE, "bfloat16", "bfloat16", preference), opcode)


@pytest.mark.parametrize(
    ("chip", "name"),
    [("sm_90", "float32"), ("sm_90", "complex128"), ("sm_90", "int16"), ("sm_86", "float64"), ("sm_120", "int64")],
)
def test_wide_products_through_planes(chip, name):
    program = program_for(chip, *LARGE, name, name, Preference(reproducible=True))
    code = {each.file: disassemble(compile_cleanly(each)) for each in {each.source for each in launches_of(program)}}
    assert re.search("IG?MMA", code["gemm/wgmma.cuh" if chip == "sm_90" else "gemm/mma_sync.cuh"])
    # Other chips' float64 tensor cores have not been seen to round as the CPU does.
    assert ("DMMA" in code.get("wide/ordered.cuh", "")) == (name == "complex128")


@pytest.mark.parametrize(
    ("chip", "name", "shape", "opcode"),
    [
        ("sm_90", "float32", (64, 64, 1 << 20), "FFMA"),
        ("sm_90", "complex128", LARGE, "DMMA"),
        ("sm_80", "float64", LARGE, "DMMA"),
        ("sm_86", "float32", (1, 8192, 8192), "FFMA"),
    ],
)
def test_transposed_operands_take_no_pass(chip, name, shape, opcode):
    program = program_for(chip, *shape, name, name, a_layout="column", b_layout="row")
    assert_compiles_to(program, opcode)
    assert not any("convert" in each for each in program.sku.passes)


def mma_sync_routes():
    for chip in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"):
        older = chip < "sm_90" and len(chip) == 5
        opcodes = {
            "bin": r"BMMA\.168256\.XOR" if older else r"BMMA\.168256\.AND" if chip == "sm_90" else "IMMA",
            "int4": r"IMMA\.16864\.S4" if older else r"IMMA\.16832\.S8",
            "int8": r"IMMA\.16832\.S8",
            "e4m3": r"QMMA\.16832" if chip in ("sm_89", "sm_120") else r"HMMA\.16816",
            "float16": r"HMMA\.16816\.F32 ",
            "bfloat16": r"HMMA\.16816\.F32\.BF16",
            "tf32": r"HMMA\.1688\.F32\.TF32",
            "float64": "DMMA",
            "float32": "FFMA",
        }
        yield from (pytest.param(chip, name, opcode, id=f"{chip}-{name}") for name, opcode in opcodes.items())


@pytest.mark.parametrize(("chip", "name", "opcode"), list(mma_sync_routes()))
def test_mma_sync_routes(chip, name, opcode):
    program = program_for(chip, *LARGE, name, name, Preference(pipeline="mma_sync"))
    assert "LDGSTS" in assert_compiles_to(program, opcode)
    assert max(launch.shared_bytes for launch in launches_of(program)) <= program.kernel.task.target.shared_bytes


def test_strict_float32_on_sm_100_spills_nothing_between_its_multiplications():
    *_, launch = launches_of(program_for("sm_100", *LARGE, "float32", "float32", Preference(pipeline="mma_sync")))
    assert_no_spills_between("FFMA", compile_cleanly(launch.source))


@pytest.mark.parametrize(("name", "opcode"), [("int16", "IMAD"), ("uint64", "IMAD"), ("c64", "FFMA")])
def test_products_on_cuda_cores(name, opcode):
    """Larger products of integers take the int8 units."""
    assert_compiles_to(program_for("sm_90", 256, 256, 256, name, name), opcode)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    ("m", "a", "b", "scaling", "opcode"),
    [
        (1, "bfloat16", "bfloat16", None, "HMMA"),
        (16, "int8", "int4", None, "IMMA"),
        (1, "bfloat16", "int4", GROUPS_OF_128, "HMMA"),
        (16, "bfloat16", "int4", GROUPS_OF_128, "HMMA"),
        (16, "float16", "e2m1", MX, "HMMA"),
    ],
)
def test_skinny_routes(chip, m, a, b, scaling, opcode):
    program = program_for(chip, m, 14336, 4096, a, b, Preference(pipeline="skinny"), b_scaling=scaling)
    assert_compiles_to(program, opcode)
    assert program.sku.passes == ()


@pytest.mark.parametrize(("b", "scaling"), [("int4", GROUPS_OF_128), ("e2m1", MX), ("e4m3", None)])
def test_weights_are_decoded_in_registers_for_middle_m(b, scaling):
    program = program_for("sm_90", 128, 14336, 4096, "bfloat16", b, b_scaling=scaling)
    assert_compiles_to(program, r"HGMMA\.64x128x16\.F32\.BF16 R\d+, R\d+")
    assert program.sku.passes == ()


@pytest.mark.parametrize(
    ("m", "n", "opcodes"),
    [(16, 4096, ["HGMMA.64x16x16", "UCGABAR_WAIT"]), (4096, 4096, ["HGMMA.64x256x16", "UTMALDG.3D.MULTICAST"])],
)
def test_weights_need_no_pass_whether_blocks_cut_k_or_share_the_activations(m, n, opcodes):
    program = program_for(
        "sm_90", m, n, 4096, "bfloat16", "int4", b_scaling=Scaling(block=(128, 1), scale_format="bf16")
    )
    code = assert_compiles_to(program, "HGMMA")
    assert all(opcode in code for opcode in opcodes)
    assert program.sku.passes == ()


@pytest.mark.parametrize(
    ("chip", "m", "a", "b", "block", "opcode"),
    [
        ("sm_90", 1, "bfloat16", "int2", 64, "HMMA"),
        ("sm_90", 128, "bfloat16", "int3", 128, "HGMMA"),
        ("sm_90", 1, "bfloat16", "nf4", 64, "HMMA"),
        ("sm_90", 64, "bfloat16", "e2m3", 32, "HGMMA"),
        ("sm_90", 4096, "e4m3", "int4", 128, "QGMMA"),
        ("sm_90", 256, "int8", "int4", -1, "IGMMA"),
        ("sm_90", 1, "float32", "int4", 128, "FFMA"),
        ("sm_80", 64, "float16", "int4", 128, "HMMA"),
        ("sm_86", 16, "bfloat16", "uint5", 128, "HMMA"),
        ("sm_89", 32, "bfloat16", Format.from_fields(3, 0), 64, "HMMA"),
        ("sm_120", 64, "bfloat16", "e4m3fnuz", 128, "HMMA"),
    ],
)
def test_narrow_weights_are_never_converted_by_a_pass(chip, m, a, b, block, opcode):
    program = program_for(chip, m, 14336, 4096, a, b, b_scaling=Scaling(block=(block, 1), scale_format="float32"))
    assert_compiles_to(program, opcode)
    assert program.kernel.reads(program.kernel.task.operands[1])


@pytest.mark.parametrize("b", ["int3", "int4"])
def test_sixteen_decoding_planes_spill_nothing_between_their_multiplications(b):
    """Their 112 registers are too few for a tile's position too, which waits on the stack."""
    (launch,) = launches_of(program_for("sm_90", 64, 14336, 4096, "bfloat16", b, b_scaling=GROUPS_OF_128))
    cubin, log = compile_kernel(launch.source)
    assert "C75" not in log, log
    assert_no_spills_between("HGMMA", cubin)


@pytest.mark.parametrize(
    ("chip", "m", "b", "scaling"),
    [("sm_90", 4096, "bfloat16", None), ("sm_80", 4096, "bfloat16", None), ("sm_90", 1, "int4", GROUPS_OF_128)],
)
def test_a_gated_product_is_one_launch(chip, m, b, scaling):
    epilogue = Epilogue(activation="silu", gate=True)
    (launch,) = launches_of(program_for(chip, m, 14336, 4096, "bfloat16", b, b_scaling=scaling, epilogue=epilogue))
    assert compile_cleanly(launch.source)


@pytest.mark.parametrize("name", ["bfloat16", "e4m3"])
@pytest.mark.parametrize("planes", [12, 16])
def test_the_widest_tile_of_many_warpgroups_fits_their_registers(name, planes):
    preference = Preference(pipeline="wgmma", partition=PlaneFlowPartition.load_only_last(planes))
    descriptor = GemmDescriptor(*LARGE, name, name, b_layout="column")
    widest = max(candidates(descriptor, Target.named("sm_90"), preference), key=lambda kernel: kernel.tile_n)
    assert_compiles_to(CudaProgram(widest), "[HQ]GMMA")


def test_fp8_block_scales_apply_at_promotion():
    blocks = Scaling(block=(128, 128), scale_format="float32")
    program = program_for("sm_90", *LARGE, "e4m3", "e4m3", a_scaling=GROUPS_OF_128.mT, b_scaling=blocks)
    assert_compiles_to(program, "QGMMA")
    assert program.sku.passes == ()


def test_the_device_gives_each_plane_the_role_that_python_does():
    claims = ['#include "common/planes.cuh"']
    partitions = [*PARTITIONS, PlaneFlowPartition.load_only_first(1), PlaneFlowPartition.load_only_last(3)]
    for partition, plane in itertools.product(partitions, range(12)):
        answers = {
            f"is_load_plane({plane})": partition.is_load_plane(plane),
            f"is_compute_plane({plane})": partition.is_compute_plane(plane),
            **{f"elect_load_leader({plane}, {lane})": partition.elect_load_leader(plane, lane) for lane in (0, 1)},
        }
        flow = InputLoadFlow.LOAD_ONLY if partition.is_load_plane(plane) else InputLoadFlow.MAIN_ONLY
        answers[f"load_index({plane}, Flow::{flow.name})"] = partition.load_index(plane, flow)
        if partition.is_compute_plane(plane):
            answers[f"compute_index({plane})"] = partition.compute_index(plane)
        roles = f"PlaneFlowPartition<Partition::{partition.kind.upper()}, {partition.threshold}>"
        claims += [f"static_assert({roles}::{call} == {int(answer)});" for call, answer in answers.items()]
    _, log = compile_kernel(KernelSource("config.cuh", config_header({}, "\n".join(claims)), "sm_90a"))
    assert "error" not in log


@pytest.mark.parametrize(("chip", "m"), [("sm_90", 1), ("sm_90", 2048), ("sm_80", 48)])
def test_a_joint_launch_keeps_its_registers(chip, m):
    options = {"b_layout": "column", "b_scaling": GROUPS_OF_128}
    descriptors = [GemmDescriptor(m, n, 4096, "bf16", "int4", **options) for n in (4096, 1024, 1024)]
    (joint,) = bind_jointly([(each, dense_operands(each), {}) for each in descriptors], Target.named(chip), None).steps
    compile_cleanly(joint.launches[0].source)


@pytest.mark.parametrize("m", [8, 16384])
def test_so_do_loads_of_listed_rows(m):
    options = {"batch": (128,), "grouped": True, "b_scaling": GROUPS_OF_128, "epilogue": Epilogue(gate=True)}
    assert_compiles_to(routing.with_indexed_a(program_for("sm_90", m, 768, 2048, "bf16", "int4", **options)), "LDGSTS")
