// Checks and times the plans for one job, and prints them side by side. It has not run on a GPU.
#pragma once

#include "tools/cuda_check/steps/timing.h"

namespace paddle_infer::check::steps {

struct Entrant {
  std::string line;    // Neighbours with the same one are printed together.
  std::string column;  // What tells it from the others on its line.
  bool chosen;         // By the planner.
  std::function<void()> queue;
};

struct Contest {
  std::string title;
  std::string total;              // The line of the summary that its times are added to.
  std::vector<Entrant> entrants;  // The plain way comes first.
  cuda::Values output;
  size_t rows, width;  // Of the output.
};

class Judge {
 public:
  // Each entrant's last row must be the plain way's.
  void Run(const Contest& contest);

  void PrintSummary() const;

 private:
  struct Total {
    std::string name;
    double chosen = 0, fastest = 0, tensor_cores = 0, plain = 0;
  };

  void AddToSummary(const Contest& contest, const std::vector<double>& seconds);

  ColdTimer timer_;
  std::vector<Total> totals_;
};

}  // namespace paddle_infer::check::steps
