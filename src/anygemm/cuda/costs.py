"""The constants of the cost model. Times are in cycles of one SM.

`benchmarks/fit_costs.py` fits them to an H100's timings of random shapes, apart from `MmaSync`, which was set from
a few shapes. An `overlap` is the sharpness of `overlapped`, and a `last_wave` the least share of `Kernel.waves`.
"""

CYCLES_PER_MICROSECOND = 1700


class Memory:
    """What every kernel shares."""

    rate = 14.7  # Bytes a cycle, for each SM.
    stored = 1.04  # The share of a result that goes past L2.
    overlap = 1.77
    aligned_64 = 1.26  # The cost of a row that starts on a multiple of 64 bytes, if one on 128 costs 1.
    aligned_32 = 1.47
    aligned_16 = 2.27
    launch = 2950.0  # Of a pass before the main kernel.
    finish = 1440.0  # The same, after it.
    range = 168.0  # Of K, in that pass.
    finished = 1.14  # Its bytes, against those from memory.


class Wgmma:
    """`pipelines/wgmma.py`. A step is 128 bytes of K."""

    mma = 1.08  # Against `mma_cycles`.
    promoted_mma = 1.08
    step = 165.0  # A warpgroup's wait between steps.
    promotion = 167.0  # The same, if it adds each step's sums.
    promoted_column = 0.758
    line = 1.88  # Asked of L2.
    received_row = 0.754
    latency = 126.0  # Shared among the stages.
    overlap = 13.0
    byte = 0.0142  # Stored.
    slab = 1.5  # Each row of one.
    tile = 62.9
    last_wave = 0.712
    start = 2970.0
    cluster = 690.0


class WeightOnly:
    """`pipelines/weight_only.py`. The first ten are for one element of K."""

    decode = 2.23  # Of a warpgroup's 64 weights.
    wide_scale = 0.55  # One that needs two multiplications.
    scaled_sums = 0.547  # Saved.
    mma = 1.01  # Against `mma_cycles`.
    decode_overlap = 2.38
    alone = 2.19  # A warpgroup's own time, against its decoding.
    alone_mma = 0.202  # And against its MMAs.
    activation = 0.0286  # Loaded.
    weight = 0.00229  # Each bit of one.
    overlap = 4.08
    step = 71.0
    byte = 0.0561  # Stored.
    gathered = 0.0261  # A sum that goes through shared memory.
    sent = 0.0241  # One that goes to another block.
    tile = 2150.0
    last_wave = 0.785
    start = 2480.0
    cluster = 1270.0
    plane = 9.91


class Skinny:
    """`pipelines/skinny.py`."""

    latency = 1320.0  # One turn's trip to memory.
    block = 531.0
    tail = 270.0  # Each round of a last turn that is not whole.
    byte = 0.0476  # Loaded.
    thin_share = 0.24  # Of the thin operand's bytes; the rest come from L1.
    short_runs = 1.24  # Where a row is asked for less than 256 bytes at a time.
    overlap = 9.88
    start = 253.0
    plane = 100.0


class SkinnyWeights:
    """`pipelines/skinny_weights.py`."""

    decode = 1.18  # One element of K, for a plane's 16 rows.
    thin_row = 0.0653  # Added to that, for each row of the thin tile.
    byte = 0.04  # Of the weights.
    activation = 0.0801  # Staged.
    latency = 861.0  # Of one turn.
    overlap = 3.24
    block = 1030.0
    start = 3570.0
    team = 10.4


class MmaSync:
    """`pipelines/mma_sync.py`. A step is 128 bytes of K."""

    row = 2.3  # Loaded.
    unhidden = 0.15  # The share of the shorter of two jobs that shows.
    step = 60.0  # The barrier.
    lonely = 1.3  # With one plane a scheduler.
    byte = 0.05  # Stored.
    tile = 2000.0  # Filling the stages.
    start = 2500.0
