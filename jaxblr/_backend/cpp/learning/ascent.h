// Climb to a maximum above lower bounds by Newton's method. `_learning/ascent.py` defines it.
#pragma once

#include <optional>

#include "learning/secants.h"

namespace jaxblr::INSTRUCTION_SET {

// The objective around a point. Both matrices are symmetric, and both triangles are filled.
// They are empty if the objective gives only its gradient.
struct Local {
  double value = 0;
  Vector<double> gradient;
  Matrix<double> curvature;    // minus the Hessian
  Matrix<double> information;  // a positive semi-definite stand-in, better far from the maximum

  Local(Index size, bool curved)
      : gradient(size), curvature(curved ? size : 0, size), information(curvature.rows, size) {}
};

struct Summit {
  double value = -kInf;
  bool converged = false;
  Index steps = -1;

  // Whether this summit is higher. Within 1e-6, one that converged wins.
  bool beats(const Summit& other) const {
    const double margin = converged && !other.converged ? -1e-6 : 1e-6;
    return value > other.value + margin || other.value != other.value;
  }
};

class Ascent {
 public:
  // An objective that is not `curved` must have no bounds.
  explicit Ascent(Index size, bool curved = true)
      : size_(size),
        local_(size, curved),
        factor_(local_.curvature.rows, size),
        pulls_(factor_.rows, size),
        lower_(size),
        x_(size),
        trial_(size),
        step_(size),
        next_step_(size),
        unit_(size),
        gradient_(size),
        room_(size),
        position_(size),
        target_(size),
        reciprocals_(size),
        pivots_(size),
        movable_(size),
        free_(size) {}

  // Climb from x, and leave the summit in it. `evaluate(const double* x, Local&)` sets every entry
  // of the Local. `lower`, `movable` and `x` may be anything that takes an index.
  Summit maximise(auto&& evaluate, const auto& lower, const auto& movable, auto&& x,
                  Index max_steps, double tol, double rounding = 0) {
    for (Index i = 0; i < size_; i++) {
      lower_[i] = lower[i];
      movable_[i] = bool(movable[i]);
      x_[i] = x[i];
      step_[i] = 0;
    }
    secants_.reset();
    Summit best;
    double gain = 0, length = 1;
    do {
      stop_if_interrupted();
      move(length, trial_);
      evaluate(static_cast<const double*>(trial_.data()), local_);
      best.steps++;
      // Near the top the gradient is still accurate, while changes of the value are noise.
      const double noise = rounding + 1e-13 * abs(local_.value) + (gain < 1e-5 ? 1e-6 : 0);
      const double rise = local_.value - best.value;
      const double next_gain = rise >= 0.1 * length * gain - noise ? plan_step() : kNaN;
      if (is_finite(next_gain)) {
        const bool straight =
            best.steps > 0 && rise > 1.6 * length * gain + noise && next_gain > gain / 2;
        best.value = local_.value;
        best.converged = next_gain <= tol;
        gain = next_gain;
        length = straight ? 2 * length : 1;
        std::swap(x_, trial_);
        std::swap(step_, next_step_);
      } else {
        length /= 3;
      }
    } while (is_finite(best.value) && length > 1e-12 && !best.converged && best.steps < max_steps);
    // Take the last Newton step too. It doubles the correct digits of x, and lands on bounds.
    move(best.converged, x_);
    for (Index i = 0; i < size_; i++) x[i] = x_[i];
    return best;
  }

 private:
  static constexpr double kRidge = 1e-9;  // `ascent.RIDGE`

  void move(double length, Vector<double>& to) const {
    for (Index i = 0; i < size_; i++) to[i] = larger(lower_[i], x_[i] + length * step_[i]);
  }

