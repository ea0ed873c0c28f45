#include "cpu/context.h"

#include <pthread.h>
#include <sched.h>

#include <thread>

namespace paddle_infer {
namespace {

int UsableCores() {
#if defined(__linux__)
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::thread::hardware_concurrency();
}

thread_local int requested_threads = 0;

}  // namespace

struct Context::Shared {
  std::mutex mutex;
  ThreadPool pool;
  Workspace workspace;
};

Context::Shared& Context::ProcessShared() {
  // Never freed, as workers may outlive static destructors. A forked child has no workers and starts afresh.
  static Shared* shared = [] {
    pthread_atfork(nullptr, nullptr, [] { shared = new Shared; });
    return new Shared;
  }();
  return *shared;
}

Context::Context() : Context(ProcessShared()) {}

Context::Context(Shared& shared)
    : kernels(ActiveKernels()), pool(shared.pool), workspace(shared.workspace), lock_(shared.mutex) {
  if (requested_threads == 0) SetThreadCount(UsableCores());
  pool.Resize(requested_threads);
}

ThreadScratch Context::Scratch(size_t floats) {
  constexpr size_t kAlignment = 2 * kCacheLine / sizeof(float);
  const size_t stride = (floats / kAlignment + 1) * kAlignment;
  return {workspace.thread_scratch.Reserve<float>(stride * pool.threads()), stride};
}

void SetThreadCount(int threads) { requested_threads = Max(1, Min(threads, kMaxThreads)); }

}  // namespace paddle_infer
