// The fits of many outputs along one decomposition, with an output in each lane.
// `_model/spectral.py` defines them.
#pragma once

#include "linalg/dense.h"
#include "model/results.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET {

// `spectral.Outputs`.
struct OutputsFields {
  Field directions, inverse, log_volume, spectrum, images, left, reach, columns, resolved;
  Field R, flat, valid_prior, scale;
  Field z, rss, cross, n, log_weight, status, error;
  Field mean, multiples, sigma, noise_dof;
  Field earlier_rss, earlier_magnitude, earlier_offset;
};

// `spectral.Fits`.
struct FitsFields {
  Field mean, variances, rss, magnitude, offset, evidence, statuses;
};

// Some outputs of one member. Their fields have K as their last axis, or 1 if they share a value.
struct OutputLanes {
  // They touch more rows at once than the processor follows by itself.
  static constexpr Index kAhead = 8;
  Members<double> member;
  Index first, k;

  Index count() const { return std::min<Index>(kWidth, k - first); }

  // Spare lanes repeat the first, and an absent field is 0.
  Vec read(const Field& field, Index row = 0) const {
    if (!field) return Vec{};
    const double* data = static_cast<const double*>(field.high) + field.start(member.index[0]);
    if (field.shape.empty() || field.shape.back() == 1) return splat<Vec>(data[row]);
    data += row * k + first;
    __builtin_prefetch(data + kAhead);
    if (count() == kWidth) return load(data);
    Vec x = splat<Vec>(data[0]);
    for (Index l = 0; l < count(); l++) set_lane(x, l, data[l]);
    return x;
  }

  void write(const Field& field, Vec x, Index row = 0) const {
    const Index from = row * k + first;
    if (field.type == Type::f64 && count() == kWidth) {
      double* to = static_cast<double*>(field.high) + member.index[0] * field.size + from;
      __builtin_prefetch(to + kAhead, 1, 2);
      return store(to, x);
    }
    member.write(field, from, count(), reinterpret_cast<const double*>(&x));
  }
};

// What the outputs of one member share.
struct SharedDesign {
  const Index d;
  terms::Dense directions, left, R;  // all three are transposed
  Vector<double> spectrum, lengths, inverses, reach, flat, x_norms;
  double log_volume, n, free, log_weight, status, error, noise_dof;
  bool valid, resolved;

  SharedDesign(const OutputsFields& in, const Members<double>& member)
      : d(in.spectrum.size), spectrum(d), lengths(d), inverses(d), reach(d), flat(d), x_norms(d) {
    auto read_transposed = [&](const Field& field) {
      terms::Dense matrix(d, d);
      member.read(field, 0, d, d, matrix);
      return terms::transposed(matrix);
    };
    directions = read_transposed(in.directions);
    left = read_transposed(in.left);
    R = read_transposed(in.R);
    member.read(in.spectrum, 0, d, spectrum.data());
    member.read(in.reach, 0, d, reach.data());
    member.read(in.flat, 0, d, flat.data());
    free = n = member.read(in.n);
    for (Index i = 0; i < d; i++) {
      lengths[i] = sqrt(spectrum[i]);
      inverses[i] = spectrum[i] == 0 ? 0 : 1 / spectrum[i];
      x_norms[i] = terms::inner(d, R[i], R[i]);
      free -= flat[i];
    }
    log_volume = member.read(in.log_volume);
    log_weight = member.read(in.log_weight);
    status = member.read(in.status);
    error = member.read(in.error);
    noise_dof = in.noise_dof ? member.read(in.noise_dof) : kInf;
    valid = member.read(in.valid_prior);
    resolved = member.read(in.resolved);
  }
};

class SpectralFit {
 public:
  // `spectral.Along`.
  Vector<Vec> products;
  Vec rss{}, size{};
  Mask<Vec> valid{};
  // Those of the last `fit`. The caller may put others in `gains`, and then call `find_mean`.
  Vector<Vec> gains, mean;
  Vec evidence{}, status{};

  SpectralFit(const OutputsFields& in, const SharedDesign& design, const Limits& limits, bool root)
      : products(design.d),
        gains(design.d),
        mean(design.d),
        in_(in),
        design_(design),
        limits_(limits),
        has_root_(root),
        d_(design.d),
        prior_(d_),
        work_(d_),
        variances_(d_) {}

  // `spectral.along`.
  void rotate(const OutputLanes& lanes) {
    rss = lanes.read(in_.rss);
    valid = is_finite(rss);
    Mask<Vec> moved{};
    for (Index i = 0; i < d_; i++) {
      const Vec given = lanes.read(in_.mean, i);
      valid &= is_finite(given);
      prior_[i] = is_finite(given) ? given : Vec{};
      moved |= given != 0;
    }
    rss = valid ? rss : splat<Vec>(1);
    for (Index i = 0; i < d_; i++) work_[i] = valid ? lanes.read(in_.z, i) : Vec{};
    size = squares(work_);
    if (any(moved)) add_times(design_.R, prior_, work_, -1);
    size = larger(size, squares(work_)) + rss;
    products.clear();
    add_times(design_.left, work_, products);
    for (Index i = 0; i < d_; i++) {
      if (design_.spectrum[i] == 0) rss += products[i] * products[i];
      products[i] *= design_.lengths[i];
    }
  }

  // `Along.weights`, for `gains`.
  void find_mean() {
    for (Index i = 0; i < d_; i++) {
      work_[i] = gains[i] * products[i];
      mean[i] = prior_[i];
    }
    add_times(design_.directions, work_, mean);
  }

