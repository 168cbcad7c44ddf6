// The Gram matrix of a member's weighted rows, in one pass over them.
#pragma once

#include "model/data.h"

namespace jaxblr::INSTRUCTION_SET {

// Lane l has `count` rows of a member, from the row first + l * step on.
struct RowRanges {
  // A longer sum must be made in parts, or its error would grow.
  static constexpr Index kShortest = kWidth, kLongest = 512;
  const Index* member;
  Index first, step, count;
};

// Sets the upper triangle of [X'X X'y], and y'y, for each range.
using FixedGram = void (*)(const Data&, const RowRanges&, View<Vec>, Vec&, Tally<Vec>&);

// From `fixed_gram.cc`: the function for so few features that all the sums fit the registers. It
// is null for other data.
FixedGram fixed_gram(const Data& data);

// Sums a range of rows, a block at a time, vectorised along the rows.
class GramAccumulator {
 public:
  Matrix<double> lower;    // X'X in its lower triangle, and then a row Y'X for each output
  Vector<double> squares;  // its entries from D on are the diagonal of Y'Y
  Tally<double> tally;

  GramAccumulator(const Data& data, bool shared)
      : lower(data.d + data.k, data.d + 1),
        squares(lower.rows),
        data_(data),
        shared_(shared),
        fixed_(shared ? nullptr : fixed_gram(data)),
        block_(block_rows(data, lower.rows), lower.rows) {}

  // Without `with_X`, it keeps X'X from the last call.
  void operator()(Index member, Index first, Index last, bool with_X = true) {
    const Index d = data_.d;
    for (Index i = with_X ? 0 : d; i < lower.rows; i++)
      for_vectors<double>(0, std::min(i, d) + 1, [&](Index c) { store(lower[i] + c, Vec{}); });
    if (!one_output()) squares.clear();
    tally = {};
    if (fixed_) first = add_in_lanes(member, first, last);
    for (; first < last; first += block_.rows) {
      stop_if_interrupted();
      const Index end = std::min(last, first + block_.rows);
      Index rows = 0;
      for (Index i = first; i < end; i += Data::kMaxBlock)
        rows += data_.load(member, i, std::min(Data::kMaxBlock, end - i), {block_, rows}, tally);
      add(rows, data_.following(member, end), end - first, with_X);
    }
    if (one_output()) squares[d] = lower[d][d];
  }

  void operator+=(const GramAccumulator& other) {
    for (Index i = 0; i < lower.rows; i++) {
      for (Index j = 0; j <= std::min(i, data_.d); j++) lower[i][j] += other.lower[i][j];
      squares[i] += other.squares[i];
    }
    tally.count += other.tally.count;
    tally.log_weight += other.tally.log_weight;
  }

 private:
  static constexpr Index kRowsInLane = 136;  // no power of two, or the lanes compete for cache sets

  static Index block_rows(const Data& data, Index columns) {
    const Index fitting = std::clamp<Index>(2560 / Matrix<double>::padded(columns), 64, 256);
    return std::clamp<Index>(data.total_rows(), 1, data.d >= kLargeSize ? 512 : fitting);
  }

  // Whether a single output is summed as one more feature.
  bool one_output() const { return lower.rows == data_.d + 1 && !shared_; }

  // Few features would leave most of a vector empty, so each lane takes some of the rows. It
  // returns the first row that is left.
  Index add_in_lanes(Index member, Index first, Index last) {
    const Members<Vec> same(member, member + 1);
    const Index d = data_.d;
    Vec sums[kMaxFixedFeatures + 1][kMaxFixedFeatures + 1];
    Tally<Vec> counted;
    for (Index count;
         (count = std::min(kRowsInLane, (last - first) / kWidth)) >= RowRanges::kShortest;
         first += count * kWidth) {
      fixed_(data_, {same.index, first, count, count}, {sums[0], kMaxFixedFeatures + 1}, sums[d][d],
             counted);
      for (Index i = 0; i <= d; i++)
        for (Index j = 0; j <= i; j++) lower[i][j] += sum(sums[j][i]);
      tally.count += sum(counted.count);
    }
    return first;
  }

  void add(Index rows, Prefetch next, Index length, bool with_X) {
    if (!rows) return;
    const Index d = data_.d, square = one_output() ? d + 1 : d;
    // Spread the fetching of the next block over the tiles, so that memory works all the while.
    if (next.step) {
      if (!tiles_)
        for (Index i = 0; i < square; i += kTileRows)
          tiles_ += ceil_div(std::min(i + kTileRows, square), kWidth * kTileVectors);
      next.address += 2048;
      next.step = with_X ? std::min<int>(64, int(next.step * length) / int(tiles_ * rows) + 1) : 0;
    }
    if (with_X) add_lower_gram(square, rows, block_, lower, &next);
    if (one_output()) return;
    add_product<double>(lower.rows - d, d, rows, {block_, 0, d}, block_, {lower, d});
    add_squares<double>(rows, d, lower.rows, block_, squares.data());
  }

  const Data& data_;
  bool shared_;
  FixedGram fixed_;
  Matrix<double> block_;
  Index tiles_ = 0;
};

// The sums of some members, each in its lane.
template <class V>
class Gram {
 public:
  Matrix<V> upper;    // [X'X X'Y], with only the upper triangle of X'X
  Vector<V> squares;  // its entries from D on are the diagonal of Y'Y
  Tally<V> tally;

