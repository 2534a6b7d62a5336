"""Fits the constants of `anygemm.cuda.costs` to timings of many kernels on seeded random shapes.

python benchmarks/fit_costs.py measure timings.jsonl   # Needs a GPU and PyTorch; it appends.
python benchmarks/fit_costs.py fit timings.jsonl       # Needs SciPy; it prints the constants.
"""

import argparse
import collections
import dataclasses
import json
import math
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import anygemm as ag
from anygemm.contract.operand import Operand, Operands, Parts
from anygemm.contract.program import Slots, lay_out
from anygemm.cuda import Target, costs, selection, target_of
from anygemm.cuda.pipelines.kernel import Kernel
from anygemm.cuda.program import CudaProgram
from anygemm.cuda.runtime.compiler import machine_code
from anygemm.formats.storage import Storage
from anygemm.native import native

FITTED = (costs.Memory, costs.Wgmma, costs.WeightOnly, costs.Skinny, costs.SkinnyWeights)
# The formats of a, b, the result and b's scales, and how often they are drawn.
FORMATS = {
    ("bfloat16", "bfloat16", "bfloat16", None): 5,
    ("e4m3", "e4m3", "bfloat16", None): 5,
    ("int8", "int8", "int32", None): 1,
    ("bfloat16", "int4", "bfloat16", "bfloat16"): 3,
    ("bfloat16", "int4", "bfloat16", "float32"): 2,
    ("bfloat16", "e2m1", "bfloat16", "e8m0"): 1,
    ("bfloat16", "e2m1", "bfloat16", "e4m3"): 1,
    ("bfloat16", "e4m3", "bfloat16", "e8m0"): 1,
    ("bfloat16", "int8", "bfloat16", None): 1,
}
BLOCKS = {"e8m0": 32, "e4m3": 16}  # By the format of the scales; any other has blocks of 128.
POOL_BYTES = 2**29  # Of each format. Calls take their operands in turn from it, so that none is in L2.
Timings = list[tuple[Kernel, float]]


