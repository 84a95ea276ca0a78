// Causal attention over paged K and V, with a running softmax.
//
// Keys are taken in blocks that start at multiples of kKeyBlock positions, wherever pages and
// chunks begin, and a masked key adds exactly zero. So prefill and decode sum in one order.
#pragma once

#include <limits>

#include "cache.h"
#include "threads.h"

namespace {

struct AttendArgs {
  const float* query;  // [rows][heads][key width], rows row_stride apart
  float* out;          // [rows][heads][value width]
  const CacheView *keys, *values;
  const TokenSpan* spans;
  const int64_t* pages;
  const float* sinks;  // [heads]: the score of a key with no value; null without sinks
  int64_t row_stride, heads, num_spans;
  int64_t window;  // It is 0 for full attention.
  int64_t num_threads;
  double scale;
  double soft_cap = 0;  // A score s becomes soft_cap * tanh(s / soft_cap). It is 0 for no cap.
};

constexpr int kKeyBlock = 64;
constexpr int kQueryBlock = 64;  // This many tokens share one pass over the keys.
constexpr int kQueryRows = 6;
constexpr int kQueryVectors = kRegisters == 32 ? 4 : 2;

// c[r][column …] += Σ a[r][i] * b[i][column …], over i in order.
template <int Rows, int Vectors>
ALWAYS_INLINE void multiply_tile(const float* a, int64_t a_stride, const float* const* b, int64_t depth,
                                 float* c, int64_t c_stride, int64_t column) {
  Vec sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(c + r * c_stride + column + v * kLanes);
  }
  for (int64_t i = 0; i < depth; ++i) {
    Vec row[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) row[v] = load(b[i] + column + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec value = splat(a[r * a_stride + i]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(value, row[v], sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < Vectors; ++v) store(c + r * c_stride + column + v * kLanes, sums[r][v]);
  }
}

// c[rows][width] += a[rows][depth] · b[depth][width]
inline void multiply_add(int rows, const float* a, int64_t a_stride, const float* const* b, int64_t depth,
                         float* c, int64_t width) {
  with_constant<kQueryRows>(rows, [&](auto tile_rows) {
    int64_t column = 0;
    for (; column + kQueryVectors * kLanes <= width; column += kQueryVectors * kLanes) {
      multiply_tile<tile_rows(), kQueryVectors>(a, a_stride, b, depth, c, width, column);
    }
    for (; column < width; column += kLanes) multiply_tile<tile_rows(), 1>(a, a_stride, b, depth, c, width, column);
  });
}

// Brings a block's rows into the CPU's cache, from several pages at once. It uses real loads, since
// a CPU drops prefetches when many are outstanding.
inline void fetch_rows(const float* const* rows, int64_t count, int64_t width) {
  constexpr int kUsualPageSize = 16;
  for (int64_t first = 0; first < kUsualPageSize; ++first) {
    for (int64_t i = first; i < count; i += kUsualPageSize) {
      for (int64_t d = 0; d < width; d += kGroup) (void)*static_cast<const volatile float*>(rows[i] + d);
    }
  }
}

// Writes `count` rows as the columns of out[width][kKeyBlock].
inline void transpose_keys(const float* const* rows, int64_t count, int64_t width, float* out) {
  for (int64_t key = 0; key < kKeyBlock; key += kLanes) {
    for (int64_t d = 0; d < width; d += kLanes) {
      Vec tile[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) tile[i] = key + i < count ? load(rows[key + i] + d) : Vec{};
      transpose(tile);
      UNROLL for (int i = 0; i < kLanes; ++i) store(out + (d + i) * kKeyBlock + key, tile[i]);
    }
  }
}

// Replaces each score s by tanh(s * scale).
inline void squash(float* scores, int64_t count, float scale) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(scores + i, 1.0f - 2.0f / (exp(load(scores + i) * (2 * scale)) + 1.0f));
  }
}

// Turns one row's scores into softmax weights, masking the keys outside [first, end), and rescales
// what the row has summed so far to the new maximum.
ALWAYS_INLINE void update_softmax(float* scores, int64_t first, int64_t end, float scale, float& peak,
                                  float* totals, float* weighted, int64_t width) {
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  std::fill(scores, scores + std::clamp<int64_t>(first, 0, kKeyBlock), kMasked);
  std::fill(scores + std::clamp<int64_t>(end, 0, kKeyBlock), scores + kKeyBlock, kMasked);
  Vec top = splat(peak);
  UNROLL for (int i = 0; i < kKeyBlock; i += kLanes) top = max(top, load(scores + i) * scale);
  top = max_of_lanes(top);
  if (top[0] != peak) {
    const Vec rescale = exp(peak - top);
    for (int i = 0; i < kGroup; i += kLanes) store(totals + i, load(totals + i) * rescale);
    for (int64_t i = 0; i < width; i += kLanes) store(weighted + i, load(weighted + i) * rescale);
    peak = top[0];
  }
  UNROLL for (int i = 0; i < kKeyBlock; i += kLanes) {
    const Vec weight = exp(load(scores + i) * scale - top);
    store(scores + i, weight);
    store(totals + i % kGroup, load(totals + i % kGroup) + weight);
  }
}

