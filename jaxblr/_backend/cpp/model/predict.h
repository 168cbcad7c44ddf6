// Predictions at new rows. `predict.py` defines them.
#pragma once

#include "model/factored.h"

namespace jaxblr::INSTRUCTION_SET {

struct PredictiveFields {
  Field mean, scale, latent_scale, dof, status;
};

struct PredictArguments {
  PosteriorFields post;
  Field X, weights;
  PredictiveFields result;
  const Threads& threads;  // for the rows of one member
};

// A block of new rows, transposed so that the loops run along the rows.
template <class V>
struct NewRows {
  Matrix<V> X, whitened, means;
  Vector<V> stored, weights, spoil, variances, scales, latent;

  NewRows(Index d, Index k, Index m)
      : X(d, std::clamp<Index>(m, 1,
                               kLanes<V> > 1     ? 16
                               : d >= kLargeSize ? 192
                                                 : 96)),
        whitened(d, X.columns),
        means(k, X.columns),
        stored(X.columns * std::max(d, k)),
        weights(X.columns),
        spoil(X.columns),
        variances(X.columns),
        scales(X.columns),
        latent(X.columns) {}

  // Read `count` rows, and set `spoil` to NaN for the bad ones and to 0 for the rest.
  void read(const Members<V>& members, const Field& rows, const Field& given, Index first,
            Index count) {
    const Index d = X.rows;
    members.read(rows, first * d, count * d, stored.data());
    transpose<V>(count, d, {stored.data(), d}, X);
    if (given) members.read(given, first, count, weights.data());
    for_vectors<V>(0, count, [&](Index c) {
      const Vec weight = given ? load(&weights[c]) : splat<Vec>(1);
      Vec bad = (weight >= 0) & is_finite(weight) ? Vec{} : splat<Vec>(kNaN);
      for (Index j = 0; j < d; j++) {
        Vec x = load(X[j] + c);
        if (given) store(X[j] + c, x = ((weight == 0) & !is_finite(x)) ? Vec{} : x);
        bad += x * 0;
      }
      store(&spoil[c], bad);
      store(&weights[c], weight);
    });
  }
};

template <class V>
class Predict {
 public:
  explicit Predict(const PredictArguments& a)
      : a_(a),
        m_(a.X.shape[0]),
        post_(a.post, true, outputs_at_once(a.post)),
        along_outputs_(kLanes<V> == 1 && post_.outputs >= 2 * kWidth),
        rows_(new_rows()) {}

  void operator()(const Members<V>& members, Index block = 0) {
    post_.read(members, block);
    V spoil{};
    for (Index factor = 0; factor < post_.factors; factor++) {
      post_.read_factor(members, factor);
      const Index length = (post_.d < 64 ? 16 : 1) * rows_.X.columns, tasks = ceil_div(m_, length);
      if (kLanes<V> > 1 || tasks <= 1) {
        spoil += predict(members, factor, rows_, 0, m_);
        continue;
      }
      Vector<V> spoils(tasks);
      a_.threads.run(tasks, kInf, [&] {
        return [&, rows = new_rows()](Index i) mutable {
          spoils[i] = predict(members, factor, rows, i * length, std::min(m_, (i + 1) * length));
        };
      });
      for (Index i = 0; i < tasks; i++) spoil += spoils[i];
    }
    if (block) return;
    members.write(a_.result.dof, post_.dof);
    members.write(a_.result.status, worst(post_.status, spoil == 0, yes<V>(), yes<V>()));
  }

 private:
  NewRows<V> new_rows() const {
    if (!along_outputs_) return {post_.d, post_.k, m_};
    NewRows<V> rows(post_.d, 0, m_);
    rows.means = Matrix<V>(kTileRows, post_.k);
    return rows;
  }

