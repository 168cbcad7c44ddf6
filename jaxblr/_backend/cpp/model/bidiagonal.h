// The left half of an ordinary SVD, for more rows than Jacobi's method suits, and the choice of
// one.
#pragma once

#include "model/rotation.h"

namespace jaxblr::INSTRUCTION_SET::single {

// It applies the transformations to the rows as it goes. LAPACK would form both matrices of
// singular vectors, which costs several times as much when only Z needs to be rotated.
class BidiagonalSvd {
 public:
  // Unless `with_A` is set, only the columns of Z are rotated.
  BidiagonalSvd(const RotationConstants& constants, const Matrix<double>& rows, Index d,
                bool with_A)
      : constants_(constants),
        d_(d),
        columns_(rows.columns),
        first_(with_A ? 0 : rows.padded(d)),
        work_(rows.rows, d),
        normal_(d),
        sums_(columns_),
        beside_(rows.rows) {}

  // It does what `Jacobi` does, for at most D rows.
  bool operator()(Matrix<double>& rows, Index count, const double* norms, double tolerance,
                  double* spectrum) {
    bidiagonalize(rows, count, spectrum);
    const bool settled = diagonalize(rows, count, spectrum);
    const double largest = *std::max_element(norms, norms + d_);
    // The definition judges each entry of a row. Rounding error is spread over all D of them.
    const double least = tolerance * largest / 8 * sqrt(d_) / 2;
    for (Index i = 0; i < count; i++) spectrum[i] *= abs(spectrum[i]) > least ? spectrum[i] : 0;
    return settled;
  }

 private:
  // Turn the entries of `normal_` from `first` to `last` into the unit normal of the reflection
  // that leaves only the first of them. Returns what that one becomes.
  double reflect(Index first, Index last) {
    double* normal = normal_.data();
    const double length = std::copysign(sqrt(dot(normal, normal, first, last)), normal[first]);
    normal[first] += length;
    const double square = 2 * length * normal[first];
    scale_row(normal, first, last, square > 0 ? 1 / sqrt(square) : 0);
    return -length;
  }

  // Golub and Kahan's reduction of A to U B V', where B is lower bidiagonal. `rows` gets U'.
  void bidiagonalize(Matrix<double>& rows, Index count, double* diagonal) {
    work_.clear();
    for (Index i = 0; i < count; i++) std::copy_n(rows[i], d_, work_[i]);
    for (Index i = 0; i < count; i++) {
      stop_if_interrupted();
      normal_.clear();
      std::copy(work_[i] + i, work_[i] + d_, &normal_[i]);
      diagonal[i] = reflect(i, d_);
      if (i + 1 == count) return;
      for (Index r = i + 1; r < count; r++)
        add_multiple(-2 * dot(work_[r], normal_.data(), i, d_), normal_.data(), i, d_, work_[r]);
      normal_.clear();
      for (Index r = i + 1; r < count; r++) normal_[r] = work_[r][i];
      beside_[i] = reflect(i + 1, count);
      auto apply = [&](Matrix<double>& M, Index first, Index last) {
        sums_.clear();
        for (Index r = i + 1; r < count; r++)
          add_multiple(normal_[r], M[r], first, last, &sums_[0]);
        for (Index r = i + 1; r < count; r++)
          add_multiple(-2 * normal_[r], &sums_[0], first, last, M[r]);
      };
      apply(work_, i + 1, d_);
      apply(rows, first_, columns_);
    }
  }

  // Implicit QR steps with Wilkinson's shift, which leave the singular values, up to sign, in s.
  // See Golub and Van Loan, Matrix Computations, section 8.6, whose matrix is the transpose of B.
  bool diagonalize(Matrix<double>& rows, Index count, double* s) {
    double *e = beside_.data(), small = 0;
    for (Index i = 0; i < count; i++)
      small = std::max(small, 0x1p-53 * (abs(s[i]) + (i ? abs(e[i - 1]) : 0)));
    for (Index last = count - 1, steps = 0; last > 0;) {
      stop_if_interrupted();
      Index first = last;
      while (first > 0 && abs(e[first - 1]) > small && abs(s[first - 1]) > small) first--;
      if (first > 0) {
        // A zero on the diagonal splits the matrix too, once its neighbour is rotated away.
        double bulge = std::exchange(e[first - 1], 0);
        for (Index i = first; i <= last && abs(bulge) > small; i++) {
          const Givens turn(s[i], bulge);
          s[i] = turn.length;
          bulge = 0;
          if (i < last) turn(e[i], bulge);
        }
      }
      if (first == last) {
        last--;
        continue;
      }
      if (++steps > constants_.max_sweeps * count) return false;
      const double above = last - 1 > first ? e[last - 2] : 0, off = s[last - 1] * e[last - 1];
      const double corner = s[last] * s[last] + e[last - 1] * e[last - 1];
      const double gap = (s[last - 1] * s[last - 1] + above * above - corner) / 2;
      const double shift = corner - off * off / (gap + std::copysign(std::hypot(gap, off), gap));
      double x = s[first] * s[first] - shift, y = s[first] * e[first];
      for (Index i = first; i < last; i++) {
        const Givens of_rows(x, y);
        if (i > first) e[i - 1] = of_rows.length;
        double bulge = 0;
        of_rows(s[i], e[i]);
        of_rows(bulge, s[i + 1]);
        of_rows(rows[i], rows[i + 1], first_, columns_);
        const Givens of_columns(s[i], bulge);
        s[i] = of_columns.length;
        of_columns(e[i], s[i + 1]);
        x = e[i];
        y = 0;
        if (i + 1 < last) of_columns(y, e[i + 1]);
      }
    }
    return true;
  }

  RotationConstants constants_;
  Index d_, columns_, first_;  // the rotated columns are those from `first_` to `columns_`
  Matrix<double> work_;
  Vector<double> normal_, sums_, beside_;
};

// `rotation.orthogonalise`. V may be a vector only if there are few rows.
template <class V>
class Rotation {
 public:
  Rotation(const RotationConstants& constants, const Matrix<V>& rows, Index d, bool with_A)
      : constants_(constants),
        d_(d),
        with_A_(with_A),
        few_(rows.rows <= constants.max_jacobi_rows) {}

  Mask<V> operator()(Matrix<V>& rows, Index count, const V* norms, double tolerance, V* spectrum) {
    if constexpr (kLanes<V> == 1) {
      const double least = constants_.resolved_range * *std::max_element(norms, norms + d_);
      const bool graded = std::any_of(norms, norms + d_, [=](double a) { return a && a <= least; });
      if (!few_ && !graded) {
        if (!svd_) svd_.emplace(constants_, rows, d_, with_A_);
        return (*svd_)(rows, count, norms, tolerance, spectrum);
      }
    }
    if (!jacobi_) jacobi_.emplace(constants_, rows.rows, d_);
    return (*jacobi_)(rows, count, norms, tolerance, spectrum);
  }

 private:
  const RotationConstants& constants_;
  const Index d_;
  const bool with_A_, few_;
  std::optional<Jacobi> jacobi_;  // made on first use, like the next
  std::optional<BidiagonalSvd> svd_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
