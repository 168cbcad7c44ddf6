// Reverse mode for a prediction. With q = R'⁻¹T'x, the variance is q'q. So with
// a = 2 variance_bar R⁻¹q, a row gives  x_bar = T a + mean mean_bar,  T_bar = x a'  and  R_bar = -q
// a'.

#include "model/predict.h"
#include "model/pullback.h"

namespace jaxblr::INSTRUCTION_SET {

struct PredictPullbackArguments {
  PosteriorFields post;
  Field X, weights;
  PredictiveFields given;
  PosteriorFields post_bar;
  Field X_bar, weights_bar;
};

template <class V>
class PredictPullback {
 public:
  explicit PredictPullback(const PredictPullbackArguments& a)
      : a_(a),
        m_(a.X.shape[0]),
        post_(a.post, false),
        T_(post_.d, a.post.root),
        d_(post_.d),
        k_(post_.k),
        rows_(d_, k_, m_),
        products_(std::max(d_, k_), rows_.X.columns),
        packed_(d_),
        a_rows_(d_, rows_.X.columns),
        X_bar_(d_, rows_.X.columns),
        given_(3 * k_, rows_.X.columns),
        mean_bar_(d_, k_),
        root_bar_(T_.full ? d_ : 0, d_),
        scale_bar_(d_),
        spread_bar_(k_),
        sigma_bar_(k_),
        weights_bar_(rows_.X.columns) {
    for (Index factor = 0; factor < post_.factors; factor++) {
      solvers_.emplace_back(d_);
      R_bars_.emplace_back(d_, d_);
    }
  }

  void operator()(const Members<V>& members) {
    const PosteriorFields& out = a_.post_bar;
    Cotangents<V> io(members);
    for (const Field* field :
         {&a_.given.mean, &a_.given.scale, &a_.given.latent_scale, &a_.given.dof})
      io.note(*field);
    post_.read(members);
    for (Index c = 0; c < k_; c++) {
      if (!any(failed(c))) continue;
      for (Index j = 0; j < d_; j++) post_.mean[j][c] = failed(c) ? V{} : post_.mean[j][c];
      post_.spread[c] = failed(c) ? splat<V>(1) : post_.spread[c];
      if (post_.factors > 1) post_.sigma[c] = failed(c) ? splat<V>(1) : post_.sigma[c];
    }
    T_.read(members, a_.post.scale, a_.post.root);
    for (Index factor = 0; factor < post_.factors; factor++) {
      packed_.read(members, a_.post.factor, factor, solvers_[factor].R);
      if (post_.factors > 1) solvers_[factor].stand_in(failed(factor));
      solvers_[factor].prepare();
      R_bars_[factor].clear();
    }
    mean_bar_.clear();
    root_bar_.clear();
    scale_bar_.clear();
    spread_bar_.clear();
    sigma_bar_.clear();
    for (Index first = 0; first < m_; first += rows_.X.columns)
      pull_rows(members, io, first, std::min(rows_.X.columns, m_ - first));

    const V good = nan_unless<V>(post_.best < kImproper);
    for (Index factor = 0; factor < post_.factors && out.factor; factor++) {
      io.screen(d_, d_, R_bars_[factor]);
      packed_.write_cotangent(members, out.factor, factor, R_bars_[factor]);
    }
    for (Index j = 0; j < d_; j++) {
      scale_row(mean_bar_[j], 0, k_, good);
      scale_bar_[j] = T_.flat(j) ? V{} : scale_bar_[j];
    }
    io.write(out.mean, 0, d_, k_, mean_bar_);
    io.write(out.root, 0, d_, d_, root_bar_);
    io.write_broadcast(out.scale, d_, scale_bar_.data());
    io.write_broadcast(out.sigma, k_, sigma_bar_.data());

    // spread² = (noise_dof + rss) / dof, and dof = noise_dof + count - flat weights.
    const Mask<V> known = members.read(a_.post.noise_dof) == kInf;
    V count_bar = known ? V{} : io.read(a_.given.dof) * good, rss_total{};
    for (Index c = 0; c < k_; c++) {
      const V spread = post_.spread[c];
      const V rss_bar = known ? V{} : spread_bar_[c] / (2 * spread * post_.dof);
      count_bar -= known ? V{} : rss_bar * spread * spread;
      rss_total += rss_bar;
      io.write(out.rss, rss_bar, c);
      for (const Field* unused : {&out.magnitude, &out.offset, &out.log_evidence})
        io.write(*unused, V{}, c);
    }
    io.write(out.count, count_bar);
    io.write(out.noise_dof, count_bar + rss_total);
  }

 private:
  // Such an output gets finite stand-ins and no cotangents: see `failures.withheld`.
  Mask<V> failed(Index c) const { return failed_alone(post_.statuses[c], post_.best); }

