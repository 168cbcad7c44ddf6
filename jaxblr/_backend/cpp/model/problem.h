// The arguments of a fit, and the least-squares problem that they pose: see `problem.py`.
#pragma once

#include "model/data.h"

namespace jaxblr::INSTRUCTION_SET {

// The first two arguments of a fit, and of its pullback.
struct FitInputs {
  enum { kStart, kData };
  struct Constants {
    const Call& call;
    Limits limits{call};
    bool CONSTANT(update), CONSTANT(summarized), CONSTANT(with_state), CONSTANT(cholesky);
  } constants;
  Data data;
  PosteriorFields start;   // a prior fills only some of these
  Index factors, outputs;  // the number of distinct noises, and of outputs that share each

  explicit FitInputs(const Call& call) : constants{call}, data(call, kData, constants.summarized) {
    start = constants.update ? call.argument<PosteriorFields>(kStart)
                             : as_posterior(call.argument<SettingsFields>(kStart));
    factors = start.sigma.size;
    outputs = data.k / factors;
  }

  static PosteriorFields as_posterior(const SettingsFields& given) {
    PosteriorFields fields;
    fields.mean = given.mean;
    fields.scale = given.scale;
    fields.root = given.root;
    fields.sigma = given.sigma;
    fields.noise_dof = given.noise_dof;
    return fields;
  }
};

struct SavedFields {
  Field factor, u, rss, statuses;
};

struct EvidenceFields {
  Field log_evidence, status;
};

// What is known before the data: `problem.Problem` without its rows.
template <class V>
class Start {
 public:
  Basis<V> T;
  Matrix<V> mean, P;  // for the outputs that share the selected noise. P is empty for a prior.
  V sigma{}, log_sigma{}, precision{}, dof{}, count{};
  Vector<V> statuses;    // of those outputs so far
  Mask<V> valid{};       // for what they share
  bool centred = false;  // whether the mean is 0

  explicit Start(const FitInputs& in)
      : T(in.data.d, in.start.root),
        mean(T.d, in.outputs),
        P(in.constants.update ? T.d : 0, T.d),
        statuses(in.outputs),
        in_(in),
        packed_(P.rows) {
    const PosteriorFields& s = in.start;
    fixed_ = !in.constants.update && in.factors == 1 && s.mean.shared() && s.scale.shared() &&
             s.root.shared() && s.sigma.shared() && s.noise_dof.shared();
  }

  // Read the members' problem for one of their noises. Unless `afresh`, those go in order.
  void read(const Members<V>& members, Index factor, bool afresh = false) {
    if (!std::exchange(ready_, fixed_)) read_anew(members, factor, afresh);
  }

  [[gnu::noinline]] void read_anew(const Members<V>& members, Index factor, bool afresh) {
    const PosteriorFields& s = in_.start;
    const Index d = T.d, k = in_.outputs;
    if (factor == 0 || afresh) {
      T.read(members, s.scale, s.root);
      dof = s.noise_dof ? members.read(s.noise_dof) : splat<V>(kInf);
    }
    sigma = members.read(s.sigma, factor);
    log_sigma = log(sigma);
    precision = 1 / (sigma * sigma);
    if (in_.constants.update) {
      if (in_.factors == 1)
        members.read(s.mean, 0, d, k, mean);
      else
        for (Index i = 0; i < d; i++) mean[i][0] = members.read(s.mean, i * in_.factors + factor);
      packed_.read(members, s.factor, factor, P);
      count = members.read(s.count);
      s.read_statuses(members, factor * k, k, statuses.data());
      valid = yes<V>();
      return;
    }
    read_mean(members, s.mean, factor * k, mean);
    valid = is_finite(sigma) & (sigma > 0) & (dof >= 0);
    Mask<V> moved{};
    statuses.clear();
    for (Index i = 0; i < d; i++) {
      valid &= T.scale[i] >= 0;
      for (Index c = 0; c < k; c++) {
        statuses[c] = is_finite(mean[i][c]) ? statuses[c] : splat<V>(kInvalid);
        moved |= mean[i][c] != 0;
      }
    }
    centred = !any(moved);
  }

  // Have the next `read` start afresh, since its caller has changed what it had read.
  void forget() { ready_ = false; }

  // The rows [X T, Y - X m] / sigma, for the outputs from `first` on.
  View<V> whiten(View<V> rows, Index count, Index first, View<V> to) const {
    const Index d = T.d, k = mean.columns;
    const V inverse = 1 / sigma;
    for (Index i = 0; i < count; i++)
      for_vectors<V>(0, d, [&](Index c) {
        store(to[i] + c, T.full ? Vec{} : load(rows[i] + c) * load(&T.diagonal[c]) * inverse);
      });
    if (T.full) add_plain_product<V>(count, d, d, rows, T.root, to);
    for (Index i = 0; i < count; i++) {
      if (T.full) scale_row(to[i], 0, d, inverse);
      for (Index c = 0; c < k; c++) {
        V e = rows[i][d + first + c];
        for (Index j = 0; j < d && !centred; j++) e -= rows[i][j] * mean[j][c];
        to[i][d + c] = e * inverse;
      }
    }
    return to;
  }

  V ridge(Index j) const { return T.flat(j) ? V{} : splat<V>(1); }

 private:
  const FitInputs& in_;
  Packed<V> packed_;
  bool fixed_, ready_ = false;
};

}  // namespace jaxblr::INSTRUCTION_SET
