// The summed evidence of the groups at one point of the search: `mixed.population`.
#pragma once

#include "learning/groups.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET::pooling {

// One population's data and design.
struct Model {
  const Groups& data;
  const Design& design;

  long shape_size() const { return design.entries.size(); }
  double residual_dof() const { return data.rows - data.d * design.reml; }

  // `mixed._shape`.
  Dense shape(const double* x) const {
    Dense X(design.q, design.q);
    for (auto [i, j] : design.entries) X[i][j] = X[j][i] = *x++;
    return X;
  }
};

// [X y]'C⁻¹[X y] for a block of groups, where C is a group's covariance over sigma².
class Widened {
 public:
  Matrix<Vec> S;
  LogSum<Vec> log_det;  // of C, summed over the blocks so far

  // Each row of `directions` is one column of a root of the weights' covariance, in the frame.
  Widened(const Groups& data, const Dense& directions)
      : S(data.d + 1, data.d + 1), data_(data), directions_(directions), a_(data.d + 1) {}

  static double work(long d, long q) { return (q + 1) * (50 + 2.0 * d * d); }

  void operator()(long block) {
    const Vec* gram = data_.gram(block);
    with_size<kUnrolled + 1>(data_.d, [&](auto D) {
      if constexpr (D() > kUnrolled) {
        widen(data_.d, gram, View<Vec>(S), a_.data());
      } else {  // local arrays of a known size stay in registers
        Vec own[D() + 1][D() + 1], a[D() + 1];
        widen(D, gram, own, a);
      }
    });
  }

 private:
  static constexpr int kUnrolled = 4;

  // Add one direction at a time to C, by the Sherman-Morrison formula.
  [[gnu::always_inline]] void widen(auto d, const Vec* gram, auto own, Vec* a) {
    for_upper(d, [&](long i, long j) { own[i][j] = *gram++; });
    for (long r = 0; r < directions_.rows; r++) {
      const double* v = directions_[r];
      Vec pivot = splat<Vec>(1);
      repeat(d, 0, [&](long i) {
        Vec total{};
        repeat(d, 0, [&](long k) {
          if (k < d) total += own[std::min(i, k)][std::max(i, k)] * v[k];
        });
        a[i] = total;
        if (i < d) pivot += total * v[i];
      });
      const Vec reciprocal = 1 / pivot;
      for_upper(d, [&](long i, long j) { own[i][j] -= a[i] * reciprocal * a[j]; });
      log_det.add(pivot > 0 ? pivot : splat<Vec>(kNaN));
    }
    const View<Vec> to(S);
    for_upper(d, [&](long i, long j) { to[i][j] = to[j][i] = own[i][j]; });
  }

  // f(first), ..., f(d), unrolled if d is a compile-time constant.
  [[gnu::always_inline]] static void repeat(auto d, long first, auto f) {
    if constexpr (std::is_integral_v<decltype(d)>) {
      for (long i = first; i <= d; i++) f(i);
    } else {
#pragma GCC unroll 8
      for (long i = 0; i <= decltype(d)::value; i++)
        if (i >= first) f(i);
    }
  }

  [[gnu::always_inline]] static void for_upper(auto d, auto f) {
    repeat(d, 0,
           [&](long i) __attribute__((always_inline)) { repeat(d, i, [&](long j) { f(i, j); }); });
  }

  const Groups& data_;
  const Dense& directions_;
  Vector<Vec> a_;
};

// `mixed.Population`, without the parts that each group has. Those are recomputed where needed,
// which is faster than storing them.
class Population {
 public:
  double log_evidence, noise;
  Dense root, directions;   // `directions` is (R root)'
  Dense top;                // the Cholesky factor of the sum of the groups' widened Gram matrices
  Vector<double> residual;  // (-mean, 1)
  Dense V;                  // V V' is the covariance of the mean over sigma²

  Population(const Model& model, const Dense& spread, const double* x)
      : root(spread * model.shape(x)),
        directions(transposed(model.data.R * root)),
        residual(model.data.d + 1) {
    const Groups& data = model.data;
    const Design& design = model.design;
    const long d = data.d, size = (d + 1) * (d + 1);

    const double work = Widened::work(d, design.q);
    const auto totals = data.ranges.total(size + 1, work, [&](long first, long last, Vec* sums) {
      Widened widened(data, directions);
      for (long block = first; block < last; block++) {
        widened(block);
        for (long i = 0; i <= d; i++) {
          const Vec* row = widened.S[i];
          Vec* to = sums + i * (d + 1);
          for (long j = i; j <= d; j++) to[j] += row[j];
        }
      }
      sums[size] = widened.log_det.value();
    });
    top = cholesky_factor(
        tabulate(d + 1, d + 1, [&](long i, long j) { return totals[i * (d + 1) + j]; }));
    const double rss = top[d][d] * top[d][d];
    const Dense mean = solved(top, tabulate(d, 1, [&](long i, long) { return top[i][d]; }));
    for (long i = 0; i <= d; i++) residual[i] = i < d ? -mean[i][0] : 1;
    V = solved(top, identity(d));
    noise = data.noise.value_or(rss / model.residual_dof());

    log_evidence = gaussian(rss / noise, data.rows);
    log_evidence += jacobian(data, data.total_log_weight, totals[size], data.rows) / 2;
    for (long i = 0; i < d && design.reml; i++)
      log_evidence += kLogTwoPi / 2 + log(V[i][i] * sqrt(noise) * data.unit / data.R[i][i]);
  }

  // Each group's rss over sigma².
  Vec squares(const Matrix<Vec>& S) const {
    return sum_over(S.rows, [&](long i) { return times_residual(S[i]) * residual[i]; }) / noise;
  }

  Vec times_residual(const Vec* row) const {
    return sum_over(top.rows, [&](long j) { return row[j] * residual[j]; });
  }

  // `student.log_density` without a dof.
  template <class T>
  static T gaussian(T squares, T n) {
    return -(n * kLogTwoPi + squares) / 2;
  }

  template <class T>
  T jacobian(const Groups& data, T log_weight, T log_det, T n) const {
    return log_weight - log_det - n * log(noise * data.unit * data.unit);
  }
};

}  // namespace jaxblr::INSTRUCTION_SET::pooling
