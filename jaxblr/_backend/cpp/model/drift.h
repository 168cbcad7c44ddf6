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
  double CONSTANT(rank_tolerance), CONSTANT(off_range), CONSTANT(margin), CONSTANT(most_cancelled),
      CONSTANT(modest_step);
};

// A step of the weights, in the coordinates of a posterior's basis.
template <class V>
class Step {
 public:
  Matrix<V> mean;
  Mask<V> valid{};
  bool shifts = false;  // whether the mean is not 0
  V cancelled{};        // in the last `widen`, as in `_widened`

  Step(const StepConstants& constants, const PriorFields& fields, Index d, Index k, bool full_basis)
      : mean(d, k),
        constants_(constants),
        fields_(fields),
        d_(d),
        k_(k),
        diagonal_(!full_basis && !fields.root),
        S_(d, fields.root),
        B_(d, d + k),
        C_(diagonal_ ? 0 : d, d),
        rows_(d, d),
        norms_(d),
        U_(d, 0),
        reflector_(2 * d + k) {}

  // `_in_basis`.
  void read(const Members<V>& members, const Basis<V>& T) {
    S_.read(members, fields_.scale, fields_.root);
    read_mean(members, fields_.mean, 0, mean);
    valid = yes<V>();
    B_.clear();
    for (Index i = 0; i < d_; i++) {
      valid &= (S_.scale[i] >= 0) & (S_.scale[i] < kInf);
      B_[i][i] = S_.scale[i];
      std::copy_n(mean[i], k_, B_[i] + d_);
      if (S_.full) std::copy_n(S_.root[i], d_, B_[i]);
      V unit = T.diagonal[i];
      if (T.full) unit = sqrt(std::inner_product(T.root[i], T.root[i] + d_, T.root[i], V{}));
      const V inverse = unit == 0 ? splat<V>(1) : 1 / unit;
      for (Index j = diagonal_ ? i : 0; j < d_ + k_; j = diagonal_ && j == i ? d_ : j + 1) {
        valid &= is_finite(B_[i][j]);
        valid &= (unit != 0) | (B_[i][j] == 0);
        B_[i][j] *= inverse;
      }
      for (Index j = 0; j < d_ && T.full; j++) C_[i][j] = T.root[i][j] * inverse;
    }
    shifts = false;
    for (Index i = 0; i < d_; i++)
      for (Index c = 0; c < k_; c++) shifts |= any(mean[i][c] != 0);
    if (T.full) solve_for_basis();
  }

  // Overwrite [R z] with U⁻¹[R z], and return log det U. The step's variance is times `steps`.
  // R is `whole` if it is a posterior's factor, and not only that of some rows.
  V widen(Matrix<V>& R, Index columns, V steps, bool whole = false) {
    if (!diagonal_) {
      C_.clear();
      add_plain_product<V>(d_, d_, d_, R, B_, C_);
    }
    // With its coordinates reversed, U' is the triangle of the identity and these rows.
    const View<V> reversed(R[d_ - 1], -R.stride);
    if (diagonal_) {
      transpose<V>(d_, d_, reversed, rows_);
      for (Index j = 0; j < d_; j++) scale_row(rows_[j], 0, d_, B_[j][j]);
    } else {
      transpose<V>(d_, d_, {C_[d_ - 1], -C_.stride}, rows_);
    }
    if (any(steps != 1)) {
      const V root = sqrt(steps);
      for (Index i = 0; i < d_; i++)
        for (Index j = 0; j < d_; j++) rows_[i][j] = steps == 0 ? V{} : root * rows_[i][j];
    }
    norms_.clear();
    add_squares<V>(d_, 0, d_, rows_, norms_.data());
    V squares = splat<V>(d_), largest{};
    Mask<V> determined = yes<V>();
    for (Index i = 0; i < d_; i++) {
      squares += norms_[i];
      largest = larger(largest, norms_[i]);
      determined &= R[i][i] != 0;
    }
    cancelled = constants_.margin * sqrt(squares);
    cancelled = determined ? cancelled : cancelled * cancelled;
    U_.top.clear();
    for (Index i = 0; i < d_; i++) U_.top[i][i] = splat<V>(1);
    // Squaring loses nothing beside the identity, unless the step is far larger than the SDs.
    if (kLanes<V> == 1 && any(largest <= constants_.modest_step)) {
      for (Index i = 0; i < d_; i += kTileRows) {
        const Index left = rows_.aligned(i),
                    zeros = diagonal_ ? d_ - std::min(d_, i + kTileRows) : 0;
        add_product<V>(std::min<Index>(kTileRows, d_ - i), d_ - left, d_ - zeros, {rows_, zeros, i},
                       {rows_, zeros, left}, {U_.top, i, left});
      }
      cholesky(U_.top, d_, d_, U_.reciprocals.data());
    } else {
      reflector_.absorb(U_, rows_, d_, 0);
      invert_diagonal(U_.top, d_, U_.reciprocals.data());
    }
    const Mask<V> large = whole ? squares > double(d_) + constants_.modest_step : Mask<V>{};
    if (any(large)) {
      norms_.clear();
      add_squares<V>(d_, 0, d_, R, norms_.data());
    }
    solve_transposed<V>(U_.top, U_.reciprocals.data(), d_, reversed, columns);
    if (any(large)) cancelled += large ? constants_.margin * hidden(R) : V{};
    LogSum<V> log_det;
    for (Index i = 0; i < d_; i++) log_det.add(U_.top[i][i]);
    return log_det.value();
  }

