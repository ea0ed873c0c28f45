// Stacks, and a switch between them that makes no system call, as swapcontext would.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <new>

extern "C" __attribute__((visibility("hidden"))) void SwitchFiber(void** save, void* resume);

// It pushes the registers that a callee must keep, and pops those of the other stack.
#if defined(__x86_64__)
constexpr int kFrameWords = 8, kReturnWord = 6;
asm(R"(.pushsection .text
SwitchFiber:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
.popsection)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 42, kReturnWord = 0;
asm(R"(.pushsection .text
.balign 4
SwitchFiber:
  .irp r, d8, d9, d10, d11, d12, d13, d14, d15, x19, x20, x21, x22, x23, x24, x25, x26, x27, x28, x29, x30
  str \r, [sp, -16]!
  .endr
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  .irp r, x30, x29, x28, x27, x26, x25, x24, x23, x22, x21, x20, x19, d15, d14, d13, d12, d11, d10, d9, d8
  ldr \r, [sp], 16
  .endr
  ret
.popsection)");
#else
#error "The emulation needs x86-64 or aarch64."
#endif

// Returns a stack that calls `entry`, which must not return, when it is first resumed.
inline void* NewFiber(void (*entry)(), int number) {
  constexpr size_t kGuardBytes = 64 << 10, kStackBytes = 256 << 10;
  char* const base = static_cast<char*>(
      mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (base == MAP_FAILED || mprotect(base, kGuardBytes, PROT_NONE)) throw std::bad_alloc();
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  void** const frame = reinterpret_cast<void**>(base + kGuardBytes + kStackBytes - number % 64 * 832) - kFrameWords;
  frame[kReturnWord] = reinterpret_cast<void*>(entry);
  return frame;
}
