"""Train a small network on handwritten digits with PyTorch, with all its products in narrow formats.

python examples/train_digits.py [--steps 200] [--device cpu]

The 1,797 images of 8x8 pixels ship with scikit-learn. A quarter of them are kept for the test.
"""

import argparse
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

import anygemm as ag

BATCH, WIDTH = 64, 128
POWERS_OF_TWO = ag.Format.from_fields(3, 0)  # A sign and three bits of exponent.


def all_in(format: Any, **others: Any) -> dict[str, Any]:
    return {"weights": format, "activations": format, "gradients": format, **others}


RUNS = {
    "bfloat16": None,
    "fp8": all_in("e4m3", gradients="e5m2"),
    "MXFP4": all_in("mxfp4"),
    "MXFP4, stochastic": all_in("mxfp4", gradient_rounding="stochastic"),
    "own e3m0": all_in(POWERS_OF_TWO),
}


def train(formats: dict[str, Any] | None, images: torch.Tensor, labels: torch.Tensor, steps: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10)).to(images.device)
    if formats:
        ag.torch.quantize_training_(model, **formats)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for batch in torch.randint(len(images), (steps, BATCH)):
        with torch.autocast(images.device.type, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return ag.torch.freeze_(model) if formats else model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32, device=arguments.device)
    labels = torch.tensor(digits, device=arguments.device)
    is_test = torch.arange(len(images)) % 4 == 0
    print(f"{arguments.steps} steps on {arguments.device}, tested on {is_test.sum()} other digits")
    for name, formats in RUNS.items():
        model = train(formats, images[~is_test], labels[~is_test], arguments.steps)
        with torch.no_grad(), torch.autocast(images.device.type, torch.bfloat16):
            is_right = model(images[is_test]).argmax(1) == labels[is_test]
        print(f"{name:18} {is_right.float().mean():.1%} correct")


if __name__ == "__main__":
    main()
