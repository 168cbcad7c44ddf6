// The rounds of Student-t noise, which `_learning/noise/rounds.py` defines. This file is compiled
// once for each instruction set.
#include "linalg/triangular.h"
#include "model/results.h"

namespace jaxblr::INSTRUCTION_SET {
namespace {

struct WorkingFields {
  Field y, weights, precisions, sigma, dof, spare, count, gain, status, converged, rounds;
};

struct RoundArguments {
  const Call& call;
  bool CONSTANT(learn_noise);
  double CONSTANT(given_dof), CONSTANT(most_rounds), CONSTANT(tolerance), CONSTANT(settled),
      CONSTANT(falling), CONSTANT(faint), CONSTANT(reserve), CONSTANT(least_spare),
      CONSTANT(rank_tolerance), CONSTANT(noise_floor), CONSTANT(difference),
      CONSTANT(cauchy_rounds), CONSTANT(gross), CONSTANT(most_gross), CONSTANT(most_gross_if_exact),
      CONSTANT(tiny), CONSTANT(rounding), CONSTANT(least_working), CONSTANT(dof_least),
      CONSTANT(dof_most), CONSTANT(dof_power), CONSTANT(dof_rate);
  std::span<const double> owners = call.list("owners");
  RowFields rows = call.argument<RowFields>(0);
  SettingsFields given = call.argument<SettingsFields>(1);
  WorkingFields result = call.result<WorkingFields>();
  Field saved = call.saved<Field>();
  Index n = rows.X.shape[0], d = rows.X.shape[1];
  Index scales = owners.empty() ? 0 : Index(std::ranges::max(owners)) + 1;
};

// The log of a Student-t's density at 0, over a normal's, as `student._log_gamma_ratio` finds it.
// Each member has its own dof, for which `StudentDensity` would work lane by lane.
template <class V>
V log_peak(V dof) {
  const V a = dof / 2, x = a + 8;
  V above = splat<V>(1), below = above;
  for (int k = 0; k < 8; k++) {
    above *= a + (k + 0.5);
    below *= a + double(k);
  }
  auto series = [](V x) {
    const V inverse = 1 / x;
    V total{};
    for (double c :
         {1 / 156., -691 / 360360., 1 / 1188., -1 / 1680., 1 / 1260., -1 / 360., 1 / 12.})
      total = total * inverse * inverse + c;
    return total * inverse;
  };
  return x * log1p(0.5 / x) - 0.5 + series(x + 0.5) - series(x) + log(sqrt(x / a) * below / above);
}

// The rows lie along the rows of every matrix here. So a vector holds one row of several members,
// or several rows of one, and either way a loop over the rows is written for vectors.
template <class V>
class Rounds {
 public:
  explicit Rounds(const RoundArguments& a)
      : a_(a),
        d_(a.d),
        n_(Matrix<V>::padded(a.n)),
        all_(n_ + d_),
        basis_(d_, a.given.root),
        A_(d_ + 1, all_),
        G_(d_, d_ + 1),
        X_(std::min(kBlock, a.n), d_),
        XT_(basis_.full ? X_.rows : 0, d_),
        sums_(3, a.scales),
        mean_(d_),
        squares_(d_),
        reciprocals_(d_),
        ridge_(d_),
        given_weights_(n_),
        counts_(n_),
        precisions_(n_),
        next_(n_),
        used_(n_),
        expected_(n_),
        weights_(all_),
        residuals_(all_),
        variances_(all_) {}

  void operator()(const Members<V>& members) {
    read(members);
    State state = first();
    // A member that has finished keeps its state, so that it does not depend on the others.
    while (true) {
      const Mask<V> active = (state.change > a_.tolerance) & (state.rounds < a_.most_rounds);
      if (!any(active)) break;
      stop_if_interrupted();
      const State next = round(state, active);
      for (auto field : {&State::variance, &State::dof, &State::size, &State::spare, &State::gross,
                         &State::cauchy, &State::change, &State::rounds})
        state.*field = active ? next.*field : state.*field;
    }
    write(members, state);
  }

 private:
  struct State {
    V variance, dof, size, spare, gross, cauchy, change, rounds;
  };

  static constexpr Index kBlock = 128 * kPack<V>;  // so many rows stay in the cache

