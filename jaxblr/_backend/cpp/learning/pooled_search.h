// The search for the best population: `_search` of `_learning/pooled.py`, which explains it.
#pragma once

#include "learning/ascent.h"
#include "learning/scores.h"
#include "linalg/eigen.h"

namespace jaxblr::INSTRUCTION_SET::pooling {

// `pooled._Schedule`, `ascent.RIDGE` and the options of the ascent.
struct Schedule {
  const Call& call;
  double CONSTANT(em_steps), CONSTANT(many_groups), CONSTANT(scan_sizes), CONSTANT(max_restarts),
      CONSTANT(ridge), CONSTANT(max_steps), CONSTANT(tol);
};

class Search {
 public:
  // The best maximum: `pooled._Maximum`.
  Summit top;
  std::vector<double> x;
  Dense spread;

  Search(const Model& model, const Schedule& schedule)
      : model_(model),
        data_(model.data),
        design_(model.design),
        schedule_(schedule),
        q_(design_.q),
        noise_(data_.noise.value_or(data_.noise_guess)),
        unit_(unit_spread()),
        ascent_(model.shape_size()) {
    const int climbs = design_.diagonal ? 4 : data_.count < schedule.many_groups ? 3 : 1;
    for (int i = 0; i < climbs; i++) climb(refined(first_spread(i)));
    std::vector<Peak> peaks = scan();
    for (int i = 0; i < schedule.max_restarts && !peaks.empty(); i++) {
      const auto highest = std::max_element(peaks.begin(), peaks.end(),
                                            [](auto& a, auto& b) { return a.value < b.value; });
      Dense from = std::move(highest->spread);
      peaks.erase(highest);
      if (climb(std::move(from))) peaks = scan();
    }
    for (double& entry : x) entry = abs(entry) < 1e-8 ? 0 : entry;
  }

  const Dense& unit() const { return unit_; }

 private:
  struct Peak {
    double value;
    Dense spread;
  };

  // The spread of `mixed.frame`.
  Dense unit_spread() const {
    const std::vector<long>& varying = design_.varying;
    if (varying.empty()) return Dense(data_.d, 1);
    const Dense pick = tabulate(data_.d, q_, [&](long i, long j) { return varying[j] == i; });
    Dense columns = data_.R * pick;
    if (!design_.diagonal) return pick * solved(triangularized(std::move(columns)), identity(q_));
    return tabulate(data_.d, q_,
                    [&](long i, long j) { return pick[i][j] / column_norm(columns, j); });
  }

  // Entry i of the fixed starts, `spreads` in Python.
  Dense first_spread(int i) const {
    constexpr double factors[] = {1, 30, 0.1, 3};
    Dense result = factors[i] / sqrt(noise_) * unit_;
    if (i < 3 || design_.varying.empty()) return result;
    const Dense inflation = transposed(solved(triangularized(data_.R * unit_), identity(q_)));
    for (long j = 0; j < q_; j++) result[design_.varying[j]][j] *= column_norm(inflation, j);
    return result;
  }

  // `mixed.start`.
  std::vector<double> start() const {
    std::vector<double> from(model_.shape_size());
    for (long e = 0; auto [i, j] : design_.entries) from[e++] = i == j;
    return from;
  }

  Dense refined(Dense own) const {
    Design plain = design_;
    plain.reml = false;
    const Model model{data_, plain};
    for (int i = 0; i < schedule_.em_steps; i++)
      own = Derivatives(model, own).refined(start().data());
    return own;
  }

  // It returns whether the climb ended above the best so far.
  bool climb(Dense own) {
    std::vector<double> from = start();
    const long size = model_.shape_size();
    const Dense directions = data_.R * own;
    const double squares =
        sum_over(q_, [&](long j) { return std::pow(column_norm(directions, j), 2); });
    const double error = 1e-15 * (1 / noise_ + squares);  // of each row's term in the evidence
    const Derivatives derivatives(model_, own);
    auto evaluate = [&](const double* at, Local& local) {
      Dense hessian;
      local.value = derivatives(at, local.gradient.data(), hessian);
      complete(local, hessian);
    };
    Summit found =
        ascent_.maximise(evaluate, std::vector<double>(size, -kInf), std::vector<char>(size, true),
                         from, schedule_.max_steps, schedule_.tol, error * data_.rows);
    if (found.converged) found.value += rounding();
    const bool better = x.empty() || found.beats(top);
    if (better) top = found, x = std::move(from), spread = std::move(own);
    return better;
  }

