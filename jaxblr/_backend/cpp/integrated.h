// What the integrals over one data set's hyperparameters share: `_learning/integrated.py`.
#pragma once

#include "spectrum.h"
#include "student.h"
#include "triangular.h"

namespace jaxblr::INSTRUCTION_SET::single {

struct IntegralFields {
  Data data;
  SettingsFields given;
  struct Plain {
    Field log_evidence, status;
  } plain;
  PosteriorFields result;

  // `plain` is the last argument, and the result follows it.
  IntegralFields(const Call& call, bool summarized, size_t last)
      : data(call, 0, summarized),
        given(call.argument<SettingsFields>(1)),
        plain(call.argument<Plain>(last)),
        result(call.argument<PosteriorFields>(last + 1)) {
    if (data.total_rows() > data.d) Call::mismatch();
  }
};

// One member. What the definition has in columns is held in rows here, along which the loops run.
class Integral {
 protected:
  Integral(const IntegralFields& fields, const Limits& limits)
      : fields_(fields),
        limits_(limits),
        d_(fields.data.d),
        k_(fields.data.k),
        w_(Matrix<double>::padded(d_)),
        T_(d_, fields.given.root),
        loaded_(d_, d_ + k_),
        A_(d_, d_),
        B_(d_, d_),
        Z_(k_, d_),
        columns_(d_, 2 * w_),
        factor_(d_, 2 * w_),
        square_(d_, d_),
        means_(k_, d_),
        prior_mean_(d_, k_),
        norms_(d_),
        left_(d_),
        row_(d_),
        rss_(k_),
        size_(k_),
        sigma_(k_),
        noise_(k_),
        packed_(d_) {}

  double inner(const double* a, const double* b) const { return dot(a, b, 0, d_); }

  // `regression`.
  void read(const Members<double>& one) {
    const SettingsFields& given = fields_.given;
    T_.read(one, given.scale, given.root), read_mean(one, given.mean, 0, prior_mean_);
    one.read_broadcast(given.sigma, k_, sigma_.data());
    dof_ = given.noise_dof ? one.read(given.noise_dof) : kInf, accurate_ = true;
    Tally<double> tally;
    const long count =
        fields_.data.load(one.index[0], 0, fields_.data.total_rows(), loaded_, tally);
    fields_.data.complete(one, limits_, tally, rss_.data());
    n_ = tally.count - T_.flat_count;
    row_.clear();  // a NaN in its padding would spoil the next member's products
    B_.clear(), Z_.clear(), transpose<double>(count, d_, loaded_, B_), T_.adjoint(B_, d_, A_);
    for (long c = 0; c < k_; c++) {
      for (long i = 0; i < count; i++) Z_[c][i] = loaded_[i][d_ + c];
      const double squares = inner(Z_[c], Z_[c]);
      for (long j = 0; j < d_; j++) add_multiple(-prior_mean_[j][c], B_[j], 0, d_, Z_[c]);
      size_[c] = larger(squares, inner(Z_[c], Z_[c])) + rss_[c];
    }
  }

  // `apart_from_flat`. `columns_` gets A W in its left half and W in its right, and `left_` the
  // norms.
  void separate() {
    columns_.clear();
    for (long j = 0; j < d_; j++) {
      std::copy_n(A_[j], d_, columns_[j]);
      columns_[j][w_ + j] = 1, norms_[j] = sqrt(inner(A_[j], A_[j]));
    }
    for (long j = 0; j < d_; j++) {
      if (!T_.flat(j)) continue;
      const double square = or_one(inner(columns_[j], columns_[j]));
      for (long i = 0; i < d_; i++) {
        const double share = i == j ? 0 : inner(columns_[i], columns_[j]) / square;
        add_multiple(-share, columns_[j], 0, 2 * w_, columns_[i]);
      }
    }
    for (long j = 0; j < d_; j++) {
      left_[j] = sqrt(inner(columns_[j], columns_[j]));
      if (!(left_[j] > limits_.rank_tolerance * norms_[j]))
        left_[j] = 0, std::fill_n(columns_[j], d_, 0.0);
    }
  }

