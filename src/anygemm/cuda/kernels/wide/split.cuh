// Turns each line of a K-major operand into whole numbers, and those into planes of bytes. See `contract/residues.py`.
// A team of TEAM threads takes a line. A line of floats is read three times, of which the last two come from a cache.
// All that decides a bit is integer arithmetic, so the order in which the threads add does not matter.
#include "common/ptx.cuh"
#include "common/residues.cuh"
#include "wide/guard.cuh"

struct Parameters {
  Matrix source, planes, magnitudes, lines;
  Batch batch;
  i64 matrices, rows, k, plane_stride;
};

constexpr bool IS_FLOAT = PartFormat::family == Family::FLOAT;
constexpr int PART_WORDS = ceil_div(PartFormat::bits, 32), WORDS = PARTS * PART_WORDS;
constexpr int FINE_BITS = 15;  // The largest element of a line is measured to this many.

using Parts = Run<PartFormat, PARTS * WIDTH>;
using Bytes = Run<Format<8, Family::UNSIGNED, 0, 0, Specials::NONE>, WIDTH>;

// Every thread of the block must call it.
template <int ROUND, class T, class Join> INLINE T across_team(T own, Join join) {
  own = across_lanes<TEAM - 1>(own, join);
  if constexpr (TEAM > 32) {
    __shared__ T posted[THREADS / 32];
    posted[threadIdx.x / 32] = own;
    __syncthreads();
    own = posted[threadIdx.x / TEAM * (TEAM / 32) + lane_index() % (TEAM / 32)];
    own = across_lanes<TEAM / 32 - 1>(own, join);
  }
  return own;
}

// One thread's runs of a line. Elements past its end are zeros.
struct Share {
  const char* source;
  char *planes, *magnitudes;
  i64 plane_stride;
  int k;

  template <class Visit> INLINE void for_each_run(Visit visit) const {
    _Pragma("unroll 1") for (int first = threadIdx.x % TEAM * WIDTH; first < k; first += TEAM * WIDTH) {
      const char* at = source + i64(first) * PARTS * PartFormat::bytes;
      const int parts_left = (k - first) * PARTS;
      visit(parts_left >= PARTS * WIDTH ? Parts::load<16>(at) : Parts::load<PartFormat::bytes>(at, parts_left * PartFormat::bytes), first);
    }
  }

  // Rows are padded to whole runs.
  INLINE void write(int plane, int first, const int (&numbers)[WIDTH]) const {
    const auto pair = [&](int i) { return permute_bytes(numbers[i], numbers[i + 1], 0x40); };
    Bytes bytes;
    UNROLL for (int i = 0; i < WIDTH; i += 4) bytes.words[i / 4] = permute_bytes(pair(i), pair(i + 2), 0x5410);
    bytes.store<WIDTH>(planes + plane * plane_stride + first);
  }

  // A number is the sum of its bytes times their powers of 256, and so is its residue. `dp4a` adds four such terms.
  template <int PLANE = 0> INLINE void write_planes(int first, const u32 (&words)[WIDTH][WORDS]) const {
    if constexpr (PLANE < PlaneModuli::count) {
      constexpr Modulus modulus = Modulus::of(PlaneModuli::constant(PLANE));
      int residues[WIDTH];
      UNROLL for (int i = 0; i < WIDTH; ++i) {
        int sum = Starts::constant(PLANE);
        UNROLL for (int word = 0; word < WORDS; ++word)
          if (const int weights = ByteWeights::constant(PLANE * WORDS + word))
            asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(words[i][word]), "r"(weights));
        residues[i] = modulus.value == 256 ? sum : modulus.reduce(sum);
      }
      write(PLANE, first, residues);
      write_planes<PLANE + 1>(first, words);
    }
  }
};

// A signed number's top bit is flipped, which makes all of its bytes unsigned. `Starts` takes that away again.
INLINE void put_words(u32* words, u64 number) {
  if constexpr (PartFormat::family != Family::UNSIGNED) number ^= 1ull << (PartFormat::bits - 1);
  UNROLL for (int word = 0; word < PART_WORDS; ++word) words[word] = number >> 32 * word;
}

template <class F> INLINE void split_integers(const Share& share) {
  share.for_each_run([&](const Run<F, WIDTH>& run, int first) {
    u32 words[WIDTH][WORDS];
    UNROLL for (int i = 0; i < WIDTH; ++i) put_words(words[i], run.get(i));
    share.write_planes(first, words);
  });
}

INLINE int bit_length(u64 x) { return 64 - __clzll(x); }

template <class F> INLINE Value<F> exact_power(int exponent) {
  return bit_cast<Value<F>>(Code<F>(F::bias + exponent) << F::mantissa_bits);
}

