// Products of 4-bit or 8-bit weights with at most 16 rows of 16-bit activations, on any chip.
// The activations would outweigh the weights if each plane fetched its own, so a block stages them once in shared
// memory, a panel of K at a time. Each plane streams 16 weight rows through registers, two steps ahead of their use.
// A block's planes form a grid: `row_planes` across its rows, and the rest taking turns along K.
#include "skinny_block.cuh"
#include "weights.cuh"

struct Parameters {
  i64 row_planes, panel_turns, pitch;  // A panel lasts an even number of turns; `pitch` is the bytes of one of its rows.
  Problem problem;
};

using WideScaling = Choose<WIDE_IS_A, ABlockScaling, BBlockScaling>;
using Scale = PairScale<WideScaling, MathFormat>;

constexpr int CHUNK = 128 / WideFormat::bits;  // The elements of a lane's 16-byte load. Four lanes make a round.
constexpr int PARTS = CHUNK / 8;               // A part is two MMAs.
constexpr int STEP = 4 * CHUNK * ROUNDS, STEP_UNITS = STEP / 8;
constexpr int THIN_EIGHTS = TILE_THIN / 8;

// Where a whole round has one scale, it multiplies the round's sums: that is cheaper, and rounds no weight.
constexpr int BLOCK = WideScaling::block_columns == WHOLE_AXIS ? STEP : WideScaling::block_columns;
constexpr bool SCALES_SUMS = WideScaling::has_scale && BLOCK % (4 * CHUNK) == 0;
constexpr int CHUNK_SCALES = ceil_div(CHUNK, BLOCK);

// ---- The activations

// A word of weights decodes most cheaply into pairs of elements that lie half a word apart. A sum does not care
// about the order of K, so the activations are paired likewise.
INLINE uint4 paired_as_weights(uint4 v) {
  const u32 second = WideFormat::bits == 4 ? v.z : v.y, third = WideFormat::bits == 4 ? v.y : v.z;
  return {__byte_perm(v.x, second, 0x5410), __byte_perm(v.x, second, 0x7632), __byte_perm(third, v.w, 0x5410),
          __byte_perm(third, v.w, 0x7632)};
}

// Calls `visit(row, unit, place)` for this thread's 16-byte units of a panel. The four lanes that read together get
// neighbouring places.
template <class Visit> INLINE void for_own_units(int rows, int units, int pitch, Visit visit) {
  for (int unit = threadIdx.x; unit < units; unit += blockDim.x) {
    const int place = 16 * (unit / (4 * PARTS) * (4 * PARTS) + unit % PARTS * 4 + unit / PARTS % 4);
    _Pragma("unroll 4") for (int row = 0; row < rows; ++row) visit(row, unit, row * pitch + place);
  }
}

// ---- The weights

// Lane 4g + t's share of one step: chunk t of each round, of rows g and g + 8.
struct Step {
  uint4 chunks[ROUNDS][2];
  Scale::Reader::Codes scales[SCALES_SUMS ? 1 : ROUNDS][2][CHUNK_SCALES];  // For sums, lane t holds those of round t.

  INLINE Scale::Reader::Codes codes(int round, int row, int part) const {
    if constexpr (SCALES_SUMS) return from_lane(scales[0][row][0], lane_index() / 4 * 4 + round);
    else return scales[round][row][part * CHUNK_SCALES / PARTS];
  }
};

class Stream {
  const char* rows[2];
  Scale::Reader::Row scale_rows[2];
  const int k;

 public:
  INLINE Stream(const Problem& problem, const SkinnyBlock& block, int first_row) : k(problem.k) {
    const Scale::Reader reader(WIDE_IS_A ? problem.a_scales : problem.b_scales, problem.batch, block.batch);
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = smaller(first_row + 8 * i + lane_index() / 4, block.wide_rows - 1);
      rows[i] = block.wide.start(problem.batch, block.batch) + row * block.wide.row_stride + lane_index() % 4 * 16;
      scale_rows[i] = reader.row(row);
    }
  }

  // Chunks past the end of K are zeros, and take the last scale.
  INLINE void load(Step& into, int step) const {
    UNROLL for (int i = 0; i < 2; ++i) {
      UNROLL for (int round = 0; round < ROUNDS; ++round) {
        const int first = step * STEP + (4 * round + lane_index() % 4) * CHUNK;
        into.chunks[round][i] = first < k ? load_streaming(rows[i] + i64(step) * (64 * ROUNDS) + 64 * round) : uint4{};
        if constexpr (!SCALES_SUMS)
          UNROLL for (int j = 0; j < CHUNK_SCALES; ++j) into.scales[round][i][j] = scale_rows[i].load(smaller(first + j * BLOCK, k - 1));
      }
      if constexpr (SCALES_SUMS)
        into.scales[0][i][0] = scale_rows[i].load(smaller(step * STEP + lane_index() % 4 * 4 * CHUNK, k - 1));
    }
  }
};

