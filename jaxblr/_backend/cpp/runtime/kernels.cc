// The kernels by name. This file is compiled once for each instruction set.
#include "model/conditioning.h"
#include "model/covariance.h"
#include "model/drift.h"
#include "model/posterior.h"
#include "model/predict.h"
#include "model/reduction.h"

namespace jaxblr::INSTRUCTION_SET {

// From the other .cc files.
void condition_pullback(const Call& call);
void predict_pullback(const Call& call);
void decompose(const Call& call);
void fit_spectral(const Call& call);
void fit_gaps(const Call& call);
void gap_variances(const Call& call);
void learn(const Call& call);
void report_learned(const Call& call);
void filter(const Call& call);
void scale_mixture(const Call& call);
void learn_spectral(const Call& call);
void relevance_mixture(const Call& call);
void learn_pooled(const Call& call);
void learn_noises(const Call& call);
void student_rounds(const Call& call);
void learn_blocks(const Call& call);
void block_mixture(const Call& call);
void span_basis(const Call& call);
void span_products(const Call& call);
void screen(const Call& call);

void run(std::string_view name, const Call& call) {
  constexpr std::pair<std::string_view, void (*)(const Call&)> kernels[] = {
      {"sample", sample},
      {"covariance", covariance},
      {"covariance_pullback", covariance_pullback},
      {"condition_pullback", condition_pullback},
      {"predict_pullback", predict_pullback},
      {"condition", condition},
      {"summarize", summarize},
      {"summarize_groups", summarize_groups},
      {"discount", discount},
      {"drift", drift},
      {"filter", filter},
      {"describe_mean", describe<Quantity::mean>},
      {"describe_scale", describe<Quantity::scale>},
      {"describe_std", describe<Quantity::std>},
      {"describe_cov", describe<Quantity::cov>},
      {"describe_sigma_y", describe<Quantity::sigma_y>},
      {"describe_dof", describe<Quantity::dof>},
      {"predict", predict},
      {"interval", interval},
      {"decompose", decompose},
      {"fit_spectral", fit_spectral},
      {"fit_gaps", fit_gaps},
      {"gap_variances", gap_variances},
      {"learn", learn},
      {"report_learned", report_learned},
      {"scale_mixture", scale_mixture},
      {"learn_spectral", learn_spectral},
      {"relevance_mixture", relevance_mixture},
      {"learn_pooled", learn_pooled},
      {"learn_noises", learn_noises},
      {"student_rounds", student_rounds},
      {"learn_blocks", learn_blocks},
      {"block_mixture", block_mixture},
      {"span_basis", span_basis},
      {"span_products", span_products},
      {"screen", screen},
  };
  for (auto [known, kernel] : kernels)
    if (known == name) return kernel(call);
  Call::mismatch();
}

}  // namespace jaxblr::INSTRUCTION_SET
