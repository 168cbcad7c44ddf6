// `_each_output` of `_learning/spectral.py`, with `spectral_output.py` for each lane.
#include "learning/one_scale.h"
#include "learning/scale_grid.h"
#include "model/spectral.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

struct SpectralArguments {
  const Call& call;
  GridConstants grid{call};
  double CONSTANT(rounding), CONSTANT(hidden_columns), CONSTANT(grid_step), CONSTANT(ridge),
      CONSTANT(max_steps), CONSTANT(tol), CONSTANT(least_spread), CONSTANT(tiny), CONSTANT(huge);
  bool CONSTANT(student), CONSTANT(has_root);
  OutputsFields in = call.argument<OutputsFields>(0);
  Field largest = call.argument<Field>(1);
  struct Result {
    FitsFields fits;
    Field multiples, sigma, converged, steps, spread, central, noise;
  } out = call.result<Result>();
};

class SpectralLearning {
 public:
  SpectralLearning(const SpectralArguments& a, const SharedDesign& design)
      : a_(a),
        design_(design),
        d_(design.d),
        fit_(a.in, design, a.grid.reduction.limits, a.has_root),
        reduced_(std::make_unique<Spectrum<Vec>>(a.grid.reduction, d_, d_)),
        grid_(a.grid, *reduced_, d_),
        spread_(a.out.spread ? a.out.spread.shape[0] : 0, d_),
        z_(d_),
        left_(d_),
        weights_(d_),
        column_(grid_.apart.rows) {}

  void operator()(const OutputLanes& lanes) {
    if (!reduced_->count) read_shared(lanes.member);
    Spectrum<Vec>& reduced = *reduced_;
    Vec multiple = lanes.read(a_.in.multiples), sigma = lanes.read(a_.in.sigma);
    Mask<Vec> usable = (sigma > 0) & (sigma < kInf) & (multiple >= 0);
    multiple = usable ? multiple : splat<Vec>(1);
    sigma = usable ? sigma : splat<Vec>(1);
    fit_.rotate(lanes);
    reduce(multiple);
    const Vec repeats =
        a_.grid.learn_noise ? reduced.repeats(a_.rounding, a_.hidden_columns) : Vec{};
    reduced.n -= repeats;
    const Vec share = repeats > 0 ? reduced.n / design_.free : splat<Vec>(1);
    const Vec x_unit = or_one(longest_ * multiple);
    const Vec scale = x_unit / reduced.y_unit, noise = sigma / reduced.y_unit;

    const auto top = search({scale * scale, noise * noise});
    const Vec best = multiple * top.x[0], best_sigma = sigma * top.x[1] * sqrt(share);
    usable &= (best * largest_ == 0) | ((best * largest_ > a_.tiny) & (best * largest_ < a_.huge));
    fit_.fit(lanes, best, best_sigma * nan_unless<Vec>(usable));
    if (a_.out.spread) {
      grid_(noise, splat<Vec>(design_.noise_dof), scale, [&] { return splat<Vec>(condition_); });
      write_mixture(lanes, multiple / x_unit, share);
    } else {
      fit_.write_fit(lanes, a_.out.fits);
    }
    fit_.write_rest(lanes, a_.out.fits);
    // GCC 12 crashes without AVX if one mask both selects and is combined with another here.
    const Vec spoil = nan_unless<Vec>(fit_.status < kImproper);
    const Vec converged = design_.resolved ? count_if<Vec>(top.converged) : Vec{};
    lanes.write(a_.out.multiples, best * spoil);
    lanes.write(a_.out.sigma, best_sigma * spoil);
    lanes.write(a_.out.converged, larger(converged * spoil, Vec{}));
    lanes.write(a_.out.steps, top.steps);
  }

 private:
  void read_shared(const Members<double>& member) {
    reduced_->count = d_;
    largest_ = member.read(a_.largest);
    for (Index j = 0; j < d_; j++) {
      const double length = member.read(a_.in.columns, j);
      longest_ = larger(longest_, length);
      if (!design_.flat[j]) condition_ += design_.reach[j] * design_.inverses[j];
      reduced_->columns += double(length != 0);
      reduced_->shortness += length != 0 ? 1 / (length * length) : 0;
    }
    reduced_->shortness *= longest_ * longest_;
  }

  // `_reduced`.
  void reduce(Vec multiple) {
    Spectrum<Vec>& reduced = *reduced_;
    const Vec size = or_one(fit_.size), per_size = 1 / size;
    const Vec per_length = multiple > 0 ? splat<Vec>(1 / or_one(longest_ * longest_)) : Vec{};
    for (Index i = 0; i < d_; i++) {
      z_[i] = design_.flat[i] ? Vec{} : fit_.products[i];
      reduced.spectrum[i] = design_.flat[i] ? Vec{} : design_.spectrum[i] * per_length;
      reduced.squares[i] = z_[i] * z_[i] * design_.inverses[i] * per_size;
    }
    reduced.y_unit = sqrt(size);
    reduced.rss = fit_.rss * per_size;
    reduced.n = splat<Vec>(design_.free);
    reduced.tally();
  }

