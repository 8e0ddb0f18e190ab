// Ragged paged attention. A task is some queries of one sequence and KV head over a range of keys. It walks
// the keys in blocks with a running softmax; the query heads of a group are rows of the same products.
#include "pages.h"
#include "threads.h"
#include "tile.h"

namespace {

constexpr int kTaskRows = 48, kBlockStrips = 8, kBlockKeys = kBlockStrips * kPanel;
constexpr Word kWholeStrip = 0xffff;
constexpr int kSplitKeys = 256;  // a shorter range is not worth a task of its own

// Scoring in pallas_kernels/attention/interface.py. A soft cap or stride of 0 is none. Scores are in base 2.
struct Scoring {
  float scale, soft_cap;
  long window, stride, start, stop;

  long begin(long query) const { return stride ? start : greater(start, query - window + 1); }
  long end(long query) const { return lesser(stop, query + 1); }

  // Bit i is set if the query sees key `first + i`, for i below `count`.
  Word visible(long query, long first, int count) const {
    if (count == kPanel && first >= start && first > query - window && first + kPanel <= end(query))
      return kWholeStrip;
    auto below = [&](long key) { return (Word{1} << clamp(key - first, count)) - 1; };
    Word seen = ~below(query - window + 1);
    if (stride)
      for (long i = (stride - first % stride) % stride; i < count; i += stride) seen |= 1 << i;
    return seen & below(end(query)) & ~below(start);
  }
};

struct Task {
  const int* table;
  int head, heads, token, tokens;
  long position;    // of the first query
  long begin, end;  // keys
  int parts;        // how many tasks, from this one on, share these queries; 0 in all but the first
  float* partial;   // where one of several parts leaves each row's output and log-sum-exp
};

struct Block {
  int strips;
  bool masked;  // whether some query misses some key
  const Word* words[kBlockStrips];
  Word any[kBlockStrips];  // the keys that some query sees
  Word seen[kBlockStrips][kTaskRows];
};

// A task's room for one block, and its running softmax, with an entry for each row.
struct Rows {
  float* scores;
  Word* copies;
  float *queries, *sums, *totals, *peaks;
};

void scale(const float* from, float factor, int size, float* to) {
  int c = 0;
  for (; c + kLanes <= size; c += kLanes) store(to + c, load(from + c) * factor);
  for (; c < size; c++) to[c] = from[c] * factor;
}

struct Attention {
  Pool pool;
  Scoring scoring;
  int group;
  const float* queries;
  float *out, *lse;
  const int* places;  // of a latent's channels among the sums
  int value_channels = pool.value_channels();
  long value_words = value_channels * kPanel / per_word(pool.format);  // in a strip
  int width = ceil_div(greater(value_channels, pool.dim), kTilePanels * kPanel) * kTilePanels * kPanel;  // of a row

  // A task's rows run through its heads, then its tokens, then the group.
  long index(const Task& task, int row) const {
    const int token = task.token + row / group % task.tokens, head = task.head + row / group / task.tokens;
    return (token * pool.kv_heads + head) * group + row % group;
  }

  // Collects the next strips that some query sees, and advances `key`. Other pages may be stale.
  void next_block(const Task& task, long& key, Block& block) const {
    // Blocks are of one size, because each prefetches only as many strips as it has itself.
    const int left = greater(ceil_div(task.end - key, kPanel), 1L),
              most = ceil_div(left, ceil_div(left, kBlockStrips));
    block.masked = false;
    for (block.strips = 0; key < task.end && block.strips < most;) {
      const int column = int(key) / pool.page_size, offset = int(key) % pool.page_size;
      const int count = lesser(kPanel, pool.page_size - offset), s = block.strips;
      block.any[s] = 0;
      for (int t = 0; t < task.tokens; t++) {
        block.any[s] |= block.seen[s][t] = scoring.visible(task.position + t, key, count);
        block.masked |= block.seen[s][t] != kWholeStrip;
      }
      key += count;
      if (!block.any[s]) continue;
      const long page = clamp(task.table[column], pool.pages - 1);
      block.words[block.strips++] = pool.strip(page, task.head, offset / kPanel);
    }
  }

