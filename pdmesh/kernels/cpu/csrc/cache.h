// Reads and writes one layer's K or V pages through strides, so no layout is named here.
#pragma once

#include <algorithm>

#include "simd.h"

namespace {

// One layer's K or V pages, in the logical view of kv/layouts.py. Strides count elements.
struct CacheView {
  void* data;
  int64_t dtype;
  int64_t pages, token_blocks, block_tokens, heads, dim_blocks, block_dims;
  int64_t page_stride, token_block_stride, token_stride, head_stride, dim_block_stride, dim_stride;

  int64_t page_size() const { return token_blocks * block_tokens; }
  int64_t width() const { return dim_blocks * block_dims; }
  bool rows_are_contiguous() const { return dim_blocks == 1 && dim_stride == 1; }

  // Calls f(i, offset) for each i below count, where offset is that of head 0 of token first + i.
  template <class F>
  ALWAYS_INLINE void for_tokens(const int64_t* page_table, int64_t first, int64_t count, F f) const {
    int64_t page = first / page_size(), block = first % page_size() / block_tokens;
    int64_t token = first % block_tokens;
    const int64_t stride = token_stride;
    for (int64_t i = 0; i < count; token = 0) {
      int64_t at = page_table[page] * page_stride + block * token_block_stride + token * stride;
      for (const int64_t end = std::min(count, i + block_tokens - token); i < end; ++i, at += stride) f(i, at);
      if (++block == token_blocks) block = 0, ++page;
    }
  }

  // Calls f(d, offset) for each element of one head of one token.
  template <class F>
  ALWAYS_INLINE void for_dims(F f) const {
    for (int64_t block = 0, d = 0; block < dim_blocks; ++block) {
      for (int64_t i = 0; i < block_dims; ++i) f(d++, block * dim_block_stride + i * dim_stride);
    }
  }
};

// Consecutive tokens of one sequence within a batch.
struct TokenSpan {
  int64_t first_row, rows, first_position;
  int64_t first_page;  // The sequence's page table starts at this index of the batch's pages.
};

struct WriteCacheArgs {
  const void* x;  // [rows][heads][width] in the cache's type, rows row_stride apart
  const CacheView* cache;
  const TokenSpan* spans;
  const int64_t* pages;
  int64_t row_stride, num_spans;
};

inline void write_cache(const WriteCacheArgs& a) {
  const CacheView cache = *a.cache;
  with_dtype<true>(cache.dtype, [&](auto* element) {
    using T = std::remove_pointer_t<decltype(element)>;
    for (const TokenSpan* span = a.spans; span < a.spans + a.num_spans; ++span) {
      cache.for_tokens(a.pages + span->first_page, span->first_position, span->rows, [&](int64_t i, int64_t at) {
        const T* from = static_cast<const T*>(a.x) + (span->first_row + i) * a.row_stride;
        for (int64_t head = 0; head < cache.heads; ++head, from += cache.width()) {
          T* to = static_cast<T*>(cache.data) + at + head * cache.head_stride;
          if (cache.rows_are_contiguous()) std::memcpy(to, from, sizeof(T) * cache.width());
          else cache.for_dims([&](int64_t d, int64_t offset) { to[offset] = from[d]; });
        }
      });
    }
  });
}

// Points rows[i] at one head of token first + i, as floats padded with zeros to a multiple of
// kGroup. The pointers go into the cache itself if it stores rows that way, and otherwise into `spare`.
inline void read_rows(const CacheView& cache, const int64_t* page_table, int64_t head, int64_t first,
                      int64_t count, float* spare, const float** rows) {
  const int64_t width = cache.width(), padded = round_up(width, kGroup);
  const bool whole_vectors = cache.rows_are_contiguous() && width == padded;
  with_dtype<true>(cache.dtype, [&](auto* element) {
    using T = std::remove_pointer_t<decltype(element)>;
    const T* const base = static_cast<const T*>(cache.data) + head * cache.head_stride;
    cache.for_tokens(page_table, first, count, [&](int64_t i, int64_t at) {
      const T* from = base + at;
      float* const to = spare + i * padded;
      if constexpr (std::is_same_v<T, float>) {
        if (whole_vectors) {
          rows[i] = from;
          return;
        }
      }
      if (!whole_vectors) {
        // Gather into the end of the row, from where widening never overtakes its input.
        char* const gathered = reinterpret_cast<char*>(to + padded) - sizeof(T) * padded;
        std::memset(gathered + sizeof(T) * width, 0, sizeof(T) * (padded - width));
        cache.for_dims([&](int64_t d, int64_t offset) {
          std::memcpy(gathered + sizeof(T) * d, from + offset, sizeof(T));
        });
        from = reinterpret_cast<const T*>(gathered);
      }
      for (int64_t d = 0; d < padded; d += kLanes) store(to + d, load(from + d));
      rows[i] = to;
    });
  });
}

// Does the same for a bfloat16 cache, without widening: each row is padded to a multiple of 2 * kGroup numbers.
inline void read_narrow_rows(const CacheView& cache, const int64_t* page_table, int64_t head, int64_t first,
                             int64_t count, float* spare, const float** rows) {
  const int64_t width = cache.width(), padded = round_up(width, 2 * kGroup);
  const bool whole_vectors = cache.rows_are_contiguous() && width == padded;
  const BFloat16* const base = static_cast<const BFloat16*>(cache.data) + head * cache.head_stride;
  cache.for_tokens(page_table, first, count, [&](int64_t i, int64_t at) {
    rows[i] = whole_vectors ? reinterpret_cast<const float*>(base + at) : spare + i * padded / 2;
    if (whole_vectors) return;
    char* const to = reinterpret_cast<char*>(spare + i * padded / 2);
    std::memset(to + 2 * width, 0, 2 * (padded - width));
    cache.for_dims([&](int64_t d, int64_t offset) { std::memcpy(to + 2 * d, base + at + offset, 2); });
  });
}

}  // namespace
