// The operation of `_learning/relevance_mixture.py`, which explains it. It takes one member at a
// time, with the nodes of the grid in the lanes of a vector.
#include "integrated.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

struct Arguments {
  struct Constants {
    Limits limits;
    double noise_floor, rounds, damping, below, above, least_precision, spare_rows, nodes,
        summarized, learn_noise;
  } constants;
  IntegralFields fields;
  SettingsFields top;

  explicit Arguments(const Call& call)
      : constants(call.settings<Constants>()),
        fields(call, constants.summarized, 3),
        top(call.argument<SettingsFields>(2)) {
    if (long(constants.nodes) % kWidth) Call::mismatch();
  }
};

class Mixture : Integral {
 public:
  explicit Mixture(const Arguments& a)
      : Integral(a.fields, a.constants.limits),
        a_(a),
        nodes_(a.constants.nodes),
        G_(d_, d_),
        cov_(d_, d_),
        slope_(k_, d_),
        ratio_(k_, d_),
        next_(k_, d_),
        excess_(k_, d_),
        precision_(k_, d_),
        estimate_(k_, d_),
        left_share_(k_, nodes_),
        grid_(3, nodes_),
        relative_(k_) {}

  void operator()(const Members<double>& one) {
    read(one), separate(), pose(one);
    if (a_.constants.learn_noise) dof_ = 0;
    for (int round = 0;; round++) {
      double logs = 0;
      for (long c = 0; c < k_; c++) {
        posterior(c), relative_[c] = a_.constants.learn_noise ? noise_[c] : sigma_[c] * sigma_[c];
        logs += log(relative_[c]) / k_;
      }
      for (long c = 0; c < k_; c++) relative_[c] = exp(logs) / relative_[c];
      for (long j = 0; j < d_; j++)
        if (useful(j)) shrink(j);
      if (round >= a_.constants.rounds) break;
      fill<double>(k_, d_, ratio_, [&](long c, long j) {
        const Vec old = load(ratio_[c] + j);
        return old * exp(a_.constants.damping * log(load(next_[c] + j) / old));
      });
    }
    for (long c = 0; c < k_; c++) mix(c), write_output(one, c, dof_ + n_);
    write_rest(one, columns_, dof_ + n_);
  }

 private:
  bool useful(long j) const { return left_[j] > 0 && !T_.flat(j); }

  // Scale the columns to unit length, and choose the first ratios.
  void pose(const Members<double>& one) {
    const double longest = or_one(*std::max_element(left_.data(), left_.data() + d_));
    long count = 0;
    for (long j = 0; j < d_; j++)
      scale_row(columns_[j], 0, 2 * w_, 1 / (left_[j] > 0 ? left_[j] : longest)),
          count += useful(j);
    centre_ = larger(n_, 1.0) / std::max(count, 1L);
    transpose<double>(d_, d_, columns_, B_), G_.clear(),
        add_product<double>(d_, d_, d_, B_, B_, G_);
    one.read_broadcast(a_.top.scale, d_, row_.data()),
        one.read_broadcast(a_.top.sigma, k_, noise_.data());
    for (long c = 0; c < k_; c++)
      for (long j = 0; j < d_; j++) {
        const double learned = row_[j] / or_one(T_.scale[j]) * left_[j] / noise_[c];
        const bool trusted = useful(j) && n_ >= count + a_.constants.spare_rows;
        ratio_[c][j] = trusted ? larger(learned * learned, centre_) : centre_,
        next_[c][j] = centre_;
        slope_[c][j] = inner(columns_[j], Z_[c]), excess_[c][j] = 0;
      }
  }

