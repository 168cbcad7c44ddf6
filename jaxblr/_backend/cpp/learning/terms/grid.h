// The integral over a few blocks, on a grid: `_learning/terms/grid.py`, which explains it.
#pragma once

#include <array>

#include "learning/terms/model.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// `grid.Integral`.
struct Integral {
  Dense upper;  // upper'upper is the scale matrix
  std::vector<double> mean, ratios;
  double noise = 0, condition = 0;
};

// Each lane of a vector holds a node.
class Grid {
 public:
  // `grid.CONSTANTS`.
  struct Constants {
    const Call& call;
    double CONSTANT(grid_effects), CONSTANT(grid_columns), CONSTANT(grid_nodes),
        CONSTANT(grid_reach), CONSTANT(grid_depth), CONSTANT(grid_least_depth),
        CONSTANT(grid_coarsening), CONSTANT(grid_rounding), CONSTANT(grid_tail),
        CONSTANT(rank_tolerance);
  };

  // `rss` and `size` are those of `Residual`.
  Grid(const Constants& constants, const Model& model, double rss, double size)
      : own_(constants),
        model_(model),
        k_(model.structure.size),
        m_(model.m),
        data_(m_, 1),
        left_(m_, m_ + 1),
        R_(m_, m_ + 1),
        roots_(k_) {
    Dense rows = 1 * model.rows;
    Reflector<double>(m_ + 1).absorb(data_, rows, rows.rows - 1, own_.rank_tolerance);
    const bool spare = sum_over(m_, [&](Index j) { return Index(data_.top[j][j] > 0); }) < model.n;
    const bool exact = spare && data_.rss[0] + rss <= std::pow(own_.rank_tolerance, 2) * size;
    const double floor = exact ? std::pow(rows[rows.rows - 1][m_], 2) : 0;
    data_.rss[0] += rss + floor + own_.grid_rounding * size;
    if (model.noise && model.noise_dof == kInf) data_.rss[0] = 0;
    for (Index b = 0; b < k_; b++) {
      steps_.push_back(1 / sqrt(smaller(model.counts[b], larger(model.n, 1.0)) + 1));
      units_.push_back(1 / sqrt(larger(model.counts[b], model.signal[b])));
    }
    for (search(); crowded(); search())
      for (double& step : steps_) step *= own_.grid_coarsening;
  }

  // `integral`. `precisions` are those of `integrated.central`.
  Integral integral(double dof, const std::vector<double>& precisions) {
    Triangle<Vec> sums(m_ + 1, 0);
    Reflector<Vec> reflector(m_ + 1);
    Matrix<Vec> rows(m_ + 1, m_ + 1), root(m_, m_ + 1), central(2, k_);
    Vector<Vec> reciprocals(m_), mean(m_);
    const double most = model_.noise ? kInf : most_rss();
    Vec total{}, all_counted{}, noises{}, condition{};
    for (size_t first = 0; first < nodes_.size(); first += kWidth) {
      const Vec rss = fit(nodes_, first);
      Vec weight{};
      for (size_t g = first; g < std::min(first + kWidth, nodes_.size()); g++)
        set_lane(weight, g - first, exp(nodes_[g].height - nodes_[0].height));
      const Vec n = splat<Vec>(model_.n),
                noise = model_.noise ? *model_.noise * noise_ratio(rss / *model_.noise, n,
                                                                   splat<Vec>(model_.noise_dof))
                                     : rss / n;
      fill<Vec>(m_, m_ + 1, root,
                [&](Index i, Index j) { return j == m_ ? R_[i][m_] : splat<Vec>(i == j); });
      invert_diagonal(R_, m_, reciprocals.data());
      solve<Vec>(R_, reciprocals.data(), m_, root, m_ + 1);
      const Vec counted = rss > most ? weight * most / rss : weight;
      const Vec within = sqrt(counted * noise), between = sqrt(counted * deflation(dof));
      Vec squares{};
      rows.clear();
      rows[m_][0] = between;
      for (Index j = 0; j < m_; j++) {
        const Vec r = roots_[model_.effect[j]];
        for (Index i = j; i < m_; i++) rows[i][j + 1] = within * r * root[j][i];
        rows[m_][j + 1] = between * r * root[j][m_];
        mean[j] += weight * r * root[j][m_];
        squares += r * r * dot(m_, root[j], root[j]) * model_.gram[j][j];
      }
      reflector.absorb(sums, rows, m_ + 1, 0);
      for (Index b = 0; b < k_; b++) {
        const Vec ratio = roots_[b] * roots_[b], share = weight / (1 + precisions[b] * ratio);
        central[0][b] += share * ratio;
        central[1][b] += share;
      }
      total += weight;
      all_counted += counted;
      noises += counted * noise;
      condition += weight * sqrt(squares);
    }
    const Dense all = triangularized(tabulate(kWidth * (m_ + 1), m_ + 1, [&](Index i, Index j) {
      return j < i / kWidth ? 0
                            : lane(sums.top[i / kWidth][j], i % kWidth) / sqrt(sum(all_counted));
    }));
    Integral found{tabulate(m_, m_, [&](Index i, Index j) { return all[i + 1][j + 1]; }), {}, {}};
    for (Index j = 0; j < m_; j++) found.mean.push_back(sum(mean[j]) / sum(total));
    for (Index b = 0; b < k_; b++) found.ratios.push_back(sum(central[0][b]) / sum(central[1][b]));
    found.noise = sum(noises) / sum(all_counted);
    found.condition = sum(condition) / sum(total);
    return found;
  }

