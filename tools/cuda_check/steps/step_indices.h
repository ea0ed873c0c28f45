// The indices of a step, for the CPU ops and for the device.
#pragma once

#include <numeric>

#include "tools/cuda_check/steps/device_copies.h"
#include "tools/cuda_check/steps/workloads.h"

namespace paddle_infer::check::steps {

struct StepIndices {
  // Each sequence has blocks of its own, and wants its last token and every `stride`th before that.
  StepIndices(const Load& load, int stride, int table_width)
      : table_width(table_width),
        offsets{0},
        past_lengths(load.sequences, load.past),
        prefix_lengths(load.sequences, 0),
        tables(load.sequences * table_width, -1) {
    for (int sequence = 0; sequence < load.sequences; ++sequence) {
      std::iota(Table(sequence), Table(sequence) + load.BlocksOfEach(), sequence * load.BlocksOfEach());
      for (int token = 0; token < load.tokens; ++token) {
        if ((load.tokens - 1 - token) % stride == 0) wanted_rows.push_back(positions.size());
        positions.push_back(load.past + token);
      }
      offsets.push_back(positions.size());
    }
  }

  explicit StepIndices(const Load& load) : StepIndices(load, load.tokens, load.BlocksOfEach()) {}

  int32_t* Table(int sequence) { return &tables[sequence * table_width]; }

  Step OnCpu() const {
    return Placed([](const std::vector<int32_t>& values) { return values.data(); });
  }

  Step OnDevice(DeviceCopies& copies) const {
    return Placed([&](const std::vector<int32_t>& values) { return copies.Of(values); });
  }

  template <typename Place>
  Step Placed(const Place& place) const {
    return {static_cast<int>(positions.size()),
            static_cast<int>(past_lengths.size()),
            place(positions),
            place(offsets),
            place(past_lengths),
            place(prefix_lengths),
            place(tables),
            table_width,
            place(wanted_rows),
            static_cast<int>(wanted_rows.size())};
  }

  int table_width;
  std::vector<int32_t> positions, offsets, past_lengths, prefix_lengths, tables, wanted_rows;
};

}  // namespace paddle_infer::check::steps
