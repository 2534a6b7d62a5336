"""Times compiled JAX functions by the wall clock: many runs are queued, and then the last is awaited."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import anygemm as ag
from anygemm.bench.cases import INT4_GROUPS, Case
from anygemm.bench.check import Samples, WrongResult
from anygemm.bench.jit_cases import JitCase
from anygemm.bench.row import Row
from anygemm.bench.timing import Timer, compare
from anygemm.formats.table import Format

_BURST_SECONDS = 0.05  # Long beside the start of the first run and the wait for the last.
_CHAIN_ERROR = 2.0**-4  # Of the result's norm. Each product rounds to bfloat16; a wrong one leaves nothing in common.


class Racer(NamedTuple):
    """One side of a case. `fetch` makes a NumPy array of a result of `call`, for `check`."""

    name: str
    call: Callable[[], Any]
    check: Callable[[Any], None]
    wait: Callable[[Any], object] = jax.block_until_ready
    fetch: Callable[[Any], Any] = np.asarray

    def seconds(self, repeats: int) -> float:
        """The time of so many calls."""
        start = time.perf_counter()
        for _ in range(repeats):
            result = self.call()
        self.wait(result)
        return time.perf_counter() - start


def measure_jit(row: Row, case: JitCase, device: str) -> None:
    """Check and time the case."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The other cases need the GPU's memory too.
    with jax.default_device(jax.devices(device)[0]):
        ours, peer = racers_of(case, device)
        for each in (ours, peer):
            each.check(each.fetch(each.call()))
        row.peer, row.timing = peer.name, compare(Timer(ours.seconds), Timer(peer.seconds), _BURST_SECONDS)


def racers_of(case: JitCase, device: str) -> tuple[Racer, Racer]:
    """Our side and the peer, on JAX's default device."""
    return _chains(case) if case.chained else _products(case, device)


def _products(case: JitCase, device: str) -> tuple[Racer, Racer]:
    source = np.random.default_rng(0)
    a, w = (source.integers(-128, 128, (rows, case.k), np.int8) for rows in (case.m, case.n))
    samples = Samples(Case(case.format, case.m, case.n, case.k), a, w, lambda values: values.astype(np.float64))
    check, arrays = partial(samples.check, format=Format.int32), (jnp.asarray(a), jnp.asarray(w))
    ours = Racer("anygemm", partial(jax.jit(lambda a, w: ag.matmul(a, w.T)), *arrays), check)
    if case.peer == "jnp":
        own = jax.jit(lambda a, w: jnp.matmul(a, w.T, preferred_element_type=jnp.int32))
        return ours, Racer("jnp.matmul", partial(own, *arrays), check)
    outside = partial(ag.matmul, torch.from_numpy(a).to(device), torch.from_numpy(w).to(device).T)
    return ours, Racer("ag.matmul outside jit", outside, check, _await_torch, lambda result: result.cpu().numpy())


def _await_torch(result: Any) -> None:
    if result.is_cuda:
        torch.cuda.synchronize(result.device)


def _chains(case: JitCase) -> tuple[Racer, Racer]:
    first, *keys = jax.random.split(jax.random.key(0), 1 + case.chained)
    x = jax.random.normal(first, (case.m, case.k), jnp.bfloat16)
    floats = (jax.random.normal(key, (case.k, case.k)) * case.k**-0.5 for key in keys)
    weights = [ag.prepare(ag.quantize(each, case.format, block=INT4_GROUPS.block)) for each in floats]
    values = [ag.dequantize(each, "bfloat16") for each in weights]

    def chain(multiply: Callable[[Any, Any], Any], x: Any, weights: list[Any]) -> Any:
        for weight in weights:
            x = multiply(x, weight.T)
        return x

    expected = np.asarray(chain(partial(jnp.matmul, precision="highest"), x.astype(np.float32), values))

    def check(result: Any) -> None:
        error = np.linalg.norm(result.astype(np.float32) - expected) / np.linalg.norm(expected)
        if not error <= _CHAIN_ERROR:
            raise WrongResult(f"the end of the chain is off by {error:.3g} of its norm")

    return (
        Racer("anygemm", partial(jax.jit(partial(chain, ag.matmul)), x, weights), check),
        Racer("jnp.matmul bfloat16", partial(jax.jit(partial(chain, jnp.matmul)), x, values), check),
    )
