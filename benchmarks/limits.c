// Loops that find one core's memory bandwidth and peak arithmetic rate, for limits.py.
// Each function returns its sum, so that the compiler can't drop the work.
#include <stddef.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define LINE_BYTES 64
#define CHAINS 12  // This many independent chains hide a multiply-add's latency.
#define UNROLL _Pragma("GCC unroll 16")

typedef float Vec __attribute__((vector_size(4 * LANES)));

// Reads one byte of each cache line. On some CPUs, several distant streams at once are faster than one.
int read_lines(const unsigned char* memory, size_t bytes, int streams) {
  const size_t part = bytes / streams / LINE_BYTES * LINE_BYTES;
  int sum = 0;
  for (size_t at = 0; at < part; at += LINE_BYTES) {
    for (int i = 0; i < streams; ++i) sum += *(const volatile unsigned char*)(memory + i * part + at);
  }
  return sum;
}

int multiply_and_add(size_t operations, float factor) {
  Vec chains[CHAINS], sum = {0};
  UNROLL for (int i = 0; i < CHAINS; ++i) chains[i] = sum + (float)i;
  for (size_t done = 0; done < operations; done += 2 * LANES * CHAINS) {
    UNROLL for (int i = 0; i < CHAINS; ++i) chains[i] = chains[i] * factor + factor;
  }
  UNROLL for (int i = 0; i < CHAINS; ++i) sum += chains[i];
  float total = 0;
  for (int lane = 0; lane < LANES; ++lane) total += sum[lane];
  return (int)total;
}
