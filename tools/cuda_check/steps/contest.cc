#include "tools/cuda_check/steps/contest.h"

#include <algorithm>

namespace paddle_infer::check::steps {
namespace {

// Of the largest value. Both results are rounded to bfloat16, and so are the plain product's weights and its gate.
constexpr double kTolerance = 0.03;

std::vector<float> LastRowOf(const Contest& contest, const Entrant& entrant) {
  const size_t row_bytes = contest.width * BytesOf(contest.output.element);
  void* const row = static_cast<uint8_t*>(contest.output.data) + (contest.rows - 1) * row_bytes;
  cuda::FillWithZeros(TheStream(), row, row_bytes);
  entrant.queue();
  return Download({row, contest.output.element}, contest.width);
}

void PrintMicroseconds(double seconds) {
  std::isnan(seconds) ? std::printf("%8s", "-") : std::printf("%8.1f", seconds * 1e6);
}

}  // namespace

void Judge::Run(const Contest& contest) {
  std::printf("%s\n", contest.title.c_str());
  const std::vector<Entrant>& entrants = contest.entrants;
  const std::vector<float> expected = LastRowOf(contest, entrants[0]);
  Expect(std::all_of(expected.begin(), expected.end(), [](float value) { return std::isfinite(value); }),
         contest.title + ": the plain way's result is not finite");
  std::vector<double> seconds;
  for (const Entrant& entrant : entrants) {
    if (!seconds.empty()) {
      ExpectClose(LastRowOf(contest, entrant), expected, kTolerance,
                  contest.title + ", " + entrant.line + " " + entrant.column);
    }
    seconds.push_back(timer_.Seconds(entrant.queue));
  }

  const double least = *std::min_element(seconds.begin(), seconds.end());
  for (size_t i = 0; i < entrants.size(); ++i) {
    const Entrant& entrant = entrants[i];
    if (i == 0 || entrant.line != entrants[i - 1].line) std::printf("%s  %-14s", i ? "\n" : "", entrant.line.c_str());
    std::printf(" %3s", entrant.column.c_str());
    PrintMicroseconds(seconds[i]);
    std::printf("%c%c", seconds[i] == least ? '*' : ' ', entrant.chosen ? '<' : ' ');
  }
  std::printf("\n");
  AddToSummary(contest, seconds);
}

void Judge::AddToSummary(const Contest& contest, const std::vector<double>& seconds) {
  auto total =
      std::find_if(totals_.begin(), totals_.end(), [&](const Total& old) { return old.name == contest.total; });
  if (total == totals_.end()) total = totals_.insert(total, {contest.total});
  for (size_t i = 0; i < seconds.size(); ++i) total->chosen += contest.entrants[i].chosen ? seconds[i] : 0;
  total->fastest += *std::min_element(seconds.begin(), seconds.end());
  total->tensor_cores += *std::min_element(seconds.begin() + 1, seconds.end());
  total->plain += seconds[0];
}

void Judge::PrintSummary() const {
  std::printf("\nSummary, in microseconds. `tiled` is the fastest plan but the plain or dense way.\n");
  std::printf("%-38s%8s%8s%8s%8s\n", "", "chosen", "fastest", "tiled", "plain");
  for (const Total& total : totals_) {
    std::printf("%-38s", total.name.c_str());
    for (double seconds : {total.chosen, total.fastest, total.tensor_cores, total.plain}) PrintMicroseconds(seconds);
    const double loss = total.chosen / total.fastest - 1;
    loss >= 0.05 ? std::printf("  +%.0f%%\n", 100 * loss) : std::printf("\n");
  }
}

}  // namespace paddle_infer::check::steps
