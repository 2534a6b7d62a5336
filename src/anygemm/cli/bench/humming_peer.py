"""humming-kernels as the peer of bfloat16 by int4."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from humming.forward import humming_forward
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

from anygemm.cli.bench.torch_operands import Contender


def contender(a: Any, w: Any, check: Callable[[Any], None]) -> Contender:
    """Its product of `a` and the quantized tensor `w`: the same codes, with the scales rounded to bfloat16."""
    (m, k), n = a.shape, w.shape[0]
    scheme = {"dtype": "int4", "group_size": w.block[1]}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=scheme, torch_dtype=a.dtype).to(a.device)
    offset_codes = w.data ^ 0x88  # It stores each code plus 8.
    layer.load_from_tensors({"weight": offset_codes.view(torch.int32), "weight_scale": w.scale.to(a.dtype)})
    layer.transform()
    # Its own choice for this M. Left to itself it makes the same one, after compiling a kernel for every other M.
    tuning = json.dumps(get_heuristics_config(layer.humming_config, shape_m=m))
    forward = partial(humming_forward, layer.humming_config, locks=layer.locks, tuning_config=tuning)
    inputs = (a, layer.weight.data, layer.weight_scale.data)
    return Contender("humming-kernels", inputs, partial(partial, forward), check, tuning)
