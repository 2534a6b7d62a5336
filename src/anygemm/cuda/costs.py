"""The constants of the cost model. Times are in cycles of one SM.

`benchmarks/fit_costs.py` fits them to an H100's timings of random shapes, apart from `MmaSync`, which was set from
a few shapes. An `overlap` is the sharpness of `overlapped`, and a `last_wave` the least share of `Kernel.waves`.
"""

CYCLES_PER_MICROSECOND = 1700


class Memory:
    """What every kernel shares."""

    rate = 13.0  # Bytes a cycle, for each SM.
    stored = 0.999  # The share of a result that goes past L2.
    overlap = 3.82
    aligned_64 = 1.34  # The cost of a row that starts on a multiple of 64 bytes, if one on 128 costs 1.
    aligned_32 = 1.5
    aligned_16 = 2.44
    launch = 2330.0  # Of a pass before the main kernel.
    finish = 1860.0  # The same, after it.
    range = 156.0  # Of K, in that pass.
    finished = 1.21  # Its bytes, against those from memory.


class Wgmma:
    """`pipelines/wgmma.py`. A step is 128 bytes of K."""

    mma = 0.992  # Against `mma_cycles`.
    promoted_mma = 1.03
    step = 268.0  # At least.
    promotion = 130.0  # A warpgroup's wait for each step's sums.
    promoted_column = 0.68
    line = 1.08  # Asked of L2.
    miss = 0.925  # Added to that, times the operand's share of the two.
    row = 1.23  # Received.
    shared_row = 0.488  # Added for one that a cluster shares.
    load_overlap = 2.25
    power = 0.138  # The share of the time of asking that always shows.
    latency = 284.0  # Shared among the stages.
    overlap = 7.68
    byte = 0.0332  # Stored.
    slab = 0.782  # Each row of one.
    tile = 115.0
    last_wave = 0.753
    start = 3340.0
    cluster = 253.0


class WeightOnly:
    """`pipelines/weight_only.py`. The first seven are for one element of K."""

    instruction = 0.533  # For a pair of weights, in each lane of a warpgroup.
    mma = 1.02  # Against `mma_cycles`.
    decode_overlap = 2.59
    alone = 2.31  # A warpgroup's own time, against its decoding.
    activation = 0.0139  # Loaded.
    weight = 0.000289  # Each bit of one.
    overlap = 2.84
    block = 11.7  # Of scales.
    step = 93.4
    latency = 763.0  # Shared among the stages that no team is reading.
    byte = 0.0665  # Stored.
    sent = 0.0534  # A sum that goes to another block.
    tile = 1550.0
    last_wave = 0.805
    start = 2590.0
    cluster = 1470.0


class Skinny:
    """`pipelines/skinny.py`."""

    latency = 901.0  # One turn's trip to memory.
    tail = 277.0  # Each round of a last turn that is not whole.
    byte = 0.0328  # Loaded.
    thin_share = 0.466  # Of the thin operand's bytes; the rest come from L1.
    unaligned = 0.433  # Its share of what such rows cost TMA.
    overlap = 1.97
    start = 2330.0
    plane = 26.2


class SkinnyWeights:
    """`pipelines/skinny_weights.py`."""

    instruction = 0.0692  # For one element of K, in a plane's 16 rows.
    thin_row = 0.0927  # Added to that, for each row of the thin tile.
    scales = 8.21  # Of one block.
    byte = 0.0584  # Of the weights.
    activation = 0.144  # Staged.
    latency = 731.0  # Of one turn.
    overlap = 8.01
    block = 152.0
    start = 4070.0


class MmaSync:
    """`pipelines/mma_sync.py`. A step is 128 bytes of K."""

    row = 2.3  # Loaded.
    unhidden = 0.15  # The share of the shorter of two jobs that shows.
    step = 60.0  # The barrier.
    lonely = 1.3  # With one plane a scheduler.
    byte = 0.05  # Stored.
    tile = 2000.0  # Filling the stages.
    start = 2500.0
