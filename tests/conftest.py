"""Skips GPU tests where there is no GPU, fails them where a GPU is there but their packages are not, and makes
`support` importable from every test folder.
"""

import functools
import importlib.util
import os
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from anygemm.errors import DeviceError

# JAX would otherwise take most of the GPU's memory in each test process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Kernels that no test runs would otherwise be compiled ahead of need. The tests of that ask for it.
os.environ.setdefault("ANYGEMM_COMPILE_THREADS", "0")
# No test downloads anything, and bitsandbytes would ask the hub for a kernel as it is imported.
os.environ.setdefault("HF_HUB_OFFLINE", "1")
sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("support")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    if config.getoption("numprocesses", None):  # Workers inherit this, and would each start a thread for every core.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if reason := _why_no_gpu():
            pytest.skip(reason)
        if missing := [name for name in ("cupy", "torch", "jax") if not importlib.util.find_spec(name)]:
            pytest.fail(f"there is a GPU, but its tests need {', '.join(missing)}; `make test` installs them")


@pytest.fixture
def rng(request):
    """A test's seed is its name, so each can be run again alone."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Each of PyTorch's."""
    if request.param == "cuda":
        importlib.import_module("support.devices").cuda_torch()
    return request.param


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@functools.cache
def _why_no_gpu():
    from anygemm import cuda

    try:
        return None if cuda.device_count() > 0 else "no GPU: the driver reports none"
    except DeviceError as error:
        return f"no GPU: {error}"
