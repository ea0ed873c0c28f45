#include "cuda/common.cuh"

namespace paddle_infer::cuda {
namespace {

cudaStream_t Native(Stream stream) { return static_cast<cudaStream_t>(stream); }

}  // namespace

CardFacts DescribeCard(int device) {
  cudaDeviceProp card;
  Check(cudaGetDeviceProperties(&card, device));
  return {
      card.name + (" (GPU " + std::to_string(device) + ", sm_" + std::to_string(10 * card.major + card.minor) + ")"),
      card.multiProcessorCount, card.totalGlobalMem};
}

void FillWithZeros(Stream stream, void* target, size_t bytes) {
  Check(cudaMemsetAsync(target, 0, bytes, Native(stream)));
}

void CopyOnDevice(Stream stream, void* target, const void* source, size_t bytes) {
  Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, Native(stream)));
}

void Upload(Stream stream, void* target, const void* source, size_t bytes) {
  if (bytes) Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyHostToDevice, Native(stream)));
  Synchronize(stream);
}

void Download(Stream stream, void* target, const void* source, size_t bytes) {
  if (bytes) Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, Native(stream)));
  Synchronize(stream);
}

void Synchronize(Stream stream) { Check(cudaStreamSynchronize(Native(stream))); }

bool IsCapturing(Stream stream) {
  cudaStreamCaptureStatus status;
  Check(cudaStreamIsCapturing(Native(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

Graph::Graph(const std::function<void(Stream)>& queue) {
  // Whatever throws, the capture must end and its stream must go.
  struct Capture {
    ~Capture() {
      if (open) cudaStreamEndCapture(stream, &graph);
      if (graph) cudaGraphDestroy(graph);
      if (stream) cudaStreamDestroy(stream);
    }

    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    bool open = false;
  } capture;

  Check(cudaStreamCreateWithFlags(&capture.stream, cudaStreamNonBlocking));
  // Relaxed, so that Paddle's allocator, which knows nothing of the capture, may go on in any thread.
  Check(cudaStreamBeginCapture(capture.stream, cudaStreamCaptureModeRelaxed));
  capture.open = true;
  queue(capture.stream);
  capture.open = false;
  Check(cudaStreamEndCapture(capture.stream, &capture.graph));
  cudaGraphExec_t executable;
  Check(cudaGraphInstantiateWithFlags(&executable, capture.graph, 0));
  executable_.reset(executable, cudaGraphExecDestroy);
}

void Graph::Launch(Stream stream) const {
  Check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(executable_.get()), Native(stream)));
}

}  // namespace paddle_infer::cuda
