// What ops keep on a GPU from one call to the next. Each thing lasts while the tensors that it was made for do, and
// is freed by the first call after that.
#pragma once

#include "cuda/transformer.h"
#include "ops/gpu/device.h"

namespace paddle_infer {

// Whether this thread's ops may rearrange their weights in place, as nothing else will ever read them.
inline bool& WeightsArePrivate() {
  thread_local bool are_private = false;
  return are_private;
}

// `count` stacked float matrices as plain rows. They are unpacked in the first call: over the packed ones if the
// weights are private, and else into a second copy. Either way, `packed` must not change afterwards.
// `first` gives only their format and shape.
const uint8_t* UnpackedOnce(const Device& device, const Tensor& packed, const Matrix& first, int64_t count);

// The arguments of a transformer op that its graphs have built in.
struct StackArguments {
  const std::string& options;
  const std::vector<Tensor>& weights;
  const Tensor& cache;
};

// As cuda::RunTransformer, but a decoding step is replayed as a graph.
void RunWithGraphs(const Device& device, const StackArguments& arguments, const cuda::Stack& stack, const Step& step,
                   const float* input, float* output);

}  // namespace paddle_infer
