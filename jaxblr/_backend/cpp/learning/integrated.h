// What the integrals over one output's hyperparameters share: `_learning/integrated.py`.
#pragma once

#include "learning/spectrum.h"
#include "linalg/triangular.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET::single {

struct IntegralFields {
  Data data;
  SettingsFields given;
  struct Plain {
    Field log_evidence, status, repeats;
  } plain;
  PosteriorFields result;

  IntegralFields(const Call& call, bool summarized, size_t plain_argument)
      : data(call, 0, summarized),
        given(call.argument<SettingsFields>(1)),
        plain(call.argument<Plain>(plain_argument)),
        result(call.result<PosteriorFields>()) {}
};

// Builds an `integrated.Mixture` as a fit to made-up rows, and stores it.
template <class V>
class Mixture {
 public:
  Triangle<V> form;  // its first column of targets gives the mean, and the others widen it
  Matrix<V> rows;    // the made-up rows, with those targets
  Vector<V> ratio;   // of each weight

  Mixture(const IntegralFields& fields, const Limits& limits, const Reduction<V>& problem,
          Index most_rows, Index most_spreads)
      : form(problem.d, 1 + most_spreads),
        rows(std::max<Index>(most_rows, 1), form.top.columns),
        ratio(problem.d),
        fields_(fields),
        limits_(limits),
        reduced_(problem),
        d_(problem.d),
        flat_row_(1, form.top.columns),
        u_(d_, 1),
        mean_(d_, 1),
        root_(reduced_.T.full ? d_ : 0, d_),
        scale_(d_),
        stretch_(d_),
        sums_(form.top.columns),
        reflector_(form.top.columns),
        packed_(d_) {}

  // Begin with this precision's root on every weight that is not flat, and with the rows that
  // determine the flat ones. `noise` is in the problem's units, like all that follows.
  void begin(V ridge, V noise, Index spreads) {
    form.clear();
    form.k = 1 + spreads;
    for (Index j = 0; j < d_; j++) form.top[j][j] = reduced_.T.flat(j) ? V{} : ridge;
    const V inverse = 1 / (reduced_.y_unit * sqrt(noise));
    for (Index f = 0; f < reduced_.flat_count; f++) {
      const Vector<V>& taken = reduced_.flat_rows[f];
      flat_row_.clear();
      for (Index j = 0; j < d_; j++) flat_row_[0][j] = taken[j] * inverse;
      flat_row_[0][d_] = taken[reduced_.z] * inverse;
      reflector_.absorb(form, flat_row_, 1, 0);
    }
  }

  // Add the first so many of `rows`.
  void add_rows(Index count) {
    constexpr Index kBlock = 64;
    for (Index first = 0; first < count; first += kBlock)
      reflector_.absorb(form, {rows, first}, std::min(kBlock, count - first), 0);
  }

  // Set it from the mean of the weights that are not flat, and their scale matrix's inverse root.
  // The reduction must have a unit for each column.
  void set(const double* mean, View<double> inverse, double noise)
    requires(kLanes<V> == 1)
  {
    begin(0, noise, 0);
    Index count = 0;
    for (Index i = 0; i < d_; i++) {
      if (reduced_.T.flat(i)) continue;
      double* row = rows[count++];
      for (Index j = 0; j < d_; j++) row[j] = inverse[i][j] * reduced_.x_unit[j] / reduced_.y_unit;
      row[d_] = dot(inverse[i], mean, 0, d_);
    }
    add_rows(count);
  }

