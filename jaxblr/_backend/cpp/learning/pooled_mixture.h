// The integral over a population's covariance: `_learning/pooled_mixture.py`, which explains it.
#pragma once

#include <numeric>

#include "learning/group_posteriors.h"
#include "linalg/eigen.h"

namespace jaxblr::INSTRUCTION_SET::pooling {

// `pooled_mixture.CONSTANTS`.
struct Effort {
  const Call& call;
  double CONSTANT(few_spare_rows), CONSTANT(starts), CONSTANT(least_excess),
      CONSTANT(nodes_per_entry), CONSTANT(adaptations), CONSTANT(least_share);
  std::span<const double> groups_per_level = call.list("groups_per_level"),
                          lattice_nodes = call.list("lattice_nodes"),
                          lattice_roots = call.list("lattice_roots");
};

class Mixture {
 public:
  Dense axes;  // with `centre` and `width`, this is `pooled_mixture.Proposal`
  Vector<double> centre, width;
  double log_integral = 0;  // of the density that `evaluate` gives

  // `pooled_mixture.proposal`, for the maximum `top`.
  Mixture(const Model& model, const Effort& effort, const Dense& unit, const Population& top)
      : centre(model.shape_size()),
        width(model.shape_size()),
        data_(model.data),
        effort_(effort),
        top_(top),
        design_(model.design),
        model_{data_, design_},
        d_(data_.d),
        q_(design_.q),
        size_(model.shape_size()),
        x_(size_) {
    design_.reml = true;
    for (long p = 0; p < size_; p++) x_[p] = design_.entries[p].first == design_.entries[p].second;
    const Vector<double> variances = find_axes(unit);
    const double inflation = 0.55 * (1 + 0.8 / size_);
    start(variances);
    for (long p = 0; p < size_; p++) width[p] *= 1.5 * inflation;
    for (int round = 0; round < effort.adaptations; round++) {
      weigh(1);
      for (long p = 0; p < size_; p++) {
        auto average = [&](auto f) {
          return sum_over(nodes_.rows, [&](long g) { return weights_[g] * f(nodes_[g][p]); });
        };
        centre[p] = average([](double a) { return a; });
        width[p] = inflation * sqrt(average([&](double a) { return std::pow(a - centre[p], 2); }));
      }
    }
    weigh(0);
    find_prior_root();
  }

  // The dof of each entry of the population's mean.
  Vector<double> mean_dof() const {
    Vector<double> spread(d_), precision(d_), found(d_);
    for (long g = 0; g < nodes_.rows; g++) {
      if (!(weights_[g] > 0)) continue;
      const Dense root = data_.inverse * populations_[g].V;
      for (long j = 0; j < d_; j++) {
        const double square = populations_[g].noise * inner(d_, root[j], root[j]);
        spread[j] += weights_[g] * square;
        precision[j] += weights_[g] / square;
      }
    }
    for (long j = 0; j < d_; j++) {
      const double excess = spread[j] * precision[j] / deflation(dof()) - 1;
      found[j] = smaller(dof(), 2 + 2 / larger(effort_.least_excess, excess));
    }
    return found;
  }

