// Upper triangular factors: Cholesky, Householder and solves. `_linalg` has them in JAX.
#pragma once

#include "runtime/matrix.h"

namespace jaxblr::INSTRUCTION_SET {

// Overwrite the upper triangle of [A B] with [R z], where R'R = A and R'z = B, and set the
// reciprocals of R's diagonal. If A is not positive definite, some of those are not finite.
template <class V>
void cholesky(Matrix<V>& matrix, long d, long columns, V* reciprocals) {
  const View<V> A = matrix;
  if constexpr (kLanes<V> == 1) {
    if (d >= kLapackSize) {
      const int n = d, k = columns - d, stride = A.stride;
      const double one = 1;
      int failed;
      lapack.potrf("L", &n, A[0], &stride, &failed);
      if (k) lapack.trsm("R", "L", "T", "N", &k, &n, &one, A[0], &stride, A[0] + d, &stride);
      for (long i = 0; i < d; i++) {
        std::fill_n(A[i], i, 0.0);
        if (failed) A[i][i] = kNaN;
        reciprocals[i] = 1 / A[i][i];
      }
      return;
    }
  }
  for (long block = 0; block < d; block += kTileRows) {
    const long end = std::min(d, block + kTileRows), left = matrix.aligned(block);
    add_product<V>(end - block, columns - left, block, A.from(0, block), A.from(0, left),
                   A.from(block, left), -1);
    for (long i = block; i < end; i++) {
      const V reciprocal = reciprocals[i] = 1 / sqrt(A[i][i]);
      scale_row(A[i], i, columns, reciprocal);
      for (long k = i + 1; k < end; k++) {
        const V factor = A[i][k];
        for_vectors<V>(k, columns,
                       [&](long c) { store(A[k] + c, load(A[k] + c) - factor * load(A[i] + c)); });
      }
      std::fill(A[i] + left, A[i] + i, V{});
    }
  }
}

// The reciprocals of R's diagonal, with 1 for a zero pivot: see `triangular.invertible`.
template <class V>
void invert_diagonal(const Matrix<V>& R, long d, V* reciprocals) {
  for (long i = 0; i < d; i++) reciprocals[i] = 1 / (R[i][i] == 0 ? splat<V>(1) : R[i][i]);
}

// Whether LAPACK can do a solve, and did. It cannot take a zero pivot as 1.
template <class V>
bool solved_by_lapack(const char* transposed, View<V> R, long d, View<V> B, long columns) {
  if constexpr (kLanes<V> == 1) {
    if (d < kLapackSize || columns < 16) return false;
    for (long i = 0; i < d; i++)
      if (R[i][i] == 0) return false;
    const int m = columns, n = d, r = R.stride, b = B.stride;
    const double one = 1;
    lapack.trsm("R", "L", transposed, "N", &m, &n, &one, R[0], &r, B.data, &b);
  }
  return kLanes<V> == 1;
}

// Overwrite B with the solution of R x = B.
template <class V>
void solve(View<V> R, const V* reciprocals, long d, View<V> B, long columns) {
  if (solved_by_lapack("N", R, d, B, columns)) return;
  for (long i = d - 1; i >= 0; i--) {
    const long first = d - i > 8 ? d : i + 1;  // a short sum is not worth a call
    add_product<V>(1, columns, first - 1 - i, {R[i] + i + 1, 1}, B.from(i + 1, 0), B.from(i, 0),
                   -1);
    for_vectors<V>(0, columns, [&](long c) {
      Vec x = load(B[i] + c);
      for (long j = d - 1; j >= first; j--) x -= R[i][j] * load(B[j] + c);
      store(B[i] + c, x * reciprocals[i]);
    });
  }
}

// Overwrite B with the solution of R'x = B.
template <class V>
void solve_transposed(View<V> R, const V* reciprocals, long d, View<V> B, long columns) {
  if (solved_by_lapack("T", R, d, B, columns)) return;
  for (long block = 0; block < d; block += kTileRows) {
    const long rows = std::min<long>(kTileRows, d - block);
    add_product<V>(rows, columns, block, R.from(0, block), B, B.from(block, 0), -1);
    with_size<kTileRows>(rows, [&](auto I) {
      for_vectors<V>(0, columns, [&](long c) {
        constexpr int size = decltype(I)::value;
        Vec x[size];
#pragma GCC unroll 8
        for (int i = 0; i < size; i++) {
          x[i] = load(B[block + i] + c);
#pragma GCC unroll 8
          for (int k = 0; k < i; k++) x[i] -= R[block + k][block + i] * x[k];
          store(B[block + i] + c, x[i] *= reciprocals[block + i]);
        }
      });
    });
  }
}

// Entry (i, p) of the matrix from which `triangular.variances` estimates.
constexpr long kProbes = 4;
inline double probe(long d, long i, long p) {
  if (d <= kProbes) return i == p;
  uint32_t bits = uint32_t(i * kProbes + p + 1) * 0x9E3779B9u;
  bits = (bits ^ bits >> 15) * 0x85EBCA6Bu;
  const double uniform = (bits >> 8) * 0x1p-23 - 1;
  return (uniform + std::copysign(0.5, uniform)) / 2;
}

// Rows [X Y] reduced to |Y - X u|² = |z - R u|² + rss.
template <class V>
struct Triangle {
  long d, k;
  Matrix<V> top;  // [R z]
  Vector<V> rss, reciprocals;
  V dropped{};  // see `householder.Triangle`

