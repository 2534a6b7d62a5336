"""Other libraries' products on the CPU, each at its fastest: weights packed once, and every thread at work."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Peer(NamedTuple):
    """`call` multiplies, into memory that `read` then returns as one matrix."""

    call: Callable[[], object]
    read: Callable[[], Any]


def _numkong(a: Array, w: Array, threads: int) -> Peer:
    import numkong

    bits = a.dtype == np.uint8
    pack = numkong.hammings_pack if bits else numkong.dots_pack
    multiply = numkong.hammings_packed if bits else numkong.dots_packed
    # NumKong leaves threading to its caller. Too few rows of `a` to share out are met by sharing those of `w`.
    if len(a) >= threads:
        packed = pack(w)
        pieces, axis = [(a[rows], packed) for rows in _split(len(a), threads)], 0
    else:
        pieces, axis = [(a, pack(w[rows])) for rows in _split(len(w), threads)], 1
    outs = [multiply(*piece) for piece in pieces]
    tasks = [partial(multiply, *piece, out=out) for piece, out in zip(pieces, outs, strict=True)]
    return Peer(_in_parallel(tasks), lambda: np.concatenate([np.asarray(out) for out in outs], axis))


def _faiss(a: Array, w: Array, threads: int) -> Peer:
    import faiss

    out = np.empty((len(a), len(w)), np.int32)

    def distances(rows: slice) -> None:  # `hammings` itself uses one thread.
        pointer = faiss.swig_ptr
        faiss.hammings(pointer(a[rows]), pointer(w), len(a[rows]), len(w), a.shape[1], pointer(out[rows]))

    return Peer(_in_parallel([partial(distances, rows) for rows in _split(len(a), threads)]), lambda: out)


def _torch(a: Array, w: Array, threads: int) -> Peer:
    import torch

    torch.set_num_threads(threads)
    out = torch.empty((len(a), len(w)), dtype=torch.int32)
    return Peer(partial(torch._int_mm, torch.from_numpy(a), torch.from_numpy(w).T, out=out), out.numpy)


def _blas(a: Array, w: Array, threads: int) -> Peer:
    out = np.empty((len(a), len(w)), np.float32)
    return Peer(partial(np.matmul, a, w.T, out=out), lambda: out)


def _onnxruntime(a: Array, w: Array, threads: int, *, signed_weights: bool) -> Peer:
    """int8 as uint8 with a zero point of 128. Signed weights are faster, but saturate on chips without VNNI."""
    a, out = a.view(np.uint8) ^ 128, np.empty((len(a), len(w)), np.int32)
    b, b_zero = (w.T, np.array(0, np.int8)) if signed_weights else (w.T.view(np.uint8) ^ 128, np.array(128, np.uint8))
    constants = {"b": np.ascontiguousarray(b), "a_zero": np.array(128, np.uint8), "b_zero": b_zero}
    return _onnx_node("MatMulInteger", a, constants, out, threads)


def matmul_nbits(a: Array, codes: Array, scales: Array, threads: int) -> Peer:
    """onnxruntime on int4 weights, at the accuracy level that quantizes `a` to int8. Its codes are ours plus 8."""
    (n, groups), k = scales.shape, a.shape[1]
    constants = {"b": (codes ^ 0x88).reshape(n, groups, -1), "scales": scales.ravel()}
    options = {"domain": "com.microsoft", "K": k, "N": n, "bits": 4, "block_size": k // groups, "accuracy_level": 4}
    return _onnx_node("MatMulNBits", a, constants, np.empty((len(a), n), np.float32), threads, **options)


def _onnx_node(name: str, a: Array, constants: dict[str, Array], out: Array, threads: int, **attributes: Any) -> Peer:
    import onnxruntime
    from onnx import helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node(name, ["a", *constants], ["out"], **attributes)],
        "product",
        [helper.make_tensor_value_info("a", helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)],
        [helper.make_tensor_value_info("out", helper.np_dtype_to_tensor_dtype(out.dtype), out.shape)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    sets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=8, opset_imports=sets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or they spin through our turn.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("a", a)
    binding.bind_output("out", "cpu", 0, out.dtype.type, out.shape, out.ctypes.data)

    def run() -> Array:
        session.run_with_iobinding(binding)
        return out  # The binding holds only its address, so the call must keep it alive.

    return Peer(run, lambda: out)


def _split(count: int, parts: int) -> list[slice]:
    edges = sorted({count * part // parts for part in range(parts + 1)})
    return [slice(start, end) for start, end in pairwise(edges)]


def _in_parallel(tasks: Sequence[Callable[[], object]]) -> Callable[[], None]:
    pool = ThreadPoolExecutor(len(tasks))

    def run() -> None:
        futures = [pool.submit(task) for task in tasks[1:]]
        tasks[0]()
        for future in futures:
            future.result()

    return run


def _matmul(a: Array, w: Array, threads: int) -> Peer:
    call = partial(np.matmul, a, w.T)
    return Peer(call, call)


# Each takes `a`, `w` and a thread count. uint8 arrays hold packed bits.
PEERS: dict[str, Callable[[Array, Array, int], Peer]] = {
    "NumKong": _numkong,
    "faiss": _faiss,
    "float32 BLAS": _blas,
    "numpy.matmul": _matmul,
    "torch._int_mm": _torch,
    "onnxruntime u8u8": partial(_onnxruntime, signed_weights=False),
    "onnxruntime u8s8": partial(_onnxruntime, signed_weights=True),
}
