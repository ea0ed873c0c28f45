// Compiled once for each instruction set, each time into the namespace ISA.
#include "cpu/kernels/attention.h"
#include "cpu/kernels/packing.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/sampling.h"
#if defined(ISA_HAS_BYTE_DOT)
#include "cpu/kernels/coarse_attention.h"
#endif

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace paddle_infer::ISA {

extern const Kernels kKernels = {
    NAME_OF(ISA),       StagingShapeOf, PackPanel,          Widen,  Normalize,
    StageRow,           Multiply,       StoreKeysAndValues, Attend, DrawToken,
#if defined(ISA_HAS_BYTE_DOT)
    coarse::KernelsFor,
#endif
};

}  // namespace paddle_infer::ISA
