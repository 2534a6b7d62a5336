"""Makes calls with ever new shapes and addresses, and fails if memory still grows once every cache is full.

    python tests/leaks.py --device cuda --calls 1000000

Each of the workloads in support/workloads.py has a process of its own. On the CPU, launches go to a pretend GPU.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import itertools
import os
import resource
import subprocess
import sys
import threading

import numpy as np

REPEATS = 10  # Of each shape, at other addresses and with other scalars.
SMALL_CACHE = 8  # Only the first workload makes enough calls to fill larger ones.
CALLS_CACHE = {"cpu": None, "cuda": 512}  # Its shapes fall in too few rungs to fill the real cache of a GPU's choices.
# How many of `--calls` one call of each workload counts as.
COSTS = {
    "calls": 1,
    "launcher": 5,
    "planning": 20,
    "compiling": 12_500,
    "graphs": 5000,
    "jax_calls": 5,
    "jax_traces": 2500,
}
# Over the second half of the calls. The entries of full caches differ in size, and replacing them fragments the heap.
MOST_GROWTH = {"objects": 1.005, "peak resident": 1.1, "torch bytes": 1.01}


def shrink_caches(size):
    """Make the bounded caches fill sooner. One with no bound stays as it is, and so shows as a leak."""
    lru_cache = functools.lru_cache

    def smaller(maxsize=128, typed=False):
        return lru_cache(min(maxsize, size) if isinstance(maxsize, int) else maxsize, typed)

    functools.lru_cache = smaller
    from anygemm.runtime.cache import CALLS

    CALLS.capacity = size


def usage(device):
    from anygemm.cuda.runtime import background, loading, memory

    background.wait()
    gc.collect()
    found = {"objects": sys.getallocatedblocks(), "peak resident": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
    found |= {
        "kernels": len(loading._kernels),
        "threads": threading.active_count(),
        "files": len(os.listdir("/dev/fd")),
    }
    kinds = {"allocations": memory.DeviceMemory}
    if torch := sys.modules.get("torch"):
        kinds["graphs"] = torch.cuda.CUDAGraph
        # Each cached call has empty ones, from which it makes its results.
        found["tensors"] = sum(type(each) is torch.Tensor and each.numel() > 0 for each in gc.get_objects())
        found["torch bytes"] = torch.cuda.memory_allocated() if device == "cuda" else 0
    if jax := sys.modules.get("jax"):
        found["jax arrays"] = len(jax.live_arrays(device))
        found["jax jobs"] = len(getattr(sys.modules.get("anygemm.frameworks.jax_lowering"), "_workspace_bytes", ()))
    return found | {name: sum(type(each) is kind for each in gc.get_objects()) for name, kind in kinds.items()}


def check(name, device, count):
    """What is still growing after a workload's share of `count` calls."""
    from support import workloads

    rng, numbers, usages = np.random.default_rng(0), itertools.count(), []
    kinds = getattr(workloads, name)(device)
    shapes = max(count // COSTS[name] // 4 // REPEATS, len(kinds))
    for quarter in range(1, 5):
        for call in itertools.islice(itertools.cycle(kinds), shapes):
            m, n = (rng.integers(workloads.SIZES // 4, size=2) * (1, 4) + 16).tolist()
            for number in itertools.islice(numbers, REPEATS):
                call(m, n, number)
        for call in kinds:  # A call's JAX arrays are held until the next, and its shape decides how many there are.
            call(16, 16, 0)
        usages.append(usage(device))
        print(f"{name}, after {shapes * REPEATS * quarter:,} calls: {usages[-1]}", flush=True)
    _, half, _, whole = usages
    if whole.pop("kernels") != half["kernels"]:  # A rare shape has run the compiler.
        del whole["peak resident"]
    return [each for each in whole if whole[each] > MOST_GROWTH.get(each, 1) * half[each]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--cache-size", type=int, help="Shrink the caches, so that fewer calls fill them.")
    parser.add_argument("--only", choices=COSTS, help="One workload.")
    options = parser.parse_args()
    if not options.only:
        failed = [name for name in COSTS if subprocess.call([sys.executable, *sys.argv, "--only", name])]
        sys.exit(f"failed: {', '.join(failed)}" if failed else 0)

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch takes longer to wake its threads than to compute.
    if options.only in ("planning", "compiling"):
        os.environ["ANYGEMM_COMPILE_THREADS"] = "2"
    elif options.device == "cpu":
        os.environ["ANYGEMM_COMPILE_THREADS"] = "0"
    if size := options.cache_size or (CALLS_CACHE[options.device] if options.only == "calls" else SMALL_CACHE):
        shrink_caches(size)
    if options.device == "cuda":  # A first compilation would load this, perhaps late, and look like growth.
        importlib.import_module("anygemm.cuda.runtime.nvrtc").library()
    pretends = options.device == "cpu" and options.only in ("launcher", "planning")
    with importlib.import_module("support.recording").as_cupy() if pretends else contextlib.nullcontext():
        if grown := check(options.only, options.device, options.calls):
            sys.exit(f"{options.only}: still growing: {', '.join(grown)}")


if __name__ == "__main__":
    main()
