// The arguments of a product, and its groups.
#pragma once
#include "common/scales.cuh"

// A gate is a second b. A tile then has half of its columns from each, so that one thread holds both sums of an element.
constexpr int B_COUNT = 1 + GATED;

struct Problem {
  Matrix a, b[B_COUNT];  // [m, k] and [n, k]. Where a tensor map reads or writes a matrix, its batch strides count matrices.
  Matrix out, c, bias, a_counts, b_counts;
  Scales a_scales, b_scales[B_COUNT];
  Batch batch;
  const int* a_rows;  // With INDEXES_A, the row of a that each row of the result takes.
  const char* offsets;
  i64 offset_stride, offset_bytes, offsets_are_signed;
  i64 m, n, k, k_bytes, batches;
  i64 splits, split_steps, split_stride;  // K is cut into `splits` ranges of steps, whose sums lie `split_stride` apart.
  i64 out_unit;                           // The bytes that `out`'s batch strides and `split_stride` count.
  i64 band_rows, b_streams, out_streams;  // See `Schedule`, and `evict_first`.
  i64 first_block, blocks;                // Its part of a joint launch.
  double alpha[2], beta[2];

  INLINE u32 block_index() const { return PRODUCTS == 1 ? blockIdx.x : blockIdx.x - u32(first_block); }
  INLINE u32 block_count() const { return PRODUCTS == 1 ? gridDim.x : blocks; }

  // The end row of a group that begins at `begin`. Nobody has checked the offsets, so they are clamped.
  // One more group takes the rows past the last offset.
  INLINE int group_end(int group, int begin) const {
    if (group == batches) return m;
    const char* at = offsets + group * offset_stride;
    const u64 bits = offset_bytes == 4   ? *reinterpret_cast<const u32*>(at)
                     : offset_bytes == 8 ? *reinterpret_cast<const u64*>(at)
                     : offset_bytes == 2 ? *reinterpret_cast<const u16*>(at)
                                         : u8(*at);
    const bool negative = offsets_are_signed && bits >> (8 * offset_bytes - 1);
    return negative ? begin : clamp<u64>(bits, begin, m);
  }
};

INLINE const Problem& problem_in(const Problem& problem) { return problem; }

// The parameters of products that share a launch. Each block works on one of them.
template <class Parameters> struct Joint {
  Parameters each[PRODUCTS];

  INLINE const Parameters& own() const {
    int index = 0;
    UNROLL for (int i = 1; i < PRODUCTS; ++i) index += blockIdx.x >= u32(problem_in(each[i]).first_block);
    return each[index];
  }
};
