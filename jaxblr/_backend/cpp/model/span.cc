// An orthonormal basis of a few long rows, and other rows' coordinates. `span.py` defines them.
#include <numeric>

#include "linalg/triangular.h"
#include "runtime/members.h"

namespace jaxblr::INSTRUCTION_SET {
namespace row_span {

using Order = std::vector<Index>;

// How the columns are cut into blocks that fit the cache, and into stretches that threads share.
struct Cuts {
  const Index d, width, blocks, stretches;

  Cuts(Index m, Index n, Index d)
      : d(d),
        width(std::max(m, n) >= kLargeSize ? 384 : 96),
        blocks(ceil_div(d, width)),
        stretches(
            std::clamp<Index>(std::min({m * (n + 16.0) * d / 5e6, d / (4.0 * n), 0x1p23 / n / n}),
                              1, std::min<Index>(blocks, 16))) {}

  // Call f(first column, number of columns) for each block of a stretch.
  void for_blocks(Index stretch, auto f) const {
    for (Index b = blocks * stretch / stretches; b < blocks * (stretch + 1) / stretches; b++)
      f(b * width, std::min(width, d - b * width));
  }
};

// The rows of a stored matrix, times a factor for each row and a unit for each column.
struct Rows {
  const Field& field;
  Index start, d;
  const double *factors = nullptr, *units = nullptr;  // null stands for ones

  // The padding of `to` becomes 0, and so does a row whose factor is 0, whatever it holds.
  void read(Index row, Index first, Index count, double* to) const {
    const double factor = factors ? factors[row] : 1;
    const Index from = start + row * d + first, padded = Matrix<double>::padded(count);
    if (factor == 0) {
      std::fill_n(to, padded, 0.0);
      return;
    }
    auto scaled = [&](const auto* data) {
      Index c = 0;
      for (; c + kWidth <= count; c += kWidth)
        store(to + c,
              widen(data + c) * (units ? factor * load(units + first + c) : factor - Vec{}));
      for (; c < count; c++) to[c] = data[c] * (units ? factor * units[first + c] : factor);
      for (; c < padded; c++) to[c] = 0;
    };
    if (field.type == Type::f64) return scaled(static_cast<const double*>(field.high) + from);
    if (field.type == Type::f32) return scaled(static_cast<const float*>(field.high) + from);
    convert(field, from, count, to);
    scaled(to);
  }

  // Write the transpose of a block. `each(row, entries)` sees its rows on the way.
  void read_transposed(Index n, Index first, Index count, View<double> strip, View<double> to,
                       auto each) const {
    for (Index top = 0; top < n; top += kWidth) {
      const Index rows = std::min<Index>(kWidth, n - top);
      for (Index i = 0; i < rows; i++) {
        read(top + i, first, count, strip[i]);
        each(top + i, strip[i]);
      }
      transpose<double>(kWidth, count, strip, to.from(0, top));
    }
  }
};

void add_to(Matrix<double>& total, const Matrix<double>& part) {
  for (Index i = 0; i < total.rows; i++)
    for_vectors<double>(0, total.columns, [&](Index c) {
      store(total[i] + c, load(total[i] + c) + load(part[i] + c));
    });
}

struct BasisFields {
  Field Q, L, order, skew, leak;
};

struct BasisArguments {
  const Call& call;
  const Field X = call.argument<Field>(0), factors = call.argument<Field>(1),
              units = call.argument<Field>(2), noise = call.argument<Field>(3),
              tolerance = call.argument<Field>(4);
  const BasisFields result = call.result<BasisFields>();
  const Index n = X.shape[0], d = X.shape[1];
  const Threads& threads = threads_within(call, call.members);
  const double CONSTANT(least_pivot), CONSTANT(settled_condition), CONSTANT(negligible),
      CONSTANT(noise_share), CONSTANT(inside), CONSTANT(max_passes), CONSTANT(rank_tolerance),
      CONSTANT(gram_error), CONSTANT(solve_error);
};

// What a pass measures of the new rows: see `span._Measures`.
struct Measures {
  Matrix<double> ratios, squares;  // a vector of partial results for each row
  Vec exposure{};

  explicit Measures(Index n) : ratios(n, kWidth), squares(n, kWidth) {}
};

class Orthonormalise {
 public:
  explicit Orthonormalise(const BasisArguments& a)
      : a_(a),
        n_(a.n),
        cuts_(n_, n_, a.d),
        U_(n_, n_),
        L_(n_, n_),
        factors_(n_),
        units_(a.d),
        norms_(a.d),
        first_squares_(n_),
        weights_(n_),
        reciprocals_(n_),
        order_(n_),
        moves_(n_) {
    for (Index s = 0; s < cuts_.stretches; s++) {
      grams_.emplace_back(n_, n_);
      measures_.emplace_back(n_);
    }
  }

