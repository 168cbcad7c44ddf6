// The Student-t formulas of `student.py`.
#pragma once

#include <math.h>

#include "runtime/simd.h"

namespace jaxblr::INSTRUCTION_SET {

constexpr double kLogTwoPi = 1.8378770664093454836;

// Replace infinity by a number at which every formula has reached its Gaussian limit.
template <class V>
V finite_dof(V dof) {
  return smaller(splat<V>(1e40), dof);
}

// log(exp(f(0)) + ... + exp(f(n - 1))), where NaN counts as minus infinity.
double log_sum_exp(Index n, auto f) {
  double top = -kInf, total = 0;
  for (Index i = 0; i < n; i++) top = fmax(top, f(i));
  for (Index i = 0; i < n; i++) total += f(i) > -kInf ? exp(f(i) - top) : 0;
  return top + log(total);
}

inline double log_gamma(double x) {
#ifdef _WIN32
  return std::lgamma(x);
#else
  int sign;  // POSIX's lgamma writes this to a global variable, from every thread
  return lgamma_r(x, &sign);
#endif
}

// log(Γ(a + h) / (Γ(a) a^h)), by Stirling's series where the difference would cancel.
inline double log_gamma_ratio(double a, double h) {
  const double b = a + h;
  if (!(a > 1e3 && b > 1e3)) return log_gamma(b) - log_gamma(a) - h * log(a);
  return (b - 0.5) * log1p(h / a) - h + (1 / b - 1 / a) / 12 -
         (1 / (b * b * b) - 1 / (a * a * a)) / 360;
}

// `student.log_density`. It remembers its gamma functions, which a batch shares.
class StudentDensity {
 public:
  template <class V>
  V operator()(V squares, V n, V dof) {
    const V gaussian = -(n * kLogTwoPi + squares) / 2, nu = finite_dof(dof);
    if (!any(dof != kInf)) return gaussian;
    V constant{};
    for (int l = 0; l < kLanes<V>; l++) {
      if (lane(n, l) != n_ || lane(nu, l) != nu_) {
        n_ = lane(n, l);
        nu_ = lane(nu, l);
        constant_ = nu_ == 0 ? log_gamma(n_ / 2) : log_gamma_ratio(nu_ / 2, n_ / 2);
      }
      set_lane(constant, l, constant_);
    }
    V decay = log1p(squares / nu);
    if (any(nu == 0)) decay = nu == 0 ? log(squares / 2) : decay;
    return dof == kInf ? gaussian : constant - n / 2 * kLogTwoPi - (nu + n) / 2 * decay;
  }

 private:
  double n_ = kNaN, nu_ = kNaN, constant_ = kNaN;
};

template <class V>
V noise_ratio(V rss, V n, V dof) {
  return dof == kInf ? splat<V>(1) : (dof + rss) / (dof + n);
}

// Minus twice the log density, less a constant that depends only on n and dof.
template <class V>
V misfit(V squares, V n, V dof) {
  if (!any(dof != kInf)) return squares;
  const V decay = dof == 0 ? log(squares) : log1p(squares / dof);
  return dof == kInf ? squares : (dof + n) * decay;
}

// ψ(x) - log x, for x > 0.
inline double digamma_less_log(double x) {
  double shifted = x, total = 0;
  for (; shifted < 12; shifted++) total -= 1 / shifted;
  const double y = 1 / (shifted * shifted);
  const double series = y * (1 / 12. - y * (1 / 120. - y * (1 / 252. - y * (1 / 240. - y / 132))));
  return total + log(shifted / x) - 0.5 / shifted - series;
}

// The derivatives of the log density in n and in dof, where `ratio` is `noise_ratio`.
template <class V>
std::pair<V, V> density_slopes(V ratio, V n, V dof) {
  V by_n{}, by_dof{};
  for (int l = 0; l < kLanes<V>; l++) {
    const double nu = finite_dof(lane(dof, l)), total = (nu + lane(n, l)) / 2, r = lane(ratio, l);
    const double common = total > 0 && nu < 1e40 ? digamma_less_log(total) - log(r) : 0;
    set_lane(by_n, l, (common - kLogTwoPi) / 2);
    if (nu > 0 && nu < 1e40)
      set_lane(by_dof, l, (common - digamma_less_log(nu / 2) + 1 - 1 / r) / 2);
  }
  return {by_n, by_dof};
}

// Turn a scale matrix into a covariance, or with `root` a scale into an SD.
template <class V>
V inflate(V value, V dof, bool root) {
  const V ratio = 1 + 2 / (dof <= 2 ? splat<V>(1) : finite_dof(dof) - 2);
  return ((dof <= 2) & (abs(value) > 0)) ? value * kInf : value * (root ? sqrt(ratio) : ratio);
}

// `integrated.deflation`.
template <class V>
V deflation(V dof) {
  return dof > 2 ? 1 - 2 / finite_dof(dof) : splat<V>(1);
}

// The z with P(Z > z) = tail, for a tail of at most 1/2, by Newton's method from above.
inline double normal_quantile(double tail) {
  double z = sqrt(-2 * log(2 * tail));
  for (int i = 0; i < 8; i++) {
    const double beyond = std::erfc(z / std::numbers::sqrt2) / 2;
    z += log(beyond / tail) * beyond * exp((z * z + kLogTwoPi) / 2);
  }
  return abs(z);
}

// See `student.upper_quantile`.
inline double student_quantile(double tail, double dof) {
  auto log_cosh = [](double x) {
    const double near = smaller(20.0, x), half = std::sinh(near / 2);
    return log1p(2 * half * half) + (x - near);
  };
  dof = finite_dof(dof);
  const double root = sqrt(dof), log_peak = StudentDensity()(0.0, 1.0, dof) + log(root);
  double x = normal_quantile(tail) / root;
  for (int i = 0; i < 7; i++) {
    const double width = 1 / (dof * std::tanh(x) + root / sqrt(1 + 1 / dof)), here = log_cosh(x);
    double mills = 0;
    for (int j = -45; j < 23; j++) {
      const double node = exp(std::numbers::pi / 2 * std::sinh(j / 12.0));
      const double weight = std::numbers::pi / 24 * std::cosh(j / 12.0) * node;
      mills += width * weight * exp(dof * (here - log_cosh(x + width * node)));
    }
    const double step = mills * (log_peak - dof * here + log(mills / tail));
    x = abs(x + step);
    if (abs(step) < 1e-9 * x) break;
  }
  return root * std::sinh(x);
}

}  // namespace jaxblr::INSTRUCTION_SET
