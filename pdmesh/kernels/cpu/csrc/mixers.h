// The mixers of stack.h. Each follows its class in pdmesh/layers/, operation for operation, and has
// the fields of its description in kernels/fusion.py.
#pragma once

#include "attention.h"
#include "linear.h"
#include "recurrent.h"
#include "rowwise.h"

namespace {

struct Batch {
  const TokenSpan* spans;
  const int64_t* const* pages;  // It points to the batch's page tables in each pool.
  const Segment* segments;
  int64_t rows, num_spans, num_segments;

  // Calls f(row, position) for each row.
  template <class F>
  void for_rows(F f) const {
    for (const TokenSpan* span = spans; span < spans + num_spans; ++span) {
      for (int64_t i = 0; i < span->rows; ++i) f(span->first_row + i, span->first_position + i);
    }
  }
};

struct Norm {
  const float* weight;  // It is null if the layer has no such norm.
  int64_t width;
  double epsilon;

  void operator()(const float* x, int64_t rows, float* out) const { rms_norm({x, weight, out, rows, width, epsilon}); }
};

// Linear layers that take one input, and whose outputs lie side by side.
struct Projection {
  const Weights* const* parts;
  int64_t num_parts, columns;

  void operator()(const float* x, int64_t rows, float* out) const {
    for (int64_t i = 0; i < num_parts; out += parts[i++]->columns) linear({parts[i], x, nullptr, out, rows, columns});
  }
};

struct Rope {
  const float* cos_sin;  // [position][rotated]
  int64_t rotated;

  void operator()(float* x, int64_t position, int64_t heads, int64_t width) const {
    rotate({x, cos_sin + position * rotated, 1, 0, heads, width, rotated});
  }
};

// One layer's K and V, which must be float32 or bfloat16.
struct PagedCache {
  const CacheView *keys, *values;
  int64_t window, pool, product;

  void write(const Batch& batch, const CacheView* cache, const float* x, int64_t stride) const {
    const int64_t width = cache->heads * cache->width();
    const int64_t* const pages = batch.pages[pool];
    if (cache->dtype == kFloat32) return write_cache({x, cache, batch.spans, pages, stride, batch.num_spans});
    BFloat16* const narrowed = reinterpret_cast<BFloat16*>(scratch<kInputScratch>(ceil_div(batch.rows * width, 2)));
    for (int64_t row = 0; row < batch.rows; ++row) round_row<BFloat16>(x + row * stride, width, narrowed + row * width);
    write_cache({narrowed, cache, batch.spans, pages, width, batch.num_spans});
  }

  AttendArgs attention(const Batch& batch, const float* queries, int64_t stride, int64_t heads, double scale,
                       const float* sinks, int64_t num_threads, float* out) const {
    return {queries, out, keys, values, batch.spans, batch.pages[pool], sinks,
            stride, heads, batch.num_spans, window, num_threads, product, scale, 0};
  }
};

inline void copy_rows(const float* from, int64_t from_stride, int64_t rows, int64_t width, float* to) {
  for (int64_t row = 0; row < rows; ++row) std::copy_n(from + row * from_stride, width, to + row * width);
}

inline void multiply_by_sigmoid(float* x, const float* gate, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store_first(x + i, load_first(x + i, count - i) * sigmoid(load_first(gate + i, count - i)), count - i);
  }
}

struct AttentionMixer {
  Projection qkv;
  const Weights* output;
  Norm query_norm, key_norm;
  Rope rope;
  PagedCache cache;
  const float* sinks;
  int64_t heads, has_output_gate;
  double scale, value_scale, output_scale;
};

inline void mix(const AttentionMixer& m, const Batch& batch, const float* normed, float* x) {
  const int64_t rows = batch.rows, stride = m.qkv.columns, heads = m.heads, kv_heads = m.cache.keys->heads;
  const int64_t key_width = m.cache.keys->width(), value_width = m.cache.values->width();
  const int64_t query_width = m.has_output_gate ? key_width + value_width : key_width;  // A gate follows its query.
  const Temporary qkv(rows * stride), attended(rows * heads * value_width);
  const Temporary ungated(m.has_output_gate ? rows * heads * key_width : 0);
  m.qkv(normed, rows, qkv);
  float* const queries = m.has_output_gate ? ungated : qkv;
  const int64_t query_stride = m.has_output_gate ? heads * key_width : stride;
  float* const keys = qkv + heads * query_width;
  float* const values = keys + kv_heads * key_width;
  batch.for_rows([&](int64_t row, int64_t position) {
    float* const q = queries + row * query_stride;
    float* const k = keys + row * stride;
    if (m.has_output_gate) copy_rows(qkv + row * stride, query_width, heads, key_width, q);
    if (m.query_norm.weight) {
      m.query_norm(q, heads, q);
      m.key_norm(k, kv_heads, k);
    }
    m.rope(q, position, heads, key_width);
    m.rope(k, position, kv_heads, key_width);
    for (int64_t i = 0; m.value_scale != 1 && i < kv_heads * value_width; ++i) {
      values[row * stride + i] *= static_cast<float>(m.value_scale);
    }
  });
  m.cache.write(batch, m.cache.keys, keys, stride);
  m.cache.write(batch, m.cache.values, values, stride);
  attend(m.cache.attention(batch, queries, query_stride, heads, m.scale, m.sinks, m.output->num_threads, attended));
  for (int64_t i = 0; m.has_output_gate && i < rows * heads; ++i) {
    const float* const gate = qkv + i / heads * stride + i % heads * query_width + key_width;
    multiply_by_sigmoid(attended + i * value_width, gate, value_width);
  }
  const int64_t hidden = m.output->columns;
  if (m.output_scale == 1) return linear({m.output, attended, x, x, rows, hidden});
  const Temporary out(rows * hidden);
  linear({m.output, attended, nullptr, out, rows, hidden});
  const float output_scale = m.output_scale;
  for (int64_t i = 0; i < rows * hidden; ++i) x[i] += out[i] * output_scale;
}

