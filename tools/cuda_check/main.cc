// Checks the CUDA kernels against references on the CPU, and then times them. Or runs one of the modes.
#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>

#include "tools/cuda_check/device.h"
#include "tools/cuda_check/harness.h"
#include "tools/cuda_check/modes.h"

namespace paddle_infer::check {
namespace {

constexpr char kUsage[] =
    "usage: cuda-check [--checks | --timings] [--list] [PART-OF-A-NAME ...]\n"
    "       cuda-check (--steps | --plans) [SHAPE-OR-JOB ...]\n"
    "`python3 -m tools.cuda_check --help` explains them.";

// By whether they are timings, and then by name.
auto& Registered() {
  static std::multimap<std::pair<bool, std::string>, void (*)()> registered;
  return registered;
}

auto& Modes() {
  static std::map<std::string, void (*)(const Words&)> modes;
  return modes;
}

struct Selection {
  explicit Selection(const std::vector<std::string>& arguments) {
    for (const std::string& argument : arguments) {
      if (argument == "--checks" || argument == "--timings") {
        (argument == "--checks" ? checks : timings) = true;
      } else if (argument == "--list") {
        list = true;
      } else if (argument[0] == '-') {
        throw std::invalid_argument(kUsage);
      } else {
        parts.push_back(argument);
      }
    }
  }

  bool Holds(bool timing, const std::string& name) const {
    const auto in_name = [&](const std::string& part) { return strcasestr(name.c_str(), part.c_str()); };
    return (checks == timings || timing == timings) &&
           (parts.empty() || std::any_of(parts.begin(), parts.end(), in_name));
  }

  bool checks = false, timings = false, list = false;
  std::vector<std::string> parts;
};

int Conclude() {
  std::printf("held %d checks and broke %d\n", checks_passed, checks_failed);
  return checks_failed > 0;
}

int RunSelection(const Selection& selection) {
  if (!selection.list) std::printf("%s\n", DescribeDevice().c_str());
  int selected = 0;
  for (const auto& [key, body] : Registered()) {
    const auto& [timing, name] = key;
    if (!selection.Holds(timing, name)) continue;
    ++selected;
    std::printf("%s %s\n", timing ? "time" : "check", name.c_str());
    if (selection.list) continue;
    random_engine.seed();
    const int before = checks_passed + checks_failed;
    body();
    Synchronize();
    if (!timing && checks_passed + checks_failed == before) Expect(false, name + " compared nothing");
  }
  if (selected == 0) throw std::invalid_argument("no name matches; --list shows them");
  return selection.list ? 0 : Conclude();
}

int Run(Words arguments) {
  for (const auto& [flag, body] : Modes()) {
    const auto found = std::find(arguments.begin(), arguments.end(), flag);
    if (found == arguments.end()) continue;
    arguments.erase(found);
    std::printf("%s\n", DescribeDevice().c_str());
    body(arguments);
    Synchronize();
    if (checks_passed + checks_failed == 0)
      throw std::runtime_error("the card has too little free memory to run anything");
    return Conclude();
  }
  return RunSelection(Selection(arguments));
}

}  // namespace

bool Register(const char* name, bool timing, void (*body)()) {
  Registered().insert({{timing, name}, body});
  return true;
}

bool RegisterMode(const char* flag, void (*body)(const Words&)) { return Modes().emplace(flag, body).second; }

Context& Cpu() {
  static Context context;
  return context;
}

}  // namespace paddle_infer::check

int main(int count, char** arguments) {
  using namespace paddle_infer;
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);  // After a crash, the last line names the check.
  try {
    if (!check::OnHardware()) SetThreadCount(1);
    return check::Run({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cuda-check: %s\n", error.what());
    return 2;
  }
}
