// The derivatives of the evidence: `_learning/terms/scores.py`, which explains them.
#pragma once

#include "learning/terms/model.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// `_Scores` for a block of levels, in the model that `spread` rescales.
class LevelScores {
 public:
  Matrix<Vec> within, E, B;  // B is t t' + E E', or without REML t t'
  Vector<Vec> t;

  LevelScores(const Model& model, const Fit& fit, const Dense& spread, const Dense& root)
      : within(root.rows, root.rows),
        E(root.rows, model.m),
        B(root.rows, root.rows),
        t(root.rows),
        model_(model),
        fit_(fit),
        spread_(spread),
        root_(upper_root(root)),
        U_(transposed(fit.rest_root())),
        levels_(model),
        strip_(root.rows, root.rows + model.m + 1),
        through_(root.rows, root.rows),
        row_(root.rows + model.m + 1) {}

  void operator()(Index block) {
    with_effects(within.rows, [&](auto q) { compute(q, model_.strip(block)); });
  }

 private:
  void compute(auto q, View<Vec> given) {
    const Index m = model_.m, width = q + m + 1;
    const View<Vec> strip(strip_), through(through_), C(levels_.coupling);
    Vec* row = row_.data();
    for (Index i = 0; i < q; i++) {
      for (Index c = 0; c < width; c++)
        row[c] = sum_over(q, [&](Index k) { return spread_[k][i] * given[k][c]; });
      for (Index j = 0; j < q; j++)
        strip[i][j] = sum_over(q, [&](Index k) { return row[k] * spread_[k][j]; });
      std::copy(row + q, row + width, strip[i] + q);
    }
    levels_(strip, root_);
    for (Index i = 0; i < q; i++)
      for (Index j = 0; j < q; j++) through[j][i] = dot(q, levels_.whitening[i], strip[j]);
    for (Index i = 0; i < q; i++) {
      for (Index c = 0; c <= m; c++)
        row[c] = strip[i][q + c] - sum_over(q, [&](Index k) { return through[i][k] * C[k][c]; });
      for (Index a = 0; a < m; a++) E[i][a] = dot(a + 1, row, U_[a]);
      t[i] = dot(m + 1, row, fit_.residual.data()) * precision_;
      for (Index j = 0; j <= i; j++) {
        within[i][j] = within[j][i] = strip[i][j] - dot(q, through[i], through[j]);
        B[i][j] = B[j][i] = t[i] * t[j] + (model_.structure.reml ? dot(m, E[i], E[j]) : Vec{});
      }
    }
  }

  const Model& model_;
  const Fit& fit_;
  const Dense &spread_, root_;
  const Dense U_;  // the transpose of the rest's root
  const double precision_ = 1 / sqrt(fit_.noise);
  Levels levels_;
  Matrix<Vec> strip_, through_;
  Vector<Vec> row_;
};

// The evidence as a function of x, in the model that `spread` rescales. Sums over levels are taken
// for a change of the covariance by F = e_i e_j' + e_j e_i', for each entry (i, j), and the chain
// rule then gives those for x.
class Derivatives {
 public:
  Derivatives(const Model& model, const Dense& spread, double least_root)
      : model_(model),
        structure_(model.structure),
        entries_(structure_.entries),
        p_(structure_.parameters()),
        spread_(spread),
        least_root_(least_root) {}

  // `spread` times `em_step`.
  Dense refined() const {
    Dense second = structure_.root(sums(identity(structure_.size), false).slope.data());
    for (Index i = 0; i < second.rows; i++) {
      scale_row(second[i], 0, second.rows, 1 / model_.counts[i]);
      second[i][i] += 1.01;
    }
    return spread_ * transposed(cholesky_factor(std::move(second)));
  }

