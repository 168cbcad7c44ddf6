// The nodes of the integral over the root: `quadrature.py` and `lattice.py` of `_learning/terms/`.
#pragma once

#include "learning/terms/axes.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// `quadrature.CONSTANTS`.
struct Effort {
  const Call& call;
  double CONSTANT(few_spare_rows), CONSTANT(starts), CONSTANT(nodes_per_entry),
      CONSTANT(adaptations), CONSTANT(least_share);
  std::span<const double> level_limits = call.list("level_limits"),
                          column_limits = call.list("column_limits"),
                          sizes = call.list("lattice_sizes"),
                          generators = call.list("lattice_generators");
};

struct Nodes {
  std::vector<Dense> roots;
  std::vector<double> weights;
  Dense centre;
  double log_integral = 0;
  std::vector<Fit> fits;  // for each root, if there is a leading term and so a small rest
};

class Proposal {
 public:
  const Axes axes;
  std::vector<double> centre, width, slope;
  std::vector<Index> order;

  Proposal(const Model& model, const Effort& effort, const Dense& best,
           std::vector<double> wall = {})
      : axes(model, best),
        centre(model.structure.parameters()),
        width(centre.size()),
        slope(centre.size()),
        order(centre.size()),
        model_(model),
        entries_(model.structure.entries),
        effort_(effort),
        k_(best.rows),
        size_(centre.size()),
        wall_(std::move(wall)) {
    const auto effects = descending(k_, [&](Index i) { return axes.variances[i]; });
    auto rank = [&](Index i) { return std::ranges::find(effects, i) - effects.begin(); };
    const auto entries = descending(size_, [&](Index p) {
      return -1.0 * (rank(entries_[p].first) * k_ + rank(entries_[p].second));
    });
    for (Index p = 0; p < size_; p++) order[entries[p]] = p;
    pilot_ = entries[0];

    start();
    for (double& one : width) one *= 1.5;
    for (int round = 0; round < effort.adaptations; round++) {
      Dense points;
      const std::vector<double> weights = weighted(1, points).weights;
      match(points, weights, std::vector<double>(size_));
    }
  }

  Nodes nodes() const {
    Dense points;
    Nodes all = weighted(0, points);
    const auto middle = average(all.weights, [&](Index g, Index p) { return points[g][p]; });
    all.centre = node(middle.data()).root;
    return all;
  }

 private:
  struct Node {
    Dense root;
    double log_prior;  // with the Jacobian
  };

  std::vector<double> average(const std::vector<double>& weights, auto f) const {
    std::vector<double> each(size_);
    for (Index p = 0; p < size_; p++)
      each[p] = sum_over(weights.size(), [&](Index g) { return weights[g] * f(g, p); });
    return each;
  }

  // `_triangle` and the prior of `height`.
  Node node(const double* point) const {
    Dense L(k_, k_);
    std::vector<double> logs(k_);
    for (Index p = 0; p < size_; p++)
      if (const auto [j, i] = entries_[p]; i == j) L[i][i] = exp(logs[i] = point[p]);
    double prior = 0;
    for (Index p = 0; p < size_; p++) {
      const auto [j, i] = entries_[p];
      prior += logs[j];
      if (i == j) continue;
      const double spread = sqrt(1 + L[i][i] * L[i][i]);
      L[i][j] = point[p] * spread;
      prior += log(spread);
    }
    for (const Cell& cell : model_.structure.cells) {
      const View<double> corner(L, cell.first, cell.first);
      const Dense pivots = cholesky_factor(tabulate(cell.width, cell.width, [&](Index i, Index j) {
        const double ratio =
            sum_over(cell.width, [&](Index a) { return corner[a][i] * corner[a][j]; });
        return (i == j) + model_.signal[cell.first] * ratio;
      }));
      for (Index i = 0; i < cell.width; i++)
        prior -= 2 * cell.width * model_.tail[cell.first] * log(pivots[i][i]);
    }
    if (!wall_.empty()) {
      const double odds = inner(size_, wall_.data(), point) + wall_[size_];
      prior += smaller(odds, 0.0) - log(1 + exp(-abs(odds)));
    }
    return {axes.directions * L, prior};
  }

  // `lattice.matched`.
  void match(const Dense& points, const std::vector<double>& weights,
             const std::vector<double>& variances) {
    const bool sheared = !model_.structure.leading;
    centre = average(weights, [&](Index g, Index p) { return points[g][p]; });
    auto apart = [&](Index g, Index p) { return points[g][p] - centre[p]; };
    if (sheared) {
      slope = average(weights, [&](Index g, Index p) { return apart(g, pilot_) * apart(g, p); });
      const double variance = slope[pilot_] + variances[pilot_];
      for (double& one : slope) one /= variance;
      slope[pilot_] = 0;
    }
    width = average(weights, [&](Index g, Index p) {
      return std::pow(apart(g, p) - slope[p] * apart(g, pilot_), 2);
    });
    for (Index p = 0; p < size_; p++) {
      const double peers = sheared && p == pilot_ ? 1 : size_;
      width[p] = 0.55 * (1 + 0.8 / peers) * sqrt(width[p] + variances[p]);
    }
  }

