// The two forms of the evidence with a variance for each weight, from `_learning/relevance.py`.
#pragma once

#include "learning/components.h"
#include "linalg/triangular.h"

namespace jaxblr::INSTRUCTION_SET::single {

// `relevance.form`, which is right for any columns.
class GeneralForm {
 public:
  explicit GeneralForm(const Reduced& reduced)
      : reduced_(reduced),
        triangle_(reduced.A.rows, 0),
        reflector_(reduced.A.rows),
        block_(std::min<Index>(reduced.d, 64), reduced.A.rows),
        whitened_(reduced.A.rows, reduced.d + reduced.A.rows + 1),
        products_(whitened_.columns, whitened_.columns),
        squares_(whitened_.columns) {}

  void operator()(const double* v, double noise, const double* z, Parts& t, bool pairs = true) {
    const Index d = reduced_.d, r = reduced_.rank, size = d + r;
    factorize(v, noise);
    LogSum<double> log_det;
    whitened_.clear();
    for (Index i = 0; i < r; i++) {
      log_det.add(triangle_.top[i][i]);
      std::copy_n(reduced_.A[i], d, whitened_[i]);
      whitened_[i][d + i] = 1;
      whitened_[i][size] = z[i];
    }
    solve_transposed<double>(triangle_.top, triangle_.reciprocals.data(), r, whitened_, size + 1);

    // Each variance multiplies the outer products of some columns: one of A, or all those of I.
    auto multiply = [&](Index first, Index count) {
      std::fill_n(products_[first], count * products_.stride, 0.0);
      add_product<double>(count, size + 1, r, {whitened_, 0, first}, whitened_, {products_, first});
    };
    const double* q = products_[size];
    multiply(size, 1);
    squares_.clear();
    add_squares<double>(r, 0, size, whitened_, squares_.data());
    t.log_det = 2 * log_det.value();
    t.squares = q[size];
    t.traces.clear();
    t.fits.clear();
    for (Index i = 0; i < size; i++) {
      t.traces[std::min(i, d)] += squares_[i];
      t.fits[std::min(i, d)] += q[i] * q[i];
    }
    if (!pairs) return;
    multiply(0, d);
    multiply(d, r);
    t.trace_pairs.clear();
    t.fit_pairs.clear();
    for (Index i = 0; i < size; i++) {
      const double* S = products_[i];
      double *traces = t.trace_pairs[std::min(i, d)], *fits = t.fit_pairs[std::min(i, d)];
      double trace = 0, fit = 0;
      for (Index j = 0; j < d; j++) {
        traces[j] += S[j] * S[j];
        fits[j] += q[i] * S[j] * q[j];
      }
      for (Index j = d; j < size; j++) {
        trace += S[j] * S[j];
        fit += S[j] * q[j];
      }
      traces[d] += trace;
      fits[d] += q[i] * fit;
    }
  }

 private:
  // C = R'R, by reflections since the noise may be 16 orders below the rest.
  void factorize(const double* v, double noise) {
    stop_if_interrupted();
    const Index r = triangle_.d = reduced_.rank;
    triangle_.clear();
    block_.clear();
    for (Index i = 0; i < r; i++) triangle_.top[i][i] = sqrt(noise);
    for (Index j = 0, count = 0; j < reduced_.d; j++) {
      if (v[j] != 0) {
        const double root = sqrt(v[j]);
        for (Index i = 0; i < r; i++) block_[count][i] = reduced_.A[i][j] * root;
        count++;
      }
      if (count == block_.rows || j + 1 == reduced_.d)
        reflector_.absorb(triangle_, block_, std::exchange(count, 0), 0);
    }
    invert_diagonal(triangle_.top, r, triangle_.reciprocals.data());
  }

  const Reduced& reduced_;
  Triangle<double> triangle_;
  Reflector<double> reflector_;
  Matrix<double> block_, whitened_, products_;
  Vector<double> squares_;
};

// `relevance.distinct_form`, in the coordinates of the least-squares weights.
class DistinctForm {
 public:
  explicit DistinctForm(const Reduced& reduced)
      : reduced_(reduced),
        d_(reduced.d),
        P_(reduced.A.rows, d_),
        H_(d_, d_),
        S_(d_, d_),
        root_(d_ > kMaxSwept ? d_ : 0, d_),
        v_(d_),
        w_(d_),
        q_(d_),
        row_(d_) {}