  // The evidence and its gradient alone, for a model with a leading term.
  double operator()(const double* x, double* gradient) const {
    const Sums total = sums(structure_.root(x), false);
    const Dense pull = structure_.root(x) * structure_.root(total.slope.data());
    for (Index e = 0; e < p_; e++) {
      const auto [i, j] = entries_[e];
      gradient[e] = share(e) * (pull[i][j] + pull[j][i]);
    }
    return total.log_evidence;
  }

  // It returns the evidence.
  double operator()(const double* x, double* gradient, Dense& hessian) const {
    Sums total = sums(structure_.root(x), true);
    const double prior_dof = model_.noise ? model_.noise_dof : 0;
    const double weight = 1 / (prior_dof + model_.residual_dof(structure_.reml));
    for (Index e = 0; e < p_; e++)
      add_row(p_, weight * total.explained[e], total.explained.data(), total.pairs[e]);

    const Dense J = changes(x);
    for (Index e = 0; e < p_; e++) gradient[e] = inner(p_, J[e], total.slope.data());
    hessian = 0.5 * (J * total.pairs * transposed(J));
    for_traces<double>(structure_.root(total.slope.data()), identity(structure_.size),
                       [&](Index e, Index f, double trace) {
                         hessian[f][e] = hessian[e][f] += trace * share(e) * share(f);
                       });
    return total.log_evidence;
  }

 private:
  // For each F: half of t'F t - tr F S, then t'F t, and the second order for each pair.
  struct Sums {
    double log_evidence;
    Vector<double> slope, explained;
    Dense pairs;
  };

  Sums sums(Dense root, bool second_order) const {
    for (Index i = 0; i < root.rows; i++) root[i][i] += root[i][i] == 0 ? least_root_ : 0;
    const Fit fit(model_, spread_ * root, structure_.reml);
    Sums total{fit.log_evidence, Vector<double>(p_), Vector<double>(p_),
               Dense(second_order ? p_ : 0, p_)};
    if (structure_.leading)
      add_leading(fit, root, second_order, total);
    else if (second_order)
      add_rest(fit, root, total);
    else
      add_rest_slope(fit, total);
    return total;
  }

  void add_leading(const Fit& fit, const Dense& root, bool second_order, Sums& total) const {
    const Index m = model_.m;
    const bool reml = structure_.reml;
    // An entry's row holds its two first-order sums, its traces with the entries before it, and how
    // the rest's mean and its precision move.
    enum { kSlope, kExplained, kTraces };
    const Index moves = kTraces + p_, count = m + reml * m * (m + 1) / 2;
    const Index width = second_order ? moves + count : Index(kTraces);
    auto add = [&](Index first, Index last, View<Vec> sums) {
      LevelScores s(model_, fit, spread_, root);
      for (Index block = first; block < last; block++) {
        s(block);
        for (Index e = 0; e < p_; e++) {
          const auto [i, j] = entries_[e];
          const Vec *a = s.E[i], *b = s.E[j], ti = s.t[i], tj = s.t[j];
          sums[e][kSlope] += s.B[i][j] - s.within[i][j];
          sums[e][kExplained] += 2 * ti * tj;
          if (!second_order) continue;
          Vec* to = sums[e] + moves;
          for (Index k = 0; k < m; k++) *to++ += a[k] * tj + b[k] * ti;
          for (Index k = 0; k < m && reml; k++) {
            const Vec ak = a[k], bk = b[k];
            for (Index l = 0; l <= k; l++) *to++ += ak * b[l] + bk * a[l];
          }
        }
        if (!second_order) continue;
        for (Index i = 0; i < root.rows; i++)
          for (Index j = 0; j < root.rows; j++) s.B[i][j] = s.within[i][j] - 2 * s.B[i][j];
        for_traces<Vec>(s.within, s.B,
                        [&](Index e, Index f, Vec trace) { sums[e][kTraces + f] += trace; });
      }
    };
    const Dense sums = model_.ranges.total(p_, width, 3 * (model_.level_work() + p_ * width), add);
    for (Index e = 0; e < p_; e++) {
      total.slope[e] = sums[e][kSlope];
      total.explained[e] = sums[e][kExplained];
    }
    if (!second_order) return;

    // Only the precision's diagonal counts once.
    std::vector<double> weights(count, 2);
    for (Index k = 0, end = m; k < m && reml; k++) weights[(end += k + 1) - 1] = 1;
    total.pairs =
        tabulate(p_, count, [&](Index e, Index k) { return sums[e][moves + k] * weights[k]; }) *
        tabulate(count, p_, [&](Index k, Index e) { return sums[e][moves + k]; });
    for (Index e = 0; e < p_; e++)
      for (Index f = 0; f <= e; f++) total.pairs[f][e] = total.pairs[e][f] += sums[e][kTraces + f];
  }

