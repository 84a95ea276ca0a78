// out = x · weightᵀ, with the weights widened in registers from the type that they are stored in.
//
// Weights come in panels of 32 output columns, [panel][k][32]. A panel has a low and a high
// half of 16 columns. bfloat16 interleaves the halves, so that a shift and a mask widen them.
// Each output is one chain of multiply-adds over k, whatever the tiling. With int8 there is
// a chain for each group of inputs, and then one over the groups and their scales.
#pragma once

#include "quantised.h"
#include "simd.h"
#include "threads.h"

namespace {

struct LinearArgs {
  const float* x;         // [rows][depth]
  const void* weight;     // [panels][depth][32]
  const float* bias;      // [panels][32], or null
  const float* residual;  // [rows][columns], added to the result, or null
  float* out;             // [rows][columns]
  int64_t rows, depth, columns, dtype;
  int64_t gated;  // If set, the result is silu(low half) * high half, so a panel gives 16 columns.
  int64_t num_threads;
  Quantisation quantisation;
};

constexpr int kStripsPerPanel = kGroup / kLanes;  // A strip is one vector of each half.
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
constexpr int64_t kBlockBytes = 384 << 10;  // This much of x stays in L2 while the weights stream by.
constexpr int kStreams = 4;  // One core reads several distant places at once faster than it reads one.
constexpr int kLineBytes = 64;

template <class T>
ALWAYS_INLINE void load_strip(const T* row, int strip, Vec& low, Vec& high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Bits pairs = load_as<Bits>(row + 2 * kLanes * strip);
    low = (Vec)(pairs << 16);
    high = (Vec)(pairs & 0xffff0000u);
  } else {
    low = load(row + kLanes * strip);
    high = load(row + kGroup + kLanes * strip);
  }
}

// Copies rows to [k / 16][row][16], which one pointer can walk without cache conflicts.
inline void pack_rows(const float* x, int64_t rows, int64_t depth, float* packed) {
  for (int64_t k = 0; k < depth; k += kGroup) {
    for (int64_t row = 0; row < rows; ++row, packed += kGroup) {
      if (k + kGroup <= depth) std::memcpy(packed, x + row * depth + k, sizeof(float) * kGroup);
      else std::memcpy(packed, x + row * depth + k, sizeof(float) * (depth - k));
    }
  }
}

ALWAYS_INLINE void write_out(const LinearArgs& a, int64_t row, int64_t column, Vec v) {
  const int64_t at = row * a.columns + column;
  if (column + kLanes <= a.columns) {
    store(a.out + at, a.residual ? v + load(a.residual + at) : v);
    return;
  }
  for (int64_t i = 0; column + i < a.columns; ++i) {
    a.out[at + i] = a.residual ? v[i] + a.residual[at + i] : v[i];
  }
}

ALWAYS_INLINE void finish_strip(const LinearArgs& a, int64_t row, int64_t strip, Vec low, Vec high) {
  const int64_t panel = strip / kStripsPerPanel, lane = strip % kStripsPerPanel * kLanes;
  if (a.bias) {
    low += load(a.bias + panel * kPanel + lane);
    high += load(a.bias + panel * kPanel + kGroup + lane);
  }
  if (a.gated) {
    write_out(a, row, panel * kGroup + lane, low / (1.0f + exp(-low)) * high);
  } else {
    write_out(a, row, panel * kPanel + lane, low);
    write_out(a, row, panel * kPanel + kGroup + lane, high);
  }
}

// A later task's weights, of which each of this task's tiles prefetches a share, in kStreams streams.
struct Prefetch {
  const char* at;  // This is the next byte of the first stream.
  int64_t stream_bytes, tiles;
};

