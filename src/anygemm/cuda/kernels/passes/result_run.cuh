// A thread's share of a pass that finishes sums: WIDTH elements of a row, which end on a byte.
#pragma once
#include "common/ptx.cuh"
#include "gemm/epilogue.cuh"

class ResultRun {
  const Problem& problem;

 public:
  u32 batch;
  int row, column, count;
  bool exists, is_blank;  // A blank run lies past the last group.

  // It waits for the kernels before.
  INLINE explicit ResultRun(const Problem& problem) : problem(problem) {
    const u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const u32 across = ceil_div<u32>(problem.n, WIDTH);
    const u64 line = thread >> 32 ? thread / across : u32(thread) / across;
    const u64 matrix = line < problem.m ? 0 : line / u32(problem.m);
    column = (thread - line * across) * WIDTH, count = smaller<int>(WIDTH, problem.n - column);
    row = line - matrix * problem.m, batch = matrix, exists = matrix < (GROUPED ? 1 : problem.batches);
    await_earlier_kernels();
    if constexpr (GROUPED)
      for (int end = 0; exists && row >= (end = problem.group_end(batch, end));) ++batch;
    is_blank = GROUPED && batch == problem.batches;
  }

  // Its place in a matrix of sums, whose rows are padded to whole runs.
  INLINE const char* within(const Matrix& sums, int bytes) const {
    return sums.start(problem.batch, batch) + row * sums.row_stride + i64(column) * bytes;
  }

  template <class T> INLINE void finish(const T (&totals)[WIDTH]) const {
    Run<OutSlot, WIDTH> results = {};
    if (!is_blank) {
      const Epilogue epilogue(problem, batch);
      const RowTerms row_terms = epilogue.row_terms(row);
      UNROLL for (int i = 0; i < WIDTH; ++i)
        results.put(i, encode<OutFormat>(epilogue.apply(totals[i], row, column + i, row_terms, epilogue.column_terms(column + i))));
    }
    problem.out.store_run<OUT_ALIGNMENT, OUT_RUN_ALIGNMENT>(problem.out.start(problem.batch, batch), row, column, results, count);
  }
};
