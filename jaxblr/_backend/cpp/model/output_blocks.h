// The outputs that share one X, a block at a time, with the vectors' lanes along the outputs.
#pragma once

#include <numeric>

#include "linalg/triangular.h"
#include "model/data.h"

namespace jaxblr::INSTRUCTION_SET {

// Which outputs are the columns of a block: some of one member's, or all those of some members.
struct OutputBlock {
  Index k;  // the outputs of each member
  bool across_members;
  Index first_member, last_member, first_output, last_output;

  Index columns() const {
    if (!across_members) return last_output - first_output;
    return ceil_div(last_member - first_member, kWidth) * kWidth * k;
  }

  // Call f(members, first output, number of outputs, view) for the parts of a matrix of the block.
  void for_parts(View<double> values, auto f) const {
    if (!across_members)
      return f(Members<double>(first_member, last_member), first_output, columns(), values);
    View<Vec> part(reinterpret_cast<Vec*>(values.data), values.stride / kWidth);
    for (Index member = first_member; member < last_member; member += kWidth) {
      f(Members<Vec>(member, last_member), 0, k, part);
      part.data += k;
    }
  }

  // Some rows of a field whose last axis is K.
  void read(const Field& field, Index row, Index rows, View<double> to) const {
    for_parts(to, [&](const auto& members, Index first, Index count, auto part) {
      members.read_columns(field, row * k + first, k, rows, count, part);
    });
  }

  void write(const Field& field, Index rows, View<double> values) const {
    if (!field) return;
    for_parts(values, [&](const auto& members, Index first, Index count, auto part) {
      members.write_columns(field, first, k, rows, count, part);
    });
  }

  void read(const Field& field, const Vector<double>& to) const {
    read(field, 0, 1, {to.data(), 0});
  }

  void write(const Field& field, const Vector<double>& values) const {
    write(field, 1, {values.data(), 0});
  }
};

// With few features the rows of Y are used once or twice, so they should stay in the nearest cache.
// The error of a long sum needs longer pieces.
inline Index rows_in_hand(Index n, Index d) {
  const Index rows = d >= kLargeSize ? 512 : n > 4096 ? 128 : d <= 16 ? 16 : 64;
  return std::clamp<Index>(n, 1, rows);
}

// The rows of a block's Y that will be read next.
class Ahead {
 public:
  Ahead() = default;
  Ahead(const Field& Y, Index entry, Index k)
      : bytes_(Y.type == Type::f64 ? 8 : 4),
        rows_{reinterpret_cast<uintptr_t>(Y.high) + entry * bytes_, k * bytes_} {}

  // sums += A'Y, while memory delivers them: each tile asks for one cache line of each row.
  void add_product_meanwhile(Index d, Index columns, Index count, View<double> A, View<double> Y,
                             View<double> sums) const {
    if (!rows_.step || d >= kLargeSize) return add_product<double>(d, columns, count, A, Y, sums);
    constexpr Index kColumns = kTileVectors * kWidth;
    const Index tiles = ceil_div(d, kTileRows);
    for (Index c = 0; c < columns; c += kColumns)
      for (Index tile = 0, i = 0; tile < tiles; tile++, i += kTileRows) {
        Prefetch line{rows_.address + (c + kColumns * tile / tiles) * bytes_, rows_.step};
        add_product<double>(std::min<Index>(kTileRows, d - i), std::min(kColumns, columns - c),
                            count, A.from(0, i), Y.from(0, c), sums.from(i, c), 1, &line);
      }
  }

 private:
  Index bytes_ = 0;
  Prefetch rows_;
};

// The rows of one member that exist. Their weighted X is kept, and Y is read when it is needed.
class KeptRows {
 public:
  Matrix<double> X;
  Tally<double> tally;
  Index n = 0;

  KeptRows(const Data& data, const Limits& limits, Index member)
      : X(data.total_rows(), data.d), data_(data), numbers_(X.rows + 1), roots_(X.rows + 1) {
    const Data design = data.without_outputs();
    for (Index first = 0; first < X.rows; first += Data::kMaxBlock) {
      const Index count = std::min(Data::kMaxBlock, X.rows - first);
      design.choose(member, first, count, &numbers_[n], &roots_[n]);
      n += design.load(member, first, count, {X, n}, tally);
    }
    for (double& root : roots_) root = sqrt(root);
    design.complete<double>({member, member + 1}, limits, tally, nullptr);
  }

