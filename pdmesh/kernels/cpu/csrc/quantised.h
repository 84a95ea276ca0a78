// Widens a panel of fp8 or fp4 weights to floats, just before it is used.
#pragma once

#include "panels.h"

namespace {

inline bool is_widened_first(int64_t dtype) { return dtype == kFloat8 || dtype == kFloat4; }

// Widens e2m1 codes. With its magnitude shifted left by 9 bits, a code is the float16 of 2^-14 times
// its value.
ALWAYS_INLINE Vec widen_nibbles(Halves codes) {
  const Halves half = (codes & 7) << 9 | (codes & 8) << 12;
  return load(reinterpret_cast<const Float16*>(&half)) * 0x1p14f;
}

// Writes one panel to out[depth][32]. In a 4-bit panel, a byte's low bits are a column of the panel's
// low half, and its high bits are the same column of the high half.
template <int CodeBits>
void widen_panel(const Weights& w, int64_t panel, float* out) {
  const Quantisation q = w.quantisation;
  const int64_t depth = w.depth;
  using Scale = std::conditional_t<CodeBits == 8, float, Float8>;
  constexpr int kRowBytes = kPanel * CodeBits / 8, kVectors = kPanel / kLanes;
  const uint8_t* codes = static_cast<const uint8_t*>(w.panels) + panel * depth * kRowBytes;
  const Scale* stored = static_cast<const Scale*>(q.scales) + panel * ceil_div(depth, q.group) * kPanel;
  for (int64_t k = 0; k < depth; stored += kPanel) {
    Vec scales[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      scales[v] = load(stored + v * kLanes) * load(q.row_scales + panel * kPanel + v * kLanes);
    }
    for (const int64_t end = std::min(depth, k + q.group); k < end; ++k, codes += kRowBytes, out += kPanel) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        if constexpr (CodeBits == 8) {
          store(out + v * kLanes, load(reinterpret_cast<const Float8*>(codes) + v * kLanes) * scales[v]);
        } else {
          const Halves pairs = __builtin_convertvector(load_as<Bytes>(codes + v * kLanes % kGroup), Halves);
          store(out + v * kLanes, widen_nibbles(v * kLanes < kGroup ? pairs : pairs >> 4) * scales[v]);
        }
      }
    }
  }
}

}  // namespace
