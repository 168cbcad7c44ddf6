// `_learning/relevance_chains.py`, which explains it. The chains are in the lanes of vectors.
#pragma once

#include <algorithm>
#include <numeric>

#include "learning/horseshoe.h"
#include "learning/integrated.h"

namespace jaxblr::INSTRUCTION_SET::single {

struct ChainConstants {
  const Call& call;
  double CONSTANT(chains), CONSTANT(sweeps), CONSTANT(jumps), CONSTANT(lag), CONSTANT(bins),
      CONSTANT(bin_width), CONSTANT(bulk), CONSTANT(remote), CONSTANT(capped),
      CONSTANT(most_beyond), CONSTANT(reach), CONSTANT(least_batches), CONSTANT(most_batches),
      CONSTANT(mean_goal), CONSTANT(square_goal), CONSTANT(mean_limit), CONSTANT(square_limit);
};

// `relevance_chains.Target`, less what the reduction holds.
struct Target {
  double rss, sigma, prior_dof;
};

class Chains {
 public:
  // The members of `relevance_chains.Moments`. `root` is upper triangular.
  Vector<double> mean, ratio;
  Matrix<double> root;
  double noise = 0;
  bool settled = false;

  Chains(const ChainConstants& constants, const Reduction<double>& reduced, Horseshoe& prior)
      : mean(reduced.d),
        ratio(reduced.d),
        root(reduced.d, reduced.d),
        c_(constants),
        reduced_(reduced),
        prior_(prior),
        useful_(prior.useful),
        d_(reduced.d),
        chains_(c_.chains),
        levels_(prior.levels),
        draws_(chains_ * Index(c_.sweeps)),
        data_(d_ + 1, d_ + 1),
        affinity_(d_, d_),
        states_(d_, chains_),
        heights_(chains_),
        kept_(d_, draws_),
        means_(d_, draws_),
        variances_(d_, draws_),
        weights_(draws_),
        sorted_(draws_),
        left_(d_),
        values_(Index(c_.bins)),
        counts_(d_, Index(c_.bins)),
        sums_(2 * d_ + 1, chains_),
        R_(d_ + 1, d_ + 1),
        below_(d_ + 1, d_ + 1),
        S_(d_, d_),
        total_(d_ + 1, d_ + 1),
        state_(d_),
        proposal_(d_),
        ridge_(d_),
        m_(d_),
        u_(d_),
        p_(d_),
        e_(d_),
        Au_(d_),
        dots_(d_ + 1),
        grid_(levels_),
        priors_(levels_) {
    if (chains_ % kWidth) Call::mismatch();
    for (Index bin = 0; bin < c_.bins; bin++) values_[bin] = exp(c_.bin_width * (bin - c_.bins / 2));
  }

  void operator()(const Target& target) {
    t_ = target;
    pose();
    begin();
    sums_.clear();
    counts_.clear();
    total_.clear();
    ratio.clear();
    left_.clear();
    noise = 0;
    for (Index batch = 1;; batch++) {
      advance(batch);
      weigh();
      accumulate();
      settled = within(c_.mean_limit, c_.square_limit);
      if (batch >= c_.most_batches || !is_finite(noise)) break;
      if (batch >= c_.least_batches && within(c_.mean_goal, c_.square_goal)) break;
    }
    finish();
  }

 private:
  static double uniform(Index draw, Index slot) {
    auto mixed = [](uint32_t bits) {
      bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
      bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
      return bits ^ bits >> 16;
    };
    return (mixed(mixed(uint32_t(draw) + 1) + uint32_t(slot) * 0x9E3779B9u) + 0.5) * 0x1p-32;
  }

  // Reflect rows into a triangle with so many columns. Column j has only `count(j)` of them.
  template <class V>
  static void absorb(Matrix<V>& top, Matrix<V>& rows, Index columns, V* dots, auto count) {
    for (Index j = 0; j < columns; j++) {
      const Index n = count(j);
      std::fill(dots + j, dots + columns, V{});
      for (Index i = 0; i < n; i++) {
        const V *row = rows[i], x = row[j];
        for (Index c = j; c < columns; c++) dots[c] += x * row[c];
      }
      V* first = top[j];
      const V norm = sqrt(first[j] * first[j] + dots[j]), head = first[j] + norm;
      const V inverse = norm > 0 ? 1 / (head * norm) : V{};
      first[j] = norm;
      for (Index c = j + 1; c < columns; c++) {
        dots[c] = (head * first[c] + dots[c]) * inverse;
        first[c] = head * dots[c] - first[c];
      }
      for (Index i = 0; i < n; i++) {
        V *row = rows[i], x = row[j];
        for (Index c = j + 1; c < columns; c++) row[c] -= x * dots[c];
      }
    }
  }

