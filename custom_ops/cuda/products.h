// The two ways to multiply by a matrix: a quantised one on tensor cores as it is packed, or anything by cuBLAS.
#pragma once

#include "cuda/resources.h"

namespace paddle_infer::cuda {

// output [rows, outputs] = activation(input [rows, inputs] x matrix + bias)
struct Linear {
  Values input;  // Of the matrix's InputElementOf.
  int rows = 0;
  Matrix matrix;
  Activation activation = Activation::kNone;  // Of the gate, if the matrix is gated.
  Values output;
};

// The plain way. A quantised matrix is unpacked first, in slices if it is larger than the card's UnpackingBytes.
void MultiplyDensely(const Resources& resources, const Linear& job);

// What one block of the weight-only product takes. Each count of rows has a narrow tile and then a wide one.
struct ProductTile {
  int rows;
  int outputs;
};
constexpr ProductTile kProductTiles[] = {{8, 64},   {8, 128},  {16, 64},  {16, 128},
                                         {32, 128}, {32, 256}, {64, 128}, {64, 256}};
constexpr int kMostProductSplits = 8;

// With more rows, unpacking should pay. The limit is reasoned, not measured: on an H100, unpacking and multiplying
// take about 11 ms of an 8B model's step, in which mma.sync at a fifth of the card's peak rate does 128 rows.
constexpr int kMostWeightOnlyRows = 128;

struct ProductPlan {
  int tile = 0;    // Among kProductTiles.
  int splits = 1;  // Of the inputs, among blocks.
};

// Whether the matrix is quantised, and the input's rows can be copied 16 bytes at a time.
bool CanMultiplyWeightOnly(const Linear& job);

ProductPlan PlanProduct(const Card& card, const Matrix& matrix, int rows);

// The weights are exact, and the sums float32. Under one plan, a row's result does not depend on the other rows.
void MultiplyWeightOnly(const Resources& resources, const Linear& job, ProductPlan plan);

}  // namespace paddle_infer::cuda
