// Quantizes a matrix and its transpose from one read. A block of threads copies a square tile to shared memory, where
// its teams find their pieces: first along the rows, then along the columns.
// Blocks that reach beyond a tile need two launches before this: one CLEARS their largest magnitudes, and a SURVEY
// raises them, both ways at once. A global scale takes the survey of `quantize.cuh`.
#include "passes/quantizing.cuh"

struct BothWays {
  Parameters ways[2];  // The second is that of the transpose. Blocks beyond a tile have a word each in `partials`.
  i64 tiles_across;
};

constexpr int ELEMENT_BYTES = HeldFormat::bytes, CHUNK = 16 / ELEMENT_BYTES;
constexpr int TURNS = TILE * TILE / (THREADS * RUNS * WIDTH);

// The gap after each row spreads a warp's rows over the banks, and that after every WIDTH rows spreads its columns.
INLINE char* in_tile(u32 row, u32 column) {
  return shared + row * PITCH + (row / WIDTH * SKEW + column) * ELEMENT_BYTES;
}

// What lies beyond the matrix becomes zeros.
INLINE void start_copying(const Parameters& parameters, u32 top, u32 left) {
  constexpr int CHUNKS = TILE / CHUNK, STEP = THREADS / CHUNKS;
  const Matrix& source = parameters.source;
  const int first_row = threadIdx.x / CHUNKS % STEP, column = threadIdx.x % CHUNKS * CHUNK;
  const int rows = int(parameters.rows) - int(top) - first_row;
  const int bytes = clamp(int(parameters.columns) - int(left) - column, 0, CHUNK) * ELEMENT_BYTES;
  const char* at = source.data + i64(top + first_row) * source.row_stride + i64(left + column) * ELEMENT_BYTES;
  UNROLL for (int i = 0; i < TILE; i += STEP, at += STEP * source.row_stride) {
    const u32 place = shared_address(in_tile(first_row + i, column));
    if constexpr (WHOLE_RUNS) copy_async_or_zeros(place, at, i >= rows || bytes == 0);
    else copy_async<16>(place, at, i < rows ? bytes : 0);
  }
  commit_copies();
}

template <bool TURNED> INLINE HeldRun run_at(u32 row, u32 column) {
  if constexpr (!TURNED) return HeldRun::load<16>(in_tile(row, column));
  const char* first = in_tile(column, row);
  HeldRun run = {};
  UNROLL for (int i = 0; i < WIDTH; ++i) run.put(i, *reinterpret_cast<const Unit<ELEMENT_BYTES>*>(first + i * PITCH));
  return run;
}

// A team's piece in one of its turns. Rows and columns are those of the way.
struct Piece {
  u32 row, column;  // In the tile.
  Block block;
  bool exists, is_first;
  Share share;

  INLINE Piece(const Parameters& parameters, u32 top, u32 left, int turn) {
    const u32 team = turn * TEAMS + threadIdx.x / TEAM;
    row = team / (TILE / PIECE_COLUMNS) * PIECE_ROWS, column = team % (TILE / PIECE_COLUMNS) * PIECE_COLUMNS;
    const u32 first_row = top + row, first_column = left + column;
    block = {0, ALL_ROWS ? 0 : first_row / PIECE_ROWS, ALL_COLUMNS ? 0 : first_column / PIECE_COLUMNS};
    is_first = (!ALL_ROWS || first_row == 0) && (!ALL_COLUMNS || first_column == 0);
    share.first_row = first_row, share.first_column = first_column;
    share.rows = int(parameters.rows) - int(first_row), share.columns = int(parameters.columns) - int(first_column);
    exists = share.rows > 0 && share.columns > 0;
  }

  INLINE u32* magnitude(const Parameters& parameters) const {
    return reinterpret_cast<u32*>(parameters.partials) + (block.row * u32(parameters.blocks_across) + block.column);
  }
};

// The surveyed magnitudes of a thread's pieces, which load while the tile does.
struct Surveyed {
  float magnitudes[TURNS];

  INLINE Surveyed(const Parameters& parameters, u32 top, u32 left) {
    UNROLL for (int turn = 0; turn < TURNS; ++turn) {
      const Piece piece(parameters, top, left, turn);
      magnitudes[turn] = !ONE_PIECE && !SURVEY && piece.exists ? __uint_as_float(*piece.magnitude(parameters)) : 0;
    }
  }
};

template <bool TURNED>
INLINE void take_way(const Parameters& parameters, u32 top, u32 left, const Surveyed& surveyed, float global_scale) {
  UNROLL for (int turn = 0; turn < TURNS; ++turn) {
    Piece piece(parameters, top, left, turn);
    UNROLL for (int i = 0; i < RUNS; ++i)
      piece.share.runs[i] = run_at<TURNED>(piece.row + Share::row_of(i), piece.column + Share::column_of(i));

    Extremes extremes = {surveyed.magnitudes[turn], -surveyed.magnitudes[turn]};
    if constexpr (ONE_PIECE || SURVEY) {
      extremes = merged_across<TEAM, 1>(piece.share.extremes());
      if constexpr (TEAM > 32) __syncthreads();  // The next call posts to the same place.
    }
    const bool leads = member_index() == 0;
    if constexpr (!SURVEY)
      piece.share.write(parameters, piece.block, extremes, global_scale, piece.exists, leads && piece.is_first);
    else if (piece.exists && leads)  // As integers, magnitudes keep their order, and NaN comes last.
      atomicMax(piece.magnitude(parameters), __float_as_uint(largest_magnitude(extremes)) & 0x7FFFFFFF);
  }
}

INLINE void clear(const BothWays& both) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  await_earlier_kernels();
  UNROLL for (const Parameters& way : both.ways)
    if (index < way.blocks) reinterpret_cast<u32*>(way.partials)[index] = 0;
}

INLINE void take_tile(const BothWays& both) {
  const Parameters &plain = both.ways[0], &turned = both.ways[1];
  // After a survey the order is reversed, to start with what that has left in L2.
  const u32 tile = !SURVEY && (HAS_GLOBAL_SCALE || !ONE_PIECE) ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const u32 top = tile / u32(both.tiles_across) * TILE, left = tile % u32(both.tiles_across) * TILE;
  await_earlier_kernels();
  const Surveyed by_rows(plain, top, left), by_columns(turned, left, top);
  start_copying(plain, top, left);

  float global_scale = 1;
  if constexpr (HAS_GLOBAL_SCALE) {
    global_scale = global_scale_for(merged_partials<THREADS, 1>(plain.partials, plain.partial_count, 1));
    if (tile == 0 && threadIdx.x == 0) *plain.global_scale = *turned.global_scale = global_scale;
  }
  await_copies<0>();
  __syncthreads();
  take_way<false>(plain, top, left, by_rows, global_scale);
  take_way<true>(turned, left, top, by_columns, global_scale);
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL_NAME(const __grid_constant__ BothWays both) {
  if constexpr (CLEARS) clear(both);
  else take_tile(both);
}
