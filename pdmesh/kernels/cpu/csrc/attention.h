// Causal attention over paged K and V, with a running softmax.
//
// Keys are taken in blocks that start at multiples of kKeyBlock positions, wherever pages and
// chunks begin, and a masked key adds exactly zero. So prefill and decode sum in one order.
#pragma once

#include "attention_tiles.h"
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
  int64_t product;  // For products in bfloat16, the cache must be in bfloat16.
  double scale;
  double soft_cap;  // A score s becomes soft_cap * tanh(s / soft_cap). It is 0 for no cap.
};

constexpr int kQueryBlock = 64;  // This many tokens share one pass over the keys.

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

// Attends for a block of one sequence's tokens, with all the query heads of one KV head. A row here is
// one query head of one token.
template <bool InPairs>
class BlockAttention {
 public:
  BlockAttention(const AttendArgs& a, const TokenSpan& span, int64_t kv_head)
      : a_(a), span_(span), kv_head_(kv_head), heads_per_kv_(a.heads / a.keys->heads),
        rows_(span_.rows * heads_per_kv_), key_words_(ceil_div(a.keys->width(), kPerWord)),
        padded_key_(round_up(key_words_, kGroup)), padded_value_(round_up(a.values->width(), kPerWord * kGroup)) {
    scores_ = scratch<kTaskScratch>(kKeyBlock * (kQueryRows + 2 * padded_key_ + padded_value_) +
                                    (rows_ + 1) * (padded_key_ + padded_value_));
    key_columns_ = scores_ + kKeyBlock * kQueryRows;
    spare_keys_ = key_columns_ + kKeyBlock * padded_key_;
    spare_values_ = spare_keys_ + kKeyBlock * padded_key_;
    queries_ = spare_values_ + kKeyBlock * padded_value_;
    weighted_ = queries_ + rows_ * padded_key_;
    zeros_ = weighted_ + rows_ * padded_value_;
    std::fill(weighted_, zeros_ + padded_key_ + padded_value_, 0.0f);
    thread_local std::vector<RunningSoftmax> softmaxes;
    softmaxes.assign(rows_, {});
    softmaxes_ = softmaxes.data();
    thread_local std::vector<const float*> key_dims;
    key_dims.resize(key_words_);
    for (int64_t d = 0; d < key_words_; ++d) key_dims[d] = key_columns_ + d * kKeyBlock;
    key_dims_ = key_dims.data();
  }

  void run() {
    for_rows([&](int64_t row, int64_t batch_row, int64_t head) { load_query(row, batch_row, head); });
    // Tokens that have left the window may have lost their pages.
    const int64_t first = first_visible(span_.first_position), end = span_.first_position + span_.rows;
    for (int64_t start = first / kKeyBlock * kKeyBlock; start < end; start += kKeyBlock) {
      add_keys(start, std::max<int64_t>(0, first - start), std::min<int64_t>(kKeyBlock, end - start));
    }
    for_rows([&](int64_t row, int64_t batch_row, int64_t head) { store_result(row, batch_row, head); });
  }

 private:
  static constexpr int kPerWord = InPairs ? 2 : 1;

  int64_t first_visible(int64_t position) const {
    return a_.window ? std::max<int64_t>(0, position + 1 - a_.window) : 0;
  }

  // Calls f(row, the token's row in the batch, query head).
  template <class F>
  ALWAYS_INLINE void for_rows(F f) const {
    for (int64_t token = 0, row = 0; token < span_.rows; ++token) {
      for (int64_t i = 0; i < heads_per_kv_; ++i) f(row++, span_.first_row + token, kv_head_ * heads_per_kv_ + i);
    }
  }

  ALWAYS_INLINE void load_query(int64_t row, int64_t batch_row, int64_t head) const {
    const int64_t width = a_.keys->width();
    const float* const from = a_.query + batch_row * a_.row_stride + head * width;
    float* const to = queries_ + row * padded_key_;
    if constexpr (InPairs) {
      for (int64_t d = 0; d < width; d += 2 * kLanes) store(to + d / 2, load_pairs(from + d, width - d));
    } else {
      if (a_.product == kInFloat32) std::copy_n(from, width, to);
      else round_row<BFloat16>(from, width, to);
    }
  }

