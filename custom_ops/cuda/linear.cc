#include "cuda/linear.h"

#include "cuda/first_use.h"
#include "cuda/rows.h"

namespace paddle_infer::cuda {

void MultiplyAndActivate(const Resources& resources, const Linear& job) {
  if (job.matrix.input_order) {
    const Rows reordered = NewRows(resources, job.rows, job.matrix.inputs, job.input.element);
    GatherColumns(resources.stream(), job.input, job.rows, job.matrix.inputs, job.matrix.input_order, reordered);
    Linear in_order = job;
    in_order.input = reordered;
    in_order.matrix.input_order = nullptr;
    return MultiplyAndActivate(resources, in_order);
  }
  if (job.rows <= kMostWeightOnlyRows && CanMultiplyWeightOnly(job)) {
    const ProductPlan plan = PlanProduct(resources.card(), job.matrix, job.rows);
    if (TrustsProduct(resources, job.matrix.format, plan.tile)) return MultiplyWeightOnly(resources, job, plan);
  }
  MultiplyDensely(resources, job);
}

Rows Multiply(const Resources& resources, Values input, int rows, const Matrix& matrix) {
  // Float32 results cost a few rows nothing. Many rows would wait for the memory.
  const bool wide = IsQuantized(matrix.format) && rows <= kMostWeightOnlyRows;
  const Rows output = NewRows(resources, rows, matrix.outputs, wide ? Element::kFloat32 : input.element);
  Linear job = {input, rows, matrix, Activation::kNone, output};
  job.matrix.bias = nullptr;
  MultiplyAndActivate(resources, job);
  return output;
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

void RunLinear(const Resources& resources, const float* input, int rows, const Norm& norm, const Matrix& matrix,
               Activation activation, float* output) {
  const Rows normed = Normalize(resources, input, rows, norm, matrix);
  MultiplyAndActivate(resources, {normed, rows, matrix, activation, {output, Element::kFloat32}});
}

}  // namespace paddle_infer::cuda
