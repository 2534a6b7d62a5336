// From a stage of the weight-only kernel to the registers that wgmma takes. Lane 4g + t has rows 2g and 2g + 1 of its
// plane's 16, in place of the instruction's g and g + 8, so that its sums are neighbours in the result.
// With a gate, it has the same row of b and of the gate.
#pragma once
#include "gemm/ring.cuh"
#include "weights/turn_scales.cuh"

// A stage holds the activations, in boxes of 128 bytes of K, and then the weights.
constexpr int STEP_ELEMENTS = 8 * STEP_BYTES / MathFormat::bits, BOXES = STEP_BYTES / 128, BOX_BYTES = TILE_M * 128;
constexpr int WEIGHT_ROW_BYTES = STEP_ELEMENTS * WeightFormat::bits / 8, ROW_DISTANCE = GATED ? OUT_N : 1;
// A slice is one MMA. One part of a step is decoded while the part before is multiplied.
constexpr int SLICE = 256 / MathFormat::bits, PART = PART_SLICES * SLICE, PARTS = STEP_ELEMENTS / PART;
static_assert(PARTS % 2 == 0);

using Scale = Choose<SCALES_SUMS || MathFormat::bits == 8, SumScale<WeightScaling, MathFormat>, Weights::Scale<WeightScaling>>;
using RowScales = TurnScales<Scale, 2, STEP_ELEMENTS, TEAMS>;
using Fragments = u32[PART_SLICES][4];

// The codes of one part, for a lane's two weight rows.
class Codes {
  using Part = Run<WeightFormat, PART>;
  static constexpr bool IS_SWIZZLED = WEIGHT_ROW_BYTES >= 32 && (WEIGHT_ROW_BYTES & (WEIGHT_ROW_BYTES - 1)) == 0;
  // For an 8-bit instruction, a lane reads only its own two bytes of each eight. Any other reads all, in fewer loads.
  static constexpr bool READS_OWN = MathFormat::bits == 8;
  static constexpr int UNIT = READS_OWN ? 2 : common_unit(Part::bytes, 16), STRIDE = READS_OWN ? 8 : UNIT;

  u32 words[2][READS_OWN ? Part::bytes / 8 : Part::bytes / 4];

 public:
  INLINE void read(const Ring& ring, int tile_row, int part) {
    // The swizzle is linear in the bits, so one address serves both rows.
    const u32 start = tile_row * WEIGHT_ROW_BYTES + READS_OWN * 2 * (lane_index() % 4);
    const u32 first = ring.address() + (IS_SWIZZLED ? swizzle<WEIGHT_ROW_BYTES>(start) : start);
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int byte = 0; byte < Part::bytes; byte += STRIDE) {
        const u32 row = i * ROW_DISTANCE * WEIGHT_ROW_BYTES, within = part * Part::bytes + byte;
        const u32 unit = swizzle<WEIGHT_ROW_BYTES>(row + within / 16 * 16) % WEIGHT_ROW_BYTES;
        const u32 address = IS_SWIZZLED ? (first ^ unit) + within % 16 : first + within;
        load_shared<UNIT>(words[i] + byte / (READS_OWN ? 8 : 4), address + BOXES * BOX_BYTES + row);
      }
  }

  // One register of a row's fragments.
  template <class D> INLINE u32 decoded(const D& decoder, int row, int index, const Scale& scale) const {
    if constexpr (READS_OWN) return D::bytes(words[row][index]);
    else return decoder.neighbours(words[row], index, lane_index() % 4, scale);
  }
};

// Call it for each part, once that is decoded.
template <class Scales> INLINE void apply_excess(Fragments& fragments, const Scales& scales, u32 turn, int part) {
  if constexpr (Weights::FOLDS_SCALE) {
    if (!scales.has_excess) return;
    UNROLL for (int s = 0; s < PART_SLICES; ++s)
      UNROLL for (int i = 0; i < 4; ++i)
        fragments[s][i] = multiply_pairs<MathFormat>(fragments[s][i], scales.excess(i % 2, turn, part * PART + s * SLICE));
  }
}
