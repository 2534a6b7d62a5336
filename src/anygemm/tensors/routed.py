"""A layer of experts on a GPU, in two native calls: from the tokens to each expert's rows, and from those back."""

from __future__ import annotations

import math
from collections.abc import Mapping

from anygemm import cuda
from anygemm.arrays.buffer import Buffer, by_slot
from anygemm.arrays.results import Output
from anygemm.contract.program import Binding
from anygemm.cuda import routing
from anygemm.formats.storage import Storage
from anygemm.formats.table import Format
from anygemm.runtime.calls import Call
from anygemm.runtime.devices import common_device
from anygemm.tensors.fused import LayerOptions, layer_product


def to_experts(buffers: Mapping[str, Buffer], options: LayerOptions) -> Call:
    """Each row of "a" times each matrix of "b" that its row of "chosen" names.

    The results are the products, sorted by expert; the end of each expert's rows; and the place of each choice.
    """
    given = dict(buffers)
    x, chosen, device = given["a"], given.pop("chosen").storage, common_device(by_slot(buffers))
    count, experts, target = math.prod(chosen.shape), given["b"].storage.shape[0], cuda.target_of(device)
    offsets, places = (
        Output(x.library, Storage.dense(Format.int32, each), device) for each in ((experts,), chosen.shape)
    )
    given["offsets"] = x._replace(storage=offsets.storage, pointer=0)
    shape = count, x.storage.shape[1]

    product = layer_product(given | {"a": x._replace(storage=x.storage._replace(shape=shape))}, options)
    if indexed := routing.with_indexed_a(product.plan._program):
        multiply = indexed.bind(product.operands)
    else:
        rows = Storage.dense(x.storage.format, shape)
        product = layer_product(given | {"a": x._replace(storage=rows, pointer=0)}, options)
        gather = routing.mix_rows(x.storage, x.pointer, count, None, target)
        multiply = (
            Binding(scratch={"gathered": rows.extent[1]})
            .then(gather.renamed({"source": "a", "places": "a_rows", "out": "gathered"}))
            .then(product._binder(None)().renamed({"a": "gathered"}))
        )
    binding = Binding(scratch={"a_rows": 4 * count}).then(routing.sort_choices(chosen, experts, target)).then(multiply)
    results = {**product._results, "offsets": offsets, "places": places}
    return Call(x.library, device, tuple(by_slot(buffers)), lambda: binding, results=results)


def from_experts(buffers: Mapping[str, Buffer], options: LayerOptions) -> Call:
    """The grouped product of "a" and "b", and then each token's sum of the rows in its "places", times its "shares"."""
    given, device = {name: each for name, each in buffers.items() if name != "places"}, common_device(by_slot(buffers))
    library, shares = given["a"].library, given.pop("shares").storage
    product = layer_product(given, options)
    rows, tokens = product._results["out"].storage, shares.shape[0]
    binding = (
        Binding(scratch={"products": rows.extent[1]})
        .then(product._binder(None)().renamed({"out": "products"}))
        .then(routing.mix_rows(rows, 0, tokens, shares, cuda.target_of(device)).renamed({"source": "products"}))
    )
    result = Output(library, Storage.dense(rows.format, (tokens, rows.shape[1])), device)
    return Call(library, device, tuple(by_slot(buffers)), lambda: binding, results={"out": result})
