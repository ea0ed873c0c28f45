// --plans: times what PlanProduct and PlanAttention choose beside what they could choose. It has not run on a GPU.
#include "tools/cuda_check/steps/attention_plans.h"
#include "tools/cuda_check/steps/choice.h"
#include "tools/cuda_check/steps/product_plans.h"

namespace paddle_infer::check::steps {
namespace {

void RunPlans(const Words& words) {
  const Choice choice(words, {"int8", "int4", "uint4", "attention"});
  std::printf(
      "Microseconds with a cold cache: * is the fastest, < the planner's choice, and /n has n splits.\n"
      "A product's tile is rows x outputs, and attention's is depth x rows.\n");
  Judge judge;
  for (const ModelShape& shape : ModelShapes()) {
    for (const Format format : {Format::kInt8, Format::kInt4, Format::kUInt4}) {
      if (choice.Takes(shape, FormatName(format), ProductBytes(shape))) JudgeProducts(judge, shape, format);
    }
    if (choice.Takes(shape, "attention", AttentionBytes(shape))) JudgeAttention(judge, shape);
  }
  judge.PrintSummary();
}

const bool kRegistered = RegisterMode("--plans", RunPlans);

}  // namespace
}  // namespace paddle_infer::check::steps
