// `_learning/chains/moments.py`, which explains it.
#pragma once

#include "learning/chains/walk.h"

namespace jaxblr::INSTRUCTION_SET::single {

class ChainMoments {
 public:
  struct Constants {
    const Call& call;
    Limits limits{call};
    double CONSTANT(bins), CONSTANT(bin_width), CONSTANT(capped), CONSTANT(bulk), CONSTANT(remote),
        CONSTANT(reach), CONSTANT(most_beyond), CONSTANT(least_batches), CONSTANT(most_batches),
        CONSTANT(mean_goal), CONSTANT(square_goal), CONSTANT(mean_limit), CONSTANT(square_limit),
        CONSTANT(vanished), CONSTANT(telling_rows);
    bool CONSTANT(learn_noise);
  };

  ChainMoments(const Call& call, Walk& walk)
      : c_{call},
        walk_(walk),
        d_(walk.d),
        chains_(walk.chains),
        draws_(walk.draws),
        kept_(walk.p, draws_),
        means_(d_, draws_),
        variances_(d_, draws_),
        weights_(draws_),
        sorted_(draws_),
        values_(Index(c_.bins)),
        counts_(d_, Index(c_.bins)),
        sums_(2 * d_ + 1, chains_),
        total_(d_ + 1, d_ + 1),
        below_(d_ + 1, d_ + 1),
        dots_(d_ + 1),
        mean_(d_),
        ratio_(d_),
        left_(d_),
        root_(d_, d_) {
    for (Index bin = 0; bin < c_.bins; bin++)
      values_[bin] = exp(c_.bin_width * (bin - c_.bins / 2));
  }

  // `mixture`. `sigma` is in the reduction's units.
  void write(const Members<double>& one, double sigma, double prior_dof, double repeats,
             Mixture<double>& mixture) {
    const Reduction<double>& reduced = walk_.reduced;
    const Limits& limits = c_.limits;
    walk_.start(sigma, prior_dof);
    settle();

    double squares = 0;
    for (Index j : walk_.useful) squares += mean_[j] * mean_[j];
    Matrix<double> inverse(d_, d_);
    Vector<double> reciprocals(d_);
    for (Index j = 0; j < d_; j++) {
      for (Index c : walk_.useful) squares += root_[j][c] * root_[j][c];
      mixture.ratio[j] = ratio_[j] / (reduced.x_unit[j] * reduced.x_unit[j]);
      inverse[j][j] = 1;
    }
    invert_diagonal(root_, d_, reciprocals.data());
    solve_transposed<double>(root_, reciprocals.data(), d_, inverse, d_);
    mixture.set(mean_.data(), inverse, noise_);
    const double error =
        (limits.rounding<double>(d_) + limits.storage_error) * sqrt(squares / noise_);
    double rows = reduced.n;
    for (Index j : walk_.useful) rows -= 1 - left_[j];
    const bool chance =
        c_.learn_noise && rows < c_.telling_rows && !walk_.has_spare_rows() && noise_ < c_.vanished;
    const bool accurate =
        within(c_.mean_limit, c_.square_limit) && error < limits.mean_error && !chance;
    mixture.write(one, noise_, walk_.dof(), repeats, accurate);
  }

 private:
  void settle() {
    sums_.clear();
    counts_.clear();
    total_.clear();
    ratio_.clear();
    left_.clear();
    noise_ = 0;
    for (Index batch = 1; batch <= c_.most_batches && is_finite(noise_); batch++) {
      walk_.batch(batch, [&](Index i) { keep(i); });
      weigh();
      accumulate();
      if (batch >= c_.least_batches && within(c_.mean_goal, c_.square_goal)) break;
    }
    finish();
  }

  void keep(Index i) {
    const Vec noise = walk_.noise();
    for (Index s = 0; s < walk_.p; s++) store(kept_[s] + i, walk_.state[s]);
    for (Index j = 0; j < d_; j++) {
      store(means_[j] + i, walk_.mean[j]);
      store(variances_[j] + i, noise * walk_.variance(j));
    }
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
    const double deflated = deflation(walk_.dof());
    for (Index j : walk_.useful) {
      double* squares = variances_[j];
      const double median = median_of(means_[j]);
      for (Index i = 0; i < draws_; i++)
        squares[i] += deflated * std::pow(means_[j][i] - median, 2);
      for (Index i = 0; i < draws_; i++) {
        const double bin = std::rint(log(squares[i]) / c_.bin_width + c_.bins / 2);
        counts_[j][bin > 0 ? Index(smaller(bin, c_.bins - 1)) : 0]++;
      }
      const double most = cap(counts_[j]);
      for (Index i = 0; i < draws_; i++)
        weights_[i] = smaller(std::pow(most / squares[i], 2), weights_[i]);
    }
  }

  // `_added`. Each lane has a triangle of its own until the end.
  void accumulate() {
    const double deflated = deflation(walk_.dof());
    for (Index i = 0; i < draws_; i += kWidth) {
      const Vec weight = load(&weights_[i]);
      auto add = [&](Index row, Vec value) {
        double* to = sums_[row] + i % chains_;
        store(to, load(to) + weight * value);
      };
      for (Index s = 0; s < walk_.p; s++) walk_.state[s] = load(kept_[s] + i);
      walk_.refit();
      const Vec own = walk_.noise();
      const Vec between = sqrt(weight * deflated), inside = sqrt(weight * own);
      noise_ += sum(weight * own);
      add(2 * d_, splat<Vec>(1));
      below_.clear();
      below_[0][0] = between;
      for (Index j = 0; j < d_; j++) {
        add(j, walk_.mean[j]);
        add(d_ + j, load(variances_[j] + i));
        const Vec variance = weight * walk_.variance(j);
        ratio_[j] += sum(variance);
        left_[j] += sum(variance * walk_.ridge[j]);
        below_[0][1 + j] = between * walk_.mean[j];
        for (Index k = j; k < d_; k++) below_[1 + k][1 + j] = inside * walk_.root[j][k];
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
    return std::ranges::all_of(walk_.useful, [&](Index j) {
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
    noise_ /= mass;
    for (Index j = 0; j < d_; j++) {
      mean_[j] = top[0][1 + j] / top[0][0];
      ratio_[j] /= left_[j];
      left_[j] /= mass;
      for (Index c = 0; c < d_; c++) root_[j][c] = top[1 + j][1 + c] / sqrt(mass);
    }
  }

  const Constants c_;
  Walk& walk_;
  const Index d_, chains_, draws_;
  Matrix<double> kept_, means_, variances_;  // of a batch's draws
  Vector<double> weights_, sorted_, values_;
  Matrix<double> counts_;
  Matrix<double> sums_;  // for each chain: of the means, of the squares, and of the weights
  Matrix<Vec> total_, below_;
  Vector<Vec> dots_;
  Vector<double> mean_, ratio_, left_;
  Matrix<double> root_;  // upper triangular
  double noise_ = 0;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
