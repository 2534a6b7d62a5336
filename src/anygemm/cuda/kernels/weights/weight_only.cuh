// Hopper's kernel for weights of up to 8 bits against 16-bit activations, and for 4-bit ones against 8-bit activations.
// wgmma takes only its 64-row side from registers, so the product is computed transposed: each warpgroup decodes
// 64 weight rows from the ring, and the tile's TILE_M activation rows are the instruction's columns.
// One plane decodes slowly, so a small tile is given to several teams, which take turns along K.
#include "common/planes.cuh"
#include "gemm/tile_loads.cuh"
#include "weights/weight_only_decode.cuh"
#include "weights/weight_only_store.cuh"

using Roles = PlaneFlowPartition<Partition::LOAD_ONLY_LAST, COMPUTE_PLANES>;

// ---- Loading

INLINE void load(const Operands& parameters, bool is_leading_plane) {
  const Problem& problem = parameters.problem;
  Schedule schedule(problem);
  Tile tile;
  TileRows<TILE_M, 128, SHARERS> a;
  IndexedRows<TILE_M, LOAD_PLANES> indexed_a(problem);
  TileOfB<TileRows<OUT_N, WEIGHT_ROW_BYTES, 1>, WEIGHT_ROW_BYTES> b;
  const auto find_tile = [&] {
    if (!schedule.next(tile)) return false;
    place_operands(problem, tile, a, b);
    if constexpr (INDEXES_A) indexed_a.place(tile);
    return true;
  };

  // The first tile is found while the kernel before drains, unless that needs the group offsets.
  bool has_tile = is_leading_plane && !GROUPED && find_tile();
  Ring::await_open();
  await_earlier_kernels();
  const bool drives_tma = is_leading_plane && is_first_lane();
  if (!drives_tma && !INDEXES_A) return;
  if constexpr (GROUPED) has_tile = find_tile();

  for (Ring ring; has_tile; has_tile = !GATHERS && find_tile()) {
    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, ring.advance()) {
      await_phase(ring.empty(), ring.parity ^ 1);
      if (drives_tma) {
        arrive_expecting(ring.full(), !INDEXES_A * BOXES * a.bytes() + b.bytes());
        b.load(ring.address() + BOXES * BOX_BYTES, parameters.b_maps, step * WEIGHT_ROW_BYTES, ring.full(), problem.b_streams);
      }
      if constexpr (INDEXES_A) indexed_a.load<BOXES>(ring.address(), step * STEP_BYTES, ring.full());
      else UNROLL for (int box = 0; box < BOXES; ++box)
        a.load(ring.address() + box * BOX_BYTES, parameters.a_maps, step * STEP_BYTES + 128 * box, ring.full(), false);
    }
  }
  if constexpr (INDEXES_A) commit_copies(), await_copies<0>();  // A thread must outlive its arrivals.
}

// ---- Multiplying

// A plane's sums. With SCALES_SUMS, the MMAs sum each two parts by themselves, and the scale applies to that.
// A tall tile has no registers for two whole sets of sums, so it is multiplied in two SHARES of its rows.
class Sums {
  static constexpr int COUNT = TILE_M / 2 / SHARES;

  MmaSum block[COUNT] = {};

 public:
  Sum total[TILE_M / 2] = {};
  float factors[2] = {};

  INLINE void start(Fragments& fragments, u32 activations, int part, int share = 0) {
    pin(block);
    UNROLL for (auto& fragment : fragments) pin(fragment);
    begin_mmas();
    UNROLL for (int s = 0, slice = part * PART_SLICES; s < PART_SLICES; ++s, ++slice) {
      const u64 b = operand_descriptor<false>(activations, slice % 4) + ((slice / 4 * BOX_BYTES + share * BOX_BYTES / SHARES) >> 4);
      mma(block, fragments[s], b, !SCALES_SUMS || s > 0 || part % 2 == 1);
    }
    commit_mmas();
  }

  // Waits for all that was started, and adds it to the total.
  INLINE void fold(int share = 0) {
    await_mmas<0>();
    pin(block);
    UNROLL for (int i = 0; i < COUNT; ++i) {
      if constexpr (SCALES_SUMS) total[share * COUNT + i] += block[i] * factors[i / 2 % 2];
      else total[i] = block[i];
    }
  }
};

// One plane's walk through the stages of its team. Each stage is released once its last MMAs are done.
class Turns {
  const Weights decoder{};
  const int tile_row;
  Ring reading, releasing;

  INLINE void decode(Fragments& fragments, const Codes& codes, Scale (&scale)[2], const RowScales& scales, int turn, int part) const {
    UNROLL for (int s = 0; s < PART_SLICES; ++s)
      UNROLL for (int i = 0; i < 2; ++i) {
        if constexpr (SHARES == 1) scales.update(scale[i], i, turn, part * PART + s * SLICE);
        UNROLL for (int half = 0; half < 2; ++half) fragments[s][i + 2 * half] = codes.decoded(decoder, i, 2 * s + half, scale[i]);
      }
  }

