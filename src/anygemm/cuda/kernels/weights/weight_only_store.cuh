// How the sums of a transposed product reach memory. For each 8 rows of the result, lane 4g + t holds rows 2t and
// 2t + 1 of two neighbouring columns of sums. With a gate, those are the two sums of one element.
#pragma once
#include "gemm/epilogue.cuh"
#include "common/ptx.cuh"
#include "gemm/schedule.cuh"
#include "weights/decoders.cuh"

// Several teams or blocks have a share of each sum. A block then has only one tile, so its ring is free to add them in.
constexpr bool GATHERS = TEAMS > 1 || blocks_along(Axis::K) > 1;

class TransposedStorer {
  static constexpr int PITCH = TILE_N + 4;  // Padded against bank conflicts.
  static constexpr int THREADS = 32 * COMPUTE_PLANES, ACROSS = TILE_N / 4, BLOCKS = blocks_along(Axis::K);

  const Problem& problem;
  const Tile& tile;
  const Epilogue epilogue;
  char* const start;

  // The decoder's unit is a power of two, and divides a whole sum.
  template <class T> static INLINE T in_ones(T sum) {
    if constexpr (is_integer<T>) return sum >> (Weights::UNIT == 2);
    else return sum / Weights::UNIT;
  }

  INLINE char* address_of(int row, int column) const { return start + row * problem.out.row_stride + column * problem.out.column_stride; }

  // Finishes COUNT neighbours in a row, of which the first goes to `line`.
  template <int COUNT>
  INLINE void write(const Sum (&sums)[COUNT * B_COUNT], char* line, int row, int column, RowTerms row_terms,
                    const ColumnTerms (&columns)[COUNT]) const {
    Run<OutFormat, COUNT> run = {};
    const auto finished = [&](int i) {
      return epilogue.apply(in_ones(sums[B_COUNT * i]), row, column + i, row_terms, columns[i], in_ones(sums[B_COUNT * i + GATED]));
    };
    if constexpr (COUNT == 1) run.put(0, encode<OutFormat>(finished(0)));
    else UNROLL for (int i = 0; i < COUNT; i += 2) run.encode_pair(i, finished(i), finished(i + 1));
    if (tile.blank) run = {};

    constexpr int UNIT = smaller(STORE_BYTES, run.bytes);
    UNROLL for (int byte = 0; byte < run.bytes; byte += UNIT) {
      const int i = byte / OutFormat::bytes;
      if (row < tile.row_end && column + i < int(problem.n))
        *reinterpret_cast<Unit<UNIT>*>(line + i * problem.out.column_stride + byte % OutFormat::bytes) = run.template unit<UNIT>(byte);
    }
  }

  static INLINE float4& gathered(int team, int row, int column) {
    return *reinterpret_cast<float4*>(shared + 4 * ((team * TILE_M + row) * PITCH + column));
  }

  static INLINE void add(float4& sum, float4 x) { sum.x += x.x, sum.y += x.y, sum.z += x.z, sum.w += x.w; }

  static INLINE float4 sum_of_teams(int row, int column) {
    float4 sum = gathered(0, row, column);
    UNROLL for (int team = 1; team < TEAMS; ++team) add(sum, gathered(team, row, column));
    return sum;
  }

 public:
  INLINE TransposedStorer(const Problem& problem, const Tile& tile)
      : problem(problem),
        tile(tile),
        epilogue(problem, tile.blank ? 0 : tile.batch),
        start(problem.out.start(problem.batch, tile.batch) + tile.split * problem.split_stride) {}

  // A plane's 16 columns are whole sectors, so they leave straight from the registers.
  INLINE void store(const Sum (&sums)[TILE_M / 2], int tile_column) const {
    const int column = tile.column + tile_column / B_COUNT;
    ColumnTerms columns[2 / B_COUNT];
    UNROLL for (int i = 0; i < 2 / B_COUNT; ++i) columns[i] = epilogue.column_terms(column + i);
    // A load would wait behind each store, so the lanes fetch all the rows' terms first.
    RowTerms rows[ceil_div(TILE_M, 32)];
    UNROLL for (int i = 0; i < ceil_div(TILE_M, 32); ++i) rows[i] = epilogue.row_terms(tile.row + 32 * i + lane_index());
    char* line = address_of(tile.row + lane_index() % 4 * 2, column);
    UNROLL for (int i = 0; i < TILE_M / 4; ++i) {
      const int first = i / 2 * 4 + i % 2, row = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      RowTerms terms = {};
      if constexpr (ALateScaling::any) terms.scale = from_lane(rows[i / 8].scale, row);
      write({sums[first], sums[first + 2]}, line, tile.row + row, column, terms, columns);
      line += (i % 2 ? 7 : 1) * problem.out.row_stride;
      pin_address(line);
    }
  }

  // Adds the teams in order, and then the blocks. Each block finishes some of the rows.
  template <class T> INLINE void gather_and_store(const T (&sums)[TILE_M / 2], int index, int tile_column) const {
    const int thread = 32 * index + lane_index(), first_row = thread / ACROSS, own = thread % ACROSS * 4;
    const int rows = smaller(TILE_M, tile.row_end - tile.row);
    ColumnTerms columns[4 / B_COUNT];
    UNROLL for (int i = 0; i < 4 / B_COUNT; ++i) columns[i] = epilogue.column_terms(tile.column + own / B_COUNT + i);

    sync_planes<COMPUTE_PLANES>();
    UNROLL for (int i = 0; i < TILE_M / 4; ++i) {
      const int first = i / 2 * 4 + i % 2, row = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      reinterpret_cast<float2&>(gathered(index / TEAM_PLANES, row, tile_column)) = {sums[first], sums[first + 2]};
    }
    if constexpr (TEAMS > 1) sync_planes<COMPUTE_PLANES>();
    if constexpr (BLOCKS > 1) {
      if constexpr (TEAMS > 1)
        for (int row = first_row; row < rows; row += THREADS / ACROSS) gathered(0, row, own) = sum_of_teams(row, own);
      publish_to_cluster();
      await_cluster();
    }

    _Pragma("unroll 4") for (int row = first_row * BLOCKS + rank_along(Axis::K); row < rows; row += THREADS / ACROSS * BLOCKS) {
      const u32 address = shared_address(&gathered(0, row, own));
      float4 sum = BLOCKS > 1 ? load_from_block(address, 0) : sum_of_teams(row, own);
      UNROLL for (int block = 1; block < BLOCKS; ++block) add(sum, load_from_block(address, block));
      const int r = tile.row + row, c = tile.column + own / B_COUNT;
      write({T(sum.x), T(sum.y), T(sum.z), T(sum.w)}, address_of(r, c), r, c, epilogue.row_terms(r), columns);
    }
    // A block's sums must outlive its peers' reads.
    if constexpr (BLOCKS > 1) arrive_in_cluster(), await_cluster();
  }
};
