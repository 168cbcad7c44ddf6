// The best population, and each group's posterior in it: `_learning/pooled.py`.
#pragma once

#include "learning/groups.h"
#include "learning/terms/moments.h"
#include "learning/terms/search.h"

namespace jaxblr::INSTRUCTION_SET::terms {

struct PoolingConstants {
  const Call& call;
  Pooling pooling{call};
  Schedule schedule{call};
  Effort effort{call};
};

// `_learn`, and what `_result` finds for all the groups together. Its parts refer to each other.
class Population {
 public:
  const GroupModel model;
  const Maximum maximum;
  const Fit best;
  double status, unit, log_evidence;  // `unit` is NaN if the fit failed
  Dense outside;
  std::optional<Proposal> proposal;
  Nodes nodes;
  std::optional<Moments> post;
  Vector<double> mean_dof;

  Population(const Groups& groups, const PoolingConstants& constants, std::optional<double> sigma,
             const Threads& threads, bool integrate)
      : model(groups, constants.pooling, sigma, threads),
        maximum(model, constants.schedule),
        best(model, maximum.root(), model.structure.reml),
        mean_dof(model.m) {
    const Pooling& limits = constants.pooling;
    const bool accurate =
        best.noise > larger(limits.accurate_noise, limits.accurate_noise_per_row * model.n) &&
        model.condition * sqrt(model.n) < limits.sensitivity && (sigma || !model.exact);
    status = worst(kOk, !sigma || (*sigma > 0 && is_finite(*sigma)), model.determined, accurate);
    const double spoil = nan_unless<double>(status < kImproper);
    unit = model.unit * spoil;
    outside = unit * model.inverse;
    log_evidence = (best.log_evidence + model.log_jacobian(limits.reml)) * spoil;
    if (!integrate) {
      nodes.centre = 1 * best.root;
      nodes.roots.push_back(1 * best.root);
      nodes.weights = {1};
      post.emplace(model, best.root);
      return;
    }
    nodes = proposal.emplace(model, constants.effort, best.root).nodes();
    if (limits.marginal) log_evidence = (nodes.log_integral + model.log_jacobian(true)) * spoil;
    find_moments(limits.least_excess);
  }
  Population(Population&&) = delete;

  double sigma() const { return unit * sqrt(best.noise); }

  // Entry i of the weights that are v(0), v(1), ... in the frame.
  auto weight(Index i, auto v) const {
    return model.centre[i][0] +
           sum_over(model.m - i, [&](Index k) { return outside[i][i + k] * v(i + k); });
  }
  double best_mean(Index i) const {
    return weight(i, [&](Index j) { return -best.residual[j]; });
  }

 private:
  // `_integrated`.
  void find_moments(double least_excess) {
    Vector<double> variance(model.m), precision(model.m);
    post.emplace(model, nodes, [&](double weight, double, const Dense& scale) {
      const Dense half = outside * scale;
      for (Index j = 0; j < model.m; j++) {
        const double square = inner(model.m, half[j], outside[j]);
        variance[j] += weight * square;
        precision[j] += weight / square;
      }
    });
    for (Index j = 0; j < model.m; j++) {
      const double excess = variance[j] * precision[j] / deflation(post->dof) - 1;
      mean_dof[j] = smaller(post->dof, 2 + 2 / larger(least_excess, excess));
    }
  }
};

// `_posteriors`, for a block of groups.
class GroupPosteriors {
 public:
  Block data;
  LevelMoments levels;
  Vector<Vec> mean;
  Matrix<Vec> upper;  // upper'upper is the scale matrix in the frame
  Vec status{};

  GroupPosteriors(const Groups& groups, const Population& population)
      : data(groups),
        levels(population.model, *population.post),
        mean(groups.d),
        upper(groups.d, groups.d),
        groups_(groups),
        population_(population),
        model_(population.model),
        post_(*population.post),
        d_(groups.d),
        q_(model_.structure.size),
        at_maximum_(model_),
        root_(d_, d_ + q_),
        factor_(d_, d_),
        basis_(d_, d_),
        row_(d_),
        packed_(d_) {
    const Dense directions = transposed(model_.place * population.nodes.centre);
    const Dense typical = post_.origin.rest_root();
    prior_root_ =
        sqrt(post_.noise) * transposed(triangularized(tabulate(q_ + d_, d_, [&](Index i, Index j) {
          return i < q_ ? directions[i][j] : typical[j][i - q_];
        })));
    prior_basis_ = population.outside * prior_root_;
  }

  // Set `levels`. All the blocks beyond the last group with rows are alike.
  void find_levels(Index block) {
    if (block_ < model_.ranges.blocks) levels(block);
    block_ = block;
  }

