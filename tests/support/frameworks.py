"""PyTorch and JAX behind one interface, so that each test of gradients runs on both."""

import contextlib

import numpy as np
import pytest

from support.devices import cuda_torch


class Torch:
    name = "torch"

    def __init__(self, device):
        self.xp = cuda_torch() if device == "cuda" else pytest.importorskip("torch")
        self.device, functional = device, self.xp.nn.functional
        self.activations = {"relu": functional.relu, "gelu": functional.gelu, "silu": functional.silu}

    def doubles(self):
        return contextlib.nullcontext()

    def array(self, values, dtype=None):
        array = self.xp.tensor(values, device=self.device)
        return array.to(getattr(self.xp, dtype)) if dtype else array

    def host(self, array):
        return array.detach().to(self.xp.complex128 if array.is_complex() else self.xp.float64).cpu().numpy()

    def vjp(self, function, arrays, weights):
        """The result, and the gradients of `(weights * result).real.sum()`, which are complex as JAX's are."""
        arrays = [array.detach().requires_grad_() for array in arrays]
        result = function(*arrays)
        found = self.xp.autograd.grad(result, arrays, weights.to(result.dtype).conj())
        return result, [each.conj_physical() for each in found]


class Jax:
    name = "jax"

    def __init__(self, device):
        self.jax = pytest.importorskip("jax")
        self.xp, self.device, nn = self.jax.numpy, self.jax.devices(device)[0], self.jax.nn
        self.activations = {"relu": nn.relu, "gelu": lambda x: nn.gelu(x, approximate=False), "silu": nn.silu}

    def doubles(self):
        return self.jax.enable_x64(True)

    def array(self, values, dtype=None):
        return self.jax.device_put(np.asarray(values, dtype and getattr(self.xp, dtype)), self.device)

    def host(self, array):
        return np.asarray(array).astype(np.complex128 if array.dtype.kind == "c" else np.float64)

    def vjp(self, function, arrays, weights):
        def both(arrays, weights):
            result, pull = self.jax.vjp(function, *arrays)
            return result, pull(weights.astype(result.dtype))

        return self.jax.jit(both)(arrays, weights)


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
