// The nodes of the integral over one scale, and their weights: see `_learning/scale_mixture.py`.
#pragma once

#include "learning/spectrum.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET::single {

// `scale_mixture.constants`.
struct GridConstants {
  const Call& call;
  ReductionConstants reduction{call};
  double CONSTANT(nodes), CONSTANT(spacing), CONSTANT(few_features), CONSTANT(depth),
      CONSTANT(margin), CONSTANT(max_zooms), CONSTANT(coarse_share), CONSTANT(least_residual),
      CONSTANT(tail);
  bool CONSTANT(learn_scale), CONSTANT(learn_noise), CONSTANT(marginal);
};

// Its public members are those of `scale_mixture.Weighed`, summed over the nodes.
template <class V>
class ScaleGrid {
 public:
  Matrix<V> apart;
  Vector<V> gain, within, weighted;  // the gains times weights, noises, and noises and ratios
  V noise{}, variance{}, central{}, dof{}, floor{}, evidence_gain{};

  ScaleGrid(const GridConstants& constants, Spectrum<V>& rows, Index most_rows)
      : apart(constants.nodes, most_rows),
        gain(most_rows),
        within(most_rows),
        weighted(most_rows),
        c_(constants),
        reduced_(rows),
        ratios_(apart.rows),
        heights_(apart.rows),
        weights_(apart.rows),
        noises_(apart.rows) {}

  Index nodes() const { return nodes_; }
  V rank() const { return rank_; }
  V low() const { return low_; }
  V high() const { return high_; }
  V cut() const { return cut_; }
  V gap() const { return gap_; }

  // The repeats must have been taken off the rows. The noise and the scale are as given.
  // `condition()` is asked for only if no row seems to be spare, since it matters only then.
  void operator()(V sigma, V prior_dof, V scale, auto condition) {
    const double tolerance = c_.reduction.limits.rank_tolerance;
    Mask<V> dependent =
        (reduced_.columns == reduced_.rank) & (reduced_.rank > 1) & (reduced_.n == reduced_.rank);
    if (any(dependent)) dependent &= condition() * (tolerance * tolerance) > 1;
    rank_ = reduced_.rank - count_if<V>(dependent);
    set_model(sigma, prior_dof, scale);
    find_grid();
    if (c_.marginal) evidence_gain = integrated_gain();
    dof = c_.learn_noise ? reduced_.n : dof_ + reduced_.n;
    weigh();
    sum_gains();
  }

 private:
  // This far into a margin, the prior or the determinant has taken over the density's slope.
  static constexpr double kMarginRead = 2;

  // `model`.
  void set_model(V sigma, V prior_dof, V scale) {
    const double least = c_.least_residual, noise_floor = c_.reduction.noise_floor;
    const Mask<V> exact = (reduced_.rss == 0) & (reduced_.n > reduced_.rank);
    floor = exact ? reduced_.n * noise_floor * noise_floor : splat<V>(least * least);
    reduced_.rss += floor;
    sigma_ = sigma;
    dof_ = prior_dof;
    scale_ = scale;
    signal_ = V{};
    for (Index i = 0; i < reduced_.count; i++) signal_ += reduced_.spectrum[i];
    signal_ = or_one(signal_);
    centre_ = larger(reduced_.n, splat<V>(1)) / signal_;
    has_hyperprior_ = c_.learn_scale ? yes<V>() : reduced_.n <= rank_;
    flat_tail_ = c_.marginal ? Mask<V>{} : (rank_ > 0) & (reduced_.n > rank_);
  }

  struct Node {
    V height, noise;  // if both are learned, `noise` is still to be divided by n
  };

  // `_fits` at one ratio, with the log of `divisor` added to the log determinant.
  [[gnu::always_inline]] Misfit<V> fit(V ratio, V divisor) const {
    const auto growth = [&](Index i) { return 1 + ratio * reduced_.spectrum[i]; };
    const auto [log_det, squares] =
        misfit_of(reduced_.count, reduced_.squares.data(), divisor, growth);
    return {log_det, reduced_.rss + squares};
  }

  // `_evidence` at x, whose exponential is `ratio`.
  [[gnu::always_inline]] Node node(V x, V ratio, Misfit<V> fit) const {
    const auto [log_det, rss] = fit;
    if (!c_.learn_noise) {
      const V squares = rss / (sigma_ * sigma_);
      return {-(misfit(squares, reduced_.n, dof_) + log_det) / 2,
              sigma_ * sigma_ * noise_ratio(squares, reduced_.n, dof_)};
    }
    if (c_.learn_scale) return {-(reduced_.n * log(rss) + log_det) / 2, rss};
    const V noise = scale_ * scale_ / ratio;
    return {(reduced_.n * x - rss / noise - log_det) / 2, noise};
  }

  V step() const { return (high_ - low_) / steps_; }

