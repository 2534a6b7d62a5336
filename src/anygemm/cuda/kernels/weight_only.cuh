// Hopper's kernel for 4-bit and 8-bit weights against 16-bit activations, where the weights' bytes are the cost.
// wgmma takes only its 64-row side from registers, so the product is computed transposed: each warpgroup decodes
// 64 weight rows from the ring, and the tile's TILE_M activation rows are the instruction's columns.
#include "planes.cuh"
#include "ring.cuh"
#include "strip.cuh"
#include "weights.cuh"

using Roles = PlaneFlowPartition<Partition::LOAD_ONLY_LAST, COMPUTE_PLANES>;

struct Parameters {
  TensorMap a_map, b_map;
  i64 stage_bytes;  // Less than a whole stage if the maps' boxes were cut to small matrices.
  Problem problem;
};

// A stage is 128 elements of K: two halves of the activations, and then the weights.
constexpr int STEP_ELEMENTS = STEP_BYTES / 2, HALF_BYTES = TILE_M * 128, WEIGHT_ROW_BYTES = STEP_ELEMENTS * WeightFormat::bits / 8;
constexpr int SLICES = STEP_ELEMENTS / 16;  // One MMA each.

INLINE void load(const Parameters& parameters) {
  const Problem& problem = parameters.problem;
  Schedule schedule(problem);
  Ring ring;
  for (Tile tile; schedule.next(tile);) {
    const int a_matrix = problem.a.offset(problem.batch, tile.batch), b_matrix = problem.b.offset(problem.batch, tile.batch);
    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, ring.advance()) {
      await_phase(ring.empty(), ring.parity ^ 1);
      arrive_expecting(ring.full(), parameters.stage_bytes);
      load_box<1>(ring.address() + 2 * HALF_BYTES, parameters.b_map, {step * WEIGHT_ROW_BYTES, tile.column, b_matrix}, ring.full());
      UNROLL for (int half = 0; half < 2; ++half)
        load_box<1>(ring.address() + half * HALF_BYTES, parameters.a_map, {step * STEP_BYTES + 128 * half, tile.row, a_matrix}, ring.full());
    }
  }
}

// The scales of a lane's two weight rows, fetched a step ahead. The four lanes of a row share the fetching.
class StepScales {
  using Scale = PairScale<BBlockScaling, MathFormat>;
  static constexpr int BLOCK = BBlockScaling::block_columns == WHOLE_AXIS ? STEP_ELEMENTS : smaller(BBlockScaling::block_columns, STEP_ELEMENTS);
  static constexpr int COUNT = STEP_ELEMENTS / BLOCK, OWN = ceil_div(COUNT, 4);

  const int last_column;
  Scale::Reader::Row rows[2];
  Scale::Reader::Codes coming[2][OWN];
  Scale own[2][OWN];

 public:
  INLINE StepScales(const Problem& problem, const Tile& tile, int row) : last_column(problem.k - 1) {
    const Scale::Reader reader(problem.b_scales, problem.batch, tile.blank ? 0 : tile.batch);
    UNROLL for (int i = 0; i < 2; ++i) rows[i] = reader.row(smaller<int>(row + 8 * i, problem.n - 1));
    fetch(tile.first_step);
  }

  INLINE void fetch(int step) {
    UNROLL for (int j = 0; j < OWN; ++j) {
      const int column = smaller(step * STEP_ELEMENTS + (4 * j + lane_index() % 4) % COUNT * BLOCK, last_column);
      UNROLL for (int i = 0; i < 2; ++i) coming[i][j] = rows[i].load(column);
    }
  }

  INLINE void begin(int step) {
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int j = 0; j < OWN; ++j) own[i][j] = Scale::of(coming[i][j]);
    fetch(step + 1);
  }

  // Call it for each slice in turn.
  INLINE void update(Scale& scale, int row, int slice) const {
    const int block = 16 * slice / BLOCK;
    if (16 * slice % BLOCK != 0) return;
    scale = COUNT == 1 ? own[row][0] : own[row][block / 4].of_lane(lane_index() / 4 * 4 + block % 4);
  }
};

// Lane 4g + t needs elements 2t and 2t + 1 of each 8. `eight` counts within the 16 bytes of `chunk`.
INLINE u32 lane_codes(const Run<WeightFormat, 128 / WeightFormat::bits>& chunk, int eight) {
  const u32 t = lane_index() % 4;
  if constexpr (WeightFormat::bits == 4) return __byte_perm(chunk.words[eight], chunk.words[eight] >> 4, 0x400 + 0x101 * t);
  else return __byte_perm(chunk.words[2 * eight], chunk.words[2 * eight + 1], 0x100 + 0x202 * t);
}

using Fragments = u32[SLICES / 2][4];