  // Set the rest, after `find_levels`.
  void find_marginals() {
    data.read(block_);
    status = larger(splat<Vec>(population_.status), data.status);
    const Dense& place = model_.place;
    for (Index i = 0; i < d_; i++) row_[i] = post_.mean(i) + dot(q_, levels.means.data(), place[i]);
    for (Index i = 0; i < d_; i++)
      mean[i] = population_.weight(i, [&](Index j) { return row_[j]; });
    fill<Vec>(d_, d_ + q_, root_, [&](Index i, Index j) {
      if (j >= d_)
        return sum_over(q_, [&](Index k) { return place[i][k] * levels.root[k][j - d_]; });
      return post_.upper[j][i] +
             sum_over(q_, [&](Index k) { return place[i][k] * levels.through[k][j]; });
    });
    fill<Vec>(d_, d_, upper,
              [&](Index i, Index j) { return i <= j ? dot(d_ + q_, root_[i], root_[j]) : Vec{}; });
    cholesky(upper, d_, d_, row_.data());
  }

  // Store them in the basis of a new group.
  void write(const PosteriorFields& out) {
    invert_diagonal(upper, d_, row_.data());
    fill<Vec>(d_, d_, basis_, [&](Index i, Index j) { return splat<Vec>(prior_root_[i][j]); });
    solve_transposed<Vec>(upper, row_.data(), d_, basis_, d_);
    fill<Vec>(d_, d_, factor_, [&](Index i, Index j) { return basis_[d_ - 1 - i][d_ - 1 - j]; });
    fill<Vec>(d_, d_, basis_,
              [&](Index i, Index j) { return splat<Vec>(prior_basis_[i][d_ - 1 - j]); });
    const Vec sigma = splat<Vec>(population_.unit * sqrt(post_.noise)), dof = splat<Vec>(post_.dof);
    store(out, basis_, factor_, sigma, dof, smaller(data.count, dof),
          post_.integrated ? kMixture : kFit);
  }

  // `integrated.stored`, with the evidence of the maximum.
  void store(const PosteriorFields& whole, const Matrix<Vec>& basis, const Matrix<Vec>& R,
             Vec sigma, Vec dof, Vec n, double origin) {
    const Fit& best = population_.best;
    const double variance = std::pow(population_.sigma(), 2);
    at_maximum_.log_det = {};
    at_maximum_(model_.strip(block_), best.upper);
    const Vec explained = sum_over(q_, [&](Index i) {
      const Vec entry = dot(d_ + 1, at_maximum_.coupling[i], best.residual.data());
      return entry * entry;
    });
    for (Index j = 0; j < d_; j++) row_[j] = splat<Vec>(population_.best_mean(j));
    const Vec rss =
        data.squares([&](Index j) { return row_[j]; }) / variance - explained / best.noise;
    const Vec jacobian = data.log_weight - at_maximum_.log_det.value() - data.count * log(variance);
    const Vec evidence =
        (jacobian - data.count * kLogTwoPi - rss) / 2 * nan_unless<Vec>(status < kImproper);
    const Vec size = data.squares([&](Index j) { return model_.centre[j][0]; });
    LogSum<Vec> log_det;
    for (Index i = 0; i < d_; i++) log_det.add(R[i][i]);

    const PosteriorFields out = whole.unstacked();
    const Members<Vec> to = groups_.lanes(whole.status, block_);
    const Vec one = splat<Vec>(1);
    packed_.write(to, out.factor, 0, R);
    to.write(out.mean, 0, d_, mean.data());
    to.write(out.rss, n);
    to.write(out.magnitude, sqrt(size / variance));
    to.write(out.count, n);
    to.write(out.offset, evidence - density_(n, n, dof - n) + n * log(sigma) + log_det.value());
    to.write(out.scale, 0, d_, &one, 0);
    to.write(out.root, 0, d_, d_, basis);
    to.write(out.sigma, sigma);
    to.write(out.noise_dof, dof - n);
    to.write(out.log_evidence, evidence);
    to.write(out.status, status);
    to.write(out.origin, splat<Vec>(origin));
  }

 private:
  const Groups& groups_;
  const Population& population_;
  const GroupModel& model_;
  const Moments& post_;
  const Index d_, q_;
  Index block_ = -1;
  Dense prior_root_, prior_basis_;
  Levels at_maximum_;
  Matrix<Vec> root_, factor_, basis_;
  Vector<Vec> row_;
  Packed<Vec> packed_;
  StudentDensity density_;
};

// Call f(posteriors, block) for every block, after its `find_levels`.
inline void for_groups(const Groups& groups, const Population& population,
                       const std::function<void(GroupPosteriors&, Index)>& f) {
  const double work = (3 + population.nodes.roots.size()) * 3 * population.model.level_work();
  Ranges{population.model.ranges.threads, groups.blocks()}.run(
      work, [&](Index, Index first, Index last) {
        GroupPosteriors posteriors(groups, population);
        for (Index block = first; block < last; block++) {
          posteriors.find_levels(block);
          f(posteriors, block);
        }
      });
}

}  // namespace jaxblr::INSTRUCTION_SET::terms
