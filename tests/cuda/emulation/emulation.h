// Runs CUDA kernels on the host, one block at a time, with a fiber for each thread. It is stricter than a GPU:
// every thread named by a barrier or a warp operation must reach that very line, and none may have left the kernel.
#pragma once

#include <functional>

#include "vector_types.h"

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulation {

constexpr int kLanes = 32, kMostThreads = 1024;
constexpr unsigned kWholeWarp = 0xffffffffu;

// As a default argument, the caller's line.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}

  const char* file;
  int line;
};

// What cp.async and ldmatrix move at once.
struct Piece {
  uint32_t words[4];
};

[[noreturn]] void Fail(Site site, const char* fault);

void RunGrid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread);

int ThreadNumber();  // In its block.
int Lane();

// Returns how many threads voted.
int MeetBlock(Site site, bool vote);

// The last lane to arrive calls `combine`, if there is one, with what each lane of the mask brought.
using Combine = void (*)(Site site, unsigned mask, void* const* parcels);
void MeetWarp(Site site, unsigned mask, void* parcel, Combine combine);

// The bits that the lane `source` passed.
uint64_t Exchange(Site site, unsigned mask, uint64_t bits, int source);

// The lanes that passed the bits `wanted`.
unsigned LanesWith(Site site, unsigned mask, uint64_t bits, uint64_t wanted);

}  // namespace emulation
