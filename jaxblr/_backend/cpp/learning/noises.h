// Groups whose noises come from a learned distribution: `_learning/independent.py`.
#pragma once

#include "learning/population.h"

namespace jaxblr::INSTRUCTION_SET::terms {

struct NoiseConstants {
  const Call& call;
  double CONSTANT(rounds), CONSTANT(steps), CONSTANT(least_dof), CONSTANT(first_dof),
      CONSTANT(most_dof), CONSTANT(least_variance), CONSTANT(noise_range), CONSTANT(rank_tolerance);
};

// `_Noises`, with the groups' `Residuals`.
class Noises {
 public:
  double variance, dof;
  Vector<Vec> precisions;

  // From `_first_residuals`.
  Noises(const Groups& groups, const NoiseConstants& constants, std::optional<double> sigma)
      : dof(constants.first_dof),
        precisions(groups.blocks()),
        constants_(constants),
        blocks_(groups.blocks()),
        held_(sigma),
        squares_(blocks_),
        dofs_(blocks_),
        tied_(blocks_) {
    Block one(groups);
    std::vector<double> variances;
    double size = 0;
    for (Index block = 0; block < blocks_; block++) {
      one.read(block);
      Vec spare = one.count, z{};
      for (Index i = 0; i < groups.d; i++) {
        spare -= one.rows[i][i] != 0 ? splat<Vec>(1) : Vec{};
        z += one.rows[i][groups.d] * one.rows[i][groups.d];
      }
      const Vec squares = one.residual * one.residual;
      const Mask<Vec> noisy = (spare > 0) & (squares > std::pow(constants.rank_tolerance, 2) * z);
      squares_[block] = noisy ? squares : Vec{};
      dofs_[block] = spare;
      size += sum(z) / groups.size;
      for (int l = 0; l < kWidth; l++)
        if (noisy[l]) variances.push_back(squares[l] / spare[l]);
    }
    std::ranges::sort(variances);
    const Index count = variances.size();
    const double typical = count ? (variances[(count - 1) / 2] + variances[count / 2]) / 2 : 0;
    for (Index block = 0; block < blocks_; block++) {
      const Vec spare = dofs_[block];
      const Mask<Vec> noisy =
          (spare > 0) & (squares_[block] > constants.least_variance * typical * spare);
      tied_[block] = ((spare > 0) & !noisy) ? splat<Vec>(1) : Vec{};
      record(block, noisy, squares_[block], spare);
    }
    const double squares = total([](Vec e, Vec) { return e; });
    const double guess = squares > 0 ? squares / larger(all_dofs(), 1.0) : size;
    variance = sigma ? *sigma * *sigma : guess == 0 ? 1 : guess;
  }

  // `_improved`, and then the precisions.
  void improve() {
    for (int step = 0; step < constants_.steps; step++) {
      const double moved = total([&](Vec e, Vec) { return e / (dof + e / variance); }) /
                           total([&](Vec e, Vec k) { return k / (dof + e / variance); });
      if (!held_ && moved > 0) variance = moved;
      const double h = 0.01, here = log_density(dof);
      const double below = log_density(dof * exp(-h)), above = log_density(dof * exp(h));
      const double slope = (above - below) / (2 * h), bend = (2 * here - above - below) / (h * h);
      dof *= exp(slope / (larger(bend, abs(slope)) + 1e-6));
      dof = std::clamp(dof, constants_.least_dof, constants_.most_dof);
    }
    for (Index block = 0; block < blocks_; block++)
      precisions[block] = (dof + dofs_[block]) / (dof + squares_[block] / variance);
  }

  // `_leverages` of the reweighted groups. Each column of `whitened` is a row in the posterior's
  // whitened coordinates.
  void observe(const Population& population, const GroupPosteriors& each, Index block,
               Matrix<Vec>& whitened) {
    const GroupModel& model = population.model;
    const Index d = model.m;
    const double scale = 1 / sqrt(population.post->noise);
    Vec leverage{};
    for (Index r = 0; r < d; r++) {
      for (Index j = 0; j < d; j++)
        whitened[j][r] =
            sum_over(j + 1, [&](Index k) { return each.data.rows[r][k] * model.inverse[k][j]; });
      for (Index i = 0; i < d; i++) {
        whitened[i][r] = scale * sum_over(d - i, [&](Index k) {
                           return each.upper[i][i + k] * whitened[i + k][r];
                         });
        leverage += whitened[i][r] * whitened[i][r];
      }
    }
    const Vec squares =
        each.data.squares([&](Index j) { return each.mean[j]; }) / precisions[block];
    const Mask<Vec> counts = (each.status < kImproper) & (tied_[block] == 0);
    record(block, counts, squares, larger(each.data.count - leverage, Vec{}));
  }

  // What the evidence gains if each noise is integrated out, and not held at `sigma` for its
  // weights.
  double integration_gain(double sigma) const {
    Vec fixed{};
    for (Index block = 0; block < blocks_; block++) {
      const Vec held = sigma * sigma / precisions[block];
      fixed -= (dofs_[block] * (kLogTwoPi + log(held)) + squares_[block] / held) / 2;
    }
    return log_density(dof) - sum(fixed);
  }

  double all_dofs() const {
    return total([](Vec, Vec k) { return k; });
  }
  Vec posterior_dof(Index block) const { return dof + dofs_[block]; }

  bool accurate() const {
    const std::span all(reinterpret_cast<const double*>(precisions.data()), blocks_ * kWidth);
    return std::ranges::max(all) < constants_.noise_range * std::ranges::min(all);
  }

 private:
  void record(Index block, Mask<Vec> counts, Vec squares, Vec spare) {
    squares_[block] = counts ? squares : Vec{};
    dofs_[block] = counts ? spare : Vec{};
  }

  double total(auto f) const {
    return sum(sum_over(blocks_, [&](Index block) { return f(squares_[block], dofs_[block]); }));
  }

  double log_density(double nu) const {
    StudentDensity density;
    return total([&](Vec e, Vec k) {
      return density(e / variance, k, splat<Vec>(nu)) - k / 2 * log(variance);
    });
  }

  const NoiseConstants& constants_;
  const Index blocks_;
  const bool held_;
  Vector<Vec> squares_, dofs_, tied_;
};

// `_student`: the root of a block's scale matrices, in the original units.
inline Matrix<Vec> student_root(const Population& population, const GroupPosteriors& each,
                                const Matrix<Vec>& whitened, Vec dof) {
  const Index d = whitened.rows;
  const Vec kept = exp(-2 / dof);
  Matrix<Vec> narrowing(d, d), reversed(d, d), half(d, d), root(d, d);
  // The posterior's own root has the rows of `upper` in reverse. A derivative comes from the
  // definition in JAX, so the two must give the same root, and not only the same matrix.
  fill<Vec>(d, d, narrowing, [&](Index i, Index j) {
    return (i == j ? kept : Vec{}) + (1 - kept) * dot(d, whitened[d - 1 - i], whitened[d - 1 - j]);
  });
  fill<Vec>(d, d, reversed, [&](Index i, Index j) { return each.upper[d - 1 - i][j]; });
  cholesky(narrowing, d, d, root[0]);
  add_plain_product<Vec>(d, d, d, narrowing, reversed, half);
  fill<Vec>(d, d, root, [&](Index i, Index j) { return dot(d, half[j], population.outside[i]); });
  return root;
}

}  // namespace jaxblr::INSTRUCTION_SET::terms
