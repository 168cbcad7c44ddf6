// The operation behind `rolling`, which `_model/filtering.py` defines. Where the definition keeps
// summaries, this keeps triangles of the rows in the prior's basis, and it stores none for all
// rows.
#include <numeric>

#include "model/conditioning.h"
#include "model/drift.h"

namespace jaxblr::INSTRUCTION_SET {
namespace {

struct FilterArguments : FitArguments {
  StepConstants step_constants;
  long window;
  Field factor, starts;
  PriorFields step;
  struct Result {
    PosteriorFields post;
    Field mean, scale, latent_scale, dof, status, total, densities;
  } result;

  explicit FilterArguments(const Call& call)
      : FitArguments(FitInputs(call)),
        step_constants{call},
        window(call.constant("window")),
        factor(call.argument<Field>(2)),
        starts(call.argument<Field>(3)),
        result(call.result<Result>()) {
    if (call.count<PriorFields>(4)) step = call.argument<PriorFields>(4);
    if (starts && !starts.shared() && call.members > 1) Call::mismatch();
    post = result.post.unstacked();
    for (Field* field : {&result.mean, &result.scale, &result.latent_scale, &result.dof,
                         &result.status, &result.densities})
      *field = field->unstacked();
  }
};

// Some consecutive rows: their triangle, and what the status and the evidence need beside it.
template <class V>
struct Stretch {
  Triangle<V> form;
  Vector<V> norms;
  V count{}, log_weight{};

  Stretch(long d, long k) : form(d, k), norms(d + k) {}
  void clear() {
    form.clear();
    norms.clear();
    count = log_weight = V{};
  }

  void assign(const Stretch& other) {
    fill<V>(form.d, form.d + form.k, form.top,
            [&](long i, long c) { return load(other.form.top[i] + c); });
    std::copy_n(other.form.rss.data(), form.k, form.rss.data());
    std::copy_n(other.norms.data(), form.d + form.k, norms.data());
    form.dropped = other.form.dropped;
    count = other.count;
    log_weight = other.log_weight;
  }
};

template <class V>
class Filter : Fit<V> {
  using Fit<V>::d_, Fit<V>::k_, Fit<V>::start_, Fit<V>::form_, Fit<V>::tally_, Fit<V>::mean_,
      Fit<V>::statuses_;

 public:
  explicit Filter(const FilterArguments& a)
      : Fit<V>(a),
        a_(a),
        n_(a.data.total_rows()),
        window_(a.window),
        recent_(d_, k_),
        step_(a.step_constants, a.step, d_, k_, start_.T.full),
        reflector_(d_ + k_),
        row_(1, d_ + k_),
        rows_(d_, d_ + k_),
        x_(d_, 1),
        whitened_(d_, 1) {
    for (long i = 0; i < (a.factor ? 1 : window_); i++) earlier_.emplace_back(d_, k_);
  }

  void operator()(const Members<V>& members) {
    members_ = members;
    start_.forget();
    start_.read(members, 0);
    if (a_.step.scale) step_.read(members, start_.T);
    V total{};
    long first = 0, middle = 0;  // of the rows in `earlier_[0]`, and of those in `recent_`
    if (a_.factor) earlier_[0].clear();
    restart();
    fit(0, nullptr);
    for (long t = 0; t < n_; t++) {
      if (a_.step.scale && t) move();
      const V density = forecast(t);
      total += density == density ? density : V{};
      if (a_.factor) {
        fade(earlier_[0], factor(t));
        add(t, earlier_[0]);
        fit(t, &earlier_[0]);
        continue;
      }
      const long start = std::max(window_start(t), first);
      if (start > middle) {
        first = start;
        middle = t;
        next_block(first, t);
      }
      add(t, recent_);
      fit(t, start < middle ? &earlier_[start - first] : nullptr);
    }
    members.write(a_.result.total, total);
  }

 private:
  // The members' places in a result that has an entry for each row.
  Members<V> places_of(long t) const {
    Members<V> places = members_;
    for (long& index : places.index) index = index * n_ + t;
    return places;
  }

