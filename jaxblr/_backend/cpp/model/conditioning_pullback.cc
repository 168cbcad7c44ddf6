// The transpose of `derivatives.solution` and of the evidence: reverse mode for a fit.
//
// Every row [x y] of the whitened problem, the prior's rows included, has the residual e and
// q = R'⁻¹x. Let Ψ be the symmetric matrix with the upper triangle of R_bar R', and v = R'⁻¹u_bar.
// Then the row's cotangents are
//
//     e_bar = q'v + 2 rss_bar e,    y_bar = e_bar,    x_bar = R⁻¹(Ψ q + v e) - u e_bar.

#include <numeric>
#include <tuple>

#include "model/problem.h"
#include "model/pullback.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET {

constexpr double kLargestDormant = 1e60;  // `rows.LARGEST_DORMANT`

struct FitPullbackArguments : FitInputs {
  // Rows of data, or of one summary, and where their cotangents go.
  struct Source {
    RowFields rows, bar;
  };
  SavedFields saved;
  PosteriorFields given, start_bar;
  std::vector<SummaryFields> summaries_bar;
  std::vector<Source> sources;
  bool wants_rows = false;
  const Threads* threads;  // for the rows of one member

  explicit FitPullbackArguments(const Call& call) : FitInputs(call) {
    const Pullback back{call};
    saved = back.saved<SavedFields>();
    if (constants.with_state)
      given = back.result_bar<PosteriorFields>();
    else
      given.log_evidence = back.result_bar<EvidenceFields>().log_evidence;
    start_bar = constants.update ? back.bar<PosteriorFields>(kStart)
                                 : as_posterior(back.bar<SettingsFields>(kStart));
    if (!constants.summarized) sources.push_back({data.rows, back.bar<RowFields>(kData)});
    for (const SummaryFields& summary : data.summaries) {
      const auto& bar = summaries_bar.emplace_back(back.bar<SummaryFields>(kData, sources.size()));
      sources.push_back({{summary.R, summary.z, {}, {}}, {bar.R, bar.z, {}, {}}});
    }
    for (const Source& source : sources)
      wants_rows |= source.bar.X || source.bar.y || source.bar.weights;
    threads = &threads_within(call, call.members);
  }
};

// A block of rows, transposed so that the loops run along the rows.
template <class V>
struct RowBlock {
  Matrix<V> stored, X, Y, q, a, e, e_bar, X_bar, Y_bar;
  Vector<V> weights, weights_bar, roots, sensitivity;  // the last is x'x_bar + y'y_bar
  Matrix<V> unweighted_X, unweighted_Y;                // kept only if `exact`
  bool exact = false;         // whether the residuals get more than float64's digits
  const V* failed = nullptr;  // if any output has, it is 1 for those, whose y is read as 0

  RowBlock(Index d, Index k, Index n)
      : stored(std::clamp<Index>(n, 1,
                                 kLanes<V> > 1     ? 12
                                 : d >= kLargeSize ? 192
                                 : d > 48          ? 24
                                                   : 48),
               std::max(d, k)),
        X(d, stored.rows),
        Y(k, stored.rows),
        q(d, stored.rows),
        a(d, stored.rows),
        e(k, stored.rows),
        e_bar(k, stored.rows),
        X_bar(d, stored.rows),
        Y_bar(k, stored.rows),
        weights(stored.rows),
        weights_bar(stored.rows),
        roots(stored.rows),
        sensitivity(stored.rows) {}

  // A row that does not exist gets the weight 0, and zeros. With `dormant`, the rows that are not
  // masked but have the weight 0 get the weight 1, and all the others 0.
  void read(const Members<V>& members, const RowFields& rows, Index first, Index count,
            bool dormant = false) {
    const bool complete = !rows.weights && !rows.mask;
    if (!complete) {
      std::fill_n(weights.data(), count, splat<V>(1));
      std::fill_n(roots.data(), count, splat<V>(1));
      if (rows.weights) members.read(rows.weights, first, count, weights.data());
      if (rows.mask) members.read(rows.mask, first, count, roots.data());
      for_vectors<V>(0, count, [&](Index c) {
        Vec weight = load(&weights[c]);
        if (dormant) weight = weight == 0 ? splat<Vec>(1) : Vec{};
        weight = load(&roots[c]) != 0 ? weight : Vec{};
        store(&weights[c], weight);
        store(&roots[c], rows.weights ? sqrt(weight) : weight);
      });
    }
    for (auto [field, to] : {std::pair(&rows.X, &X), std::pair(&rows.y, &Y)}) {
      members.read(*field, first * to->rows, count, to->rows, stored);
      transpose<V>(count, to->rows, stored, *to);
      for (Index c = 0; c < Y.rows && failed && to == &Y; c++)
        for (Index i = 0; i < count; i++) Y[c][i] = failed[c] != 0 ? V{} : Y[c][i];
      if (exact) keep(*to, count, to == &X ? unweighted_X : unweighted_Y);
      if (!complete) weigh(*to, count);
    }
    weighted_ = !complete;
  }