  // `pooled_mixture.posteriors`. It overwrites those at the maximum, but for their evidence, status
  // and magnitude. Returns a root of the second moments of the population's mean about its best.
  Dense write(const Summaries& summaries, const PosteriorFields& whole, const PosteriorFields& out,
              double unit) const {
    const Dense outside = unit * data_.inverse;
    const Dense reversed =
        tabulate(d_, d_, [&](long i, long j) { return prior_root_[i][d_ - 1 - j]; });
    const Dense prior_basis = outside * reversed;
    // Each range of groups goes through all the nodes, so that its sums stay in the cache.
    const Ranges all{data_.ranges.threads, summaries.blocks()};
    all.run(nodes_.rows * (1000 + 4 * Widened::work(d_, d_)), [&](long, long first, long last) {
      Moments moments(model_);
      Sums sums(d_);
      Packed<Vec> packed(d_);
      Matrix<Vec> scale(d_, d_), basis(d_, d_), lower(d_, d_), factor(d_, d_);
      Vector<Vec> origin(d_), row(d_), ones(d_);
      StudentDensity density;
      for (long i = 0; i < d_; i++) {
        ones[i] = splat<Vec>(1);
        for (long j = 0; j < d_; j++) basis[i][j] = splat<Vec>(prior_basis[i][j]);
      }
      for (long block = first; block < last; block++) {
        // All the blocks beyond the last group with rows are alike.
        if (block == first || block <= data_.ranges.blocks) sum_up(block, moments, origin, sums);
        const double share = deflation(dof());
        for (long i = 0; i < d_; i++)
          for (long j = i; j < d_; j++)
            scale[i][j] =
                sums.scale[i][j] + share * (sums.squares[i][j] - sums.shift[i] * sums.shift[j]);
        cholesky(scale, d_, d_, row.data());
        fill<Vec>(d_, d_, lower, [&](long i, long j) { return splat<Vec>(prior_root_[i][j]); });
        solve_transposed<Vec>(scale, row.data(), d_, lower, d_);
        LogSum<Vec> log_det;
        for (long i = 0; i < d_; i++) {
          for (long j = i; j < d_; j++) factor[i][j] = lower[d_ - 1 - i][d_ - 1 - j];
          log_det.add(factor[i][i]);
          row[i] = data_.centre[i][0] + sum_over(d_, [&](long j) {
                     return outside[i][j] * (origin[j] + sums.shift[j]);
                   });
        }
        // `integrated.stored`.
        const Members<Vec> to = summaries.lanes(whole.status, block);
        const Vec n = smaller(data_.n[block], splat<Vec>(dof())), sigma = unit * sqrt(sums.noise);
        const Vec own = density(n, n, dof() - n) - n * log(sigma) - log_det.value();
        packed.write(to, out.factor, 0, factor);
        to.write(out.mean, 0, d_, row.data());
        to.write(out.rss, n);
        to.write(out.count, n);
        to.write(out.offset, to.read(out.log_evidence) - own);
        to.write(out.scale, 0, d_, ones.data());
        to.write(out.root, 0, d_, d_, basis);
        to.write(out.sigma, sigma);
        to.write(out.noise_dof, dof() - n);
        to.write(out.origin, splat<Vec>(kMixture));
      }
    });

    Dense second(d_, d_);
    const double share = deflation(dof());
    for (long g = 0; g < nodes_.rows; g++) {
      if (!(weights_[g] > 0)) continue;
      const Population& found = populations_[g];
      for (long i = 0; i < d_; i++)
        for (long j = 0; j < d_; j++)
          second[i][j] += weights_[g] * (found.noise / share * inner(d_, found.V[i], found.V[j]) +
                                         (found.residual[i] - top_.residual[i]) *
                                             (found.residual[j] - top_.residual[j]));
    }
    return outside * transposed(cholesky_factor(std::move(second)));
  }

 private:
  double dof() const { return data_.noise ? kInf : data_.rows - d_; }

  // The lower triangular root of a new group's scale matrix at the centre of the nodes.
  void find_prior_root() {
    auto average = [&](auto f) {
      return sum_over(nodes_.rows,
                      [&](long g) { return weights_[g] > 0 ? weights_[g] * f(g) : 0; });
    };
    const double noise = average([&](long g) { return populations_[g].noise; });
    Vector<double> node(size_);
    for (long p = 0; p < size_; p++) node[p] = average([&](long g) { return nodes_[g][p]; });
    evaluate(node.data());
    const Population& found = populations_.back();
    const Dense upper = triangularized(tabulate(q_ + d_, d_, [&](long i, long j) {
      return i < q_ ? found.directions[i][j] : found.V[j][i - q_];
    }));
    prior_root_ = sqrt(noise) * transposed(upper);
  }

