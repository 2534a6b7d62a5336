"""Selection is a pure function of the descriptor and the chip, so it is tested with no GPU."""

import itertools
import runpy
import statistics
from pathlib import Path

import pytest
from support.devices import clear_caches
from support.kernels import dense_operands, launches_of, program_for

import anygemm as ag
from anygemm import Format, InputLoadFlow, PlaneFlowPartition, Preference
from anygemm.cuda import rung_of
from anygemm.cuda.selection import candidates, route_for
from anygemm.cuda.target import CARDS, Target


@pytest.mark.parametrize("capability", CARDS)
def test_every_pair_of_formats_has_a_route_that_loses_nothing_it_need_not(capability):
    for a, b in itertools.product(Format, repeat=2):
        descriptor = ag.GemmDescriptor(64, 64, 64, a, b)
        route = route_for("mma_sync", descriptor, capability)
        assert route.accumulator.is_integer or not descriptor.sum_format.is_integer
        for widening in (route.a, route.b):
            assert widening.rounding == 0 or widening.source.bits >= 32


@pytest.mark.parametrize("pipeline", [None, "wgmma", "mma_sync", "skinny", "weight_only"])
@pytest.mark.parametrize(("m", "n", "k", "batch"), [(0, 64, 64, 1), (8, 0, 64, 1), (8, 64, 0, 1), (8, 64, 64, 0)])
def test_empty_products_need_no_workspace(pipeline, m, n, k, batch):
    layout = ag.Layout("column", 16, packed_axis=-2)
    program = program_for(
        "sm_90", m, n, k, "bf16", "int4", Preference(pipeline=pipeline), b_layout=layout, batch=(batch,)
    )
    assert program.workspace_size == 0
    assert len(launches_of(program)) == (k == 0)  # The epilogue of a zero sum.


@pytest.mark.parametrize("chip", ["sm_86", "sm_90"])
def test_a_kernel_that_is_chosen_for_the_top_of_a_rung_fits_at_every_m(rng, chip):
    shapes = [(3, 64, 354), (3, 64, 128), *(2 ** rng.uniform(0, 7.5, (150, 3))).astype(int).tolist()]
    for shape, name in zip(shapes, itertools.cycle(["float32", "float64", "complex128", "bf16"])):
        program = program_for(chip, *shape, name, name, batch=(int(rng.choice([18, 5000])),))
        kernel, launches = program.kernel, launches_of(program)
        assert max(each.shared_bytes for each in launches) <= kernel.task.target.shared_bytes, shape
        assert getattr(kernel, "blocks_per_sm", 1) >= (2 if "staged" in kernel.name else 1), shape


def test_new_values_of_m_reuse_a_few_kernels():
    sources = [
        {launch.source for launch in launches_of(program_for("sm_90", m, 4096, 4096, "bf16", "bf16"))}
        for m in (*range(1, 300, 7), *range(300, 20000, 311))
    ]
    assert len(set.union(*sources)) <= 24
    assert all(each <= set.union(*sources[:-20]) for each in sources[-20:])


@pytest.mark.parametrize("scaling", [None, ag.Scaling(block=(128, 1), scale_format="float32")])
def test_rungs_cover_every_m_once(scaling):
    descriptor, start = ag.GemmDescriptor(1, 64, 128, "bf16", "int4", b_scaling=scaling), 1
    while start < 20_000:
        rung = rung_of(start, descriptor, Preference())
        assert rung.start == start
        assert all(rung_of(m, descriptor, Preference()) == rung for m in rung)
        start = rung.stop


def test_the_choice_for_an_m_does_not_depend_on_what_was_chosen_before():
    def choices(sizes):
        clear_caches()
        scaling = ag.Scaling(block=(128, 1), scale_format="float32")
        return {m: program_for("sm_90", m, 4096, 4096, "bf16", "int4", b_scaling=scaling).kernel for m in sizes}

    sizes = [3, 40, 300, 321, 500, 1100, 1500]
    assert choices(sizes) == choices(reversed(sizes))


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (14336, 4096), (4096, 14336), (768, 3072)])
@pytest.mark.parametrize(("a", "b", "block"), [("bf16", "int4", (128, 1)), ("int8", "int8", (-1, 1))])
def test_a_layer_needs_few_kernels_and_loses_little_by_it(n, k, a, b, block):
    options = {"b_scaling": ag.Scaling(block=block, scale_format="float32"), "out_format": "bf16"}
    programs = [program_for("sm_90", round(1.13**power), n, k, a, b, **options) for power in range(74)]
    assert len({launch.source for program in programs for launch in launches_of(program)}) <= 16
    tasks = [program.kernel.task for program in programs]
    best = [min(each.cycles() for each in candidates(task.descriptor, task.target, task.preference)) for task in tasks]
    assert statistics.mean(each.kernel.cycles() / least for each, least in zip(programs, best, strict=True)) < 1.03


def test_a_batch_invariant_weight_only_product_sums_in_one_order():
    preference = Preference(pipeline="weight_only", batch_invariant=True)
    scaling = ag.Scaling(block=(128, 1), scale_format="float32")
    for m in (1, 17, 257, 9000):
        kernel = program_for("sm_90", m, 256, 8192, "bf16", "int4", preference, b_scaling=scaling).kernel
        assert (kernel.splits, kernel.gathers, kernel.scales_sums) == (1, False, False)


