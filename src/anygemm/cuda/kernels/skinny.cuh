// Products with at most 16 rows or columns, whose time is the bytes of the other, wide operand.
// That operand goes from global memory straight to the 16-row side of mma.sync, widened in registers if need be.
// A sum does not care about the order of K, so each lane takes whole 16-byte loads, the same range from both operands.
// The planes of a block share its rows and take turns along K; their sums meet in shared memory, in a fixed order.
#include "epilogue.cuh"
#include "weights.cuh"

constexpr int CHUNK = 128 / smaller(WideFormat::bits, ThinFormat::bits);  // A lane's elements of one row in one round.
constexpr int PART = 128 / WideMmaFormat::bits;                          // The elements of two MMAs.
constexpr int STEP = 4 * CHUNK * ROUNDS;                                 // The elements of one plane's turn.
constexpr int WIDE_EIGHTS = TILE_WIDE / 8, THIN_EIGHTS = TILE_THIN / 8;

// Lane 4g + t's view of an operand: row g of every 8, and chunk t of every 4.
template <class F, class MmaFormat, int EIGHTS, bool STREAMS> class Operand {
  using Chunk = Run<F, CHUNK>;

  const char* rows[EIGHTS];

 public:
  Chunk chunks[ROUNDS][EIGHTS];

  // Rows past the edge repeat the last one; their sums are dropped.
  INLINE Operand(const Problem& problem, const Matrix& matrix, u32 batch, int first_row, int row_count) {
    const char* start = matrix.start(problem.batch, batch);
    UNROLL for (int i = 0; i < EIGHTS; ++i)
      rows[i] = start + smaller(first_row + 8 * i + lane_index() / 4, row_count - 1) * matrix.row_stride;
  }

  template <bool WHOLE> INLINE void load(i64 step, i64 k) {
    UNROLL for (int i = 0; i < EIGHTS; ++i) {
      UNROLL for (int round = 0; round < ROUNDS; ++round) {
        const i64 byte = (4 * (step * ROUNDS + round) + lane_index() % 4) * Chunk::bytes;
        const i64 valid_bytes = (k * F::bits + 7) / 8 - byte;
        Chunk& chunk = chunks[round][i];
        if constexpr (WHOLE && STREAMS) {
          UNROLL for (int offset = 0; offset < Chunk::bytes; offset += 16) {
            const uint4 bits = load_streaming(rows[i] + byte + offset);
            memcpy(&chunk.words[offset / 4], &bits, 16);
          }
        } else if (WHOLE || valid_bytes >= Chunk::bytes) {
          chunk = Chunk::template load<16>(rows[i] + byte);
        } else {
          chunk = Chunk::template load<F::bytes>(rows[i] + byte, valid_bytes);
        }
      }
    }
  }

  INLINE uint4 part(int round, int eight, int index) const {
    const Chunk& chunk = chunks[round][eight];
    if constexpr (is_same<F, MmaFormat>) return chunk.template unit<16>(16 * index);
    else return transcode<MmaFormat, PART>(chunk, PART * index).template unit<16>(0);
  }
};