  double rounding() const { return 1e-15 * data_.rows / noise_; }

  // `pooled._local`.
  void complete(Local& local, const Dense& hessian) const {
    const long size = model_.shape_size();
    local.curvature = -1 * hessian;
    const Eigen eigen(tabulate(
        size, size, [&](long i, long j) { return is_finite(hessian[i][j]) ? -hessian[i][j] : 0; }));
    const double* sizes = eigen.values.data();
    const auto [lowest, highest] = std::minmax_element(sizes, sizes + size);
    const double largest = larger(-*lowest, *highest);
    local.information =
        tabulate(size, size,
                 [&](long i, long k) {
                   return eigen.axes[k][i] * larger(abs(sizes[k]), schedule_.ridge * largest);
                 }) *
        eigen.axes;
    if (!(*lowest < -1e-6 * largest)) return;
    const double* axis = eigen.axes[lowest - sizes];
    const double along = sum_over(size, [&](long i) { return local.gradient[i] * axis[i]; });
    add_row(size, std::copysign(1e-3 * sqrt(-*lowest), along), axis, local.gradient.data());
  }

  // `pooled._scan`.
  std::vector<Peak> scan() const {
    std::vector<Peak> peaks;
    if (design_.varying.empty()) return peaks;
    const long count = schedule_.scan_sizes;
    const double least = sqrt(0.1 / data_.count),
                 most = sqrt(10 * data_.rows / data_.count / noise_);
    const double ratio = std::pow(most / least, 1.0 / (count - 1));

    const Dense root = data_.R * (spread * model_.shape(x.data()));
    Dense axes = 1 * unit_;
    if (!design_.diagonal) {
      const Dense inner = transposed(data_.R * unit_) * root;
      axes = unit_ * transposed(Eigen(inner * transposed(inner)).axes);
    }
    const Dense parts = design_.diagonal ? 1 * root : transposed(root) * (data_.R * axes);
    std::vector<double> lengths(q_);
    for (long j = 0; j < q_; j++) lengths[j] = larger(column_norm(parts, j), least);
    const double longest = *std::max_element(lengths.begin(), lengths.end());

    const std::vector<double> at = start();
    for (long ray = 0; ray < q_ + (q_ > 1); ray++) {
      const double now = ray < q_ ? lengths[ray] : longest;
      auto factor = [&](long k) { return least * std::pow(ratio, k) / now; };
      auto candidate = [&](long k) {
        const double own = factor(k);
        return tabulate(data_.d, q_, [&](long i, long j) {
          return axes[i][j] * larger(lengths[j] * (ray == j || ray == q_ ? own : 1), least);
        });
      };
      std::vector<double> values(count + 2, -kInf);
      for (long k = 0; k < count; k++)
        values[k + 1] = larger(Population(model_, candidate(k), at.data()).log_evidence, -kInf);
      for (long k = 0; k < count; k++) {
        const double value = values[k + 1];
        const bool beyond = k == count - 1 && factor(k) < 1;
        const bool known = top.converged && (abs(log(factor(k))) < log(ratio) || beyond);
        if (value > values[k] && value >= values[k + 2] && (!known || value > top.value + 1e-6))
          peaks.push_back({value, candidate(k)});
      }
    }
    return peaks;
  }

  const Model& model_;
  const Groups& data_;
  const Design& design_;
  const Schedule& schedule_;
  const long q_;
  const double noise_;
  const Dense unit_;  // a spread whose directions have length 1 in the frame
  Ascent ascent_;
};

}  // namespace jaxblr::INSTRUCTION_SET::pooling
