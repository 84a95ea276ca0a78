// Dot products of four 8-bit inputs with four weights in each lane, on each instruction set.
//
// The inputs are signed. A weight's code is unsigned: its value plus 128 with 8 bits, and plus 8 with 4.
// Sums of integers are exact, so every variant gives the same result. One that multiplies the codes as
// they are has kIsOffset set, and its sum starts from the correction for that offset.
#pragma once

#include "simd.h"

namespace {

typedef int8_t SignedBytes __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

constexpr uint32_t kSignBits = 0x80808080;

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kHasQuadDot = true;
#else
constexpr bool kHasQuadDot = false;
#endif

// One instruction: AVX-512 VNNI, AVX-VNNI or NEON's dot product. It is in assembly, because the rest
// of the build must run on CPUs that lack it.
template <int CodeBits>
struct DirectQuadDot {
#if defined(__aarch64__)
  static constexpr bool kIsOffset = CodeBits == 4;
#else
  static constexpr bool kIsOffset = true;
#endif
  static constexpr int kTileRows = kRegisters == 32 ? 8 : 6;

  ALWAYS_INLINE static Integers start(Integers correction) { return kIsOffset ? correction : Integers{}; }
  ALWAYS_INLINE static Integers finish(Integers sum, Integers) { return sum; }

  ALWAYS_INLINE static Integers add(Integers sum, [[maybe_unused]] Bits codes, [[maybe_unused]] Bits x) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
#elif defined(__AVX2__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
#elif defined(__aarch64__)
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum)
        : "w"(kIsOffset ? codes : codes ^ kSignBits), "w"(x));
#endif
    return sum;
  }
};

// Multiplies unsigned by signed bytes, and adds each two neighbouring products. The sums must fit 16 bits.
ALWAYS_INLINE Shorts multiply_bytes(Bits a, Bits b) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  typedef uint16_t Unsigned __attribute__((vector_size(4 * kLanes)));
  const Unsigned low = ((Unsigned)a & 0xff) * (Unsigned)((Shorts)((Unsigned)b << 8) >> 8);
  return (Shorts)(low + ((Unsigned)a >> 8) * (Unsigned)((Shorts)b >> 8));
#endif
}

ALWAYS_INLINE Integers add_neighbours(Shorts v) {
#if defined(__AVX512F__)
  return (Integers)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  return (Integers)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1));
#elif defined(__aarch64__)
  return vpaddlq_s16(v);
#else
  return ((Integers)((Bits)v << 16) >> 16) + ((Integers)v >> 16);
#endif
}

// Returns v, negated in each byte where `signs` is negative. Where that is zero, it may give zero.
ALWAYS_INLINE Bits with_signs(Bits v, Bits signs) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Bits)_mm256_sign_epi8((__m256i)v, (__m256i)signs);
#else
  return (Bits)((SignedBytes)signs < 0 ? -(SignedBytes)v : (SignedBytes)v);
#endif
}

// The same products by way of 16-bit sums, for a CPU without that instruction.
template <int CodeBits>
struct WideningQuadDot {
  static constexpr bool kIsOffset = CodeBits == 4;
  static constexpr int kTileRows = kRegisters == 32 ? 8 : 4;  // The products need registers too.

  ALWAYS_INLINE static Integers start(Integers) { return Integers{}; }

  ALWAYS_INLINE static Integers add(Integers sum, Bits codes, Bits x) {
    // With 4 bits, a whole group's sums fit in 16 bits: 16 products of at most 15 * 127.
    if constexpr (CodeBits == 4) return (Integers)((Shorts)sum + multiply_bytes(codes, x));
    // With 8, two products fit only if both factors are within 127, so the weights' signs move to the inputs.
    const Bits values = codes ^ kSignBits;
    return sum + add_neighbours(multiply_bytes(with_signs(values, values), with_signs(x, values)));
  }

  ALWAYS_INLINE static Integers finish(Integers sum, Integers correction) {
    return CodeBits == 4 ? add_neighbours((Shorts)sum) + correction : sum;
  }
};

}  // namespace
