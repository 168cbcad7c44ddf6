// Outputs with gaps, from the decomposition of all the rows. `_model/downdate.py` says how.

#include "model/output_blocks.h"

namespace jaxblr::INSTRUCTION_SET {
namespace {

// `downdate.Complete`.
struct CompleteFields {
  Field X, roots, tally, mask, directions, spectrum, flat, penalty;
};

// What the outputs of one member share.
struct CompleteRows {
  const Index n, d, k;
  Matrix<double> X_transposed, images, directions_transposed, tally;
  Vector<double> x_norms, roots, spectrum, flat, penalty;
  const uint8_t* mask;

  CompleteRows(const CompleteFields& in, const Members<double>& member)
      : n(in.roots.size),
        d(in.spectrum.size),
        k(in.mask.shape[1]),
        X_transposed(d, n),
        images(n, d),
        directions_transposed(d, d),
        tally(n, 2),
        x_norms(d),
        roots(n),
        spectrum(d),
        flat(d),
        penalty(k),
        mask(static_cast<const uint8_t*>(in.mask.high) + in.mask.start(member.index[0])) {
    Matrix<double> directions(d, d);
    member.read(in.directions, 0, d, d, directions);
    transpose<double>(d, d, directions, directions_transposed);
    member.read(in.X, 0, n, d, images);
    transpose<double>(n, d, images, X_transposed);
    add_squares<double>(n, 0, d, images, x_norms.data());
    images.clear();
    add_product<double>(n, d, d, X_transposed, directions, images);
    member.read(in.tally, 0, n, 2, tally);
    member.read(in.roots, 0, n, roots.data());
    member.read(in.spectrum, 0, d, spectrum.data());
    member.read(in.flat, 0, d, flat.data());
    member.read_broadcast(in.penalty, k, penalty.data());
  }

  // The outputs of a block: whole tiles of a product, and enough blocks for the threads.
  Index width() const {
    return 24 * std::clamp<Index>(k / 192, 1, std::clamp<Index>(800 / d, 4, 10));
  }
};

// Where the outputs of a block lack a row that exists.
struct BlockGaps {
  std::vector<std::pair<Index, Index>> entries;  // rows and columns, row by row
  std::vector<std::vector<Index>> rows;          // of each column

  void find(const CompleteRows& all, Index first, Index columns) {
    entries.clear();
    rows.resize(columns);
    for (auto& own : rows) own.clear();
    for (Index i = 0; i < all.n; i++) {
      if (all.roots[i] == 0) continue;
      const uint8_t *start = all.mask + i * all.k + first, *end = start + columns;
      for (Index c = 0; c < columns; c += 64) __builtin_prefetch(start + 8 * all.k + c);
      for (const uint8_t* at = start; at < end; at++) {
        if (!(at = static_cast<const uint8_t*>(std::memchr(at, 0, end - at)))) break;
        entries.emplace_back(i, at - start);
        rows[at - start].push_back(i);
      }
    }
  }
};

// Along the directions, an output's covariance over the noise's is S (I + W'W) S, for a diagonal S.
class Downdate {
 public:
  Vector<double> S;
  Index rank = 0;  // the rows of W
  double log_det = 0, amplification = 1;

  explicit Downdate(const CompleteRows& all)
      : S(all.d),
        all_(all),
        d_(all.d),
        work_(d_, 2 * Matrix<double>::padded(d_)),
        block_(64, d_),
        many_(d_, 0),
        reflector_(d_),
        reciprocals_(d_) {}

  double* W(Index row) const { return work_[row] + Matrix<double>::padded(rank); }

  double dot(const double* a, const double* b) const {
    Vec total{};
    for_vectors<double>(0, d_, [&](Index c) { total += load(a + c) * load(b + c); });
    return sum(total);
  }

