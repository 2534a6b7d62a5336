// Which tiles a persistent block computes, and in what order. Every role of a block walks the same sequence.
#pragma once
#include "gemm/problem.cuh"

constexpr int STRIP_ROWS = 16;  // The rows of one tensor-core instruction that a plane holds.
constexpr int OUT_N = TILE_N / B_COUNT;  // The columns of the result in a tile.

struct Tile {
  int row, column, row_end;  // `row_end` is M, or the end of the tile's group.
  u32 batch, split;          // A group counts as a batch.
  int first_step, steps;
  bool blank;  // It lies past the last group, and is zero whatever the epilogue.
};

INLINE constexpr int blocks_along(Axis axis) { return axis == CLUSTER_AXIS ? CLUSTER : 1; }
INLINE int rank_along(Axis axis) { return blockIdx.x % blocks_along(axis); }

class Schedule {
  // A cluster's blocks lie along one axis. Along M they share B, along N they share A, and along K a tile.
  static constexpr u32 CLUSTER_ROWS = TILE_M * blocks_along(Axis::M), CLUSTER_COLUMNS = OUT_N * blocks_along(Axis::N);

  const Problem& problem;
  u32 work = problem.block_index() / CLUSTER;
  u32 group = 0, group_first_work = 0;
  int group_begin = 0;

 public:
  INLINE explicit Schedule(const Problem& problem) : problem(problem) {}

  INLINE bool next(Tile& tile) {
    const u32 across = ceil_div<u32>(problem.n, CLUSTER_COLUMNS), splits = problem.splits;
    u32 down, index;

    // Find the matrix.
    if constexpr (GROUPED) {
      for (;; ++group) {
        if (group > problem.batches) return false;
        tile.row_end = problem.group_end(group, group_begin);
        down = ceil_div<u32>(tile.row_end - group_begin, CLUSTER_ROWS);
        index = work - group_first_work;
        if (index < down * across * splits) break;
        group_first_work += down * across * splits;
        group_begin = tile.row_end;
      }
      tile.blank = group == problem.batches;
      tile.batch = group;
    } else {
      down = ceil_div<u32>(problem.m, CLUSTER_ROWS);
      tile.batch = work / (down * across * splits);
      if (tile.batch >= problem.batches) return false;
      index = work - tile.batch * (down * across * splits);
      tile.row_end = problem.m;
      tile.blank = false;
    }
    work += problem.block_count() / CLUSTER;

    // Find the range of K.
    tile.split = splits == 1 ? 0 : index / (down * across);
    index -= tile.split * down * across;
    tile.first_step = tile.split * u32(problem.split_steps);
    const int all_steps = ceil_div<u64>(problem.k_bytes, STEP_BYTES);  // Bytes, so that one loop serves every format.
    tile.steps = tile.blank ? 0 : smaller<int>(problem.split_steps, all_steps - tile.first_step);
    if constexpr (blocks_along(Axis::K) > 1) {
      const int share = ceil_div(tile.steps, CLUSTER), before = smaller(rank_along(Axis::K) * share, tile.steps);
      tile.first_step += before;
      tile.steps = smaller(share, tile.steps - before);
    }

    // Find the place. Tiles run down bands of rows, so that one wave's operands stay in L2.
    const u32 tallest = ceil_div<u32>(problem.band_rows, CLUSTER_ROWS);
    const u32 top = index / (tallest * across) * tallest, height = smaller(tallest, down - top);
    index -= top * across;
    tile.row = group_begin + (top + index % height) * CLUSTER_ROWS + rank_along(Axis::M) * TILE_M;
    tile.column = index / height * CLUSTER_COLUMNS + rank_along(Axis::N) * OUT_N;
    return true;
  }
};