  // e = Y - X w for the outputs from `first` on, as in `_linalg/residuals.py`. The product of two
  // leading halves is exact, and the error of each subtraction is recovered by Knuth's two-sum.
  void exact_residuals(const Matrix<V>& w, Index first, Index count) {
    auto leading = [](Vec x) { return std::bit_cast<Vec>(std::bit_cast<BitVec>(x) >> 27 << 27); };
    fill<V>(w.columns, count, e, [&](Index i, Index c) {
      Vec total = load(unweighted_Y[first + i] + c), rest{};
      for (Index j = 0; j < w.rows; j++) {
        const Vec x = load(unweighted_X[j] + c), weight = w[j][i] - Vec{};
        const Vec x1 = leading(x), w1 = leading(weight), term = x1 * w1;
        const Vec next = total - term, taken = total - next;
        rest +=
            ((total - (next + taken)) + (taken - term)) - (x1 * (weight - w1) + (x - x1) * weight);
        total = next;
      }
      if (!weighted_) return total + rest;
      return load(&weights[c]) != 0 ? (total + rest) * load(&roots[c]) : Vec{};
    });
  }

  void weigh(Matrix<V>& values, Index count) {
    fill<V>(values.rows, count, values, [&](Index i, Index c) {
      return load(&weights[c]) != 0 ? load(values[i] + c) * load(&roots[c]) : Vec{};
    });
  }

 private:
  void keep(const Matrix<V>& values, Index count, Matrix<V>& copy) const {
    if (!copy.rows) copy = Matrix<V>(values.rows, values.columns);
    fill<V>(values.rows, count, copy, [&](Index i, Index c) { return load(values[i] + c); });
  }

  bool weighted_ = false;
};

// The part of a fit that has one noise, and so one factor.
template <class V>
struct FitPart {
  const Index d, k;
  Start<V> start;
  Solver<V> R;
  Matrix<V> u, w, mean_bar, v, v_rows, psi, R_bar;  // Ψ is psi_scale I, plus psi if `general`
  // Rounding leaves the residuals slightly short of orthogonal to the rows. These mend e and e_bar.
  Matrix<V> corrections;
  Vector<V> rss, rss_bar;
  V psi_scale{};
  bool moves_mean = false, corrected = false, general = false;

  explicit FitPart(const FitPullbackArguments& a)
      : d(a.data.d),
        k(a.outputs),
        start(a),
        R(d),
        u(d, k),
        w(d, k),
        mean_bar(d, k),
        v(d, k),
        v_rows(k, d),
        psi(a.given.factor ? d : 0, d),
        R_bar(a.given.factor ? d : 0, d),
        corrections(d, 2 * k),
        rss(k),
        rss_bar(k),
        moves_mean(a.given.mean) {}

  // From the whitened rows in block.q and their residuals in block.e, to block.a = R⁻¹(Ψ q + v e)
  // and block.e_bar. It adds to block.sensitivity.
  void pull_rows(RowBlock<V>& b, Index count) const {
    R.transposed(b.q, count);
    if (corrected) add_product<V>(k, count, d, corrections, b.q, b.e, -1);
    fill<V>(k, count, b.e_bar, [&](Index i, Index c) { return 2 * rss_bar[i] * load(b.e[i] + c); });
    fill<V>(d, count, b.a, [&](Index i, Index c) { return psi_scale * load(b.q[i] + c); });
    if (general) add_product<V>(d, count, d, psi, b.q, b.a);
    if (moves_mean) {
      add_product<V>(k, count, d, v, b.q, b.e_bar);
      add_product<V>(d, count, k, v_rows, b.e, b.a);
      if (corrected) add_product<V>(k, count, d, {corrections, 0, k}, b.q, b.e_bar, -1);
    }
    for_vectors<V>(0, count, [&](Index c) {
      Vec total = load(&b.sensitivity[c]);
      for (Index i = 0; i < k; i++) total += load(b.e[i] + c) * load(b.e_bar[i] + c);
      for (Index i = 0; i < d; i++) total += load(b.q[i] + c) * load(b.a[i] + c);
      store(&b.sensitivity[c], total);
    });
    R.plain(b.a, count);
  }

  // Subtract solution e_bar from x_bar, where the solution is u or w.
  void subtract_fitted(const Matrix<V>& solution, const RowBlock<V>& b, Index count,
                       View<V> x_bar) const {
    if (k > 1) return add_plain_product<V>(d, count, k, solution, b.e_bar, x_bar, -1);
    fill<V>(d, count, x_bar, [&](Index i, Index c) {
      return load(x_bar[i] + c) - solution[i][0] * load(b.e_bar[0] + c);
    });
  }

