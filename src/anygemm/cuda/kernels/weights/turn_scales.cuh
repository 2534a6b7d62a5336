// The scales of the weight rows that a lane decodes from a ring of stages. The four lanes that have those rows each fetch
// a different block's, which together last for SPAN turns, and they do so SPAN turns ahead.
#pragma once
#include "gemm/schedule.cuh"
#include "weights/decoders.cuh"

// A turn is STEP elements of K, and the next one lies TEAMS steps on.
template <class Scale, int ROWS, int STEP, int TEAMS> class TurnScales {
  static constexpr int BLOCK = WeightScaling::block_columns == WHOLE_AXIS ? STEP : common_unit(WeightScaling::block_columns, STEP);
  static constexpr int COUNT = STEP / BLOCK, OWN = ceil_div(COUNT, 4);

  const int last_column;
  int column;  // In the lane's next block.
  typename Scale::Reader::Row rows[ROWS];
  typename Scale::Reader::Codes coming[ROWS][OWN];
  Scale own[ROWS][OWN];

  INLINE void fetch() {
    UNROLL for (int j = 0; j < OWN; ++j)
      UNROLL for (int i = 0; i < ROWS; ++i) coming[i][j] = rows[i].load(smaller(column + 4 * j * BLOCK, last_column));
    column += SPAN * TEAMS * STEP;
  }

  static INLINE int lane_with(u32 turn, int element) { return turn % SPAN * COUNT + element / BLOCK % 4; }

 public:
  static constexpr int SPAN = ceil_div(4, COUNT);

  bool has_excess;  // Beyond what the decoder folds, anywhere in the plane.

  // `staged_row(i)` is the lane's ith row among the tile's.
  template <class StagedRow>
  INLINE TurnScales(const Problem& problem, const Tile& tile, int step, StagedRow staged_row)
      : last_column(problem.k - 1), column((step + lane_index() % 4 / COUNT % SPAN * TEAMS) * STEP + lane_index() % 4 % COUNT * BLOCK) {
    UNROLL for (int i = 0; i < ROWS; ++i) {
      const int which = i * B_COUNT / ROWS;
      const typename Scale::Reader reader(problem.b_scales[which], problem.batch, tile.blank ? 0 : tile.batch);
      rows[i] = reader.row(smaller<int>(tile.column + staged_row(i) - which * OUT_N, problem.n - 1));
    }
    // As late as can be: the first scales should not queue behind the weights.
    await_earlier_kernels();
    fetch();
  }

  // Call it before each SPAN turns.
  template <class D = Weights> INLINE void advance() {
    if constexpr (D::FOLDS_SCALE) has_excess = D::has_excess(coming);
    UNROLL for (int i = 0; i < ROWS; ++i)
      UNROLL for (int j = 0; j < OWN; ++j) {
        own[i][j] = Scale::of(coming[i][j], D::UNIT);
        D::adjust(own[i][j]);
      }
    fetch();
  }

  // Call it for each slice in turn, with its first element.
  INLINE void update(Scale& scale, int row, u32 turn, int element) const {
    if (!WeightScaling::any || element % BLOCK != 0) return;
    scale = SPAN * COUNT == 1 ? own[row][0] : own[row][element / BLOCK / 4].of_lane(lane_with(turn, element));
  }

  INLINE u32 excess(int row, u32 turn, int element) const { return own[row][element / BLOCK / 4].excess_of_lane(lane_with(turn, element)); }
};