  // The variance that the step adds to x'w.
  V variance(View<V> x) const {
    V total{};
    for (Index j = 0; j < d_; j++) {
      V along = S_.full ? V{} : S_.scale[j] * x[j][0];
      for (Index i = 0; i < S_.root.rows; i++) along += S_.root[i][j] * x[i][0];
      total += along * along;
    }
    return total;
  }

 private:
  // `_hidden`, from the wider factor and the earlier one's `norms_`.
  V hidden(const Matrix<V>& R) const {
    V squares{};
    for (Index j = 0; j < d_; j++) squares += R[j][j] != 0 ? norms_[j] / (R[j][j] * R[j][j]) : V{};
    const V condition = sqrt(squares);
    return condition * constants_.rank_tolerance > 1 ? condition : V{};
  }

  // Overwrite B with the least-squares solution of C x = B, which must leave no residual.
  void solve_for_basis() {
    const Index width = d_ + k_;
    Triangle<V> form(d_, width);
    Matrix<V> both(d_, d_ + width);
    Vector<V> sizes(width);
    add_squares<V>(d_, 0, width, B_, sizes.data());
    for (Index i = 0; i < d_; i++) std::copy_n(B_[i], width, std::copy_n(C_[i], d_, both[i]));
    reflector_.absorb(form, both, d_, constants_.rank_tolerance);
    for (Index c = 0; c < width; c++)
      valid &= form.rss[c] <= constants_.off_range * constants_.off_range * sizes[c];
    for (Index i = 0; i < d_; i++) std::copy_n(form.top[i] + d_, width, B_[i]);
    invert_diagonal(form.top, d_, form.reciprocals.data());
    solve<V>(form.top, form.reciprocals.data(), d_, B_, width);
  }

  const StepConstants& constants_;
  const PriorFields& fields_;
  const Index d_, k_;
  const bool diagonal_;  // whether B is
  Basis<V> S_;
  Matrix<V> B_, C_, rows_;
  Vector<V> norms_;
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
    const Index outputs = k_ / in.sigma.size;
    const V before = members.read(in.status);
    V status = before;
    for (Index f = 0; f < in.sigma.size; f++) {
      R_.clear();  // its zeros may have become NaN
      packed_.read(members, in.factor, f, R_);
      const V log_det = a_.factor ? discount(factor) : step_.widen(R_, d_, splat<V>(1), true);
      const V cancelled = step_.cancelled;
      const Mask<V> accurate = !(cancelled > a_.constants.most_cancelled);
      status = worst(status, valid, yes<V>(), accurate);
      packed_.write(members, out.factor, f, R_);
      for (Index c = f * outputs; c < (f + 1) * outputs; c++) {
        const V earlier = members.read(in.magnitude, c);
        members.write(out.magnitude, sqrt(earlier * earlier + cancelled * cancelled), c);
        members.write(out.offset, members.read(in.offset, c) - log_det, c);
        members.write(out.log_evidence, members.read(in.log_evidence, c) * nan_unless<V>(valid), c);
        if (!out.statuses) continue;
        const V own = in.statuses ? members.read(in.statuses, c) : before;
        members.write(out.statuses, worst(own, valid, yes<V>(), accurate), c);
      }
    }
    fill<V>(d_, k_, mean_,
            [&](Index i, Index c) { return load(mean_[i] + c) + load(step_.mean[i] + c); });
    members.write(out.mean, 0, d_, k_, mean_);
    members.write(out.status, status);
    for (auto field : {&PosteriorFields::rss, &PosteriorFields::count, &PosteriorFields::scale,
                       &PosteriorFields::root, &PosteriorFields::sigma, &PosteriorFields::noise_dof,
                       &PosteriorFields::origin})
      for (Index i = 0; i < (out.*field).size; i++)
        members.write(out.*field, members.read(in.*field, i), i);
  }

 private:
  V discount(V factor) {
    V rank{};
    for (Index j = 0; j < d_; j++) {
      Mask<V> free = T_.full ? Mask<V>{} : T_.diagonal[j] != 0;
      for (Index i = 0; i < T_.root.rows; i++) free |= T_.root[i][j] != 0;
      free &= R_[j][j] != 0;
      scale_row(R_[j], j, d_, free ? sqrt(factor) : splat<V>(1));
      rank += free ? splat<V>(1) : V{};
    }
    return -rank * log(factor) / 2;
  }

  const DriftArguments& a_;
  const Index d_, k_;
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
