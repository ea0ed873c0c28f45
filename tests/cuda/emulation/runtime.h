// What the parts of the emulated runtime ask of each other.
#pragma once

#include "cuda_runtime.h"

namespace emulation {

using Work = std::function<void()>;

// Only one runs at a time, and only it can touch device memory.
void RunOnDevice(const Work& work);

// Runs the work, or adds it to the stream's capture. So it must own all that it needs but device memory.
cudaError_t Queue(cudaStream_t stream, Work work);

// For a call that waits for the device. It fails, along with the capture, if this thread has begun one.
cudaError_t Synchronize();

// Whether the environment variable CUDA_EMULATION_FAULT is `name` just now.
bool HasFault(const char* name);

}  // namespace emulation
