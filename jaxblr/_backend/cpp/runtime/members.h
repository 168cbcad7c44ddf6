// Move numbers between the stored arrays of some members of the batch and the lanes of V.
#pragma once

#include <optional>
#include <utility>

#include "runtime/matrix.h"

namespace jaxblr::INSTRUCTION_SET {

struct Half {
  uint16_t bits;
  operator double() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent == 31 ? (fraction ? kNaN : kInf)
                        : exponent     ? (1024 + fraction) * 0x1p-25 * (1 << exponent)
                                       : fraction * 0x1p-24;
    return bits >> 15 ? -size : size;
  }
};

struct BrainFloat {
  uint16_t bits;
  operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Call `as` with a value of the type of the field's entries.
[[gnu::always_inline]] inline void with_entry_type(const Field& field, auto as) {
  switch (field.type) {
    case Type::f32:
      return as(float{});
    case Type::f64:
      return as(double{});
    case Type::f16:
      return as(Half{});
    case Type::bf16:
      return as(BrainFloat{});
    case Type::i8:
      return as(int8_t{});
    case Type::i16:
      return as(int16_t{});
    case Type::i32:
      return as(int32_t{});
    case Type::i64:
      return as(int64_t{});
    case Type::u8:
      return as(uint8_t{});
    case Type::u16:
      return as(uint16_t{});
    case Type::u32:
      return as(uint32_t{});
    case Type::u64:
      return as(uint64_t{});
  }
}

// to[i * step] = the entry at from + i, for a field of any type.
[[gnu::noinline]] inline void convert(const Field& field, Index from, Index count, double* to,
                                      Index step = 1) {
  auto as = [&]<class T>(T) {
    const T* high = static_cast<const T*>(field.high) + from;
    for (Index i = 0; i < count; i++) to[i * step] = high[i];
  };
  if (field.low) {
    const float *high = static_cast<const float*>(field.high) + from, *low = field.low + from;
    for (Index i = 0; i < count; i++) to[i * step] = double{high[i]} + low[i];
    return;
  }
  with_entry_type(field, as);
}

// The most entries of a member that are fetched while the members before it are worked on.
constexpr Index kMostFetched = 4096;

// The members in the lanes of V. Lanes beyond `count` repeat the first.
template <class V>
struct Members {
  static constexpr int kCount = kLanes<V>;
  Index index[kCount] = {};
  int count = 0;

  Members() = default;
  Members(Index first, Index last) {
    for (Index member = first; member < last && !full(); member++) add(member);
  }

  bool full() const { return count == kCount; }
  void add(Index member) {
    if (!count) std::fill_n(index, kCount, member);
    index[count++] = member;
  }

  // The rows × columns matrix that a field holds from its entry `from` on. An absent field is 0.
  void read(const Field& field, Index from, Index rows, Index columns, View<V> to) const {
    read(field, from, rows, columns, to.data, to.stride);
  }

  // A View would be passed through memory, which costs more than reading a few numbers does.
  [[gnu::noinline]] void read(const Field& field, Index from, Index rows, Index columns, V* corner,
                              Index stride, Prefetch* fetch = nullptr) const {
    const View<V> to(corner, stride);
    if constexpr (kCount > 1) {
      if (!field.shared()) {
        if (field.type == Type::f32)
          return gather<float>(field, from, rows * columns, {to, columns}, fetch);
        if (field.type == Type::f64)
          return gather<double>(field, from, rows * columns, {to, columns}, fetch);
        if (field.type == Type::u8)
          return gather<uint8_t>(field, from, rows * columns, {to, columns}, fetch);
      }
    }
    const Index step = columns == 1 ? to.stride : 1;
    if (columns == 1 || columns == to.stride) {
      columns *= rows;
      rows = 1;
    }
    for (Index i = 0; i < rows; i++) {
      double* first = reinterpret_cast<double*>(to[i]);
      for (int l = 0; l < (field.shared() ? 1 : kCount) && field; l++)
        convert(field, field.start(index[l]) + from + i * columns, columns, first + l,
                step * kCount);
      if (!field || (kCount > 1 && field.shared()))
        for (Index j = 0; j < columns; j++)
          to[i][j * step] = splat<V>(field ? first[j * step * kCount] : 0);
    }
  }

