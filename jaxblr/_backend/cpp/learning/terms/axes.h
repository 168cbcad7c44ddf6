// The principal axes of a root: `_learning/terms/axes.py`, which explains them.
#pragma once

#include <numeric>

#include "learning/terms/model.h"
#include "linalg/eigen.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// The indices below n, in descending order of their keys. NaN comes last.
inline std::vector<Index> descending(Index n, auto key) {
  std::vector<Index> order(n);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](Index a, Index b) { return fmax(key(a), -kInf) > fmax(key(b), -kInf); });
  return order;
}

class Axes {
 public:
  Dense directions;
  std::vector<double> variances;

  Axes(const Model& model, const Dense& root) : directions(identity(root.rows)) {
    const Index k = root.rows;
    Dense square = tiebreaker(model, 2), cube = tiebreaker(model, 3);
    const Dense columns = transposed(model.columns), products = columns * square;
    auto weighted = [&](Index j, Index i) {
      const double size = inner(k, columns[j], columns[j]);
      return inner(k, products[j], columns[j]) * columns[j][i] / (size * size);
    };
    const Dense given = finite_or_zero(model.columns * tabulate(k, k, weighted));
    Dense cov = finite_or_zero(root * transposed(root));
    const double small = 1e-2 / std::ranges::max(model.counts) + 1e-12 * trace(cov);
    for (Index i = 0; i < k; i++) {
      add_row(k, 1e-4, given[i], square[i]);
      add_row(k, 1e-4, given[i], cube[i]);
      add_row(k, small, square[i], cov[i]);
      variances.push_back(cov[i][i]);
    }
    for (const Cell& cell : model.structure.cells) {
      const Index first = cell.first, width = cell.width;
      if (width == 1) continue;
      auto part = [&](const Dense& A) {
        return tabulate(width, width, [&](Index i, Index j) { return A[first + i][first + j]; });
      };
      const Eigen eigen(part(cov));
      const auto order = descending(width, [&](Index i) { return eigen.values[i]; });
      const Dense signs = eigen.axes * part(cube) * transposed(eigen.axes);
      for (Index j = 0; j < width; j++) {
        const double sign = std::copysign(1.0, signs[order[0]][order[j]]);
        variances[first + j] = eigen.values[order[j]];
        for (Index i = 0; i < width; i++)
          directions[first + i][first + j] = sign * eigen.axes[order[j]][i];
      }
    }
  }

 private:
  static Dense tiebreaker(const Model& model, int power) {
    const Index q = model.structure.leading, m = model.m;
    Dense total(model.structure.size, model.structure.size);
    for (Index j = 0; j < m && !q; j++)
      total[model.effect[j]][model.effect[j]] +=
          std::pow(model.gram[j][j] + model.gram[j][m] * model.gram[j][m], power);
    if (q)
      total = model.ranges.total(q, q, 20.0 * q * q * q, [&](Index first, Index last, auto sums) {
        Matrix<Vec> A(q, q), square(q, q);
        for (Index block = first; block < last; block++) {
          const View<Vec> strip = model.strip(block);
          fill<Vec>(q, q, A, [&](Index i, Index j) {
            return strip[i][j] + strip[i][q + m] * strip[j][q + m];
          });
          fill<Vec>(q, q, square, [&](Index i, Index j) { return dot(q, A[i], A[j]); });
          fill<Vec>(q, q, sums, [&](Index i, Index j) {
            return sums[i][j] + (power == 2 ? square[i][j] : dot(q, square[i], A[j]));
          });
        }
      });
    for (Index i = 0; i < total.rows; i++) scale_row(total[i], 0, total.rows, 1 / model.counts[i]);
    return finite_or_zero((1 / trace(total)) * total);
  }
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