  // Write the predictions for a range of rows, and return NaN if any of them is bad.
  V predict(const Members<V>& members, Index factor, NewRows<V>& rows, Index first,
            Index last) const {
    const Index d = post_.d, outputs = post_.outputs;
    V spoil{};
    for (; first < last; first += rows.X.columns) {
      const Index count = std::min(rows.X.columns, last - first);
      rows.read(members, a_.X, a_.weights, first, count);
      for (Index i = 0; i < count; i++) spoil += rows.spoil[i];
      post_.whiten(rows.X, count, rows.whitened);
      std::copy_n(rows.spoil.data(), count, rows.variances.data());
      add_squares<V>(d, 0, count, rows.whitened, rows.variances.data());
      const V noise = post_.sigma[factor] * post_.sigma[factor];
      for_vectors<V>(0, count, [&](Index i) {
        const Vec variance = load(&rows.variances[i]), weight = load(&rows.weights[i]);
        store(&rows.scales[i], sqrt(a_.weights ? variance + noise / (weight == 0 ? Vec{} : weight)
                                               : variance + noise));
        store(&rows.latent[i], sqrt(variance));
      });
      if (along_outputs_) {
        write_along_outputs(members, rows, first, count);
        continue;
      }
      for (Index c = 0; c < outputs; c++) std::copy_n(rows.spoil.data(), count, rows.means[c]);
      add_product<V>(outputs, count, d, {post_.mean, 0, factor}, rows.X, rows.means);
      write(members, a_.result.mean, factor, rows, first, count,
            [&](Index i, Index c) { return rows.means[c][i]; });
      write(members, a_.result.scale, factor, rows, first, count,
            [&](Index i, Index c) { return rows.scales[i] * post_.spread[factor + c]; });
      write(members, a_.result.latent_scale, factor, rows, first, count,
            [&](Index i, Index c) { return rows.latent[i] * post_.spread[factor + c]; });
    }
    return spoil;
  }

  // Here `rows.means` holds a few rows of each result in turn, as they are stored.
  void write_along_outputs(const Members<V>& members, NewRows<V>& rows, Index first,
                           Index count) const {
    const Index k = post_.k, all = post_.all;
    Matrix<V>& strip = rows.means;
    for (Index top = 0; top < count; top += strip.rows) {
      const Index height = std::min(strip.rows, count - top);
      const Index from = (first + top) * all + post_.first;
      fill<V>(height, k, strip, [&](Index i, Index) { return rows.spoil[top + i] - Vec{}; });
      add_product<V>(height, k, post_.d, {rows.X, 0, top}, post_.mean, strip);
      members.write_columns(a_.result.mean, from, all, height, k, strip);
      auto write_scaled = [&](const Field& field, const V* unit) {
        fill<V>(height, k, strip,
                [&](Index i, Index c) { return unit[i] * load(&post_.spread[c]); });
        members.write_columns(field, from, all, height, k, strip);
      };
      write_scaled(a_.result.scale, &rows.scales[top]);
      write_scaled(a_.result.latent_scale, &rows.latent[top]);
    }
  }

  void write(const Members<V>& members, const Field& field, Index factor, NewRows<V>& rows,
             Index first, Index count, auto value) const {
    const Index k = post_.k;
    if (post_.factors > 1) {
      for (Index i = 0; i < count; i++) members.write(field, value(i, 0), (first + i) * k + factor);
      return;
    }
    for (Index c = 0; c < k; c++)
      for (Index i = 0; i < count; i++) rows.stored[i * k + c] = value(i, c);
    members.write(field, first * k, count * k, rows.stored.data());
  }

  const PredictArguments& a_;
  const Index m_;
  Factored<V> post_;
  const bool along_outputs_;  // whether the loops run along the outputs, and not the rows
  NewRows<V> rows_;
};

inline void predict(const Call& call) {
  const Field X = call.argument<Field>(1);
  const Index m = X.shape[0], d = X.shape[1];
  const PredictArguments a{call.argument<PosteriorFields>(0), X, call.argument<Field>(2),
                           call.result<PredictiveFields>(), threads_within(call, call.members)};
  for_output_blocks<Predict>(call, a, 100 + (m + 8.0) * (10 + d * (d + 16.0) / 16),
                             m * (2 + d / 16.0), m <= 64);
}

}  // namespace jaxblr::INSTRUCTION_SET