  // With V for the missing rows times S, it factors I - V V' = L L', and W is L⁻¹V.
  void operator()(const std::vector<Index>& gaps, double penalty) {
    if (std::exchange(penalty_, penalty) != penalty)
      for (Index i = 0; i < d_; i++) S[i] = all_.flat[i] ? 1 : 1 / sqrt(penalty + all_.spectrum[i]);
    const Index count = gaps.size();
    rank = std::min(count, d_);
    if (count > d_) shorten(gaps);
    for (Index q = 0; q < rank; q++) {
      const double* row = count > d_ ? many_.top[q] : all_.images[gaps[q]];
      for_vectors<double>(0, d_, [&](Index c) { store(W(q) + c, load(row + c) * load(&S[c])); });
      for_vectors<double>(0, rank, [&](Index c) { store(work_[q] + c, Vec{}); });
      for (Index p = 0; p <= q; p++) work_[p][q] = (p == q) - dot(W(p), W(q));
    }
    log_det = 0;
    amplification = 1;
    if (!rank) return;
    cholesky(work_, rank, W(0) - work_[0] + d_, reciprocals_.data());
    LogSum<double> logs;
    for (Index q = 0; q < rank; q++) {
      logs.add(reciprocals_[q]);
      amplification += dot(W(q), W(q));
    }
    log_det = -2 * logs.value();
  }

 private:
  // More missing rows than features act as their triangle does.
  void shorten(const std::vector<Index>& gaps) {
    many_.clear();
    for (size_t first = 0; first < gaps.size(); first += block_.rows) {
      const Index count = std::min<Index>(block_.rows, gaps.size() - first);
      fill<double>(count, d_, block_,
                   [&](Index i, Index c) { return load(all_.images[gaps[first + i]] + c); });
      reflector_.absorb(many_, block_, count, 0);
    }
  }

  const CompleteRows& all_;
  const Index d_;
  Matrix<double> work_, block_;
  Triangle<double> many_;
  Reflector<double> reflector_;
  Vector<double> reciprocals_;
  double penalty_ = kNaN;
};

// `downdate._Solved`.
struct DowndatedFields {
  Field mean, rss, explained, magnitude, length, n, log_weight, log_det, amplification;
};

class DowndatedFit {
 public:
  DowndatedFit(const Call& call, const CompleteRows& all, const Members<double>& member)
      : call(call),
        all_(all),
        member_(member),
        d_(all.d),
        downdate_(all),
        Y_(rows_in_hand(all.n, d_), all.width()),
        mean_(d_, Y_.columns),
        start_(d_, Y_.columns),
        sums_(d_, Y_.columns),
        pulls_(Y_.columns, d_),
        offsets_(Y_.columns, d_),
        step_(d_),
        squares_(Y_.columns),
        y_norms_(Y_.columns),
        explained_(Y_.columns),
        missing_(2, Y_.columns),
        log_dets_(Y_.columns),
        amplifications_(Y_.columns) {}

  void operator()(Index first, Index columns) {
    gaps_.find(all_, first, columns);
    missing_.clear();
    for (auto [row, c] : gaps_.entries)
      for (Index part : {0, 1}) missing_[part][c] += all_.tally[row][part];
    bool moved = false;
    for (Index i = 0; i < d_; i++) {
      if (prior_.shape[1] == 1)
        std::fill_n(mean_[i], columns, member_.read(prior_, i));
      else
        member_.read(prior_, i * all_.k + first, columns, mean_[i]);
      std::copy_n(mean_[i], columns, start_[i]);
      moved = moved || std::any_of(mean_[i], mean_[i] + columns, [](double m) { return m != 0; });
    }
    offsets_.clear();
    if (!newton_step(first, columns, moved)) newton_step(first, columns, true);

    member_.write_columns(out_.mean, first, all_.k, d_, columns, mean_);
    member_.write(out_.rss, first, columns, squares_.data());
    member_.write(out_.explained, first, columns, explained_.data());
    write_sizes(first, columns);
    member_.write(out_.n, first, columns, missing_[0]);
    member_.write(out_.log_weight, first, columns, missing_[1]);
    member_.write(out_.log_det, first, columns, log_dets_.data());
    member_.write(out_.amplification, first, columns, amplifications_.data());
  }

