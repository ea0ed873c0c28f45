#include "cuda/graphs.h"

#include <cstdlib>

#include "cuda/graph_inputs.h"

namespace paddle_infer::cuda {
namespace {

constexpr int kLeastTableWidth = 32;

template <typename T>
T PowerOfTwoFrom(T least) {
  T power = 1;
  while (power < least) power *= 2;
  return power;
}

int RungRows(int rows) { return rows <= 8 ? PowerOfTwoFrom(rows) : RoundUp(rows, rows <= 64 ? 8 : 32); }

// The step with the sizes of its rung.
Step RungShape(Step step) {
  step.tokens = step.sequences = step.wanted_count = RungRows(step.tokens);
  step.wanted_rows = nullptr;
  for (int* width : {&step.table_width, &step.cross_table_width})
    *width = PowerOfTwoFrom(Max(*width, kLeastTableWidth));
  return step;
}

}  // namespace

bool GraphsAreOn() {
  const char* const setting = std::getenv("PADDLE_INFER_CUDA_GRAPHS");
  const std::string value = setting && *setting ? setting : "1";
  if (value == "0" || value == "1") return value == "1";
  throw std::invalid_argument("PADDLE_INFER_CUDA_GRAPHS is '" + value + "'; set it to 0 or 1, or unset it");
}

size_t GraphBuffers::bytes() const {
  size_t total = 0;
  for (const Buffer& buffer : buffers_) total += buffer.bytes;
  return total;
}

// Resources whose memory lasts. It lends the first free buffer of a size, so the same requests get the same addresses.
class GraphBuffers::Lender final : public Resources {
 public:
  Lender(GraphBuffers& owner, const Resources& source, Stream stream)
      : buffers_(owner.buffers_), source_(source), stream_(stream) {}

  Card& card() const override { return source_.card(); }
  Stream stream() const override { return stream_; }
  const Resources& ForOneUse() const override { return source_; }

  Memory Allocate(size_t bytes) const override {
    if (bytes == 0) return nullptr;
    // Rungs can share few sizes better than many. Above this size come only unpacked matrices, which do not vary.
    constexpr size_t kMostRounded = 32 << 20;
    if (bytes < kMostRounded) bytes = PowerOfTwoFrom(bytes);
    for (const Buffer& buffer : buffers_) {
      if (buffer.bytes == bytes && buffer.memory.use_count() == 1) return buffer.memory;
    }
    return buffers_.emplace_back(Buffer{bytes, source_.Allocate(bytes)}).memory;
  }

 private:
  std::vector<Buffer>& buffers_;
  const Resources& source_;
  const Stream stream_;
};

void DecodeGraphs::Run(const Resources& resources, const Stack& stack, const Step& step, const float* input,
                       float* output) {
  const bool decodes = step.tokens == step.sequences && step.wanted_count == step.tokens;
  if (GraphsAreOn() && decodes && step.tokens <= kMostGraphRows && !IsCapturing(resources.stream()) &&
      RunOnRung(resources, stack, step, input, output)) {
    return;
  }
  RunTransformer(resources, stack, step, input, output);
}

bool DecodeGraphs::RunOnRung(const Resources& resources, const Stack& stack, const Step& step, const float* input,
                             float* output) {
  const std::lock_guard lock(buffers_->mutex_);
  const Step shape = RungShape(step);
  Rung& rung = rungs_[{shape.tokens, shape.table_width, shape.cross_table_width, shape.axis_count}];
  if (!rung.graph && (capture_failed_ || !rung.fits)) return false;

  const size_t buffers_before = buffers_->buffers_.size();
  const Stream stream = resources.stream();
  const int width = stack.transformer.width;
  const GraphBuffers::Lender lender(*buffers_, resources, stream);
  const Memory input_memory = lender.Allocate(GraphInputs::Bytes(shape, width));
  const GraphInputs inputs(input_memory.get(), shape, width);
  const Rows result = NewRows(lender, shape.tokens, width, Element::kFloat32);
  const auto queue = [&](Stream on) {
    RunTransformer(GraphBuffers::Lender(*buffers_, resources, on), stack, inputs.step, inputs.hidden, result.floats());
  };

  if (rung.has_run && !rung.graph) {
    try {
      rung.graph.emplace(queue);
    } catch (const CudaError& error) {
      capture_failed_ = true;
      resources.card().Warn(std::string("a decoding step could not be captured as a CUDA graph (") + error.what() +
                            "), so its kernels are launched one by one, which is slower. To do so without this "
                            "warning, set PADDLE_INFER_CUDA_GRAPHS=0.");
      return false;
    }
  }
  FillGraphInputs(stream, step, input, inputs);
  rung.graph ? rung.graph->Launch(stream) : queue(stream);
  CopyOnDevice(stream, output, result.floats(), sizeof(float) * step.tokens * width);

  if (!rung.has_run && buffers_->bytes() > resources.card().GraphBufferBytes()) {
    rung.fits = false;
    buffers_->buffers_.resize(buffers_before);  // No graph has the new ones yet.
  }
  rung.has_run = true;
  return true;
}

int DecodeGraphs::graph_count() const {
  const std::lock_guard lock(buffers_->mutex_);
  int count = 0;
  for (const auto& [_, rung] : rungs_) count += rung.graph.has_value();
  return count;
}

}  // namespace paddle_infer::cuda