  // Whiten a block of data for this part, whose outputs begin at `first`.
  void whiten(RowBlock<V>& b, Index count, Index first) const {
    const V inverse = start.sigma * start.precision;
    if (b.exact) {
      b.exact_residuals(w, first, count);
    } else {
      fill<V>(k, count, b.e, [&](Index i, Index c) { return load(b.Y[first + i] + c); });
      add_product<V>(k, count, d, w, b.X, b.e, -1);
    }
    start.T.adjoint(b.X, count, b.q);
    for (Index i = 0; i < k; i++) scale_row(b.e[i], 0, count, inverse);
    for (Index i = 0; i < d; i++) scale_row(b.q[i], 0, count, inverse);
  }

  // Put some rows of P in block.X and block.q, and their residuals in block.e.
  void prior_rows(RowBlock<V>& b, Index first, Index count) const {
    if (start.P.rows)
      transpose<V>(count, d, {start.P, first}, b.X);
    else
      b.X.clear();
    for (Index i = 0; i < count && !start.P.rows; i++) b.X[first + i][i] = start.ridge(first + i);
    fill<V>(d, count, b.q, [&](Index i, Index c) { return load(b.X[i] + c); });
    fill<V>(k, count, b.e, [](Index, Index) { return Vec{}; });
    add_product<V>(k, count, d, u, b.q, b.e, -1);
  }
};

template <class V>
class FitPullback {
 public:
  explicit FitPullback(const FitPullbackArguments& a)
      : a_(a),
        d_(a.data.d),
        k_(a.outputs),
        packed_(d_),
        block_(d_, a.data.k, std::max(d_, a.data.total_rows())),
        sums_(a, block_),
        columns_(d_, a.data.k),
        mean_bar_(d_, a.data.k),
        P_bar_(a.start_bar.factor ? d_ : 0, d_),
        norms_(d_),
        scale_bar_(d_),
        sigma_bar_(a.factors),
        statuses_(a.data.k),
        failed_(a.data.k) {
    parts_.reserve(a.factors);
    while (Index(parts_.size()) < a.factors) parts_.emplace_back(a);
  }

  void operator()(const Members<V>& members) {
    const PosteriorFields &given = a_.given, &out = a_.start_bar;
    Cotangents<V> io(members);
    for (const Field* field :
         {&given.log_evidence, &given.mean, &given.factor, &given.rss, &given.count, &given.offset,
          &given.scale, &given.root, &given.sigma, &given.noise_dof})
      io.note(*field);
    read_solutions(members);
    pull_evidence(members, io);

    // For a diagonal prior, the prior's own rows give its cotangent, without a pass over the data.
    const Basis<V>& T = parts_[0].start.T;
    Mask<V> pinned{};
    for (Index j = 0; j < d_; j++) pinned |= T.scale[j] == 0;
    through_data_ = (T.full || any(pinned)) && (out.mean || out.root || (out.scale && !T.full));
    noise_from_data_ = out.sigma && large_prior_misfit();
    const bool careful = (through_data_ || a_.wants_rows || noise_from_data_) && loses_digits();
    const bool corrects = through_data_ || careful;
    sums_.clear(corrects);
    block_.exact = careful;
    for (auto& part : parts_) part.corrected = false;
    for (auto& part : parts_) part.general = bool(a_.given.factor);
    if (corrects) correct_residuals(members);
    if (careful) correct_psi(members);
    if (through_data_ || a_.wants_rows) pull_data(members, io);

    scale_bar_.clear();
    mean_bar_.clear();
    if (out.mean || out.scale || out.root || out.sigma || out.factor) {
      for (Index factor = 0; factor < a_.factors; factor++) pull_prior(members, io, factor);
      write_prior(io);
    }
    write_summaries(members, io);
  }

 private:
  // Sums over the rows of data, for a prior whose cotangent needs them.
  struct Sums {
    Matrix<V> basis_bar, mean_bar;  // Σ x a' / sigma and -Σ x e_bar' / sigma
    std::optional<OuterProducts<V>> products;
    Index d, k, depth;

    Sums(const FitPullbackArguments& a, const RowBlock<V>& block)
        : d(a.data.d), k(a.data.k), depth(block.stored.rows) {}
    void clear(bool needed) {
      if (needed && !products) {
        products.emplace(std::max(d, 2 * k), depth);
        basis_bar = Matrix<V>(d, d);
        mean_bar = Matrix<V>(d, k + kWidth);
      }
      basis_bar.clear();
      mean_bar.clear();
    }
  };

