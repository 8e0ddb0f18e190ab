// The vector types, in GCC and Clang's portable extensions. Nothing else knows the instruction set.
#pragma once
#include <cstdint>
#include <cstring>
#include <utility>

#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS
#define APART __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16") for

#if defined(__AVX512BW__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

using Word = uint32_t;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));
typedef Word Words __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE T greater(T a, T b) {
  return a > b ? a : b;
}
INLINE long clamp(long x, long most) { return lesser(greater(x, 0L), most); }
constexpr long ceil_div(long a, long b) { return (a + b - 1) / b; }

template <class V = Floats>
INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}
template <class V>
INLINE void store(void* to, V v) {
  memcpy(to, &v, sizeof v);
}
// The first `count` lanes, or all of them if `count` is larger. Other lanes load as 0.
INLINE Floats load_some(const float* from, long count) {
  if (count >= kLanes) return load(from);
  Floats v = {};
  memcpy(&v, from, count * sizeof(float));
  return v;
}
template <class T, class V>
INLINE void store_some(T* to, V v, long count) {
  count >= kLanes ? store(to, v) : (void)memcpy(to, &v, count * sizeof(T));
}

// Into the level 2 cache. Prefetching a stream into level 1 ties up the slots that loads need.
INLINE void fetch_ahead(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE Floats splat(float x) { return x - Floats{}; }

// sum += a * b. With only 16 registers, a compiler that is free to reorder a tile's updates spills the sums.
INLINE void accumulate(Floats& sum, Floats a, float b) {
#if defined(__FMA__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(splat(b)));
#else
  sum += a * b;
#endif
}

// sum += the dot product of each lane's two 16-bit numbers with those of `pair`: twice the work of an FMA.
#if defined(__AVX2__)
constexpr bool kHasIntegerPairs = true;
INLINE void accumulate(Ints& sum, Shorts a, Word pair) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(Words{} + pair));
#else
  Ints product;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(product)
               : "v"(a), "v"(Words{} + pair));
#endif
}
#else
constexpr bool kHasIntegerPairs = false;
void accumulate(Ints& sum, Shorts a, Word pair);
#endif

// The same for bfloat16. Intel's cores, known here by their AMX, run it no faster than two FMAs.
#if defined(__AVX512BF16__) && !defined(__AMX_TILE__)
constexpr bool kHasBfloat16Pairs = true;
INLINE void accumulate(Floats& sum, Shorts a, Word pair) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(Words{} + pair));
}
#else
constexpr bool kHasBfloat16Pairs = false;
void accumulate(Floats& sum, Shorts a, Word pair);
#endif

// sum += the dot product of each lane's four unsigned bytes with the signed ones of `quad`. Without VNNI a lane
// holds two 16-bit sums, which have room only for a few products with 4-bit numbers.
#if defined(__AVX512VNNI__)
constexpr int kByteProductBits = 8;
using ByteSums = Ints;
INLINE void accumulate(ByteSums& sum, Bytes a, Word quad) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(Words{} + quad));
}
INLINE Ints widen(ByteSums sums) { return sums; }
#elif defined(__AVX2__)
constexpr int kByteProductBits = 4;
using ByteSums = Shorts;
INLINE void accumulate(ByteSums& sum, Bytes a, Word quad) {
  Shorts product;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(product)
               : "v"(a), "v"(Words{} + quad));
}
INLINE Ints widen(ByteSums sums) {
  Ints wide;
  asm("vpmaddwd %2, %1, %0" : "=v"(wide) : "v"(sums), "v"(Shorts{} + 1));
  return wide;
}
#else
constexpr int kByteProductBits = 0;
using ByteSums = Ints;
void accumulate(ByteSums& sum, Bytes a, Word quad);
Ints widen(ByteSums sums);
#endif

// Byte i of each word in the top byte, with zeros below it.
INLINE Words top_byte(Words words, int i) {
#if defined(__AVX2__)
  Words picks = {};
  UNROLLED (int lane = 0; lane < kLanes; lane++) picks[lane] = (lane % 4 * 4 + i) << 24 | 0x808080;
  asm("vpshufb %2, %1, %0" : "=v"(words) : "v"(words), "v"(picks));
  return words;
#else
  return words << (24 - 8 * i) & 0xff000000;
#endif
}

