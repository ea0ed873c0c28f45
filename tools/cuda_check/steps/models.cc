#include "tools/cuda_check/steps/models.h"

#include <cstring>

#include "cpu/linear.h"
#include "cpu/transformer.h"

namespace paddle_infer::check::steps {

CpuModel::CpuModel(const ModelShape& shape, Format format, int cache_blocks) : shape_(shape) {
  for (const Matrix& matrix : shape.Matrices(format)) matrices_.emplace_back(matrix, shape.like_phi);
  transformer_.width = shape.width;
  transformer_.attention = shape.Attention();
  transformer_.activation = shape.InnerActivation();
  transformer_.parallel_residual = shape.like_phi;
  transformer_.cache_format = CacheFormat::kEither16;
  transformer_.rotary_frequencies = Keep(shape.RotaryFrequencies());

  for (paddle_infer::Buffer& cache : caches_) {
    Layer& layer = transformer_.layers.emplace_back();
    layer.attention = {RandomNorm(), matrices_[kQkv].on_cpu(), matrices_[kAttentionOutput].on_cpu(), {}, {}};
    layer.feed_forward = {
        shape.like_phi ? Norm{} : RandomNorm(), matrices_[kUp].on_cpu(), matrices_[kDown].on_cpu(), {}, {}};
    layer.attention_scale = shape.AttentionScale();
    const size_t bytes = cache_blocks * shape.BlockBytes();
    layer.cache = std::memset(cache.Reserve<uint8_t>(bytes), 0, bytes);
  }
  last_norm_ = RandomNorm();
}

Norm CpuModel::RandomNorm() {
  std::vector<float> gains = RandomFloats(shape_.width, 0.1f);
  for (float& gain : gains) gain += 1;
  return {Keep(gains), shape_.like_phi ? Keep(RandomFloats(shape_.width, 0.1f)) : nullptr, 1e-5f, shape_.like_phi};
}

std::vector<float> CpuModel::Logits(const StepIndices& indices, const std::vector<float>& input) {
  const Step step = indices.OnCpu();
  const size_t rows = step.wanted_count;
  std::vector<float> hidden(rows * shape_.width), logits(rows * shape_.vocabulary);
  RunTransformer(Cpu(), transformer_, step, input.data(), hidden.data());
  const Matrix& head = matrices_[kHead].on_cpu();
  const Staged staged = Stage(Cpu(), hidden.data(), rows, last_norm_, head);
  Multiply(Cpu(), {staged, head, Activation::kNone, logits.data(), false, {}});
  return logits;
}

DeviceModel::DeviceModel(const CpuModel& source, int cache_blocks) : stack{source.transformer_, cache_blocks} {
  const ModelShape& shape = source.shape();
  Transformer& transformer = stack.transformer;
  transformer.rotary_frequencies = copies_.Of(transformer.rotary_frequencies, transformer.attention.rotary_size / 2);
  stack.attention_scales = copies_.Of(std::vector<float>(shape.layers, shape.AttentionScale()));
  stack.windows = copies_.Of(std::vector<int32_t>(shape.layers, 0));
  last_norm = copies_.Of(source.last_norm_, shape.width);
  head = copies_.Of(source.matrices_[kHead]);

  const size_t cache_bytes = cache_blocks * shape.BlockBytes();
  transformer.layers.resize(shape.layers);
  const Layer& first = transformer.layers[0];
  for (int index = 0; index < shape.layers; ++index) {
    const auto own = [&](MatrixIndex which, Matrix of_first) {
      if (index == 0) return copies_.Of(source.matrices_[which]);
      of_first.tiles = static_cast<const uint8_t*>(copies_.Again(of_first.tiles, cuda::DeviceBytes(of_first)));
      return of_first;
    };
    const Layer& on_cpu = source.transformer_.layers[index % kCpuLayers];
    Layer& layer = transformer.layers[index];
    layer.attention.norm = copies_.Of(on_cpu.attention.norm, shape.width);
    layer.attention.input = own(kQkv, first.attention.input);
    layer.attention.output = own(kAttentionOutput, first.attention.output);
    layer.feed_forward.norm = copies_.Of(on_cpu.feed_forward.norm, shape.width);
    layer.feed_forward.input = own(kUp, first.feed_forward.input);
    layer.feed_forward.output = own(kDown, first.feed_forward.output);
    layer.cache = index == 0 ? copies_.Keep(RandomBFloat16(cache_bytes / 2)) : copies_.Again(first.cache, cache_bytes);
  }
}

DeviceStep::DeviceStep(const ModelShape& shape, const StepIndices& indices, const std::vector<float>& input)
    : step_(indices.OnDevice(copies_)),
      input_(input),
      hidden_(indices.wanted_rows.size() * shape.width),
      logits_(indices.wanted_rows.size() * shape.vocabulary) {}

Stepper::Stepper(const DeviceModel& model, int layers) : model_(model), stack_(model.stack) {
  stack_.transformer.layers.resize(layers);
}

void Stepper::Queue(const DeviceStep& step) {
  graphs_.Run(PoolResources(pool_), stack_, step.step_, step.input_.data(), step.hidden_.data());
  cuda::RunLinear(PoolResources(pool_), step.hidden_.data(), step.step_.wanted_count, model_.last_norm, model_.head,
                  Activation::kNone, step.logits_.data());
}

}  // namespace paddle_infer::check::steps