// `thin` is where the lane's first unit of this step lies, in each of its rows.
INLINE void multiply(Sum (&sums)[THIN_EIGHTS][4], const Step& step, const u32 (&thin)[THIN_EIGHTS]) {
  constexpr int PAIRS_PER_WORD = 16 / WideFormat::bits;
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    Sum round_sums[THIN_EIGHTS][4] = {};
    Scale::Reader::Codes codes[2];
    UNROLL for (int part = 0; part < PARTS; ++part) {
      u32 pairs[2][4];
      UNROLL for (int i = 0; i < 2; ++i) {
        const uint4 chunk = step.chunks[round][i];
        const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
        if (part == 0 || !SCALES_SUMS) codes[i] = step.codes(round, i, part);
        const Scale scale = Scale::of(codes[i]);
        UNROLL for (int p = 0; p < 4; ++p) {
          const u32 bits = words[(4 * part + p) / PAIRS_PER_WORD] >> p % PAIRS_PER_WORD * WideFormat::bits;
          const u32 pair = decode_pair<WideFormat, MathFormat>(bits);
          pairs[i][p] = SCALES_SUMS ? scale.centre(pair) : scale.apply(pair);
        }
      }
      UNROLL for (int j = 0; j < THIN_EIGHTS; ++j) {
        const uint4 b = *reinterpret_cast<const uint4*>(shared + thin[j] + (round * PARTS + part) * 64);
        Sum* into = SCALES_SUMS ? round_sums[j] : sums[j];
        mma(into, {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}, {b.x, b.y});
        mma(into, {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]}, {b.z, b.w});
      }
    }
    if constexpr (SCALES_SUMS)
      UNROLL for (int j = 0; j < THIN_EIGHTS; ++j)
        UNROLL for (int e = 0; e < 4; ++e) sums[j][e] += round_sums[j][e] * Scale::Reader::scale(codes[e / 2]);
  }
}

// ---- The kernel

extern "C" __global__ void __launch_bounds__(32 * MOST_PLANES, 1) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  // Find this plane's rows and steps.
  const Problem& problem = parameters.problem;
  const int row_planes = parameters.row_planes, k_planes = blockDim.x / 32 / row_planes, pitch = parameters.pitch;
  const int row_plane = plane_index() % row_planes, k_plane = plane_index() / row_planes;
  const SkinnyBlock block(problem, 16 * row_planes);
  const int first = block.split * problem.split_steps, end = smaller<int>(first + problem.split_steps, ceil_div<int>(problem.k, STEP));
  const int panel_steps = parameters.panel_turns * k_planes;
  await_earlier_kernels();
  const Stream stream(problem, block, block.first_row + 16 * row_plane);
  const char* thin_start = block.thin.start(problem.batch, block.batch);

  Sum sums[THIN_EIGHTS][4] = {};
  Step steps[2];
  int step = first + k_plane;
  for (int panel = first; panel < end; panel += panel_steps) {
    // Stage the panel. Its copies go first: loads return in order, and the weights have further to come.
    const int panel_end = smaller(panel + panel_steps, end), units = (panel_end - panel) * STEP_UNITS;
    for_own_units(block.thin_rows, units, pitch, [&](int row, int unit, int place) {
      const i64 byte = 16 * i64(panel * STEP_UNITS + unit);
      copy_async(shared_address(shared) + place, thin_start + row * block.thin.row_stride + byte, byte < problem.k_bytes ? 16 : 0);
    });
    commit_copies();
    if (panel == first)
      UNROLL for (int i = 0; i < 2; ++i)
        if (step + i * k_planes < end) stream.load(steps[i], step + i * k_planes);
    await_copies<0>();
    for_own_units(block.thin_rows, units, pitch, [&](int, int, int place) {
      uint4& unit = *reinterpret_cast<uint4*>(shared + place);
      unit = paired_as_weights(unit);
    });
    __syncthreads();

    // Multiply it.
    while (step < panel_end) {
      UNROLL for (Step& loaded : steps) {
        if (step >= panel_end) break;
        u32 thin[THIN_EIGHTS];
        UNROLL for (int j = 0; j < THIN_EIGHTS; ++j)
          thin[j] = smaller(8 * j + lane_index() / 4, block.thin_rows - 1) * pitch + (step - panel) * 2 * STEP + lane_index() % 4 * 16;
        multiply(sums, loaded, thin);
        if (step + 2 * k_planes < end) stream.load(loaded, step + 2 * k_planes);
        step += k_planes;
      }
    }
    __syncthreads();
  }

  // Gather the planes' sums.
  auto plane_sums = reinterpret_cast<Sum (*)[TILE_THIN][16 + 4]>(shared);  // Padded against bank conflicts.
  UNROLL for (int j = 0; j < THIN_EIGHTS; ++j)
    UNROLL for (int e = 0; e < 4; ++e)
      plane_sums[plane_index()][8 * j + lane_index() % 4 * 2 + e % 2][e / 2 * 8 + lane_index() / 4] = sums[j][e];
  __syncthreads();
  block.finish(16 * row_planes, k_planes, [&](int plane, int t, int w) { return plane_sums[plane * row_planes + w / 16][t][w % 16]; });
}
