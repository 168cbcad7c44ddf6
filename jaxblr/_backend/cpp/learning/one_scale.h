// One variance for all weights: `_learning/one_scale.py`, and the climb from its start.
#pragma once

#include <array>

#include "learning/spectrum.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET::single {

// The members of a vector take their steps together, so nothing here branches on one of them.
template <class V>
class OneScale {
 public:
  using Point = std::array<V, 2>;  // v and the noise

  struct Top {
    Point x;
    V value, steps;
    Mask<V> converged;
  };

  // `dof` is infinite for a Gaussian.
  OneScale(const Spectrum<V>& reduced, V dof, double grid_step, bool learn_scale, bool learn_noise)
      : reduced_(reduced), dof_(dof), step_(grid_step), learned_{learn_scale, learn_noise} {}

  // `one_scale.start`.
  Point start(Point given) const {
    const auto [learn_scale, learn_noise] = learned_;
    if (!learn_scale && !learn_noise) return given;
    const auto [v, noise] = given;
    const V least = larger(reduced_.floor, reduced_.rss / larger(reduced_.spare(), splat<V>(1)));
    const V most = larger(reduced_.floor, (reduced_.rss + reduced_.explained()) / reduced_.n);
    const V widest = reduced_.least_squares();
    V largest{}, smallest = splat<V>(kInf);
    for (Index i = 0; i < reduced_.count; i++) {
      largest = larger(largest, reduced_.spectrum[i]);
      smallest = reduced_.spectrum[i] > 0 ? smaller(smallest, reduced_.spectrum[i]) : smallest;
    }
    V low = 0.05 / largest, high = 20 / smallest;
    std::array<Point, 3> points{Point{V{}, most}, Point{widest, least}};
    if (!learn_noise) {
      low *= noise;
      high *= noise;
      points = {Point{V{}, noise}, Point{widest, noise}};
    } else if (!learn_scale) {
      const V share = ((dof_ < kInf) & (v > 0)) ? smaller(v / widest, splat<V>(1)) : splat<V>(1);
      low = larger(reduced_.floor, share * least);
      high = most;
      points = {Point{v, most}, Point{v, low}};
    }
    points[2] = place(scan(low, high, given), given);

    Point best = points[0];
    V highest = height(best);
    for (const Point& x : {points[1], points[2]}) {
      const V value = height(x);
      const Mask<V> better = (value > highest) | (highest != highest);
      best = choose(better, x, best);
      highest = better ? value : highest;
    }
    return best;
  }

  // `ascent._newton`.
  Top climb(Point x, Point lower, double ridge, double max_steps, double tol) const {
    Top best{x, splat<V>(-kInf), splat<V>(-1), {}};
    Point step{};
    V gain{}, length = splat<V>(1);
    auto moved = [&](V length) {
      return Point{larger(lower[0], best.x[0] + length * step[0]),
                   larger(lower[1], best.x[1] + length * step[1])};
    };
    for (Mask<V> climbing = yes<V>(); any(climbing);) {
      x = moved(length);
      const Local local = evaluate(x);
      const auto [next_step, next_gain] = plan_step(x, lower, local, ridge);
      const V noise = 1e-13 * abs(local.value) + (gain < 1e-5 ? splat<V>(1e-6) : V{});
      const V rise = local.value - best.value;
      const Mask<V> better =
          climbing & (rise >= 0.1 * length * gain - noise) & is_finite(next_gain);
      const Mask<V> straight =
          (best.steps >= 0) & (rise > 1.6 * length * gain + noise) & (next_gain > gain / 2);
      best.x = choose(better, x, best.x);
      best.value = better ? local.value : best.value;
      best.converged |= better & (next_gain <= tol);
      best.steps += count_if<V>(climbing);
      step = choose(better, next_step, step);
      gain = better ? next_gain : gain;
      length = better ? (straight ? 2 * length : splat<V>(1)) : length / 3;
      climbing &= is_finite(best.value) & (length > 1e-12) & (best.steps < max_steps);
      climbing &= !best.converged;
    }
    best.x = moved(count_if<V>(best.converged));
    return best;
  }

 private:
  // A symmetric 2 × 2 matrix has its entry (i, j) at i + j.
  using Symmetric = std::array<V, 3>;

  struct Local {
    V value;
    Point gradient;
    Symmetric curvature, information;
  };

  static Point choose(Mask<V> first, const Point& a, const Point& b) {
    return {first ? a[0] : b[0], first ? a[1] : b[1]};
  }

  // `place`, inside `one_scale.start`.
  Point place(V t, const Point& given) const {
    if (!learned_[0]) return {given[0], t};
    if (!learned_[1]) return {t, given[1]};
    V left = reduced_.rss;
    for (Index i = 0; i < reduced_.count; i++)
      left += reduced_.squares[i] / (1 + t * reduced_.spectrum[i]);
    const V noise = larger(reduced_.floor, left / reduced_.n);
    return {t * noise, noise};
  }

  V variance(const Point& x, Index i) const {
    return reduced_.spectrum[i] > 0 ? x[0] * reduced_.spectrum[i] + x[1] : splat<V>(1);
  }

  // `components.value`, but for a constant.
  V height(const Point& x) const {
    const auto each = [&](Index i) { return variance(x, i); };
    const auto [log_det, squares] =
        misfit_of(reduced_.count, reduced_.squares.data(), splat<V>(1), each);
    return -(log_det + reduced_.spare() * log(x[1]) +
             misfit(reduced_.rss / x[1] + squares, reduced_.n, dof_)) /
           2;
  }

