"""Train a small network on handwritten digits under `jax.jit`, with all its products in narrow formats.

python examples/train_digits_jax.py [--steps 200]

The 1,797 images of 8x8 pixels ship with scikit-learn. A quarter of them are kept for the test.
"""

import argparse
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import anygemm as ag

BATCH, SIZES = 64, ((128, 64), (10, 128))
POWERS_OF_TWO = ag.Format.from_fields(3, 0)  # A sign and three bits of exponent.
Layers = list[tuple[jax.Array, jax.Array]]


class Formats(NamedTuple):
    values: Any  # Of the weights and the activations.
    gradients: Any
    block: tuple[int, int] | None = None
    is_stochastic: bool = False


RUNS = {
    "bfloat16": Formats("bfloat16", "bfloat16"),
    "fp8": Formats("e4m3", "e5m2", (1, -1)),
    "MXFP4": Formats("mxfp4", "mxfp4"),
    "MXFP4, stochastic": Formats("mxfp4", "mxfp4", is_stochastic=True),
    "own e3m0": Formats(POWERS_OF_TWO, POWERS_OF_TWO, (1, -1)),
}


def product(formats: Formats, a: jax.Array, a_format: Any, b: jax.Array, **dice: Any) -> jax.Array:
    """`a @ b.T`, with both quantized along their last axis, which is this product's K."""
    if a_format == "bfloat16":
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    else:
        a = ag.quantize(a, a_format, block=formats.block, **dice)
        b = ag.quantize(b, formats.values, block=formats.block)
    return ag.matmul(a, b.T, out_format="float32")


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def linear(formats: Formats, x: jax.Array, weight: jax.Array, key: jax.Array) -> jax.Array:
    return product(formats, x, formats.values, weight)


def forward(formats: Formats, x: jax.Array, weight: jax.Array, key: jax.Array) -> Any:
    return linear(formats, x, weight, key), (x, weight, key)


def backward(formats: Formats, kept: Any, gradient: jax.Array) -> Any:
    x, weight, key = kept
    dice = {"rounding": "stochastic", "seed": key} if formats.is_stochastic else {}
    for_x = product(formats, gradient, formats.gradients, weight.T, **dice)
    return for_x, product(formats, gradient.T, formats.gradients, x.T, **dice), None


linear.defvjp(forward, backward)


def logits(formats: Formats, layers: Layers, x: jax.Array, key: jax.Array) -> jax.Array:
    (first, first_bias), (second, second_bias) = layers
    keys = jax.random.split(key)
    return linear(formats, jax.nn.relu(linear(formats, x, first, keys[0]) + first_bias), second, keys[1]) + second_bias


@partial(jax.jit, static_argnums=0)
def step(formats: Formats, layers: Layers, speeds: Layers, batch: Any, rate: float, key: jax.Array) -> Any:
    """Gradient descent with momentum."""
    images, labels = batch

    def loss(layers: Layers) -> jax.Array:
        return -(jax.nn.log_softmax(logits(formats, layers, images, key)) * jax.nn.one_hot(labels, 10)).sum(1).mean()

    speeds = jax.tree.map(lambda speed, gradient: 0.9 * speed + gradient, speeds, jax.grad(loss)(layers))
    return jax.tree.map(lambda value, speed: value - rate * speed, layers, speeds), speeds


def train(formats: Formats, images: np.ndarray, labels: np.ndarray, steps: int) -> Layers:
    rng = np.random.default_rng(0)
    start = [(rng.standard_normal((n, k), np.float32) / k**0.5, np.zeros(n, np.float32)) for n, k in SIZES]
    layers, speeds = jax.device_put((start, jax.tree.map(np.zeros_like, start)))
    for number, rows in enumerate(rng.integers(len(images), size=(steps, BATCH))):
        batch, rate = (images[rows], labels[rows]), 0.2 * (1 - number / steps)
        layers, speeds = step(formats, layers, speeds, batch, rate, jax.random.key(number))
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    pixels, labels = load_digits(return_X_y=True)
    images, is_test = (pixels / 16).astype(np.float32), np.arange(len(pixels)) % 4 == 0
    print(f"{steps} steps on {jax.default_backend()}, tested on {is_test.sum()} other digits")
    for name, formats in RUNS.items():
        layers = train(formats, images[~is_test], labels[~is_test], steps)
        scores = logits(formats, layers, jnp.asarray(images[is_test]), jax.random.key(0))
        print(f"{name:18} {(scores.argmax(1) == labels[is_test]).mean():.1%} correct")


if __name__ == "__main__":
    main()
