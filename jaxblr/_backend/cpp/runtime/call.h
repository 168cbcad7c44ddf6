// What a kernel is given: stored arrays, constants and threads. It knows nothing of XLA or Python.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

namespace jaxblr {

// For sizes and positions. A long has only 32 bits on Windows.
using Index = std::ptrdiff_t;

enum class Type { f32, f64, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64 };

// One field of a pytree, for every member of the batch: absent (None), an array, or a pair.
struct Field {
  bool present = false;
  Type type = Type::f64;
  void* high = nullptr;
  float* low = nullptr;
  Index size = 0;                  // the number of entries of one member
  std::span<const int64_t> shape;  // of one member
  Index stride = 0;                // between members: 0 if they share it, and -1 if only some do
  const std::span<const int64_t>* batch = nullptr;  // the call's. The field's own precedes `shape`

  explicit operator bool() const { return present; }
  bool shared() const { return stride == 0; }

  // The index of a member's first entry.
  Index start(Index member) const {
    if (stride >= 0) return member * stride;
    Index index = 0, step = size;
    const int64_t* own = shape.data();
    for (size_t axis = batch->size(); axis-- > 0; member /= (*batch)[axis]) {
      if (*--own == (*batch)[axis]) index += member % *own * step;
      step *= *own;
    }
    return index;
  }

  // A result whose first axis is taken as one more batch axis.
  Field unstacked() const {
    Field field = *this;
    if (present) {
      field.stride = field.size = size / shape[0];
      field.shape = shape.subspan(1);
    }
    return field;
  }
};

class Threads;

// What a thread knows of the call for which it works.
struct Current {
  // Free memory on the caller's stack. A tiny call would otherwise spend most of its time
  // allocating. Nothing is given back before the call ends.
  char *next = nullptr, *end = nullptr;
  const Threads* threads = nullptr;
  Index interrupts = 0;  // their number when the call began
};
extern constinit thread_local Current current;

// Python counts the times that Ctrl-C has ended its wait for a result.
extern std::atomic<Index> interrupts;

// Whatever may take long calls this now and then.
inline void stop_if_interrupted() {
  if (interrupts.load(std::memory_order_relaxed) != current.interrupts)
    throw std::runtime_error("Ctrl-C stopped this computation. Run it again.");
}

// Bytes that begin on a cache line: from the stack if they fit and may, and otherwise from `new`.
class Memory {
 public:
  Memory() = default;
  explicit Memory(size_t bytes, bool from_stack = true) {
    bytes = (bytes + kLine - 1) & -kLine;
    Current& here = current;
    if (from_stack && bytes <= size_t(here.end - here.next))
      start_ = std::exchange(here.next, here.next + bytes);
    else
      allocate(bytes);
  }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(start_);
  }

  static constexpr size_t kLine = 64;

 private:
  void allocate(size_t bytes);

  std::unique_ptr<char[]> owned_;
  char* start_ = nullptr;
};

class Threads {
 public:
  Index count = 1;
  std::function<void(std::function<void()>)> schedule;

  // Do tasks 0 to `tasks` - 1. Each thread calls `make()` once, for a function that does a task.
  // `work` is about the number of cycles that all of them take together.
  //
  // The caller works too, and waits only for tasks that another thread has begun. Waiting for
  // the scheduled functions instead deadlocks when every thread of the pool is such a caller.
  template <class Make>
  void run(Index tasks, double work, Make make) const {
    if (tasks <= 1 || count <= 1 || work < 1e5) {
      auto task = make();
      for (Index i = 0; i < tasks; i++) {
        if (i) stop_if_interrupted();
        task(i);
      }
    } else {
      share(tasks, [&] { return std::function<void(Index)>(held(make())); });
    }
  }

 private:
  // std::function needs to copy what it holds, and a task owns buffers that cannot be copied.
  template <class Task>
  static auto held(Task task) {
    return [owner = std::make_shared<Task>(std::move(task))](Index i) { (*owner)(i); };
  }

  void share(Index tasks, const std::function<std::function<void(Index)>()>& make) const;
};

// A constant's name, hashed when the kernel is compiled as `native._hash` does in Python.
struct Name {
  uint32_t hash = 2166136261;

  consteval Name(const char* text) {
    while (*text) hash = (hash ^ *text++) * 16777619;
  }
};

// Declares a member that holds the constant of its name, in a struct with a `const Call& call`.
#define CONSTANT(name) name = call.constant(#name)

struct Call {
  Index members = 1;
  const Field* fields = nullptr;
  std::span<const size_t> ends;  // of each argument's fields, then the result's and the saved ones
  std::span<const uint32_t> names;    // a hash table: see `native._packed`
  const double* constants = nullptr;  // for each name its number, or where its list's length is
  Threads threads;

  // How many times a struct of fields fits into an argument.
  template <class T>
  Index count(size_t argument) const {
    return (end(argument) - begin(argument)) * sizeof(Field) / sizeof(T);
  }

  // An argument as a struct that lists its fields in the order of the Python class.
  template <class T>
  T argument(size_t argument, Index index = 0) const {
    size_t bytes = (end(argument) - begin(argument)) * sizeof(Field);
    if (index >= count<T>(argument) || bytes % sizeof(T)) mismatch();
    return copy<T>(&fields[begin(argument) + index * (sizeof(T) / sizeof(Field))]);
  }

  template <class T>
  T result() const {
    return argument<T>(ends.size() - 2);
  }

  // What the operation keeps for its derivatives. Its fields are absent unless those are wanted.
  template <class T>
  T saved() const {
    return argument<T>(ends.size() - 1);
  }

  double constant(Name name) const {
    for (size_t slot = name.hash;; slot++) {
      slot &= names.size() - 1;
      if (names[slot] == name.hash) return constants[slot];
      if (!names[slot]) mismatch();
    }
  }

  std::span<const double> list(Name name) const {
    const double* length = constants + Index(constant(name));
    return {length + 1, size_t(*length)};
  }

  [[noreturn]] static void mismatch() {
    throw std::logic_error("the compiled kernels are from another version. Reinstall jaxblr.");
  }

 private:
  size_t begin(size_t argument) const { return argument ? ends[argument - 1] : 0; }
  size_t end(size_t argument) const {
    if (argument >= ends.size()) mismatch();
    return ends[argument];
  }

  template <class T>
  static T copy(const void* from) {
    T result;
    std::memcpy(static_cast<void*>(&result), from, sizeof result);
    return result;
  }
};

// What a pullback is given beside its operation's arguments. A `bar` is a cotangent.
struct Pullback {
  const Call& call;
  const size_t arguments = (call.ends.size() - 2) / 2;

  template <class T>
  T saved() const {
    return call.argument<T>(arguments);
  }

  template <class T>
  T result_bar() const {
    return call.argument<T>(arguments + 1);
  }

  template <class T>
  T bar(size_t argument, Index index = 0) const {
    return call.argument<T>(arguments + 2 + argument, index);
  }
};

// kernels.cc defines one of these for each instruction set.
namespace baseline {
void run(std::string_view kernel, const Call& call);
}
namespace avx2 {
void run(std::string_view kernel, const Call& call);
}
namespace avx512 {
void run(std::string_view kernel, const Call& call);
}

}  // namespace jaxblr
