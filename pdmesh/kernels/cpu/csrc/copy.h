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

namespace copying {

constexpr int64_t kStepTokens = 16, kVectorBytes = 16;

inline std::vector<int64_t> token_offsets(const Slab& slab, int64_t count) {
  std::vector<int64_t> offsets(count);
  slab.view->for_tokens(slab.pages, slab.first_token, count, [&](int64_t i, int64_t at) { offsets[i] = at; });
  return offsets;
}

// The hardware can't foresee the jump from one layer's item to the next one's.
ALWAYS_INLINE void prefetch_bytes(const void* next, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(static_cast<const char*>(next) + at, 0, 2);
}

// Copies bytes, and prefetches as many at `next`. Whole cache lines are written with streaming
// stores. A chunk is too large to stay in the CPU's cache anyway, and such a store doesn't read the line first.
ALWAYS_INLINE void copy_bytes(void* to, const void* from, int64_t bytes, const void* next) {
#if defined(__AVX2__)
  if ((reinterpret_cast<uintptr_t>(to) | bytes) % kLineBytes == 0) {
    for (int64_t line = 0; line < bytes; line += kLineBytes) {
      prefetch_bytes(static_cast<const char*>(next) + line, kLineBytes);
      for (int64_t at = line; at < line + kLineBytes; at += 32) {
        _mm256_stream_si256(reinterpret_cast<__m256i*>(static_cast<char*>(to) + at),
                            load_as<__m256i>(static_cast<const char*>(from) + at));
      }
    }
    return;
  }
#endif
  prefetch_bytes(next, bytes);
  std::memcpy(to, from, bytes);
}

// Copies 16 bytes. Its store streams too, so it is fast only if the next calls fill the cache line.
ALWAYS_INLINE void copy_vector(void* to, const void* from) {
#if defined(__AVX2__)
  if (reinterpret_cast<uintptr_t>(to) % kVectorBytes == 0) {
    return _mm_stream_si128(static_cast<__m128i*>(to), load_as<__m128i>(from));
  }
#endif
  std::memcpy(to, from, kVectorBytes);
}

// Transposes a square of 16-byte rows. It reads row i at from(i), and gives it to store(i, row).
template <class T, class From, class Store>
ALWAYS_INLINE void transpose_square(From from, Store store) {
  constexpr int kSide = kVectorBytes / sizeof(T);
  using Element = std::conditional_t<kSide == 4, uint32_t, std::conditional_t<kSide == 8, uint16_t, uint8_t>>;
  typedef Element Row __attribute__((vector_size(kVectorBytes)));
  Row rows[kSide];
  UNROLL for (int i = 0; i < kSide; ++i) rows[i] = load_as<Row>(from(i));
  transpose(rows);
  UNROLL for (int i = 0; i < kSide; ++i) store(i, &rows[i]);
}

// Makes one copy in steps. A step is a few tokens of one layer: so few that its source stays in the
// CPU's cache in any layout. So it is read in any order, and written in the destination's order.
template <class T>
class TokenCopier {
 public:
  TokenCopier(const Copy& copy, int64_t layers, int64_t tokens)
      : copy_(copy), from_(*copy.from.view), to_(*copy.to.view), layers_(layers), width_(from_.width()),
        row_heads_(from_.head_stride == width_ && to_.head_stride == width_ ? from_.heads : 1),
        from_offsets_(token_offsets(copy.from, tokens)), to_offsets_(token_offsets(copy.to, tokens)),
        from_dims_(width_), square_rows_(has_rows() ? 0 : kVector * width_) {
    from_.for_dims([&](int64_t d, int64_t offset) { from_dims_[d] = offset; });
  }

  // Whether a head of a token is contiguous on both sides.
  bool has_rows() const { return from_.rows_are_contiguous() && to_.rows_are_contiguous(); }

