// The operation of `_learning/relevance_mixture.py`, which explains it. It takes one member at a
// time, with the nodes of the grid in the lanes of a vector. The flat weights are projected out,
// so here their columns are zero and have nothing to do with the rest.
#include "learning/integrated.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

struct RelevanceArguments {
  enum { kData, kGiven, kTop, kPlain };
  struct Constants {
    const Call& call;
    ReductionConstants reduction{call};
    double CONSTANT(rounds), CONSTANT(damping), CONSTANT(nodes), CONSTANT(below), CONSTANT(above),
        CONSTANT(least_precision), CONSTANT(flat_share);
    bool CONSTANT(summarized), CONSTANT(learn_noise);
  } constants;
  IntegralFields fields;
  SettingsFields top;

  explicit RelevanceArguments(const Call& call)
      : constants{call},
        fields(call, constants.summarized, kPlain),
        top(call.argument<SettingsFields>(kTop)) {
    if (Index(constants.nodes) % kWidth) Call::mismatch();
  }
};

double log_inflation(double dof) {
  const double inverse = 1 / larger(dof, 1.0);
  return 2 * inverse + 4.0 / 3 * inverse * inverse;
}

class RelevanceMixture {
 public:
  explicit RelevanceMixture(const RelevanceArguments& a)
      : a_(a),
        c_(a.constants),
        d_(a.fields.data.d),
        w_(Matrix<double>::padded(d_)),
        nodes_(c_.nodes),
        reduced_(std::make_unique<Reduction<double>>(c_.reduction, a.fields.data, a.fields.given,
                                                     true, true)),
        mixture_(a.fields, c_.reduction.limits, *reduced_, d_, 0),
        G_(d_, w_ + 1),
        factor_(d_, 2 * w_),
        cov_(d_, d_),
        moves_(d_, d_),
        between_(d_, d_),
        grid_(3, nodes_),
        ratio_(d_),
        next_(d_),
        mean_(d_),
        excess_(d_),
        row_(d_),
        odds_(3, d_) {}

  void operator()(const Members<double>& one) {
    Reduction<double>& reduced = *reduced_;
    reduced.project(one);
    const double repeats = one.read(a_.fields.plain.repeats);
    reduced.n -= repeats;
    pose(one);
    for (int round = 0;; round++) {
      fit();
      for (Index j = 0; j < d_; j++)
        if (reduced.useful(j)) shrink(j);
      if (round >= c_.rounds) break;
      for_vectors<double>(0, d_, [&](Index c) {
        const Vec old = load(&ratio_[c]);
        store(&ratio_[c], old * exp(c_.damping * log(load(&next_[c]) / old)));
      });
    }
    const double dof = dof_ + reduced.n;
    add_rivalry();
    spread_between();
    double taken = 0, useful = 0, trace = 0;
    for (Index j = 0; j < d_; j++) {
      taken += reduced.useful(j) ? 1 - cov_[j][j] / ratio_[j] : 0;
      taken += spare_ ? inner(G_[j], between_[j]) / noise_ : 0;
      useful += reduced.useful(j);
      trace += reduced.T.flat(j) ? 1 : cov_[j][j];
      mixture_.ratio[j] = ratio_[j] / (reduced.x_unit[j] * reduced.x_unit[j]);
    }
    taken = smaller(taken, useful);
    const double noise = noise_ * exp(log_inflation(dof - taken) - log_inflation(dof));
    mix(noise, deflation(dof));
    const Limits& limits = c_.reduction.limits;
    mixture_.write(one, noise, dof, repeats,
                   limits.rounding<double>(d_) * trace < limits.variance_error);
  }

 private:
  double inner(const double* a, const double* b) const { return dot(a, b, 0, d_); }

  // Form G, with A'z beside it, and choose the first ratios.
  void pose(const Members<double>& one) {
    const Reduction<double>& reduced = *reduced_;
    const SettingsFields& given = a_.fields.given;
    G_.clear();
    add_product<double>(d_, w_ + 1, reduced.count, reduced.rows, reduced.rows, G_);
    sigma_ = one.read(given.sigma) / reduced.y_unit;
    dof_ = c_.learn_noise ? 0 : given.noise_dof ? one.read(given.noise_dof) : kInf;
    Index count = 0;
    for (Index j = 0; j < d_; j++) count += reduced.useful(j);
    spare_ = reduced.n > count;
    const double parts = std::max<Index>(count, 1);
    centre_ = larger(reduced.n, 1.0) / (spare_ ? parts : sqrt(parts));
    one.read_broadcast(a_.top.scale, d_, row_.data());
    const double top_sigma = one.read(a_.top.sigma);
    for (Index j = 0; j < d_; j++) {
      const double learned = row_[j] / or_one(reduced.T.scale[j]) * reduced.x_unit[j] / top_sigma;
      ratio_[j] = reduced.useful(j) && spare_ ? larger(learned * learned, centre_) : centre_;
      next_[j] = centre_;
      excess_[j] = 0;
    }
  }

