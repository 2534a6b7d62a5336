"""The data, our call and the peers' calls for each of `cpu_cases`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import anygemm as ag
from anygemm.bench.check import Samples, WrongResult
from anygemm.bench.cpu_cases import JobCase, ModelCase
from anygemm.bench.cpu_peers import Array, Peer, matmul_nbits
from anygemm.formats.table import Format

_NEW_TOKENS = 16
_LAYER_SLACK, _MODEL_SLACK = 0.1, 0.2  # Of a typical result. Rounding activations to int8 costs about a tenth of this.


class Job(NamedTuple):
    """`check` takes what a side reads, and raises `WrongResult`. A call stands for so many `steps`."""

    ours: Peer
    peers: Mapping[str, Callable[[], Peer]]
    check: Callable[[Any], None]
    plan: ag.GemmPlan | None = None
    steps: int = 1


def job_of(case: JobCase | ModelCase) -> Job:
    """Generate the data of a case."""
    if isinstance(case, ModelCase):
        return _model(case)
    jobs = {"Linear": _layer, "weights": _weights, "cast": _cast}
    return jobs.get(case.job, _product)(case, np.random.default_rng(0))


def _called(function: Callable[..., Any], *arguments: Any, **options: Any) -> Peer:
    call = partial(function, *arguments, **options)
    return Peer(call, call)


def _torch() -> Any:
    import torch

    torch.set_num_threads(ag.get_num_threads())
    return torch


def _wide(values: Any) -> Array:
    return np.asarray(values.double() if hasattr(values, "double") else values, np.float64)


def _check_close(expected: Any, slack: float, got: Any, typical: float = 0) -> None:
    exact = _wide(expected)
    if not (worst := np.abs(_wide(got) - exact).max() / (typical or exact.std())) <= slack:
        raise WrongResult(f"an element is off by {worst:.3g} of a typical one")


def _product(case: JobCase, random: np.random.Generator) -> Job:
    a: Any
    b: Any
    if case.job == "gram":
        torch = _torch()
        a = torch.from_numpy(random.integers(-128, 128, (case.m, case.k), np.int8))
        b, peers = a.T, {"torch._int_mm": torch._int_mm}
    elif case.format is Format.bfloat16:
        torch = _torch()
        a, w = (torch.from_numpy(random.standard_normal((rows, case.k))).bfloat16() for rows in (case.m, case.n))
        b, peers = w.T, {"torch.matmul": torch.matmul}
    else:
        a = random.standard_normal((*case.a_rows, case.k), np.float32)
        b, peers = random.standard_normal((*case.a_rows[:-1], case.k, case.n), np.float32), {"numpy.matmul": np.matmul}
    if case.job == "dot":  # Every sample would be a copy of both vectors.
        a, b = a[0], b[:, 0].copy()
        check = partial(_check_close, _wide(a) @ _wide(b), 2.0**-13, typical=case.k**0.5)
    else:
        check = partial(Samples(dataclasses.replace(case, n=b.shape[-1]), a, b.mT, _wide).check, format=case.format)
    others = {name: partial(_called, function, a, b) for name, function in peers.items()}
    options: dict[str, Any] = {"preference": case.preference} if case.preference else {}
    return Job(_called(ag.matmul, a, b, **options), others, check, ag.plan(a, b, **options))


def _weights(case: JobCase, random: np.random.Generator) -> Job:
    """The peer is int4 with the same groups. Its values are others, so each side checks itself as it is read."""
    assert case.w_scheme
    a, values = (random.standard_normal((rows, case.k), np.float32) for rows in (case.m, case.n))
    int4 = ag.quantize(values, "int4", block=case.w_scheme.block)
    if case.w_scheme.format == "bin":
        narrow = ag.view(ag.cast(values, "bin"), "bin", scale=int4.scale, block=int4.block)
    else:
        narrow = ag.quantize(values, case.w_scheme.format, block=case.w_scheme.block)

    def side(weight: ag.Tensor) -> Peer:
        call, samples = partial(ag.matmul, a, ag.prepare(weight).T), Samples(case, a, ag.dequantize(weight), _wide)
        return Peer(call, lambda: samples.check(call(), case.format))

    return Job(side(narrow), {"our int4": partial(side, int4)}, lambda _: None, ag.plan(a, narrow.T))


def _layer(case: JobCase, random: np.random.Generator) -> Job:
    from anygemm.torch import Linear

    assert case.w_scheme
    x, values = (random.standard_normal((rows, case.k), np.float32) for rows in (case.m, case.n))
    weight = ag.quantize(values, case.w_scheme.format, block=case.w_scheme.block)
    return Job(
        _called(Linear(weight, activations="int8"), _torch().from_numpy(x)),
        {"onnxruntime MatMulNBits": partial(matmul_nbits, x, weight.data, weight.scale, ag.get_num_threads())},
        partial(_check_close, x @ ag.dequantize(weight).T, _LAYER_SLACK),
        ag.plan(ag.quantize(x, "int8", block=(1, -1)), weight.T),
    )


def _cast(case: JobCase, random: np.random.Generator) -> Job:
    torch = _torch()
    x = torch.from_numpy(random.standard_normal((case.m, case.k), np.float32))
    call, peer = partial(ag.cast, x, case.format), _called(x.to, getattr(torch, case.format))
    return Job(Peer(call, lambda: call().data), {"torch": lambda: peer}, partial(_check_close, peer.read(), 0))


def _model(case: ModelCase) -> Job:
    """Every side has the quantized weights' values, so their logits differ only by the rounding of activations."""
    import transformers

    from anygemm.torch import Linear, quantize_

    torch = _torch()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=case.vocabulary,
        hidden_size=case.k,
        intermediate_size=case.n,
        num_hidden_layers=case.layers,
        num_attention_heads=case.heads,
        num_key_value_heads=case.cached_heads,
        tie_word_embeddings=True,
    )
    plain = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    ours = quantize_(copy.deepcopy(plain), "int4", (1, 32), "int8", skip=("embed_tokens", "lm_head"))
    for name, layer in ours.named_modules():
        if isinstance(layer, Linear):
            plain.get_submodule(name).weight.copy_(layer.weight)
    if case.head:
        ours.lm_head = Linear(ag.quantize(ours.lm_head.weight, case.head, block=(1, -1)), activations="int8")
    tokens = torch.randint(case.vocabulary, (1, min(case.m, case.context)))

    def side(model: Any) -> Peer:
        def logits() -> Any:
            return model(tokens, logits_to_keep=1).logits

        counts = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        generate = partial(model.generate, tokens, do_sample=False, pad_token_id=0, **counts)
        return Peer(generate if case.m == 1 else logits, logits)

    peers = {"torch float32": lambda: side(plain), "torch bfloat16": lambda: side(copy.deepcopy(plain).bfloat16())}
    check = partial(_check_close, side(plain).read(), _MODEL_SLACK)
    return Job(side(ours), peers, check, steps=_NEW_TOKENS if case.m == 1 else 1)
