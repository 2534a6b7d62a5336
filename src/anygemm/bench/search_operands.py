"""The two sides of a search case on the GPU."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import anygemm as ag
from anygemm.bench.cases import SearchCase
from anygemm.bench.check import WrongResult
from anygemm.bench.search_data import Answers, make_codes
from anygemm.bench.torch_operands import Contender
from anygemm.contract.sku import KernelSku
from anygemm.search.calls import program_of

_USUAL_ROWS = 2**20


class Found(NamedTuple):
    """`data` is the scores, under the name by which the timer wipes any result."""

    data: Any
    indices: Any


class SearchWork:
    """The queries and the database of one case, as bytes on the device."""

    def __init__(self, case: SearchCase, device: str) -> None:
        self._case, self._device = case, device
        if case.data == "random":  # Gigabytes of it are made far sooner on the GPU.
            source = {"dtype": torch.uint8, "device": device, "generator": torch.Generator(device).manual_seed(0)}
            self._codes = tuple(torch.randint(256, (rows, case.k // 8), **source) for rows in (case.m, case.n))
        else:
            self._codes = tuple(torch.from_numpy(each).to(device) for each in make_codes(case))
        queries, database = self._codes
        self._answers = Answers(case, queries, database, lambda tensor: tensor.cpu().numpy())
        self._program = program_of(queries, database, case.best, case.metric)

    @property
    def scratch_bytes(self) -> int | None:
        """The workspace of one search."""
        return self._program.workspace_size if self._program else None

    def sku(self) -> KernelSku | None:
        """What the public call runs."""
        return self._program.sku if self._program else None

    def ours(self) -> Contender:
        """The public call."""
        case = self._case

        def bind(queries: Any, database: Any) -> Callable[[], Found]:
            search = partial(ag.topk, queries, database, case.best, metric=case.metric)
            if case.indexed:
                search = partial(ag.Index(database, metric=case.metric).search, queries, case.best)
            return lambda: Found(*search())

        return Contender("anygemm", self._codes, bind, lambda found: self._answers.check(*found))

    def peer(self) -> Contender:
        """What the case is compared with."""
        if self._case.peer == "random":
            plain = dataclasses.replace(self._case, metric="hamming", best=10, data="random", indexed=False)
            plain = dataclasses.replace(plain, n=min(plain.n, _USUAL_ROWS))
            return SearchWork(plain, self._device).ours()._replace(name=f"our top-10 of {plain.n} rows")
        return self._copy() if self._case.peer == "copy" else self._float_search()

    def _float_search(self) -> Contender:
        """Unpacking the bits is not timed."""
        shifts = torch.arange(8, dtype=torch.uint8, device=self._device)
        signs = tuple(((each.unsqueeze(-1) >> shifts) & 1).flatten(-2).half().mul_(2).sub_(1) for each in self._codes)

        def bind(queries: Any, database: Any) -> Callable[[], Found]:
            return lambda: Found(*torch.topk(queries @ database.T, self._case.best))

        def check(found: Found) -> None:
            self._answers.check((self._case.k - found.data.int()) // 2)

        return Contender("float16 mm + torch.topk", signs, bind, check)

    def _copy(self) -> Contender:
        """Half of the database is read and as much is written, which moves as many bytes as one scan.

        A kernel inverts the bits on their way, since in a graph `copy_` falls well short of the memory's bandwidth.
        """
        half = self._codes[1][: self._case.n // 2].view(torch.int32)

        def bind(source: Any) -> Callable[[], Any]:
            return partial(torch.bitwise_not, source, out=torch.empty_like(source))

        def check(copy: Any) -> None:
            if not torch.equal(copy, ~half):
                raise WrongResult("the copy differs from its source")

        return Contender("copy", (half,), bind, check)
