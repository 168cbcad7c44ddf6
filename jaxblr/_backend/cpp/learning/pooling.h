// The operations behind `learn_pooled`: `pooled.py` and `independent.py` of `_learning/`.
#pragma once

#include "learning/noises.h"

namespace jaxblr::INSTRUCTION_SET::terms {

struct PopulationFields {
  struct Pooled {
    SettingsFields settings;
    PosteriorFields posterior;
    Field log_evidence, converged, steps, block_scales, tail_dof, row_weights, mean_cov, mean_dof;
  } learned;
  Field status, mean, deviations;
  struct Blocked {
    Field root, root_factor, through, rest, rest_factor;
  } factor;
  Field noise, dof;
  struct Joint {
    Field ZZ, ZX, gram, spread, outside, roots, weights, noises;
  } joint;
};

struct SavedFields {
  Field x, spread, converged, steps, directions, centre, width, order;
  Field slope;  // groups have none
};

// One member's population, and the storing of its result.
class PoolingMember {
 public:
  PoolingMember(const Call& call, Index member)
      : call_(call),
        constants_{call},
        fields_(call.argument<GroupFields>(0)),
        out_(call.result<PopulationFields>()),
        groups_{fields_, member},
        one_(member, member + 1) {
    if (const Field held = call.argument<Field>(1)) sigma_ = one_.read(held);
  }

  // `pooled._learn`.
  void with_shared_noise() const {
    const Population population = fit(constants_.pooling.integrate);
    write_population(population);
    write_saved(population, call_.saved<SavedFields>());
    for_groups(groups_, population, [&](GroupPosteriors& each, Index block) {
      write_levels(population, each.levels, block);
      if (!out_.learned.posterior.status) return;
      each.find_marginals();
      each.write(out_.learned.posterior);
    });
  }

  // `independent._alternate`.
  void with_independent_noises() {
    const NoiseConstants constants{call_};
    const Index d = groups_.d;
    Noises noises(groups_, constants, sigma_);
    groups_.precisions = noises.precisions.data();
    auto observe = [&](const Population& population, auto then) {
      for_groups(groups_, population, [&](GroupPosteriors& each, Index block) {
        Matrix<Vec> whitened(d, d);
        each.find_marginals();
        noises.observe(population, each, block, whitened);
        then(each, block, whitened);
      });
      noises.variance = std::pow(population.sigma(), 2);
    };
    auto nothing = [](GroupPosteriors&, Index, const Matrix<Vec>&) {};
    noises.improve();
    for (int round = 0; round < constants.rounds; round++) {
      observe(fit(false), nothing);
      noises.improve();
    }

    // Each group's dof is at most that of all together, which a first pass finds.
    const Population population = fit(constants_.pooling.integrate);
    observe(population, nothing);
    const Vec most = splat<Vec>(larger(noises.all_dofs(), 1.0));
    const double sigma = population.unit * sqrt(population.post->noise);
    const double status = noises.accurate() ? kOk : kIllConditioned;
    Matrix<Vec> eye(d, d);
    for (Index i = 0; i < d; i++) eye[i][i] = splat<Vec>(1);
    observe(population, [&](GroupPosteriors& each, Index block, const Matrix<Vec>& whitened) {
      const Vec dof = smaller(noises.posterior_dof(block), most);
      each.status = larger(each.status, splat<Vec>(status));
      each.store(out_.learned.posterior, student_root(population, each, whitened, dof), eye,
                 sigma / sqrt(noises.precisions[block]), dof, Vec{}, kOpaque);
      write_levels(population, each.levels, block);
    });
    write_population(population);
    one_.write(out_.learned.settings.noise_dof, noises.dof);
    one_.write(out_.learned.log_evidence, population.log_evidence + noises.integration_gain(sigma));
  }

 private:
  Population fit(bool integrate) const {
    return {groups_, constants_, sigma_, call_.threads, integrate};
  }

  void write(const Field& field, const Dense& A, Index from = 0) const {
    one_.write(field, from, A.rows, A.columns, A);
  }

  void write(const Field& field, const auto& values) const {
    for (size_t i = 0; i < values.size(); i++) one_.write(field, values[i], i);
  }

