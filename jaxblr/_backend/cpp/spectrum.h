// A member's data in orthogonal rows: `components.Problem`, and `components.reduce` to make it.
#pragma once

#include <numeric>

#include "bidiagonal.h"
#include "data.h"

namespace jaxblr::INSTRUCTION_SET::single {

template <class V>
V or_one(V a) {
  return a == 0 ? splat<V>(1) : a;
}

// Unlike the definition, it keeps only the `rank` rows in which A is not zero.
struct Problem {
  long d, k, p;  // the numbers of weights, outputs and variances of weights
  long rank = 0;
  Matrix<double> A, Z;  // A is empty unless each column has its own variance
  Vector<double> spectrum, rss, floor, x_unit;
  std::vector<char> useful;  // whether a column of A is not zero
  double n = 0, y_unit = 1;
  std::optional<double> dof;

  Problem(const Data& data, bool each_column)
      : d(data.d),
        k(data.k),
        p(each_column ? d : 1),
        A(each_column ? data.total_rows() : 0, d),
        Z(k, data.total_rows()),
        spectrum(Z.columns),
        rss(k),
        floor(k),
        x_unit(p),
        useful(d) {}

  double spare() const { return n - rank; }

  double explained(long output) const {
    return std::inner_product(Z[output], Z[output] + rank, Z[output], 0.0);
  }

  double least_squares() const {
    double total = 0;
    for (long c = 0; c < k; c++)
      for (long i = 0; i < rank; i++) total += Z[c][i] * Z[c][i] / spectrum[i];
    return total / (k * std::max(rank, 1L));
  }
};

struct ReductionConstants {
  Limits limits;
  RotationConstants rotation;
  double noise_floor;

  bool by_jacobi(const Data& data) const { return data.total_rows() <= rotation.max_jacobi_rows; }
};

// V may be a vector only if Jacobi's method is used.
template <class V>
class Reduction {
 public:
  Mask<V> resolved{};

  Reduction(const ReductionConstants& constants, const Data& data, bool each_column)
      : constants_(constants),
        data_(data),
        d_(data.d),
        k_(data.k),
        z_(Matrix<V>::padded(d_)),
        each_column_(each_column),
        loaded_(data.total_rows(), d_ + k_),
        rows_(loaded_.rows, z_ + k_),
        norms_(rows_.columns),
        left_(rows_.columns),
        x_unit_(d_),
        spectrum_(rows_.rows),
        size_(k_),
        rss_(k_),
        floor_(k_),
        jacobi_(constants.rotation, constants.by_jacobi(data) ? rows_.rows : 0, d_) {
    if constexpr (kLanes<V> == 1)
      if (!constants.by_jacobi(data)) svd_.emplace(constants.rotation, rows_, d_, each_column);
  }

  void operator()(const Members<V>& members, const Basis<V>& T, const Matrix<V>& mean) {
    const double tolerance = constants_.limits.rank_tolerance, least = constants_.noise_floor;
    read(members), n_ -= T.flat_count;
    centre(T, mean);
    for (long j = 0; j < d_; j++)
      if (any(T.flat(j))) project_out(j, T.flat(j));
    rescale(T);
    if constexpr (kLanes<V> == 1)
      if (svd_) resolved = (*svd_)(rows_, count_, norms_.data(), tolerance, spectrum_.data());
    if (!svd_) resolved = jacobi_(rows_, count_, norms_.data(), tolerance, spectrum_.data());

    const V inverse = 1 / (y_unit_ * y_unit_);
    for (long c = 0; c < k_; c++) {
      V rss = rss_[c] * inverse, rank{};
      for (long i = 0; i < count_; i++) {
        rss += spectrum_[i] > 0 ? V{} : rows_[i][z_ + c] * rows_[i][z_ + c];
        rank += spectrum_[i] > 0 ? splat<V>(1) : V{};
      }
      const V size = or_one(size_[c] * inverse);
      const Mask<V> exact = rss <= tolerance * tolerance * size;
      floor_[c] = (exact | (n_ <= rank)) ? least * least * size : 1e-20 * rss / n_;
      rss_[c] = exact ? V{} : rss;
    }
  }

