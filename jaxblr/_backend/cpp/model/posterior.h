// What is computed from a posterior. `posterior.py`, `sample.py` and `interval.py` define it.
#pragma once

#include <unordered_map>

#include "model/factored.h"

namespace jaxblr::INSTRUCTION_SET {

enum class Quantity { mean, scale, std, cov, sigma_y, dof };

struct DescribeArguments {
  Quantity quantity;
  PosteriorFields post;
  Field result;
};

template <class V>
class Describe {
 public:
  explicit Describe(const DescribeArguments& a)
      : a_(a),
        post_(a.post,
              a.quantity == Quantity::scale || a.quantity == Quantity::std ||
                  a.quantity == Quantity::cov,
              outputs_at_once(a.post)),
        root_(post_.R.rows, post_.d),
        cov_(a.quantity == Quantity::cov ? post_.d : 1, post_.d),
        row_(post_.d) {}

  void operator()(const Members<V>& members, Index block = 0) {
    if (a_.quantity == Quantity::dof && block) return;
    post_.read(members, block, a_.quantity == Quantity::mean);
    const Index d = post_.d, k = post_.k;
    if (a_.quantity == Quantity::dof) return members.write(a_.result, post_.dof);
    if (a_.quantity == Quantity::cov) return write_covariances(members);
    if (a_.quantity == Quantity::sigma_y) {
      for (Index c = 0; c < k; c++) post_.sigma[c] *= post_.spread[c];
      return members.write(a_.result, post_.first, k, post_.sigma.data());
    }
    if (a_.quantity != Quantity::mean) find_scales(members);
    members.write_columns(a_.result, post_.first, post_.all, d, k, post_.mean);
  }

 private:
  // The scales or the SDs. They take the place of the means.
  void find_scales(const Members<V>& members) {
    for (Index factor = 0; factor < post_.factors; factor++) {
      unit_covariance(members, factor);
      for_vectors<V>(0, post_.d, [&](Index j) { store(&row_[j], sqrt(load(cov_[0] + j))); });
      if (post_.outputs == 1)
        spread_out<V>(factor);
      else
        for_vectors<V>(0, post_.k, [&](Index c) { spread_out<Vec>(c); });
    }
  }

  // From the scales at unit spread, for the output c or for a vector of outputs.
  template <class W>
  void spread_out(Index c) {
    const W spread = load_as<W>(&post_.spread[c]);
    const W wider = a_.quantity == Quantity::std ? inflate(spread, post_.dof - W{}, true) : spread;
    for (Index j = 0; j < post_.d; j++) {
      // A pinned weight has the SD 0 even where the others' are infinite.
      const W unit = row_[j] - W{}, value = unit * (unit == 0 ? spread : wider);
      std::memcpy(post_.mean[j] + c, &value, sizeof value);
    }
  }

  void write_covariances(const Members<V>& members) {
    const Index d = post_.d;
    for (Index c = 0; c < post_.k; c++) {
      const V spread = post_.spread[c];
      if (c % post_.outputs == 0) unit_covariance(members, c / post_.outputs);
      for (Index i = 0; i < d; i++) {
        for (Index j = 0; j < d; j++)
          row_[j] = inflate(cov_[i][j] * spread * spread, post_.dof, false);
        members.write(a_.result, ((post_.first + c) * d + i) * d, d, row_.data());
      }
    }
  }

  // The covariance at unit spread, or only its diagonal.
  void unit_covariance(const Members<V>& members, Index factor) {
    const Index d = post_.d;
    if (!post_.read_factor(members, factor)) return;
    root_.clear();
    cov_.clear();
    if (post_.T.full) transpose<V>(d, d, post_.T.root, root_);
    for (Index i = 0; i < d && !post_.T.full; i++) root_[i][i] = post_.T.diagonal[i];
    solve_transposed<V>(post_.R, post_.reciprocals.data(), d, root_, d);
    if (a_.quantity == Quantity::cov)
      add_product<V>(d, d, d, root_, root_, cov_);
    else
      add_squares<V>(d, 0, d, root_, cov_[0]);
  }

  const DescribeArguments& a_;
  Factored<V> post_;
  Matrix<V> root_, cov_;
  Vector<V> row_;
};

template <Quantity quantity>
void describe(const Call& call) {
  const DescribeArguments a{quantity, call.argument<PosteriorFields>(0), call.result<Field>()};
  const double d = a.post.mean.shape[0];
  for_output_blocks<Describe>(call, a, 50 + d * d * (2 + d / 16), 2 * d);
}

struct SampleArguments {
  PosteriorFields post;
  Field normal, log_ratio, draws;  // (K, D, draws), (draws, K) and (draws, D, K)
};

// Draws of the weights from standard normal ones: see `sample._weights`.
template <class V>
class Sample {
 public:
  explicit Sample(const SampleArguments& a)
      : a_(a),
        post_(a.post, true, outputs_at_once(a.post)),
        count_(a.normal.size / (post_.d * post_.all)),
        group_(kLanes<V> == 1 && post_.outputs >= 2 * kWidth ? 48 : 1),
        normal_(group_ > 1 ? post_.d : 0, kWidth),
        t_(post_.d, group_ * std::clamp<Index>(count_, 1, group_ > 1 ? kWidth : 64)),
        offsets_(post_.d, t_.columns),
        w_(std::max(post_.d, group_)) {}

