// Thin and tiny products, of any strides, on CUDA cores. A thread reads what its own patch of ROWS x COLUMNS sums
// needs, and L1 serves what neighbours share. K is cut into chains, which a block's teams take in turn, and which are
// added in order. With INTERLEAVES, a chain is one step, so that neighbouring teams share lines of memory, and each team
// keeps its sums to the end. With IS_STAGED, the matrices are dense and K is one chain, and a block's part of each is a `Span`.
#include "common/ptx.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/spans.cuh"

// LINES rows of a, or columns of b, over DEPTH elements of K. Loads are UNIT bytes wide, along the axis ALONG.
// Lines past the edge repeat the last one, unless the loads run along them: then there are none.
template <class F, int LINES, Along ALONG, int UNIT> class Patch {
  static constexpr int RUN = ALONG == Along::K ? DEPTH : ALONG == Along::LINES ? LINES : 1;
  static constexpr int STARTS = ALONG == Along::LINES ? 1 : LINES;

  const char* starts[STARTS];
  const i64 stride;
  Run<F, RUN> runs[STARTS][ALONG == Along::K ? 1 : DEPTH];

 public:
  INLINE Patch(const Matrix& matrix, const char* start, int first_line, int lines)
      : stride(ALONG == Along::K ? F::bytes : matrix.column_stride) {
    UNROLL for (int i = 0; i < STARTS; ++i) starts[i] = start + smaller(first_line + i, lines - 1) * matrix.row_stride;
  }

  // Elements past the first `count` are zeros.
  template <bool WHOLE> INLINE void load(i64 first, int count) {
    UNROLL for (int i = 0; i < STARTS; ++i) {
      const char* at = starts[i] + first * stride;
      if constexpr (ALONG == Along::K) {
        runs[i][0] = Run<F, RUN>::template load<WHOLE ? UNIT : common_unit(UNIT, F::bytes)>(at, count * F::bytes);
      } else {
        UNROLL for (int k = 0; k < DEPTH; ++k, at += stride) runs[i][k] = k < count ? Run<F, RUN>::template load<UNIT>(at) : Run<F, RUN>{};
      }
    }
  }

  INLINE void prefetch(i64 first, i64 end) const {
    if constexpr (ALONG == Along::K)
      UNROLL for (const char* start : starts) prefetch_range(start + first * F::bytes, (end - first) * F::bytes);
  }

  INLINE auto at(int line, int k) const {
    if constexpr (ALONG == Along::K) return decode<F>(runs[line][0].get(k));
    else if constexpr (ALONG == Along::LINES) return decode<F>(runs[0][k].get(line));
    else return decode<F>(runs[line][k].get(0));
  }
};

using A = Patch<AFormat, ROWS, A_ALONG, A_UNIT>;
using B = Patch<BFormat, COLUMNS, B_ALONG, B_UNIT>;
using Sums = Sum[ROWS][COLUMNS];

template <bool WHOLE> INLINE void multiply(Sums& sums, A& a, B& b, i64 first, int count) {
  b.load<WHOLE>(first, count), a.load<WHOLE>(first, count);
  UNROLL for (int k = 0; k < DEPTH; ++k)
    UNROLL for (int i = 0; i < ROWS; ++i)
      UNROLL for (int j = 0; j < COLUMNS; ++j) sums[i][j] = multiply_add(a.at(i, k), b.at(j, k), sums[i][j]);
}

INLINE void multiply_chain(Sums& sums, A& a, B& b, i64 first, i64 end) {
  _Pragma("unroll 1") for (; first + DEPTH <= end; first += (INTERLEAVES ? TEAMS : 1) * DEPTH) multiply<true>(sums, a, b, first, DEPTH);
  if (HAS_TAIL && first < end) multiply<false>(sums, a, b, first, end - first);
}

// Where a thread's patch lies. Neighbouring threads have neighbouring columns.
struct Place {
  u32 batch, split;
  int row, column;
  bool exists;

  INLINE Place(const Problem& problem, u32 thread) {
    const u32 across = ceil_div<u32>(problem.n, COLUMNS), down = ceil_div<u32>(problem.m, ROWS), splits = problem.splits;
    const u32 patch = blockIdx.x / splits * blockDim.x + thread, line = patch / across;
    split = blockIdx.x % splits, batch = line / down, exists = batch < problem.batches;
    row = (line - batch * down) * ROWS, column = (patch - line * across) * COLUMNS;
  }
};

INLINE void store_row(const Problem& problem, const Place& place, char* start, int row, const Sum (&sums)[COLUMNS]) {
  if (row >= problem.m) return;
  const Epilogue epilogue(problem, place.batch);
  const RowTerms row_terms = epilogue.row_terms(row);
  Run<OutFormat, COLUMNS> results = {};
  UNROLL for (int j = 0; j < COLUMNS; ++j)
    results.put(j, encode<OutFormat>(epilogue.apply(sums[j], row, place.column + j, row_terms, epilogue.column_terms(place.column + j))));
  problem.out.store_run<OUT_ALIGNMENT, OUT_RUN_ALIGNMENT>(start, row, place.column, results, problem.n - place.column);
}

