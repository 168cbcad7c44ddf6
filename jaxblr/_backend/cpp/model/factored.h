// Stored posteriors, unpacked for computing.
#pragma once

#include "linalg/triangular.h"
#include "model/results.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET {

// Posteriors unpacked into lanes: see `posterior.Factored`.
template <class V>
class Factored {
 public:
  const long d, k, factors, outputs;  // `outputs` share each factor
  Basis<V> T;
  Matrix<V> mean, R;
  Vector<V> reciprocals, spread, sigma, statuses;
  V status{}, best{}, dof{};  // the worst status of an output, and the best

  Factored(const PosteriorFields& post, bool with_factor = true)
      : d(post.mean.shape[0]),
        k(post.mean.shape[1]),
        factors(post.sigma.size),
        outputs(k / factors),
        T(d, with_factor ? post.root : Field{}),
        mean(d, k),
        R(with_factor ? d : 0, d),
        reciprocals(d),
        spread(k),
        sigma(k),
        statuses(k),
        post_(post),
        packed_(d) {}

  void read(const Members<V>& members) {
    status = members.read(post_.status);
    statuses[0] = status;
    if (k > 1) post_.read_statuses(members, 0, k, statuses.data());
    best = best_status(statuses.data(), k);
    const V good = nan_unless<V>(best < kImproper);
    T.read(members, post_.scale, post_.root);
    members.read(post_.mean, 0, d, k, mean);
    members.read_broadcast(post_.sigma, k, sigma.data());
    for (long c = 0; c < k; c++) spread[c] = nan_unless<V>(statuses[c] < kImproper);
    if (any(status >= kImproper))
      fill<V>(d, k, mean, [&](long i, long c) { return load(mean[i] + c) * load(&spread[c]); });
    const V prior_dof = members.read(post_.noise_dof);
    dof = prior_dof * good;
    if (!any(prior_dof != kInf)) return;
    const V free = members.read(post_.count) - T.flat_count;
    for (long c = 0; c < k; c++)
      spread[c] *= sqrt(noise_ratio(members.read(post_.rss, c), free, prior_dof));
    dof = (prior_dof + free) * good;
  }

  void read_factor(const Members<V>& members, long factor) {
    if (factor && post_.scale.shape.size() == 2) T.read(members, post_.scale, post_.root, factor);
    packed_.read(members, post_.factor, factor, R);
    invert_diagonal(R, d, reciprocals.data());
  }

  // to = R'⁻¹T'x, whose columns have the products x'cov x at unit spread.
  void whiten(View<V> x, long columns, View<V> to) const {
    T.adjoint(x, columns, to);
    solve_transposed<V>(R, reciprocals.data(), d, to, columns);
  }

 private:
  const PosteriorFields& post_;
  Packed<V> packed_;
};

}  // namespace jaxblr::INSTRUCTION_SET
