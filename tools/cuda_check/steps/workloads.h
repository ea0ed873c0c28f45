// The models and the steps that --steps and --plans run.
#pragma once

#include <array>

#include "tools/cuda_check/harness.h"

namespace paddle_infer::check::steps {

using cuda::FormatName;

enum MatrixIndex { kQkv, kAttentionOutput, kUp, kDown, kHead, kMatrixCount };

struct ModelShape {
  const char* name;
  int layers, width, heads, kv_heads, inner, vocabulary;
  bool like_phi;  // A parallel residual, LayerNorm, biases, GELU with no gate, and rotary on half of a head.

  int HeadSize() const { return width / heads; }
  AttentionShape Attention() const { return {heads, kv_heads, HeadSize(), like_phi ? HeadSize() / 2 : HeadSize(), 0}; }
  Activation InnerActivation() const { return like_phi ? Activation::kGeluTanh : Activation::kSilu; }

  // Twice the usual, or attention to random keys would average its values to almost nothing.
  float AttentionScale() const { return 2 / std::sqrt(HeadSize()); }

  std::vector<float> RotaryFrequencies() const {
    std::vector<float> frequencies(Attention().rotary_size / 2);
    for (size_t i = 0; i < frequencies.size(); ++i) frequencies[i] = std::pow(1e4, -1.0 * i / frequencies.size());
    return frequencies;
  }

  // With no weights. As in a loaded model, the head of a four-bit one is int8.
  std::array<Matrix, kMatrixCount> Matrices(Format format) const {
    return {{{nullptr, nullptr, format, (heads + 2 * kv_heads) * HeadSize(), width},
             {nullptr, nullptr, format, width, width},
             {nullptr, nullptr, format, inner, width, !like_phi},
             {nullptr, nullptr, format, width, inner},
             {nullptr, nullptr, ValueBits(format) == 4 ? Format::kInt8 : format, vocabulary, width}}};
  }

  // Of one layer's 16-bit cache.
  size_t BlockBytes() const { return size_t{2} * kv_heads * 2 * kBlockTokens * RoundUp(HeadSize(), kHeadAlignment); }
};

inline std::vector<ModelShape> ModelShapes() {
  const ModelShape largest = {"8B", 32, 4096, 32, 8, 14336, 128256, false};
  // The emulated card has no room for the largest, so the emulation skips a shape too.
  if (!OnHardware()) return {{"tiny", 3, 64, 2, 1, 128, 100, false}, {"tiny-phi", 2, 64, 1, 1, 96, 40, true}, largest};
  return {{"135M", 30, 576, 9, 3, 1536, 49152, false},
          {"1B", 16, 2048, 32, 8, 8192, 128256, false},
          {"phi", 24, 2048, 32, 32, 8192, 51200, true},
          largest};
}

// A step whose sequences are all alike.
struct Load {
  int sequences;
  int past;    // Tokens of each that are in the cache.
  int tokens;  // New ones of each.

  bool Decodes() const { return tokens == 1; }
  int Rows() const { return sequences * tokens; }
  int BlocksOfEach() const { return CeilDiv(past + tokens, kBlockTokens); }
  int Blocks() const { return sequences * BlocksOfEach(); }

  std::string Name() const {
    return Decodes() ? "decode " + std::to_string(sequences) + " after " + std::to_string(past)
                     : "prefill " + std::to_string(tokens);
  }
};

// A past is whole blocks, and the longest prefill comes last.
inline std::vector<Load> StepLoads() {
  if (!OnHardware()) return {{1, 64, 1}, {3, 64, 1}, {1, 0, 130}};
  return {{1, 512, 1}, {8, 512, 1}, {16, 512, 1}, {32, 512, 1}, {64, 512, 1}, {128, 512, 1}, {1, 0, 512}, {1, 0, 4096}};
}

inline int MostBlocks(const std::vector<Load>& loads) {
  int most = 0;
  for (const Load& load : loads) most = Max(most, load.Blocks());
  return most;
}

}  // namespace paddle_infer::check::steps
