// Newton's step without the curvature: `_learning/secants.py`, which explains it.
#pragma once

#include <deque>
#include <numeric>

#include "runtime/matrix.h"

namespace jaxblr::INSTRUCTION_SET {

class Secants {
 public:
  using Point = std::vector<double>;

  // Take note of a point, and set the step from it. It returns about what that step gains.
  double plan(Point x, Point gradient, double* step) {
    if (!x_.empty()) add(x, gradient);
    x_ = std::move(x);
    Point total = gradient_ = std::move(gradient);
    for (Secant& secant : known_) {
      secant.share = dot(secant.move, total) / secant.product;
      add_multiple(-secant.share, secant.fall, total);
    }
    const double scale = known_.empty() ? 1 / larger(sqrt(dot(total, total)), 1.0)
                                        : known_[0].product / dot(known_[0].fall, known_[0].fall);
    for (double& entry : total) entry *= scale;
    for (auto secant = known_.rbegin(); secant != known_.rend(); secant++)
      add_multiple(secant->share - dot(secant->fall, total) / secant->product, secant->move, total);
    std::ranges::copy(total, step);
    return dot(gradient_, total) / 2;
  }

 private:
  static constexpr size_t kMemory = 32;  // `secants.MEMORY`

  struct Secant {
    Point move, fall;
    double product = 0, share = 0;
  };

  void add(const Point& x, const Point& gradient) {
    Secant secant{x, gradient_};
    add_multiple(-1, x_, secant.move);
    add_multiple(-1, gradient, secant.fall);
    secant.product = dot(secant.move, secant.fall);
    if (secant.product > 0) known_.push_front(std::move(secant));
    if (known_.size() > kMemory) known_.pop_back();
  }

  static double dot(const Point& a, const Point& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  static void add_multiple(double factor, const Point& a, Point& to) {
    for (size_t i = 0; i < a.size(); i++) to[i] += factor * a[i];
  }

  std::deque<Secant> known_;  // newest first
  Point x_, gradient_;
};

}  // namespace jaxblr::INSTRUCTION_SET
