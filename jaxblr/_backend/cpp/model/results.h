// The fields of the Python classes, in the order of their leaves, and the rules that they share.
#pragma once

#include "runtime/members.h"

namespace jaxblr::INSTRUCTION_SET {

struct RowFields {
  Field X, y, weights, mask;
  Field counts{};  // only `student_rounds` gets any: see `counts.resolved`
};

struct SummaryFields {
  Field R, z, residual, cross, rss, count, log_weight, error, status, copies;
};

struct SettingsFields {
  Field mean, scale, root, sigma, noise_dof;
};

struct PosteriorFields {
  Field factor, mean, rss, magnitude, count, offset, scale, root, sigma, noise_dof, log_evidence,
      status, origin, statuses;

  // A batch of posteriors within each member, whose axis is taken as one more batch axis.
  PosteriorFields unstacked() const {
    PosteriorFields each = *this;
    for (Field* field : {&each.factor, &each.mean, &each.rss, &each.magnitude, &each.count,
                         &each.offset, &each.scale, &each.root, &each.sigma, &each.noise_dof,
                         &each.log_evidence, &each.status, &each.origin, &each.statuses})
      *field = field->unstacked();
    return each;
  }

  // `Posterior.status_per_output`, for `count` outputs from `first` on.
  template <class V>
  void read_statuses(const Members<V>& members, Index first, Index count, V* to) const {
    if (statuses) return members.read(statuses, first, count, to);
    std::fill_n(to, count, members.read(status));
  }
};

// A prior's mean for the outputs from `first` on. It is a scalar, a column, or one for each output.
template <class V>
void read_mean(const Members<V>& members, const Field& mean, Index first, Index d, Index count,
               View<V> to) {
  if (mean.shape.size() == 2) return members.read_columns(mean, first, mean.shape[1], d, count, to);
  members.read(mean, 0, mean.size > 1 ? d : 1, 1, to);
  for (Index i = 0; i < d; i++) std::fill_n(to[i], count, V{to[mean.size > 1 ? i : 0][0]});
}

template <class V>
void read_mean(const Members<V>& members, const Field& mean, Index first, Matrix<V>& to) {
  read_mean<V>(members, mean, first, to.rows, to.columns, to);
}

constexpr double kOk = 0, kIllConditioned = 1, kImproper = 2, kInvalid = 3;
constexpr double kFit = 0, kMixture = 1, kOpaque = 2;  // `posterior.Origin`

// See `status.worst`.
template <class V>
V worst(V inherited, Mask<V> valid, Mask<V> proper, Mask<V> accurate) {
  V status = accurate ? splat<V>(kOk) : splat<V>(kIllConditioned);
  status = proper ? status : splat<V>(kImproper);
  return larger(inherited, valid ? status : splat<V>(kInvalid));
}

// The lowest of the outputs' statuses.
template <class V>
V best_status(const V* statuses, Index k) {
  V best = statuses[0];
  for (Index c = 1; c < k; c++) best = smaller(best, statuses[c]);
  return best;
}

// See `failures.alone`.
template <class V>
Mask<V> failed_alone(V status, V best) {
  return (status >= kImproper) & (status > best);
}

template <class V>
Mask<V> yes() {
  return V{} == 0;
}

template <class V>
V nan_unless(Mask<V> good) {
  return good ? splat<V>(1) : splat<V>(kNaN);
}

// `accuracy.Limits`, which explains them.
struct Limits {
  const Call& call;
  double CONSTANT(largest), CONSTANT(storage_error), CONSTANT(update_error),
      CONSTANT(cholesky_error), CONSTANT(cholesky_condition), CONSTANT(cholesky_rss),
      CONSTANT(cholesky_rss_share), CONSTANT(variance_error), CONSTANT(mean_error),
      CONSTANT(evidence_error), CONSTANT(evidence_share), CONSTANT(rank_tolerance),
      CONSTANT(pair_error), CONSTANT(longest_sum), CONSTANT(most_misfit), CONSTANT(least_variance),
      CONSTANT(mixture_condition);

  // See `accuracy.holds_variances`.
  template <class V>
  Mask<V> holds_variance(V variance) const {
    return (variance >= least_variance) & (variance * least_variance <= 1);
  }

  template <class V>
  V rounding(V n) const {
    return 0x1p-53 * (4 + sqrt(smaller(n, splat<V>(longest_sum))));
  }

  template <class V>
  V summary_error(V stored, V count) const {
    return larger(stored, smaller(splat<V>(pair_error), 0x1p-53 * (4 + sqrt(count))));
  }

  // Whether the Cholesky route gives a summary's residual.
  template <class V>
  Mask<V> keeps_residual(V error, V magnitude, V rss) const {
    return error * magnitude <= cholesky_error * rss;
  }

  // That of a summary's column with this squared norm: see `accuracy.in_range`.
  template <class V>
  V column_status(V inherited, V norm) const {
    const double big = largest * largest;
    return worst(inherited, is_finite(norm), yes<V>(),
                 (norm == 0) | ((norm > 1 / big) & (norm < big)));
  }

  template <class V>
  Mask<V> well_conditioned(V condition, V error) const {
    return (condition * error <= cholesky_error) & (condition <= cholesky_condition);
  }
};

// The matrix T of `problem.Basis`.
template <class V>
struct Basis {
  Index d;
  bool full;
  Vector<V> scale, diagonal;  // as stored, and with 1 for a flat weight
  Matrix<V> root;
  V flat_count{};

  Basis(Index d, const Field& stored_root)
      : d(d), full(stored_root), scale(d), diagonal(d), root(full ? d : 0, d) {}

  Mask<V> flat(Index j) const { return scale[j] == kInf; }

  // If each output has its own basis, this reads that of `output`.
  void read(const Members<V>& members, const Field& stored_scale, const Field& stored_root,
            Index output = 0) {
    if (stored_scale.shape.size() == 2)
      members.read(stored_scale, output * d, d, scale.data());
    else
      members.read_broadcast(stored_scale, d, scale.data());
    if (full) members.read(stored_root, output * d * d, d, d, root);
    flat_count = V{};
    for (Index j = 0; j < d; j++) {
      diagonal[j] = flat(j) ? splat<V>(1) : scale[j];
      flat_count += flat(j) ? splat<V>(1) : V{};
    }
  }

  // to = T'x, for a D × columns matrix x.
  void adjoint(View<V> x, Index columns, View<V> to) const {
    for (Index i = 0; i < d; i++)
      for_vectors<V>(0, columns, [&](Index c) {
        store(to[i] + c, full ? Vec{} : diagonal[i] * load(x[i] + c));
      });
    if (full) add_product<V>(d, columns, d, root, x, to);
  }

  // to += T u.
  void add_applied(View<V> u, Index columns, View<V> to) const {
    if (full) return add_plain_product<V>(d, columns, d, root, u, to);
    for (Index i = 0; i < d; i++)
      for_vectors<V>(0, columns, [&](Index c) {
        store(to[i] + c, load(to[i] + c) + diagonal[i] * load(u[i] + c));
      });
  }
};

}  // namespace jaxblr::INSTRUCTION_SET
