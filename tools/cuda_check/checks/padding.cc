// The padding kernels, against plain loops.
#include "cuda/padding.h"

#include <climits>

#include "tools/cuda_check/harness.h"

namespace paddle_infer::check {
namespace {

using Integers = std::vector<int64_t>;

// Of either width.
class IntegerBuffer {
 public:
  IntegerBuffer(const Integers& host, bool wide)
      : is_wide_(wide),
        wide_(wide ? host : Integers{}),
        narrow_(std::vector<int32_t>(host.begin(), wide ? host.begin() : host.end())) {}

  cuda::IntegerValues values() const {
    return {is_wide_ ? static_cast<void*>(wide_.data()) : narrow_.data(), is_wide_};
  }

  Integers Download() const {
    const std::vector<int32_t> narrow = narrow_.Download();
    return is_wide_ ? wide_.Download() : Integers(narrow.begin(), narrow.end());
  }

 private:
  bool is_wide_;
  Buffer<int64_t> wide_;
  Buffer<int32_t> narrow_;
};

struct Batch {
  Batch(const Integers& lengths, int width, bool wide_ids) : lengths(lengths), width(width), wide_ids(wide_ids) {
    for (int64_t length : lengths) {
      padding_of_rows.push_back(padded_ids.size() - ids.size());
      for (int column = 0; column < width; ++column) {
        padded_ids.push_back(RandomInt(-99, 1 << 20) * (wide_ids ? 1000003ll : 1));
        if (column >= length) continue;
        padding_of_tokens.push_back(padded_ids.size() - 1 - ids.size());
        ids.push_back(padded_ids.back());
      }
      padding_so_far.push_back(padded_ids.size() - ids.size());
      ends.push_back(ids.size());
    }
  }

  int rows() const { return lengths.size(); }
  int tokens() const { return ids.size(); }
  std::string Name() const { return std::to_string(rows()) + " x " + std::to_string(width); }

  Integers lengths;
  int width;
  bool wide_ids;
  Integers padded_ids, padding_so_far, ids, padding_of_rows, padding_of_tokens, ends;
};

struct Removal {
  Removal(const Batch& batch, bool wide_lengths, bool wide_sums)
      : padded_ids(batch.padded_ids, batch.wide_ids),
        lengths(batch.lengths, wide_lengths),
        padding_so_far(batch.padding_so_far, wide_sums),
        ids(Integers(batch.tokens(), -1), batch.wide_ids),
        of_rows(Integers(batch.rows(), -1), wide_lengths),
        of_tokens(Integers(batch.tokens(), -1), wide_lengths),
        job{batch.rows(),        batch.width,      batch.tokens(),
            padded_ids.values(), lengths.values(), padding_so_far.values(),
            ids.values(),        of_rows.values(), of_tokens.values()} {}

  void Run() const { cuda::RemovePadding(TheStream(), job); }

  IntegerBuffer padded_ids, lengths, padding_so_far, ids, of_rows, of_tokens;
  cuda::PaddingRemoval job;
};

// Rows from `first_bad` on must be NaN.
void ExpectLastTokens(const Batch& batch, Element element, bool wide, int first_bad = INT_MAX) {
  const int hidden = RandomInt(1, 300);
  const std::vector<float> packed = Rounded(RandomFloats(batch.tokens() * hidden), element);
  std::vector<float> expected;
  for (int row = 0; row < batch.rows(); ++row) {
    for (int k = 0; k < hidden; ++k) {
      expected.push_back(row >= first_bad ? NAN : batch.lengths[row] ? packed[(batch.ends[row] - 1) * hidden + k] : 0);
    }
  }
  const ValuesBuffer input(packed, element), output(std::vector<float>(expected.size(), 1), element);
  const IntegerBuffer lengths(batch.lengths, wide), padding(batch.padding_of_rows, wide);
  cuda::GatherLastTokens(TheStream(), {batch.rows(), batch.width, batch.tokens(), hidden, input.values(),
                                       lengths.values(), padding.values(), output.values()});
  ExpectClose(output.Download(), expected, 0, "last tokens of " + batch.Name() + " in " + NameOf(element));
}

KERNEL_CHECK(Padding) {
  for (int turn = 0; turn < 24; ++turn) {
    const int width = turn % 5 ? RandomInt(1, 9) : RandomInt(200, 300);
    Integers lengths(RandomInt(1, 6));
    // A third of the rows are empty and a third full. In the first turn, all are empty.
    for (int64_t& length : lengths) length = turn ? Min(width, Max(0, RandomInt(-width, 2 * width))) : 0;
    const Batch batch(lengths, width, turn & 1);
    const Removal removal(batch, turn & 2, turn & 4);
    removal.Run();
    Expect(removal.ids.Download() == batch.ids, "ids of " + batch.Name());
    Expect(removal.of_rows.Download() == batch.padding_of_rows, "padding before the rows of " + batch.Name());
    Expect(removal.of_tokens.Download() == batch.padding_of_tokens, "padding before the tokens of " + batch.Name());
    ExpectLastTokens(batch, kElements[turn % 3], turn & 2);
  }
}

// The last row points just outside the tokens, and then far outside.
KERNEL_CHECK(PaddingGuards) {
  for (int64_t error : Integers{-2, 7, INT_MAX - 9, INT_MIN, INT64_MAX - 9, INT64_MIN}) {
    Batch batch({3, 1, 2}, 4, false);
    batch.padding_so_far.back() += error;
    batch.padding_of_rows.back() += error;
    const bool wide = error < INT_MIN || error > INT_MAX;
    const Removal removal(batch, wide, wide);
    removal.Run();
    Integers expected = batch.ids;
    expected[4] = expected[5] = -1;
    Expect(removal.ids.Download() == expected, "tokens that are off by " + std::to_string(error) + " are skipped");
    ExpectLastTokens(batch, Element::kFloat32, wide, 2);
  }
}

KERNEL_TIMING(Padding) {
  const int width = OnHardware() ? 4096 : 4, hidden = width;
  Integers lengths(OnHardware() ? 64 : 2);
  for (int64_t& length : lengths) length = RandomInt(1, width);
  const Batch batch(lengths, width, true);
  const Removal removal(batch, false, false);
  Time("removal from " + batch.Name(), 20.0 * batch.tokens(), 0, [&] { removal.Run(); });
  const ValuesBuffer packed(static_cast<size_t>(batch.tokens()) * hidden, Element::kBFloat16);
  const ValuesBuffer last(batch.rows() * hidden, Element::kBFloat16);
  const cuda::LastTokens job = {
      batch.rows(), width, batch.tokens(), hidden, packed.values(), removal.lengths.values(), removal.of_rows.values(),
      last.values()};
  Time("last tokens of " + batch.Name(), 4.0 * batch.rows() * hidden, 0,
       [&] { cuda::GatherLastTokens(TheStream(), job); });
}

}  // namespace
}  // namespace paddle_infer::check
