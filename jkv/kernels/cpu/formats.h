// How numbers are stored. Weights, keys and values all lie in panels: rows of 16 words, one word for each
// of 16 outputs, where a word holds consecutive inputs, the first in its low bits. Decoding needs no
// shuffle, so one layout suits every vector width.
#pragma once
#include "simd.h"

constexpr int kPanel = 16;
constexpr int kGroup = 32;  // inputs that share a scale in kGroupedInt4

// In the order of FORMATS in library.py.
enum Format { kFloat32, kBfloat16, kInt8, kFp8, kInt4, kGroupedInt4 };

constexpr int bits(Format f) { return f == kFloat32 ? 32 : f == kBfloat16 ? 16 : f <= kFp8 ? 8 : 4; }
constexpr int per_word(Format f) { return 32 / bits(f); }
constexpr bool scaled(Format f) { return f >= kInt8; }

// int8 codes are left at the top of the word, which saves an instruction in the inner loop.
constexpr float gain(Format f) { return f == kInt8 ? 0x1p24f : 1; }

// Field i of each word times the format's gain, before any scale.
INLINE Floats decode(Format f, Words words, int i) {
  Words top = words << (32 - bits(f) * (i + 1));
  if (f == kFloat32) return (Floats)words;
  if (f == kBfloat16) return (Floats)(i ? words & 0xffff0000 : top);
  if (f == kInt8) return __builtin_convertvector((Ints)top_byte(words, i), Floats);
  if (f != kFp8) return __builtin_convertvector((Ints)top >> (32 - bits(f)), Floats);
  Floats normal = (Floats)((top >> 4 & 0x07f00000) + (120 << 23));
  return with_sign(lesser(normal, 2.f * normal - 0x1p-6f), top);  // the lesser one where it is subnormal
}

// Whether weights of this format are multiplied two inputs at a time.
constexpr bool paired(Format f) { return f == kBfloat16 ? kHasBfloat16Pairs : scaled(f) && kHasIntegerPairs; }

// Field i of each half of each word, for the paired formats.
INLINE Shorts decode_pair(Format f, Words words, int i) {
  return (Shorts)words << (16 - bits(f) * (i + 1)) >> (16 - bits(f));
}

// The nearest code, in the low bits. Scaled formats take values that are already divided by the scale.
INLINE Words encode(Format f, Floats x) {
  auto round_off = [](Words w, int n) { return (w + ((1 << (n - 1)) - 1) + (w >> n & 1)) >> n; };
  if (f == kFloat32) return (Words)x;
  if (f == kBfloat16) return x == x ? round_off((Words)x, 16) : Words{} + 0x7fc0;
  if (f == kInt8) return (Words)(x + kRounder) & 0xff;
  if (f == kInt4) return (Words)(lesser(x, splat(7)) + kRounder) & 0xf;
  Floats size = lesser(magnitude(x), splat(448));
  Words normal = round_off((Words)size, 20) - (120 << 3), subnormal = (Words)(size * 512.f + kRounder) & 0xf;
  return (size < 0x1p-6f ? subnormal : normal) | ((Words)x >> 24 & 0x80);
}

// A weight panel's scales follow its codes. Groups' scales are bfloat16, and so lie two to a word.
INLINE Floats group_scale(const Word* scales, long group) {
  Words pair = load<Words>(scales + group / 2 * kPanel);
  return (Floats)(pair >> (group % 2 * 16) << 16);
}