  static Vec wide(V x) { return x - Vec{}; }
  static Vec at(const Vector<V>& a, Index i) { return load(&a[i]); }
  static V or_one(V x) { return x == 0 ? splat<V>(1) : x; }
  static V total(Vec x) {
    if constexpr (kLanes<V> == 1)
      return sum(x);
    else
      return x;
  }
  [[gnu::always_inline]] void for_rows(auto f) const { for_vectors<V>(0, n_, f); }
  V least_variance(V size) const {
    return larger(splat<V>(a_.tiny), a_.rounding * a_.rounding * size);
  }

  // `_regression`. The last row of A is z. A row that does not exist has the weight 0.
  void read(const Members<V>& members) {
    const RowFields& rows = a_.rows;
    const V one = splat<V>(1);
    auto read_or_ones = [&](const Field& field, const Vector<V>& to) {
      if (field && a_.n) return members.read(field, 0, a_.n, to.data());
      std::fill_n(to.data(), a_.n, one);
    };
    read_or_ones(rows.weights, given_weights_);
    read_or_ones(rows.counts, counts_);
    read_or_ones(rows.mask, used_);
    basis_.read(members, a_.given.scale, a_.given.root);
    members.read_broadcast(a_.given.mean, d_, mean_.data());
    sigma_ = members.read(a_.given.sigma);

    A_.clear();
    for (Index start = 0; start < a_.n; start += kBlock) {
      const Index count = std::min(kBlock, a_.n - start);
      members.read(rows.X, start * d_, count, d_, X_);
      members.read(rows.y, start, count, A_[d_] + start);
      if (basis_.full) {
        XT_.clear();
        add_plain_product<V>(count, d_, d_, X_, basis_.root, XT_);
      }
      for (Index r = 0, i = start; r < count; r++, i++) {
        const Mask<V> live = (used_[i] != 0) & (given_weights_[i] != 0) & (counts_[i] != 0);
        const V root = sqrt(given_weights_[i]);
        V z = A_[d_][i];
        for (Index j = 0; j < d_; j++) {
          z -= X_[r][j] * mean_[j];
          A_[j][i] = live ? root * (basis_.full ? XT_[r][j] : X_[r][j] * basis_.diagonal[j]) : V{};
        }
        A_[d_][i] = live ? root * z : V{};
        counts_[i] = live ? counts_[i] : V{};
      }
    }
    for (Index j = 0; j < d_; j++) {
      Vec squares{};
      for_rows([&](Index i) { squares += at(counts_, i) * load(A_[j] + i) * load(A_[j] + i); });
      squares_[j] = total(squares);
      A_[j][n_ + j] = one;
    }
    Vec count{};
    for_rows([&](Index i) { count += at(counts_, i); });
    count_ = total(count);
  }

  State first() {
    const V one = splat<V>(1);
    const V share = count_ > double(d_) ? splat<V>(a_.faint) : double(d_) / larger(count_, one);
    for (Index j = 0; j < d_; j++) ridge_[j] = or_one(squares_[j]) * share;
    std::fill_n(next_.data(), n_, one);
    return {sigma_ * sigma_, one, V{}, V{}, V{}, one, splat<V>(kInf), V{}};
  }

  // Add the weighted products of some rows to G, four columns at a time.
  void add_products(Index start, Index end) {
    for (Index j = 0; j < d_; j++)
      for (Index k = j; k <= d_; k += 4)
        with_size<4>(d_ + 1 - k, [&](auto size) {
          constexpr int K = size();
          const View<V> others(A_, k);
          const V *own = A_[j], *weights = weights_.data();
          Vec sums[K] = {};
          for_vectors<V>(start, end, [&](Index i) {
            const Vec weighted = load(weights + i) * load(own + i);
#pragma GCC unroll 4
            for (int c = 0; c < K; c++) sums[c] += weighted * load(others[c] + i);
          });
          for (int c = 0; c < K; c++) G_[j][k + c] += total(sums[c]);
        });
  }