  static double inner(long n, const double* a, const double* b) {
    return sum_over(n, [&](long i) { return a[i] * b[i]; });
  }

  // Over the nodes, for one block of groups.
  struct Sums {
    Vector<Vec> shift;
    Matrix<Vec> squares, scale;
    Vec noise{};
    explicit Sums(long d) : shift(d), squares(d, d), scale(d, d) {}
  };

  void sum_up(long block, Moments& moments, Vector<Vec>& origin, Sums& sums) const {
    sums.shift.clear(), sums.squares.clear(), sums.scale.clear(), sums.noise = Vec{};
    moments(top_, block), std::copy_n(moments.mean.data(), d_, origin.data());
    for (long g = 0; g < nodes_.rows; g++) {
      if (!(weights_[g] > 0)) continue;
      moments(populations_[g], block);
      const double weight = weights_[g];
      sums.noise += weight * populations_[g].noise;
      for (long j = 0; j < d_; j++) {
        const Vec apart = weights_[g] * (moments.mean[j] -= origin[j]);
        sums.shift[j] += apart;
        for (long i = 0; i <= j; i++)
          sums.squares[i][j] += apart * moments.mean[i],
              sums.scale[i][j] += weight * moments.cov[i][j];
      }
    }
  }

  // Set `centre`, and in `width` the SDs of the nodes, from one or many multiples of the maximum.
  void start(const Vector<double>& variances) {
    const double count = larger(data_.count, 1.0);
    const double spare = sum(sum_over(data_.ranges.blocks, [&](long block) {
      return larger(data_.n[block] - double(q_), Vec{});
    }));
    const long m = spare - (d_ - q_) < effort_.few_spare_rows && !data_.noise ? effort_.starts : 1;
    const double range = 10 * (1 + *std::max_element(variances.data(), variances.data() + q_));
    Dense centres(m, size_), spreads(m, size_);
    Vector<double> weights(m);
    for (long g = 0; g < m; g++) {
      const double size = std::pow(range, -g / (effort_.starts - 1));
      for (long p = 0; p < size_; p++) {
        const auto [j, i] = design_.entries[p];
        const double own = size * variances[j] + (1 + size * variances[j]) * sqrt(2 / count);
        const double blur = 1 + 1 / own;
        centres[g][p] = i == j ? log(own) / 2 : 0;
        spreads[g][p] = (i == j ? blur / 2 : 1) * blur / count;
      }
      if (m > 1) weights[g] = fmax(evaluate(centres[g]), -kInf);
    }
    const double total = log_sum_exp(m, [&](long g) { return weights[g]; });
    auto average = [&](auto f) {
      return sum_over(m, [&](long g) { return exp(weights[g] - total) * f(g); });
    };
    for (long p = 0; p < size_; p++) {
      centre[p] = average([&](long g) { return centres[g][p]; });
      width[p] = sqrt(
          average([&](long g) { return spreads[g][p] + std::pow(centres[g][p] - centre[p], 2); }));
    }
  }

  // Returns the variance along each axis.
  Vector<double> find_axes(const Dense& unit) {
    const Dense root = transposed(data_.R * unit) * transposed(top_.directions);
    Dense cov = root * transposed(root), turn = identity(q_);
    Vector<double> variances(q_);
    const double trace = sum_over(q_, [&](long i) { return cov[i][i]; });
    for (long i = 0; i < q_; i++)
      variances[i] = root[i][i] * root[i][i], cov[i][i] += (q_ - i) * (1e-6 + 1e-12 * trace);
    if (!design_.diagonal && is_finite(trace)) {
      const Eigen eigen(std::move(cov));
      std::vector<long> order(q_);
      std::iota(order.begin(), order.end(), 0);
      std::sort(order.begin(), order.end(),
                [&](long a, long b) { return eigen.values[a] > eigen.values[b]; });
      for (long j = 0; j < q_; j++) {
        const double* axis = eigen.axes[order[j]];
        const double sign = std::copysign(1.0, std::accumulate(axis, axis + q_, 0.0));
        variances[j] = eigen.values[order[j]];
        for (long i = 0; i < q_; i++) turn[i][j] = sign * axis[i];
      }
    }
    axes = unit * turn;
    return variances;
  }

