// A matrix with any strides, and the run of a row that one thread takes.
#pragma once
#include "common/numbers.cuh"

// Eight codes fill whole bytes at any width.
constexpr int RUN = 8;

template <class T> struct Matrix {
  T* data;
  i64 row_stride, column_stride;
  T& operator()(i64 row, i64 column) const { return data[row * row_stride + column * column_stride]; }
};
