// --steps: checks and times whole steps. It prints each result as a line of JSON, of which step_table.py makes a table.
// It has not run on a GPU.
#include "tools/cuda_check/steps/choice.h"
#include "tools/cuda_check/steps/parity.h"
#include "tools/cuda_check/steps/timing.h"

namespace paddle_infer::check::steps {
namespace {

// `names` are JSON already. A number that is not finite is null.
void PrintRecord(const char* kind, const std::string& names,
                 std::initializer_list<std::pair<const char*, double>> numbers) {
  std::printf("{\"kind\": \"%s\"%s", kind, names.c_str());
  for (const auto& [key, value] : numbers) {
    std::isfinite(value) ? std::printf(", \"%s\": %.15g", key, value) : std::printf(", \"%s\": null", key);
  }
  std::printf("}\n");
}

std::string Named(const std::string& key, const std::string& name) { return ", \"" + key + "\": \"" + name + "\""; }

size_t WeightBytes(const ModelShape& shape, Format format) {
  const auto matrices = shape.Matrices(format);
  size_t bytes = cuda::DeviceBytes(matrices[kHead]);
  for (int i = 0; i < kHead; ++i) bytes += shape.layers * cuda::DeviceBytes(matrices[i]);
  return bytes;
}

// The weights, and the keys and values of every token, once.
double LeastBytes(const ModelShape& shape, Format format, const Load& load) {
  const double tokens = load.sequences * (load.past + load.tokens);
  return WeightBytes(shape, format) + tokens * shape.layers * shape.BlockBytes() / kBlockTokens;
}

// After its first product, the last layer goes on with each sequence's last token alone.
double LeastOperations(const ModelShape& shape, const Load& load) {
  const auto matrices = shape.Matrices(Format::kBFloat16);
  const auto weights = [&](int index) { return 1.0 * cuda::PlainRowCount(matrices[index]) * matrices[index].inputs; };
  const double rest = weights(kAttentionOutput) + weights(kUp) + weights(kDown), earlier_layers = shape.layers - 1;
  const double products =
      shape.layers * load.tokens * weights(kQkv) + (earlier_layers * load.tokens + 1) * rest + weights(kHead);
  const double keys_seen =
      earlier_layers * load.tokens * (load.past + (load.tokens + 1) / 2.0) + load.past + load.tokens;
  return 2 * load.sequences * (products + 2 * shape.width * keys_seen);
}

int CacheBlocks(const std::vector<Load>& loads) { return Max(MostBlocks(loads), ParityBlocks(loads)); }

size_t BytesNeeded(const ModelShape& shape, Format format, const std::vector<Load>& loads) {
  // Generous, as the pool keeps buffers of every size that it was asked for.
  const size_t row_bytes = size_t{16} * (shape.inner + 4 * shape.width);
  return WeightBytes(shape, format) + shape.layers * CacheBlocks(loads) * shape.BlockBytes() +
         loads.back().Rows() * row_bytes;
}

void RunModel(const ModelShape& shape, Format format, const std::vector<Load>& loads) {
  const std::string what = shape.name + (" " + FormatName(format));
  const std::string names = Named("shape", shape.name) + Named("format", FormatName(format));
  std::printf("running %s\n", what.c_str());
  random_engine.seed();
  CpuModel on_cpu(shape, format, ParityBlocks(loads));
  const DeviceModel on_device(on_cpu, CacheBlocks(loads));
  const std::vector<double> errors = CheckParity(on_cpu, on_device, loads, what);

  Stepper stepper(on_device, shape.layers);
  double driver_bytes = 0;
  for (size_t i = 0; i < loads.size(); ++i) {
    const Load& load = loads[i];
    const DeviceStep step(shape, StepIndices(load), RandomInput(shape, load));
    const auto queue = [&] { stepper.Queue(step); };
    if (load.Decodes()) queue();
    // A rung's second step is captured. It finds all its buffers, so what goes missing is the driver's, for the graph.
    const double free_before = FreeBytes();
    const double seconds = WallSeconds(queue);
    if (load.Decodes()) driver_bytes += Max(0.0, free_before - FreeBytes());
    const std::vector<float> logits = step.Logits();
    Expect(std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); }),
           what + ", " + load.Name() + ": the logits of all layers are not finite");
    PrintRecord("step", names,
                {{"sequences", load.sequences},
                 {"past", load.past},
                 {"tokens", load.tokens},
                 {"error", errors[i]},
                 {"seconds", seconds},
                 {"bytes", LeastBytes(shape, format, load)},
                 {"operations", LeastOperations(shape, load)}});
  }
  PrintRecord("memory", names,
              {{"graphs", stepper.graph_count()},
               {"graph_bytes", stepper.graph_buffer_bytes() + driver_bytes},
               {"workspace_bytes", stepper.workspace_bytes()}});
}

void RunSteps(const Words& words) {
  const Choice choice(words, {"bfloat16", "int8", "int4", "uint4"});
  PrintRecord(
      "card", "",
      {{"memory_bytes", cuda::CardAt(0).memory_bytes}, {"bandwidth", CopyBandwidth()}, {"rate", ProductRate()}});
  const std::vector<Load> loads = StepLoads();
  for (const ModelShape& shape : ModelShapes()) {
    PrintRecord("shape", Named("name", shape.name),
                {{"layers", shape.layers},
                 {"width", shape.width},
                 {"heads", shape.heads},
                 {"kv_heads", shape.kv_heads},
                 {"inner", shape.inner},
                 {"vocabulary", shape.vocabulary},
                 {"like_phi", shape.like_phi}});
    for (const Format format : {Format::kBFloat16, Format::kInt8, Format::kInt4, Format::kUInt4}) {
      if (choice.Takes(shape, FormatName(format), BytesNeeded(shape, format, loads))) RunModel(shape, format, loads);
    }
  }
}

const bool kRegistered = RegisterMode("--steps", RunSteps);

}  // namespace
}  // namespace paddle_infer::check::steps