  void read_solutions(const Members<V>& members) {
    for (Index factor = 0; factor < a_.factors; factor++) {
      FitPart<V>& part = parts_[factor];
      part.start.read(members, factor, true);
      packed_.read(members, a_.saved.factor, factor, part.R.R);
      members.read(a_.saved.rss, factor * k_, k_, part.rss.data());
    }
    for (auto [field, target] : {std::pair(&a_.saved.u, &FitPart<V>::u),
                                 std::pair(&a_.given.mean, &FitPart<V>::mean_bar)}) {
      if (!*field) continue;
      members.read(*field, 0, d_, a_.data.k, columns_);
      for (Index factor = 0; factor < a_.factors; factor++)
        for (Index i = 0; i < d_; i++)
          std::copy_n(columns_[i] + factor * k_, k_, (parts_[factor].*target)[i]);
    }
    stand_in(members);
    for (FitPart<V>& part : parts_) {
      part.R.prepare();
      fill<V>(d_, k_, part.w, [&](Index i, Index c) { return load(part.start.mean[i] + c); });
      part.start.T.add_applied(part.u, k_, part.w);
      if (!part.moves_mean) continue;
      part.start.T.adjoint(part.mean_bar, k_, part.v);
      part.R.transposed(part.v, k_);
      transpose<V>(d_, k_, part.v, part.v_rows);
    }
  }

  // See `conditioning._without_failures`.
  void stand_in(const Members<V>& members) {
    members.read(a_.saved.statuses, 0, a_.data.k, statuses_.data());
    const V best = best_status(statuses_.data(), a_.data.k), one = splat<V>(1);
    block_.failed = nullptr;
    for (Index output = 0; output < a_.data.k; output++) {
      const Mask<V> failed = failed_alone(statuses_[output], best);
      failed_[output] = failed ? one : V{};
      if (!any(failed)) continue;
      block_.failed = failed_.data();
      FitPart<V>& part = parts_[output / k_];
      Start<V>& start = part.start;
      const Index c = output % k_;
      start.forget();
      part.rss[c] = failed ? one : part.rss[c];
      for (Matrix<V>* values : {&part.u, &start.mean})
        for (Index i = 0; i < d_; i++) (*values)[i][c] = failed ? V{} : (*values)[i][c];
      if (a_.factors == 1) continue;
      part.R.stand_in(failed);
      start.sigma = failed ? one : start.sigma;
      start.precision = failed ? one : start.precision;
      start.log_sigma = failed ? V{} : start.log_sigma;
      for (Index i = 0; i < start.P.rows; i++)
        for (Index j = i; j < d_; j++) start.P[i][j] = failed ? splat<V>(i == j) : start.P[i][j];
    }
  }

  V residual(const Members<V>& members, const SummaryFields& summary, Index output) const {
    return failed_[output] != 0 ? V{} : members.read(summary.residual, output);
  }

  // The number of rows that exist, the earlier ones included.
  V count_rows(const Members<V>& members) {
    V n = parts_[0].start.count;
    const RowFields& rows = a_.data.rows;
    for (const SummaryFields& summary : a_.data.summaries) n += members.read(summary.count);
    if (!rows.weights && !rows.mask) return rows.X ? n + double(a_.data.total_rows()) : n;
    for (Index first = 0; first < a_.data.total_rows(); first += block_.stored.rows) {
      const Index count = std::min(block_.stored.rows, a_.data.total_rows() - first);
      if (rows.weights) members.read(rows.weights, first, count, block_.weights.data());
      if (rows.mask) members.read(rows.mask, first, count, block_.roots.data());
      for (Index i = 0; i < count; i++) {
        const V weight = rows.weights ? block_.weights[i] : splat<V>(1),
                mask = rows.mask ? block_.roots[i] : splat<V>(1);
        n += weight != 0 ? mask : V{};
      }
    }
    return n;
  }

  // From the cotangents of the evidence and the totals, to those of rss, R, the count and the
  // noise.
  void pull_evidence(const Members<V>& members, const Cotangents<V>& io) {
    const PosteriorFields &given = a_.given, &out = a_.start_bar;
    const bool student = bool(a_.start.noise_dof);
    const V n = student || out.sigma ? count_rows(members) : V{},
            free = n - parts_[0].start.T.flat_count;
    V dof_bar = io.read(given.noise_dof);
    count_bar_ = io.read(given.count);
    log_weight_bar_ = V{};
    for (Index factor = 0; factor < a_.factors; factor++) {
      FitPart<V>& part = parts_[factor];
      V total{};
      for (Index c = 0, output = factor * k_; c < k_; c++, output++) {
        V bar = io.read(given.log_evidence, a_.constants.with_state ? output : 0),
          ratio = splat<V>(1);
        const Mask<V> live = bar != 0;
        bar = live ? bar * nan_unless<V>(statuses_[output] < kImproper) : V{};
        total += bar;
        V by_n = splat<V>(-kLogTwoPi / 2), by_dof{};
        if (student) {
          ratio =
              live ? noise_ratio(part.rss[c] + io.read(a_.start.rss, output), free, part.start.dof)
                   : ratio;
          if (out.noise_dof || out.count || a_.constants.summarized)
            std::tie(by_n, by_dof) = density_slopes(ratio, free, part.start.dof);
        }
        count_bar_ += bar * (by_n - part.start.log_sigma);
        dof_bar += bar * by_dof;
        part.rss_bar[c] = io.read(given.rss, output) - bar / (2 * ratio);
        const V offset_bar = io.read(given.offset, output) + bar;
        log_weight_bar_ += offset_bar / 2;
        io.write(out.rss, part.rss_bar[c], output);
        io.write(out.offset, offset_bar, output);
        io.write(out.magnitude, V{}, output);
        io.write(out.log_evidence, V{}, output);
      }
      part.psi_scale = -total;
      sigma_bar_[factor] = io.read(given.sigma, factor) - total * n / part.start.sigma;
      if (!part.R_bar.rows) continue;
      packed_.read_cotangent(members, given.factor, factor, part.R_bar);
      if (!square_.rows) square_ = Matrix<V>(d_, d_);
      transpose<V>(d_, d_, part.R.R, square_);
      part.psi.clear();
      add_plain_product<V>(d_, d_, d_, part.R_bar, square_, part.psi);
      for_blocks(d_, d_, [&](Index i, Index j) {
        if (j < i) part.psi[i][j] = part.psi[j][i];
      });
    }
    io.write(out.count, count_bar_);
    io.write(out.noise_dof, dof_bar);
  }