// Attends for a block of one sequence's tokens, with all the query heads of one KV head.
inline void attend_block(const AttendArgs& a, const TokenSpan& span, int64_t kv_head) {
  const int64_t key_width = a.keys->width(), padded_key = round_up(key_width, kGroup);
  const int64_t value_width = a.values->width(), padded_value = round_up(value_width, kGroup);
  const int64_t heads_per_kv = a.heads / a.keys->heads;
  const int64_t rows = span.rows * heads_per_kv;  // A row here is one query head of one token.
  const int64_t* const page_table = a.pages + span.first_page;

  float* const scores = scratch(kKeyBlock * (kQueryRows + 2 * padded_key + padded_value) +
                                padded_key + padded_value + rows * (padded_key + padded_value + kGroup + 1));
  float* const key_columns = scores + kKeyBlock * kQueryRows;
  float* const spare_keys = key_columns + kKeyBlock * padded_key;
  float* const spare_values = spare_keys + kKeyBlock * padded_key;
  float* const queries = spare_values + kKeyBlock * padded_value;
  float* const weighted = queries + rows * padded_key;
  float* const zeros = weighted + rows * padded_value;
  float* const totals = zeros + padded_key + padded_value;
  float* const peaks = totals + rows * kGroup;
  std::fill(weighted, peaks, 0.0f);
  std::fill(peaks, peaks + rows, std::numeric_limits<float>::lowest());
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = a.query + (span.first_row + row / heads_per_kv) * a.row_stride;
    const int64_t head = kv_head * heads_per_kv + row % heads_per_kv;
    std::copy_n(from + head * key_width, key_width, queries + row * padded_key);
  }
  thread_local std::vector<const float*> key_dims;
  key_dims.resize(key_width);
  for (int64_t d = 0; d < key_width; ++d) key_dims[d] = key_columns + d * kKeyBlock;

  const auto first_visible = [&](int64_t position) {
    return a.window ? std::max<int64_t>(0, position + 1 - a.window) : 0;
  };
  const float scale = a.soft_cap ? a.soft_cap : a.scale;
  const int64_t end = span.first_position + span.rows;
  for (int64_t start = first_visible(span.first_position) / kKeyBlock * kKeyBlock; start < end; start += kKeyBlock) {
    const int64_t count = std::min<int64_t>(kKeyBlock, end - start);
    const float *key_rows[kKeyBlock], *value_rows[kKeyBlock];
    // Tokens that have left the window may have lost their pages.
    const int64_t expired = std::max<int64_t>(0, first_visible(span.first_position) - start);
    std::fill_n(key_rows, expired, zeros);
    std::fill_n(value_rows, expired, zeros);
    read_rows(*a.keys, page_table, kv_head, start + expired, count - expired, spare_keys, key_rows + expired);
    read_rows(*a.values, page_table, kv_head, start + expired, count - expired, spare_values,
              value_rows + expired);
    fetch_rows(key_rows, count, padded_key);
    fetch_rows(value_rows, count, padded_value);
    transpose_keys(key_rows, count, padded_key, key_columns);
    for (int64_t row = std::max<int64_t>(0, start - span.first_position) * heads_per_kv; row < rows;
         row += kQueryRows) {
      const int tile_rows = std::min<int64_t>(kQueryRows, rows - row);
      std::fill_n(scores, tile_rows * kKeyBlock, 0.0f);
      multiply_add(tile_rows, queries + row * padded_key, padded_key, key_dims.data(), key_width, scores, kKeyBlock);
      if (a.soft_cap) squash(scores, tile_rows * kKeyBlock, a.scale / a.soft_cap);
      int64_t position = 0;
      for (int64_t r = row; r < row + tile_rows; ++r) {
        position = span.first_position + r / heads_per_kv;
        update_softmax(scores + (r - row) * kKeyBlock, first_visible(position) - start, position + 1 - start,
                       scale, peaks[r], totals + r * kGroup, weighted + r * padded_value, padded_value);
      }
      multiply_add(tile_rows, scores, kKeyBlock, value_rows, std::min(count, position + 1 - start),
                   weighted + row * padded_value, padded_value);
    }
  }

  for (int64_t row = 0; row < rows; ++row) {
    const int64_t head = kv_head * heads_per_kv + row % heads_per_kv;
    float* to = a.out + ((span.first_row + row / heads_per_kv) * a.heads + head) * value_width;
    float total = sum_of_group(totals + row * kGroup);
    if (a.sinks) total += exp(splat(a.sinks[head] - peaks[row]))[0];
    for (int64_t d = 0; d < value_width; ++d) to[d] = weighted[row * padded_value + d] / total;
  }
}

inline void attend(const AttendArgs& a) {
  std::vector<TokenSpan> blocks;
  for (const TokenSpan* span = a.spans; span < a.spans + a.num_spans; ++span) {
    for (int64_t done = 0; done < span->rows; done += kQueryBlock) {
      blocks.push_back({span->first_row + done, std::min<int64_t>(kQueryBlock, span->rows - done),
                        span->first_position + done, span->first_page});
    }
  }
  const int64_t kv_heads = a.keys->heads;
  ThreadPool::instance().run(a.num_threads, blocks.size() * kv_heads, [&](int64_t task) {
    attend_block(a, blocks[task / kv_heads], task % kv_heads);
  });
}

}  // namespace
