// Matrices of V, and the one product on which all the linear algebra rests.
#pragma once

#include <climits>
#include <new>

#include "runtime/call.h"
#include "runtime/simd.h"

namespace jaxblr::INSTRUCTION_SET {

// Row by row, and zero at first. Each row is padded to whole vectors, so loops need no remainder.
// The padding may hold anything, and never reaches a result.
template <class V>
class Matrix {
 public:
  Index rows = 0, columns = 0, stride = 0;

  Matrix() = default;
  Matrix(Index rows, Index columns) : rows(rows), columns(columns), stride(padded(columns)) {
    if (stride * sizeof(V) % 1024 == 0) stride += kPack<V>;  // or the rows compete for cache sets
    if (stride > INT_MAX || rows > INT_MAX || 1.0 * rows * stride > 0x1p50) throw std::bad_alloc();
    if (!rows) return;
    memory_ = Memory(rows * stride * sizeof(V));
    clear();
  }

  V* operator[](Index row) const { return memory_.as<V>() + row * stride; }
  void clear() {
    const Index size = rows * stride;
    if (size > 4 * kPack<V>) {
      std::memset((*this)[0], 0, size * sizeof(V));
      return;
    }
#pragma GCC unroll 4
    for (Index i = 0; i < 4 * kPack<V>; i += kPack<V>)
      if (i < size) store((*this)[0] + i, Vec{});
  }
  static Index padded(Index columns) { return ceil_div(columns, kPack<V>) * kPack<V>; }
  static Index aligned(Index column) { return column / kPack<V> * kPack<V>; }

 private:
  Memory memory_;
};

template <class V>
class Vector {
 public:
  explicit Vector(Index size = 0) : row_(size > 0, size) {}
  V& operator[](Index i) const { return row_[0][i]; }
  V* data() const { return row_[0]; }
  void clear() { row_.clear(); }

 private:
  Matrix<V> row_;
};

// The corner of a matrix from some entry on.
template <class V>
struct View {
  V* data;
  Index stride;
  View(V* data, Index stride) : data(data), stride(stride) {}
  View(const Matrix<V>& m, Index row = 0, Index column = 0) : View(m[row] + column, m.stride) {}
  V* operator[](Index row) const { return data + row * stride; }
  View from(Index row, Index column) const { return {data + row * stride + column, stride}; }
};

// Input that is fetched from memory during a product, a step for each of its terms.
struct Prefetch {
  uintptr_t address = 0;
  Index step = 0;
};

// The sums of a tile stay in registers: 32 of them with AVX-512, and otherwise 16.
constexpr int kTileRows = kWidth == 8 ? 8 : 4, kTileVectors = 3;

// C += sign A'B for I rows and J vectors of C.
template <int I, int J, class V>
[[gnu::noinline]] void add_tile(Index depth, const V* a, Index a_stride, const V* b, Index b_stride,
                                V* c, Index c_stride, double sign, Prefetch& fetch) {
  const View<V> C(c, c_stride);
  constexpr int kChains = I * J <= 2 ? 4 : I * J <= 4 ? 2 : 1;  // to hide the adder's latency
  Vec sums[kChains][I][J] = {};
  uintptr_t ahead = fetch.step ? fetch.address : reinterpret_cast<uintptr_t>(b);
  const Index step = fetch.step;
  auto add_term = [&](int chain) __attribute__((always_inline)) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
#pragma GCC unroll 8
    for (int i = 0; i < I; i++)
#pragma GCC unroll 8
      for (int j = 0; j < J; j++) sums[chain][i][j] += a[i] * load(b + j * kPack<V>);
    a += a_stride;
    b += b_stride;
    ahead += step;
  };
  for (; depth >= kChains; depth -= kChains)
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; chain++) add_term(chain);
  for (; depth > 0; depth--) add_term(0);
  fetch.address = ahead;
#pragma GCC unroll 8
  for (int i = 0; i < I; i++)
#pragma GCC unroll 8
    for (int j = 0; j < J; j++) {
#pragma GCC unroll 4
      for (int chain = 1; chain < kChains; chain++) sums[0][i][j] += sums[chain][i][j];
      store(C[i] + j * kPack<V>, load(C[i] + j * kPack<V>) + sign * sums[0][i][j]);
    }
}

// From this many features on, a member's matrices outgrow the caches. They are then worked on in
// panels of so many rows, by products that threads share.
constexpr Index kLargeSize = 449, kPanel = 96;

// C += sign A'B, or if `plain` C += sign A B. With `lower`, C above its diagonal may be left out.
struct LargeProduct {
  Index rows, columns, depth;
  View<double> A, B, C;
  double sign = 1;
  bool plain = false, lower = false;
};
void add_large(const LargeProduct& product);

// Whether B is too large for the cache, and is used often enough to repay a copy.
inline bool is_large(Index rows, Index columns, Index depth) {
  return rows >= 32 && columns * depth > kWidth * 6144;
}