  // The triangle of the data, and `_affinity`.
  void pose() {
    const Index count = reduced_.count;
    Matrix<double> rows(std::max<Index>(count, 1), d_ + 1);
    for (Index i = 0; i < count; i++) {
      std::copy_n(reduced_.rows[i], d_, rows[i]);
      rows[i][d_] = reduced_.rows[i][reduced_.z];
    }
    data_.clear();
    absorb(data_, rows, d_ + 1, sorted_.data(), [&](Index) { return count; });
    t_.rss += data_[d_][d_] * data_[d_][d_];
    data_[d_][d_] = sqrt(t_.rss);
    for (Index j = 0; j < d_; j++) state_[j] = splat<Vec>(Index(0.75 * levels_));
    factor(state_);
    invert();
    for (Index i = 0; i < d_; i++)
      for (Index j = 0; j < d_; j++) {
        double cosine = 0;
        for (Index k = 0; k < d_; k++) cosine += data_[k][i] * data_[k][j];
        const double cov = inner(S_[i], S_[j])[0];
        const double square = cov * cov / (inner(S_[i], S_[i]) * inner(S_[j], S_[j]))[0];
        affinity_[i][j] = larger(cosine * cosine, square);
      }
  }

  Vec inner(const Vec* a, const Vec* b, Index first = 0) const {
    Vec total{};
    for (Index k = first; k < d_; k++) total += a[k] * b[k];
    return total;
  }

  static Vec look_up(const Vector<double>& table, Vec levels) {
    Vec found{};
    for (int l = 0; l < kWidth; l++) found[l] = table[Index(levels[l])];
    return found;
  }

  Vec misfit_at(Vec rss) const {
    const Vec squares = rss / (t_.sigma * t_.sigma);
    if (t_.prior_dof == kInf) return squares;
    return (t_.prior_dof + reduced_.n) * log(t_.prior_dof + squares);
  }

  Vec noise_of_factor() const {
    const double unit = t_.sigma * t_.sigma;
    return unit * noise_ratio(R_[d_][d_] * R_[d_][d_] / unit, splat<Vec>(reduced_.n),
                              splat<Vec>(t_.prior_dof));
  }

  // The triangle of `_fit`, into `R_`.
  void factor(const Vector<Vec>& state) {
    for (Index j = 0; j <= d_; j++) {
      for (Index c = j; c <= d_; c++) R_[j][c] = splat<Vec>(data_[j][c]);
      std::fill(below_[j] + j, below_[j] + d_ + 1, Vec{});
    }
    for (Index j = 0; j < d_; j++) {
      const Vec unseen = splat<Vec>(prior_.unseen());
      ridge_[j] = 1 / (reduced_.useful(j) ? look_up(prior_.ratios, state[j]) : unseen);
      u_[j] = below_[j][j] = sqrt(ridge_[j]);
    }
    absorb(R_, below_, d_ + 1, dots_.data(), [](Index j) { return j + 1; });
  }

  Vec height_at(const Vector<Vec>& state) {
    factor(state);
    Vec prior{};
    for (int l = 0; l < kWidth; l++)
      prior[l] = prior_.log_prior([&](Index j) { return Index(state[j][l]); });
    LogSum<Vec> log_det;
    for (Index j = 0; j < d_; j++) log_det.add(R_[j][j] / u_[j]);
    return prior - log_det.value() - misfit_at(R_[d_][d_] * R_[d_][d_]) / 2;
  }

  // The rest of `_fit`: the root `S_` and the mean `m_`.
  void invert() {
    for (Index i = d_ - 1; i >= 0; i--) {
      Vec *row = S_[i], target = R_[i][d_];
      std::fill_n(row, d_, Vec{});
      row[i] = splat<Vec>(1);
      for (Index k = i + 1; k < d_; k++) {
        const Vec x = R_[i][k], *later = S_[k];
        for (Index c = k; c < d_; c++) row[c] -= x * later[c];
        target -= x * m_[k];
      }
      const Vec inverse = 1 / R_[i][i];
      for (Index c = i; c < d_; c++) row[c] *= inverse;
      m_[i] = target * inverse;
    }
  }

