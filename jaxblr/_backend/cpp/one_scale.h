// One variance for all weights, and the scan of its whole range. `_learning/shared.py` defines it.
#pragma once

#include "components.h"

namespace jaxblr::INSTRUCTION_SET::single {

// A logarithm costs more than all the rest, and products of four variances stay in range.
template <class V>
class LogDeterminant {
 public:
  void add(V c) {
    if (count_ && count_ % 4 == 0) logs_.add(std::exchange(product_, splat<V>(1)));
    product_ *= c, count_++;
  }
  V value() { return count_ <= 4 ? log(product_) : (logs_.add(product_), logs_.value()); }

 private:
  LogSum<V> logs_;
  V product_ = splat<V>(1);
  long count_ = 0;
};

class OneScale {
 public:
  struct Constants {
    double grid_step;
  };

  OneScale(const Constants& constants, const Problem& problem, Evidence& evidence)
      : step_(constants.grid_step),
        problem_(problem),
        evidence_(evidence),
        least_(problem.k),
        most_(problem.k),
        trial_(problem.k) {}

  // `shared.form`.
  void operator()(const double* v, double noise, const double* z, Terms& t) const {
    LogDeterminant<double> log_det;
    double squares = 0, traces[2] = {}, fits[2] = {}, trace_pairs[3] = {}, fit_pairs[3] = {};
    for (long i = 0; i < problem_.rank; i++) {
      const double e = problem_.spectrum[i], c = v[0] * e + noise, b = 1 / c, a = e * b;
      const double q = z[i] * z[i] * b, slopes[] = {a, b}, pairs[] = {a * a, a * b, b * b};
      log_det.add(c), squares += q;
      for (int j = 0; j < 2; j++) traces[j] += slopes[j], fits[j] += q * slopes[j];
#pragma GCC unroll 3
      for (int j = 0; j < 3; j++) trace_pairs[j] += pairs[j], fit_pairs[j] += q * pairs[j];
    }
    t.log_det = log_det.value(), t.squares = squares;
    for (int i = 0; i < 2; i++) {
      t.traces[i] = traces[i], t.fits[i] = fits[i];
      for (int j = 0; j < 2; j++)
        t.trace_pairs[i][j] = trace_pairs[i + j], t.fit_pairs[i][j] = fit_pairs[i + j];
    }
  }

  // `shared.start`: move v and the noises near the highest maximum, unless they are held.
  void start(double& v, double* noise, bool learn_scale, bool learn_noise) {
    const Problem& at = problem_;
    for (long c = 0; c < at.k; c++) {
      const double least = at.rss[c] / std::max(at.spare(), 1.0);
      least_[c] = learn_noise ? larger(at.floor[c], least) : noise[c];
      most_[c] = learn_noise ? larger(at.floor[c], (at.rss[c] + at.explained(c)) / at.n) : noise[c];
    }
    if (!learn_scale) return learn_noise ? void(best_noise(v, noise)) : void();
    const auto [smallest, largest] =
        std::minmax_element(&at.spectrum[0], &at.spectrum[0] + at.rank);
    double low = at.rank ? 0.05 / *largest : kNaN, high = at.rank ? 20 / *smallest : kNaN;
    double candidates[3 + kWidth] = {0, at.least_squares()}, heights[3 + kWidth];

    if (learn_noise && at.k == 1) {
      auto noise_at = [&](auto ratio) {
        auto left = at.rss[0] + 0 * ratio;
        for (long i = 0; i < at.rank; i++)
          left += at.Z[0][i] * at.Z[0][i] / (1 + ratio * at.spectrum[i]);
        return larger(at.floor[0] + 0 * ratio, left / at.n);
      };
      const double ratio = scan(low, high, [&](Vec ratio, long) {
        const Vec noise = noise_at(ratio);
        return height(0, ratio * noise, noise);
      });
      const double noises[3 + kWidth] = {most_[0], least_[0], noise_at(ratio)};
      candidates[2] = ratio * noises[2];
      for (long i = 0; i < 3; i += kWidth)
        store(heights + i, height(0, load(candidates + i), load(noises + i)));
      const long best = highest(heights, 3);
      v = candidates[best], noise[0] = noises[best];
      return;
    }
    auto profile = [&](Vec v, long count) {
      Vec total{};
      for (long c = 0; c < at.k && !learn_noise; c++) total += height(c, v, splat<Vec>(noise[c]));
      for (long l = 0; l < count && learn_noise; l++)
        set_lane(total, l, best_noise(v[l], trial_.data()));
      return total;
    };
    low *= *std::min_element(&least_[0], &least_[0] + at.k);
    high *= *std::max_element(&most_[0], &most_[0] + at.k);
    candidates[2] = scan(low, high, profile);
    for (long i = 0; i < 3; i += kWidth)
      store(heights + i, profile(load(candidates + i), std::min<long>(kWidth, 3 - i)));
    v = candidates[highest(heights, 3)];
    if (learn_noise) best_noise(v, noise);
  }

