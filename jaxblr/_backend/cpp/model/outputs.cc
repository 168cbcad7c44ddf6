// Fits and summaries of many outputs that share one factor: those of one member, or of all the
// members of a batch that differ only in y. X is factored once, and threads take blocks of outputs.
//
// The two routes are chosen for each output. The minimiser and the minimum are the same whichever
// factor led to them, so a doubtful output can take the reflections beside a stored Cholesky
// factor.

#include <mutex>

#include "model/conditioning.h"
#include "model/output_blocks.h"
#include "model/pullback.h"
#include "model/reduction.h"

namespace jaxblr::INSTRUCTION_SET {
namespace {

constexpr Index kTileColumns = 24;  // whole tiles of a product, for every width of a vector

// A number for each output of each member, which blocks write as they do a result.
class PerOutput {
 public:
  Field field;

  PerOutput(Index members, Index k) : values_(new double[members * k]) {
    field.present = true;
    field.high = values_.get();
    field.size = field.stride = k;
  }

  double* operator[](Index member) const { return values_.get() + member * field.size; }

 private:
  std::unique_ptr<double[]> values_;
};

// The factor of the rows by reflections, which the first thread to need it computes.
class CarefulFactor {
 public:
  struct Parts {
    Orthonormal basis;
    Solver<double> R;
  };

  const Parts& get(auto reflect) {
    const std::lock_guard lock(mutex_);
    if (!parts_) {
      Orthonormal basis = reflect();
      Solver<double> R = solver(basis.form);
      parts_.emplace(Parts{std::move(basis), std::move(R)});
    }
    return *parts_;
  }

  static Solver<double> solver(const Triangle<double>& form) {
    Solver<double> solver(form.d);
    for (Index i = 0; i < form.d; i++) std::copy_n(form.top[i], form.d, solver.R[i]);
    solver.prepare();
    return solver;
  }

 private:
  std::mutex mutex_;
  std::optional<Parts> parts_;
};

// Take R from the reflections, and the squared norms of the columns of X from the rows.
void adopt_reflections(const Orthonormal& basis, const KeptRows& rows, Triangle<double>& form,
                       Vector<double>& norms) {
  for (Index i = 0; i < form.d; i++) std::copy_n(basis.form.top[i], form.d, form.top[i]);
  form.dropped = basis.form.dropped;
  invert_diagonal(form.top, form.d, form.reciprocals.data());
  norms.clear();
  add_squares<double>(rows.n, 0, form.d, rows.X, norms.data());
}

// What a thread holds of a block.
struct BlockSolution {
  OutputPasses passes;
  Matrix<double> z, u;
  Vector<double> norms, rest, rss, statuses, spare;
  std::vector<Index> doubtful;

  BlockSolution(const KeptRows& rows, Index width)
      : passes(rows, width),
        z(rows.X.columns, width),
        u(z.rows, width),
        norms(width),
        rest(width),
        rss(width),
        statuses(width),
        spare(width) {}

  // rss -= the squares of the columns of a solution.
  void subtract_squares(const Matrix<double>& solution, Index columns) {
    spare.clear();
    add_squares<double>(solution.rows, 0, columns, solution, spare.data());
    for (Index c = 0; c < columns; c++) rss[c] -= spare[c];
  }

  void doubt_all(Index columns) {
    doubtful.resize(columns);
    std::iota(doubtful.begin(), doubtful.end(), 0);
  }

  // Move the first columns of `from` to the places of the doubtful outputs.
  void place(Index rows, View<double> from, View<double> to) const {
    for (Index i = 0; i < rows; i++)
      for (size_t c = 0; c < doubtful.size(); c++) to[i][doubtful[c]] = from[i][c];
  }
};

class BlockFit : Fit<double> {
 public:
  struct Arguments {
    const FitArguments& whole;
    FitArguments design;  // the same with no outputs
    PerOutput evidences, statuses;

    Arguments(const FitArguments& a, Index members)
        : whole(a), design(a), evidences(members, a.data.k), statuses(members, a.data.k) {
      design.data.k = design.outputs = 0;
    }
  };

  struct Block : BlockSolution {
    Matrix<double> prior_mean, mean;
    Vector<double> by_cholesky;
    struct Totals {
      Vector<double> rss, magnitude, offset;
      explicit Totals(Index width) : rss(width), magnitude(width), offset(width) {}
    } before, after;
    Vector<double> inherited, evidences;
    bool centred = false, has_mean = false;
    StudentDensity density;