  // `of_mixture`. `gain` is added to the log evidence.
  void write(const Members<V>& members, V noise, V dof, V repeats, Mask<V> accurate, V gain = V{}) {
    const Basis<V>& T = reduced_.T;
    Matrix<V>& R = form.top;
    for (Index j = 0; j < d_; j++) {
      u_[j][0] = R[j][d_];
      mean_[j][0] = reduced_.mean[j][0];
    }
    invert_diagonal(R, d_, form.reciprocals.data());
    solve<V>(R, form.reciprocals.data(), d_, u_, 1);
    T.add_applied(u_, 1, mean_);
    for (Index c = d_ + 1; c < d_ + form.k; c++) widen(c);

    const PosteriorFields& out = fields_.result;
    const V n = reduced_.n, share = repeats > 0 ? n / (n + repeats) : splat<V>(1);
    const V relative_sigma = sqrt(noise * share), sigma = relative_sigma * reduced_.y_unit;
    const double big = limits_.largest;
    for (Index j = 0; j < d_; j++) {
      const Mask<V> flat = T.flat(j), pinned = T.scale[j] == 0;
      const V unit = (flat | pinned) ? splat<V>(1) : T.scale[j], stretch = sigma * sqrt(ratio[j]),
              exact = unit * stretch;
      const V rounded = out.scale.type == Type::f32 ? members.rounded(exact) : exact;
      stretch_[j] = flat ? splat<V>(1) : rounded > 1 / big ? rounded / unit : stretch;
      scale_[j] = (flat | pinned) ? T.scale[j] : rounded;
      accurate &= (abs(mean_[j][0]) < big) & (flat | (rounded < big));
    }
    LogSum<V> log_det;
    for (Index i = 0; i < d_; i++) {
      for (Index j = i; j < d_; j++) accurate &= abs(R[i][j] *= stretch_[j]) < big;
      log_det.add(R[i][i]);
    }
    fill<V>(root_.rows, d_, root_,
            [&](Index i, Index c) { return load(T.root[i] + c) * load(&stretch_[c]); });

    const V status = worst(members.read(fields_.plain.status), yes<V>(), dof > 0, accurate);
    const V evidence =
        (members.read(fields_.plain.log_evidence) + gain) * nan_unless<V>(status < kImproper);
    const V count = n + T.flat_count;
    const V from_rows = density_(n, n, dof - n) - count * log(sigma) - log_det.value();
    packed_.write(members, out.factor, 0, R);
    members.write(out.mean, 0, d_, 1, mean_);
    members.write(out.rss, n);
    members.write(out.magnitude, 1 / relative_sigma);
    members.write(out.count, count);
    members.write(out.offset, evidence - from_rows);
    members.write(out.scale, 0, out.scale.size, scale_.data());
    members.write(out.root, 0, d_, d_, root_);
    members.write(out.sigma, sigma);
    members.write(out.noise_dof, dof - n);
    members.write(out.log_evidence, evidence);
    members.write(out.status, status);
    members.write(out.origin, splat<V>(kMixture));
  }

 private:
  // Replace the triangle and its targets by U⁻¹ times them, where U U' = I + p p' and p is the
  // given column: see `householder.widening`. With t_i = 1 + p_i² + ... + p_D², row i of U is
  // sqrt(t_i / t_i+1) on the diagonal, and p_i p_j / sqrt(t_j t_j+1) beyond it.
  void widen(Index column) {
    V below = splat<V>(1), *sums = sums_.data();
    sums_.clear();
    for (Index i = d_ - 1; i >= 0; i--) {
      V* row = form.top[i];
      const V p = row[column], total = below + p * p, inverse = 1 / sqrt(total * below);
      for_vectors<V>(i, d_ + form.k, [&](Index c) {
        const Vec widened = (load(row + c) - p * load(sums + c)) * (below * inverse);
        store(row + c, widened);
        store(sums + c, load(sums + c) + (p * inverse) * widened);
      });
      below = total;
    }
  }

  const IntegralFields& fields_;
  const Limits& limits_;
  const Reduction<V>& reduced_;
  const Index d_;
  Matrix<V> flat_row_, u_, mean_, root_;
  Vector<V> scale_, stretch_, sums_;
  Reflector<V> reflector_;
  Packed<V> packed_;
  StudentDensity density_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
