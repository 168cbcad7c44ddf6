// `_learning/chains/blocks.py`, which explains it.
#pragma once

#include "learning/chains/walk.h"
#include "learning/terms/model.h"

namespace jaxblr::INSTRUCTION_SET::terms {

struct BlockEffort {
  const Call& call;
  double CONSTANT(block_moves), CONSTANT(block_depth), CONSTANT(block_range), CONSTANT(block_spare),
      CONSTANT(block_inflation), CONSTANT(block_ridge), CONSTANT(block_grading), CONSTANT(unseen);
};

inline bool hardly_interact(const BlockEffort& effort, const Model& model) {
  const Index m = model.m;
  auto inverse_root = [&](bool across) {
    return inverted(
        cholesky_factor(tabulate(m, m,
                                 [&](Index i, Index j) {
                                   const double entry = model.gram[i][j];
                                   if (i == j)
                                     return entry > 0 ? entry * (1 + effort.block_ridge) : 1;
                                   return across || model.effect[i] == model.effect[j] ? entry : 0;
                                 })),
        m);
  };
  const Dense all = inverse_root(true), own = inverse_root(false);
  for (Index j = 0; j < m; j++) {
    const bool apart = inner(m, all[j], all[j]) < effort.block_inflation * inner(m, own[j], own[j]);
    const double square = model.gram[j][j];
    if (square > 0 && !(apart && effort.block_grading * square > 1)) return false;
  }
  return model.spare > effort.block_spare + model.structure.size;
}

class BlockWalk : public single::Walk {
 public:
  // `pose`.
  BlockWalk(const Call& call, const single::Reduction<double>& reduced, const Model& model,
            const std::vector<double>& x_unit)
      : Walk(call, reduced, model.structure.size), effort_{call}, variances_(p) {
    for (Index b : ranking([&](Index j) { return model.effect[j]; })) {
      if (x_unit[b] > 0) movable_.push_back(signal_.size());
      lowest_.push_back(-log(larger(model.counts[b], model.signal[b])) - effort_.block_depth);
      signal_.push_back(model.signal[b]);
      tail_.push_back(model.tail[b]);
    }
    const double rows = smaller(std::ranges::max(model.counts), larger(reduced.n, 1.0));
    spacing_ = 2 / sqrt(rows + 1);
    double smallest = 1;
    for (Index j = 0; j < d; j++) {
      const double unit = x_unit[model.effect[j]];
      squares_.push_back(std::pow(reduced.x_unit[j] / single::or_one(unit), 2));
      if (unit > 0 && !reduced.T.flat(j)) useful.push_back(j);
      if (reduced.useful(j)) smallest = smaller(squares_[j], smallest);
    }
    levels_ = std::rint((effort_.block_range - log(smallest)) / spacing_);
  }

 private:
  Vec log_variance(const Vector<Vec>& levels, Index s) const {
    return lowest_[s] + levels[s] * spacing_;
  }

  void set_ridge(const Vector<Vec>& levels) override {
    for (Index s = 0; s < p; s++) variances_[s] = splat<Vec>(effort_.unseen / signal_[s]);
    for (Index s : movable_) variances_[s] = exp(log_variance(levels, s));
    for (Index j = 0; j < d; j++) ridge[j] = 1 / (squares_[j] * variances_[owner_[j]]);
  }

  Vec log_prior(const Vector<Vec>& levels) override {
    Vec total{};
    for (Index s : movable_) {
      const Vec x = log_variance(levels, s);
      total += x / 2 - tail_[s] * log(1 + signal_[s] * exp(x));
    }
    return total;
  }

  void redraw() override {
    for (Index round = 0; round < effort_.block_moves; round++)
      for (Index s : movable_) {
        const Index slot = 2 * (round * p + s);
        const Vec sizes = random(slot);
        std::copy_n(state.data(), p, proposal_.data());
        for (int l = 0; l < kWidth; l++) proposal_[s][l] += shift(sizes[l]);
        attempt(random(slot + 1));
      }
  }

  const BlockEffort effort_;
  double spacing_;
  std::vector<double> lowest_, signal_, tail_, squares_;
  Vector<Vec> variances_;
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
