// Vectors of doubles. Most code is a template on a type V, which is either
//   double: one member of the batch, with the loops along a matrix's rows vectorised, or
//   Vec:    several members at once, one in each lane, with every formula written as for one.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "runtime/call.h"

namespace jaxblr::INSTRUCTION_SET {

#if defined(__AVX512F__)
constexpr int kWidth = 8;
#elif defined(__AVX2__)
constexpr int kWidth = 4;
#else
constexpr int kWidth = 2;
#endif

typedef double Vec __attribute__((vector_size(8 * kWidth)));
typedef float FloatVec __attribute__((vector_size(4 * kWidth)));
typedef uint64_t BitVec __attribute__((vector_size(8 * kWidth)));

#ifdef __clang__
#define JAXBLR_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define JAXBLR_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, BitVec{__VA_ARGS__})
#endif

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr uint64_t kTwoTo52 = 0x4330000000000000;  // its last bits count whole numbers
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// How many members a V holds, and how many entries of a row of V's one vector holds.
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(double);
template <class V>
constexpr int kPack = kWidth / kLanes<V>;

// The result of a comparison. Combine them with &, | and !, and choose with `mask ? a : b`.
template <class V>
using Mask = decltype(V{} < V{});

template <class V>
V splat(double x) {
  return x - V{};
}

inline double lane(double x, int) { return x; }
inline double lane(const Vec& x, int l) { return x[l]; }
inline void set_lane(double& x, int, double value) { x = value; }
inline void set_lane(Vec& x, int l, double value) { reinterpret_cast<double*>(&x)[l] = value; }

inline Vec lane_numbers() {
  return []<int... L>(std::integer_sequence<int, L...>) {
    return Vec{L...};
  }(std::make_integer_sequence<int, kWidth>{});
}

inline bool any(bool mask) { return mask; }
inline bool any(Mask<Vec> mask) {
#if defined(__AVX512F__)
  return _mm512_movepi64_mask(std::bit_cast<__m512i>(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_pd(std::bit_cast<__m256d>(mask));
#else
  return mask[0] | mask[1];
#endif
}

// Unlike memcpy, this type lets the compiler know that a store changes no pointer or length.
typedef double UnalignedVec __attribute__((vector_size(8 * kWidth), aligned(8)));
inline Vec load(const void* from) { return *static_cast<const UnalignedVec*>(from); }
inline void store(void* to, Vec x) { *static_cast<UnalignedVec*>(to) = x; }

// An entry of a row as it is, or if W is wider than V, a vector of entries.
template <class W, class V>
W load_as(const V* from) {
  if constexpr (std::is_same_v<W, V>)
    return *from;
  else
    return load(from);
}

inline Vec widen(const double* from) { return load(from); }
inline Vec widen(const float* from) {
  Vec x;
#pragma GCC unroll 8
  for (int l = 0; l < kWidth; l++) x[l] = from[l];
  return x;
}

inline Vec widen(const uint8_t* from) {
  std::conditional_t<kWidth == 8, uint64_t, std::conditional_t<kWidth == 4, uint32_t, uint16_t>>
      all;
  std::memcpy(&all, from, kWidth);
  BitVec shifts;
  for (int l = 0; l < kWidth; l++) shifts[l] = 8 * l;
  return std::bit_cast<Vec>(((all + BitVec{}) >> shifts & 255) | kTwoTo52) - 0x1p52;
}

// Transpose a square of numbers, in one stage of exchanges for each bit of the lane's index.
template <int Bit = 1>
[[gnu::always_inline]] inline void transpose(Vec (&v)[kWidth]) {
  if constexpr (Bit < kWidth) {
    [&]<int... L>(std::integer_sequence<int, L...>) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int i = 0; i < kWidth; i++) {
        if (i & Bit) continue;
        const Vec a = v[i], b = v[i + Bit];
        v[i] = JAXBLR_SHUFFLE(a, b, (L & Bit ? kWidth + L - Bit : L)...);
        v[i + Bit] = JAXBLR_SHUFFLE(a, b, (L & Bit ? kWidth + L : L + Bit)...);
      }
    }(std::make_integer_sequence<int, kWidth>{});
    transpose<2 * Bit>(v);
  }
}

inline double sum(Vec x) {
  double total = 0;
  for (int l = 0; l < kWidth; l++) total += x[l];
  return total;
}

using std::abs, std::exp, std::log, std::log1p, std::sqrt;

inline Vec sqrt(Vec x) {
#pragma GCC unroll 8
  for (int l = 0; l < kWidth; l++) x[l] = std::sqrt(x[l]);
  return x;
}
inline Vec abs(Vec x) { return std::bit_cast<Vec>(std::bit_cast<BitVec>(x) << 1 >> 1); }

// These two return b if either is NaN.
template <class V>
V larger(V a, V b) {
  return a > b ? a : b;
}
template <class V>
V smaller(V a, V b) {
  return a < b ? a : b;
}

template <class V>
Mask<V> is_finite(V x) {
  return abs(x) < kInf;
}

// Split a positive, finite x into a mantissa in [1, 2), and add its binary exponent to `exponent`.
template <class V>
V mantissa(V x, V& exponent) {
  using Bits = std::conditional_t<kLanes<V> == 1, uint64_t, BitVec>;
  constexpr uint64_t one = 0x3ff0000000000000;
  Bits bits = std::bit_cast<Bits>(x);
  exponent += std::bit_cast<V>(bits >> 52 | kTwoTo52) - (0x1p52 + 1023);
  return std::bit_cast<V>(bits << 12 >> 12 | one);
}

// The polynomial with the coefficients c(0), c(1), ... Its even and odd terms are summed apart,
// which halves the chain of products that wait for each other.
template <int kTerms>
[[gnu::always_inline]] inline Vec polynomial(Vec x, auto c) {
  Vec sums[2] = {};
#pragma GCC unroll 16
  for (int k = kTerms - 1; k >= 0; k--)
    sums[k % 2] = k >= kTerms - 2 ? splat<Vec>(c(k)) : sums[k % 2] * (x * x) + c(k);
  return sums[0] + x * sums[1];
}

// By the series of 2 atanh((m - 1) / (m + 1)) for a mantissa m near 1.
inline Vec log(Vec x) {
  Vec exponent{}, m = mantissa(x, exponent);
  auto high = m > std::numbers::sqrt2;
  m = high ? m / 2 : m;
  exponent = high ? exponent + 1 : exponent;
  Vec s = (m - 1) / (m + 1),
      series = polynomial<11>(s * s, [](int k) { return 2.0 / (2 * k + 1); });
  Vec special = x == 0 ? splat<Vec>(-kInf) : x > 0 ? x : splat<Vec>(kNaN);
  return ((x > 0) & (x < kInf)) ? exponent * std::numbers::ln2 + s * series : special;
}
inline Vec log1p(Vec x) {
  Vec y = 1 + x;
  return log(y) + (is_finite(y) ? (x - (y - 1)) / y : Vec{});
}

// As a power of 2 times the series of a small remainder. The argument is clamped to ±700.
inline Vec exp(Vec x) {
  x = smaller(splat<Vec>(700), larger(splat<Vec>(-700), x));
  const Vec shifted =
      x * std::numbers::log2e + (0x1.8p52 + 1023);  // it ends in the exponent's bits
  const Vec rest = x - (shifted - (0x1.8p52 + 1023)) * std::numbers::ln2;
  static constexpr double kFactorials[] = {1,    1,     2,      6,       24,       120,      720,
                                           5040, 40320, 362880, 3628800, 39916800, 479001600};
  const Vec series = polynomial<13>(rest, [](int k) { return 1 / kFactorials[k]; });
  return series * std::bit_cast<Vec>(std::bit_cast<BitVec>(shifted) << 52);
}

// The sum of the logarithms of positive numbers, for the price of one logarithm.
template <class V>
class LogSum {
 public:
  void add(V x) {
    product_ = mantissa(product_ * mantissa(x, exponent_), exponent_);
    nan_ += x * 0;
  }
  V value() const { return log(product_) + exponent_ * std::numbers::ln2 + nan_; }

 private:
  V product_ = splat<V>(1), exponent_{}, nan_{};
};

// Call f with `size`, or with Max if that is less, as a compile-time constant.
template <int Max, class F>
[[gnu::always_inline]] inline void with_size(Index size, F&& f) {
  if constexpr (Max > 1) {
    if (size < Max) return with_size<Max - 1>(size, f);
  }
  f(std::integral_constant<int, Max>{});
}

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace jaxblr::INSTRUCTION_SET
