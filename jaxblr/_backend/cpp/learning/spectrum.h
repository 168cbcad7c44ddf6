// One output's data in independent rows. `_learning/spectrum.py` defines it.
#pragma once

#include "model/bidiagonal.h"
#include "model/data.h"

namespace jaxblr::INSTRUCTION_SET::single {

template <class V>
V or_one(V a) {
  return a == 0 ? splat<V>(1) : a;
}

template <class V>
V count_if(Mask<V> mask) {
  return mask ? splat<V>(1) : V{};
}

template <class V>
struct Misfit {
  V log_det, squares;
};

// For independent rows, the log of `first` times their variances, and the sum of their squares over
// those. Products of two variances stay in range, which spares logarithms and divisions.
template <class V>
[[gnu::always_inline]] inline Misfit<V> misfit_of(Index count, const V* squares, V first,
                                                  auto variance) {
  V exponent{}, product = first, sum{};
  Index i = 0;
  for (; i + 1 < count; i += 2) {
    const V a = variance(i), b = variance(i + 1);
    product = mantissa(product, exponent) * (a * b);
    sum += (squares[i] * b + squares[i + 1] * a) / (a * b);
  }
  if (i < count) {
    product = mantissa(product, exponent) * variance(i);
    sum += squares[i] / variance(i);
  }
  return {log(product) + exponent * std::numbers::ln2, sum};
}

// `spectrum.constants`.
struct ReductionConstants {
  const Call& call;
  Limits limits{call};
  RotationConstants rotation{call};
  double CONSTANT(noise_floor), CONSTANT(least_column), CONSTANT(gap), CONSTANT(spare_share);

  bool few_rows(const Data& data) const { return data.total_rows() <= rotation.max_jacobi_rows; }
};

// What a search over one scale needs of `spectrum.Reduced`.
template <class V>
class Spectrum {
 public:
  const Index d;
  Index count = 0;              // of the rows that exist
  Vector<V> spectrum, squares;  // `squares` are those of z, and 0 where the spectrum is
  V n{}, rss{}, floor{}, y_unit{}, rank{};
  V columns{};    // how many of those of A are not 0
  V shortness{};  // the sum of the inverses of their squares

  Spectrum(const ReductionConstants& constants, Index d, Index rows)
      : d(d), spectrum(rows), squares(rows), constants_(constants) {}

  V spare() const { return n - rank; }

  V explained() const {
    V total{};
    for (Index i = 0; i < count; i++) total += squares[i];
    return total;
  }

  V least_squares() const {
    V total{};
    for (Index i = 0; i < count; i++) total += squares[i] / or_one(spectrum[i]);
    return total / larger(rank, splat<V>(1));
  }

  // `spectrum.of_rows`, which moves the squares of the empty rows into rss.
  void tally() {
    const double tolerance = constants_.limits.rank_tolerance, least = constants_.noise_floor;
    rank = V{};
    for (Index i = 0; i < count; i++) {
      const Mask<V> live = spectrum[i] > 0;
      const V square = squares[i];
      squares[i] = live ? square : V{};
      rss += live ? V{} : square;
      rank += count_if<V>(live);
    }
    const Mask<V> exact = rss <= tolerance * tolerance;
    floor = (exact | (n <= rank)) ? splat<V>(least * least) : 1e-20 * rss / n;
    rss = exact ? V{} : rss;
  }