  // From a matrix in the left half of `factor_`, to the inverse of its lower Cholesky factor in the
  // right half.
  void invert() {
    for (Index j = 0; j < d_; j++) factor_[j][w_ + j] = 1;
    cholesky(factor_, d_, w_ + d_, row_.data());
  }

  // `fit`, inside `_integrate`.
  void fit() {
    const Reduction<double>& reduced = *reduced_;
    factor_.clear();
    cov_.clear();
    for (Index j = 0; j < d_; j++) {
      std::copy_n(G_[j], d_, factor_[j]);
      factor_[j][j] += 1 / ratio_[j];
    }
    invert();
    add_product<double>(d_, d_, d_, {factor_, 0, w_}, {factor_, 0, w_}, cov_);
    mean_.clear();
    for (Index j = 0; j < d_; j++) add_multiple(G_[j][w_], cov_[j], 0, d_, mean_.data());
    double rss = reduced.rss;
    for (Index j = 0; j < d_; j++) rss += mean_[j] * mean_[j] / ratio_[j];
    for (Index i = 0; i < reduced.count; i++)
      rss += std::pow(reduced.rows[i][reduced.z] - inner(reduced.rows[i], mean_.data()), 2);
    noise_ = sigma_ * sigma_ * noise_ratio(rss / (sigma_ * sigma_), reduced.n, dof_);
    const double least = c_.reduction.limits.rank_tolerance, floor = c_.reduction.noise_floor;
    if (c_.learn_noise && rss <= least * least) noise_ += floor * floor;
  }

  // `_shrinkage`, for one weight. The grid is relative to the hyperprior's centre.
  void shrink(Index j) {
    double *ratios = grid_[0], *lefts = grid_[1], *weights = grid_[2];
    const double variance = cov_[j][j];
    const double precision = larger(1 / variance - 1 / ratio_[j], c_.least_precision / centre_);
    const double estimate = mean_[j] / variance / precision, relative = precision * centre_;
    const double square = estimate * estimate * precision / noise_;
    const double low = log(smaller(1.0, 1 / relative)) - c_.below;
    const double high = log(larger(1.0, (1 + square) / relative)) + c_.above;
    Vec index{}, highest = splat<Vec>(-kInf);
    for (int l = 0; l < kWidth; l++) index[l] = l;
    for (Index g = 0; g < nodes_; g += kWidth, index += kWidth) {
      const Vec x = low + index * ((high - low) / (nodes_ - 1)), ratio = exp(x);
      const Vec left = 1 / (1 + relative * ratio), once = 1 + ratio;
      const Vec root = 1 / sqrt(once), shape = root * (root + (spare_ ? c_.flat_share : 0));
      const Vec height = (x + log(left * shape * shape) - square * left) / 2;
      store(ratios + g, ratio);
      store(lefts + g, left);
      store(weights + g, height);
      highest = larger(height, highest);
    }
    double top = -kInf;
    for (int l = 0; l < kWidth; l++) top = larger(highest[l], top);
    Vec total{}, left{}, kept{}, excess{};
    for (Index g = 0; g < nodes_; g += kWidth) {
      const Vec weight = exp(load(weights + g) - top);
      store(weights + g, weight);
      total += weight;
      left += weight * load(lefts + g);
      kept += weight * load(lefts + g) * load(ratios + g);
    }
    const double average = sum(left) / sum(total);
    for (Index g = 0; g < nodes_; g += kWidth) {
      const Vec apart = estimate * (load(lefts + g) - average);
      excess += load(weights + g) * apart * apart;
    }
    next_[j] = centre_ * sum(kept) / sum(left);
    excess_[j] = sum(excess) / sum(total);
  }

