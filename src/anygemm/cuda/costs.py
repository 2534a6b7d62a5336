"""The constants of the cost model. Times are in cycles of one SM.

`benchmarks/fit_costs.py` fits them to an H100's timings of random shapes, apart from `Schedule`, `MmaSync`, `Direct`,
`Staged` and `SkinnyStrict`, which were set from a few shapes. An `overlap` is the sharpness of `overlapped`, and a
`last_wave` the least share of `Kernel.waves`.
"""

CYCLES_PER_MICROSECOND = 1700


class Memory:
    """What every kernel shares."""

    rate = 13.1  # Bytes a cycle, for each SM.
    stored = 1.01  # The share of a result that goes past L2.
    overlap = 3.62
    aligned_64 = 1.27  # The cost of a row that starts on a multiple of 64 bytes, if one on 128 costs 1.
    aligned_32 = 1.44
    aligned_16 = 2.33
    short_row = 25.0  # Of under 128 bytes, in a conversion.
    unpacked = 1.75  # The bytes that a conversion writes, if it widens narrow codes to bytes.
    decoded_across = 5.0  # The same, if it transposes what it decodes.
    launch = 2350.0  # Of a pass before the main kernel.
    finish = 1900.0  # The same, after it.
    range = 178.0  # Of K, in that pass.
    finished = 1.18  # Its bytes, against those from memory.


class Schedule:
    """`kernels/gemm/schedule.cuh`."""

    group = 60.0  # A block reads the offsets one after another.


class Wgmma:
    """`pipelines/wgmma.py`. A step is 128 bytes of K."""

    mma = 0.983  # Against `mma_cycles`.
    promoted_mma = 1.03
    step = 268.0  # At least.
    promotion = 129.0  # A warpgroup's wait for each step's sums.
    promoted_column = 0.674
    line = 1.17  # Asked of L2.
    miss = 0.887  # Added to that, times the operand's share of the two.
    row = 1.06  # Received.
    shared_row = 0.601  # Added for one that a cluster shares.
    load_overlap = 2.24
    power = 0.125  # The share of the time of asking that always shows.
    latency = 336.0  # Shared among the stages.
    overlap = 7.34
    byte = 0.0323  # Stored.
    slab = 0.777  # Each row of one.
    unaligned = 3.0  # Times those two, for rows that TMA cannot store.
    tile = 125.0
    last_wave = 0.76
    start = 3310.0
    cluster = 263.0


class WeightOnly:
    """`pipelines/weight_only.py`. The first eight are for one element of K."""

    instruction = 0.41  # For a pair of weights, in each lane of a warpgroup.
    mma = 0.963  # Against `mma_cycles`.
    decode_overlap = 2.04
    alone = 1.55  # A warpgroup's own time, against its decoding.
    team_overlap = 1.99
    activation = 0.00939  # Loaded.
    weight = 0.0028  # Each bit of one.
    overlap = 3.44
    block = 13.1  # Of scales.
    step = 67.0
    latency = 878.0  # Shared among the stages that no team is reading.
    byte = 0.0816  # Stored.
    sent = 0.041  # A sum that goes to another block.
    tile = 392.0
    last_wave = 0.824
    start = 3530.0
    cluster = 1540.0


class Skinny:
    """`pipelines/skinny.py`."""

    latency = 758.0  # One turn's trip to memory.
    tail = 237.0  # Each round of a last turn that is not whole.
    byte = 0.0264  # Loaded.
    thin_share = 0.64  # Of the thin operand's bytes; the rest come from L1.
    widened = 0.062  # One element.
    unaligned = 0.478  # Its share of what such rows cost TMA.
    overlap = 1.3
    start = 2380.0
    plane = 31.1


class SkinnyWeights:
    """`pipelines/skinny_weights.py`."""

    instruction = 0.227  # For one element of K, in a plane's 16 rows.
    scales = 12.4  # Of one block.
    byte = 0.0193  # Of the weights.
    activation = 0.156  # Staged.
    long_chunks = 1.6  # Times that, where lanes read them far apart.
    latency = 290.0  # Of one turn.
    start = 4300.0


class SkinnyStrict:
    """`pipelines/skinny_strict.py`."""

    element = 3.7  # Decoded, in a plane.
    latency = 5.0  # For each element of a block's range, however many blocks share the SM.
    row = 1.5  # Added to that for each row of the activations.
    start = 4300.0


class Direct:
    """`pipelines/direct.py`. A step is one round of a thread's loads."""

    products = (1.1, 2.2)  # Issue slots for one, by whether its sum has 64 bits.
    address = 1.5  # Issue slots for a load.
    load = 1.5  # L1's time for a plane's load,
    line = 0.55  # and for each line that it touches.
    result = 3.0  # Stored by a plane,
    lone_result = 9.0  # or that, if its rows are not aligned.
    scattered = 1.15  # Memory's time, where each thread streams a row of its own.
    latency = 900.0
    overlap = 2.0
    start = 2400.0


class Staged:
    """`pipelines/direct.py`, where the matrices pass through shared memory."""

    issue = 1.21  # Against the instructions that `Direct` counts.
    load = 0.646  # A plane's load,
    turn = 0.414  # and each turn that it takes.
    result = 2.2  # The same for a result.
    result_turn = 1.8
    plane = 34.2  # Finding its places, and its share of the copies.
    latency = 3520.0  # Of one block.
    overlap = 1.69


class MmaSync:
    """`pipelines/mma_sync.py`. A step is 128 bytes of K."""

    row = 2.3  # Loaded.
    unhidden = 0.15  # The share of the shorter of two jobs that shows.
    instruction = 0.45  # Of a plane that decodes.
    narrow_copy = 1.4  # Added for a row, each time that its copies are as many again.
    bank_conflicts = 0.055  # Added to the multiplications of float32, for each operand that is not turned.
    step = 60.0  # The barrier.
    uneven = 0.5  # The share of a last tile's time that shows twice, where two blocks share an SM.
    lonely = 1.3  # With one plane a scheduler.
    lonely_decoding = 1.12  # The same. A second plane gains less, since decoding and mma.sync hardly overlap.
    byte = 0.05  # Stored.
    tile = 2000.0  # Filling the stages.
    start = 2500.0
