// Upper triangular factors: Cholesky, Householder and solves. `_linalg` has them in JAX.
#pragma once

#include "runtime/matrix.h"

namespace jaxblr::INSTRUCTION_SET {

// Call f(first, last) for the panels of a triangle's rows. A small triangle is one panel.
template <class V>
[[gnu::always_inline]] inline void for_panels(Index d, auto f) {
  const Index height = kLanes<V> == 1 && d >= kLargeSize ? kPanel : d;
  for (Index first = 0; first < d; first += height) f(first, std::min(d, first + height));
}

// A vector of a triangle's row i from the column c on, with zeros before the diagonal.
template <class V>
[[gnu::always_inline]] inline Vec from_diagonal(Vec x, Index i, Index c) {
  if constexpr (kLanes<V> == 1) return lane_numbers() < double(i - c) ? Vec{} : x;
  return x;
}

// Overwrite the upper triangle of [A B] with [R z], where R'R = A and R'z = B, and set the
// reciprocals of R's diagonal. If A is not positive definite, some of those are not finite.
template <class V>
void cholesky(Matrix<V>& matrix, Index d, Index columns, V* reciprocals) {
  const View<V> A = matrix;
  for_panels<V>(d, [&](Index first, Index last) {
    add_product<V>(last - first, columns - first, first, A.from(0, first), A.from(0, first),
                   A.from(first, first), -1);
    for (Index block = first; block < last; block += kTileRows) {
      const Index end = std::min(last, block + kTileRows), left = matrix.aligned(block);
      add_product<V>(end - block, columns - left, block - first, A.from(first, block),
                     A.from(first, left), A.from(block, left), -1);
      for (Index i = block; i < end; i++) {
        // The next pivot waits for the division alone, and not for the root.
        const V inverse = 1 / A[i][i];
        for (Index k = i + 1; k < end; k++) {
          const V factor = A[i][k] * inverse;
          for_vectors<V>(k, columns, [&](Index c) {
            store(A[k] + c, load(A[k] + c) - factor * load(A[i] + c));
          });
        }
        const V reciprocal = reciprocals[i] = sqrt(inverse);
        for_vectors<V>(i, columns, [&](Index c) {
          store(A[i] + c, from_diagonal<V>(reciprocal * load(A[i] + c), i, c));
        });
        for_vectors<V>(first ? first : left, matrix.aligned(i),
                       [&](Index c) { store(A[i] + c, Vec{}); });
      }
    }
  });
}

// The reciprocals of R's diagonal, with 1 for a zero pivot: see `triangular.invertible`.
template <class V>
void invert_diagonal(const Matrix<V>& R, Index d, V* reciprocals) {
  for (Index i = 0; i < d; i++) reciprocals[i] = 1 / (R[i][i] == 0 ? splat<V>(1) : R[i][i]);
}

// Overwrite B with the solution of R x = B.
template <class V>
void solve(View<V> R, const V* reciprocals, Index d, View<V> B, Index columns) {
  for_panels<V>(d, [&](Index below, Index through) {
    const Index top = d - through, end = d - below;
    if (below)
      add_plain_product<V>(end - top, columns, below, R.from(top, end), B.from(end, 0),
                           B.from(top, 0), -1);
    for (Index i = end - 1; i >= top; i--) {
      const Index first = end - i > 8 ? end : i + 1;  // a short sum is not worth a call
      add_product<V>(1, columns, first - 1 - i, {R[i] + i + 1, 1}, B.from(i + 1, 0), B.from(i, 0),
                     -1);
      for_vectors<V>(0, columns, [&](Index c) {
        Vec x = load(B[i] + c);
        for (Index j = end - 1; j >= first; j--) x -= R[i][j] * load(B[j] + c);
        store(B[i] + c, x * reciprocals[i]);
      });
    }
  });
}

// Overwrite B with the solution of R'x = B.
template <class V>
void solve_transposed(View<V> R, const V* reciprocals, Index d, View<V> B, Index columns) {
  for_panels<V>(d, [&](Index first, Index last) {
    add_product<V>(last - first, columns, first, R.from(0, first), B, B.from(first, 0), -1);
    for (Index block = first; block < last; block += kTileRows) {
      const Index rows = std::min<Index>(kTileRows, last - block);
      add_product<V>(rows, columns, block - first, R.from(first, block), B.from(first, 0),
                     B.from(block, 0), -1);
      with_size<kTileRows>(rows, [&](auto I) {
        for_vectors<V>(0, columns, [&](Index c) {
          constexpr int size = decltype(I)::value;
          Vec x[size];
#pragma GCC unroll 8
          for (int i = 0; i < size; i++) {
            x[i] = load(B[block + i] + c);
#pragma GCC unroll 8
            for (int k = 0; k < i; k++) x[i] -= R[block + k][block + i] * x[k];
            store(B[block + i] + c, x[i] *= reciprocals[block + i]);
          }
        });
      });
    }
  });
}

// Entry (i, p) of the matrix from which `triangular.variances` estimates.
constexpr Index kProbes = 4;
inline double probe(Index d, Index i, Index p) {
  if (d <= kProbes) return i == p;
  uint32_t bits = uint32_t(i * kProbes + p + 1) * 0x9E3779B9u;
  bits = (bits ^ bits >> 15) * 0x85EBCA6Bu;
  const double uniform = (bits >> 8) * 0x1p-23 - 1;
  return (uniform + std::copysign(0.5, uniform)) / 2;
}

// Rows [X Y] reduced to |Y - X u|² = |z - R u|² + rss.
template <class V>
struct Triangle {
  Index d, k;
  Matrix<V> top;  // [R z]
  Vector<V> rss, reciprocals;
  V dropped{};  // see `householder.Triangle`

