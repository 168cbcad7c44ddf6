// `drift`, and `discount` of a posterior: `_model/drift.py`, which explains them.
#pragma once

#include <numeric>

#include "linalg/triangular.h"
#include "model/results.h"

namespace jaxblr::INSTRUCTION_SET {

struct PriorFields {
  Field mean, scale, root;
};

struct StepConstants {
  const Call& call;
  double CONSTANT(rank_tolerance), CONSTANT(off_range), CONSTANT(margin), CONSTANT(most_cancelled);
};

// A step of the weights, in the coordinates of a posterior's basis.
template <class V>
class Step {
 public:
  Matrix<V> mean;
  Mask<V> valid{};
  V cancelled{};  // in the last `widen`, as in `_widened`

  Step(const StepConstants& constants, const PriorFields& fields, long d, long k, bool full_basis)
      : mean(d, k),
        constants_(constants),
        fields_(fields),
        d_(d),
        k_(k),
        diagonal_(!full_basis && !fields.root),
        S_(d, fields.root),
        B_(d, d + k),
        C_(d, d),
        rows_(d, d),
        U_(d, 0),
        reflector_(2 * d + k) {}

  // `_in_basis`.
  void read(const Members<V>& members, const Basis<V>& T) {
    S_.read(members, fields_.scale, fields_.root);
    read_mean(members, fields_.mean, 0, mean);
    valid = yes<V>();
    B_.clear();
    for (long i = 0; i < d_; i++) {
      valid &= (S_.scale[i] >= 0) & (S_.scale[i] < kInf);
      B_[i][i] = S_.scale[i];
      std::copy_n(mean[i], k_, B_[i] + d_);
      if (S_.full) std::copy_n(S_.root[i], d_, B_[i]);
      V unit = T.diagonal[i];
      if (T.full) unit = sqrt(std::inner_product(T.root[i], T.root[i] + d_, T.root[i], V{}));
      const V inverse = unit == 0 ? splat<V>(1) : 1 / unit;
      for (long j = diagonal_ ? i : 0; j < d_ + k_; j = diagonal_ && j == i ? d_ : j + 1) {
        valid &= is_finite(B_[i][j]);
        valid &= (unit != 0) | (B_[i][j] == 0);
        B_[i][j] *= inverse;
      }
      for (long j = 0; j < d_ && T.full; j++) C_[i][j] = T.root[i][j] * inverse;
    }
    if (T.full) solve_for_basis();
  }

  // Overwrite [R z] with U⁻¹[R z], and return log det U.
  V widen(Matrix<V>& R, long columns) {
    if (diagonal_) {
      for (long j = 0; j < d_; j++)
        for (long i = 0; i < d_; i++) rows_[j][d_ - 1 - i] = i <= j ? R[i][j] * B_[j][j] : V{};
    } else {
      C_.clear();
      add_plain_product<V>(d_, d_, d_, R, B_, C_);
      for (long j = 0; j < d_; j++)
        for (long i = 0; i < d_; i++) rows_[j][d_ - 1 - i] = C_[i][j];
    }
    V squares = splat<V>(d_);
    for (long j = 0; j < d_; j++)
      squares = std::inner_product(rows_[j], rows_[j] + d_, rows_[j], squares);
    cancelled = constants_.margin * sqrt(squares);
    U_.clear();
    for (long i = 0; i < d_; i++) U_.top[i][i] = splat<V>(1);
    reflector_.absorb(U_, rows_, d_, 0);
    // The triangle holds U' with its coordinates reversed.
    LogSum<V> log_det;
    for (long i = d_ - 1, r = 0; i >= 0; i--, r++) {
      const V inverse = 1 / U_.top[r][r];
      for_vectors<V>(i, columns, [&](long c) {
        Vec x = load(R[i] + c);
        for (long j = 0; j < r; j++) x -= U_.top[j][r] * load(R[d_ - 1 - j] + c);
        store(R[i] + c, x * inverse);
      });
      log_det.add(U_.top[r][r]);
    }
    return log_det.value();
  }

 private:
  // Overwrite B with the least-squares solution of C x = B, which must leave no residual.
  void solve_for_basis() {
    const long width = d_ + k_;
    Triangle<V> form(d_, width);
    Matrix<V> both(d_, d_ + width);
    Vector<V> sizes(width);
    add_squares<V>(d_, 0, width, B_, sizes.data());
    for (long i = 0; i < d_; i++) std::copy_n(B_[i], width, std::copy_n(C_[i], d_, both[i]));
    reflector_.absorb(form, both, d_, constants_.rank_tolerance);
    for (long c = 0; c < width; c++)
      valid &= form.rss[c] <= constants_.off_range * constants_.off_range * sizes[c];
    for (long i = 0; i < d_; i++) std::copy_n(form.top[i] + d_, width, B_[i]);
    invert_diagonal(form.top, d_, form.reciprocals.data());
    solve<V>(form.top, form.reciprocals.data(), d_, B_, width);
  }

