// The model of terms and its evidence: `_learning/terms/model.py`, which explains them. Here a
// model has a leading term and a flat rest, or no leading term and a rest with a root of scalars.
#pragma once

#include <optional>

#include "linalg/dense.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// A block holds consecutive levels, one in each lane of a vector. The blocks are split into ranges
// for the threads by their number alone, so no sum depends on the number of threads.
struct Ranges {
  const Threads& threads;
  Index blocks;

  Index tasks() const { return std::clamp<Index>(blocks / 32, 1, 32); }

  // Call f(task, first, last) for each range. `work` is about the cycles for each block.
  void run(double work, const std::function<void(Index, Index, Index)>& f) const {
    threads.run(tasks(), work * blocks, [&] {
      return [&](Index i) { f(i, blocks * i / tasks(), blocks * (i + 1) / tasks()); };
    });
  }

  // The totals over all levels of the matrix to which add(first, last, sums) adds.
  Dense total(Index rows, Index columns, double work,
              const std::function<void(Index, Index, View<Vec>)>& add) const {
    std::vector<Dense> parts(tasks());
    run(work, [&](Index task, Index first, Index last) {
      const Matrix<Vec> sums(rows, columns);
      add(first, last, sums);
      parts[task] = tabulate(rows, columns, [&](Index i, Index j) { return sum(sums[i][j]); });
    });
    return tabulate(rows, columns, [&](Index i, Index j) {
      return sum_over(tasks(), [&](Index task) { return parts[task][i][j]; });
    });
  }
};

struct Cell {
  Index first, width;
};

struct Structure {
  Index leading, size = 0;
  bool reml;
  std::vector<Cell> cells;
  std::vector<std::pair<Index, Index>> entries;

  Structure(std::span<const double> widths, Index leading, bool reml)
      : leading(leading), reml(reml) {
    for (const Index width : widths) {
      cells.push_back({size, width});
      for (Index i = size; i < size + width; i++)
        for (Index j = i; j < size + width; j++) entries.emplace_back(i, j);
      size += width;
    }
  }

  Index parameters() const { return entries.size(); }

  std::vector<double> identity() const {
    std::vector<double> x;
    for (auto [i, j] : entries) x.push_back(i == j);
    return x;
  }

  Dense root(const double* x) const {
    Dense X(size, size);
    for (auto [i, j] : entries) X[i][j] = X[j][i] = *x++;
    return X;
  }
};

struct Model {
  Structure structure;
  Index m;             // the number of the rest's columns
  Ranges ranges;       // it leaves out the empty levels at the end, which are usually padding
  Matrix<Vec> strips;  // for each block [ZZ ZX], row by row
  Dense gram, rows;    // only the upper triangle of `gram` is read if there is a leading term
  std::vector<Index> effect;
  Dense columns = identity(structure.size);
  double n = 0, spare = 0, noise_dof = kInf;
  std::vector<double> counts, signal, tail;  // `signal` is a diagonal here
  std::optional<double> noise;

  Model(Structure shapes, Index m, Ranges ranges)
      : structure(std::move(shapes)),
        m(m),
        ranges(ranges),
        strips(ranges.blocks, structure.leading * (structure.leading + m + 1)) {}

  View<Vec> strip(Index block) const { return {strips[block], structure.leading + m + 1}; }
  double residual_dof(bool reml) const { return structure.leading && reml ? n - m : n; }
  double level_work() const {
    const double q = structure.leading;
    return 50 * q + q * (2 * q + m) * (q + m);
  }
};

[[gnu::always_inline]] inline Vec dot(auto n, const Vec* a, const auto* b) {
  return sum_over(n, [&](Index k) { return a[k] * b[k]; });
}

// Call f with the number of effects, which is a compile-time constant up to Max.
template <Index Max = 4>
[[gnu::always_inline]] inline void with_effects(Index q, auto f) {
  if constexpr (Max > 0)
    q == Max ? f(std::integral_constant<Index, Max>{}) : with_effects<Max - 1>(q, f);
  else
    f(q);
}

