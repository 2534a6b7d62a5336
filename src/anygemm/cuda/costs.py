"""The constants of the cost model. Times are in cycles of one SM.

`benchmarks/fit_costs.py` fits them to an H100's timings of random shapes, apart from `MmaSync`, which was set from
a few shapes. An `overlap` is the sharpness of `overlapped`, and a `last_wave` the least share of `Kernel.waves`.
"""

CYCLES_PER_MICROSECOND = 1700


class Memory:
    """What every kernel shares."""

    rate = 13.1  # Bytes a cycle, for each SM.
    stored = 1.05  # The share of a result that goes past L2.
    overlap = 3.67
    aligned_64 = 1.42  # The cost of a row that starts on a multiple of 64 bytes, if one on 128 costs 1.
    aligned_32 = 1.75
    aligned_16 = 3.36
    launch = 2310.0  # Of a pass before the main kernel.
    finish = 1850.0  # The same, after it.
    range = 141.0  # Of K, in that pass.
    finished = 1.18  # Its bytes, against those from memory.


class Wgmma:
    """`pipelines/wgmma.py`. A step is 128 bytes of K."""

    mma = 1.01  # Against `mma_cycles`.
    promoted_mma = 1.04
    narrow = 0.424  # Added to each instruction, for each 32 columns that it lacks of 128.
    step = 270.0  # At least.
    promotion = 112.0  # A warpgroup's wait for each step's sums.
    promoted_column = 0.7
    line = 0.782  # Asked of L2.
    miss = 1.03  # Added to that, times the operand's share of the two.
    row = 1.33  # Received.
    shared_row = 0.25  # Added for one that a cluster shares.
    load_overlap = 2.24
    power = 0.153  # The share of the time of asking that always shows.
    latency = 468.0  # Shared among the stages.
    overlap = 6.85
    byte = 0.028  # Stored.
    slab = 1.1  # Each row of one.
    tile = 117.0
    last_wave = 0.742
    start = 3400.0
    cluster = 233.0


class WeightOnly:
    """`pipelines/weight_only.py`. The first nine are for one element of K."""

    decode = 2.14  # Of a warpgroup's 64 weights.
    wide_scale = 0.596  # One that needs two multiplications.
    scaled_sums = 0.472  # Saved.
    mma = 1.01  # Against `mma_cycles`.
    decode_overlap = 2.58
    alone = 2.3  # A warpgroup's own time, against its decoding.
    activation = 0.0182  # Loaded.
    weight = 0.000389  # Each bit of one.
    overlap = 2.89
    step = 91.3
    latency = 593.0  # Shared among the stages that no team is reading.
    byte = 0.053  # Stored.
    sent = 0.0593  # A sum that goes to another block.
    tile = 2270.0
    last_wave = 0.82
    start = 2090.0
    cluster = 1430.0


class Skinny:
    """`pipelines/skinny.py`."""

    latency = 959.0  # One turn's trip to memory.
    plane_block = 3.91  # Starting a plane, and gathering its sums.
    tail = 278.0  # Each round of a last turn that is not whole.
    byte = 0.0241  # Loaded.
    thin_share = 0.708  # Of the thin operand's bytes; the rest come from L1.
    unaligned = 0.372  # Its share of what such rows cost TMA.
    overlap = 1.68
    start = 2300.0
    plane = 36.9


class SkinnyWeights:
    """`pipelines/skinny_weights.py`."""

    decode = 0.586  # One element of K, for a plane's 16 rows.
    thin_row = 0.0733  # Added to that, for each row of the thin tile.
    byte = 0.0509  # Of the weights.
    activation = 0.144  # Staged.
    latency = 629.0  # Of one turn.
    overlap = 17.5
    block = 819.0
    start = 3990.0


class MmaSync:
    """`pipelines/mma_sync.py`. A step is 128 bytes of K."""

    row = 2.3  # Loaded.
    unhidden = 0.15  # The share of the shorter of two jobs that shows.
    step = 60.0  # The barrier.
    lonely = 1.3  # With one plane a scheduler.
    byte = 0.05  # Stored.
    tile = 2000.0  # Filling the stages.
    start = 2500.0
