"""The constants of the cost model. Times are in cycles of one SM.

`benchmarks/fit_costs.py` fits them to an H100's timings of random shapes, apart from `MmaSync`, which was set from
a few shapes. An `overlap` is the sharpness of `overlapped`, and a `last_wave` the least share of `Kernel.waves`.
"""

CYCLES_PER_MICROSECOND = 1700


class Memory:
    """What every kernel shares."""

    rate = 13.1  # Bytes a cycle, for each SM.
    stored = 1.0  # The share of a result that goes past L2.
    overlap = 3.7
    aligned_64 = 1.29  # The cost of a row that starts on a multiple of 64 bytes, if one on 128 costs 1.
    aligned_32 = 1.44
    aligned_16 = 2.32
    launch = 2350.0  # Of a pass before the main kernel.
    finish = 1850.0  # The same, after it.
    range = 170.0  # Of K, in that pass.
    finished = 1.2  # Its bytes, against those from memory.


class Wgmma:
    """`pipelines/wgmma.py`. A step is 128 bytes of K."""

    mma = 0.983  # Against `mma_cycles`.
    promoted_mma = 1.03
    step = 268.0  # At least.
    promotion = 130.0  # A warpgroup's wait for each step's sums.
    promoted_column = 0.679
    line = 1.16  # Asked of L2.
    miss = 0.891  # Added to that, times the operand's share of the two.
    row = 1.06  # Received.
    shared_row = 0.596  # Added for one that a cluster shares.
    load_overlap = 2.22
    power = 0.125  # The share of the time of asking that always shows.
    latency = 341.0  # Shared among the stages.
    overlap = 7.35
    byte = 0.0333  # Stored.
    slab = 0.774  # Each row of one.
    tile = 112.0
    last_wave = 0.754
    start = 3340.0
    cluster = 261.0


class WeightOnly:
    """`pipelines/weight_only.py`. The first seven are for one element of K."""

    instruction = 0.435  # For a pair of weights, in each lane of a warpgroup.
    mma = 0.967  # Against `mma_cycles`.
    decode_overlap = 2.11
    alone = 2.42  # A warpgroup's own time, against its decoding.
    activation = 0.00833  # Loaded.
    weight = 0.00301  # Each bit of one.
    overlap = 2.17
    block = 17.1  # Of scales.
    step = 90.2
    latency = 553.0  # Shared among the stages that no team is reading.
    byte = 0.0727  # Stored.
    sent = 0.0502  # A sum that goes to another block.
    tile = 1160.0
    last_wave = 0.806
    start = 2870.0
    cluster = 1520.0


class Skinny:
    """`pipelines/skinny.py`."""

    latency = 746.0  # One turn's trip to memory.
    tail = 240.0  # Each round of a last turn that is not whole.
    byte = 0.0271  # Loaded.
    thin_share = 0.542  # Of the thin operand's bytes; the rest come from L1.
    unaligned = 0.491  # Its share of what such rows cost TMA.
    overlap = 1.25
    start = 2350.0
    plane = 24.0


class SkinnyWeights:
    """`pipelines/skinny_weights.py`."""

    instruction = 0.15  # For one element of K, in a plane's 16 rows.
    scales = 15.0  # Of one block.
    byte = 0.0453  # Of the weights.
    activation = 0.148  # Staged.
    latency = 652.0  # Of one turn.
    overlap = 1.3
    start = 4030.0


class MmaSync:
    """`pipelines/mma_sync.py`. A step is 128 bytes of K."""

    row = 2.3  # Loaded.
    unhidden = 0.15  # The share of the shorter of two jobs that shows.
    step = 60.0  # The barrier.
    lonely = 1.3  # With one plane a scheduler.
    byte = 0.05  # Stored.
    tile = 2000.0  # Filling the stages.
    start = 2500.0