  void read(const Field& field, Index from, Index n, V* to) const {
    read(field, from, n, 1, {to, 1});
  }

  V read(const Field& field, Index entry = 0) const {
    if ((kCount == 1 || field.shared()) && field.high && field.type == Type::f64)
      return splat<V>(static_cast<const double*>(field.high)[field.start(index[0]) + entry]);
    V x;
    read(field, entry, 1, &x);
    return x;
  }

  // Some columns of a stored matrix, whose rows lie `pitch` entries apart.
  void read_columns(const Field& field, Index from, Index pitch, Index rows, Index columns,
                    View<V> to) const {
    if constexpr (kCount == 1) {
      if (field && columns >= 2 * kWidth) {
        if (field.type == Type::f32)
          return widen_rows<float>(field, from, pitch, rows, columns, to);
        if (field.type == Type::f64)
          return widen_rows<double>(field, from, pitch, rows, columns, to);
      }
    }
    if (pitch == columns) return read(field, from, rows, columns, to);
    for (Index i = 0; i < rows; i++) read(field, from + i * pitch, columns, to[i]);
  }

  // A field of `size` entries, or a scalar that stands for all of them.
  void read_broadcast(const Field& field, Index size, V* to) const {
    read(field, 0, field.size == size ? size : 1, to);
    if (field.size != size) std::fill_n(to + 1, size - 1, to[0]);
  }

  // Store a matrix from a field's entry `from` on, rounded to the field's type.
  void write(const Field& field, Index from, Index rows, Index columns, View<V> values) const {
    if (field) write(field, from, rows, columns, values.data, values.stride);
  }

  [[gnu::noinline]] void write(const Field& field, Index from, Index rows, Index columns, V* corner,
                               Index stride) const {
    const View<V> values(corner, stride);
    auto as = [&]<class T>(T* data, auto round) __attribute__((always_inline)) {
      if constexpr (kCount > 1) {
        scatter(data + from, field.size, rows * columns, {values, columns}, round);
      } else {
        T* to = data + index[0] * field.size + from;
        if (columns == 1 && values.stride == 1) std::swap(rows, columns);
        for (Index i = 0; i < rows; i++, to += columns) {
          Index j = 0;
          for (; j + kWidth <= columns; j += kWidth) narrow(to + j, round(load(values[i] + j)));
          for (; j < columns; j++) to[j] = T(round(values[i][j]));
        }
      }
    };
    for_parts(field, as);
  }

  // With a step of 0, every entry gets the first value.
  void write(const Field& field, Index from, Index n, const V* values, Index step = 1) const {
    if (n == 1) return write(field, values[0], from);
    write(field, from, n, 1, {const_cast<V*>(values), step});
  }

  void write(const Field& field, V value, Index entry = 0) const {
    if (!field) return;
    if (kCount == 1 && field.type == Type::f64)
      static_cast<double*>(field.high)[index[0] * field.size + entry] = lane(value, 0);
    else if (field.size == 1 && consecutive())
      write_together(field, value);
    else
      write(field, entry, 1, 1, &value, 1);
  }

  void write_columns(const Field& field, Index from, Index pitch, Index rows, Index columns,
                     View<V> values) const {
    if (pitch == columns) return write(field, from, rows, columns, values);
    for (Index i = 0; i < rows; i++) write(field, from + i * pitch, columns, values[i]);
  }

  // Store n values as entries of a field that lie `spacing` apart.
  void write_column(const Field& field, Index from, Index spacing, Index n, const V* values,
                    Index step = 1) const {
    if (spacing == 1) return write(field, from, n, values, step);
    for (Index i = 0; i < n; i++) write(field, values[i * step], from + i * spacing);
  }

