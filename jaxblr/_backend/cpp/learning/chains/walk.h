// `_learning/chains/walk.py`, which explains it. The chains are in the lanes of vectors.
#pragma once

#include <algorithm>
#include <numeric>

#include "learning/integrated.h"

namespace jaxblr::INSTRUCTION_SET::single {

// Reflect rows into a triangle with so many columns. Column j has only `count(j)` of them.
template <class V>
void absorb(Matrix<V>& top, Matrix<V>& rows, Index columns, V* dots, auto count) {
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

// `walk.Target`, less what the reduction holds. The flat weights are projected out of that.
struct Target {
  double rss, sigma, prior_dof;
};

// A subclass is a `walk.Scales`. It sets the members that describe the scales before `start`.
class Walk {
 public:
  struct Constants {
    const Call& call;
    double CONSTANT(chains), CONSTANT(sweeps), CONSTANT(jumps), CONSTANT(lag),
        CONSTANT(rank_tolerance), CONSTANT(noise_floor);
    bool CONSTANT(learn_noise);
  };
  const Reduction<double>& reduced;
  const Index d, p, chains, draws;
  std::vector<Index> useful;  // the weights whose scales are learned
  // The members of the current `Fit`.
  Vector<Vec> state, ridge, mean;
  Matrix<Vec> root;

  Walk(const Call& call, const Reduction<double>& reduced, Index scales)
      : reduced(reduced),
        d(reduced.d),
        p(scales),
        chains(Constants{call}.chains),
        draws(chains * Index(Constants{call}.sweeps)),
        state(p),
        ridge(d),
        mean(d),
        root(d, d),
        owner_(d),
        data_(d + 1, d + 1),
        proposal_(p),
        c_{call},
        affinity_(p, p),
        states_(p, chains),
        heights_(chains),
        R_(d + 1, d + 1),
        below_(d + 1, d + 1),
        roots_(d),
        dots_(d + 1) {
    if (chains % kWidth) Call::mismatch();
  }
  virtual ~Walk() = default;

  double dof() const { return t_.prior_dof + reduced.n; }

  bool has_spare_rows() const {
    return reduced.n > std::ranges::count_if(useful, [&](Index j) { return reduced.useful(j); });
  }

  Vec noise() const {
    const double unit = t_.sigma * t_.sigma;
    return unit *
           noise_ratio(R_[d][d] * R_[d][d] / unit, splat<Vec>(reduced.n), splat<Vec>(t_.prior_dof));
  }

  // A diagonal entry of the covariance, over the noise.
  Vec variance(Index j) const { return inner(root[j], root[j], j); }

  // `fitted`, at `state`, but for the height.
  void refit() {
    factor(state);
    for (Index i = d - 1; i >= 0; i--) {
      Vec *row = root[i], target = R_[i][d];
      std::fill_n(row, d, Vec{});
      row[i] = splat<Vec>(1);
      for (Index k = i + 1; k < d; k++) {
        const Vec x = R_[i][k], *later = root[k];
        for (Index c = k; c < d; c++) row[c] -= x * later[c];
        target -= x * mean[k];
      }
      const Vec inverse = 1 / R_[i][i];
      for (Index c = i; c < d; c++) row[c] *= inverse;
      mean[i] = target * inverse;
    }
  }

  // `batch`. It calls `keep` at each fit, with the place of the first lane's draw in the batch.
  void batch(Index number, auto keep) {
    for (Index chain = 0; chain < chains; chain += kWidth) {
      for (Index s = 0; s < p; s++) state[s] = load(states_[s] + chain);
      height_ = height_at(state);
      refit();
      for (Index i = chain; i < draws; i += chains) {
        stop_if_interrupted();
        draw_ = number * draws + i;
        sweep();
        keep(i);
      }
      store(&heights_[chain], height_);
      for (Index s = 0; s < p; s++) store(states_[s] + chain, state[s]);
    }
  }

  // `sigma` is in the reduction's units.
  void start(double sigma, double prior_dof) {
    t_ = {0, sigma, prior_dof};
    Matrix<double> rows(std::max<Index>(reduced.count, 1), d + 1);
    for (Index i = 0; i < reduced.count; i++) {
      std::copy_n(reduced.rows[i], d, rows[i]);
      rows[i][d] = reduced.rows[i][reduced.z];
    }
    data_.clear();
    absorb(data_, rows, d + 1, Vector<double>(d + 1).data(), [&](Index) { return reduced.count; });
    const double outside = data_[d][d] * data_[d][d];
    auto set_rss = [&](double floor) {
      t_.rss = outside + larger(reduced.rss, floor);
      data_[d][d] = sqrt(t_.rss);
    };
    set_rss(0);
    if (c_.learn_noise) set_rss(floor());
    find_affinity();

    for (Index s = 0; s < p; s++)
      for (Index chain = 0; chain < chains; chain++)
        states_[s][chain] = levels_ * (chain + 1) / (chains + 3);
    batch(0, [](Index) {});
    const Index best = std::max_element(&heights_[0], &heights_[0] + chains) - &heights_[0];
    for (Index chain = 0; chain < chains; chain++)
      if (heights_[chain] < heights_[best] - c_.lag - 2.0 * movable_.size())
        for (Index s = 0; s < p; s++) states_[s][chain] = states_[s][best];
  }

 protected:
  virtual void set_ridge(const Vector<Vec>& levels) = 0;
  virtual Vec log_prior(const Vector<Vec>& levels) = 0;
  virtual void redraw() = 0;  // it must leave `height_` right

  // `ranking`, given each weight's scale in its first numbering. It sets `owner_`.
  std::vector<Index> ranking(auto scale_of) {
    std::vector<double> keys(p);
    for (Index j = 0; j < d; j++) {
      double product = 0;
      for (Index i = 0; i < reduced.count; i++)
        product += reduced.rows[i][j] * reduced.rows[i][reduced.z];
      if (reduced.useful(j)) keys[scale_of(j)] -= product * product;
    }
    std::vector<Index> order(p);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](Index s) { return keys[s]; });
    for (Index j = 0; j < d; j++) owner_[j] = std::ranges::find(order, scale_of(j)) - order.begin();
    return order;
  }

