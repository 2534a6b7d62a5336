"""Classify handwritten digits by nearest neighbour, through an int8 product and through a 1-bit one.

The 1,797 images of 8x8 pixels ship with scikit-learn. Half are the labelled examples, and the rest are the queries.
"""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import anygemm as ag

INK_LEVELS = 16  # A pixel is 0 to 16.


def best_device() -> str:
    try:
        ag.GemmPlan.select(ag.GemmDescriptor(1, 1, 1, "int8", "int8"), "cuda")
    except (ag.DeviceError, ag.Unsupported):
        return "cpu"
    return "cuda"


def multiply(a: Any, b: Any, expected: NDArray[np.int64], device: str) -> tuple[NDArray[np.int32], str]:
    """The product, checked against NumPy's, and a report of its time and its kernel."""
    ag.matmul(a, b, device=device)  # The first call on a GPU compiles the kernel.
    start = time.perf_counter()
    product = ag.matmul(a, b, device=device)
    milliseconds = 1e3 * (time.perf_counter() - start)
    np.testing.assert_array_equal(product, expected)
    return product, f"{milliseconds:.2f} ms, equal to NumPy\n    kernel: {ag.plan(a, b, device=device).sku}"


def main() -> None:
    device = best_device()
    images, labels = load_digits(return_X_y=True)
    pixels = images.astype(np.int8)
    known, queries = pixels[0::2], pixels[1::2]
    print(f"Classifying {len(queries)} handwritten digits by the nearest of {len(known)} others, on {device}")
    if device == "cuda":
        print("Times include the copies to the GPU and back")

    def accuracy(distances: NDArray[Any]) -> str:
        return f"{np.mean(labels[0::2][distances.argmin(axis=1)] == labels[1::2]):.1%} correct"

    # The squared distance is |q|^2 - 2 q.k + |k|^2, and |q|^2 does not change which k is nearest.
    wide = known.astype(np.int64)
    dots, report = multiply(queries, known.T, queries @ wide.T, device)
    print(f"int8, Euclidean distance: {accuracy((wide**2).sum(axis=1) - 2 * dots)}, {report}")

    # One bit a pixel, set where it is at least half inked: an image is 8 bytes.
    query_ink, known_ink = queries >= INK_LEVELS // 2, known >= INK_LEVELS // 2
    differences = (query_ink[:, None] != known_ink).sum(axis=2)
    distances, report = multiply(ag.cast(query_ink, "bin"), ag.cast(known_ink, "bin").T, differences, device)
    print(f"1 bit, Hamming distance: {accuracy(distances)}, {report}")


if __name__ == "__main__":
    main()