  // A copy of a strip's values with unseen tokens zeroed, since a zero weight would not hide NaN.
  const Word* seen_values(const Word* values, Word seen, Word* copy) const {
    const int depth = kPanel / per_word(pool.format);
    for (int row = 0; row < depth; row++) {
      Word keep = -(seen >> row & 1);
      if (pool.format == kBfloat16)
        keep = (seen >> 2 * row & 1) * 0xffff | (seen >> 2 * row & 2) * 0x7fff8000;
      for (long at = row * kPanel; at < value_words; at += depth * kPanel)
        UNROLLED (int c = 0; c < kPanel; c += kLanes)
          store(copy + at + c, load<Words>(values + at + c) & keep);
    }
    return copy;
  }

  // Turns one row's products into weights, and rescales what it has summed so far to the new peak.
  void softmax(const Block& block, int token, float* scores, float& peak, float* total, float* sums) const {
    const int strips = block.strips;
    const long key_scales = pool.key_scales, value_scales = pool.value_scales;
    auto update = [&](auto change) ALWAYS {
      for (int s = 0; s < strips; s++)
        UNROLLED (int c = 0; c < kPanel; c += kLanes)
          store(scores + s * kPanel + c, change(load(scores + s * kPanel + c), s, c));
    };
    if (scaled(pool.format))
      update([&](Floats x, int s, int c) { return x * load(block.words[s] + key_scales + c); });
    if (const float cap = scoring.soft_cap) update([&](Floats x, int, int) { return cap * tanh(x / cap); });
    if (block.masked)
      update([&](Floats x, int s, int c) {
        return lanes_of(block.seen[s][token] >> c) ? x : splat(-kInfinity);
      });

    Floats top = splat(peak);
    for (int s = 0; s < strips; s++) {
      Floats strip_top = load(scores + s * kPanel);
      UNROLLED (int c = kLanes; c < kPanel; c += kLanes)
        strip_top = greater(strip_top, load(scores + s * kPanel + c));
      top = greater(strip_top, top);
    }
    const float new_peak = largest(top), shift = new_peak == -kInfinity ? 0 : new_peak;
    Floats running = load(total);
    if (new_peak != peak) {
      const Floats decay = exp2_negative(splat(peak - shift));
      running *= decay;
      for (int c = 0, size = value_channels; c < size; c += kLanes) store(sums + c, load(sums + c) * decay);
      peak = new_peak;
    }
    update([&](Floats x, int, int) {
      const Floats weight = exp2_negative(x - shift);
      running += weight;
      return weight;
    });
    store(total, running);
    if (scaled(pool.format))
      update([&](Floats x, int s, int c) {
        return x == 0 ? Floats{} : x * load(block.words[s] + value_scales + c);
      });
  }

  // Adds one head's block to `rows` rows, from `first` on. `next` holds the strips that are read after it.
  void read(const Block& block, const Word* const* next, const Rows& state, int first, int rows) const {
    const int value_panels = value_channels / kPanel, depth = kPanel / per_word(pool.format);
    // Reading keys prefetches their values, and reading values prefetches the next keys.
    Segment values[kBlockStrips];
    for (int s = 0; s < block.strips; s++) {
      values[s] = {block.words[s] + pool.half, next[s]};
      if (scaled(pool.format)) {
        __builtin_prefetch(block.words[s] + pool.key_scales);
        __builtin_prefetch(block.words[s] + pool.value_scales);
      }
      if (pool.latent) {
        values[s].words = state.copies + s * value_words;
        pool.latent_values(block.words[s], state.copies + s * value_words);
        for (long at = value_words; at < pool.half; at += kPanel) fetch_ahead(values[s].ahead + at);
      }
    }
    for_row_tiles(rows, [&](int row, int count) {
      const int span = tile_panels(count), line = kPanel * sizeof(Word), at = first + row;
      Segment keys = {block.words[0], block.words[0] + (pool.latent ? 0 : pool.half)};
      Tile tile = {state.queries + at * width, width, &keys, 1, pool.half / kPanel, {}, line, nullptr, kBlockKeys, false};
      for (int s = 0; s < block.strips; s += span) {
        for (int p = 0; p < span; p++) tile.offsets[p] = block.words[lesser(s + p, block.strips - 1)] - keys.words;
        tile.out = state.scores + s * kPanel;
        multiply(pool.format, count, tile);
      }
      for (int r = 0; r < count; r++)
        softmax(block, (row + r) / group, state.scores + r * kBlockKeys, state.peaks[at + r],
                state.totals + (at + r) * kPanel, state.sums + (at + r) * width);
      for (int s = 0; s < block.strips && row == 0 && block.masked && !scaled(pool.format); s++)
        if (block.any[s] != kWholeStrip)
          values[s].words = seen_values(values[s].words, block.any[s], state.copies + s * value_words);
      tile = {state.scores, kBlockKeys, values, block.strips, depth, {}, line, nullptr, width, true};
      for (int panel = 0; panel < value_panels; panel += span) {
        for (int p = 0; p < span; p++) tile.offsets[p] = lesser(panel + p, value_panels - 1) * depth * kPanel;
        tile.out = state.sums + at * width + panel * kPanel;
        multiply(pool.format, count, tile);
      }
    });
  }