  // The random numbers that `redraw` may use.
  Vec random(Index slot) const { return uniforms(Index(c_.jumps) * (p + 6) + slot); }

  double shift(double random) const {
    const double signed_size = 2 * random - 1;
    return std::copysign(std::floor(std::pow(0.75 * levels_, abs(signed_size))), signed_size);
  }

  // `attempt`, of the levels in `proposal_`.
  void attempt(Vec chance) {
    Mask<Vec> inside = chance > 0;
    for (Index s : movable_) inside &= (proposal_[s] >= 0) & (proposal_[s] < double(levels_));
    for (Index s = 0; s < p; s++) proposal_[s] = inside ? proposal_[s] : state[s];
    const Vec proposed = height_at(proposal_);
    const Mask<Vec> taken = log(chance) < proposed - height_;
    for (Index s : movable_) state[s] = taken ? proposal_[s] : state[s];
    height_ = taken ? proposed : height_;
  }

  Vec height_at(const Vector<Vec>& levels) {
    factor(levels);
    LogSum<Vec> log_det;
    for (Index j = 0; j < d; j++) log_det.add(R_[j][j] / roots_[j]);
    return log_prior(levels) - log_det.value() - misfit_at(R_[d][d] * R_[d][d]) / 2;
  }

  Vec misfit_at(Vec rss) const {
    const Vec squares = rss / (t_.sigma * t_.sigma);
    if (t_.prior_dof == kInf) return squares;
    return (t_.prior_dof + reduced.n) * log(t_.prior_dof + squares);
  }

  Vec inner(const Vec* a, const Vec* b, Index first = 0) const {
    Vec total{};
    for (Index k = first; k < d; k++) total += a[k] * b[k];
    return total;
  }

