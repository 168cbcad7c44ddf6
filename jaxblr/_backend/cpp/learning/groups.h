// The groups of one population in a common frame: `frame` and `groups` of `_learning/mixed.py`.
// A block holds consecutive groups, one in each lane of a vector.
#pragma once

#include <optional>

#include "linalg/dense.h"
#include "model/results.h"

namespace jaxblr::INSTRUCTION_SET::pooling {

// `accuracy.PoolingLimits`, which explains them.
struct PoolingLimits {
  const Call& call;
  double CONSTANT(min_noise), CONSTANT(accurate_noise), CONSTANT(accurate_noise_per_row),
      CONSTANT(rank_tolerance), CONSTANT(sensitivity);
};

// `mixed.Design`, and the entries (i, j) of the symmetric root that a point holds, in order.
struct Design {
  bool diagonal, reml, integrate;
  std::vector<long> varying;
  long q;
  std::vector<std::pair<long, long>> entries;
};

// The blocks, split into ranges for the threads. The ranges depend only on the number of blocks, so
// no sum depends on the number of threads.
struct Ranges {
  const Threads& threads;
  long blocks;

  long tasks() const { return std::clamp<long>(blocks / 32, 1, 32); }

  // Call f(task, first, last) for each range. `work` is about the cycles for each block.
  void run(double work, const std::function<void(long, long, long)>& f) const {
    threads.run(tasks(), work * blocks, [&] {
      return [&](long i) { f(i, blocks * i / tasks(), blocks * (i + 1) / tasks()); };
    });
  }

  // The totals over all groups of the `size` numbers to which add(first, last, sums) adds.
  Vector<double> total(long size, double work,
                       const std::function<void(long, long, Vec*)>& add) const {
    Dense parts(tasks(), size);
    run(work, [&](long task, long first, long last) {
      Vector<Vec> sums(size);
      add(first, last, sums.data());
      for (long i = 0; i < size; i++) parts[task][i] = sum(sums[i]);
    });
    Vector<double> totals(size);
    for (long task = 0; task < tasks(); task++) add_row(size, 1, parts[task], totals.data());
    return totals;
  }
};

// The stored summaries of one member of the batch. An invalid group reads as an empty one.
class Summaries {
 public:
  const long groups, d;

  Summaries(const SummaryFields& fields, long member)
      : groups(fields.status.size), d(fields.z.shape[1]), fields_(fields), member_(member) {}

  long blocks() const { return ceil_div(groups, kWidth); }

  // The groups of a block, among those of all the members that a field holds.
  Members<Vec> lanes(const Field& field, long block) const {
    const long first = field.start(member_) / field.size * groups;
    return {first + block * kWidth, first + groups};
  }

  Vec status(long block) const {
    Vec index{};
    for (int l = 0; l < kWidth; l++) index[l] = l;
    const Vec stored = lanes(fields_.status, block).read(fields_.status.unstacked());
    return index < double(groups - block * kWidth) ? stored : splat<Vec>(kInvalid);
  }

  // Read the triangle [R z; 0 residual], the count and the sum of the log weights.
  void read(long block, const Matrix<Vec>& rows, Vec& n, Vec& log_weight) const {
    auto from = [&](const Field& field, long height, long width, View<Vec> to) {
      lanes(field, block).read(field.unstacked(), 0, height, width, to);
    };
    from(fields_.R, d, d, rows), from(fields_.z, d, 1, {rows, 0, d});
    std::fill_n(rows[d], d, Vec{}), from(fields_.residual, 1, 1, {rows, d, d});
    from(fields_.count, 1, 1, {&n, 0}), from(fields_.log_weight, 1, 1, {&log_weight, 0});
    const Mask<Vec> valid = status(block) < kImproper;
    for (long i = 0; i <= d; i++)
      for (long j = 0; j <= d; j++) rows[i][j] = valid ? rows[i][j] : Vec{};
    n = valid ? n : Vec{}, log_weight = valid ? log_weight : Vec{};
  }

 private:
  const SummaryFields& fields_;
  const long member_;
};

// `mixed.Frame` without its spread, and `mixed.Groups`.
class Groups {
 public:
  const long d;
  Ranges ranges;  // it leaves out the empty groups at the end, which are usually padding
  Dense centre, R, inverse;
  double unit, noise_guess, condition = 0;
  bool determined;
  Vector<Vec> n, log_weight;
  double rows, count, total_log_weight;  // `count` is the number of groups that have rows
  std::optional<double> noise;           // the variance, if it is held