  void run(const Task& task, const Task& following) const {
    const int head_rows = task.tokens * group, rows = task.heads * head_rows, dim = pool.dim,
              value_dim = pool.value_dim;
    thread_local Scratch scratch;
    const long per_row = 2 * width + kPanel + 1;
    float* room = scratch.get<float>(kTileRows * kBlockKeys + kBlockStrips * value_words + rows * per_row);
    auto take = [&](long count) { return std::exchange(room, room + count); };
    const Rows state = {take(kTileRows * kBlockKeys), reinterpret_cast<Word*>(take(kBlockStrips * value_words)),
                        take(rows * width), take(rows * width), take(rows * kPanel), take(rows)};

    memset(state.queries, 0, rows * per_row * sizeof(float));
    for (int row = 0; row < rows; row++) {
      scale(queries + index(task, row) * dim, scoring.scale, dim, state.queries + row * width);
      state.peaks[row] = -kInfinity;
    }

    Block blocks[2];
    long key = task.begin;
    next_block(task, key, blocks[0]);
    for (int b = 0, more = blocks[0].strips; more; b ^= 1) {
      Block &block = blocks[b], &next = blocks[b ^ 1];
      next_block(task, key, next);
      if (!(more = next.strips)) next_block(following, key = following.begin, next);  // only to prefetch it
      for (int head = 0; head < task.heads; head++) {
        const Word* ahead[kBlockStrips];
        for (int s = 0; s < block.strips; s++)
          ahead[s] = head + 1 < task.heads ? block.words[s] + pool.strips * pool.strip_words
                     : s < next.strips     ? next.words[s]
                                           : block.words[s];
        read(block, ahead, state, head * head_rows, head_rows);
        memcpy(block.words, ahead, block.strips * sizeof *ahead);
      }
    }

    for (int row = 0; row < rows; row++) {
      float* to = task.partial ? task.partial + row * (value_dim + 1) : out + index(task, row) * value_dim;
      const float total = sum(load(state.totals + row * kPanel)), inverse = total == 0 ? 0 : 1 / total;
      if (pool.latent)
        for (int c = 0; c < value_dim; c++) to[c] = state.sums[row * width + places[c]] * inverse;
      else
        scale(state.sums + row * width, inverse, dim, to);
      (task.partial ? to[value_dim] : lse[index(task, row)]) = state.peaks[row] * kLn2 + __builtin_logf(total);
    }
  }

