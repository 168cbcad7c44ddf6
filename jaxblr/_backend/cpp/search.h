// The search for one member's maximum: `single._search`.
#pragma once

#include "one_scale.h"
#include "relevance.h"

namespace jaxblr::INSTRUCTION_SET::single {

// In the order of `single._kernel`.
struct Task {
  ReductionConstants reduction;
  OneScale::Constants one_scale;
  double distinct_eigenvalue, distinct_rows, warm_up;
  double summarized, ard, learn_scale, learn_noise, student, max_steps, tol, tiny, huge;
};

// Its parts refer to each other, so it cannot be moved.
class Search {
 public:
  Problem problem;

  // `restarts` holds the entries of `relevance.restarts`.
  Search(const Task& task, std::span<const double> restarts, const Data& data)
      : problem(data, task.ard),
        task_(task),
        restarts_(restarts),
        d_(problem.d),
        k_(problem.k),
        p_(problem.p),
        evidence_(problem),
        one_scale_(task.one_scale, problem, evidence_),
        ascent_(p_ + k_),
        as_given_(p_ + k_),
        lower_(p_ + k_),
        x_(p_ + k_),
        start_(p_ + k_),
        trial_(p_ + k_),
        grown_(p_ + k_),
        movable_(p_ + k_, bool(task.learn_noise)) {
    std::fill_n(movable_.begin(), p_, bool(task.learn_scale));
  }
  Search(Search&&) = delete;

  // Climb from the given noise SDs, of which `sigma(output)` is one.
  Summit operator()(auto sigma) {
    for (long i = 0; i < p_ + k_; i++) {
      const double unit = (i < p_ ? problem.x_unit[i] : sigma(i - p_)) / problem.y_unit;
      x_[i] = as_given_[i] = unit * unit;
      lower_[i] = i >= p_ && task_.learn_noise ? problem.floor[i - p_] : 0;
    }
    return informed() ? search() : Summit{};
  }

  // What the maximum multiplies a given variance by, and whether that variance is off its bound.
  double growth(long i) const { return moved(i) ? x_[i] / as_given_[i] : 1; }
  bool free(long i) const { return moved(i) && x_[i] > lower_[i]; }
  bool informed() const { return problem.n > 0; }

 private:
  bool moved(long i) const { return informed() && movable_[i]; }

  // It leaves the maximum in x_.
  Summit search() {
    one_scale_.start(x_[0], &x_[p_], task_.learn_scale, task_.learn_noise);
    if (!task_.ard) return climb(one_scale_, x_);
    for (long j = d_ - 1; j >= 0; j--) x_[j] = x_[0] * problem.useful[j];
    const long useful = std::count(problem.useful.begin(), problem.useful.end(), true);
    if (!distinct(useful)) return best_of_several(useful);
    if (!distinct_form_) distinct_form_.emplace(problem);
    distinct_form_->prepare();
    return climb(*distinct_form_, x_);
  }

  Summit climb(auto& form, Vector<double>& x) {
    auto evaluate = [&](const double* x, Local& local) { evidence_.evaluate(form, x, local); };
    return ascent_.maximise(evaluate, lower_, movable_, x, task_.max_steps, task_.tol);
  }

  // `relevance.distinct`.
  bool distinct(long useful) const {
    long large = 0;
    for (long i = 0; i < problem.rank; i++)
      large += problem.spectrum[i] > task_.distinct_eigenvalue;
    return large == useful && problem.n >= task_.distinct_rows * useful;
  }

  // `relevance.search`, from x_.
  Summit best_of_several(long useful) {
    if (!general_form_) general_form_.emplace(problem);
    auto size = [&](long c) { return problem.rss[c] + problem.explained(c); };
    double typical = 0;
    for (long c = 0; c < k_; c++) typical += size(c) / (k_ * std::max(useful, 1L));
    std::swap(start_, x_);
    Summit best;
    for (long restart = 0; restart * (d_ + 1) < std::ssize(restarts_); restart++) {
      const double* draws = &restarts_[restart * (d_ + 1)];
      const double variance = restart % 4 == 1 ? problem.least_squares() : typical;
      for (long i = 0; i < p_ + k_; i++)
        trial_[i] = !restart || !movable_[i] ? start_[i]
                    : i < d_                 ? problem.useful[i] * draws[i] * variance
                             : larger(lower_[i], draws[d_] * size(i - d_) / problem.n);
      for (long step = 0; step < task_.warm_up; step++) {
        evidence_.grow([&](auto&&... at) { (*general_form_)(at..., false); }, trial_.data(),
                       grown_.data());
        for (long i = 0; i < p_ + k_; i++)
          if (movable_[i]) trial_[i] = larger(lower_[i], grown_[i]);
      }
      const Summit found = climb(*general_form_, trial_);
      if (!restart || found.beats(best)) best = found, std::swap(x_, trial_);
    }
    return best;
  }

  const Task& task_;
  const std::span<const double> restarts_;
  const long d_, k_, p_;
  Evidence evidence_;
  OneScale one_scale_;
  std::optional<DistinctForm> distinct_form_;  // made on first use, like the next
  std::optional<GeneralForm> general_form_;
  Ascent ascent_;
  Vector<double> as_given_, lower_, x_, start_, trial_, grown_;
  std::vector<char> movable_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
