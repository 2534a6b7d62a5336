// Products of weights of up to 8 bits with at most 16 rows of 16-bit activations, on any chip.
// Each plane streams 16 weight rows through registers, two steps ahead of their use. The activations would outweigh
// the weights if each plane fetched its own, so the block stages them in shared memory, one panel of K ahead.
// A team of `row_planes` planes covers the block's rows, and the teams take turns along K.
// Issue slots are as scarce as bytes here, so the loops only advance addresses and never derive them.
#include "gemm/skinny_block.cuh"
#include "weights/decoders.cuh"

struct Parameters {
  i64 row_planes, teams;
  i64 panel_turns, pitch;  // A panel lasts an even number of turns; `pitch` is the bytes of one of its rows.
  i64 row_threads_log2;    // How many threads stage one row.
  Problem problem;
};

INLINE const Problem& problem_in(const Parameters& parameters) { return parameters.problem; }

using Scale = PairScale<WeightScaling, MathFormat>;

// A lane loads CHUNK elements at a time, and four lanes make a round.
using Chunk = Run<WeightFormat, CHUNK>;
constexpr int PARTS = CHUNK / 8;  // A part is two MMAs.
constexpr int STEP = 4 * CHUNK * ROUNDS, STEP_UNITS = STEP / 8;
constexpr int THIN_EIGHTS = TILE_THIN / 8;

// A scale costs least where it multiplies sums. With SCALES_ROUNDS, a whole round has one.
// With SCALES_LANES, two rows of activations fill the instruction's eight columns: columns 2t and 2t + 1 are zeros but
// for lane t's chunk. Those are the sums that lane t holds, so each lane applies its own scales, however short their blocks.
constexpr bool SCALES_SUMS = SCALES_ROUNDS || SCALES_LANES;
constexpr int BLOCK = WeightScaling::block_columns == WHOLE_AXIS ? STEP : WeightScaling::block_columns;
constexpr int CHUNK_SCALES = ceil_div(CHUNK, BLOCK), BLOCK_PARTS = PARTS / CHUNK_SCALES;

// ---- The activations

// A word of weights decodes most cheaply into pairs of elements that lie some way apart. A sum does not care
// about the order of K, so the activations are paired likewise.
INLINE uint4 paired_as_weights(uint4 v) {
  const u32 second = Weights::PAIR_DISTANCE == 4 ? v.z : v.y, third = Weights::PAIR_DISTANCE == 4 ? v.y : v.z;
  return {__byte_perm(v.x, second, 0x5410), __byte_perm(v.x, second, 0x7632), __byte_perm(third, v.w, 0x5410),
          __byte_perm(third, v.w, 0x7632)};
}

// Where a 16-byte unit of a row is staged. A swap, or for long chunks a gap, keeps the four lanes that read together in
// different banks. Both keep 32-byte sectors whole, which cp.async needs for its speed.
INLINE constexpr int staged(int unit) { return 16 * (PARTS <= 4 ? unit ^ (unit >> 2 & 2) : unit + u32(unit) / PARTS * 2); }
static_assert(staged(4 * STEP_UNITS) == 4 * STAGED_STEP_BYTES);

// One thread's part in staging a panel: the same unit of some rows.
class Panel {
  const u32 start;
  const int rows, pitch, shift, first_element, units;

  template <class Visit> INLINE void for_own_units(Visit visit) const {
    const int down = blockDim.x >> shift, first_row = threadIdx.x >> shift;
    if (first_row >= down) return;
    for (int unit = threadIdx.x - (first_row << shift); unit < units; unit += 1 << shift) visit(unit, first_row, down);
  }

 public:
  INLINE Panel(const Parameters& parameters, u32 start, int rows, int first_step, int steps)
      : start(start),
        rows(rows),
        pitch(parameters.pitch),
        shift(parameters.row_threads_log2),
        first_element(first_step * STEP),
        units(steps * STEP_UNITS) {}

  INLINE void fetch(const SkinnyBlock& block, int k) const {
    const char* const matrix = block.thin_row(0);
    const i64 row_stride = block.thin.row_stride;
    for_own_units([&](int unit, int row, int down) {
      const int element = first_element + 8 * unit;
      const char* from = matrix + row * row_stride + 2 * element;
      u32 to = shared_address(shared) + start + row * pitch + staged(unit);
      _Pragma("unroll 1") for (; row < rows; row += down, from += down * row_stride, to += down * pitch)
        copy_async_or_zeros(to, INDEXES_A ? block.thin_row(row) + 2 * element : from, element >= k);
    });
    commit_copies();
  }

  INLINE void pair_up() const {
    await_copies<0>();
    if constexpr (Weights::PAIR_DISTANCE == 1) return;
    for_own_units([&](int unit, int row, int down) {
      char* at = shared + start + row * pitch + staged(unit);
      _Pragma("unroll 1") for (; row < rows; row += 2 * down, at += 2 * down * pitch) {
        uint4 &first = *reinterpret_cast<uint4*>(at), &second = *reinterpret_cast<uint4*>(at + (row + down < rows) * down * pitch);
        const uint4 x = first, y = second;
        first = paired_as_weights(x), second = paired_as_weights(y);
      }
    });
  }
};