  void operator()(Index index) {
    const Members<double> member(index, index + 1);
    member.read(a_.factors, 0, n_, factors_.data());
    member.read_broadcast(a_.units, a_.d, units_.data());
    const Rows given{a_.X, a_.X.start(index), a_.d, factors_.data(), units_.data()};
    const Rows current{a_.result.Q, index * n_ * a_.d, a_.d};
    Q_ = static_cast<double*>(a_.result.Q.high) + current.start;
    noise_ = member.read(a_.noise);
    std::iota(order_.begin(), order_.end(), 0);
    norms_.clear();
    rank_ = 0;
    pending_ = false;
    dropped_ = 0;

    double tolerance = member.read(a_.tolerance), total = 0, condition = 0, count = 0;
    bool settled = false;
    for (Index pass = 0; pass < a_.max_passes && !settled; pass++) {
      gram(pass ? current : given, pass == 0);
      if (pass == 0) {
        for (Index i = 0; i < n_; i++) total += first_squares_[i] = grams_[0][i][i];
        tolerance = std::min(tolerance, a_.noise_share * noise_ / sqrt(total));
        for (Index j = 0; j < a_.d; j++) norms_[j] = 1 / std::max(norms_[j], 1e-300);
      }
      if (pending_ || !in_order()) pivoted();
      condition = estimate(count);
      accumulate(pass == 0);
      solve_rows(pass ? current : given);
      drop();
      const bool accurate =
          a_.gram_error * condition <= tolerance || condition <= a_.settled_condition * count;
      settled = !is_finite(total) || (accurate && !pending_);
    }

    double exposure = 0;
    for (const Measures& part : measures_) exposure += sum(part.exposure);
    for (Index i = 0; i < n_; i++) {
      if (!is_finite(total)) std::fill_n(L_[i], n_, kNaN);
      member.write(a_.result.order, double(order_[i]), i);
    }
    member.write(a_.result.L, 0, n_, n_, L_);
    member.write(a_.result.skew, settled ? a_.gram_error * condition / std::max(count, 1.0) : 1);
    member.write(a_.result.leak, (a_.solve_error + sqrt(dropped_)) * sqrt(exposure));
  }

 private:
  // It is left in the first of `grams_`.
  void gram(const Rows& rows, bool with_norms) {
    a_.threads.run(cuts_.stretches, kInf, [&] {
      return [&, strip = Matrix<double>(kWidth, cuts_.width),
              block = Matrix<double>(cuts_.width, n_)](Index stretch) {
        Matrix<double>& G = grams_[stretch];
        G.clear();
        cuts_.for_blocks(stretch, [&](Index first, Index count) {
          rows.read_transposed(n_, first, count, strip, block, [&](Index, double* row) {
            if (with_norms) add_squares<double>(1, 0, count, {row, 0}, &norms_[first]);
          });
          add_lower_gram(n_, count, block, G);
        });
      };
    });
    Matrix<double>& G = grams_[0];
    for (Index s = 1; s < cuts_.stretches; s++) add_to(G, grams_[s]);
    for (Index i = 0; i < n_; i++)
      for (Index j = 0; j < i; j++) G[j][i] = G[i][j];
  }

  // The plain Cholesky factor, and whether it will do.
  bool in_order() {
    const Matrix<double>& G = grams_[0];
    for (Index i = 0; i < n_; i++) {
      std::fill_n(U_[i], i, 0.0);
      std::copy(G[i] + i, G[i] + n_, U_[i] + i);
      if (G[i][i] == 0) U_[i][i] = 1;
    }
    cholesky(U_, n_, n_, reciprocals_.data());
    const Index before = std::exchange(rank_, n_);
    double count;
    if (estimate(count) * a_.least_pivot < 1) {
      std::iota(moves_.begin(), moves_.end(), 0);
      return true;
    }
    rank_ = before;
    return false;
  }

  void pivoted() {
    const Matrix<double>& G = grams_[0];
    Vector<double> left(n_), column(n_);
    std::vector<bool> taken(n_);
    for (Index i = 0; i < n_; i++) left[i] = G[i][i];
    U_.clear();
    const Index forced = std::exchange(rank_, 0);
    for (; rank_ < n_; rank_++) {
      Index p = -1;
      for (Index i = 0; i < n_ && (p < 0 || p >= forced); i++)
        if (!taken[i] && left[i] > a_.least_pivot * G[i][i] && (p < 0 || left[i] > left[p])) p = i;
      if (p < 0) break;
      double* row = U_[rank_];
      std::copy_n(G[p], n_, row);
      add_product<double>(1, n_, rank_, {U_, 0, p}, U_, {U_, rank_}, -1);
      const double pivot = sqrt(left[p]), reciprocal = 1 / pivot;
      for (Index i = 0; i < n_; i++) {
        row[i] = taken[i] ? 0 : row[i] * reciprocal;
        left[i] -= row[i] * row[i];
      }
      row[p] = pivot;
      taken[p] = true;
      moves_[rank_] = p;
    }
    for (Index i = 0, k = rank_; i < n_; i++)
      if (!taken[i]) moves_[k++] = i;
    for (Index k = 0; k < n_; k++) {
      permute(U_[k], column.data());
      if (k >= rank_) U_[k][k] = 1;
    }
    invert_diagonal(U_, n_, reciprocals_.data());
    for (Index i = 0; i < n_; i++) permute(L_[i], column.data());
    permute(order_.data(), Order(n_).data());
    permuted_ = true;
  }

