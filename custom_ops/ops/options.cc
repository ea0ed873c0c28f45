#include "ops/options.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "cpu/memory.h"
#include "ops/gpu/lasting.h"

namespace paddle_infer {
namespace {

Format ParseFormat(std::string_view key, std::string_view value) {
  const auto found = std::find(std::begin(kFormatNames), std::end(kFormatNames), value);
  Require(found != std::end(kFormatNames), "option ", key, " cannot be '", value, "'");
  return static_cast<Format>(found - std::begin(kFormatNames));
}

// Removes the text up to the next separator, and returns it.
std::string_view TakeWord(std::string_view& text, char separator) {
  const std::string_view word = text.substr(0, text.find(separator));
  text.remove_prefix(Min(text.size(), word.size() + 1));
  return word;
}

int ParseSize(std::string_view key, std::string_view value) {
  int size = 0;
  const char* end = value.data() + value.size();
  Require(std::from_chars(value.data(), end, size).ptr == end && size > 0 && size <= kMaxSize, "option ", key,
          " must be a size from 1 to ", kMaxSize, ", not '", value, "'");
  return size;
}

const uint8_t* PlainBytes(const Tensor& tensor, const std::string& name, const Matrix& matrix, int64_t count) {
  const Shape shape = {count, cuda::PlainRowCount(matrix), static_cast<int64_t>(cuda::PlainRowBytes(matrix))};
  return static_cast<const uint8_t*>(CheckedData(tensor, name, DataType::UINT8, shape));
}

}  // namespace

Options::Options(const std::string& text) {
  for (std::string_view rest = text; !rest.empty();) {
    std::string_view value = TakeWord(rest, ' ');
    const std::string_view key = TakeWord(value, '=');
    entries_.push_back({key, value, nullptr, false});
  }
}

Options::Options(const std::string& text, const std::vector<Tensor>& tensors, const std::optional<Device>& device)
    : Options(text) {
  if (device) device_ = &*device;
  const Entry* entry = Find("tensors", false);
  std::string_view names = entry ? entry->value : "";
  for (const Tensor& tensor : tensors) {
    Require(!names.empty(), "there are more tensors than names in the option 'tensors'");
    entries_.push_back({TakeWord(names, ','), {}, &tensor, false});
  }
  Require(names.empty(), "there are no tensors for the names '", names, "'");
  stored_plain_ = Flag("plain");
  Require(device_ || !stored_plain_,
          "the weights are stored for a GPU, but are on the CPU; enable the GPU, or export with the backend 'cpu'");
  Require(!stored_plain_ || !IsQuantized(WeightFormat()) || text.find(".format=") != std::string::npos,
          "the option plain is only for float formats");
}

const Options::Entry* Options::Find(std::string_view key, bool tensor) {
  for (Entry& entry : entries_) {
    if (entry.key != key || (entry.tensor != nullptr) != tensor) continue;
    entry.read = true;
    return &entry;
  }
  return nullptr;
}

int Options::Choice(std::string_view key, std::initializer_list<std::string_view> names) {
  const Entry* entry = Find(key, false);
  int index = 0;
  for (std::string_view name : names) {
    if (!entry || entry->value == name) return index;
    ++index;
  }
  Require(false, "option ", key, " cannot be '", entry->value, "'");
  return 0;
}

int Options::Size(std::string_view key) {
  const Entry* entry = Find(key, false);
  return ParseSize(key, entry ? entry->value : "");
}

int Options::Index(std::string_view key, int count) {
  const Entry* entry = Find(key, false);
  const std::string_view value = entry ? entry->value : "";
  int index = -1;
  const char* end = value.data() + value.size();
  Require(std::from_chars(value.data(), end, index).ptr == end && index >= 0 && index < count, "option ", key,
          " must be from 0 to ", count - 1, ", not '", value, "'");
  return index;
}

bool Options::Flag(std::string_view key) { return Choice(key, {"0", "1"}); }

float Options::Number(std::string_view key, float fallback) {
  const Entry* entry = Find(key, false);
  if (!entry) return fallback;
  // Not strtof, which follows the locale's decimal separator.
  double number = -1;
  const char* end = entry->value.data() + entry->value.size();
  Require(std::from_chars(entry->value.data(), end, number).ptr == end && number >= 0 && number < 1e38, "option ", key,
          " must be a finite number from 0 up, not '", entry->value, "'");
  return number;
}

Format Options::WeightFormat() {
  const Entry* entry = Find("format", false);
  return entry ? ParseFormat(entry->key, entry->value) : Format::kFloat32;
}

Activation Options::ActivationFunction() {
  return static_cast<Activation>(Choice("activation", {"none", "relu", "gelu", "gelu_tanh", "quick_gelu", "silu"}));
}

const Tensor* Options::OptionalTensor(const std::string& name) {
  const Entry* entry = Find(name, true);
  return entry ? entry->tensor : nullptr;
}

const Tensor& Options::RequiredTensor(const std::string& name) {
  const Tensor* tensor = OptionalTensor(name);
  Require(tensor, "the tensor ", name, " is missing");
  return *tensor;
}

Norm Options::StackedNorm(const std::string& name, int64_t count, int width) {
  Norm norm = {nullptr, nullptr, Number("epsilon", 0), Choice("norm", {"layer", "rms"}) == 0};
  const Tensor* weight = OptionalTensor(name + ".weight");
  if (!weight) return norm;
  norm.weight = Floats(*weight, name + ".weight", {count, width});
  if (const Tensor* bias = OptionalTensor(name + ".bias")) norm.bias = Floats(*bias, name + ".bias", {count, width});
  return norm;
}

const uint8_t* Options::StackedTiles(const std::string& name, const Matrix& matrix, int count) {
  const Tensor& stored = RequiredTensor(name);
  const bool is_float = !IsQuantized(matrix.format);
  const bool plain = stored_plain_ && is_float;
  const uint8_t* tiles = (plain ? PlainBytes : PackedTiles)(stored, name, matrix, count);
  if (!device_) {
    PreferHugePages(tiles, count * MatrixBytes(matrix));
    return tiles;
  }
  RequireAligned(tiles, name, plain ? ValueBits(matrix.format) / 8 : kDeviceAlignment);
  return is_float && !plain ? UnpackedOnce(*device_, stored, matrix, count) : tiles;
}

std::vector<Matrix> Options::StackedMatrices(const std::string& name, int count, int outputs, int inputs, bool gated) {
  const std::string weight = name + ".weight";
  std::vector<Format> formats = {WeightFormat()};
  if (const Entry* entry = Find(weight + ".format", false)) {
    formats.clear();
    for (std::string_view rest = entry->value; !rest.empty();) {
      formats.push_back(ParseFormat(entry->key, TakeWord(rest, ',')));
    }
    Require(formats.size() == 1 || formats.size() == static_cast<size_t>(count), "option ", entry->key,
            " must give one format, or one for each of ", count, " layers");
  }
  const bool listed = formats.size() > 1;

  std::vector<Matrix> matrices;
  const uint8_t* next_tiles[std::size(kFormatNames)] = {};
  for (int layer = 0; layer < count; ++layer) {
    Matrix matrix = {nullptr, nullptr, formats[listed ? layer : 0], outputs, inputs, gated};
    const int index = static_cast<int>(matrix.format);
    if (!next_tiles[index]) {
      next_tiles[index] = listed ? StackedTiles(weight + "." + kFormatNames[index], matrix,
                                                std::count(formats.begin(), formats.end(), matrix.format))
                                 : StackedTiles(weight, matrix, count);
    }
    matrix.tiles = next_tiles[index];
    matrices.push_back(matrix);
    next_tiles[index] += device_ ? cuda::DeviceBytes(matrix) : MatrixBytes(matrix);
  }
  if (const Tensor* biases = OptionalTensor(name + ".bias")) {
    const int64_t rows = gated ? 2 * outputs : outputs;
    const float* bias = Floats(*biases, name + ".bias", {count, rows});
    for (int layer = 0; layer < count; ++layer) matrices[layer].bias = bias + layer * rows;
  }
  if (const Tensor* orders = OptionalTensor(name + ".input_order")) {
    const int32_t* order = Integers(*orders, name + ".input_order", {count, inputs});
    for (int64_t layer = 0; layer < count; ++layer) matrices[layer].input_order = order + layer * inputs;
  }
  return matrices;
}

void Options::RequireAllRead() const {
  for (const Entry& entry : entries_) {
    Require(entry.read, "unknown or repeated ", entry.tensor ? "tensor '" : "option '", entry.key, "'");
  }
}

}  // namespace paddle_infer
