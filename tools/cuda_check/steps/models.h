// A random model, on the CPU and on the device. All its layers have the same weights, so only one is packed.
#pragma once

#include <deque>

#include "cuda/graphs.h"
#include "tools/cuda_check/steps/pool.h"
#include "tools/cuda_check/steps/step_indices.h"

namespace paddle_infer::check::steps {

constexpr int kCpuLayers = 2;

// The first kCpuLayers layers, and the head.
class CpuModel {
 public:
  CpuModel(const ModelShape& shape, Format format, int cache_blocks);

  const ModelShape& shape() const { return shape_; }
  Format format() const { return matrices_[kQkv].on_cpu().format; }

  // [wanted rows, vocabulary]
  std::vector<float> Logits(const StepIndices& indices, const std::vector<float>& input);

 private:
  friend class DeviceModel;

  const float* Keep(std::vector<float> values) { return vectors_.emplace_back(std::move(values)).data(); }
  Norm RandomNorm();

  const ModelShape shape_;
  std::deque<RandomMatrix> matrices_;  // By MatrixIndex.
  std::deque<std::vector<float>> vectors_;
  paddle_infer::Buffer caches_[kCpuLayers];
  Transformer transformer_;
  Norm last_norm_;
};

// All the layers. Each has its matrices and its cache in memory of its own, so no read finds another layer's in L2.
class DeviceModel {
 public:
  // The cache starts as random numbers.
  DeviceModel(const CpuModel& source, int cache_blocks);

  cuda::Stack stack;
  Norm last_norm;
  Matrix head;

 private:
  DeviceCopies copies_;
};

// What a step reads and writes on the device.
class DeviceStep {
 public:
  DeviceStep(const ModelShape& shape, const StepIndices& indices, const std::vector<float>& input);

  std::vector<float> Logits() const { return logits_.Download(); }

 private:
  friend class Stepper;

  DeviceCopies copies_;
  const Step step_;
  const Buffer<float> input_, hidden_, logits_;
};

// Runs steps as the engine does: one op for the first `layers` layers, and one for the head.
class Stepper {
 public:
  Stepper(const DeviceModel& model, int layers);

  void Queue(const DeviceStep& step);

  int graph_count() const { return graphs_.graph_count(); }
  size_t graph_buffer_bytes() const { return buffers_->bytes(); }
  // The most that the ops held at once beside the graphs' buffers: workspaces, and a step's own rows.
  size_t workspace_bytes() const { return pool_.most_lent() - buffers_->bytes(); }

 private:
  const DeviceModel& model_;
  cuda::Stack stack_;
  Pool pool_;
  const std::shared_ptr<cuda::GraphBuffers> buffers_ = std::make_shared<cuda::GraphBuffers>();
  cuda::DecodeGraphs graphs_{buffers_};
};

// Embeddings that are small enough for attention's share of the logits to show.
inline std::vector<float> RandomInput(const ModelShape& shape, const Load& load) {
  return RandomRows(load.Rows(), shape.width, 0.5f);
}

}  // namespace paddle_infer::check::steps
