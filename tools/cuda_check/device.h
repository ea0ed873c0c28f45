// What main() and the modes need of the device.
#pragma once

#include <functional>
#include <string>

namespace paddle_infer::check {

// Its name and bandwidth. Throws if there is no GPU.
std::string DescribeDevice();

// Waits for all work, and throws if any failed.
void Synchronize();

size_t FreeBytes();

// Of the L2 cache.
size_t CacheBytes();

// The card's time for the work that `queue` queues. NaN in the emulation.
double SecondsOnDevice(const std::function<void()>& queue);

}  // namespace paddle_infer::check
