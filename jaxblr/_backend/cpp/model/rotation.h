// Rotate the rows of [A Z] until those of A are orthogonal: the left half of an SVD.
// `_model/rotation.py` defines it. A takes the first D columns, and Z follows from the next
// whole vector on, with zeros in between.
#pragma once

#include "model/results.h"

namespace jaxblr::INSTRUCTION_SET::single {

struct RotationConstants {
  const Call& call;
  double CONSTANT(max_jacobi_rows), CONSTANT(max_sweeps), CONSTANT(settled_cosine),
      CONSTANT(resolved_range);
};

// It works on whole vectors, so the products around the range must be zero.
template <class V>
[[gnu::always_inline]] inline V dot(const V* a, const V* b, Index first, Index last) {
  Vec total{};
  for_vectors<V>(first, last, [&](Index c) { total += load(a + c) * load(b + c); });
  if constexpr (kLanes<V> == 1)
    return sum(total);
  else
    return total;
}

template <class V>
void add_multiple(V factor, const V* row, Index first, Index last, V* to) {
  for_vectors<V>(first, last,
                 [&](Index c) { store(to + c, load(to + c) + factor * load(row + c)); });
}

// The rotation that takes (x, y) to (length, 0).
template <class V>
struct Givens {
  V length, cos, sin;

  Givens(V x, V y) : length(sqrt(x * x + y * y)) {
    const V inverse = 1 / length;
    cos = length > 0 ? x * inverse : splat<V>(1);
    sin = length > 0 ? y * inverse : V{};
  }

  void operator()(auto& a, auto& b) const {
    const auto old = a;
    a = cos * a + sin * b;
    b = cos * b - sin * old;
  }

  [[gnu::always_inline]] void operator()(V* a, V* b, Index first, Index last) const {
    for_vectors<V>(first, last, [&](Index c) {
      Vec x = load(a + c), y = load(b + c);
      (*this)(x, y);
      store(a + c, x);
      store(b + c, y);
    });
  }
};

class Jacobi {
 public:
  Jacobi(const RotationConstants& constants, Index rows, Index d) : constants_(constants), d_(d) {
    // A round-robin tournament. The rotations of one round are independent, and so overlap.
    const Index seats = rows + rows % 2 - 1;
    for (Index round = 0; round < seats; round++)
      for (Index i = 0; i <= seats / 2; i++)
        pairs_.emplace_back((round + i) % seats, i ? (round + seats - i) % seats : seats);
  }

  // Set the squared norm of each rotated row of A, with 0 for one that is rounding error for
  // columns of these original `norms`. Returns whether the rotations settled.
  template <class V>
  Mask<V> operator()(Matrix<V>& rows, Index count, const V* norms, double tolerance,
                     V* spectrum) const {
    const double settled = constants_.settled_cosine * constants_.settled_cosine;
    Mask<V> pending = yes<V>();
    for (Index sweep = 0;; sweep++) {
      stop_if_interrupted();
      for (Index i = 0; i < count; i++) {
        Mask<V> real{};
        for (Index j = 0; j < d_; j++) real |= abs(rows[i][j]) > tolerance * norms[j];
        if (any(!real)) scale_row(rows[i], 0, d_, real ? splat<V>(1) : V{});
        spectrum[i] = dot(rows[i], rows[i], 0, d_);
      }
      if (!any(pending) || sweep >= constants_.max_sweeps) return !pending;
      // A member that has finished stays as it is, so that it does not depend on its neighbours.
      const Mask<V> active = std::exchange(pending, Mask<V>{});
      for (auto [i, j] : pairs_) {
        if (i >= count || j >= count) continue;
        V *a = rows[i], *b = rows[j], &aa = spectrum[i], &bb = spectrum[j];
        const V ab = dot(a, b, 0, d_), gap = (aa - bb) / 2;
        const Mask<V> turns = active & (ab * ab > settled * settled * aa * bb);
        if (!any(turns)) continue;
        pending |= turns & (ab * ab > settled * aa * bb);
        const V x = abs(gap) + sqrt(gap * gap + ab * ab), y = gap < 0 ? -ab : ab;
        Givens<V>(turns ? x : V{}, turns ? y : V{})(a, b, 0, rows.columns);
        aa = dot(a, a, 0, d_);
        bb = dot(b, b, 0, d_);
      }
    }
  }

 private:
  RotationConstants constants_;
  Index d_;
  std::vector<std::pair<Index, Index>> pairs_;
};

}  // namespace jaxblr::INSTRUCTION_SET::single
