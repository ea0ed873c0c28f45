#include "cuda/products.h"
#include "cuda/rows.h"
#include "cuda/unpacking.h"

namespace paddle_infer::cuda {
namespace {

Values Advanced(Values values, size_t count) {
  return {static_cast<uint8_t*>(values.data) + count * BytesOf(values.element), values.element};
}

// product [rows, PlainRowCount] = input x matrix
void MultiplyInto(const Resources& resources, const Linear& job, Values product) {
  const Matrix& matrix = job.matrix;
  const auto multiply = [&](Values weights, int first_output, int outputs) {
    resources.card().blas().Multiply(
        resources.stream(), resources.BlasWorkspace(),
        {job.rows, outputs, matrix.inputs, job.input, weights, Advanced(product, first_output), PlainRowCount(matrix)});
  };
  const Element element = InputElementOf(matrix.format);
  if (!IsQuantized(matrix.format)) {
    return multiply({const_cast<uint8_t*>(matrix.tiles), element}, 0, PlainRowCount(matrix));
  }

  const int halves = PanelsPerStrip(matrix);
  const size_t strip_bytes = size_t{kPanel} * halves * matrix.inputs * BytesOf(element);
  const size_t most_strips = Max<size_t>(1, resources.card().UnpackingBytes() / strip_bytes);
  const int slices = CeilDiv(StripCount(matrix), Min<size_t>(most_strips, StripCount(matrix)));
  const int slice_outputs = Min(matrix.outputs, CeilDiv(StripCount(matrix), slices) * kPanel);
  const Rows unpacked = NewRows(resources, slice_outputs * halves, matrix.inputs, element);
  for (int first = 0; first < matrix.outputs; first += slice_outputs) {
    Matrix slice = matrix;
    slice.tiles += first / kPanel * halves * PanelBytes(matrix);
    slice.outputs = Min(slice_outputs, matrix.outputs - first);
    Unpack(resources.stream(), slice, unpacked);
    if (slices == 1) return multiply(unpacked, 0, PlainRowCount(matrix));
    for (int half = 0; half < halves; ++half) {
      multiply(Advanced(unpacked, static_cast<size_t>(half) * slice.outputs * matrix.inputs),
               half * matrix.outputs + first, slice.outputs);
    }
  }
}

}  // namespace

void MultiplyDensely(const Resources& resources, const Linear& job) {
  if (job.rows == 0) return;
  const Matrix& matrix = job.matrix;
  const Element element = job.output.element == Element::kFloat32 ? Element::kFloat32 : job.input.element;
  const bool in_place = !matrix.gated && element == job.output.element;
  const Rows apart = NewRows(resources, in_place ? 0 : job.rows, PlainRowCount(matrix), element);
  const Values product = in_place ? job.output : apart;
  MultiplyInto(resources, job, product);
  if (in_place && !matrix.bias && job.activation == Activation::kNone) return;
  AddBiasAndActivate(resources.stream(),
                     {job.rows, matrix.outputs, product, matrix.bias, job.activation, matrix.gated, job.output});
}

}  // namespace paddle_infer::cuda
