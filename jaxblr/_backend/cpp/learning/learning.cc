// The operations behind `learn`, which `_learning/single.py` defines. This file is compiled once
// for each instruction set.
#include "learning/found.h"
#include "learning/one_scale.h"
#include "learning/search.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

struct SearchArguments {
  Task task;
  std::span<const double> restarts;
  Data data;
  SettingsFields given;
  FoundFields found;

  explicit SearchArguments(const Call& call)
      : task{call},
        restarts(call.list("restarts")),
        data(call, 0, task.summarized),
        given(call.argument<SettingsFields>(1)),
        found(call) {
    if (restarts.size() % (data.d + 1)) Call::mismatch();
  }
};

// `single._learn`. The members share every step but the search of ARD.
template <class V>
class Learn {
 public:
  explicit Learn(const SearchArguments& a)
      : a_(a),
        task_(a.task),
        d_(a.data.d),
        p_(task_.ard ? d_ : 1),
        reduced_(task_.reduction, a.data, a.given, task_.ard, task_.ard),
        x_(p_ + 1),
        factors_(p_ + 1),
        free_(p_ + 1) {
    if (task_.ard) relevance_ = std::make_unique<RelevanceSearch>(task_, a.restarts, a.data);
  }

  void operator()(const Members<V>& members) {
    reduced_.project(members);
    reduced_.rotate();
    const V repeats =
        task_.learn_noise ? reduced_.repeats(task_.rounding, task_.hidden_columns) : V{};
    reduced_.n -= repeats;
    const V sigma = members.read(a_.given.sigma), given_dof = members.read(a_.given.noise_dof);
    const V dof = task_.student ? given_dof : splat<V>(kInf);
    const V floor = task_.learn_noise ? reduced_.floor : V{};
    auto as_given = [&](Index i) {
      const V unit = (i < p_ ? reduced_.x_unit[i] : sigma) / reduced_.y_unit;
      return unit * unit;
    };

    const OneScale<V> one_scale(reduced_, dof, task_.grid_step, task_.learn_scale,
                                task_.learn_noise);
    const auto start = one_scale.start({as_given(0), as_given(p_)});
    V converged{}, steps{};
    if (task_.ard) {
      search_each(members, start, dof, converged, steps);
    } else {
      const auto top =
          one_scale.climb(start, {V{}, floor}, task_.ridge, task_.max_steps, task_.tol);
      std::copy_n(top.x.begin(), 2, x_.data());
      converged = count_if<V>(top.converged);
      steps = top.steps;
    }

    const Mask<V> informed = reduced_.n > 0;
    for (Index i = 0; i <= p_; i++) {
      const Mask<V> moved = (i < p_ ? task_.learn_scale : task_.learn_noise) ? informed : Mask<V>{};
      factors_[i] = moved ? sqrt(x_[i] / as_given(i)) : splat<V>(1);
      free_[i] = count_if<V>(moved & (x_[i] > (i < p_ ? V{} : floor)));
    }
    const Mask<V> done = ((converged != 0) & reduced_.resolved) | !informed;
    const Found<V> found{factors_.data(),   free_.data(),           p_,
                         count_if<V>(done), informed ? steps : V{}, repeats};
    a_.found.write(members, found, reduced_, sigma, given_dof,
                   [&](Index j) { return task_.ard ? j : 0; });
  }

 private:
  void search_each(const Members<V>& members, const std::array<V, 2>& start, V dof, V& converged,
                   V& steps) {
    RelevanceSearch& search = *relevance_;
    for (int l = 0; l < members.count; l++) {
      search.reduced.extract(reduced_, l);
      search.reduced.dof = lane(dof, l);
      if (!(search.reduced.n > 0)) continue;
      const Summit top = search(lane(start[0], l), lane(start[1], l));
      for (Index i = 0; i <= p_; i++) set_lane(x_[i], l, search.x[i]);
      set_lane(converged, l, top.converged);
      set_lane(steps, l, top.steps);
    }
    // Spare lanes repeat the first member, and must hold its results.
    auto repeat = [&](V& x) {
      for (int l = members.count; l < kLanes<V>; l++) set_lane(x, l, lane(x, 0));
    };
    for (Index i = 0; i <= p_; i++) repeat(x_[i]);
    repeat(converged);
    repeat(steps);
  }

  const SearchArguments& a_;
  const Task& task_;
  const Index d_, p_;
  Reduction<V> reduced_;
  std::unique_ptr<RelevanceSearch> relevance_;
  Vector<V> x_, factors_, free_;
};

struct Reported {
  Field scale, sigma, converged;
};

struct ReportArguments {
  Reported values;
  Field status;
  Reported result;
};

// `single._reported`.
template <class V>
struct Report {
  const ReportArguments& a;
  explicit Report(const ReportArguments& a) : a(a) {}

  void operator()(const Members<V>& members) const {
    const Mask<V> good = members.read(a.status) < kImproper;
    auto copy = [&](const Field& from, const Field& to, double otherwise) {
      for (Index i = 0; i < to.size; i++)
        members.write(to, good ? members.read(from, i) : splat<V>(otherwise), i);
    };
    copy(a.values.scale, a.result.scale, kNaN);
    copy(a.values.sigma, a.result.sigma, kNaN);
    copy(a.values.converged, a.result.converged, false);
  }
};

}  // namespace
}  // namespace single

void learn(const Call& call) {
  const single::SearchArguments a(call);
  const double d = a.data.d, work = (a.task.ard ? 8 : 1) * (1e3 + d * d * (d + 30));
  for_members<single::Learn>(call, a, a.data.d, work, a.task.reduction.few_rows(a.data));
}

void report_learned(const Call& call) {
  using single::Reported;
  const single::ReportArguments a{call.argument<Reported>(0), call.argument<Field>(1),
                                  call.result<Reported>()};
  for_members<single::Report>(call, a, 1, 10 * (3 + a.result.scale.size));
}

}  // namespace jaxblr::INSTRUCTION_SET
