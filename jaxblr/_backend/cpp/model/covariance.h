// The basis of a covariance that may be singular, and its pullback. `covariance.py` defines it.
#pragma once

#include "linalg/triangular.h"
#include "model/results.h"

namespace jaxblr::INSTRUCTION_SET {

struct BasisFields {
  Field scale, root;
};

struct CovarianceArguments {
  struct Constants {
    const Call& call;
    double CONSTANT(asymmetry), CONSTANT(least_pivot), CONSTANT(rounded_pivot),
        CONSTANT(residual_factor);
  } limits;
  BasisFields basis;  // the result, or in the pullback its cotangent
  Field cov, kept, cov_bar;
};

template <class V>
class Covariance {
 public:
  explicit Covariance(const CovarianceArguments& a)
      : a_(a),
        d_(a.cov.shape[0]),
        C_(d_, d_),
        U_(d_, d_),
        R_(d_, d_),
        work_(d_, d_),
        variances_(d_),
        unit_(d_),
        kept_(d_),
        reciprocals_(d_),
        scale_(d_) {}

  void operator()(const Members<V>& members) {
    const Mask<V> plausible = read(members);
    if (a_.cov_bar) return pull_back(members);
    for (Index i = 0; i < d_; i++) kept_[i] = variances_[i] != 0 ? splat<V>(1) : V{};
    Mask<V> valid = factorize(a_.limits.least_pivot);
    for (Index i = 0; i < d_; i++) valid &= U_[i][i] * U_[i][i] > sqrt(a_.limits.least_pivot);
    for (double least : {a_.limits.least_pivot, a_.limits.rounded_pivot}) {
      if (!any(plausible & !valid)) break;
      for (int l = 0; l < kLanes<V>; l++)
        if (lane(valid ? V{} : splat<V>(1), l)) choose_independent(l, least);
      valid |= factorize(least);
    }
    for (Index i = 0; i < d_; i++) {
      const V scale = alone(i) ? variances_[i] : unit_[i];
      scale_[i] = scale * nan_unless<V>(plausible & valid);
      for (Index j = 0; j < d_; j++) work_[i][j] = R_[j][i] * unit_[i];
    }
    members.write(a_.basis.scale, 0, d_, scale_.data());
    members.write(a_.kept, 0, d_, kept_.data());
    members.write(a_.basis.root, 0, d_, d_, work_);
  }

 private:
  // Whether a weight is pinned or flat, and so has no covariances.
  Mask<V> alone(Index i) const { return (variances_[i] == 0) | (variances_[i] == kInf); }

  // Form the symmetric correlation matrix C, and say whether the input could be a covariance.
  Mask<V> read(const Members<V>& members) {
    members.read(a_.cov, 0, d_, d_, C_);
    for (Index i = 0; i < d_; i++) {
      variances_[i] = C_[i][i];
      unit_[i] = sqrt(alone(i) ? splat<V>(1) : C_[i][i]);
      scale_[i] = 1 / unit_[i];
      C_[i][i] = C_[i][i] == 0 ? V{} : unit_[i] * scale_[i];
    }
    Mask<V> plausible = yes<V>();
    for_blocks(d_, d_, [&](Index i, Index j) {
      if (j >= i) return;
      const V below = C_[i][j] * scale_[i] * scale_[j], above = C_[j][i] * scale_[i] * scale_[j];
      plausible &= abs(below - above) <= a_.limits.asymmetry;
      plausible &= !((alone(i) | alone(j)) & ((below != 0) | (above != 0)));
      C_[i][j] = C_[j][i] = (below + above) / 2;
    });
    return plausible;
  }

  // `semidefinite.root`, with U the factor of the kept block. Returns whether R'R gives C back.
  Mask<V> factorize(double tolerance) {
    for (Index i = 0; i < d_; i++)
      for (Index j = 0; j < d_; j++) {
        U_[i][j] = j < i ? V{} : kept_[i] * kept_[j] != 0 ? C_[i][j] : splat<V>(i == j);
        R_[i][j] = kept_[i] != 0 ? C_[i][j] : V{};
      }
    cholesky(U_, d_, d_, reciprocals_.data());
    solve_transposed<V>(U_, reciprocals_.data(), d_, R_, d_);
    fill<V>(d_, d_, R_, [&](Index i, Index c) {
      return load(&kept_[c]) != 0 ? load(U_[i] + c) : load(R_[i] + c);
    });
    fill<V>(d_, d_, work_, [&](Index i, Index c) { return load(C_[i] + c); });
    add_product<V>(d_, d_, d_, R_, R_, work_, -1);
    Mask<V> close = yes<V>();
    for (Index i = 0; i < d_; i++)
      for (Index j = 0; j <= i; j++)
        close &= abs(work_[i][j]) <= a_.limits.residual_factor * tolerance;
    return close;
  }