  // One output's posterior at the current ratios, and what the rest of it says of each weight.
  void posterior(long c) {
    auto ridge = [&](long j) { return T_.flat(j) ? 0 : 1 / ratio_[c][j]; };
    factor_.clear(), cov_.clear();
    for (long j = 0; j < d_; j++) std::copy_n(G_[j], d_, factor_[j]), factor_[j][j] += ridge(j);
    invert(), add_product<double>(d_, d_, d_, {factor_, 0, w_}, {factor_, 0, w_}, cov_);
    double rss = rss_[c];
    std::copy_n(Z_[c], d_, row_.data());
    for (long j = 0; j < d_; j++) {
      const double mean = means_[c][j] = inner(cov_[j], slope_[c]);
      rss += ridge(j) * mean * mean, add_multiple(-mean, columns_[j], 0, d_, row_.data());
      precision_[c][j] = larger(1 / cov_[j][j] - ridge(j), a_.constants.least_precision / centre_);
      estimate_[c][j] = mean / cov_[j][j] / precision_[c][j];
    }
    rss += inner(row_.data(), row_.data());
    const double held = sigma_[c] * sigma_[c], size = or_one(size_[c]);
    noise_[c] = held * noise_ratio(rss / held, n_, dof_);
    if (a_.constants.learn_noise && rss <= limits_.rank_tolerance * limits_.rank_tolerance * size)
      noise_[c] += a_.constants.noise_floor * a_.constants.noise_floor * size;
  }

  // `_shrinkage`, for one weight.
  void shrink(long j) {
    double *x = grid_[0], *ratios = grid_[1], *weights = grid_[2], low = centre_, high = centre_;
    for (long c = 0; c < k_; c++) {
      const double variance = 1 / precision_[c][j], square = estimate_[c][j] * estimate_[c][j];
      low = smaller(low, variance / relative_[c]);
      high = larger(high, (variance + square / noise_[c]) / relative_[c]);
    }
    low = log(low / centre_) - a_.constants.below, high = log(high / centre_) + a_.constants.above;
    for (long g = 0; g < nodes_; g++) x[g] = low + g * ((high - low) / (nodes_ - 1));
    for (long g = 0; g < nodes_; g += kWidth) {
      const Vec at = load(x + g), ratio = exp(at);
      Vec height = half_cauchy(at, ratio);
      for (long c = 0; c < k_; c++) {
        const Vec left = 1 / (1 + precision_[c][j] * centre_ * relative_[c] * ratio);
        const double square = estimate_[c][j] * estimate_[c][j] * precision_[c][j] / noise_[c];
        store(left_share_[c] + g, left), height += (log(left) - square * left) / 2;
      }
      store(ratios + g, ratio), store(weights + g, height);
    }
    softmax(weights, nodes_);
    for (long c = 0; c < k_; c++) {
      const double average = dot(weights, left_share_[c], 0, nodes_);
      Vec kept{}, excess{};
      for (long g = 0; g < nodes_; g += kWidth) {
        const Vec left = load(left_share_[c] + g), apart = estimate_[c][j] * (left - average);
        kept += load(weights + g) * load(ratios + g) * left,
            excess += load(weights + g) * apart * apart;
      }
      next_[c][j] = sum(kept) * centre_ * relative_[c] / average, excess_[c][j] = sum(excess);
    }
  }

  // One output's scale matrix goes to `factor_`.
  void mix(long c) {
    posterior(c), factor_.clear();
    double trace = 0;
    for (long j = 0; j < d_; j++) {
      const double spread = sqrt(deflation(dof_ + n_) * excess_[c][j]) / cov_[j][j];
      for (long i = 0; i < d_; i++)
        factor_[j][i] = noise_[c] * cov_[j][i], B_[j][i] = spread * cov_[j][i];
      trace += cov_[j][j];
    }
    add_product<double>(d_, d_, d_, B_, B_, factor_);
    accurate_ &= limits_.rounding<double>(d_) * trace < limits_.variance_error;
  }

  const Arguments& a_;
  const long nodes_;
  double centre_ = 0;
  Matrix<double> G_, cov_, slope_, ratio_, next_, excess_, precision_, estimate_, left_share_,
      grid_;
  Vector<double> relative_;
};

}  // namespace
}  // namespace single

void relevance_mixture(const Call& call) {
  const single::Arguments a(call);
  const double d = a.fields.data.d, work = a.fields.data.k * d * (1e4 + 10 * d * d);
  single::for_each_member<single::Mixture>(call, a, work);
}

}  // namespace jaxblr::INSTRUCTION_SET
