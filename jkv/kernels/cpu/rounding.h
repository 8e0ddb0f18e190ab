// Rounds a row of activations for the products that take fewer than 32 bits. Each returns the row's scale.
#pragma once
#include "formats.h"

// Pairs of 16-bit integers. They add a few percent of the weights' own rounding error.
template <Format F>
float to_pairs(const float* x, long inputs, Word* pairs) {
  constexpr int Pairs = per_word(F) / 2;
  Floats peak = {}, total = {};
  for (long i = 0; i < inputs; i += kLanes) {
    const Floats v = load_some(x + i, inputs - i);
    peak = greater(peak, magnitude(v)), total += magnitude(v);
  }
  // The second bound keeps sums of products with int8 codes inside 32 bits, and passes NaN on.
  const float scale = greater(largest(peak) / 32767, sum(total) * 0x1p-23f),
              inverse = 1 / greater(scale, 1e-37f);
  auto code = [&](float value) { return load<Word>(&(value = value * inverse + kRounder)) & 0xffff; };
  for (long i = 0; i < inputs / 2; i += Pairs)
    UNROLLED (int j = 0; j < Pairs; j++) pairs[i + j] = code(x[2 * i + j]) | code(x[2 * i + j + Pairs]) << 16;
  return scale;
}

// Rounds as a TPU or GPU does before each product.
template <>
inline float to_pairs<kBfloat16>(const float* x, long inputs, Word* pairs) {
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  for (long i = 0; i < inputs; i += kLanes) {
    const Halves codes = __builtin_convertvector(encode(kBfloat16, load_some(x + i, inputs - i)), Halves);
    store_some(reinterpret_cast<uint16_t*>(pairs) + i, codes, inputs - i);
  }
  return 1;
}

// ByteBlocks, which have scales of their own, because a few large activations would swamp a whole row.
template <Format F>
float to_bytes(const float* x, long inputs, Word* words) {
  constexpr int Size = ByteBlock::kInputs;
  for (auto* block = reinterpret_cast<ByteBlock*>(words); inputs; inputs -= Size, x += Size, block++) {
    Floats peak = {}, totals = {};
    UNROLLED (int i = 0; i < Size; i += kLanes) peak = greater(peak, magnitude(load(x + i)));
    const float scale = largest(peak) / 127, inverse = 1 / greater(scale, 1e-37f);
    UNROLLED (int i = 0; i < Size; i += kLanes) {
      const Floats v = load(x + i), rounded = (F == kInt4 ? evens_first(v, kEachLane) : v) * inverse + kRounder;
      totals += rounded - kRounder;
      store_low_bytes(block->codes + i, (Words)rounded);
    }
    const float total = sum(totals);
    const Word start = total == total ? int(total) * -byte_offset(F) : 0;
    block->start = sizeof(ByteSums{}[0]) == 2 ? start & 0xffff : start;
    block->scale = scale + total * 0;  // codes cannot hold NaN, so the scale carries it
  }
  return 1;
}
