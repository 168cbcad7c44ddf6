// A scale for each block of weights, as a model of terms: `_learning/blocks.py`.
#pragma once

#include "learning/chains/blocks.h"
#include "learning/chains/moments.h"
#include "learning/found.h"
#include "learning/integrated.h"
#include "learning/terms/grid.h"
#include "learning/terms/moments.h"
#include "learning/terms/rival.h"
#include "learning/terms/search.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// `blocks.constants`.
struct BlockConstants {
  const Call& call;
  single::ReductionConstants reduction{call};
  double CONSTANT(rounding), CONSTANT(exact_noise), CONSTANT(floored), CONSTANT(rank_ridge),
      CONSTANT(zero_entry), CONSTANT(rank_tolerance), CONSTANT(half_cauchy), CONSTANT(flat_tail);
  bool CONSTANT(summarized), CONSTANT(learn_noise);
  std::span<const double> blocks = call.list("blocks");
};

// `_as_terms`. The flat columns have been projected out, so here they are columns of zeros.
class BlockModel : public Model {
 public:
  std::vector<double> x_unit, ranks;
  double y_unit;  // in the units of the reduction
  bool exact, separate = true;

  // The reduction must be projected, with a unit for each column, and not rotated.
  BlockModel(const single::Reduction<double>& reduced, const BlockConstants& constants,
             double sigma, double dof, const Threads& threads)
      : Model(Structure(std::vector<double>(std::ranges::max(constants.blocks) + 1, 1), 0, true),
              reduced.d, {threads, 0}),
        x_unit(structure.size),
        ranks(structure.size) {
    const Index p = structure.size, count = reduced.count;
    n = reduced.n;
    counts.resize(p);
    for (Index j = 0; j < m; j++) {
      effect.push_back(block_of(reduced.T, constants, j));
      if (!reduced.useful(j)) continue;
      counts[effect[j]]++;
      x_unit[effect[j]] += std::pow(reduced.x_unit[j], 2);
    }
    const double used = std::ranges::count_if(counts, [](double columns) { return columns > 0; });
    for (Index b = 0; b < p; b++) {
      counts[b] = larger(counts[b], 1.0);
      x_unit[b] = sqrt(x_unit[b] / counts[b]);
      signal.push_back(counts[b] * larger(used, 1.0) / larger(n, 1.0));
    }
    const double squares =
        sum_over(count, [&](Index i) { return std::pow(reduced.rows[i][reduced.z], 2); });
    const double size = single::or_one(squares + reduced.rss);
    y_unit = sqrt(size / larger(n, 1.0));
    rows = tabulate(count + 1, m + 1, [&](Index i, Index j) {
      if (i == count || (j < m && !reduced.useful(j))) return 0.0;
      if (j == m) return reduced.rows[i][reduced.z] / y_unit;
      return reduced.rows[i][j] * reduced.x_unit[j] / x_unit[effect[j]];
    });
    gram = Dense(m + 1, m + 1);
    add_product<double>(m + 1, m + 1, count, rows, rows, gram);
    find_ranks(constants);

    exact = reduced.rss <= std::pow(constants.rank_tolerance, 2);
    const double floor = exact ? constants.exact_noise * size * larger(spare, 1.0) : 0;
    rows[count][m] = sqrt(reduced.rss + floor) / y_unit;
    gram[m][m] += std::pow(rows[count][m], 2);
    if (constants.learn_noise) return;
    noise = std::pow(sigma / reduced.y_unit / y_unit, 2);
    noise_dof = dof;
  }

 private:
  // `membership`, for column j of the basis.
  Index block_of(const Basis<double>& T, const BlockConstants& constants, Index j) {
    if (T.flat(j)) return 0;
    if (!T.full) return constants.blocks[j];
    for (Index i = largest_.size(); i < m; i++) {
      largest_.push_back(0);
      for (Index c = 0; c < m; c++)
        if (!T.flat(c)) largest_[i] = larger(largest_[i], abs(T.root[i][c]));
    }
    Index block = -1;
    for (Index i = 0; i < m; i++) {
      if (!(abs(T.root[i][j]) > constants.zero_entry * largest_[i])) continue;
      separate &= block < 0 || block == constants.blocks[i];
      block = constants.blocks[i];
    }
    return std::max<Index>(block, 0);
  }

  void find_ranks(const BlockConstants& constants) {
    auto ridge = [&](Index j) { return constants.rank_ridge * single::or_one(gram[j][j]); };
    auto raised = [&](Index i, Index j) { return gram[i][j] + (i == j ? ridge(j) : 0); };
    const Dense inverse = inverted(cholesky_factor(tabulate(m, m, raised)), m);
    for (Index j = 0; j < m; j++)
      ranks[effect[j]] += 1 - inner(m, inverse[j], inverse[j]) * ridge(j);
    spare = n - sum_over(structure.size, [&](Index b) { return ranks[b]; });
    for (Index b = 0; b < structure.size; b++) {
      const bool finite = x_unit[b] > 0 && ranks[b] > smaller(counts[b], 3.0) - 0.45;
      tail.push_back(spare > 0.5 && finite ? constants.flat_tail : constants.half_cauchy);
    }
  }

  std::vector<double> largest_;  // entry of each row of the prior's root
};

