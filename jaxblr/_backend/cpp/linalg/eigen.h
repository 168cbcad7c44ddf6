// The eigenvalues and eigenvectors of a symmetric matrix: Golub and Van Loan, section 8.3.
#pragma once

#include "linalg/dense.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// A = axes' diag(values) axes, in no particular order.
class Eigen {
 public:
  Vector<double> values;
  Dense axes;

  explicit Eigen(Dense A) : values(A.rows), axes(identity(A.rows)), n_(A.rows), beside_(n_) {
    tridiagonalize(A);
    // The limit on the sweeps matters only if A is not finite.
    for (Index last = n_ - 1, sweeps = 0; last > 0 && sweeps < 30 * n_;) {
      stop_if_interrupted();
      Index first = last;
      while (first > 0 && !negligible(first - 1)) first--;
      if (first == last) {
        last--;
      } else {
        sweep(first, last);
        sweeps++;
      }
    }
  }

 private:
  // Each reflection I - v v' clears one row of A beyond the entry beside the diagonal.
  void tridiagonalize(Dense& A) {
    Dense work(3, n_);
    double *v = work[0], *w = work[1], *along = work[2];
    for (Index k = 0; k < n_; k++) {
      stop_if_interrupted();
      work.clear();
      std::copy(A[k] + k + 1, A[k] + n_, v + k + 1);
      const double norm = sqrt(sum_over(n_, [&](Index i) { return v[i] * v[i]; }));
      values[k] = A[k][k];
      size_ = larger(size_, abs(values[k]) + norm);
      if (!(norm > 1e-150)) continue;
      beside_[k] = -std::copysign(norm, v[k + 1]);
      v[k + 1] -= beside_[k];
      scale_row(v, 0, n_, 1 / sqrt(norm * abs(v[k + 1])));
      for (Index i = k + 1; i < n_; i++) {
        add_row(n_, v[i], A[i], w);
        add_row(n_, v[i], axes[i], along);
      }
      add_row(n_, -sum_over(n_, [&](Index i) { return v[i] * w[i]; }) / 2, v, w);
      for (Index i = k + 1; i < n_; i++) {
        add_row(n_, -v[i], w, A[i]);
        add_row(n_, -w[i], v, A[i]);
        add_row(n_, -v[i], along, axes[i]);
      }
    }
  }

  bool negligible(Index i) const { return !(abs(beside_[i]) > 0x1p-53 * size_); }

  // One implicit QR step with Wilkinson's shift, on the rows from `first` to `last`.
  void sweep(Index first, Index last) {
    const double half = (values[last - 1] - values[last]) / 2, end = beside_[last - 1];
    const double root = std::copysign(sqrt(half * half + end * end), half);
    double x = values[first] - values[last] + end * end / (half + root), z = beside_[first];
    for (Index k = first; k < last; k++) {
      const double r = sqrt(x * x + z * z), c = r > 0 ? x / r : 1, s = r > 0 ? z / r : 0;
      const double gap = values[k + 1] - values[k], b = beside_[k],
                   moved = s * (s * gap + 2 * c * b);
      if (k > first) beside_[k - 1] = r;
      values[k] += moved;
      values[k + 1] -= moved;
      x = beside_[k] = c * s * gap + (c * c - s * s) * b;
      if (k + 1 < last) {
        z = s * beside_[k + 1];
        beside_[k + 1] *= c;
      }
      for_vectors<double>(0, n_, [&](Index j) {
        const Vec upper = load(axes[k] + j), lower = load(axes[k + 1] + j);
        store(axes[k] + j, c * upper + s * lower);
        store(axes[k + 1] + j, c * lower - s * upper);
      });
    }
  }

  Index n_;
  double size_ = 0;        // about the norm of A
  Vector<double> beside_;  // the entries beside the diagonal of the tridiagonal matrix
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
