// A block's shared memory, static and dynamic.
#pragma once

#include <cstddef>

namespace emulation {

// To the byte, so that AddressSanitizer sees an overrun.
void ResizeDynamicSharedMemory(size_t bytes);
void* DynamicSharedMemory();

// Makes all of it NaN in every float type.
void SpoilSharedMemory();

bool IsShared(const void* address);

}  // namespace emulation