 private:
  static constexpr long kStarts = 16;

  // The first of the highest, ignoring NaN.
  static long highest(const double* heights, long count) {
    long best = 0;
    for (long i = 1; i < count; i++)
      if (heights[i] > heights[best] || heights[best] != heights[best]) best = i;
    return best;
  }

  // One output's log evidence at several points.
  Vec height(long output, Vec v, Vec noise) const {
    const double* z = problem_.Z[output];
    LogDeterminant<Vec> log_det;
    Vec squares = problem_.rss[output] / noise;
    for (long i = 0; i < problem_.rank; i++) {
      const Vec c = v * problem_.spectrum[i] + noise;
      log_det.add(c), squares += z[i] * z[i] / c;
    }
    return evidence_.value(log_det.value() + problem_.spare() * log(noise), squares);
  }

  // `shared._improved`.
  Vec improved(long output, double v, Vec noise) const {
    const Problem& at = problem_;
    Vec fit = at.rss[output] / (noise * noise), trace = at.spare() / noise, squares{}, count{};
    for (long i = 0; i < at.rank; i++) {
      const Vec slope = 1 / (v * at.spectrum[i] + noise), share = v * at.spectrum[i] * slope;
      const Vec q = at.Z[output][i] * at.Z[output][i] * slope;
      fit += q * slope, trace += slope, squares += q * share, count += share;
    }
    const Vec ratio = at.dof ? noise_ratio(squares, count, splat<Vec>(*at.dof)) : splat<Vec>(1);
    return larger(splat<Vec>(at.floor[output]), noise * fit / (ratio > 0 ? trace * ratio : trace));
  }

  // `shared._best_noise`. It returns the log evidence there.
  double best_noise(double v, double* best) const {
    const Problem& at = problem_;
    double total = 0, noises[kStarts], heights[kStarts];
    const double share = at.dof && v > 0 ? smaller(v / at.least_squares(), 1.0) : 1;
    for (long c = 0; c < at.k; c++) {
      const double least = larger(at.floor[c], share * least_[c]);
      const double spacing = std::pow(most_[c] / least, 1.0 / (kStarts - 1));
      for (long i = 0; i < kStarts; i++) noises[i] = i ? noises[i - 1] * spacing : least;
      for (long first = 0; first < kStarts; first += kWidth) {
        Vec noise = load(noises + first);
        for (int iteration = 0; iteration < 6; iteration++) noise = improved(c, v, noise);
        store(noises + first, noise), store(heights + first, height(c, splat<Vec>(v), noise));
      }
      const long i = highest(heights, kStarts);
      best[c] = noises[i], total += heights[i];
    }
    return total;
  }

  // `shared._scan`. `heights(points, count)` needs to be right only for the first `count` points.
  double scan(double low, double high, auto heights) const {
    double before = -kInf, middle = -kInf, best = -kInf, place = low, shift = 0;
    for (double x = low; x > 0 && x < high;) {
      double points[kWidth];
      long count = 0;
      for (long l = 0; l < kWidth; l++, x *= growth_) points[l] = x, count += x < high;
      const Vec found = heights(load(points), count);
      for (long l = 0; l < count; l++) {
        const double after = found[l], bend = 2 * middle - before - after;
        const double slope = (after - before) / 2;
        const bool peak = middle >= before && middle >= after && bend > 0 && bend < kInf;
        const double top = peak ? middle + slope * slope / (2 * bend) : after;
        if (top > best) best = top, place = points[l], shift = peak ? slope / bend - 1 : 0;
        before = middle, middle = after;
      }
    }
    return place * exp(step_ * shift);
  }

  const double step_, growth_ = exp(step_);
  const Problem& problem_;
  Evidence& evidence_;
  Vector<double> least_, most_, trial_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
