// Checks and times attention over the paged cache.
#include "tools/cuda_check/checks/attention_trial.h"

namespace paddle_infer::check {
namespace {

// A step needs so many tokens in a sequence to reach the prefill kernels. Shorter runs are decoded token by token.
constexpr int kTiled = 17;

void Check(const PagedCase& c) {
  for (Kernels kernels : KernelsFor(c.element)) {
    PagedTrial trial(c);
    trial.Run(kernels);
    trial.Compare();
  }
}

Element AnyElement() { return kElements[RandomInt(0, 2)]; }
HeadNormKind AnyNorm() { return static_cast<HeadNormKind>(RandomInt(0, 2)); }

// These reach every instantiation, and both sides of each width at which a kernel changes its ways.
KERNEL_CHECK(AttentionHeadSizes) {
  int turn = 0;
  for (int size : {1, 7, 20, 64, 72, 80, 88, 96, 128, 136, 256, 260, kMaxHeadSize}) {
    for (Element element : kElements) {
      const int group = ++turn % 2 + 1, rotary_size = (turn % 4 ? size : size / 2) / 2 * 2;
      PagedCase c = {{group, 1, size, rotary_size}, {{1, 37}, {kTiled, 20}}, element};
      c.norms = AnyNorm();
      c.biased = RandomInt(0, 1);
      Check(c);
      c.sequences = {{1, 37}, {1, 0}, {1, 128}};  // The decode kernel then stores the heads too.
      Check(c);
    }
  }
}

// The largest group has more rows for one token than a tile holds.
KERNEL_CHECK(AttentionGroups) {
  for (Element element : {Element::kFloat32, Element::kFloat16}) {
    for (int group : {3, 4, 7}) Check({{2 * group, 2, 8, 4}, {{1, 3}, {kTiled, 2}, {2}}, element});
    Check({{71, 1, 8, 8}, {{1, 33}, {2, 1}}, element});
    for (int group : {7, 16, 17}) Check({{2 * group, 2, 8, 4}, {{1, 33}, {1, 160}}, element});
  }
  Check({{71, 1, 8, 8}, {{kTiled}}, Element::kBFloat16});
}

KERNEL_CHECK(AttentionMasks) {
  // A prefix that ends within the step, with it, and before it; and ends of sequences on both sides of a block's.
  const std::vector<SequenceLengths> tiled = {{70, 0, 37}, {1, 63}, {20, 45, 65}, {1, 64, 65}, {30, 98, 10}, {1, 0}};
  const std::vector<SequenceLengths> lone = {{4, 62, 64}, {1, 31}, {3, 95, 5}},
                                     decoding = {{1, 31}, {1, 160, 161}, {1, 64}};
  for (Element element : {Element::kFloat32, Element::kBFloat16}) {
    for (int window : {0, 1, 2, 32, 33, 34, 50, INT32_MAX}) {
      for (const auto& sequences : {tiled, lone, decoding}) {
        PagedCase c = {{1, 1, 4}, sequences, element, window, Scores::kEqual};
        c.float_rows = true;
        Check(c);
      }
    }
    Check({{2, 1, 20}, {{65, 0, 65}, {64, 0, 64}}, element});  // A vision tower's tiles.
  }
}

// A long context uses the most splits, the second gives each warp several blocks, and short ones leave splits unused.
KERNEL_CHECK(AttentionSplits) {
  for (Scores scores : {Scores::kEqual, Scores::kRandom}) {
    PagedCase c = {{2, 1, 8}, {{1, 8300}, {1, 128}, {1, 0}}, Element::kFloat16, 0, scores};
    c.float_rows = true;
    Check(c);
    c.sequences = {{3, 638}, {1, 127}};
    for (int window : {0, 300}) {
      c.window = window;
      Check(c);
    }
  }
  Check({{6, 2, 24, 24}, {{1, 300}, {kTiled, 200}, {1, 129}}, Element::kFloat32});
  Check({{1, 1, 264}, {{1, 140}}, Element::kBFloat16});
}

// At the middle scale the largest score keeps being overtaken, and at the largest all other weights vanish.
KERNEL_CHECK(AttentionExtremeScores) {
  for (Element element : kElements) {
    for (Scores scores : {Scores::kIntegers, Scores::kNegative}) {
      for (float scale : {0.75f, 1e4f}) Check({{1, 1, 40}, {{kTiled, 100}, {1, 170}}, element, 0, scores, scale});
    }
    Check({{1, 1, 16, 0, 5}, {{kTiled, 30}, {1, 40}}, element, 0, Scores::kIntegers, 1});
    Check({{1, 1, 16, 0, 30}, {{kTiled, 30}, {1, 40}}, element, 0, Scores::kIntegers, 1e4f});
  }
}

// Distances pass the reach on both sides, and in the wide group a head's row of the table lies in a second block.
KERNEL_CHECK(AttentionPositionBias) {
  const std::vector<SequenceLengths> tiled = {{70, 0, 70}, {1, 63}, {kTiled, 45}}, lone = {{4, 62, 66}, {3, 5}},
                                     decoding = {{1, 0}, {1, 160}};
  for (Element element : kElements) {
    for (const auto& sequences : {tiled, lone, decoding}) {
      PagedCase c = {{6, 2, 8, 0, RandomInt(0, 1) * 3.0f}, sequences, element, RandomInt(0, 1) * 50};
      c.reach = RandomInt(1, 40);
      Check(c);
    }
    for (const PagedCase& shaped : {PagedCase{{17, 1, 4}, decoding, element},
                                    {{1, 1, 260}, {{kTiled}}, element},
                                    {{2, 2, 64}, {{kTiled, 0, kTiled}, {1, 70}}, element, 0, Scores::kIntegers, 1}}) {
      PagedCase c = shaped;
      c.reach = 128;
      Check(c);
    }
  }
}

// An encoder may have fewer tokens than the decoder's step, or so many that they are split.
KERNEL_CHECK(AttentionToAnEncoder) {
  const std::vector<SequenceLengths> tiled = {{40, 3}, {1, 64}, {kTiled, 97}}, lone = {{4, 1}, {1, 33}, {3, 150}},
                                     decoding = {{1, 1}, {1, 32}, {1, 300}};
  for (Element element : kElements) {
    for (const auto& sequences : {tiled, lone, decoding}) {
      PagedCase c = {{2 * RandomInt(1, 2), 2, RandomInt(0, 1) ? 7 : 16}, sequences, element};
      c.cross = true;
      c.biased = RandomInt(0, 1);
      Check(c);
      PagedTrial spoilt(c);
      StepIndices& s = spoilt.indices;
      s.pasts[0] = 0, s.pasts[1] = s.width * kBlockTokens + 1, s.tables[2 * s.width + 1] = s.blocks;
      spoilt.Run();
      spoilt.Compare({0, 1});
    }
  }
}

KERNEL_CHECK(AttentionCacheWrites) {
  for (Element element : kElements) {
    for (int size : {7, 64}) {
      PagedCase c = {{2, 2, size}, {{40}, {1, 31}, {3, 62}}, element};
      c.float_rows = true;
      PagedTrial(c).CheckWriting();
      PagedTrial spoilt(c);
      spoilt.indices.tables[1] = -1, spoilt.indices.pasts[2] = INT32_MAX;
      spoilt.CheckWriting({2});
    }
  }
}

KERNEL_CHECK(AttentionWantedRows) {
  std::vector<int32_t> many(40);
  std::iota(many.begin(), many.end(), 0);
  many.push_back(70);
  // With three heads, tokens 22 and 43 each lie in two tiles, and tokens 44 to 64 fill a third.
  for (Element element : {Element::kFloat32, Element::kFloat16}) {
    for (const std::vector<int32_t>& wanted : {{}, {0, 22}, {43}, {65}, many}) {
      PagedCase c = {{3, 1, 4, 4}, {{1, 5}, {70}}, element};
      c.wanted_only = true;
      c.wanted_rows = wanted;
      PagedTrial trial(c);
      trial.Run();
      trial.Compare();
      if (wanted.empty() || wanted[0] != 43) {
        Expect(trial.actual_output[50 * 3 * 4] == kUnwritten, "an unwanted tile is skipped");
      }
    }
  }
}

KERNEL_CHECK(AttentionBadIndices) {
  const std::vector<SequenceLengths> tiled = {{1, 140}, {2, 3}, {kTiled, 60}}, lone = {{3, 140}, {1, 3}, {4, 62}};
  const std::vector<SequenceLengths> decoding = {{1, 140}, {1, 3}, {1, 70}};
  for (const PagedCase& c :
       {PagedCase{{1, 1, 4}, tiled, Element::kFloat32}, PagedCase{{1, 1, 4}, tiled, Element::kFloat16},
        PagedCase{{1, 1, 4}, lone, Element::kBFloat16, 40}, PagedCase{{1, 1, 4}, decoding, Element::kFloat16}}) {
    const auto check = [&](const std::vector<int>& unsound, void (*spoil)(StepIndices&)) {
      for (Kernels kernels : KernelsFor(c.element)) {
        PagedTrial trial(c);
        spoil(trial.indices);
        trial.Run(kernels);
        trial.Compare(unsound);
      }
    };
    check({}, [](StepIndices& s) { s.tables[1] = -1, s.tables[2 * s.width + 2] = s.blocks; });
    check({}, [](StepIndices& s) { s.tables[4] = INT32_MAX, s.tables[2 * s.width] = INT32_MIN; });
    check({0, 2}, [](StepIndices& s) { s.pasts[0] = s.width * kBlockTokens, s.pasts[2] = -1; });
    check({1, 2}, [](StepIndices& s) { s.pasts[1] = INT32_MAX, s.prefixes[2] = 78; });
    check({0, 2}, [](StepIndices& s) { s.offsets[0] = -1, s.offsets[3] += 1; });
    check({1, 2}, [](StepIndices& s) { s.prefixes[1] = -1, s.offsets[3] = INT32_MIN; });
  }
  for (Element element : {Element::kFloat32, Element::kBFloat16}) {
    // An empty sequence hides from the shapes that another has two tokens.
    PagedTrial hidden({{1, 1, 4}, {{0}, {2}}, element});
    hidden.Run();
    hidden.Compare({1});
    // And offsets that end early hide that a sequence has one.
    PagedTrial cut({{1, 1, 4}, {{kTiled}}, element});
    cut.indices.offsets[1] = 1;
    cut.Run();
    cut.Compare({0});
  }
}

// Whatever the answers, the kernels must stay within their memory, and out of blocks that no table names.
KERNEL_CHECK(AttentionWildIndices) {
  for (int round = 0; round < 36; ++round) {
    const int most = round % 3 ? 30 : 1;
    PagedTrial trial(
        {{2, 1, 4, 4}, {{1, 130}, {RandomInt(1, most), 5}, {1}, {Min(2, most), 31}}, AnyElement(), RandomInt(-9, 9)});
    StepIndices& s = trial.indices;
    for (std::vector<int32_t>* numbers : {&s.offsets, &s.offsets, &s.pasts, &s.prefixes, &s.positions}) {
      const int wild[] = {INT32_MIN, INT32_MAX, RandomInt(-2, 40), RandomInt(-2, 40), RandomInt(0, 300)};
      (*numbers)[RandomInt(0, numbers->size() - 1)] = wild[RandomInt(0, 4)];
    }
    trial.Run(static_cast<Kernels>(RandomInt(0, 2)));
    const auto spare = trial.actual_cache.begin() + s.spare_block * trial.BlockSize();
    Expect(std::all_of(spare, spare + trial.BlockSize(), [](float value) { return std::isnan(value); }),
           "wild indices leave a spare block alone");
  }
}

KERNEL_CHECK(AttentionRandomSteps) {
  for (int round = 0; round < (OnHardware() ? 1000 : 24); ++round) {
    const int reach = OnHardware() ? 4 : 1;
    const int kv_heads = RandomInt(1, 2), size = RandomInt(1, 40 * reach);
    PagedCase c = {{kv_heads * RandomInt(1, 3), kv_heads, size, RandomInt(0, size / 2) * 2, RandomInt(0, 1) * 3.0f},
                   {}};
    for (int count = RandomInt(1, 4); count > 0; --count) {
      const int tokens = RandomInt(0, 1) ? 1 : RandomInt(2, 36 * reach);
      const int past = RandomInt(0, 2) ? RandomInt(0, 150 * reach) : 0;
      c.sequences.push_back({tokens, past, RandomInt(0, 2) ? 0 : RandomInt(0, past + tokens)});
    }
    c.element = AnyElement();
    c.window = RandomInt(0, 1) * RandomInt(1, 100 * reach);
    c.norms = AnyNorm();
    c.biased = RandomInt(0, 1);
    c.float_rows = RandomInt(0, 1);
    c.reach = RandomInt(0, 1) * RandomInt(1, 100);
    Check(c);
  }
}

void TimePaged(const char* kind, AttentionShape shape, int sequences, SequenceLengths lengths, Element element) {
  if (!OnHardware())
    shape = {2, 1, 16, 16}, sequences = 1, lengths = {Min(lengths.tokens, kTiled), Min(lengths.past, 9)};
  const PagedCase c = {shape, std::vector<SequenceLengths>(sequences, lengths), element};
  const StepIndices indices(c.sequences);
  PagedJob paged(c, indices);
  const size_t tokens = indices.positions.size(), width = shape.heads * shape.head_size;
  const size_t cached_width = 2 * shape.kv_heads * RoundUp(shape.head_size, kHeadAlignment);
  const ValuesBuffer qkv(RandomFloats(tokens * (width + 2 * shape.kv_heads * shape.head_size)), element);
  const ValuesBuffer cache(RandomFloats(cached_width * kBlockTokens * indices.blocks), element);
  const ValuesBuffer output(tokens * width, element);
  paged.job.qkv = qkv.values();
  paged.job.cache = cache.values();
  paged.job.output = output.values();
  char what[128];
  std::snprintf(what, sizeof what, " %s, %d/%d heads of %d, %d x (%d + %d) tokens", kind, shape.heads, shape.kv_heads,
                shape.head_size, sequences, lengths.past, lengths.tokens);
  const double numbers = 2.0 * tokens * width + 1.0 * cached_width * (sequences * lengths.past + 2 * tokens);
  const double pairs = tokens * (lengths.past + (lengths.tokens + 1) / 2.0);
  const OpResources resources;
  const cuda::AttentionPlan plan = cuda::PlanAttention(resources.card(), paged.job);
  Time(NameOf(element) + what, numbers * BytesOf(element), 4 * pairs * width,
       [&] { cuda::Attend(resources, paged.job, plan); });
}

KERNEL_TIMING(Attention) {
  const AttentionShape grouped = {32, 8, 128, 128}, ungrouped = {12, 12, 64}, wide = {8, 4, 256, 256, 50};
  for (Element element : kElements) {
    TimePaged("decode", grouped, 32, {1, 1024}, element);
    TimePaged("prefill", grouped, 1, {2048}, element);
  }
  TimePaged("decode", grouped, 1, {1, 512}, Element::kBFloat16);
  TimePaged("decode", grouped, 1, {1, 32768}, Element::kBFloat16);
  TimePaged("drafts", grouped, 1, {8, 4096}, Element::kBFloat16);
  TimePaged("prefill", grouped, 1, {512, 8192}, Element::kBFloat16);
  for (const AttentionShape& shape : {ungrouped, wide}) {
    TimePaged("decode", shape, 32, {1, 1023}, Element::kFloat16);
    TimePaged("prefill", shape, 4, {1024}, Element::kFloat16);
  }
}

}  // namespace
}  // namespace paddle_infer::check