  // `pooled._result`, without the groups' parts.
  void write_population(const Population& population) const {
    const GroupModel& model = population.model;
    const Moments& post = *population.post;
    const Index d = model.m, q = model.structure.size;
    const auto& learned = out_.learned;
    const Dense between = population.sigma() * model.spread * population.best.root;
    for (Index i = 0; i < d; i++) {
      one_.write(learned.settings.mean, population.best_mean(i), i);
      one_.write(learned.settings.scale, sqrt(inner(q, between[i], between[i])), i);
      one_.write(out_.mean, population.weight(i, [&](Index j) { return post.mean(j); }), i);
    }
    write(learned.settings.root,
          tabulate(d, d, [&](Index i, Index j) { return j < q ? between[i][j] : 0; }));
    one_.write(learned.settings.sigma, population.sigma());
    one_.write(learned.log_evidence, population.log_evidence);
    one_.write(learned.converged,
               population.maximum.top.converged && population.status < kImproper);
    one_.write(learned.steps, population.maximum.top.steps);
    const Dense error = population.outside * tabulate(d, d + 1, [&](Index i, Index j) {
                          return j < d ? post.upper[j][i] / sqrt(deflation(post.dof))
                                       : post.mean(i) + population.best.residual[i];
                        });
    write(learned.mean_cov, error * transposed(error));
    one_.write(learned.mean_dof, 0, d, population.mean_dof.data());
    if (!out_.status) return;

    one_.write(out_.status, population.status);
    write(out_.factor.rest, population.outside * transposed(post.upper));
    one_.write(out_.noise, population.unit * sqrt(post.noise));
    one_.write(out_.dof, post.dof);
    const auto& joint = out_.joint;
    write(joint.gram, tabulate(d + 1, d + 1, [&](Index i, Index j) {
            return model.gram[std::min(i, j)][std::max(i, j)];
          }));
    write(joint.spread, population.unit * model.spread);
    write(joint.outside, population.outside);
    const Nodes& nodes = population.nodes;
    for (Index g = 0; g < joint.weights.size; g++) {
      const bool used = g < std::ssize(nodes.weights) && nodes.weights[g] > 0;
      const double noise = !used ? 0 : post.integrated ? nodes.fits[g].noise : post.noise;
      write(joint.roots, used ? nodes.roots[g] : nodes.centre, g * q * q);
      one_.write(joint.weights, used ? nodes.weights[g] : 0, g);
      one_.write(joint.noises, noise / deflation(post.dof), g);
    }
  }

  // A block's part of the factor and of the joint posterior, in the original units.
  void write_levels(const Population& population, const LevelMoments& levels, Index block) const {
    if (!out_.status) return;
    const GroupModel& model = population.model;
    const std::span<const double> varying = constants_.pooling.varying;
    const Index d = model.m, q = model.structure.size;
    const Matrix<Vec> values(q, d);
    auto write_changed = [&](const Field& field, Index columns, View<Vec> from) {
      fill<Vec>(q, columns, values, [&](Index i, Index j) {
        const double* row = model.spread[varying.empty() ? 0 : Index(varying[i])];
        return population.unit * sum_over(q, [&](Index k) { return row[k] * from[k][j]; });
      });
      groups_.write(field, block, q, columns, values);
    };
    write_changed(out_.deviations, 1, {levels.means.data(), 1});
    write_changed(out_.factor.root, q, levels.root);
    write_changed(out_.factor.through, d, levels.through);
    groups_.write(out_.joint.ZZ, block, q, q, model.strip(block));
    groups_.write(out_.joint.ZX, block, q, d + 1, model.strip(block).from(0, q));
  }

  void write_saved(const Population& population, const SavedFields& saved) const {
    write(saved.x, population.maximum.x);
    write(saved.spread, population.maximum.spread);
    one_.write(saved.converged, population.maximum.top.converged);
    one_.write(saved.steps, population.maximum.top.steps);
    if (!population.proposal) return;
    write(saved.directions, population.proposal->axes.directions);
    write(saved.centre, population.proposal->centre);
    write(saved.width, population.proposal->width);
    write(saved.order, population.proposal->order);
  }

  const Call& call_;
  const PoolingConstants constants_;
  const GroupFields fields_;
  const PopulationFields out_;
  Groups groups_;
  const Members<double> one_;
  std::optional<double> sigma_;
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
