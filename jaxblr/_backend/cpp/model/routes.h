// The two routes over a batch: Cholesky for every member, then Householder for the doubtful ones.
#pragma once

#include "linalg/gram.h"
#include "linalg/triangular.h"

namespace jaxblr::INSTRUCTION_SET {

// Feeds the rows of some members to a triangle. See `householder.triangularize`.
template <class V>
class Householder {
 public:
  Vector<V> norms;  // the squared norms of the columns of [X Y]
  Tally<V> tally;

  // The triangle has `outputs` columns of z.
  Householder(const Data& data, const Threads& threads, Index outputs)
      : norms(data.d + data.k),
        data_(data),
        threads_(threads),
        outputs_(outputs),
        loaded_(std::clamp<Index>(data.total_rows(), 1,
                                  kLanes<V> > 1         ? 32
                                  : data.d < kLargeSize ? 128
                                                        : 256),
                data.d + data.k),
        rows_(kLanes<V> > 1 ? loaded_.rows : 0, loaded_.columns),
        block_(loaded_.rows, data.d + outputs),
        reflector_(data.d + outputs) {}

  // `transform(rows, count, to)` gives the rows that are added, in `to` or in place.
  template <class Transform>
  void operator()(const Members<V>& members, Triangle<V>& form, double tolerance,
                  const Transform& transform) {
    Index n = 0;
    for (Index member : members.index) n = std::max(n, data_.length(member));
    if constexpr (kLanes<V> == 1) {
      if (stretches(n, data_.d) > 1) return by_stretches(members, n, form, tolerance, transform);
    }
    for_blocks(members, 0, n, transform,
               [&](View<V> rows, Index count) { reflector_.absorb(form, rows, count, tolerance); });
  }

 private:
  void for_blocks(const Members<V>& members, Index first, Index last, const auto& transform,
                  auto use) {
    norms.clear();
    tally = {};
    for (; first < last; first += loaded_.rows) {
      stop_if_interrupted();
      const Index count = load(members, first, std::min(last, first + loaded_.rows));
      View<V> rows(rows_[0], rows_.stride);
      if constexpr (kLanes<V> == 1) rows = loaded_;
      add_squares<V>(count, 0, loaded_.columns, rows, norms.data());
      use(transform(rows, count, View<V>(block_)), count);
    }
  }

  // Members with fewer rows than the others get rows of zeros.
  Index load(const Members<V>& members, Index first, Index last) {
    if constexpr (kLanes<V> > 1) {
      if (!data_.order) {
        data_.load(members, first, last - first, rows_, tally);
        return last - first;
      }
    }
    Index counts[kLanes<V>] = {}, longest = 0;
    for (int l = 0; l < members.count; l++) {
      Tally<double> one;
      const Index wanted = std::min(last, data_.length(members.index[l])) - first;
      if (wanted > 0) counts[l] = data_.load(members.index[l], first, wanted, loaded_, one);
      longest = std::max(longest, counts[l]);
      set_lane(tally.count, l, lane(tally.count, l) + one.count);
      set_lane(tally.log_weight, l, lane(tally.log_weight, l) + one.log_weight);
      if constexpr (kLanes<V> > 1)
        for (Index i = 0; i < counts[l]; i++)
          for (Index c = 0; c < loaded_.columns; c++) set_lane(rows_[i][c], l, loaded_[i][c]);
    }
    if constexpr (kLanes<V> > 1)
      for (int l = 0; l < kLanes<V>; l++)
        for (Index i = counts[l]; i < longest; i++)
          for (Index c = 0; c < loaded_.columns; c++) set_lane(rows_[i][c], l, 0);
    return longest;
  }

  // Threads shorten stretches of rows to triangles. Only the last step judges the rank.
  void by_stretches(const Members<V>& members, Index n, Triangle<V>& form, double tolerance,
                    const auto& transform) {
    const Index count = stretches(n, data_.d);
    std::vector<std::optional<std::pair<Householder, Triangle<V>>>> parts(count);
    threads_.run(count, kInf, [&] {
      return [&](Index i) {
        auto& part =
            parts[i].emplace(Householder(data_, threads_, outputs_), Triangle<V>(form.d, form.k));
        part.first.for_blocks(members, n * i / count, n * (i + 1) / count, transform,
                              [&](View<V> rows, Index count) {
                                part.first.reflector_.absorb(part.second, rows, count, 0);
                              });
      };
    });
    Triangle<V> whole(form.d, form.k);
    norms.clear();
    tally = {};
    for (auto& part : parts) {
      auto& [source, triangle] = *part;
      reflector_.absorb(whole, triangle.top, form.d, 0);
      for (Index c = 0; c < form.k; c++) form.rss[c] += triangle.rss[c];
      for (Index c = 0; c < loaded_.columns; c++) norms[c] += source.norms[c];
      tally.count += source.tally.count;
      tally.log_weight += source.tally.log_weight;
    }
    reflector_.absorb(form, whole.top, form.d, tolerance);
    for (Index c = 0; c < form.k; c++) form.rss[c] += whole.rss[c];
  }

