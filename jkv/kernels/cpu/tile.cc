#include "tile.h"

#include <type_traits>

namespace {

constexpr int kPerPanel = kPanel / kLanes;

// Makes the compiler read through a pointer again. That is nearly free, while keeping values spills the sums.
template <class T>
INLINE void forget(const T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// Adds the outer product of one input of each row and one vector of each column.
template <class Sum, int Rows, int Columns, class Input, class Column>
INLINE void update(Sum (&sums)[Rows][Columns], const Input*& x, long stride, Column column) {
  constexpr int Held = Columns < kAccumulators / kTileRows ? Columns : kAccumulators / kTileRows;
  UNROLLED (int first = 0; first < Columns; first += Held) {
    decltype(column(0)) w[Held];
    UNROLLED (int c = 0; c < Held; c++) w[c] = column(first + c);
    UNROLLED (int r = 0; r < Rows; r++) {
      const Input input = x[r * stride];
      UNROLLED (int c = 0; c < Held; c++) accumulate(sums[r][first + c], w[c], input);
    }
  }
  x++;
}

INLINE long column_offset(const Tile& tile, int c) {
  return tile.offsets[c / kPerPanel] + c % kPerPanel * kLanes;
}

template <int Panels>
INLINE void prefetch(const Tile& tile, const char*& ahead) {
  UNROLLED (int p = 0; p < Panels; p++) fetch_ahead(ahead + tile.offsets[p] * sizeof(Word));
  ahead += tile.ahead_step;
}

template <Format F, int Rows>
APART void float_tile(const Tile& given) {
  constexpr int Panels = tile_panels(Rows), Columns = Panels * kPerPanel, Fields = per_word(F);
  const Tile tile = given;
  Floats sums[Rows][Columns];
  UNROLLED (int r = 0; r < Rows; r++)
    UNROLLED (int c = 0; c < Columns; c++)
      sums[r][c] = tile.add ? load(tile.out + r * tile.out_stride + c * kLanes) * gain(F) : Floats{};

  const float *first = static_cast<const float*>(tile.x), *x = first;
  for (int s = 0; s < tile.segment_count; s++) {
    const Word *words = tile.segments[s].words, *end = words + tile.depth * kPanel;
    const char* ahead = reinterpret_cast<const char*>(tile.segments[s].ahead);
    for (; words < end; words += kPanel) {
      prefetch<Panels>(tile, ahead);
      UNROLLED (int i = 0; i < Fields; i++) {
        if (Rows * Columns > kAccumulators / 2) forget(words);
        update(sums, x, tile.x_stride, [&](int c) ALWAYS {
          Floats w = decode(F, load<Words>(words + column_offset(tile, c)), i);
          return F == kGroupedInt4 ? w * group_scale(end + column_offset(tile, c), (x - first) / kGroup) : w;
        });
      }
    }
  }

  UNROLLED (int r = 0; r < Rows; r++)
    UNROLLED (int c = 0; c < Columns; c++)
      store(tile.out + r * tile.out_stride + c * kLanes, sums[r][c] / gain(F));
}

template <Format F, int Rows>
APART void pair_tile(const Tile& given) {
  constexpr int Panels = tile_panels(Rows), Columns = Panels * kPerPanel, Pairs = per_word(F) / 2;
  const Tile tile = given;
  const Word *x = static_cast<const Word*>(tile.x), *words = tile.segments->words,
             *end = words + tile.depth * kPanel;
  const char* ahead = reinterpret_cast<const char*>(tile.segments->ahead);
  const long group_words = (F == kGroupedInt4 ? kGroup / per_word(F) : tile.depth) * kPanel;
  for (long group = 0; words < end; group++) {
    std::conditional_t<F == kBfloat16, Floats, Ints> sums[Rows][Columns] = {};
    for (const Word* group_end = words + group_words; words < group_end; words += kPanel) {
      prefetch<Panels>(tile, ahead);
      UNROLLED (int i = 0; i < Pairs; i++) {
        if (Rows * Columns > kAccumulators / 2) forget(words);
        update(sums, x, tile.x_stride,
               [&](int c) ALWAYS { return decode_pair(F, load<Words>(words + column_offset(tile, c)), i); });
      }
    }
    UNROLLED (int c = 0; c < Columns; c++) {
      const Floats scale = F == kGroupedInt4 ? group_scale(end + column_offset(tile, c), group) : splat(1);
      UNROLLED (int r = 0; r < Rows; r++) {
        float* out = tile.out + r * tile.out_stride + c * kLanes;
        store(out, __builtin_convertvector(sums[r][c], Floats) * scale + (group ? load(out) : Floats{}));
      }
    }
  }
}

template <Format F, bool Pairs, int Rows = kTileRows>
INLINE void dispatch(int rows, const Tile& tile) {
  if constexpr (Rows > 1)
    if (rows < Rows) return dispatch<F, Pairs, Rows - 1>(rows, tile);
  if constexpr (!Pairs)
    float_tile<F, Rows>(tile);
  else if constexpr (paired(F))
    pair_tile<F, Rows>(tile);
}

}  // namespace

void multiply(Format format, int rows, const Tile& tile) {
  switch (format) {
    case kFloat32:
      return dispatch<kFloat32, false>(rows, tile);
    case kBfloat16:
      return dispatch<kBfloat16, false>(rows, tile);
    case kInt8:
      return dispatch<kInt8, false>(rows, tile);
    case kFp8:
      return dispatch<kFp8, false>(rows, tile);
    case kInt4:
      return dispatch<kInt4, false>(rows, tile);
    case kGroupedInt4:
      if constexpr (!paired(kGroupedInt4)) dispatch<kGroupedInt4, false>(rows, tile);
  }
}

void multiply_pairs(Format format, int rows, const Tile& tile) {
  if (format == kBfloat16) return dispatch<kBfloat16, true>(rows, tile);
  format == kInt8 ? dispatch<kInt8, true>(rows, tile) : dispatch<kGroupedInt4, true>(rows, tile);
}