  // `ascent._step` from the trial point, in the free variables alone. It returns the gain.
  double plan_step() {
    if (!factor_.rows) {
      auto point = [&](const double* first) { return Secants::Point(first, first + size_); };
      if (!secants_) secants_.emplace();
      return secants_->plan(point(trial_.data()), point(local_.gradient.data()), next_step_.data());
    }
    bool near = true;
    count_ = 0;
    for (Index i = 0; i < size_; i++) {
      const double size = local_.information[i][i], slope = local_.gradient[i];
      next_step_[i] = 0;
      if (!movable_[i] || size == 0 || (trial_[i] <= lower_[i] && slope <= 0)) continue;
      const Index j = count_++;
      const double root = sqrt(abs(size));
      free_[j] = i;
      unit_[j] = 1 / root;
      room_[j] = (lower_[i] - trial_[i]) * root;
      target_[j] = gradient_[j] = unit_[j] * slope;
      near &= abs(gradient_[j]) < 0.5;
    }
    if (!(near && factorize(local_.curvature))) factorize(local_.information);
    solve(target_.data());
    keep_within_bounds();
    double gain = 0;
    for (Index j = 0; j < count_; j++) {
      const Index i = free_[j];
      next_step_[i] = target_[j] <= room_[j] ? lower_[i] - trial_[i] : unit_[j] * target_[j];
      gain += gradient_[j] * target_[j] / 2;
    }
    return gain;
  }

  // Write the scaled M as U' diag(reciprocals) U, and say whether it is positive definite.
  bool factorize(const Matrix<double>& M) {
    Matrix<double>& U = factor_;
    bool definite = true;
    for (Index i = 0; i < count_; i++) {
      double* row = U[i];
      for (Index j = i; j < count_; j++) row[j] = unit_[i] * M[free_[i]][free_[j]] * unit_[j];
      row[i] += kRidge;
      for (Index k = 0; k < i; k++) subtract(U[k][i] * reciprocals_[k], U[k], i, row);
      reciprocals_[i] = 1 / row[i];
      definite &= row[i] > 0;
    }
    return definite;
  }

  void solve(double* b) const {
    for (Index i = 0; i < count_; i++) subtract(b[i] * reciprocals_[i], factor_[i], i + 1, b);
    for (Index i = count_ - 1; i >= 0; i--) {
      double rest = b[i];
      for (Index j = count_ - 1; j > i; j--) rest -= factor_[i][j] * b[j];
      b[i] = rest * reciprocals_[i];
    }
  }

  // to -= factor * row, from an entry on.
  void subtract(double factor, const double* row, Index first, double* to) const {
    for (; first + kWidth <= count_; first += kWidth)
      store(to + first, load(to + first) - factor * load(row + first));
    for (; first < count_; first++) to[first] -= factor * row[first];
  }

  // `ascent._within`. It forms only the columns of the inverse curvature whose bounds are met.
  void keep_within_bounds() {
    for (Index j = 0; j < count_; j++) position_[j] = 0;
    for (Index held = 0; held < count_; held++) {
      Index hit = -1;
      double share = kInf;
      for (Index j = 0; j < count_; j++) {
        if (!(target_[j] < room_[j])) continue;
        const double reach = (room_[j] - position_[j]) / (target_[j] - position_[j]);
        if (hit < 0 || reach < share) {
          hit = j;
          share = reach;
        }
      }
      if (hit < 0) return;
      double* pull = pulls_[held];
      for (Index j = 0; j < count_; j++) pull[j] = j == hit;
      solve(pull);
      for (Index k = 0; k < held; k++) subtract(pulls_[k][hit] * pivots_[k], pulls_[k], 0, pull);
      const double shortfall = room_[hit] - target_[hit], reciprocal = 1 / pull[hit];
      pivots_[held] = pull[hit];
      for (Index j = 0; j < count_; j++) {
        // A variable that is already held has `at` infinite, and stays on its bound.
        pull[j] = position_[j] == kInf ? 0 : pull[j] * reciprocal;
        if (position_[j] != kInf) position_[j] += smaller(share, 1.0) * (target_[j] - position_[j]);
        target_[j] += pull[j] * shortfall;
      }
      target_[hit] = room_[hit];
      position_[hit] = kInf;
    }
  }

  Index size_, count_ = 0;  // of all variables, and of the free ones
  Local local_;
  std::optional<Secants> secants_;
  Matrix<double> factor_, pulls_;
  Vector<double> lower_, x_, trial_, step_, next_step_;
  Vector<double> unit_, gradient_, room_, position_, target_, reciprocals_,
      pivots_;  // of the free ones
  std::vector<char> movable_;
  std::vector<Index> free_;
};

}  // namespace jaxblr::INSTRUCTION_SET
