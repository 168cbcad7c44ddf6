// The search for one member's maximum with a variance for each weight: `relevance.search`.
#pragma once

#include "learning/relevance.h"

namespace jaxblr::INSTRUCTION_SET::single {

// The constants of `single._kernel`.
struct Task {
  const Call& call;
  ReductionConstants reduction{call};
  double CONSTANT(rounding), CONSTANT(hidden_columns), CONSTANT(grid_step), CONSTANT(ridge),
      CONSTANT(distinct_eigenvalue), CONSTANT(distinct_rows), CONSTANT(warm_up),
      CONSTANT(max_steps), CONSTANT(tol);
  bool CONSTANT(summarized), CONSTANT(ard), CONSTANT(learn_scale), CONSTANT(learn_noise),
      CONSTANT(student);
};

// Its parts refer to each other, so it cannot be moved.
class RelevanceSearch {
 public:
  Reduced reduced;
  Vector<double> x;  // the maximum

  // `restarts` holds the entries of `relevance.restarts`.
  RelevanceSearch(const Task& task, std::span<const double> restarts, const Data& data)
      : reduced(data.total_rows(), data.d),
        x(data.d + 1),
        task_(task),
        restarts_(restarts),
        d_(data.d),
        evidence_(reduced),
        ascent_(d_ + 1),
        lower_(d_ + 1),
        start_(d_ + 1),
        trial_(d_ + 1),
        grown_(d_ + 1),
        movable_(d_ + 1, true) {
    movable_[d_] = task.learn_noise;
  }
  RelevanceSearch(RelevanceSearch&&) = delete;

  // Climb from the best shared variance and its noise.
  Summit operator()(double v, double noise) {
    for (Index j = 0; j < d_; j++) x[j] = reduced.useful[j] ? v : 0;
    x[d_] = noise;
    lower_[d_] = task_.learn_noise ? reduced.floor : 0;
    const Index useful = std::count(reduced.useful.begin(), reduced.useful.end(), true);
    if (!distinct(useful)) return best_of_several(useful);
    if (!distinct_form_) distinct_form_.emplace(reduced);
    distinct_form_->prepare();
    return climb(*distinct_form_, x);
  }

 private:
  Summit climb(auto& form, Vector<double>& from) {
    auto evaluate = [&](const double* point, Local& local) {
      evidence_.evaluate(form, point, local);
    };
    return ascent_.maximise(evaluate, lower_, movable_, from, task_.max_steps, task_.tol);
  }

  // `relevance.distinct`.
  bool distinct(Index useful) const {
    Index large = 0;
    for (Index i = 0; i < reduced.rank; i++)
      large += reduced.spectrum[i] > task_.distinct_eigenvalue;
    return large == useful && reduced.n >= task_.distinct_rows * useful;
  }

  Summit best_of_several(Index useful) {
    if (!general_form_) general_form_.emplace(reduced);
    const double size = reduced.rss + reduced.explained,
                 typical = size / std::max<Index>(useful, 1);
    std::swap(start_, x);
    Summit best;
    for (Index restart = 0; restart * (d_ + 1) < std::ssize(restarts_); restart++) {
      const double* draws = &restarts_[restart * (d_ + 1)];
      const double variance = restart % 4 == 1 ? reduced.least_squares : typical;
      for (Index j = 0; j < d_; j++)
        trial_[j] = !restart ? start_[j] : reduced.useful[j] ? draws[j] * variance : 0;
      trial_[d_] = restart && task_.learn_noise ? larger(lower_[d_], draws[d_] * size / reduced.n)
                                                : start_[d_];
      for (Index step = 0; step < task_.warm_up; step++) {
        evidence_.grow([&](auto&&... given) { (*general_form_)(given..., false); }, trial_.data(),
                       grown_.data());
        for (Index i = 0; i <= d_; i++)
          if (movable_[i]) trial_[i] = larger(lower_[i], grown_[i]);
      }
      const Summit summit = climb(*general_form_, trial_);
      if (restart && !summit.beats(best)) continue;
      best = summit;
      std::swap(x, trial_);
    }
    return best;
  }

  const Task& task_;
  const std::span<const double> restarts_;
  const Index d_;
  Evidence evidence_;
  std::optional<DistinctForm> distinct_form_;  // made on first use, like the next
  std::optional<GeneralForm> general_form_;
  Ascent ascent_;
  Vector<double> lower_, start_, trial_, grown_;
  std::vector<char> movable_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