  // `_rivalry`. It moves the mean, and leaves B in `between_`.
  void add_rivalry() {
    const Reduction<double>& reduced = *reduced_;
    double *odds = odds_[0], *own_moves = odds_[1], *other_moves = odds_[2];
    moves_.clear();
    between_.clear();
    for (Index i = 0; i < d_; i++) {
      double total = 1;
      for (Index j = 0; j < d_; j++) {
        const double change = 1 / ratio_[j] - 1 / ratio_[i], mi = mean_[i], mj = mean_[j];
        odds[j] = own_moves[j] = other_moves[j] = 0;
        if (!(reduced.useful(i) && reduced.useful(j) && change > 0)) continue;
        const double growth_i = 1 + change * cov_[i][i], cross = change * cov_[i][j];
        const double growth_j = larger(1 - change * cov_[j][j], 0x1p-53);
        const double det = growth_i * growth_j + cross * cross;
        const double ai = own_moves[j] = -change * (growth_j * mi + cross * mj) / det;
        const double aj = other_moves[j] = change * (growth_i * mj - cross * mi) / det;
        const double together = smaller(((ai * mi + aj * mj) / noise_ - log(det)) / 2, 0.0);
        const double alone = (change * (mj * mj / growth_j - mi * mi / growth_i) / noise_ -
                              log(growth_i * growth_j)) /
                             2;
        if (alone < together) total += odds[j] = exp(together) - exp(alone);
      }
      for (Index j = 0; j < d_; j++) {
        const double p = odds[j] / total, ai = own_moves[j], aj = other_moves[j];
        moves_[i][i] += p * ai;
        moves_[i][j] += p * aj;
        between_[i][i] += p * ai * ai;
        between_[j][j] += p * aj * aj;
        between_[i][j] += p * ai * aj;
        between_[j][i] += p * ai * aj;
      }
    }
    add_product<double>(d_, d_, d_, moves_, moves_, between_, -1);
    row_.clear();
    for (Index i = 0; i < d_; i++) add_multiple(1.0, moves_[i], 0, d_, row_.data());
    for (Index j = 0; j < d_; j++) add_multiple(row_[j], cov_[j], 0, d_, mean_.data());
  }

  // Turn `between_` into the covariance of the mean over the scales.
  void spread_between() {
    for (Index j = 0; j < d_; j++) between_[j][j] += excess_[j] / (cov_[j][j] * cov_[j][j]);
    moves_.clear();
    add_product<double>(d_, d_, d_, between_, cov_, moves_);
    between_.clear();
    add_product<double>(d_, d_, d_, cov_, moves_, between_);
  }

  // Hand the mean and the scale matrix over, as the rows of the scale matrix's inverse root.
  void mix(double noise, double deflated) {
    const Reduction<double>& reduced = *reduced_;
    factor_.clear();
    for (Index j = 0; j < d_; j++) {
      add_multiple(noise, cov_[j], 0, d_, factor_[j]);
      add_multiple(deflated, between_[j], 0, d_, factor_[j]);
    }
    invert();
    mixture_.begin(0, noise, 0);
    Index count = 0;
    for (Index i = 0; i < d_; i++) {
      if (reduced.T.flat(i)) continue;
      const double* inverse = factor_[i] + w_;
      double* row = mixture_.rows[count++];
      for (Index j = 0; j < d_; j++) row[j] = inverse[j] * reduced.x_unit[j] / reduced.y_unit;
      row[d_] = inner(inverse, mean_.data());
    }
    mixture_.add_rows(count);
  }

  const RelevanceArguments& a_;
  const RelevanceArguments::Constants& c_;
  const Index d_, w_, nodes_;  // the right half of a wide matrix begins at column w_
  std::unique_ptr<Reduction<double>> reduced_;  // `mixture_` refers to it, so it must not move
  Mixture<double> mixture_;
  Matrix<double> G_, factor_, cov_, moves_, between_, grid_;
  Vector<double> ratio_, next_, mean_, excess_, row_;
  Matrix<double> odds_;
  double sigma_ = 0, dof_ = 0, centre_ = 0, noise_ = 0;
  bool spare_ = false;
};

}  // namespace
}  // namespace single

void relevance_mixture(const Call& call) {
  const single::RelevanceArguments a(call);
  const double d = a.fields.data.d, work = d * (1e4 + 10 * d * d);
  for_ranges(call.threads, call.members, work, 1, [&] {
    return [mixture = single::RelevanceMixture(a)](Index first, Index last) mutable {
      for (; first < last; first++) mixture(Members<double>(first, first + 1));
    };
  });
}

}  // namespace jaxblr::INSTRUCTION_SET