  // Where a node lies, for the given `step`.
  V place(Index g, V spacing) const {
    const V x = low_ + double(g) * spacing;
    return x > cut_ ? x + gap_ : x;
  }

  // `nodes_of`. The lanes all take as many as any of them needs.
  void count_nodes(double spacing) {
    const double fewest = reduced_.d <= c_.few_features ? c_.nodes / 2 : c_.nodes;
    nodes_ = 0;
    for (int l = 0; l < kLanes<V>; l++) {
      const double wanted = std::floor(lane(high_ - low_, l) / spacing) + 1;
      const double steps = smaller(larger(wanted, fewest - 1), c_.nodes - 1);
      set_lane(steps_, l, steps);
      nodes_ = std::max(nodes_, Index(steps) + 1);
    }
  }

  // The log density at some of the nodes, with `_hyperprior`. It raises `top_` to the highest.
  void evaluate(Index first, Index last) {
    if (first == last) return;
    const V spacing = step(), growth = exp(spacing), inverse = 1 / centre_, origin = log(centre_);
    const V jump = any(gap_ > 0) ? exp(gap_) : splat<V>(1);
    V even = exp(low_ + double(first) * spacing), top = top_;
    // In one loop, the processor would wait for each node's logarithms before it began the next.
    for (Index g = first; g < last; g++, even *= growth) {
      const V ratio = low_ + double(g) * spacing > cut_ ? even * jump : even;
      const V once = 1 + ratio * inverse;
      const Misfit<V> here =
          fit(ratio, has_hyperprior_ ? (flat_tail_ ? once : once * once) : V{} + 1);
      ratios_[g] = ratio;
      heights_[g] = here.log_det;
      noises_[g] = here.squares;
    }
    for (Index g = first; g < last; g++) {
      const V x = place(g, spacing);
      const Node here = node(x, ratios_[g], {heights_[g], noises_[g]});
      noises_[g] = here.noise;
      const V height = here.height + (has_hyperprior_ ? (x - origin) / 2 : V{});
      heights_[g] = double(g) <= steps_ ? height : splat<V>(-kInf);
      top = larger(heights_[g], top);
    }
    top_ = top;
  }

  // Evaluate the nodes that may lie within `depth` of the top, and return their range. The density
  // falls all the way through the margins of the first grid, so most of those can be skipped.
  std::pair<Index, Index> evaluate_high_ground(bool has_margins) {
    const V skipped = (c_.margin - kMarginRead) / step();
    Index first = has_margins ? nodes_ : 0, last = has_margins ? 0 : nodes_;
    for (int l = 0; l < kLanes<V>; l++) {
      const double count = lane(skipped, l) > 0 ? smaller(lane(skipped, l), c_.nodes) : 0;
      first = std::min(first, Index(count));
      last = std::max({last, first + 1, Index(lane(steps_, l)) + 1 - Index(count)});
    }
    top_ = splat<V>(-kInf);
    evaluate(first, last);
    if (any(heights_[first] > top_ - c_.depth)) evaluate(0, std::exchange(first, 0));
    if (any(heights_[last - 1] > top_ - c_.depth)) evaluate(std::exchange(last, nodes_), nodes_);
    return {first, last};
  }

  // `grid`. It leaves the nodes evaluated.
  void find_grid() {
    const V n = larger(reduced_.n, splat<V>(1));
    V lowest = centre_ / n, highest = centre_, weakest = splat<V>(1);
    auto mark = [&](V ratio) {
      lowest = smaller(lowest, ratio);
      highest = larger(highest, ratio);
    };
    for (Index i = 0; i < reduced_.count; i++)
      weakest = reduced_.spectrum[i] > 0 ? smaller(weakest, reduced_.spectrum[i]) : weakest;
    mark(1 / weakest);
    if (c_.learn_scale) {
      mark(1 + reduced_.rank * reduced_.least_squares() /
                   (c_.learn_noise ? reduced_.rss / n : sigma_ * sigma_));
    } else {
      mark(scale_ * scale_ * n / reduced_.rss);
      mark(scale_ * scale_ * n / (reduced_.rss + reduced_.explained()));
    }
    low_ = log(lowest) - c_.margin;
    cut_ = high_ = log(highest) + c_.margin;
    gap_ = V{};
    for (Index zooms = 0;; zooms++) {
      const bool scouting = zooms == 0 && reduced_.d <= c_.few_features;
      count_nodes(c_.spacing * (1 + scouting));
      const auto [begin, end] = evaluate_high_ground(zooms == 0 && c_.learn_scale);
      const V spacing = step();
      V first = splat<V>(kInf), last = first, valley{}, before{};
      for (Index g = begin; g < end; g++) {
        const Mask<V> kept = heights_[g] > top_ - c_.depth;
        const V x = place(g, spacing);
        const Mask<V> wider = kept & (x - last > valley);
        before = wider ? last : before;
        valley = wider ? x - last : valley;
        first = kept ? smaller(first, x) : first;
        last = kept ? x : last;
      }
      const V gap = larger(valley - 2 * spacing, V{}), width = last - first + 2 * spacing - gap;
      const V share = spacing > c_.spacing ? splat<V>(c_.coarse_share) : splat<V>(0.5);
      const Mask<V> coarse = width < (scouting ? V{} + kInf : share * (high_ - low_));
      if (!scouting && (!any(coarse) || zooms >= c_.max_zooms)) {
        evaluate(0, begin);
        return evaluate(end, nodes_);
      }
      low_ = coarse ? first - spacing : low_;
      high_ = coarse ? low_ + width : high_;
      cut_ = coarse ? before + spacing : cut_;
      gap_ = coarse ? gap : gap_;
    }
  }

