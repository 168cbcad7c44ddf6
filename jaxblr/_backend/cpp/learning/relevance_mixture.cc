// The operation of `_learning/relevance_mixture.py`, which explains it. It takes one member at a
// time, with the levels of the lattice in the lanes of a vector. The flat weights are projected
// out, so here their columns are zero and have nothing to do with the rest.
#include "learning/chains/moments.h"
#include "learning/chains/relevance.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

struct RelevanceArguments {
  enum { kData, kGiven, kTop, kPlain };
  struct Constants {
    const Call& call;
    ReductionConstants reduction{call};
    double CONSTANT(rounds), CONSTANT(damping), CONSTANT(least_precision), CONSTANT(least_spare),
        CONSTANT(most_inflation), CONSTANT(clear), CONSTANT(ample_spare), CONSTANT(most_features);
    HorseshoeConstants horseshoe{call};
    bool CONSTANT(summarized), CONSTANT(learn_noise);
  } constants;
  IntegralFields fields;
  SettingsFields top;

  explicit RelevanceArguments(const Call& call)
      : constants{call},
        fields(call, constants.summarized, kPlain),
        top(call.argument<SettingsFields>(kTop)) {}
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
        prior_(std::make_unique<Horseshoe>(c_.horseshoe, d_)),
        reduced_(std::make_unique<Reduction<double>>(c_.reduction, a.fields.data, a.fields.given,
                                                     true, true)),
        mixture_(a.fields, c_.reduction.limits, *reduced_, d_, 0),
        G_(d_, w_ + 1),
        factor_(d_, 2 * w_),
        cov_(d_, d_),
        moves_(d_, d_),
        between_(d_, d_),
        lefts_(d_, prior_->levels),
        weights_(d_, prior_->levels),
        ratio_(d_),
        next_(d_),
        mean_(d_),
        excess_(d_),
        row_(d_) {}

  void operator()(const Members<double>& one) {
    Reduction<double>& reduced = *reduced_;
    reduced.project(one);
    const double repeats = one.read(a_.fields.plain.repeats);
    reduced.n -= repeats;
    pose(one);
    const double dof = dof_ + reduced.n;
    const bool apart = hardly_interact();
    if (!apart && d_ <= c_.most_features && dof > 0 && one.read(a_.fields.plain.status) < kImproper)
      return sample(one, repeats);
    for (int round = 0;; round++) {
      fit([&](Index j) { return 1 / ratio_[j]; });
      shrink();
      if (round >= c_.rounds) break;
      for_vectors<double>(0, d_, [&](Index c) {
        const Vec old = load(&ratio_[c]);
        store(&ratio_[c], old * exp(c_.damping * log(load(&next_[c]) / old)));
      });
    }
    spread_between();
    double taken = 0, useful = 0;
    for (Index j = 0; j < d_; j++) {
      taken += reduced.useful(j) ? 1 - cov_[j][j] / ratio_[j] : 0;
      taken += spare_ ? inner(G_[j], between_[j]) / noise_ : 0;
      useful += reduced.useful(j);
      mixture_.ratio[j] = ratio_[j] / (reduced.x_unit[j] * reduced.x_unit[j]);
    }
    taken = smaller(taken, useful);
    const double noise = noise_ * exp(log_inflation(dof - taken) - log_inflation(dof));
    mix(noise, deflation(dof));
    mixture_.write(one, noise, dof, repeats, apart);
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
    prior_->pose(reduced);
    spare_ = reduced.n > prior_->useful.size();
    one.read_broadcast(a_.top.scale, d_, row_.data());
    const double top_sigma = one.read(a_.top.sigma);
    for (Index j = 0; j < d_; j++) {
      const double learned = row_[j] / or_one(reduced.T.scale[j]) * reduced.x_unit[j] / top_sigma;
      ratio_[j] = spare_ ? larger(learned * learned, prior_->centre) : prior_->centre;
      if (!reduced.useful(j)) ratio_[j] = prior_->unseen();
      next_[j] = ratio_[j];
      excess_[j] = 0;
    }
  }

  // From a matrix in the left half of `factor_`, to the inverse of its lower Cholesky factor in the
  // right half.
  void invert() {
    for (Index j = 0; j < d_; j++) factor_[j][w_ + j] = 1;
    cholesky(factor_, d_, w_ + d_, row_.data());
  }

  // `_Problem.fit`.
  void fit(auto ridge) {
    const Reduction<double>& reduced = *reduced_;
    factor_.clear();
    cov_.clear();
    for (Index j = 0; j < d_; j++) {
      std::copy_n(G_[j], d_, factor_[j]);
      factor_[j][j] += ridge(j);
    }
    invert();
    add_product<double>(d_, d_, d_, {factor_, 0, w_}, {factor_, 0, w_}, cov_);
    mean_.clear();
    for (Index j = 0; j < d_; j++) add_multiple(G_[j][w_], cov_[j], 0, d_, mean_.data());
    double rss = reduced.rss;
    for (Index j = 0; j < d_; j++) rss += mean_[j] * mean_[j] * ridge(j);
    for (Index i = 0; i < reduced.count; i++)
      rss += std::pow(reduced.rows[i][reduced.z] - inner(reduced.rows[i], mean_.data()), 2);
    noise_ = sigma_ * sigma_ * noise_ratio(rss / (sigma_ * sigma_), reduced.n, dof_);
    const double least = c_.reduction.limits.rank_tolerance, floor = c_.reduction.noise_floor;
    exact_ = c_.learn_noise && rss <= least * least;
    if (exact_) noise_ += floor * floor;
  }

