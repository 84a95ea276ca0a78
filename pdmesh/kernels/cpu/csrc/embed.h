// Reads rows back out of the panels of linear.h, so that tied weights are stored once.
#pragma once

#include "linear.h"

namespace {

struct EmbedArgs {
  const Weights* table;  // Its weights must be floats or integers.
  const int64_t* ids;
  float* out;  // [rows][depth]
  int64_t rows;
};

template <class T>
void read_float_column(const Weights& table, int64_t panel, int64_t column, float* out) {
  using Product = FloatProduct<T>;
  const Quantisation& q = table.quantisation;
  const auto own = [&](const auto* row) {
    Vec halves[2];
    load_strip(row, column % kGroup / kLanes, halves[0], halves[1]);
    return halves[column / kGroup][column % kLanes];
  };
  const T* const weights = reinterpret_cast<const T*>(Product::panel(table, panel));
  for (int64_t k = 0; k < table.depth; ++k) {
    out[k] = own(weights + k * Product::kElements);
    if constexpr (Product::kHasScales) {
      const int64_t group = panel * ceil_div(table.depth, q.group) + k / q.group;
      out[k] *= own(static_cast<const typename Product::Scale*>(q.scales) + group * kPanel);
    }
  }
}

inline void read_pair_column(const Weights& table, int64_t panel, int64_t column, float* out) {
  const auto* pairs = static_cast<const uint32_t*>(table.panels) + panel * ceil_div(table.depth, 2) * kPanel + column;
  for (int64_t k = 0; k < table.depth; ++k) {
    const uint32_t pair = pairs[k / 2 * kPanel], bits = k % 2 ? pair << 16 : pair & 0xffff0000u;
    out[k] = load_as<float>(&bits);
  }
}

template <int CodeBits>
void read_integer_column(const Weights& table, int64_t panel, int64_t column, float* out) {
  using Block = IntegerBlock<CodeBits>;
  const int64_t first_block = panel * ceil_div(table.depth, kBlockInputs);
  for (int64_t k = 0; k < table.depth; ++k) {
    const int64_t at = (first_block + k / kBlockInputs) * Block::kWords * kPanel + column;
    const uint32_t* const block = static_cast<const uint32_t*>(table.panels) + at;
    const int quad = k % kBlockInputs / 4;
    const int code = Block::template codes<uint32_t>(block, quad) >> k % 4 * 8 & 0xff;
    const uint32_t scale = Block::template scale_bits<uint32_t>(block, quad / Block::kQuadsPerGroup);
    out[k] = (code - Block::kOffset) * load_as<float>(&scale);
  }
}

inline void embed(const EmbedArgs& a) {
  const Weights& table = *a.table;
  auto* read = read_pair_column;
  if (table.product >= kInInt8) {
    read = table.dtype == kInt8 ? read_integer_column<8> : read_integer_column<4>;
  } else if (table.dtype >= kInt8) {
    read = table.dtype == kInt8 ? read_float_column<int8_t> : read_float_column<Int4Pair>;
  } else if (table.product != kInBFloat16Pairs) {
    with_dtype(table.dtype, [&](auto* element) { read = read_float_column<std::remove_pointer_t<decltype(element)>>; });
  }
  for (int64_t row = 0; row < a.rows; ++row) {
    read(table, a.ids[row] / kPanel, a.ids[row] % kPanel, a.out + row * table.depth);
  }
}

}  // namespace
