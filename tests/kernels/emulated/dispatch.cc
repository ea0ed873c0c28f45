// Selects the emulated kernels, whatever the processor has.
#include "cpu/kernels.h"

namespace paddle_infer {
namespace ISA {
extern const Kernels kKernels;
}
const Kernels& ActiveKernels() { return ISA::kKernels; }
bool BypassesCachesQuickly() { return true; }
}  // namespace paddle_infer
