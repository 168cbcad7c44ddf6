// The root at which the evidence is highest: `_learning/terms/search.py`, which explains it.
#pragma once

#include "learning/ascent.h"
#include "learning/terms/axes.h"
#include "learning/terms/scores.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// `search.constants`.
struct Schedule {
  const Call& call;
  double CONSTANT(em_steps), CONSTANT(many_levels), CONSTANT(many_columns), CONSTANT(many_effects),
      CONSTANT(scan_sizes), CONSTANT(max_restarts), CONSTANT(huge_root), CONSTANT(least_noise),
      CONSTANT(least_root), CONSTANT(ridge), CONSTANT(max_steps), CONSTANT(tol),
      CONSTANT(many_entries), CONSTANT(secant_steps), CONSTANT(secant_tol);
};

class Maximum {
 public:
  Summit top;
  std::vector<double> x;
  Dense spread;

  Maximum(const Model& model, const Schedule& schedule)
      : model_(model),
        structure_(model.structure),
        schedule_(schedule),
        k_(structure_.size),
        noise_(noise_guess()),
        curved_(!structure_.leading || structure_.parameters() <= schedule.many_entries),
        ascent_(structure_.parameters(), curved_) {
    const Index q = structure_.leading;
    const bool thorough = q || model.m <= schedule.many_columns,
               diagonal = structure_.cells[0].width < q;
    const bool few = !q || diagonal || model.counts[0] < schedule.many_levels;
    for (int i = 0; i < (few && thorough ? 3 + diagonal : 1); i++) climb(refined(first_spread(i)));
    if (!q && thorough && model.spare > 0.5) {
      const Dense far = freeing(), second = first_spread(1);
      if (sum_over(k_, [&](Index b) { return far[b][b] > second[b][b] ? 1.0 : 0.0; }) > 0)
        climb(refined(1 * far));
    }
    std::vector<Peak> peaks;
    if (thorough && k_ - q <= schedule.many_effects) peaks = scan();
    for (int i = 0; i < schedule.max_restarts && !peaks.empty(); i++) {
      const auto highest = std::max_element(peaks.begin(), peaks.end(),
                                            [](auto& a, auto& b) { return a.value < b.value; });
      Dense from = std::move(highest->root);
      peaks.erase(highest);
      if (climb(std::move(from))) peaks = scan();
    }
    for (double& entry : x) entry = abs(entry) < 1e-8 ? 0 : entry;
  }

  Dense root() const { return spread * structure_.root(x.data()); }

 private:
  struct Peak {
    double value;
    Dense root;
  };

  double noise_guess() const {
    if (model_.noise || !(model_.spare > 0.5)) return model_.noise.value_or(1);
    const double rss = Fit(model_, schedule_.huge_root * identity(k_), true).rss;
    return fmin(fmax(rss / model_.spare, schedule_.least_noise), 1);
  }

  // Entry i of `_starts`, over the noise SD.
  Dense first_spread(int i) const {
    constexpr double factors[] = {1, 30, 0.1, 3};
    Dense start = factors[i] / sqrt(noise_) * identity(k_);
    if (i < 3) return start;
    const Dense ZZ = model_.ranges.total(k_, k_, k_ * k_, [&](Index first, Index last, auto sums) {
      for (Index block = first; block < last; block++)
        fill<Vec>(k_, k_, sums,
                  [&](Index a, Index b) { return sums[a][b] + model_.strip(block)[a][b]; });
    });
    const Dense inverse = inverted(cholesky_factor((1 / model_.counts[0]) * ZZ), k_);
    for (Index j = 0; j < k_; j++) start[j][j] *= fmax(sqrt(inner(k_, inverse[j], inverse[j])), 1);
    return start;
  }

  // `_freeing`, over the noise SD.
  Dense freeing() const {
    const Index m = model_.m;
    auto raised = [&](Index i, Index j) {
      const double entry = model_.gram[i][j];
      return i != j ? entry : entry > 0 ? entry + entry / std::pow(schedule_.huge_root, 2) : 1;
    };
    const Dense inverse = inverted(cholesky_factor(tabulate(m, m, raised)), m);
    Dense start = identity(k_);
    for (Index j = 0; j < m; j++) {
      double& size = start[model_.effect[j]][model_.effect[j]];
      if (model_.gram[j][j] > 0) size = larger(size, sqrt(inner(m, inverse[j], inverse[j])));
    }
    return 1 / sqrt(noise_) * start;
  }

