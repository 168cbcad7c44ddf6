// The derivatives of the summed evidence: `_slope`, `derivatives` and `refined` of `mixed.py`.
#pragma once

#include "learning/population.h"

namespace jaxblr::INSTRUCTION_SET::pooling {

// `mixed._slope` for a block of groups. The rows of `along` are the directions of the spread.
class Scores {
 public:
  Widened widened;
  Matrix<Vec> Z, S, SV, B;  // Z is the directions times the first D rows of the widened Gram matrix
  Vector<Vec> t;

  Scores(const Model& model, const Population& at, const Dense& along)
      : widened(model.data, at.directions),
        Z(along.rows, model.data.d + 1),
        S(along.rows, along.rows),
        SV(along.rows, model.data.d),
        B(along.rows, along.rows),
        t(along.rows),
        model_(model),
        at_(at),
        along_(along) {}

  static double work(const Model& model) { return 3 * Widened::work(model.data.d, model.design.q); }

  void operator()(long block) {
    const Design& design = model_.design;
    const long d = model_.data.d;
    widened(block);
    for (long i = 0; i < design.q; i++) {
      for (long c = 0; c <= d; c++) Z[i][c] = dot(d, widened.S[c], along_[i]);
      for (long a = 0; a < d; a++)
        SV[i][a] = sum_over(a + 1, [&](long k) { return Z[i][k] * at_.V[k][a]; });
      t[i] = at_.times_residual(Z[i]) * precision_;
    }
    for (long i = 0; i < design.q; i++)
      for (long j = i; j < design.q; j++) {
        S[i][j] = S[j][i] = dot(d, Z[i], along_[j]);
        B[i][j] = B[j][i] = t[i] * t[j] + (design.reml ? dot(d, SV[i], SV[j]) : Vec{});
      }
  }

  [[gnu::always_inline]] static Vec dot(long n, const Vec* a, const auto* b) {
    return sum_over(n, [&](long k) { return a[k] * b[k]; });
  }

 private:
  const Model& model_;
  const Population& at_;
  const Dense& along_;
  const double precision_ = 1 / sqrt(at_.noise);
};

// The evidence as a function of x, for one spread. Sums over groups are taken for a change of the
// covariance by F = e_i e_j' + e_j e_i', for each entry (i, j), and the chain rule then gives x's.
class Derivatives {
 public:
  Derivatives(const Model& model, const Dense& spread)
      : model_(model),
        data_(model.data),
        entries_(model.design.entries),
        d_(data_.d),
        p_(model.shape_size()),
        spread_(spread),
        along_(transposed(data_.R * spread)) {}

  // `mixed.refined`, at the start x of a model without REML.
  Dense refined(const double* x) const {
    const Population at(model_, spread_, x);
    const long q = model_.design.q;
    const auto slope = over_groups(at, p_, 0, [&](const Scores& s, Vec* sums) {
      for (auto [i, j] : entries_) *sums++ += s.B[i][j] - s.S[i][j];
    });
    Dense second = (1 / data_.count) * model_.shape(slope.data());
    for (long i = 0; i < q; i++) second[i][i] += 1.01;
    return spread_ * transposed(cholesky_factor(std::move(second)));
  }

