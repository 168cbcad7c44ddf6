// What a fit says of one more column, for many columns: see `added_column.py`.
// Each lane holds a candidate, and each task a block of them.
#include <numeric>

#include "model/results.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET {
namespace screening {

struct CovariateFields {
  Field roots, probes, maps, residuals, sigma, rss, magnitude, condition, free, flat_gain,
      noise_dof, saturated, status;
};

struct CandidateFields {
  Field body, edges, skipped;
};

struct AnswerFields {
  Field mean, scale, log_bayes_factor, status;
};

// `accuracy.ScreenLimits`, which explains them.
struct Thresholds {
  const Call& call;
  double CONSTANT(error), CONSTANT(result_error), CONSTANT(largest), CONSTANT(variance_error),
      CONSTANT(mean_error), CONSTANT(evidence_error), CONSTANT(evidence_share),
      CONSTANT(rank_tolerance), CONSTANT(cancelled_share), CONSTANT(cancelled_mean);
};

template <class T>
T squared(T x) {
  return x * x;
}

template <class T>
T* entries(const Field& field, Index member) {
  return static_cast<T*>(field.high) + field.start(member);
}

constexpr Index kStrip = kTileVectors * kWidth;
constexpr Index kRowsAhead = 32;  // how far ahead rows are fetched

struct Job {
  const Call& call;
  const Thresholds limits{call};
  const CovariateFields base = call.argument<CovariateFields>(0);
  const CandidateFields candidates = call.argument<CandidateFields>(1);
  const Field scale = call.argument<Field>(2);
  const AnswerFields answers = call.result<AnswerFields>();
  const bool CONSTANT(transposed);
  const Index n = base.roots.size, m = scale.size, k = base.rss.size;
  const Index factors = base.maps.shape[0], d = base.maps.shape[1];

  // A block of candidates is widened a tile at a time, of `depth` rows and `strip` columns.
  // With few probes, memory is the limit: a block is wide, so that it reads long runs of each row,
  // and a tile is small, so that the next is fetched meanwhile. With many, the product is.
  const bool few = d + k <= 32;
  const Index depth = !few ? 128 : transposed ? 64 : kRowsAhead;
  const Index block = std::min<Index>(few && !transposed ? 480 : 96, ceil_div(m, kStrip) * kStrip);
  const Index strip = few ? kStrip : block;
};

// `_Sums`, for some candidates of a block.
struct Sums {
  std::vector<Index> columns;  // which ones, in ascending order
  Vector<double> norms, rest;
  Matrix<double> products;  // the coordinates, and then the products with the outputs

  explicit Sums(const Job& job)
      : norms(job.block), rest(job.block), products(job.d + job.k, job.block) {}
  Index count() const { return columns.size(); }
};

// The `Weight` of a vector of candidates for one output, with the rest of `_Solved`.
struct Solved {
  Mask<Vec> flat, explained, absorbed;
  Vec unit, precision, u, magnitude;

  Vec mean() const { return unit * u; }
  Vec gain() const { return precision * u * u; }
};

// Reads tiles of one member's candidates, as weighted float64.
class Reader {
 public:
  Reader(const Job& job, Index member) : job_(job), member_(member) {}

  void read(Index first, Index rows, std::span<const Index> columns, View<double> to) const {
    auto as = [&]<class T>(T) {
      if (job_.transposed) return by_columns<T>(first, rows, columns, to);
      by_rows<T>(first, rows, columns, to);
    };
    with_entry_type(job_.candidates.body, as);
  }

 private:
  // The lines of one member: see `Candidates`.
  template <class T>
  struct Lines {
    const T *body, *edges;
    Index count, length, few, skipped;

    const T* operator[](Index i) const {
      if (i >= few && i < count - few) return body + (i * length - skipped);
      return edges + (i < few ? i : i - count + 2 * few) * length;
    }
  };

  template <class T>
  Lines<T> lines() const {
    const auto& [body, edges, skipped] = job_.candidates;
    const Index count = job_.transposed ? job_.m : job_.n,
                length = job_.transposed ? job_.n : job_.m;
    if (!edges) return {entries<T>(body, member_), nullptr, count, length, 0, 0};
    return {entries<T>(body, member_),
            entries<T>(edges, member_),
            count,
            length,
            edges.shape[1],
            *entries<int32_t>(skipped, member_)};
  }

