// Each group's posterior in a population: `_posterior` of `_learning/pooled.py`.
#pragma once

#include "learning/scores.h"

namespace jaxblr::INSTRUCTION_SET::pooling {

// `mixed.group_moments`, for a block of groups.
class Moments {
 public:
  Widened plain;       // it holds the groups' own Gram matrices
  Matrix<Vec> u, cov;  // only the upper triangle of `cov` is set
  Vector<Vec> mean;    // in the frame

  explicit Moments(const Model& model)
      : plain(model.data, none()),
        u(model.design.q, 1),
        cov(model.data.d, model.data.d),
        mean(model.data.d),
        d_(model.data.d),
        q_(model.design.q),
        DG_(q_, d_ + 1),
        U_(q_, q_ + d_),
        VG_(q_, d_ + 1),
        unsure_(d_, d_),
        row_(d_ + 1),
        reciprocals_(d_) {}

  void operator()(const Population& found, long block) {
    if (std::exchange(block_, block) != block) plain(block);
    const Dense& D = found.directions;
    const Matrix<Vec>& G = plain.S;
    // Factorising [I + D G D', D] gives [U, V], and V'V is the covariance over sigma².
    for (long i = 0; i < q_; i++) {
      for (long c = 0; c < d_; c++) DG_[i][c] = Scores::dot(d_, G[c], D[i]);
      for (long j = i; j < q_; j++) U_[i][j] = double(i == j) + Scores::dot(d_, DG_[i], D[j]);
      for (long c = 0; c < d_; c++) U_[i][q_ + c] = splat<Vec>(D[i][c]);
    }
    cholesky(U_, q_, q_ + d_, reciprocals_.data());
    const View<Vec> V(U_, 0, q_);
    for (long c = 0; c <= d_; c++) row_[c] = found.times_residual(G[c]);
    for (long i = 0; i < q_; i++) {
      u[i][0] = Scores::dot(d_, V[i], row_.data());
      for (long c = 0; c < d_; c++) VG_[i][c] = Scores::dot(d_, V[i], G[c]);
    }
    solve<Vec>(U_, reciprocals_.data(), q_, u, 1);
    for (long c = 0; c < d_; c++)
      mean[c] = sum_over(q_, [&](long i) { return D[i][c] * u[i][0]; }) - found.residual[c];

    // The uncertainty of the population mean adds unsure'unsure to V'V.
    auto inner = [](long rows, View<Vec> A, View<Vec> B, long i, long j) {
      return sum_over(rows, [&](long k) { return A[k][i] * B[k][j]; });
    };
    for (long j = 0; j < d_; j++) {
      for (long i = 0; i < d_; i++) row_[i] = double(i == j) - inner(q_, VG_, V, i, j);
      for (long i = 0; i < d_; i++)
        unsure_[i][j] = sum_over(i + 1, [&](long k) { return found.V[k][i] * row_[k]; });
      for (long i = 0; i <= j; i++)
        cov[i][j] = found.noise * (inner(q_, V, V, i, j) + inner(d_, unsure_, unsure_, i, j));
    }
  }

 private:
  static const Dense& none() {
    static const Dense empty;
    return empty;
  }

  const long d_, q_;
  long block_ = -1;
  Matrix<Vec> DG_, U_, VG_, unsure_;
  Vector<Vec> row_, reciprocals_;
};

class Posteriors {
 public:
  Posteriors(const Model& model, const Population& found, const Dense& mean, double unit)
      : model_(model),
        found_(found),
        mean_(mean),
        unit_(unit),
        d_(model.data.d),
        q_(model.design.q),
        widened_(model.data, found.directions),
        moments_(model),
        basis_(d_, d_),
        factor_(d_, d_),
        row_(d_),
        packed_(d_) {}

  // Compute and store those of one block of groups.
  void write(long block, const Members<Vec>& to, const PosteriorFields& out, Vec status) {
    const Groups& data = model_.data;
    widened_.log_det = {}, widened_(block), moments_(found_, block);
    const Matrix<Vec>&G = moments_.plain.S, &u = moments_.u, &cov = moments_.cov;
    for (long c = 0; c < d_; c++)
      row_[c] =
          mean_[c][0] + unit_ * sum_over(q_, [&](long i) { return found_.root[c][i] * u[i][0]; });
    to.write(out.mean, 0, d_, row_.data());

    const Vec n = data.n[block], rss = found_.squares(widened_.S);
    const Vec log_det = widened_.log_det.value();
    cholesky(moments_.cov, d_, d_, row_.data());
    Vec size{};
    for (int l = 0; l < kWidth; l++) set_lane(size, l, exp(log_det[l] / (2 * d_)));
    for (long i = 0; i < d_; i++) {
      for (long j = 0; j < d_; j++) {
        const long k = std::max(i, j);
        basis_[i][j] = size * unit_ * Scores::dot(d_ - k, cov[j] + k, data.inverse[i] + k);
      }
      row_[i] = sqrt(Scores::dot(d_, basis_[i], basis_[i])), factor_[i][i] = size;
    }
    to.write(out.root, 0, d_, d_, basis_), to.write(out.scale, 0, d_, row_.data());
    packed_.write(to, out.factor, 0, factor_);

    Vec evidence = found_.gaussian(rss, n);
    evidence += found_.jacobian(data, data.log_weight[block], log_det, n) / 2;
    to.write(out.log_evidence, evidence * nan_unless<Vec>(status < kImproper));
    to.write(out.rss, rss), to.write(out.magnitude, sqrt(G[d_][d_] / found_.noise));
    to.write(out.count, n), to.write(out.offset, data.log_weight[block] / 2);
    to.write(out.sigma, splat<Vec>(unit_ * sqrt(found_.noise)));
    to.write(out.noise_dof, splat<Vec>(kInf));
    to.write(out.status, status);
    to.write(out.origin, splat<Vec>(kFit));
  }

 private:
  const Model& model_;
  const Population& found_;
  const Dense& mean_;
  const double unit_;
  const long d_, q_;
  Widened widened_;
  Moments moments_;
  Matrix<Vec> basis_, factor_;
  Vector<Vec> row_;
  Packed<Vec> packed_;
};

}  // namespace jaxblr::INSTRUCTION_SET::pooling
