// Groups of rows as a model of terms: `_learning/groups.py` and `terms/frame.py`.
#pragma once

#include "learning/terms/model.h"
#include "model/results.h"

namespace jaxblr::INSTRUCTION_SET::terms {

// `groups.Pooling`, and `accuracy.PoolingLimits`, which explains them.
struct Pooling {
  const Call& call;
  bool CONSTANT(diagonal), CONSTANT(reml), CONSTANT(integrate), CONSTANT(marginal);
  std::span<const double> varying = call.list("varying"), cells = call.list("cells");
  double CONSTANT(min_noise), CONSTANT(accurate_noise), CONSTANT(accurate_noise_per_row),
      CONSTANT(rank_tolerance), CONSTANT(sensitivity), CONSTANT(noise_floor),
      CONSTANT(least_excess), CONSTANT(half_cauchy);
};

struct GroupFields {
  Field R, z, residual, count, log_weight, status, shared, cross, rss;
};

// The stored groups of one member of the batch.
struct Groups {
  const GroupFields& fields;
  const Index member, size = fields.status.size, height = fields.R.shape[1], d = fields.R.shape[2];
  const Vec* precisions = nullptr;  // for each block, what its weights are multiplied by

  Index blocks() const { return ceil_div(size, kWidth); }

  // The groups of a block, among those of all the members that a field holds.
  Members<Vec> lanes(const Field& field, Index block) const {
    const Index first = field.start(member) / field.size * size;
    return {first + block * kWidth, first + size};
  }

  void read(const Field& field, Index block, Index rows, Index columns, View<Vec> to) const {
    lanes(field, block).read(field.unstacked(), 0, rows, columns, to);
  }

  void write(const Field& field, Index block, Index rows, Index columns, View<Vec> from) const {
    lanes(field, block).write(field.unstacked(), 0, rows, columns, from);
  }
};

// A block of `valid` groups.
struct Block {
  Matrix<Vec> rows;  // [R z]
  Vec residual{}, count{}, log_weight{}, status{};

  explicit Block(const Groups& groups) : rows(groups.height, groups.d + 1), groups_(groups) {}

  void read(Index block) {
    const GroupFields& fields = groups_.fields;
    groups_.read(fields.R, block, rows.rows, groups_.d, rows);
    groups_.read(fields.z, block, rows.rows, 1, {rows, 0, groups_.d});
    groups_.read(fields.residual, block, 1, 1, {&residual, 0});
    groups_.read(fields.count, block, 1, 1, {&count, 0});
    groups_.read(fields.log_weight, block, 1, 1, {&log_weight, 0});
    groups_.read(fields.status, block, 1, 1, {&status, 0});
    for (Index l = groups_.size - block * kWidth; l < kWidth; l++) set_lane(status, l, kInvalid);
    Vec root = splat<Vec>(1);
    if (groups_.precisions) {
      root = sqrt(groups_.precisions[block]);
      log_weight += count * log(groups_.precisions[block]);
    }
    const Mask<Vec> valid = status < kImproper;
    fill<Vec>(rows.rows, rows.columns, rows,
              [&](Index i, Index j) { return valid ? root * rows[i][j] : Vec{}; });
    residual = valid ? root * residual : Vec{};
    count = valid ? count : Vec{};
    log_weight = valid ? log_weight : Vec{};
  }

  // The sum of squares at the weights w(0), w(1), ...
  Vec squares(auto w) const {
    const Index d = groups_.d;
    return residual * residual + sum_over(rows.rows, [&](Index i) {
             const Vec e = rows[i][d] - sum_over(d, [&](Index j) { return rows[i][j] * w(j); });
             return e * e;
           });
  }

 private:
  const Groups& groups_;
};

// `groups.model`, with its `Units`.
class GroupModel : public Model {
 public:
  Dense centre, inverse, spread, place;
  double unit, condition = 0, log_weight;
  bool determined, exact;

  GroupModel(const Groups& groups, const Pooling& pooling, std::optional<double> sigma,
             const Threads& threads)
      : Model(Structure(pooling.cells, std::max<Index>(pooling.varying.size(), 1), pooling.reml),
              groups.d, {threads, groups.blocks()}) {
    const Field& stored = groups.fields.shared;
    const Dense shared(stored ? stored.shape[0] : 0, m + 1);
    if (shared.rows)
      Members<double>(groups.member, groups.member + 1).read(stored, 0, shared.rows, m + 1, shared);
    const double residual = tally(groups);
    find_frame(groups, pooling, shared, residual);
    form_grams(groups, shared);
    gram[m][m] += residual * residual / (unit * unit) + pooling.min_noise * n;
    signal.assign(structure.size, counts[0] / n);
    tail.assign(structure.size, pooling.half_cauchy);
    if (sigma) noise = std::pow(*sigma / unit, 2);
  }

  double log_jacobian(bool reml) const {
    const double flat =
        sum_over(reml ? m : 0, [&](Index i) { return log(unit * abs(inverse[i][i])); });
    return flat - n * log(unit) + log_weight / 2;
  }

