// Products of int8 or int4 weights with inputs that are rounded to int8.
//
// Inputs come in blocks of 64. A row's block has one scale, which depends on that block alone, so a
// token's result doesn't depend on its batch. The weights of a block are one group of int8, or two of int4.
//
// A panel is [block][word][32], in 32-bit words. A word has the codes (see quads.h) of four consecutive
// inputs. With int4 those are its bytes' low bits, and their high bits have the next four. A block's last
// word has the scales: a float, or the first and the second group's bfloat16.
#pragma once

#include "panels.h"
#include "quads.h"

namespace {

constexpr int kBlockInputs = 64;

template <int CodeBits>
struct IntegerBlock {
  static constexpr int kCodeWords = kBlockInputs * CodeBits / 32, kWords = kCodeWords + 1;
  static constexpr int kGroups = 8 / CodeBits, kQuadsPerGroup = kBlockInputs / 4 / kGroups;
  static constexpr int kOffset = 1 << (CodeBits - 1);

  // Each of these takes a column's first word in a block, or a vector of columns as V.
  template <class V>
  ALWAYS_INLINE static V codes(const uint32_t* block, int quad) {
    if constexpr (CodeBits == 8) return load_as<V>(block + quad * kPanel);
    return load_as<V>(block + quad / 2 * kPanel) >> quad % 2 * 4 & 0x0f0f0f0f;
  }

  template <class V>
  ALWAYS_INLINE static V scale_bits(const uint32_t* block, int group) {
    const V word = load_as<V>(block + kCodeWords * kPanel);
    return CodeBits == 8 ? word : group ? word & 0xffff0000u : word << 16;
  }
};

template <int CodeBits, template <int> class QuadDot>
struct IntegerProduct {
  using Dot = QuadDot<CodeBits>;
  using Block = IntegerBlock<CodeBits>;
  static constexpr int kTileRows = Dot::kTileRows;

  // One row's inputs in a block.
  struct Inputs {
    uint32_t quads[kBlockInputs / 4];
    int32_t corrections[Block::kGroups];  // Each takes the codes' offset out of a group's sum.
    float scale;
  };

  static int64_t blocks(const Weights& w) { return ceil_div(w.depth, kBlockInputs); }
  static int64_t packed_row_size(const Weights& w) { return blocks(w) * sizeof(Inputs) / sizeof(float); }
  static int64_t panel_bytes(const Weights& w) { return blocks(w) * Block::kWords * kPanel * 4; }
  static int64_t panels_per_task(const Weights&) { return 2; }
  static const char* panel(const Weights& w, int64_t index) {
    return static_cast<const char*>(w.panels) + index * panel_bytes(w);
  }

  // Maps the largest magnitude to 127. If an input isn't finite, the scale isn't either.
  ALWAYS_INLINE static void round_block(const float* x, Inputs& out) {
    constexpr int kVectors = kBlockInputs / kLanes, kPerGroup = kVectors / Block::kGroups;
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
    // As integers, magnitudes keep their order and NaN is the largest. The floor keeps 127 / largest finite.
    Integers top = (Integers)splat(0x1p-100f);
    UNROLL for (int v = 0; v < kVectors; ++v) top = max(top, (Integers)load(x + v * kLanes) & 0x7fffffff);
    const float largest = ((Vec)max_of_lanes(top))[0], inverse = 127 / largest;
    out.scale = largest * (1.0f / 127);
    UNROLL for (int group = 0; group < Block::kGroups; ++group) {
      Integers sum = {};
      UNROLL for (int v = group * kPerGroup; v < (group + 1) * kPerGroup; ++v) {
        const Bits shifted = (Bits)fma(load(x + v * kLanes), splat(inverse), splat(kRounder));
        store_low_bytes(reinterpret_cast<char*>(out.quads) + v * kLanes, shifted);
        sum += (Integers)(shifted << 24) >> 24;
      }
      if constexpr (Dot::kIsOffset) out.corrections[group] = -Block::kOffset * sum_of_lanes(sum)[0];
    }
  }

