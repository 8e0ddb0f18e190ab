// Products with packed weights, and lookups in them. linear.py makes the layout.
#include "call.h"
#include "threads.h"
#include "tile.h"

namespace {

constexpr long kBlockBytes = 256 << 10;  // of activations, to stay in the level 2 cache
constexpr int kWidenFrom = 24;           // rows from which decoding a quantized panel only once pays

struct Matrix {
  Format format;
  const Word* words;
  long panels, panel_words, depth;

  Matrix(Buffer buffer, double format_index, long inputs)
      : format(Format(int(format_index))), words(buffer.as<Word>()), panels(buffer.dim(0)),
        panel_words(buffer.dim(1) * kPanel), depth(ceil_div(inputs, per_word(format))) {}

  const Word* panel(long index) const { return words + index * panel_words; }
  const Word* scales(long index) const { return panel(index) + depth * kPanel; }
};

// A quantized panel as a float32 one. A scale for the whole row is left to the caller.
template <Format F> void widen(const Word* panel, long depth, float* out) {
  for (long row = 0; row < depth; row++)
    UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
      Words words = load<Words>(panel + row * kPanel + lane);
      Floats scale = splat(1);
      if (F == kGroupedInt4) scale = group_scale(panel + depth * kPanel + lane, row * per_word(F) / kGroup);
      UNROLL for (int i = 0; i < per_word(F); i++)
        store(out + (row * per_word(F) + i) * kPanel + lane, decode(F, words, i) * scale);
    }
}

// Some rows of x times `span` panels from `first` on.
void multiply_panels(const float* x, long inputs, int rows, const Matrix& matrix, long first, int span,
                     float* out, long outputs) {
  const int count = lesser<long>(span, matrix.panels - first);
  Format format = matrix.format;
  long stride = matrix.panel_words;
  alignas(64) float sums[kTileRows][kTilePanels * kPanel];
  Segment segment = {matrix.panel(first), matrix.panel(first + span)};
  Tile tile = {x, inputs, &segment, 1, matrix.depth, {}, 0, sums[0], kTilePanels * kPanel, false};

  if (scaled(format) && rows >= kWidenFrom) {
    thread_local Scratch scratch;
    float* wide = scratch.get<float>(span * inputs * kPanel);
    for (int p = 0; p < count; p++)
      (format == kInt8 ? widen<kInt8> : widen<kGroupedInt4>)(matrix.panel(first + p), matrix.depth,
                                                             wide + p * inputs * kPanel);
    format = kFloat32, stride = inputs * kPanel, tile.depth = inputs;
    segment.words = reinterpret_cast<Word*>(wide);
  }
  for (int p = 0; p < kTilePanels; p++) tile.offsets[p] = lesser(p, count - 1) * stride;
  // The next panels arrive at an even pace over all the row tiles, so memory and arithmetic overlap.
  tile.ahead_step = ceil_div(matrix.depth * kPanel * sizeof(Word), tile.depth * ceil_div(rows, kTileRows));

  const long columns = lesser<long>(count * kPanel, outputs - first * kPanel);
  for_row_tiles(rows, [&](int row, int tile_rows) {
    tile.x = x + row * inputs;
    multiply(format, tile_rows, tile);
    segment.ahead += tile.ahead_step * tile.depth / sizeof(Word);
    for (int r = 0; r < tile_rows; r++) {
      float* to = out + (row + r) * outputs + first * kPanel;
      for (long c = 0; c < columns; c += kLanes) {
        Floats y = load(sums[r] + c);
        if (matrix.format == kInt8) y *= load(matrix.scales(first + c / kPanel) + c % kPanel);
        if (c + kLanes <= columns) store(to + c, y);
        else memcpy(to + c, &y, (columns - c) * sizeof(float));
      }
    }
  });
}

// In: x, live rows, matrices. Out: a product for each matrix. Settings: each matrix's format.
void linear(Call call) {
  const Buffer x = call.in(0);
  const long inputs = x.dim(1), live = lesser<long>(greater(*call.in(1).as<int>(), 0), x.dim(0));
  for (int m = 0; m < call.outputs(); m++) {
    const long outputs = call.out(m).dim(1);
    memset(call.out(m).as<float>() + live * outputs, 0, (x.dim(0) - live) * outputs * sizeof(float));
  }
  if (live == 0) return;

  const long most_rows = greater<long>(kBlockBytes / (inputs * sizeof(float)), 8 * kTileRows);
  const long block_rows = ceil_div(ceil_div(live, ceil_div(live, most_rows)), kTileRows) * kTileRows;
  const int span = tile_panels(lesser<long>(live, kTileRows));
  auto spans = [&](int m) { return ceil_div(call.in(2 + m).dim(0), span); };
  long per_block = 0;
  for (int m = 0; m < call.outputs(); m++) per_block += spans(m);

  parallel_for(ceil_div(live, block_rows) * per_block, [&](long task) {
    long row = task / per_block * block_rows, index = task % per_block;
    int m = 0;
    while (index >= spans(m)) index -= spans(m++);
    const long outputs = call.out(m).dim(1);
    multiply_panels(x.as<float>() + row * inputs, inputs, lesser(block_rows, live - row),
                    Matrix(call.in(2 + m), call.setting(m), inputs), index * span, span,
                    call.out(m).as<float>() + row * outputs, outputs);
  });
}

// In: matrix, row numbers. Out: those rows. Settings: the format.
void rows(Call call) {
  const long inputs = call.out(0).dim(1);
  const Matrix matrix(call.in(0), call.setting(0), inputs);
  const int fields = per_word(matrix.format);
  parallel_for(call.out(0).dim(0), [&](long token) {
    long id = lesser<long>(greater(call.in(1).as<int>()[token], 0), matrix.panels * kPanel - 1);
    const int lane = id % kLanes, vector = id % kPanel - lane;
    const Word *words = matrix.panel(id / kPanel) + vector, *scales = matrix.scales(id / kPanel) + vector;
    float* out = call.out(0).as<float>() + token * inputs;
    for (long row = 0; row < matrix.depth; row++)
      for (int i = 0; i < fields; i++) {
        Floats w = decode(matrix.format, load<Words>(words + row * kPanel), i);
        if (matrix.format == kInt8) w *= load(scales);
        if (matrix.format == kGroupedInt4) w *= group_scale(scales, row * fields / kGroup);
        *out++ = w[lane];
      }
  });
}

}  // namespace

HANDLER(linear)
HANDLER(rows)
EXPORT void jkv_set_threads(int count) { thread_count = count; }
