#include "tile.h"

#include <cstddef>
#include <type_traits>

namespace {

constexpr int kPerPanel = kPanel / kLanes;

// Makes the compiler read through a pointer again. That is nearly free, while keeping values spills the sums.
template <class T>
INLINE void forget(const T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// Leaves the registers to the sums, unless there are few.
template <int Rows, int Columns>
INLINE void keep_in_memory(Floats (&totals)[Rows][Columns]) {
  if (Rows * Columns > kAccumulators / 4) asm volatile("" : "+m"(totals));
}

// An initializer would call memset, which costs 2% of a prefill.
template <int Rows, int Columns>
INLINE void clear(Floats (&totals)[Rows][Columns]) {
  UNROLLED (int r = 0; r < Rows; r++)
    UNROLLED (int c = 0; c < Columns; c++) totals[r][c] = Floats{};
}

template <int Rows, int Columns>
INLINE void write_out(const Tile& tile, const Floats (&totals)[Rows][Columns]) {
  UNROLLED (int r = 0; r < Rows; r++)
    UNROLLED (int c = 0; c < Columns; c++) store(tile.out + r * tile.out_stride + c * kLanes, totals[r][c]);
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

  const float* x = static_cast<const float*>(tile.x);
  for (int s = 0; s < tile.segment_count; s++) {
    const Word *words = tile.segments[s].words, *end = words + tile.depth * kPanel;
    const char* ahead = reinterpret_cast<const char*>(tile.segments[s].ahead);
    for (; words < end; words += kPanel) {
      prefetch<Panels>(tile, ahead);
      UNROLLED (int i = 0; i < Fields; i++) {
        if (Rows * Columns > kAccumulators / 2) forget(words);
        update(sums, x, tile.x_stride,
               [&](int c) ALWAYS { return decode(F, load<Words>(words + column_offset(tile, c)), i); });
      }
    }
  }

  UNROLLED (int r = 0; r < Rows; r++)
    UNROLLED (int c = 0; c < Columns; c++)
      store(tile.out + r * tile.out_stride + c * kLanes, sums[r][c] / gain(F));
}

template <Format F, int Rows>
APART void group_tile(const Tile& given, Groups groups) {
  constexpr int Panels = tile_panels(Rows), Columns = Panels * kPerPanel, Steps = per_word(F) / (1 + paired(F));
  const Tile tile = given;
  auto* x = static_cast<const std::conditional_t<paired(F), Word, float>*>(tile.x);
  const Word *words = tile.segments->words, *end = words + tile.depth * kPanel;
  const char* ahead = reinterpret_cast<const char*>(tile.segments->ahead);
  Floats totals[Rows][Columns];
  clear(totals);
  for (long group = 0; words < end; group++) {
    std::conditional_t<paired(F) && scaled(F), Ints, Floats> sums[Rows][Columns] = {};
    for (const Word* group_end = words + groups.depth * kPanel; words < group_end; words += kPanel) {
      prefetch<Panels>(tile, ahead);
      UNROLLED (int i = 0; i < Steps; i++) {
        if (Rows * Columns > kAccumulators / 2) forget(words);
        update(sums, x, tile.x_stride, [&](int c) ALWAYS {
          const Words codes = load<Words>(words + column_offset(tile, c));
          if constexpr (paired(F))
            return decode_pair(F, codes, i);
          else
            return decode(F, codes, i);
        });
      }
    }
    UNROLLED (int c = 0; c < Columns; c++) {
      Floats scale = scaled(F) ? group_scale(F, groups, end + column_offset(tile, c), group) : splat(1);
      scale /= paired(F) ? pair_gain(F) : gain(F);
      UNROLLED (int r = 0; r < Rows; r++) totals[r][c] += __builtin_convertvector(sums[r][c], Floats) * scale;
    }
    keep_in_memory(totals);
  }
  write_out(tile, totals);
}

template <Format F, int Rows>
APART void byte_tile(const Tile& given, Groups groups) {
  constexpr int Panels = tile_panels(Rows), Columns = Panels * kPerPanel, Steps = per_word(F) / 4,
                Depth = ByteBlock::kInputs / per_word(F);
  const Tile tile = given;
  auto* x = static_cast<const Word*>(tile.x);
  const Word *words = tile.segments->words, *end = words + tile.depth * kPanel;
  const char* ahead = reinterpret_cast<const char*>(tile.segments->ahead);
  Floats totals[Rows][Columns];
  clear(totals);
  for (long group = 0; words < end; group++)
    for (const Word* group_end = words + groups.depth * kPanel; words < group_end;) {
      auto block = [&, first = x](int r) ALWAYS { return reinterpret_cast<const ByteBlock*>(first + r * tile.x_stride); };
      ByteSums sums[Rows][Columns];
      UNROLLED (int r = 0; r < Rows; r++)
        UNROLLED (int c = 0; c < Columns; c++) sums[r][c] = (ByteSums)(Words{} + block(r)->start);
      x += offsetof(ByteBlock, codes) / sizeof(Word);
      UNROLLED (int row = 0; row < Depth; row++, words += kPanel) {
        prefetch<Panels>(tile, ahead);
        UNROLLED (int i = 0; i < Steps; i++) {
          if (Rows * Columns > kAccumulators / 2) forget(words);
          update(sums, x, tile.x_stride,
                 [&](int c) ALWAYS { return decode_quad(F, load<Words>(words + column_offset(tile, c)), i); });
        }
      }
      UNROLLED (int c = 0; c < Columns; c++) {
        const Floats scale = group_scale(F, groups, end + column_offset(tile, c), group);
        UNROLLED (int r = 0; r < Rows; r++)
          totals[r][c] += __builtin_convertvector(widen(sums[r][c]), Floats) * block(r)->scale * scale;
      }
      keep_in_memory(totals);
    }
  write_out(tile, totals);
}

// Calls run(rows) with the count as a constant.
template <int Rows = kTileRows, class Run>
INLINE void with_rows(int rows, Run run) {
  if constexpr (Rows > 1)
    if (rows < Rows) return with_rows<Rows - 1>(rows, run);
  run(std::integral_constant<int, Rows>());
}

template <Format F>
INLINE void floats(int rows, const Tile& tile) {
  with_rows(rows, [&](auto count) { float_tile<F, count>(tile); });
}

template <Format F>
INLINE void grouped(int rows, const Tile& tile, Groups groups) {
  if constexpr (scaled(F) || paired(F)) with_rows(rows, [&](auto count) { group_tile<F, count>(tile, groups); });
}

template <Format F>
INLINE void bytes(int rows, const Tile& tile, Groups groups) {
  if constexpr (takes_bytes(F)) with_rows(rows, [&](auto count) { byte_tile<F, count>(tile, groups); });
}

}  // namespace

void multiply(Format format, int rows, const Tile& tile) {
  if (format == kFloat32) floats<kFloat32>(rows, tile);
  if (format == kBfloat16) floats<kBfloat16>(rows, tile);
  if (format == kInt8) floats<kInt8>(rows, tile);
  if (format == kFp8) floats<kFp8>(rows, tile);
  if (format == kInt4) floats<kInt4>(rows, tile);
}

void multiply_groups(Format format, int rows, const Tile& tile, Groups groups) {
  if (format == kBfloat16) grouped<kBfloat16>(rows, tile, groups);
  if (format == kInt8) grouped<kInt8>(rows, tile, groups);
  if (format == kFp8) grouped<kFp8>(rows, tile, groups);
  if (format == kInt4) grouped<kInt4>(rows, tile, groups);
  if (format == kFp4) grouped<kFp4>(rows, tile, groups);
}

void multiply_bytes(Format format, int rows, const Tile& tile, Groups groups) {
  if (format == kInt8) bytes<kInt8>(rows, tile, groups);
  if (format == kInt4) bytes<kInt4>(rows, tile, groups);
}
