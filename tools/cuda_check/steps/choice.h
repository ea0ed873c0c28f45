// Which shapes and jobs run: those that the arguments name, and that the card has room for.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "tools/cuda_check/device.h"
#include "tools/cuda_check/modes.h"
#include "tools/cuda_check/steps/workloads.h"

namespace paddle_infer::check::steps {

// If no word names a shape, all shapes run. Likewise for the jobs.
class Choice {
 public:
  Choice(const Words& words, const Words& jobs) {
    Words shapes;
    for (const ModelShape& shape : ModelShapes()) shapes.push_back(shape.name);
    for (const std::string& word : words) {
      if (Has(shapes, word) || Has(jobs, word)) {
        (Has(shapes, word) ? shapes_ : jobs_).push_back(word);
      } else {
        throw std::invalid_argument("'" + word + "' is neither a shape (" + Listed(shapes) + ") nor one of " +
                                    Listed(jobs));
      }
    }
  }

  // Says so, if only the `bytes` that the job needs are in its way.
  bool Takes(const ModelShape& shape, const std::string& job, size_t bytes) const {
    if ((!shapes_.empty() && !Has(shapes_, shape.name)) || (!jobs_.empty() && !Has(jobs_, job))) return false;
    // The rest is for workspaces and graphs, whose limits follow the card's size.
    const double needed = bytes / 0.9, free = FreeBytes();
    if (needed <= free) return true;
    std::printf("skipped %s %s: it needs %.0f MB of the card's memory, and %.0f MB are free\n", shape.name, job.c_str(),
                needed / 1e6, free / 1e6);
    return false;
  }

 private:
  static bool Has(const Words& words, const std::string& word) { return std::count(words.begin(), words.end(), word); }

  static std::string Listed(const Words& words) {
    std::string list;
    for (const std::string& word : words) list += (list.empty() ? "" : ", ") + word;
    return list;
  }

  Words shapes_, jobs_;
};

}  // namespace paddle_infer::check::steps
