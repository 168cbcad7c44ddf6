// The operation of `_learning/scale_mixture.py`, which explains it.
#include "learning/integrated.h"
#include "learning/scale_grid.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

struct ScaleArguments {
  enum { kData, kGiven, kPlain };
  GridConstants constants;
  IntegralFields fields;
  struct Saved {
    Field low, high, cut, gap, log_floor, rank;
  } saved;

  explicit ScaleArguments(const Call& call)
      : constants{call},
        fields(call, call.constant("summarized"), kPlain),
        saved(call.saved<Saved>()) {}
};

// The spread of the nodes' means has few directions that matter. Smaller ones are dropped.
constexpr double kLeastSpread = 1e-5;

template <class V>
class ScaleMixture {
 public:
  explicit ScaleMixture(const ScaleArguments& a)
      : a_(a),
        reduced_(std::make_unique<Reduction<V>>(a.constants.reduction, a.fields.data,
                                                a.fields.given, false, true)),
        most_rows_(reduced_->rows.rows),
        grid_(a.constants, *reduced_, most_rows_),
        mixture_(a.fields, a.constants.reduction.limits, *reduced_, most_rows_,
                 std::min(most_rows_, grid_.apart.rows)),
        spread_(most_rows_, 0),
        reflector_(most_rows_),
        probed_(reduced_->d, 0) {}

  void operator()(const Members<V>& members) {
    Reduction<V>& reduced = *reduced_;
    const SettingsFields& given = a_.fields.given;
    reduced.project(members);
    reduced.rotate();
    const V repeats = members.read(a_.fields.plain.repeats);
    reduced.n -= repeats;
    const V scale = reduced.x_unit[0] / reduced.y_unit;
    const V prior_dof = given.noise_dof ? members.read(given.noise_dof) : splat<V>(kInf);
    grid_(members.read(given.sigma) / reduced.y_unit, prior_dof, scale,
          [&] { return condition_of_rows(); });
    mix(scale);
    const double most = a_.constants.reduction.limits.mixture_condition;
    const Mask<V> accurate = reduced.resolved & (condition() <= most);
    mixture_.write(members, grid_.noise, grid_.dof, repeats, accurate, grid_.evidence_gain);

    if (!a_.saved.low) return;
    const V shift = 2 * log(reduced.x_unit[0]);
    members.write(a_.saved.low, grid_.low() - shift);
    members.write(a_.saved.high, grid_.high() - shift);
    members.write(a_.saved.cut, grid_.cut() - shift);
    members.write(a_.saved.gap, grid_.gap());
    members.write(a_.saved.log_floor, log(grid_.floor * reduced.y_unit * reduced.y_unit));
    members.write(a_.saved.rank, grid_.rank());
  }

 private:
  // The middle of `_integrate`.
  void mix(V scale) {
    const Reduction<V>& reduced = *reduced_;
    const Index d = reduced.d, count = reduced.count, spreads = compress_spread();
    std::fill_n(mixture_.ratio.data(), d, grid_.central / (reduced.x_unit[0] * reduced.x_unit[0]));
    mixture_.begin(scale / sqrt(grid_.variance), grid_.noise, spreads);
    for (Index i = 0; i < count; i++) {
      const Mask<V> live = reduced.spectrum[i] > 0;
      const V root = sqrt(grid_.weighted[i] / (grid_.variance * grid_.within[i]));
      const V factor = live ? scale * root : V{};
      const V target = live ? reduced.rows[i][reduced.z] / (grid_.within[i] * root) : V{};
      V* row = mixture_.rows[i];
      for (Index j = 0; j < d; j++) row[j] = factor * reduced.rows[i][j];
      row[d] = target * grid_.gain[i];
      for (Index s = 0; s < spreads; s++) row[d + 1 + s] = target * spread_.top[s][i];
    }
    mixture_.add_rows(count);
  }

  V condition_of_rows() const {
    const double least = a_.constants.reduction.limits.rank_tolerance;
    const Reduction<V>& reduced = *reduced_;
    V total{};
    for (Index i = 0; i < reduced.count; i++) {
      const V inverse =
          reduced.spectrum[i] > 0 ? 1 / (reduced.spectrum[i] * reduced.x_unit[0]) : V{};
      for (Index j = 0; j < reduced.d; j++) {
        const V entry = reduced.rows[i][j], term = entry * inverse * reduced.lengths[j];
        total += entry * entry > least * least * reduced.spectrum[i] ? term * term : V{};
      }
    }
    return total;
  }

  // As in `_integrate`, before the spread of the nodes' means widens the triangle.
  V condition() {
    const Reduction<V>& reduced = *reduced_;
    Triangle<V>& form = mixture_.form;
    invert_diagonal(form.top, reduced.d, form.reciprocals.data());
    probed_(form, reduced.d, 0);
    V total{};
    for (Index j = 0; j < reduced.d; j++)
      total += reduced.lengths[j] * reduced.lengths[j] * probed_.variances[j];
    return total / (grid_.noise * reduced.y_unit * reduced.y_unit);
  }

  // Replace the nodes' rows `apart` by a few with the same products. Returns how many.
  Index compress_spread() {
    const Index count = spread_.d = reduced_->count;
    spread_.clear();
    reflector_.absorb(spread_, grid_.apart, grid_.nodes(), kLeastSpread);
    Index kept = 0;
    for (Index i = 0; i < count && kept < grid_.nodes(); i++)
      if (any(spread_.top[i][i] != 0)) std::copy_n(spread_.top[i], count, spread_.top[kept++]);
    return kept;
  }

  const ScaleArguments& a_;
  std::unique_ptr<Reduction<V>> reduced_;  // the next two refer to it, so it must not move
  const Index most_rows_;
  ScaleGrid<V> grid_;
  Mixture<V> mixture_;
  Triangle<V> spread_;
  Reflector<V> reflector_;
  BackSubstitution<V> probed_;
};

}  // namespace
}  // namespace single

void scale_mixture(const Call& call) {
  const single::ScaleArguments a(call);
  const Data& data = a.fields.data;
  const double d = data.d, work = 2e3 + d * d * (4 * d + 50);
  for_members<single::ScaleMixture>(call, a, data.d, work, a.constants.reduction.few_rows(data));
}

}  // namespace jaxblr::INSTRUCTION_SET