  // `_population`. It keeps the population, and returns the log density.
  double evaluate(const double* node) {
    Dense L(q_, q_);
    double prior = 0;
    for (long p = 0; p < size_; p++)
      if (const auto [j, i] = design_.entries[p]; i == j)
        L[i][i] = exp(node[p]), prior += node[p] * (design_.diagonal ? 1 : q_ - i);
    for (long p = 0; p < size_; p++)
      if (const auto [j, i] = design_.entries[p]; i != j) {
        const double spread = sqrt(1 + L[i][i] * L[i][i]);
        L[i][j] = node[p] * spread, prior += log(spread);
      }
    const Population& found = populations_.emplace_back(model_, axes * L, x_.data());
    // In the frame, the average group has X'X = I.
    const Dense& D = found.directions;
    for (long i = 0; i < q_; i++)
      for (long j = 0; j < q_; j++)
        L[i][j] = (i == j) + inner(d_, D[i], D[j]) * data_.count / data_.rows;
    if (!design_.diagonal) L = cholesky_factor(std::move(L));
    for (long i = 0; i < q_; i++) prior -= log(L[i][i]) * (design_.diagonal ? 1 : 2 * q_);
    return found.log_evidence + prior;
  }

  // `lattice.weighted`.
  void weigh(int coarser) {
    long level = (data_.count > effort_.groups_per_level[0]) +
                 (data_.count > effort_.groups_per_level[1]) + coarser;
    for (level = std::min(level, 2L);
         level && effort_.lattice_nodes[level] < effort_.nodes_per_entry * size_;)
      level--;
    const long m = effort_.lattice_nodes[level], root = effort_.lattice_roots[level];
    nodes_ = Dense(m, size_), weights_ = Vector<double>(m), populations_.clear(),
    populations_.reserve(m);
    Vector<double> heights(m);
    double top = -kInf;
    for (long g = 0; g < m; g++) {
      for (long p = 0, step = 1; p < size_; p++, step = step * root % m) {
        const double u = ((g * step + m / 2) % m + 0.5) / m, low = log(u), high = log(1 - u);
        nodes_[g][p] = centre[p] + width[p] * (low - high), heights[g] -= low + high;
      }
      top = larger(heights[g] += evaluate(nodes_[g]), top);
    }
    log_integral = log_sum_exp(m, [&](long g) { return heights[g]; }) - log(double(m)) +
                   sum_over(size_, [&](long p) { return log(width[p]); });
    auto enough = [&](double power) {
      for (long g = 0; g < m; g++)
        weights_[g] = heights[g] > -kInf ? exp(power * (heights[g] - top)) : 0;
      scale_row(weights_.data(), 0, m, 1 / sum_over(m, [&](long g) { return weights_[g]; }));
      return inner(m, weights_.data(), weights_.data()) * m * effort_.least_share < 1;
    };
    if (enough(1)) return;
    double power = 0.5;
    for (int i = 0; i < 12; i++) power += std::ldexp(enough(power) ? 0.25 : -0.25, -i);
    enough(power);
  }

  const Groups& data_;
  const Effort& effort_;
  const Population& top_;
  Design design_;
  const Model model_;
  const long d_, q_, size_;
  std::vector<double> x_;  // the identity
  Dense nodes_, prior_root_;
  Vector<double> weights_;
  std::vector<Population> populations_;
};

}  // namespace jaxblr::INSTRUCTION_SET::pooling
