"""Checks seeded random products and searches against the reference, element by element and with guard bytes.

    python tests/soak.py --device cuda --problems 100000

Problems come in families. On a GPU, where compiling costs more than checking, a family's members share a few kernels,
and differ in shape, layout and data. `--family N` runs one family again. `--device pretend` needs no GPU and checks
nothing: it counts the kernels that a GPU's run would compile, and takes as long as the host's share of that run.

Every tenth family is large: several tiles to each block, on a GPU that selection takes to have two multiprocessors, or
more tiles than a real one has multiprocessors.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import sys
import time
import traceback
from unittest import mock

import numpy as np
from support import problems, recording
from support.devices import steered, taking_planes
from support.draws import SKINNY_SHAPES, pick
from support.scaled import ScaledProblem, check_scaled
from support.search_problems import SearchProblem, check_search, draw_search, nearby, resized
from support.soak_draws import LARGE_SHAPES, MOST_WORK, ROUTES, SMALL_SHAPES, draw_product, relative, traits_of, work_of

import anygemm as ag
from anygemm import cpu
from anygemm.cuda.runtime import loading

FAMILY_SIZES = {"cpu": 10, "cuda": 200, "pretend": 200}
MOST_KERNELS = 1  # That a family may add to those of its first member.
MOST_STATED_TERMS = 30_000  # The reference of reproducible sums is in Python, so larger ones are held to their bound.
WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "ANYGEMM_COMPILE_THREADS": "0",  # A problem that is passed over must compile nothing.
    # Otherwise glibc maps each of the reference's temporaries afresh, and page faults take much of the time.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


class NeedsAnotherKernel(Exception):
    """The problem is passed over, and not counted."""


class Kind:
    """A route and a class of shapes, from which related problems are drawn."""

    def __init__(self, rng, device, is_large):
        self.rng, self.device, self.is_large = rng, device, is_large
        self.route = pick(rng, [*ROUTES, "search", "search", "search"])
        self.shape_class = pick(rng, LARGE_SHAPES if is_large else [*SMALL_SHAPES * 4, "empty"])
        pipeline = pick(rng, [None] * 5 + ["skinny" if self.shape_class in SKINNY_SHAPES else "mma_sync"])
        flags = pick(rng, [{}] * 5 + [{"batch_invariant": True}] * 2 + [{"fast_accumulate": device != "cpu"}])
        self.preference = ag.Preference(pipeline=None if device == "cpu" else pipeline, **flags)

    def draw(self, members=(), boldness=1):
        """A new problem, or a relative of one of these."""
        rng, model = self.rng, members and pick(self.rng, members)
        if model and rng.random() > 4 * boldness:  # Some kernels serve so few shapes that only the data can change.
            return model
        if self.route == "search" and not model:
            return draw_search(rng, self.device, self.is_large)
        if self.route == "search":
            return resized(rng, model, self.is_large) if rng.random() < boldness else nearby(rng, model)
        while True:
            if model:
                problem = relative(rng, model, self.shape_class, boldness)
            else:
                problem = draw_product(rng, self.route, self.shape_class, self.device, self.preference)
            if work_of(problem) <= MOST_WORK[self.is_large]:
                return problem

    def planned(self):
        """Wide integers take planes only in products that are too large to check."""
        return taking_planes() if self.route == "wide" and self.shape_class != "empty" else contextlib.nullcontext()

    def check(self, problem):
        """Check a problem on one of its kinds of data, and give its entries in the tallies."""
        size = "size", "large" if self.is_large else "small"
        if isinstance(problem, SearchProblem):
            check_search(self.rng, problem)
            return size, ("route", problem.call), ("metric", problem.metric), ("filter", problem.among or "none")
        problem = dataclasses.replace(problem, data=(pick(self.rng, problem.data),))
        if isinstance(problem, ScaledProblem):
            plan = check_scaled(self.rng, problem)
        else:
            is_slow = np.prod(problem.shapes[2]) * (problem.k + 30) > MOST_STATED_TERMS
            plan = problems.check(self.rng, problem, problems.BoundedTrial if is_slow else None)
        traits = [("trait", each) for each in traits_of(problem)]
        return size, ("route", self.route), ("shape", self.shape_class), ("kernel", plan.sku.kernel.split()[0]), *traits


def cpu_family(rng, count, is_large, kernels):
    """Unrelated problems, on one instruction set and thread count."""
    ag.set_instruction_set(pick(rng, [None, *cpu.instruction_sets()]))
    ag.set_num_threads(pick(rng, [1, 2, 3, 7]))
    for _ in range(count):
        with (kind := Kind(rng, "cpu", is_large)).planned():
            yield kind.check(kind.draw())


def gpu_family(rng, count, is_large, kernels):
    """A problem, and those of its relatives that need few other kernels."""
    kind, members, passed_over, limit = Kind(rng, "cuda", is_large), [], 0, None
    how = "two_sms" if is_large and kind.shape_class != "many_tiles" else pick(rng, [None, "two_sms", "any_tile"])
    # Only this pipeline may refuse a problem.
    may_refuse = kind.preference.pipeline == "skinny" and kind.route in ("plain", "weights", "scaled")
    reasons = (NeedsAnotherKernel, ag.Unsupported) if may_refuse else NeedsAnotherKernel
    with steered(how, int(rng.integers(1000))), kind.planned():
        while len(members) < count:
            problem = kind.draw(members, boldness=0.8 / (1 + passed_over / 12))
            try:
                with _few_kernels(kernels, limit):
                    outcome = kind.check(problem)
            except reasons:
                passed_over += 1
                continue
            limit = limit or len(kernels) + MOST_KERNELS
            yield *outcome, ("new in", "data alone" if problem in members else "shape or layout")
            members.append(problem)


@contextlib.contextmanager
def _few_kernels(kernels, limit):
    """Add a problem's kernels to the family's, or raise `NeedsAnotherKernel` if they would pass the limit."""
    kernel_on, wanted = loading.kernel_on, set(kernels)

    def counting(device, source):
        wanted.add(source)
        if limit is not None and len(wanted) > limit:
            raise NeedsAnotherKernel
        return kernel_on(device, source)

    with mock.patch.object(loading, "kernel_on", counting):
        yield
    kernels |= wanted


def pretend_family(*arguments):
    """Nothing is computed, so each answer is compared and the verdict is dropped."""
    check = Kind.check

    def ignore(*_, **__):
        pass

    def unjudged(kind, problem):
        with contextlib.suppress(AssertionError):
            return check(kind, problem)
        return ()

    with (
        recording.as_cupy(),
        mock.patch.object(problems, "assert_everywhere", ignore),
        mock.patch.object(Kind, "check", unjudged),
    ):
        yield from gpu_family(*arguments)


def run_family(device, seed, number, count):
    """How many problems passed, their tallies, their kernels, and the report of one that did not pass."""
    family = {"cpu": cpu_family, "cuda": gpu_family, "pretend": pretend_family}[device]
    passed, tallies, kernels, report = 0, collections.Counter(), set(), None
    try:
        for entries in family(np.random.default_rng([seed, number]), count, number % 10 == 9, kernels):
            passed += 1
            tallies.update(entries)
    except Exception:
        report = f"--family {number} failed:\n{traceback.format_exc(limit=-3)}"
    return passed, tallies, kernels, report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=FAMILY_SIZES, default="cpu")
    parser.add_argument("--problems", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family", type=int)
    parser.add_argument("--family-size", type=int, help="Smaller families try more kernels, and compile for longer.")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 16))
    options = parser.parse_args()

    size, start = options.family_size or FAMILY_SIZES[options.device], time.monotonic()
    counts = dict(enumerate(min(size, options.problems - first) for first in range(0, options.problems, size)))
    counts = counts if options.family is None else {options.family: size}
    os.environ.update(WORKER_ENVIRONMENT)
    passed, failures, tallies, kernels = 0, 0, collections.Counter(), set()
    with concurrent.futures.ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        families = [pool.submit(run_family, options.device, options.seed, *each) for each in counts.items()]
        for done, family in enumerate(concurrent.futures.as_completed(families), 1):
            count, tally, sources, report = family.result()
            passed, tallies, kernels = passed + count, tallies + tally, kernels | sources
            if done % max(len(families) // 20, 1) == 0:
                print(f"{passed:,} after {time.monotonic() - start:.0f} s", flush=True)
            if report:
                failures += 1
                print(report, flush=True)
    tallies.update(("compiled", source.file.removesuffix(".cuh")) for source in kernels)
    for title in sorted({title for title, _ in tallies}):
        print(f"{title}:", ", ".join(f"{n:,} {name}" for (of, name), n in tallies.most_common() if of == title))
    verdict = "were rehearsed" if options.device == "pretend" else f"agree with the reference on {options.device}"
    seconds, busy = time.monotonic() - start, sum(os.times()[2:4])
    print(
        f"{passed:,} problems {verdict}; {failures} failed; {len(kernels):,} kernels; {seconds:.0f} s ({busy:.0f} busy)"
    )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
