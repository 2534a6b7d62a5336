// The ring of stages that TMA fills and wgmma reads.
#pragma once
#include "config.cuh"
#include "ptx.cuh"

constexpr int PANEL_BYTES = 64 * 128;  // 64 rows of a K-major operand, or 64 x 64 elements of a transposed one.

// A position in the ring. `full` says that a stage's data has landed; `empty`, that the cluster has read it.
struct Ring {
  u32 stage = 0, parity = 0;

  INLINE u32 offset() const { return stage * STAGE_BYTES; }
  INLINE u32 address() const { return shared_address(shared) + offset(); }
  INLINE u32 full() const { return shared_address(shared) + BARRIERS_OFFSET + 16 * stage; }
  INLINE u32 empty() const { return full() + 8; }

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  // Called by each compute plane.
  INLINE void release() {
    if constexpr (CLUSTER == 1) {
      if (lane_index() == 0) arrive(empty());
    } else {
      if (lane_index() < CLUSTER) arrive_in_block(empty(), lane_index());
    }
    advance();
  }

  // Called by one thread.
  static INLINE void init(int loaders) {
    for (Ring ring; ring.parity == 0; ring.advance()) {
      init_barrier(ring.full(), loaders);
      init_barrier(ring.empty(), COMPUTE_PLANES * CLUSTER);
    }
    publish_barriers();
  }
};

// What tells wgmma where slice `mma` of an operand lies: 128-byte swizzle, and 1,024 bytes from one 8 rows to the next.
template <bool TRANSPOSED> INLINE u64 operand_descriptor(u32 address, int mma) {
  constexpr u64 LAYOUT = 1ull << 62 | u64(1024 >> 4) << 32 | u64(TRANSPOSED ? PANEL_BYTES >> 4 : 1) << 16;
  return LAYOUT + ((address & 0x3FFFF) >> 4) + mma * ((TRANSPOSED ? 16 * 128 : 32) >> 4);
}