// The wide operand where it is 4-bit or 8-bit weights that become 16-bit floats. A word decodes most cheaply into pairs
// of elements that lie half a word apart, so the thin operand's elements are paired likewise.
template <class F, class S> class Weights : public Operand<F, WideMmaFormat, WIDE_EIGHTS, true> {
  using Scale = PairScale<S, WideMmaFormat>;
  static constexpr int SHARING = S::block_columns == WHOLE_AXIS ? CHUNK : smaller(S::block_columns, CHUNK);

  const typename Scale::Reader reader;
  const int first_row, row_count;
  typename Scale::Reader::Codes scales[ROUNDS][WIDE_EIGHTS][CHUNK / SHARING];

 public:
  INLINE Weights(const Problem& problem, const Matrix& matrix, u32 batch, int first_row, int row_count)
      : Weights::Operand(problem, matrix, batch, first_row, row_count),
        reader(WIDE_IS_A ? problem.a_scales : problem.b_scales, problem.batch, batch),
        first_row(first_row + lane_index() / 4),
        row_count(row_count) {}

  template <bool WHOLE> INLINE void load(i64 step, i64 k) {
    Weights::Operand::template load<WHOLE>(step, k);
    UNROLL for (int round = 0; round < ROUNDS; ++round)
      UNROLL for (int j = 0; j < CHUNK / SHARING; ++j) {
        const i64 column = (4 * (step * ROUNDS + round) + lane_index() % 4) * CHUNK + j * SHARING;
        UNROLL for (int i = 0; i < WIDE_EIGHTS; ++i)
          scales[round][i][j] = reader.load(smaller(first_row + 8 * i, row_count - 1), WHOLE ? column : smaller(column, k - 1));
      }
  }

  INLINE uint4 part(int round, int eight, int index) const {
    constexpr int PAIRS_PER_WORD = 16 / F::bits;
    const Scale scale = Scale::of(scales[round][eight][index * PART / SHARING]);
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 word = this->chunks[round][eight].words[(4 * index + i) / PAIRS_PER_WORD];
      pairs[i] = scale.apply(decode_pair<F, WideMmaFormat>(word >> i % PAIRS_PER_WORD * F::bits));
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

INLINE uint4 paired_as_weights(uint4 v) {
  const u32 second = WideFormat::bits == 4 ? v.z : v.y, third = WideFormat::bits == 4 ? v.y : v.z;
  return {__byte_perm(v.x, second, 0x5410), __byte_perm(v.x, second, 0x7632), __byte_perm(third, v.w, 0x5410),
          __byte_perm(third, v.w, 0x7632)};
}

using Wide = Choose<DECODES_PAIRS, Weights<WideFormat, Choose<WIDE_IS_A, ABlockScaling, BBlockScaling>>,
                    Operand<WideFormat, WideMmaFormat, WIDE_EIGHTS, true>>;
using Thin = Operand<ThinFormat, ThinMmaFormat, THIN_EIGHTS, false>;
using Sums = Sum[WIDE_EIGHTS / 2][THIN_EIGHTS][4];

template <bool WHOLE> INLINE void multiply_step(Sums& sums, Wide& wide, Thin& thin, i64 step, i64 k) {
  wide.load<WHOLE>(step, k);
  thin.load<WHOLE>(step, k);
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    UNROLL for (int part = 0; part < CHUNK / PART; ++part) {
      UNROLL for (int i = 0; i < WIDE_EIGHTS / 2; ++i) {
        const uint4 upper = wide.part(round, 2 * i, part), lower = wide.part(round, 2 * i + 1, part);
        UNROLL for (int j = 0; j < THIN_EIGHTS; ++j) {
          const uint4 b = DECODES_PAIRS ? paired_as_weights(thin.part(round, j, part)) : thin.part(round, j, part);
          mma(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
          mma(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * COMPUTE_PLANES, BLOCKS_PER_SM)
KERNEL_NAME(const __grid_constant__ Problem problem) {
  __shared__ Sum plane_sums[COMPUTE_PLANES][TILE_THIN][TILE_WIDE + 4];  // Padded against bank conflicts.

  // Find this block's rows, range of K and matrix.
  const Matrix &wide_matrix = WIDE_IS_A ? problem.a : problem.b, &thin_matrix = WIDE_IS_A ? problem.b : problem.a;
  const int wide_rows = WIDE_IS_A ? problem.m : problem.n, thin_rows = WIDE_IS_A ? problem.n : problem.m;
  const u32 tiles = ceil_div<u32>(wide_rows, TILE_WIDE), splits = problem.splits;
  const u32 first_row = blockIdx.x % tiles * TILE_WIDE, split = blockIdx.x / tiles % splits, batch = blockIdx.x / tiles / splits;
  const int plane = plane_index();
  Wide wide(problem, wide_matrix, batch, first_row, wide_rows);
  Thin thin(problem, thin_matrix, batch, 0, thin_rows);
  const i64 end = (split + 1) * problem.split_steps, whole_end = smaller(end, problem.k / STEP);
  await_earlier_kernels();

  // Multiply.
  Sums sums = {};
  i64 step = split * problem.split_steps + plane;
  _Pragma("unroll 1") for (; step < whole_end; step += COMPUTE_PLANES) multiply_step<true>(sums, wide, thin, step, problem.k);
  if (step < end && step * STEP < problem.k) multiply_step<false>(sums, wide, thin, step, problem.k);

  // Gather the planes' sums.
  UNROLL for (int i = 0; i < WIDE_EIGHTS / 2; ++i)
    UNROLL for (int j = 0; j < THIN_EIGHTS; ++j)
      UNROLL for (int e = 0; e < 4; ++e)
        plane_sums[plane][8 * j + lane_index() % 4 * 2 + e % 2][16 * i + e / 2 * 8 + lane_index() / 4] = sums[i][j][e];
  __syncthreads();

  // Finish one element in each thread, with neighbouring threads along a row of the result.
  const Epilogue epilogue(problem, batch);
  char* start = problem.out.start(problem.batch, batch) + split * problem.split_stride;
  for (int element = threadIdx.x; element < TILE_THIN * TILE_WIDE; element += blockDim.x) {
    const int w = WIDE_IS_A ? element / TILE_THIN : element % TILE_WIDE, t = WIDE_IS_A ? element % TILE_THIN : element / TILE_WIDE;
    if (t >= thin_rows || first_row + w >= wide_rows) continue;
    Sum sum = plane_sums[0][t][w];
    UNROLL for (int other = 1; other < COMPUTE_PLANES; ++other) sum = plus(sum, plane_sums[other][t][w]);
    const int row = WIDE_IS_A ? first_row + w : t, column = WIDE_IS_A ? t : first_row + w;
    Run<OutFormat, 1> result = {};
    result.put(0, encode<OutFormat>(epilogue.apply(sum, row, column, epilogue.row_terms(row), epilogue.column_terms(column))));
    problem.out.store<OUT_ALIGNMENT>(start, row, column, result, 1);
  }
}
