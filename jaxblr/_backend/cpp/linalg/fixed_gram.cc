// The Gram matrices of a vector of ranges of rows, for each small number of features. The rows go
// from memory through a transposition into the sums, and all of that stays in registers.
#include "linalg/gram.h"

namespace jaxblr::INSTRUCTION_SET {
namespace {

// One stored array, in each range's lane.
template <class T>
class Lanes {
 public:
  // `width` is the number of entries in a row.
  Lanes(const Field& field, const RowRanges& ranges, Index width) {
    for (int l = 0; l < kWidth; l++)
      data_[l] = static_cast<const T*>(field.high) + field.start(ranges.member[l]) +
                 l * ranges.step * width + ranges.first * width;
    const Index size = ranges.count * width;
    next_ = reinterpret_cast<uintptr_t>(data_[0]) +
            (size <= kMostFetched ? kWidth * size * sizeof(T) : 0);
  }

  // The square of entries from one on. Meanwhile it fetches as much of the next ranges.
  [[gnu::always_inline]] void read(Index from, Vec (&square)[kWidth]) {
#pragma GCC unroll 8
    for (int l = 0; l < kWidth; l++) {
      square[l] = widen(data_[l] + from);
      if (l * kWidth * sizeof(T) % 64 == 0)
        __builtin_prefetch(reinterpret_cast<const void*>(next_ + l * kWidth * sizeof(T)), 0, 2);
    }
    next_ += kWidth * kWidth * sizeof(T);
    transpose(square);
  }

 private:
  const T* data_[kWidth];
  uintptr_t next_;
};

template <int D, class T>
void sum_rows(const Data& data, const RowRanges& ranges, View<Vec> upper, Vec& square,
              Tally<Vec>& tally) {
  const Index n = ranges.count;
  const bool masked = bool(data.rows.mask);
  Lanes<T> X(data.rows.X, ranges, D), y(data.rows.y, ranges, 1);
  Lanes<uint8_t> mask(masked ? data.rows.mask : data.rows.y, ranges, 1);
  Vec sums[D + 1][D + 1] = {}, count{};
  // The last square of rows ends with the data, and leaves out those that are counted already.
  for (Index done = 0; done < n; done += kWidth) {
    const Index first = std::min(done, n - kWidth);
    const bool partial = masked || first < done;
    Vec x[D][kWidth], targets[kWidth], live[kWidth] = {};
    y.read(first, targets);
    if (masked) mask.read(first, live);
#pragma GCC unroll 8
    for (int i = 0; i < kWidth; i++) {
      Vec row[D + 1];
#pragma GCC unroll 8
      for (int j = 0; j < D; j++) {
        const int entry = i * D + j;
        if (entry % kWidth == 0) X.read(first * D + entry, x[entry / kWidth]);
        row[j] = x[entry / kWidth][entry % kWidth];
      }
      row[D] = targets[i];
      if (partial) {
        const Vec exists = first + i < done ? Vec{} : masked ? live[i] : splat<Vec>(1);
        count += exists;
#pragma GCC unroll 8
        for (Vec& value : row) value = exists != 0 ? value : Vec{};
      }
#pragma GCC unroll 8
      for (int j = 0; j <= D; j++)
#pragma GCC unroll 8
        for (int c = j; c <= D; c++) sums[j][c] += row[j] * row[c];
    }
    if (!partial) count += double(kWidth);
  }
#pragma GCC unroll 8
  for (int j = 0; j < D; j++)
#pragma GCC unroll 8
    for (int c = j; c <= D; c++) upper[j][c] = sums[j][c];
  square = sums[D][D];
  tally = {.count = count};
}

}  // namespace

FixedGram fixed_gram(const Data& data) {
  const auto& [X, y, weights, mask, counts] = data.rows;
  const bool plain = X && !data.order && !weights && !X.low && !y.low && X.type == y.type;
  if (!plain || data.k != 1 || data.d > kMaxFixedFeatures) return nullptr;
  const Type type = X.type;
  FixedGram found = nullptr;
  with_size<kMaxFixedFeatures>(data.d, [&](auto D) {
    if (type == Type::f32) found = sum_rows<D(), float>;
    if (type == Type::f64) found = sum_rows<D(), double>;
  });
  return found;
}

}  // namespace jaxblr::INSTRUCTION_SET