  template <class T>
  void permute(T* entries, T* room) const {
    std::copy_n(entries, n_, room);
    for (Index i = 0; i < n_; i++) entries[i] = room[moves_[i]];
  }

  // The squared condition number of the rows that were taken, and how many of them are not zero.
  double estimate(double& count) {
    Matrix<double> draws(n_, kProbes);
    for (Index i = 0; i < rank_; i++)
      for (Index p = 0; p < kProbes; p++) draws[i][p] = probe(n_, i, p);
    solve<double>(U_, reciprocals_.data(), rank_, draws, kProbes);
    double condition = count = 0;
    for (Index i = 0; i < rank_; i++) {
      const Index row = permuted_ ? moves_[i] : i;
      count += grams_[0][row][row] > 0;
      for (Index p = 0; p < kProbes; p++)
        condition += grams_[0][row][row] * draws[i][p] * draws[i][p];
    }
    return condition;
  }

  // L becomes L U', and `weights_` the squared norms of its columns.
  void accumulate(bool first) {
    Matrix<double>& lower = grams_[0];
    transpose<double>(n_, n_, U_, lower);
    if (first) {
      for (Index i = 0; i < n_; i++) std::copy_n(lower[i], n_, L_[order_[i]]);
    } else {
      Matrix<double> before(n_, n_);
      transpose<double>(n_, n_, L_, before);
      L_.clear();
      add_product<double>(n_, n_, n_, before, lower, L_);
    }
    weights_.clear();
    add_squares<double>(n_, 0, n_, L_, weights_.data());
    permuted_ = false;
  }

  void solve_rows(const Rows& rows) {
    a_.threads.run(cuts_.stretches, kInf, [&] {
      return [&, block = Matrix<double>(n_, cuts_.width),
              sums = Matrix<double>(2, cuts_.width)](Index stretch) mutable {
        Measures& measures = measures_[stretch];
        measures.ratios.clear();
        measures.squares.clear();
        measures.exposure = Vec{};
        cuts_.for_blocks(stretch, [&](Index first, Index count) {
          for (Index i = 0; i < n_; i++) rows.read(moves_[i], first, count, block[i]);
          solve_transposed<double>(U_, reciprocals_.data(), n_, block, count);
          for (Index i = 0; i < n_; i++) std::copy_n(block[i], count, Q_ + i * a_.d + first);
          measure(block, first, count, sums, measures);
        });
      };
    });
  }

  void measure(View<double> block, Index first, Index count, Matrix<double>& sums,
               Measures& measures) const {
    double *leverages = sums[0], *sizes = sums[1];
    const double* inverse_norms = &norms_[first];
    sums.clear();
    for (Index i = 0; i < n_; i++) {
      Vec ratio = load(measures.ratios[i]), squares = load(measures.squares[i]);
      const double weight = weights_[i];
      for_vectors<double>(0, count, [&](Index c) {
        const Vec square = load(block[i] + c) * load(block[i] + c);
        ratio = larger(ratio, square * load(inverse_norms + c));
        squares += square;
        store(leverages + c, load(leverages + c) + square);
        store(sizes + c, load(sizes + c) + weight * square);
      });
      store(measures.ratios[i], ratio);
      store(measures.squares[i], squares);
    }
    for_vectors<double>(0, count, [&](Index c) {
      const Vec outside = 1 - load(leverages + c);
      measures.exposure += outside > a_.inside ? outside * load(sizes + c) : Vec{};
    });
  }

  // Zero the rows of Q that add nothing to A but rounding, or nothing that the noise lets show.
  void drop() {
    pending_ = false;
    for (Index i = 0; i < n_; i++) {
      double ratio = 0, squares = 0;
      for (const Measures& part : measures_) {
        ratio = std::max(ratio, *std::max_element(part.ratios[i], part.ratios[i] + kWidth));
        squares += sum(load(part.squares[i]));
      }
      const double least = std::min(noise_ * noise_, first_squares_[order_[i]]);
      const bool faint = weights_[i] * squares <= a_.negligible * a_.negligible * least;
      if (faint || weights_[i] * ratio <= a_.rank_tolerance * a_.rank_tolerance) {
        if (!faint) dropped_ = std::max(dropped_, weights_[i] * ratio);
        std::fill_n(Q_ + i * a_.d, a_.d, 0.0);
        for (Index k = 0; k < n_; k++) L_[k][i] = 0;
      } else if (i >= rank_) {
        pending_ = true;
      }
    }
  }

