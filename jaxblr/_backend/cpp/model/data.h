// Read the weighted rows [X Y] of a member: from rows, from a group of rows or from summaries.
#pragma once

#include "model/results.h"

namespace jaxblr::INSTRUCTION_SET {

// What rows add up to beside their products: see `summary.Observations`.
template <class V>
struct Tally {
  V count{}, log_weight{}, status{}, error{};
};

class Data {
 public:
  static constexpr Index kMaxBlock = 512, kMaxLaneBlock = 64;  // the most rows for one `load`

  Index d, k;
  RowFields rows;
  std::vector<SummaryFields> summaries;

  // For groups, member g has the rows order[starts[g]] to order[starts[g + 1] - 1] of `table`.
  const uint32_t *order = nullptr, *starts = nullptr;
  Index table = 0;
  double status = kOk;

  Data(const Call& call, size_t argument, bool summarized) {
    if (summarized) {
      for (Index i = 0; i < call.count<SummaryFields>(argument); i++)
        summaries.push_back(call.argument<SummaryFields>(argument, i));
      d = summaries.at(0).z.shape[0];
      k = summaries[0].z.shape[1];
      n_ = d * summaries.size();
    } else {
      rows = call.argument<RowFields>(argument);
      n_ = rows.X.shape[0];
      d = rows.X.shape[1];
      k = rows.y.shape.size() > 1 ? rows.y.shape[1] : 1;
    }
  }

  Index total_rows() const { return n_; }
  Index length(Index member) const { return order ? starts[member + 1] - starts[member] : n_; }

  // The same rows with no outputs.
  Data without_outputs() const {
    Data design = *this;
    design.k = 0;
    return design;
  }

  // Whether all members have the same X'WX.
  bool shares_X() const {
    return rows.X && !order && rows.X.shared() && rows.weights.shared() && rows.mask.shared();
  }

  // Write those of the `count` rows from `first` on that exist, and return how many do.
  Index load(Index member, Index first, Index count, View<double> to, Tally<double>& tally) const {
    if (!summaries.empty())
      return load_summaries(Members<double>(member, member + 1), first, count, to);
    auto one = [](Index) { return 1.0; };
    if (!rows.weights && !rows.mask && !order) {
      copy_rows(member, count, to, [=](Index i) { return first + i; }, one);
      tally.count += count;
      return count;
    }
    Index chosen[kMaxBlock];
    double roots[kMaxBlock + kWidth];
    count = choose(member, first, count, chosen, roots);
    tally.count += count;
    auto row = [&](Index i) { return chosen[i]; };
    if (order) member = table;
    if (!rows.weights) {
      copy_rows(member, count, to, row, one);
      return count;
    }
    LogSum<Vec> logs;
    store(roots + count, splat<Vec>(1));
    for (Index i = 0; i < count; i += kWidth) {
      logs.add(widen(roots + i));
      store(roots + i, sqrt(widen(roots + i)));
    }
    tally.log_weight += sum(logs.value());
    copy_rows(member, count, to, row, [&](Index i) { return roots[i]; });
    return count;
  }

  // The same for a vector of members that are not groups. A row that does not exist becomes zeros.
  // Without `with_X`, the columns of X are left as they are.
  void load(const Members<Vec>& members, Index first, Index count, View<Vec> to, Tally<Vec>& tally,
            bool with_X = true, Prefetch* fetch = nullptr) const {
    if (!summaries.empty()) {
      load_summaries(members, first, count, to);
      return;
    }
    if (with_X) members.read(rows.X, first * d, count, d, to.data, to.stride, fetch);
    members.read(rows.y, first * k, count, k, to.from(0, d));
    if (!rows.weights && !rows.mask) {
      tally.count += double(count);
      return;
    }
    Vec weights[kMaxLaneBlock], mask[kMaxLaneBlock], kept{};
    if (rows.weights) members.read(rows.weights, first, count, weights);
    if (rows.mask) members.read(rows.mask, first, count, mask);
    const Index begin = with_X ? 0 : d, end = d + k;
    if (!rows.weights) {
      for (Index i = 0; i < count; i++) {
        const Mask<Vec> live = mask[i] != 0;
        for (Vec *x = to[i] + begin, *last = to[i] + end; x < last; x++) *x = live ? *x : Vec{};
        kept += mask[i];
      }
      tally.count += kept;
      return;
    }
    LogSum<Vec> logs;
    for (Index i = 0; i < count; i++) {
      if (rows.mask) weights[i] = mask[i] != 0 ? weights[i] : Vec{};
      const Mask<Vec> live = weights[i] != 0;
      const Vec weight = live ? weights[i] : splat<Vec>(1), root = sqrt(weight);
      for (Vec *x = to[i] + begin, *last = to[i] + end; x < last; x++)
        *x = live ? *x * root : Vec{};
      logs.add(weight);
      kept += live ? splat<Vec>(1) : Vec{};
    }
    tally.count += kept;
    tally.log_weight += logs.value();
  }