  void restart() {
    recent_.clear();
    for (long j = 0; j < d_; j++) recent_.form.top[j][j] = start_.ridge(j);
  }

  V factor(long t) const {
    if (!a_.factor.shape.empty()) return members_.read(a_.factor, t);
    const V factor = members_.read(a_.factor);
    return factor * nan_unless<V>((factor > 0) & (factor <= 1));
  }

  long window_start(long t) const {
    const long least = window_ ? std::max(t + 1 - window_, 0L) : 0;
    return a_.starts ? std::clamp<long>(Members<double>(0, 1).read(a_.starts, t), least, t) : least;
  }

  // earlier_[i] becomes the rows from `first + i` up to the new block, which begins at row t.
  void next_block(long first, long t) {
    earlier_[t - first].clear();
    for (long i = t - first - 1; i >= 0; i--) {
      earlier_[i].assign(earlier_[i + 1]);
      add(first + i, earlier_[i]);
    }
    restart();
  }

  void add(long t, Stretch<V>& to) {
    Tally<V> tally;
    if constexpr (kLanes<V> > 1)
      a_.data.load(members_, t, 1, row_, tally);
    else if (!a_.data.load(members_.index[0], t, 1, row_, tally))
      return;
    add_squares<V>(1, 0, d_ + k_, row_, to.norms.data());
    to.count += tally.count;
    to.log_weight += tally.log_weight;
    reflector_.absorb(to.form, this->whiten(row_, 1, 0, rows_), 1,
                      a_.step_constants.rank_tolerance);
  }

  void fade(Stretch<V>& stretch, V factor) {
    if (!any(factor != 0)) return stretch.clear();
    Triangle<V>& form = stretch.form;
    const V root = sqrt(factor);
    for (long i = 0; i < d_; i++) scale_row(form.top[i], i, d_ + k_, root);
    scale_row(form.rss.data(), 0, k_, factor);
    scale_row(stretch.norms.data(), 0, d_ + k_, factor);
    stretch.count *= factor;
    stretch.log_weight *= factor;
    // A pivot that is no longer renewed decays for ever. Drop it before its square underflows.
    bool gone = false;
    for (long j = 0; j < d_; j++) gone |= any((form.top[j][j] > 0) & (form.top[j][j] < 1e-140));
    if (!gone) return;
    for (long i = 0; i < d_; i++)
      for (long j = 0; j < d_ + k_; j++)
        rows_[i][j] = abs(form.top[i][j]) < 1e-130 ? V{} : form.top[i][j];
    form.top.clear();
    reflector_.absorb(form, rows_, d_, a_.step_constants.rank_tolerance);
  }

  // Take the step, in the state and in the last fit, from which the next row is forecast.
  void move() {
    recent_.log_weight -= 2 * step_.widen(recent_.form.top, d_ + k_);
    const V cancelled = step_.cancelled * start_.sigma;
    for (long c = 0; c < k_; c++) recent_.norms[d_ + c] += cancelled * cancelled;
    start_.valid &= step_.valid;
    start_.centred = false;
    for (long c = 0; c < k_; c++) statuses_[c] = step_.valid ? statuses_[c] : splat<V>(kInvalid);
    for (Matrix<V>* mean : {&start_.mean, &mean_})
      fill<V>(d_, k_, *mean,
              [&](long i, long c) { return load((*mean)[i] + c) + load(step_.mean[i] + c); });
    fill<V>(d_, d_, form_.top, [&](long i, long c) { return load(recent_.form.top[i] + c); });
    invert_diagonal(form_.top, d_, form_.reciprocals.data());
  }