// Computes Rows × Strips outputs, which stay in registers over the whole depth. first_strip is a
// multiple of Strips, and `weight` points to that strip's panel.
template <class T, int Rows, int Strips>
void linear_tile(const LinearArgs& a, const T* weight, const float* x, int64_t first_row, int64_t first_strip,
                 Prefetch& next) {
  constexpr int64_t kInputBytes = Strips * 2 * kLanes * sizeof(T);
  constexpr int kLines = ceil_div(kInputBytes, kLineBytes);
  const int64_t step = ceil_div(kInputBytes, kLines * next.tiles);
  const char* ahead = next.at;
  int64_t places[kGroup * kLines];
  for (int i = 0; i < kGroup * kLines; ++i) places[i] = i % kStreams * next.stream_bytes + i / kStreams * step;
  const int64_t depth = a.depth, panel_stride = depth * kPanel;
  const int own_strip = Strips < kStripsPerPanel ? first_strip % kStripsPerPanel : 0;
  Vec low[Rows][Strips] = {}, high[Rows][Strips] = {};
  Vec sums[Rows][Strips][2];
  if constexpr (std::is_same_v<T, int8_t>) std::memset(sums, 0, sizeof sums);
  const int64_t groups = std::is_same_v<T, int8_t> ? ceil_div(depth, a.quantisation.group) : 0;
  int64_t group = 0;
  for (int64_t k = 0; k < depth; k += kGroup, x += Rows * kGroup, ahead += kGroup * kLines / kStreams * step) {
    const float* const end = x + std::min<int64_t>(kGroup, depth - k);
    const int64_t* place = places;
    for (const float* column = x; column < end; ++column, weight += kPanel) {
      UNROLL for (int i = 0; i < kLines; ++i) __builtin_prefetch(ahead + *place++);
      UNROLL for (int s = 0; s < Strips; ++s) {
        const T* panel_row = weight + s / kStripsPerPanel * panel_stride;
        Vec w_low, w_high;
        load_strip(panel_row, own_strip + s % kStripsPerPanel, w_low, w_high);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec value = splat(column[r * kGroup]);
          low[r][s] = fma(value, w_low, low[r][s]);
          high[r][s] = fma(value, w_high, high[r][s]);
        }
      }
    }
    if (!std::is_same_v<T, int8_t> || k + kGroup < std::min(depth, (group + 1) * a.quantisation.group)) continue;
    UNROLL for (int s = 0; s < Strips; ++s) {
      const int64_t panel = (first_strip + s) / kStripsPerPanel;
      const float* const scales = static_cast<const float*>(a.quantisation.scales) + (panel * groups + group) * kPanel;
      const float* const later = scales + 4 * groups * kPanel;
      __builtin_prefetch(later), __builtin_prefetch(later + kGroup);
      Vec scale_low, scale_high;
      load_strip(scales, own_strip + s % kStripsPerPanel, scale_low, scale_high);
      UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][s][0] = fma(low[r][s], scale_low, sums[r][s][0]);
        sums[r][s][1] = fma(high[r][s], scale_high, sums[r][s][1]);
        low[r][s] = high[r][s] = Vec{};
      }
    }
    ++group;
  }
  next.at = ahead;
  if constexpr (!std::is_same_v<T, int8_t>) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int s = 0; s < Strips; ++s) sums[r][s][0] = low[r][s], sums[r][s][1] = high[r][s];
    }
  }
  for (int r = 0; r < Rows; ++r) {
    for (int s = 0; s < Strips; ++s) {
      finish_strip(a, first_row + r, first_strip + s, sums[r][s][0], sums[r][s][1]);
    }
  }
}

// A faster linear_tile for prefill in AVX-512. It takes one whole panel that at least kStreams tiles
// share, and needs a depth that is a multiple of kGroup. Such a tile is limited by L2 and by the
// issue of instructions, and not by memory.
template <class T, int Rows>
void prompt_tile(const LinearArgs& a, const T* weight, const float* x, int64_t first_row, int64_t strip,
                 Prefetch& next) {
  constexpr int kTurn = kGroup / kStreams, kInputBytes = kPanel * sizeof(T);
  constexpr int kLines = kInputBytes / kLineBytes, kRowLines = ceil_div(Rows * kTurn, kGroup);
  constexpr int kLead = 12;       // Weights are prefetched from L2 this many inputs ahead.
  constexpr int kMemoryRows = 4;  // This many rows broadcast x within the FMA. More would saturate the loads.
  const int64_t step = ceil_div(kLineBytes * kTurn, next.tiles), stream_bytes = next.stream_bytes;
  const char* ahead = next.at;
  Vec low[Rows] = {}, high[Rows] = {};
  for (const T* const end = weight + a.depth * kPanel; weight < end; x += Rows * kGroup, ahead += kLines * step) {
    const char* stream = ahead;
    const float* next_x = x + Rows * kGroup;
    _Pragma("GCC unroll 1") for (const float* column = x; column < x + kGroup; stream += stream_bytes) {
      UNROLL for (int i = 0; i < kLines; ++i) __builtin_prefetch(stream + i * step, 0, 2);
      UNROLL for (int i = 0; i < kRowLines; ++i, next_x += kGroup) __builtin_prefetch(next_x);
      UNROLL for (int turn = 0; turn < kTurn; ++turn, ++column, weight += kPanel) {
        UNROLL for (int i = 0; i < kLines; ++i) __builtin_prefetch(weight + kLead * kPanel + i * kGroup);
        Vec w_low, w_high;
        load_strip(weight, 0, w_low, w_high);
        UNROLL for (int r = 0; r < Rows; ++r) {
          const float& value = column[r * kGroup];
          low[r] = r < kMemoryRows ? fma_from_memory(value, w_low, low[r]) : fma(splat(value), w_low, low[r]);
          high[r] = r < kMemoryRows ? fma_from_memory(value, w_high, high[r]) : fma(splat(value), w_high, high[r]);
        }
      }
    }
  }
  next.at = ahead;
  Vec sums[Rows][2];
  UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = low[r], sums[r][1] = high[r];
  for (int r = 0; r < Rows; ++r) finish_strip(a, first_row + r, strip, sums[r][0], sums[r][1]);
}