  // The rows that exist among `count` from `first` on, and their weights.
  Index choose(Index member, Index first, Index count, Index* chosen, double* weights) const {
    Index kept = 0;
    if (order) {  // only rows that exist are in a group
      for (; kept < count; kept++) chosen[kept] = order[starts[member] + first + kept];
      for (Index i = 0; i < count && rows.weights; i++)
        convert(rows.weights, rows.weights.start(table) + chosen[i], 1, weights + i);
      return kept;
    }
    auto mask =
        rows.mask ? static_cast<const uint8_t*>(rows.mask.high) + rows.mask.start(member) : nullptr;
    if (rows.weights) {
      convert(rows.weights, rows.weights.start(member) + first, count, weights);
      for (Index i = 0; i < count; i++) {
        const double weight = weights[i];
        chosen[kept] = first + i;
        weights[kept] = weight;
        kept += (weight != 0) & (!mask || mask[first + i]);
      }
    } else {
      for (Index i = first; i < first + count; i++) {
        chosen[kept] = i;
        kept += !mask || mask[i];
      }
    }
    return kept;
  }

  // Where X goes on from a row, and how many bytes each row has.
  Prefetch following(Index member, Index row) const {
    if (!rows.X || order) return {};
    const Index bytes = rows.X.type == Type::f64 ? 8 : 4;
    return {reinterpret_cast<uintptr_t>(rows.X.high) + (rows.X.start(member) + row * d) * bytes,
            d * bytes};
  }

  // Add what summaries hold beside their rows.
  template <class V>
  void complete(const Members<V>& members, const Limits& limits, Tally<V>& tally, V* rss) const {
    std::fill_n(rss, k, V{});
    tally.status = splat<V>(status);
    for (const SummaryFields& summary : summaries) {
      tally.count += members.read(summary.count);
      tally.log_weight += members.read(summary.log_weight);
      tally.error = larger(tally.error, members.read(summary.error));
      tally.status = larger(tally.status, common_status(members, summary));
      for (Index c = 0; c < k; c++) {
        const V residual = members.read(summary.residual, c);
        rss[c] += residual * residual;
      }
    }
    if (!summaries.empty()) tally.error = limits.summary_error(tally.error, tally.count);
  }

 private:
  // `summary.common_status`.
  template <class V>
  static V common_status(const Members<V>& members, const SummaryFields& summary) {
    const V status = members.read(summary.status);
    Mask<V> lost{}, kept{};
    for (Index c = 0; c < summary.residual.size && any(status == kInvalid); c++) {
      const V residual = members.read(summary.residual, c);
      lost |= residual != residual;
      kept |= residual == residual;
    }
    return (lost & kept) ? V{} : status;
  }

  template <class V>
  Index load_summaries(const Members<V>& members, Index first, Index count, View<V> to) const {
    for (Index i = 0, length; i < count; i += length) {
      const SummaryFields& summary = summaries[(first + i) / d];
      const Index row = (first + i) % d;
      length = std::min(d - row, count - i);
      members.read(summary.R, row * d, length, d, to.from(i, 0));
      members.read(summary.z, row * k, length, k, to.from(i, d));
    }
    return count;
  }

  // Row i of the block is row(i) of the data times factor(i).
  void copy_rows(Index member, Index count, View<double> to, auto row, auto factor) const {
    copy(rows.X, member, d, count, to, row, factor, true);
    copy(rows.y, member, k, count, to.from(0, d), row, factor, false);
  }

  // With `whole`, it copies whole vectors, and so spills into the columns that follow.
  void copy(const Field& field, Index member, Index width, Index count, View<double> to, auto row,
            auto factor, bool whole) const {
    auto as = [&]<class T>(T) {
      const T* data = static_cast<const T*>(field.high) + field.start(member);
      Index i = 0;
      if (order)
        for (Index j = 0; j < count; j++) __builtin_prefetch(data + row(j) * width);
      if (whole) {
        // Reading whole vectors must not run past the member's last row.
        const Index padded = Matrix<double>::padded(width), last = n_ * width - padded;
        Index safe = count;
        while (safe > 0 && row(safe - 1) * width > last) safe--;
        if (padded == kWidth)
          for (; i < safe; i++) store(to[i], factor(i) * widen(data + row(i) * width));
        for (; i < safe; i++)
          for (Index c = 0; c < width; c += kWidth)
            store(to[i] + c, factor(i) * widen(data + row(i) * width + c));
      }
      if (width == 1)
        for (; i < count; i++) to[i][0] = factor(i) * data[row(i)];
      for (; i < count; i++)
        for (Index c = 0; c < width; c++) to[i][c] = factor(i) * data[row(i) * width + c];
    };
    if (field.type == Type::f32) return as(float{});
    if (field.type == Type::f64) return as(double{});
    for (Index i = 0; i < count; i++) {
      convert(field, field.start(member) + row(i) * width, width, to[i]);
      for (Index c = 0; c < width; c++) to[i][c] *= factor(i);
    }
  }

  Index n_;
};

// The number of stretches into which one member's rows are split, so that threads can share them.
// It depends on the shape alone. Each stretch pays for a whole triangle of its own.
inline Index stretches(Index n, Index d) {
  const double most = std::min({n * (d + 8.0) * (d + 8) / 4e6, n / (4.0 * d), 0x1p24 / d / d});
  return std::bit_floor<size_t>(std::clamp(most, 1.0, 32.0));
}

}  // namespace jaxblr::INSTRUCTION_SET
