// The arithmetic of attention.h, on one block of keys and a few queries.
//
// With products in bfloat16, the queries and the softmax's weights are rounded. In pairs (see pairs.h),
// a word of a query or a key has two dims, and a word of the weights or the values has two keys.
#pragma once

#include <algorithm>
#include <limits>

#include "pairs.h"
#include "rounding.h"

namespace {

constexpr int kKeyBlock = 64;
constexpr int kQueryRows = 6;
constexpr int kQueryVectors = kRegisters == 32 ? 4 : 2;

// c[r][column …] = Σ a[r][i] * b[i][column …], over i in order. If `adds` is set, the sum starts from c.
template <bool InPairs, int Rows, int Vectors>
ALWAYS_INLINE void multiply_tile(const float* a, int64_t a_stride, const float* const* b, int64_t depth, bool adds,
                                 float* c, int64_t c_stride, int64_t column) {
  Vec sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = adds ? load(c + r * c_stride + column + v * kLanes) : Vec{};
  }
  NO_UNROLL for (int64_t i = 0; i < depth; ++i) {
    Vec row[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) row[v] = load(b[i] + column + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec value = broadcast(a[r * a_stride + i]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add<InPairs>(value, row[v], sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(c + r * c_stride + column + v * kLanes, sums[r][v]);
  }
}

// Sets c[rows][width] to a[rows][depth] · b[depth][width], or adds that to it.
template <bool InPairs, bool Adds>
void multiply_rows(int rows, const float* a, int64_t a_stride, const float* const* b, int64_t depth, float* c,
                   int64_t width) {
  with_constant<kQueryRows>(rows, [&](auto tile_rows) {
    int64_t column = 0;
    for (; column + kQueryVectors * kLanes <= width; column += kQueryVectors * kLanes) {
      multiply_tile<InPairs, tile_rows(), kQueryVectors>(a, a_stride, b, depth, Adds, c, width, column);
    }
    for (; column < width; column += kLanes) {
      multiply_tile<InPairs, tile_rows(), 1>(a, a_stride, b, depth, Adds, c, width, column);
    }
  });
}

// Writes `count` rows of `width` words as the columns of out[width][kKeyBlock].
template <bool InPairs>
void transpose_keys(const float* const* rows, int64_t count, int64_t width, float* out) {
  for (int64_t key = 0; key < count; key += kLanes) {
    for (int64_t d = 0; d < width; d += kLanes) {
      Vec tile[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) tile[i] = load(rows[key + i] + d);
      transpose(tile);
      UNROLL for (int i = 0; i < kLanes; ++i) {
        store(out + (d + i) * kKeyBlock + key, InPairs ? as_pairs(tile[i]) : tile[i]);
      }
    }
  }
}

// Replaces each two rows of `width` bfloat16 numbers by one row of pairs, which it writes to `out`.
inline void pair_values(const float** rows, int64_t count, int64_t width, float* out) {
  typedef uint16_t Numbers __attribute__((vector_size(sizeof(Vec))));
  for (int64_t key = 0; key < count; key += 2, out += width) {
    for (int64_t d = 0; d < width; d += 2 * kLanes) {
      const auto earlier = load_as<Numbers>(rows[key] + d / 2), later = load_as<Numbers>(rows[key + 1] + d / 2);
      store(out + d, (Vec)zip<0>(later, earlier));
      store(out + d + kLanes, (Vec)zip<1>(later, earlier));
    }
    rows[key / 2] = out;
  }
}

// Replaces each score s by tanh(s * scale).
inline void squash(float* scores, int64_t count, float scale) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(scores + i, 1.0f - 2.0f / (exp(load(scores + i) * (2 * scale)) + 1.0f));
  }
}

// One query head of one token, as it goes through the keys.
struct RunningSoftmax {
  Vec totals[kGroup / kLanes] = {};
  float peak = std::numeric_limits<float>::lowest();

  // Turns the scores into weights, masking the keys outside [first, end), and rescales what the row
  // has summed so far to the new maximum.
  template <bool InPairs>
  ALWAYS_INLINE void update(float* scores, int64_t first, int64_t end, float scale, bool rounds, float* weighted,
                            int64_t width) {
    constexpr int kVectors = kKeyBlock / kLanes;
    Vec v[kVectors];
    UNROLL for (int i = 0; i < kVectors; ++i) v[i] = load(scores + i * kLanes) * scale;
    if (first > 0 || end < kKeyBlock) {
      const int32_t from = std::clamp<int64_t>(first, 0, kKeyBlock), to = std::clamp<int64_t>(end, 0, kKeyBlock);
      const Vec masked = splat(-std::numeric_limits<float>::infinity());
      Integers keys;
      UNROLL for (int i = 0; i < kLanes; ++i) keys[i] = i;
      UNROLL for (int i = 0; i < kVectors; ++i, keys += kLanes) v[i] = keys < from ? masked : keys < to ? v[i] : masked;
    }
    Vec top = splat(peak);
    UNROLL for (int i = 0; i < kVectors; ++i) top = max(top, v[i]);
    top = max_of_lanes(top);
    if (top[0] != peak) {
      const Vec rescale = exp(peak - top);
      for (Vec& total : totals) total *= rescale;
      for (int64_t i = 0; i < width; i += kLanes) store(weighted + i, load(weighted + i) * rescale);
      peak = top[0];
    }
    UNROLL for (int i = 0; i < kVectors; ++i) {
      v[i] = exp(v[i] - top);
      totals[i % (kGroup / kLanes)] += v[i];
      if constexpr (!InPairs) store(scores + i * kLanes, rounds ? rounded<BFloat16>(v[i]) : v[i]);
      else if (i % 2) store(scores + i / 2 * kLanes, round_to_pairs(v[i - 1], v[i]));
    }
  }
};

}  // namespace