  // `_fit`, where A itself takes the place of A W. Returns the size of z.
  V fit(Mask<V> active) {
    const Mask<Vec> moving = wide(active ? splat<V>(1) : V{}) != 0;
    const V* z = A_[d_];
    Vec mass{}, squares{};
    for_rows([&](Index i) {
      store(&precisions_[i], moving ? at(next_, i) : at(precisions_, i));
      const Vec weight = at(counts_, i) * at(precisions_, i);
      store(&weights_[i], weight);
      mass += weight;
      squares += weight * load(z + i) * load(z + i);
    });
    for (Index j = 0; j < d_; j++) weights_[n_ + j] = basis_.flat(j) ? V{} : ridge_[j];

    G_.clear();
    for (Index start = 0; start < all_; start += kBlock)
      add_products(start, std::min(all_, start + kBlock));
    for (Index j = 0; j < d_; j++) G_[j][j] += or_one(a_.rank_tolerance * G_[j][j]);
    cholesky(G_, d_, d_ + 1, reciprocals_.data());

    for (Index start = 0; start < all_; start += kBlock) {
      const Index end = std::min(all_, start + kBlock);
      solve_transposed<V>(G_, reciprocals_.data(), d_, {A_, 0, start}, end - start);
      const View<V> Q = A_, G = G_;
      for_vectors<V>(start, end, [&, d = d_](Index i) {
        Vec fitted{}, variance{};
        for (Index j = 0; j < d; j++) {
          fitted += G[j][d] * load(Q[j] + i);
          variance += load(Q[j] + i) * load(Q[j] + i);
        }
        store(&residuals_[i], moving ? load(z + i) - fitted : at(residuals_, i));
        store(&variances_[i], moving ? variance : at(variances_, i));
      });
    }
    return total(squares) / or_one(total(mass));
  }

  Vec free(Index i) const { return larger(Vec{}, 1 - at(precisions_, i) * at(variances_, i)); }
  Vec squared(Index i) const { return at(residuals_, i) * at(residuals_, i); }

  // `tails.reweighted` up to the variance. It leaves the counts that are used and the expected
  // squares, in vectors that meanwhile hold `kept` and `apart`.
  void find_variance(State& state, auto held) {
    Vec spare{}, squares{};
    for_rows([&](Index i) {
      spare += at(counts_, i) * free(i);
      squares += at(weights_, i) * squared(i);
    });
    V rss = total(squares);
    for (Index i = n_; i < all_; i++) rss += weights_[i] * residuals_[i] * residuals_[i];
    state.spare = total(spare);

    const Mask<Vec> enough = wide(state.spare) > 2;
    const Vec least = wide(a_.rank_tolerance * rss),
              least_free = splat<Vec>(sqrt(a_.rank_tolerance));
    const V per_row = 1 / larger(state.spare - 1, splat<V>(1));
    const double limit = a_.gross * a_.gross;
    Vec gross{}, used_squares{}, used_free{};
    for_rows([&](Index i) {
      const Vec p = at(precisions_, i), copy = smaller(splat<Vec>(1), at(counts_, i));
      const Vec share = 1 - copy * p * at(variances_, i), widened = share + at(variances_, i);
      const Vec apart = (enough & (share > least_free)) ? squared(i) / (share * widened) : Vec{};
      const Vec own = copy * p * apart * widened;
      const Vec others = larger(least, rss - own) * per_row;
      const Vec excess = smaller(splat<Vec>(1e100), apart / (limit * held(others)));
      const Vec kept = 1 / (1 + excess * excess), used = at(counts_, i) * kept;
      gross += excess > 1 ? at(counts_, i) : Vec{};
      used_squares += used * p * squared(i);
      used_free += used * free(i);
      store(&used_[i], kept);
      store(&expected_[i], apart);
      store(&next_[i], limit * excess);
    });
    state.gross = total(gross);

    const V ratio = total(used_squares) / larger(splat<V>(a_.rank_tolerance), total(used_free));
    const Vec variance = held(wide(ratio)), width = state.dof * variance;
    Vec above{}, below{};
    for_rows([&](Index i) {
      const Vec kept = at(used_, i), used = kept * at(counts_, i);
      const Vec distant = larger(variance * at(next_, i), at(expected_, i));
      const Vec expected =
          kept * (squared(i) + variance * at(variances_, i)) + (1 - kept) * distant;
      const Vec weight = used * (width / (width + expected));
      above += weight * expected;
      below += weight;
      store(&used_[i], used);
      store(&expected_[i], expected);
    });
    const Vec better = wide(total(above) / total(below));
    const Vec result = held(better > 0 ? better : variance);
    for (int l = 0; l < kLanes<V>; l++) set_lane(state.variance, l, result[l]);
  }

