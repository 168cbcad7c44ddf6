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

  Index outputs() const { return k_; }

  Mask<V> by_cholesky(const Members<V>& members, Gram<V>& gram) {
    tally_ = gram.tally;
    a_.data.complete(members, limits_, tally_, rest_.data());
    if (kLanes<V> > 1 && a_.data.k == 1 && d_ <= kMaxFixedFeatures) {
      if constexpr (kLanes<V> > 1)
        with_size<kMaxFixedFeatures>(d_, [&](auto D) { with_fixed_size<D()>(members, gram); });
    } else {
      for (Index factor = 0; factor < a_.factors; factor++) {
        start_.read(members, factor);
        factorize(shape(), gram, factor * k_);
        finish(shape(), members, factor, true);
      }
    }
    write_shared(members);
    Mask<V> trusted = best_status(statuses_.data(), a_.data.k) == kOk;
    for (Index c = 0; c < a_.data.k; c++)
      trusted &= (statuses_[c] == kOk) | (statuses_[c] == kInvalid);
    return trusted;
  }

  void by_householder(const Members<V>& members, Householder<V>& householder) {
    for (Index factor = 0; factor < a_.factors; factor++) {
      start_.read(members, factor);
      begin(form_);
      householder(members, form_, limits_.rank_tolerance,
                  [&](View<V> rows, Index count, View<V> to) {
                    return start_.whiten(rows, count, factor * k_, to);
                  });
      tally_ = householder.tally;
      a_.data.complete(members, limits_, tally_, rest_.data());
      std::copy_n(&householder.norms[0], d_, x_norms_.data());
      for (Index c = 0; c < k_; c++) {
        y_norms_[c] = householder.norms[d_ + factor * k_ + c];
        form_.rss[c] += rest_[factor * k_ + c] * start_.precision;
      }
      invert_diagonal(form_.top, d_, form_.reciprocals.data());
      finish(shape(), members, factor, false);
    }
    write_shared(members);
  }

 protected:
  // The numbers of features and of outputs. They are passed on, so that they can be constants.
  struct Shape {
    Index d, k;
  };
  Shape shape() const { return {d_, k_}; }

  // With all its steps inlined, the compiler unrolls their loops.
  template <Index D>
  [[gnu::flatten, gnu::noinline]] void with_fixed_size(const Members<V>& members, Gram<V>& gram) {
    start_.read(members, 0);
    factorize({D, 1}, gram, 0);
    finish({D, 1}, members, 0, true);
  }

  // `formulas.posterior` up to R, z and rss, for the outputs from `first` on.
  void factorize(Shape shape, Gram<V>& gram, Index first) {
    const Index d = shape.d, k = shape.k;
    const Basis<V>& T = start_.T;
    const V precision = start_.precision;
    Matrix<V>&G = gram.upper, &A = form_.top, &XY = mean_, &right = back_.u;
    if (T.full || !start_.centred)
      for_blocks(d, d, [&](Index i, Index j) {
        if (j < i) G[i][j] = G[j][i];
      });
    for (Index i = 0; i < d; i++) {
      x_norms_[i] = G[i][i];
      for (Index c = 0; c < k; c++) XY[i][c] = G[i][d + first + c];
    }
    for (Index c = 0; c < k; c++)
      form_.rss[c] = (y_norms_[c] = gram.squares[d + first + c]) + rest_[first + c];
    whiten_sums(d, G, start_.centred ? nullptr : &start_.mean, k, XY, form_.rss.data(), right);

    if (T.full) {
      if (!square_.rows) square_ = Matrix<V>(d, d);
      T.adjoint(G, d, A);
      transpose<V>(d, d, A, square_);
      T.adjoint(square_, d, A);
      for (Index i = 0; i < d; i++) {
        std::fill_n(A[i], i, V{});
        scale_row(A[i], i, d, precision);
      }
    } else {
      for (Index i = 0; i < d; i++) {
        const V left = T.diagonal[i] * precision;
        for_vectors<V>(
            i, d, [&](Index c) { store(A[i] + c, left * load(G[i] + c) * load(&T.diagonal[c])); });
      }
    }
    for (Index i = 0; i < d && !start_.P.rows; i++) A[i][i] += start_.ridge(i);
    for (Index i = 0; i < start_.P.rows; i += kTileRows) {
      const Index end = std::min(d, i + kTileRows), left = A.aligned(i);
      add_product<V>(end - i, d - left, end, {start_.P, 0, i}, {start_.P, 0, left}, {A, i, left});
    }
    for (Index i = 0; i < d; i++)
      for (Index c = 0; c < k; c++) A[i][d + c] = right[i][c];

    cholesky(A, d, d + k, form_.reciprocals.data());
    for (Index i = 0; i < d; i++)
      for (Index c = 0; c < k; c++) form_.rss[c] -= A[i][d + c] * A[i][d + c];
  }

  // With e = Y - X m, turn y'y into e'e / sigma², and set `to` to T'X'e / sigma². XY is destroyed.
  void whiten_sums(Index d, View<V> XX, const Matrix<V>* m, Index count, View<V> XY, V* squares,
                   View<V> to) const {
    auto subtract_products = [&] {
      for_vectors<V>(0, count, [&](Index c) {
        Vec total = load(squares + c);
        for (Index i = 0; i < d; i++) total -= load((*m)[i] + c) * load(XY[i] + c);
        store(squares + c, total);
      });
    };
    if (m) {
      subtract_products();
      add_product<V>(d, count, d, XX, *m, XY, -1);
      subtract_products();
    }
    scale_row(squares, 0, count, start_.precision);
    start_.T.adjoint(XY, count, to);
    for (Index i = 0; i < d; i++) scale_row(to[i], 0, count, start_.precision);
  }

  // The triangle P, to which the whitened rows are added.
  void begin(Triangle<V>& form) const {
    form.clear();
    for (Index i = 0; i < d_; i++) {
      if (start_.P.rows)
        std::copy(start_.P[i] + i, start_.P[i] + d_, form.top[i] + i);
      else
        form.top[i][i] = start_.ridge(i);
    }
  }

  // The squared norms of the columns of the whitened problem: see `accuracy.sensitivity`.
  void measure_columns(Index d, V precision) {
    const Basis<V>& T = start_.T;
    for (Index j = 0; j < d; j++)
      sizes_[j] = T.full ? V{} : T.diagonal[j] * (T.diagonal[j] * x_norms_[j]) * precision;
    for (Index i = 0; i < T.root.rows; i++)
      for (Index j = 0; j < d; j++)
        sizes_[j] += T.root[i][j] * T.root[i][j] * x_norms_[i] * precision;
    if (d > 1) add_squares<V>(start_.P.rows, 0, d, start_.P, sizes_.data());
  }

  // What the outputs of one factor have in common.
  struct Common {
    V condition, extent, n, free, error, constant, status;
  };

  // Solve the triangular form, and measure its factor.
  [[gnu::always_inline]] Common assess(Shape shape) {
    const Index d = shape.d;
    const Matrix<V>& R = form_.top;
    back_(form_, d, shape.k);
    measure_columns(d, start_.precision);
    V condition{}, extent{};
    LogSum<V> log_det;
    Mask<V> valid = start_.valid, proper = yes<V>();
    const double tolerance = limits_.rank_tolerance * limits_.rank_tolerance;
    for (Index j = 0; j < d; j++) {
      const V share = sizes_[j] * back_.variances[j];
      condition += share;
      extent += sizes_[j] + back_.variances[j];
      log_det.add(R[j][j] == 0 ? splat<V>(1) : R[j][j]);
      valid &= is_finite(x_norms_[j]);
      proper &= (R[j][j] != 0) & !(start_.T.flat(j) & (share * tolerance > 1));
    }
    const V n = start_.count + tally_.count, free = n - start_.T.flat_count;
    proper &= start_.dof + free > 0;
    V error = larger(splat<V>(std::max(rounding_, limits_.storage_error)), tally_.error);
    if (a_.constants.update) error += limits_.update_error * sqrt(n);
    const V constant = -n * start_.log_sigma - log_det.value();
    return {
        condition, extent, n, free, error, constant, worst(tally_.status, valid, proper, yes<V>())};
  }

  // An output's entries of `State`, with the magnitude squared, and what follows from them.
  template <class W>
  struct Outcome {
    W rss{}, magnitude{}, offset{}, status{}, evidence{};
  };

  // The solutions of some outputs. The prior's mean is absent if it is 0.
  struct Solved {
    Index d;
    const Matrix<V>*prior_mean, &u, &mean;
  };

  // Add the new rows to the outcome of the earlier ones, and judge it. W is V for the output in
  // column c, or Vec for a vector of one member's outputs. `norm` is y'y.
  template <class W>
  [[gnu::always_inline]] Outcome<W> judge(const Common& common, const Solved& solved, Index c,
                                          Outcome<W> fit, W norm, W new_rss, Mask<W> by_cholesky,
                                          StudentDensity& density) const {
    const Index d = solved.d;
    auto wide = [](V x) -> W { return x - W{}; };
    const Mask<W> valid = is_finite(norm) & (fit.status != kInvalid);
    W magnitude = norm, size{};
    for (Index j = 0; j < d && solved.prior_mean; j++) {
      const W m = load_as<W>((*solved.prior_mean)[j] + c);
      magnitude += x_norms_[j] * m * m;
    }
    magnitude *= start_.precision;
    for (Index j = 0; j < d; j++) {
      const W u = load_as<W>(solved.u[j] + c), mean = load_as<W>(solved.mean[j] + c);
      magnitude += sizes_[j] * u * u;
      size += mean * mean;
    }
    magnitude = fit.magnitude += magnitude;
    fit.offset += tally_.log_weight / 2;
    const W rss = fit.rss += new_rss, free = wide(common.free), dof = wide(start_.dof);
    const W noise = a_.start.noise_dof ? noise_ratio(rss, free, dof) : splat<W>(1);
    fit.evidence = common.constant + fit.offset + density(rss, free, dof);

    const double big = limits_.largest;
    Mask<W> accurate = (common.extent + size < big * big) & (abs(fit.evidence) < big) &
                       (rss < big) & (noise * big > 1);
    if (start_.T.full) accurate &= !(rss > noise * limits_.most_misfit * limits_.most_misfit);
    if (any(by_cholesky)) {
      const W allowed =
          noise * smaller(limits_.cholesky_error * (1 + common.n), splat<V>(limits_.cholesky_rss));
      const Mask<W> suffices =
          limits_.well_conditioned(wide(common.condition), splat<W>(rounding_)) &
          (rounding_ * magnitude <= allowed + limits_.cholesky_rss_share * rss);
      accurate &= suffices | (!by_cholesky);
    }
    if (any(!by_cholesky)) {
      const W variance_error = wide(common.error * sqrt(common.condition)),
              residual_error = common.error * sqrt(magnitude / noise), misfit = sqrt(rss / noise);
      const W evidence_limit = limits_.evidence_error + limits_.evidence_share * abs(fit.evidence);
      const Mask<W> within = (variance_error <= limits_.variance_error) &
                             (residual_error + variance_error * misfit <= limits_.mean_error) &
                             (residual_error * misfit <= evidence_limit);
      accurate &= within | by_cholesky;
    }
    fit.status = worst(wide(common.status), valid, yes<W>(), accurate);
    return fit;
  }

  // Solve the triangular form, and write the results for one noise.
  void finish(Shape shape, const Members<V>& members, Index factor, bool by_cholesky) {
    const Index d = shape.d, k = shape.k;
    const PosteriorFields &start = a_.start, &post = a_.post;
    const Common common = assess(shape);
    const Matrix<V>& u = back_.u;
    for (Index i = 0; i < d; i++) std::copy_n(start_.mean[i], k, mean_[i]);
    start_.T.add_applied(u, k, mean_);
    const Solved solved{d, start_.centred ? nullptr : &start_.mean, u, mean_};
    for (Index c = 0; c < k; c++) {
      const Index output = factor * k + c;
      Outcome<V> fit{.status = start_.statuses[c]};
      if (a_.constants.update) {
        const V earlier = members.read(start.magnitude, output);
        fit.magnitude = earlier * earlier;
        fit.rss = members.read(start.rss, output);
        fit.offset = members.read(start.offset, output);
      }
      fit = judge(common, solved, c, fit, y_norms_[c] + rest_[output], form_.rss[c],
                  by_cholesky ? yes<V>() : Mask<V>{}, density_);
      evidences_[output] = fit.evidence;
      statuses_[output] = fit.status;
      if (a_.saved.rss) members.write(a_.saved.rss, form_.rss[c], output);
      if (!post.rss) continue;
      members.write(post.rss, fit.rss, output);
      members.write(post.offset, fit.offset, output);
      members.write(post.magnitude, sqrt(fit.magnitude), output);
    }
    packed_.write(members, post.factor, factor, form_.top);
    packed_.write(members, a_.saved.factor, factor, form_.top);
    write_columns(members, post.mean, factor, mean_);
    write_columns(members, a_.saved.u, factor, u);
    members.write(post.sigma, start_.sigma, factor);
  }

  void write_columns(const Members<V>& members, const Field& field, Index factor,
                     const Matrix<V>& values) const {
    if (!field) return;
    if (a_.factors == 1) return members.write(field, 0, d_, k_, values);
    members.write_column(field, factor, a_.factors, d_, values[0], values.stride);
  }

  // Write what all the noises have in common.
  void write_shared(const Members<V>& members) {
    write_shared(members, a_.data.k, evidences_.data(), statuses_.data());
  }

  void write_shared(const Members<V>& members, Index k, V* evidences, const V* statuses) const {
    const PosteriorFields& post = a_.post;
    V total{}, status{};
    for (Index c = 0; c < k; c++) {
      total += evidences[c] *= nan_unless<V>(statuses[c] < kImproper);
      status = larger(status, statuses[c]);
    }
    members.write(a_.saved.statuses, 0, k, statuses);
    if (!post.status) {
      members.write(a_.evidence.log_evidence, total);
      members.write(a_.evidence.status, status);
      return;
    }
    members.write(post.log_evidence, 0, k, evidences);
    members.write(post.status, status);
    members.write(post.statuses, 0, k, statuses);
    members.write(post.count, start_.count + tally_.count);
    members.write(post.noise_dof, start_.dof);
    if (post.origin)
      members.write(post.origin, a_.start.origin ? members.read(a_.start.origin) : splat<V>(kFit));
    members.write(post.scale, 0, post.scale.size, start_.T.scale.data());
    if (post.root) members.write(post.root, 0, d_, d_, start_.T.root);
  }

  const FitArguments& a_;
  const Limits& limits_;
  const Index d_, k_;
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

// From `outputs.cc`. It does nothing, and says so, unless many outputs share one factor.
bool condition_in_blocks(const Call& call, const FitArguments& arguments);

inline void condition(const Call& call) {
  const FitArguments arguments(call);
  if (condition_in_blocks(call, arguments)) return;
  TwoRoutes<Fit, FitArguments>::run(call, arguments, arguments.data, call.members,
                                    arguments.constants.cholesky);
}

}  // namespace jaxblr::INSTRUCTION_SET
