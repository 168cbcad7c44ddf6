// The evidence as a function of variances. `_learning/components.py` defines it. A point x holds
// the variances v of the weights, and then the noise of each output.
#pragma once

#include "ascent.h"
#include "spectrum.h"
#include "student.h"

namespace jaxblr::INSTRUCTION_SET::single {

// `components.Terms`, which explains them.
struct Terms {
  double log_det = 0, squares = 0;
  Vector<double> traces, fits;
  Matrix<double> trace_pairs, fit_pairs;

  explicit Terms(long size)
      : traces(size), fits(size), trace_pairs(size, size), fit_pairs(size, size) {}
};

// A form is a function (v, noise, z, terms) that sets one output's terms within the rows of A.
class Evidence {
 public:
  explicit Evidence(const Problem& problem)
      : problem_(problem), terms_(problem.p + 1), fits_(problem.p), traces_(problem.p) {}

  // One output's log evidence, up to a constant: `components.values`.
  template <class V>
  V value(V log_det, V squares) {
    const V n = splat<V>(problem_.n);
    if (problem_.dof) return density_(squares, n, splat<V>(*problem_.dof)) - log_det / 2;
    return -(n * kLogTwoPi + squares + log_det) / 2;
  }

  void evaluate(auto&& form, const double* x, Local& local) {
    const long p = problem_.p;
    local.value = 0, local.gradient.clear(), local.curvature.clear(), local.information.clear();
    for (long c = 0; c < problem_.k; c++) {
      form(x, x[p + c], problem_.Z[c], terms_);
      add_spare(c, x[p + c]), add_output(c, x[p + c], local);
    }
  }

  // One step of MacKay's fixed-point iteration: `components.growth`. The form may omit the pairs.
  void grow(auto&& form, const double* x, double* grown) {
    const long p = problem_.p;
    const Terms& t = terms_;
    fits_.clear(), traces_.clear();
    for (long c = 0; c < problem_.k; c++) {
      form(x, x[p + c], problem_.Z[c], terms_);
      add_spare(c, x[p + c]);
      const double w = weight(t.squares);
      for (long i = 0; i < p; i++) fits_[i] += w * t.fits[i], traces_[i] += t.traces[i];
      grown[p + c] = x[p + c] * (w * t.fits[p] / t.traces[p]);
    }
    for (long i = 0; i < p; i++) grown[i] = x[i] * (fits_[i] / or_one(traces_[i]));
  }

 private:
  double weight(double squares) const {
    return problem_.dof ? 1 / noise_ratio(squares, problem_.n, *problem_.dof) : 1;
  }

  // Add the dimensions that hold only noise: `components.terms`.
  void add_spare(long output, double noise) {
    const long p = problem_.p;
    const double once = 1 / noise, m = problem_.spare(), q = problem_.rss[output] * once;
    terms_.log_det += m * log(noise), terms_.squares += q;
    terms_.traces[p] += m * once, terms_.fits[p] += q * once;
    terms_.trace_pairs[p][p] += m * once * once, terms_.fit_pairs[p][p] += q * once * once;
  }

  // One output's part of `components.evaluate`.
  void add_output(long output, double noise, Local& local) {
    const long p = problem_.p, own = p + output;
    const Terms& t = terms_;
    const double w = weight(t.squares);
    const double mixing = problem_.dof ? 0.5 / (finite_dof(*problem_.dof) + problem_.n) : 0;
    local.value += value(t.log_det, t.squares);
    for (long i = 0; i <= p; i++) {
      const long row = i < p ? i : own;
      const double fit = mixing * w * w * t.fits[i], trace = mixing * (1 - 1e-6) * t.traces[i];
      const double *trace_pairs = t.trace_pairs[i], *fit_pairs = t.fit_pairs[i];
      double *curvature = local.curvature[row], *information = local.information[row];
      auto add = [&](long j, long column) {
        curvature[column] += w * fit_pairs[j] - trace_pairs[j] / 2 - fit * t.fits[j];
        information[column] += trace_pairs[j] / 2 - trace * t.traces[j];
      };
      for (long j = 0; j < p; j++) add(j, j);
      add(p, own);
      local.gradient[row] += (w * t.fits[i] - t.traces[i]) / 2;
    }
    if (problem_.spare() < 0) local.information[own][own] -= problem_.spare() / (noise * noise);
  }

  const Problem& problem_;
  Terms terms_;
  Vector<double> fits_, traces_;
  StudentDensity density_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
