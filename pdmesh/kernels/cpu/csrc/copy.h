// Copies tokens between two paged views of one element type, for staging and scattering.
#pragma once

#include <vector>

#include "cache.h"

namespace {

// Consecutive tokens of some heads, in every layer of a cache group's K or V.
struct Slab {
  const CacheView* view;  // This is the first layer's view.
  const int64_t* pages;
  int64_t layer_stride, first_token;
};

struct Copy {
  Slab from, to;
};

struct CopyTokensArgs {
  const Copy* copies;
  int64_t count, layers, tokens;
};

constexpr int64_t kStepTokens = 16;

inline std::vector<int64_t> token_offsets(const Slab& slab, int64_t count) {
  std::vector<int64_t> offsets(count);
  slab.view->for_tokens(slab.pages, slab.first_token, count, [&](int64_t i, int64_t at) { offsets[i] = at; });
  return offsets;
}

// Whole cache lines are written with streaming stores. A chunk is too large to stay in the CPU's
// cache anyway, and such a store doesn't read the line first.
ALWAYS_INLINE void copy_bytes(void* to, const void* from, int64_t bytes) {
#if defined(__AVX2__)
  if ((reinterpret_cast<uintptr_t>(to) | bytes) % 64 == 0) {
    for (int64_t i = 0; i < bytes / 32; ++i) {
      _mm256_stream_si256(static_cast<__m256i*>(to) + i, load_as<__m256i>(static_cast<const char*>(from) + 32 * i));
    }
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

// Transposes a square of 16-byte rows.
template <class T, class From, class To>
ALWAYS_INLINE void transpose_square(From from, To to) {
  constexpr int kSide = 16 / sizeof(T);
  using Element = std::conditional_t<kSide == 4, uint32_t, std::conditional_t<kSide == 8, uint16_t, uint8_t>>;
  typedef Element Row __attribute__((vector_size(16)));
  Row rows[kSide];
  UNROLL for (int i = 0; i < kSide; ++i) rows[i] = load_as<Row>(from(i));
  transpose(rows);
  UNROLL for (int i = 0; i < kSide; ++i) std::memcpy(to(i), &rows[i], 16);
}

template <class T>
class TokenCopier {
 public:
  TokenCopier(const Copy& copy, int64_t layers, int64_t tokens)
      : copy_(copy), from_(*copy.from.view), to_(*copy.to.view), layers_(layers), width_(from_.width()),
        from_offsets_(token_offsets(copy.from, tokens)), to_offsets_(token_offsets(copy.to, tokens)),
        from_dims_(width_) {
    from_.for_dims([&](int64_t d, int64_t offset) { from_dims_[d] = offset; });
  }

  // Copies a few tokens of one layer: so few that they stay in the CPU's cache in any layout.
  void step(int64_t first, int64_t end, int64_t layer) {
    const T* from = static_cast<const T*>(from_.data) + layer * copy_.from.layer_stride;
    T* to = static_cast<T*>(to_.data) + layer * copy_.to.layer_stride;
    from_ahead_ = distance_to_next_step(copy_.from, from_offsets_, first, end, layer);
    to_ahead_ = distance_to_next_step(copy_.to, to_offsets_, first, end, layer);
    if (is_one_run(from_, from_offsets_, first, end) && is_one_run(to_, to_offsets_, first, end)) {
      const int64_t bytes = sizeof(T) * (end - first) * from_.heads * width_;
      prefetch(from + from_offsets_[first] + from_ahead_, std::min<int64_t>(bytes, 2048));
      return copy_bytes(to + to_offsets_[first], from + from_offsets_[first], bytes);
    }
    for (int64_t i = first; i < end;) {
      if (i + kVector <= end && copy_square(from, to, i)) i += kVector;
      else copy_token(from, to, i++);
    }
  }

 private:
  static constexpr int64_t kVector = 16 / sizeof(T);

  // Returns the elements from this step's tokens to the next step's, which are prefetched.
  ALWAYS_INLINE int64_t distance_to_next_step(const Slab& slab, const std::vector<int64_t>& at, int64_t first,
                                              int64_t end, int64_t layer) const {
    if (layer + 1 < layers_) return slab.layer_stride;
    return end < static_cast<int64_t>(at.size()) ? at[end] - at[first] - layer * slab.layer_stride : 0;
  }

  // Whether these tokens lie one after another, as [token, head, dim].
  ALWAYS_INLINE bool is_one_run(const CacheView& v, const std::vector<int64_t>& at, int64_t first, int64_t end) const {
    if (!v.rows_are_contiguous() || v.head_stride != width_) return false;
    for (int64_t i = first + 1; i < end; ++i) {
      if (at[i] - at[i - 1] != v.heads * width_) return false;
    }
    return true;
  }

  // Returns the stride between a head's 16-byte vectors, or 0 if its elements don't form any.
  ALWAYS_INLINE int64_t vector_stride(const CacheView& v) const {
    if (v.dim_stride != 1 || width_ % kVector) return 0;
    return v.dim_blocks == 1 ? kVector : v.block_dims == kVector ? v.dim_block_stride : 0;
  }

  // Whether the kVector tokens from i on are interleaved, element by element.
  ALWAYS_INLINE static bool interleaved(const CacheView& v, const std::vector<int64_t>& at, int64_t i) {
    return v.block_tokens == kVector && v.token_stride == 1 && v.dim_stride == kVector && v.dim_blocks == 1 &&
           v.width() % kVector == 0 && at[i + kVector - 1] == at[i] + kVector - 1;
  }

  // Copies kVector tokens at once if either side has them interleaved, and returns whether it did.
  ALWAYS_INLINE bool copy_square(const T* from, T* to, int64_t i) const {
    const bool from_interleaved = interleaved(from_, from_offsets_, i);
    const bool to_interleaved = interleaved(to_, to_offsets_, i);
    if (!from_interleaved && !to_interleaved) return false;
    if (!from_interleaved && !from_.rows_are_contiguous()) return false;
    if (!to_interleaved && !to_.rows_are_contiguous()) return false;
    const bool transposes = from_interleaved != to_interleaved;
    const T* sources[kVector];
    T* targets[kVector];
    for (int64_t head = 0; head < from_.heads; ++head, from += from_.head_stride, to += to_.head_stride) {
      UNROLL for (int j = 0; j < kVector; ++j) {
        sources[j] = from + from_offsets_[i + j];
        targets[j] = to + to_offsets_[i + j];
        prefetch((from_interleaved ? sources[0] + j * width_ : sources[j]) + from_ahead_, sizeof(T) * width_);
        if (transposes) {
          prefetch((to_interleaved ? targets[0] + j * width_ : targets[j]) + to_ahead_, sizeof(T) * width_);
        }
      }
      if (!transposes) copy_bytes(targets[0], sources[0], 16 * width_);
      for (int64_t d = 0; transposes && d < width_; d += kVector) {
        if (from_interleaved) {
          transpose_square<T>([&](int j) { return sources[0] + (d + j) * kVector; },
                              [&](int j) { return targets[j] + d; });
        } else {
          transpose_square<T>([&](int j) { return sources[j] + d; },
                              [&](int j) { return targets[0] + (d + j) * kVector; });
        }
      }
    }
    return true;
  }

  // The hardware can't foresee the jump from one layer's item to the next one's.
  ALWAYS_INLINE static void prefetch(const T* next, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(next) + at, 0, 2);
    }
  }

  ALWAYS_INLINE void copy_token(const T* from, T* to, int64_t i) const {
    const bool rows = from_.rows_are_contiguous() && to_.rows_are_contiguous();
    const int64_t joined = rows && from_.head_stride == width_ && to_.head_stride == width_ ? from_.heads : 1;
    const int64_t from_step = vector_stride(from_), to_step = vector_stride(to_), bytes = sizeof(T) * width_ * joined;
    for (int64_t head = 0; head < from_.heads; head += joined) {
      const T* x = from + from_offsets_[i] + head * from_.head_stride;
      T* y = to + to_offsets_[i] + head * to_.head_stride;
      prefetch(x + from_ahead_, bytes);
      if (rows) {
        copy_bytes(y, x, bytes);
      } else if (from_step && to_step) {
        for (int64_t v = 0; v < width_ / kVector; ++v) {
          if ((i + v) % 4 == 0) prefetch(y + v * to_step + to_ahead_, 16);  // A cache line holds four vectors.
          std::memcpy(y + v * to_step, x + v * from_step, 16);
        }
      } else {
        to_.for_dims([&](int64_t d, int64_t offset) { y[offset] = x[from_dims_[d]]; });
      }
    }
  }

  const Copy copy_;
  const CacheView from_, to_;
  const int64_t layers_, width_;
  int64_t from_ahead_ = 0, to_ahead_ = 0;
  const std::vector<int64_t> from_offsets_, to_offsets_;
  std::vector<int64_t> from_dims_;
};

// The copies advance together, so those that share a page pass over its memory once.
inline void copy_tokens(const CopyTokensArgs& a) {
  with_dtype<true>(a.copies->from.view->dtype, [&](auto* element) {
    std::vector<TokenCopier<std::remove_pointer_t<decltype(element)>>> copiers;
    copiers.reserve(a.count);
    for (int64_t i = 0; i < a.count; ++i) copiers.emplace_back(a.copies[i], a.layers, a.tokens);
    for (int64_t first = 0; first < a.tokens; first += kStepTokens) {
      for (int64_t layer = 0; layer < a.layers; ++layer) {
        for (auto& copier : copiers) copier.step(first, std::min(a.tokens, first + kStepTokens), layer);
      }
    }
  });
#if defined(__AVX2__)
  _mm_sfence();  // The streaming stores must be visible before a peer is told to read.
#endif
}

}  // namespace
