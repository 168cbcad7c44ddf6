// The operations that make a summary. `_model/reduction.py` defines them.
#pragma once

#include <numeric>

#include "model/routes.h"

namespace jaxblr::INSTRUCTION_SET {

struct SavedSummary {
  Field R, z, status;
};

struct SummaryArguments {
  Limits limits;
  Data data;
  SummaryFields summary;
  SavedSummary saved;
  Index offset = 0;  // of the first member among the results
};

template <class V>
class Summarize {
 public:
  explicit Summarize(const SummaryArguments& a)
      : a_(a),
        d_(a.data.d),
        k_(a.data.k),
        form_(d_, k_),
        back_(d_, k_),
        norms_(d_ + k_),
        rest_(k_),
        spoils_(k_) {}

  Index outputs() const { return k_; }

  Mask<V> by_cholesky(const Members<V>& members, const Gram<V>& gram) {
    const Matrix<V>& A = form_.top;
    const V condition = factorize(gram);
    V n{};
    for (int l = 0; l < kLanes<V>; l++) set_lane(n, l, a_.data.length(members.index[l]));
    const V error = a_.limits.rounding(n);
    Mask<V> trusted = a_.limits.well_conditioned(condition, error);
    for (Index c = 0; c < k_; c++) {
      V rss = norms_[d_ + c] = gram.squares[d_ + c], magnitude = rss;
      for (Index j = 0; j < d_; j++) {
        rss -= A[j][d_ + c] * A[j][d_ + c];
        magnitude += norms_[j] * back_.u[j][c] * back_.u[j][c];
      }
      form_.rss[c] = rss;
      trusted &= a_.limits.keeps_residual(error, magnitude, rss) | !is_finite(norms_[d_ + c]);
    }
    form_.dropped = V{};
    return trusted & write(members, gram.tally);
  }

  void by_householder(const Members<V>& members, Householder<V>& householder) {
    form_.clear();
    householder(members, form_, a_.limits.rank_tolerance,
                [](View<V> rows, Index, View<V>) { return rows; });
    std::copy_n(householder.norms.data(), d_ + k_, norms_.data());
    write(members, householder.tally);
  }

 protected:
  // It returns the squared condition number.
  V factorize(const Gram<V>& gram) {
    Matrix<V>& A = form_.top;
    for (Index i = 0; i < d_; i++) {
      std::copy(gram.upper[i] + i, gram.upper[i] + d_ + k_, A[i] + i);
      norms_[i] = A[i][i];
    }
    cholesky(A, d_, d_ + k_, form_.reciprocals.data());
    back_(form_, d_, k_);
    V condition{};
    for (Index j = 0; j < d_; j++) condition += norms_[j] * back_.variances[j];
    return condition;
  }

  // The status that all the outputs have at least.
  V common_status(const Tally<V>& tally) const {
    V common = tally.status;
    for (Index j = 0; j < d_; j++) common = a_.limits.column_status(common, norms_[j]);
    return common;
  }

  // Write the fields that have one entry.
  void write_totals(const Members<V>& members, const Tally<V>& tally, V status, V spoil) const {
    const SummaryFields& out = a_.summary;
    const V error = larger(splat<V>(a_.limits.storage_error), tally.error);
    members.write(out.status, status);
    members.write(a_.saved.status, status);
    members.write(out.count, tally.count * spoil);
    members.write(out.log_weight, tally.log_weight);
    members.write(out.error, sqrt(error * error + form_.dropped) * spoil);
    members.write(out.copies, splat<V>(1));
  }

  // See `reduction._stored`. It returns whether the summary is OK but for its invalid outputs.
  Mask<V> write(Members<V> members, Tally<V> tally) {
    a_.data.complete(members, a_.limits, tally, rest_.data());
    const V common = common_status(tally);
    auto status_of = [&](Index c) {
      return a_.limits.column_status(common, norms_[d_ + c] + rest_[c]);
    };
    V status = common;
    for (Index c = 0; c < k_; c++) status = larger(status, status_of(c));
    const bool spoilt = any(status == kInvalid);
    Mask<V> kept = status != kInvalid;
    for (Index c = 0; c < k_; c++) {
      spoils_[c] = splat<V>(1);
      if (!spoilt) continue;
      spoils_[c] = nan_unless<V>((status != kInvalid) | (status_of(c) == kOk));
      kept |= status_of(c) == kOk;
      for (Index i = 0; i < d_; i++) form_.top[i][d_ + c] *= spoils_[c];
    }
    const V spoil = nan_unless<V>(kept);
    for (Index i = 0; i < d_ && spoilt; i++) scale_row(form_.top[i], 0, d_ + k_, spoil);

    const SummaryFields& out = a_.summary;
    for (Index& index : members.index) index += a_.offset;
    for (const SavedSummary& to : {SavedSummary{out.R, out.z, out.status}, a_.saved}) {
      if (!to.R) continue;
      members.write(to.R, 0, d_, d_, form_.top);
      members.write(to.z, 0, d_, k_, {form_.top, 0, d_});
    }
    for (Index c = 0; c < k_; c++)
      members.write(out.residual, sqrt(form_.rss[c] + rest_[c]) * spoils_[c], c);
    const V zero{};
    members.write(out.cross, 0, d_ * k_, &zero, 0);
    members.write(out.rss, 0, k_, &zero, 0);
    write_totals(members, tally, status, spoil);
    if (spoilt) form_.clear();  // the Cholesky route counts on zeros below the diagonal
    return kept & (status != kIllConditioned);
  }