struct LatentMixer {
  Projection query_down;  // It has no parts if queries come from the hidden state in one step.
  Norm query_norm;
  Projection query_up, kv_down;
  Norm latent_norm;
  const Weights *const *into_latent, *const *out_of_latent;  // Each has a layer for every head.
  const Weights* output;
  Rope rope;
  PagedCache cache;
  int64_t heads, is_interleaved;
  double scale;

  // Writes a rotated copy. The kernels pair the two halves, so neighbours are parted.
  void with_rope(const float* from, int64_t position, float* to) const {
    const int64_t half = rope.rotated / 2;
    for (int64_t i = 0; i < rope.rotated; ++i) to[is_interleaved ? i / 2 + i % 2 * half : i] = from[i];
    rope(to, position, 1, rope.rotated);
  }
};

// Applies each head's own layer, from [row][head][from_width] to the start of [row][head][to_width].
inline void project_heads(const Weights* const* layers, int64_t rows, int64_t heads, const float* from,
                          int64_t from_width, float* to, int64_t to_width) {
  const Temporary inputs(rows * layers[0]->depth);
  for (int64_t head = 0; head < heads; ++head) {
    copy_rows(from + head * from_width, heads * from_width, rows, layers[head]->depth, inputs);
    linear({layers[head], inputs, nullptr, to + head * to_width, rows, heads * to_width});
  }
}

inline void mix(const LatentMixer& m, const Batch& batch, const float* normed, float* x) {
  const int64_t rows = batch.rows, heads = m.heads, rank = m.latent_norm.width, cached = rank + m.rope.rotated;
  const int64_t query_width = m.query_up.columns / heads, value_width = m.output->depth / heads;
  const Temporary projected(rows * cached), latents(rows * cached), low_rank(rows * m.query_down.columns);
  const Temporary raw_queries(rows * heads * query_width), queries(rows * heads * cached);
  m.kv_down(normed, rows, projected);
  if (m.query_down.num_parts) {
    m.query_down(normed, rows, low_rank);
    m.query_norm(low_rank, rows, low_rank);
  }
  m.query_up(m.query_down.num_parts ? low_rank : normed, rows, raw_queries);
  project_heads(m.into_latent, rows, heads, raw_queries, query_width, queries, cached);
  batch.for_rows([&](int64_t row, int64_t position) {
    m.latent_norm(projected + row * cached, 1, latents + row * cached);
    m.with_rope(projected + row * cached + rank, position, latents + row * cached + rank);
    for (int64_t i = row * heads; i < (row + 1) * heads; ++i) {
      m.with_rope(raw_queries + (i + 1) * query_width - m.rope.rotated, position, queries + i * cached + rank);
    }
  });
  m.cache.write(batch, m.cache.keys, latents, cached);
  const Temporary attended(rows * heads * rank), values(rows * heads * value_width);
  attend(m.cache.attention(batch, queries, heads * cached, heads, m.scale, nullptr, m.output->num_threads, attended));
  project_heads(m.out_of_latent, rows, heads, attended, rank, values, value_width);
  linear({m.output, values, x, x, rows, m.output->columns});
}

struct Convolution {
  const float* weight;  // [taps][heads][width]
  const CacheView* state;
  int64_t taps, width;

  int64_t channels() const { return state->heads * width; }
};

struct DeltaMixer {
  Projection input;  // It gives Q, K, V, the output's gate, the strengths and the time steps.
  const Weights* output;
  Convolution convolutions[3];
  Norm query_norm, key_norm, output_norm;
  const CacheView* state;
  const float *rates, *step_bias;
};

inline void mix(const DeltaMixer& m, const Batch& batch, const float* normed, float* x) {
  const auto& [of_queries, of_keys, of_values] = m.convolutions;
  const int64_t rows = batch.rows, stride = m.input.columns, num_threads = m.output->num_threads;
  const int64_t heads = m.state->heads, key_heads = of_keys.state->heads, width = of_values.channels();
  const Temporary projected(rows * stride), steps(rows * heads), strengths(rows * heads), out(rows * width);
  const Temporary queries(rows * of_keys.channels()), keys(rows * of_keys.channels()), values(rows * width);
  m.input(normed, rows, projected);
  const float* inputs = projected;
  float* const convolved[] = {queries, keys, values};
  for (int i = 0; i < 3; inputs += m.convolutions[i++].channels()) {
    const Convolution& c = m.convolutions[i];
    convolve({inputs, c.weight, convolved[i], c.state, batch.segments, batch.num_segments, stride, c.width, c.taps,
              num_threads});
  }
  m.query_norm(queries, rows * key_heads, queries);
  m.key_norm(keys, rows * key_heads, keys);
  const float* const gates = inputs;
  for (int64_t row = 0; row < rows; ++row) {
    const float* const own = gates + row * stride + width;
    sigmoids({own, strengths + row * heads, heads});
    for (int64_t head = 0; head < heads; ++head) steps[row * heads + head] = own[heads + head] + m.step_bias[head];
  }
  delta({queries, keys, values, steps, m.rates, strengths, out, m.state, batch.segments, batch.num_segments, key_heads,
         of_keys.width, of_values.width, num_threads});
  m.output_norm(out, rows * heads, out);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < width; ++i) out[row * width + i] *= gates[row * stride + i];
    multiply_by_sigmoid(out + row * width, gates + row * stride, width);
  }
  linear({m.output, out, x, x, rows, m.output->columns});
}

}  // namespace