  // From a matrix M in the left half of `factor_`, to the inverse of its lower Cholesky factor in
  // the right half.
  void invert() {
    for (long j = 0; j < d_; j++) factor_[j][w_ + j] = 1;
    cholesky(factor_, d_, w_ + d_, row_.data());
  }

  // The part of `of_moments` for one output, whose scale matrix is in `factor_`.
  void write_output(const Members<double>& one, long c, double dof) {
    invert();
    LogSum<double> log_det;
    for (long i = 0; i < d_; i++) {
      log_det.add(row_[i]);
      for (long j = 0; j <= i; j++) {
        square_[d_ - 1 - i][d_ - 1 - j] = factor_[i][w_ + j];
        accurate_ &= abs(factor_[i][w_ + j]) < limits_.largest;
      }
    }
    const PosteriorFields& out = fields_.result;
    const double sigma = sqrt(noise_[c]);
    const double evidence = dof > 0 ? one.read(fields_.plain.log_evidence, c) + gain_ : kNaN;
    one.write(out.log_evidence, evidence, c), one.write(out.offset, evidence + log_det.value(), c);
    packed_.write(one, out.factor, c, square_), one.write(out.rss, 0.0, c);
    one.write(out.sigma, sigma, c), one.write(out.magnitude, sqrt(size_[c]) / sigma, c);
  }

  // The rest of it, for the W in the right half of `axes`. It leaves W in `square_`.
  void write_rest(const Members<double>& one, const Matrix<double>& axes, double dof) {
    const PosteriorFields& out = fields_.result;
    transpose<double>(d_, d_, {axes, 0, w_}, square_);
    B_.clear(), T_.add_applied(square_, d_, B_);
    for (long c = 0; c < k_; c++) {
      for (long j = 0; j < d_; j++) row_[j] = prior_mean_[j][c] + inner(B_[j], means_[c]);
      one.write_column(out.mean, c, k_, d_, row_.data());
    }
    for (long j = 0; j < d_; j++) {
      std::reverse(B_[j], B_[j] + d_), row_[j] = 1;
      for (long i = 0; i < d_; i++) accurate_ &= abs(B_[j][i]) < limits_.largest;
    }
    one.write(out.scale, 0, d_, row_.data()), one.write(out.root, 0, d_, d_, B_);
    one.write(out.count, 0.0), one.write(out.noise_dof, dof);
    one.write(out.status, worst(one.read(fields_.plain.status), true, dof > 0, accurate_));
  }

  const IntegralFields& fields_;
  const Limits& limits_;
  const long d_, k_, w_;  // the right half of a wide matrix begins at column w_
  double n_ = 0, dof_ = 0;
  double gain_ = 0;  // of the log evidence, over that of `plain`
  bool accurate_ = true;
  Basis<double> T_;
  Matrix<double> loaded_, A_, B_, Z_, columns_, factor_, square_, means_, prior_mean_;
  Vector<double> norms_, left_, row_, rss_, size_, sigma_, noise_;
  Packed<double> packed_;
};

// `half_cauchy` at x, where `ratio` is exp(x).
inline Vec half_cauchy(Vec x, Vec ratio) { return x / 2 - log(1 + ratio); }

// Turn log weights into weights that sum to 1. Their count fills whole vectors.
inline void softmax(double* weights, long count) {
  const double top = *std::max_element(weights, weights + count);
  Vec total{};
  for (long g = 0; g < count; g += kWidth)
    store(weights + g, exp(load(weights + g) - top)), total += load(weights + g);
  scale_row(weights, 0, count, 1 / sum(total));
}

template <class Mixture>
void for_each_member(const Call& call, const auto& arguments, double work) {
  for_ranges(call.threads, call.members, work, 1, [&] {
    return [mixture = Mixture(arguments)](long first, long last) mutable {
      for (; first < last; first++) mixture(Members<double>(first, first + 1));
    };
  });
}

}  // namespace jaxblr::INSTRUCTION_SET::single