  // `single.search_rows`. The summit's x holds the factors of the scale and of the noise.
  OneScale<Vec>::Top search(const std::array<Vec, 2>& given) const {
    const bool learned[] = {a_.grid.learn_scale, a_.grid.learn_noise};
    const Vec dof = splat<Vec>(a_.student ? design_.noise_dof : kInf);
    const OneScale<Vec> climber(*reduced_, dof, a_.grid_step, learned[0], learned[1]);
    const std::array<Vec, 2> lower{Vec{}, learned[1] ? reduced_->floor : Vec{}};
    auto top = climber.climb(climber.start(given), lower, a_.ridge, a_.max_steps, a_.tol);
    const Mask<Vec> informed = reduced_->n > 0;
    for (int i = 0; i < 2; i++)
      top.x[i] = (learned[i] ? informed : Mask<Vec>{}) ? sqrt(top.x[i] / given[i]) : splat<Vec>(1);
    top.converged |= !informed;
    top.steps = informed ? top.steps : Vec{};
    return top;
  }

  // `_mixed`, and what `_each_output` makes of it.
  void write_mixture(const OutputLanes& lanes, Vec unit, Vec share) {
    const FitsFields& fits = a_.out.fits;
    const Vec y_unit = reduced_->y_unit, per_y = unit / y_unit;
    const Vec variance = grid_.noise * share * grid_.central, per_sd = 1 / sqrt(variance);
    const Limits& limits = a_.grid.reduction.limits;
    const Vec per_noise = unit * unit / (grid_.noise * share);
    Mask<Vec> accurate = yes<Vec>();
    Vec condition{};
    for (Index i = 0; i < d_; i++) {
      const bool flat = design_.flat[i];
      z_[i] *= per_y;
      weights_[i] = z_[i] * z_[i] / grid_.within[i];
      fit_.gains[i] = flat ? splat<Vec>(1) : grid_.gain[i] * unit * unit;
      const Vec own = flat ? grid_.noise * y_unit * y_unit : grid_.within[i] * per_sd * per_sd;
      lanes.write(fits.variances, own, i);
      accurate &= limits.holds_variance(own);
      if (!flat) condition += design_.reach[i] * grid_.within[i] * per_noise;
    }
    find_few_rows();
    for (Index q = 0; q < spread_.rows; q++)
      for (Index i = 0; i < d_; i++)
        lanes.write(a_.out.spread, spread_[q][i] * z_[i] * per_sd, q * d_ + i);

    fit_.find_mean();
    const double big = limits.largest;
    const Vec central = sqrt(variance) * y_unit * unit, noise = sqrt(grid_.noise * share) * y_unit;
    accurate &= (central * largest_ < big) & (condition <= limits.mixture_condition);
    for (Index i = 0; i < d_; i++) accurate &= abs(fit_.mean[i]) < big;
    fit_.status = worst(fit_.status, yes<Vec>(), grid_.dof > 0, accurate);
    lanes.write(fits.rss, reduced_->n);
    lanes.write(fits.magnitude, sqrt(fit_.size) / noise);
    lanes.write(fits.offset, Vec{});
    lanes.write(a_.out.central, central);
    lanes.write(a_.out.noise, noise);
  }

  // `_few_rows`.
  void find_few_rows() {
    const Matrix<Vec>& rows = grid_.apart;
    const Index nodes = grid_.nodes();
    left_.clear();
    spread_.clear();
    add_squares<Vec>(nodes, 0, d_, rows, left_.data());
    for (Index q = 0; q < spread_.rows; q++) {
      Vec pivot = splat<Vec>(-1), most = splat<Vec>(a_.least_spread);
      for (Index i = 0; i < d_; i++) {
        const Vec here = left_[i] * weights_[i];
        pivot = here > most ? splat<Vec>(i) : pivot;
        most = larger(here, most);
      }
      if (!any(pivot >= 0)) continue;
      const Picker picked(pivot);
      for (Index g = 0; g < nodes; g++) column_[g] = picked(rows[g]);
      add_product<Vec>(1, d_, nodes, {column_.data(), 1}, rows, {spread_, q});
      for (Index p = 0; p < q; p++)
        add_multiple(-picked(spread_[p]), spread_[p], 0, d_, spread_[q]);
      const Vec factor = 1 / sqrt(picked(left_.data()));
      for (Index i = 0; i < d_; i++) {
        const Vec entry = spread_[q][i] = pivot >= 0 ? spread_[q][i] * factor : Vec{};
        left_[i] -= entry * entry;
      }
    }
  }

  // Takes each lane's own entry of a row, or its first if the index is -1.
  struct Picker {
    Index index[kWidth];
    Vec lanes;

    explicit Picker(Vec indices) {
      for (int l = 0; l < kWidth; l++) {
        index[l] = std::max<Index>(Index(indices[l]), 0);
        lanes[l] = l;
      }
    }

    Vec operator()(const Vec* row) const {
      Vec entry = row[index[0]];
#pragma GCC unroll 8
      for (int l = 1; l < kWidth; l++) entry = lanes == double(l) ? row[index[l]] : entry;
      return entry;
    }
  };

  const SpectralArguments& a_;
  const SharedDesign& design_;
  const Index d_;
  SpectralFit fit_;
  std::unique_ptr<Spectrum<Vec>> reduced_;  // `grid_` refers to it, so it must not move
  ScaleGrid<Vec> grid_;
  Matrix<Vec> spread_;
  Vector<Vec> z_, left_, weights_, column_;
  double longest_ = 0, largest_ = 0, condition_ = 0;
};

}  // namespace
}  // namespace single

void learn_spectral(const Call& call) {
  const single::SpectralArguments a{call};
  for_outputs(call, a.in, 1e3 + 100.0 * a.in.spectrum.size,
              [&](const SharedDesign& design) { return single::SpectralLearning(a, design); });
}

}  // namespace jaxblr::INSTRUCTION_SET
