// The one handler that XLA calls, and the few functions that Python calls through ctypes.
#include <condition_variable>
#include <mutex>
#include <new>
#include <string>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "runtime/call.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jaxblr {

constinit thread_local Current current;
std::atomic<Index> interrupts{0};

namespace {

// Large arrays are often new memory, whose small pages take longer to fault in than to fill. So
// ask for large pages, as NumPy does.
constexpr size_t kLargePage = 2 << 20;

void ask_for_large_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (!data || bytes < 2 * kLargePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kLargePage - 1) & -kLargePage;
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) & -kLargePage, MADV_HUGEPAGE);
#endif
}

}  // namespace

void Memory::allocate(size_t bytes) {
  owned_.reset(new char[bytes + kLine]);
  start_ = owned_.get() + -reinterpret_cast<uintptr_t>(owned_.get()) % kLine;
  ask_for_large_pages(start_, bytes);
}

void Threads::share(Index tasks, const std::function<std::function<void(Index)>()>& make) const {
  // GCC 12's std::latch can miss its wake-up, except on Linux.
  struct Progress {
    std::atomic<Index> next{0}, done{0};
    std::mutex mutex;
    std::condition_variable finished;
    std::exception_ptr error;
  };
  auto progress = std::make_shared<Progress>();
  // A thread that starts late finds no task, and so never touches `make`, which may be gone.
  auto work = [progress, tasks, &make, threads = current.threads, seen = current.interrupts] {
    current.threads = threads;
    current.interrupts = seen;
    Index taken = 0;
    std::function<void(Index)> task;
    for (Index i; (i = progress->next++) < tasks; taken++) {
      try {
        stop_if_interrupted();
        if (!task) task = make();
        task(i);
      } catch (...) {
        const std::lock_guard lock(progress->mutex);
        if (!progress->error) progress->error = std::current_exception();
      }
    }
    task = nullptr;
    if (!taken || (progress->done += taken) < tasks) return;
    const std::lock_guard lock(progress->mutex);
    progress->finished.notify_one();
  };
  try {
    for (Index i = 1; i < std::min(tasks, count); i++) schedule(work);
  } catch (const std::bad_alloc&) {  // Then this thread does the work of the missing ones.
  }
  work();
  // The others are often about to finish, and waking from sleep takes longer than that.
  for (int i = 0; i < 4 && progress->done < tasks; i++) std::this_thread::yield();
  std::unique_lock lock(progress->mutex);
  progress->finished.wait(lock, [&] { return progress->done == tasks; });
  if (progress->error) std::rethrow_exception(progress->error);
}

namespace {

Type type_of(XLA_FFI_DataType type) {
  using D = ffi::DataType;
  constexpr std::pair<D, Type> known[] = {
      {D::F32, Type::f32}, {D::F64, Type::f64}, {D::S32, Type::i32},   {D::PRED, Type::u8},
      {D::S64, Type::i64}, {D::F16, Type::f16}, {D::BF16, Type::bf16}, {D::S8, Type::i8},
      {D::S16, Type::i16}, {D::U8, Type::u8},   {D::U16, Type::u16},   {D::U32, Type::u32},
      {D::U64, Type::u64}};
#pragma GCC unroll 16
  for (auto [theirs, ours] : known)
    if (theirs == D(type)) return ours;
  Call::mismatch();
}

// Sizes come from the buffers, which hold one device's share of a sharded batch. An operand whose
// batch axis has another length than the results' is shared along that axis.
Field field_of(const XLA_FFI_Buffer& buffer, const std::span<const int64_t>& batch) {
  const std::span<const int64_t> shape(buffer.dims + batch.size(), buffer.rank - batch.size());
  Index size = 1;
  for (Index length : shape) size *= length;
  bool all = true, none = true;
  for (size_t axis = 0; axis < batch.size(); axis++) {
    const bool mapped = buffer.dims[axis] == batch[axis];
    all &= mapped;
    none &= !mapped || batch[axis] == 1;
  }
  return {.present = true,
          .type = type_of(buffer.dtype),
          .high = buffer.data,
          .size = size,
          .shape = shape,
          .stride = none  ? 0
                    : all ? size
                          : -1,
          .batch = &batch};
}

// The operands and then the results, in order. XLA's checked access takes longer than a small step.
class Buffers : ffi::RemainingArgs, ffi::RemainingRets {
 public:
  Buffers(ffi::RemainingArgs args, ffi::RemainingRets results)
      : RemainingArgs(args), RemainingRets(results) {}

  const XLA_FFI_Buffer& first_result() const { return at(rets()->rets, rets()->size, 0); }
  bool in_results() const { return taken_ > args()->size; }

  const XLA_FFI_Buffer& take() {
    const Index i = taken_++, operands = args()->size;
    return i < operands ? at(args()->args, operands, i)
                        : at(rets()->rets, rets()->size, i - operands);
  }

