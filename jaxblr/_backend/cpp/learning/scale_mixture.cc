// The operation of `_learning/scale_mixture.py`, which explains it.
#include "learning/integrated.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

struct ScaleArguments {
  enum { kData, kGiven, kPlain };
  struct Constants {
    const Call& call;
    ReductionConstants reduction{call};
    double CONSTANT(nodes), CONSTANT(spacing), CONSTANT(few_features), CONSTANT(depth),
        CONSTANT(margin), CONSTANT(max_zooms), CONSTANT(tail);
    bool CONSTANT(summarized), CONSTANT(learn_scale), CONSTANT(learn_noise), CONSTANT(marginal);
  } constants;
  IntegralFields fields;
  struct Saved {
    Field low, high, log_floor, rank;
  } saved;

  explicit ScaleArguments(const Call& call)
      : constants{call}, fields(call, constants.summarized, kPlain), saved(call.saved<Saved>()) {}
};

// The spread of the nodes' means has few directions that matter. Smaller ones are dropped.
constexpr double kLeastSpread = 1e-5;

template <class V>
class ScaleMixture {
 public:
  explicit ScaleMixture(const ScaleArguments& a)
      : a_(a),
        c_(a.constants),
        nodes_(c_.nodes),
        reduced_(std::make_unique<Reduction<V>>(c_.reduction, a.fields.data, a.fields.given, false,
                                                true)),
        most_rows_(reduced_->rows.rows),
        mixture_(a.fields, c_.reduction.limits, *reduced_, most_rows_,
                 std::min(most_rows_, nodes_)),
        spread_(most_rows_, 0),
        reflector_(most_rows_),
        gains_(nodes_, most_rows_),
        ratios_(nodes_),
        heights_(nodes_),
        weights_(nodes_),
        noises_(nodes_),
        gain_(most_rows_),
        within_(most_rows_),
        precision_(most_rows_) {}

  void operator()(const Members<V>& members) {
    Reduction<V>& reduced = *reduced_;
    reduced.project(members);
    reduced.rotate();
    const V repeats = members.read(a_.fields.plain.repeats);
    reduced.n -= repeats;
    const double least = c_.reduction.limits.rank_tolerance, noise_floor = c_.reduction.noise_floor;
    const Mask<V> exact = (reduced.rss == 0) & (reduced.n > reduced.rank);
    const V floor = exact ? reduced.n * noise_floor * noise_floor : splat<V>(least * least);
    reduced.rss += floor;
    read_model(members);

    find_grid();
    const V gain = c_.marginal ? evidence_gain() : V{};
    const V dof = c_.learn_noise ? reduced.n : dof_ + reduced.n;
    weigh(dof);
    const V noise = mix(deflation(dof));
    mixture_.write(members, noise, dof, repeats, reduced.resolved, gain);

    if (!a_.saved.low) return;
    const V shift = 2 * log(reduced.x_unit[0]);
    members.write(a_.saved.low, low_ - shift);
    members.write(a_.saved.high, high_ - shift);
    members.write(a_.saved.log_floor, log(floor * reduced.y_unit * reduced.y_unit));
    members.write(a_.saved.rank, reduced.rank);
  }

 private:
  // `_Model`.
  void read_model(const Members<V>& members) {
    const Reduction<V>& reduced = *reduced_;
    const SettingsFields& given = a_.fields.given;
    sigma_ = members.read(given.sigma) / reduced.y_unit;
    dof_ = given.noise_dof ? members.read(given.noise_dof) : splat<V>(kInf);
    scale_ = reduced.x_unit[0] / reduced.y_unit;
    signal_ = V{};
    for (long i = 0; i < reduced.count; i++) signal_ += reduced.spectrum[i];
    signal_ = or_one(signal_);
    centre_ = larger(reduced.n, splat<V>(1)) / signal_;
    has_hyperprior_ = c_.learn_scale ? yes<V>() : reduced.n <= reduced.rank;
    flat_tail_ = c_.marginal ? Mask<V>{} : (reduced.rank > 0) & (reduced.n > reduced.rank);
  }

  struct Node {
    V height, noise;  // if both are learned, `noise` is still to be divided by n
  };

  // `_fits` at one ratio, with the log of `divisor` added to the log determinant.
  [[gnu::always_inline]] Misfit<V> fit(V ratio, V divisor) const {
    const Reduction<V>& reduced = *reduced_;
    const auto growth = [&](long i) { return 1 + ratio * reduced.spectrum[i]; };
    const auto [log_det, squares] =
        misfit_of(reduced.count, reduced.squares.data(), divisor, growth);
    return {log_det, reduced.rss + squares};
  }

