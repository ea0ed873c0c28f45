// The one thread pool that all ops share.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "core/layout.h"

namespace paddle_infer {

constexpr int kMaxThreads = 256;

// Each thread starts on its own stretch of a job's tasks, which keeps its memory reads sequential, and then
// takes tasks from the far end of other stretches. A job never waits for a thread that holds no task, so a
// busy core slows it down but does not stall it. Workers spin for a moment between jobs and then sleep.
// A pool is never destroyed, and runs one job at a time.
class ThreadPool {
 public:
  // Sets how many threads the next jobs use, the caller included.
  void Resize(int threads);
  int threads() const { return threads_.load(std::memory_order_relaxed); }

  // Announces a later job whose task n reads `task_bytes` from `data + n * task_bytes` on. From the end of the next
  // job, a thread that has to wait fetches the start of its own stretch. That is only a hint, so `data` need not stay
  // valid.
  void Foresee(const uint8_t* data, int task_bytes, int tasks);

  // Calls body(task, thread) for each task below `tasks`. The body must not throw.
  template <typename Body>
  void Run(int tasks, const Body& body) {
    if (tasks <= 1 || threads() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    Dispatch(tasks, &body,
             [](const void* context, int task, int thread) { (*static_cast<const Body*>(context))(task, thread); });
  }

 private:
  using Call = void (*)(const void* context, int task, int thread);

  // The tasks that a thread has left: the first in the low half, the end in the high half.
  struct alignas(2 * kCacheLine) Stretch {
    std::atomic<uint64_t> bounds{0};
  };

  // What a thread has yet to fetch of the foreseen job.
  struct alignas(2 * kCacheLine) Lookahead {
    uintptr_t data = 0;
    uintptr_t next = 0;
    uintptr_t end = 0;

    bool FetchSome();  // False once there is nothing left.
  };

  Lookahead& LookAhead(int thread);
  void Dispatch(int tasks, const void* context, Call call);
  void Work(int thread);
  void AwaitJob(int thread, uint64_t last_job);
  void Serve(int thread);

  Stretch stretches_[kMaxThreads];
  Lookahead lookaheads_[kMaxThreads];
  alignas(2 * kCacheLine) std::atomic<uint64_t> job_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uintptr_t> foreseen_data_{0};
  std::atomic<int> foreseen_task_bytes_{0};
  std::atomic<int> foreseen_tasks_{0};
  alignas(2 * kCacheLine) std::atomic<int> unfinished_{0};
  alignas(2 * kCacheLine) std::atomic<int> threads_{1};
  std::atomic<bool> has_sleepers_{false};
  int started_ = 1;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace paddle_infer
