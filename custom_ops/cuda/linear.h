// Plans matrix products on the device. It needs no CUDA header and no Paddle header.
#pragma once

#include "cuda/products.h"

namespace paddle_infer::cuda {

// Runs the job in the fastest way that the card can be trusted with.
void MultiplyAndActivate(const Resources& resources, const Linear& job);

// [rows, outputs] = input x an ungated matrix, without its bias, which the kernel that reads the result adds.
Rows Multiply(const Resources& resources, Values input, int rows, const Matrix& matrix);

// norm(input), in the type that the matrix takes.
Rows Normalize(const Resources& resources, const float* input, int rows, const Norm& norm, const Matrix& matrix);

// output = activation(norm(input) x matrix + bias)
void RunLinear(const Resources& resources, const float* input, int rows, const Norm& norm, const Matrix& matrix,
               Activation activation, float* output);

}  // namespace paddle_infer::cuda
