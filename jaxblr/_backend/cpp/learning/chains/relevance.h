// `_learning/chains/relevance.py`, which explains it.
#pragma once

#include "learning/chains/walk.h"
#include "learning/horseshoe.h"

namespace jaxblr::INSTRUCTION_SET::single {

class RelevanceWalk : public Walk {
 public:
  RelevanceWalk(const Call& call, const Reduction<double>& reduced, Horseshoe& prior)
      : Walk(call, reduced, reduced.d),
        prior_(prior),
        u_(d),
        row_(d),
        e_(d),
        Au_(d),
        grid_(prior.levels),
        priors_(prior.levels) {
    levels_ = prior.levels;
  }

  // `scales`.
  void pose() {
    useful = prior_.useful;
    order_ = ranking([](Index j) { return j; });
    movable_.clear();
    for (Index s = 0; s < d; s++)
      if (reduced.useful(order_[s])) movable_.push_back(s);
  }

 private:
  void set_ridge(const Vector<Vec>& levels) override {
    std::fill_n(ridge.data(), d, splat<Vec>(1 / prior_.unseen()));
    for (Index s : movable_) ridge[order_[s]] = 1 / look_up(prior_.ratios, levels[s]);
  }

  double log_prior_of_lane(const Vector<Vec>& levels, int l) {
    return prior_.log_prior([&](Index j) { return Index(levels[owner_[j]][l]); });
  }

  Vec log_prior(const Vector<Vec>& levels) override {
    Vec found{};
    for (int l = 0; l < kWidth; l++) found[l] = log_prior_of_lane(levels, l);
    return found;
  }

  void redraw() override {
    for (int l = 0; l < kWidth; l++) {
      log_prior_of_lane(state, l);
      for (Index k = 0; k < levels_; k++) grid_[k][l] = prior_.global()[k];
    }
    const Vec global = level(random(d));
    for (int l = 0; l < kWidth; l++)
      for (Index k = 0; k < levels_; k++) priors_[k][l] = prior_.local[Index(global[l])][k];
    for (Index s : movable_) redraw_level(s);
    height_ = height_at(state);
  }

  static Vec look_up(const Vector<double>& table, Vec levels) {
    Vec found{};
    for (int l = 0; l < kWidth; l++) found[l] = table[Index(levels[l])];
    return found;
  }

  // `_level`, given the odds in `grid_`.
  Vec level(Vec random) {
    Vec total{}, found{};
    for (Index k = 0; k < levels_; k++) grid_[k] = total += grid_[k];
    for (Index k = 0; k + 1 < levels_; k++) found += count_if<Vec>(grid_[k] < total * random);
    return found;
  }

  // `_redraw`.
  void redraw_level(Index s) {
    const Index j = order_[s];
    std::copy_n(root[j], d, row_.data());
    const Vec variance = inner(row_.data(), row_.data()), inverse = 1 / variance;
    for (Index k = 0; k < d; k++) u_[k] = inner(root[k], row_.data()) * inverse;
    u_[j] = splat<Vec>(1);
    ridge[j] = Vec{};
    Vec precision{}, slope{}, rss = splat<Vec>(t_.rss);
    for (Index i = 0; i < d; i++) {
      Vec Au{}, e = splat<Vec>(data_[i][d]);
      for (Index k = i; k < d; k++) {
        Au += data_[i][k] * u_[k];
        e -= data_[i][k] * mean[k];
      }
      precision += Au * Au + ridge[i] * u_[i] * u_[i];
      slope += Au * e - ridge[i] * u_[i] * mean[i];
      Au_[i] = Au;
      e_[i] = e;
    }
    const Vec step = slope / precision;
    for (Index i = 0; i < d; i++) {
      const Vec e = e_[i] - step * Au_[i], free = mean[i] += step * u_[i];
      rss += e * e + ridge[i] * free * free;
    }
    const Vec estimate = mean[j], gain = estimate * estimate * precision;
    const Vec least = misfit_at(rss + gain / (1 + precision * prior_.ratios[levels_ - 1]));
    for (Index k = 0; k < levels_; k++) {
      const Vec left = 1 / (1 + precision * prior_.ratios[k]);
      const Vec fit = Horseshoe::odds((least - misfit_at(rss + gain * left)) / 2);
      grid_[k] = priors_[k] * sqrt(left) * fit;
    }
    state[s] = level(random(s));
    ridge[j] = 1 / look_up(prior_.ratios, state[s]);
    const Vec next = 1 / (precision + ridge[j]), stretch = sqrt(next * inverse);
    for (Index i = 0; i < d; i++) {
      const Vec u = u_[i], stretched = u * stretch;
      mean[i] -= u * (estimate * ridge[j] * next);
      for (Index k = 0; k < d; k++) root[i][k] = (root[i][k] - u * row_[k]) + stretched * row_[k];
    }
  }

  Horseshoe& prior_;
  std::vector<Index> order_;  // each scale's weight
  Vector<Vec> u_, row_, e_, Au_, grid_, priors_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