  template <class T>
  [[gnu::always_inline]] static Vec widened(const T* from) {
    if constexpr (std::is_integral_v<T> && sizeof(T) <= 4) {
      // Compilers would convert one at a time. The last bits of this number count whole ones.
      constexpr double kCounter = 0x1.8p52;
      BitVec x{};
#pragma GCC unroll 8
      for (int l = 0; l < kWidth; l++) x[l] = from[l];
      return std::bit_cast<Vec>(x + std::bit_cast<uint64_t>(kCounter)) - kCounter;
    } else if constexpr (std::is_floating_point_v<T>) {
      return widen(from);
    } else {
      Vec x{};
      for (int l = 0; l < kWidth; l++) x[l] = double(from[l]);
      return x;
    }
  }

  static void fetch(const void* from, Index bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes), 0,
                       2);
  }

  template <class T>
  void by_rows(Index first, Index rows, std::span<const Index> columns, View<double> to) const {
    const Index count = columns.size(), start = columns[0];
    const Index whole = columns.back() - start == count - 1 ? count / kWidth * kWidth : 0;
    const Lines<T> stored = lines<T>();
    const double* roots = entries<double>(job_.base.roots, member_) + first;
    const Index ahead = kRowsAhead * stored.length * sizeof(T);
    for (Index i = 0; i < rows; i++) {
      const T* from = stored[first + i];
      const double root = roots[i];
      double* row = to[i];
      if (root == 0) {
        std::fill_n(row, count, 0.0);
        continue;
      }
      for (Index j = 0; j < whole; j += kWidth) {
        fetch(from + start + j, ahead);
        store(row + j, root * widened(from + start + j));
      }
      for (Index j = whole; j < count; j++) row[j] = root * double(from[columns[j]]);
    }
  }

  template <class T>
  void by_columns(Index first, Index rows, std::span<const Index> columns, View<double> to) const {
    const Index count = columns.size(), ahead = job_.depth * sizeof(T);
    const Lines<T> stored = lines<T>();
    const double* roots = entries<double>(job_.base.roots, member_) + first;
    for (Index j = 0; j < count; j += kWidth) {
      const T* from[kWidth];
      for (int l = 0; l < kWidth; l++)
        from[l] = stored[columns[std::min(j + l, count - 1)]] + first;
      Index i = 0;
      for (; i + kWidth <= rows; i += kWidth) {
        const Vec root = load(roots + i);
        Vec v[kWidth];
#pragma GCC unroll 8
        for (int l = 0; l < kWidth; l++) {
          fetch(from[l] + i, ahead);
          v[l] = root == 0 ? Vec{} : root * widened(from[l] + i);
        }
        transpose(v);
#pragma GCC unroll 8
        for (int l = 0; l < kWidth; l++) store(to[i + l] + j, v[l]);
      }
      for (; i < rows; i++)
        for (int l = 0; l < kWidth; l++)
          to[i][j + l] = roots[i] == 0 ? 0 : roots[i] * double(from[l][i]);
    }
  }

  const Job& job_;
  const Index member_;
};

class Screener {
 public:
  explicit Screener(const Job& job) : job_(job) {}

  void operator()(Index member, Index first) {
    member_ = member;
    sums_.columns.resize(std::min(job_.block, job_.m - first));
    std::iota(sums_.columns.begin(), sums_.columns.end(), first);
    quickly();
    keep_doubtful();
    if (sums_.count()) carefully();
  }

 private:
  double of(const Field& field, Index entry = 0) const {
    return entries<double>(field, member_)[entry];
  }
  View<double> matrix(const Field& field) const {
    return {entries<double>(field, member_), field.shape.back()};
  }
  template <class F>
  void for_candidates(F f) const {
    for_vectors<double>(0, sums_.count(), f);
  }

