// Compares steps on the device with the same steps of the CPU ops.
#pragma once

#include "tools/cuda_check/steps/models.h"

namespace paddle_infer::check::steps {

// Of the largest logit. Rounding activations to bfloat16 costs the device about 1%. For quantised weights the CPU ops
// round them to int8, which costs up to 3.5% on the real shapes.
constexpr double MostLogitError(Format format) { return IsQuantized(format) ? 0.06 : 0.03; }

// NaN if any logit is.
inline double LogitError(const std::vector<float>& actual, const std::vector<float>& expected) {
  float largest = 0, error = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const float difference = std::fabs(actual[i] - expected[i]);
    if (std::isnan(difference)) return NAN;
    largest = Max(largest, std::fabs(expected[i]));
    error = Max(error, difference);
  }
  return error / largest;
}

// The blocks that both caches need: the longest prefill's, and then one for each decoding sequence.
inline int ParityBlocks(const std::vector<Load>& loads) {
  int most_sequences = 0;
  for (const Load& load : loads) most_sequences = Max(most_sequences, load.sequences);
  return loads.back().Blocks() + most_sequences;
}

// The two caches have different layouts, so a past must be computed. Rather than have a prefill of its own, each
// sequence draws its past from the blocks of `prefill`.
inline StepIndices DecodingAfter(const Load& prefill, const Load& load) {
  StepIndices indices(load);
  for (int sequence = 0; sequence < load.sequences; ++sequence) {
    int32_t* const table = indices.Table(sequence);
    const int full_blocks = load.past / kBlockTokens;
    for (int i = 0; i < full_blocks; ++i) table[i] = RandomInt(0, prefill.tokens / kBlockTokens - 1);
    table[full_blocks] = prefill.Blocks() + sequence;
  }
  return indices;
}

// Checks each load through the first kCpuLayers layers and the head, and returns the errors.
inline std::vector<double> CheckParity(CpuModel& on_cpu, const DeviceModel& on_device, const std::vector<Load>& loads,
                                       const std::string& what) {
  const ModelShape& shape = on_cpu.shape();
  Stepper stepper(on_device, kCpuLayers);
  std::vector<double> errors(loads.size());
  const auto check = [&](size_t index, const StepIndices& indices) {
    const std::vector<float> input = RandomInput(shape, loads[index]);
    const DeviceStep step(shape, indices, input);
    stepper.Queue(step);
    errors[index] = LogitError(step.Logits(), on_cpu.Logits(indices, input));
    Expect(errors[index] <= MostLogitError(on_cpu.format()), what + ", " + loads[index].Name() +
                                                                 ": the logits differ from the CPU's by " +
                                                                 std::to_string(errors[index]) + " of the largest");
  };
  for (size_t i = 0; i < loads.size(); ++i) {
    // An odd stride puts the wanted rows at all places in a tile.
    if (!loads[i].Decodes()) check(i, StepIndices(loads[i], loads[i].tokens / 32 | 1, loads[i].BlocksOfEach()));
  }
  for (size_t i = 0; i < loads.size(); ++i) {
    if (!loads[i].Decodes()) continue;
    // A rung's first step is launched as usual. This one is, so that the one that counts is a graph, on other inputs.
    stepper.Queue(DeviceStep(shape, DecodingAfter(loads.back(), loads[i]), RandomInput(shape, loads[i])));
    check(i, DecodingAfter(loads.back(), loads[i]));
  }
  return errors;
}

}  // namespace paddle_infer::check::steps
