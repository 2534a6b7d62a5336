"""What the GPU under test can run, and which of its kernels a small problem reaches."""

import contextlib
import dataclasses
import functools
import random
from unittest import mock

import pytest

from anygemm import Preference
from anygemm.cpu import selection as cpu_selection
from anygemm.cuda import ladder, selection
from anygemm.runtime.cache import CALLS


def clear_caches():
    """Forget all that was selected, since a test has changed what selection sees."""
    CALLS.clear()
    selection.choose.cache_clear()


@contextlib.contextmanager
def steered(how, seed=0):
    """Make small problems run the GPU kernels that the cost model keeps for other sizes.

    "two_sms" plans for a GPU so small that it takes the tiles of a huge product, many to a block. "any_tile" takes
    the candidate that `seed` picks, however slow. "decoding" does so among those that read `b` where it lies.
    None changes nothing.
    """
    listed = selection.candidates

    def candidates(descriptor, target, preference):
        if how == "two_sms":
            return listed(descriptor, dataclasses.replace(target, multiprocessors=2), preference)
        kernels, chance = listed(descriptor, target, preference), random.Random(seed)
        if how == "decoding":
            kernels = [kernel for kernel in kernels if kernel.reads(kernel.task.operands[1])]
            assert kernels, "no kernel decodes b in registers"
        name = chance.choice(sorted({kernel.name for kernel in kernels}))
        return [chance.choice([kernel for kernel in kernels if kernel.name == name])]

    clear_caches()
    try:
        with mock.patch.object(selection, "candidates", candidates if how else listed):
            yield
    except Exception as error:
        error.add_note(f"steered({how!r}, {seed})")
        raise
    finally:
        clear_caches()


@contextlib.contextmanager
def taking_planes():
    """Make wide integers go through int8 planes, however small the product."""
    clear_caches()
    try:
        with (
            mock.patch.object(selection, "may_take_planes", return_value=True),
            mock.patch.object(selection.CudaWideProgram, "cycles", return_value=0),
            mock.patch.object(ladder, "may_take_planes", return_value=True),
            mock.patch.object(cpu_selection, "planes_are_faster", return_value=True),
        ):
            yield
    finally:
        clear_caches()


def skip_unless_runnable(preference):
    """Skip a test that asks for a Hopper pipeline on another chip."""
    if preference and preference.pipeline in ("wgmma", "weight_only") and _compute_capability() != "90":
        pytest.skip(f"{preference.pipeline} needs a Hopper GPU, not sm_{_compute_capability()}")


def preferring(pipeline, **flags):
    """A preference that the GPU under test can meet."""
    preference = Preference(pipeline=pipeline, **flags)
    skip_unless_runnable(preference)
    return preference


def cuda_torch():
    """PyTorch, which a test with the `gpu` mark cannot do without."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.fail("there is a GPU, but this PyTorch cannot use it; install a CUDA build that suits the driver")
    return torch


@functools.cache
def _compute_capability():
    return pytest.importorskip("cupy").cuda.Device().compute_capability
