// The operation behind `rolling`, which `_model/filtering.py` defines. Where the definition keeps
// summaries, this keeps triangles of the rows in the prior's basis, and it stores none for all
// rows.
#include <numeric>

#include "model/conditioning.h"
#include "model/drift.h"
#include "model/smoothing.h"

namespace jaxblr::INSTRUCTION_SET {
namespace {

struct FilterArguments : FitArguments {
  StepConstants step_constants;
  Index window, skipped;  // the first rows have no results
  Field factor, starts, elapsed;
  PriorFields step;
  struct Result {
    PosteriorFields post;
    Field mean, scale, latent_scale, dof, status, total, densities;
  } result;

  explicit FilterArguments(const Call& call)
      : FitArguments(FitInputs(call)),
        step_constants{call},
        window(call.constant("window")),
        skipped(call.constant("skipped")),
        factor(call.argument<Field>(2)),
        starts(call.argument<Field>(3)),
        elapsed(call.argument<Field>(5)),
        result(call.result<Result>()) {
    if (call.count<PriorFields>(4)) step = call.argument<PriorFields>(4);
    post = result.post.unstacked();
    for (Field* field : {&result.mean, &result.scale, &result.latent_scale, &result.dof,
                         &result.status, &result.densities})
      *field = field->unstacked();
  }
};

template <class V>
Mask<V> is_duration(V time) {
  return (time >= 0) & (time < kInf);
}

// Some consecutive rows: their triangle, and what the status and the evidence need beside it.
template <class V>
struct Stretch {
  Triangle<V> form;
  Vector<V> norms;
  V count{}, log_weight{};
  V elapsed{};  // the time for which the weights have drifted, or NaN after a bad one

  Stretch(Index d, Index k) : form(d, k), norms(d + k) {}
  void clear() {
    form.clear();
    norms.clear();
    count = log_weight = elapsed = V{};
  }

  // Copy another, which if it has one lane goes into the lane l.
  template <class Other>
  void assign(const Stretch<Other>& other, int l = 0) {
    auto copy = [&](const Other& from, V& to) {
      if constexpr (std::is_same_v<Other, V>)
        to = from;
      else
        set_lane(to, l, from);
    };
    const Index columns = form.d + form.k;
    for (Index i = 0; i < form.d; i++) {
      const Other* from = other.form.top[i];
      V* to = form.top[i];
      if constexpr (std::is_same_v<Other, V>)
        for_vectors<V>(i, columns, [&](Index c) { store(to + c, load(from + c)); });
      else
        for (Index c = i; c < columns; c++) copy(from[c], to[c]);
    }
    for (Index c = 0; c < form.k; c++) copy(other.form.rss[c], form.rss[c]);
    for (Index c = 0; c < columns; c++) copy(other.norms[c], norms[c]);
    copy(other.form.dropped, form.dropped);
    copy(other.count, count);
    copy(other.log_weight, log_weight);
    copy(other.elapsed, elapsed);
  }
};

// The fit after each row, and from it the forecast of the next row. No later row depends on these,
// so the lanes of W may hold consecutive times of one member, as well as one time of several.
template <class W>
class Reports : Fit<W> {
  using Fit<W>::d_, Fit<W>::k_, Fit<W>::start_, Fit<W>::form_, Fit<W>::tally_, Fit<W>::mean_,
      Fit<W>::statuses_;

 public:
  explicit Reports(const FilterArguments& a)
      : Fit<W>(a),
        a_(a),
        n_(a.data.total_rows()),
        recent_(d_, k_),
        earlier_(a.factor || a.window ? d_ : 0, k_),
        step_(a.step_constants, a.step, a.step.scale ? d_ : 0, k_, start_.T.full),
        reflector_(d_ + k_),
        first_mean_(d_, k_),
        x_(d_, 1),
        whitened_(d_, 1),
        y_(k_) {}

  void begin(const Members<W>& members) {
    members_ = members;
    start_.forget();
    start_.read(members, 0);
    valid_ = start_.valid;
    total_ = W{};
    if (!a_.step.scale) return;
    step_.read(members, start_.T);
    fill<W>(d_, k_, first_mean_, [&](Index i, Index c) { return load(start_.mean[i] + c); });
    start_.centred &= !step_.shifts;
  }

  // Report the time t, whose fit has the recent rows with the prior, and any earlier ones.
  template <class V>
  void add(Index t, const Stretch<V>& recent, const Stretch<V>* earlier) {
    times_.add(t);
    recent_.assign(recent, times_.count - 1);
    if (earlier) earlier_.assign(*earlier, times_.count - 1);
    any_earlier_ |= bool(earlier);
    along_time_ = kLanes<V> < kLanes<W>;
    if (!along_time_ || times_.full() || t == a_.skipped - 1 || t == n_ - 1) report();
  }

