// `_learning/horseshoe.py`, which explains it. The levels are in the lanes of vectors.
#pragma once

#include <algorithm>

#include "learning/spectrum.h"

namespace jaxblr::INSTRUCTION_SET::single {

struct HorseshoeConstants {
  const Call& call;
  double CONSTANT(levels), CONSTANT(depth), CONSTANT(unseen);
};

class Horseshoe {
 public:
  const Index levels;
  double centre = 0;
  Vector<double> ratios;
  Matrix<double> local;
  std::vector<Index> useful;  // the weights that have scales

  Horseshoe(const HorseshoeConstants& constants, Index d)
      : levels(constants.levels),
        ratios(levels),
        local(levels, levels),
        c_(constants),
        d_(d),
        log_local_(levels, levels),
        marginals_(d, levels),
        priors_(d, levels),
        log_global_(levels),
        global_(levels) {
    if (levels % kWidth) Call::mismatch();
    for (Index k = 0; k < levels; k++) {
      local[0][k] = 1 / std::cosh(std::numbers::ln2 * k);
      log_local_[0][k] = log(local[0][k]);
    }
    for (Index i = 1; i < levels; i++)
      for (Index k = 0; k < levels; k++) {
        local[i][k] = local[0][std::abs(i - k)];
        log_local_[i][k] = log_local_[0][std::abs(i - k)];
      }
  }

  // `lattice`.
  void pose(const Reduction<double>& reduced) {
    useful.clear();
    for (Index j = 0; j < d_; j++)
      if (reduced.useful(j)) useful.push_back(j);
    const double n = reduced.n, count = useful.size();
    centre = larger(n, 1.0) / larger(count, 1.0);
    const int first = std::ceil((log(larger(centre, 1.0)) + c_.depth) / log(4.0));
    for (Index k = 0; k < levels; k++) {
      const int above = k - first;
      ratios[k] = std::ldexp(centre, 2 * above);
      log_global_[k] = above < 0 ? -kInf : n > count ? 0 : -std::numbers::ln2 * above;
    }
  }

  double unseen() const { return c_.unseen * centre; }

  // The log prior of the weights' levels. `global` is then the posterior of the global scale.
  double log_prior(auto level_of) {
    std::copy_n(log_global_.data(), levels, global_.data());
    for (Index j : useful) add_multiple(1.0, log_local_[level_of(j)], 0, levels, global_.data());
    return normalise();
  }

  const Vector<double>& global() const { return global_; }

  // `posterior`, in place. Each row holds the likelihoods of one weight.
  void posterior(Matrix<double>& likelihoods) {
    marginals_.clear();
    add_plain_product<double>(d_, levels, levels, likelihoods, local, marginals_);
    for (Index k = 0; k < levels; k += kWidth) {
      LogSum<Vec> product;
      for (Index j : useful) product.add(load(marginals_[j] + k));
      store(&global_[k], load(&log_global_[k]) + product.value());
    }
    normalise();
    for (Index j : useful)
      for (Index k = 0; k < levels; k += kWidth)
        store(marginals_[j] + k, load(&global_[k]) / load(marginals_[j] + k));
    priors_.clear();
    add_plain_product<double>(d_, levels, levels, marginals_, local, priors_);
    for (Index j : useful)
      for (Index k = 0; k < levels; k += kWidth)
        store(likelihoods[j] + k, load(likelihoods[j] + k) * load(priors_[j] + k));
  }

  // The exponential of a log odds. It stops far above the subnormal numbers, which are slow.
  static Vec odds(Vec log_odds) { return exp(larger(log_odds, splat<Vec>(-200))); }

 private:
  // The softmax of `global_`, in place. Returns the log of its divisor.
  double normalise() {
    Vec highest = splat<Vec>(-kInf), total{};
    for (Index k = 0; k < levels; k += kWidth) highest = larger(load(&global_[k]), highest);
    double top = -kInf;
    for (int l = 0; l < kWidth; l++) top = larger(highest[l], top);
    for (Index k = 0; k < levels; k += kWidth) {
      store(&global_[k], odds(load(&global_[k]) - top));
      total += load(&global_[k]);
    }
    const double inverse = 1 / sum(total);
    for (Index k = 0; k < levels; k += kWidth) store(&global_[k], load(&global_[k]) * inverse);
    return top - log(inverse);
  }

  const HorseshoeConstants& c_;
  const Index d_;
  Matrix<double> log_local_, marginals_, priors_;
  Vector<double> log_global_, global_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
