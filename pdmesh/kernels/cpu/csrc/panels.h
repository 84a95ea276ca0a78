// What all the products of linear.h share: their arguments, and how a tile's sums become outputs.
//
// Weights come in panels of 32 output columns. A panel has a low and a high half of 16 columns, and
// a strip is one vector of each half. A tile is some rows by some strips, whose sums stay in registers.
#pragma once

#include <algorithm>

#include "simd.h"

namespace {

constexpr int kPanel = 2 * kGroup;
constexpr int kStripsPerPanel = kGroup / kLanes;

// A weight is its code's value times a scale that `group` consecutive inputs share.
struct Quantisation {
  const void* scales;       // [panels][groups][32]: floats for 8-bit codes, Float8 for fp4, BFloat16 for int4
  const float* row_scales;  // [panels][32], which multiply the scales of fp8 and fp4
  int64_t group;
};

struct Weights {
  const void* panels;
  const float* bias;  // [panels][32], or null
  int64_t depth, columns, dtype, product;
  int64_t gated;  // If set, the result is silu(low half) * high half, so a panel gives 16 columns.
  int64_t num_threads;
  Quantisation quantisation;
};

struct LinearArgs {
  const Weights* weights;
  const float* x;         // [rows][depth]
  const float* residual;  // It is like `out`, and is added to the result. It may be null.
  float* out;             // [rows][columns], rows out_stride apart
  int64_t rows, out_stride;
};

struct Tile {
  const char* panel;  // This is the panel of first_strip.
  const float* x;     // These are the tile's rows, as the product has packed them.
  int64_t first_row, first_strip;
};

// An Intel core reads several distant places at once faster than it reads one. On AMD's, one is the fastest.
inline int64_t memory_streams() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("amd")) return 1;
#endif
  return 4;
}

// Fetches a later task's weights while this task's tiles compute. Each tile fetches an equal share.
class Prefetch {
 public:
  Prefetch(const char* weights, int64_t bytes, int64_t tiles)
      : at_(weights), stream_bytes_(bytes / memory_streams()), bytes_(stream_bytes_ * memory_streams()),
        tiles_(tiles) {}

  int64_t tiles() const { return tiles_; }

  // Returns the step for a tile that calls fetch<Lines> whenever it has used this many bytes of weights.
  int64_t step(int64_t bytes_used, int lines) const { return ceil_div(bytes_used, lines * tiles_); }

  // Fetches from one stream, and turns to the next.
  template <int Lines, int Locality = 3>
  ALWAYS_INLINE void fetch(int64_t step) {
    UNROLL for (int i = 0; i < Lines; ++i) __builtin_prefetch(at_ + offset_ + i * step, 0, Locality);
    offset_ += stream_bytes_;
    if (offset_ == bytes_) offset_ = 0, at_ += Lines * step;
  }

 private:
  const char* at_;  // This is the next byte of the first stream.
  int64_t offset_ = 0, stream_bytes_, bytes_, tiles_;
};

// Turns a tile's sums, [row][strip][half], into outputs. One copy serves every size of tile.
NEVER_INLINE void finish_tile(const LinearArgs& a, const Tile& tile, const Vec* sums, int rows, int strips) {
  const Weights w = *a.weights;
  const float* const residual = a.residual;
  float* const out = a.out;
  const int64_t stride = a.out_stride;
  const auto write = [&](int row, int64_t column, Vec v) __attribute__((always_inline)) {
    const int64_t at = (tile.first_row + row) * stride + column, count = w.columns - column;
    if (count > 0) store_first(out + at, residual ? v + load_first(residual + at, count) : v, count);
  };
  for (int s = 0; s < strips; ++s) {
    const int64_t panel = (tile.first_strip + s) / kStripsPerPanel;
    const int64_t lane = (tile.first_strip + s) % kStripsPerPanel * kLanes;
    for (int r = 0; r < rows; ++r) {
      Vec low = sums[2 * (r * strips + s)], high = sums[2 * (r * strips + s) + 1];
      if (w.bias) {
        low += load(w.bias + panel * kPanel + lane);
        high += load(w.bias + panel * kPanel + kGroup + lane);
      }
      if (w.gated) {
        write(r, panel * kGroup + lane, low / (1.0f + exp(-low)) * high);
      } else {
        write(r, panel * kPanel + lane, low);
        write(r, panel * kPanel + kGroup + lane, high);
      }
    }
  }
}

}  // namespace