  void merge(const Task* parts) const {
    const int dim = pool.value_dim;
    for (int row = 0; row < parts->heads * parts->tokens * group; row++) {
      auto part = [&](int p) { return parts[p].partial + row * (dim + 1); };
      float peak = -kInfinity, total = 0, *to = out + index(*parts, row) * dim;
      for (int p = 0; p < parts->parts; p++) peak = greater(peak, part(p)[dim]);
      if (peak == -kInfinity) peak = 0;
      memset(to, 0, dim * sizeof(float));
      for (int p = 0; p < parts->parts; p++) {
        const float weight = __builtin_expf(part(p)[dim] - peak);
        total += weight;
        for (int c = 0; c < dim; c++) to[c] += weight * part(p)[c];
      }
      for (int c = 0; c < dim && total != 0; c++) to[c] /= total;
      lse[index(*parts, row)] = peak + __builtin_logf(total);
    }
  }
};

// In: pool, queries, then the fields of Ragged. Out: output, log-sum-exp. Settings: Pool's, then Scoring's.
void attend(Call call) {
  const Buffer queries = call.in(1), table = call.in(2);
  const Pool pool(call.in(0), call, queries.dim(2));
  const Scoring scoring = {float(call.setting(3) * kLog2e), float(call.setting(4) * kLog2e),
                           long(call.setting(5)),           long(call.setting(6)),
                           long(call.setting(7)),           long(call.setting(8))};
  const int heads = queries.dim(1), group = heads / pool.kv_heads,
            task_tokens = greater(kTaskRows / group, 1);
  thread_local Scratch place_memory;
  int* places = place_memory.get<int>(pool.latent);
  for (int c = 0; c < pool.latent; c++) places[c] = pool.latent_place(c);
  const Attention attention = {
      pool, scoring, group, queries.as<float>(), call.out(0).as<float>(), call.out(1).as<float>(), places};
  const int *table_row = call.in(3).as<int>(), *query_start = call.in(4).as<int>(),
            *kv_len = call.in(5).as<int>();
  const int sequences = clamp(*call.in(6).as<int>(), call.in(3).dim(0));
  auto start = [&](int s) { return int(clamp(query_start[s], queries.dim(0))); };

  const long shares = thread_count > 1 ? 4 * thread_count : 0;
  auto for_tasks = [&](auto visit) {
    for (int s = 0; s < sequences; s++) {
      const int* pages = table.as<int>() + clamp(table_row[s], table.dim(0) - 1) * table.dim(1);
      // A page's heads lie side by side, so reading them together makes the runs of memory longer.
      // It also makes fewer tasks, which only plenty of work can afford.
      const bool plenty = sequences >= 2 * shares || kv_len[s] >= shares * kSplitKeys;
      const int most = plenty ? greater(task_tokens / greater(start(s + 1) - start(s), 1), 1) : 1;
      for (int head = 0; head < pool.kv_heads; head += most)
        for (int token = start(s); token < start(s + 1); token += task_tokens) {
          const int tokens = lesser(task_tokens, start(s + 1) - token);
          const long position = kv_len[s] - (start(s + 1) - token);
          const long begin = scoring.begin(position) / pool.page_size * pool.page_size;
          const long end = lesser(scoring.end(position + tokens - 1), table.dim(1) * pool.page_size);
          const int together = lesser<int>(most, pool.kv_heads - head);
          visit(Task{pages, head, together, token, tokens, position, begin, greater(begin, end), 1, nullptr});
        }
    }
  };
  // A task that holds much of the work is split by keys, so that one sequence or one head fills every thread.
  auto cost = [](const Task& task) { return task.heads * task.tokens * (task.end - task.begin); };
  long total_cost = 1, count = 0;
  for_tasks([&](const Task& task) { total_cost += cost(task), count++; });
  const long partial_size = task_tokens * group * (pool.value_dim + 1);
  thread_local Scratch task_memory, partial_memory;
  Task* tasks = task_memory.get<Task>(count + shares);
  float* partial = partial_memory.get<float>(2 * shares * partial_size);
  count = 0;
  for_tasks([&](const Task& whole) {
    const long keys = whole.end - whole.begin, pages = ceil_div(keys, pool.page_size);
    const long parts = greater(1L, lesser(ceil_div(cost(whole) * shares, total_cost), keys / kSplitKeys));
    for (long p = 0; p < parts; p++) {
      Task& task = tasks[count++] = whole;
      task.begin = whole.begin + pages * p / parts * pool.page_size;
      task.end = lesser(whole.end, whole.begin + pages * (p + 1) / parts * pool.page_size);
      task.parts = p ? 0 : parts;
      if (parts > 1) task.partial = partial, partial += partial_size;
    }
  });

  parallel_for(count, [&](long i) { attention.run(tasks[i], tasks[(i + 1) % count]); });
  for (long i = 0; i < count; i++)
    if (tasks[i].parts > 1) attention.merge(tasks + i);
  // Padding gets zeros, because whatever was there could be denormal and slow down the ops that follow.
  const long live = start(sequences) * long{heads}, padding = queries.dim(0) * heads - live;
  memset(attention.out + live * pool.value_dim, 0, padding * pool.value_dim * sizeof(float));
  memset(attention.lse + live, 0, padding * sizeof(float));
}

}  // namespace

HANDLER(attend)
