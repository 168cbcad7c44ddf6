// What the reverse-mode derivatives share. A name that ends in `_bar` is a cotangent.
#pragma once

#include "linalg/triangular.h"
#include "model/results.h"

namespace jaxblr::INSTRUCTION_SET {

// Reads cotangents and writes them. If all that a member was given are 0, all that it gets are 0:
// a failed member that the loss leaves out must not put 0 * NaN in a shared gradient.
template <class V>
class Cotangents {
 public:
  explicit Cotangents(const Members<V>& members) : members_(members) {}

  // Call it with every field that will be read, before the first `write`.
  void note(const Field& field) {
    V values[16];
    for (Index first = 0; first < field.size && any(!used_); first += 16) {
      const Index count = std::min<Index>(16, field.size - first);
      members_.read(field, first, count, values);
      for (Index i = 0; i < count; i++) used_ |= values[i] != 0;
    }
  }

  V read(const Field& field, Index entry = 0) const {
    return field ? members_.read(field, entry) : V{};
  }

  void screen(Index rows, Index columns, View<V> values) const {
    if (!any(!used_)) return;
    for (Index i = 0; i < rows; i++)
      for (Index j = 0; j < columns; j++) values[i][j] = used_ ? values[i][j] : V{};
  }

  void write(const Field& field, Index from, Index rows, Index columns, View<V> values) const {
    if (field) {
      screen(rows, columns, values);
      members_.write(field, from, rows, columns, values);
    }
  }

  void write(const Field& field, V value, Index entry = 0) const {
    write(field, entry, 1, 1, {&value, 1});
  }

  // The cotangent of a field that has `size` entries, or is a scalar that stands for all of them.
  void write_broadcast(const Field& field, Index size, V* values) const {
    for (Index i = 1; i < size && field.size == 1; i++) values[0] += values[i];
    write(field, 0, field.size, 1, {values, 1});
  }

  // values += what was given for a field that the operation only passed on.
  void add_given(const Field& field, Index rows, Index columns, View<V> values) const {
    if (!field) return;
    Matrix<V> given(rows, columns);
    members_.read(field, 0, rows, columns, given);
    for (Index i = 0; i < rows; i++)
      for (Index j = 0; j < columns; j++) values[i][j] += given[i][j];
  }

 private:
  const Members<V>& members_;
  Mask<V> used_{};
};

// Solves with R and with R' for many columns at once, with 0 for the undetermined unknowns.
template <class V>
class Solver {
 public:
  Matrix<V> R;
  Mask<V> singular{};

  explicit Solver(Index d)
      : R(d, d), d_(d), flipped_(d < kLargeSize ? d : 0, d), reciprocals_(d), reversed_(d) {}

  // Put the identity in place of the factors that have `failed`.
  void stand_in(Mask<V> failed) {
    for (Index i = 0; i < d_ && any(failed); i++)
      for (Index j = i; j < d_; j++) R[i][j] = failed ? splat<V>(i == j) : R[i][j];
  }

  // Call it once R is set.
  void prepare() {
    singular = Mask<V>{};
    for (Index i = 0; i < d_; i++) {
      singular |= R[i][i] == 0;
      reversed_[d_ - 1 - i] = reciprocals_[i] = R[i][i] == 0 ? V{} : 1 / R[i][i];
      for (Index j = i; j < d_ && flipped_.rows; j++) flipped_[d_ - 1 - j][d_ - 1 - i] = R[i][j];
    }
  }

  void transposed(View<V> B, Index columns) const {
    solve_transposed<V>(R, reciprocals_.data(), d_, B, columns);
  }

  // With the unknowns in reverse order, this is the blocked forward substitution.
  void plain(View<V> B, Index columns) const {
    if (!flipped_.rows) return solve<V>(R, reciprocals_.data(), d_, B, columns);
    solve_transposed<V>(flipped_, reversed_.data(), d_, {B[d_ - 1], -B.stride}, columns);
  }

  V reciprocal(Index i) const { return reciprocals_[i]; }

 private:
  Index d_;
  Matrix<V> flipped_;
  Vector<V> reciprocals_, reversed_;
};

// C += sign A B', where A is rows × depth and B is columns × depth. The sums run along the rows of
// both, so for one member they are transposed first.
template <class V>
class OuterProducts {
 public:
  OuterProducts(Index size, Index depth) : A_(depth, size), B_(depth, size) {}

  void add(Index rows, Index columns, Index depth, View<V> A, View<V> B, View<V> C,
           double sign = 1) {
    transpose<V>(rows, depth, A, A_);
    transpose<V>(columns, depth, B, B_);
    add_product<V>(rows, columns, depth, A_, B_, C, sign);
  }

 private:
  Matrix<V> A_, B_;
};

}  // namespace jaxblr::INSTRUCTION_SET
