// Products in floats, with the weights widened in registers from the type T that they are stored in.
//
// A panel is [k][32]. bfloat16 interleaves the halves, so that a shift and a mask widen them, and a
// byte of int4 has one column of each half. Where T is BFloat16Pair, k counts pairs of inputs.
// Each output is one chain of multiply-adds over k, whatever the tiling. With integer weights there is
// a chain for each group of inputs, and then one over the groups and their scales.
#pragma once

#include "pairs.h"
#include "panels.h"
#include "quantised.h"
#include "rounding.h"
#include "threads.h"

namespace {

struct Int4Pair { int8_t bits; };

template <class T>
ALWAYS_INLINE void load_strip(const T* row, int strip, Vec& low, Vec& high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Bits both = load_as<Bits>(row + 2 * kLanes * strip);
    low = (Vec)(both << 16);
    high = (Vec)(both & 0xffff0000u);
  } else if constexpr (std::is_same_v<T, Int4Pair>) {
    const Integers both = load_integers(&row[kLanes * strip].bits);
    low = __builtin_convertvector((Integers)((Bits)both << 28) >> 28, Vec);
    high = __builtin_convertvector(both >> 4, Vec);
  } else {
    low = load(row + kLanes * strip);
    high = load(row + kGroup + kLanes * strip);
  }
}

template <class T>
struct FloatProduct {
  static constexpr int kTileRows = kRegisters == 32 ? 12 : 6, kPromptTiles = 4;
  static constexpr bool kInPairs = std::is_same_v<T, BFloat16Pair>, kIsInt4 = std::is_same_v<T, Int4Pair>;
  static constexpr bool kHasScales = kIsInt4 || std::is_same_v<T, int8_t>;
  static constexpr int kElements = kIsInt4 ? kGroup : kPanel;  // A panel has this many for each k.
  using Scale = std::conditional_t<kIsInt4, BFloat16, float>;

  static int64_t steps(const Weights& w) { return kInPairs ? ceil_div(w.depth, 2) : w.depth; }
  static int64_t packed_row_size(const Weights& w) { return round_up(steps(w), kGroup); }
  static int64_t panel_bytes(const Weights& w) { return steps(w) * kElements * sizeof(T); }
  static int64_t panels_per_task(const Weights& w) { return is_widened_first(w.dtype) ? 1 : 2; }

  // fp8 and fp4 weights are first widened into scratch memory, and T is then float.
  static const char* panel(const Weights& w, int64_t index) {
    if (!is_widened_first(w.dtype)) return static_cast<const char*>(w.panels) + index * panel_bytes(w);
    float* const wide = scratch<kTaskScratch>(w.depth * kPanel);
    (w.dtype == kFloat8 ? widen_panel<8> : widen_panel<4>)(w, index, wide);
    return reinterpret_cast<const char*>(wide);
  }

  // Copies rows to [k / 16][row][16], which one pointer can walk without cache conflicts.
  static void pack_rows(const Weights& w, const float* x, int64_t rows, float* packed) {
    const int64_t depth = w.depth;
    const bool rounds = w.product != kInFloat32;
    for (int64_t k = 0; k < depth; k += kInPairs ? 2 * kGroup : kGroup) {
      for (int64_t row = 0; row < rows; ++row, packed += kGroup) {
        const float* const from = x + row * depth + k;
        if constexpr (kInPairs) store(packed, load_pairs(from, depth - k));
        else if (rounds) round_row<BFloat16>(from, std::min<int64_t>(kGroup, depth - k), packed);
        else if (k + kGroup <= depth) std::memcpy(packed, from, sizeof(float) * kGroup);
        else std::memcpy(packed, from, sizeof(float) * (depth - k));
      }
    }
  }