  // Call this once for each member. It holds the transpose of the definition's P.
  void prepare() {
    for (Index i = 0; i < reduced_.rank; i++) {
      const double inverse = 1 / reduced_.spectrum[i];
      for (Index j = 0; j < d_; j++) P_[i][j] = reduced_.A[i][j] * inverse;
    }
    H_.clear();
    add_product<double>(d_, d_, reduced_.rank, P_, P_, H_);
  }

  void operator()(const double* v, double noise, const double* z, Parts& t) {
    const Index d = d_;
    double *w = w_.data(), *q = q_.data();
    std::copy_n(v, d, v_.data());
    w_.clear();
    q_.clear();
    for (Index i = 0; i < reduced_.rank; i++) add_multiple(z[i], P_[i], 0, d, w);
    for (Index i = 0; i < d; i++) {
      for_vectors<double>(0, d, [&](Index c) { store(S_[i] + c, noise * load(H_[i] + c)); });
      S_[i][i] += reduced_.useful[i] ? v[i] : 1;
    }
    t.log_det = d <= kMaxSwept ? invert_by_sweeps() : invert_by_cholesky();
    for (Index i = 0; i < d; i++) {
      if (!reduced_.useful[i]) S_[i][i] = 0;
      add_multiple(w[i], S_[i], 0, d, q);
    }
    t.squares = dot(q, w, 0, d);

    // C is linear in the variances, so a term's entries weighted by them sum to `whole`.
    const double once = 1 / noise;
    auto with_noise = [&](double* a, double whole) {
      return a[d] = (whole - dot(a, v_.data(), 0, d)) * once;
    };
    t.traces.clear();
    t.fits.clear();
    t.trace_pairs.clear();
    t.fit_pairs.clear();
    for (Index i = 0; i < d; i++) {
      t.traces[i] = S_[i][i];
      t.fits[i] = q[i] * q[i];
    }
    with_noise(t.traces.data(), reduced_.rank);
    with_noise(t.fits.data(), t.squares);
    for (Index i = 0; i <= d; i++) {
      if (i < d)
        for_vectors<double>(0, d, [&](Index c) {
          const Vec S = load(S_[i] + c);
          store(t.trace_pairs[i] + c, S * S);
          store(t.fit_pairs[i] + c, q[i] * S * load(q + c));
        });
      t.trace_pairs[d][i] = with_noise(t.trace_pairs[i], t.traces[i]);
      t.fit_pairs[d][i] = with_noise(t.fit_pairs[i], t.fits[i]);
    }
  }

 private:
  static constexpr Index kMaxSwept = 32;

  // These two invert S in place and return its log determinant: see `tiny.inverse`.
  double invert_by_sweeps() {
    LogSum<double> log_det;
    for (Index k = 0; k < d_; k++) {
      const double inverse = 1 / S_[k][k];
      log_det.add(S_[k][k]);
      for (Index i = 0; i < d_; i++) row_[i] = S_[i][k];
      for_vectors<double>(0, d_, [&](Index c) {
        const auto pivot = lane_numbers() == double(k - c);
        const Vec row = (pivot ? splat<Vec>(1) : load(S_[k] + c)) * inverse;
        for (Index i = 0; i < d_; i++)
          store(S_[i] + c, (pivot ? Vec{} : load(S_[i] + c)) - row_[i] * row);
        store(S_[k] + c, row);
      });
    }
    return log_det.value();
  }

  double invert_by_cholesky() {
    LogSum<double> log_det;
    cholesky(S_, d_, d_, row_.data());
    root_.clear();
    for (Index i = 0; i < d_; i++) {
      root_[i][i] = 1;
      log_det.add(S_[i][i]);
    }
    solve_transposed<double>(S_, row_.data(), d_, root_, d_);
    S_.clear();
    add_product<double>(d_, d_, d_, root_, root_, S_);
    for (Index i = 0; i < d_; i++) std::fill(S_[i] + d_, S_[i] + S_.stride, 0.0);
    return 2 * log_det.value();
  }

  const Reduced& reduced_;
  const Index d_;
  Matrix<double> P_, H_, S_, root_;
  Vector<double> v_, w_, q_, row_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