  // `_level`, given the odds in `grid_`. Lane l makes the draw with the number `draw` + l.
  Vec level(Index draw, Index slot) {
    Vec total{}, found{};
    for (Index k = 0; k < levels_; k++) grid_[k] = total += grid_[k];
    for (int l = 0; l < kWidth; l++) total[l] *= uniform(draw + l, slot);
    for (Index k = 0; k + 1 < levels_; k++) found += count_if<Vec>(grid_[k] < total);
    return found;
  }

  // Draw the global scale, and set `priors_` to the odds that it gives each level.
  void redraw_global(Index draw) {
    for (int l = 0; l < kWidth; l++) {
      prior_.log_prior([&](Index j) { return Index(state_[j][l]); });
      for (Index k = 0; k < levels_; k++) grid_[k][l] = prior_.global()[k];
    }
    const Vec global = level(draw, d_ + Index(c_.jumps) * (d_ + 6));
    for (int l = 0; l < kWidth; l++)
      for (Index k = 0; k < levels_; k++) priors_[k][l] = prior_.local[Index(global[l])][k];
  }

  // `_redraw`.
  void redraw(Index j, Index draw) {
    std::copy_n(S_[j], d_, p_.data());
    const Vec variance = inner(p_.data(), p_.data()), inverse = 1 / variance;
    for (Index k = 0; k < d_; k++) u_[k] = inner(S_[k], p_.data()) * inverse;
    u_[j] = splat<Vec>(1);
    ridge_[j] = Vec{};
    Vec precision{}, slope{}, rss = splat<Vec>(t_.rss);
    for (Index i = 0; i < d_; i++) {
      Vec Au{}, e = splat<Vec>(data_[i][d_]);
      for (Index k = i; k < d_; k++) {
        Au += data_[i][k] * u_[k];
        e -= data_[i][k] * m_[k];
      }
      precision += Au * Au + ridge_[i] * u_[i] * u_[i];
      slope += Au * e - ridge_[i] * u_[i] * m_[i];
      Au_[i] = Au;
      e_[i] = e;
    }
    const Vec step = slope / precision;
    for (Index i = 0; i < d_; i++) {
      const Vec e = e_[i] - step * Au_[i], free = m_[i] += step * u_[i];
      rss += e * e + ridge_[i] * free * free;
    }
    const Vec estimate = m_[j], gain = estimate * estimate * precision;
    const Vec least = misfit_at(rss + gain / (1 + precision * prior_.ratios[levels_ - 1]));
    for (Index k = 0; k < levels_; k++) {
      const Vec left = 1 / (1 + precision * prior_.ratios[k]);
      const Vec fit = Horseshoe::odds((least - misfit_at(rss + gain * left)) / 2);
      grid_[k] = priors_[k] * sqrt(left) * fit;
    }
    state_[j] = level(draw, j);
    ridge_[j] = 1 / look_up(prior_.ratios, state_[j]);
    const Vec next = 1 / (precision + ridge_[j]), stretch = sqrt(next * inverse);
    for (Index i = 0; i < d_; i++) {
      const Vec u = u_[i], stretched = u * stretch;
      m_[i] -= u * (estimate * ridge_[j] * next);
      for (Index k = 0; k < d_; k++) S_[i][k] = (S_[i][k] - u * p_[k]) + stretched * p_[k];
    }
  }

  // `_proposal`, for one lane. Returns whether it lies on the lattice.
  bool propose(int l, Index draw, Index kind) {
    const Index first = d_ + kind * (d_ + 6);
    auto random = [&](Index slot) { return uniform(draw, first + slot); };
    auto shift = [&](Index slot) {
      const double signed_size = 2 * random(slot) - 1;
      return std::copysign(std::floor(std::pow(0.75 * levels_, abs(signed_size))), signed_size);
    };
    const Index j = useful_[Index(random(1) * useful_.size())];
    const double common = shift(2);
    Index partner = j;
    double best = 0;
    for (Index k : useful_) {
      const double chance = random(6 + k), liking = (affinity_[j][k] + 0.01) / chance;
      const double share = kind == 1 ? affinity_[j][k] : random(3) * 1.5;
      const bool moved = kind == 4 || (kind % 2 && (k == j || chance < share));
      proposal_[k][l] = state_[k][l] + (moved ? common : 0);
      if (k != j && liking > best) {
        best = liking;
        partner = k;
      }
    }
    if (kind == 0 && partner != j) {
      const double offset = random(3) < 0.5 ? 0 : std::floor(random(4) * 7) - 3;
      proposal_[j][l] = state_[partner][l] + offset;
      proposal_[partner][l] = state_[j][l] - offset;
    }
    if (kind == 2) {
      proposal_[partner][l] += shift(4);
      proposal_[j][l] += common;
    }
    bool inside = true;
    for (Index k : useful_) inside &= proposal_[k][l] >= 0 && proposal_[k][l] < levels_;
    return inside;
  }