// The upper triangular root of the same covariance, which halves the work for each level.
inline Dense upper_root(const Dense& root) {
  const Index q = root.rows, last = q - 1;
  if (q == 1) return 1 * root;
  const Dense R =
      triangularized(tabulate(q, q, [&](Index i, Index j) { return root[last - j][i]; }));
  return tabulate(q, q, [&](Index i, Index j) { return R[last - j][last - i]; });
}

// The part of a fit that belongs to one block of levels.
class Levels {
 public:
  Matrix<Vec> whitening, coupling;  // R⁻ᵀΛ', which is lower triangular, and that times ZX
  LogSum<Vec> log_det;              // of R'R, summed over the blocks so far

  explicit Levels(const Model& model)
      : whitening(model.structure.leading, model.structure.leading),
        coupling(whitening.rows, model.m + 1),
        lower_(whitening.rows, whitening.rows),
        row_(whitening.rows) {}

  // `root` is an `upper_root`.
  void operator()(View<Vec> strip, const Dense& root) {
    with_effects<6>(whitening.rows, [&](auto q) { eliminate(q, strip, root); });
  }

 private:
  void eliminate(auto q, View<Vec> strip, View<double> root) {
    const Index columns = coupling.columns;
    const View<Vec> C(coupling), kept(whitening);
    if constexpr (std::is_integral_v<decltype(q)>) {
      whiten(q, strip, root, View<Vec>(lower_), kept, row_.data());
      coupling.clear();
      for (Index i = 0; i < q; i++)
        add_product<Vec>(1, columns, i + 1, {kept[i], 1}, strip.from(0, q), C.from(i, 0));
    } else {  // local arrays of a known size stay in registers
      Vec lower[q()][q()], W[q()][q()], row[q()];
      whiten(q, strip, root, lower, W, row);
      for (Index c = 0; c < columns; c++) {
        repeat(q, [&](Index k) JAXBLR_INLINE { row[k] = strip[k][q + c]; });
        repeat(q, [&](auto i) JAXBLR_INLINE { C[i][c] = dot(next(i), W[i], row); });
      }
      repeat(q, [&](auto i) JAXBLR_INLINE {
        repeat(next(i), [&](Index j) JAXBLR_INLINE { kept[i][j] = W[i][j]; });
      });
    }
  }

  // Row j of L = R' and of the whitening W follow from the rows above. L's diagonal is inverted.
  [[gnu::always_inline]] void whiten(auto q, View<Vec> ZZ, View<double> root, auto L, auto W,
                                     Vec* row) {
    auto times_root = [&](const Vec* x, auto j) JAXBLR_INLINE {
      return sum_over(next(j), [&](Index k) { return x[k] * root[k][j]; });
    };
    Vec determinant = splat<Vec>(1);
    repeat(q, [&](auto j) JAXBLR_INLINE {
      repeat(next(j), [&](Index k) JAXBLR_INLINE { row[k] = times_root(ZZ[k], j); });
      auto entry = [&](auto i) JAXBLR_INLINE { return times_root(row, i) - dot(i, L[i], L[j]); };
      repeat(j, [&](auto i) JAXBLR_INLINE { L[j][i] = entry(i) * L[i][i]; });
      const Vec pivot = 1 + entry(j);
      L[j][j] = 1 / sqrt(pivot);
      determinant *= pivot > 0 ? pivot : splat<Vec>(kNaN);
      if (j % 4 == 3 || j == q - 1) log_det.add(std::exchange(determinant, splat<Vec>(1)));
      repeat(next(j), [&](Index c) JAXBLR_INLINE { W[j][c] = splat<Vec>(root[c][j]); });
      repeat(j, [&](auto k) JAXBLR_INLINE {
        const Vec factor = L[j][k];
        repeat(next(k), [&](Index c) JAXBLR_INLINE { W[j][c] -= factor * W[k][c]; });
      });
      repeat(next(j), [&](Index c) JAXBLR_INLINE { W[j][c] *= L[j][j]; });
    });
  }

  Matrix<Vec> lower_;
  Vector<Vec> row_;
};

