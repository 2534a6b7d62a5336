import pytest


@pytest.fixture(autouse=True)
def quick_xla(request):
    """XLA's optimizer would take most of these tests' time on the CPU. Those on a GPU keep it."""
    if request.node.get_closest_marker("gpu"):
        yield
        return
    config = pytest.importorskip("jax").config
    config.update("jax_disable_most_optimizations", True)
    yield
    config.update("jax_disable_most_optimizations", False)
