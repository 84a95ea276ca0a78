// Runs consecutive dense layers in one call. The result has the same bits as separate kernel calls.
#pragma once

#include "attention.h"
#include "linear.h"
#include "rowwise.h"

namespace {

struct Norm {
  const float* weight;  // It is null if the layer has no such norm.
  double epsilon;
};

// The LinearArgs here lack a batch: project() fills in the rows, input, output and residual.
struct DenseLayer {
  Norm mixer_norm, query_norm, key_norm, mlp_norm;
  LinearArgs qkv, output, gate_and_up, down;
  const CacheView *keys, *values;  // They must be float32 or bfloat16.
  const float* cos_sin;            // [position][rotated]
  int64_t rotated, heads, window, pool;
  double scale;
};

struct StackArgs {
  float* x;  // [rows][hidden], changed in place
  const DenseLayer* layers;
  const TokenSpan* spans;
  const int64_t* const* pages;  // It points to the batch's page tables in each pool.
  int64_t rows, num_layers, num_spans;
};

inline void project(LinearArgs a, int64_t rows, const float* x, float* out, const float* residual = nullptr) {
  a.x = x;
  a.out = out;
  a.residual = residual;
  a.rows = rows;
  linear(a);
}

// Rounds to the nearest value, with ties to even.
inline BFloat16 to_bfloat16(float x) {
  const uint32_t bits = load_as<uint32_t>(&x);
  return {static_cast<uint16_t>(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

inline void store_rows(const StackArgs& a, const DenseLayer& layer, const CacheView* cache, const float* x) {
  WriteCacheArgs write{x, cache, a.spans, a.pages[layer.pool], layer.qkv.columns, a.num_spans};
  if (cache->dtype == kBFloat16) {
    const int64_t width = cache->heads * cache->width();
    BFloat16* const narrowed = reinterpret_cast<BFloat16*>(scratch(ceil_div(a.rows * width, 2)));
    for (int64_t row = 0; row < a.rows; ++row) {
      for (int64_t i = 0; i < width; ++i) narrowed[row * width + i] = to_bfloat16(x[row * write.row_stride + i]);
    }
    write.x = narrowed;
    write.row_stride = width;
  }
  write_cache(write);
}

// Normalises and rotates each row's Q and K, which are next to each other.
inline void apply_rope(const StackArgs& a, const DenseLayer& layer, float* qkv) {
  const int64_t width = layer.keys->width(), stride = layer.qkv.columns, kv_heads = layer.keys->heads;
  for (const TokenSpan* span = a.spans; span < a.spans + a.num_spans; ++span) {
    for (int64_t i = 0; i < span->rows; ++i) {
      float* const q = qkv + (span->first_row + i) * stride;
      float* const k = q + layer.heads * width;
      if (layer.query_norm.weight) {
        rms_norm({q, layer.query_norm.weight, q, layer.heads, width, layer.query_norm.epsilon});
        rms_norm({k, layer.key_norm.weight, k, kv_heads, width, layer.key_norm.epsilon});
      }
      const float* const angles = layer.cos_sin + (span->first_position + i) * layer.rotated;
      rotate({q, angles, 1, stride, layer.heads + kv_heads, width, layer.rotated});
    }
  }
}

inline void run_stack(const StackArgs& a) {
  for (const DenseLayer* layer = a.layers; layer < a.layers + a.num_layers; ++layer) {
    const int64_t hidden = layer->qkv.depth, rows = a.rows, width = layer->keys->width();
    float* const hidden_rows = scratch<2>(rows * std::max(hidden, layer->output.depth));
    float* const projected_rows = scratch<3>(rows * std::max(layer->qkv.columns, layer->down.depth));

    rms_norm({a.x, layer->mixer_norm.weight, hidden_rows, rows, hidden, layer->mixer_norm.epsilon});
    project(layer->qkv, rows, hidden_rows, projected_rows);
    apply_rope(a, *layer, projected_rows);
    store_rows(a, *layer, layer->keys, projected_rows + layer->heads * width);
    store_rows(a, *layer, layer->values, projected_rows + (layer->heads + layer->keys->heads) * width);
    attend({projected_rows, hidden_rows, layer->keys, layer->values, a.spans, a.pages[layer->pool], nullptr,
            layer->qkv.columns, layer->heads, a.num_spans, layer->window, layer->qkv.num_threads, layer->scale});
    project(layer->output, rows, hidden_rows, a.x, a.x);

    rms_norm({a.x, layer->mlp_norm.weight, hidden_rows, rows, hidden, layer->mlp_norm.epsilon});
    project(layer->gate_and_up, rows, hidden_rows, projected_rows);
    project(layer->down, rows, projected_rows, a.x, a.x);
  }
}

}  // namespace
