"""What arrays need from the layers above them, which they may not import. `anygemm.api` fills it in."""

from collections.abc import Callable
from typing import Any


class Services:
    """Late-bound entry points."""

    matmul: Callable[[Any, Any], Any]
    gpu_memory: Callable[[], Any]  # Loads `anygemm.cuda.runtime.memory`.


services = Services()