  // At the identity, the diagonal of S is 1 less that of the covariance. EM needs no more digits.
  void add_rest_slope(const Fit& fit, Sums& total) const {
    const Dense inverse = inverted(fit.R, model_.m);
    for (Index i = 0; i < model_.m; i++)
      total.slope[model_.effect[i]] +=
          fit.u[i] * fit.u[i] / fit.noise + inner(model_.m, inverse[i], inverse[i]) - 1;
  }

  // Each effect is one entry, whose F is twice its own diagonal.
  void add_rest(const Fit& fit, const Dense& root, Sums& total) const {
    const Index m = model_.m;
    const std::vector<Index>& effect = model_.effect;
    Dense S = tabulate(m, m, [&](Index i, Index j) {
      return fit.basis[i] * model_.gram[i][j] * spread_[effect[j]][effect[j]];
    });
    S = solved(fit.R, solved_transposed(fit.R, std::move(S)));
    Vector<double> t(m);
    for (Index i = 0; i < m; i++) {
      const double inverse = 1 / root[effect[i]][effect[i]];
      scale_row(S[i], 0, m, inverse);
      t[i] = fit.u[i] * inverse / sqrt(fit.noise);
      total.slope[effect[i]] += t[i] * t[i] - S[i][i];
      total.explained[effect[i]] += 2 * t[i] * t[i];
    }
    for_blocks(m, m, [&](Index i, Index j) {
      total.pairs[effect[i]][effect[j]] +=
          4 * (S[i][j] * S[j][i] - t[i] * (S[i][j] + S[j][i]) * t[j]);
    });
  }

  // Call use(e, f, tr(F_e A F_f B)) for the entries f ≤ e. A and B are symmetric.
  template <class V>
  void for_traces(View<V> A, View<V> B, auto use) const {
    const auto* entries = entries_.data();
    for (Index e = 0; e < p_; e++) {
      const auto [i, j] = entries[e];
      const V *Ai = A[i], *Aj = A[j], *Bi = B[i], *Bj = B[j];
      for (Index f = 0; f <= e; f++) {
        const auto [k, l] = entries[f];
        use(e, f, Aj[k] * Bi[l] + Aj[l] * Bi[k] + Ai[k] * Bj[l] + Ai[l] * Bj[k]);
      }
    }
  }

  // The multiple of F that has a 1 at an entry.
  double share(Index e) const { return entries_[e].first == entries_[e].second ? 0.5 : 1; }

  // Row e holds the change of the covariance X X with x[e], as multiples of each F.
  Dense changes(const double* x) const {
    const Dense X = structure_.root(x);
    return tabulate(p_, p_, [&](Index e, Index f) {
      const auto [i, j] = entries_[e];
      const auto [k, l] = entries_[f];
      const double change =
          (k == i) * X[j][l] + (k == j) * X[i][l] + (l == i) * X[j][k] + (l == j) * X[i][k];
      return change * share(e) * share(f);
    });
  }

  const Model& model_;
  const Structure& structure_;
  const std::vector<std::pair<Index, Index>>& entries_;
  const Index p_;
  const Dense& spread_;
  const double least_root_;
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