  void for_blocks_of(Index first, Index last, const RowBlock<V>& block, auto f) const {
    for (; first < last; first += block.stored.rows) {
      stop_if_interrupted();
      f(first, std::min(block.stored.rows, last - first));
    }
  }

  // Whether rss is so large, and so much of it is the prior's, that the rest is lost in it.
  bool large_prior_misfit() const {
    Mask<V> large{};
    for (const FitPart<V>& part : parts_)
      for (Index c = 0; c < k_; c++) {
        V misfit{};
        for (Index j = 0; j < d_; j++) misfit += part.start.ridge(j) * part.u[j][c] * part.u[j][c];
        large |= (part.rss[c] > 1e4) & (misfit > 0.99 * part.rss[c]);
      }
    return !a_.constants.update && any(large);
  }

  // Whether rounding can take all but four digits of a row's residual, or of its q. With few rows
  // and a small noise, the relative errors of both grow as the square of the condition number.
  bool loses_digits() const {
    const double limit = through_data_ ? 1e8 : 1e12;  // the sums over the data cancel further
    Mask<V> loses{};
    for (const FitPart<V>& part : parts_) {
      norms_.clear();
      add_squares<V>(d_, 0, d_, part.R.R, norms_.data());
      for (Index j = 0; j < d_; j++)
        loses |= norms_[j] * part.R.reciprocal(j) * part.R.reciprocal(j) > limit;
      for (Index c = 0; c < k_; c++) {
        V magnitude{};
        for (Index j = 0; j < d_; j++) {
          const V size = part.start.T.full ? part.u[j][c] : part.w[j][c] / part.start.T.diagonal[j];
          magnitude += norms_[j] * larger(size * size, V{});
        }
        loses |= magnitude > limit * part.rss[c];
      }
    }
    return any(loses);
  }

  // Rounding leaves Σ q q' = U'U slightly off I. Replace Ψ by Ψ (U'U)⁻¹, as the definition does,
  // and make the residuals' corrections exact. `psi` holds the transpose.
  void correct_psi(const Members<V>& members) {
    RowBlock<V>& b = block_;
    Matrix<V> U(d_, d_);
    Vector<V> reciprocals(d_);
    for (Index factor = 0; factor < a_.factors; factor++) {
      FitPart<V>& part = parts_[factor];
      U.clear();
      for_rows(members, factor, [&](Index count) {
        part.R.transposed(b.q, count);
        sums_.products->add(d_, d_, count, b.q, b.q, U);
      });
      if (!part.psi.rows) part.psi = Matrix<V>(d_, d_);
      if (!std::exchange(part.general, true)) part.psi.clear();
      for (Index j = 0; j < d_; j++) {
        U[j][j] += part.R.R[j][j] == 0 ? splat<V>(1) : V{};
        part.psi[j][j] += part.psi_scale;
      }
      cholesky(U, d_, d_, reciprocals.data());
      solve_transposed<V>(U, reciprocals.data(), d_, part.psi, d_);
      solve<V>(U, reciprocals.data(), d_, part.psi, d_);
      for (Index j = 0; j < d_; j++) part.psi[j][j] -= part.psi_scale;
      // e_bar is made from the rounded q, so only their own U'U can mend it: v becomes (U'U)⁻¹v.
      for (Index i = 0; i < d_; i++) std::copy_n(part.v[i], k_, part.corrections[i] + k_);
      solve_transposed<V>(U, reciprocals.data(), d_, part.corrections, 2 * k_);
      solve<V>(U, reciprocals.data(), d_, part.corrections, 2 * k_);
      for (Index i = 0; i < d_; i++)
        for (Index c = 0; c < k_; c++)
          part.corrections[i][k_ + c] = part.v[i][c] - part.corrections[i][k_ + c];
    }
  }

