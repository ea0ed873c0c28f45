// A thread runs until it must wait, and the threads released last run first. So a warp gets as far ahead of the others
// as barriers let it, and a lane of its warp. Orders differ from one release to the next, but not between runs.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "async_copies.h"
#include "emulation.h"
#include "fiber.h"
#include "shared_memory.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulation {
namespace {

struct Thread {
  void* stack = nullptr;
  uint3 index;
  Site site;
  unsigned mask;
  bool finished;
};

Thread threads[kMostThreads];
void* parcels[kMostThreads];
unsigned waiting_lanes[kMostThreads / kLanes];
int ready[kMostThreads];
int thread_count, ready_count, current;
int barrier_arrivals, barrier_votes, last_barrier_votes;
Site barrier_site;
void* host_stack;
const std::function<void()>* kernel;

unsigned Random() {
  static uint64_t state = std::getenv("EMULATION_SEED") ? std::atoi(std::getenv("EMULATION_SEED")) : 0;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return state >> 32;
}

bool operator!=(Site a, Site b) { return a.line != b.line || (a.file != b.file && __builtin_strcmp(a.file, b.file)); }

void ResumeNext(void** save) {
  if (ready_count == 0) return SwitchFiber(save, host_stack);
  current = ready[--ready_count];
  threadIdx = threads[current].index;
  if (save != &threads[current].stack) SwitchFiber(save, threads[current].stack);
}

void Wait() { ResumeNext(&threads[current].stack); }

void ReleaseLanes(int warp, unsigned mask) {
  const unsigned random = Random(), step = random >> 8 | 1;
  for (unsigned i = 0; i < kLanes; ++i) {
    const int lane = (random + i * step) % kLanes;
    if (mask >> lane & 1 && warp * kLanes + lane < thread_count) ready[ready_count++] = warp * kLanes + lane;
  }
}

void ReleaseBlock() {
  const int warps = (thread_count + kLanes - 1) / kLanes;
  int order[kMostThreads / kLanes];
  std::iota(order, order + warps, 0);
  for (int left = warps; left > 0; --left) {
    std::swap(order[Random() % left], order[left - 1]);
    ReleaseLanes(order[left - 1], kWholeWarp);
  }
}

void Serve() {
  for (;;) {
    (*kernel)();
    RequireNoCopies();
    threads[current].finished = true;
    Wait();
  }
}

void RunBlock() {
  SpoilSharedMemory();
  for (int i = 0; i < thread_count; ++i) threads[i].finished = false;
  ReleaseBlock();
  ResumeNext(&host_stack);
  for (int i = 0; i < thread_count; ++i) {
    threadIdx = threads[i].index;
    if (!threads[i].finished) Fail(threads[i].site, "deadlock: it waits for threads that left or wait elsewhere");
  }
}

uint3 Unflatten(uint64_t index, dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

}  // namespace

void Fail(Site site, const char* fault) {
  std::fflush(stdout);
  std::fprintf(stderr, "%s:%d: thread (%u, %u, %u) of block (%u, %u, %u): %s\n", site.file, site.line, threadIdx.x,
               threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z, fault);
  std::abort();
}

void RunGrid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread) {
  ResizeDynamicSharedMemory(shared_bytes);
  gridDim = grid;
  blockDim = block;
  kernel = &thread;
  thread_count = block.x * block.y * block.z;
  for (int i = 0; i < thread_count; ++i) {
    if (!threads[i].stack) threads[i].stack = NewFiber(Serve, i);
    threads[i].index = Unflatten(i, block);
  }
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z, first = Random();
  uint64_t step = Random() % blocks;
  while (std::gcd(step, blocks) != 1) ++step;
  for (uint64_t i = 0; i < blocks; ++i) {
    blockIdx = Unflatten((first + i * step) % blocks, grid);
    RunBlock();
  }
}

int ThreadNumber() { return current; }
int Lane() { return current % kLanes; }

int MeetBlock(Site site, bool vote) {
  if (barrier_arrivals > 0 && site != barrier_site) Fail(site, "divergent barrier: others wait at another one");
  threads[current].site = barrier_site = site;
  barrier_votes += vote;
  if (++barrier_arrivals == thread_count) {
    last_barrier_votes = barrier_votes;
    barrier_arrivals = barrier_votes = 0;
    ReleaseBlock();
  }
  Wait();
  return last_barrier_votes;
}

void MeetWarp(Site site, unsigned mask, void* parcel, Combine combine) {
  const int warp = current / kLanes;
  if (!(mask >> Lane() & 1)) Fail(site, "the lane is not in its own mask");
  threads[current].site = site;
  threads[current].mask = mask;
  parcels[current] = parcel;
  waiting_lanes[warp] |= 1u << Lane();
  if ((waiting_lanes[warp] & mask) == mask) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const Thread& other = threads[warp * kLanes + lane];
      if (mask >> lane & 1 && (other.mask != mask || other.site != site)) {
        Fail(site, "divergent warp: a lane of the mask is at another line, or has another mask");
      }
    }
    if (combine) combine(site, mask, parcels + warp * kLanes);
    waiting_lanes[warp] &= ~mask;
    ReleaseLanes(warp, mask);
  }
  Wait();
}

}  // namespace emulation