  // `Noises.with_better_dof`. The logarithms at its two other points follow from a short series.
  V better_dof(const State& state) {
    constexpr int kTerms = 7;
    const V dof = state.dof, width = dof * state.variance;
    Vec logs{}, powers[kTerms + 1] = {};
    for_rows([&](Index i) {
      const Vec t = width / (width + at(expected_, i));
      Vec term = at(used_, i);
      logs -= term * log(larger(splat<Vec>(1e-300), t));
#pragma GCC unroll 8
      for (int k = 0; k <= kTerms; k++, term *= t) powers[k] += term;
    });
    const V count = total(powers[0]);
    auto height = [&](double x) {
      const double change = std::expm1(x);
      V series{};
      for (int k = kTerms; k > 0; k--) series = change * (total(powers[k]) / k - series);
      const V nu = dof * exp(x), decay = total(logs) + series - count * x;
      return count * log_peak(nu) - (nu + 1) / 2 * decay + a_.dof_power * x - a_.dof_rate * nu;
    };
    const double h = a_.difference;
    const V below = height(-h), here = height(0), above = height(h);
    const V slope = (above - below) / (2 * h), bend = (2 * here - above - below) / (h * h);
    const V moved = dof * exp(slope / (larger(bend, abs(slope)) + 1e-6));
    return smaller(splat<V>(a_.dof_most), larger(splat<V>(a_.dof_least), moved));
  }

  // `_ridge`, for the members that do not wait.
  void find_ridge(const State& state, Mask<V> waits) {
    V noise = state.variance;
    if (!a_.scales) {
      for (Index j = 0; j < d_; j++) ridge_[j] = waits ? ridge_[j] : noise;
      return;
    }
    if (a_.learn_noise) {
      const V in_use = smaller(splat<V>(a_.scales - 1), count_ - state.spare);
      noise *= 1 + (a_.reserve + 2 * in_use) / (state.spare + a_.least_spare);
    }
    auto live = [&](Index j) { return (squares_[j] > 0) & !basis_.flat(j); };
    auto owner = [&](Index j) { return Index(a_.owners[j]); };
    V *members = sums_[0], *effective = sums_[1], *squares = sums_[2];
    const V share = smaller(splat<V>(1), count_ / (2.0 * a_.scales));
    sums_.clear();
    for (Index j = 0; j < d_; j++) members[owner(j)] += live(j) ? splat<V>(1) : V{};
    for (Index j = 0; j < d_; j++) {
      const V u = residuals_[n_ + j], variance = variances_[n_ + j];
      const V own = larger(splat<V>(a_.rank_tolerance), 1 - ridge_[j] * variance);
      effective[owner(j)] += live(j) ? own : V{};
      squares[owner(j)] += live(j) ? u * u / noise + variance / members[owner(j)] * share : V{};
    }
    for (Index j = 0; j < d_; j++) {
      const V ridge = live(j) ? effective[owner(j)] / or_one(squares[owner(j)]) : splat<V>(1);
      ridge_[j] = waits ? ridge_[j] : ridge;
    }
  }

  // `_round`.
  State round(State before, Mask<V> active) {
    const Mask<V> cauchy = before.cauchy != 0;
    const V size = fit(active), least = a_.learn_noise ? least_variance(size) : sigma_ * sigma_;
    if (!a_.learn_noise) before.variance = cauchy ? before.variance : least;
    if (a_.given_dof) before.dof = cauchy ? splat<V>(1) : splat<V>(a_.given_dof);
    const Vec floor = wide(least), ceiling = wide(cauchy ? splat<V>(kInf) : least);
    const Vec most = a_.learn_noise ? splat<Vec>(kInf) : ceiling;

    State state = before;
    state.size = size;
    find_variance(state, [=](Vec variance) { return smaller(most, larger(floor, variance)); });
    if (!a_.given_dof && any(active & !cauchy)) state.dof = cauchy ? state.dof : better_dof(state);

    const V width = state.dof * state.variance, top = width + state.variance;
    Vec moves{};
    for_rows([&](Index i) {
      const Vec next = top / (width + at(expected_, i));
      moves = larger(at(counts_, i) > 0 ? abs(next / at(precisions_, i) - 1) : Vec{}, moves);
      store(&next_[i], next);
    });
    const V ratio = state.variance / before.variance;
    V change = larger(abs(1 / state.dof - 1 / before.dof), abs(ratio - 1));
    for (int l = 0; l < kWidth; l++) {
      const int member = l % kLanes<V>;
      set_lane(change, member, larger(moves[l], lane(change, member)));
    }
    state.change = cauchy ? splat<V>(kInf) : change;

    find_ridge(state, cauchy & (count_ > 2.0 * d_));
    state.rounds += 1;
    const Mask<V> falling = (ratio < a_.falling) & (state.rounds < a_.most_rounds / 2);
    state.cauchy = (cauchy & ((state.rounds < a_.cauchy_rounds) | falling)) ? splat<V>(1) : V{};
    return state;
  }

