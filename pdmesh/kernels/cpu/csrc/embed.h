// Reads rows back out of the panels of linear.h, so that tied weights are stored once.
#pragma once

#include "linear.h"

namespace {

struct EmbedArgs {
  const LinearArgs* table;  // Its weights must be floats or int8.
  const int64_t* ids;
  float* out;  // [rows][depth]
  int64_t rows;
};

inline void embed(const EmbedArgs& a) {
  const LinearArgs& table = *a.table;
  const Quantisation& q = table.quantisation;
  const auto run = [&](auto* element) {
    using T = std::remove_pointer_t<decltype(element)>;
    for (int64_t row = 0; row < a.rows; ++row) {
      const int64_t panel = a.ids[row] / kPanel, column = a.ids[row] % kPanel;
      for (int64_t k = 0; k < table.depth; ++k) {
        Vec halves[2];
        const T* const weights = static_cast<const T*>(table.weight) + (panel * table.depth + k) * kPanel;
        load_strip(weights, column % kGroup / kLanes, halves[0], halves[1]);
        float value = halves[column / kGroup][column % kLanes];
        if constexpr (std::is_same_v<T, int8_t>) {
          const int64_t group = panel * ceil_div(table.depth, q.group) + k / q.group;
          value *= static_cast<const float*>(q.scales)[group * kPanel + column];
        }
        a.out[row * table.depth + k] = value;
      }
    }
  };
  if (table.dtype == kInt8) run(static_cast<int8_t*>(nullptr));
  else with_dtype(table.dtype, run);
}

}  // namespace
