// Stored posteriors, unpacked for computing.
#pragma once

#include "linalg/triangular.h"
#include "model/results.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET {

// The most outputs that a kernel takes at once. Many that share one factor are cut into blocks.
inline Index outputs_at_once(const PosteriorFields& post) {
  const Index d = post.mean.shape[0], k = post.mean.shape[1];
  return post.sigma.size > 1 ? k : std::min(k, 24 * std::clamp<Index>(d / 6, 20, 40));
}

// Posteriors unpacked into lanes: see `posterior.Factored`.
template <class V>
class Factored {
 public:
  const Index d, all, factors;  // `all` is the number of outputs
  Index first = 0, k, outputs;  // k of them are read, from `first` on, and `outputs` share a factor
  Basis<V> T;
  Matrix<V> mean, R;
  Vector<V> reciprocals, spread, sigma, statuses;
  V status{}, best{}, dof{};  // the worst status of an output, and the best

  Factored(const PosteriorFields& post, bool with_factor = true, Index most_outputs = LONG_MAX)
      : d(post.mean.shape[0]),
        all(post.mean.shape[1]),
        factors(post.sigma.size),
        k(std::min(all, most_outputs)),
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

  // Read a block of outputs. Only in the first do `best` and `dof` speak for all the others too.
  void read(const Members<V>& members, Index block = 0, bool with_mean = true) {
    first = block * mean.columns;
    if (mean.columns < all) outputs = k = std::min(mean.columns, all - first);
    statuses[0] = status = members.read(post_.status);
    if (all > 1) post_.read_statuses(members, first, k, statuses.data());
    best = any(status >= kImproper) ? best_status(statuses.data(), k) : status;
    for (Index c = k; c < all && !first && post_.statuses && any(best >= kImproper); c++)
      best = smaller(best, members.read(post_.statuses, c));
    const V good = nan_unless<V>(best < kImproper);
    T.read(members, post_.scale, post_.root);
    members.read_broadcast(post_.sigma, k, sigma.data());
    for (Index c = 0; c < k; c++) spread[c] = nan_unless<V>(statuses[c] < kImproper);
    if (with_mean) members.read_columns(post_.mean, first, all, d, k, mean);
    if (with_mean && any(status >= kImproper))
      fill<V>(d, k, mean, [&](Index i, Index c) { return load(mean[i] + c) * load(&spread[c]); });
    const V prior_dof = members.read(post_.noise_dof);
    dof = prior_dof * good;
    if (!any(prior_dof != kInf)) return;
    const V free = members.read(post_.count) - T.flat_count;
    members.read(post_.rss, first, k, spread.data());
    for_vectors<V>(0, k, [&](Index c) {
      const Vec ratio = noise_ratio(load(&spread[c]), free - Vec{}, prior_dof - Vec{});
      store(&spread[c], sqrt(ratio) * nan_unless<Vec>(load(&statuses[c]) < kImproper));
    });
    dof = (prior_dof + free) * good;
  }

  // It returns false if the factor is still there from another block.
  bool read_factor(const Members<V>& members, Index factor) {
    if (mean.columns < all && std::exchange(member_, members.index[0]) == members.index[0])
      return false;
    if (factor && post_.scale.shape.size() == 2) T.read(members, post_.scale, post_.root, factor);
    packed_.read(members, post_.factor, factor, R);
    invert_diagonal(R, d, reciprocals.data());
    return true;
  }

  // to = R'⁻¹T'x, whose columns have the products x'cov x at unit spread.
  void whiten(View<V> x, Index columns, View<V> to) const {
    T.adjoint(x, columns, to);
    solve_transposed<V>(R, reciprocals.data(), d, to, columns);
  }

 private:
  const PosteriorFields& post_;
  Packed<V> packed_;
  Index member_ = -1;
};

// `for_members` for a kernel that takes members and the number of a block of their outputs. Each
// output adds `output_work` cycles.
template <template <class> class Kernel, class Arguments>
void for_output_blocks(const Call& call, const Arguments& a, double work, double output_work,
                       bool lanes = true) {
  const Index d = a.post.mean.shape[0], k = a.post.mean.shape[1];
  const Index blocks = ceil_div(k, outputs_at_once(a.post));
  work += k * output_work;
  if (blocks == 1) return for_members<Kernel>(call, a, d, work, lanes);
  call.threads.run(call.members * blocks, call.members * work, [&] {
    return [blocks, kernel = Kernel<double>(a)](Index i) mutable {
      kernel({i / blocks, i / blocks + 1}, i % blocks);
    };
  });
}

}  // namespace jaxblr::INSTRUCTION_SET
