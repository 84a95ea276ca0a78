// The two recurrences of a gated delta net, one token after another.
//
// A state is rounded to its stored type after every token, so where a prompt is cut into chunks,
// or handed to another worker, changes no bit.
#pragma once

#include <cmath>

#include "cache.h"
#include "rounding.h"
#include "threads.h"

namespace {

// Rows that take a state from one slot to another. A negative source is a state of zeros, and a
// negative target discards the state. Segments run in order, since one may read what another wrote.
struct Segment {
  int64_t first_row, rows, source, target;
};

template <class T>
T* state_of(const CacheView& state, int64_t slot, int64_t head) {
  return static_cast<T*>(state.data) + slot * state.page_stride + head * state.head_stride;
}

struct ConvolveArgs {
  const float* x;          // [rows][heads][width], rows row_stride apart
  const float* weight;     // [taps][heads][width]
  float* out;              // [rows][heads][width]: silu of the convolution
  const CacheView* state;  // It holds each head's last taps - 1 inputs, oldest first.
  const Segment* segments;
  int64_t num_segments, row_stride, width, taps, num_threads;
};

// Every input is rounded to the state's type, T, whether or not it passes through a state.
template <class T>
void convolve_head(const ConvolveArgs& a, int64_t head) {
  const int64_t width = a.width, channels = a.state->heads * width, kept = a.taps - 1;
  float* const before = scratch<kTaskScratch>(kept * width + kLanes);
  for (const Segment* s = a.segments; s < a.segments + a.num_segments; ++s) {
    for (int64_t i = 0; i < kept * width; i += kLanes) {
      const int64_t left = kept * width - i;
      store(before + i, s->source < 0 ? Vec{} : load_first(state_of<T>(*a.state, s->source, head) + i, left));
    }
    const auto input = [&](int64_t row) {
      return row < 0 ? before + (kept + row) * width : a.x + (s->first_row + row) * a.row_stride + head * width;
    };
    for (int64_t row = 0; row < s->rows; ++row) {
      for (int64_t d = 0; d < width; d += kLanes) {
        Vec sum = {};
        for (int64_t tap = 0; tap < a.taps; ++tap) {
          const Vec weight = load_first(a.weight + tap * channels + head * width + d, width - d);
          sum = fma(weight, rounded<T>(load_first(input(row - kept + tap) + d, width - d)), sum);
        }
        store_first(a.out + (s->first_row + row) * channels + head * width + d, sum / (1.0f + exp(-sum)), width - d);
      }
    }
    for (int64_t i = 0; s->target >= 0 && i < kept; ++i) {
      round_row<T>(input(s->rows - kept + i), width, state_of<T>(*a.state, s->target, head) + i * width);
    }
  }
}

inline void convolve(const ConvolveArgs& a) {
  ThreadPool::instance().run(a.num_threads, a.state->heads, [&](int64_t head) {
    with_dtype(a.state->dtype, [&](auto* element) {
      convolve_head<std::remove_pointer_t<decltype(element)>>(a, head);
    });
  });
}

struct DeltaArgs {
  const float *queries, *keys;  // [rows][key heads][key width]
  const float* values;          // [rows][heads][value width]
  const float* steps;           // [rows][heads]: the state decays by e^(rate * softplus(step))
  const float* rates;           // [heads]
  const float* strengths;       // [rows][heads]: the share of the state's error that a token corrects
  float* out;                   // [rows][heads][value width]
  const CacheView* state;       // [key width][value width] for each head
  const Segment* segments;
  int64_t num_segments, key_heads, key_width, value_width, num_threads;
};

// A state's columns are independent, so a few at a time go through all the tokens while they are in L1.
template <class T, int Vectors>
void delta_columns(const DeltaArgs& a, const Segment& s, int64_t head, int64_t column, const float* decays) {
  const int64_t heads = a.state->heads, depth = a.key_width, width = a.value_width;
  const int64_t key_head = head / (heads / a.key_heads), left = width - column;
  Vec(*const state)[Vectors] = reinterpret_cast<Vec(*)[Vectors]>(scratch<kTaskScratch>(depth * Vectors * kLanes));
  for (int64_t i = 0; i < depth; ++i) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const int64_t at = i * width + column + v * kLanes;
      state[i][v] = s.source < 0 ? Vec{} : load_first(state_of<T>(*a.state, s.source, head) + at, left - v * kLanes);
    }
  }
  for (int64_t row = s.first_row; row < s.first_row + s.rows; ++row) {
    const int64_t key_at = (row * a.key_heads + key_head) * depth, at = (row * heads + head) * width + column;
    const Vec decay = splat(decays[row - s.first_row]);
    Vec correction[Vectors] = {}, out[Vectors] = {};
    for (int64_t i = 0; i < depth; ++i) {
      const Vec key = splat(a.keys[key_at + i]);
      UNROLL for (int v = 0; v < Vectors; ++v) correction[v] = fma(key, state[i][v], correction[v]);
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vec value = load_first(a.values + at + v * kLanes, left - v * kLanes);
      correction[v] = (value - correction[v] * decay) * a.strengths[row * heads + head];
    }
    for (int64_t i = 0; i < depth; ++i) {
      const Vec key = splat(a.keys[key_at + i]), query = splat(a.queries[key_at + i]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        state[i][v] = rounded<T>(fma(key, correction[v], state[i][v] * decay));
        out[v] = fma(query, state[i][v], out[v]);
      }
    }
    UNROLL for (int v = 0; v < Vectors; ++v) store_first(a.out + at + v * kLanes, out[v], left - v * kLanes);
  }
  for (int64_t i = 0; s.target >= 0 && i < depth; ++i) {
    T* const to = state_of<T>(*a.state, s.target, head) + i * width + column;
    UNROLL for (int v = 0; v < Vectors; ++v) store_rounded(to + v * kLanes, state[i][v], left - v * kLanes);
  }
}

inline void delta(const DeltaArgs& a) {
  constexpr int kWide = 4;
  ThreadPool::instance().run(a.num_threads, a.state->heads, [&](int64_t head) {
    for (const Segment* s = a.segments; s < a.segments + a.num_segments; ++s) {
      float* const decays = scratch<kInputScratch>(s->rows);
      for (int64_t row = 0; row < s->rows; ++row) {
        const double step = a.steps[(s->first_row + row) * a.state->heads + head];
        decays[row] = std::exp(a.rates[head] * (step > 20 ? step : std::log1p(std::exp(step))));
      }
      with_dtype(a.state->dtype, [&](auto* element) {
        using T = std::remove_pointer_t<decltype(element)>;
        int64_t column = 0;
        for (; column + kWide * kLanes <= a.value_width; column += kWide * kLanes) {
          delta_columns<T, kWide>(a, *s, head, column, decays);
        }
        for (; column < a.value_width; column += kLanes) delta_columns<T, 1>(a, *s, head, column, decays);
      });
    }
  });
}

}  // namespace