    Block(const KeptRows& rows, Index width)
        : BlockSolution(rows, width),
          prior_mean(z.rows, width),
          mean(z.rows, width),
          by_cholesky(width),
          before(width),
          after(width),
          inherited(width),
          evidences(width) {}
  };

  BlockFit(const Arguments& a, const KeptRows& rows, Index member)
      : Fit(a.design), all_(a), rows_(rows), member_(member, member + 1) {
    start_.read(member_, 0);
    start_.centred = false;
    tally_ = rows.tally;
  }

  // It returns whether any output can trust the factor.
  bool factor_by_cholesky(Gram<double>& gram) {
    factorize(shape(), gram, 0);
    XX_ = std::move(gram.upper);
    R_.emplace(CarefulFactor::solver(form_));
    common_ = assess(shape());
    return common_.status == kOk && limits_.well_conditioned(common_.condition, rounding_);
  }

  void factor_by_householder() {
    adopt_reflections(careful().basis, rows_, form_, x_norms_);
    common_ = assess(shape());
  }

  // The factor goes to the first member, from which any others copy it.
  void write_factor() {
    packed_.write(member_, a_.post.factor, 0, form_.top);
    packed_.write(member_, a_.saved.factor, 0, form_.top);
  }

  void read(const OutputBlock& block, Block& b) const {
    const PosteriorFields& start = a_.start;
    const Index columns = block.columns();
    rows_.read_rest(block, b.rest, b.spare);
    // A mean that all outputs share is still there from the last block, which was no narrower.
    if (std::exchange(b.has_mean, start.mean.shape.size() < 2 && start.mean.shared())) return;
    block.for_parts(b.prior_mean, [&](const auto& members, Index first, Index count, auto part) {
      read_mean(members, start.mean, first, d_, count, part);
    });
    Mask<Vec> moved{};
    for_vectors<double>(0, columns, [&](Index c) {
      Mask<Vec> valid = yes<Vec>();
      for (Index i = 0; i < d_; i++) {
        valid &= is_finite(load(b.prior_mean[i] + c));
        moved |= load(b.prior_mean[i] + c) != 0;
      }
      store(&b.inherited[c], valid ? Vec{} : splat<Vec>(kInvalid));
    });
    b.centred = !any(moved);
    if (!a_.constants.update) return;
    block.read(start.rss, b.before.rss);
    block.read(start.magnitude, b.before.magnitude);
    block.read(start.offset, b.before.offset);
    block.for_parts({b.inherited.data(), 0},
                    [&](const auto& members, Index first, Index count, auto part) {
                      start.read_statuses(members, first, count, part.data);
                    });
  }

  void by_cholesky(const OutputBlock& block, Block& b) const {
    const Index columns = block.columns();
    b.passes.sum(block, b.z, b.norms);
    for (Index c = 0; c < columns; c++) b.rss[c] = b.norms[c] + b.rest[c];
    whiten_sums(d_, XX_, b.centred ? nullptr : &b.prior_mean, columns, b.z, b.rss.data(), b.u);
    R_->transposed(b.u, columns);
    b.subtract_squares(b.u, columns);
    R_->plain(b.u, columns);
    std::fill_n(b.by_cholesky.data(), Matrix<double>::padded(columns), 1);
    judge_all(columns, b);
    b.doubtful.clear();
    for (Index c = 0; c < columns; c++)
      if (b.statuses[c] != kOk && b.statuses[c] != kInvalid) b.doubtful.push_back(c);
  }

  void by_householder(const OutputBlock& block, Block& b) {
    const auto& [basis, R] = careful();
    b.passes.project(block, b.doubtful, basis, b.centred ? nullptr : &b.prior_mean,
                     1 / start_.sigma, b.z, b.spare, b.norms);
    R.plain(b.z, b.doubtful.size());
    b.place(d_, b.z, b.u);
    for (size_t i = 0; i < b.doubtful.size(); i++) {
      const Index c = b.doubtful[i];
      b.rss[c] = b.spare[i] + b.rest[c] * start_.precision;
      b.by_cholesky[c] = 0;
    }
    judge_all(block.columns(), b);
  }

  void write(const OutputBlock& block, const Block& b) const {
    block.write(a_.post.mean, d_, b.mean);
    block.write(a_.post.rss, b.after.rss);
    block.write(a_.post.offset, b.after.offset);
    block.write(a_.post.magnitude, b.after.magnitude);
    block.write(a_.saved.u, d_, b.u);
    block.write(a_.saved.rss, b.rss);
    block.write(all_.evidences.field, b.evidences);
    block.write(all_.statuses.field, b.statuses);
  }