  W total() const { return total_; }

 private:
  void report() {
    W time;
    for (int l = 0; l < kLanes<W>; l++) set_lane(time, l, times_.index[l]);
    if (a_.step.scale) move_start(recent_.elapsed);
    fit();
    // The fit before the first result serves only for a forecast. The next one overwrites it.
    const Members<W> here = places(times_.index[0] < a_.skipped);
    this->finish(this->shape(), here, 0, false);
    this->write_shared(here);
    if (times_.index[0] + 1 < n_) forecast(time >= 0);
    times_ = {};
  }

  // The results' entries for the times, or for the times that follow them.
  Members<W> places(bool next) const {
    Members<W> found;
    for (int l = 0; l < std::max(members_.count, times_.count); l++)
      if (const Index t = times_.index[l] + next; t < n_)
        found.add(members_.index[l] * (n_ - a_.skipped) + t - a_.skipped);
    return found;
  }

  Mask<W> can_move(W steps) const { return (step_.valid & is_duration(steps)) | (steps == 0); }

  void move_start(W steps) {
    start_.valid = valid_ & can_move(steps);
    if (!step_.shifts) return;
    for (Index i = 0; i < d_; i++)
      for (Index c = 0; c < k_; c++)
        start_.mean[i][c] = first_mean_[i][c] + (steps == 0 ? W{} : steps * step_.mean[i][c]);
  }

  void fit() {
    if (std::exchange(any_earlier_, false)) {
      reflector_.absorb(recent_.form, earlier_.form.top, d_, a_.step_constants.rank_tolerance);
      for (Index j = 0; j < d_ + k_; j++) recent_.norms[j] += earlier_.norms[j];
      for (Index c = 0; c < k_; c++) recent_.form.rss[c] += earlier_.form.rss[c];
      recent_.count += earlier_.count;
      recent_.log_weight += earlier_.log_weight;
      recent_.form.dropped += earlier_.form.dropped;
      earlier_.clear();
    }
    std::swap(form_, recent_.form);
    std::copy_n(&recent_.norms[0], d_, this->x_norms_.data());
    std::copy_n(&recent_.norms[d_], k_, this->y_norms_.data());
    const W error = a_.constants.limits.summary_error(sqrt(form_.dropped), recent_.count);
    tally_ = {recent_.count, recent_.log_weight, W{}, error};
    invert_diagonal(form_.top, d_, form_.reciprocals.data());
  }

  // The entries of a field at the rows that follow the times.
  void read_next(const Field& field, Index width, View<W> to) const {
    if (!along_time_) return members_.read(field, (times_.index[0] + 1) * width, width, 1, to);
    Field rows = field;
    rows.stride = rows.size = width;
    Members<W> next;
    for (Index t : times_.index) next.add(std::min(t + 1, n_ - 1));
    next.read(rows, field.start(members_.index[0]), width, 1, to);
  }

  // `_forecast`, from the last fit and, where the weights have `moved` since, one step.
  void forecast(Mask<W> moved) {
    const RowFields& rows = a_.data.rows;
    W weight = splat<W>(1), exists = weight;
    read_next(rows.X, d_, x_);
    read_next(rows.y, k_, {y_.data(), 1});
    if (rows.weights) read_next(rows.weights, 1, {&weight, 1});
    if (rows.mask) read_next(rows.mask, 1, {&exists, 1});
    const Mask<W> live = (weight != 0) & (exists != 0);
    Mask<W> usable = is_finite(weight) & (weight >= 0);
    for (Index j = 0; j < d_; j++) usable &= is_finite(x_[j][0]);
    const Mask<W> valid = usable | !live;
    weight = usable ? weight : W{};
    for (Index j = 0; j < d_; j++) x_[j][0] = is_finite(x_[j][0]) ? x_[j][0] : W{};
    start_.T.adjoint(x_, 1, whitened_);
    solve_transposed<W>(form_.top, form_.reciprocals.data(), d_, whitened_, 1);
    W variance{}, density{};
    for (Index j = 0; j < d_; j++) variance += whitened_[j][0] * whitened_[j][0];
    if (a_.step.scale) {
      W steps = splat<W>(1);
      if (a_.elapsed) read_next(a_.elapsed, 1, {&steps, 1});
      moved &= steps != 0;
      variance += moved ? steps * step_.variance(x_) : W{};
      for (Index c = 0; c < k_; c++) {
        statuses_[c] = (moved & !can_move(steps)) ? splat<W>(kInvalid) : statuses_[c];
        for (Index j = 0; j < d_; j++) mean_[j][c] += moved ? steps * step_.mean[j][c] : W{};
      }
    }

    W status = worst(W{}, valid, yes<W>(), yes<W>());
    const W free = tally_.count - start_.T.flat_count;
    const W dof =
        (start_.dof + free) * nan_unless<W>(best_status(statuses_.data(), k_) < kImproper);
    const Members<W> next = places(true);
    for (Index c = 0; c < k_; c++) {
      const W spoil = nan_unless<W>(valid & (statuses_[c] < kImproper));
      status = larger(status, statuses_[c]);
      W mean{}, noise = noise_ratio(form_.rss[c], free, start_.dof) * spoil;
      for (Index j = 0; j < d_; j++) mean += x_[j][0] * mean_[j][c];
      const W square = (variance + start_.sigma * start_.sigma / weight) * noise;
      next.write(a_.result.mean, mean * spoil, c);
      next.write(a_.result.scale, sqrt(square), c);
      next.write(a_.result.latent_scale, sqrt(variance * noise), c);
      const W y = y_[c] + 0 * y_[c], t2 = (y - mean) * (y - mean) / square;
      density += density_(t2, splat<W>(1), dof) - log(square) / 2;
    }
    density = live ? density : W{};
    next.write(a_.result.dof, dof);
    next.write(a_.result.status, status);
    next.write(a_.result.densities, density);
    density = density == density ? density : W{};
    if (!along_time_) total_ += density;
    for (int l = 0; l < next.count && along_time_; l++) total_ += lane(density, l);
  }

