// The operation behind `learn_pooled`, which `_learning/pooled.py` defines. This file is compiled
// once for each instruction set.
#include "learning/pooled_mixture.h"
#include "learning/pooled_search.h"

namespace jaxblr::INSTRUCTION_SET {
namespace pooling {
namespace {

struct Constants {
  const Call& call;
  PoolingLimits limits{call};
  Schedule schedule{call};
  Effort effort{call};
  double CONSTANT(noise_floor);
  bool CONSTANT(diagonal), CONSTANT(reml), CONSTANT(integrate), CONSTANT(marginal);
};

struct PooledFields {
  Field mean, scale, root, sigma, noise_dof;
  PosteriorFields posterior;
  Field log_evidence, converged, steps, block_scales, mean_cov, mean_dof;
};

struct MaximumFields {
  Field x, spread, converged, steps, axes, centre, width;
};

struct Arguments {
  Constants constants;
  Design design;
  SummaryFields summaries;
  Field sigma;
  PooledFields result;
  MaximumFields saved;

  explicit Arguments(const Call& call)
      : constants{call},
        summaries(call.argument<SummaryFields>(0)),
        sigma(call.argument<Field>(1)),
        result(call.argument<PooledFields>(2)),
        saved(call.argument<MaximumFields>(3)) {
    const auto varying = call.list("varying");
    design.varying.assign(varying.begin(), varying.end());
    design.diagonal = constants.diagonal;
    design.integrate = constants.integrate;
    design.reml = constants.reml, design.q = std::max<long>(design.varying.size(), 1);
    for (long i = 0; i < design.q; i++)
      for (long j = i; j < (design.diagonal ? i + 1 : design.q); j++)
        design.entries.emplace_back(i, j);
  }
};

// `pooled._learn` and `pooled._result`, for one member of the batch.
void learn(const Arguments& a, const Threads& threads, long member) {
  const Members<double> one(member, member + 1);
  const PoolingLimits& limits = a.constants.limits;
  const Summaries summaries(a.summaries, member);
  Groups data(summaries, a.design, limits, a.constants.noise_floor, threads);
  const double sigma = a.sigma ? one.read(a.sigma) : 1;
  if (a.sigma) data.noise = std::pow(sigma / data.unit, 2);
  const Model model{data, a.design};
  const Search best(model, a.constants.schedule);
  const Population found(model, best.spread, best.x.data());

  const bool accurate =
      found.noise > larger(limits.accurate_noise, limits.accurate_noise_per_row * data.rows) &&
      data.condition * sqrt(data.rows) < limits.sensitivity;
  const double status = worst(kOk, sigma > 0 && is_finite(sigma), data.determined, accurate);
  const double spoil = nan_unless<double>(status < kImproper), unit = data.unit * spoil;
  const double noise = unit * sqrt(found.noise);
  const long d = data.d, q = a.design.q;
  const Dense shift =
      solved(data.R, tabulate(d, 1, [&](long i, long) { return found.residual[i]; }));
  const Dense mean =
      tabulate(d, 1, [&](long i, long) { return data.centre[i][0] - unit * shift[i][0]; });
  const Dense mean_root = solved(data.R, noise * found.V);
  const Dense root =
      tabulate(d, d, [&](long i, long j) { return j < q ? noise * found.root[i][j] : 0; });

  const PooledFields& out = a.result;
  one.write(out.mean, 0, d, 1, mean), one.write(out.root, 0, d, d, root);
  const Dense columns = transposed(root);
  for (long i = 0; i < d; i++) one.write(out.scale, column_norm(columns, i), i);
  one.write(out.sigma, noise);
  one.write(out.log_evidence, found.log_evidence * spoil);
  one.write(out.converged, best.top.converged && status < kImproper);
  one.write(out.steps, best.top.steps);
  one.write(out.mean_cov, 0, d, d, mean_root * transposed(mean_root));
  one.write(a.saved.x, 0, best.x.size(), best.x.data()),
      one.write(a.saved.spread, 0, d, q, best.spread);
  one.write(a.saved.converged, best.top.converged), one.write(a.saved.steps, best.top.steps);

  const PosteriorFields each = out.posterior.unstacked();
  const Ranges all{threads, summaries.blocks()};
  all.run(1000 + 10 * Widened::work(d, d), [&](long, long first, long last) {
    Posteriors posteriors(model, found, mean, unit);
    for (long block = first; block < last; block++)
      posteriors.write(block, summaries.lanes(out.posterior.status, block), each,
                       larger(splat<Vec>(status), summaries.status(block)));
  });
  if (!a.design.integrate) return;

  const Mixture mixture(model, a.constants.effort, best.unit(), found);
  const Dense second = mixture.write(summaries, out.posterior, each, unit);
  one.write(out.mean_cov, 0, d, d, second * transposed(second));
  one.write(out.mean_dof, 0, d, mixture.mean_dof().data());
  if (a.constants.marginal) one.write(out.log_evidence, mixture.log_integral * spoil);
  one.write(a.saved.axes, 0, d, q, mixture.axes);
  one.write(a.saved.centre, 0, model.shape_size(), mixture.centre.data());
  one.write(a.saved.width, 0, model.shape_size(), mixture.width.data());
}

}  // namespace
}  // namespace pooling

void learn_pooled(const Call& call) {
  const pooling::Arguments arguments(call);
  call.threads.run(call.members, 1e5 * call.members, [&] {
    return [&](long member) { pooling::learn(arguments, call.threads, member); };
  });
}

}  // namespace jaxblr::INSTRUCTION_SET
