"""What the leak check repeats. Each workload gives functions of two sizes and a number, which moves the arrays."""

import functools
import weakref

import numpy as np

import anygemm as ag
from anygemm.cuda.runtime import background, compiler
from support.kernels import launches_of, program_for

LENGTH = 64
SIZES = 512  # The span of N, which makes four times as many shapes as a cache holds.


def _ones(device, dtype, columns=LENGTH):
    ones = np.ones((4 * SIZES, columns), dtype)
    return ones if device == "cpu" else __import__("cupy").asarray(ones)


def _rows(array, count, number):
    return array[number % (2 * SIZES) :][:count]


def _weight(codes, reals, n, number):
    return ag.view(_rows(codes, n, number), "int8", scale=_rows(reals, n, number)[:, :2], block=(1, 32))


def calls(device):
    """Each public call, the long way and then through the launcher."""
    codes, host = _ones(device, np.int8), _ones("cpu", np.int8)
    counts, reals = (_ones(device, dtype, SIZES + 16) for dtype in (np.int32, np.float32))
    index = ag.Index(codes[:SIZES], metric="dot")
    return [
        lambda m, n, number: ag.matmul(_rows(codes, m, number), _rows(codes, n, 7 * number).T, alpha=1 + number / 8),
        lambda m, n, number: ag.matmul(_rows(host, m, number), _rows(host, n, 7 * number).T, device=device),
        lambda m, n, number: ag.matmul(_rows(codes, m, number), _weight(codes, reals, n, number).T),
        lambda m, n, number: ag.topk(_rows(codes, m, number), _rows(codes, n, 7 * number), 3, metric="dot"),
        lambda m, n, number: index.search(_rows(codes, m, number), n // 4),
        lambda m, n, number: ag.quantize(_rows(reals, m, number)[:, :n], "int8", block=(1, 16)),
        lambda m, n, number: ag.cast(_rows(counts, m, number)[:, :n], "int8"),
        lambda m, n, number: ag.ops.bitwise_xor(_rows(counts, m, number)[:, :n], number),
    ]


def launcher(device):
    """Its reader of torch's tensors, its results of each kind, the calls that it hands back, and its launches."""
    import torch

    reals, on_gpu = torch.ones(4 * SIZES, LENGTH, device=device), _ones("cuda", np.float16)
    layer = ag.torch.Linear(ag.quantize(reals[:96], "int4", block=(1, 32)), reals[:96, 0])

    def into(m, n, number):
        ag.matmul(_rows(reals, m, number), _rows(reals, n, number).T, out=reals.new_empty(m, n), alpha=number / 8)

    def with_gradient(m, n, number):
        ag.matmul(_rows(reals, m, number).requires_grad_(), reals[:n].T).sum().backward()

    def refused(m, n, number):
        try:
            ag.matmul(_rows(reals, m, number), reals[:96].T, alpha="x" if number % 2 else 2)
        except ag.InvalidProblem:
            assert number % 2

    return [
        into,
        with_gradient,
        refused,
        lambda m, n, number: layer(_rows(reals, m + number % 5, number)),
        lambda m, n, number: ag.quantize(_rows(reals, n, number), "nvfp4"),
        lambda m, n, number: ag.topk(_rows(reals, m, number), _rows(reals, n, number), 3, metric="dot"),
        lambda m, n, number: ag.matmul(_rows(on_gpu, m + number % 5, number), _rows(on_gpu, n, number).swapaxes(0, 1)),
    ]


def planning(device):
    """Weights that meet several rungs of M, so that threads prepare and compile the rungs between."""
    inputs, codes, reals = _ones("cuda", np.float16), _ones("cuda", np.int8), _ones("cuda", np.float32, 2)

    def climb(m, n, number):
        ag.matmul(_rows(inputs, 2 + number % 10 * 7, number), _weight(codes, reals, n // 16 * 16, number).T)
        background.wait()

    return [climb]


def compiling(device):
    """NVRTC itself, on a thread that ends each time."""
    source = launches_of(program_for("sm_90", 8, 8, 8, "float64", "float64"))[0].source

    def compile_again(m, n, number):
        job = background.COMPILERS.start(functools.partial(compiler.compile_kernel, source))
        background.wait()
        job.result()

    return [compile_again]


def graphs(device):
    """More kinds of step than a model keeps, a cache that grows, and models that come and go."""
    import torch

    from anygemm.torch.hub import replaying, steps
    from support.families import TOKENS, build

    if device == "cpu":  # A step is then called where a GPU would replay it. Like a graph, it must not hold its model.
        capture = steps.DecoderStep.capture
        steps.DecoderStep.capture = lambda step, model, *others: capture(step, weakref.proxy(model), *others)
        steps.has_graphs, steps.capture = lambda _: True, lambda trial, step, device: step

    steps._compiled = lambda model: None  # The prompt's graph is ours to free, and the compiler's caches are not.

    def new_model():
        model = build("LlamaForCausalLM", max_position_embeddings=1024, num_hidden_layers=1)
        return ag.torch.quantize_(model, "int8", (1, 32), embeddings="int8").to(device)

    def generate(model, rows, length, new, **options):
        tokens = TOKENS[:1].repeat(rows, 40)[:, :length].to(device)
        mask = torch.ones_like(tokens)
        ag.torch.generate(model, tokens, attention_mask=mask, max_new_tokens=new, min_new_tokens=new, **options)
        assert replaying._KEPT[model].steps, "no step was captured"

    kept = new_model()

    def session(m, n, number):
        if number % 10 == 0:
            generate(kept, 1, 127, 132)
        elif number % 10 < 3:
            generate(new_model(), 2, m, 3, compile=number % 10 == 1)
        else:
            generate(kept, 2 + number % 10 // 2 + number % 2, m % 100 + 1, 3)

    return [session]


def jax_calls(device):
    """Eager calls in any shape, and compiled ones, with a gradient, on new arrays."""
    import jax

    place = functools.partial(jax.device_put, device=jax.devices(device)[0])
    reals = _ones("cpu", np.float32)
    weight = ag.quantize(place(reals[:96]), "int4", block=(1, 32))
    search = jax.jit(lambda x, w: ag.topk(ag.matmul(x, w.T), ag.fake_quantize(x @ w.T, "mxfp8"), 3, metric="dot"))
    slope = jax.jit(jax.grad(lambda x, w: ag.matmul(x, w.T).sum()))
    return [
        lambda m, n, number: ag.matmul(place(_rows(reals, m, number)), weight.T).block_until_ready(),
        lambda m, n, number: ag.quantize(place(_rows(reals, n, number)), "int8").data.block_until_ready(),
        lambda m, n, number: jax.block_until_ready(search(place(_rows(reals, 8 + number % 2, number)), weight)),
        lambda m, n, number: slope(place(_rows(reals, 8 + number % 2, number)), weight).block_until_ready(),
    ]


def jax_traces(device):
    """The same computation traced and compiled afresh. The handler keeps one job for each shape, by design."""
    import jax

    x = jax.device_put(np.ones((8, LENGTH), np.float32), jax.devices(device)[0])

    def trace(m, n, number):
        jax.jit(lambda x: ag.matmul(x, ag.quantize(x, "int8").T))(x).block_until_ready()
        jax.clear_caches()

    return [trace]