  void conclude(Index member) const {
    const Members<double> to(member, member + 1);
    for (const Field* field : {&a_.post.factor, &a_.saved.factor})
      if (*field && member != member_.index[0]) copy_factor(*field, member);
    to.write(a_.post.sigma, start_.sigma);
    write_shared(to, all_.whole.data.k, all_.evidences[member], all_.statuses[member]);
  }

 private:
  const CarefulFactor::Parts& careful() {
    return careful_.get([&] {
      Triangle<double> prior(d_, 0);
      begin(prior);
      return Orthonormal(std::move(prior), rows_.n, limits_.rank_tolerance,
                         [&](Index first, Index count, View<double> to) {
                           start_.whiten({rows_.X, first}, count, 0, to);
                         });
    });
  }

  void judge_all(Index columns, Block& b) const {
    fill<double>(d_, columns, b.mean, [&](Index i, Index c) { return load(b.prior_mean[i] + c); });
    start_.T.add_applied(b.u, columns, b.mean);
    const Solved solved{d_, b.centred ? nullptr : &b.prior_mean, b.u, b.mean};
    for_vectors<double>(0, columns, [&](Index c) {
      const Vec earlier = load(&b.before.magnitude[c]);
      Outcome<Vec> fit{.rss = load(&b.before.rss[c]),
                       .magnitude = earlier * earlier,
                       .offset = load(&b.before.offset[c]),
                       .status = load(&b.inherited[c])};
      fit = judge(common_, solved, c, fit, load(&b.norms[c]) + load(&b.rest[c]), load(&b.rss[c]),
                  load(&b.by_cholesky[c]) != 0, b.density);
      store(&b.after.rss[c], fit.rss);
      store(&b.after.magnitude[c], sqrt(fit.magnitude));
      store(&b.after.offset[c], fit.offset);
      store(&b.evidences[c], fit.evidence);
      store(&b.statuses[c], fit.status);
    });
  }

  void copy_factor(const Field& field, Index member) const {
    auto copy = [&](auto* data) {
      std::copy_n(data + member_.index[0] * field.size, field.size, data + member * field.size);
    };
    if (field.type == Type::f64) return copy(static_cast<double*>(field.high));
    copy(static_cast<float*>(field.high));
    if (field.low) copy(field.low);
  }

  const Arguments& all_;
  const KeptRows& rows_;
  const Members<double> member_;
  Common common_{};
  Matrix<double> XX_;
  std::optional<Solver<double>> R_;  // the Cholesky factor
  CarefulFactor careful_;
};

class BlockSummary : Summarize<double> {
 public:
  struct Arguments {
    const SummaryArguments& whole;
    SummaryArguments design;  // the same with no outputs
    PerOutput statuses;

    Arguments(const SummaryArguments& a, Index members)
        : whole(a), design(a), statuses(members, a.data.k) {
      design.data.k = 0;
    }
  };
  using Block = BlockSolution;

  BlockSummary(const Arguments& a, const KeptRows& rows, Index)
      : Summarize(a.design), all_(a), rows_(rows) {}

  // It returns whether any output can trust the factor.
  bool factor_by_cholesky(const Gram<double>& gram) {
    const double condition = factorize(gram);
    R_.emplace(CarefulFactor::solver(form_));
    R_transposed_ = Matrix<double>(d_, d_);
    transpose<double>(d_, d_, form_.top, R_transposed_);
    common_ = common_status(rows_.tally);
    return common_ == kOk && a_.limits.well_conditioned(condition, error_);
  }

  void factor_by_householder() {
    R_.reset();
    adopt_reflections(careful().basis, rows_, form_, norms_);
    common_ = common_status(rows_.tally);
  }

  void write_factor() {}  // it is not packed, so each member writes its own

  void read(const OutputBlock& block, Block& b) const { rows_.read_rest(block, b.rest, b.spare); }