  ALWAYS_INLINE void start_step(int64_t first, int64_t end, int64_t layer) {
    const int64_t layer_stride = copy_.from.layer_stride;
    source_ = static_cast<const T*>(from_.data) + layer * layer_stride;
    target_ = static_cast<T*>(to_.data) + layer * copy_.to.layer_stride;
    if (layer + 1 < layers_) {
      ahead_ = layer_stride;
    } else {
      const bool is_last = end == static_cast<int64_t>(from_offsets_.size());
      ahead_ = is_last ? 0 : from_offsets_[end] - from_offsets_[first] - layer * layer_stride;
    }
  }

  // Copies one token of the step. It needs has_rows().
  ALWAYS_INLINE void copy_rows(int64_t i) const {
    const T* from = source_ + from_offsets_[i];
    T* to = target_ + to_offsets_[i];
    const int64_t heads = from_.heads, from_stride = from_.head_stride, to_stride = to_.head_stride;
    const int64_t row_heads = row_heads_, ahead = ahead_, bytes = sizeof(T) * width_ * row_heads;
    for (int64_t head = 0; head < heads; head += row_heads, from += from_stride, to += to_stride) {
      copy_bytes(to, from, bytes, from + ahead);
    }
  }

  // Copies all of the step's tokens.
  void copy_step(int64_t first, int64_t end) {
    if (has_rows()) {
      for (int64_t i = first; i < end; ++i) copy_rows(i);
    } else if (vector_stride(from_) && vector_stride(to_)) {
      copy_vectors(first, end);
    } else {
      for (int64_t i = first; i < end;) {
        if (i + kVector <= end && copy_square(i)) i += kVector;
        else copy_elements(i++);
      }
    }
  }

 private:
  static constexpr int64_t kVector = kVectorBytes / sizeof(T), kLineVectors = kLineBytes / kVectorBytes;

  // Returns the stride between a head's 16-byte vectors, or 0 if its elements don't form any.
  ALWAYS_INLINE int64_t vector_stride(const CacheView& v) const {
    if (v.dim_stride != 1 || width_ % kVector) return 0;
    return v.dim_blocks == 1 ? kVector : v.block_dims == kVector ? v.dim_block_stride : 0;
  }

  // Copies the step where a head consists of vectors, and one side keeps those apart.
  ALWAYS_INLINE void copy_vectors(int64_t first, int64_t end) const {
    const int64_t from_step = vector_stride(from_), to_step = vector_stride(to_), vectors = width_ / kVector;
    const int64_t* const from_at = from_offsets_.data();
    const int64_t* const to_at = to_offsets_.data();
    const bool from_rows = from_.rows_are_contiguous();
    for (int64_t head = 0; head < from_.heads; ++head) {
      const T* const from = source_ + head * from_.head_stride;
      T* const to = target_ + head * to_.head_stride;
      const T* const next = from + ahead_;
      const auto copy = [&](int64_t i, int64_t v) {
        if ((from_rows ? v : i) % kLineVectors == 0) prefetch_bytes(next + from_at[i] + v * from_step, 1);
        copy_vector(to + to_at[i] + v * to_step, from + from_at[i] + v * from_step);
      };
      if (to_.rows_are_contiguous()) {
        for (int64_t i = first; i < end; ++i) {
          for (int64_t v = 0; v < vectors; ++v) copy(i, v);
        }
      } else {
        for (int64_t v = 0; v < vectors; ++v) {
          for (int64_t i = first; i < end; ++i) copy(i, v);
        }
      }
    }
  }

  // Whether the kVector tokens from i on are interleaved, element by element.
  ALWAYS_INLINE static bool interleaved(const CacheView& v, const std::vector<int64_t>& at, int64_t i) {
    return v.block_tokens == kVector && v.token_stride == 1 && v.dim_stride == kVector && v.dim_blocks == 1 &&
           v.width() % kVector == 0 && at[i + kVector - 1] == at[i] + kVector - 1;
  }

