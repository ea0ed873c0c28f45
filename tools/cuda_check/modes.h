// What the program can do in place of the kernels' own checks and timings.
#pragma once

#include <string>
#include <vector>

namespace paddle_infer::check {

using Words = std::vector<std::string>;

// If `flag` is among the arguments, main() calls `body` with all the others.
bool RegisterMode(const char* flag, void (*body)(const Words& words));

}  // namespace paddle_infer::check