  // `_hardly_interact`.
  bool hardly_interact() {
    const Reduction<double>& reduced = *reduced_;
    const double dof = dof_ + reduced.n;
    fit([&](Index j) { return reduced.useful(j) ? 0.0 : 1.0; });
    double trace = 0, size = 0, spare = dof, open_count = 0;
    Vector<double>& open = excess_;
    for (Index j = 0; j < d_; j++) {
      const double square = mean_[j] * mean_[j] / cov_[j][j] / noise_;
      const double gain = dof == kInf ? square : dof * log1p(square / dof);
      open[j] = reduced.useful(j) && !(gain > c_.clear) && !exact_;
      trace += cov_[j][j];
      size += mean_[j] * mean_[j] / noise_;
      spare -= reduced.useful(j);
      open_count += open[j];
    }
    factor_.clear();
    for (Index i = 0; i < d_; i++)
      for (Index j = 0; j < d_; j++) factor_[i][j] = open[i] && open[j] ? cov_[i][j] : i == j;
    invert();
    row_.clear();
    add_squares<double>(d_, 0, d_, {factor_, 0, w_}, row_.data());
    const Limits& limits = c_.reduction.limits;
    bool apart = limits.rounding<double>(d_) * (trace + sqrt(trace * size)) < limits.variance_error;
    for (Index j = 0; j < d_; j++)
      if (open[j])
        apart &= row_[j] * cov_[j][j] < c_.most_inflation &&
                 (cov_[j][j] < prior_->centre || spare >= c_.ample_spare);
    excess_.clear();
    return apart && spare_ && (exact_ || spare >= c_.least_spare + open_count);
  }

  void sample(const Members<double>& one, double repeats) {
    if (!walk_) {
      walk_ = std::make_unique<RelevanceWalk>(c_.call, *reduced_, *prior_);
      moments_ = std::make_unique<ChainMoments>(c_.call, *walk_);
    }
    walk_->pose();
    moments_->write(one, sigma_, dof_, repeats, mixture_);
  }

  // `_shrinkage`, into `next_` and `excess_`.
  void shrink() {
    const Index levels = prior_->levels;
    const double* ratios = prior_->ratios.data();
    Vector<double>& estimates = row_;
    for (Index j : prior_->useful) {
      const double variance = cov_[j][j], least = c_.least_precision / prior_->centre;
      const double precision = larger(1 / variance - 1 / ratio_[j], least);
      estimates[j] = mean_[j] / variance / precision;
      const double square = estimates[j] * estimates[j] * precision / noise_;
      const double last = 1 / (1 + precision * ratios[levels - 1]);
      for (Index k = 0; k < levels; k += kWidth) {
        const Vec left = 1 / (1 + precision * load(ratios + k));
        store(lefts_[j] + k, left);
        store(weights_[j] + k, sqrt(left) * Horseshoe::odds(square / 2 * (last - left)));
      }
    }
    prior_->posterior(weights_);
    for (Index j : prior_->useful) {
      Vec left{}, kept{}, excess{};
      for (Index k = 0; k < levels; k += kWidth) {
        const Vec share = load(weights_[j] + k) * load(lefts_[j] + k);
        left += share;
        kept += share * load(ratios + k);
      }
      const double average = sum(left);
      for (Index k = 0; k < levels; k += kWidth) {
        const Vec apart = estimates[j] * (load(lefts_[j] + k) - average);
        excess += load(weights_[j] + k) * apart * apart;
      }
      next_[j] = sum(kept) / average;
      excess_[j] = sum(excess);
    }
  }

  // Set `between_` to the covariance of the mean over the scales.
  void spread_between() {
    moves_.clear();
    for (Index j = 0; j < d_; j++)
      add_multiple(excess_[j] / (cov_[j][j] * cov_[j][j]), cov_[j], 0, d_, moves_[j]);
    between_.clear();
    add_product<double>(d_, d_, d_, cov_, moves_, between_);
  }

  void mix(double noise, double deflated) {
    factor_.clear();
    for (Index j = 0; j < d_; j++) {
      add_multiple(noise, cov_[j], 0, d_, factor_[j]);
      add_multiple(deflated, between_[j], 0, d_, factor_[j]);
    }
    invert();
    mixture_.set(mean_.data(), {factor_, 0, w_}, noise);
  }

  const RelevanceArguments& a_;
  const RelevanceArguments::Constants& c_;
  const Index d_, w_;  // the right half of a wide matrix begins at column w_
  // Other members refer to these two, so they must not move.
  std::unique_ptr<Horseshoe> prior_;
  std::unique_ptr<Reduction<double>> reduced_;
  Mixture<double> mixture_;
  Matrix<double> G_, factor_, cov_, moves_, between_, lefts_, weights_;
  Vector<double> ratio_, next_, mean_, excess_, row_;
  // These are made when a member first needs them.
  std::unique_ptr<RelevanceWalk> walk_;
  std::unique_ptr<ChainMoments> moments_;
  double sigma_ = 0, dof_ = 0, noise_ = 0;
  bool spare_ = false, exact_ = false;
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