 private:
  struct Node {
    std::array<Index, 3> index{};
    double height = -kInf, rss = 0;
  };

  // `_fit`, for the nodes from `first` on. It sets the roots and R, and returns the rss.
  Vec fit(const std::vector<Node>& nodes, size_t first) {
    stop_if_interrupted();
    for (Index b = 0; b < k_; b++) {
      Vec t{};
      for (int l = 0; l < kWidth; l++)
        set_lane(t, l, (nodes[std::min(first + l, nodes.size() - 1)].index[b] + 0.5) * steps_[b]);
      const Vec growth = exp(t);
      roots_[b] = units_[b] * (growth - 1 / growth) / 2;
    }
    for (Index i = 0; i < m_; i++) {
      for (Index j = i; j < m_; j++) left_[i][j] = data_.top[i][j] * roots_[model_.effect[j]];
      left_[i][m_] = splat<Vec>(data_.top[i][m_]);
    }
    // Reflect one triangle into the identity. Step j touches only the first j + 1 of its rows.
    for (Index j = 0; j < m_; j++) {
      Vec* row = R_[j];
      std::fill(row + j, row + m_ + 1, Vec{});
      add_product<Vec>(1, m_ + 1 - j, j + 1, {left_, 0, j}, {left_, 0, j}, {row + j, 0});
      row[j] = sqrt(1 + row[j]);
      const Vec inverse = 1 / row[j], step = 1 / (1 + row[j]);
      for (Index c = j + 1; c <= m_; c++) row[c] *= inverse;
      for (Index i = 0; i <= j; i++) {
        Vec* rest = left_[i];
        const Vec factor = step * rest[j];
        for (Index c = j + 1; c <= m_; c++) rest[c] -= factor * row[c];
      }
    }
    return data_.rss[0] + sum_over(m_, [&](Index i) { return left_[i][m_] * left_[i][m_]; });
  }

  // `_height`, for the nodes from `first` on.
  void measure(std::vector<Node>& nodes, size_t first) {
    for (; first < nodes.size(); first += kWidth) {
      const Vec rss = fit(nodes, first), n = splat<Vec>(model_.n);
      Vec height = model_.noise ? misfit(rss / *model_.noise, n, splat<Vec>(model_.noise_dof)) / -2
                                : n * log(rss) / -2;
      LogSum<Vec> log_det;
      for (Index j = 0; j < m_; j++) log_det.add(R_[j][j]);
      height -= log_det.value();
      for (Index b = 0; b < k_; b++) {
        const Vec ratio = roots_[b] * roots_[b];
        height += log(units_[b] * units_[b] + ratio) / 2 -
                  model_.tail[b] * log(1 + model_.signal[b] * ratio);
      }
      for (size_t g = first; g < std::min(first + kWidth, nodes.size()); g++)
        nodes[g] = {nodes[g].index, fmax(lane(height, g - first), -kInf), lane(rss, g - first)};
    }
  }

  // `_search`. It leaves the highest node first.
  void search() {
    nodes_.assign(1, {});
    double slope = 0;
    for (Index b = 0; b < k_; b++) {
      nodes_[0].index[b] = own_.grid_reach / steps_[b];
      slope += (model_.counts[b] + 1) * steps_[b];
    }
    measure(nodes_, 0);
    const size_t cells = std::ranges::max(nodes_[0].index) + 1;
    for (Index stride = std::bit_ceil(cells) / 2; stride; stride /= 2) {
      const size_t parents = nodes_.size();
      for (size_t g = 0; g < parents; g++) {
        for (Index corner = 1; corner < 1 << k_; corner++) {
          Node child = nodes_[g];
          for (Index b = 0; b < k_; b++) child.index[b] -= stride * (corner >> b & 1);
          if (std::ranges::min(child.index) >= 0) nodes_.push_back(child);
        }
      }
      measure(nodes_, parents);
      const double floor = std::ranges::max(nodes_, {}, &Node::height).height - own_.grid_depth -
                           slope * (stride - 1);
      std::erase_if(nodes_, [&](const Node& node) { return node.height < floor; });
      if (stride > 1 && nodes_.size() <= own_.grid_nodes) continue;
      std::ranges::stable_sort(nodes_, std::greater{}, &Node::height);
      nodes_.resize(std::min<size_t>(nodes_.size(), own_.grid_nodes));
    }
  }

  // Where `_caps` begin.
  double most_rss() const {
    std::vector<Node> nodes = nodes_;
    std::ranges::sort(nodes, std::greater{}, &Node::rss);
    auto weight = [&](Index g) { return exp(nodes[g].height - nodes_[0].height); };
    const double tail = own_.grid_tail * sum_over(nodes.size(), weight);
    double left = tail, logs = 0;
    for (size_t g = 0; g < nodes.size() && left > 0; left -= weight(g++))
      logs += smaller(left, weight(g)) * log(nodes[g].rss);
    return exp(logs / tail);
  }

  bool crowded() const {
    return nodes_.size() == own_.grid_nodes &&
           nodes_.back().height > nodes_[0].height - own_.grid_least_depth;
  }

  const Constants& own_;
  const Model& model_;
  const Index k_, m_;
  Triangle<double> data_;
  Matrix<Vec> left_, R_;
  Vector<Vec> roots_;
  std::vector<double> steps_, units_;
  std::vector<Node> nodes_;
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
