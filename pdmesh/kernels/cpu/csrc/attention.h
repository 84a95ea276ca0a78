// Causal attention over paged K and V, with a running softmax.
//
// Keys are taken in blocks that start at multiples of kKeyBlock positions, wherever pages and
// chunks begin, and a masked key adds exactly zero. So prefill and decode sum in one order.
//
// With products in bfloat16, the queries and the softmax's weights are rounded. In pairs (see pairs.h),
// a word of a query or a key has two dims, and a word of the weights or the values has two keys.
#pragma once

#include <limits>

#include "cache.h"
#include "pairs.h"
#include "rounding.h"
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
  int64_t product;  // For products in bfloat16, the cache must be in bfloat16.
  double scale;
  double soft_cap;  // A score s becomes soft_cap * tanh(s / soft_cap). It is 0 for no cap.
};

constexpr int kKeyBlock = 64;
constexpr int kQueryBlock = 64;  // This many tokens share one pass over the keys.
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
  _Pragma("GCC unroll 1") for (int64_t i = 0; i < depth; ++i) {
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

// Writes `count` rows of `width` words as the columns of out[width][kKeyBlock].
template <bool InPairs>
void transpose_keys(const float* const* rows, int64_t count, int64_t width, float* out) {
  for (int64_t key = 0; key < count; key += kLanes) {
    for (int64_t d = 0; d < width; d += kLanes) {
      Vec tile[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) tile[i] = load(rows[key + i] + d);
      transpose(tile);
      UNROLL for (int i = 0; i < kLanes; ++i) store(out + (d + i) * kKeyBlock + key, InPairs ? as_pairs(tile[i]) : tile[i]);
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

// Attends for a block of one sequence's tokens, with all the query heads of one KV head.
template <bool InPairs>
void attend_block(const AttendArgs& a, const TokenSpan& span, int64_t kv_head) {
  constexpr int kPerWord = InPairs ? 2 : 1;
  const int64_t key_width = a.keys->width(), key_words = ceil_div(key_width, kPerWord);
  const int64_t padded_key = round_up(key_words, kGroup);
  const int64_t value_width = a.values->width(), padded_value = round_up(value_width, kPerWord * kGroup);
  const int64_t heads_per_kv = a.heads / a.keys->heads;
  const int64_t rows = span.rows * heads_per_kv;  // A row here is one query head of one token.
  const int64_t* const page_table = a.pages + span.first_page;
  const bool rounds = a.product != kInFloat32;

  float* const scores = scratch<kTaskScratch>(kKeyBlock * (kQueryRows + 2 * padded_key + padded_value) +
                                              (rows + 1) * (padded_key + padded_value));
  float* const key_columns = scores + kKeyBlock * kQueryRows;
  float* const spare_keys = key_columns + kKeyBlock * padded_key;
  float* const spare_values = spare_keys + kKeyBlock * padded_key;
  float* const value_pairs = spare_values + kKeyBlock * padded_value / 2;  // Narrow rows fill only one half.
  float* const queries = spare_values + kKeyBlock * padded_value;
  float* const weighted = queries + rows * padded_key;
  float* const zeros = weighted + rows * padded_value;
  std::fill(weighted, zeros + padded_key + padded_value, 0.0f);
  for (int64_t token = 0; token < span.rows; ++token) {
    const float* from = a.query + (span.first_row + token) * a.row_stride + kv_head * heads_per_kv * key_width;
    for (int64_t row = token * heads_per_kv; row < (token + 1) * heads_per_kv; ++row, from += key_width) {
      for (int64_t d = 0; d < key_width; d += kPerWord * kLanes) {
        const Vec query = InPairs ? load_pairs(from + d, key_width - d) : load_first(from + d, key_width - d);
        store(queries + row * padded_key + d / kPerWord, rounds && !InPairs ? rounded<BFloat16>(query) : query);
      }
    }
  }
  thread_local std::vector<RunningSoftmax> thread_softmaxes;
  thread_local std::vector<const float*> thread_key_dims;
  thread_softmaxes.assign(rows, {});
  thread_key_dims.resize(key_words);
  RunningSoftmax* const softmaxes = thread_softmaxes.data();
  const float** const key_dims = thread_key_dims.data();
  for (int64_t d = 0; d < key_words; ++d) key_dims[d] = key_columns + d * kKeyBlock;

  const auto first_visible = [window = a.window](int64_t position) {
    return window ? std::max<int64_t>(0, position + 1 - window) : 0;
  };
  const float scale = a.soft_cap ? a.soft_cap : a.scale;
  const int64_t end = span.first_position + span.rows;
  for (int64_t start = first_visible(span.first_position) / kKeyBlock * kKeyBlock; start < end; start += kKeyBlock) {
    const int64_t count = std::min<int64_t>(kKeyBlock, end - start);
    // Tokens that have left the window may have lost their pages.
    const int64_t expired = std::max<int64_t>(0, first_visible(span.first_position) - start);
    const auto read = [&](const CacheView& cache, float* spare, const float* (&found)[kKeyBlock]) {
      std::fill_n(found, kKeyBlock, zeros);
      (InPairs ? read_narrow_rows : read_rows)(cache, page_table, kv_head, start + expired, count - expired, spare,
                                               found + expired);
    };
    const float *key_rows[kKeyBlock], *value_rows[kKeyBlock];
    read(*a.keys, spare_keys, key_rows);
    read(*a.values, spare_values, value_rows);
    fetch_rows(key_rows, count, padded_key);
    fetch_rows(value_rows, count, padded_value / kPerWord);
    // The columns past `count` keep whatever they had, and the mask discards their scores.
    transpose_keys<InPairs>(key_rows, count, padded_key, key_columns);
    if constexpr (InPairs) pair_values(value_rows, count, padded_value, value_pairs);
    int64_t position = std::max(start, span.first_position), head = 0;
    for (int64_t row = (position - span.first_position) * heads_per_kv; row < rows; row += kQueryRows) {
      const int tile_rows = std::min<int64_t>(kQueryRows, rows - row);
      multiply_rows<InPairs, false>(tile_rows, queries + row * padded_key, padded_key, key_dims, key_words, scores,
                                    kKeyBlock);
      if (a.soft_cap) squash(scores, tile_rows * kKeyBlock, a.scale / a.soft_cap);
      int64_t num_visible = 0;
      for (int64_t r = row; r < row + tile_rows; ++r) {
        num_visible = position + 1 - start;
        softmaxes[r].update<InPairs>(scores + (r - row) * kKeyBlock, first_visible(position) - start, num_visible,
                                     scale, rounds, weighted + r * padded_value, padded_value);
        if (++head == heads_per_kv) head = 0, ++position;
      }
      multiply_rows<InPairs, true>(tile_rows, scores, kKeyBlock, value_rows,
                                   ceil_div(std::min(count, num_visible), kPerWord), weighted + row * padded_value,
                                   padded_value);
    }
  }

  for (int64_t row = 0; row < rows; ++row) {
    const int64_t head = kv_head * heads_per_kv + row % heads_per_kv;
    float* to = a.out + ((span.first_row + row / heads_per_kv) * a.heads + head) * value_width;
    float total = sum_of_group(reinterpret_cast<const float*>(softmaxes[row].totals));
    if (a.sinks) total += exp(splat(a.sinks[head] - softmaxes[row].peak))[0];
    for (int64_t d = 0; d < value_width; d += kLanes) {
      store_first(to + d, load(weighted + row * padded_value + d) / total, value_width - d);
    }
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
    (a.product == kInBFloat16Pairs ? attend_block<kHasPairs> : attend_block<false>)(a, blocks[task / kv_heads], task % kv_heads);
  });
}

}  // namespace