  // From one product. It sets `doubts_`.
  void quickly() {
    add_up(false);
    for_candidates([&](Index c) {
      store(&sums_.norms[c], load(&squares_[c]));
      const Vec error = limits_.error * load(&squares_[c]);
      const auto cancelled = error > limits_.cancelled_share * load(&sums_.rest[c]);
      store(&doubts_[c], cancelled ? splat<Vec>(1) : Vec{});
    });
    solve([&](Index k, Index c, const Solved& w) {
      const double before = of(job_.base.rss, k);
      const Vec rss = before - w.gain();
      const Vec ratio = answer(k, c, w, rss);
      const Vec lost = limits_.error * load(&sums_.norms[c]) / load(&sums_.rest[c]);
      const auto doubtful = (lost * before > limits_.cancelled_share * rss) |
                            (lost * lost * before > squared(limits_.cancelled_mean) * ratio);
      store(&doubts_[c], doubtful ? splat<Vec>(1) : load(&doubts_[c]));
    });
    write();
  }

  // Move the doubtful candidates to the front, with their norms and coordinates.
  void keep_doubtful() {
    Index kept = 0;
    for (Index c = 0; c < sums_.count(); c++) {
      if (doubts_[c] == 0) continue;
      sums_.columns[kept] = sums_.columns[c];
      sums_.norms[kept] = sums_.norms[c];
      for (Index j = 0; j < d_; j++) along_[j][kept] = sums_.products[j][c];
      kept++;
    }
    sums_.columns.resize(kept);
  }

  // From the candidates' residuals.
  void carefully() {
    add_up(true);
    for_candidates([&](Index c) {
      for (Index j = 0; j < d_; j++) {
        const Vec along = load(along_[j] + c) + load(sums_.products[j] + c);
        store(along_[j] + c, along);
        store(sums_.products[j] + c, along);
      }
    });

    // Where the new rss cancels, it starts from the prior's rows, and one more pass adds the rest.
    std::vector<Index> outputs;
    solve([&](Index k, Index c, const Solved& w) {
      const double before = of(job_.base.rss, k);
      Vec squares{};
      for (Index j = 0; j < 2 * d_; j++)
        squares += squared(matrix(job_.base.residuals)[j][k] - w.mean() * load(mapped_[j] + c));
      const Vec penalty = w.flat ? Vec{} : w.u * w.u;
      store(rss_[k] + c, squares + penalty * squared(of(job_.base.sigma, k)));
      store(means_[k] + c, w.mean());
      const auto cancelled = limits_.error * before > limits_.cancelled_share * (before - w.gain());
      for (int l = 0; l < kWidth && c + l < sums_.count(); l++)
        if (cancelled[l] && (outputs.empty() || outputs.back() != k)) outputs.push_back(k);
    });
    if (!outputs.empty()) add_residuals(outputs);
    solve([&](Index k, Index c, const Solved& w) {
      const bool redone = std::binary_search(outputs.begin(), outputs.end(), k);
      answer(k, c, w,
             redone ? load(rss_[k] + c) / squared(of(job_.base.sigma, k))
                    : of(job_.base.rss, k) - w.gain());
    });
    write();
  }

  // Call f(first row, rows, first candidate, candidates) with each tile in `tile_`. With `rest`,
  // the parts that `along_` gives are taken out of it.
  template <class F>
  void for_tiles(bool rest, F f) {
    const Reader reader(job_, member_);
    const Index count = sums_.count(), together = job_.transposed ? job_.strip : count;
    for (Index begin = 0; begin < count; begin += together)
      for (Index first = 0; first < job_.n; first += job_.depth) {
        const Index rows = std::min(job_.depth, job_.n - first);
        if (rest) transpose<double>(rows, d_, matrix(job_.base.probes).from(first, 0), basis_);
        for (Index c = begin; c < std::min(count, begin + together); c += job_.strip) {
          const Index width = std::min(job_.strip, count - c);
          reader.read(first, rows, std::span(sums_.columns).subspan(c, width), tile_);
          if (rest) add_product<double>(rows, width, d_, basis_, {along_, 0, c}, tile_, -1);
          f(first, rows, c, width);
        }
      }
  }

  // C += A'B, in pieces too small for a product to use the threads, which are busy.
  static void multiply(Index rows, Index columns, Index depth, View<double> A, View<double> B,
                       View<double> C) {
    for (Index i = 0; i < rows; i += 256)
      add_product<double>(std::min<Index>(256, rows - i), columns, depth, A.from(0, i), B,
                          C.from(i, 0));
  }