  // `spectrum.repeats`.
  V repeats(double tolerance, double hidden_columns = 0) const {
    const double gap = constants_.gap * constants_.gap;
    if (!any(rss <= tolerance * tolerance + 2 * gap)) return V{};
    V total{}, faint_rows{}, faint_squares{}, of_faint{}, of_clear{}, highest_faint{},
        lowest_clear = splat<V>(kInf);
    for (Index i = 0; i < count; i++) total += spectrum[i];
    for (Index i = 0; i < count; i++) {
      const V e = spectrum[i];
      const Mask<V> faint = (e > 0) & (e <= gap * total / rank), clear = (e > 0) & !faint;
      faint_rows += count_if<V>(faint);
      faint_squares += faint ? squares[i] : V{};
      const V share = smaller(tolerance * tolerance * columns / or_one(shortness * e), V{} + gap);
      of_faint += faint ? share * squares[i] : V{};
      of_clear += clear ? share * squares[i] : V{};
      highest_faint = faint ? larger(highest_faint, e) : highest_faint;
      lowest_clear = clear ? smaller(lowest_clear, e) : lowest_clear;
    }
    const Mask<V> apart =
        (faint_rows > 0) & (highest_faint <= gap * lowest_clear) & (2 * faint_rows <= rank);
    const V clear_rows = apart ? rank - faint_rows : rank, extra = n - clear_rows;
    const Mask<V> vanishes =
        (rss <= tolerance * tolerance + of_clear + (apart ? V{} : of_faint)) &
        ((!apart) | (rss + faint_squares <= gap * extra * explained() / clear_rows));
    const V most =
        larger(clear_rows * (columns + hidden_columns - clear_rows + constants_.spare_share),
               count_if<V>(clear_rows > 1));
    return (vanishes & (extra > 0) & (extra <= most)) ? extra : V{};
  }

 protected:
  const ReductionConstants& constants_;
};

// `spectrum.reduce`. Its public members are those of `spectrum.Reduced`. V may be a vector only if
// there are few rows.
template <class V>
class Reduction : public Spectrum<V> {
 public:
  using Spectrum<V>::d, Spectrum<V>::count, Spectrum<V>::spectrum, Spectrum<V>::squares;
  using Spectrum<V>::n, Spectrum<V>::rss, Spectrum<V>::y_unit;
  const Index z;  // the targets are in this column of the rows
  Basis<V> T;
  Matrix<V> mean, rows;
  Vector<V> x_unit, lengths;  // `lengths` are those of the columns of X T
  Mask<V> resolved{};
  std::vector<Vector<V>> flat_rows;
  Index flat_count = 0;  // how many of the flat rows are in use

  // Unless `with_A` is set, a rotation may leave A as it was.
  Reduction(const ReductionConstants& constants, const Data& data, const SettingsFields& given,
            bool each_column, bool with_A)
      : Spectrum<V>(constants, data.d, data.total_rows()),
        z(Matrix<V>::padded(d)),
        T(d, given.root),
        mean(d, 1),
        rows(data.total_rows(), z + 1),
        x_unit(d),
        lengths(d),
        data_(data),
        given_(given),
        each_column_(each_column),
        loaded_(rows.rows, d + 1),
        norms_(rows.columns),
        left_(rows.columns),
        rotation_(constants.rotation, rows, d, with_A) {
    if (data.k != 1 || data.total_rows() > d) Call::mismatch();
  }

  Mask<V> useful(Index j) const { return norms_[j] != 0; }

  // The first half: take out the prior's mean and the flat columns, and change the units.
  void project(const Members<V>& members) {
    T.read(members, given_.scale, given_.root);
    read_mean(members, given_.mean, 0, mean);
    read(members);
    n -= T.flat_count;
    centre();
    flat_count = 0;
    for (Index j = 0; j < d; j++)
      if (any(T.flat(j))) project_out(j, T.flat(j));
    rescale();
  }

  // The second half: make the rows of A orthogonal.
  void rotate() {
    resolved =
        rotation_(rows, count, norms_.data(), constants_.limits.rank_tolerance, spectrum.data());
    for (Index i = 0; i < count; i++) squares[i] = rows[i][z] * rows[i][z];
    this->columns = V{};
    for (Index j = 0; j < d; j++) this->columns += count_if<V>(useful(j));
    this->tally();
  }

