// The Format of a quantized matrix, as formats.py defines it.
#pragma once
#include "common/numbers.cuh"

using Element = QL_Element;
using Scale = QL_Scale;
constexpr int BLOCK_ROWS = QL_BLOCK_ROWS, BLOCK_COLUMNS = QL_BLOCK_COLUMNS;  // A side of 0 spans its axis.
constexpr bool ZERO_POINT = QL_ZERO_POINT, OUTER_SCALE = QL_OUTER_SCALE, OUTER_BY_ROW = QL_OUTER_BY_ROW;