  // The guess of `proposal`.
  void start() {
    const Index count = model_.spare < effort_.few_spare_rows && !model_.noise ? effort_.starts : 1;
    const double range = 10 * (1 + std::ranges::max(axes.variances));
    Dense centres(count, size_), spreads(count, size_);
    std::vector<double> weights(count);
    for (Index g = 0; g < count; g++) {
      const double size = std::pow(range, -g / (effort_.starts - 1));
      for (Index p = 0; p < size_; p++) {
        const auto [j, i] = entries_[p];
        const double variance = size * axes.variances[j], levels = model_.counts[j];
        const double typical = variance + (1 + variance) * sqrt(2 / levels), blur = 1 + 1 / typical;
        centres[g][p] = i == j ? log(typical) / 2 : 0;
        spreads[g][p] = (i == j ? blur / 2 : 1) * blur / levels;
      }
      if (count == 1) continue;
      auto [root, prior] = node(centres[g]);
      weights[g] = fmax(Fit(model_, std::move(root), true).log_evidence + prior, -kInf);
    }
    const double total = log_sum_exp(count, [&](Index g) { return weights[g]; });
    for (double& weight : weights) weight = exp(weight - total);
    auto spread = average(weights, [&](Index g, Index p) { return spreads[g][p]; });
    if (!model_.structure.leading) {  // `_uncertainty`
      const auto middle = average(weights, [&](Index g, Index p) { return centres[g][p]; });
      const Dense inverse = inverted(Fit(model_, node(middle.data()).root, true).R, model_.m);
      std::vector<double> squares(k_);
      for (Index j = 0; j < model_.m; j++)
        squares[model_.effect[j]] += std::pow(1 - inner(model_.m, inverse[j], inverse[j]), 2);
      for (Index p = 0; p < size_; p++) spread[p] = larger(spread[p], 1 / fmax(2 * squares[p], 1));
    }
    match(centres, weights, spread);
  }

  // Which lattice to take: `_coarseness`, within the limit of `lattice.weighted`.
  Index lattice(int coarser) const {
    const bool leading = model_.structure.leading;
    const double size = leading ? model_.counts[0] : model_.m;
    const Index coarseness =
        coarser + (!leading && k_ == 1) +
        std::ranges::count_if(leading ? effort_.level_limits : effort_.column_limits,
                              [&](double limit) { return size > limit; });
    auto enough = [&](double nodes) { return nodes >= effort_.nodes_per_entry * size_; };
    return std::min<Index>(coarseness, std::ranges::count_if(effort_.sizes.subspan(1), enough));
  }

  // `lattice.weighted`.
  Nodes weighted(int coarser, Dense& points) const {
    const Index which = lattice(coarser), m = effort_.sizes[which];
    std::vector<Index> steps{1};
    while (std::ssize(steps) < size_)
      steps.push_back(steps.back() * Index(effort_.generators[which]) % m);
    Nodes all;
    points = Dense(m, size_);
    std::vector<double> heights(m);
    double top = -kInf;
    for (Index g = 0; g < m; g++) {
      for (Index p = 0; p < size_; p++) {
        const double u = ((g * steps[order[p]] + m / 2) % m + 0.5) / m;
        const double low = log(u), high = log(1 - u);
        points[g][p] = centre[p] + width[p] * (low - high);
        heights[g] -= low + high;
      }
      const double offset = points[g][pilot_] - centre[pilot_];
      for (Index p = 0; p < size_; p++) points[g][p] += slope[p] * offset;
      auto [root, prior] = node(points[g]);
      Fit fit(model_, 1 * root, true);
      top = larger(heights[g] += fit.log_evidence + prior, top);
      all.roots.push_back(std::move(root));
      if (model_.structure.leading) all.fits.push_back(std::move(fit));
    }
    all.log_integral = log_sum_exp(m, [&](Index g) { return heights[g]; }) - log(double(m)) +
                       sum_over(size_, [&](Index p) { return log(width[p]); });
    std::vector<double>& weights = all.weights;
    weights.resize(m);
    auto enough = [&](double power) {
      double total = 0;
      for (Index g = 0; g < m; g++)
        total += weights[g] = heights[g] > -kInf ? exp(power * (heights[g] - top)) : 0;
      for (double& weight : weights) weight /= total;
      return inner(m, weights.data(), weights.data()) * m * effort_.least_share < 1;
    };
    if (enough(1)) return all;
    double power = 0.5;
    for (int i = 0; i < 12; i++) power += std::ldexp(enough(power) ? 0.25 : -0.25, -i);
    enough(power);
    return all;
  }

  const Model& model_;
  const std::vector<std::pair<Index, Index>>& entries_;
  const Effort& effort_;
  const Index k_, size_;
  const std::vector<double> wall_;  // `Wall`, or empty
  Index pilot_;
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
