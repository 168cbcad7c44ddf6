// The operation of `_learning/scale_mixture.py`, which explains it. It takes one member at a time,
// with the nodes of the grid in the lanes of a vector.
#include "integrated.h"

namespace jaxblr::INSTRUCTION_SET {
namespace single {
namespace {

enum Unknown { kScale, kNoise, kBoth };

struct Arguments {
  struct Constants {
    ReductionConstants reduction;
    double nodes, depth, margin, max_zooms, summarized, learn_scale, learn_noise, marginal;
  } constants;
  IntegralFields fields;
  struct Axes {
    Field W, flat, unit;
  } saved;

  explicit Arguments(const Call& call)
      : constants(call.settings<Constants>()),
        fields(call, constants.summarized, 2),
        saved(call.argument<Axes>(4)) {
    if (long(constants.nodes) % kWidth) Call::mismatch();
  }
};

class Mixture : Integral {
 public:
  explicit Mixture(const Arguments& a)
      : Integral(a.fields, a.constants.reduction.limits),
        a_(a),
        nodes_(a.constants.nodes),
        rotated_(d_, 2 * w_),
        best_(k_, d_),
        apart_(nodes_, d_),
        grid_(5, nodes_),
        G_(d_),
        jacobi_(a.constants.reduction.rotation, by_jacobi() ? d_ : 0, d_) {
    if (!by_jacobi()) svd_.emplace(a.constants.reduction.rotation, rotated_, d_, false);
  }

  void operator()(const Members<double>& one) {
    read(one), find_axes(), pose();
    const double dof = a_.constants.learn_noise ? n_ : dof_ + n_;
    Unknown unknown = kScale;
    if (a_.constants.learn_noise) unknown = a_.constants.learn_scale ? kBoth : kNoise;
    if (unknown == kBoth && k_ > 1) {
      for (long c = 0; c < k_; c++)
        locate(kBoth, c, c + 1), mix(kBoth, c), sigma_[c] = sqrt(noise_[c]);
      unknown = kScale, dof_ = kInf;
    }
    typical_ = 0;
    for (long c = 0; c < k_; c++) typical_ += 2 * log(sigma_[c]) / k_;
    typical_ = exp(typical_);
    if (unknown == kScale) locate(kScale, 0, k_);
    for (long c = 0; c < k_; c++) {
      if (unknown != kScale) locate(unknown, c, c + 1);
      mix(unknown, c), write_output(one, c, dof);
    }
    write_rest(one, rotated_, dof);
    for (long j = 0; j < d_; j++) row_[j] = j >= free_;
    one.write(a_.saved.W, 0, d_, d_, square_), one.write(a_.saved.unit, unit_);
    one.write(a_.saved.flat, 0, d_, row_.data());
  }

 private:
  bool by_jacobi() const { return d_ <= a_.constants.reduction.rotation.max_jacobi_rows; }
  double tolerance() const { return limits_.rank_tolerance; }

  // `_axes`. It leaves W in the right half of `rotated_`, with the flat coordinates last.
  void find_axes() {
    separate(), unit_ = 0, free_ = 0;
    for (long j = 0; j < d_; j++) unit_ = larger(unit_, T_.flat(j) ? 0 : left_[j]);
    unit_ = or_one(unit_);
    for (long j = 0, last = d_; j < d_; j++) {
      double* to = rotated_[T_.flat(j) ? --last : free_++];
      std::copy_n(columns_[j], 2 * w_, to);
      scale_row(to, 0, 2 * w_, 1 / (T_.flat(j) ? or_one(left_[j]) : unit_));
      accurate_ &= T_.flat(j) || left_[j] == 0 ||
                   left_[j] > a_.constants.reduction.rotation.resolved_range * unit_;
    }
    std::fill_n(row_.data(), d_, 1.0);
    if (svd_)
      (*svd_)(rotated_, free_, row_.data(), 0, G_.data());
    else
      jacobi_(rotated_, free_, row_.data(), 0x1p-53, G_.data());
  }

