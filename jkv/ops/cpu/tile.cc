#include "tile.h"

namespace {

template <Format F, int Rows> void multiply_tile(const Tile& tile) {
  constexpr int Panels = tile_panels(Rows), PerPanel = kPanel / kLanes, Columns = Panels * PerPanel;
  Floats sums[Rows][Columns];
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int c = 0; c < Columns; c++)
      sums[r][c] = tile.add ? load(tile.out + r * tile.out_stride + c * kLanes) : Floats{};

  const float* x = tile.x;
  for (int s = 0; s < tile.segment_count; s++) {
    const Word *words = tile.segments[s].words, *end = words + tile.depth * kPanel;
    const char* ahead = reinterpret_cast<const char*>(tile.segments[s].ahead);
    for (; words < end; words += kPanel, x += per_word(F), ahead += tile.ahead_step) {
      UNROLL for (int p = 0; p < Panels; p++) __builtin_prefetch(ahead + tile.offsets[p] * sizeof(Word));
      UNROLL for (int i = 0; i < per_word(F); i++) {
        // Reading the words again is free; keeping them for the next field would spill the sums.
        if (Rows > 1) asm("" : "+r"(words));
        auto column = [&](int c) __attribute__((always_inline)) {
          long at = tile.offsets[c / PerPanel] + c % PerPanel * kLanes;
          Floats w = decode(F, load<Words>(words + at), i);
          return F == kGroupedInt4 ? w * group_scale(end + at, (x - tile.x) / kGroup) : w;
        };
        // The shorter side stays in registers while the longer one passes by.
        if constexpr (Rows >= Columns) {
          Floats w[Columns];
          UNROLL for (int c = 0; c < Columns; c++) w[c] = column(c);
          UNROLL for (int r = 0; r < Rows; r++)
            UNROLL for (int c = 0; c < Columns; c++) sums[r][c] += w[c] * x[r * tile.x_stride + i];
        } else {
          UNROLL for (int c = 0; c < Columns; c++) {
            Floats w = column(c);
            UNROLL for (int r = 0; r < Rows; r++) sums[r][c] += w * x[r * tile.x_stride + i];
          }
        }
      }
    }
  }

  float* out = tile.out;
  const long stride = tile.out_stride;
  UNROLL for (int r = 0; r < Rows; r++)
    UNROLL for (int c = 0; c < Columns; c++) store(out + r * stride + c * kLanes, sums[r][c]);
}

using Kernel = void (*)(const Tile&);
template <Format F>
constexpr Kernel kByRows[kTileRows] = {multiply_tile<F, 1>, multiply_tile<F, 2>, multiply_tile<F, 3>,
                                       multiply_tile<F, 4>, multiply_tile<F, 5>, multiply_tile<F, 6>};
constexpr const Kernel* kKernels[] = {kByRows<kFloat32>, kByRows<kBfloat16>, kByRows<kInt8>,
                                      kByRows<kFp8>,     kByRows<kInt4>,     kByRows<kGroupedInt4>};

}  // namespace

void multiply(Format format, int rows, const Tile& tile) { kKernels[format][rows - 1](tile); }