  // `_sweep`. It leaves the fit at the new state in `S_` and `m_`, and returns its height.
  Vec sweep(Index draw) {
    redraw_global(draw);
    for (Index j : useful_) redraw(j, draw);
    Vec height = height_at(state_);
    for (Index jump = 0; jump < c_.jumps && !useful_.empty(); jump++) {
      Vec chance{};
      for (int l = 0; l < kWidth; l++) {
        chance[l] = uniform(draw + l, d_ + jump * (d_ + 6));
        if (!propose(l, draw + l, jump))
          for (Index k : useful_) proposal_[k][l] = state_[k][l];
      }
      const Vec proposed = height_at(proposal_);
      const Mask<Vec> taken = log(chance) < proposed - height;
      for (Index k : useful_) state_[k] = taken ? proposal_[k] : state_[k];
      height = taken ? proposed : height;
    }
    factor(state_);
    invert();
    return height;
  }

  // `_batch`.
  void advance(Index batch) {
    for (Index chain = 0; chain < chains_; chain += kWidth) {
      for (Index j = 0; j < d_; j++) state_[j] = load(states_[j] + chain);
      factor(state_);
      invert();
      for (Index i = chain; i < draws_; i += chains_) {
        stop_if_interrupted();
        store(&heights_[chain], sweep(batch * draws_ + i));
        const Vec own = noise_of_factor();
        for (Index j = 0; j < d_; j++) {
          store(kept_[j] + i, state_[j]);
          store(means_[j] + i, m_[j]);
          store(variances_[j] + i, own * inner(S_[j], S_[j], j));
        }
      }
      for (Index j = 0; j < d_; j++) store(states_[j] + chain, state_[j]);
    }
  }

  // `_start`.
  void begin() {
    for (Index j = 0; j < d_; j++)
      for (Index chain = 0; chain < chains_; chain++)
        states_[j][chain] = Index(0.85 * levels_ * (chain + 1) / chains_);
    advance(0);
    const Index best = std::max_element(&heights_[0], &heights_[0] + chains_) - &heights_[0];
    for (Index chain = 0; chain < chains_; chain++)
      if (heights_[chain] < heights_[best] - c_.lag - 2.0 * useful_.size())
        for (Index j = 0; j < d_; j++) states_[j][chain] = states_[j][best];
  }

  double median_of(const double* values) {
    const Index rank = draws_ / 2;
    double* first = sorted_.data();
    for (Index i = 0; i < draws_; i++) first[i] = is_finite(values[i]) ? values[i] : kInf;
    std::nth_element(first, first + rank, first + draws_);
    return first[rank];
  }

  // `_caps`, for one weight.
  double cap(const double* counts) const {
    const Index bins = c_.bins;
    const double total = std::accumulate(counts, counts + bins, 0.0);
    auto quantile = [&](double share) {
      Index bin = 0;
      for (double below = counts[0]; below < share * total;) below += counts[++bin];
      return values_[bin];
    };
    const double most = larger(quantile(1 - c_.capped), c_.remote * quantile(c_.bulk));
    double reach = 0, beyond = 0;
    for (Index bin = 0; bin < bins; bin++) reach += counts[bin] * smaller(values_[bin], most);
    reach *= c_.reach / total;
    for (Index bin = 0; bin < bins; bin++) beyond += values_[bin] > reach ? counts[bin] : 0;
    return beyond > c_.most_beyond * total ? kInf : most;
  }

