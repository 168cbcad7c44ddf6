// The operation `spectral.fits`.
#include "model/spectral.h"

namespace jaxblr::INSTRUCTION_SET {

void fit_spectral(const Call& call) {
  const auto in = call.argument<OutputsFields>(0);
  const auto out = call.result<FitsFields>();
  const Limits limits{call};
  const double d = in.spectrum.size;
  for_outputs(call, in, 100 + d * (10 + d / 4), [&](const SharedDesign& design) {
    return [&, fit = SpectralFit(in, design, limits, call.constant("has_root"))](
               const OutputLanes& lanes) mutable {
      fit.rotate(lanes);
      fit.fit(lanes, lanes.read(in.multiples), lanes.read(in.sigma));
      fit.write_fit(lanes, out);
      fit.write_rest(lanes, out);
    };
  });
}

}  // namespace jaxblr::INSTRUCTION_SET