  void by_cholesky(const OutputBlock& block, Block& b) const {
    const Index columns = block.columns();
    b.passes.sum(block, b.z, b.norms);
    R_->transposed(b.z, columns);
    std::copy_n(b.norms.data(), columns, b.rss.data());
    b.subtract_squares(b.z, columns);
    fill<double>(d_, columns, b.u, [&](Index i, Index c) { return load(b.z[i] + c); });
    R_->plain(b.u, columns);
    for_vectors<double>(0, columns, [&](Index c) {
      const Vec norm = load(&b.norms[c]), status = a_.limits.column_status(Vec{}, norm);
      Vec magnitude = norm;
      for (Index j = 0; j < d_; j++) magnitude += norms_[j] * load(b.u[j] + c) * load(b.u[j] + c);
      const Mask<Vec> accurate =
          a_.limits.keeps_residual(splat<Vec>(error_), magnitude, load(&b.rss[c]));
      store(&b.statuses[c], worst(status, yes<Vec>(), yes<Vec>(), accurate));
    });
    b.doubtful.clear();
    for (Index c = 0; c < columns; c++)
      if (b.statuses[c] == kIllConditioned) b.doubtful.push_back(c);
  }

  void by_householder(const OutputBlock& block, Block& b) {
    const auto& [basis, R] = careful();
    if (!R_) return b.passes.project(block, b.doubtful, basis, nullptr, 1, b.z, b.rss, b.norms);
    // z must belong to the factor that is stored, so it is that factor times the minimiser.
    const Index count = b.doubtful.size();
    b.passes.project(block, b.doubtful, basis, nullptr, 1, b.u, b.spare, b.norms);
    b.place(1, {b.spare.data(), 0}, {b.rss.data(), 0});
    R.plain(b.u, count);
    Matrix<double> z(d_, count);
    add_product<double>(d_, count, d_, R_transposed_, b.u, z);
    b.place(d_, z, b.z);
  }

  void write(const OutputBlock& block, Block& b) const {
    for_vectors<double>(0, block.columns(), [&](Index c) {
      const Vec rest = load(&b.rest[c]);
      const Vec status = a_.limits.column_status(splat<Vec>(common_), load(&b.norms[c]) + rest);
      const Vec spoil = nan_unless<Vec>(status != kInvalid);
      for (Index i = 0; i < d_; i++) store(b.z[i] + c, load(b.z[i] + c) * spoil);
      store(&b.rss[c], sqrt(load(&b.rss[c]) + rest) * spoil);
      store(&b.statuses[c], status);
    });
    block.write(a_.summary.z, d_, b.z);
    block.write(a_.saved.z, d_, b.z);
    block.write(a_.summary.residual, b.rss);
    block.write(all_.statuses.field, b.statuses);
    b.spare.clear();
    block.write(a_.summary.cross, d_, {b.spare.data(), 0});
    block.write(a_.summary.rss, b.spare);
  }

  // See `reduction._kept`.
  void conclude(Index member) const {
    const Members<double> to(member, member + 1);
    const SummaryFields& out = a_.summary;
    const Index k = all_.whole.data.k;
    const double *each = all_.statuses[member], status = *std::max_element(each, each + k);
    const bool kept = status != kInvalid || best_status(each, k) == kOk;
    for (Index c = 0; c < k && status == kInvalid; c++) {
      if (each[c] != kIllConditioned) continue;
      to.write(out.residual, kNaN, c);
      for (const Field* z : {&out.z, &a_.saved.z}) to.write_column(*z, c, k, d_, &kNaN, 0);
    }
    for (const Field* R : {&out.R, &a_.saved.R}) {
      if (kept)
        to.write(*R, 0, d_, d_, form_.top);
      else
        to.write(*R, 0, d_ * d_, &kNaN, 0);
    }
    write_totals(to, rows_.tally, status, nan_unless<double>(kept));
  }

 private:
  const CarefulFactor::Parts& careful() {
    return careful_.get([&] {
      return Orthonormal(Triangle<double>(d_, 0), rows_.n, a_.limits.rank_tolerance,
                         [&](Index first, Index count, View<double> to) {
                           for (Index i = 0; i < count; i++)
                             std::copy_n(rows_.X[first + i], d_, to[i]);
                         });
    });
  }

  const Arguments& all_;
  const KeptRows& rows_;
  const double error_ = a_.limits.rounding(1.0 * a_.data.total_rows());
  double common_ = kOk;
  std::optional<Solver<double>> R_;  // the Cholesky factor, if that is the one stored
  Matrix<double> R_transposed_;
  CarefulFactor careful_;
};

// How the outputs of a call are cut into blocks. It depends on the shapes alone.
struct BlockPlan {
  Index k, members;  // of those that share one factor
  Index step;        // the outputs or the members of each block