  // `_pose`.
  void pose() {
    B_.clear(), best_.clear();
    add_plain_product<double>(d_, d_, d_, {rotated_, 0, w_}, A_, B_);
    double signal = 0;
    rank_ = 0, weakest_ = 1;
    for (long j = 0; j < d_; j++) {
      double rounding = 0;
      for (long i = 0; i < d_; i++) rounding += norms_[i] * abs(rotated_[j][w_ + i]);
      G_[j] = inner(B_[j], B_[j]);
      if (!(sqrt(G_[j]) > tolerance() * larger(rounding, 1.0))) G_[j] = 0;
      if (j < free_ && G_[j] > 0) rank_++, signal += G_[j], weakest_ = smaller(weakest_, G_[j]);
    }
    centre_ = log(larger(n_, 1.0) / or_one(signal));
    for (long c = 0; c < k_; c++) {
      // The residuals replace Z. The flat columns go first, since their part can be huge.
      for (int pass = 0; pass < 2; pass++)
        for (long j = d_ - 1; j >= 0; j--) {
          const double step = G_[j] > 0 ? inner(B_[j], Z_[c]) / G_[j] : 0;
          best_[c][j] += step, add_multiple(-step, B_[j], 0, d_, Z_[c]);
        }
      rss_[c] += inner(Z_[c], Z_[c]);
      const double least = tolerance() * tolerance(), floor = a_.constants.reduction.noise_floor;
      const bool exact = rss_[c] <= least * size_[c] && n_ > rank_;
      rss_[c] += (exact ? n_ * floor * floor : least) * or_one(size_[c]);
    }
  }

  struct Node {
    Vec height, ratio, noise;
  };

  // `_node`, without the weights. `ratio` is exp(x).
  Node node(Unknown unknown, long c, Vec x, Vec ratio) const {
    const double held = sigma_[c] * sigma_[c];
    if (unknown == kScale && k_ > 1) ratio *= typical_ / held;
    Vec rss = splat<Vec>(rss_[c]), product = splat<Vec>(1);
    LogSum<Vec> log_det;
    for (long j = 0; j < free_; j++) {
      const Vec growth = 1 + G_[j] * ratio;
      rss += G_[j] * best_[c][j] * best_[c][j] / growth, product *= growth;
      if (j % 2 || j + 1 == free_) log_det.add(std::exchange(product, splat<Vec>(1)));
    }
    const Vec base = -log_det.value() / 2;
    if (unknown == kBoth) return {base - n_ / 2 * log(rss), ratio, rss / n_};
    if (unknown == kNoise) {
      const Vec noise = unit_ * unit_ / ratio;
      return {base + (n_ * x - rss / noise) / 2, ratio, noise};
    }
    const double dof = finite_dof(dof_);
    const Vec squares = rss / held;
    const Vec decay = dof == 0 ? log(squares) : log1p(squares / dof);
    return {base - (dof + n_) / 2 * decay, ratio, held * (dof + squares) / (dof + n_)};
  }

