// The op that stores given keys and values where one layer of a stack would cache a step's tokens.
#include "cpu/attention.h"
#include "cuda/attention.h"
#include "ops/options.h"
#include "ops/paging.h"

namespace paddle_infer {
namespace {

void Write(const Tensor& keys_and_values, const Tensor& offsets, const Tensor& past_lengths, const Tensor& block_tables,
           Tensor& cache, const std::string& text) {
  Guarded("paddle_infer_write_cache", [&] {
    const std::optional<Device> device = DeviceOf({&keys_and_values, &offsets, &past_lengths, &block_tables, &cache});
    Options options(text);
    CacheWrite write;
    write.kv_heads = options.Size("kv_heads");
    write.head_size = options.Size("head_size");
    Require(write.head_size <= kMaxHeadSize, "head_size must be at most ", kMaxHeadSize);
    Require(write.kv_heads <= kMaxSize / write.head_size, "there are too many heads");
    const PagedCache paged = ReadCache(cache, write.kv_heads, write.head_size, options.WeightFormat());
    write.cache = paged.Layer(options.Index("cache_layer", paged.layers));
    write.cache_format = paged.format;
    write.cache_blocks = paged.blocks;
    options.RequireAllRead();

    const int width = 2 * write.kv_heads * write.head_size;
    write.keys_and_values = Floats(keys_and_values, "keys_and_values", {kAnySize, width});
    Require(write.keys_and_values, "the step has no tokens");
    write.step.tokens = keys_and_values.dims()[0];
    ReadSequences(offsets, past_lengths, block_tables, paged.blocks, device.has_value(), write.step);
    if (device) {
      RequireAligned(write.cache, "cache", kDeviceAlignment);
      return cuda::WriteCache(device->stream(), write);
    }
    Context context;
    WriteCache(context, write);
  });
}

}  // namespace
}  // namespace paddle_infer

PD_BUILD_OP(paddle_infer_write_cache)
    .Inputs({"keys_and_values", "offsets", "past_lengths", "block_tables", "cache"})
    .Outputs({"cache_out"})
    .Attrs({"options: std::string"})
    .SetInplaceMap({{"cache", "cache_out"}})
    .SetKernelFn(PD_KERNEL(paddle_infer::Write));
