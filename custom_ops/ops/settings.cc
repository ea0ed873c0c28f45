// Settings of the process, not of a program, so they are C functions rather than ops.
#include <exception>
#include <string>
#include <utility>

#include "cpu/context.h"
#include "ops/arguments.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

// Returns null, or why no instruction set could be chosen.
EXPORTED const char* paddle_infer_startup_error() {
  static const std::string error = []() -> std::string {
    try {
      paddle_infer::ActiveKernels();
      return "";
    } catch (const std::exception& failure) {
      return failure.what();
    }
  }();
  return error.empty() ? nullptr : error.c_str();
}

EXPORTED const char* paddle_infer_instruction_set() {
  return paddle_infer_startup_error() ? nullptr : paddle_infer::ActiveKernels().name;
}

EXPORTED const char* paddle_infer_supported_instruction_sets() { return paddle_infer::SupportedInstructionSets(); }

EXPORTED int paddle_infer_widens_float16_slowly() { return paddle_infer::WidensFloat16Slowly(); }

EXPORTED void paddle_infer_set_threads(int threads) { paddle_infer::SetThreadCount(threads); }

// Returns the message of the last op that failed on this thread, and forgets it. Null if there is none.
EXPORTED const char* paddle_infer_take_op_error() {
  thread_local std::string taken;
  taken = std::exchange(paddle_infer::LastOpError(), {});
  return taken.empty() ? nullptr : taken.c_str();
}
