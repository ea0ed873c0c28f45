// Between a right-padded batch and its tokens laid end to end. paddle_infer/ops/padding.py defines the meaning.
#pragma once

#include "cuda/types.h"

namespace paddle_infer::cuda {

struct IntegerValues {
  void* data = nullptr;
  bool wide = false;  // int64, else int32.
};

// A token whose place would lie outside the outputs is skipped.
struct PaddingRemoval {
  int batch = 0;
  int width = 0;
  int tokens = 0;
  IntegerValues padded_ids;         // [batch, width]
  IntegerValues lengths;            // [batch]
  IntegerValues padding_so_far;     // [batch]: the running sum of width - lengths.
  IntegerValues ids;                // Output, [tokens].
  IntegerValues padding_of_rows;    // Output, [batch]: how much comes before each.
  IntegerValues padding_of_tokens;  // Output, [tokens].
};
void RemovePadding(Stream stream, const PaddingRemoval& job);

// Each sequence's last token. An empty sequence gives zeros, and one that ends outside `packed` gives NaN.
struct LastTokens {
  int batch = 0;
  int width = 0;  // Of the padded batch.
  int tokens = 0;
  int hidden = 0;
  Values packed;  // [tokens, hidden]
  IntegerValues lengths;
  IntegerValues padding_of_rows;
  Values output;  // [batch, hidden]
};
void GatherLastTokens(Stream stream, const LastTokens& job);

}  // namespace paddle_infer::cuda