  Triangle(long d, long k) : d(d), k(k), top(d, d + k), rss(k), reciprocals(d) {}
  void clear() {
    top.clear();
    rss.clear();
    dropped = V{};
  }
};

// Householder reflections that add rows to a triangle, at any rank: see `householder._absorb`.
template <class V>
class Reflector {
 public:
  explicit Reflector(long columns) : dots_(columns), norms_(columns) {}

  // The block of rows is destroyed.
  void absorb(Triangle<V>& form, View<V> block, long rows, double tolerance) {
    absorb(form, block, rows, tolerance, [](long, V, V, V) {});
  }

  // `note(j, old, inverse, step)` hears of each reflection, whose vector is the block's column j.
  void absorb(Triangle<V>& form, View<V> block, long rows, double tolerance, auto note) {
    const long d = form.d, columns = d + form.k;
    V *dots = dots_.data(), *norms = norms_.data();
    bool singular = false;
    for (long j = 0; j < d; j++) singular |= any(form.top[j][j] == 0);
    norms_.clear();
    if (singular && tolerance > 0) {
      add_squares<V>(d, 0, d, form.top, norms);
      add_squares<V>(rows, 0, d, block, norms);
    }
    for (long j = 0; j < d && rows; j++) {
      V* top = form.top[j];
      const long left = form.top.aligned(j);
      for_vectors<V>(j, columns, [&](long c) { store(dots + c, Vec{}); });
      add_product<V>(1, columns - left, rows, block.from(0, j), block.from(0, left),
                     {dots + left, 0});

      const V old = top[j], square = dots[j];
      const Mask<V> dependent = (old == 0) & (square <= tolerance * tolerance * norms[j]);
      if (singular) form.dropped += (dependent & (square > 0)) ? square / norms[j] : V{};
      const V pivot = sqrt(old * old + square);
      const V inverse = dependent ? V{} : 1 / pivot, step = dependent ? V{} : 1 / (old + pivot);
      note(j, old, inverse, step);
      for_vectors<V>(j, columns, [&](long c) {
        const Vec before = load(top + c), after = (old * before + load(dots + c)) * inverse;
        store(top + c, after);
        store(dots + c, (before + after) * step);
      });
      std::fill(top + left, top + j, V{});
      for (long i = 0; i < rows; i++) {
        V* row = block[i];
        const V v = row[j];
        for_vectors<V>(j + 1, columns,
                       [&](long c) { store(row + c, load(row + c) - v * load(dots + c)); });
      }
    }
    norms_.clear();
    add_squares<V>(rows, d, columns, block, norms);
    for (long k = 0; k < form.k; k++) form.rss[k] += norms[d + k];
  }

 private:
  Vector<V> dots_, norms_;
};

// Solves for u, and estimates the diagonal of the inverse of R'R in the same pass.
template <class V>
struct BackSubstitution {
  Matrix<V> u;  // the first K columns, and then the probes
  Vector<V> variances;

  BackSubstitution(long d, long k)
      : u(d, k + std::min(d, kProbes)), variances(d), probes_(d, kProbes) {
    for (long i = 0; i < d; i++)
      for (long p = 0; p < kProbes; p++) probes_[i][p] = probe(d, i, p);
  }

  void operator()(const Triangle<V>& form) {
    const long d = form.d, k = form.k;
    for (long i = 0; i < d; i++) {
      for (long c = 0; c < k; c++) u[i][c] = form.top[i][d + c];
      for (long c = k; c < u.columns; c++) u[i][c] = splat<V>(probes_[i][c - k]);
    }
    solve<V>(form.top, form.reciprocals.data(), d, u, u.columns);
    for (long i = 0; i < d; i++) {
      V total{};
      for (long c = k; c < u.columns; c++) total += u[i][c] * u[i][c];
      variances[i] = total;
    }
  }

 private:
  Matrix<double> probes_;
};

}  // namespace jaxblr::INSTRUCTION_SET
