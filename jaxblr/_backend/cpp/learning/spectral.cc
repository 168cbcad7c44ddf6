// The operation on one output of `_learning/spectral.py`, which explains it.
#include "learning/one_scale.h"
#include "learning/scale_grid.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

struct SpectralArguments {
  const Call& call;
  GridConstants grid{call};
  double CONSTANT(rounding), CONSTANT(grid_step), CONSTANT(ridge), CONSTANT(max_steps),
      CONSTANT(tol), CONSTANT(least_spread);
  bool CONSTANT(student);
  struct Shared {
    Field spectrum, flat, columns, n, noise_dof;
  } shared = call.argument<Shared>(0);
  struct Output {
    Field products, rss, size, multiple, sigma;
  } output = call.argument<Output>(1);
  struct Top {
    Field multiple, sigma, repeats, converged, steps;
  };
  struct Mixture {
    Field gains, variances, spread, multiple, sigma, dof;
  };
  struct Result {
    Top top;
    Mixture mixture;
  } result = call.result<Result>();
  struct Held {
    Field factors, free, repeats, low, high, pivots;
  } held = call.saved<Held>();

  long d() const { return shared.spectrum.size; }
  long spreads() const { return result.mixture.spread.size / d(); }
};

template <class V>
class SpectralOutput {
 public:
  explicit SpectralOutput(const SpectralArguments& a)
      : a_(a),
        d_(a.d()),
        reduced_(std::make_unique<Spectrum<V>>(a.grid.reduction, d_, d_)),
        grid_(a.grid, *reduced_, d_),
        spread_(a.spreads(), d_),
        spectrum_(d_),
        inverses_(d_),
        flat_(d_),
        products_(d_),
        left_(d_),
        weights_(d_),
        row_(d_),
        column_(grid_.apart.rows) {
    reduced_->count = d_;
  }

  void operator()(const Members<V>& members) {
    Spectrum<V>& reduced = *reduced_;
    const auto& top = a_.result.top;
    const bool learn_scale = a_.grid.learn_scale, learn_noise = a_.grid.learn_noise;
    read_shared(members);
    read_output(members);
    const V repeats = learn_noise ? reduced.repeats(a_.rounding) : V{};
    reduced.n -= repeats;
    const V share = repeats > 0 ? reduced.n / n_ : splat<V>(1),
            sigma = members.read(a_.output.sigma);

    // `single.search_rows`.
    const OneScale<V> search(reduced, a_.student ? dof_ : splat<V>(kInf), a_.grid_step, learn_scale,
                             learn_noise);
    const V scale = x_unit_ / reduced.y_unit, noise = sigma / reduced.y_unit;
    const std::array<V, 2> given{scale * scale, noise * noise};
    const std::array<V, 2> lower{V{}, learn_noise ? reduced.floor : V{}};
    const auto best = search.climb(search.start(given), lower, a_.ridge, a_.max_steps, a_.tol);
    const Mask<V> informed = reduced.n > 0;
    V factors[2], free[2];
    for (int i = 0; i < 2; i++) {
      const Mask<V> moved = (i ? learn_noise : learn_scale) ? informed : Mask<V>{};
      factors[i] = moved ? sqrt(best.x[i] / given[i]) : splat<V>(1);
      free[i] = count_if<V>(moved & (best.x[i] > lower[i]));
    }
    members.write(top.multiple, multiple_ * factors[0]);
    members.write(top.sigma, sigma * factors[1] * sqrt(share));
    members.write(top.repeats, repeats);
    members.write(top.converged, count_if<V>(best.converged | !informed));
    members.write(top.steps, informed ? best.steps : V{});
    members.write(a_.held.factors, 0, 2, factors);
    members.write(a_.held.free, 0, 2, free);
    members.write(a_.held.repeats, repeats);
    if (!a_.result.mixture.gains) return;

    grid_(noise, dof_, scale);
    members.write(a_.held.low, grid_.low());
    members.write(a_.held.high, grid_.high());
    write_mixture(members, share);
  }

 private:
  // Under one `vmap`, which is the usual case, this is read once.
  void read_shared(const Members<V>& members) {
    const auto& [spectrum, flat, columns, n, noise_dof] = a_.shared;
    const bool same =
        spectrum.shared() && flat.shared() && columns.shared() && n.shared() && noise_dof.shared();
    if (std::exchange(ready_, same)) return;
    members.read(spectrum, 0, d_, spectrum_.data());
    members.read(flat, 0, d_, flat_.data());
    members.read(columns, 0, d_, row_.data());
    n_ = members.read(n);
    dof_ = noise_dof ? members.read(noise_dof) : splat<V>(kInf);
    longest_ = reduced_->columns = V{};
    for (long j = 0; j < d_; j++) {
      longest_ = larger(longest_, row_[j]);
      reduced_->columns += count_if<V>(row_[j] != 0);
      inverses_[j] = spectrum_[j] > 0 ? 1 / spectrum_[j] : V{};
    }
  }