 private:
  static const XLA_FFI_Buffer& at(void** buffers, Index count, Index i) {
    if (i >= count) Call::mismatch();
    return *static_cast<const XLA_FFI_Buffer*>(buffers[i]);
  }

  Index taken_ = 0;
};

// `native.py` describes the layout.
constexpr int kEnd = -1, kIgnored = -2, kView = -3;

// `fields` and `ends` must each have room for an entry for each of the layout's.
Call call_of(Buffers buffers, const std::span<const int64_t>& batch,
             ffi::Span<const int64_t> layout, Field* fields, size_t* ends) {
  Index members = 1;
  for (Index length : batch) members *= length;
  size_t count = 0, arguments = 0;
  for (size_t i = 0; i < layout.size(); i++) {
    const int64_t* view = layout[i] == kView ? &layout[i + 1] : nullptr;
    if (view) i += 3 + view[1];
    const Index parts = layout[i];
    if (parts == kEnd) ends[arguments++] = count;
    if (parts == kIgnored) buffers.take();
    if (parts < 0) continue;
    Field& field = *new (fields + count++) Field(parts ? field_of(buffers.take(), batch) : Field{});
    if (parts == 2) field.low = static_cast<float*>(buffers.take().data);
    if (view) {
      field.high = static_cast<char*>(field.high) + view[0];
      field.shape = {view + 2, size_t(view[1])};
      field.size = 1;
      for (Index length : field.shape) field.size *= length;
      if (!field.shared()) Call::mismatch();
    }
    if (size_t(members * field.size) < kLargePage / 4 || !buffers.in_results()) continue;
    const Index bytes = field.type == Type::f64 ? 8 : field.type == Type::u8 ? 1 : 4;
    ask_for_large_pages(field.high, members * field.size * bytes);
    ask_for_large_pages(field.low, members * field.size * bytes);
  }
  Call call;
  call.members = members;
  call.fields = fields;
  call.ends = {ends, arguments};
  return call;
}

#ifdef __x86_64__
constexpr decltype(&baseline::run) kInstructionSets[] = {baseline::run, avx2::run, avx512::run};

// The processor must have the instructions, and the system must save their registers.
// __builtin_cpu_supports would need a library that clang does not link on Windows.
int usable_instruction_sets() {
  auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return 1;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  constexpr unsigned kAvxState = 0x06, kAvx512State = 0xe6;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2) || !has(saved, kAvxState))
    return 1;
  const bool avx512 = has(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512VL | bit_AVX512BW);
  return avx512 && has(saved, kAvx512State) ? 3 : 2;
}
#else
constexpr decltype(&baseline::run) kInstructionSets[] = {baseline::run};

int usable_instruction_sets() { return 1; }
#endif

const int kUsable = usable_instruction_sets();

struct Stack {
#ifdef __SANITIZE_ADDRESS__
  char bytes[1];  // the sanitizer can only watch the bounds of what `new` gives
#else
  alignas(Memory::kLine) char bytes[32768];
#endif
  Stack() { current = {bytes, bytes + sizeof bytes, nullptr, interrupts}; }
  ~Stack() { current = {}; }
};

ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                  std::string_view kernel, int32_t instructions, int32_t depth,
                  ffi::Span<const int64_t> layout, ffi::Span<const uint32_t> names,
                  ffi::Span<const double> constants) {
  Stack stack;
  try {
    const Memory fields(layout.size() * sizeof(Field)), ends(layout.size() * sizeof(size_t));
    const Buffers buffers(args, results);
    const std::span<const int64_t> batch(buffers.first_result().dims, depth);
    Call call = call_of(buffers, batch, layout, fields.as<Field>(), ends.as<size_t>());
    current.threads = &call.threads;
    call.names = {names.begin(), names.size()};
    call.constants = constants.begin();
    call.threads.count = pool.num_threads();
    call.threads.schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
    // A cached program may have been compiled on a newer processor than this one.
    auto run = kInstructionSets[std::clamp(instructions, 0, kUsable - 1)];
    if (call.members) run(kernel, call);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted,
            "jaxblr ran out of memory. Use fewer features or outputs in one call."};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxblr: ") + error.what());
  }
}

}  // namespace
}  // namespace jaxblr

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

EXPORTED XLA_FFI_Error* jaxblr_call(XLA_FFI_CallFrame* call_frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxblr_call, jaxblr::handle,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<int32_t>("instructions")
                                  .Attr<int32_t>("depth")
                                  .Attr<ffi::Span<const int64_t>>("layout")
                                  .Attr<ffi::Span<const uint32_t>>("names")
                                  .Attr<ffi::Span<const double>>("constants"));

EXPORTED const char* jaxblr_jaxlib_version() { return JAXLIB_VERSION; }
EXPORTED int jaxblr_instruction_sets() { return jaxblr::kUsable; }
EXPORTED void jaxblr_interrupt() { jaxblr::interrupts++; }