  // `mixed.derivatives`. It returns the evidence.
  double operator()(const double* x, double* gradient, Dense& hessian) const {
    const Population at(model_, spread_, x);
    const bool reml = model_.design.reml;
    // For each entry: the slope, then how the best noise, the best mean and its precision move.
    const long width = 2 + d_ + reml * d_ * (d_ + 1) / 2, size = p_ * width + p_ * (p_ + 1) / 2;
    const auto totals = over_groups(at, size, 3.0 * size, [&](Scores& s, Vec* sums) {
      for (auto [i, j] : entries_) {
        const Vec *a = s.SV[i], *b = s.SV[j], ti = s.t[i], tj = s.t[j];
        *sums++ += s.B[i][j] - s.S[i][j], *sums++ += 2 * ti * tj;
        for (long k = 0; k < d_; k++) *sums++ += a[k] * tj + b[k] * ti;
        for (long k = 0; k < d_ && reml; k++) {
          const Vec ak = a[k], bk = b[k];
          for (long l = 0; l <= k; l++) *sums++ += ak * b[l] + bk * a[l];
        }
      }
      for (long i = 0; i < s.B.rows; i++)
        for (long j = 0; j < s.B.rows; j++) s.B[i][j] = 2 * s.B[i][j] - s.S[i][j];
      for_traces<Vec>(s.S, s.B, [&](long, long, Vec trace) { *sums++ += trace; });
    });

    std::vector<double> weights{0, data_.noise ? 0 : 1 / model_.residual_dof()}, slope;
    weights.resize(2 + d_, 2);
    for (long k = 0; k < d_ && reml; k++) weights.insert(weights.end(), k, 2), weights.push_back(1);
    for (long e = 0; e < p_; e++) slope.push_back(totals[e * width]);
    Dense twice =
        tabulate(p_, width, [&](long e, long k) { return totals[e * width + k] * weights[k]; }) *
        tabulate(width, p_, [&](long k, long e) { return totals[e * width + k]; });
    const double* traces = &totals[p_ * width];
    for_traces<double>(identity(model_.design.q), identity(model_.design.q),
                       [&](long e, long f, double) { twice[f][e] = twice[e][f] -= *traces++; });

    const Dense J = changes(x);
    chain(J, slope.data(), gradient);
    hessian = 0.5 * (J * twice * transposed(J));
    for_traces<double>(model_.shape(slope.data()), identity(model_.design.q),
                       [&](long e, long f, double trace) {
                         hessian[f][e] = hessian[e][f] += trace * share(e) * share(f);
                       });
    return at.log_evidence;
  }

 private:
  Vector<double> over_groups(const Population& at, long size, double work, auto add) const {
    work += Scores::work(model_);
    return data_.ranges.total(size, work, [&](long first, long last, Vec* sums) {
      Scores scores(model_, at, along_);
      for (long block = first; block < last; block++) scores(block), add(scores, sums);
    });
  }

  // Call use(e, f, tr(F_e A F_f B)) for the entries f ≤ e. A and B are symmetric.
  template <class V>
  void for_traces(View<V> A, View<V> B, auto use) const {
    const auto* entries = entries_.data();
    for (long e = 0; e < p_; e++) {
      const auto [i, j] = entries[e];
      const V *Ai = A[i], *Aj = A[j], *Bi = B[i], *Bj = B[j];
      for (long f = 0; f <= e; f++) {
        const auto [k, l] = entries[f];
        use(e, f, Aj[k] * Bi[l] + Aj[l] * Bi[k] + Ai[k] * Bj[l] + Ai[l] * Bj[k]);
      }
    }
  }

  // The multiple of F that has a 1 at an entry.
  double share(long e) const { return entries_[e].first == entries_[e].second ? 0.5 : 1; }

  // Row e holds the change of the covariance X X with x[e], as multiples of each F.
  Dense changes(const double* x) const {
    const Dense X = model_.shape(x);
    return tabulate(p_, p_, [&](long e, long f) {
      const auto [i, j] = entries_[e];
      const auto [k, l] = entries_[f];
      const double change =
          (k == i) * X[j][l] + (k == j) * X[i][l] + (l == i) * X[j][k] + (l == j) * X[i][k];
      return change * share(e) * share(f);
    });
  }

  void chain(const Dense& J, const double* slope, double* gradient) const {
    for (long e = 0; e < p_; e++)
      gradient[e] = sum_over(p_, [&](long f) { return J[e][f] * slope[f]; });
  }

  const Model& model_;
  const Groups& data_;
  const std::vector<std::pair<long, long>>& entries_;
  const long d_, p_;
  const Dense& spread_;
  const Dense along_;  // the directions of the spread in the frame, as rows
};

}  // namespace jaxblr::INSTRUCTION_SET::pooling