  const FilterArguments& a_;
  const Index n_;
  Members<W> members_, times_;
  Stretch<W> recent_, earlier_;
  bool along_time_ = false, any_earlier_ = false;
  Step<W> step_;
  Reflector<W> reflector_;
  Matrix<W> first_mean_, x_, whitened_;
  Vector<W> y_;
  Mask<W> valid_{};
  W total_{};
  StudentDensity density_;
};

// Takes the rows in order. A window is the end of one block of rows and the beginning of the next.
template <class V, class W>
class Filter {
 public:
  explicit Filter(const FilterArguments& a)
      : a_(a),
        d_(a.data.d),
        k_(a.data.k),
        start_(a),
        recent_(d_, k_),
        faded_(a.factor ? d_ : 0, k_),
        spacing_(1.0 * a.window * d_ * d_ * sizeof(V) > kMostBytes ? sqrt(a.window) : 1),
        step_(a.step_constants, a.step, a.step.scale ? d_ : 0, k_, start_.T.full),
        reflector_(d_ + k_),
        row_(1, d_ + k_),
        whitened_(1, d_ + k_),
        reports_(a) {}

  void operator()(const Members<V>& members) {
    members_ = members;
    start_.forget();
    start_.read(members, 0);
    if (a_.step.scale) step_.read(members, start_.T);
    Members<W> reported;
    for (int l = 0; l < members.count; l++) reported.add(members.index[l]);
    reports_.begin(reported);
    first_ = middle_ = 0;
    faded_.clear();
    restart();
    if (!a_.skipped) reports_.template add<V>(-1, recent_, nullptr);
    for (Index t = 0; t < a_.data.total_rows(); t++) {
      stop_if_interrupted();
      if (a_.step.scale && t) move(a_.elapsed ? members.read(a_.elapsed, t) : splat<V>(1));
      const Index start = std::max(window_start(t), first_);
      if (start > middle_) next_block(start, t);
      if (a_.factor) fade(faded_, factor(t));
      add(t, a_.factor ? faded_ : recent_);
      if (t < a_.skipped - 1) continue;
      reports_.add(t, recent_, a_.factor ? &faded_ : start < middle_ ? &ending(start) : nullptr);
    }
    reported.write(a_.result.total, reports_.total());
  }

 private:
  static constexpr double kMostBytes = 0x1p24;  // for a triangle at each row of a window

  void restart() {
    recent_.clear();
    for (Index j = 0; j < d_; j++) recent_.form.top[j][j] = start_.ridge(j);
  }

  V factor(Index t) const {
    if (!a_.factor.shape.empty()) return members_.read(a_.factor, t);
    const V factor = members_.read(a_.factor);
    return factor * nan_unless<V>((factor > 0) & (factor <= 1));
  }

  Index window_start(Index t) const {
    const Index least = a_.window ? std::max<Index>(t + 1 - a_.window, 0) : 0;
    if (!a_.starts) return least;
    return std::clamp<Index>(lane(members_.read(a_.starts, t), 0), least, t);
  }

