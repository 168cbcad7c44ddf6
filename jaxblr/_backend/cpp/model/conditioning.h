// From a prior and data to a posterior. `_model/conditioning.py` defines it, with `formulas.py`
// for the mathematics and `accuracy.py` for the status.
#pragma once

#include "model/problem.h"
#include "model/routes.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET {

struct FitArguments : FitInputs {
  EvidenceFields evidence;
  PosteriorFields post;
  SavedFields saved;

  explicit FitArguments(const FitInputs& inputs) : FitInputs(inputs) {}
  explicit FitArguments(const Call& call) : FitInputs(call), saved(call.saved<SavedFields>()) {
    if (constants.with_state)
      post = call.result<PosteriorFields>();
    else
      evidence = call.result<EvidenceFields>();
  }
};

template <class V>
class Fit {
 public:
  explicit Fit(const FitArguments& a)
      : a_(a),
        limits_(a.constants.limits),
        d_(a.data.d),
        k_(a.outputs),
        start_(a),
        form_(d_, k_),
        back_(d_, k_),
        packed_(d_),
        mean_(d_, k_),
        x_norms_(d_),
        y_norms_(k_),
        sizes_(d_),
        rest_(a.data.k),
        evidences_(a.data.k),
        statuses_(a.data.k) {}

  long outputs() const { return k_; }

  Mask<V> by_cholesky(const Members<V>& members, Gram<V>& gram) {
    tally_ = gram.tally;
    a_.data.complete(members, limits_, tally_, rest_.data());
    for (long factor = 0; factor < a_.factors; factor++) {
      start_.read(members, factor);
      factorize(gram, factor * k_);
      finish(members, factor, true);
    }
    write_shared(members);
    Mask<V> trusted = best_status(statuses_.data(), a_.data.k) == kOk;
    for (long c = 0; c < a_.data.k; c++)
      trusted &= (statuses_[c] == kOk) | (statuses_[c] == kInvalid);
    return trusted;
  }

  void by_householder(const Members<V>& members, Householder<V>& householder) {
    for (long factor = 0; factor < a_.factors; factor++) {
      start_.read(members, factor);
      form_.clear();
      for (long i = 0; i < d_; i++) {
        if (start_.P.rows)
          std::copy(start_.P[i] + i, start_.P[i] + d_, form_.top[i] + i);
        else
          form_.top[i][i] = start_.ridge(i);
      }
      householder(members, form_, limits_.rank_tolerance,
                  [&](View<V> rows, long count, View<V> to) {
                    return whiten(rows, count, factor * k_, to);
                  });
      tally_ = householder.tally;
      a_.data.complete(members, limits_, tally_, rest_.data());
      std::copy_n(&householder.norms[0], d_, x_norms_.data());
      for (long c = 0; c < k_; c++) {
        y_norms_[c] = householder.norms[d_ + factor * k_ + c];
        form_.rss[c] += rest_[factor * k_ + c] * start_.precision;
      }
      invert_diagonal(form_.top, d_, form_.reciprocals.data());
      finish(members, factor, false);
    }
    write_shared(members);
  }

 protected:
  // `formulas.posterior` up to R, z and rss, for the outputs from `first` on.
  void factorize(Gram<V>& gram, long first) {
    const Basis<V>& T = start_.T;
    const V precision = start_.precision;
    Matrix<V>&G = gram.upper, &A = form_.top, &Xe = mean_, &TXe = back_.u;
    if (T.full || !start_.centred)
      for_blocks(d_, d_, [&](long i, long j) {
        if (j < i) G[i][j] = G[j][i];
      });
    for (long i = 0; i < d_; i++) {
      x_norms_[i] = G[i][i];
      for (long c = 0; c < k_; c++) Xe[i][c] = G[i][d_ + first + c];
    }
    if (!start_.centred) add_product<V>(d_, k_, d_, G, start_.mean, Xe, -1);
    for (long c = 0; c < k_; c++) {
      V ee = (y_norms_[c] = gram.squares[d_ + first + c]) + rest_[first + c];
      for (long i = 0; i < d_ && !start_.centred; i++)
        ee -= start_.mean[i][c] * (G[i][d_ + first + c] + Xe[i][c]);
      form_.rss[c] = ee * precision;
    }

    if (T.full) {
      if (!square_.rows) square_ = Matrix<V>(d_, d_);
      T.adjoint(G, d_, A);
      transpose<V>(d_, d_, A, square_);
      T.adjoint(square_, d_, A);
      for (long i = 0; i < d_; i++) {
        std::fill_n(A[i], i, V{});
        scale_row(A[i], i, d_, precision);
      }
    } else {
      for (long i = 0; i < d_; i++) {
        const V left = T.diagonal[i] * precision;
        for_vectors<V>(
            i, d_, [&](long c) { store(A[i] + c, left * load(G[i] + c) * load(&T.diagonal[c])); });
      }
    }
    for (long i = 0; i < d_ && !start_.P.rows; i++) A[i][i] += start_.ridge(i);
    for (long i = 0; i < start_.P.rows; i += kTileRows) {
      const long end = std::min(d_, i + kTileRows), left = A.aligned(i);
      add_product<V>(end - i, d_ - left, end, {start_.P, 0, i}, {start_.P, 0, left}, {A, i, left});
    }
    T.adjoint(Xe, k_, TXe);
    for (long i = 0; i < d_; i++)
      for (long c = 0; c < k_; c++) A[i][d_ + c] = TXe[i][c] * precision;

    cholesky(A, d_, d_ + k_, form_.reciprocals.data());
    for (long i = 0; i < d_; i++)
      for (long c = 0; c < k_; c++) form_.rss[c] -= A[i][d_ + c] * A[i][d_ + c];
  }