  // `_weights`. It turns the variances into squares about the median.
  void weigh() {
    std::fill_n(weights_.data(), draws_, 1.0);
    const double deflated = deflation(t_.prior_dof + reduced_.n);
    for (Index j : useful_) {
      double* squares = variances_[j];
      const double median = median_of(means_[j]);
      for (Index i = 0; i < draws_; i++)
        squares[i] += deflated * std::pow(means_[j][i] - median, 2);
      for (Index i = 0; i < draws_; i++) {
        const double bin = std::rint(log(squares[i]) / c_.bin_width + c_.bins / 2);
        counts_[j][bin > 0 ? Index(smaller(bin, c_.bins - 1)) : 0]++;
      }
      const double most = cap(counts_[j]);
      for (Index i = 0; i < draws_; i++) weights_[i] = smaller(most / squares[i], weights_[i]);
    }
  }

  // `_added`. Each lane has a triangle of its own until the end.
  void accumulate() {
    const double deflated = deflation(t_.prior_dof + reduced_.n);
    for (Index i = 0; i < draws_; i += kWidth) {
      const Vec weight = load(&weights_[i]);
      auto add = [&](Index row, Vec value) {
        double* to = sums_[row] + i % chains_;
        store(to, load(to) + weight * value);
      };
      for (Index j = 0; j < d_; j++) state_[j] = load(kept_[j] + i);
      factor(state_);
      invert();
      const Vec own = noise_of_factor();
      const Vec between = sqrt(weight * deflated), inside = sqrt(weight * own);
      noise += sum(weight * own);
      add(2 * d_, splat<Vec>(1));
      below_.clear();
      below_[0][0] = between;
      for (Index j = 0; j < d_; j++) {
        add(j, m_[j]);
        add(d_ + j, load(variances_[j] + i));
        const Vec variance = weight * inner(S_[j], S_[j], j);
        ratio[j] += sum(variance);
        left_[j] += sum(variance * ridge_[j]);
        below_[0][1 + j] = between * m_[j];
        for (Index k = j; k < d_; k++) below_[1 + k][1 + j] = inside * S_[j][k];
      }
      absorb(total_, below_, d_ + 1, dots_.data(), [&](Index) { return d_ + 1; });
    }
  }

  // `_within`.
  bool within(double mean_error, double square_error) const {
    const double* masses = sums_[2 * d_];
    const double mass = std::accumulate(masses, masses + chains_, 0.0);
    auto average = [&](Index row) {
      return std::accumulate(sums_[row], sums_[row] + chains_, 0.0) / mass;
    };
    auto error = [&](Index row) {
      const double centre = average(row);
      double squares = 0;
      for (Index c = 0; c < chains_; c++)
        squares += std::pow(sums_[row][c] - centre * masses[c], 2);
      return sqrt(squares) / mass;
    };
    return std::ranges::all_of(useful_, [&](Index j) {
      const double square = average(d_ + j);
      return error(j) <= mean_error * sqrt(square) && error(d_ + j) <= square_error * square;
    });
  }

  // `_moments`.
  void finish() {
    Matrix<double> top(d_ + 1, d_ + 1), rows(d_ + 1, d_ + 1);
    for (int l = 0; l < kWidth; l++) {
      for (Index i = 0; i <= d_; i++)
        for (Index c = i; c <= d_; c++) rows[i][c] = total_[i][c][l];
      absorb(top, rows, d_ + 1, sorted_.data(), [](Index j) { return j + 1; });
    }
    const double mass = std::accumulate(sums_[2 * d_], sums_[2 * d_] + chains_, 0.0);
    noise /= mass;
    for (Index j = 0; j < d_; j++) {
      mean[j] = top[0][1 + j] / top[0][0];
      ratio[j] /= left_[j];
      for (Index c = 0; c < d_; c++) root[j][c] = top[1 + j][1 + c] / sqrt(mass);
    }
  }

  const ChainConstants& c_;
  const Reduction<double>& reduced_;
  Horseshoe& prior_;
  const std::vector<Index>& useful_;
  const Index d_, chains_, levels_, draws_;
  Target t_{};
  Matrix<double> data_, affinity_;
  Matrix<double> states_;
  Vector<double> heights_;
  Matrix<double> kept_, means_, variances_;  // of a batch's draws
  Vector<double> weights_, sorted_, left_, values_;
  Matrix<double> counts_;
  Matrix<double> sums_;  // for each chain: of the means, of the squares, and of the weights
  Matrix<Vec> R_, below_, S_, total_;
  Vector<Vec> state_, proposal_, ridge_, m_, u_, p_, e_, Au_, dots_, grid_, priors_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