template <class F> INLINE Line split_floats(const Share& share) {
  using Real = Value<F>;
  using Whole = Choose<F::bits == 32, int, i64>;
  const auto sum = [](u64 a, u64 b) { return a + b; };

  // The largest exponent.
  u32 highest = 0;
  share.for_each_run([&](const Parts& run, int) {
    UNROLL for (int i = 0; i < PARTS * WIDTH; ++i) highest = larger<u32>(highest, run.words[(i + 1) * PART_WORDS - 1] << 1);
  });
  const int field = across_team<0>(highest, [](u32 a, u32 b) { return larger(a, b); }) >> (32 - F::exponent_bits);
  const bool is_finite = field <= 2 * F::bias;
  const int to_fine = FINE_BITS - 1 - (larger(field, 1) - F::bias);  // It may be more than one factor can hold.
  const Real first_factor = exact_power<F>(to_fine / 2), second_factor = exact_power<F>(to_fine - to_fine / 2);
  const auto fine = [&](Real x) { return times(times(x, first_factor), second_factor); };

  // Two norms, from above.
  u64 total = 0, squares = 0;
  share.for_each_run([&](const Parts& run, int) {
    u32 run_total = 0;
    UNROLL for (int i = 0; i < PARTS * WIDTH; ++i) {
      const Real x = decode<F>(run.get(i));
      const u32 size = u32(abs(fine(x))) + (x != 0);
      run_total += size, squares += u64(size) * size;
    }
    total += run_total;
  });
  total = across_team<1>(total, sum), squares = across_team<2>(squares, sum);
  const int to_whole = is_finite ? (SQUARES_BITS - bit_length(squares)) / 2 : 0;
  const int to_magnitude = is_finite ? 4 + bit_length(share.k) - bit_length(total) : 0;

  // The planes.
  u32 is_rounded = false;
  share.for_each_run([&](const Parts& run, int first) {
    u32 words[WIDTH][WORDS];
    Real sampled[WIDTH / 4] = {};
    UNROLL for (int i = 0; i < PARTS * WIDTH; ++i) {
      const Real x = decode<F>(run.get(i)), scaled = times(fine(x), exact_power<F>(to_whole)), whole = rint(scaled);
      is_rounded |= whole != scaled || (whole == 0 && x != 0);
      put_words(words[i / PARTS] + i % PARTS * PART_WORDS, Whole(whole));
      const int four = i / PARTS / 4;  // Of each four elements, one stands for all in the guard.
      if (i / PARTS % 4 == (u32(first) / WIDTH * (WIDTH / 4) + four) % 4) sampled[four] = fmax(sampled[four], abs(fine(x)));
    }
    u32 magnitudes = 0;
    UNROLL for (int i = 0; i < WIDTH / 4; ++i) magnitudes |= smaller(int(times(sampled[i], exact_power<F>(to_magnitude))), 127) << 8 * i;
    *reinterpret_cast<Unit<WIDTH / 4>*>(share.magnitudes + first / 4) = magnitudes;
    share.write_planes(first, words);
  });
  is_rounded = across_team<3>(is_rounded, [](u32 a, u32 b) { return a | b; });
  const float size = is_finite ? scalbnf(float(total), to_magnitude) : __uint_as_float(~0u);
  return {size, u16(is_rounded * (127 + to_magnitude - to_whole) << 7), short(to_fine + to_whole)};
}

template <class F> INLINE void split(const Share& share, Line* line) {
  if constexpr (!IS_FLOAT) split_integers<F>(share);
  else if (const Line found = split_floats<F>(share); share.k > 0 && threadIdx.x % TEAM == 0) *line = found;
}

extern "C" __global__ void __launch_bounds__(THREADS, IS_FLOAT && PART_WORDS > 1 ? 3 : 4) KERNEL_NAME(const __grid_constant__ Parameters parameters) {
  const auto& [source, planes, magnitudes, lines, batch, matrices, rows, k, plane_stride] = parameters;
  const u64 line = u64(blockIdx.x) * (THREADS / TEAM) + threadIdx.x / TEAM;
  const u32 matrix = line / rows, row = line - matrix * rows;
  const Share share = {source.start(batch, matrix) + row * source.row_stride, planes.start(batch, matrix) + row * planes.row_stride,
                       magnitudes.start(batch, matrix) + row * magnitudes.row_stride, plane_stride, matrix < matrices ? int(k) : 0};
  await_earlier_kernels();
  split<PartFormat>(share, reinterpret_cast<Line*>(lines.start(batch, matrix)) + row);
}