 private:
  void read(const Members<V>& members) {
    Tally<V> tally;
    if constexpr (kLanes<V> > 1) {
      data_.load(members, 0, count = rows.rows, loaded_, tally);
    } else {
      count = 0;
      for (Index first = 0; first < rows.rows; first += Data::kMaxBlock)
        count += data_.load(members.index[0], first, std::min(Data::kMaxBlock, rows.rows - first),
                            {loaded_, count}, tally);
    }
    data_.complete(members, constants_.limits, tally, &rss);
    n = tally.count;
  }

  // Set the rows to [X T, y - X mean], and measure their columns.
  void centre() {
    rows.clear();
    norms_.clear();
    if (T.full) add_plain_product<V>(count, d, d, loaded_, T.root, rows);
    V size{};
    for (Index i = 0; i < count; i++) {
      const V* x = loaded_[i];
      for (Index j = 0; j < d && !T.full; j++) rows[i][j] = x[j] * T.diagonal[j];
      if (T.full) std::fill(rows[i] + d, rows[i] + z, V{});
      V expected{};
      for (Index j = 0; j < d; j++) expected += x[j] * mean[j][0];
      rows[i][z] = x[d] - expected;
      size += x[d] * x[d];
    }
    add_squares<V>(count, 0, rows.columns, rows, norms_.data());
    y_unit = sqrt(or_one(larger(size, norms_[z]) + rss));
  }

  // `spectrum.without`, for one column.
  void project_out(Index j, Mask<V> flat) {
    if (flat_count == std::ssize(flat_rows)) flat_rows.emplace_back(rows.columns);
    Vector<V>& taken = flat_rows[flat_count++];
    V* dots = taken.data();
    taken.clear();
    for (Index i = 0; i < count; i++) add_multiple(rows[i][j], rows[i], 0, rows.columns, dots);
    const V inverse = flat ? 1 / or_one(dots[j]) : V{};
    for (Index i = 0; i < count; i++)
      add_multiple(-rows[i][j] * inverse, dots, 0, rows.columns, rows[i]);
    scale_row(dots, 0, rows.columns, sqrt(inverse));
  }

  // Drop the columns of which only rounding error is left, and bring A and z near 1.
  void rescale() {
    V *left = left_.data(), largest{};
    const double gap = constants_.gap * constants_.gap;
    const V least = n > 0 ? splat<V>(constants_.limits.rank_tolerance) : splat<V>(gap);
    left_.clear();
    add_squares<V>(count, 0, d, rows, left);
    for (Index j = 0; j < d; j++) {
      left[j] = sqrt(left[j]);
      norms_[j] = lengths[j] = sqrt(norms_[j]);
      const Mask<V> real = left[j] > least * norms_[j];
      left[j] = (real & !T.flat(j)) ? left[j] : V{};
      largest = larger(largest, left[j]);
    }
    V* factors = left;
    this->shortness = V{};
    for (Index j = 0; j < d; j++) {
      const V norm = left[j] > 0 ? left[j] : largest;
      x_unit[j] = or_one(each_column_ ? norm : largest);
      const Mask<V> kept = left[j] > constants_.least_column * x_unit[j];
      this->shortness += kept ? x_unit[j] * x_unit[j] / (norm * norm) : V{};
      factors[j] = kept ? 1 / x_unit[j] : V{};
      norms_[j] = factors[j] == 0 ? V{} : norms_[j] * factors[j];
    }
    factors[z] = 1 / y_unit;
    rss *= factors[z] * factors[z];
    for (Index i = 0; i < count; i++)
      for_vectors<V>(0, rows.columns, [&](Index c) {
        const Vec factor = load(factors + c);
        store(rows[i] + c, factor == 0 ? Vec{} : factor * load(rows[i] + c));
      });
  }

  using Spectrum<V>::constants_;
  const Data& data_;
  const SettingsFields& given_;
  const bool each_column_;
  Matrix<V> loaded_;
  Vector<V> norms_, left_;
  Rotation<V> rotation_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
