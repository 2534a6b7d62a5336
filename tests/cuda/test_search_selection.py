"""What the GPU's search selects and compiles, which needs no GPU."""

import itertools

import pytest
from support.kernels import compile_cleanly, dense_operands, disassemble, launches_of, parameter_bytes

from anygemm import cuda
from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.metrics import METRICS
from anygemm.contract.planes import PlaneFlowPartition
from anygemm.contract.preference import Preference
from anygemm.contract.scaling import Scaling
from anygemm.contract.search import MergeDescriptor, SearchDescriptor
from anygemm.cuda import search
from anygemm.cuda.search.sampling import choose_sampling
from anygemm.errors import Unsupported
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format

COLUMN_SCALES = Scaling(block=(-1, 1), scale_format="float32")


def select(chip, m, n, metric, k, format="bin", length=1024, counts=True, preference=None, **options):
    product = GemmDescriptor(m, n, length, format, format, b_layout="column", **options)
    descriptor = SearchDescriptor(product=product, metric=METRICS[metric], k=k, has_row_counts=counts)
    return search.select(descriptor, cuda.Target.named(chip), preference or Preference())


def sources(program):
    return {launch.source for launch in launches_of(program)}


@pytest.mark.parametrize(
    ("chip", "m", "metric", "k", "options", "instruction"),
    [
        ("sm_90", 4096, "hamming", 10, {}, "BGMMA"),
        ("sm_90", 1, "tanimoto", None, {}, "BGMMA"),
        ("sm_90", 200, "dot", 10, {"format": "e4m3", "b_scaling": COLUMN_SCALES}, "QGMMA"),
        ("sm_80", 4096, "tanimoto", 100, {}, "BMMA"),
        ("sm_80", 30, "dot", 10, {"format": "float32"}, "FFMA"),
        ("sm_120", 2000, "hamming", 10, {"length": 2048}, "MMA"),
        ("sm_80", 1, "hamming", 10, {}, "BMMA"),
        ("sm_120", 200, "dot", None, {"format": "bfloat16"}, "HMMA"),
    ],
)
def test_kernels_compile_with_no_spill(chip, m, metric, k, options, instruction):
    program = select(chip, m, 100_000, metric, k, **options)
    cubins = {source.file: compile_cleanly(source) for source in sources(program)}
    assert instruction in disassemble(cubins[f"search/{program.kernel.pipeline}.cuh"])


@pytest.mark.parametrize(
    ("chip", "m", "n", "metric", "k", "format", "options"),
    [
        ("sm_90", 1024, 2**20, "l2", 10, "float32", {"has_codes": True, "is_masked": True}),
        ("sm_90", 2**20, 1024, "cosine", 1, "float16", {}),
        ("sm_80", 3, 2**20, "dot", 10, "float32", {"has_codes": True, "pairs_dot": True}),
        ("sm_120", 300, 5000, "dice", None, "bin", {"keeps_all": True}),
    ],
)
def test_the_kernels_of_floats_and_matrices_compile_with_no_spill(chip, m, n, metric, k, format, options):
    product = GemmDescriptor(m, n, 128, format, format, b_layout="column")
    descriptor = SearchDescriptor(product=product, metric=METRICS[metric], k=k, **options)
    program = search.select(descriptor, cuda.Target.named(chip), Preference())
    for source, launch in {each.source: each for each in program.bind(dense_operands(product)).steps}.items():
        assert parameter_bytes(compile_cleanly(source)) == launch.parameter_bytes


@pytest.mark.parametrize(("m", "k"), list(itertools.product([1, 1024, 100_000], [1, 10, 1024])))
def test_the_scratch_of_a_certified_scan_is_bounded(m, k):
    product = GemmDescriptor(m, 10 * 2**20, 768, "float32", "float32", b_layout="column")
    descriptor = SearchDescriptor(product=product, metric=METRICS["l2"], k=k, has_codes=True)
    program = search.select(descriptor, cuda.Target.named("sm_90"), Preference())
    assert program.sku.kernel.startswith("certified")
    assert program.workspace_size <= 256 * 10**6


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "sm_120"])
def test_the_passes_that_stand_alone_compile(chip):
    target = cuda.Target.named(chip)
    merge = MergeDescriptor(m=3, widths=(4, 5), k=5, metric=METRICS["dot"], score_format=Format.float64)
    launches = search.merge(merge, target).then(search.count_rows(Storage.dense(Format.bin, (9, 77)), target, 1)).steps
    assert [launch.source.file for launch in launches] == ["search/merge.cuh", "search/counts.cuh"]
    assert all(compile_cleanly(launch.source) for launch in launches)


@pytest.mark.parametrize(("m", "n", "k"), list(itertools.product([4096, 100_000], [2**20, 10 * 2**20], [1, 10, 1024])))
def test_scratch_is_bounded(m, n, k):
    assert select("sm_90", m, n, "hamming", k, counts=False).workspace_size <= 256 * 10**6


def test_no_kernel_is_recompiled_for_other_sizes():
    assert sources(select("sm_90", 2000, 5000, "hamming", 3)) <= sources(select("sm_90", 9000, 10**7, "hamming", 500))


def test_few_queries_read_the_database_once():
    program = select("sm_90", 1, 2**24, "hamming", 10, counts=False)
    assert "count the bits of b" not in program.sku.passes
    assert sum(1 / step for step in program.rounds.sampling.row_steps) < 1.02


@pytest.mark.parametrize("rows", [1, 2, 1024, 1025, 3073, 99_991, 2**31 - 2**16])
@pytest.mark.parametrize("k", [1, 10, 1024])
def test_each_sample_holds_the_one_before_it_and_the_first_fits(rows, k):
    k = min(k, rows)
    steps, capacity = choose_sampling(4096, rows, k, rows / 1000, 5000)
    assert steps[-1] == 1
    assert all(coarse > fine and coarse % fine == 0 for coarse, fine in itertools.pairwise(steps))
    assert k <= len(range(0, rows, steps[0])) <= capacity <= 5000


@pytest.mark.parametrize(
    ("chip", "options", "message"),
    [
        ("sm_90", {"k": 1025}, "stops at 1,024"),
        ("sm_90", {"format": "float64"}, "scores are float64"),
        ("sm_90", {"format": "int8", "length": 2**17}, "scores are int64"),
        ("sm_90", {"metric": "tanimoto", "length": 2**24}, "fused tanimoto stops"),
        ("sm_80", {"preference": Preference(pipeline="wgmma")}, "no instruction"),
        ("sm_90", {"preference": Preference(pipeline="skinny")}, "'wgmma' or 'mma_sync'"),
        ("sm_90", {"preference": Preference(partition=PlaneFlowPartition.main_flow_only())}, "no partition"),
        ("sm_90", {"preference": Preference(max_workspace_bytes=10)}, "max_workspace_bytes is 10"),
    ],
)
def test_refusals(chip, options, message):
    with pytest.raises(Unsupported, match=message):
        select(chip, 8, 5000, **{"metric": "dot", "k": 10, **options})
