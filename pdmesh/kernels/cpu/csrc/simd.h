// The vector type and its few primitives, for the instruction set being compiled.
//
// Every kernel gives the same bits on every instruction set, in any batch. The rules:
// products are summed by explicit fused multiply-adds (the compiler may not contract),
// float lanes are never combined except by max, and a sum across a row keeps kGroup partial sums.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NEVER_INLINE inline __attribute__((noinline))
#define NO_UNROLL _Pragma("GCC unroll 1")
#define UNROLL _Pragma("GCC unroll 32")

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kGroup = 16;  // The widest instruction set has this many lanes.
constexpr int kLineBytes = 64;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

// Element types, numbered as in arguments.py.
enum Dtype : int64_t { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2, kFloat8 = 3, kFloat4 = 4, kInt8 = 5, kInt4 = 6 };
// How products are computed, numbered as in precision.py. Each second one is the first in fewer instructions.
enum Product : int64_t {
  kInFloat32 = 0,
  kInBFloat16 = 1,  // The inputs are rounded to bfloat16, and the sums are float32.
  kInBFloat16Pairs = 2,
  kInInt8 = 3,  // The inputs are rounded to int8, with a scale for every kBlockInputs of a row.
  kInInt8Directly = 4,
};
struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };
struct Float8 { uint8_t bits; };  // e4m3, without infinities.

// Calls f with a null pointer of the element type. It handles fp8 only if IsCache is set.
template <bool IsCache = false, class F>
void with_dtype(int64_t dtype, F f) {
  if constexpr (IsCache) {
    if (dtype == kFloat8) return f(static_cast<Float8*>(nullptr));
  }
  if (dtype == kFloat32) f(static_cast<float*>(nullptr));
  else if (dtype == kBFloat16) f(static_cast<BFloat16*>(nullptr));
  else f(static_cast<Float16*>(nullptr));
}

// Calls f with n, which must be in 1..Max, as a compile-time constant.
template <int Max, class F>
ALWAYS_INLINE void with_constant(int n, F f) {
  if (n == Max) f(std::integral_constant<int, Max>());
  else if constexpr (Max > 1) with_constant<Max - 1>(n, f);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class V>
ALWAYS_INLINE V load_as(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

ALWAYS_INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }
ALWAYS_INLINE Vec splat(float x) { return x - Vec{}; }

template <class V>
ALWAYS_INLINE V max(V a, V b) { return a > b ? a : b; }

ALWAYS_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  UNROLL for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

ALWAYS_INLINE Vec load(const float* p) { return load_as<Vec>(p); }

ALWAYS_INLINE Vec load(const BFloat16* p) {
#if defined(__AVX512F__)
  return (Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load_as<__m256i>(p)) << 16);
#elif defined(__AVX2__)
  return (Vec)((Bits)_mm256_cvtepu16_epi32(load_as<__m128i>(p)) << 16);
#elif defined(__aarch64__)
  return (Vec)vshll_n_u16(load_as<uint16x4_t>(p), 16);
#else
  return (Vec)(__builtin_convertvector(load_as<Halves>(p), Bits) << 16);
#endif
}

ALWAYS_INLINE Integers load_integers(const int8_t* p) {
#if defined(__AVX512F__)
  return (Integers)_mm512_maskz_cvtepi8_epi32(0xffff, load_as<__m128i>(p));
#elif defined(__AVX2__)
  return (Integers)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(p)));
#elif defined(__aarch64__)
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load_as<uint32_t>(p)))));
#else
  return Integers{p[0], p[1], p[2], p[3]};
#endif
}

ALWAYS_INLINE Vec load(const int8_t* p) { return __builtin_convertvector(load_integers(p), Vec); }

// Stores the lowest byte of each lane.
ALWAYS_INLINE void store_low_bytes(void* p, Bits v) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v);
#elif defined(__AVX2__)
  const Bits gathered = (Bits)_mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const uint32_t bytes[] = {gathered[0], gathered[4]};
#else
  const Bytes bytes = __builtin_convertvector(v, Bytes);
#endif
  std::memcpy(p, &bytes, kLanes);
}

