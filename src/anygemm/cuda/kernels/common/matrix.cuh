// A stack of matrices in global memory, with any strides. Fields are 64 bits wide, as `cuda/parameters.py` packs them.
#pragma once
#include "common/codec.cuh"
#include "config.cuh"

struct Batch { i64 sizes[BATCH_RANK]; };

struct Matrix {
  char* data;
  i64 row_stride, column_stride;  // Bytes from slot to slot.
  i64 packed_axis, slot_shift, big_bit_order;
  i64 batch_strides[BATCH_RANK];

  INLINE i64 offset(const Batch& batch, u32 index) const {
    i64 sum = 0;
    UNROLL for (int axis = BATCH_RANK - 1; axis > 0; --axis) {
      sum += index % u32(batch.sizes[axis]) * batch_strides[axis];
      index /= u32(batch.sizes[axis]);
    }
    return sum + index * batch_strides[0];
  }

  INLINE char* start(const Batch& batch, u32 index) const { return data + offset(batch, index); }

  // The offset of byte `byte` in a bit stream whose slots are `stride` apart.
  INLINE i64 stream_offset(i64 byte, i64 stride) const {
    return (byte >> int(slot_shift)) * stride + (int(byte) & ((1 << int(slot_shift)) - 1));
  }

  // ALIGNMENT divides the address of every element.
  template <class F, int ALIGNMENT> INLINE Code<F> load(const char* start, i64 row, i64 column) const {
    if constexpr (F::bits >= 8) {
      const char* element = start + row * row_stride + column * column_stride;
      return Run<F, 1>::template load<common_unit(ALIGNMENT, F::bytes)>(element).get(0);
    } else {
      constexpr u32 MASK = (1 << F::bits) - 1;
      if (packed_axis == 0) return u8(start[row * row_stride + column * column_stride]) & MASK;
      const bool along_row = packed_axis == -1;
      const i64 bit = (along_row ? column : row) * F::bits, stride = along_row ? column_stride : row_stride;
      const char* stream = start + (along_row ? row * row_stride : column * column_stride);
      const int shift = F::bits == 1 && big_bit_order ? 7 - (bit & 7) : bit & 7;
      u32 bits = u8(stream[stream_offset(bit >> 3, stride)]);
      if (8 % F::bits != 0 && shift + F::bits > 8) bits |= u8(stream[stream_offset((bit >> 3) + 1, stride)]) << 8;
      return bits >> shift & MASK;
    }
  }

  // Writes the first `count` elements of a run, from `column` on. Padding bits in a last byte become zeros.
  template <int ALIGNMENT, class F, int COUNT>
  INLINE void store(char* start, i64 row, i64 column, const Run<F, COUNT>& run, int count) const {
    char* line = start + row * row_stride;
    if constexpr (F::bits >= 8) {
      UNROLL for (int i = 0; i < COUNT; ++i) {
        Run<F, 1> element = {};
        element.put(0, run.get(i));
        if (i < count) element.template store<common_unit(ALIGNMENT, F::bytes)>(line + (column + i) * column_stride);
      }
    } else {
      UNROLL for (int byte = 0; byte < COUNT * F::bits / 8; ++byte) {
        const int valid_bits = count * F::bits - 8 * byte;
        if (valid_bits <= 0) continue;
        u32 bits = run.template unit<1>(byte) & ((1 << smaller(valid_bits, 8)) - 1);
        if (F::bits == 1 && big_bit_order) bits = __brev(bits) >> 24;
        line[stream_offset((column * F::bits >> 3) + byte, column_stride)] = bits;
      }
    }
  }

  // The same, with wide stores for a whole run. RUN_ALIGNMENT divides the start of each row, or is 0 if rows have gaps.
  template <int ALIGNMENT, int RUN_ALIGNMENT, class F, int COUNT>
  INLINE void store_run(char* start, i64 row, i64 column, const Run<F, COUNT>& run, int count) const {
    if constexpr (RUN_ALIGNMENT > 0 && F::bits >= 8)
      if (count >= COUNT) return run.template store<common_unit(RUN_ALIGNMENT, COUNT * F::bytes)>(start + row * row_stride + column * F::bytes);
    store<ALIGNMENT>(start, row, column, run, count);
  }
};
