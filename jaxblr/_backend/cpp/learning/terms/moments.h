// The moments of a mixture of fits: `given` and `moments` of `_learning/terms/quadrature.py`.
#pragma once

#include "learning/terms/quadrature.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// Those of the rest.
class Moments {
 public:
  // What the levels need of one node.
  struct Part {
    const Fit* fit;
    double weight;
    Dense scale;
  };

  const Fit origin;  // squares about its means do not cancel
  const bool integrated;
  double dof = kInf, noise = 0;
  Vector<double> shift;  // the mean, less the origin's
  Dense upper;           // upper'upper is the scale matrix
  std::vector<Part> parts;

  // For one root.
  Moments(const Model& model, const Dense& root)
      : origin(model, 1 * root, model.structure.reml),
        integrated(false),
        noise(origin.noise),
        shift(model.m),
        upper(sqrt(noise) * transposed(origin.rest_root())) {}

  // It calls extra(weight, noise, scale matrix) for each node.
  Moments(const Model& model, const Nodes& nodes, auto extra)
      : origin(model, 1 * nodes.centre, true),
        integrated(true),
        dof(model.residual_dof(true) + (model.noise ? model.noise_dof : 0)),
        shift(model.m) {
    const Index m = model.m;
    Dense total(m, m);
    Vector<double> apart(m);
    for (size_t g = 0; g < nodes.roots.size(); g++) {
      const double weight = nodes.weights[g];
      if (!(weight > 0)) continue;
      std::optional<Fit> again;
      const Fit& fit =
          nodes.fits.empty() ? again.emplace(model, 1 * nodes.roots[g], true) : nodes.fits[g];
      const Dense root = sqrt(fit.noise) * transposed(fit.rest_root());
      Dense scale(m, m);
      add_product<double>(m, m, m, root, root, scale);
      extra(weight, fit.noise, scale);
      for (Index i = 0; i < m; i++) apart[i] = origin.residual[i] - fit.residual[i];
      for (Index i = 0; i < m; i++) {
        add_row(m, weight, scale[i], total[i]);
        add_row(m, weight * deflation(dof) * apart[i], apart.data(), total[i]);
      }
      add_row(m, weight, apart.data(), shift.data());
      noise += weight * fit.noise;
      if (!again) parts.push_back({&fit, weight, std::move(scale)});
    }
    for (Index i = 0; i < m; i++) add_row(m, -deflation(dof) * shift[i], shift.data(), total[i]);
    upper = cholesky_factor(std::move(total));
  }

  double mean(Index i) const { return shift[i] - origin.residual[i]; }
};

// Those of a block of levels: their means, and the `Blocked` factor's parts.
class LevelMoments {
 public:
  Vector<Vec> means;
  Matrix<Vec> through, root;

  LevelMoments(const Model& model, const Moments& rest)
      : means(model.structure.leading),
        through(model.structure.leading, model.m),
        root(through.rows, through.rows),
        model_(model),
        rest_(rest),
        inverse_(rest.integrated ? inverted(rest.upper, model.m) : Dense()),
        levels_(model),
        regressions_(through.rows, model.m + 1),
        bb_(through.rows, through.rows),
        bv_(through.rows, model.m),
        b_(through.rows),
        shift_(through.rows),
        row_(model.m + through.rows) {}

  void operator()(Index block) {
    with_effects(through.rows, [&](auto q) { compute(q, model_.strip(block)); });
  }

 private:
  void regress(auto q, View<Vec> strip, const Fit& fit, Vec* to) {
    levels_(strip, fit.upper);
    const View<Vec> W(levels_.whitening), C(levels_.coupling);
    for (Index i = 0; i < q; i++) {
      for (Index c = 0; c <= model_.m; c++)
        regressions_[i][c] = sum_over(q, [&](Index k) { return W[k][i] * C[k][c]; });
      to[i] = dot(model_.m + 1, regressions_[i], fit.residual.data());
    }
  }

  void compute(auto q, View<Vec> strip) {
    const Index m = model_.m;
    const View<Vec> W(levels_.whitening);
    regress(q, strip, rest_.origin, means.data());
    if (!rest_.integrated) {
      fill<Vec>(q, m, through,
                [&](Index i, Index c) { return -dot(c + 1, regressions_[i], rest_.upper[c]); });
      fill<Vec>(q, q, root, [&](Index i, Index j) { return sqrt(rest_.noise) * W[j][i]; });
      return;
    }
    const double share = deflation(rest_.dof);
    Vec* row = row_.data();
    bb_.clear();
    bv_.clear();
    shift_.clear();
    for (const Moments::Part& part : rest_.parts) {
      const Fit& fit = *part.fit;
      regress(q, strip, fit, b_.data());
      for (Index i = 0; i < q; i++) {
        b_[i] -= means[i];
        shift_[i] += part.weight * b_[i];
        const Vec b = share * b_[i];
        for (Index c = 0; c < m; c++) {
          row[c] = dot(m, regressions_[i], part.scale[c]);
          bv_[i][c] += part.weight * (b * (rest_.origin.residual[c] - fit.residual[c]) - row[c]);
        }
        for (Index j = 0; j <= i; j++) {
          const Vec alone = sum_over(q, [&](Index k) { return W[k][i] * W[k][j]; });
          bb_[j][i] += part.weight * (fit.noise * alone + dot(m, row, regressions_[j]) + b * b_[j]);
        }
      }
    }
    for (Index i = 0; i < q; i++) {
      means[i] += shift_[i];
      for (Index c = 0; c < m; c++) row[c] = bv_[i][c] - share * shift_[i] * rest_.shift[c];
      for (Index c = 0; c < m; c++)
        through[i][c] = sum_over(c + 1, [&](Index k) { return row[k] * inverse_[k][c]; });
      for (Index j = 0; j <= i; j++)
        bb_[j][i] -= share * shift_[i] * shift_[j] + dot(m, through[i], through[j]);
    }
    cholesky(bb_, q, q, row);
    fill<Vec>(q, q, root, [&](Index i, Index j) { return j <= i ? bb_[j][i] : Vec{}; });
  }

  const Model& model_;
  const Moments& rest_;
  const Dense inverse_;  // of the rest's `upper`
  Levels levels_;
  Matrix<Vec> regressions_, bb_, bv_;
  Vector<Vec> b_, shift_, row_;
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
