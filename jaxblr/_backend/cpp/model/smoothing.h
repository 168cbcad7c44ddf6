// The filter run backwards: `_backward` in `_model/smoothing.py`, which explains it.
#pragma once

#include "linalg/triangular.h"
#include "runtime/members.h"

namespace jaxblr::INSTRUCTION_SET {

struct SmoothingArguments {
  struct Path {
    Field factors, means;
  } filtered, smoothed;
  struct Moves {
    Field root, shift, hidden;
  } moves;
  Field elapsed;
};

template <class V>
class Smoother {
 public:
  explicit Smoother(const SmoothingArguments& a)
      : a_(a),
        d_(a.filtered.means.shape[1]),
        k_(a.filtered.means.shape[2]),
        m_(a.moves.hidden ? 2 * d_ : d_),
        root_(d_, d_),
        shift_(d_, k_),
        moves_(d_, m_),
        R_(d_, d_),
        S_(d_, d_),
        mean_(d_, k_),
        apart_(d_, k_),
        draws_(m_, k_),
        rows_(m_ + d_, m_ + d_),
        ridge_(m_),
        given_next_(m_, d_),
        joint_(m_ + d_, 0),
        reflector_(m_ + d_),
        packed_(d_) {}

  void operator()(const Members<V>& members) {
    const Index last = a_.filtered.means.shape[0] - 1;
    members.read(a_.moves.root, 0, d_, d_, root_);
    members.read(a_.moves.shift, 0, d_, k_, shift_);
    if (a_.moves.hidden) members.read(a_.moves.hidden, 0, d_, d_, {moves_, 0, d_});
    for (Index j = 0; j < m_; j++)
      ridge_[j] = j < d_ ? splat<V>(1) : moves_[j - d_][j] == 0 ? splat<V>(1) : V{};
    read(members, last, S_, mean_);
    for (Index j = 0; j < d_; j++) S_[j][j] = S_[j][j] == 0 ? splat<V>(1) : S_[j][j];
    for (Index t = last; t >= 0; t--) {
      stop_if_interrupted();
      if (t < last) step_back(members, t);
      packed_.write(members, a_.smoothed.factors, t, S_);
      members.write(a_.smoothed.means, t * d_ * k_, d_, k_, mean_);
    }
  }

 private:
  void read(const Members<V>& members, Index t, Matrix<V>& R, Matrix<V>& mean) {
    R.clear();
    packed_.read(members, a_.filtered.factors, t, R);
    members.read(a_.filtered.means, t * d_ * k_, d_, k_, mean);
  }

  void step_back(const Members<V>& members, Index t) {
    const V time = members.read(a_.elapsed, t + 1), stretch = sqrt(time);
    if (!a_.moves.hidden && !any(time != 0)) return;
    read(members, t, R_, apart_);
    for (Index i = 0; i < d_; i++) {
      for (Index j = 0; j < d_; j++) moves_[i][j] = stretch * root_[i][j];
      for (Index c = 0; c < k_; c++) {
        mean_[i][c] -= time * shift_[i][c];
        apart_[i][c] = mean_[i][c] - apart_[i][c];
      }
    }
    const View<V> C = given_next_.top, K(given_next_.top, 0, m_);
    V* reciprocals = given_next_.reciprocals.data();
    given_next_.clear();
    for (Index j = 0; j < m_; j++) C[j][j] = ridge_[j];
    rows_.clear();
    put_rows(R_, -1, 0);
    reflector_.absorb(given_next_, rows_, d_, 0);
    invert_diagonal(given_next_.top, m_, reciprocals);
    draws_.clear();
    add_plain_product<V>(m_, k_, d_, K, apart_, draws_);
    solve<V>(C, reciprocals, m_, draws_, k_);
    add_plain_product<V>(d_, k_, m_, moves_, draws_, mean_);

    rows_.clear();
    for (Index j = 0; j < m_; j++) rows_[j][j] = ridge_[j];
    solve_transposed<V>(C, reciprocals, m_, rows_, m_);
    for (Index i = 0; i < m_; i++) std::copy_n(K[i], d_, rows_[i] + m_);
    put_rows(S_, 1, m_);
    joint_.clear();
    reflector_.absorb(joint_, rows_, m_ + d_, 0);
    S_.clear();
    for (Index i = 0; i < d_; i++) std::copy_n(joint_.top[m_ + i] + m_ + i, d_ - i, S_[i] + i);
  }

  // From `first` on, the rows of zeros become [sign F moves, F].
  void put_rows(const Matrix<V>& F, double sign, Index first) {
    add_plain_product<V>(d_, m_, d_, F, moves_, {rows_, first, 0}, sign);
    for (Index i = 0; i < d_; i++) std::copy_n(F[i], d_, rows_[first + i] + m_);
  }

  const SmoothingArguments& a_;
  const Index d_, k_, m_;  // m counts the unknowns of a step
  Matrix<V> root_, shift_, moves_, R_, S_, mean_, apart_, draws_, rows_;
  Vector<V> ridge_;
  Triangle<V> given_next_, joint_;
  Reflector<V> reflector_;
  Packed<V> packed_;
};

inline void smooth(const Call& call) {
  using Path = SmoothingArguments::Path;
  const SmoothingArguments a{call.argument<Path>(0), call.result<Path>(),
                             call.argument<SmoothingArguments::Moves>(1), call.argument<Field>(2)};
  const double n = a.filtered.means.shape[0], d = a.filtered.means.shape[1];
  for_members<Smoother>(call, a, 2 * d, n * (500 + 10 * d * d * (d + 10)));
}

}  // namespace jaxblr::INSTRUCTION_SET