  const Data& data_;
  const Threads& threads_;
  Index outputs_;
  Matrix<double> loaded_;
  Matrix<V> rows_, block_;
  Reflector<V> reflector_;
};

// Route<V> is built from `arguments`. Its `by_cholesky(members, gram)` writes the results and says
// which lanes it trusts, and its `by_householder(members, householder)` writes them for any input.
template <template <class> class Route, class Arguments>
class TwoRoutes {
 public:
  static void run(const Call& call, const Arguments& arguments, const Data& data, Index members,
                  bool cholesky) {
    const Index d = data.d, n = data.order ? data.total_rows() / members : data.total_rows();
    const bool shared = data.shares_X() && members > 1;
    const double work = 100 + (n + 2.0 * d) * (4 + d * (d + 2.0 * data.k) / kWidth / 2);
    // Long members gain nothing from lanes, and one at a time they make more tasks.
    const bool lanes = suits_lanes(members, d) &&
                       (n <= 256 + 16 * d || shared || (d <= kWidth && members >= 8 * kWidth));
    for_ranges(call.threads, members, work, lanes ? kWidth : 1, [&] {
      return TwoRoutes(arguments, data, threads_within(call, data.order ? 1 : members), lanes,
                       cholesky, shared);
    });
  }

  void operator()(Index first, Index last) {
    if (!cholesky_)
      for (Index member = first; member < last; member++) redo(member);
    else if (lanes_)
      attempt(many_, first, last);
    else
      attempt(one_, first, last);
    if (waiting_.count) {
      with_care(many_, waiting_);
      waiting_ = {};
    }
  }

 private:
  // Buffers are made on first use, since most calls need only some of them.
  template <class V>
  struct Workspace {
    std::optional<Route<V>> route;
    std::optional<Gram<V>> gram;
    std::optional<Householder<V>> householder;
  };

  TwoRoutes(const Arguments& arguments, const Data& data, const Threads& threads, bool lanes,
            bool cholesky, bool shared)
      : arguments_(arguments),
        data_(data),
        threads_(threads),
        lanes_(lanes),
        cholesky_(cholesky),
        shared_(shared) {}

  template <class V>
  void attempt(Workspace<V>& space, Index first, Index last) {
    if (!space.route) space.route.emplace(arguments_);
    if (!space.gram) space.gram.emplace(data_, threads_, shared_);
    for (; first < last; first += kLanes<V>) {
      const Members<V> members(first, last);
      (*space.gram)(members);
      const V doubt = space.route->by_cholesky(members, *space.gram) ? V{} : splat<V>(1);
      for (int l = 0; l < members.count; l++)
        if (lane(doubt, l)) redo(first + l);
    }
  }

  // Short members wait until they fill the lanes of a vector.
  void redo(Index member) {
    const Index n = data_.length(member);
    if (!lanes_ || n > (data_.d <= 16 ? 1024 : 32))
      return with_care(one_, Members<double>(member, member + 1));
    waiting_.add(member);
    if (waiting_.full()) {
      with_care(many_, waiting_);
      waiting_ = {};
    }
  }

  template <class V>
  void with_care(Workspace<V>& space, const Members<V>& members) {
    if (!space.route) space.route.emplace(arguments_);
    if (!space.householder) space.householder.emplace(data_, threads_, space.route->outputs());
    space.route->by_householder(members, *space.householder);
  }

  const Arguments& arguments_;
  const Data& data_;
  const Threads& threads_;  // for the stretches of one member
  bool lanes_, cholesky_, shared_;
  Workspace<Vec> many_;
  Workspace<double> one_;
  Members<Vec> waiting_;
};

}  // namespace jaxblr::INSTRUCTION_SET