  // The rows [X T, Y - X m] / sigma, for the outputs from `first` on.
  View<V> whiten(View<V> rows, long count, long first, View<V> to) const {
    const Basis<V>& T = start_.T;
    const V inverse = 1 / start_.sigma;
    for (long i = 0; i < count; i++)
      for_vectors<V>(0, d_, [&](long c) {
        store(to[i] + c, T.full ? Vec{} : load(rows[i] + c) * load(&T.diagonal[c]));
      });
    if (T.full) add_plain_product<V>(count, d_, d_, rows, T.root, to);
    for (long i = 0; i < count; i++) {
      for (long c = 0; c < k_; c++) {
        V e = rows[i][d_ + first + c];
        for (long j = 0; j < d_ && !start_.centred; j++) e -= rows[i][j] * start_.mean[j][c];
        to[i][d_ + c] = e;
      }
      scale_row(to[i], 0, d_ + k_, inverse);
    }
    return to;
  }

  // The squared norms of the columns of the whitened problem: see `accuracy.sensitivity`.
  void measure_columns(V precision) {
    const Basis<V>& T = start_.T;
    for (long j = 0; j < d_; j++)
      sizes_[j] = T.full ? V{} : T.diagonal[j] * (T.diagonal[j] * x_norms_[j]) * precision;
    for (long i = 0; i < T.root.rows; i++)
      for (long j = 0; j < d_; j++)
        sizes_[j] += T.root[i][j] * T.root[i][j] * x_norms_[i] * precision;
    if (d_ > 1) add_squares<V>(start_.P.rows, 0, d_, start_.P, sizes_.data());
  }