  // `one_scale._scan`.
  V scan(V low, V high, const Point& given) const {
    V before = splat<V>(-kInf), middle = before, best = before, best_t = low, shift{};
    const double growth = exp(step_);
    for (V t = low; any((t > 0) & (t < high)); t *= growth) {
      const V after = height(place(t, given));
      const V bend = 2 * middle - before - after, slope = (after - before) / 2;
      const Mask<V> peak = (middle >= before) & (middle >= after) & (bend > 0) & (bend < kInf);
      const V offset = slope / bend, top = peak ? middle + slope * offset / 2 : after;
      const Mask<V> better = (t < high) & (top > best);
      best = better ? top : best;
      best_t = better ? t : best_t;
      shift = better ? (peak ? offset - 1 : V{}) : shift;
      before = std::exchange(middle, after);
    }
    return best_t * exp(step_ * shift);
  }

  // `components.evaluate` of `one_scale.form`.
  Local evaluate(const Point& x) const {
    const V once = 1 / x[1], m = reduced_.spare();
    V squares = reduced_.rss * once;
    Point traces{V{}, m * once}, fits{V{}, squares * once};
    Symmetric trace_pairs{V{}, V{}, traces[1] * once}, fit_pairs{V{}, V{}, fits[1] * once};
    for (Index i = 0; i < reduced_.count; i++) {
      const V b = reduced_.spectrum[i] > 0 ? 1 / variance(x, i) : V{}, a = reduced_.spectrum[i] * b;
      const V q = reduced_.squares[i] * b, slopes[] = {a, b}, pairs[] = {a * a, a * b, b * b};
      squares += q;
      for (int j = 0; j < 2; j++) {
        traces[j] += slopes[j];
        fits[j] += q * slopes[j];
      }
      for (int j = 0; j < 3; j++) {
        trace_pairs[j] += pairs[j];
        fit_pairs[j] += q * pairs[j];
      }
    }
    const V w = 1 / noise_ratio(squares, reduced_.n, dof_), mixing = 0.5 / (dof_ + reduced_.n);
    Local local{height(x), {}, {}, {}};
    for (int i = 0; i < 2; i++) {
      local.gradient[i] = (w * fits[i] - traces[i]) / 2;
      for (int j = i; j < 2; j++) {
        const V half = trace_pairs[i + j] / 2;
        local.curvature[i + j] = w * fit_pairs[i + j] - half - mixing * w * w * fits[i] * fits[j];
        local.information[i + j] = half - mixing * (1 - 1e-6) * traces[i] * traces[j];
      }
    }
    local.information[2] += larger(-m, V{}) * once * once;
    return local;
  }

  // `ascent._step`.
  std::pair<Point, V> plan_step(const Point& x, const Point& lower, const Local& local,
                                double ridge) const {
    Point unit, gradient, room, step;
    Mask<V> free[2];
    for (int i = 0; i < 2; i++) {
      const V size = local.information[2 * i], root = sqrt(abs(size));
      free[i] = (size != 0) & !((x[i] <= lower[i]) & (local.gradient[i] <= 0));
      if (!learned_[i]) free[i] = Mask<V>{};
      unit[i] = free[i] ? 1 / root : V{};
      gradient[i] = free[i] ? unit[i] * local.gradient[i] : V{};
      room[i] = free[i] ? (lower[i] - x[i]) * root : splat<V>(-kInf);
    }
    auto scaled = [&](const Symmetric& M) {
      auto diagonal = [&](int i) {
        return free[i] ? unit[i] * M[2 * i] * unit[i] + ridge : V{} + 1;
      };
      return Symmetric{diagonal(0), (free[0] & free[1]) ? unit[0] * M[1] * unit[1] : V{},
                       diagonal(1)};
    };
    Symmetric M = scaled(local.curvature);
    const Symmetric scoring = scaled(local.information);
    const Mask<V> near = (M[0] > 0) & (M[0] * M[2] > M[1] * M[1]) & (abs(gradient[0]) < 0.5) &
                         (abs(gradient[1]) < 0.5);
    for (int j = 0; j < 3; j++) M[j] = near ? M[j] : scoring[j];

    // The variable that meets its bound first stays there, and the other goes on alone.
    const V inverse = 1 / (M[0] * M[2] - M[1] * M[1]);
    Point target, share;
    for (int i = 0; i < 2; i++) {
      target[i] = (M[2 - 2 * i] * gradient[i] - M[1] * gradient[1 - i]) * inverse;
      share[i] = target[i] < room[i] ? room[i] / target[i] : splat<V>(kInf);
    }
    V gain{};
    for (int i = 0; i < 2; i++) {
      const Mask<V> second = i ? share[0] <= share[1] : share[1] < share[0];
      const V alone = (gradient[i] - M[1] * room[1 - i]) / M[2 * i];
      const V end = larger(room[i], (second & (share[1 - i] < kInf)) ? alone : target[i]);
      step[i] = end <= room[i] ? lower[i] - x[i] : unit[i] * end;
      gain += gradient[i] * end / 2;
    }
    return {step, gain};
  }

  const Spectrum<V>& reduced_;
  const V dof_;
  const double step_;
  const std::array<bool, 2> learned_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
