// Small, dense matrices lie end to end, so all that a block reads or writes of one array is a single span of bytes.
// That passes through shared memory in whole lines, however short and unaligned the rows are.
#pragma once
#include "config.cuh"
#include "common/ptx.cuh"

template <int ELEMENT_BYTES> class Span {
  char* const begin;
  const int bytes, home;  // `home` is its place in shared memory, which is aligned as `begin` is.

  template <class Whole, class Element> INLINE void visit(Whole whole, Element element) const {
    const int head = smaller(-home & 15, bytes), tail = head + (bytes - head) / 16 * 16;
    _Pragma("unroll 2") for (int at = head + 16 * threadIdx.x; at < tail; at += 16 * blockDim.x) whole(at);
    for (int i = ELEMENT_BYTES * threadIdx.x; i < head + bytes - tail; i += ELEMENT_BYTES * blockDim.x)
      element(i < head ? i : i - head + tail);
  }

  template <int BYTES> static INLINE void move(char* to, const char* from) {
    *reinterpret_cast<Unit<BYTES>*>(to) = *reinterpret_cast<const Unit<BYTES>*>(from);
  }

 public:
  // `free` is the first free byte of shared memory.
  INLINE Span(char* begin, const char* end, int free) : begin(begin), bytes(end - begin), home((free + 15) / 16 * 16 + u64(begin) % 16) {}

  INLINE int end() const { return home + bytes; }
  INLINE char* staged(const char* address) const { return shared + (home + int(address - begin)); }

  INLINE void fetch() const {
    visit([&](int at) { copy_async_if<16>(true, shared_address(shared) + home + at, begin + at); },
          [&](int at) { move<ELEMENT_BYTES>(shared + home + at, begin + at); });
  }

  INLINE void send() const {
    visit([&](int at) { move<16>(begin + at, shared + home + at); }, [&](int at) { move<ELEMENT_BYTES>(begin + at, shared + home + at); });
  }
};