// ---- The weights

// Lane 4g + t's share of one step: chunk t of each round, of rows g and g + 8.
struct Step {
  Chunk chunks[ROUNDS][2];
  Scale::Reader::Codes scales[SCALES_ROUNDS ? 1 : ROUNDS][2][CHUNK_SCALES];  // Lane t holds the one of round t.

  INLINE Scale::Reader::Codes codes(int round, int row, int part) const {
    if constexpr (SCALES_ROUNDS) return from_lane(scales[0][row][0], lane_index() / 4 * 4 + round);
    else return scales[round][row][part / BLOCK_PARTS];
  }
};

class Stream {
  // A round's scale is fetched by the lane with its number, and any other by the lane that has its chunk.
  static constexpr int SCALE_LEAD = SCALES_ROUNDS ? 3 * CHUNK : 0;

  const char* rows[2];
  Scale::Reader::Row scale_rows[2];
  const int k, turn_elements;
  int first;  // The lane's first element of the next step.

  // A chunk of several loads shares its sectors among them, so those go through L1.
  static INLINE Chunk load_chunk(const char* at) {
    Chunk chunk;
    if constexpr (Chunk::bytes == 16) {
      const uint4 bits = load_streaming(at);
      memcpy(chunk.words, &bits, 16);
    } else {
      UNROLL for (int byte = 0; byte < Chunk::bytes; byte += 8) {
        const u64 bits = load_with_neighbours<8>(at + byte);
        memcpy(chunk.words + byte / 4, &bits, 8);
      }
    }
    return chunk;
  }

 public:
  INLINE Stream(const Problem& problem, const SkinnyBlock& block, int first_row, int step, int teams)
      : k(problem.k), turn_elements(teams * STEP), first(step * STEP + lane_index() % 4 * CHUNK) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = first_row + 8 * i + lane_index() / 4;
      rows[i] = block.wide_row(row) + u32(first) / CHUNK * Chunk::bytes;
      scale_rows[i] = block.wide_scales<Scale::Reader>(row);
    }
  }

  INLINE void prefetch_scales() const {
    UNROLL for (const auto& row : scale_rows) row.prefetch(smaller(first, k - 1));
  }

  // Chunks past the end of K are zeros, and take the last scale.
  INLINE void load(Step& into) {
    UNROLL for (int i = 0; i < 2; ++i) {
      UNROLL for (int round = 0; round < ROUNDS; ++round) {
        const int element = first + 4 * round * CHUNK;
        into.chunks[round][i] = element < k ? load_chunk(rows[i] + 4 * Chunk::bytes * round) : Chunk{};
        if (SCALES_ROUNDS && round > 0) continue;
        UNROLL for (int j = 0; j < CHUNK_SCALES; ++j)
          into.scales[round][i][j] = scale_rows[i].load(smaller(element + lane_index() % 4 * SCALE_LEAD + j * BLOCK, k - 1));
      }
      rows[i] += u32(turn_elements) / CHUNK * Chunk::bytes;
    }
    first += turn_elements;
  }
};

template <class D> INLINE bool folds_scales(const Step& step) {
  if constexpr (D::FOLDS_SCALE) return !D::has_excess(step.scales);
  else return false;
}

// `thin` is where the lane's first unit of this step lies in each of its rows, and then its third.
// The rest are at fixed distances from those.
template <class D, bool FOLDS_SCALE> INLINE void multiply(Sum (&sums)[THIN_EIGHTS][4], const Step& step, const u32 (&thin)[THIN_EIGHTS][2]) {
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    Sum block_sums[THIN_EIGHTS][4] = {};
    Scale::Reader::Codes codes[2];
    UNROLL for (int part = 0; part < PARTS; ++part) {
      u32 pairs[2][4];
      UNROLL for (int i = 0; i < 2; ++i) {
        if (part % BLOCK_PARTS == 0) codes[i] = step.codes(round, i, part);
        const Scale scale = Scale::of(codes[i]);
        UNROLL for (int p = 0; p < 4; ++p) {
          const auto [word, shift] = D::any_pair(step.chunks[round][i].words, part, p);
          if constexpr (FOLDS_SCALE) {
            pairs[i][p] = D::folded_values(word, shift, codes[i].scale);
          } else {
            const u32 pair = D::values(word, shift);
            pairs[i][p] = SCALES_SUMS ? scale.centre(pair) : scale.apply(pair);
          }
        }
      }
      UNROLL for (int j = 0; j < THIN_EIGHTS; ++j) {
        const int unit = round * PARTS + part;
        const u32 at = PARTS > 4 ? thin[j][0] + 16 * unit : thin[j][unit / 2 % 2] + unit / 4 * 256 + unit % 2 * 16;
        const uint4 b = *reinterpret_cast<const uint4*>(shared + at);
        Sum* into = SCALES_SUMS ? block_sums[j] : sums[j];
        mma(into, {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}, {b.x, b.y});
        mma(into, {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]}, {b.z, b.w});
      }
      if (SCALES_SUMS && (part + 1) % BLOCK_PARTS == 0)
        UNROLL for (int j = 0; j < THIN_EIGHTS; ++j)
          UNROLL for (int e = 0; e < 4; ++e) sums[j][e] += block_sums[j][e] * Scale::Reader::scale(codes[e / 2]), block_sums[j][e] = 0;
    }
  }
}