  // `_evidence` at x, whose exponential is `ratio`.
  [[gnu::always_inline]] Node node(V x, V ratio, Misfit<V> fit) const {
    const Reduction<V>& reduced = *reduced_;
    const auto [log_det, rss] = fit;
    if (!c_.learn_noise) {
      const V squares = rss / (sigma_ * sigma_);
      return {-(misfit(squares, reduced.n, dof_) + log_det) / 2,
              sigma_ * sigma_ * noise_ratio(squares, reduced.n, dof_)};
    }
    if (c_.learn_scale) return {-(reduced.n * log(rss) + log_det) / 2, rss};
    const V noise = scale_ * scale_ / ratio;
    return {(reduced.n * x - rss / noise - log_det) / 2, noise};
  }

  V step() const { return (high_ - low_) / steps_; }

  // `_nodes`. The lanes all take as many as any of them needs.
  void count_nodes(double spacing) {
    const double fewest = reduced_->d <= c_.few_features ? c_.nodes / 2 : c_.nodes;
    nodes_ = 0;
    for (int l = 0; l < kLanes<V>; l++) {
      const double wanted = std::floor(lane(high_ - low_, l) / spacing) + 1;
      const double steps = smaller(larger(wanted, fewest - 1), c_.nodes - 1);
      set_lane(steps_, l, steps);
      nodes_ = std::max(nodes_, long(steps) + 1);
    }
  }

  // The log density at each node, with `_hyperprior`. Returns the highest.
  V evaluate() {
    const V spacing = step(), growth = exp(spacing), inverse = 1 / centre_, origin = log(centre_);
    V ratio = exp(low_), top = splat<V>(-kInf);
    // In one loop, the processor would wait for each node's logarithms before it began the next.
    for (long g = 0; g < nodes_; g++, ratio *= growth) {
      const V once = 1 + ratio * inverse;
      const Misfit<V> here =
          fit(ratio, has_hyperprior_ ? (flat_tail_ ? once : once * once) : V{} + 1);
      ratios_[g] = ratio;
      heights_[g] = here.log_det;
      noises_[g] = here.squares;
    }
    for (long g = 0; g < nodes_; g++) {
      const V x = low_ + double(g) * spacing;
      const Node here = node(x, ratios_[g], {heights_[g], noises_[g]});
      noises_[g] = here.noise;
      const V height = here.height + (has_hyperprior_ ? (x - origin) / 2 : V{});
      heights_[g] = double(g) <= steps_ ? height : splat<V>(-kInf);
      top = larger(heights_[g], top);
    }
    return top;
  }

  // `_grid`. It leaves the nodes evaluated.
  void find_grid() {
    const Reduction<V>& reduced = *reduced_;
    const V n = larger(reduced.n, splat<V>(1));
    V lowest = centre_ / n, highest = centre_, weakest = splat<V>(1);
    auto mark = [&](V ratio) {
      lowest = smaller(lowest, ratio);
      highest = larger(highest, ratio);
    };
    for (long i = 0; i < reduced.count; i++)
      weakest = reduced.spectrum[i] > 0 ? smaller(weakest, reduced.spectrum[i]) : weakest;
    mark(1 / weakest);
    if (c_.learn_scale) {
      mark(1 + reduced.rank * reduced.least_squares() /
                   (c_.learn_noise ? reduced.rss / n : sigma_ * sigma_));
    } else {
      mark(scale_ * scale_ * n / reduced.rss);
      mark(scale_ * scale_ * n / (reduced.rss + reduced.explained()));
    }
    low_ = log(lowest) - c_.margin;
    high_ = log(highest) + c_.margin;
    for (long zooms = 0;; zooms++) {
      const bool scouting = zooms == 0 && reduced.d <= c_.few_features;
      count_nodes(c_.spacing * (1 + scouting));
      top_ = evaluate();
      V first = splat<V>(nodes_), last = splat<V>(-1);
      for (long g = 0; g < nodes_; g++) {
        const Mask<V> kept = heights_[g] > top_ - c_.depth;
        first = kept ? smaller(first, splat<V>(g - 1)) : first;
        last = kept ? splat<V>(g + 1) : last;
      }
      const Mask<V> coarse =
          (last > first) & (2 * (last - first) < (scouting ? V{} + kInf : steps_));
      if (!scouting && (!any(coarse) || zooms >= c_.max_zooms)) return;
      const V spacing = step();
      high_ = coarse ? low_ + last * spacing : high_;
      low_ = coarse ? low_ + first * spacing : low_;
    }
  }

  // `_gain`.
  V evidence_gain() const {
    V total{};
    for (long g = 0; g < nodes_; g++) total += exp(heights_[g] - top_);
    const V ratio = scale_ * scale_ / (sigma_ * sigma_);
    const V integral = top_ + log(total * step() / (has_hyperprior_ ? V{} + M_PI : V{} + 1));
    return integral - node(log(ratio), ratio, fit(ratio, splat<V>(1))).height;
  }