  // Set the grid, and its weights for outputs that share their x.
  void locate(Unknown unknown, long first, long last) {
    double *x = grid_[0], *ratios = grid_[1], *heights = grid_[2];
    const double n = larger(n_, 1.0), prior = unknown != kNoise || n_ <= rank_;
    double low = centre_, high = centre_;
    auto mark = [&](double at) { low = smaller(low, at), high = larger(high, at); };
    mark(centre_ - log(n)), mark(-log(weakest_));
    for (long c = first; c < last; c++) {
      double length = 0, explained = 0;
      for (long j = 0; j < free_; j++)
        length += best_[c][j] * best_[c][j], explained += G_[j] * best_[c][j] * best_[c][j];
      if (unknown != kNoise)
        mark(log1p(length / (unknown == kBoth ? rss_[c] / n : typical_)));
      else
        mark(log(unit_ * unit_ * n / rss_[c])),
            mark(log(unit_ * unit_ * n / (rss_[c] + explained)));
    }
    low -= a_.constants.margin, high += a_.constants.margin;
    const double scale = exp(-centre_);
    for (long zooms = 0, last_grid = false;; zooms++) {
      const double step = (high - low) / (nodes_ - 1);
      for (long g = 0; g < nodes_; g++) x[g] = low + g * step;
      for (long g = 0; g < nodes_; g += kWidth) {
        const Vec at = load(x + g), ratio = exp(at);
        Vec height = prior * half_cauchy(at - centre_, ratio * scale);
        if (last_grid && !prior && n_ <= 2) height += at;
        for (long c = first; c < last; c++) height += node(unknown, c, at, ratio).height;
        store(ratios + g, ratio), store(heights + g, height);
      }
      if (last_grid && a_.constants.marginal) gain_ = gain(unknown, prior, step);
      if (last_grid) return softmax(heights, nodes_);
      const double top = *std::max_element(heights, heights + nodes_);
      double from = high, to = low;
      for (long g = 0; g < nodes_; g++)
        if (heights[g] > top - a_.constants.depth)
          from = smaller(from, x[g]), to = larger(to, x[g]);
      last_grid = !(to - from + 2 * step < (high - low) / 2) || zooms + 1 >= a_.constants.max_zooms;
      low = from - step, high = to + step;
    }
  }

  // `_gain`, for one output.
  double gain(Unknown unknown, double prior, double step) const {
    const Vec ratio = splat<Vec>(std::pow(unit_ / sigma_[0], 2));
    auto height = [&](long g) { return grid_[2][g] - (!prior && n_ <= 2) * grid_[0][g]; };
    const double given = node(unknown, 0, log(ratio), ratio).height[0];
    return log_sum_exp(nodes_, height) + log(step) - prior * log(M_PI) - given;
  }

  // The end of `_mixture`, for one output. It leaves the scale matrix in `factor_`.
  void mix(Unknown unknown, long c) {
    double *weights = grid_[2], *ratios = grid_[3], *noises = grid_[4];
    const double share = deflation(unknown == kScale ? dof_ + n_ : n_);
    Vec noise{};
    for (long g = 0; g < nodes_; g += kWidth) {
      const Node at = node(unknown, c, load(grid_[0] + g), load(grid_[1] + g));
      store(noises + g, load(weights + g) * at.noise * (unknown == kNoise ? share : 1));
      store(ratios + g, at.ratio), noise += load(noises + g);
    }
    noise_[c] = sum(noise), factor_.clear();
    for (long j = 0; j < d_; j++) {
      Vec mean{}, within{};
      for (long g = 0; g < nodes_; g += kWidth) {
        const Vec cov = 1 / (G_[j] + (j < free_ ? 1 / load(ratios + g) : Vec{}));
        const Vec own = cov * G_[j] * best_[c][j];
        mean += load(weights + g) * own, within += load(noises + g) * cov;
        for (int l = 0; l < kWidth; l++) apart_[g + l][j] = own[l];
      }
      means_[c][j] = sum(mean), factor_[j][j] = sum(within);
    }
    for (long g = 0; g < nodes_; g++)
      add_multiple(-1.0, means_[c], 0, d_, apart_[g]),
          scale_row(apart_[g], 0, d_, sqrt(share * weights[g]));
    add_product<double>(d_, d_, nodes_, apart_, apart_, factor_);
  }

  const Arguments& a_;
  const long nodes_;
  long free_ = 0, rank_ = 0;  // the number of weights that are not flat, and their rank
  double unit_ = 0, centre_ = 0, weakest_ = 0;
  double typical_ = 0;  // the geometric mean of the outputs' noise variances
  Matrix<double> rotated_, best_, apart_, grid_;
  Vector<double> G_;
  Jacobi jacobi_;
  std::optional<BidiagonalSvd> svd_;
};

}  // namespace
}  // namespace single

void scale_mixture(const Call& call) {
  const single::Arguments a(call);
  const double d = a.fields.data.d, work = a.fields.data.k * (8e3 + d * d * (10 * d + 100));
  single::for_each_member<single::Mixture>(call, a, work);
}

}  // namespace jaxblr::INSTRUCTION_SET
