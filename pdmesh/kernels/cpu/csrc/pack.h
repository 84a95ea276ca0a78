// Lays a matrix out in the panels of linear.h, as a model loads.
#pragma once

#include "linear.h"

namespace {

struct PackArgs {
  const void* matrix;  // [rows][depth], with these strides in elements
  void* panels;        // [panel][depth][kPanel], padded with zeros
  int64_t rows, depth, row_stride, depth_stride, element_bytes;
  int64_t gated;        // A panel's low half is from the first half of the rows, and its high half from the second.
  int64_t interleaved;  // The two halves' columns alternate.
  int64_t num_threads;
};

// A panel's columns are these rows of the matrix. A null row is padding.
template <class T>
void find_rows(const PackArgs& a, int64_t panel, const T* (&rows)[kPanel]) {
  const int64_t projection_rows = a.gated ? a.rows / 2 : a.rows;
  for (int column = 0; column < kPanel; ++column) {
    const int half = a.interleaved ? column % 2 : column / kGroup;
    const int within = a.interleaved ? column / 2 : column % kGroup;
    const int64_t row = a.gated ? panel * kGroup + within : panel * kPanel + half * kGroup + within;
    const int64_t first_row = a.gated ? half * projection_rows : 0;
    rows[column] = row < projection_rows ? static_cast<const T*>(a.matrix) + (first_row + row) * a.row_stride : nullptr;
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
}

inline void pack(const PackArgs& a) {
  ThreadPool::instance().run(a.num_threads, a.gated ? ceil_div(a.rows / 2, kGroup) : ceil_div(a.rows, kPanel),
                             [&](int64_t panel) {
                               if (a.element_bytes == 1) pack_panel<uint8_t>(a, panel);
                               else if (a.element_bytes == 2) pack_panel<uint16_t>(a, panel);
                               else pack_panel<uint32_t>(a, panel);
                             });
}

}  // namespace