  // `_weights`.
  void weigh(V dof) {
    const Reduction<V>& reduced = *reduced_;
    if (!c_.learn_scale) {
      const Mask<V> as_scale = (reduced.n <= 2) & !has_hyperprior_;
      top_ = splat<V>(-kInf);
      for (long g = 0; g < nodes_; g++)
        top_ = larger(heights_[g] += as_scale ? double(g) * step() : V{}, top_);
    }
    V total{};
    for (long g = 0; g < nodes_; g++) total += weights_[g] = exp(heights_[g] - top_);
    if (c_.learn_noise && c_.learn_scale) total -= limit_noisiest(c_.tail * total);
    V factor = c_.learn_noise ? 1 / reduced.n : splat<V>(1);
    if (!c_.learn_scale) factor = deflation(dof);
    const V inverse = 1 / total;
    for (long g = 0; g < nodes_; g++) {
      weights_[g] *= inverse;
      noises_[g] *= weights_[g] * factor;
    }
  }

  // The noisiest nodes come first, and have the weight `tail`. Returns how much of it they lose.
  V limit_noisiest(V tail) {
    V left = tail, logs{}, lost{};
    long end = 0;
    for (; end < nodes_ && any(left > 0); end++) {
      const V share = smaller(weights_[end], left);
      logs += share * log(noises_[end]);
      left -= share;
    }
    const V most = exp(logs / tail);
    for (long g = 0; g < end; g++) {
      const V kept = weights_[g] * smaller(splat<V>(1), most / noises_[g]);
      lost += weights_[g] - kept;
      weights_[g] = kept;
    }
    return lost;
  }

  // The middle of `_integrate`. Returns the squared scale of the noise.
  V mix(V deflated) {
    const Reduction<V>& reduced = *reduced_;
    const long d = reduced.d, count = reduced.count;
    const V typical = signal_ / larger(reduced.rank, splat<V>(1));
    V noise{}, variance{}, left{}, central{};
    for (Vector<V>* sums : {&gain_, &within_, &precision_}) sums->clear();
    for (long g = 0; g < nodes_; g++) {
      const V ratio = ratios_[g], prior = noises_[g] * ratio;
      const V share = weights_[g] / (1 + typical * ratio);
      noise += noises_[g];
      variance += prior;
      left += share;
      central += share * ratio;
      for_vectors<V>(0, count, [&](long c) {
        const Vec gain = ratio / (1 + ratio * load(&reduced.spectrum[c]));
        store(gains_[g] + c, gain);
        store(&gain_[c], load(&gain_[c]) + weights_[g] * gain);
        store(&within_[c], load(&within_[c]) + noises_[g] * gain);
        store(&precision_[c], load(&precision_[c]) + prior * gain);
      });
    }
    central = c_.learn_scale ? central / left : scale_ * scale_ / noise;
    std::fill_n(mixture_.ratio.data(), d, central / (reduced.x_unit[0] * reduced.x_unit[0]));

    const long spreads = compress_spread(deflated);
    mixture_.begin(scale_ / sqrt(variance), noise, spreads);
    for (long i = 0; i < count; i++) {
      const Mask<V> live = reduced.spectrum[i] > 0;
      const V root = sqrt(precision_[i] / (variance * within_[i]));
      const V factor = live ? scale_ * root : V{};
      const V target = live ? reduced.rows[i][reduced.z] / (within_[i] * root) : V{};
      V* row = mixture_.rows[i];
      for (long j = 0; j < d; j++) row[j] = factor * reduced.rows[i][j];
      row[d] = target * gain_[i];
      for (long s = 0; s < spreads; s++) row[d + 1 + s] = target * spread_.top[s][i];
    }
    mixture_.add_rows(count);
    return noise;
  }

  // Replace the nodes' rows `apart` by a few with the same products. Returns how many.
  long compress_spread(V deflated) {
    const long count = spread_.d = reduced_->count;
    for (long g = 0; g < nodes_; g++) {
      const V root = sqrt(deflated * weights_[g]);
      for_vectors<V>(0, count, [&](long c) {
        store(gains_[g] + c, root * (load(gains_[g] + c) - load(&gain_[c])));
      });
    }
    spread_.clear();
    reflector_.absorb(spread_, gains_, nodes_, kLeastSpread);
    long kept = 0;
    for (long i = 0; i < count && kept < nodes_; i++)
      if (any(spread_.top[i][i] != 0)) std::copy_n(spread_.top[i], count, spread_.top[kept++]);
    return kept;
  }

  const ScaleArguments& a_;
  const ScaleArguments::Constants& c_;
  long nodes_;                             // at first, the most that there can be
  std::unique_ptr<Reduction<V>> reduced_;  // `mixture_` refers to it, so it must not move
  const long most_rows_;
  Mixture<V> mixture_;
  Triangle<V> spread_;
  Reflector<V> reflector_;
  Matrix<V> gains_;
  Vector<V> ratios_, heights_, weights_, noises_, gain_, within_, precision_;
  V sigma_{}, dof_{}, scale_{}, signal_{}, centre_{};  // `centre_` is a ratio, and not its log
  V low_{}, high_{}, steps_{}, top_{};
  Mask<V> has_hyperprior_{}, flat_tail_{};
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
