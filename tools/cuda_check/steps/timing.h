// Medians of times, and the card's own speeds. Under emulation, all are NaN. None of it has run on a GPU.
#pragma once

#include "tools/cuda_check/steps/pool.h"

namespace paddle_infer::check::steps {

// From the first call on the host until the card is done, so launches count, as they do for a user.
double WallSeconds(const std::function<void()>& queue);

// Bytes read and written in a second, by a large copy.
double CopyBandwidth();

// Operations in a second, by cuBLAS on large bfloat16 matrices.
double ProductRate();

// Times kernels by the card's clock, with nothing of theirs in its cache.
class ColdTimer {
 public:
  ColdTimer();

  // The work must have run before, so that its kernels are loaded and its memory is in its pool.
  double Seconds(const std::function<void()>& queue);

 private:
  void EmptyCache();

  Pool pool_;
  const size_t bytes_;
  const cuda::Memory written_, read_;
};

}  // namespace paddle_infer::check::steps
