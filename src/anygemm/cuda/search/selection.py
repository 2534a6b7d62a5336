"""Choosing the kernel that scans. It needs no GPU."""

import dataclasses
from collections.abc import Iterator

from anygemm.contract import screening
from anygemm.contract.descriptor import GemmDescriptor
from anygemm.contract.layout import Layout, Order
from anygemm.contract.planes import PlaneFlowPartition
from anygemm.contract.preference import Pipeline, Preference
from anygemm.contract.search import SearchDescriptor
from anygemm.cuda.parameters import ceil_div
from anygemm.cuda.pipelines import mma_sync, wgmma
from anygemm.cuda.pipelines.kernel import MOST_ROWS, STEP_BYTES, STRIP_ROWS, Roles, TiledKernel
from anygemm.cuda.routes import find_route
from anygemm.cuda.scaling import scale_splits
from anygemm.cuda.search.paired import CudaPairedSearch, direct_time
from anygemm.cuda.search.program import CudaSearchProgram, scan_time
from anygemm.cuda.search.rounds import MOST_FUSED_K, Rounds, block_queries, scan_rows
from anygemm.cuda.target import Target
from anygemm.cuda.task import Task
from anygemm.errors import Unsupported

_PIPELINES = {"wgmma": wgmma, "mma_sync": mma_sync}
# A block's tile and one plane's rectangle of it, the fastest first.
_MMA_SYNC_TILES = ((128, 128, 32, 128), (64, 128, 32, 64), (64, 64, 16, 64), (16, 128, 16, 32))
_MMA_SYNC_SPARE_REGISTERS = 104  # For addresses and the epilogue.
# With less work, scoring all the values takes no longer than copying them to int8.
LEAST_QUERIES_TO_COPY, LEAST_ROWS_TO_COPY, LEAST_STEPS_TO_COPY = 17, 256, 2**30
_SCREENED_LIST_BYTES = 64 * 10**6  # Twice this, where no copy shares the scratch.


def select(
    descriptor: SearchDescriptor, target: Target, preference: Preference
) -> CudaSearchProgram | CudaPairedSearch:
    """The program for a search, or `Unsupported` where it cannot be fused."""
    descriptor.check_fusable()
    m, n, k = descriptor.product.m, descriptor.product.n, descriptor.product.k
    if (descriptor.k or 0) > MOST_FUSED_K:
        raise Unsupported(f"k is {descriptor.k:,}; the fused search stops at {MOST_FUSED_K:,}")
    if max(m, n) > MOST_ROWS:
        raise Unsupported(f"there are {m:,} queries and {n:,} rows; on a GPU each stops at {MOST_ROWS:,}")
    if (most := descriptor.metric.most_fused_bits) and k > most and not descriptor.keeps_all:
        raise Unsupported(f"rows have {k:,} bits; fused {descriptor.metric} stops at {most:,}")
    if preference.pipeline not in (None, *_PIPELINES):
        raise Unsupported(f"pipeline is {preference.pipeline!r}; a search runs on 'wgmma' or 'mma_sync'")
    if preference.partition or preference.load_flows:
        raise Unsupported("a search fixes its own warp roles, so it takes no partition or load_flows")

    program = (_paired if descriptor.is_paired else _summed)(descriptor, target, preference)
    limit = preference.max_workspace_bytes
    if limit is not None and program.workspace_size > limit:
        raise Unsupported(f"max_workspace_bytes is {limit:,}, but this search needs {program.workspace_size:,} bytes")
    return program


def _summed(descriptor: SearchDescriptor, target: Target, preference: Preference) -> CudaSearchProgram:
    strip_queries, block = _strip_queries(descriptor), block_queries(descriptor)
    kernel = _scanning_kernel(descriptor, _product(descriptor), target, preference, scan_rows(block, strip_queries))
    return CudaSearchProgram(descriptor, kernel, Rounds(descriptor, target, scan_time(kernel, block)), strip_queries)


def _paired(descriptor: SearchDescriptor, target: Target, preference: Preference) -> CudaPairedSearch:
    d = descriptor.product
    pays = d.m >= LEAST_QUERIES_TO_COPY and d.n >= LEAST_ROWS_TO_COPY and d.m * d.n * d.k >= LEAST_STEPS_TO_COPY
    if not (descriptor.can_screen and descriptor.k and d.m and (descriptor.has_codes or pays)):
        time = direct_time(descriptor, target, block_queries(descriptor))
        return CudaPairedSearch(descriptor, target, Rounds(descriptor, target, time), None)
    rescores = not descriptor.ranks_bounds
    block, length = block_queries(descriptor, rescores), screening.code_bytes(d.k)
    codes = GemmDescriptor(block, d.n, length, "int8", "int8", b_layout="column", out_layout=Layout("strided"))
    kernel = _scanning_kernel(descriptor, codes, target, preference, block)
    room = _SCREENED_LIST_BYTES * (1 + descriptor.has_codes)
    rounds = Rounds(descriptor, target, scan_time(kernel, block), rescores=rescores, list_bytes=room)
    return CudaPairedSearch(descriptor, target, rounds, CudaSearchProgram(descriptor, kernel, rounds, STRIP_ROWS))