// Runs one tile of rows over the strips from `first` up to `end`. A tile of few rows is bound by
// memory, and goes faster with several strips in flight.
template <class T, int Rows>
void linear_strips(const LinearArgs& a, const T* weight, const float* x, int64_t row, int64_t first, int64_t end,
                   Prefetch& ahead) {
  constexpr int kWide = Rows * 2 * kStripsPerPanel <= kTileRows ? 2 * kStripsPerPanel : Rows * 2 <= kTileRows ? 2 : 1;
  const auto panel = [&](int64_t strip) { return weight + (strip - first) / kStripsPerPanel * a.depth * kPanel; };
  int64_t strip = first;
  // Rows are spread evenly, so among kStreams or more tiles none has fewer rows than this.
  if constexpr (kLanes == kGroup && !std::is_same_v<T, int8_t> && Rows >= kTileRows - kTileRows / kStreams) {
    if (ahead.tiles >= kStreams && a.depth % kGroup == 0) {
      for (; strip < end; ++strip) prompt_tile<T, Rows>(a, panel(strip), x, row, strip, ahead);
    }
  }
  for (; strip + kWide <= end; strip += kWide) linear_tile<T, Rows, kWide>(a, panel(strip), x, row, strip, ahead);
  for (; strip < end; ++strip) linear_tile<T, Rows, 1>(a, panel(strip), x, row, strip, ahead);
}

inline bool is_widened_first(int64_t dtype) { return dtype == kFloat8 || dtype == kFloat4; }

// Returns a panel's weights. fp8 and fp4 ones are first widened into scratch memory, and T is then float.
template <class T>
const T* panel_of(const LinearArgs& a, int64_t panel) {
  if (!is_widened_first(a.dtype)) return static_cast<const T*>(a.weight) + panel * a.depth * kPanel;
  float* const wide = scratch<1>(a.depth * kPanel);
  (a.dtype == kFloat8 ? widen_panel<8> : widen_panel<4>)(a.weight, a.quantisation, panel, a.depth, wide);
  return reinterpret_cast<const T*>(wide);
}

template <class T>
void linear_rows(const LinearArgs& a, int64_t first_row, int64_t rows) {
  const int64_t strips_per_task = (is_widened_first(a.dtype) ? 1 : 2) * kStripsPerPanel;
  const int64_t padded_depth = round_up(a.depth, kGroup);
  const int64_t strips = ceil_div(a.columns, a.gated ? kGroup : kPanel) * kStripsPerPanel;
  const int64_t strip_bytes = 2 * kLanes * sizeof(T), task_bytes = strips_per_task * a.depth * strip_bytes;
  const int64_t tiles = ceil_div(rows, kTileRows);
  const auto tile_start = [&](int64_t tile) { return rows * tile / tiles; };  // Rows are spread evenly.
  float* const packed = scratch(rows * padded_depth);
  ThreadPool& pool = ThreadPool::instance();
  pool.run(a.num_threads, tiles, [&](int64_t tile) {
    const int64_t row = tile_start(tile);
    pack_rows(a.x + (first_row + row) * a.depth, tile_start(tile + 1) - row, a.depth,
              packed + row * padded_depth);
  });
  const int64_t threads = pool.width(a.num_threads);
  pool.run(a.num_threads, ceil_div(strips, strips_per_task), [&](int64_t task) {
    const int64_t strip = task * strips_per_task, end = std::min(strips, strip + strips_per_task);
    const T* const weight = panel_of<T>(a, strip / kStripsPerPanel);
    Prefetch ahead{reinterpret_cast<const char*>(weight) + threads * task_bytes, task_bytes / kStreams, tiles};
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t row = tile_start(tile);
      with_constant<kTileRows>(tile_start(tile + 1) - row, [&](auto tile_rows) {
        linear_strips<T, tile_rows()>(a, weight, packed + row * padded_depth, first_row + row, strip, end, ahead);
      });
    }
  });
}

inline void linear(const LinearArgs& a) {
  const int64_t most_rows = std::max<int64_t>(4 * kTileRows, kBlockBytes / (4 * a.depth));
  const int64_t blocks = ceil_div(a.rows, most_rows);
  const auto run = [&](auto* element) {
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t row = a.rows * block / blocks;
      linear_rows<std::remove_pointer_t<decltype(element)>>(a, row, a.rows * (block + 1) / blocks - row);
    }
  };
  if (a.dtype == kInt8) run(static_cast<int8_t*>(nullptr));
  else with_dtype(is_widened_first(a.dtype) ? kFloat32 : a.dtype, run);
}

}  // namespace