  Dense refined(Dense start) const {
    for (int i = 0; i < schedule_.em_steps; i++)
      start = Derivatives(model_, start, schedule_.least_root).refined();
    return start;
  }

  // It returns whether the climb ended above the best so far.
  bool climb(Dense start) {
    std::vector<double> point = structure_.identity();
    const Index size = point.size();
    const double rounding = 1e-15 * model_.n;
    const double error = rounding * (1 / noise_ + trace(start * transposed(start)));
    const Derivatives derivatives(model_, start, schedule_.least_root);
    auto evaluate = [&](const double* trial, Local& local) {
      if (!curved_) {
        local.value = derivatives(trial, local.gradient.data());
        return;
      }
      Dense hessian;
      local.value = derivatives(trial, local.gradient.data(), hessian);
      complete(local, hessian);
    };
    const double steps = schedule_.max_steps * (curved_ ? 1 : schedule_.secant_steps);
    const double tol = schedule_.tol * (curved_ ? 1 : schedule_.secant_tol);
    Summit summit = ascent_.maximise(evaluate, std::vector<double>(size, -kInf),
                                     std::vector<char>(size, true), point, steps, tol, error);
    if (summit.converged) summit.value += rounding / noise_;
    if (!x.empty() && !summit.beats(top)) return false;
    top = summit;
    x = std::move(point);
    spread = std::move(start);
    return true;
  }

  // `_local`.
  void complete(Local& local, const Dense& hessian) const {
    const Index size = hessian.rows;
    local.curvature = -1 * hessian;
    const Eigen eigen(finite_or_zero(local.curvature));
    const double* sizes = eigen.values.data();
    const auto [lowest, highest] = std::minmax_element(sizes, sizes + size);
    const double largest = larger(-*lowest, *highest);
    auto scaled = [&](Index i, Index k) {
      return eigen.axes[k][i] * larger(abs(sizes[k]), schedule_.ridge * largest);
    };
    local.information = tabulate(size, size, scaled) * eigen.axes;
    if (!(*lowest < -1e-6 * largest)) return;
    const double* axis = eigen.axes[lowest - sizes];
    const double along = inner(size, local.gradient.data(), axis);
    add_row(size, std::copysign(1e-3 * sqrt(-*lowest), along), axis, local.gradient.data());
  }

  std::vector<Peak> scan() const {
    const Index count = schedule_.scan_sizes;
    const auto [fewest, most] = std::ranges::minmax(model_.counts);
    const double least = sqrt(0.1 / most);
    const Axes axes(model_, root());
    std::vector<double> lengths;
    for (double variance : axes.variances) lengths.push_back(fmax(sqrt(variance), least));
    const double reached = structure_.leading ? 0 : std::ranges::max(lengths);
    const double longest = larger(sqrt(10 * model_.n / fewest / noise_), reached);
    const double ratio = std::pow(longest / least, 1.0 / (count - 1));

    std::vector<Peak> peaks;
    for (Index ray = 0; ray < k_ + (k_ > 1); ray++) {
      const double now = ray < k_ ? lengths[ray] : std::ranges::max(lengths);
      auto growth = [&](Index point) { return least * std::pow(ratio, point) / now; };
      auto candidate = [&](Index point) {
        const double factor = growth(point);
        return tabulate(k_, k_, [&](Index i, Index j) {
          const double length = lengths[j] * (ray == j || ray == k_ ? factor : 1);
          return axes.directions[i][j] * larger(length, least);
        });
      };
      std::vector<double> values(count + 2, -kInf);
      for (Index i = 0; i < count; i++)
        values[i + 1] = larger(Fit(model_, candidate(i), structure_.reml).log_evidence, -kInf);
      for (Index i = 0; i < count; i++) {
        const double value = values[i + 1];
        const bool beyond = i == count - 1 && growth(i) < 1;
        const bool known = top.converged && (abs(log(growth(i))) < log(ratio) || beyond);
        if (value > values[i] && value >= values[i + 2] && (!known || value > top.value + 1e-6))
          peaks.push_back({value, candidate(i)});
      }
    }
    return peaks;
  }

  const Model& model_;
  const Structure& structure_;
  const Schedule& schedule_;
  const Index k_;
  const double noise_;
  const bool curved_;
  Ascent ascent_;
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
