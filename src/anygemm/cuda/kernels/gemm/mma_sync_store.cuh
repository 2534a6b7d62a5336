// How a plane of the `mma_sync` pipeline finishes its strips and stores them through shared memory.
#pragma once
#include "gemm/mma_sync_pipeline.cuh"
#include "gemm/strip.cuh"

INLINE void store_strips(const Sums& sums, const Problem& problem, const Tile& tile, int first_row, int column, int index) {
  const Epilogue epilogue(problem, tile.blank ? 0 : tile.batch);
  const PlaneColumns<PLANE_N / B_COUNT> columns(epilogue, column);
  char* start = problem.out.start(problem.batch, tile.batch) + tile.split * problem.split_stride;
  char* slab = shared + SCRATCH_OFFSET + index * PLANE_SCRATCH_BYTES;
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    const int row = first_row + strip * STRIP_ROWS;
    const RowTerms rows[2] = {epilogue.row_terms(row + lane_index() / 4), epilogue.row_terms(row + lane_index() / 4 + 8)};
    if (row >= tile.row_end) break;
    UNROLL for (int offset = 0; offset < PLANE_N / B_COUNT; offset += SLAB_COLUMNS) {
      SlabValues values;
      values.finish(sums[strip], offset, epilogue, row, rows, columns);
      values.fill(slab);
      __syncwarp();
      drain_slab(slab, problem, tile, start, row, column + offset);
      __syncwarp();
    }
  }
}
