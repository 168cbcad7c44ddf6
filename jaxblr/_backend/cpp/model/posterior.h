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
        post_(a.post, a.quantity == Quantity::scale || a.quantity == Quantity::std ||
                          a.quantity == Quantity::cov),
        root_(post_.R.rows, post_.d),
        cov_(a.quantity == Quantity::cov ? post_.d : 1, post_.d),
        row_(post_.d) {}

  void operator()(const Members<V>& members) {
    const long d = post_.d, k = post_.k;
    post_.read(members);
    if (a_.quantity == Quantity::dof) return members.write(a_.result, post_.dof);
    if (a_.quantity == Quantity::mean) return members.write(a_.result, 0, d, k, post_.mean);
    for (long c = 0; c < k; c++) {
      const V spread = post_.spread[c];
      if (a_.quantity == Quantity::sigma_y) {
        members.write(a_.result, post_.sigma[c] * spread, c);
        continue;
      }
      if (c % post_.outputs == 0) unit_covariance(members, c / post_.outputs);
      for (long i = 0; i < cov_.rows; i++) {
        const bool cov = a_.quantity == Quantity::cov;
        for (long j = 0; j < d; j++) {
          row_[j] = cov ? cov_[i][j] * spread * spread : sqrt(cov_[0][j]) * spread;
          if (a_.quantity != Quantity::scale) row_[j] = inflate(row_[j], post_.dof, !cov);
        }
        members.write_column(a_.result, cov ? (c * d + i) * d : c, cov ? 1 : k, d, row_.data());
      }
    }
  }

 private:
  // The covariance at unit spread, or only its diagonal.
  void unit_covariance(const Members<V>& members, long factor) {
    const long d = post_.d;
    post_.read_factor(members, factor);
    root_.clear();
    cov_.clear();
    if (post_.T.full) transpose<V>(d, d, post_.T.root, root_);
    for (long i = 0; i < d && !post_.T.full; i++) root_[i][i] = post_.T.diagonal[i];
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
  for_members<Describe>(call, a, d, 50 + d * d * (2 + d / 16));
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
        post_(a.post),
        count_(a.normal.size / (post_.d * post_.k)),
        t_(post_.d, std::clamp<long>(count_, 1, 64)),
        offsets_(post_.d, t_.columns),
        w_(post_.d) {}

  void operator()(const Members<V>& members) {
    const long d = post_.d, k = post_.k;
    post_.read(members);
    for (long c = 0; c < k; c++) {
      if (c % post_.outputs == 0) post_.read_factor(members, c / post_.outputs);
      for (long first = 0; first < count_; first += t_.columns) {
        const long n = std::min(t_.columns, count_ - first);
        if (n == count_) members.read(a_.normal, c * d * n, d, n, t_);
        for (long j = 0; j < d && n < count_; j++)
          members.read(a_.normal, (c * d + j) * count_ + first, n, t_[j]);
        solve<V>(post_.R, post_.reciprocals.data(), d, t_, n);
        offsets_.clear();
        post_.T.add_applied(t_, n, offsets_);
        for (long i = 0; i < n; i++) {
          V spread = post_.spread[c];
          if (a_.log_ratio) {
            const V log_ratio = members.read(a_.log_ratio, (first + i) * k + c);
            for (int l = 0; l < kLanes<V> && any(log_ratio != 0); l++)
              set_lane(spread, l, lane(spread, l) * exp(-lane(log_ratio, l) / 2));
          }
          for (long j = 0; j < d; j++) w_[j] = post_.mean[j][c] + spread * offsets_[j][i];
          members.write_column(a_.draws, (first + i) * d * k + c, k, d, w_.data());
        }
      }
    }
  }

 private:
  const SampleArguments& a_;
  Factored<V> post_;
  const long count_;
  Matrix<V> t_, offsets_;
  Vector<V> w_;
};

inline void sample(const Call& call) {
  const SampleArguments a{call.argument<PosteriorFields>(0), call.argument<Field>(1),
                          call.argument<Field>(2), call.result<Field>()};
  const double d = a.post.mean.shape[0];
  for_members<Sample>(call, a, d, 50 + d * d + a.normal.size * (4 + d / 4));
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
    return [&, known = std::unordered_map<double, double>(), known_tail = kNaN](long first,
                                                                                long last) mutable {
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
        constexpr long kBlock = 256;
        double lower[kBlock], upper[kBlock];
        for (long from = 0; from < in.mean.size; from += kBlock) {
          const long count = std::min(kBlock, in.mean.size - from);
          member.read(in.mean, from, count, lower);
          member.read(in.scale, from, count, upper);
          for (long i = 0; i < count; i++) {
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
