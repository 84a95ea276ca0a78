// The small operations that work on one token's row at a time.
#pragma once

#include <cmath>

#include "simd.h"

namespace {

struct RmsNormArgs {
  const float* x;       // [rows][width]
  const float* weight;  // [width]
  float* out;           // [rows][width], which may be x
  int64_t rows, width;
  double epsilon;
};

inline void rms_norm(const RmsNormArgs& a) {
  for (int64_t row = 0; row < a.rows; ++row) {
    const float* x = a.x + row * a.width;
    float* out = a.out + row * a.width;
    Vec sums[kGroup / kLanes] = {};
    int64_t i = 0;
    for (; i + kGroup <= a.width; i += kGroup) {
      UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
        const Vec value = load(x + i + v * kLanes);
        sums[v] = fma(value, value, sums[v]);
      }
    }
    float partial[kGroup];
    std::memcpy(partial, sums, sizeof partial);
    for (; i < a.width; ++i) partial[i % kGroup] += x[i] * x[i];
    const float scale = 1.0f / std::sqrt(sum_of_group(partial) / a.width + static_cast<float>(a.epsilon));
    for (i = 0; i + kLanes <= a.width; i += kLanes) store(out + i, load(x + i) * scale * load(a.weight + i));
    for (; i < a.width; ++i) out[i] = x[i] * scale * a.weight[i];
  }
}

struct RotateArgs {
  float* x;              // [rows][heads][width], rows row_stride apart; changed in place
  const float* cos_sin;  // [rows][rotated]: cosines, then sines
  int64_t rows, row_stride, heads, width, rotated;
};

inline void rotate(const RotateArgs& a) {
  const int64_t half = a.rotated / 2;
  for (int64_t row = 0; row < a.rows; ++row) {
    const float* __restrict cos = a.cos_sin + row * a.rotated;
    const float* __restrict sin = cos + half;
    for (int64_t head = 0; head < a.heads; ++head) {
      float* __restrict first = a.x + row * a.row_stride + head * a.width;
      float* __restrict second = first + half;
      for (int64_t i = 0; i < half; ++i) {
        const float p = first[i], q = second[i];
        first[i] = p * cos[i] - q * sin[i];
        second[i] = q * cos[i] + p * sin[i];
      }
    }
  }
}

struct SigmoidArgs {
  const float* x;
  float* out;
  int64_t count;
};

inline void sigmoids(const SigmoidArgs& a) {
  for (int64_t i = 0; i < a.count; i += kLanes) {
    store_first(a.out + i, sigmoid(load_first(a.x + i, a.count - i)), a.count - i);
  }
}

}  // namespace