  // If X is `shared`, X'X is summed only once, with whichever members a thread takes first. The
  // shape of a product decides the order of its sums, so X'Y then has products of its own.
  Gram(const Data& data, const Threads& threads, bool shared)
      : upper(data.d, data.d + data.k),
        squares(upper.columns),
        data_(data),
        threads_(threads),
        shared_(shared),
        fixed_(shared ? nullptr : fixed_gram(data)) {}

  void operator()(const Members<V>& members) {
    const bool with_X = !std::exchange(summed_X_, shared_);
    if constexpr (kLanes<V> > 1) {
      // With few features or rows, the work on each member is too little to vectorise alone.
      const Index d = data_.d, n = data_.total_rows();
      const bool little = d <= 12 || (d <= 16 && n * d <= kMostFetched) || n <= 32 || shared_;
      if (fixed_ && n >= RowRanges::kShortest && n <= RowRanges::kLongest)
        return fixed_(data_, {members.index, 0, 0, n}, upper, squares[d], tally);
      const bool in_parts = fixed_ && n > RowRanges::kLongest;
      if (little && !data_.order && !in_parts) return across_members(members, with_X);
    }
    if (parts_.empty()) parts_.emplace_back(data_, shared_);
    for (int l = 0; l < kLanes<V>; l++) {
      if (l < members.count) sum(members.index[l], with_X);
      place(parts_[0], l, with_X);
    }
  }

 private:
  void across_members(const Members<V>& members, bool with_X) {
    const Index n = data_.total_rows(), d = data_.d, columns = upper.columns;
    if (!block_.rows) {
      const Index fitting =
          std::clamp<Index>(20480 / sizeof(V) / columns / 8 * 8, 16, Data::kMaxLaneBlock);
      block_ = Matrix<V>(std::clamp<Index>(n, 1, fitting), columns);
      pace_fetching();
    }
    for (Index i = 0; i < d; i++)
      std::fill(upper[i] + (with_X ? i / 4 * 4 : d), upper[i] + columns, V{});
    squares.clear();
    tally = {};

    Prefetch next = data_.following(members.index[0] + kWidth, 0);
    for (Index first = 0; first < n; first += block_.rows) {
      const Index count = std::min(block_.rows, n - first);
      next.step = load_step_;
      data_.load(members, first, count, block_, tally, with_X || n > block_.rows, &next);
      next.step = tile_step_;
      for (Index i = 0; i < d; i += 4) {
        auto add = [&](Index left, Index right) {
          add_product<V>(std::min<Index>(4, d - i), right - left, count, {block_, 0, i},
                         {block_, 0, left}, {upper, i, left}, 1, &next);
        };
        if (with_X) add(i, shared_ ? d : columns);
        if (shared_) add(d, columns);
      }
      add_squares<V>(count, d, columns, block_, squares.data());
    }
  }

  // The next members' X is fetched all the while: up to 3/4 during the tiles, the rest in loads.
  void pace_fetching() {
    const Index d = data_.d, row_bytes = kWidth * data_.following(0, 0).step;
    if (!row_bytes || shared_ || data_.total_rows() * d > kMostFetched) return;
    Index tiles = 0;
    for (Index i = 0; i < d; i += 4) tiles += ceil_div(upper.columns - i, kTileVectors);
    tile_step_ = std::min<Index>(64, row_bytes * 3 / 4 / tiles);
    const Index square_bytes =
        std::min<Index>(64, kWidth * row_bytes / d);  // loaded for each fetch
    load_step_ = square_bytes * (row_bytes - tile_step_ * tiles) / row_bytes;
  }

  // The result is left in the first part.
  void sum(Index member, bool with_X) {
    const Index n = data_.length(member), count = n < 256 || shared_ ? 1 : stretches(n, data_.d);
    if (count == 1) return parts_[0](member, 0, n, with_X);
    while (Index(parts_.size()) < count) parts_.emplace_back(data_, shared_);
    threads_.run(count, kInf, [&] {
      return [&](Index i) { parts_[i](member, n * i / count, n * (i + 1) / count); };
    });
    for (Index i = 1; i < count; i++) parts_[0] += parts_[i];
  }

  void place(const GramAccumulator& sums, int l, bool with_X) {
    const Index d = data_.d, stride = upper.stride;
    for (Index first = 0; first < d; first += 16) {
      for (Index j = with_X ? first : d; j < upper.columns; j++) {
        const double *from = sums.lower[j] + first,
                     *last = sums.lower[j] + std::min({j + 1, d, first + 16});
        for (V* to = upper[first] + j; from < last; from++, to += stride) set_lane(*to, l, *from);
      }
    }
    for (Index c = d; c < upper.columns; c++) set_lane(squares[c], l, sums.squares[c]);
    set_lane(tally.count, l, sums.tally.count);
    set_lane(tally.log_weight, l, sums.tally.log_weight);
  }

  const Data& data_;
  const Threads& threads_;
  bool shared_, summed_X_ = false;
  Index load_step_ = 0, tile_step_ = 0;
  FixedGram fixed_;
  Matrix<V> block_;
  std::vector<GramAccumulator> parts_;
};

}  // namespace jaxblr::INSTRUCTION_SET