def _scanning_kernel(
    descriptor: SearchDescriptor, product: GemmDescriptor, target: Target, preference: Preference, rows: int
) -> TiledKernel:
    try:
        return _kernel(preference.pipeline or "wgmma", descriptor, product, target, preference, rows)
    except Unsupported:
        if preference.pipeline:
            raise
        return _kernel("mma_sync", descriptor, product, target, preference, rows)


def _strip_queries(descriptor: SearchDescriptor) -> int:
    """A row of ones in each strip counts the database's bits as it is scanned, which spares few queries a pass."""
    most = 0 if not descriptor.metric.on_bits else 120 if descriptor.has_row_counts else 960
    return STRIP_ROWS - 1 if descriptor.product.m <= most and most else STRIP_ROWS


def _product(descriptor: SearchDescriptor) -> GemmDescriptor:
    """The product that the kernel sums. A sample skips rows, so an operand that is not K-major must be copied."""

    def along_k(layout: Layout, order: Order) -> Layout:
        return layout if layout.order == order else dataclasses.replace(layout, order="strided")

    product = descriptor.product
    return dataclasses.replace(
        product,
        a_layout=along_k(product.a_layout, "row"),
        b_layout=along_k(product.b_layout, "column"),
        out_format=descriptor.score_format,
        out_layout=Layout("strided"),
        bit_op="and" if descriptor.is_binary else None,
    )


def _kernel(
    pipeline: Pipeline,
    descriptor: SearchDescriptor,
    product: GemmDescriptor,
    target: Target,
    preference: Preference,
    rows: int,
) -> TiledKernel:
    a_scales, b_scales = scale_splits(product)
    units = _PIPELINES[pipeline].UNITS
    # Block scales always go into a copy: the rows of a sample's tile do not share theirs.
    route = find_route(product, target.capability, units, (a_scales.block, b_scales.block))
    if route is None:
        pair = f"{product.a_format} x {product.b_format}"
        raise Unsupported(f"the {pipeline} pipeline has no instruction for {pair} on sm_{target.capability}")
    if product.k > route.longest_sum:
        raise Unsupported(f"K is {product.k:,}, which overflows the sums of a fused search")
    task = Task(product, target, preference, route)
    terms = screening.TERMS if descriptor.is_paired else 1
    if pipeline == "wgmma":
        return _wgmma_kernel(task, rows, terms, descriptor.is_masked)
    return next(_mma_sync_kernels(task, rows, terms + descriptor.is_masked))


def _wgmma_kernel(task: Task, rows: int, terms: int, is_masked: bool) -> TiledKernel:
    """Each column of a tile has so many words of `terms`."""
    wgmma.check_tma_reach(task)
    tile_m, tile_n = 128 if rows > 64 else 64, 128 if task.promotes else 256
    steps = ceil_div(task.k_bytes, STEP_BYTES)
    if steps == 1 and rows > 1024 and not (task.promotes or is_masked):
        # The epilogue is most of the work, and a third warpgroup hides more of its waits.
        tile_m, tile_n = 192, 192 if terms == 1 else 128
    elif steps == 1 and is_masked and terms > 1:
        tile_n = 192  # A wider one spills.
    room = task.target.shared_bytes - wgmma.BARRIER_BYTES - tile_m * 128 * ceil_div(terms, 2)  # Slabs hold the terms.
    return wgmma.WgmmaKernel(
        task=task,
        roles=Roles.preferred(task.preference, PlaneFlowPartition.load_only_first(4), by_default=True),
        tile_m=tile_m,
        tile_n=tile_n,
        stages=room // ((tile_m + tile_n) * STEP_BYTES),
        cluster=2 if rows > tile_m and steps > 1 else 1,
        splits=1,
        split_steps=steps,
    )


def _mma_sync_kernels(task: Task, rows: int, terms: int) -> Iterator[TiledKernel]:
    steps = ceil_div(task.k_bytes, STEP_BYTES)
    stages = min(steps + 1, 3)
    on_tensor_cores = task.route.instruction.unit == "mma.sync"
    is_lean = steps == 1 and task.target.capability < 100  # Otherwise the largest tile spills.
    for tile_m, tile_n, plane_m, plane_n in _MMA_SYNC_TILES:
        sums = plane_m * plane_n // 32 * task.route.accumulator.bits // 32
        fragments = 64 if task.promotes or not on_tensor_cores else 16 if is_lean else 40
        registers = _MMA_SYNC_SPARE_REGISTERS + sums + fragments + 16 * (terms - 1)
        if tile_m < max(4 * rows, STRIP_ROWS + 1) and registers <= 256:
            # The stages do not fill across tiles, so other blocks must hide the wait. The driver keeps 1 KiB for each.
            by_memory = (task.target.shared_bytes + 1024) // (stages * (tile_m + tile_n) * STEP_BYTES + 1024)
            yield mma_sync.MmaSyncKernel(
                task=task,
                roles=Roles.preferred(task.preference, PlaneFlowPartition.main_flow_only(), by_default=False),
                tile_m=tile_m,
                tile_n=tile_n,
                plane_m=plane_m,
                plane_n=plane_n,
                stages=stages,
                blocks_per_sm=min(by_memory, 512 // registers),  # Every tile has four planes.
                splits=1,
                split_steps=steps,
            )