  // The nearest float32.
  static double rounded(double x) {
    // The mask keeps the compiler from cancelling the two conversions, as GCC 12 does in vectors.
    return std::bit_cast<double>(std::bit_cast<uint64_t>(double{float(x)}) >> 29 << 29);
  }
  static Vec rounded(Vec x) {
    const Vec wide = __builtin_convertvector(__builtin_convertvector(x, FloatVec), Vec);
    return std::bit_cast<Vec>(std::bit_cast<BitVec>(wide) >> 29 << 29);
  }

 private:
  bool consecutive() const { return full() && index[kCount - 1] - index[0] == kCount - 1; }

  // Call as(array, f) for each array of a result, which must get f of the values.
  [[gnu::always_inline]] static void for_parts(const Field& field, auto as) {
    auto same = [](auto x) { return x; };
    if (field.type == Type::f64) return as(static_cast<double*>(field.high), same);
    if (field.type == Type::i32) return as(static_cast<int32_t*>(field.high), same);
    if (field.type == Type::u8) return as(static_cast<uint8_t*>(field.high), same);
    as(static_cast<float*>(field.high), same);
    if (field.low) as(field.low, [](auto x) { return x - rounded(x); });
  }

  // A field with one entry, of consecutive members.
  [[gnu::noinline]] void write_together(const Field& field, V value) const {
    for_parts(field, [&]<class T>(T* data, auto round) __attribute__((always_inline)) {
      if constexpr (kCount > 1)
        narrow(data + index[0], round(value));
      else
        data[index[0]] = T(round(value));
    });
  }

  // Walks through a matrix row by row.
  struct Cursor {
    View<V> row;
    Index columns, column = 0;
    [[gnu::always_inline]] V& next() {
      V& entry = row.data[column];
      if (++column == columns) {
        column = 0;
        row.data += row.stride;
      }
      return entry;
    }
  };

  template <class T>
  static void narrow(T* to, Vec x) {
    typedef T Narrow __attribute__((vector_size(sizeof(T) * kWidth)));
    const Narrow rounded = __builtin_convertvector(x, Narrow);
    std::memcpy(to, &rounded, sizeof rounded);
  }

#ifdef __AVX512F__
  template <class T>
  static void narrow_some(T* to, Vec x, uint64_t bytes) {
    if constexpr (sizeof(T) == 8) {
      _mm512_mask_storeu_epi8(to, bytes, _mm512_castpd_si512(x));
    } else {
      __m256i all{};
      narrow(reinterpret_cast<T*>(&all), x);
      _mm256_mask_storeu_epi8(to, bytes, all);
    }
  }
#endif

  // The processor does not foresee the jump from one row to the next, so this fetches ahead.
  template <class T>
  [[gnu::noinline]] void widen_rows(const Field& field, Index from, Index pitch, Index rows,
                                    Index columns, View<V> to) const {
    const Index ahead = ceil_div(4096, columns * sizeof(T)) * pitch * sizeof(T);
    from += field.start(index[0]);
    for (Index i = 0; i < rows; i++, from += pitch) {
      const T* high = static_cast<const T*>(field.high) + from;
      const float* low = field.low ? field.low + from : nullptr;
      V* row = to[i];
      Index j = 0;
      for (; j + kWidth <= columns; j += kWidth) {
        const uintptr_t later = reinterpret_cast<uintptr_t>(high + j) + ahead;
        __builtin_prefetch(reinterpret_cast<const void*>(later), 0, 2);
        store(row + j, low ? widen(high + j) + widen(low + j) : widen(high + j));
      }
      for (; j < columns; j++) row[j] = low ? double{high[j]} + low[j] : high[j];
    }
  }