// Stores the low byte of each word. Left to itself, GCC moves them one at a time.
INLINE void store_low_bytes(int8_t* to, Words words) {
#if defined(__AVX512BW__)
  typedef int8_t Codes __attribute__((vector_size(kLanes)));
  Codes codes;
  asm("vpmovdb %1, %0" : "=v"(codes) : "v"(words));
  store(to, codes);
#elif defined(__AVX2__)
  asm("vpshufb %2, %1, %0" : "=v"(words) : "v"(words), "v"(Words{} + 0x0c080400));
  store(to, words[0]), store(to + 4, words[4]);
#else
  UNROLLED (int lane = 0; lane < kLanes; lane++) to[lane] = words[lane];
#endif
}

// Replaces each byte, which must be below 16, with that entry of the table. Only integer pairs need it.
INLINE Words look_up(const int8_t (&table)[16], Words indices) {
#if defined(__AVX2__)
  Words entries = {};
  UNROLLED (int lane = 0; lane < kLanes; lane++) entries[lane] = load<Word>(table + lane % 4 * 4);
  asm("vpshufb %2, %1, %0" : "=v"(indices) : "v"(entries), "v"(indices));
#endif
  return indices;
}

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

// These lanes of a and b, where b's are numbered after a's.
template <int... Index, class V>
INLINE V shuffle(V a, V b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, Ints{Index...});
#endif
}

// The lanes of a and b in turn, from lane `First` of each.
template <int First, int... Lane>
INLINE Words interleave(Words a, Words b, std::integer_sequence<int, Lane...>) {
  return shuffle<(First + Lane / 2 + Lane % 2 * kLanes)...>(a, b);
}

// Of every eight lanes, the even ones and then the odd ones.
template <int... Lane>
INLINE Floats evens_first(Floats v, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane / 8 * 8 + Lane % 4 * 2 + Lane % 8 / 4)...>(v, v);
}

INLINE void transpose(Words (&rows)[kLanes]) {
  UNROLLED (int round = 1; round < kLanes; round *= 2) {
    Words next[kLanes];
    UNROLLED (int i = 0; i < kLanes / 2; i++) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], kEachLane);
      next[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEachLane);
    }
    UNROLLED (int i = 0; i < kLanes; i++) rows[i] = next[i];
  }
}

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
INLINE Floats with_sign(Floats x, Words sign) { return (Floats)((Words)x | (sign & 0x80000000)); }

template <int Half = kLanes / 2, class Combine, int... Lane>
INLINE float reduce(Floats v, Combine combine, std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Half == 0)
    return v[0];
  else
    return reduce<Half / 2>(combine(v, shuffle<(Lane ^ Half)...>(v, v)), combine, lanes);
}
INLINE float sum(Floats v) {
  return reduce(v, [](Floats a, Floats b) ALWAYS { return a + b; }, kEachLane);
}
INLINE float largest(Floats v) {
  return reduce(v, [](Floats a, Floats b) ALWAYS { return greater(a, b); }, kEachLane);
}

// True in lane i where bit i is set.
INLINE Ints lanes_of(Word bits) {
  static const Word kBit[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  return (load<Words>(kBit) & bits) != 0;
}

// Adding this leaves the nearest integer, ties to even, in the low bits of a float.
constexpr float kRounder = 0x1.8p23f;

constexpr float kLog2e = 1.44269504f, kLn2 = 0.693147181f;

// 2^x for x <= 0, within 2e-7. Tiny results become 0, because denormals are slow. NaN stays NaN.
INLINE Floats exp2_negative(Floats x) {
  Floats rounded = x + kRounder, r = x - (rounded - kRounder);
  Floats fit = ((0.00132186978f * r + 0.00967174403f) * r + 0.0555089347f) * r + 0.240222373f;
  fit = (fit * r + 0.693146855f) * r + 1.f;
  return x < -90.f ? Floats{} : fit * (Floats)(((Words)rounded + 127) << 23);
}

INLINE Floats tanh(Floats x) {
  Floats e = exp2_negative(-2 * kLog2e * magnitude(x)), s = x * x;
  // Near 0 the quotient cancels, so the series takes over.
  Floats series = x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  return s < 0.0625f ? series : with_sign((1.f - e) / (1.f + e), (Words)x);
}

INLINE Floats sigmoid(Floats x) {
  const Floats e = exp2_negative(-kLog2e * magnitude(x));
  return (x < 0 ? e : splat(1)) / (1.f + e);
}