 private:
  void write_sizes(Index first, Index columns) {
    for_vectors<double>(0, columns, [&](Index c) {
      Vec magnitude = load(&y_norms_[c]), squares{};
      for (Index i = 0; i < d_; i++) {
        const Vec mean = load(mean_[i] + c), start = load(start_[i] + c);
        magnitude += all_.x_norms[i] * (start * start + (mean - start) * (mean - start));
        squares += mean * mean;
      }
      store(&y_norms_[c], magnitude);
      store(sums_[0] + c, sqrt(squares));
    });
    member_.write(out_.magnitude, first, columns, y_norms_.data());
    member_.write(out_.length, first, columns, sums_[0]);
  }

  // The squares of the residuals of `mean_`, and their products with the images.
  void sum_residuals(Index first, Index columns, bool moved) {
    squares_.clear();
    y_norms_.clear();
    sums_.clear();
    auto gap = gaps_.entries.begin();
    for (Index row = 0; row < all_.n; row += Y_.rows) {
      const Index count = std::min(Y_.rows, all_.n - row);
      const auto end =
          std::find_if(gap, gaps_.entries.end(), [&](auto at) { return at.first >= row + count; });
      auto blank = [&] {
        for (auto at = gap; at < end; at++) Y_[at->first - row][at->second] = 0;
      };
      member_.read_columns(y_, row * all_.k + first, all_.k, count, columns, Y_);
      for (Index i = 0; i < count; i++) {
        const double root = all_.roots[row + i];
        if (root == 0) std::fill_n(Y_[i], columns, 0.0);
        if (root != 1) scale_row(Y_[i], 0, columns, root);
      }
      blank();
      if (moved) {
        add_squares<double>(count, 0, columns, Y_, y_norms_.data());
        add_product<double>(count, columns, d_, {all_.X_transposed, 0, row}, mean_, Y_, -1);
        blank();
      }
      add_squares<double>(count, 0, columns, Y_, squares_.data());
      const Ahead next(y_, y_.start(member_.index[0]) + (row + count) * all_.k + first, all_.k);
      next.add_product_meanwhile(d_, columns, count, {all_.images, row}, Y_, sums_);
      gap = end;
    }
    if (!moved) std::copy_n(squares_.data(), columns, y_norms_.data());
  }

  // Move `mean_` to the minimum. It returns whether few enough squares cancelled on the way.
  bool newton_step(Index first, Index columns, bool moved) {
    sum_residuals(first, columns, moved);
    transpose<double>(d_, columns, sums_, pulls_);
    bool settled = true;
    for (Index c = 0; c < columns; c++) {
      solve(c, all_.penalty[first + c]);
      settled &= !(explained_[c] * amplifications_[c] > most_cancelled * squares_[c]);
    }
    transpose<double>(columns, d_, pulls_, sums_);
    add_product<double>(d_, columns, d_, all_.directions_transposed, sums_, mean_);
    return settled;
  }

  // Replace an output's products by its step along the directions, and its squares by their
  // minimum.
  void solve(Index c, double penalty) {
    downdate_(gaps_.rows[c], penalty);
    log_dets_[c] = downdate_.log_det;
    amplifications_[c] = downdate_.amplification;
    double *pull = pulls_[c], *offset = offsets_[c];
    Vec penalties{};
    for_vectors<double>(0, d_, [&](Index i) {
      const Vec at = load(offset + i);
      const Vec back = ((load(&all_.flat[i]) != 0) | (at == 0)) ? Vec{} : penalty * at;
      penalties += back * at;
      store(pull + i, (load(pull + i) - back) * load(&downdate_.S[i]));
      store(&step_[i], load(pull + i));
    });
    for (Index q = 0; q < downdate_.rank; q++) {
      const double *row = downdate_.W(q), along = downdate_.dot(row, pull);
      for_vectors<double>(
          0, d_, [&](Index i) { store(&step_[i], load(&step_[i]) + along * load(row + i)); });
    }
    explained_[c] = downdate_.dot(step_.data(), pull);
    squares_[c] += sum(penalties) - explained_[c];
    // The padding must stay 0 for the next output, even if this one is not finite.
    for (Index i = 0; i < d_; i++) offset[i] += pull[i] = step_[i] * downdate_.S[i];
    std::fill(pull + d_, pull + Matrix<double>::padded(d_), 0.0);
  }

