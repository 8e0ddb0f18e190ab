// The page pool: words of shape [pages, kv_heads, strips, strip words]. A strip is 16 tokens of one head:
//   keys    one panel, with tokens as its outputs
//   values  a panel for every 16 channels, with tokens as its inputs
//   scales  16 floats for the keys, then 16 for the values, in scaled formats only
#pragma once
#include "call.h"
#include "formats.h"

struct Pool {
  Word* words;
  long pages, kv_heads, strips, strip_words;
  Format format;
  int page_size, dim, padded_dim;
  long half;  // words of keys in a strip, and of values

  // The first two settings of a call are the format and the page size.
  Pool(Buffer buffer, Call call, int head_dim)
      : words(buffer.as<Word>()),
        pages(buffer.dim(0)),
        kv_heads(buffer.dim(1)),
        strips(buffer.dim(2)),
        strip_words(buffer.dim(3)),
        format(Format(int(call.setting(0)))),
        page_size(call.setting(1)),
        dim(head_dim),
        padded_dim(ceil_div(dim, kPanel) * kPanel),
        half(padded_dim * kPanel / per_word(format)) {}

  Word* strip(long page, int head, int index) const {
    return words + ((page * kv_heads + head) * strips + index) * strip_words;
  }
};