  // The products and the `rest` of `sums_`, and in `squares_` the squared norms.
  void add_up(bool rest) {
    sums_.products.clear();
    squares_.clear();
    const View<double> probes = matrix(job_.base.probes);
    for_tiles(rest, [&](Index first, Index rows, Index c, Index width) {
      add_squares<double>(rows, 0, width, tile_, &squares_[c]);
      multiply(d_ + k_, width, rows, probes.from(first, 0), tile_, {sums_.products, 0, c});
    });
    sums_.rest.clear();
    add_squares<double>(d_, 0, sums_.count(), sums_.products, sums_.rest.data());
    for_candidates(
        [&](Index c) { store(&sums_.rest[c], load(&squares_[c]) - load(&sums_.rest[c])); });
    for (Index c = 0; c < sums_.count(); c++) scales_[c] = of(job_.scale, sums_.columns[c]);
  }

  // Add the squared residuals of the data's rows to `rss_`, for these outputs.
  void add_residuals(std::span<const Index> outputs) {
    const View<double> probes = matrix(job_.base.probes);
    for_tiles(true, [&](Index first, Index rows, Index c, Index width) {
      for (Index k : outputs)
        for_vectors<double>(0, width, [&](Index j) {
          const Vec mean = load(means_[k] + c + j);
          Vec squares{};
          for (Index i = 0; i < rows; i++)
            squares += squared(probes[first + i][d_ + k] - mean * load(tile_[i] + j));
          store(rss_[k] + c + j, load(rss_[k] + c + j) + squares);
        });
    });
  }

  // Call f(output, first candidate, solved) for each vector of candidates, with L a in `mapped_`.
  template <class F>
  void solve(F f) {
    const Index count = sums_.count(), sharing = k_ / job_.factors;
    const bool saturated = *entries<uint8_t>(job_.base.saturated, member_);
    for (Index factor = 0; factor < job_.factors; factor++) {
      const Index first = factor * sharing;
      mapped_.clear();
      products_.clear();
      squares_.clear();
      magnitudes_.clear();
      multiply(3 * d_, count, d_, matrix(job_.base.maps).from(factor * d_, 0), sums_.products,
               mapped_);
      multiply(sharing, count, 2 * d_, matrix(job_.base.residuals).from(0, first), mapped_,
               products_);
      add_squares<double>(2 * d_, 0, count, mapped_, squares_.data());
      add_squares<double>(d_, 0, count, {mapped_, 2 * d_, 0}, magnitudes_.data());

      const double noise_precision = 1 / squared(of(job_.base.sigma, first));
      for (Index k = first; k < first + sharing; k++)
        for_candidates([&](Index c) {
          const Vec rest = load(&sums_.rest[c]), scale = load(&scales_[c]);
          const Vec s = rest + load(&squares_[c]);
          const Vec b = load(sums_.products[d_ + k] + c) + load(products_[k - first] + c);
          const Vec magnitude = load(&sums_.norms[c]) + load(&magnitudes_[c]);
          const Vec least = squared(limits_.rank_tolerance) * magnitude;
          Solved w;
          w.absorbed = s <= least;
          w.explained = saturated ? w.absorbed : w.absorbed | (rest <= least);
          w.magnitude = magnitude * noise_precision;
          w.flat = scale == kInf;
          w.unit = w.flat ? splat<Vec>(1) : scale;
          w.precision = w.unit * w.unit * (w.absorbed ? Vec{} : s * noise_precision);
          w.precision += w.flat ? Vec{} : splat<Vec>(1);
          w.u = w.unit * (w.absorbed ? Vec{} : b * noise_precision) / w.precision;
          f(k, c, w);
        });
    }
  }

