// Checks the kernels that this processor selects, or those that PADDLE_INFER_ISA names, against slow ones.
#include "checks.h"

int main() {
  using namespace paddle_infer;
  SetThreadCount(3);
  Context context;
  CheckProducts(context);
  CheckAttention(context);
  CheckSampling(context);
  std::printf("%s held %d checks and broke %d\n", context.kernels.name, checks_passed, checks_failed);
  return checks_failed > 0;
}
