// The integral over many blocks, one of which may take another's place: `_learning/terms/rival.py`.
#pragma once

#include "learning/terms/quadrature.h"

namespace jaxblr::INSTRUCTION_SET::terms {

class Rivalry {
 public:
  Rivalry(const Call& call, const Model& model)
      : effort_{call}, own_{call}, model_(model), k_(model.structure.size) {}

  Nodes nodes(const Dense& root) const {
    Logs best(k_);
    for (Index b = 0; b < k_; b++) best[b] = fmax(log(root[b][b]), 0);
    const Logs other = k_ > 1 && k_ <= own_.rival_effects ? rivals(best) : Logs();
    if (other.empty()) return Proposal(model_, effort_, root).nodes();

    const double distance =
        sqrt(sum_over(k_, [&](Index b) { return std::pow(best[b] - other[b], 2); }));
    std::vector<double> wall(k_ + 1);
    for (Index b = 0; b < k_; b++) {
      wall[b] = 2 * (best[b] - other[b]) / distance;
      wall[k_] -= wall[b] * (best[b] + other[b]) / 2;
    }
    Nodes all = Proposal(model_, effort_, diagonal(best), wall).nodes();
    for (double& entry : wall) entry = -entry;
    Nodes more = Proposal(model_, effort_, diagonal(other), wall).nodes();
    if (!std::isfinite(more.log_integral)) return all;

    if (more.log_integral > all.log_integral) std::swap(all, more);
    const double odds = exp(more.log_integral - all.log_integral);
    for (double& weight : all.weights) weight /= 1 + odds;
    for (double weight : more.weights) all.weights.push_back(weight * odds / (1 + odds));
    for (Dense& one : more.roots) all.roots.push_back(std::move(one));
    all.log_integral += log(1 + odds);
    return all;
  }

 private:
  using Logs = std::vector<double>;

  // `rival.CONSTANTS`.
  struct Constants {
    const Call& call;
    double CONSTANT(rival_steps), CONSTANT(rival_start), CONSTANT(rival_distance),
        CONSTANT(rival_depth), CONSTANT(rival_effects);
  };

  Dense diagonal(const Logs& logs) const {
    return tabulate(k_, k_, [&](Index i, Index j) { return i == j ? exp(logs[i]) : 0.0; });
  }

  // `quadrature.height`, for a diagonal root.
  double height(const Logs& logs) const {
    return Fit(model_, diagonal(logs), true).log_evidence + sum_over(k_, [&](Index b) {
             return logs[b] - model_.tail[b] * log(1 + model_.signal[b] * exp(2 * logs[b]));
           });
  }

  Logs without(const Logs& best, Index absent) const {
    Logs logs(k_, std::ranges::max(best) + log(own_.rival_start));
    logs[absent] = 0;
    for (int step = 0; step < own_.rival_steps; step++) {
      const Fit fit(model_, diagonal(logs), true);
      const Dense inverse = inverted(fit.R, model_.m);
      std::vector<double> squares(k_), shares(k_);
      for (Index j = 0; j < model_.m; j++) {
        squares[model_.effect[j]] += std::pow(fit.residual[j], 2);
        shares[model_.effect[j]] += 1 - inner(model_.m, inverse[j], inverse[j]);
      }
      for (Index b = 0; b < k_; b++) {
        const double moved = fmax(log(squares[b] / fit.noise / shares[b]) / 2, 0);
        logs[b] = b != absent && shares[b] > 0 ? moved : 0;
      }
    }
    return logs;
  }

  // It moves `best` to the highest peak, and returns the other, which is empty if there is none.
  Logs rivals(Logs& best) const {
    std::vector<Logs> peaks{best};
    for (Index absent = 0; absent < k_; absent++) peaks.push_back(without(best, absent));
    std::vector<double> heights;
    for (const Logs& logs : peaks) heights.push_back(fmax(height(logs), -kInf));
    const auto top = std::ranges::max_element(heights);
    best = peaks[top - heights.begin()];
    Logs found;
    double highest = *top - own_.rival_depth;
    for (Index g = 0; g <= k_; g++) {
      double fall = 0, rise = 0;
      for (Index b = 0; b < k_; b++) {
        fall = larger(fall, best[b] - peaks[g][b]);
        rise = larger(rise, peaks[g][b] - best[b]);
      }
      if (smaller(fall, rise) > own_.rival_distance && heights[g] > highest) {
        highest = heights[g];
        found = peaks[g];
      }
    }
    return found;
  }

  const Effort effort_;
  const Constants own_;
  const Model& model_;
  const Index k_;
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
