// The evidence as a function of a variance for each weight. `_learning/components.py` defines it.
// A point x holds those variances, and then the noise.
#pragma once

#include <numeric>

#include "learning/ascent.h"
#include "learning/spectrum.h"
#include "model/student.h"

namespace jaxblr::INSTRUCTION_SET::single {

// One member's `spectrum.Reduced`, with only the `rank` rows in which A is not zero.
struct Reduced {
  Index d, rank = 0;
  Matrix<double> A;
  Vector<double> z, spectrum;
  std::vector<char> useful;  // whether a column of A is not zero
  double n = 0, rss = 0, floor = 0, dof = kInf;
  double explained = 0, least_squares = 0;

  Reduced(Index rows, Index d) : d(d), A(rows, d), z(rows), spectrum(rows), useful(d) {}

  double spare() const { return n - rank; }

  // Take the member in lane l.
  template <class V>
  void extract(const Reduction<V>& from, int l) {
    rank = 0;
    for (Index i = 0; i < from.count; i++) {
      if (!(lane(from.spectrum[i], l) > 0)) continue;
      for (Index j = 0; j < d; j++) A[rank][j] = lane(from.rows[i][j], l);
      z[rank] = lane(from.rows[i][from.z], l);
      spectrum[rank++] = lane(from.spectrum[i], l);
    }
    for (Index j = 0; j < d; j++) useful[j] = lane(count_if<V>(from.useful(j)), l);
    n = lane(from.n, l);
    rss = lane(from.rss, l);
    floor = lane(from.floor, l);
    explained = lane(from.explained(), l);
    least_squares = lane(from.least_squares(), l);
  }
};

// `components.Parts`, which explains them.
struct Parts {
  double log_det = 0, squares = 0;
  Vector<double> traces, fits;
  Matrix<double> trace_pairs, fit_pairs;

  explicit Parts(Index size)
      : traces(size), fits(size), trace_pairs(size, size), fit_pairs(size, size) {}
};

// A form is a function (v, noise, z, parts) that sets the parts within the rows of A.
class Evidence {
 public:
  explicit Evidence(const Reduced& reduced) : reduced_(reduced), d_(reduced.d), parts_(d_ + 1) {}

  // `components.evaluate`, but for a constant in the value.
  void evaluate(auto&& form, const double* x, Local& local) {
    const Parts& t = parts(form, x);
    const double w = weight(), mixing = 0.5 / (reduced_.dof + reduced_.n);
    local.value = -(t.log_det + misfit(t.squares, reduced_.n, reduced_.dof)) / 2;
    for (Index i = 0; i <= d_; i++) {
      const double fit = mixing * w * w * t.fits[i], trace = mixing * (1 - 1e-6) * t.traces[i];
      for_vectors<double>(0, d_ + 1, [&](Index c) {
        const Vec half = load(t.trace_pairs[i] + c) / 2;
        store(local.curvature[i] + c, w * load(t.fit_pairs[i] + c) - half - fit * load(&t.fits[c]));
        store(local.information[i] + c, half - trace * load(&t.traces[c]));
      });
      local.gradient[i] = (w * t.fits[i] - t.traces[i]) / 2;
    }
    if (reduced_.spare() < 0) local.information[d_][d_] -= reduced_.spare() / (x[d_] * x[d_]);
  }

  // One step of MacKay's fixed-point iteration: `components.growth`. The form may omit the pairs.
  void grow(auto&& form, const double* x, double* grown) {
    const Parts& t = parts(form, x);
    for (Index i = 0; i <= d_; i++) grown[i] = x[i] * (weight() * t.fits[i] / or_one(t.traces[i]));
  }

 private:
  double weight() const { return 1 / noise_ratio(parts_.squares, reduced_.n, reduced_.dof); }

  // `components.parts`.
  const Parts& parts(auto&& form, const double* x) {
    form(x, x[d_], reduced_.z.data(), parts_);
    const double once = 1 / x[d_], m = reduced_.spare(), q = reduced_.rss * once;
    parts_.log_det += m * log(x[d_]);
    parts_.squares += q;
    parts_.traces[d_] += m * once;
    parts_.fits[d_] += q * once;
    parts_.trace_pairs[d_][d_] += m * once * once;
    parts_.fit_pairs[d_][d_] += q * once * once;
    return parts_;
  }

  const Reduced& reduced_;
  const Index d_;
  Parts parts_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