// It takes pointers and strides, since Views would be passed through memory, which stalls.
template <class V>
[[gnu::noinline]] void add_tiles(Index rows, Index columns, Index depth, V* a_data, Index a_stride,
                                 V* b_data, Index b_stride, V* c_data, Index c_stride, double sign,
                                 Prefetch* prefetch) {
  const View<V> A(a_data, a_stride), B(b_data, b_stride), C(c_data, c_stride);
  if constexpr (kLanes<V> == 1) {
    if (is_large(rows, columns, depth)) return add_large({rows, columns, depth, A, B, C, sign});
  }
  Prefetch nothing, &fetch = prefetch ? *prefetch : nothing;
  const Index vectors = ceil_div(columns, kPack<V>);
  for (Index i = 0; i < rows; i += kTileRows)
    with_size<kTileRows>(rows - i, [&](auto I) {
      constexpr int most = I() == 1 ? 6 : kTileVectors;
      for (Index j = 0, count; j < vectors; j += count) {
        count = vectors - j == most + 1 ? most - 1 : std::min<Index>(most, vectors - j);
        with_size<most>(count, [&](auto J) {
          const Index column = j * kPack<V>;
          add_tile<I(), J()>(depth, A.data + i, A.stride, B.data + column, B.stride, C[i] + column,
                             C.stride, sign, fetch);
        });
      }
    });
}

// C += sign A'B, where A is depth × rows and B is depth × columns. B and C must begin at an
// aligned column, and C changes up to the end of its last vector.
template <class V>
[[gnu::always_inline]] inline void add_product(Index rows, Index columns, Index depth, View<V> A,
                                               View<V> B, View<V> C, double sign = 1,
                                               Prefetch* prefetch = nullptr) {
  if (depth > 0)
    add_tiles(rows, columns, depth, A.data, A.stride, B.data, B.stride, C.data, C.stride, sign,
              prefetch);
}

// C += sign A B, where A is rows × depth.
template <class V>
void add_plain_product(Index rows, Index columns, Index depth, View<V> A, View<V> B, View<V> C,
                       double sign = 1) {
  if constexpr (kLanes<V> == 1) {
    if (std::min({rows, columns, depth}) >= 32)
      return add_large({rows, columns, depth, A, B, C, sign, true});
  }
  for (Index i = 0; i < rows; i++)
    add_product<V>(1, columns, depth, {A[i], 1}, B, C.from(i, 0), sign);
}

// The lower triangle of C += A'A, where A is depth × size. Some entries above it change too.
inline void add_lower_gram(Index size, Index depth, View<double> A, View<double> C,
                           Prefetch* prefetch = nullptr) {
  if (size > kLargeSize) return add_large({size, size, depth, A, A, C, 1, false, true});
  for (Index i = 0; i < size; i += kTileRows) {
    const Index end = std::min(size, i + kTileRows);
    add_product<double>(end - i, end, depth, A.from(0, i), A, C.from(i, 0), 1, prefetch);
  }
}

// Call f(column) for each vector of a row that overlaps the columns from `first` to `last`.
template <class V, class F>
[[gnu::always_inline]] inline void for_vectors(Index first, Index last, F f) {
  for (Index column = Matrix<V>::aligned(first); column < last; column += kPack<V>) f(column);
}

template <class V>
void scale_row(V* row, Index first, Index last, V factor) {
  for_vectors<V>(first, last, [&](Index c) { store(row + c, factor * load(row + c)); });
}

// Add the squares of a matrix's columns to `norms`.
template <class V>
[[gnu::always_inline]] inline void add_squares(Index rows, Index first, Index last, View<V> A,
                                               V* norms) {
  for_vectors<V>(first, last, [&](Index c) {
    Vec even{}, odd{};
    Index i = 0;
    for (; i + 1 < rows; i += 2) {
      even += load(A[i] + c) * load(A[i] + c);
      odd += load(A[i + 1] + c) * load(A[i + 1] + c);
    }
    if (i < rows) even += load(A[i] + c) * load(A[i] + c);
    store(norms + c, load(norms + c) + (even + odd));
  });
}

// Call f(i, j) for j < columns and i < rows, in blocks, so that reading a transpose stays in cache.
template <class F>
void for_blocks(Index rows, Index columns, F f) {
  for (Index first = 0; first < columns; first += 16)
    for (Index i = 0; i < rows; i++)
      for (Index j = first; j < std::min(columns, first + 16); j++) f(i, j);
}

// B = A', where A is rows × columns.
template <class V>
void transpose(Index rows, Index columns, View<V> A, View<V> B) {
  Index i = 0;
  if constexpr (kLanes<V> == 1) {
    for (; i + kWidth <= rows; i += kWidth) {
      Index j = 0;
      for (; j + kWidth <= columns; j += kWidth) {
        Vec v[kWidth];
#pragma GCC unroll 8
        for (int l = 0; l < kWidth; l++) v[l] = load(A[i + l] + j);
        transpose(v);
#pragma GCC unroll 8
        for (int l = 0; l < kWidth; l++) store(B[j + l] + i, v[l]);
      }
      for (; j < columns; j++)
#pragma GCC unroll 8
        for (int l = 0; l < kWidth; l++) B[j][i + l] = A[i + l][j];
    }
  }
  for (; i < rows; i++)
    for (Index j = 0; j < columns; j++) B[j][i] = A[i][j];
}

// Set the corner of a matrix, a vector at a time, to f(i, column).
template <class V, class F>
[[gnu::always_inline]] inline void fill(Index rows, Index columns, View<V> to, F f) {
  for (Index i = 0; i < rows; i++)
    for (Index c = 0; c < columns; c += kPack<V>) store(to[i] + c, f(i, c));
}

}  // namespace jaxblr::INSTRUCTION_SET
