"""Fit a linear model through its normal equations, with the plain product and with the reproducible one.

python examples/least_squares.py [--device cuda] [--rows 20000] [--columns 1000]

The hash is that of the product, `[X y].T @ [X y]`. The reproducible one is the same on every machine.
"""

import argparse
import hashlib
import time

import numpy as np

import anygemm as ag


def measurements(rows: int, columns: int) -> np.ndarray:
    """Correlated features, and in a last column their noisy sum. Whole numbers give every machine the same data."""
    rng = np.random.default_rng(0)
    features = rng.integers(-(2**20), 2**20, (rows, columns)) + 4 * rng.integers(-(2**20), 2**20, (rows, 1))
    target = features @ rng.integers(-3, 4, columns) + rng.integers(-(2**16), 2**16, rows)
    return (np.column_stack([features, target]) / 2**20).astype(np.float32)


def coefficients(normal_equations: np.ndarray) -> np.ndarray:
    """Solved in float64, so that the product is the only source of error."""
    return np.linalg.solve(np.float64(normal_equations[:-1, :-1]), np.float64(normal_equations[:-1, -1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--columns", type=int, default=1000)
    arguments = parser.parse_args()

    data = measurements(arguments.rows, arguments.columns)
    best = coefficients(np.float64(data).T @ np.float64(data))
    print(f"Fitting {arguments.columns} coefficients to {arguments.rows} rows of float32, on {arguments.device}")
    if arguments.device != "cpu":
        print("Times include the copies to the GPU and back")
    for name, preference in (("plain", None), ("reproducible", ag.Preference(reproducible=True))):
        for _ in range(2):  # The first call may compile.
            start = time.perf_counter()
            product = ag.matmul(data.T, data, device=arguments.device, preference=preference)
            seconds = time.perf_counter() - start
        error = np.linalg.norm(coefficients(product) - best) / np.linalg.norm(best)
        digest = hashlib.sha256(product.tobytes()).hexdigest()[:16]
        print(f"{name:12} {seconds * 1e3:8.1f} ms, error of the coefficients {error:.1e}, hash {digest}")


if __name__ == "__main__":
    main()
