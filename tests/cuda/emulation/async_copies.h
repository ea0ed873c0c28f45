// cp.async. A copy spoils its target as early as a GPU could write it, and arrives as late as a GPU could.
#pragma once

#include "emulation.h"

namespace emulation {

// What the target holds in between: NaN in every float type, and unlike memory that was never written.
constexpr Piece kInFlight = {{0xfffefffd, 0xfffcfffb, 0xfffafff9, 0xfff8fff7}};

struct Copy {
  Site site;
  void* target;
  const void* source;  // Null if it is not read.
  Piece bytes;
};

// All are about the running thread's copies.
void StartCopy(const Copy& copy);
void CloseCopyGroup();
void FinishCopies(unsigned groups_left);
void RequireNoCopies();

}  // namespace emulation