  const BasisArguments& a_;
  const Index n_;
  const Cuts cuts_;
  Matrix<double> U_, L_;
  Vector<double> factors_, units_, norms_;
  Vector<double> first_squares_, weights_, reciprocals_;
  Order order_, moves_;  // the given row behind each row of Q, and this pass's permutation
  std::vector<Matrix<double>> grams_;
  std::vector<Measures> measures_;
  double *Q_ = nullptr, noise_ = 0, dropped_ = 0;
  Index rank_ = 0;
  bool pending_ = false, permuted_ = false;
};

struct ProductFields {
  Field products, squares;
};

// See `span._products`.
class Products {
 public:
  explicit Products(const Call& call)
      : Q_(call.argument<Field>(0)),
        X_(call.argument<Field>(1)),
        given_factors_(call.argument<Field>(2)),
        given_units_(call.argument<Field>(3)),
        result_(call.result<ProductFields>()),
        m_(X_.shape[0]),
        n_(Q_.shape[0]),
        d_(Q_.shape[1]),
        threads_(threads_within(call, call.members)),
        cuts_(std::min(m_, kMostRows), n_, d_),
        factors_(m_),
        units_(d_) {
    for (Index s = 0; s < cuts_.stretches; s++) {
      sums_.emplace_back(std::min(m_, kMostRows), n_);
      squares_.emplace_back(std::min(m_, kMostRows), kWidth);
    }
  }

  void operator()(Index index) {
    const Members<double> member(index, index + 1);
    member.read(given_factors_, 0, m_, factors_.data());
    member.read_broadcast(given_units_, d_, units_.data());
    const Rows basis{Q_, Q_.start(index), d_};
    for (Index top = 0; top < m_; top += kMostRows) {
      const Index m = std::min(kMostRows, m_ - top);
      multiply({X_, X_.start(index) + top * d_, d_, &factors_[top], units_.data()}, m, basis);
      for (Index s = 1; s < cuts_.stretches; s++) {
        add_to(sums_[0], sums_[s]);
        add_to(squares_[0], squares_[s]);
      }
      member.write(result_.products, top * n_, m, n_, sums_[0]);
      for (Index i = 0; i < m; i++)
        member.write(result_.squares, sum(load(squares_[0][i])), top + i);
    }
  }

 private:
  static constexpr Index kMostRows = 512;

  void multiply(const Rows& rows, Index m, const Rows& basis) {
    threads_.run(cuts_.stretches, kInf, [&] {
      return [&, strip = Matrix<double>(kWidth, cuts_.width), left = Matrix<double>(cuts_.width, m),
              right = Matrix<double>(cuts_.width, n_)](Index stretch) {
        Matrix<double>& squares = squares_[stretch];
        sums_[stretch].clear();
        squares.clear();
        cuts_.for_blocks(stretch, [&](Index first, Index count) {
          rows.read_transposed(m, first, count, strip, left, [&](Index i, const double* row) {
            Vec total = load(squares[i]);
            for_vectors<double>(0, count, [&](Index c) { total += load(row + c) * load(row + c); });
            store(squares[i], total);
          });
          basis.read_transposed(n_, first, count, strip, right, [](Index, const double*) {});
          add_product<double>(m, n_, count, left, right, sums_[stretch]);
        });
      };
    });
  }

  const Field Q_, X_, given_factors_, given_units_;
  const ProductFields result_;
  const Index m_, n_, d_;
  const Threads& threads_;
  const Cuts cuts_;
  Vector<double> factors_, units_;
  std::vector<Matrix<double>> sums_, squares_;
};

template <class Kernel>
void for_each_member(const Call& call, const auto& arguments, double work) {
  for_ranges(call.threads, call.members, work, 1, [&] {
    return [kernel = Kernel(arguments)](Index first, Index last) mutable {
      for (; first < last; first++) kernel(first);
    };
  });
}

}  // namespace row_span

void span_basis(const Call& call) {
  const row_span::BasisArguments a{call};
  row_span::for_each_member<row_span::Orthonormalise>(call, a, a.X.size * (2 + a.n / 8.0));
}

void span_products(const Call& call) {
  const Field Q = call.argument<Field>(0), X = call.argument<Field>(1);
  const double work = Q.size * (2 + X.shape[0] / 8.0);
  row_span::for_each_member<row_span::Products>(call, call, work);
}

}  // namespace jaxblr::INSTRUCTION_SET