  template <class T>
  [[gnu::always_inline]] void gather(const Field& field, Index from, Index n, Cursor to,
                                     Prefetch* fetch) const {
    const T* high = static_cast<const T*>(field.high);
    Index starts[kWidth], i = 0;
    for (int l = 0; l < kWidth; l++)
      starts[l] = from + (field.stride > 0 ? index[l] * field.stride : field.start(index[l]));
    // Unless the caller has a plan, meanwhile fetch as much of the next vector of members, if they
    // fit the cache.
    const Index ahead = field.size <= kMostFetched ? kWidth * field.size + (kWidth - 1) * from : 0;
    uintptr_t next = reinterpret_cast<uintptr_t>(high) + (starts[0] + ahead) * sizeof(T);
    Index step = ahead ? std::min<Index>(64, kWidth * kWidth * sizeof(T)) : 0;
    if (fetch) {
      next = fetch->address;
      step = fetch->step;
    }
    for (; i + kWidth <= n; i += kWidth) {
      Vec v[kWidth];
#pragma GCC unroll 8
      for (int l = 0; l < kWidth; l++) {
        v[l] = widen(high + starts[l] + i);
        if (l * kWidth * sizeof(T) % 64) continue;
        __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
        next += step;
      }
      if (field.low)
#pragma GCC unroll 8
        for (int l = 0; l < kWidth; l++) v[l] += widen(field.low + starts[l] + i);
      transpose(v);
#pragma GCC unroll 8
      for (int l = 0; l < kWidth; l++) to.next() = v[l];
    }
    if (fetch) fetch->address = next;
    auto across = [&](const auto* data) {
      Vec x{};
#pragma GCC unroll 8
      for (int l = 0; l < kWidth; l++) x[l] = data[starts[l] + i];
      return x;
    };
    for (; i < n; i++) to.next() = field.low ? across(high) + across(field.low) : across(high);
  }

  template <class T>
  [[gnu::always_inline]] void scatter(T* data, Index size, Index n, Cursor values,
                                      auto round) const {
    if (size == 1 && consecutive()) return narrow(data + index[0], round(values.next()));
    // The lanes go in reverse, so that the first overwrites those that only repeat its index.
    T* to[kWidth];
    for (int l = 0; l < kWidth; l++) to[l] = data + index[l] * size;
    Index i = 0;
    for (; i + kWidth <= n; i += kWidth) {
      Vec v[kWidth];
#pragma GCC unroll 8
      for (int l = 0; l < kWidth; l++) v[l] = round(values.next());
      transpose(v);
#pragma GCC unroll 8
      for (int l = kWidth - 1; l >= 0; l--) narrow(to[l] + i, v[l]);
    }
#ifdef __AVX512F__
    if (n - i > 1) {  // masked stores take the rest in one more square
      Vec v[kWidth];
#pragma GCC unroll 8
      for (int l = 0; l < kWidth; l++) v[l] = i + l < n ? round(values.next()) : Vec{};
      transpose(v);
      const uint64_t bytes = (uint64_t{1} << (n - i) * sizeof(T)) - 1;
#pragma GCC unroll 8
      for (int l = kWidth - 1; l >= 0; l--) narrow_some(to[l] + i, v[l], bytes);
      return;
    }
#endif
    for (; i < n; i++) {
      T x[kWidth];
      narrow(x, round(values.next()));
#pragma GCC unroll 8
      for (int l = kWidth - 1; l >= 0; l--) to[l][i] = x[l];
    }
  }
};

// The triangles of a stored factor, which `triangular.pack` lays out.
template <class V>
class Packed {
 public:
  explicit Packed(Index d)
      : d_(d),
        size_((d + 1) / 2 * (d + 1)),
        rows_(d <= 32 ? (d + 1) / 2 : 1),
        buffer_(rows_ * (d + 1)) {}