// `maximum`, for one member.
inline void search_blocks(const Call& call, Index member) {
  const BlockConstants constants{call};
  const Data data(call, 0, constants.summarized);
  const auto given = call.argument<SettingsFields>(1);
  const Members<double> one(member, member + 1);
  single::Reduction<double> reduced(constants.reduction, data, given, true, false);
  reduced.project(one);
  double repeats = 0;
  if (constants.learn_noise && reduced.rss <= std::pow(constants.reduction.gap, 2)) {
    reduced.rotate();
    repeats = reduced.repeats(constants.rounding);
    reduced.project(one);
  }
  reduced.n -= repeats;
  const double sigma = one.read(given.sigma), dof = one.read(given.noise_dof);
  const BlockModel model(reduced, constants, sigma, given.noise_dof ? dof : kInf, call.threads);
  const Schedule schedule{call};
  const Maximum maximum(model, schedule);
  const Fit best(model, maximum.root(), true);

  const Index p = model.structure.size;
  const bool informed = reduced.n > 0;
  const double noise = sqrt(best.noise),
               sd = constants.learn_noise ? noise * model.y_unit * reduced.y_unit : sigma;
  std::vector<double> factors(p + 1, 1), free(p + 1);
  for (Index b = 0; b < p; b++) {
    if (!informed || !(model.x_unit[b] > 0)) continue;
    factors[b] = sd * abs(best.root[b][b]) / model.x_unit[b];
    free[b] = factors[b] != 0;
  }
  if (informed && constants.learn_noise) {
    factors[p] = sd / sigma;
    free[p] = !model.exact || noise > constants.floored;
  }
  const double converged = maximum.top.converged || !informed,
               steps = informed ? maximum.top.steps : 0;
  single::FoundFields(call).write<double>(
      one, {factors.data(), free.data(), p, converged, steps, repeats}, reduced,
      sigma * nan_unless<double>(model.separate), dof,
      [&](Index j) { return Index(constants.blocks[j]); });
}

// `_sampled`.
inline Integral sampled(const Call& call, const Model& model, const Dense& best,
                        const std::vector<double>& precisions) {
  const Nodes nodes = Rivalry(call, model).nodes(best);
  double condition = 0;
  Moments post(model, nodes, [&](double weight, double noise, const Dense& scale) {
    condition +=
        weight * sum_over(model.m, [&](Index j) { return scale[j][j] * model.gram[j][j]; }) / noise;
  });
  Integral found{std::move(post.upper), {}, {}, post.noise, condition};
  for (Index j = 0; j < model.m; j++) found.mean.push_back(post.mean(j));
  for (Index b = 0; b < model.structure.size; b++) {  // `integrated.central`
    double left = 0, total = 0;
    for (size_t g = 0; g < nodes.roots.size(); g++) {
      if (!(nodes.weights[g] > 0)) continue;
      const double ratio = std::pow(nodes.roots[g][b][b], 2);
      const double share = nodes.weights[g] / (1 + ratio * precisions[b]);
      left += share;
      total += share * ratio;
    }
    found.ratios.push_back(total / left);
  }
  return found;
}

// `_integrate`, for one member.
inline void integrate_blocks(const Call& call, Index member) {
  struct Best {
    Field multipliers, sigma;
  };
  const BlockConstants constants{call};
  const Limits& limits = constants.reduction.limits;
  const single::IntegralFields fields(call, constants.summarized, 3);
  const auto best = call.argument<Best>(2);
  const Members<double> one(member, member + 1);
  single::Reduction<double> reduced(constants.reduction, fields.data, fields.given, true, false);
  reduced.project(one);
  const double repeats = one.read(fields.plain.repeats);
  reduced.n -= repeats;
  const double dof = fields.given.noise_dof ? one.read(fields.given.noise_dof) : kInf;
  const BlockModel model(reduced, constants, one.read(fields.given.sigma), dof, call.threads);

  const Index d = model.m, p = model.structure.size;
  Dense root(p, p);
  std::vector<double> precisions(p);
  for (Index b = 0; b < p; b++) {
    root[b][b] = fmin(one.read(best.multipliers, b) * model.x_unit[b] / one.read(best.sigma), 1e70);
    precisions[b] = model.counts[b] / larger(model.ranks[b], 1.0);
  }
  const double posterior_dof = model.n + (model.noise ? model.noise_dof : 0);
  const double size = 1 / (model.y_unit * model.y_unit);
  const Grid::Constants grid{call};
  const bool on_grid = p <= grid.grid_effects && d <= grid.grid_columns;
  single::Mixture<double> mixture(fields, limits, reduced, d, 0);
  if (!on_grid && d <= call.constant("most_features") && posterior_dof > 0 &&
      one.read(fields.plain.status) < kImproper && !hardly_interact({call}, model)) {
    BlockWalk walk(call, reduced, model, model.x_unit);
    const double sigma = one.read(fields.given.sigma) / reduced.y_unit;
    return single::ChainMoments(call, walk)
        .write(one, sigma, constants.learn_noise ? 0 : dof, repeats, mixture);
  }
  const Integral post =
      on_grid ? Grid(grid, model, reduced.rss * size, size).integral(posterior_dof, precisions)
              : sampled(call, model, root, precisions);

  const double noise = post.noise * model.y_unit * model.y_unit;
  const Dense precision_root = solved_transposed(post.upper, identity(d));
  for (Index j = 0; j < d; j++) {
    const double x_unit = single::or_one(model.x_unit[model.effect[j]]);
    mixture.ratio[j] = post.ratios[model.effect[j]] / std::pow(x_unit, 2);
    if (reduced.T.flat(j)) continue;
    const double unit = model.y_unit * reduced.y_unit / x_unit;
    for (Index i = j; i < d; i++) {
      mixture.rows[i][j] = precision_root[i][j] / unit;
      mixture.rows[i][d] += precision_root[i][j] * post.mean[j];
    }
  }
  mixture.begin(0, noise, 0);
  mixture.add_rows(d);
  mixture.write(one, noise, posterior_dof, repeats,
                limits.rounding<double>(d) * post.condition < limits.variance_error);
}

}  // namespace jaxblr::INSTRUCTION_SET::terms