  // The problem of the member in one lane.
  void extract(int l, Problem& to) const {
    to.rank = 0, to.n = lane(n_, l), to.y_unit = lane(y_unit_, l);
    for (long i = 0; i < count_; i++) {
      if (!(lane(spectrum_[i], l) > 0)) continue;
      for (long j = 0; j < d_ && each_column_; j++) to.A[to.rank][j] = lane(rows_[i][j], l);
      for (long c = 0; c < k_; c++) to.Z[c][to.rank] = lane(rows_[i][z_ + c], l);
      to.spectrum[to.rank++] = lane(spectrum_[i], l);
    }
    for (long c = 0; c < k_; c++) to.rss[c] = lane(rss_[c], l), to.floor[c] = lane(floor_[c], l);
    for (long j = 0; j < to.p; j++)
      to.x_unit[j] = lane(x_unit_[j], l), to.useful[j] = lane(norms_[j], l) != 0;
  }

 private:
  void read(const Members<V>& members) {
    Tally<V> tally;
    if constexpr (kLanes<V> > 1) {
      data_.load(members, 0, count_ = rows_.rows, loaded_, tally);
    } else {
      count_ = 0;
      for (long first = 0; first < rows_.rows; first += Data::kMaxBlock)
        count_ += data_.load(members.index[0], first, std::min(Data::kMaxBlock, rows_.rows - first),
                             {loaded_, count_}, tally);
    }
    data_.complete(members, constants_.limits, tally, rss_.data());
    n_ = tally.count;
  }

  // Set the rows to [X T, Y - X mean], and measure their columns.
  void centre(const Basis<V>& T, const Matrix<V>& mean) {
    rows_.clear(), norms_.clear(), size_.clear();
    if (T.full) add_plain_product<V>(count_, d_, d_, loaded_, T.root, rows_);
    for (long i = 0; i < count_; i++) {
      const V* x = loaded_[i];
      for (long j = 0; j < d_ && !T.full; j++) rows_[i][j] = x[j] * T.diagonal[j];
      if (T.full) std::fill(rows_[i] + d_, rows_[i] + z_, V{});
      for (long c = 0; c < k_; c++) {
        V expected{};
        for (long j = 0; j < d_; j++) expected += x[j] * mean[j][c];
        rows_[i][z_ + c] = x[d_ + c] - expected, size_[c] += x[d_ + c] * x[d_ + c];
      }
    }
    add_squares<V>(count_, 0, rows_.columns, rows_, norms_.data());
    for (long c = 0; c < k_; c++) size_[c] = larger(size_[c], norms_[z_ + c]) + rss_[c];
  }

  // Project a flat column out of all columns, which integrates its weight out.
  void project_out(long j, Mask<V> flat) {
    V* dots = left_.data();
    left_.clear();
    for (long i = 0; i < count_; i++) add_multiple(rows_[i][j], rows_[i], 0, rows_.columns, dots);
    const V inverse = flat ? 1 / or_one(dots[j]) : V{};
    for (long i = 0; i < count_; i++)
      add_multiple(-rows_[i][j] * inverse, dots, 0, rows_.columns, rows_[i]);
  }

  // Drop the columns of which only rounding error is left, and bring A and Z near 1.
  void rescale(const Basis<V>& T) {
    V *left = left_.data(), largest{}, size{};
    left_.clear(), add_squares<V>(count_, 0, d_, rows_, left);
    for (long j = 0; j < d_; j++) {
      left[j] = sqrt(left[j]), norms_[j] = sqrt(norms_[j]);
      Mask<V> useful = left[j] > constants_.limits.rank_tolerance * norms_[j];
      useful &= !T.flat(j);
      left[j] = useful ? left[j] : V{}, norms_[j] = useful ? norms_[j] : V{};
      largest = larger(largest, left[j]);
    }
    for (long c = 0; c < k_; c++) size = larger(size, size_[c]);
    y_unit_ = sqrt(or_one(size));
    V* factors = left;
    for (long j = 0; j < d_; j++) {
      x_unit_[j] = or_one(each_column_ ? left[j] : largest);
      factors[j] = left[j] > 0 ? 1 / x_unit_[j] : V{}, norms_[j] *= factors[j];
    }
    std::fill_n(factors + z_, k_, 1 / y_unit_);
    for (long i = 0; i < count_; i++)
      for_vectors<V>(0, rows_.columns, [&](long c) {
        const Vec factor = load(factors + c);
        store(rows_[i] + c, factor == 0 ? Vec{} : factor * load(rows_[i] + c));
      });
  }

  const ReductionConstants& constants_;
  const Data& data_;
  const long d_, k_, z_;  // Z begins at column z_ of the rows
  const bool each_column_;
  long count_ = 0;  // of the rows that exist
  V n_{}, y_unit_{};
  Matrix<V> loaded_, rows_;
  Vector<V> norms_, left_, x_unit_, spectrum_, size_, rss_, floor_;
  Jacobi jacobi_;
  std::optional<BidiagonalSvd> svd_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