  // The weighted Y of `count` of these rows, from `first` on.
  void read(const OutputBlock& block, Index first, Index count, View<double> to) const {
    const Index* numbers = &numbers_[first];
    const Index period = data_.summaries.empty() ? X.rows : data_.d;
    for (Index i = 0, run; i < count; i += run) {
      const Index row = numbers[i] % period, most = std::min(count - i, period - row);
      for (run = 1; run < most && numbers[i + run] == numbers[i] + run;) run++;
      const Field& Y =
          data_.summaries.empty() ? data_.rows.y : data_.summaries[numbers[i] / period].z;
      block.read(Y, row, run, to.from(i, 0));
    }
    for (Index i = 0; i < count && data_.rows.weights; i++)
      scale_row(to[i], 0, block.columns(), roots_[first + i]);
  }

  // Where a block's Y goes on from one of these rows, if that is plain.
  Ahead following(const OutputBlock& block, Index row) const {
    const Field& Y = data_.rows.y;
    if (!Y || block.across_members || row >= n) return {};
    return {Y, Y.start(block.first_member) + numbers_[row] * block.k + block.first_output, block.k};
  }

  // The squares that summaries hold beside their rows.
  void read_rest(const OutputBlock& block, Vector<double>& rest, Vector<double>& spare) const {
    rest.clear();
    for (const SummaryFields& summary : data_.summaries) {
      block.read(summary.residual, spare);
      add_squares<double>(1, 0, block.columns(), {spare.data(), 0}, rest.data());
    }
  }

 private:
  const Data& data_;
  std::vector<Index> numbers_;
  std::vector<double> roots_;
};

// Reflections of rows Z into a triangle P, kept as [P; Z] = [top; Q] R with orthonormal columns.
// Outputs then need only matrix products. See `householder._projected`.
struct Orthonormal {
  static constexpr Index kRows = 64;
  Triangle<double> form;
  Matrix<double> Q, top_transposed;

  // `rows(first, count, to)` gives some of the n rows of Z.
  Orthonormal(Triangle<double> start, Index n, double tolerance, auto rows)
      : form(std::move(start)), Q(n, form.d), top_transposed(form.d, form.d) {
    struct Reflection {
      double old, inverse, step;
    };
    const Index d = form.d, blocks = ceil_div(n, kRows);
    std::vector<Reflection> reflections(blocks * d);
    Matrix<double> block(kRows, d), top(d, d);
    Reflector<double> reflector(d);
    // Until they are undone, Q holds the reflections' vectors.
    for (Index b = 0; b < blocks; b++) {
      const Index first = b * kRows, count = std::min(kRows, n - first);
      rows(first, count, View<double>(block));
      reflector.absorb(form, block, count, tolerance,
                       [&](Index j, double old, double inverse, double step) {
                         reflections[b * d + j] = {old, inverse, step};
                         for (Index i = 0; i < count; i++) Q[first + i][j] = block[i][j];
                       });
    }
    Vector<double> dots(d);
    for (Index j = 0; j < d; j++) top[j][j] = 1;
    for (Index b = blocks - 1; b >= 0; b--) {
      const Index first = b * kRows, count = std::min(kRows, n - first);
      block.clear();
      for (Index j = d - 1; j >= 0; j--) {
        const Reflection& undone = reflections[b * d + j];
        if (undone.inverse == 0) continue;  // the column was dependent
        const Index left = block.aligned(j);
        dots.clear();
        add_product<double>(1, d - left, count, {Q, first, j}, {block, 0, left}, {&dots[left], 0});
        for_vectors<double>(j, d, [&](Index c) {
          const Vec after = load(top[j] + c);
          const Vec before = (undone.old * after - load(&dots[c])) * undone.inverse;
          store(top[j] + c, before);
          store(&dots[c], (before + after) * undone.step);
        });
        for (Index i = 0; i < count; i++) {
          double* row = block[i];
          const double v = Q[first + i][j];
          for_vectors<double>(j, d,
                              [&](Index c) { store(row + c, load(row + c) + v * load(&dots[c])); });
        }
      }
      for (Index i = 0; i < count; i++) std::copy_n(block[i], d, Q[first + i]);
    }
    transpose<double>(d, d, top, top_transposed);
  }
};

// The passes over the Y of a block.
class OutputPasses {
 public:
  OutputPasses(const KeptRows& rows, Index width)
      : rows_(rows), d_(rows.X.columns), Y_(rows_in_hand(rows.n, d_), width) {}