  // The block that ends now runs from `first` up to the row t. Its endings are found backwards.
  void next_block(Index first, Index t) {
    first_ = first;
    middle_ = t;
    const Index count = ceil_div(t - first, spacing_);
    while (std::ssize(endings_) <= count) endings_.emplace_back(d_, k_);
    endings_[count].clear();
    for (Index i = count - 1; i >= 0; i--) {
      endings_[i].assign(endings_[i + 1]);
      for (Index row = std::min(t, first + (i + 1) * spacing_); row-- > first + i * spacing_;)
        add(row, endings_[i]);
    }
    filled_ = -1;
    restart();
  }

  // The rows from `start` up to the current block. Those between the kept ones are found again.
  const Stretch<V>& ending(Index start) {
    const Index i = (start - first_) / spacing_, begin = first_ + i * spacing_;
    if (start == begin) return endings_[i];
    if (std::exchange(filled_, i) != i) {
      while (std::ssize(between_) < spacing_) between_.emplace_back(d_, k_);
      const Stretch<V>* later = &endings_[i + 1];
      for (Index row = std::min(middle_, begin + spacing_) - 1; row > begin; row--) {
        between_[row - begin].assign(*later);
        add(row, between_[row - begin]);
        later = &between_[row - begin];
      }
    }
    return between_[start - begin];
  }

  void add(Index t, Stretch<V>& to) {
    Tally<V> tally;
    if constexpr (kLanes<V> > 1)
      a_.data.load(members_, t, 1, row_, tally);
    else if (!a_.data.load(members_.index[0], t, 1, row_, tally))
      return;
    add_squares<V>(1, 0, d_ + k_, row_, to.norms.data());
    to.count += tally.count;
    to.log_weight += tally.log_weight;
    reflector_.absorb(to.form, start_.whiten(row_, 1, 0, whitened_), 1,
                      a_.step_constants.rank_tolerance);
  }

  void fade(Stretch<V>& stretch, V factor) {
    if (!any(factor != 0)) return stretch.clear();
    if (!any(factor != 1)) return;
    Triangle<V>& form = stretch.form;
    const V root = sqrt(factor);
    for (Index i = 0; i < d_; i++) scale_row(form.top[i], i, d_ + k_, root);
    scale_row(form.rss.data(), 0, k_, factor);
    scale_row(stretch.norms.data(), 0, d_ + k_, factor);
    stretch.count *= factor;
    stretch.log_weight *= factor;
    // A pivot that is no longer renewed decays for ever. Drop it before its square underflows.
    bool gone = false;
    for (Index j = 0; j < d_; j++) gone |= any((form.top[j][j] > 0) & (form.top[j][j] < 1e-140));
    if (!gone) return;
    Matrix<V> rows(d_, d_ + k_);
    for (Index i = 0; i < d_; i++)
      for (Index j = 0; j < d_ + k_; j++)
        rows[i][j] = abs(form.top[i][j]) < 1e-130 ? V{} : form.top[i][j];
    form.top.clear();
    reflector_.absorb(form, rows, d_, a_.step_constants.rank_tolerance);
  }

  void move(V steps) {
    if (!any(steps != 0)) return;
    recent_.elapsed += steps * nan_unless<V>(is_duration(steps));
    recent_.log_weight -= 2 * step_.widen(recent_.form.top, d_ + k_, steps);
    const V cancelled = step_.cancelled * start_.sigma;
    for (Index c = 0; c < k_; c++) recent_.norms[d_ + c] += cancelled * cancelled;
    if (!step_.shifts) return;
    start_.centred = false;
    for (Index i = 0; i < d_; i++)
      for (Index c = 0; c < k_; c++)
        start_.mean[i][c] += steps == 0 ? V{} : steps * step_.mean[i][c];
  }

  const FilterArguments& a_;
  const Index d_, k_;
  Members<V> members_;
  Start<V> start_;
  Stretch<V> recent_, faded_;     // the first holds the prior
  Index first_ = 0, middle_ = 0;  // the first rows of the last block, and of `recent_`
  const Index spacing_;           // of the rows at which the kept endings begin
  Index filled_ = -1;             // the ending after which `between_` holds the next ones
  std::vector<Stretch<V>> endings_, between_;
  Step<V> step_;
  Reflector<V> reflector_;
  Matrix<V> row_, whitened_;
  Reports<W> reports_;
};

template <class V>
using ReportedInLanes = Filter<V, Vec>;
template <class V>
using ReportedAlone = Filter<V, V>;

}  // namespace

void filter(const Call& call) {
  if (call.constant("backward")) return smooth(call);
  const FilterArguments a(call);
  const double d = a.data.d, work = a.data.total_rows() * (1000 + d * d * (d + 20));
  if (d <= kMaxLaneFeatures)
    for_members<ReportedInLanes>(call, a, d, work, a.starts.shared());
  else
    for_members<ReportedAlone>(call, a, d, work);
}

}  // namespace jaxblr::INSTRUCTION_SET
