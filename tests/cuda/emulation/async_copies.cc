#include "async_copies.h"

#include <cstring>
#include <vector>

#include "shared_memory.h"

namespace emulation {
namespace {

struct Pending {
  Copy copy;
  unsigned group;
};

struct Copies {
  std::vector<Pending> pending;  // The oldest first.
  unsigned open_group = 0;
};

Copies of_threads[kMostThreads];

void Finish(const Copy& copy) {
  if (copy.source && std::memcmp(copy.source, &copy.bytes, sizeof(Piece))) {
    Fail(copy.site, "the source of an asynchronous copy changed before the wait");
  }
  if (std::memcmp(copy.target, &kInFlight, sizeof(Piece))) {
    Fail(copy.site, "the target of an asynchronous copy was written before the wait");
  }
  std::memcpy(copy.target, &copy.bytes, sizeof(Piece));
}

}  // namespace

void StartCopy(const Copy& copy) {
  if (!IsShared(copy.target)) Fail(copy.site, "the target of an asynchronous copy is not in shared memory");
  if (IsShared(copy.source)) Fail(copy.site, "the source of an asynchronous copy is not in global memory");
  Copies& own = of_threads[ThreadNumber()];
  own.pending.push_back({copy, own.open_group});
}

void CloseCopyGroup() { ++of_threads[ThreadNumber()].open_group; }

void FinishCopies(unsigned groups_left) {
  Copies& own = of_threads[ThreadNumber()];
  auto next = own.pending.begin();
  for (; next != own.pending.end() && own.open_group - next->group > groups_left; ++next) Finish(next->copy);
  own.pending.erase(own.pending.begin(), next);
}

void RequireNoCopies() {
  const Copies& own = of_threads[ThreadNumber()];
  if (!own.pending.empty()) Fail(own.pending[0].copy.site, "the thread ends without waiting for an asynchronous copy");
}

}  // namespace emulation