  // `semidefinite.independent` for one lane.
  void choose_independent(int l, double tolerance) {
    Matrix<double> columns(d_, d_);
    Vector<double> left(d_);
    for (Index i = 0; i < d_; i++) {
      left[i] = lane(C_[i][i], l);
      set_lane(kept_[i], l, 0);
    }
    for (Index step = 0; step < d_; step++) {
      const Index j = std::max_element(left.data(), left.data() + d_) - left.data();
      if (!(left[j] > tolerance)) return;
      for (Index i = 0; i < d_; i++) columns[step][i] = lane(C_[j][i], l);
      add_product<double>(1, d_, step, {columns, 0, j}, columns, {columns, step}, -1);
      scale_row(columns[step], 0, d_, 1 / sqrt(left[j]));
      for (Index i = 0; i < d_; i++) left[i] -= columns[step][i] * columns[step][i];
      left[j] = -1;
      set_lane(kept_[j], l, 1);
    }
  }

  // R moves by U'⁻¹ dC - upper_half(U'⁻¹ dC U⁻¹)' R, where dC has only the kept rows.
  void pull_back(const Members<V>& members) {
    members.read(a_.kept, 0, d_, kept_.data());
    factorize(0);
    Matrix<V> R_bar(d_, d_), &S = C_;
    members.read(a_.basis.root, 0, d_, d_, work_);
    members.read(a_.basis.scale, 0, d_, scale_.data());
    Mask<V> used{};
    for (Index i = 0; i < d_; i++) {
      used |= scale_[i] != 0;
      for (Index j = 0; j < d_; j++) {
        used |= work_[j][i] != 0;
        R_bar[i][j] = work_[j][i] * unit_[j] * kept_[i];
      }
    }
    transpose<V>(d_, d_, R_bar, work_);
    S.clear();
    add_plain_product<V>(d_, d_, d_, R_, work_, S, -1);
    for (Index i = 0; i < d_; i++) {
      std::fill_n(S[i], i, V{});
      S[i][i] /= 2;
    }
    transpose<V>(d_, d_, S, work_);
    solve<V>(U_, reciprocals_.data(), d_, work_, d_);
    transpose<V>(d_, d_, work_, S);
    fill<V>(d_, d_, S, [&](Index i, Index c) { return load(S[i] + c) + load(R_bar[i] + c); });
    solve<V>(U_, reciprocals_.data(), d_, S, d_);
    for (Index i = 0; i < d_; i++) reciprocals_[i] = 1 / unit_[i];
    for (Index i = 0; i < d_; i++) {
      for (Index j = 0; j < d_; j++)
        work_[i][j] = (S[i][j] + S[j][i]) / 2 * reciprocals_[i] * reciprocals_[j];
      work_[i][i] = alone(i) ? V{} : work_[i][i] + scale_[i] * reciprocals_[i] / 2;
      for (Index j = 0; j < d_; j++) work_[i][j] = used ? work_[i][j] : V{};
    }
    members.write(a_.cov_bar, 0, d_, d_, work_);
  }

  const CovarianceArguments& a_;
  const Index d_;
  Matrix<V> C_, U_, R_, work_;
  Vector<V> variances_, unit_, kept_, reciprocals_, scale_;
};

inline void for_covariances(const Call& call, const CovarianceArguments& a) {
  const double d = a.cov.shape[0];
  for_members<Covariance>(call, a, d, 100 + d * d * (8 + d / 8));
}

inline void covariance(const Call& call) {
  for_covariances(call, {.limits{call},
                         .basis = call.result<BasisFields>(),
                         .cov = call.argument<Field>(0),
                         .kept = call.saved<Field>(),
                         .cov_bar{}});
}

inline void covariance_pullback(const Call& call) {
  const Pullback back{call};
  for_covariances(call, {.limits{call},
                         .basis = back.result_bar<BasisFields>(),
                         .cov = call.argument<Field>(0),
                         .kept = back.saved<Field>(),
                         .cov_bar = back.bar<Field>(0)});
}

}  // namespace jaxblr::INSTRUCTION_SET