  // There is none if the outputs are too few to repay a float64 copy of X, or to keep as many
  // threads busy as stretches of the rows would. `same_start` says that members differ only in y.
  static std::optional<BlockPlan> of(const Call& call, const Data& data, bool same_start) {
    const Index n = data.total_rows(), d = data.d, k = data.k;
    if (k * call.members < 2 * kTileColumns) return {};
    const Index least = std::max({2 * kTileColumns, 2 * d, 6 * stretches(n, d)});
    const Index most = d >= kLargeSize ? 40 : std::clamp<Index>(800 / d, 4, 10);
    auto width = [&](Index outputs) {
      return kTileColumns * std::clamp<Index>(outputs / (8 * kTileColumns), 1, most);
    };
    const bool shared = same_start && call.members > 1 && data.shares_X();
    if (shared && k < 256 / kWidth && k * call.members >= least && d > 4)
      return BlockPlan{k, call.members, kWidth * ceil_div(width(k * call.members), kWidth * k)};
    if (k < least || (k < 256 && suits_lanes(call.members, d))) return {};
    return BlockPlan{k, 1, width(k)};
  }

  Index blocks() const { return ceil_div(members > 1 ? members : k, step); }
  Index width() const { return members > 1 ? step * k : step; }

  OutputBlock block(Index member, Index i) const {
    if (members > 1) return {k, true, i * step, std::min(members, (i + 1) * step), 0, k};
    return {k, false, member, member + 1, i * step, std::min(k, (i + 1) * step)};
  }
};

// Job is BlockFit or BlockSummary.
template <class Job>
void solve_blocks(const typename Job::Arguments& a, const Limits& limits, const BlockPlan& plan,
                  Index member, bool cholesky, const Threads& threads) {
  const KeptRows rows(a.whole.data, limits, member);
  Job job(a, rows, member);
  if (cholesky) {
    Gram<double> gram(a.design.data, threads, false);
    gram({member, member + 1});
    cholesky = job.factor_by_cholesky(gram);
  }
  // If most outputs are like the first few, and those are doubtful, an attempt would be wasted.
  if (cholesky && plan.members == 1 && plan.k >= 64 * kTileColumns) {
    const OutputBlock few = BlockPlan{plan.k, 1, kWidth}.block(member, 0);
    typename Job::Block b(rows, kWidth);
    job.read(few, b);
    job.by_cholesky(few, b);
    cholesky = b.doubtful.size() < kWidth;
  }
  if (!cholesky) job.factor_by_householder();
  job.write_factor();

  const double d = rows.X.columns, work = (rows.n + d) * (d + 16) / 8 * plan.k * plan.members;
  threads.run(plan.blocks(), work, [&] {
    return [&, b = typename Job::Block(rows, plan.width())](Index i) mutable {
      const OutputBlock block = plan.block(member, i);
      job.read(block, b);
      if (cholesky)
        job.by_cholesky(block, b);
      else
        b.doubt_all(block.columns());
      if (!b.doubtful.empty()) job.by_householder(block, b);
      job.write(block, b);
    };
  });
  for_ranges(threads, plan.members, 200 + d * d / 2, 1, [&] {
    return [&](Index first, Index last) {
      for (; first < last; first++) job.conclude(member + first);
    };
  });
}

template <class Job>
bool run_blocks(const Call& call, const auto& arguments, const Limits& limits, bool same_start,
                bool cholesky) {
  const auto plan = BlockPlan::of(call, arguments.data, same_start);
  if (!plan) return false;
  const typename Job::Arguments a(arguments, call.members);
  const Index factors = call.members / plan->members;
  const Threads& inner = threads_within(call, factors);
  call.threads.run(factors, kInf, [&] {
    return [&](Index member) { solve_blocks<Job>(a, limits, *plan, member, cholesky, inner); };
  });
  return true;
}

}  // namespace

bool condition_in_blocks(const Call& call, const FitArguments& a) {
  if (a.factors > 1) return false;
  const PosteriorFields& s = a.start;
  const bool same_start = s.scale.shared() && s.root.shared() && s.sigma.shared() &&
                          s.noise_dof.shared() && s.factor.shared() && s.count.shared();
  return run_blocks<BlockFit>(call, a, a.constants.limits, same_start, a.constants.cholesky);
}

bool summarize_in_blocks(const Call& call, const SummaryArguments& a, bool cholesky) {
  return run_blocks<BlockSummary>(call, a, a.limits, true, cholesky);
}

}  // namespace jaxblr::INSTRUCTION_SET