  // Solve the triangular form, and write the results for one noise.
  void finish(const Members<V>& members, long factor, bool by_cholesky) {
    const PosteriorFields &start = a_.start, &post = a_.post;
    const Matrix<V>&R = form_.top, &u = back_.u;
    const V precision = start_.precision;
    back_(form_);
    measure_columns(precision);
    for (long i = 0; i < d_; i++) std::copy_n(start_.mean[i], k_, mean_[i]);
    start_.T.add_applied(u, k_, mean_);

    V condition{}, extent{};
    LogSum<V> log_det;
    Mask<V> valid = start_.valid, proper = yes<V>();
    const double tolerance = limits_.rank_tolerance * limits_.rank_tolerance;
    for (long j = 0; j < d_; j++) {
      const V share = sizes_[j] * back_.variances[j];
      condition += share;
      extent += sizes_[j] + back_.variances[j];
      log_det.add(R[j][j] == 0 ? splat<V>(1) : R[j][j]);
      valid &= is_finite(x_norms_[j]);
      proper &= (R[j][j] != 0) & !(start_.T.flat(j) & (share * tolerance > 1));
    }
    const V n = start_.count + tally_.count, free = n - start_.T.flat_count;
    proper &= start_.dof + free > 0;
    const V rounding = splat<V>(rounding_);
    V error = larger(larger(rounding, splat<V>(limits_.storage_error)), tally_.error);
    if (a_.constants.update) error += limits_.update_error * sqrt(n);
    const V constant = -n * start_.log_sigma - log_det.value();

    for (long c = 0; c < k_; c++) {
      const long output = factor * k_ + c;
      V rss = form_.rss[c], magnitude = y_norms_[c] + rest_[output], size{},
        offset = tally_.log_weight / 2;
      const Mask<V> sound = is_finite(magnitude) & (start_.statuses[c] != kInvalid);
      for (long j = 0; j < d_ && !start_.centred; j++)
        magnitude += x_norms_[j] * start_.mean[j][c] * start_.mean[j][c];
      magnitude *= precision;
      for (long j = 0; j < d_; j++) {
        magnitude += sizes_[j] * u[j][c] * u[j][c];
        size += mean_[j][c] * mean_[j][c];
      }
      if (a_.constants.update) {
        const V earlier = members.read(start.magnitude, output);
        magnitude += earlier * earlier;
        rss += members.read(start.rss, output);
        offset += members.read(start.offset, output);
      }
      const V noise = start.noise_dof ? noise_ratio(rss, free, start_.dof) : splat<V>(1);
      const V evidence = evidences_[output] = constant + offset + density_(rss, free, start_.dof);

      const double big = limits_.largest;
      Mask<V> accurate =
          (extent + size < big * big) & (abs(evidence) < big) & (rss < big) & (noise * big > 1);
      if (start_.T.full) accurate &= !(rss > noise * limits_.most_misfit * limits_.most_misfit);
      if (by_cholesky) {
        const V allowed =
            noise * smaller(limits_.cholesky_error * (1 + n), splat<V>(limits_.cholesky_rss));
        accurate &= limits_.well_conditioned(condition, rounding);
        accurate &= rounding * magnitude <= allowed + limits_.cholesky_rss_share * rss;
      } else {
        const V variance_error = error * sqrt(condition),
                residual_error = error * sqrt(magnitude / noise);
        const V misfit = sqrt(rss / noise);
        accurate &= variance_error <= limits_.variance_error;
        accurate &= residual_error + variance_error * misfit <= limits_.mean_error;
        accurate &= residual_error * misfit <=
                    limits_.evidence_error + limits_.evidence_share * abs(evidence);
      }
      statuses_[output] = worst(tally_.status, valid & sound, proper, accurate);
      if (a_.saved.rss) members.write(a_.saved.rss, form_.rss[c], output);
      if (!post.rss) continue;
      members.write(post.rss, rss, output);
      members.write(post.offset, offset, output);
      members.write(post.magnitude, sqrt(magnitude), output);
    }
    packed_.write(members, post.factor, factor, R);
    packed_.write(members, a_.saved.factor, factor, R);
    write_columns(members, post.mean, factor, mean_);
    write_columns(members, a_.saved.u, factor, u);
    members.write(post.sigma, start_.sigma, factor);
  }

  void write_columns(const Members<V>& members, const Field& field, long factor,
                     const Matrix<V>& values) const {
    if (!field) return;
    if (a_.factors == 1) return members.write(field, 0, d_, k_, values);
    members.write_column(field, factor, a_.factors, d_, values[0], values.stride);
  }

  // Write what all the noises have in common.
  void write_shared(const Members<V>& members) {
    const PosteriorFields& post = a_.post;
    V total{}, status{};
    for (long c = 0; c < a_.data.k; c++) {
      total += evidences_[c] *= nan_unless<V>(statuses_[c] < kImproper);
      status = larger(status, statuses_[c]);
    }
    members.write(a_.saved.statuses, 0, a_.data.k, statuses_.data());
    if (!post.status) {
      members.write(a_.evidence.log_evidence, total);
      members.write(a_.evidence.status, status);
      return;
    }
    members.write(post.log_evidence, 0, a_.data.k, evidences_.data());
    members.write(post.status, status);
    members.write(post.statuses, 0, a_.data.k, statuses_.data());
    members.write(post.count, start_.count + tally_.count);
    members.write(post.noise_dof, start_.dof);
    members.write(post.origin, a_.start.origin ? members.read(a_.start.origin) : splat<V>(kFit));
    members.write(post.scale, 0, post.scale.size, start_.T.scale.data());
    if (post.root) members.write(post.root, 0, d_, d_, start_.T.root);
  }

  const FitArguments& a_;
  const Limits& limits_;
  const long d_, k_;
  const double rounding_ = limits_.rounding(1.0 * a_.data.total_rows());
  Start<V> start_;
  Tally<V> tally_;
  Triangle<V> form_;
  BackSubstitution<V> back_;
  Packed<V> packed_;
  Matrix<V> mean_, square_;
  Vector<V> x_norms_, y_norms_, sizes_, rest_, evidences_, statuses_;
  StudentDensity density_;
};

inline void condition(const Call& call) {
  const FitArguments arguments(call);
  TwoRoutes<Fit, FitArguments>::run(call, arguments, arguments.data, call.members,
                                    arguments.constants.cholesky);
}

}  // namespace jaxblr::INSTRUCTION_SET