// ---- The kernel

extern "C" __global__ void __launch_bounds__(32 * MOST_PLANES, 1) KERNEL_NAME(const __grid_constant__ Joint<Parameters> joint) {
  // Find this plane's rows and steps.
  const Parameters& parameters = joint.own();
  const Problem& problem = parameters.problem;
  const int row_planes = parameters.row_planes, teams = parameters.teams;
  const int team = u32(plane_index()) / row_planes, row_plane = plane_index() - team * row_planes;
  SkinnyBlock block(problem, 16 * row_planes);
  if (block.finishes_at_once()) return;
  __shared__ decltype(block.place) place;  // It waits here, because the loop needs every register.
  if (threadIdx.x == 0) place = block.place;
  const int end = smaller<int>((block.place.split + 1) * problem.split_steps, ceil_div<int>(problem.k, STEP));
  const int first = block.place.split * problem.split_steps, panel_steps = parameters.panel_turns * teams, pitch = parameters.pitch;
  int step = first + team;
  block.prefetch_rows(first * (STEP / CHUNK * Chunk::bytes), smaller<int>(end * STEP, problem.k) / CHUNK * Chunk::bytes);
  Stream stream(problem, block, 16 * row_plane, step, teams);
  stream.prefetch_scales();
  __syncthreads();
  await_earlier_kernels();

  const auto panel_at = [&](int step, u32 start) {
    return Panel(parameters, start, block.thin_rows, step, smaller(panel_steps, end - step));
  };
  const auto fetch = [&](int step, u32 start) {
    block.place = place;
    panel_at(step, start).fetch(block, problem.k);
  };

  // The activations go first: loads return in order, and the weights have further to come.
  fetch(first, ZERO_BYTES);
  Step steps[2];
  UNROLL for (int i = 0; i < 2; ++i)
    if (step + i * teams < end) stream.load(steps[i]);
  Weights::fill_table(threadIdx.x, blockDim.x);
  for (int i = threadIdx.x; i < ZERO_BYTES / 16; i += blockDim.x) reinterpret_cast<uint4*>(shared)[i] = {};
  const bool reads_zeros = SCALES_LANES && lane_index() / 8 != lane_index() % 4;
  const u32 turn_bytes = reads_zeros ? 0 : teams * STAGED_STEP_BYTES;

  Sum sums[THIN_EIGHTS][4] = {};
  u32 start = ZERO_BYTES;
  for (int panel = first; panel < end; panel += panel_steps) {
    // Two panels take turns. The barrier says that this one is ready, and that the other is free.
    const int panel_end = smaller(panel + panel_steps, end);
    const u32 other = 2 * ZERO_BYTES + block.thin_rows * pitch - start;
    panel_at(panel, start).pair_up();
    __syncthreads();
    if (panel_end < end) fetch(panel_end, other);

    u32 thin[THIN_EIGHTS][2];
    UNROLL for (int j = 0; j < THIN_EIGHTS; ++j) {
      const int row = smaller(8 * j + lane_index() / 4 % (SCALES_LANES ? 2 : 8), block.thin_rows - 1);
      const u32 row_start = reads_zeros ? row * pitch % 128 : start + row * pitch + team * STAGED_STEP_BYTES;
      UNROLL for (int unit = 0; unit < 4; unit += 2)
        thin[j][unit / 2] = row_start + staged((unit / PARTS * 4 + lane_index() % 4) * PARTS + unit % PARTS);
    }
    while (step < panel_end) {
      UNROLL for (Step& loaded : steps) {
        if (step >= panel_end) break;
        if (folds_scales<Weights>(loaded)) multiply<Weights, Weights::FOLDS_SCALE>(sums, loaded, thin);
        else multiply<Weights, false>(sums, loaded, thin);
        if (step + 2 * teams < end) stream.load(loaded);
        step += teams;
        UNROLL for (auto& row : thin) row[0] += turn_bytes, row[1] += turn_bytes;
      }
    }
    start = other;
  }
  __syncthreads();

  // Gather the planes' sums.
  if constexpr (SCALES_LANES)
    UNROLL for (Sum& sum : sums[0]) sum = sum_of_lanes<4>(sum);
  auto plane_sums = reinterpret_cast<Sum (*)[TILE_THIN][16 + 4]>(shared);  // Padded against bank conflicts.
  UNROLL for (int j = 0; j < THIN_EIGHTS; ++j)
    UNROLL for (int e = 0; e < 4; ++e)
      plane_sums[plane_index()][8 * j + lane_index() % 4 * 2 + e % 2][e / 2 * 8 + lane_index() / 4] = sums[j][e];
  __syncthreads();
  block.place = place;
  block.finish(teams, [&](int plane, int t, int w) { return plane_sums[plane * row_planes + w / 16][t][w % 16]; });
}
