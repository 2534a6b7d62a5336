"""Quantize a language model to int8, fp8, int4 and MXFP4, and compare size, perplexity, speed and text.

Perplexity is measured on the Python language reference, which ships with Python. Needs the extra `models`.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anygemm as ag

SCHEMES: dict[str, dict[str, Any] | None] = {
    "original": None,
    "int8": {"weights": "int8", "block": (1, -1)},
    "fp8": {"weights": "fp8", "block": (1, -1)},
    "int4": {},
    "MXFP4": {"weights": "mxfp4"},
}
WINDOW, TIMED_TOKENS = 512, 32


def megabytes(model: Any) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def perplexity(model: Any, tokens: Any) -> float:
    windows = [window for window in tokens.split(WINDOW, dim=1) if window.shape[1] > 1]
    losses = [model(window, labels=window, use_cache=False).loss.item() * (window.shape[1] - 1) for window in windows]
    return math.exp(sum(losses) / (tokens.shape[1] - len(windows)))


def inputs_for(model: Any, tokenizer: Any, prompt: str) -> dict[str, Any]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    return {**inputs, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}


def answer(model: Any, tokenizer: Any, inputs: dict[str, Any]) -> str:
    output = ag.torch.generate(model, **inputs, max_new_tokens=24)
    return " ".join(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).split())


def tokens_a_second(generate: Callable[..., Any], inputs: dict[str, Any]) -> float:
    generate(**inputs, max_new_tokens=2)  # The first call compiles kernels, and captures the step.
    start = time.perf_counter()
    generate(**inputs, min_new_tokens=TIMED_TOKENS, max_new_tokens=TIMED_TOKENS).cpu()
    return TIMED_TOKENS / (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=4 * WINDOW, help="how much text to measure perplexity on")
    parser.add_argument("--prompt", default="What is a matrix?")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be 2 or more")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, : options.tokens].to(options.device)
    print(f"{options.model} on {options.device}, {tokens.shape[1]} tokens. Prompt: {options.prompt}")
    baseline = None
    for name, scheme in SCHEMES.items():
        config = None if scheme is None else ag.torch.Config(**scheme)
        model = AutoModelForCausalLM.from_pretrained(
            options.model, quantization_config=config, device_map=options.device
        )
        size = megabytes(model)
        if model.device.type == "cpu":
            model.float()  # Most CPUs have no bfloat16 arithmetic. The quantized weights stay as they are.
        score = perplexity(model, tokens)
        baseline = baseline or score
        inputs = inputs_for(model, tokenizer, options.prompt)
        speed = f"{tokens_a_second(model.generate, inputs):.0f} tokens a second"
        if model.device.type == "cuda":  # On a CPU, the two calls are the same.
            speed += f", and {tokens_a_second(partial(ag.torch.generate, model), inputs):.0f} by ag.torch.generate"
        print(f"{name:<9}{size:7.1f} MB   perplexity {score:7.2f} ({score / baseline - 1:+.1%})   {speed}")
        print(f"    {answer(model, tokenizer, inputs)}", flush=True)


if __name__ == "__main__":
    main()
