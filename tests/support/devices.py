"""What the GPU under test can run."""

import functools

import pytest


def skip_unless_runnable(preference):
    """Skip a test that asks for the Hopper pipeline on another chip."""
    if preference and preference.pipeline == "wgmma" and _compute_capability() != "90":
        pytest.skip(f"wgmma needs a Hopper GPU, not sm_{_compute_capability()}")


def cuda_torch():
    """PyTorch, if it can use the GPU."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA support")
    return torch


@functools.cache
def _compute_capability():
    return pytest.importorskip("cupy").cuda.Device().compute_capability
