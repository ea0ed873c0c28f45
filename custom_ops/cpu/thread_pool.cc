#include "cpu/thread_pool.h"

#include <pthread.h>

#include <chrono>
#include <thread>

namespace paddle_infer {
namespace {

// Long enough to bridge the Python between two steps.
constexpr std::chrono::microseconds kSpinTime{2000};
constexpr int kSpinsPerYield = 2048;
// The most that a waiting thread fetches, which any core's L2 cache holds, and how much between two looks for work.
constexpr uint64_t kLookaheadBytes = 128 << 10;
constexpr int kLinesPerSpin = 4;

uint64_t StretchStart(uint64_t tasks, uint64_t thread, uint64_t threads) {
  return (tasks * thread + threads - 1) / threads;
}

// Spins until `done`, or for a few tens of microseconds. Then it offers the core to whoever is waiting for
// it, which may be the very thread that is being waited for.
template <typename Done>
bool SpinThenYield(const Done& done) {
  for (int spin = 0; spin < kSpinsPerYield; ++spin) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

// Returns -1 if the stretch is empty.
int TakeTask(std::atomic<uint64_t>& stretch, bool from_front) {
  uint64_t bounds = stretch.load(std::memory_order_relaxed);
  while (true) {
    const uint32_t first = static_cast<uint32_t>(bounds);
    const uint32_t end = bounds >> 32;
    if (first >= end) return -1;
    const uint64_t rest = from_front ? bounds + 1 : bounds - (uint64_t{1} << 32);
    if (stretch.compare_exchange_weak(bounds, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
      return from_front ? first : end - 1;
    }
  }
}

}  // namespace

void ThreadPool::Resize(int threads) {
  if (threads == this->threads()) return;
  for (; started_ < threads; ++started_) std::thread(&ThreadPool::Serve, this, started_).detach();
  const std::lock_guard<std::mutex> lock(sleep_mutex_);
  threads_ = threads;
  wake_.notify_all();
}

void ThreadPool::Foresee(const uint8_t* data, int task_bytes, int tasks) {
  foreseen_task_bytes_.store(task_bytes, std::memory_order_relaxed);
  foreseen_tasks_.store(tasks, std::memory_order_relaxed);
  foreseen_data_.store(reinterpret_cast<uintptr_t>(data), std::memory_order_release);
}

ThreadPool::Lookahead& ThreadPool::LookAhead(int thread) {
  Lookahead& lookahead = lookaheads_[thread];
  const uintptr_t data = foreseen_data_.load(std::memory_order_acquire);
  if (data == lookahead.data) return lookahead;
  const uint64_t tasks = foreseen_tasks_.load(std::memory_order_relaxed);
  const uint64_t task_bytes = foreseen_task_bytes_.load(std::memory_order_relaxed);
  const uintptr_t first = data + StretchStart(tasks, thread, threads()) * task_bytes;
  const uintptr_t end = data + StretchStart(tasks, thread + 1, threads()) * task_bytes;
  return lookahead = {data, first, Min<uintptr_t>(end, first + kLookaheadBytes)};
}

bool ThreadPool::Lookahead::FetchSome() {
  if (next >= end) return false;
  for (int line = 0; line < kLinesPerSpin; ++line, next += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
  }
  return true;
}

void ThreadPool::Dispatch(int tasks, const void* context, Call call) {
  // Workers read the job only after taking a task, and the job lasts until every task is finished.
  context_ = context;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint64_t count = threads();
  for (uint64_t thread = 0; thread < count; ++thread) {
    const uint64_t first = StretchStart(tasks, thread, count), end = StretchStart(tasks, thread + 1, count);
    stretches_[thread].bounds.store(first | end << 32, std::memory_order_release);
  }
  ++job_;
  if (has_sleepers_) {
    const std::lock_guard<std::mutex> lock(sleep_mutex_);
    has_sleepers_ = false;
    wake_.notify_all();
  }
  Work(0);
  const auto finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
  for (Lookahead& lookahead = LookAhead(0); !finished() && lookahead.FetchSome();) {
  }
  while (!SpinThenYield(finished)) {
  }
}

void ThreadPool::Work(int thread) {
  const int count = threads();
  int finished = 0;
  for (int offset = 0; offset < count && thread < count; ++offset) {
    std::atomic<uint64_t>& stretch = stretches_[(thread + offset) % count].bounds;
    for (int task; (task = TakeTask(stretch, offset == 0)) >= 0; ++finished) call_(context_, task, thread);
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::AwaitJob(int thread, uint64_t last_job) {
  const auto has_job = [&] { return job_ != last_job && thread < threads(); };
  for (Lookahead& lookahead = LookAhead(thread); !has_job() && lookahead.FetchSome();) {
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    if (SpinThenYield(has_job)) return;
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock<std::mutex> lock(sleep_mutex_);
  wake_.wait(lock, [&] {
    if (thread < threads()) has_sleepers_ = true;
    return has_job();
  });
}

void ThreadPool::Serve(int thread) {
#if defined(__linux__)
  pthread_setname_np(pthread_self(), "paddle-infer");
#endif
  while (true) {
    const uint64_t job = job_;
    Work(thread);
    AwaitJob(thread, job);
  }
}

}  // namespace paddle_infer