// The upper triangle of `to` gains A'A, where A has the given numbers of rows and columns.
inline void add_gram(Index rows, Index columns, View<Vec> A, View<Vec> to) {
  with_effects<6>(rows, [&](auto q) {
    if constexpr (std::is_integral_v<decltype(q)>) {
      for (Index i = 0; i < columns; i += 4)
        add_product<Vec>(std::min<Index>(4, columns - i), columns - i, q, A.from(0, i),
                         A.from(0, i), to.from(i, i));
    } else {
      for (Index i = 0; i < columns; i++) {
        Vec column[q()], *row = to[i];
        repeat(q, [&](Index k) JAXBLR_INLINE { column[k] = A[k][i]; });
        for (Index j = i; j < columns; j++)
          row[j] += sum_over(q, [&](Index k) { return column[k] * A[k][j]; });
      }
    }
  });
}

// `Fit` and its evidence, without the levels' parts. Those are faster to recompute than to store.
class Fit {
 public:
  Dense root, upper;        // the latter only with a leading term
  Dense R;                  // R is the rest's factor, and its last column the whitened mean
  Vector<double> basis, u;  // the rest's root, and the mean in that basis
  Vector<double> residual;  // (-mean, 1)
  double noise, rss, log_evidence;

  Fit(const Model& model, Dense given, bool reml)
      : root(std::move(given)), basis(model.m + 1), u(model.m), residual(model.m + 1) {
    stop_if_interrupted();
    const Index m = model.m, q = model.structure.leading;
    double log_det = 0;
    for (Index j = 0; j <= m; j++)
      basis[j] = q || j == m ? 1 : root[model.effect[j]][model.effect[j]];
    if (q) {
      upper = upper_root(root);
      const Dense taken = from_levels(model);
      log_det = taken[m + 1][0];
      R = tabulate(m + 1, m + 1, [&](Index i, Index j) { return model.gram[i][j] - taken[i][j]; });
    } else {
      R = tabulate(m + 1, m + 1, [&](Index i, Index j) {
        return basis[i] * model.gram[i][j] * basis[j] + (i == j && i < m);
      });
    }
    cholesky(R, m, m + 1, Vector<double>(m).data());
    rss = R[m][m] - sum_over(m, [&](Index i) { return R[i][m] * R[i][m]; });
    residual[m] = 1;
    for (Index i = m - 1; i >= 0; i--) {
      u[i] = (R[i][m] - inner(m - 1 - i, R[i] + i + 1, &u[i + 1])) / R[i][i];
      residual[i] = -basis[i] * u[i];
      if (reml || !q) log_det += 2 * log(R[i][i]);
    }
    if (model.rows.rows) {
      rss = inner(m, u.data(), u.data());
      for (Index i = 0; i < model.rows.rows; i++)
        rss += std::pow(inner(m + 1, model.rows[i], residual.data()), 2);
    }
    const double n = model.residual_dof(reml), variance = model.noise.value_or(rss / n);
    noise = variance * noise_ratio(rss / variance, n, model.noise_dof);
    log_evidence = StudentDensity()(rss / variance, n, model.noise_dof);
    log_evidence -= (n * log(variance) + log_det) / 2;
  }

  // U, for which U U' is the rest's covariance over the noise. It is upper triangular.
  Dense rest_root() const {
    Dense U = inverted(R, R.rows - 1);
    for (Index i = 0; i < U.rows; i++) scale_row(U[i], 0, U.rows, basis[i]);
    return U;
  }

 private:
  // The sum of the couplings' Gram matrices, and below it that of the log determinants.
  Dense from_levels(const Model& model) const {
    const Index size = model.m + 1;
    auto add = [&](Index first, Index last, View<Vec> sums) {
      Levels levels(model);
      for (Index block = first; block < last; block++) {
        levels(model.strip(block), upper);
        add_gram(model.structure.leading, size, levels.coupling, sums);
      }
      sums[size][0] = levels.log_det.value();
    };
    return model.ranges.total(size + 1, size, model.level_work(), add);
  }
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
