#include "cuda/card.h"

#include <cstdio>

namespace paddle_infer::cuda {

bool Card::Trusts(const std::string& kernel, Stream stream, const std::function<std::string()>& find_fault) {
  const std::lock_guard lock(mutex_);
  if (const auto known = verdicts_.find(kernel); known != verdicts_.end()) return known->second;
  if (IsCapturing(stream)) return false;
  const std::string fault = find_fault();
  if (!fault.empty()) {
    Warn("the tensor-core kernel for " + kernel + " " + fault +
         ", so the slower plain kernel is used. Please report this, with the output of `python3 -m tools.cuda_check`.");
  }
  return verdicts_[kernel] = fault.empty();
}

void Card::Warn(const std::string& message) {
  ++warnings_;
  std::fprintf(stderr, "paddle-infer: warning: On %s, %s\n", name.c_str(), message.c_str());
}

Card& CardAt(int device) {
  // Never destroyed: at exit, the CUDA runtime may be gone first.
  static auto& cards = *new std::map<int, Card>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto known = cards.find(device);
  return (known != cards.end() ? known : cards.try_emplace(device, DescribeCard(device)).first)->second;
}

}  // namespace paddle_infer::cuda