  Triangle(Index d, Index k) : d(d), k(k), top(d, d + k), rss(k), reciprocals(d) {}
  void clear() {
    top.clear();
    rss.clear();
    dropped = V{};
  }
};

// Householder reflections that add rows to a triangle, at any rank: see `householder._absorb`.
template <class V>
class Reflector {
 public:
  explicit Reflector(Index columns) : dots_(columns), norms_(columns) {}

  // The block of rows is destroyed.
  void absorb(Triangle<V>& form, View<V> block, Index rows, double tolerance) {
    const bool singular = begin(form, block, rows, tolerance);
    Index done = 0;
    if constexpr (kLanes<V> == 1) {
      if (rows == 1 && !singular) done = rotate(form, block[0]);
      for (; rows >= kBatch && done + 3 * kBatch < form.d; done += kBatch)
        reflect_together(form, block, rows, tolerance, done);
    }
    if (done < form.d)
      reflect(form, block, rows, tolerance, done, form.d, form.d + form.k, [](Index, V, V, V) {});
    add_residuals(form, block, rows);
  }

  // `note(j, old, inverse, step)` hears of each reflection, whose vector is the block's column j.
  void absorb(Triangle<V>& form, View<V> block, Index rows, double tolerance, auto note) {
    begin(form, block, rows, tolerance);
    reflect(form, block, rows, tolerance, 0, form.d, form.d + form.k, note);
    add_residuals(form, block, rows);
  }

 private:
  static constexpr Index kBatch = 32;  // so many reflections are applied by one product

  // Measure the columns if the rank is in question, and say whether it is.
  bool begin(const Triangle<V>& form, View<V> block, Index rows, double tolerance) {
    Mask<V> zero{};
    for (Index j = 0; j < form.d; j++) zero |= form.top[j][j] == 0;
    singular_ = any(zero);
    norms_.clear();
    if (singular_ && tolerance > 0) {
      add_squares<V>(form.d, 0, form.d, form.top, norms_.data());
      add_squares<V>(rows, 0, form.d, block, norms_.data());
    }
    return singular_;
  }

  // The reflections from `first` to `last`, applied up to the given column.
  void reflect(Triangle<V>& form, View<V> block, Index rows, double tolerance, Index first,
               Index last, Index columns, auto note) {
    V *dots = dots_.data(), *norms = norms_.data();
    for (Index j = first; j < last && rows; j++) {
      V* top = form.top[j];
      const Index left = form.top.aligned(j);
      for_vectors<V>(j, columns, [&](Index c) { store(dots + c, Vec{}); });
      add_product<V>(1, columns - left, rows, block.from(0, j), block.from(0, left),
                     {dots + left, 0});

      const V old = top[j], square = dots[j];
      const Mask<V> dependent = (old == 0) & (square <= tolerance * tolerance * norms[j]);
      if (singular_) form.dropped += (dependent & (square > 0)) ? square / norms[j] : V{};
      const V pivot = sqrt(old * old + square);
      const V inverse = dependent ? V{} : 1 / pivot, step = dependent ? V{} : 1 / (old + pivot);
      note(j, old, inverse, step);
      for_vectors<V>(j, columns, [&](Index c) {
        const Vec before = load(top + c), after = (old * before + load(dots + c)) * inverse;
        store(top + c, from_diagonal<V>(after, j, c));
        store(dots + c, (before + after) * step);
      });
      for (Index i = 0; i < rows; i++) {
        V* row = block[i];
        const V v = row[j];
        for_vectors<V>(j + 1, columns,
                       [&](Index c) { store(row + c, load(row + c) - v * load(dots + c)); });
      }
    }
  }