  void pull_rows(const Members<V>& members, const Cotangents<V>& io, Index first, Index count) {
    NewRows<V>& b = rows_;
    b.read(members, a_.X, a_.weights, first, count);
    fill<V>(d_, count, b.X, [&](Index i, Index c) { return load(b.X[i] + c) + load(&b.spoil[c]); });
    Index row = 0;
    for (const Field* field : {&a_.given.mean, &a_.given.scale, &a_.given.latent_scale}) {
      members.read(*field, first * k_, count * k_, b.stored.data());
      transpose<V>(count, k_, {b.stored.data(), k_}, {given_, row});
      for (Index c = 0; c < k_; c++)
        for (Index i = 0; i < count && any(failed(c)); i++)
          given_[row + c][i] = failed(c) ? V{} : given_[row + c][i];
      row += k_;
    }
    X_bar_.clear();
    weights_bar_.clear();
    add_plain_product<V>(d_, count, k_, post_.mean, given_, X_bar_);
    if (a_.post_bar.mean) products_.add(d_, k_, count, b.X, given_, mean_bar_);

    for (Index factor = 0; factor < post_.factors && (a_.given.scale || a_.given.latent_scale);
         factor++) {
      T_.adjoint(b.X, count, b.whitened);
      solvers_[factor].transposed(b.whitened, count);
      b.variances.clear();
      add_squares<V>(d_, 0, count, b.whitened, b.variances.data());
      const V sigma = post_.sigma[factor];
      // From here on `variances` holds twice their cotangents.
      for (Index i = 0; i < count; i++) {
        const Mask<V> live = b.weights[i] != 0;
        const V noise = sigma * sigma / b.weights[i], variance = std::exchange(b.variances[i], V{});
        const V scale = sqrt(variance + noise),
                latent = a_.given.latent_scale ? sqrt(variance) : V{};
        for (Index c = factor; c < factor + post_.outputs; c++) {
          const V scale_bar = given_[k_ + c][i], latent_bar = given_[2 * k_ + c][i];
          const V slope = live ? scale_bar * post_.spread[c] / scale : V{},
                  noise_share = live ? slope * noise : V{};
          b.variances[i] += slope;
          if (a_.given.latent_scale)
            b.variances[i] += latent == 0 ? V{} : latent_bar * post_.spread[c] / latent;
          spread_bar_[c] += (live ? scale_bar * scale : V{}) + latent_bar * latent;
          sigma_bar_[c] += noise_share / sigma;
          if (a_.weights_bar) weights_bar_[i] -= live ? noise_share / (2 * b.weights[i]) : V{};
        }
      }
      fill<V>(d_, count, a_rows_,
              [&](Index i, Index c) { return load(&b.variances[c]) * load(b.whitened[i] + c); });
      solvers_[factor].plain(a_rows_, count);
      T_.add_applied(a_rows_, count, X_bar_);
      if (a_.post_bar.factor)
        products_.add(d_, d_, count, b.whitened, a_rows_, R_bars_[factor], -1);
      if (a_.post_bar.root) products_.add(d_, d_, count, b.X, a_rows_, root_bar_);
      for (Index j = 0; j < d_ && !T_.full; j++)
        for (Index i = 0; i < count; i++) scale_bar_[j] += b.X[j][i] * a_rows_[j][i];
    }
    io.write(a_.weights_bar, first, count, 1, {weights_bar_.data(), 1});
    if (!a_.X_bar) return;
    transpose<V>(d_, count, X_bar_, {b.stored.data(), d_});
    io.write(a_.X_bar, first * d_, count * d_, 1, {b.stored.data(), 1});
  }

  const PredictPullbackArguments& a_;
  const Index m_;
  Factored<V> post_;
  Basis<V> T_;
  const Index d_, k_;
  NewRows<V> rows_;
  OuterProducts<V> products_;
  Packed<V> packed_;
  std::vector<Solver<V>> solvers_;
  std::vector<Matrix<V>> R_bars_;
  Matrix<V> a_rows_, X_bar_, given_, mean_bar_, root_bar_;
  Vector<V> scale_bar_, spread_bar_, sigma_bar_, weights_bar_;
};

void predict_pullback(const Call& call) {
  enum { kPosterior, kX, kWeights };
  const Pullback back{call};
  const PredictPullbackArguments a{call.argument<PosteriorFields>(kPosterior),
                                   call.argument<Field>(kX),
                                   call.argument<Field>(kWeights),
                                   back.result_bar<PredictiveFields>(),
                                   back.bar<PosteriorFields>(kPosterior),
                                   back.bar<Field>(kX),
                                   back.bar<Field>(kWeights)};
  const Index m = a.X.shape[0], d = a.X.shape[1];
  for_members<PredictPullback>(call, a, d, 200 + (m + 8.0) * (30 + d * (d + 16.0) / 4),
                               d <= 2 * kWidth || m <= 16);
}

}  // namespace jaxblr::INSTRUCTION_SET
