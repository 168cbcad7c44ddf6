// The result of a search for one output's scales and noise: `_found` of `_learning/single.py`.
#pragma once

#include "learning/spectrum.h"

namespace jaxblr::INSTRUCTION_SET::single {

template <class V>
struct Found {
  const V *factors, *free;  // for each of the scales, and last for the noise
  Index scales;
  V converged, steps, repeats;
};

class FoundFields {
 public:
  explicit FoundFields(const Call& call)
      : result_(call.result<Result>()),
        saved_(call.saved<Saved>()),
        tiny_(call.constant("tiny")),
        huge_(call.constant("huge")) {}

  // Weight j has the factor numbered scale_of(j). The repeats must have been taken off `reduced.n`.
  template <class V>
  void write(const Members<V>& members, const Found<V>& found, Reduction<V>& reduced, V sigma,
             V dof, auto scale_of) const {
    const SettingsFields& out = result_.settings;
    const V share = found.repeats > 0 ? reduced.n / (reduced.n + found.repeats) : splat<V>(1);
    Basis<V>& T = reduced.T;
    Mask<V> good = (dof >= 0) & is_finite(sigma) & (sigma > 0);
    V largest{};
    for (Index j = 0; j < out.scale.size; j++) {
      good &= is_finite(reduced.mean[j][0]) & (T.scale[j] >= 0);
      const Mask<V> flat = T.flat(j);
      auto factor = [&](Index i) { return flat ? splat<V>(1) : found.factors[scale_of(i)]; };
      const V scale = T.scale[j] *= factor(j);
      good &= scale == scale;
      largest = scale == kInf ? largest : larger(scale, largest);
      for (Index i = 0; i < T.root.rows; i++) T.root[i][j] *= factor(i);
    }
    good &= (largest == 0) | ((largest > tiny_) & (largest < huge_));
    members.write(out.mean, 0, out.scale.size, 1, reduced.mean);
    members.write(out.scale, 0, out.scale.size, T.scale.data());
    members.write(out.root, 0, T.d, T.d, T.root);
    members.write(out.sigma,
                  sigma * found.factors[found.scales] * sqrt(share) * nan_unless<V>(good));
    members.write(out.noise_dof, dof);
    members.write(result_.converged, found.converged);
    members.write(result_.steps, found.steps);
    members.write(result_.block_scales, 0, found.scales, found.factors);
    members.write(result_.repeats, found.repeats);
    members.write(saved_.factors, 0, found.scales + 1, found.factors);
    members.write(saved_.free, 0, found.scales + 1, found.free);
    members.write(saved_.repeats, found.repeats);
    members.write(saved_.share, share);
  }

 private:
  struct Result {
    SettingsFields settings;
    Field converged, steps, block_scales, repeats;
  } result_;
  struct Saved {
    Field factors, free, repeats, share;
  } saved_;
  double tiny_, huge_;  // the range of the result's type
};

}  // namespace jaxblr::INSTRUCTION_SET::single