ALWAYS_INLINE Vec load(const Float16* p) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(p));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(p));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load_as<float16x4_t>(p));
#else
  // Multiplying by 2^112 corrects the exponent's bias, for subnormal numbers too.
  const Bits half = __builtin_convertvector(load_as<Halves>(p), Bits);
  const Bits finite = (Bits)((Vec)((half & 0x7fff) << 13) * 0x1p112f);
  const Bits special = (Bits)((half & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Vec)(finite | special | (half & 0x8000) << 16);
#endif
}

ALWAYS_INLINE Vec load(const Float8* p) {
  // With its magnitude shifted left by 7 bits, an e4m3 number is the float16 of 1/256 of its value.
  const Halves wide = __builtin_convertvector(load_as<Bytes>(p), Halves);
  const Halves not_a_number = (Halves)((wide & 0x7f) == 0x7f) & 0x7e00;
  const Halves half = (wide & 0x7f) << 7 | (wide & 0x80) << 8 | not_a_number;
  return load(reinterpret_cast<const Float16*>(&half)) * 256.0f;
}

// Loads at most `count` elements. The other lanes are zero.
template <class T>
ALWAYS_INLINE Vec load_first(const T* p, int64_t count) {
  if (count >= kLanes) return load(p);
  T padded[kLanes] = {};
  std::memcpy(padded, p, sizeof(T) * count);
  return load(padded);
}

template <class V>
ALWAYS_INLINE void store_first(void* p, V v, int64_t count) {
  if (count >= kLanes) std::memcpy(p, &v, sizeof v);
  else std::memcpy(p, &v, sizeof v / kLanes * count);
}

// Returns e^x within 2 ulp. It is exactly 0 below -87 and exactly 1 at 0, which masking relies on.
ALWAYS_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  const Vec clamped = x > 88.0f ? splat(88.0f) : x;
  const Vec shifted = fma(clamped, splat(1.44269504f), splat(kRounder));
  const Vec n = shifted - kRounder;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Vec series = splat(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLL for (int i = 0; i < 7; ++i) series = fma(series, r, splat(kTerms[i]));
  const Vec result = series * (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.0f ? Vec{} : result;
}

ALWAYS_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

// Interleaves the lower (Half = 0) or upper (Half = 1) halves of a and b.
template <int Half, class V, int... Lane>
ALWAYS_INLINE V zip(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int n = sizeof...(Lane);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Half * n / 2 + Lane / 2 + Lane % 2 * n)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){(Half * n / 2 + Lane / 2 + Lane % 2 * n)...});
#endif
}

template <int Half, class V>
ALWAYS_INLINE V zip(V a, V b) {
  return zip<Half>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>());
}

template <class V, int N>
ALWAYS_INLINE void transpose(V (&rows)[N]) {
  UNROLL for (int round = 1; round < N; round *= 2) {
    V next[N];
    UNROLL for (int i = 0; i < N / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + N / 2]);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + N / 2]);
    }
    UNROLL for (int i = 0; i < N; ++i) rows[i] = next[i];
  }
}

// Exchanges each lane with the one at a distance that is a power of two.
template <int Distance, class V, int... Lane>
ALWAYS_INLINE V swap_lanes(V v, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(v, Integers{(Lane ^ Distance)...});
#endif
}

// Returns, in every lane, all the lanes combined by f. Its result mustn't depend on their order.
template <int Distance = kLanes / 2, class V, class F>
ALWAYS_INLINE V across_lanes(V v, F f) {
  v = f(v, swap_lanes<Distance>(v, std::make_integer_sequence<int, kLanes>()));
  if constexpr (Distance > 1) return across_lanes<Distance / 2>(v, f);
  return v;
}

template <class V>
ALWAYS_INLINE V max_of_lanes(V v) {
  return across_lanes(v, [](V a, V b) { return max(a, b); });
}

ALWAYS_INLINE Integers sum_of_lanes(Integers v) {
  return across_lanes(v, [](Integers a, Integers b) { return a + b; });
}

inline float sum_of_group(const float* partial) {
  float sum = 0;
  for (int i = 0; i < kGroup; ++i) sum += partial[i];
  return sum;
}

}  // namespace
