// Rounds floats to the 16-bit types, as torch does.
#pragma once

#include "simd.h"

namespace {

// Rounds to the nearest value that T can hold, with ties to even.
template <class T>
ALWAYS_INLINE Vec rounded(Vec v) {
  const Bits bits = (Bits)v;
  if constexpr (std::is_same_v<T, BFloat16>) {
    // The carry would turn a NaN whose every bit is set into a zero.
    return v == v ? (Vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u) : (Vec)(Bits{} + 0x7fc00000);
  } else if constexpr (std::is_same_v<T, Float16>) {
    // Adding 2^13 times the value's power of two pushes out the bits that a float16 lacks.
    const Vec size = -max(-(Vec)(bits & 0x7fffffff), splat(-65504.0f));
    const Vec push = max((Vec)((Bits)size & 0x7f800000), splat(0x1p-14f)) * 0x1p13f;
    return (Vec)((Bits)(size + push - push) | (bits & 0x80000000u));
  }
  return v;
}

// Stores at most `count` values, which are already rounded.
template <class T>
ALWAYS_INLINE void store_rounded(T* p, Vec v, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    store_first(p, v, count);
  } else {
    Bits bits = (Bits)v >> 16;
    if constexpr (std::is_same_v<T, Float16>) bits = (bits & 0x8000) | ((Bits)(v * 0x1p-112f) >> 13 & 0x7fff);
    store_first(p, __builtin_convertvector(bits, Halves), count);
  }
}

// Copies `count` floats, rounded to Rounding, into elements of type T.
template <class Rounding, class T>
ALWAYS_INLINE void round_row(const float* from, int64_t count, T* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_rounded(to + i, rounded<Rounding>(load_first(from + i, count - i)), count - i);
  }
}

}  // namespace