  Target t_{};
  Index levels_ = 0;
  std::vector<Index> owner_, movable_;
  Matrix<double> data_;  // the triangle of the rows
  Vector<Vec> proposal_;
  Vec height_{};

 private:
  static double uniform(Index draw, Index slot) {
    auto mixed = [](uint32_t bits) {
      bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
      bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
      return bits ^ bits >> 16;
    };
    return (mixed(mixed(uint32_t(draw) + 1) + uint32_t(slot) * 0x9E3779B9u) + 0.5) * 0x1p-32;
  }

  Vec uniforms(Index slot) const {
    Vec found{};
    for (int l = 0; l < kWidth; l++) found[l] = uniform(draw_ + l, slot);
    return found;
  }

  void factor(const Vector<Vec>& levels) {
    set_ridge(levels);
    for (Index j = 0; j <= d; j++) {
      for (Index c = j; c <= d; c++) R_[j][c] = splat<Vec>(data_[j][c]);
      std::fill(below_[j] + j, below_[j] + d + 1, Vec{});
    }
    for (Index j = 0; j < d; j++) roots_[j] = below_[j][j] = sqrt(ridge[j]);
    absorb(R_, below_, d + 1, dots_.data(), [](Index j) { return j + 1; });
  }

  // That of `floored`.
  double floor() {
    for (Index s = 0; s < p; s++) state[s] = splat<Vec>(levels_ - 1);
    factor(state);
    const double rounding = c_.rank_tolerance * c_.rank_tolerance;
    const bool exact = has_spare_rows() && (R_[d][d] * R_[d][d])[0] <= rounding;
    return exact ? reduced.n * c_.noise_floor * c_.noise_floor : rounding;
  }

  void find_affinity() {
    for (Index s = 0; s < p; s++) state[s] = splat<Vec>(3 * levels_ / 4);
    refit();
    affinity_.clear();
    for (Index i : useful)
      for (Index j : useful) {
        double cosine = 0;
        for (Index k = 0; k < d; k++) cosine += data_[k][i] * data_[k][j];
        const double cov = inner(root[i], root[j])[0];
        const double square = cov / variance(i)[0] * cov / variance(j)[0];
        double& most = affinity_[owner_[i]][owner_[j]];
        most = larger(most, larger(cosine * cosine, square));
      }
  }

  // `_jump`, for one lane, into `proposal_`.
  void propose(int l, Index kind) {
    auto random = [&](Index slot) { return uniform(draw_ + l, kind * (p + 6) + slot); };
    const Index j = movable_[Index(random(1) * movable_.size())];
    const double common = shift(random(2));
    Index partner = j;
    double best = 0;
    for (Index k : movable_) {
      const double chance = random(6 + k), liking = (affinity_[j][k] + 0.01) / chance;
      const double share = kind == 1 ? affinity_[j][k] : random(3) * 1.5;
      const bool moved = kind == 4 || (kind % 2 && (k == j || chance < share));
      proposal_[k][l] = state[k][l] + (moved ? common : 0);
      if (k != j && liking > best) {
        best = liking;
        partner = k;
      }
    }
    if (kind == 0 && partner != j) {
      const double offset = random(3) < 0.5 ? 0 : std::floor(random(4) * 7) - 3;
      proposal_[j][l] = state[partner][l] + offset;
      proposal_[partner][l] = state[j][l] - offset;
    }
    if (kind == 2) {
      proposal_[partner][l] += shift(random(4));
      proposal_[j][l] += common;
    }
  }

  void sweep() {
    redraw();
    for (Index kind = 0; kind < c_.jumps && !movable_.empty(); kind++) {
      for (int l = 0; l < kWidth; l++) propose(l, kind);
      attempt(uniforms(kind * (p + 6)));
    }
    refit();
  }

  const Constants c_;
  Index draw_ = 0;  // the number of the first lane's
  Matrix<double> affinity_, states_;
  Vector<double> heights_;
  Matrix<Vec> R_, below_;
  Vector<Vec> roots_, dots_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
