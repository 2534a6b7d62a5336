// Products of 4-bit or 8-bit weights with at most 16 rows of 16-bit activations, on any chip.
// Each plane streams 16 weight rows through registers, DEPTH steps ahead of their use. The activations would outweigh
// the weights if each plane fetched its own, so a team of `row_planes` planes shares them through shared memory.
// A block's teams have the same rows, and take turns along K.
#include "skinny_block.cuh"
#include "weights.cuh"

struct Parameters {
  i64 row_planes;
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

// Where a 16-byte unit of a row is staged. The swap keeps the four lanes that read together in different banks,
// and keeps 32-byte sectors whole, which cp.async needs for its speed.
INLINE int staged(int unit) { return 16 * (unit ^ (unit >> 2 & 2)); }

// A team's ring of staged steps. It has a slot to spare, so one barrier a step is enough.
class ThinRing {
  static constexpr int ROWS_PER_PLANE = 32 / STEP_UNITS;

  const int team, row_planes, rows, unit, first_row;
  const char* const source;
  const i64 row_stride;
  const int k;
  int filling = 0, reading = 0;

  INLINE u32 start(int slot) const { return (team * (DEPTH + 1) + slot) * rows * PITCH; }

  template <class Visit> INLINE void for_own_rows(int slot, Visit visit) const {
    _Pragma("unroll 1") for (int row = first_row; row < rows; row += ROWS_PER_PLANE * row_planes)
      visit(row, start(slot) + row * PITCH + staged(unit));
  }

 public:
  INLINE ThinRing(const Problem& problem, const SkinnyBlock& block, int row_planes, int team, int row_plane)
      : team(team),
        row_planes(row_planes),
        rows(block.thin_rows),
        unit(lane_index() % STEP_UNITS),
        first_row(row_plane * ROWS_PER_PLANE + lane_index() / STEP_UNITS),
        source(block.thin.start(problem.batch, block.batch)),
        row_stride(block.thin.row_stride),
        k(problem.k) {}

  // A group is committed even when nothing is wanted, so that the number in flight is a constant.
  INLINE void load(int step, bool wanted) {
    const int first = step * STEP + 8 * unit;
    if (wanted)
      for_own_rows(filling, [&](int row, u32 place) {
        copy_async(shared_address(shared) + place, source + row * row_stride + 2 * i64(first), first < k ? 16 : 0);
      });
    commit_copies();
    filling = filling == DEPTH ? 0 : filling + 1;
  }

  // Waits for the next step, and gives where it starts in each of the lane's rows.
  INLINE void await(u32 (&starts)[THIN_EIGHTS]) {
    await_copies<DEPTH - 1>();
    for_own_rows(reading, [](int, u32 place) {
      uint4& elements = *reinterpret_cast<uint4*>(shared + place);
      elements = paired_as_weights(elements);
    });
    sync_planes(1 + team, row_planes);
    UNROLL for (int j = 0; j < THIN_EIGHTS; ++j) starts[j] = start(reading) + smaller(8 * j + lane_index() / 4, rows - 1) * PITCH;
    reading = reading == DEPTH ? 0 : reading + 1;
  }
};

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

// `thin` is where this step starts in each of the lane's rows.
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
        const uint4 b = *reinterpret_cast<const uint4*>(shared + thin[j] + staged((4 * round + lane_index() % 4) * PARTS + part));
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
  const int row_planes = parameters.row_planes, teams = blockDim.x / 32 / row_planes;
  const int row_plane = plane_index() % row_planes, team = plane_index() / row_planes;
  const SkinnyBlock block(problem, 16 * row_planes);
  const int end = smaller<int>((block.split + 1) * problem.split_steps, ceil_div<int>(problem.k, STEP));
  int step = block.split * problem.split_steps + team;
  ThinRing ring(problem, block, row_planes, team, row_plane);
  await_earlier_kernels();
  const Stream stream(problem, block, block.first_row + 16 * row_plane);

  // Multiply. The activations are asked for first: loads return in order, and the weights have further to come.
  const auto load = [&](Step& into, int coming) {
    ring.load(coming, coming < end);
    if (coming < end) stream.load(into, coming);
  };
  Sum sums[THIN_EIGHTS][4] = {};
  Step steps[DEPTH];
  UNROLL for (int i = 0; i < DEPTH; ++i) load(steps[i], step + i * teams);
  while (step < end) {
    UNROLL for (Step& loaded : steps) {
      if (step >= end) break;
      u32 thin[THIN_EIGHTS];
      ring.await(thin);
      multiply(sums, loaded, thin);
      load(loaded, step + DEPTH * teams);
      step += teams;
    }
  }
  __syncthreads();

  // Gather the planes' sums.
  auto plane_sums = reinterpret_cast<Sum (*)[TILE_THIN][16 + 4]>(shared);  // Padded against bank conflicts.
  UNROLL for (int j = 0; j < THIN_EIGHTS; ++j)
    UNROLL for (int e = 0; e < 4; ++e)
      plane_sums[plane_index()][8 * j + lane_index() % 4 * 2 + e % 2][e / 2 * 8 + lane_index() / 4] = sums[j][e];
  __syncthreads();
  block.finish(16 * row_planes, teams, [&](int plane, int t, int w) { return plane_sums[plane * row_planes + w / 16][t][w % 16]; });
}
