#include "cuda/linear.h"

#include "cuda/products.h"
#include "cuda/rows.h"

namespace paddle_infer::cuda {

Rows Multiply(const Resources& resources, Values input, int rows, const Matrix& matrix, Storage storage) {
  const int outputs = PlainRowCount(matrix);
  const Element element = InputElementOf(matrix.format);
  const auto multiply_dense = [&](Values weights) {
    return Rows{resources.MultiplyDense(input, rows, weights, outputs, matrix.inputs), element};
  };
  if (storage == Storage::kPlain) return multiply_dense({const_cast<uint8_t*>(matrix.tiles), element});
  if (rows <= kMostPackedProductRows) {
    const Rows output = NewRows(resources, rows, outputs, Element::kFloat32);
    MultiplyPacked(resources.stream(), input, rows, matrix, static_cast<float*>(output.memory.get()));
    return output;
  }
  const Rows unpacked = NewRows(resources, outputs, matrix.inputs, element);
  Unpack(resources.stream(), matrix, unpacked);
  return multiply_dense(unpacked);
}

Rows Normalize(const Resources& resources, const float* input, int rows, const Norm& norm, const Matrix& matrix) {
  const Rows normed = NewRows(resources, rows, matrix.inputs, InputElementOf(matrix.format));
  ResidualNorm job;
  job.rows = rows;
  job.width = matrix.inputs;
  job.hidden = const_cast<float*>(input);
  job.next_norm = norm;
  job.normed = normed;
  AddAndNormalize(resources.stream(), job);
  return normed;
}

void MultiplyAndActivate(const Resources& resources, Values input, int rows, const Matrix& matrix, Storage storage,
                         Activation activation, Values output) {
  const Rows product = Multiply(resources, input, rows, matrix, storage);
  AddBiasAndActivate(resources.stream(),
                     {rows, matrix.outputs, product, matrix.bias, activation, matrix.gated, output});
}

void RunLinear(const Resources& resources, const float* input, int rows, const Norm& norm, const Matrix& matrix,
               Storage storage, Activation activation, float* output) {
  const Rows normed = Normalize(resources, input, rows, norm, matrix);
  MultiplyAndActivate(resources, normed, rows, matrix, storage, activation, {output, Element::kFloat32});
}

}  // namespace paddle_infer::cuda