  void read(const Members<V>& members, const Field& field, Index which, Matrix<V>& R) {
    for_rows([&](Index first) {
      members.read(field, which * size_ + first * (d_ + 1), rows_ * (d_ + 1), buffer_.data());
      exchange(first, R, [](V& stored, V& entry) { entry = stored; });
    });
  }

  void write(const Members<V>& members, const Field& field, Index which, const Matrix<V>& R) {
    if (!field) return;
    for_rows([&](Index first) {
      exchange(first, R, [](V& stored, V& entry) { stored = entry; });
      members.write(field, which * size_ + first * (d_ + 1), rows_ * (d_ + 1), buffer_.data());
    });
  }

  // The two copies of a middle row share its cotangent, so reading adds them and writing fills one.
  void read_cotangent(const Members<V>& members, const Field& field, Index which, Matrix<V>& R) {
    R.clear();
    for_rows([&](Index first) {
      members.read(field, which * size_ + first * (d_ + 1), rows_ * (d_ + 1), buffer_.data());
      exchange(first, R, [](V& stored, V& entry) { entry += stored; });
    });
  }

  // It leaves zeros in R's upper triangle.
  void write_cotangent(const Members<V>& members, const Field& field, Index which, Matrix<V>& R) {
    for_rows([&](Index first) {
      exchange(first, R, [](V& stored, V& entry) { stored = std::exchange(entry, V{}); });
      members.write(field, which * size_ + first * (d_ + 1), rows_ * (d_ + 1), buffer_.data());
    });
  }

 private:
  void for_rows(auto f) {
    for (Index first = 0; first < (d_ + 1) / 2; first += rows_) f(first);
  }

  // With an odd D the middle row is stored twice.
  void exchange(Index first, View<V> R, auto copy) {
    V* stored = buffer_.data();
    for (Index i = first; i < first + rows_; i++, stored += d_ + 1) {
      for (Index j = 0; j <= i; j++) copy(stored[j], R[d_ - 1 - i][d_ - 1 - j]);
      for (Index j = i; j < d_; j++) copy(stored[j + 1], R[i][j]);
    }
  }

  Index d_, size_, rows_;
  Vector<V> buffer_;
};

// Beyond this many features, the matrices of a whole vector of members no longer fit the cache.
constexpr Index kMaxLaneFeatures = 64;

// Up to this many, the fit of a batch is compiled for each number.
constexpr int kMaxFixedFeatures = 4;

inline bool suits_lanes(Index members, Index d) {
  return members > kWidth / 2 && d <= kMaxLaneFeatures;
}

// Split a batch into tasks by its shape alone, so that no result depends on the number of threads.
// `make()` gives a function of a range of members, and `work` is about the cycles for each member.
template <class Make>
void for_ranges(const Threads& threads, Index members, double work, Index multiple, Make make) {
  const Index length =
      multiple * std::clamp<Index>(std::min(2e5 / work, members / 8.0) / multiple, 1, 128);
  threads.run(ceil_div(members, length), work * members, [&] {
    return [=, task = make()](Index i) mutable {
      task(i * length, std::min(members, (i + 1) * length));
    };
  });
}

// Those that share the rows of one member. A large batch keeps all threads busy by itself.
inline const Threads& threads_within(const Call& call, Index members) {
  static const Threads one;
  return members < 16 ? call.threads : one;
}

// Run Kernel<Vec> or Kernel<double>, which is built from `arguments` and called with members.
template <template <class> class Kernel, class Arguments>
void for_members(const Call& call, const Arguments& arguments, Index d, double work,
                 bool lanes = true) {
  auto run = [&]<class V>(V) {
    for_ranges(call.threads, call.members, work, kLanes<V>, [&] {
      return [kernel = Kernel<V>(arguments)](Index first, Index last) mutable {
        for (; first < last; first += kLanes<V>) kernel(Members<V>(first, last));
      };
    });
  };
  lanes&& suits_lanes(call.members, d) ? run(Vec{}) : run(double{});
}

}  // namespace jaxblr::INSTRUCTION_SET
