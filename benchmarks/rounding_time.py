"""Time to search and to calibrate on a GPU, for a few layers of Llama 3 8B's shapes with random weights."""

import argparse
import copy
import time
import warnings

import torch
import transformers

import anygemm as ag

SHAPES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LAYERS, VOCABULARY = 32, 128256
SEARCH = {"block": (1, 32), "scale_format": "auto", "method": "search"}


def seconds(model, **options):
    model = copy.deepcopy(model)
    torch.cuda.synchronize()
    start = time.perf_counter()
    ag.torch.quantize_(model, **SEARCH, **options)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    count = parser.parse_args().layers
    warnings.simplefilter("ignore")
    config = transformers.LlamaConfig(**SHAPES, num_hidden_layers=count, vocab_size=VOCABULARY)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    batches = list(torch.randint(VOCABULARY, (64, 1, 2048), device="cuda"))
    print(f"{torch.cuda.get_device_name()}; the first call, which compiles: {seconds(model):.1f} s")
    for name, options in (("search", {}), ("calibration on 64 x 2,048 tokens", {"calibration": batches})):
        layers = seconds(model, skip="lm_head", **options)
        head = seconds(model, skip="layers", **options)
        whole = layers / count * LAYERS + head
        print(f"{name}: {count} layers {layers:.2f} s, the head {head:.2f} s; {LAYERS} layers would take {whole:.0f} s")


if __name__ == "__main__":
    main()
