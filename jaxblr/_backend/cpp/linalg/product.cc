// The product of matrices that outgrow the caches, in the manner of Goto and van de Geijn. Each
// task copies pieces of A and B into the order in which the tiles read them.
#include "runtime/matrix.h"

namespace jaxblr::INSTRUCTION_SET {
namespace {

// A strip of A stays in the first cache, and a panel of B in the second.
constexpr Index kDepth = 256, kTileWidth = kTileVectors * kWidth;
constexpr Index kPanelColumns = 8 * kTileWidth, kPanelRows = 192;

class Panels {
 public:
  explicit Panels(const LargeProduct& product)
      : p_(product),
        memory_(sizeof(double) * kDepth * (kPanelColumns + kTileRows), false),
        panel_(memory_.as<double>()),
        strip_(panel_ + kDepth * kPanelColumns) {}

  // The part of C from this corner on.
  void operator()(Index top, Index left) {
    const Index bottom = std::min(p_.rows, top + kPanelRows);
    const Index right = std::min(end_of(bottom), left + kPanelColumns);
    const Index length = ceil_div(p_.depth, ceil_div(p_.depth, kDepth));
    for (Index first = 0; first < p_.depth && left < right; first += length) {
      stop_if_interrupted();
      const Index depth = std::min(length, p_.depth - first);
      pack_panel(first, depth, left, right);
      for (Index i = top; i < bottom; i += kTileRows) {
        const Index rows = std::min<Index>(kTileRows, bottom - i);
        const Index end = std::min(right, end_of(i + rows));
        if (end <= left) continue;
        pack_strip(first, depth, i, rows);
        Prefetch next = next_strip(first, i + rows);
        for (Index j = left; j < end; j += kTileWidth) {
          for (Index r = 0; r < rows; r++)
            for (Index c = 0; c < kTileWidth; c += 8) __builtin_prefetch(p_.C[i + r] + j + c, 1);
          add_product<double>(rows, std::min(kTileWidth, end - j), depth, {strip_, kTileRows},
                              {panel_ + (j - left) * depth, kTileWidth}, p_.C.from(i, j), p_.sign,
                              j == left ? &next : nullptr);
        }
      }
    }
  }

 private:
  // The last column that is wanted of the rows before this one.
  Index end_of(Index row) const { return p_.lower ? std::min(row, p_.columns) : p_.columns; }

  void pack_panel(Index first, Index depth, Index left, Index right) {
    for (Index k = 0; k < depth; k++) {
      const double* from = p_.B[first + k] + left;
      double* to = panel_ + k * kTileWidth;
      for (Index j = 0; j < right - left; j += kTileWidth, to += depth * kTileWidth)
        for (Index c = 0; c < kTileWidth && j + c < right - left; c += kWidth) {
          __builtin_prefetch(from + 4 * p_.B.stride + j + c);
          store(to + c, load(from + j + c));
        }
    }
  }

  void pack_strip(Index first, Index depth, Index i, Index rows) {
    if (p_.plain) return transpose<double>(rows, depth, p_.A.from(i, first), {strip_, kTileRows});
    for (Index k = 0; k < depth; k++) {
      if (rows == kTileRows)
        std::memcpy(strip_ + k * kTileRows, p_.A[first + k] + i, sizeof(double) * kTileRows);
      else
        std::copy_n(p_.A[first + k] + i, rows, strip_ + k * kTileRows);
    }
  }

  // The processor foresees the reads along the rows of a plain A, but not those across rows.
  Prefetch next_strip(Index first, Index i) const {
    if (p_.plain) return {};
    return {reinterpret_cast<uintptr_t>(p_.A[first] + i), Index(sizeof(double)) * p_.A.stride};
  }

  const LargeProduct& p_;
  Memory memory_;
  double *panel_, *strip_;
};

}  // namespace

void add_large(const LargeProduct& product) {
  const Index down = ceil_div(product.rows, kPanelRows);
  const Index across = ceil_div(product.columns, kPanelColumns);
  const double work = 1.0 * product.rows * product.columns * product.depth / (2 * kWidth);
  current.threads->run(down * across, work, [&] {
    return [across, panels = Panels(product)](Index task) mutable {
      panels(task / across * kPanelRows, task % across * kPanelColumns);
    };
  });
}

}  // namespace jaxblr::INSTRUCTION_SET
