// Memory and timing. The part that needs a card has not run on one.
#include "tools/cuda_check/device.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "tools/cuda_check/harness.h"

namespace paddle_infer::check {
namespace {

void Try(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

cudaStream_t Queue() { return static_cast<cudaStream_t>(TheStream()); }

void Copy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  if (bytes) Try(cudaMemcpyAsync(target, source, bytes, kind, Queue()));
  Synchronize();
}

}  // namespace

cuda::Stream TheStream() {
  static cudaStream_t stream = nullptr;
  if (!stream) Try(cudaStreamCreate(&stream));
  return stream;
}

void Synchronize() { Try(cudaStreamSynchronize(Queue())); }

std::shared_ptr<void> Allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory;
  Try(cudaMalloc(&memory, bytes));
  Try(cudaMemsetAsync(memory, 0xff, bytes, Queue()));
  return {memory, [](void* unused) {
            cudaStreamSynchronize(Queue());  // An error stays, for the next call that can throw.
            cudaFree(unused);
          }};
}

void CopyToDevice(void* target, const void* source, size_t bytes) {
  Copy(target, source, bytes, cudaMemcpyHostToDevice);
}

void CopyToHost(void* target, const void* source, size_t bytes) { Copy(target, source, bytes, cudaMemcpyDeviceToHost); }

#ifdef CUDA_IS_EMULATED

bool OnHardware() { return false; }

std::string DescribeDevice() { return "Emulation on the host"; }

// Room for tiny models only.
size_t FreeBytes() { return 4 << 20; }

size_t CacheBytes() { return 0; }

double SecondsOnDevice(const std::function<void()>& queue) { return queue(), NAN; }

void Time(const std::string& what, double, double, const std::function<void()>& queue) {
  queue();
  std::printf("  %-56s not timed\n", what.c_str());
}

#else

namespace {

int Attribute(cudaDeviceAttr attribute) {
  int value;
  Try(cudaDeviceGetAttribute(&value, attribute, 0));
  return value;
}

cudaEvent_t NewEvent() {
  cudaEvent_t event;
  Try(cudaEventCreate(&event));
  return event;
}

// Bytes a second. The clock is in kHz, and the bus moves its bits twice a cycle.
double Bandwidth() {
  return 2e3 * Attribute(cudaDevAttrMemoryClockRate) * Attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
}

}  // namespace

bool OnHardware() { return true; }

std::string DescribeDevice() {
  cudaDeviceProp card;
  const cudaError_t status = cudaGetDeviceProperties(&card, 0);
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("no usable CUDA GPU (") + cudaGetErrorString(status) +
                             "); this program needs one, and a driver as new as nvcc");
  }
  return card.name + (", sm_" + std::to_string(10 * card.major + card.minor)) + ", nominally " +
         std::to_string(std::lround(Bandwidth() / 1e9)) + " GB/s";
}

size_t FreeBytes() {
  size_t free, total;
  Try(cudaMemGetInfo(&free, &total));
  return free;
}

size_t CacheBytes() { return Attribute(cudaDevAttrL2CacheSize); }

double SecondsOnDevice(const std::function<void()>& queue) {
  static const cudaEvent_t start = NewEvent(), stop = NewEvent();
  Try(cudaEventRecord(start, Queue()));
  queue();
  Try(cudaEventRecord(stop, Queue()));
  Synchronize();
  float milliseconds;
  Try(cudaEventElapsedTime(&milliseconds, start, stop));
  return milliseconds / 1e3;
}

void Time(const std::string& what, double bytes, double operations, const std::function<void()>& queue) {
  // Overwriting it empties the cache, and keeps the card busy while the host queues the work.
  const Buffer<uint8_t> filler(std::max<size_t>(4 * CacheBytes(), 256 << 20));
  queue();  // The first launch loads the kernel.
  std::vector<double> times(21);
  for (double& elapsed : times) {
    Try(cudaMemsetAsync(filler.data(), 0, filler.size(), Queue()));
    elapsed = SecondsOnDevice(queue);
  }
  std::sort(times.begin(), times.end());
  const double seconds = times[times.size() / 2];
  std::printf("  %-56s %9.1f us %7.0f GB/s %4.0f%%", what.c_str(), seconds * 1e6, bytes / seconds / 1e9,
              100 * bytes / seconds / Bandwidth());
  if (operations > 0) std::printf(" %7.2f TFLOP/s", operations / seconds / 1e12);
  std::printf("\n");
}

#endif

}  // namespace paddle_infer::check