def test_only_data_that_is_not_used_again_streams_past_the_cache():
    def streams(m, n, k, **options):
        fields = launches_of(program_for("sm_90", m, n, k, "int8", "int8", **options))[-1].fields
        return dict(zip(("b", "out"), fields[-6:-4], strict=True))

    assert streams(64, 8192, 4096) == {"b": True, "out": False}
    assert streams(1024, 1024, 4096) == {"b": False, "out": False}
    assert streams(8192, 8192, 4096) == {"b": False, "out": True}
    assert not streams(64, 8192, 4096, batch=(4,), b_layout=ag.Layout("column", 16, broadcast=(0,)))["b"]


def test_aligned_k_major_operands_need_no_workspace():
    assert program_for("sm_90", 4096, 4096, 4096, "int8", "int8").workspace_size == 0
    assert program_for("sm_90", 4096, 4096, 4096, "bf16", "bf16", b_layout="row").workspace_size == 0


def test_the_workspace_is_one_copy_of_each_operand_however_it_repeats():
    repeated = ag.Layout("row", broadcast=(0,))
    program = program_for("sm_90", 2048, 2048, 1024, "int8", "int8", batch=(8,), b_layout=repeated)
    assert program.workspace_size == 2048 * 1024
    assert program_for("sm_90", 8192, 4096, 1024, "bin", "bin").workspace_size == 4 * (8192 + 4096)


def test_a_stack_that_tma_cannot_index_is_refused():
    program = program_for("sm_90", 256, 256, 256, "int8", "int8", batch=(2, 2))
    operands = dense_operands(program.kernel.task.descriptor)
    a = operands["a"].storage
    spread = operands["a"]._replace(storage=a._replace(strides=(2**36, 2**16 + 16, *a.strides[2:])))
    with pytest.raises(ag.Unsupported, match="more steps than TMA counts"):
        program.bind(operands | {"a": spread})


def test_a_workspace_limit_rules_out_split_k():
    problem = "sm_90", 64, 64, 65536, "bf16", "bf16"
    assert program_for(*problem).kernel.splits > 1
    assert program_for(*problem, Preference(max_workspace_bytes=0)).kernel.splits == 1


@pytest.mark.parametrize(("name", "longest"), [("int8", 131071), ("uint8", 33025)])
def test_no_range_of_k_can_overflow_int32(name, longest):
    assert program_for("sm_90", 8192, 8192, longest, name, name).kernel.splits == 1
    for k in (longest + 1, 10 * longest):
        kernel = program_for("sm_90", 8192, 8192, k, name, name).kernel
        assert 128 * kernel.split_steps <= longest < k <= 128 * kernel.split_steps * kernel.splits


def test_a_fixed_order_does_not_depend_on_m():
    preference = Preference(batch_invariant=True)
    kernels = [program_for("sm_90", m, 256, 50000, "bf16", "bf16", preference).kernel for m in (1, 17, 257, 9000)]
    assert len({(kernel.pipeline, kernel.splits, kernel.split_steps) for kernel in kernels}) == 1


@pytest.mark.parametrize(("k", "cuts"), [(512, {(1, 1)}), (5000, {(1, 1), (10, 64)}), (50000, {(4, 1), (98, 32)})])
def test_strict_float32_is_cut_only_into_its_ranges_or_its_chains(k, cuts):
    descriptors = [ag.GemmDescriptor(m, 256, k, "float32", "float32") for m in (1, 17, 257, 9000)]
    kernels = [kernel for each in descriptors for kernel in candidates(each, Target.named("sm_90"), Preference())]
    assert {(kernel.splits, kernel.run_splits) for kernel in kernels} == cuts


@pytest.mark.parametrize(
    ("chip", "name", "options", "reason"),
    [
        ("sm_80", "int8", {"pipeline": "wgmma"}, "no instruction for int8 x int8 on sm_80"),
        ("sm_90", "float32", {"pipeline": "wgmma"}, "no instruction for float32"),
        ("sm_90", "int8", {"pipeline": "wgmma", "partition": PlaneFlowPartition.load_only_first(2)}, "groups of four"),
        ("sm_90", "int8", {"pipeline": "skinny"}, "up to 16"),
        ("sm_90", "bf16", {"pipeline": "weight_only"}, "a b of up to 8 bits"),
        ("sm_90", "int8", {"partition": PlaneFlowPartition.load_only_last(0)}, "no plane"),
        ("sm_90", "int8", {"partition": PlaneFlowPartition.load_only_first(40)}, "fits the registers"),
        ("sm_90", "int4", {"max_workspace_bytes": 100}, "needs at least 262,144 bytes"),
        (
            "sm_90",
            "int8",
            {"partition": PlaneFlowPartition.main_flow_only(), "load_flows": (InputLoadFlow.LOAD_ONLY,) * 2},
            "no load planes",
        ),
        ("sm_75", "int8", {}, "Ampere"),
    ],
)
def test_what_cannot_be_met_is_refused_with_the_reason(chip, name, options, reason):
    with pytest.raises(ag.Unsupported, match=reason):
        program_for(chip, 512, 512, 512, name, name, Preference(**options))


def test_a_partition_that_wgmma_cannot_take_goes_to_mma_sync():
    partition = PlaneFlowPartition.load_only_first(2)
    kernel = program_for("sm_90", 512, 512, 512, "int8", "int8", Preference(partition=partition)).kernel
    assert (kernel.pipeline, kernel.roles.partition) == ("mma_sync", partition)


def test_the_manuals_table_of_chips_follows_the_routes():
    script = runpy.run_path(Path(__file__).parents[2] / "docs" / "chip_table.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page_with_table"](), "run python docs/chip_table.py"