  const Call& call;
  const double CONSTANT(most_cancelled);
  const Field y_ = call.argument<Field>(1), prior_ = call.argument<Field>(2);
  const DowndatedFields out_ = call.result<DowndatedFields>();
  const CompleteRows& all_;
  const Members<double> member_;
  const Index d_;
  BlockGaps gaps_;
  Downdate downdate_;
  Matrix<double> Y_, mean_, start_, sums_, pulls_, offsets_;
  Vector<double> step_, squares_, y_norms_, explained_;
  Matrix<double> missing_;
  Vector<double> log_dets_, amplifications_;
};

// What the gaps add to the variances of some rows, which are written along the directions.
class DowndatedVariances {
 public:
  DowndatedVariances(const Call& call, const CompleteRows& all, const Members<double>& member)
      : transposed_(call.argument<Field>(1)),
        out_(call.result<Result>()),
        all_(all),
        member_(member),
        d_(all.d),
        m_(transposed_.shape[1]),
        downdate_(all),
        rows_(d_, std::clamp<Index>(m_, 1, 240)),
        scaled_(d_, d_),
        spread_(d_, d_),
        products_(d_, rows_.columns),
        added_(all.width(), rows_.columns),
        turned_(rows_.columns, all.width()),
        amplifications_(all.width()) {}

  // A piece of the rows stays in the cache for all the outputs of the block.
  void operator()(Index first, Index columns) {
    gaps_.find(all_, first, columns);
    for (Index row = 0; row < m_; row += rows_.columns) {
      const Index count = std::min(rows_.columns, m_ - row);
      member_.read_columns(transposed_, row, m_, d_, count, rows_);
      added_.clear();
      for (Index c = 0; c < columns; c++) {
        downdate_(gaps_.rows[c], all_.penalty[first + c]);
        amplifications_[c] = downdate_.amplification;
        if (downdate_.rank) add_spread(count, added_[c]);
      }
      transpose<double>(columns, count, added_, turned_);
      member_.write_columns(out_.added, row * all_.k + first, all_.k, count, columns, turned_);
    }
    member_.write(out_.amplification, first, columns, amplifications_.data());
  }

 private:
  void add_spread(Index count, double* added) {
    const Index rank = downdate_.rank;
    fill<double>(rank, d_, scaled_, [&](Index q, Index i) {
      return load(downdate_.W(q) + i) * load(&downdate_.S[i]);
    });
    transpose<double>(std::min(d_, Matrix<double>::padded(rank)), d_, scaled_, spread_);
    fill<double>(rank, count, products_, [](Index, Index) { return Vec{}; });
    add_product<double>(rank, count, d_, spread_, rows_, products_);
    add_squares<double>(rank, 0, count, products_, added);
  }

  const Field transposed_;
  const struct Result {
    Field added, amplification;
  } out_;
  const CompleteRows& all_;
  const Members<double> member_;
  const Index d_, m_;
  BlockGaps gaps_;
  Downdate downdate_;
  Matrix<double> rows_, scaled_, spread_, products_, added_, turned_;
  Vector<double> amplifications_;
};

// For each member, `make(all, member)` gives a function of a block's first output and its width.
void for_gap_blocks(const Call& call, auto make) {
  for (Index index = 0; index < call.members; index++) {
    const Members<double> member(index, index + 1);
    const CompleteRows all(call.argument<CompleteFields>(0), member);
    const Index width = all.width();
    call.threads.run(ceil_div(all.k, width), kInf, [&] {
      return [&, task = make(all, member)](Index i) mutable {
        task(i * width, std::min(width, all.k - i * width));
      };
    });
  }
}

}  // namespace

void fit_gaps(const Call& call) {
  for_gap_blocks(call, [&](const CompleteRows& all, const Members<double>& member) {
    return DowndatedFit(call, all, member);
  });
}

void gap_variances(const Call& call) {
  for_gap_blocks(call, [&](const CompleteRows& all, const Members<double>& member) {
    return DowndatedVariances(call, all, member);
  });
}

}  // namespace jaxblr::INSTRUCTION_SET
