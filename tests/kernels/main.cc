// Checks the kernels that this processor selects, or those that PADDLE_INFER_ISA names, against slow ones.
// --brief runs the same code, but does not repeat the long sequences in chunks.
#include "checks.h"

int main(int count, char** arguments) {
  using namespace paddle_infer;
  SetThreadCount(3);
  Context context;
  CheckProducts(context);
  CheckAttention(context, count > 1 && arguments[1] == std::string("--brief"));
  CheckSampling(context);
  std::printf("%s held %d checks and broke %d\n", context.kernels.name, checks_passed, checks_failed);
  return checks_failed > 0;
}