  const StepConstants& constants_;
  const PriorFields& fields_;
  const long d_, k_;
  const bool diagonal_;  // whether B is
  Basis<V> S_;
  Matrix<V> B_, C_, rows_;
  Triangle<V> U_;
  Reflector<V> reflector_;
};

struct DriftArguments {
  StepConstants constants;
  PosteriorFields post, result;
  PriorFields step;
  Field factor;
};

template <class V>
class Drift {
 public:
  explicit Drift(const DriftArguments& a)
      : a_(a),
        d_(a.post.mean.shape[0]),
        k_(a.post.mean.shape[1]),
        T_(d_, a.post.root),
        step_(a.constants, a.step, d_, k_, T_.full),
        R_(d_, d_),
        mean_(d_, k_),
        packed_(d_) {}

  void operator()(const Members<V>& members) {
    const PosteriorFields &in = a_.post, &out = a_.result;
    T_.read(members, in.scale, in.root);
    members.read(in.mean, 0, d_, k_, mean_);
    const V factor = a_.factor ? members.read(a_.factor) : V{};
    if (!a_.factor) step_.read(members, T_);
    const Mask<V> valid = a_.factor ? (factor > 0) & (factor < kInf) : step_.valid;
    const long outputs = k_ / in.sigma.size;
    const V before = members.read(in.status);
    V status = before;
    for (long f = 0; f < in.sigma.size; f++) {
      packed_.read(members, in.factor, f, R_);
      const V log_det = a_.factor ? discount(factor) : step_.widen(R_, d_);
      const V cancelled = step_.cancelled;
      const Mask<V> accurate = !(cancelled > a_.constants.most_cancelled);
      status = worst(status, valid, yes<V>(), accurate);
      packed_.write(members, out.factor, f, R_);
      for (long c = f * outputs; c < (f + 1) * outputs; c++) {
        const V earlier = members.read(in.magnitude, c);
        members.write(out.magnitude, sqrt(earlier * earlier + cancelled * cancelled), c);
        members.write(out.offset, members.read(in.offset, c) - log_det, c);
        members.write(out.log_evidence, members.read(in.log_evidence, c) * nan_unless<V>(valid), c);
        if (!out.statuses) continue;
        const V own = in.statuses ? members.read(in.statuses, c) : before;
        members.write(out.statuses, worst(own, valid, yes<V>(), accurate), c);
      }
      for (long i = 0; i < d_; i++) std::fill_n(R_[i], i, V{});  // they may have become NaN
    }
    fill<V>(d_, k_, mean_,
            [&](long i, long c) { return load(mean_[i] + c) + load(step_.mean[i] + c); });
    members.write(out.mean, 0, d_, k_, mean_);
    members.write(out.status, status);
    for (auto field : {&PosteriorFields::rss, &PosteriorFields::count, &PosteriorFields::scale,
                       &PosteriorFields::root, &PosteriorFields::sigma, &PosteriorFields::noise_dof,
                       &PosteriorFields::origin})
      for (long i = 0; i < (in.*field).size; i++)
        members.write(out.*field, members.read(in.*field, i), i);
  }

 private:
  V discount(V factor) {
    V rank{};
    for (long j = 0; j < d_; j++) {
      Mask<V> free = T_.full ? Mask<V>{} : T_.diagonal[j] != 0;
      for (long i = 0; i < T_.root.rows; i++) free |= T_.root[i][j] != 0;
      free &= R_[j][j] != 0;
      scale_row(R_[j], j, d_, free ? sqrt(factor) : splat<V>(1));
      rank += free ? splat<V>(1) : V{};
    }
    return -rank * log(factor) / 2;
  }

  const DriftArguments& a_;
  const long d_, k_;
  Basis<V> T_;
  Step<V> step_;
  Matrix<V> R_, mean_;
  Packed<V> packed_;
};

inline void drift(const Call& call) {
  DriftArguments a{
      {call}, call.argument<PosteriorFields>(0), call.result<PosteriorFields>(), {}, {}};
  if (call.constant("moves"))
    a.step = call.argument<PriorFields>(1);
  else
    a.factor = call.argument<Field>(1);
  const double d = a.post.mean.shape[0];
  for_members<Drift>(call, a, d, a.post.sigma.size * (200 + d * d * (d + 20)));
}

}  // namespace jaxblr::INSTRUCTION_SET