 private:
  // It returns the norm of the groups' residuals.
  double tally(const Groups& groups) {
    enum { kRows, kGroups, kLogWeight, kSquares, kSpare, kSums };
    std::vector<char> used(ranges.blocks);
    const Dense total = ranges.total(1, kSums, 100.0 * m, [&](Index first, Index last, auto sums) {
      Block one(groups);
      for (Index block = first; block < last; block++) {
        one.read(block);
        used[block] = any(one.count != 0);
        sums[0][kRows] += one.count;
        sums[0][kGroups] += one.count > 0 ? splat<Vec>(1) : Vec{};
        sums[0][kLogWeight] += one.log_weight;
        sums[0][kSquares] += one.residual * one.residual;
        sums[0][kSpare] += larger(one.count - double(structure.size), Vec{});
      }
    });
    while (ranges.blocks > 1 && !used[ranges.blocks - 1]) ranges.blocks--;
    n = total[0][kRows];
    spare = total[0][kSpare] - (m - structure.size);
    log_weight = total[0][kLogWeight];
    counts.assign(structure.size, larger(total[0][kGroups], 1.0));
    return sqrt(total[0][kSquares]);
  }

  void find_frame(const Groups& groups, const Pooling& pooling, const Dense& shared,
                  double residual) {
    const Index width = m + 1, q = structure.size, from_groups = ranges.tasks() * kWidth * width;
    Dense stack(from_groups + shared.rows + 1, width);
    ranges.run(500 + 2.0 * groups.height * m * m, [&](Index task, Index first, Index last) {
      Triangle<Vec> form(width, 0);
      Reflector<Vec> reflector(width);
      Block one(groups);
      for (Index block = first; block < last; block++) {
        one.read(block);
        reflector.absorb(form, one.rows, groups.height, pooling.rank_tolerance);
      }
      for (Index i = 0; i < width; i++)
        for (Index j = i; j < width; j++)
          for (int l = 0; l < kWidth; l++)
            stack[(task * kWidth + l) * width + i][j] = form.top[i][j][l];
    });
    for (Index i = 0; i < shared.rows; i++) std::copy_n(shared[i], width, stack[from_groups + i]);
    stack[stack.rows - 1][m] = residual;

    const Dense top = triangularized(std::move(stack));
    inverse = inverted(top, m);
    centre = solved(top, tabulate(m, 1, [&](Index i, Index) { return top[i][m]; }));
    determined = n > m && (counts[0] > 1 || pooling.varying.empty());
    for (Index j = 0; j < m; j++) {
      const double inflation = column_norm(top, j) * sqrt(inner(m, inverse[j], inverse[j]));
      determined &= inflation * pooling.rank_tolerance < 1;
      condition = larger(condition, inflation);
    }
    const double size = column_norm(top, m);
    exact = top[m][m] <= pooling.rank_tolerance * size;
    unit = size == 0 ? pooling.noise_floor
                     : larger(top[m][m] / sqrt(n), pooling.rank_tolerance * size);

    const Dense R = tabulate(m, m, [&](Index i, Index j) { return top[i][j]; });
    spread = Dense(m, q);
    if (!pooling.varying.empty()) {
      const Dense pick = tabulate(m, q, [&](Index i, Index j) { return pooling.varying[j] == i; });
      const Dense Z = R * pick;
      auto norms = [&](Index i, Index j) { return i == j ? column_norm(Z, j) : 0; };
      columns =
          1 / sqrt(counts[0]) * (pooling.diagonal ? tabulate(q, q, norms) : triangularized(1 * Z));
      spread = pick * inverted(columns, q);
    }
    place = R * spread;
  }

  void form_grams(const Groups& groups, const Dense& shared) {
    const Index q = structure.size, width = m + 1;
    // [X y] in the frame is [X y] T', and T is lower triangular.
    const Dense T = tabulate(width, width, [&](Index j, Index i) {
      return j < m ? (i < m ? inverse[i][j] : 0) : (i < m ? -centre[i][0] : 1) / unit;
    });
    const Dense directions = transposed(spread);
    gram = ranges.total(width, width, 100 + 2.0 * groups.height * m * m,
                        [&](Index first, Index last, auto sums) {
                          Block one(groups);
                          const Matrix<Vec> both(groups.height, q + width);
                          for (Index block = first; block < last; block++) {
                            one.read(block);
                            fill<Vec>(both.rows, q + width, both, [&](Index i, Index j) {
                              return j < q ? dot(m, one.rows[i], directions[j])
                                           : dot(j - q + 1, one.rows[i], T[j - q]);
                            });
                            add_product<Vec>(q, q + width, both.rows, both, both, strip(block));
                            add_gram(both.rows, width, {both, 0, q}, sums);
                          }
                        });
    const Dense rows = shared * transposed(T);
    add_product<double>(width, width, rows.rows, rows, rows, gram);
  }
};

}  // namespace jaxblr::INSTRUCTION_SET::terms