  // Write the posterior of the recent rows, whose triangle holds the prior, and of any others.
  void fit(long t, const Stretch<V>* others) {
    fill<V>(d_, d_ + k_, form_.top, [&](long i, long c) { return load(recent_.form.top[i] + c); });
    std::copy_n(recent_.form.rss.data(), k_, form_.rss.data());
    std::copy_n(&recent_.norms[0], d_, this->x_norms_.data());
    std::copy_n(&recent_.norms[d_], k_, this->y_norms_.data());
    tally_ = {recent_.count, recent_.log_weight, V{}, recent_.form.dropped};
    if (others) {
      fill<V>(d_, d_ + k_, rows_, [&](long i, long c) { return load(others->form.top[i] + c); });
      reflector_.absorb(form_, rows_, d_, a_.step_constants.rank_tolerance);
      for (long j = 0; j < d_; j++) this->x_norms_[j] += others->norms[j];
      for (long c = 0; c < k_; c++) {
        form_.rss[c] += others->form.rss[c];
        this->y_norms_[c] += others->norms[d_ + c];
      }
      tally_.count += others->count;
      tally_.log_weight += others->log_weight;
      tally_.error += others->form.dropped;
    }
    tally_.error = a_.constants.limits.summary_error(sqrt(tally_.error), tally_.count);
    invert_diagonal(form_.top, d_, form_.reciprocals.data());
    const Members<V> places = places_of(t);
    this->finish(places, 0, false);
    this->write_shared(places);
  }

  // `_forecast`, from the last fit. Returns the row's log density.
  V forecast(long t) {
    const RowFields& rows = a_.data.rows;
    members_.read(rows.X, t * d_, d_, 1, x_);
    members_.read(rows.y, t * k_, k_, row_[0]);
    V weight = rows.weights ? members_.read(rows.weights, t) : splat<V>(1);
    Mask<V> live = weight != 0, usable = is_finite(weight) & (weight >= 0);
    if (rows.mask) live &= members_.read(rows.mask, t) != 0;
    for (long j = 0; j < d_; j++) usable &= is_finite(x_[j][0]);
    const Mask<V> valid = usable | !live;
    weight = usable ? weight : V{};
    for (long j = 0; j < d_; j++) x_[j][0] = is_finite(x_[j][0]) ? x_[j][0] : V{};
    start_.T.adjoint(x_, 1, whitened_);
    solve_transposed<V>(form_.top, form_.reciprocals.data(), d_, whitened_, 1);
    V variance{}, density{};
    for (long j = 0; j < d_; j++) variance += whitened_[j][0] * whitened_[j][0];

    V status = worst(V{}, valid, yes<V>(), yes<V>());
    const V free = tally_.count - start_.T.flat_count;
    const V dof =
        (start_.dof + free) * nan_unless<V>(best_status(statuses_.data(), k_) < kImproper);
    const Members<V> places = places_of(t);
    for (long c = 0; c < k_; c++) {
      const V spoil = nan_unless<V>(valid & (statuses_[c] < kImproper));
      status = larger(status, statuses_[c]);
      V mean{}, noise = noise_ratio(form_.rss[c], free, start_.dof) * spoil;
      for (long j = 0; j < d_; j++) mean += x_[j][0] * mean_[j][c];
      const V square = (variance + start_.sigma * start_.sigma / weight) * noise;
      places.write(a_.result.mean, mean * spoil, c);
      places.write(a_.result.scale, sqrt(square), c);
      places.write(a_.result.latent_scale, sqrt(variance * noise), c);
      const V y = row_[0][c] + 0 * row_[0][c], t2 = (y - mean) * (y - mean) / square;
      density += density_(t2, splat<V>(1), dof) - log(square) / 2;
    }
    density = live ? density : V{};
    places.write(a_.result.dof, dof);
    places.write(a_.result.status, status);
    places.write(a_.result.densities, density);
    return density;
  }

  const FilterArguments& a_;
  const long n_, window_;
  Members<V> members_;
  Stretch<V> recent_;
  std::vector<Stretch<V>> earlier_;
  Step<V> step_;
  Reflector<V> reflector_;
  Matrix<V> row_, rows_, x_, whitened_;
  StudentDensity density_;
};

}  // namespace

void filter(const Call& call) {
  const FilterArguments a(call);
  const double d = a.data.d;
  for_members<Filter>(call, a, d, a.data.total_rows() * (1000 + d * d * (d + 20)));
}

}  // namespace jaxblr::INSTRUCTION_SET