  // Computes Rows × Strips outputs. The tile's first strip is a multiple of Strips.
  template <int Rows, int Strips>
  static void multiply(const LinearArgs& a, const Tile& tile, Prefetch& next) {
    // Rows are spread evenly, so among kPromptTiles or more tiles none has fewer rows than this.
    if constexpr (kLanes == kGroup && !kHasScales && Rows >= kTileRows - kTileRows / kPromptTiles) {
      if (next.tiles() >= kPromptTiles && steps(*a.weights) % kGroup == 0) return multiply_prompt<Rows>(a, tile, next);
    }
    constexpr int64_t kInputBytes = Strips * kElements * sizeof(T) / kStripsPerPanel;
    constexpr int kLines = ceil_div(kInputBytes, kLineBytes);
    const int64_t step = next.step(kInputBytes, kLines);
    Prefetch ahead = next;
    const Quantisation q = a.weights->quantisation;
    const int64_t depth = steps(*a.weights), panel_stride = depth * kElements;
    const int own_strip = Strips < kStripsPerPanel ? tile.first_strip % kStripsPerPanel : 0;
    const T* weight = reinterpret_cast<const T*>(tile.panel);
    const float* x = tile.x;
    Vec low[Rows][Strips] = {}, high[Rows][Strips] = {};
    Vec sums[Rows][Strips][2];
    if constexpr (kHasScales) std::memset(sums, 0, sizeof sums);
    const int64_t groups = kHasScales ? ceil_div(depth, q.group) : 0;
    int64_t group = 0;
    for (int64_t k = 0; k < depth; k += kGroup, x += Rows * kGroup) {
      const float* const end = x + std::min<int64_t>(kGroup, depth - k);
      NO_UNROLL for (const float* column = x; column < end; ++column, weight += kElements) {
        ahead.fetch<kLines>(step);
        UNROLL for (int s = 0; s < Strips; ++s) {
          Vec w_low, w_high;
          load_strip(weight + s / kStripsPerPanel * panel_stride, own_strip + s % kStripsPerPanel, w_low, w_high);
          UNROLL for (int r = 0; r < Rows; ++r) {
            const Vec value = broadcast(column[r * kGroup]);
            low[r][s] = multiply_add<kInPairs>(value, w_low, low[r][s]);
            high[r][s] = multiply_add<kInPairs>(value, w_high, high[r][s]);
          }
        }
      }
      if (!kHasScales || k + kGroup < std::min(depth, (group + 1) * q.group)) continue;
      UNROLL for (int s = 0; s < Strips; ++s) {
        const int64_t panel = (tile.first_strip + s) / kStripsPerPanel;
        const Scale* const scales = static_cast<const Scale*>(q.scales) + (panel * groups + group) * kPanel;
        const Scale* const later = scales + 4 * groups * kPanel;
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
    next = ahead;
    if constexpr (!kHasScales) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int s = 0; s < Strips; ++s) sums[r][s][0] = low[r][s], sums[r][s][1] = high[r][s];
      }
    }
    finish_tile(a, tile, &sums[0][0][0], Rows, Strips);
  }

  // A faster `multiply` for prefill in AVX-512. It takes one whole panel that at least kPromptTiles tiles
  // share, and needs a multiple of kGroup steps. Such a tile is limited by L2 and by the issue of
  // instructions, and not by memory.
  template <int Rows>
  static void multiply_prompt(const LinearArgs& a, const Tile& tile, Prefetch& next) {
    constexpr int kTurn = kPromptTiles, kInputBytes = kPanel * sizeof(T);
    constexpr int kLines = kInputBytes / kLineBytes, kRowLines = ceil_div(Rows * kTurn, kGroup);
    constexpr int kLead = 12;       // Weights are prefetched from L2 this many inputs ahead.
    constexpr int kMemoryRows = 4;  // This many rows broadcast x within the FMA. More would saturate the loads.
    const int64_t step = next.step(kTurn * kInputBytes, kLines);
    Prefetch ahead = next;
    const T* weight = reinterpret_cast<const T*>(tile.panel);
    const float* x = tile.x;
    Vec low[Rows] = {}, high[Rows] = {};
    for (const T* const end = weight + steps(*a.weights) * kPanel; weight < end; x += Rows * kGroup) {
      const float* next_x = x + Rows * kGroup;
      NO_UNROLL for (const float* column = x; column < x + kGroup;) {
        ahead.fetch<kLines, 2>(step);
        UNROLL for (int i = 0; i < kRowLines; ++i, next_x += kGroup) __builtin_prefetch(next_x);
        UNROLL for (int turn = 0; turn < kTurn; ++turn, ++column, weight += kPanel) {
          UNROLL for (int i = 0; i < kLines; ++i) {
            __builtin_prefetch(reinterpret_cast<const char*>(weight + kLead * kPanel) + i * kLineBytes);
          }
          Vec w_low, w_high;
          load_strip(weight, 0, w_low, w_high);
          UNROLL for (int r = 0; r < Rows; ++r) {
            const float& value = column[r * kGroup];
            if (r < kMemoryRows) {
              low[r] = multiply_add_from_memory<kInPairs>(value, w_low, low[r]);
              high[r] = multiply_add_from_memory<kInPairs>(value, w_high, high[r]);
            } else {
              low[r] = multiply_add<kInPairs>(broadcast(value), w_low, low[r]);
              high[r] = multiply_add<kInPairs>(broadcast(value), w_high, high[r]);
            }
          }
        }
      }
    }
    next = ahead;
    Vec sums[Rows][2];
    UNROLL for (int r = 0; r < Rows; ++r) sums[r][0] = low[r], sums[r][1] = high[r];
    finish_tile(a, tile, &sums[0][0], Rows, 1);
  }
};

}  // namespace
