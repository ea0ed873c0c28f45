// Compiled once for each instruction set, each time into the namespace ISA.
#include "cpu/kernels/attention.h"
#include "cpu/kernels/packing.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/sampling.h"

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace paddle_infer::ISA {

extern const Kernels kKernels = {
    NAME_OF(ISA), StagingShapeOf, PackPanel,          Widen,  Normalize,
    StageRow,     Multiply,       StoreKeysAndValues, Attend, DrawToken,
};

}  // namespace paddle_infer::ISA