  // X'Y and the diagonal of Y'Y.
  void sum(const OutputBlock& block, Matrix<double>& XY, Vector<double>& norms) {
    XY.clear();
    norms.clear();
    for (Index first = 0; first < rows_.n; first += Y_.rows) {
      const Index count = std::min(Y_.rows, rows_.n - first);
      rows_.read(block, first, count, Y_);
      add_squares<double>(count, 0, block.columns(), Y_, norms.data());
      add_sums(block, first, count, rows_.X, block.columns(), XY);
    }
  }

  // With e = scale (Y - X m) for the `chosen` columns, which must ascend: z = Q'e, and the squares
  // of what that leaves. They get the first columns of z and rss. An absent m is 0. If all the
  // columns are chosen, `norms` gets the diagonal of Y'Y.
  void project(const OutputBlock& block, const std::vector<Index>& chosen, const Orthonormal& basis,
               const Matrix<double>* m, double scale, Matrix<double>& z, Vector<double>& rss,
               Vector<double>& norms) {
    const Index columns = chosen.size();
    const bool all = columns == block.columns();
    if (!turned_.rows) {
      turned_ = Matrix<double>(d_, Y_.rows);
      spare_ = Matrix<double>(d_, Y_.columns);
    }
    auto pick = [&](Index count, View<double> from, View<double> to) {
      for (Index i = 0; i < count; i++)
        for (Index c = 0; c < columns; c++) to[i][c] = from[i][chosen[c]];
    };
    // Y -= A B, for some rows of A.
    auto subtract = [&](Index count, View<double> A, View<double> B) {
      transpose<double>(count, d_, A, turned_);
      add_product<double>(count, columns, d_, turned_, B, Y_, -1);
    };
    auto for_residuals = [&](bool with_norms, auto f) {
      for (Index first = 0; first < rows_.n; first += Y_.rows) {
        const Index count = std::min(Y_.rows, rows_.n - first);
        rows_.read(block, first, count, Y_);
        if (with_norms) add_squares<double>(count, 0, columns, Y_, norms.data());
        if (!all) pick(count, Y_, Y_);
        if (m) subtract(count, {rows_.X, first}, all ? *m : spare_);
        for (Index i = 0; i < count && scale != 1; i++) scale_row(Y_[i], 0, columns, scale);
        f(first, count);
      }
    };
    if (m && !all) pick(d_, *m, spare_);
    if (all) norms.clear();
    z.clear();
    rss.clear();
    for_residuals(
        all, [&](Index first, Index count) { add_sums(block, first, count, basis.Q, columns, z); });
    for_residuals(false, [&](Index first, Index count) {
      subtract(count, {basis.Q, first}, z);
      add_squares<double>(count, 0, columns, Y_, rss.data());
    });
    spare_.clear();
    add_product<double>(d_, columns, d_, basis.top_transposed, z, spare_);
    add_squares<double>(d_, 0, columns, spare_, rss.data());
  }

 private:
  // sums += A'Y for the rows in hand.
  void add_sums(const OutputBlock& block, Index first, Index count, const Matrix<double>& A,
                Index columns, Matrix<double>& sums) const {
    const Ahead next = columns < block.columns() ? Ahead{} : rows_.following(block, first + count);
    next.add_product_meanwhile(d_, columns, count, {A, first}, Y_, sums);
  }

  const KeptRows& rows_;
  const Index d_;
  Matrix<double> Y_, turned_, spare_;
};

}  // namespace jaxblr::INSTRUCTION_SET
