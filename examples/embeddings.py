"""Embed sentences with int8 weights and activations, and compare the embeddings with the original model's.

The sentences come from the Python language reference, which ships with Python. Needs the extra `models`.
"""

import argparse
import re
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import anygemm as ag

SENTENCES = 256


def embed(model: Any, batch: Any) -> Any:
    """The mean over each sentence's tokens, at unit length."""
    states = model(**batch).last_hidden_state.float()
    return torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    sentences = list(dict.fromkeys(re.findall(r"[A-Z][a-z ,]{40,200}\.", text)))[:SENTENCES]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batch = tokenizer(sentences, padding=True, return_tensors="pt").to(options.device)
    dtype = torch.float32 if options.device == "cpu" else torch.float16
    model = AutoModel.from_pretrained(options.model, dtype=dtype).to(options.device)

    original = embed(model, batch)
    ag.torch.quantize_(model, weights="int8", block=(1, -1), activations="int8", embeddings="int8")
    cosines = (embed(model, batch) * original).sum(1)
    layers = sum(isinstance(module, ag.torch.Linear) for module in model.modules())
    print(f"{options.model} on {options.device}: {layers} layers in int8, {len(sentences)} sentences")
    print(f"cosine to the original's embeddings: mean {cosines.mean():.4f}, least {cosines.min():.4f}")


if __name__ == "__main__":
    main()