  // A batch of reflections, found from their own columns and then applied to all the later ones.
  // What the earlier ones of the batch do to a reflection's dots follows from the vectors'
  // products.
  void reflect_together(Triangle<V>& form, View<V> block, Index rows, double tolerance,
                        Index first) {
    stop_if_interrupted();
    const Index last = first + kBatch, columns = form.d + form.k - last;
    if (vectors_.rows < rows) vectors_ = Matrix<V>(rows, kBatch);
    if (changes_.columns < columns) changes_ = Matrix<V>(kBatch, columns);
    if (!overlaps_.rows) overlaps_ = Matrix<V>(kBatch, kBatch);
    struct {
      V old, inverse, step;
    } noted[kBatch];
    reflect(form, block, rows, tolerance, first, last, last,
            [&](Index j, V old, V inverse, V step) {
              noted[j - first] = {old, inverse, step};
              for (Index i = 0; i < rows; i++) vectors_[i][j - first] = block[i][j];
            });
    overlaps_.clear();
    changes_.clear();
    add_lower_gram(kBatch, rows, vectors_, overlaps_);
    add_product<V>(kBatch, columns, rows, vectors_, block.from(0, last), changes_);
    for (Index j = 0; j < kBatch; j++) {
      const V old = noted[j].old, inverse = noted[j].inverse, step = noted[j].step;
      V *top = form.top[first + j] + last, *dots = changes_[j];
      add_product<V>(1, columns, j, {overlaps_[j], 1}, changes_, {dots, 0}, -1);
      for_vectors<V>(0, columns, [&](Index c) {
        const Vec before = load(top + c), after = (old * before + load(dots + c)) * inverse;
        store(top + c, after);
        store(dots + c, (before + after) * step);
      });
    }
    add_plain_product<V>(rows, columns, kBatch, vectors_, changes_, block.from(0, last), -1);
  }

  // Add one row by Givens rotations. What is left of the row is held times sqrt(t), so that no
  // rotation waits for a root. It stops before t would overflow, and returns how far it came.
  Index rotate(Triangle<V>& form, V* row) {
    const Index columns = form.d + form.k;
    V t = 1;
    Index j = 0;
    for (; j < form.d; j++) {
      V* top = form.top[j];
      const V p = row[j] * (1 / top[j]), next = t + p * p;
      if (!(next < 1e100)) break;
      const V inverse = 1 / sqrt(t * next), cos = t * inverse, sin = p * inverse;
      for_vectors<V>(j, columns, [&](Index c) {
        const Vec before = load(top + c), x = load(row + c);
        store(row + c, x - p * before);
        store(top + c, from_diagonal<V>(cos * before + sin * x, j, c));
      });
      t = next;
    }
    scale_row(row, j, columns, 1 / sqrt(t));
    return j;
  }

  void add_residuals(Triangle<V>& form, View<V> block, Index rows) {
    norms_.clear();
    add_squares<V>(rows, form.d, form.d + form.k, block, norms_.data());
    for (Index k = 0; k < form.k; k++) form.rss[k] += norms_[form.d + k];
  }

  Vector<V> dots_, norms_;
  Matrix<V> vectors_, overlaps_, changes_;
  bool singular_ = false;
};

// Solves for u, and estimates the diagonal of the inverse of R'R in the same pass.
template <class V>
struct BackSubstitution {
  Matrix<V> u;  // the first K columns, and then the probes
  Vector<V> variances;

  BackSubstitution(Index d, Index k)
      : u(d, k + std::min(d, kProbes)), variances(d), probes_(d, kProbes) {
    for (Index i = 0; i < d; i++)
      for (Index p = 0; p < kProbes; p++) probes_[i][p] = probe(d, i, p);
  }

  void operator()(const Triangle<V>& form, Index d, Index k) {
    const Index columns = k + std::min(d, kProbes);
    for (Index i = 0; i < d; i++) {
      for (Index c = 0; c < k; c++) u[i][c] = form.top[i][d + c];
      for (Index c = k; c < columns; c++) u[i][c] = splat<V>(probes_[i][c - k]);
    }
    solve<V>(form.top, form.reciprocals.data(), d, u, columns);
    for (Index i = 0; i < d; i++) {
      V total{};
      for (Index c = k; c < columns; c++) total += u[i][c] * u[i][c];
      variances[i] = total;
    }
  }

 private:
  Matrix<double> probes_;
};

}  // namespace jaxblr::INSTRUCTION_SET
