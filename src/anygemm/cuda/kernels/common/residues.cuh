// Residues by a modulus of up to 256.
#pragma once
#include "common/base.cuh"

struct Modulus {
  int value, inverse;  // The second is 2^32 over the first.

  static INLINE constexpr Modulus of(int value) { return {value, int(((1ll << 32) + value / 2) / value)}; }

  // The residue nearest to zero of a number under 2^23. That of a larger one may be a modulus away.
  INLINE int reduce(int x) const { return x - int((i64(x) * inverse + (1ll << 31)) >> 32) * value; }

  // For any sum. By 256, the residue 128 becomes -128.
  INLINE int byte_of(int sum) const { return (signed char)reduce(reduce(sum)); }
  INLINE int byte_of(i64 sum) const { return byte_of(int(sum % value)); }
};