  // Call f(count) for each block of a part's whitened rows.
  void for_rows(const Members<V>& members, Index factor, auto f, bool with_prior = true) {
    RowBlock<V>& b = block_;
    const FitPart<V>& part = parts_[factor];
    for (const auto& source : a_.sources)
      for_blocks_of(0, source.rows.X.shape[0], b, [&](Index first, Index count) {
        b.read(members, source.rows, first, count);
        part.whiten(b, count, factor * k_);
        f(count);
      });
    for_blocks_of(0, with_prior ? d_ : 0, b, [&](Index first, Index count) {
      part.prior_rows(b, first, count);
      f(count);
    });
  }

  // Measure Σ q e and Σ q q'v - v over all rows. Both would be 0 without rounding, and the data's
  // huge products with them would swamp the prior's cotangent.
  void correct_residuals(const Members<V>& members) {
    RowBlock<V>& b = block_;
    Matrix<V> both(2 * k_, b.stored.rows), direction(d_, k_);
    for (Index factor = 0; factor < a_.factors; factor++) {
      FitPart<V>& part = parts_[factor];
      fill<V>(d_, k_, direction, [&](Index i, Index c) { return load(part.v[i] + c); });
      part.R.plain(direction, k_);
      part.corrections.clear();
      for_rows(members, factor, [&](Index count) {
        fill<V>(2 * k_, count, both,
                [&](Index i, Index c) { return i < k_ ? load(b.e[i] + c) : Vec{}; });
        add_product<V>(k_, count, d_, direction, b.q, {both, k_});
        sums_.products->add(d_, 2 * k_, count, b.q, both, part.corrections);
      });
      part.R.transposed(part.corrections, 2 * k_);
      part.corrected = true;
      for (Index i = 0; i < d_; i++)
        for (Index c = 0; c < k_; c++) part.corrections[i][k_ + c] -= part.v[i][c];
    }
  }

  void pull_data(const Members<V>& members, const Cotangents<V>& io) {
    for (const auto& source : a_.sources) {
      // Unless the prior needs sums over the rows, a task costs nothing of its own.
      const Index n = source.rows.X.shape[0];
      const Index free = std::clamp<Index>(n * (d_ + 8.0) * (d_ + 8) / 2e6, 1,
                                           ceil_div(n + 1, block_.stored.rows));
      const Index tasks = kLanes<V> > 1 ? 1 : through_data_ ? stretches(n, d_) : free;
      if (tasks == 1) {
        pull_range(members, io, source, 0, n, block_, sums_);
        continue;
      }
      std::vector<Sums> sums;
      while (Index(sums.size()) < tasks) sums.emplace_back(a_, block_);
      a_.threads->run(tasks, kInf, [&] {
        return [&, block = RowBlock<V>(d_, a_.data.k, block_.stored.rows)](Index i) mutable {
          sums[i].clear(through_data_);
          block.exact = block_.exact;
          block.failed = block_.failed;
          const Index length = block.stored.rows, blocks = ceil_div(n, length);
          pull_range(members, io, source, blocks * i / tasks * length,
                     std::min(n, blocks * (i + 1) / tasks * length), block, sums[i]);
        };
      });
      for (const Sums& stretch : sums)
        for (auto target : {&Sums::basis_bar, &Sums::mean_bar})
          fill<V>((stretch.*target).rows, (stretch.*target).columns, sums_.*target,
                  [&](Index i, Index c) {
                    return load((sums_.*target)[i] + c) + load((stretch.*target)[i] + c);
                  });
    }
  }