  void operator()(const Members<V>& members, Index block = 0) {
    post_.read(members, block);
    const Index d = post_.d, most = t_.columns / group_;
    for (Index c = 0; c < post_.k; c += group_) {
      if (c % post_.outputs == 0) post_.read_factor(members, c / post_.outputs);
      const Index outputs = std::min(group_, post_.k - c);
      for (Index first = 0; first < count_; first += most) {
        const Index n = std::min(most, count_ - first);
        read_normals(members, post_.first + c, outputs, first, n);
        solve<V>(post_.R, post_.reciprocals.data(), d, t_, n * group_);
        offsets_.clear();
        post_.T.add_applied(t_, n * group_, offsets_);
        for (Index i = 0; i < n; i++)
          write(members, c, outputs, first + i, {offsets_, 0, i * group_});
      }
    }
  }

 private:
  // Draw i of the group's output c goes to the column i * group + c.
  void read_normals(const Members<V>& members, Index output, Index outputs, Index first, Index n) {
    const Index d = post_.d;
    for (Index c = 0; c < outputs; c++) {
      const Index from = (output + c) * d * count_ + first;
      members.read_columns(a_.normal, from, count_, d, n, group_ > 1 ? normal_ : t_);
      for (Index j = 0; j < normal_.rows; j++)
        for (Index i = 0; i < n; i++) t_[j][i * group_ + c] = normal_[j][i];
    }
  }

  // One draw of some outputs from c on.
  void write(const Members<V>& members, Index c, Index outputs, Index draw, View<V> offsets) {
    const Index d = post_.d, all = post_.all, output = post_.first + c;
    V* spread = w_.data();
    if (a_.log_ratio) members.read(a_.log_ratio, draw * all + output, outputs, spread);
    for (Index i = 0; i < outputs; i++) {
      const V log_ratio = a_.log_ratio ? spread[i] : V{};
      spread[i] = post_.spread[c + i];
      for (int l = 0; l < kLanes<V> && any(log_ratio != 0); l++)
        set_lane(spread[i], l, lane(spread[i], l) * exp(-lane(log_ratio, l) / 2));
    }
    if (group_ == 1) {
      const V only = spread[0];
      for (Index j = 0; j < d; j++) w_[j] = post_.mean[j][c] + only * offsets[j][0];
      return members.write_column(a_.draws, draw * d * all + output, all, d, w_.data());
    }
    fill<V>(d, outputs, offsets, [&](Index j, Index i) {
      return load(post_.mean[j] + c + i) + load(spread + i) * load(offsets[j] + i);
    });
    members.write_columns(a_.draws, draw * d * all + output, all, d, outputs, offsets);
  }

  const SampleArguments& a_;
  Factored<V> post_;
  const Index count_, group_;  // the draws of each output, and the outputs that are drawn together
  Matrix<V> normal_, t_, offsets_;
  Vector<V> w_;
};

inline void sample(const Call& call) {
  const SampleArguments a{call.argument<PosteriorFields>(0), call.argument<Field>(1),
                          call.argument<Field>(2), call.result<Field>()};
  const double d = a.post.mean.shape[0];
  for_output_blocks<Sample>(call, a, 50 + d * d + a.normal.size * (4 + d / 4), 0);
}

// See `student.interval`.
inline void interval(const Call& call) {
  struct Inputs {
    Field mean, scale, dof;
  };
  struct Ends {
    Field lower, upper;
  };
  const auto in = call.argument<Inputs>(0);
  const auto out = call.result<Ends>();
  const Field tails = call.argument<Field>(1);
  for_ranges(call.threads, call.members, 100 + 4.0 * in.mean.size, 1, [&] {
    // The members of a batch have few distinct degrees of freedom, and a quantile is costly.
    return [&, known = std::unordered_map<double, double>(), known_tail = kNaN](
               Index first, Index last) mutable {
      for (; first < last; first++) {
        const Members<double> member(first, last);
        const double tail = member.read(tails), dof = member.read(in.dof);
        if (tail != known_tail || known.size() > 4096) {
          known.clear();
          known_tail = tail;
        }
        double quantile = kNaN;
        if (tail > 0 && tail <= 0.5 && dof == dof) {
          auto [entry, fresh] = known.try_emplace(dof);
          if (fresh)
            entry->second = dof < kInf ? student_quantile(tail, dof) : normal_quantile(tail);
          quantile = entry->second;
        }
        constexpr Index kBlock = 256;
        double lower[kBlock], upper[kBlock];
        for (Index from = 0; from < in.mean.size; from += kBlock) {
          const Index count = std::min(kBlock, in.mean.size - from);
          member.read(in.mean, from, count, lower);
          member.read(in.scale, from, count, upper);
          for (Index i = 0; i < count; i++) {
            const double half = upper[i] == 0 && std::isinf(quantile) ? 0 : quantile * upper[i];
            upper[i] = lower[i] + half;
            lower[i] -= half;
          }
          member.write(out.lower, from, count, lower);
          member.write(out.upper, from, count, upper);
        }
      }
    };
  });
}

}  // namespace jaxblr::INSTRUCTION_SET
