// The operations behind `learn`, which `_learning/single.py` defines. This file is compiled once
// for each instruction set.
#include "search.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

struct Arguments {
  static constexpr size_t kTaskSize = sizeof(Task) / sizeof(double);

  Task task;
  std::span<const double> restarts;  // the constants that follow the task
  Data data;
  SettingsFields given;
  struct Found {
    SettingsFields settings;
    Field converged, steps, block_scales;
  } found;
  struct Maximum {
    Field factors, free;
  } saved;

  explicit Arguments(const Call& call)
      : task(task_of(call)),
        restarts(call.constants.subspan(kTaskSize)),
        data(call, 0, task.summarized),
        given(call.argument<SettingsFields>(1)),
        found(call.argument<Found>(2)),
        saved(call.argument<Maximum>(3)) {
    if (restarts.size() % (data.d + 1) || data.total_rows() > data.d) Call::mismatch();
  }

  static Task task_of(Call call) {
    call.constants = call.constants.first(std::min(kTaskSize, call.constants.size()));
    return call.settings<Task>();
  }
};

// The members share every step but the search itself, whose course differs between them.
template <class V>
class Learn {
 public:
  explicit Learn(const Arguments& a)
      : a_(a),
        d_(a.data.d),
        k_(a.data.k),
        p_(a.task.ard ? d_ : 1),
        T_(d_, a.given.root),
        reduction_(a.task.reduction, a.data, a.task.ard),
        search_(std::make_unique<Search>(a.task, a.restarts, a.data)),
        mean_(d_, k_),
        sigma_(k_),
        factors_(p_ + k_),
        free_(p_ + k_) {}

  void operator()(const Members<V>& members) {
    const SettingsFields& in = a_.given;
    T_.read(members, in.scale, in.root), dof_ = members.read(in.noise_dof);
    read_mean(members, in.mean, 0, mean_);
    members.read_broadcast(in.sigma, k_, sigma_.data());
    reduction_(members, T_, mean_);

    Search& search = *search_;
    const V resolved = reduction_.resolved ? splat<V>(1) : V{};
    V converged{}, steps{};
    for (int l = 0; l < members.count; l++) {
      reduction_.extract(l, search.problem);
      if (a_.task.student) search.problem.dof = lane(dof_, l);
      const Summit top = search([&](long output) { return lane(sigma_[output], l); });
      for (long i = 0; i < p_ + k_; i++)
        set_lane(factors_[i], l, search.growth(i)), set_lane(free_[i], l, search.free(i));
      set_lane(converged, l, !search.informed() || (top.converged && lane(resolved, l)));
      set_lane(steps, l, std::max(top.steps, 0L));
    }
    // Spare lanes repeat the first member, and must hold its results.
    auto repeat = [&](V& x) {
      for (int l = members.count; l < kLanes<V>; l++) set_lane(x, l, lane(x, 0));
    };
    repeat(converged), repeat(steps);
    for (long i = 0; i < p_ + k_; i++)
      repeat(factors_[i]), repeat(free_[i]), factors_[i] = sqrt(factors_[i]);

    members.write(a_.found.converged, converged), members.write(a_.found.steps, steps);
    members.write(a_.saved.factors, 0, a_.saved.free.size, factors_.data());
    members.write(a_.saved.free, 0, a_.saved.free.size, free_.data());
    write_settings(members);
  }

 private:
  // `single._scaled` and `single._storable`.
  void write_settings(const Members<V>& members) {
    const SettingsFields& out = a_.found.settings;
    Mask<V> good = dof_ >= 0;
    for (long j = 0; j < out.scale.size; j++) {
      const V factor = T_.flat(j) ? splat<V>(1) : factors_[a_.task.ard ? j : 0];
      for (long c = 0; c < k_; c++) good &= is_finite(mean_[j][c]);
      good &= T_.scale[j] >= 0;
      const V scale = T_.scale[j] *= factor;
      good &= (scale == 0) | (scale == kInf) | ((scale > a_.task.tiny) & (scale < a_.task.huge));
      for (long i = 0; i < T_.root.rows; i++) T_.root[i][j] *= factor;
    }
    for (long c = 0; c < k_; c++) good &= is_finite(sigma_[c]), good &= sigma_[c] > 0;
    for (long c = 0; c < k_; c++) sigma_[c] *= factors_[p_ + c] * nan_unless<V>(good);
    members.write(out.mean, 0, out.scale.size, out.mean.size / out.scale.size, mean_);
    members.write(out.scale, 0, out.scale.size, T_.scale.data());
    if (T_.full) members.write(out.root, 0, d_, d_, T_.root);
    members.write(out.sigma, 0, out.sigma.size, sigma_.data());
    members.write(out.noise_dof, dof_);
  }

  const Arguments& a_;
  const long d_, k_, p_;
  Basis<V> T_;
  Reduction<V> reduction_;
  std::unique_ptr<Search> search_;
  Matrix<V> mean_;
  Vector<V> sigma_, factors_, free_;
  V dof_{};
};

struct Reported {
  Field scale, sigma, converged;
};

struct ReportArguments {
  Reported found;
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
      for (long i = 0; i < to.size; i++)
        members.write(to, good ? members.read(from, from.size > 1 ? i : 0) : splat<V>(otherwise),
                      i);
    };
    copy(a.found.scale, a.result.scale, kNaN), copy(a.found.sigma, a.result.sigma, kNaN);
    copy(a.found.converged, a.result.converged, false);
  }
};

}  // namespace
}  // namespace single

void learn(const Call& call) {
  const single::Arguments a(call);
  const double d = a.data.d, work = (a.task.ard ? 4 : 1) * a.data.k * (2e3 + d * d * (d + 30));
  for_members<single::Learn>(call, a, a.data.d, work, a.task.reduction.by_jacobi(a.data));
}

void report_learned(const Call& call) {
  using single::Reported;
  const single::ReportArguments a{call.argument<Reported>(0), call.argument<Field>(1),
                                  call.argument<Reported>(2)};
  for_members<single::Report>(call, a, 1, 10 * (3 + a.result.scale.size));
}

}  // namespace jaxblr::INSTRUCTION_SET