  // Copies kVector tokens at once if either side has them interleaved, and returns whether it did.
  ALWAYS_INLINE bool copy_square(int64_t i) {
    const bool from_interleaved = interleaved(from_, from_offsets_, i);
    const bool to_interleaved = interleaved(to_, to_offsets_, i);
    if (!from_interleaved && !to_interleaved) return false;
    if (!from_interleaved && !from_.rows_are_contiguous()) return false;
    if (!to_interleaved && !to_.rows_are_contiguous()) return false;
    const int64_t width = width_, row_bytes = sizeof(T) * width;
    T* const rows = square_rows_.data();
    const T* sources[kVector];
    for (int64_t head = 0; head < from_.heads; ++head) {
      const T* const from = source_ + head * from_.head_stride;
      T* const to = target_ + head * to_.head_stride;
      T* const square = to + to_offsets_[i];
      UNROLL for (int j = 0; j < kVector; ++j) sources[j] = from + from_offsets_[i + j];
      if (from_interleaved && to_interleaved) {
        copy_bytes(square, sources[0], kVector * row_bytes, sources[0] + ahead_);
      } else if (to_interleaved) {
        for (const T* source : sources) prefetch_bytes(source + ahead_, row_bytes);
        for (int64_t d = 0; d < width; d += kVector) {
          transpose_square<T>([&](int j) { return sources[j] + d; },
                              [&](int j, const void* row) { copy_vector(square + (d + j) * kVector, row); });
        }
      } else {
        for (int64_t d = 0; d < width; d += kVector) {
          transpose_square<T>([&](int j) { return sources[0] + (d + j) * kVector; },
                              [&](int j, const void* row) { std::memcpy(rows + j * width + d, row, kVectorBytes); });
        }
        for (int j = 0; j < kVector; ++j) {
          copy_bytes(to + to_offsets_[i + j], rows + j * width, row_bytes, sources[0] + j * width + ahead_);
        }
      }
    }
    return true;
  }

  ALWAYS_INLINE void copy_elements(int64_t i) const {
    for (int64_t head = 0; head < from_.heads; ++head) {
      const T* from = source_ + from_offsets_[i] + head * from_.head_stride;
      T* to = target_ + to_offsets_[i] + head * to_.head_stride;
      prefetch_bytes(from + ahead_, sizeof(T) * width_);
      to_.for_dims([&](int64_t d, int64_t offset) { to[offset] = from[from_dims_[d]]; });
    }
  }

  const Copy copy_;
  const CacheView from_, to_;
  const int64_t layers_, width_;
  const int64_t row_heads_;  // This many heads of a token are adjacent on both sides.
  const std::vector<int64_t> from_offsets_, to_offsets_;
  std::vector<int64_t> from_dims_;
  std::vector<T> square_rows_;  // Transposed rows gather here, so that they are written as whole lines.
  const T* source_ = nullptr;   // This and target_ point at the step's layer.
  T* target_ = nullptr;
  int64_t ahead_ = 0;  // The next step's source, which is prefetched, is this many elements on.
};

}  // namespace copying

// The copies advance together, so those that share a page pass over its memory once. Copies of rows
// even advance token by token, since each may have only a few cache lines of a token.
inline void copy_tokens(const CopyTokensArgs& a) {
  with_dtype<true>(a.copies->from.view->dtype, [&](auto* element) {
    std::vector<copying::TokenCopier<std::remove_pointer_t<decltype(element)>>> copiers;
    copiers.reserve(a.count);
    for (int64_t i = 0; i < a.count; ++i) copiers.emplace_back(a.copies[i], a.layers, a.tokens);
    const bool all_rows = std::all_of(copiers.begin(), copiers.end(), [](const auto& c) { return c.has_rows(); });
    for (int64_t first = 0; first < a.tokens; first += copying::kStepTokens) {
      const int64_t end = std::min(a.tokens, first + copying::kStepTokens);
      for (int64_t layer = 0; layer < a.layers; ++layer) {
        for (auto& copier : copiers) copier.start_step(first, end, layer);
        if (all_rows) {
          for (int64_t i = first; i < end; ++i) {
            for (const auto& copier : copiers) copier.copy_rows(i);
          }
        } else {
          for (auto& copier : copiers) copier.copy_step(first, end);
        }
      }
    }
  });
#if defined(__AVX2__)
  _mm_sfence();  // The streaming stores must be visible before a peer is told to read.
#endif
}

}  // namespace