  Groups(const Summaries& summaries, const Design& design, const PoolingLimits& limits,
         double noise_floor, const Threads& threads)
      : d(summaries.d),
        ranges{threads, summaries.blocks()},
        n(ranges.blocks),
        log_weight(ranges.blocks),
        grams_(ranges.blocks, (d + 1) * (d + 2) / 2) {
    find_frame(summaries, design, limits, noise_floor);
    while (ranges.blocks > 1 && !any(n[ranges.blocks - 1] != 0)) ranges.blocks--;
    form_grams(limits.min_noise);
  }

  // The upper triangle of a block's Gram matrices of [X y], row by row.
  const Vec* gram(long block) const { return grams_[block]; }

 private:
  // It leaves each group's triangle where its Gram matrix will be.
  void find_frame(const Summaries& summaries, const Design& design, const PoolingLimits& limits,
                  double noise_floor) {
    Dense stack(ranges.tasks() * kWidth * (d + 1), d + 1);
    ranges.run(500 + 2.0 * d * d * d, [&](long task, long first, long last) {
      Triangle<Vec> form(d + 1, 0);
      Reflector<Vec> reflector(d + 1);
      const Matrix<Vec> own(d + 1, d + 1);
      for (long block = first; block < last; block++) {
        summaries.read(block, own, n[block], log_weight[block]);
        Vec* to = grams_[block];
        for (long i = 0; i <= d; i++) to = std::copy(own[i] + i, own[i] + d + 1, to);
        reflector.absorb(form, own, d + 1, limits.rank_tolerance);
      }
      for (long i = 0; i <= d; i++)
        for (long j = i; j <= d; j++)
          for (int l = 0; l < kWidth; l++)
            stack[(task * kWidth + l) * (d + 1) + i][j] = form.top[i][j][l];
    });
    enum { kRows, kCount, kLogWeight, kRss, kSpare, kSums };
    const Vector<double> totals = ranges.total(kSums, 20, [&](long first, long last, Vec* sums) {
      for (long block = first; block < last; block++) {
        sums[kRows] += n[block], sums[kCount] += n[block] > 0 ? splat<Vec>(1) : Vec{};
        sums[kLogWeight] += log_weight[block], sums[kSpare] += n[block];
        const Vec* pivot = grams_[block];
        for (long i = 0; i < d; pivot += d + 1 - i++)
          sums[kSpare] -= *pivot != 0 ? splat<Vec>(1) : Vec{};
        sums[kRss] += *pivot * *pivot;
      }
    });
    rows = totals[kRows], count = totals[kCount], total_log_weight = totals[kLogWeight];

    const Dense top = triangularized(std::move(stack));
    determined = rows > d && (count > 1 || design.varying.empty());
    const Dense roots = transposed(solved(top, identity(d)));
    for (long j = 0; j < d; j++) {
      const double inflation = column_norm(top, j) * column_norm(roots, j);
      determined &= inflation * limits.rank_tolerance < 1, condition = larger(condition, inflation);
    }
    const double size = column_norm(top, d);
    unit = size == 0 ? noise_floor : larger(top[d][d] / sqrt(rows), limits.rank_tolerance * size);
    const double within = totals[kRss] / totals[kSpare] / (unit * unit);
    noise_guess = totals[kSpare] > 0 ? std::clamp(within, limits.min_noise, 1.0) : 1;
    centre = solved(top, tabulate(d, 1, [&](long i, long) { return top[i][d]; }));
    R = tabulate(d, d, [&](long i, long j) { return top[i][j] / sqrt(larger(count, 1.0)); });
    inverse = solved(R, identity(d));
  }

  void form_grams(double min_noise) {
    // [X y] in the frame is [X y] T, and T is upper triangular.
    const Dense T = tabulate(d + 1, d + 1, [&](long i, long j) {
      return j < d ? (i < d ? inverse[i][j] : 0) : (i < d ? -centre[i][0] : 1) / unit;
    });
    ranges.run(100 + 1.0 * d * d * d, [&](long, long first, long last) {
      const Matrix<Vec> own(d + 1, d + 1);
      for (long block = first; block < last; block++) {
        Vec* at = grams_[block];
        for (long i = 0; i <= d; at += d + 1 - i++)
          for (long j = i; j <= d; j++)
            own[i][j] = sum_over(j + 1 - i, [&](long k) { return at[k] * T[i + k][j]; });
        at = grams_[block];
        for (long i = 0; i <= d; i++)
          for (long j = i; j <= d; j++)
            *at++ = sum_over(i + 1, [&](long k) { return own[k][i] * own[k][j]; });
        at[-1] += min_noise * n[block];
      }
    });
  }

  Matrix<Vec> grams_;
};

}  // namespace jaxblr::INSTRUCTION_SET::pooling