  // `_weights`.
  void weigh() {
    if (!c_.learn_scale) {
      const Mask<V> as_scale = (reduced_.n <= 2) & !has_hyperprior_;
      top_ = splat<V>(-kInf);
      for (Index g = 0; g < nodes_; g++)
        top_ = larger(heights_[g] += as_scale ? place(g, step()) : V{}, top_);
    }
    V total{};
    for (Index g = 0; g < nodes_; g++) total += weights_[g] = exp(heights_[g] - top_);
    if (c_.learn_noise && c_.learn_scale) total -= limit_noisiest(c_.tail * total);
    V factor = c_.learn_noise ? 1 / reduced_.n : splat<V>(1);
    if (!c_.learn_scale) factor = deflation(dof);
    const V inverse = 1 / total;
    for (Index g = 0; g < nodes_; g++) {
      weights_[g] *= inverse;
      noises_[g] *= weights_[g] * factor;
    }
  }

  // The noisiest nodes come first, and have the weight `tail`. Returns how much of it they lose.
  V limit_noisiest(V tail) {
    V left = tail, logs{}, lost{};
    Index end = 0;
    for (; end < nodes_ && any(left > 0); end++) {
      const V share = smaller(weights_[end], left);
      logs += share * log(noises_[end]);
      left -= share;
    }
    const V most = exp(logs / tail);
    for (Index g = 0; g < end; g++) {
      const V kept = weights_[g] * smaller(splat<V>(1), most / noises_[g]);
      lost += weights_[g] - kept;
      weights_[g] = kept;
    }
    return lost;
  }

  // `_gain`.
  V integrated_gain() const {
    V total{};
    for (Index g = 0; g < nodes_; g++) total += exp(heights_[g] - top_);
    const V ratio = scale_ * scale_ / (sigma_ * sigma_);
    const V integral =
        top_ + log(total * step() / (has_hyperprior_ ? V{} + std::numbers::pi : V{} + 1));
    return integral - node(log(ratio), ratio, fit(ratio, splat<V>(1))).height;
  }

  // The rest of `on_grid`.
  void sum_gains() {
    const V typical = signal_ / larger(rank_, splat<V>(1)), deflated = deflation(dof);
    V left{};
    noise = variance = central = V{};
    for (Index g = 0; g < nodes_; g++) {
      const V share = weights_[g] / (1 + typical * ratios_[g]);
      noise += noises_[g];
      variance += noises_[g] * ratios_[g];
      left += share;
      central += share * ratios_[g];
      heights_[g] = sqrt(deflated * weights_[g]);
    }
    central = c_.learn_scale ? central / left : scale_ * scale_ / noise;
    for_vectors<V>(0, reduced_.count, [&](Index c) {
      const Vec e = load(&reduced_.spectrum[c]);
      Vec by_weight{}, by_noise{}, by_prior{};
      for (Index g = 0; g < nodes_; g++) {
        const Vec here = ratios_[g] / (1 + ratios_[g] * e);
        store(apart[g] + c, here);
        by_weight += weights_[g] * here;
        by_noise += noises_[g] * here;
        by_prior += noises_[g] * ratios_[g] * here;
      }
      for (Index g = 0; g < nodes_; g++)
        store(apart[g] + c, heights_[g] * (load(apart[g] + c) - by_weight));
      store(&gain[c], by_weight);
      store(&within[c], by_noise);
      store(&weighted[c], by_prior);
    });
  }

  const GridConstants& c_;
  Spectrum<V>& reduced_;
  Index nodes_ = 0;
  Vector<V> ratios_, heights_, weights_, noises_;
  V sigma_{}, dof_{}, scale_{}, signal_{}, centre_{};  // `centre_` is a ratio, and not its log
  V rank_{}, low_{}, high_{}, cut_{}, gap_{}, steps_{}, top_{};
  Mask<V> has_hyperprior_{}, flat_tail_{};
};

}  // namespace jaxblr::INSTRUCTION_SET::single