  // Each part is decoded while the one before it is multiplied.
  INLINE void take(Sums& sums, Fragments (&fragments)[2], const RowScales& scales, int turn) {
    Scale scale[2];
    Codes codes;
    await_phase(reading.full(), reading.parity);
    codes.read(reading, tile_row, 0);
    UNROLL for (int part = 0; part < PARTS; ++part) {
      decode(fragments[part % 2], codes, scale, scales, turn, part);
      if (part + 1 < PARTS) codes.read(reading, tile_row, part + 1);
      apply_excess(fragments[part % 2], scales, turn, part);
      if (SCALES_SUMS && part % 2 == 0) sums.fold(), take_factors(sums, scale);
      sums.start(fragments[part % 2], reading.address(), part);
      await_mmas<1>();
      if (part == 0 && turn > 0) releasing.release(TEAMS);
      // This returns at once. Without a branch between the parts, ptxas serialises their MMAs.
      if (part > 0 && part + 1 < PARTS) await_phase(reading.full(), reading.parity);
    }
    reading.advance(TEAMS);
  }

  INLINE void decode_ahead(Fragments& fragments, const Ring& ring, const RowScales& scales, int part) const {
    Scale unused[2];
    Codes codes;
    codes.read(ring, tile_row, part);
    decode(fragments, codes, unused, scales, 0, part);
  }

  // The plane waits for each share before it adds it up, so it decodes a part of the next turn during each.
  INLINE void take_in_shares(Sums& sums, Fragments (&fragments)[2], const RowScales& scales, int turn, bool is_last) {
    const u32 activations = reading.address();
    UNROLL for (int part = 0; part < 2; ++part) sums.start(fragments[part], activations, part, 0);
    if (turn > 0) releasing.release(TEAMS);
    if (!is_last) reading.advance(TEAMS);  // The last turn decodes its own stage again, to no end.
    await_phase(reading.full(), reading.parity);
    Fragments coming;
    decode_ahead(coming, reading, scales, 1);
    Scale scale[2];
    UNROLL for (int i = 0; i < 2; ++i) scales.update(scale[i], i, turn, 0);
    take_factors(sums, scale);
    sums.fold(0);

    UNROLL for (int part = 0; part < 2; ++part) sums.start(fragments[part], activations, part, 1);
    await_mmas<1>();
    decode_ahead(fragments[0], reading, scales, 0);
    sums.fold(1);
    memcpy(fragments[1], coming, sizeof coming);
  }

  template <class S> static INLINE void take_factors(Sums& sums, const S (&scale)[2]) {
    if constexpr (SCALES_SUMS) UNROLL for (int i = 0; i < 2; ++i) sums.factors[i] = scale[i].factor;
  }

 public:
  INLINE Turns(int team, int tile_row) : tile_row(tile_row), reading{u32(team)}, releasing(reading) {}

  INLINE ~Turns() { releasing.await_sharers(); }

  INLINE void multiply(Sums& sums, RowScales& scales, int turns) {
    Fragments fragments[2];
    if (SHARES > 1 && turns > 0) {
      await_phase(reading.full(), reading.parity);
      UNROLL for (int part = 0; part < 2; ++part) decode_ahead(fragments[part], reading, scales, part);
    }
    // With one loop, the compiler would copy the scales, and so wait for them, in the turn that fetches them.
    for (int turn = 0; turn < turns;) {
      scales.advance();
      _Pragma("unroll 1") do {
        if constexpr (SHARES > 1) take_in_shares(sums, fragments, scales, turn, turn + 1 == turns);
        else take(sums, fragments, scales, turn);
      } while (++turn < turns && u32(turn) % scales.SPAN != 0);
    }
    if constexpr (SHARES == 1) sums.fold();
    if (turns > 0) releasing.release(TEAMS), reading = releasing;
  }
};

INLINE void compute(const Problem& problem, int index) {
  const int team = index / TEAM_PLANES, sum_column = 16 * (index % TEAM_PLANES) + 2 * (lane_index() / 4);
  const int tile_row = sum_column / B_COUNT;
  Weights::fill_table(32 * index + lane_index(), 32 * COMPUTE_PLANES);
  if constexpr (Weights::HAS_TABLE) sync_planes<COMPUTE_PLANES>();
  Schedule schedule(problem);
  Turns turns(team, tile_row);
  for (Tile tile; schedule.next(tile);) {
    RowScales scales(problem, tile, tile.first_step + team, [&](int i) { return tile_row + i * ROW_DISTANCE; });
    Sums sums;
    turns.multiply(sums, scales, ceil_div<u32>(tile.steps - team, TEAMS));

    const TransposedStorer storer(problem, tile);
    if constexpr (GATHERS) return storer.gather_and_store(sums.total, index, sum_column);
    else storer.store(sums.total, sum_column);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (COMPUTE_PLANES + LOAD_PLANES), 1) __cluster_dims__(CLUSTER, 1, 1)
KERNEL_NAME(const __grid_constant__ Joint<Operands> joint) {
  const Operands& parameters = joint.own();
  const int plane = plane_index();
  if (Roles::elect_load_leader(plane, lane_index())) parameters.prefetch_maps();
  Ring::open(plane == 0, 1 + INDEXES_A * 32 * LOAD_PLANES, TEAM_PLANES);
  if (Roles::is_load_plane(plane)) {
    shrink_registers<LOAD_REGISTERS>();
    load(parameters, Roles::elect_load_leader(plane, 0));
  } else {
    grow_registers<COMPUTE_REGISTERS>();
    Ring::await_open();
    if constexpr (GROUPED) await_earlier_kernels();
    compute(parameters.problem, Roles::compute_index(plane));
  }
}
