// out = x · weightᵀ. This file divides the work into tiles, and a product (see panels.h) computes each.
#pragma once

#include "float_product.h"
#include "integer_product.h"
#include "threads.h"

namespace {

constexpr int64_t kBlockBytes = 384 << 10;  // This much of x stays in L2 while the weights stream by.

// Runs one tile of rows over the strips from the tile's first up to `end`. A tile of few rows is bound by
// memory, and goes faster with several strips in flight.
template <class Product, int Rows>
void linear_strips(const LinearArgs& a, Tile tile, int64_t end, Prefetch& ahead) {
  constexpr int kMost = Product::kTileRows;
  constexpr int kWide = Rows * 2 * kStripsPerPanel <= kMost ? 2 * kStripsPerPanel : Rows * 2 <= kMost ? 2 : 1;
  const char* const first_panel = tile.panel;
  for (const int64_t first = tile.first_strip; tile.first_strip < end;) {
    tile.panel = first_panel + (tile.first_strip - first) / kStripsPerPanel * Product::panel_bytes(*a.weights);
    const bool is_wide = tile.first_strip + kWide <= end;
    if (is_wide) Product::template multiply<Rows, kWide>(a, tile, ahead);
    else Product::template multiply<Rows, 1>(a, tile, ahead);
    tile.first_strip += is_wide ? kWide : 1;
  }
}

template <class Product>
void linear_rows(const LinearArgs& a, int64_t first_row, int64_t rows) {
  const Weights& w = *a.weights;
  const int64_t row_size = Product::packed_row_size(w);
  const int64_t panels = ceil_div(w.columns, w.gated ? kGroup : kPanel), panels_per_task = Product::panels_per_task(w);
  const int64_t task_bytes = panels_per_task * Product::panel_bytes(w);
  const int64_t tiles = ceil_div(rows, Product::kTileRows);
  const auto tile_start = [&](int64_t tile) { return rows * tile / tiles; };  // Rows are spread evenly.
  float* const packed = scratch<kInputScratch>(rows * row_size);
  ThreadPool& pool = ThreadPool::instance();
  pool.run(w.num_threads, tiles, [&](int64_t tile) {
    const int64_t row = tile_start(tile);
    Product::pack_rows(w, a.x + (first_row + row) * w.depth, tile_start(tile + 1) - row, packed + row * row_size);
  });
  const int64_t threads = pool.width(w.num_threads);
  pool.run(w.num_threads, ceil_div(panels, panels_per_task), [&](int64_t task) {
    const int64_t first = task * panels_per_task, end = std::min(panels, first + panels_per_task);
    const char* const panel = Product::panel(w, first);
    Prefetch ahead(panel + threads * task_bytes, task_bytes, tiles);
    for (int64_t index = 0; index < tiles; ++index) {
      const int64_t row = tile_start(index);
      const Tile tile{panel, packed + row * row_size, first_row + row, first * kStripsPerPanel};
      with_constant<Product::kTileRows>(tile_start(index + 1) - row, [&](auto tile_rows) {
        linear_strips<Product, tile_rows()>(a, tile, end * kStripsPerPanel, ahead);
      });
    }
  });
}

template <class Product>
void linear_with(const LinearArgs& a) {
  const int64_t row_bytes = sizeof(float) * Product::packed_row_size(*a.weights);
  const int64_t blocks = ceil_div(a.rows, std::max<int64_t>(4 * Product::kTileRows, kBlockBytes / row_bytes));
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t row = a.rows * block / blocks;
    linear_rows<Product>(a, row, a.rows * (block + 1) / blocks - row);
  }
}

template <template <int> class QuadDot>
void linear_in_int8(const LinearArgs& a) {
  if (a.weights->dtype == kInt8) linear_with<IntegerProduct<8, QuadDot>>(a);
  else linear_with<IntegerProduct<4, QuadDot>>(a);
}

inline void linear(const LinearArgs& a) {
  const Weights& w = *a.weights;
  if constexpr (kHasQuadDot) {
    if (w.product == kInInt8Directly) return linear_in_int8<DirectQuadDot>(a);
  }
  if constexpr (kHasPairs) {
    if (w.product == kInBFloat16Pairs) return linear_with<FloatProduct<BFloat16Pair>>(a);
  }
  if (w.product == kInInt8) return linear_in_int8<WideningQuadDot>(a);
  if (w.dtype == kInt8) return linear_with<FloatProduct<int8_t>>(a);
  if (w.dtype == kInt4) return linear_with<FloatProduct<Int4Pair>>(a);
  with_dtype(is_widened_first(w.dtype) ? kFloat32 : w.dtype, [&](auto* element) {
    linear_with<FloatProduct<std::remove_pointer_t<decltype(element)>>>(a);
  });
}

}  // namespace
