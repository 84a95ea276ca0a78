// Lays a matrix out in the panels of panels.h, as a model loads.
#pragma once

#include "panels.h"
#include "threads.h"

namespace {

struct PackArgs {
  const void* matrix;  // [rows][depth], with these strides in elements
  const void* up;      // A gated layer has this second matrix, for each panel's high half. Otherwise it is null.
  void* panels;        // [panel][depth][kPanel], padded with zeros
  int64_t rows, depth, row_stride, depth_stride, element_bytes;
  int64_t interleaved;  // The two halves' columns alternate.
  int64_t makes_pairs;  // Each element is two bfloat16 numbers, which become a pair (see pairs.h).
  int64_t num_threads;
};

// Finds the row that becomes each of a panel's columns. A null row is padding.
template <class T>
void find_rows(const PackArgs& a, int64_t panel, const T* (&rows)[kPanel]) {
  for (int column = 0; column < kPanel; ++column) {
    const int half = a.interleaved ? column % 2 : column / kGroup;
    const int within = a.interleaved ? column / 2 : column % kGroup;
    const int64_t row = a.up ? panel * kGroup + within : panel * kPanel + half * kGroup + within;
    const T* const matrix = static_cast<const T*>(a.up && half ? a.up : a.matrix);
    rows[column] = row < a.rows ? matrix + row * a.row_stride : nullptr;
  }
}

template <class T>
void pack_panel(const PackArgs& a, int64_t panel) {
  typedef T TileRow __attribute__((vector_size(16)));
  constexpr int kTile = sizeof(TileRow) / sizeof(T);
  const T* rows[kPanel];
  find_rows(a, panel, rows);
  T* const out = static_cast<T*>(a.panels) + panel * a.depth * kPanel;
  int64_t k = 0;
  for (; a.depth_stride == 1 && k + kTile <= a.depth; k += kTile) {
    for (int column = 0; column < kPanel; column += kTile) {
      TileRow tile[kTile] = {};
      UNROLL for (int i = 0; i < kTile; ++i) {
        if (rows[column + i]) std::memcpy(&tile[i], rows[column + i] + k, sizeof(TileRow));
      }
      transpose(tile);
      UNROLL for (int i = 0; i < kTile; ++i) std::memcpy(out + (k + i) * kPanel + column, &tile[i], sizeof(TileRow));
    }
  }
  for (; k < a.depth; ++k) {
    for (int column = 0; column < kPanel; ++column) {
      out[k * kPanel + column] = rows[column] ? load_as<T>(rows[column] + k * a.depth_stride) : T{};
    }
  }
  if constexpr (sizeof(T) == 4) {
    for (int64_t i = 0, end = a.makes_pairs ? a.depth * kPanel : 0; i < end; ++i) out[i] = out[i] << 16 | out[i] >> 16;
  }
}

inline void pack(const PackArgs& a) {
  ThreadPool::instance().run(a.num_threads, ceil_div(a.rows, a.up ? kGroup : kPanel), [&](int64_t panel) {
    if (a.element_bytes == 1) pack_panel<uint8_t>(a, panel);
    else if (a.element_bytes == 2) pack_panel<uint16_t>(a, panel);
    else pack_panel<uint32_t>(a, panel);
  });
}

}  // namespace