  // `spectral.fits`, up to what it writes.
  void fit(const OutputLanes& lanes, Vec multiple, Vec sigma) {
    const Mask<Vec> usable = valid & (sigma > 0) & (sigma < kInf) & (multiple >= 0);
    sigma = usable ? sigma : splat<Vec>(1);
    multiple = usable ? multiple : splat<Vec>(1);
    const Vec per_noise = 1 / (sigma * sigma);
    Vec left = rss, condition{}, extent{};
    Mask<Vec> accurate = yes<Vec>();
    LogSum<Vec> log_det;
    bool proper = design_.noise_dof + design_.free > 0;
    for (Index i = 0; i < d_; i++) {
      const bool flat = design_.flat[i];
      const Vec ratio = flat ? per_noise : multiple * multiple * per_noise;
      const Vec precision = flat ? per_noise : 1 + ratio * design_.spectrum[i];
      const Vec variance = variances_[i] = 1 / precision;
      gains[i] = ratio * variance;
      if (!flat) left += products[i] * products[i] * design_.inverses[i] * variance;
      log_det.add(precision);
      condition += gains[i] * design_.reach[i];
      extent += precision + variance;
      accurate &= limits_.holds_variance(variance);
      const double tolerance = limits_.rank_tolerance * limits_.rank_tolerance;
      if (flat) proper &= design_.spectrum[i] > 0 && design_.reach[i] * tolerance <= 1;
    }
    rss_ = lanes.read(in_.earlier_rss) + left * per_noise;
    offset_ = lanes.read(in_.earlier_offset) + design_.log_weight / 2;
    const Vec free = splat<Vec>(design_.free), dof = splat<Vec>(design_.noise_dof);
    evidence = density_(rss_, free, dof) - design_.n * log(sigma) - log_det.value() / 2 +
               design_.log_volume + offset_;

    find_mean();
    Vec cancelled = size;
    for (Index i = 0; i < d_; i++) {
      const Vec shift = mean[i] - prior_[i];
      cancelled += design_.x_norms[i] * (prior_[i] * prior_[i] + shift * shift);
    }
    const Vec earlier = lanes.read(in_.earlier_magnitude);
    magnitude_ = earlier * earlier + cancelled * per_noise;
    accurate &= is_accurate(condition, extent, noise_ratio(rss_, free, dof));
    auto only_if = [](bool holds, Mask<Vec> mask) { return holds ? mask : Mask<Vec>{}; };
    status = worst(splat<Vec>(design_.status), only_if(design_.valid, usable),
                   only_if(proper, yes<Vec>()), only_if(design_.resolved, accurate));
  }

  // The fields that a mixture replaces.
  void write_fit(const OutputLanes& lanes, const FitsFields& out) const {
    for (Index i = 0; i < d_; i++) lanes.write(out.variances, variances_[i], i);
    lanes.write(out.rss, rss_);
    lanes.write(out.magnitude, sqrt(magnitude_));
    lanes.write(out.offset, offset_);
  }

  void write_rest(const OutputLanes& lanes, const FitsFields& out) const {
    for (Index i = 0; i < d_; i++) lanes.write(out.mean, mean[i], i);
    lanes.write(out.evidence, evidence * nan_unless<Vec>(status < kImproper));
    lanes.write(out.statuses, status);
  }

 private:
  Vec squares(const Vector<Vec>& x) const {
    return terms::sum_over(d_, [&](Index i) { return x[i] * x[i]; });
  }

  // to += sign A'x, where the lanes are the columns of x.
  void add_times(const terms::Dense& A, const Vector<Vec>& x, Vector<Vec>& to, double sign = 1) {
    auto columns = [](const Vector<Vec>& v) {
      return View<double>(reinterpret_cast<double*>(v.data()), kWidth);
    };
    add_product<double>(d_, kWidth, d_, A, columns(x), columns(to), sign);
  }

  // `accuracy.within_tolerances`, `storable` and `root_suffices`.
  Mask<Vec> is_accurate(Vec condition, Vec extent, Vec noise) const {
    const double big = limits_.largest;
    const Vec variance_error = design_.error * sqrt(condition), misfit = sqrt(rss_ / noise);
    const Vec residual_error = design_.error * sqrt(magnitude_ / noise);
    Mask<Vec> accurate = variance_error <= limits_.variance_error;
    accurate &= residual_error + variance_error * misfit <= limits_.mean_error;
    accurate &=
        residual_error * misfit <= limits_.evidence_error + limits_.evidence_share * abs(evidence);
    accurate &= (extent + squares(mean) < big * big) & (abs(evidence) < big);
    if (has_root_) accurate &= !(misfit > limits_.most_misfit);
    return accurate & (rss_ < big) & (noise * big > 1);
  }

  const OutputsFields& in_;
  const SharedDesign& design_;
  const Limits& limits_;
  const bool has_root_;
  const Index d_;
  Vector<Vec> prior_, work_, variances_;
  Vec rss_{}, magnitude_{}, offset_{};
  StudentDensity density_;
};

// For each member, `make(design)` gives a function of some lanes. `work` is that for one output.
void for_outputs(const Call& call, const OutputsFields& in, double work, auto make) {
  const Index k = in.rss.size;
  for (Index index = 0; index < call.members; index++) {
    const Members<double> member(index, index + 1);
    const SharedDesign design(in, member);
    for_ranges(call.threads, k, work, 4 * kWidth, [&] {
      return [&, task = make(design)](Index first, Index last) mutable {
        for (; first < last; first += kWidth) task(OutputLanes{member, first, k});
      };
    });
  }
}

}  // namespace jaxblr::INSTRUCTION_SET