INLINE void decode_half_step(Fragments& fragments, u32 weights, int tile_row, int half, const StepScales& scales,
                             PairScale<BBlockScaling, MathFormat> (&scale)[2]) {
  using Chunk = Run<WeightFormat, 128 / WeightFormat::bits>;
  constexpr int SLICE_BYTES = 2 * WeightFormat::bits;
  UNROLL for (int i = 0; i < 2; ++i) {
    Chunk chunk;
    UNROLL for (int s = 0; s < SLICES / 2; ++s) {
      const int slice = half * SLICES / 2 + s, byte = slice * SLICE_BYTES;
      const u32 place = swizzle<WEIGHT_ROW_BYTES>(tile_row * WEIGHT_ROW_BYTES + byte) + 8 * i * WEIGHT_ROW_BYTES;
      if (byte % 16 == 0) chunk = Chunk::load<16>(shared + weights + place);
      scales.update(scale[i], i, slice);
      UNROLL for (int eight = 0; eight < 2; ++eight) {
        const u32 codes = lane_codes(chunk, byte % 16 / WeightFormat::bits + eight);
        fragments[s][i + 2 * eight] = scale[i].apply(decode_pair<WeightFormat, MathFormat>(codes));
      }
    }
  }
}

// For each 8 rows of the result, lane 4g + t holds rows 2t and 2t + 1 of columns g and g + 8.
// Each 16 rows turn round in a slab of shared memory.
INLINE void store(const Sum (&sums)[TILE_M / 2], const Problem& problem, const Tile& tile, int index) {
  const int g = lane_index() / 4, first_column = tile.column + 16 * index;
  const Epilogue epilogue(problem, tile.blank ? 0 : tile.batch);
  const ColumnTerms columns[2] = {epilogue.column_terms(first_column + g), epilogue.column_terms(first_column + g + 8)};
  char* start = problem.out.start(problem.batch, tile.batch) + tile.split * problem.split_stride;
  char* slab = shared + SLABS_OFFSET + index * SLAB_BYTES;
  UNROLL for (int strip = 0; strip < TILE_M / STRIP_ROWS; ++strip) {
    const int first_row = tile.row + strip * STRIP_ROWS;
    UNROLL for (int j = 0; j < 4; ++j) {
      const int row = j / 2 * 8 + lane_index() % 4 * 2 + j % 2;
      const RowTerms row_terms = epilogue.row_terms(first_row + row);
      UNROLL for (int i = 0; i < 2; ++i) {
        const Sum sum = sums[8 * strip + j / 2 * 4 + 2 * i + j % 2];
        Run<OutFormat, 1> result = {};
        result.put(0, encode<OutFormat>(epilogue.apply(sum, first_row + row, first_column + g + 8 * i, row_terms, columns[i])));
        result.store<OutFormat::bytes>(slab + swizzle<SLAB_ROW_BYTES>(row * SLAB_ROW_BYTES + (g + 8 * i) * OutFormat::bytes));
      }
    }
    __syncwarp();
    drain_slab(slab, problem, tile, start, first_row, first_column);
    __syncwarp();
  }
}

INLINE void compute(const Problem& problem, int index) {
  const int tile_row = 16 * index + lane_index() / 4;
  Schedule schedule(problem);
  Ring reading, releasing;
  for (Tile tile; schedule.next(tile);) {
    StepScales scales(problem, tile, tile.column + tile_row);
    Sum sums[TILE_M / 2] = {};
    Fragments fragments[2];  // One half of a step is decoded while the other is multiplied.
    for (int step = 0; step < tile.steps; ++step, reading.advance()) {
      scales.begin(tile.first_step + step);
      await_phase(reading.full(), reading.parity);
      PairScale<BBlockScaling, MathFormat> scale[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        decode_half_step(fragments[half], reading.offset() + 2 * HALF_BYTES, tile_row, half, scales, scale);
        pin(sums);
        UNROLL for (auto& fragment : fragments[half]) pin(fragment);
        begin_mmas();
        UNROLL for (int s = 0; s < SLICES / 2; ++s)
          mma(sums, fragments[half][s], operand_descriptor<false>(reading.address() + half * HALF_BYTES, s));
        commit_mmas();
        await_mmas<1>();
        if (half == 0 && step > 0) releasing.release();
      }
    }
    await_mmas<0>();
    pin(sums);
    if (tile.steps > 0) releasing.release();
    store(sums, problem, tile, index);
  }
}

extern "C" __global__ void __launch_bounds__(32 * (COMPUTE_PLANES + 1), BLOCKS_PER_SM)
KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const int plane = plane_index();
  const bool is_leader = Roles::elect_load_leader(plane, lane_index());
  if (is_leader) {
    prefetch_map(parameters.a_map);
    prefetch_map(parameters.b_map);
    Ring::init(1);
  }
  __syncthreads();
  await_earlier_kernels();
  if (Roles::is_compute_plane(plane)) compute(parameters.problem, Roles::compute_index(plane));
  else if (is_leader) load(parameters);
}
