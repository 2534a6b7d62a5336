"""Fixtures that force an instruction set or a thread count."""

import pytest

import anygemm as ag
from anygemm import cpu
from anygemm.cpu.settings import INSTRUCTION_SETS


@pytest.fixture(autouse=True)
def _restore_settings():
    threads = ag.get_num_threads()
    yield
    ag.set_num_threads(threads)
    ag.set_instruction_set(None)


@pytest.fixture(params=INSTRUCTION_SETS)
def every_set(request):
    return _force(request)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    """Leaves out the sets that lie between the best one and AVX2, since those two run most of their kernels."""
    if request.param in ("avx512", "avx512_vnni", "avx_vnni") and request.param != cpu.instruction_sets()[0]:
        pytest.skip("tests with every_set cover it")
    return _force(request)


def _force(request):
    if request.param not in cpu.instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    ag.set_instruction_set(request.param)
    return request.param
