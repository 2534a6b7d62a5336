// One named wrapper for each PTX instruction that the kernels use. Shared memory is addressed by 32-bit offsets.
#pragma once
#include "common/base.cuh"

extern __shared__ __align__(1024) char shared[];

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// TMA's swizzle: rows that would share banks swap their 16-byte chunks.
template <int ROW_BYTES> INLINE u32 swizzle(u32 offset) { return offset ^ (offset >> 3 & (ROW_BYTES - 16)); }

// ---- Dependent launch: a kernel starts while the one before it drains, and waits here before it touches memory.

INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Asks L2 for a line. Every write passes through L2, so this need not wait for the kernel before.
INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The same for the whole units of 16 bytes in a range, on the chips that start early.
INLINE void prefetch_range(const char* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  const int head = -u64(start) % 16, whole = (bytes - head) & ~15;
  if (whole > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + head), "r"(whole));
#endif
}

// ---- Every chip

template <class T> INLINE T from_lane(T value, int lane) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof value);
  UNROLL for (u32& word : words) word = __shfl_sync(~0u, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}

// Joins the values of the lanes whose numbers differ only by the bits of SHARERS. Each of them gets the result.
template <u32 SHARERS, class T, class Join> INLINE T across_lanes(T value, Join join) {
  UNROLL for (int bit = 1; bit < 32; bit *= 2)
    if (SHARERS & bit) value = join(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

template <int LANES, class T> INLINE T sum_of_lanes(T value) { return across_lanes<LANES - 1>(value, [](T a, T b) { return a + b; }); }

// Keeps a constant in a register. The compiler would rather spend an instruction on it at each use.
INLINE u32 held(u32 constant) { return constant + __shfl_sync(~0u, lane_index(), 0); }

// Keeps a pointer into global memory that a loop advances. The compiler would derive it afresh, under each branch that uses it.
INLINE void pin_address(char*& pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

// Unlike __byte_perm, this does not mask the selector.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Unlike __syncthreads, this may be reached from a different branch in each plane.
INLINE void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// A second barrier, for PLANES of the planes.
template <int PLANES> INLINE void sync_planes() { asm volatile("barrier.sync 1, %0;" ::"n"(32 * PLANES) : "memory"); }

// Copies 16, 8 or 4 bytes, if they are wanted. Only 16 can bypass L1.
template <int BYTES> INLINE void copy_async_if(bool wanted, u32 destination, const void* source) {
  if constexpr (BYTES == 16)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                 ::"r"(destination), "l"(source), "r"(int(wanted)));
  else
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], %3; }"
                 ::"r"(destination), "l"(source), "r"(int(wanted)), "n"(BYTES));
}

INLINE void copy_async_or_zeros(u32 destination, const void* source, bool zeros) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
               ::"r"(destination), "l"(source), "r"(int(zeros)));
}

// Copies `valid_bytes` and fills the rest with zeros. It costs several instructions more.
template <int BYTES> INLINE void copy_async(u32 destination, const void* source, int valid_bytes) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(valid_bytes));
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(destination), "l"(source), "r"(valid_bytes), "n"(BYTES));
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

INLINE void load_matrices(u32& first, u32& second, u32& third, u32& fourth, u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth)
               : "r"(row_address));
}

template <int BYTES> INLINE void load_shared(u32* words, u32 address) {
  if constexpr (BYTES == 16)
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  else if constexpr (BYTES == 8) asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address));
  else if constexpr (BYTES == 4) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(address));
  else asm volatile("ld.shared.u16 %0, [%1];" : "=r"(words[0]) : "r"(address));
}

// For data that is read once: it leaves L1 to data that is read again.
INLINE uint4 load_streaming(const void* source) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source));
  return v;
}

// For small items that are read one after another: the first brings the rest into L2.
template <int BYTES> INLINE auto load_with_neighbours(const void* source) {
  Choose<BYTES == 16, uint4, Choose<BYTES == 8, u64, u32>> v;
  if constexpr (BYTES == 1) asm volatile("ld.global.L2::256B.u8 %0, [%1];" : "=r"(v) : "l"(source));
  else if constexpr (BYTES == 2) asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=r"(v) : "l"(source));
  else if constexpr (BYTES == 4) asm volatile("ld.global.L2::256B.u32 %0, [%1];" : "=r"(v) : "l"(source));
  else if constexpr (BYTES == 8) asm volatile("ld.global.L2::256B.u64 %0, [%1];" : "=l"(v) : "l"(source));
  else asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(source));
  return v;
}

#if __CUDA_ARCH__ == 900

// ---- Hopper: barriers and clusters

// True in the first lane. Unlike a test of the lane's index, it tells the compiler that one lane is left, which
// spares each TMA instruction a loop over the lanes.
INLINE bool is_first_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void await_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier), "r"(parity) : "memory");
}

INLINE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

// Counts as one arrival, once the thread's `cp.async` copies have landed.
INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void arrive_in_block(u32 barrier, u32 block_rank) {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(block_rank) : "memory");
}

INLINE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Relaxed: it has no stores to flush. Threads that have left are not waited for.
INLINE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void publish_to_cluster() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
INLINE void await_cluster() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

INLINE float4 load_from_block(u32 address, u32 block_rank) {
  float4 v;
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(address), "r"(block_rank) : "memory");
  return v;
}

// ---- Hopper: the tensor memory accelerator. Coordinates are (byte, row, matrix).

struct alignas(64) TensorMap { u64 opaque[16]; };

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// For data that streams: it is the first to leave L2. Other data takes no hint at all, since even evict_normal
// slows the loads that several SMs make at once.
INLINE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// With BLOCKS above 1, the box and its barrier signal land at the same offsets in each block of the cluster.
template <int BLOCKS> INLINE void load_box(u32 destination, const TensorMap& map, int3 at, u32 barrier, bool streams) {
#define LOAD "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define INPUTS "r"(destination), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
  if constexpr (BLOCKS > 1)
    asm volatile(LOAD ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::INPUTS, "h"(u16((1 << BLOCKS) - 1)) : "memory");
  else if (streams)
    asm volatile(LOAD ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::INPUTS, "l"(evict_first()) : "memory");
  else
    asm volatile(LOAD " [%0], [%1, {%2, %3, %4}], [%5];" ::INPUTS : "memory");
#undef LOAD
#undef INPUTS
}

INLINE void store_box(const TensorMap& map, int3 at, u32 source, bool streams) {
  if (streams)
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;"
                 ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(source), "l"(evict_first()) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(source) : "memory");
}

INLINE void commit_box_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once the older stores have read their shared memory.
template <int PENDING> INLINE void await_box_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

INLINE void publish_to_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Hopper: warpgroups

template <int COUNT> INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

INLINE void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void await_mmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of these registers across the asynchronous MMAs that write them.
template <class T, int COUNT> INLINE void pin(T (&registers)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) {
    if constexpr (is_same<T, float>) asm volatile("" : "+f"(registers[i])::"memory");
    else asm volatile("" : "+r"(registers[i])::"memory");
  }
}

#endif