  void pull_range(const Members<V>& members, const Cotangents<V>& io,
                  const FitPullbackArguments::Source& source, Index begin, Index end,
                  RowBlock<V>& b, Sums& sums) const {
    const RowFields &rows = source.rows, &bar = source.bar;
    for_blocks_of(begin, end, b, [&](Index first, Index count) {
      b.read(members, rows, first, count);
      b.sensitivity.clear();
      Mask<V> singular{};
      for (Index factor = 0; factor < a_.factors; factor++) {
        const FitPart<V>& part = parts_[factor];
        const V inverse = part.start.sigma * part.start.precision;
        part.whiten(b, count, factor * k_);
        part.pull_rows(b, count);
        singular |= part.R.singular;
        for (Index i = 0; i < k_; i++) scale_row(b.e_bar[i], 0, count, inverse);
        for (Index i = 0; i < d_; i++) scale_row(b.a[i], 0, count, inverse);
        fill<V>(k_, count, {b.Y_bar, factor * k_},
                [&](Index i, Index c) { return load(b.e_bar[i] + c); });
        if (through_data_) sums.products->add(d_, d_, count, b.X, b.a, sums.basis_bar);
        if (!bar.X) continue;
        if (factor == 0) b.X_bar.clear();
        part.start.T.add_applied(b.a, count, b.X_bar);
        part.subtract_fitted(part.w, b, count, b.X_bar);
      }
      if (through_data_) sums.products->add(d_, a_.data.k, count, b.X, b.Y_bar, sums.mean_bar, -1);
      for (Index i = 0; i < d_ && any(singular); i++)
        scale_row(b.X_bar[i], 0, count, nan_unless<V>(!singular));
      for (auto [field, values] : {std::pair(&bar.X, &b.X_bar), std::pair(&bar.y, &b.Y_bar)}) {
        if (!*field) continue;
        if (rows.weights || rows.mask) b.weigh(*values, count);
        transpose<V>(values->rows, count, *values, b.stored);
        io.write(*field, first * values->rows, count, values->rows, b.stored);
      }
      if (!bar.weights) return;
      Mask<V> zeros{};
      for (Index i = 0; i < count; i++) {
        const V weight = b.weights[i];
        b.weights_bar[i] = weight != 0 ? (b.sensitivity[i] / 2 + log_weight_bar_) / weight : V{};
        zeros |= weight == 0;
      }
      if (any(zeros)) pull_dormant(members, rows, first, count, b);
      io.write(bar.weights, first, count, 1, {b.weights_bar.data(), 1});
    });
  }

  // The one-sided derivative in each weight that is 0: see `derivatives._awakened`.
  void pull_dormant(const Members<V>& members, const RowFields& rows, Index first, Index count,
                    RowBlock<V>& b) const {
    b.read(members, rows, first, count, true);
    b.sensitivity.clear();
    Mask<V> singular{};
    for (Index factor = 0; factor < a_.factors; factor++) {
      parts_[factor].whiten(b, count, factor * k_);
      parts_[factor].pull_rows(b, count);
      singular |= parts_[factor].R.singular;
    }
    for (Index i = 0; i < count; i++) {
      Mask<V> dormant = b.weights[i] != 0;
      for (const Matrix<V>* values : {&b.X, &b.Y})
        for (Index j = 0; j < values->rows; j++) dormant &= abs((*values)[j][i]) < kLargestDormant;
      b.weights_bar[i] =
          dormant ? b.sensitivity[i] / 2 * nan_unless<V>(!singular) : b.weights_bar[i];
    }
  }

  // Scaling all rows by a constant only scales R and rss, and so does stretching a column of T. So
  // what the data give the noise and a diagonal prior is that, less what the prior's rows give.
  void pull_prior(const Members<V>& members, const Cotangents<V>& io, Index factor) {
    const FitPart<V>& part = parts_[factor];
    RowBlock<V>& b = block_;
    V data_share{};
    for (Index c = 0; c < k_; c++) data_share += 2 * part.rss_bar[c] * part.rss[c];
    for (Index j = 0; j < d_; j++) {
      const V from_pivot = part.R.R[j][j] == 0 ? V{} : part.psi_scale;
      data_share += from_pivot;
      scale_bar_[j] += from_pivot;
      for (Index i = j; i < d_ && part.R_bar.rows; i++)
        data_share += part.R.R[j][i] * part.R_bar[j][i];
      // A fit's result keeps its scales still: see `conditioning._with_still_scales`.
      for (Index c = 0; c < k_ && !a_.constants.update; c++)
        scale_bar_[j] -= io.read(a_.given.offset, factor * k_ + c);
      for (Index i = 0; i <= j && part.R_bar.rows && a_.constants.update; i++)
        scale_bar_[j] += part.R.R[i][j] * part.R_bar[i][j];
    }
    for_blocks_of(0, d_, b, [&](Index first, Index count) {
      b.sensitivity.clear();
      part.prior_rows(b, first, count);
      part.pull_rows(b, count);
      part.subtract_fitted(part.u, b, count, b.a);
      for (Index i = 0; i < count; i++) {
        data_share -= b.sensitivity[i];
        for (Index j = first + i; j < (part.start.P.rows ? d_ : first + i + 1); j++) {
          scale_bar_[j] -= b.X[j][i] * b.a[j][i];
          for (Index c = 0; c < k_; c++) mean_bar_[j][factor * k_ + c] += b.X[j][i] * b.e_bar[c][i];
        }
      }
      if (P_bar_.rows) transpose<V>(d_, count, b.a, {P_bar_, first});
    });
    if (noise_from_data_) {
      data_share = V{};
      for (const SummaryFields& summary : a_.data.summaries)
        for (Index c = 0; c < k_; c++) {
          const V root = residual(members, summary, factor * k_ + c);
          data_share += 2 * part.rss_bar[c] * root * root * part.start.precision;
        }
      auto add = [&](Index count) {
        b.sensitivity.clear();
        part.pull_rows(b, count);
        for (Index i = 0; i < count; i++) data_share += b.sensitivity[i];
      };
      for_rows(members, factor, add, false);
    }
    sigma_bar_[factor] -= data_share / part.start.sigma;
    if (P_bar_.rows) {
      io.screen(d_, d_, P_bar_);
      packed_.write_cotangent(members, a_.start_bar.factor, factor, P_bar_);
    }
  }

