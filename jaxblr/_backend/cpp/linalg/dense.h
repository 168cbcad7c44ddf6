// Small matrices as values, so that formulas which run once for all levels read as in Python.
#pragma once

#include "linalg/triangular.h"

namespace jaxblr::INSTRUCTION_SET::terms {

using Dense = Matrix<double>;

#define JAXBLR_INLINE __attribute__((always_inline))

// f(0), ..., f(n - 1). If n is a compile-time constant, so is each index, and no loop is left.
template <class N>
[[gnu::always_inline]] inline void repeat(N n, auto f) {
  if constexpr (std::is_arithmetic_v<N>) {
    for (Index i = 0; i < Index(n); i++) f(i);
  } else if constexpr (N::value > 0) {
    constexpr std::integral_constant<Index, N::value - 1> last;
    repeat(last, f);
    f(last);
  }
}

// One more, which is a compile-time constant if n is.
inline Index next(Index n) { return n + 1; }
template <Index N>
std::integral_constant<Index, N + 1> next(std::integral_constant<Index, N>) {
  return {};
}

// f(0) + ... + f(n - 1).
[[gnu::always_inline]] inline auto sum_over(auto n, auto f) {
  decltype(f(0)) total{};
  repeat(n, [&](Index i) JAXBLR_INLINE { total += f(i); });
  return total;
}

// The matrix with the entries f(i, j).
Dense tabulate(Index rows, Index columns, auto f) {
  Dense A(rows, columns);
  for (Index i = 0; i < rows; i++)
    for (Index j = 0; j < columns; j++) A[i][j] = f(i, j);
  return A;
}

inline Dense identity(Index n) {
  return tabulate(n, n, [](Index i, Index j) { return i == j; });
}

inline Dense transposed(const Dense& A) {
  return tabulate(A.columns, A.rows, [&](Index i, Index j) { return A[j][i]; });
}

inline Dense operator*(double factor, const Dense& A) {
  return tabulate(A.rows, A.columns, [&](Index i, Index j) { return factor * A[i][j]; });
}

// to += factor * row, for the first n entries of rows of matrices.
inline void add_row(Index n, double factor, const double* row, double* to) {
  for_vectors<double>(0, n, [&](Index c) { store(to + c, load(to + c) + factor * load(row + c)); });
}

inline Dense operator*(const Dense& A, const Dense& B) {
  Dense C(A.rows, B.columns);
  add_plain_product<double>(A.rows, B.columns, A.columns, A, B, C);
  return C;
}

inline double inner(Index n, const double* a, const double* b) {
  return sum_over(n, [&](Index i) { return a[i] * b[i]; });
}

inline double trace(const Dense& A) {
  return sum_over(A.rows, [&](Index i) { return A[i][i]; });
}

inline Dense finite_or_zero(const Dense& A) {
  return tabulate(A.rows, A.columns,
                  [&](Index i, Index j) { return is_finite(A[i][j]) ? A[i][j] : 0; });
}

inline double column_norm(const Dense& A, Index j) {
  return sqrt(sum_over(A.rows, [&](Index i) { return A[i][j] * A[i][j]; }));
}

// The upper triangular R with R'R = A. It reads only the upper triangle of A.
inline Dense cholesky_factor(Dense A) {
  cholesky(A, A.rows, A.rows, Vector<double>(A.rows).data());
  return tabulate(A.rows, A.rows, [&](Index i, Index j) { return i <= j ? A[i][j] : 0; });
}

// The solution of R x = B, for the upper left corner of a triangular R that has B's height.
inline Dense solved(const Dense& R, Dense B) {
  Vector<double> reciprocals(B.rows);
  for (Index i = 0; i < B.rows; i++) reciprocals[i] = 1 / R[i][i];
  solve<double>(R, reciprocals.data(), B.rows, B, B.columns);
  return B;
}

// The inverse of the upper left d × d corner of a triangular R. A column ends at the diagonal.
inline Dense inverted(const Dense& R, Index d) {
  Dense B = identity(d);
  Vector<double> reciprocals(d);
  for (Index i = 0; i < d; i++) reciprocals[i] = 1 / R[i][i];
  constexpr Index kColumns = 96;
  for (Index first = 0; first < d; first += kColumns) {
    const Index last = std::min(d, first + kColumns);
    solve<double>(R, reciprocals.data(), last, {B, 0, first}, last - first);
  }
  return B;
}

// The solution of R'x = B.
inline Dense solved_transposed(const Dense& R, Dense B) {
  Vector<double> reciprocals(B.rows);
  for (Index i = 0; i < B.rows; i++) reciprocals[i] = 1 / R[i][i];
  solve_transposed<double>(R, reciprocals.data(), B.rows, B, B.columns);
  return B;
}

// R from the QR factorisation, with no negative number on its diagonal.
inline Dense triangularized(Dense A) {
  Triangle<double> form(A.columns, 0);
  Reflector<double>(A.columns).absorb(form, A, A.rows, 0);
  return std::move(form.top);
}

}  // namespace jaxblr::INSTRUCTION_SET::terms