// The block has whole rows of patches.
INLINE void run_staged(const Problem& problem) {
  const Place place(problem, threadIdx.x), first(problem, 0), last(problem, blockDim.x - 1);
  const u32 last_batch = last.exists ? last.batch : problem.batches - 1;
  const int row_end = last.exists ? smaller<int>(last.row + ROWS, problem.m) : problem.m;
  const auto start = [&](const Matrix& matrix, u32 batch) { return matrix.start(problem.batch, batch); };
  const auto first_row = [&](const Matrix& matrix) { return start(matrix, first.batch) + first.row * matrix.row_stride; };
  const auto last_row = [&](const Matrix& matrix) { return start(matrix, last_batch) + (row_end - 1) * matrix.row_stride; };
  const Span<AFormat::bytes> a_span(first_row(problem.a), last_row(problem.a) + problem.k * AFormat::bytes, 0);
  const Span<BFormat::bytes> b_span(start(problem.b[0], first.batch), start(problem.b[0], last_batch) + problem.n * problem.k * BFormat::bytes,
                                    a_span.end());
  await_earlier_kernels();
  a_span.fetch(), b_span.fetch();
  commit_copies(), await_copies<0>();
  __syncthreads();

  Sums sums = {};
  if (place.exists) {
    A a(problem.a, a_span.staged(start(problem.a, place.batch)), place.row, problem.m);
    B b(problem.b[0], b_span.staged(start(problem.b[0], place.batch)), place.column, problem.n);
    multiply_chain(sums, a, b, 0, problem.k);
  }
  __syncthreads();

  const Span<OutFormat::bytes> out_span(first_row(problem.out), last_row(problem.out) + problem.n * OutFormat::bytes, 0);
  char* const out = out_span.staged(start(problem.out, place.batch));
  UNROLL for (int i = 0; i < ROWS; ++i) {
    UNROLL for (Sum& sum : sums[i]) sum = plus(Sum{}, sum);  // As for any chain, which makes -0 a plain zero.
    if (place.exists) store_row(problem, place, out, place.row + i, sums[i]);
  }
  __syncthreads();
  out_span.send();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) KERNEL_NAME(const __grid_constant__ Problem problem) {
  if constexpr (IS_STAGED) return run_staged(problem);
  const Place place(problem, threadIdx.x);
  A a(problem.a, problem.a.start(problem.batch, place.batch), place.row, problem.m);
  B b(problem.b[0], problem.b[0].start(problem.batch, place.batch), place.column, problem.n);
  const i64 begin = place.split * problem.split_steps * CHAIN, end = smaller(begin + problem.split_steps * CHAIN, problem.k);
  if (const i64 own = begin + threadIdx.y * CHAIN; PREFETCHES && place.exists && own < end)
    a.prefetch(own, smaller(own + CHAIN, end)), b.prefetch(own, smaller(own + CHAIN, end));
  await_earlier_kernels();

  // Team t adds up rows t, t + TEAMS and so on.
  constexpr int OWN_ROWS = ceil_div(ROWS, TEAMS);
  Sum totals[OWN_ROWS][COLUMNS] = {};
  for (i64 first = begin; first < end; first += TEAMS * CHAIN) {
    const i64 own = first + threadIdx.y * CHAIN;
    Sums sums = {};
    if (place.exists) multiply_chain(sums, a, b, own, INTERLEAVES ? end : smaller(own + CHAIN, end));
    if constexpr (TEAMS == 1) {
      UNROLL for (int i = 0; i < ROWS; ++i)
        UNROLL for (int j = 0; j < COLUMNS; ++j) totals[i][j] = plus(totals[i][j], sums[i][j]);
      if constexpr (ONE_TURN) break;
    } else {
      const auto posted = reinterpret_cast<Sum (*)[ROWS][COLUMNS][THREADS / TEAMS]>(shared);
      if (first > begin) __syncthreads();
      UNROLL for (int i = 0; i < ROWS; ++i)
        UNROLL for (int j = 0; j < COLUMNS; ++j) posted[threadIdx.y][i][j][threadIdx.x] = sums[i][j];
      __syncthreads();
      UNROLL for (int i = 0, row = threadIdx.y; i < OWN_ROWS; ++i, row += TEAMS)
        if (row < ROWS)
          _Pragma("unroll 8") for (int team = 0; team < TEAMS; ++team)
            UNROLL for (int j = 0; j < COLUMNS; ++j) totals[i][j] = plus(totals[i][j], posted[team][row][j][threadIdx.x]);
      if constexpr (INTERLEAVES) break;
    }
  }
  char* const out = problem.out.start(problem.batch, place.batch) + place.split * problem.split_stride;
  UNROLL for (int i = 0, row = threadIdx.y; i < OWN_ROWS; ++i, row += TEAMS)
    if (place.exists && row < ROWS) store_row(problem, place, out, place.row + row, totals[i]);
}