  // `_answers`, into `results_`. It returns the noise ratio.
  Vec answer(Index k, Index c, const Solved& w, Vec rss) {
    const CovariateFields& base = job_.base;
    const double dof = of(base.noise_dof), free = of(base.free, k), nu = finite_dof(dof);
    const Vec left = w.flat ? splat<Vec>(free - 1) : splat<Vec>(free);
    const Vec mean = w.mean(), gain = w.gain(), variance = w.unit * w.unit / w.precision;
    Vec ratio = splat<Vec>(1), fitted = gain;
    if (dof != kInf) {
      ratio = (nu + rss) / (nu + left);
      fitted = (nu + left) * log1p(gain / (nu + rss));
    }
    const Vec scale = w.unit * sqrt(ratio / w.precision);
    Vec factor = (fitted - log(w.precision)) / 2;
    factor += w.flat ? splat<Vec>(of(base.flat_gain, k)) : Vec{};

    const Vec condition = of(base.condition, k) + variance * w.magnitude;
    const Vec cancelled = of(base.magnitude, k) + mean * mean * w.magnitude + condition * abs(rss);
    const Vec shift = 2 * squared(limits_.error) * cancelled / ratio;
    const Vec allowed = limits_.evidence_error + limits_.evidence_share * abs(factor);
    const auto accurate =
        (squared(limits_.error) * condition <= squared(limits_.variance_error)) &
        (shift + squared(limits_.result_error) * gain / ratio <= squared(limits_.mean_error)) &
        (shift * gain <= allowed * allowed * noise_ratio(of(base.rss, k), free, nu)) &
        (abs(mean) + scale + abs(factor) < limits_.largest) &
        ((w.unit == 0) | ((scale > 1 / limits_.largest) & !w.explained));
    const Vec status = worst(splat<Vec>(entries<int32_t>(base.status, member_)[k]),
                             is_finite(load(&sums_.norms[c])) & (w.unit >= 0),
                             !(w.flat & (w.absorbed | (dof + left <= 0))), accurate);
    const Vec spoil = nan_unless<Vec>(status < kImproper);
    store(results_[k] + c, mean * spoil);
    store(results_[k_ + k] + c, scale * spoil);
    store(results_[2 * k_ + k] + c, factor * spoil);
    store(results_[3 * k_ + k] + c, status);
    return ratio;
  }

  // Store `results_`, with a row for each candidate.
  void write() {
    const Members<double> member(member_, member_ + 1);
    const AnswerFields& to = job_.answers;
    const Index count = sums_.count(), first = sums_.columns[0];
    Index row = 0;
    for (const Field* field : {&to.mean, &to.scale, &to.log_bayes_factor, &to.status}) {
      if (k_ == 1 && sums_.columns.back() - first == count - 1) {
        member.write(*field, first, count, results_[row]);
      } else {
        for_candidates([&](Index c) {
          transpose<double>(k_, kWidth, {results_, row, c}, out_);
          for (int l = 0; l < kWidth && c + l < count; l++)
            member.write(*field, sums_.columns[c + l] * k_, k_, out_[l]);
        });
      }
      row += k_;
    }
  }

  const Job& job_;
  const Thresholds& limits_ = job_.limits;
  const Index d_ = job_.d, k_ = job_.k, block_ = job_.block;
  Index member_ = 0;
  Sums sums_{job_};
  Matrix<double> tile_{job_.depth, job_.strip};
  Matrix<double> basis_{d_, job_.depth};  // the tile's rows of Q, transposed
  Matrix<double> out_{kWidth, k_};        // the results of a vector of candidates, transposed

  // These have a column for each candidate.
  Vector<double> scales_{block_}, doubts_{block_}, squares_{block_}, magnitudes_{block_};
  Matrix<double> along_{d_, block_};       // the coordinates that are taken out of a tile
  Matrix<double> mapped_{3 * d_, block_};  // the coordinates under one of `Covariates.maps`
  Matrix<double> products_{k_ / job_.factors, block_};  // of L a with each L Q'e
  Matrix<double> rss_{k_, block_}, means_{k_, block_};  // for `add_residuals`
  Matrix<double> results_{4 * k_, block_};              // the fields of `Answers` in turn
};

}  // namespace screening

void screen(const Call& call) {
  const screening::Job job{call};
  const Index blocks = ceil_div(job.m, job.block);
  const double work = (job.n + 100.0) * job.m * (job.d + job.k + 8) / kWidth * call.members;
  call.threads.run(call.members * blocks, work, [&] {
    return [&, screener = screening::Screener(job)](Index task) mutable {
      screener(task / blocks, task % blocks * job.block);
    };
  });
}

}  // namespace jaxblr::INSTRUCTION_SET
