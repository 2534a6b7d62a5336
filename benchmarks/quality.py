"""How much each way of rounding changes a language model: the table in docs/models.md.

The calibration and the first text are different pages of the Python language reference, which ships with Python. The
second text is the Apache licence. Needs the extra `models`, and bitsandbytes for its NF4.
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics

import bitsandbytes.functional
import gguf
import torch
import transformers

import anygemm as ag

WINDOW = 512
Q4_0 = gguf.GGMLQuantizationType.Q4_0
PEERS = {
    "llama.cpp's Q4_0": lambda weight: torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), Q4_0), Q4_0)),
    "bitsandbytes' NF4": lambda weight: bitsandbytes.functional.dequantize_4bit(
        *bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
    ),
}


def ways(calibration):
    """The arguments of `quantize_`."""
    searched = {"block": (1, 32), "scale_format": "float16", "method": "search"}
    return {
        "`quantize_` as it comes: int4, groups of 128": {},
        "`Config()`: int4, groups of 32, searched": searched,
        "`Config(calibration=...)`": searched | {"calibration": calibration},
        '`Config("uint3", zero_point=True, calibration=...)`': searched
        | {"weights": "uint3", "zero_point": True, "calibration": calibration},
    }


def scores(model, original, windows):
    """The mean KL divergence from the original, and the perplexity."""
    divergence = loss = 0.0
    for window, expected in zip(windows, original, strict=True):
        got = model(window[None], use_cache=False).logits[0].log_softmax(-1)
        divergence += (expected.exp() * (expected - got)).sum(-1).mean().item()
        loss += torch.nn.functional.nll_loss(got[:-1], window[1:]).item()
    return divergence / len(windows), math.exp(loss / len(windows))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    name = parser.parse_args().model
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    manual, licence = (
        tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
        for text in ("\n".join(topics.values())[:250_000], (Path(__file__).parents[1] / "LICENSE").read_text())
    )
    calibration = [manual[None, start : start + WINDOW] for start in range(14_000, 46_000, 2000)]
    texts = [manual[start : start + WINDOW] for start in (0, 4000, 8000, 48_000, 52_000)], licence.split(WINDOW)[:4]
    expected = [[original(window[None]).logits[0].log_softmax(-1) for window in text] for text in texts]

    def report(label, model):
        found = [scores(model, *pair) for pair in zip(expected, texts, strict=True)]
        print(f"| {label} |", " | ".join(f"{kl:.3f} | {perplexity:.2f}" for kl, perplexity in found), "|", flush=True)

    report("Original", original)
    for label, rounded in PEERS.items():
        model = copy.deepcopy(original)
        for layer in model.base_model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.copy_(rounded(layer.weight.detach()))
        report(label, model)
    for label, options in ways(calibration).items():
        report(label, ag.torch.quantize_(copy.deepcopy(original), **options, skip="lm_head"))


if __name__ == "__main__":
    main()
