"""The passes that make an int8 copy, as `contract/screening.py` describes it."""

import struct

from anygemm.contract import screening
from anygemm.contract.metrics import Metric
from anygemm.contract.program import Binding
from anygemm.contract.screening import Encoding
from anygemm.cuda.constants import Constants, config_header, float_literal
from anygemm.cuda.parameters import ceil_div, problem_traits
from anygemm.cuda.runtime.compiler import KernelSource
from anygemm.cuda.runtime.launch import Address, Field, Launch
from anygemm.cuda.search.passes import Vectors, plain_launch
from anygemm.cuda.target import Target

_RUN = 4  # The values that a lane reads at once.
_MOST_HELD_RUNS = 12
_SHORT_ROW = 256


def find_centre(encoding: Encoding, target: Target) -> Binding:
    """Writes the "centre" of one or more vectors."""
    return Binding([centre_launch(Vectors(encoding.vectors, "vectors", encoding.alignment), target)])


def encode(encoding: Encoding, target: Target) -> Binding:
    """Writes the "codes" and "terms" of one or more rows."""
    vectors, count = Vectors(encoding.vectors, "vectors", encoding.alignment), encoding.vectors.storage.shape[0]
    return Binding([encoding_launch(vectors, range(count), encoding.metric, target, is_query=False)])


def centre_launch(vectors: Vectors, target: Target) -> Launch:
    """A launch of `search/centre.cuh`."""
    (count, length), groups = vectors.operand.storage.shape, screening.CENTRE_GROUPS
    constants = {**vectors.constants(), "GROUPS": groups, "GROUP_ROWS": screening.CENTRE_GROUP_ROWS}
    source = KernelSource("search/centre.cuh", config_header(constants), target.architecture)
    return Launch(source, ceil_div(length, 32), (32 * groups, 1), [*vectors.fields(), Address("centre"), count])


def encoding_launch(vectors: Vectors, rows: range, metric: Metric, target: Target, *, is_query: bool) -> Launch:
    """A launch of `search/encode.cuh`. The slots of queries start with "query_"."""
    length, prefix = vectors.operand.storage.shape[1], "query_" * is_query
    lanes = 8 if length <= _SHORT_ROW else 32
    constants: Constants = {
        **vectors.constants(),
        **form_constants(metric),
        "Score": "float",
        "Index": "int",
        **problem_traits(),
        "LANES": lanes,
        "HELD": min(ceil_div(length, _RUN * lanes), _MOST_HELD_RUNS) if vectors.is_plain else 1,
        "RHO": float_literal(screening.RHO),
    }
    (rounding,) = struct.unpack("q", struct.pack("d", screening.rounding_share(length, lanes)))
    fields: list[Field] = [*vectors.fields(), Address("centre"), Address(f"{prefix}codes"), Address(f"{prefix}terms")]
    fields += [rows.start, len(rows), screening.code_bytes(length), is_query, rounding]
    return plain_launch("search/encode.cuh", constants, target, lanes * len(rows), fields)


def form_constants(metric: Metric) -> Constants:
    """Which of the three metrics of values it is."""
    return {"SMALLEST_FIRST": metric.smallest_first, "IS_COSINE": metric.is_ratio}
