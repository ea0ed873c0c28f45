// Streams, their capture, and graphs.
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime.h"

using emulation::Work;

struct CUgraph_st {
  std::vector<Work> nodes;
};

struct CUgraphExec_st {
  std::vector<Work> nodes;
};

struct CUstream_st {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  std::vector<Work> captured;
};

namespace {

std::mutex mutex;
// Never destroyed, since static objects wait for their streams at exit.
auto& streams = *new std::map<cudaStream_t, std::unique_ptr<CUstream_st>>;
bool refuses_default_stream = false;
thread_local cudaStream_t own_capture = nullptr;
std::atomic<long> graph_launches{0};

// These three need the mutex.
bool Exists(cudaStream_t stream) { return stream ? streams.count(stream) : !refuses_default_stream; }

cudaStreamCaptureStatus StatusOf(cudaStream_t stream) { return stream ? stream->status : cudaStreamCaptureStatusNone; }

cudaError_t Invalidate(cudaStream_t capturing) {
  capturing->status = cudaStreamCaptureStatusInvalidated;
  return cudaErrorStreamCaptureUnsupported;
}

// For the calls that no capture can hold.
cudaError_t RequireNoCapture(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  if (own_capture) return Invalidate(own_capture);
  if (!Exists(stream)) return cudaErrorInvalidResourceHandle;
  return StatusOf(stream) == cudaStreamCaptureStatusNone ? cudaSuccess : Invalidate(stream);
}

}  // namespace

cudaError_t emulation::Queue(cudaStream_t stream, Work work) {
  {
    const std::lock_guard lock(mutex);
    if (own_capture && stream != own_capture) return Invalidate(own_capture);
    if (!Exists(stream)) return cudaErrorInvalidResourceHandle;
    if (StatusOf(stream) == cudaStreamCaptureStatusInvalidated) return cudaErrorStreamCaptureInvalidated;
    if (StatusOf(stream) == cudaStreamCaptureStatusActive) {
      stream->captured.push_back(std::move(work));
      return cudaSuccess;
    }
  }
  RunOnDevice(work);
  return cudaSuccess;
}

cudaError_t emulation::Synchronize() {
  const std::lock_guard lock(mutex);
  return own_capture ? Invalidate(own_capture) : cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  cudaStreamCreateWithFlags(stream, 0);
  const std::lock_guard lock(mutex);
  refuses_default_stream = true;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags > cudaStreamNonBlocking) return cudaErrorInvalidValue;
  const std::lock_guard lock(mutex);
  *stream = new CUstream_st;
  streams[*stream].reset(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  if (!streams.count(stream)) return cudaErrorInvalidResourceHandle;
  if (stream->status != cudaStreamCaptureStatusNone) return Invalidate(stream);
  streams.erase(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return RequireNoCapture(stream); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const std::lock_guard lock(mutex);
  if (!stream) return cudaErrorStreamCaptureUnsupported;
  if (!Exists(stream)) return cudaErrorInvalidResourceHandle;
  if (own_capture || stream->status != cudaStreamCaptureStatusNone) return cudaErrorIllegalState;
  stream->status = cudaStreamCaptureStatusActive;
  own_capture = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const std::lock_guard lock(mutex);
  if (!Exists(stream)) return cudaErrorInvalidResourceHandle;
  *status = StatusOf(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(mutex);
  *graph = nullptr;
  if (!stream || stream != own_capture) return cudaErrorIllegalState;
  if (stream->status == cudaStreamCaptureStatusActive && !emulation::HasFault("capture")) {
    *graph = new CUgraph_st{std::move(stream->captured)};
  }
  *stream = {};
  own_capture = nullptr;
  return *graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  if (!graph || flags) return cudaErrorInvalidValue;
  *executable = new CUgraphExec_st{graph->nodes};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (!executable) return cudaErrorInvalidValue;
  if (const cudaError_t status = RequireNoCapture(stream)) return status;
  ++graph_launches;
  emulation::RunOnDevice([executable] {
    for (const Work& node : executable->nodes) node();
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  if (!graph) return cudaErrorInvalidValue;
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  if (!executable) return cudaErrorInvalidValue;
  delete executable;
  return cudaSuccess;
}

// For tests.
extern "C" __attribute__((visibility("default"))) long cuda_emulation_graph_launches() { return graph_launches; }
