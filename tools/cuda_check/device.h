// What main() needs of the device.
#pragma once

#include <string>

namespace paddle_infer::check {

// Its name and bandwidth. Throws if there is no GPU.
std::string DescribeDevice();

// Waits for all work, and throws if any failed.
void Synchronize();

}  // namespace paddle_infer::check
