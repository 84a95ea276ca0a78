// AVX-512 BF16's dot product, which multiplies two bfloat16 pairs in each lane.
//
// The instruction is two fused multiply-adds in turn, the high halves' first. A pair therefore has
// its earlier input in the high half, and the sum has the bits that float32 multiply-adds give on
// rounded inputs. Only subnormal numbers differ, which the instruction takes for zero.
//
// A pair travels in a float or in a lane of a Vec, so that the same tiles serve both kinds of product.
// The instructions are in assembly, because the rest of the build must run on CPUs that lack them.
#pragma once

#include "simd.h"

namespace {

#if defined(__AVX512F__)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

struct BFloat16Pair { uint32_t bits; };

ALWAYS_INLINE Vec load(const BFloat16Pair* p) { return load_as<Vec>(p); }

// Turns bfloat16 numbers, two to a lane and in the order of memory, into pairs.
ALWAYS_INLINE Vec as_pairs(Vec v) { return (Vec)((Bits)v << 16 | (Bits)v >> 16); }

// Rounds the lanes of `first` and then those of `second` to one vector of pairs.
ALWAYS_INLINE Vec round_to_pairs([[maybe_unused]] Vec first, [[maybe_unused]] Vec second) {
  Vec halves = {};
#if defined(__AVX512F__)
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first), "v"(second));
#endif
  return as_pairs(halves);
}

// Rounds `count` floats, and zeros after them, to one vector of pairs.
ALWAYS_INLINE Vec load_pairs(const float* p, int64_t count) {
  return round_to_pairs(load_first(p, count), count > kLanes ? load_first(p + kLanes, count - kLanes) : Vec{});
}

// Returns a float's or a pair's bits in every lane.
ALWAYS_INLINE Vec broadcast(const float& word) { return (Vec)(Bits{} + load_as<uint32_t>(&word)); }

// Returns sum + a · b, where each lane has a pair if InPairs is set, and otherwise a float.
template <bool InPairs>
ALWAYS_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512F__)
  if constexpr (InPairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif
  return fma(a, b, sum);
}

// Does the same with `a` broadcast, in one instruction. A compiler would emit a separate, shared splat.
template <bool InPairs>
ALWAYS_INLINE Vec multiply_add_from_memory(const float& a, Vec b, Vec sum) {
#if defined(__AVX512F__)
  if constexpr (InPairs) asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(b), "m"(a));
  else asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(b), "m"(a));
  return sum;
#else
  return fma(splat(a), b, sum);
#endif
}

}  // namespace