  // `_reduced`.
  void read_output(const Members<V>& members) {
    Spectrum<V>& reduced = *reduced_;
    members.read(a_.output.products, 0, d_, products_.data());
    multiple_ = members.read(a_.output.multiple);
    x_unit_ = or_one(longest_ * multiple_);
    const V size = or_one(members.read(a_.output.size)), per_size = 1 / size;
    const V per_length = multiple_ > 0 ? 1 / or_one(longest_ * longest_) : V{};
    for (long i = 0; i < d_; i++) {
      reduced.spectrum[i] = spectrum_[i] * per_length;
      reduced.squares[i] = products_[i] * products_[i] * inverses_[i] * per_size;
    }
    reduced.y_unit = sqrt(size);
    reduced.rss = members.read(a_.output.rss) * per_size;
    reduced.n = n_;
    reduced.tally();
  }

  // `_mixed`.
  void write_mixture(const Members<V>& members, V share) {
    const auto& out = a_.result.mixture;
    const V y_unit = reduced_->y_unit, unit = multiple_ / x_unit_, per_y = unit / y_unit;
    const V variance = grid_.noise * share * grid_.central, per_sd = 1 / sqrt(variance);
    for (long i = 0; i < d_; i++) {
      products_[i] = flat_[i] != 0 ? V{} : products_[i] * per_y;
      weights_[i] = products_[i] * products_[i] / grid_.within[i];
    }
    find_few_rows(members);
    for (long q = 0; q < spread_.rows; q++)
      for (long i = 0; i < d_; i++) spread_[q][i] *= products_[i] * per_sd;
    members.write(out.spread, 0, spread_.rows, d_, spread_);
    for (long i = 0; i < d_; i++)
      row_[i] = flat_[i] != 0 ? splat<V>(1) : grid_.gain[i] * unit * unit;
    members.write(out.gains, 0, d_, row_.data());
    for (long i = 0; i < d_; i++)
      row_[i] = flat_[i] != 0 ? grid_.noise * y_unit * y_unit : grid_.within[i] * per_sd * per_sd;
    members.write(out.variances, 0, d_, row_.data());
    members.write(out.multiple, sqrt(variance) * y_unit * unit);
    members.write(out.sigma, sqrt(grid_.noise * share) * y_unit);
    members.write(out.dof, grid_.dof);
  }

  // `_few_rows`.
  void find_few_rows(const Members<V>& members) {
    const Matrix<V>& rows = grid_.apart;
    const long nodes = grid_.nodes();
    left_.clear();
    spread_.clear();
    add_squares<V>(nodes, 0, d_, rows, left_.data());
    for (long q = 0; q < spread_.rows; q++) {
      V pivot = splat<V>(-1), most = splat<V>(a_.least_spread);
      for (long i = 0; i < d_; i++) {
        const V here = left_[i] * weights_[i];
        pivot = here > most ? splat<V>(i) : pivot;
        most = larger(here, most);
      }
      members.write(a_.held.pivots, pivot, q);
      if (!any(pivot >= 0)) continue;
      for (long g = 0; g < nodes; g++) column_[g] = picked(rows[g], pivot);
      add_product<V>(1, d_, nodes, {column_.data(), 1}, rows, {spread_, q});
      for (long p = 0; p < q; p++)
        add_multiple(-picked(spread_[p], pivot), spread_[p], 0, d_, spread_[q]);
      const V factor = 1 / sqrt(picked(left_.data(), pivot));
      for (long i = 0; i < d_; i++) {
        const V entry = spread_[q][i] = pivot >= 0 ? spread_[q][i] * factor : V{};
        left_[i] -= entry * entry;
      }
    }
  }

  // Each lane's own entry of a row, or its first if the index is -1.
  static V picked(const V* row, V index) {
    V entry{};
#pragma GCC unroll 8
    for (int l = 0; l < kLanes<V>; l++)
      set_lane(entry, l, lane(row[std::max(long(lane(index, l)), 0L)], l));
    return entry;
  }

  const SpectralArguments& a_;
  const long d_;
  std::unique_ptr<Spectrum<V>> reduced_;  // `grid_` refers to it, so it must not move
  ScaleGrid<V> grid_;
  Matrix<V> spread_;
  Vector<V> spectrum_, inverses_, flat_, products_, left_, weights_, row_, column_;
  V n_{}, dof_{}, longest_{}, multiple_{}, x_unit_{};
  bool ready_ = false;
};

}  // namespace
}  // namespace single

void learn_spectral(const Call& call) {
  const single::SpectralArguments a{call};
  // An output has vectors and no matrices, so the lanes suit any number of features.
  for_members<single::SpectralOutput>(call, a, 1, 1e3 + 200.0 * a.d());
}

}  // namespace jaxblr::INSTRUCTION_SET