  void write_prior(const Cotangents<V>& io) {
    const PosteriorFields &given = a_.given, &out = a_.start_bar;
    const Basis<V>& T = parts_[0].start.T;
    for (Index j = 0; j < d_; j++) {
      const Mask<V> diagonal = T.full ? Mask<V>{} : T.scale[j] != 0;
      const V inverse = 1 / T.diagonal[j];
      for (Index factor = 0; factor < a_.factors; factor++) {
        const FitPart<V>& part = parts_[factor];
        for (Index c = 0; c < k_; c++) {
          V& bar = mean_bar_[j][factor * k_ + c];
          bar *= inverse;
          if (!through_data_) continue;
          bar = diagonal ? bar : part.mean_bar[j][c] + sums_.mean_bar[j][factor * k_ + c];
          for (Index i = 0; i < d_; i++) sums_.basis_bar[j][i] += bar * part.u[i][c];
        }
      }
      const V otherwise = through_data_ && !T.full ? sums_.basis_bar[j][j] : V{};
      scale_bar_[j] = T.flat(j) ? V{} : diagonal ? scale_bar_[j] * inverse : otherwise;
    }
    for (Index j = 0; j < given.scale.size; j++) {
      const V direct = io.read(given.scale, j);
      scale_bar_[j] += a_.constants.update || T.full ? direct : T.scale[j] == 0 ? direct : V{};
    }
    io.write_broadcast(out.scale, d_, scale_bar_.data());
    if (out.root) {
      io.add_given(given.root, d_, d_, sums_.basis_bar);
      io.write(out.root, 0, d_, d_, sums_.basis_bar);
    }
    io.write(out.sigma, 0, a_.factors, 1, {sigma_bar_.data(), 1});
    if (a_.start.mean.shape.size() == 2) return io.write(out.mean, 0, d_, a_.data.k, mean_bar_);
    for (Index j = 0; j < d_; j++)
      scale_bar_[j] = std::accumulate(mean_bar_[j], mean_bar_[j] + a_.data.k, V{});
    io.write_broadcast(out.mean, d_, scale_bar_.data());
  }

  // The cotangents of what summaries hold beside their rows.
  void write_summaries(const Members<V>& members, const Cotangents<V>& io) {
    if (a_.summaries_bar.empty()) return;
    for (Index factor = 0; factor < a_.factors; factor++) {
      FitPart<V>& part = parts_[factor];
      for (Index i = 0; i < d_; i++)
        for (Index c = 0; c < k_; c++) part.w[i][c] *= -2 * part.rss_bar[c];
      if (part.moves_mean) {
        part.R.plain(part.v, k_);
        part.start.T.add_applied(part.v, k_, part.w);
      }
      for (Index i = 0; i < d_; i++)
        for (Index c = 0; c < k_; c++)
          columns_[i][factor * k_ + c] = part.w[i][c] * part.start.precision;
    }
    for (size_t s = 0; s < a_.summaries_bar.size(); s++) {
      const SummaryFields& out = a_.summaries_bar[s];
      for (Index c = 0; c < a_.data.k; c++) {
        const V bar = parts_[c / k_].rss_bar[c % k_] * parts_[c / k_].start.precision;
        io.write(out.rss, bar, c);
        io.write(out.residual, 2 * bar * residual(members, a_.data.summaries[s], c), c);
      }
      io.write(out.cross, 0, d_, a_.data.k, columns_);
      io.write(out.count, count_bar_);
      io.write(out.log_weight, log_weight_bar_);
      io.write(out.error, V{});
    }
  }

  const FitPullbackArguments& a_;
  const Index d_, k_;
  std::vector<FitPart<V>> parts_;
  Packed<V> packed_;
  RowBlock<V> block_;
  Sums sums_;
  Matrix<V> columns_, mean_bar_, P_bar_, square_;
  mutable Vector<V> norms_;
  Vector<V> scale_bar_, sigma_bar_, statuses_, failed_;
  V count_bar_{}, log_weight_bar_{};
  bool through_data_ = false, noise_from_data_ = false;
};

void condition_pullback(const Call& call) {
  const FitPullbackArguments a(call);
  const double d = a.data.d, n = a.data.total_rows();
  const bool lanes =
      !a.wants_rows || (d <= 2 * kWidth && (n <= 256 || call.members >= 8 * kWidth)) || n <= 16;
  for_members<FitPullback>(call, a, d,
                           200 + (a.wants_rows ? n + d : d) * (10 + d * (d + 24) / kWidth), lanes);
}

}  // namespace jaxblr::INSTRUCTION_SET
