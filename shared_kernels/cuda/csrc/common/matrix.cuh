// A matrix with any strides, and the run of a row that one thread takes.
#pragma once
#include "common/numbers.cuh"

// Eight codes fill whole bytes at any width.
constexpr int RUN = 8;

// Code for ragged or strided runs is long, and jumping over it at every access costs a kernel a good part of its
// time. So kernels are written once over ALIGNED, and take this one branch.
template <class Work> void with_alignment(bool aligned, Work work) {
  if (aligned) work(Index<true>{});
  else work(Index<false>{});
}

template <class T> struct Matrix {
  T* data;
  i64 row_stride, column_stride;
  T& operator()(i64 row, i64 column) const { return data[row * row_stride + column * column_stride]; }
  // Whether each of its rows of k values is whole runs, of so many bytes, that can move in one access.
  bool is_aligned(int k, int bytes = 16) const {
    return column_stride == 1 && k % RUN == 0 && (u64(data) | row_stride * sizeof(T)) % bytes == 0;
  }
};