  const SummaryArguments& a_;
  const Index d_, k_;
  Triangle<V> form_;
  BackSubstitution<V> back_;
  Vector<V> norms_, rest_, spoils_;
};

// From `outputs.cc`. It does nothing, and says so, unless many outputs share one factor.
bool summarize_in_blocks(const Call& call, const SummaryArguments& arguments, bool cholesky);

inline void summarize(const Call& call) {
  const bool summarized = call.constant("summarized");
  const SummaryArguments a{Limits{call}, Data(call, 0, summarized), call.result<SummaryFields>(),
                           call.saved<SavedSummary>()};
  const bool cholesky = !summarized && a.data.total_rows() > a.data.d;
  if (summarize_in_blocks(call, a, cholesky)) return;
  TwoRoutes<Summarize, SummaryArguments>::run(call, a, a.data, call.members, cholesky);
}

// Sort the numbers of the rows that exist by their group. Returns whether every id was in range.
inline bool sort_rows(const Data& data, const Field& ids, Index table,
                      std::vector<uint32_t>& starts, uint32_t* order) {
  const Index n = data.total_rows(), groups = starts.size() - 2;
  bool known = true;
  auto for_rows = [&](auto f) {
    Index chosen[Data::kMaxBlock];
    double values[Data::kMaxBlock];
    for (Index first = 0; first < n; first += Data::kMaxBlock) {
      const Index length = std::min(Data::kMaxBlock, n - first),
                  count = data.choose(table, first, length, chosen, values);
      convert(ids, ids.start(table) + first, length, values);
      for (Index i = 0; i < count; i++) {
        const double id = values[chosen[i] - first];
        if (id >= 0 && id < groups)
          f(chosen[i], Index(id));
        else
          known = false;
      }
    }
  };
  std::fill(starts.begin(), starts.end(), 0);
  for_rows([&](Index, Index id) { starts[id + 2]++; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for_rows([&](Index row, Index id) { order[starts[id + 1]++] = row; });
  return known;
}

inline void summarize_groups(const Call& call) {
  const Data rows(call, 0, false);
  if (rows.total_rows() > UINT32_MAX)
    throw std::length_error(
        "summarize_groups takes under 2^32 rows. Merge the results for parts of them.");
  SummaryArguments a{Limits{call}, rows, call.result<SummaryFields>(), call.saved<SavedSummary>()};
  const Index groups = a.summary.status.size;
  auto& [R, z, residual, cross, rss, count, log_weight, error, status, copies] = a.summary;
  for (Field* field : {&R, &z, &residual, &cross, &rss, &count, &log_weight, &error, &status,
                       &copies, &a.saved.R, &a.saved.z, &a.saved.status})
    *field = field->unstacked();
  std::vector<uint32_t> starts(groups + 2);
  const std::unique_ptr<uint32_t[]> order(new uint32_t[rows.total_rows() + 1]);
  for (Index table = 0; table < call.members; table++) {
    a.data.status =
        sort_rows(rows, call.argument<Field>(1), table, starts, order.get()) ? kOk : kInvalid;
    a.data.order = order.get();
    a.data.starts = starts.data();
    a.data.table = table;
    a.offset = table * groups;
    TwoRoutes<Summarize, SummaryArguments>::run(call, a, a.data, groups, true);
  }
}

struct DiscountArguments {
  Limits limits;
  SummaryFields summary;
  Field factor;
  SummaryFields result;
};

template <class V>
class Discount {
 public:
  explicit Discount(const DiscountArguments& a)
      : a_(a),
        d_(a.summary.z.shape[0]),
        k_(a.summary.z.shape[1]),
        rows_(d_ + 1, d_ + k_),
        norms_(d_ + k_) {}

  void operator()(const Members<V>& members) {
    const SummaryFields &in = a_.summary, &out = a_.result;
    V factor = members.read(a_.factor);
    const Mask<V> valid = (factor >= 0) & (factor < kInf);
    factor *= nan_unless<V>(valid);
    members.read(in.R, 0, d_, d_, rows_);
    members.read(in.z, 0, d_, k_, {rows_, 0, d_});
    std::fill_n(rows_[d_], d_, V{});
    members.read(in.residual, 0, k_, rows_[d_] + d_);
    for (Index i = 0; i <= d_; i++) scale_row(rows_[i], 0, d_ + k_, sqrt(factor));
    norms_.clear();
    add_squares<V>(d_ + 1, 0, d_ + k_, rows_, norms_.data());

    const double big = a_.limits.largest * a_.limits.largest;
    Mask<V> storable = yes<V>();
    for (Index c = 0; c < d_ + k_; c++) {
      storable &= norms_[c] < big;
      for (Index i = 0; i <= d_; i++) rows_[i][c] = norms_[c] < 4 / big ? V{} : rows_[i][c];
    }
    members.write(out.R, 0, d_, d_, rows_);
    members.write(out.z, 0, d_, k_, {rows_, 0, d_});
    members.write(out.residual, 0, k_, rows_[d_] + d_);
    const V zero = 0 * factor;
    members.write(out.cross, 0, d_ * k_, &zero, 0);
    members.write(out.rss, 0, k_, &zero, 0);
    members.write(out.count, members.read(in.count) * factor);
    members.write(out.log_weight, members.read(in.log_weight) * factor);
    members.write(out.error, members.read(in.error));
    members.write(out.copies, splat<V>(1));
    members.write(out.status, worst(members.read(in.status), valid, yes<V>(), storable));
  }

 private:
  const DiscountArguments& a_;
  const Index d_, k_;
  Matrix<V> rows_;
  Vector<V> norms_;
};

inline void discount(const Call& call) {
  const DiscountArguments a{Limits{call}, call.argument<SummaryFields>(0), call.argument<Field>(1),
                            call.result<SummaryFields>()};
  for_members<Discount>(call, a, a.summary.z.shape[0], 100 + 4.0 * a.summary.R.size);
}

}  // namespace jaxblr::INSTRUCTION_SET
