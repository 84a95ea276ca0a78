// Prints a digest of each kernel's results on seeded data, for builds that Python can't load.
// With an argument, it computes int8 products in one instruction.
#include <cstdio>

#include "copy.h"
#include "pack.h"
#include "recurrent.h"
#include "stack.h"

namespace {

uint32_t next_random() {
  static uint64_t state = 1;
  return (state = state * 6364136223846793005u + 1442695040888963407u) >> 33;
}

std::vector<float> random_floats(int64_t count, float limit = 1) {
  std::vector<float> values(count);
  for (float& value : values) value = (static_cast<int>(next_random() % 20001) - 10000) * limit / 10000;
  return values;
}

// Returns the bytes of elements that are small and finite in the given type.
std::vector<uint8_t> random_elements(int64_t count, int64_t dtype) {
  std::vector<uint8_t> bytes(4 * count);
  for (uint8_t& byte : bytes) byte = next_random() & (dtype >= kFloat4 ? 0xff : 0xbb);
  return bytes;
}

// Prints the FNV-1a digest of the values' bytes.
template <class T>
void report(const char* name, int64_t dtype, const std::vector<T>& values) {
  uint64_t digest = 14695981039346656037u;
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  for (size_t i = 0; i < sizeof(T) * values.size(); ++i) digest = (digest ^ bytes[i]) * 1099511628211u;
  std::printf("%s %d %016llx\n", name, int(dtype), static_cast<unsigned long long>(digest));
}

// Views 8 pages of 16 tokens, in the layout nhd or in that of vectorized_5d's V.
CacheView pages_of(void* data, int64_t dtype, int64_t heads, int64_t width, bool vectorized) {
  const int64_t head = 16 * width;
  if (vectorized) return {data, dtype, 8, 4, 4, heads, 1, width, heads * head, 4 * width, 1, head, 4 * width, 4};
  return {data, dtype, 8, 1, 16, heads, 1, width, heads * head, heads * head, heads * width, width, width, 1};
}

// An integer product's panels have their scales within, so those bytes must make finite floats too.
void check_linear(const char* name, int64_t dtype, int64_t product) {
  const int64_t depth = 150, columns = 70, padded = 160;
  auto panels = random_elements(padded * depth, dtype);
  const int64_t block_bytes = (dtype == kInt8 ? 17 : 9) * kPanel * 4;
  for (size_t i = 0; product >= kInInt8 && i < panels.size(); ++i) {
    if (int64_t(i) % block_bytes >= block_bytes - kPanel * 4) panels[i] &= 0xbb;
    else if (dtype == kInt8 && panels[i] == 0) panels[i] = 1;  // No int8 weight is -128.
  }
  const auto scales = random_elements(padded * depth, dtype == kFloat4 ? kFloat8 : kFloat32);
  const auto bias = random_floats(padded);
  for (const int64_t rows : {1, 3, 8, 29}) {
    const auto x = random_floats(rows * depth), residual = random_floats(rows * columns);
    std::vector<float> out(rows * columns);
    const Weights weights{panels.data(), bias.data(), depth, columns, dtype, product, rows % 2, 2,
                          {scales.data(), bias.data(), 64}};
    linear({&weights, x.data(), residual.data(), out.data(), rows, columns});
    report(name, dtype, out);
  }
}

const int64_t kPages[] = {5, 0, 7, 2, 1, 6, 3, 4};
const TokenSpan kSpans[] = {{0, 70, 9, 0}, {70, 1, 40, 5}};
constexpr int64_t kRows = 71;

void check_attention(int64_t dtype, int64_t product) {
  auto key_pages = random_elements(8 * 16 * 2 * 24, dtype), value_pages = key_pages;
  const CacheView keys = pages_of(key_pages.data(), dtype, 2, 24, false);
  const CacheView values = pages_of(value_pages.data(), dtype, 2, 24, true);
  const auto queries = random_floats(kRows * 6 * 24, 9), sinks = random_floats(6);
  std::vector<float> out(queries.size());
  for (const int64_t window : {0, 20}) {
    attend({queries.data(), out.data(), &keys, &values, kSpans, kPages, window ? sinks.data() : nullptr,
            6 * 24, 6, 2, window, 2, product, 0.7, window ? 5.0 : 0.0});
    report("attend", dtype, out);
  }
}

void check_pack(int64_t element_bytes) {
  const auto matrix = random_elements(25 * 37, kFloat4), up = random_elements(25 * 37, kFloat4);
  std::vector<uint8_t> panels(64 * 37 * element_bytes);
  pack({matrix.data(), up.data(), panels.data(), 25, 37, 37, 1, element_bytes, element_bytes == 2, element_bytes == 4, 2});
  report("pack", element_bytes, panels);
}

void check_stack(int64_t cache_dtype) {
  auto key_pages = random_elements(8 * 16 * 32, cache_dtype), value_pages = key_pages;
  const CacheView keys = pages_of(key_pages.data(), cache_dtype, 1, 32, false);
  const CacheView values = pages_of(value_pages.data(), cache_dtype, 1, 32, false);
  const auto weight = random_elements(128 * 64, kBFloat16);
  const auto norm_weight = random_floats(64), angles = random_floats(128 * 32);
  const auto layer_of = [&](int64_t columns, int64_t gated) {
    return Weights{weight.data(), nullptr, 64, columns, kBFloat16, kInFloat32, gated, 1, {}};
  };
  const Weights qkv = layer_of(128, 0), square = layer_of(64, 0), gated = layer_of(64, 1), gate = layer_of(2, 0);
  const Weights* const qkv_parts[] = {&qkv};
  const Norm norm{norm_weight.data(), 64, 1e-5}, head_norm{norm_weight.data(), 32, 1e-5};
  const AttentionMixer attention{{qkv_parts, 1, 128}, &square, head_norm, head_norm, {angles.data(), 32},
                                 {&keys, &values, 0, 0, kInFloat32}, nullptr, 2, false, 0.2, 1, 1};
  const GatedMlp mlps[] = {{&gated, &square}, {&gated, &square}};
  const Router router{&gate, nullptr, 1, false, 1, 1, 0.5};
  const Experts experts{mlps, 2, 64};
  const Moe moe{&router, &experts, mlps[0], nullptr};
  const Layer layer{norm, norm, &attention, nullptr, nullptr, nullptr, &moe};
  auto x = random_floats(kRows * 64);
  const int64_t* const pools[] = {kPages};
  run_stack({x.data(), &layer, 1, {kSpans, pools, nullptr, kRows, 2, 0}});
  report("stack", cache_dtype, x);
  report("stack's cache", cache_dtype, key_pages);
}

}  // namespace

int main(int num_arguments, char**) {
  for (int64_t dtype = kFloat32; dtype <= kInt4; ++dtype) check_linear("linear", dtype, kInFloat32);
  check_linear("bfloat16 product", kBFloat16, kInBFloat16);
  const int64_t int8_product = num_arguments > 1 ? kInInt8Directly : kInInt8;
  for (const int64_t dtype : {kInt8, kInt4}) check_linear("int8 product", dtype, int8_product);
  for (int64_t dtype = kFloat32; dtype <= kFloat8; ++dtype) check_attention(dtype, kInFloat32);
  check_attention(kBFloat16, kInBFloat16);
  for (const int64_t dtype : {kFloat32, kBFloat16}) check_stack(dtype);
  for (const int64_t element_bytes : {1, 2, 4}) check_pack(element_bytes);
  auto x = random_floats(999, 100);
  sigmoids({x.data(), x.data(), 999});
  report("sigmoids", kFloat32, x);
}