  // `_working`.
  void write(const Members<V>& members, const State& state) {
    const WorkingFields& out = a_.result;
    const V one = splat<V>(1), dof = state.dof;
    const Mask<V> exact = state.variance <= 2 * least_variance(state.size);
    const V floor =
        a_.noise_floor * a_.noise_floor * (state.size > sqrt(a_.tiny) ? count_ * state.size : one);
    const V sigma = a_.learn_noise ? sqrt(exact ? floor : state.variance) : sigma_;

    const Vector<V>& y = expected_;
    if (a_.n) members.read(a_.rows.y, 0, a_.n, y.data());
    const V peak = log_peak(dof);
    const V narrowing = dof / (dof + 2), precision = 1 / (sigma * sigma), per_dof = precision / dof;
    Vec gain{};
    for_rows([&](Index i) {
      const Mask<Vec> live = at(counts_, i) != 0;
      const Vec p = at(precisions_, i), weight = at(given_weights_, i);
      const Vec working = larger(splat<Vec>(a_.least_working), p * p * narrowing);
      const Vec residual = p * at(residuals_, i) / working;
      const Vec heavy = peak - (dof + 1) / 2 * log1p(squared(i) * per_dof);
      const Vec normal = (log(working) - working * residual * residual * precision) / 2;
      gain += live ? at(counts_, i) * (heavy - normal) : Vec{};
      store(&y[i], live ? at(y, i) + (residual - at(residuals_, i)) / sqrt(weight) : Vec{});
      store(&used_[i], live ? weight * working : Vec{});
      store(&precisions_[i], live ? p : Vec{});
    });
    if (a_.n) {
      members.write(out.y, 0, a_.n, y.data());
      members.write(out.weights, 0, a_.n, used_.data());
      members.write(out.precisions, 0, a_.n, precisions_.data());
    }

    const V share = exact ? splat<V>(a_.most_gross_if_exact) : splat<V>(a_.most_gross);
    const V effective = count_ - state.spare;
    const Mask<V> repeated =
        a_.learn_noise ? exact & (state.spare <= effective * (double(d_) - effective)) : Mask<V>{};
    const Mask<V> collapsed = repeated | (state.gross > larger(splat<V>(2), share * count_));
    const Mask<V> proper = a_.learn_noise ? state.spare > a_.least_spare : yes<V>();
    members.write(out.sigma, sigma);
    members.write(out.dof, dof);
    members.write(out.spare, state.spare);
    members.write(out.count, state.spare + basis_.flat_count);
    members.write(out.gain, total(gain));
    members.write(out.status, worst<V>(V{}, yes<V>(), proper, !collapsed));
    members.write(out.converged, ((state.change < a_.settled) & !collapsed) ? one : V{});
    members.write(out.rounds, state.rounds);
    members.write(a_.saved, state.rounds);
  }

  const RoundArguments& a_;
  const Index d_, n_, all_;  // the prior's rows begin at n_, which is a whole number of vectors
  Basis<V> basis_;
  Matrix<V> A_, G_, X_, XT_, sums_;
  Vector<V> mean_, squares_, reciprocals_, ridge_;
  Vector<V> given_weights_, counts_, precisions_, next_, used_, expected_;
  Vector<V> weights_, residuals_, variances_;
  V sigma_{}, count_{};
};

}  // namespace

void student_rounds(const Call& call) {
  const RoundArguments a{call};
  // Lanes repay only while the rows of a whole vector of members stay in the cache.
  const bool lanes = a.n * (a.d + 10) <= 8192;
  for_members<Rounds>(call, a, a.d, 1e3 + 3.0 * a.n * (100 + a.d * a.d), lanes);
}

}  // namespace jaxblr::INSTRUCTION_SET
