// What an op runs with: the kernels, the threads and scratch memory.
#pragma once

#include <cfenv>
#include <mutex>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/thread_pool.h"

namespace paddle_infer {

struct Workspace {
  Buffer thread_scratch;
  Buffer staged_input;
  Buffer staged_shared;
  Buffer staged_intermediate;
  Buffer hidden;
  Buffer qkv;
  Buffer attended;
  Buffer branch;
  Buffer rotations;
  Buffer coarse_heads;
};

// Scratch floats for each thread.
struct ThreadScratch {
  float* data;
  size_t stride;

  float* operator[](int thread) const { return data + thread * stride; }
};

// Holds the process's pool and workspace for as long as it lives; ops from other threads wait their turn.
class Context {
 public:
  Context();

  // Valid until the next call.
  ThreadScratch Scratch(size_t floats);

  // Calls body(row, thread) for each row, on as many threads as `width` values a row are worth.
  template <typename Body>
  void ForEachRow(int rows, int width, const Body& body) {
    const int step = Max(1, kValuesPerTask / Max(1, width));
    pool.Run(CeilDiv(rows, step), [&](int task, int thread) {
      for (int row = task * step; row < Min(rows, (task + 1) * step); ++row) body(row, thread);
    });
  }

  const Kernels& kernels;
  ThreadPool& pool;
  Workspace& workspace;

 private:
  struct Shared;
  static constexpr int kValuesPerTask = 4096;

  explicit Context(Shared& shared);
  static Shared& ProcessShared();

  // Paddle Inference flushes subnormals to zero on the thread that calls an op. Results must not depend on
  // which thread computes them, so all run in the default mode; workers inherit it from the thread they start on.
  struct DefaultFloatMode {
    DefaultFloatMode() {
      std::fegetenv(&callers);
      std::fesetenv(FE_DFL_ENV);
    }
    ~DefaultFloatMode() { std::fesetenv(&callers); }
    std::fenv_t callers;
  };

  std::lock_guard<std::mutex> lock_;
  DefaultFloatMode float_mode_;
};

// Sets the size of the pool for ops that this thread calls. The default is one thread for each usable core.
void SetThreadCount(int threads);

}  // namespace paddle_infer