  ALWAYS_INLINE void store_result(int64_t row, int64_t batch_row, int64_t head) const {
    const int64_t width = a_.values->width();
    const float* const from = weighted_ + row * padded_value_;
    float* const to = a_.out + (batch_row * a_.heads + head) * width;
    float total = sum_of_group(reinterpret_cast<const float*>(softmaxes_[row].totals));
    if (a_.sinks) total += exp(splat(a_.sinks[head] - softmaxes_[row].peak))[0];
    for (int64_t d = 0; d < width; d += kLanes) store_first(to + d, load(from + d) / total, width - d);
  }

  // Takes the rows through the `count` keys from `start`, of which the first `expired` are gone.
  void add_keys(int64_t start, int64_t expired, int64_t count) const {
    const auto read = [&](const CacheView& cache, float* spare, const float* (&rows)[kKeyBlock]) {
      std::fill_n(rows, kKeyBlock, zeros_);
      (InPairs ? read_narrow_rows : read_rows)(cache, a_.pages + span_.first_page, kv_head_, start + expired,
                                               count - expired, spare, rows + expired);
    };
    const float *key_rows[kKeyBlock], *value_rows[kKeyBlock];
    read(*a_.keys, spare_keys_, key_rows);
    read(*a_.values, spare_values_, value_rows);
    fetch_rows(key_rows, count, padded_key_);
    fetch_rows(value_rows, count, padded_value_ / kPerWord);
    // The columns past `count` keep whatever they had, and the mask discards their scores.
    transpose_keys<InPairs>(key_rows, count, padded_key_, key_columns_);
    // Narrow rows fill only the first half of their spare room.
    if constexpr (InPairs) pair_values(value_rows, count, padded_value_, spare_values_ + kKeyBlock * padded_value_ / 2);

    const float scale = a_.soft_cap ? a_.soft_cap : a_.scale;
    const bool rounds = a_.product != kInFloat32;
    const int64_t width = padded_value_, heads_per_kv = heads_per_kv_;
    float* const scores = scores_;
    int64_t position = std::max(start, span_.first_position), heads_done = 0;
    for (int64_t row = (position - span_.first_position) * heads_per_kv; row < rows_; row += kQueryRows) {
      const int tile_rows = std::min<int64_t>(kQueryRows, rows_ - row);
      float* const weighted = weighted_ + row * width;
      multiply_rows<InPairs, false>(tile_rows, queries_ + row * padded_key_, padded_key_, key_dims_, key_words_, scores,
                                    kKeyBlock);
      if (a_.soft_cap) squash(scores, tile_rows * kKeyBlock, a_.scale / a_.soft_cap);
      int64_t num_visible = 0;
      for (int r = 0; r < tile_rows; ++r) {
        num_visible = position + 1 - start;
        softmaxes_[row + r].template update<InPairs>(scores + r * kKeyBlock, first_visible(position) - start,
                                                     num_visible, scale, rounds, weighted + r * width, width);
        if (++heads_done == heads_per_kv) heads_done = 0, ++position;
      }
      const int64_t depth = ceil_div(std::min(count, num_visible), kPerWord);
      multiply_rows<InPairs, true>(tile_rows, scores, kKeyBlock, value_rows, depth, weighted, width);
    }
  }

  const AttendArgs& a_;
  const TokenSpan span_;
  const int64_t kv_head_, heads_per_kv_, rows_, key_words_, padded_key_, padded_value_;
  float *scores_, *key_columns_, *spare_keys_, *spare_values_, *queries_, *weighted_, *zeros_;
  RunningSoftmax* softmaxes_;
  const float* const* key_dims_;
};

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
    if (a.product == kInBFloat16Pairs) BlockAttention<kHasPairs>(a, blocks[task / kv_heads], task % kv_heads).run();
    else BlockAttention<false>(a, blocks[task / kv_heads], task % kv_heads).run();
  });
}

}  // namespace