class Shape(NamedTuple):
    """A product of K-major operands."""

    m: int
    n: int
    k: int
    a: str
    b: str
    out: str
    scale: str | None

    @property
    def block(self) -> int:
        """The elements of K that share a scale."""
        return BLOCKS.get(self.scale or "", 128)

    def kernels(self, target: Target) -> list[Kernel]:
        """Its candidates, the best by the present constants first."""
        scaling = ag.Scaling(block=(self.block, 1), scale_format=self.scale) if self.scale else None
        descriptor = ag.GemmDescriptor(*self[:5], b_layout="column", out_format=self.out, b_scaling=scaling)
        return sorted(selection.candidates(descriptor, target, ag.Preference()), key=lambda kernel: kernel.cycles())

    def operands(self) -> Operands:
        """Those of dense arrays."""

        def dense(name: str, *shape: int) -> Storage:
            return Storage.dense(ag.Format(name), shape)

        a, b, out = dense(self.a, self.m, self.k), dense(self.b, self.n, self.k), dense(self.out, self.m, self.n)
        weights = Operand(b)
        if self.scale:
            scaling = ag.Scaling(block=(1, self.block), scale_format=self.scale)
            weights = Operand(b, scaling, Parts(scale=dense(self.scale, self.n, self.k // self.block)))
        return {"a": Operand(a), "b": weights.mT, "out": Operand(out)}


def shapes(chance: random.Random, count: int) -> Iterator[Shape]:
    """Log-uniform sizes. A quarter have few rows, and most have rows that start on a cache line."""

    def size(low: int, high: int, multiple: int = 1) -> int:
        return round(math.exp(chance.uniform(math.log(low), math.log(high))) / multiple) * multiple

    while count:
        (formats,) = chance.choices(list(FORMATS), list(FORMATS.values()))
        multiple = 128 if formats[-1] or chance.random() < 0.6 else 128 // ag.Format(formats[0]).bits
        m = size(1, 32) if chance.random() < 0.25 else size(17, 8192)
        shape = Shape(m, size(512, 32768, multiple), size(512, 16384, multiple), *formats)
        if m * shape.n * shape.k < 2e11 and shape.n * shape.k < 1.3e8:
            count -= 1
            yield shape


def settings(kernel: Kernel) -> str:
    """What tells a kernel from the other candidates."""
    fields = {name: getattr(kernel, name) for name in sorted(field.name for field in dataclasses.fields(kernel))}
    return " ".join(f"{name}={value}" for name, value in fields.items() if name not in ("task", "roles"))


def worth_timing(chance: random.Random, kernels: list[Kernel]) -> list[Kernel]:
    """The best few, the best of each kind, and some others that are not hopeless."""
    near = [kernel for kernel in kernels if kernel.cycles() < 1.4 * kernels[0].cycles() + 2000]
    kinds: dict[object, Kernel] = {}
    for kernel in near:
        kinds.setdefault((type(kernel), kernel.splits > 1, kernel.cluster, kernel.cluster_axis), kernel)
    return list(dict.fromkeys([*kernels[:6], *kinds.values(), *chance.sample(near, min(len(near), 6))]))


def measure(path: Path, seed: int, count: int) -> None:
    """Time graphs of calls, after everything is compiled."""
    import torch

    chance = random.Random(seed)
    jobs = [
        (shape, CudaProgram(kernel))
        for shape in shapes(chance, count)
        for kernel in worth_timing(chance, shape.kernels(target_of(0)))
    ]
    with ThreadPoolExecutor() as threads:
        sources = {launch.source for shape, program in jobs for launch in program.bind(shape.operands()).steps}
        list(threads.map(machine_code, sources))

    dtypes = {"bfloat16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "float32": torch.float32}
    pools = {name: torch.randn(POOL_BYTES // each.itemsize, device="cuda").to(each) for name, each in dtypes.items()}
    random_bytes = partial(torch.randint, size=(POOL_BYTES,), dtype=torch.uint8, device="cuda")
    pools |= dict.fromkeys(("int8", "int4", "e2m1"), random_bytes(0, 256)) | {"e8m0": random_bytes(120, 127)}
    out, workspace = torch.empty((2, 2**30), dtype=torch.uint8, device="cuda")
    stream, offset = torch.cuda.Stream(), 0

    def take(name: str | None, elements: int) -> int:
        nonlocal offset
        size = -(-elements * ag.Format(name or "int8").bits // 8192) * 1024
        offset = size + (offset if offset + size <= POOL_BYTES else 0)
        return int(pools[name or "int8"].data_ptr()) + offset - size

    def replay_microseconds(graph: Any) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(1_000_000)  # The graph is queued meanwhile, and the chip cools.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1000 * float(start.elapsed_time(end))

    torch.cuda.synchronize()
    with path.open("a") as file, torch.cuda.stream(stream):
        for shape, program in jobs:
            (m, n, k, a, b, _, scale), (steps, scratch) = shape, program.bind(shape.operands())
            slots = Slots.at({name: workspace.data_ptr() + start for name, start in lay_out(scratch)[0].items()})
            slots |= {name: (index, 0) for index, name in enumerate(("a", "b", "out", "b.scale"))}
            runner = native.Runner([step.link(slots, 0) for step in steps])
            calls = min(max(round(1e6 / program.kernel.cycles()), 3), 24)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            for _ in range(calls):
                pointers = (take(a, m * k), take(b, n * k), out.data_ptr(), take(scale, n * k // shape.block))
                runner.run(pointers, 1.0, 1.0, stream.cuda_stream, 0)
            graph.capture_end()
            times = []
            for _ in range(3):
                workspace[: 2**27].max()  # The last replay's operands leave L2.
                times.append(replay_microseconds(graph) / calls)
            print(json.dumps([shape, settings(program.kernel), statistics.median(times)]), file=file)


def read(path: Path) -> list[Timings]:
    """Each shape's kernels and their microseconds. Kernels that are no longer candidates are left out."""
    times: dict[Shape, dict[str, float]] = collections.defaultdict(dict)
    for shape, kernel, microseconds in map(json.loads, path.read_text().splitlines()):
        times[Shape(*shape)][kernel] = microseconds
    target = Target.named("sm_90")
    return [
        [(kernel, found[settings(kernel)]) for kernel in shape.kernels(target) if settings(kernel) in found]
        for shape, found in times.items()
    ]


def errors(groups: list[Timings]) -> list[float]:
    """Selection compares the kernels of one shape, so an error that they share counts little, as do slow kernels."""
    found: list[float] = []
    for timings in groups:
        times = np.array([time for _, time in timings])
        logs = np.log([kernel.cycles() / costs.CYCLES_PER_MICROSECOND for kernel, _ in timings] / times)
        weights = (times.min() / times) ** 2
        found += list(weights * (logs - 0.7 * np.average(logs, weights=weights)))
    return found


def regret(groups: list[Timings]) -> str:
    """How much slower the chosen kernel is than the fastest that was timed."""
    ratios = [min(each, key=lambda pair: pair[0].cycles())[1] / min(time for _, time in each) for each in groups]
    return f"{len(groups)} shapes, geometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}"


def fit(path: Path) -> None:
    """Least squares on the constants' logarithms, pulled gently to their present values."""
    from scipy.optimize import least_squares

    names = [(group, name) for group in FITTED for name in vars(group) if not name.startswith("_")]
    present = np.array([getattr(*each) for each in names])

    def residuals(groups: list[Timings], changes: Any) -> Any:
        for (group, name), value in zip(names, present * np.exp(changes), strict=True):
            setattr(group, name, min(float(value), 1) if name == "last_wave" else float(value))
        return [*errors(groups), *(0.03 * changes)]

    groups = read(path)
    print("# Before:", regret(groups))
    result = least_squares(partial(residuals, groups), 0 * present, loss="soft_l1", f_scale=0.04, max_nfev=15)
    residuals(groups, result.x)
    print("# After:", regret(groups))
    for group, name in names:
        print(f"{group.__name__}.{name} = {float(f'{getattr(group, name):.3g}')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["measure", "fit"])
    parser.add_argument("timings", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shapes", type=int, default=300)
    arguments = parser.parse_args()
    if arguments.job == "measure":
        measure(arguments.timings, arguments.seed, arguments.shapes)
    else:
        fit(arguments.timings)