  // Rounds rows to [block][row].
  static void pack_rows(const Weights& w, const float* x, int64_t rows, float* packed) {
    const int64_t depth = w.depth;
    for (int64_t row = 0; row < rows; ++row, x += depth) {
      Inputs* out = reinterpret_cast<Inputs*>(packed) + row;
      int64_t k = 0;
      for (; k + kBlockInputs <= depth; k += kBlockInputs, out += rows) round_block(x + k, *out);
      if (k == depth) continue;
      float padded[kBlockInputs] = {};
      std::copy(x + k, x + depth, padded);
      round_block(padded, *out);
    }
  }

  // Computes Rows × Strips outputs. The tile's first strip is a multiple of Strips.
  template <int Rows, int Strips>
  static void multiply(const LinearArgs& a, const Tile& tile, Prefetch& next) {
    constexpr int kVectors = 2 * Strips, kQuadsPerWord = 8 / CodeBits;
    constexpr int kLines = ceil_div(kVectors * sizeof(Vec), kLineBytes);  // The tile reads this many for a word.
    const int64_t step = next.step(kVectors * sizeof(Vec), kLines);
    const int64_t num_blocks = blocks(*a.weights), panel_words = num_blocks * Block::kWords * kPanel;
    const int own_strip = Strips < kStripsPerPanel ? tile.first_strip % kStripsPerPanel : 0;
    const uint32_t* block = reinterpret_cast<const uint32_t*>(tile.panel) + own_strip * kLanes;
    const auto columns = [&](int v) {
      return block + v / 2 / kStripsPerPanel * panel_words + v / 2 % kStripsPerPanel * kLanes + v % 2 * kGroup;
    };
    Prefetch ahead = next;
    Vec totals[Rows][kVectors] = {};
    const Inputs* x = reinterpret_cast<const Inputs*>(tile.x);
    for (const Inputs* const end = x + num_blocks * Rows; x < end; x += Rows, block += Block::kWords * kPanel) {
      ahead.fetch<kLines>(step);
      NO_UNROLL for (int group = 0; group < Block::kGroups; ++group) {
        const auto correction = [&](int r) { return Integers{} + (Dot::kIsOffset ? x[r].corrections[group] : 0); };
        Integers sums[Rows][kVectors];
        UNROLL for (int r = 0; r < Rows; ++r) {
          UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::start(correction(r));
        }
        const int first_word = group * Block::kQuadsPerGroup / kQuadsPerWord;
        NO_UNROLL for (int64_t i = 0; i < Block::kCodeWords / Block::kGroups; ++i) {
          const int64_t word = first_word + i;
          ahead.fetch<kLines>(step);
          UNROLL for (int part = 0; part < kQuadsPerWord; ++part) {
            Bits codes[kVectors];
            UNROLL for (int v = 0; v < kVectors; ++v) {
              codes[v] = Block::template codes<Bits>(columns(v) + word * kPanel, part);
            }
            UNROLL for (int r = 0; r < Rows; ++r) {
              const Bits inputs = Bits{} + x[r].quads[word * kQuadsPerWord + part];
              UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], codes[v], inputs);
            }
          }
        }
        // Left to itself, the compiler keeps some totals in registers, and spills the sums instead.
        if constexpr (2 * Rows * kVectors > kRegisters - 8) asm("" : "+m"(totals));
        Vec scales[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = (Vec)Block::template scale_bits<Bits>(columns(v), group);
        UNROLL for (int r = 0; r < Rows; ++r) {
          UNROLL for (int v = 0; v < kVectors; ++v) {
            const Vec sum = __builtin_convertvector(Dot::finish(sums[r][v], correction(r)), Vec);
            totals[r][v] = fma(sum * scales[v], splat(x[r].scale), totals[r][v]);
          }
        }
      }
    }
    next = ahead;
    finish_tile(a, tile, &totals[0][0], Rows, Strips);
  }
};

}  // namespace
