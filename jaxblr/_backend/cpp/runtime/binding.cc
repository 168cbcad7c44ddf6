// The one handler that XLA calls, and the few functions that Python calls through ctypes.
#include <mutex>
#include <new>
#include <string>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "runtime/call.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jaxblr {

Lapack lapack;
constinit thread_local Scratch scratch;

void Threads::share(long tasks, const std::function<std::function<void(long)>()>& make) const {
  struct Progress {
    std::atomic<long> next{0};
    std::latch done;
    std::once_flag failed;
    std::exception_ptr error;
    explicit Progress(long tasks) : done(tasks) {}
  };
  auto progress = std::make_shared<Progress>(tasks);
  // A thread that starts late finds no task, and so never touches `make`, which may be gone.
  auto work = [progress, tasks, &make] {
    long taken = 0;
    std::function<void(long)> task;
    for (long i; (i = progress->next++) < tasks; taken++) {
      try {
        if (!task) task = make();
        task(i);
      } catch (...) {
        std::call_once(progress->failed, [&] { progress->error = std::current_exception(); });
      }
    }
    task = nullptr;
    if (taken) progress->done.count_down(taken);
  };
  try {
    for (long i = 1; i < std::min(tasks, count); i++) schedule(work);
  } catch (const std::bad_alloc&) {  // Then this thread does the work of the missing ones.
  }
  work();
  progress->done.wait();
  if (progress->error) std::rethrow_exception(progress->error);
}

namespace {

Type type_of(ffi::DataType type) {
  using D = ffi::DataType;
  constexpr std::pair<D, Type> known[] = {
      {D::F32, Type::f32}, {D::F64, Type::f64}, {D::S32, Type::i32},   {D::PRED, Type::u8},
      {D::S64, Type::i64}, {D::F16, Type::f16}, {D::BF16, Type::bf16}, {D::S8, Type::i8},
      {D::S16, Type::i16}, {D::U8, Type::u8},   {D::U16, Type::u16},   {D::U32, Type::u32},
      {D::U64, Type::u64}};
  for (auto [theirs, ours] : known)
    if (theirs == type) return ours;
  Call::mismatch();
}

// Sizes come from the buffers, which hold one device's share of a sharded batch. An operand whose
// batch axis has another length than the results' is shared along that axis.
void describe(Field& field, const ffi::AnyBuffer& buffer, std::span<const int64_t> batch) {
  std::span<const int64_t> dimensions(buffer.dimensions().begin(), buffer.dimensions().size());
  field.present = true;
  field.type = type_of(buffer.element_type());
  field.high = buffer.untyped_data();
  field.size = 1;
  field.batch = batch;
  field.own_batch = dimensions.first(batch.size());
  field.shape = dimensions.subspan(batch.size());
  for (long length : field.shape) field.size *= length;
  bool all = true, none = true;
  for (size_t axis = 0; axis < batch.size(); axis++) {
    bool mapped = field.own_batch[axis] == batch[axis];
    all &= mapped;
    none &= !mapped || batch[axis] == 1;
  }
  field.stride = none ? 0 : all ? field.size : -1;
}

// A large result is often new memory, whose small pages take longer to fault in than to fill. So
// ask for large pages, as NumPy does.
void prepare_result([[maybe_unused]] const Field& field, [[maybe_unused]] long members) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t bytes = members * field.size *
                          (field.type == Type::f64  ? 8
                           : field.type == Type::u8 ? 1
                                                    : 4);
  if (bytes < 2 * kPage) return;
  for (void* data : {field.high, static_cast<void*>(field.low)}) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = (start + kPage - 1) & -kPage;
    if (data)
      madvise(reinterpret_cast<void*>(first), (start + bytes - first) & -kPage, MADV_HUGEPAGE);
  }
#endif
}

// `native.py` describes the layout.
constexpr int kEnd = -1, kIgnored = -2, kView = -3;

Call call_of(ffi::RemainingArgs args, ffi::RemainingRets results, int depth,
             ffi::Span<const int64_t> layout) {
  size_t next = 0;
  auto buffer = [&](size_t i) {
    if (i >= args.size() + results.size()) Call::mismatch();
    if (i < args.size()) return args.get<ffi::AnyBuffer>(i).value();
    i -= args.size();
    return *results.get<ffi::AnyBuffer>(i).value();
  };
  std::span<const int64_t> batch(buffer(args.size()).dimensions().begin(), depth);
  Call call;
  for (long length : batch) call.members *= length;
  call.fields.reserve(layout.size());
  call.ends.reserve(8);
  for (size_t i = 0; i < layout.size(); i++) {
    const int64_t* view = layout[i] == kView ? &layout[i + 1] : nullptr;
    if (view) i += 3 + view[1];
    const long parts = layout[i];
    if (parts == kEnd) call.ends.push_back(call.fields.size());
    if (parts == kIgnored) next++;
    if (parts < 0) continue;
    Field& field = call.fields.emplace_back();
    if (parts) describe(field, buffer(next++), batch);
    if (parts == 2) field.low = static_cast<float*>(buffer(next++).untyped_data());
    if (view) {
      if (!field.shared()) Call::mismatch();
      field.high = static_cast<char*>(field.high) + view[0];
      field.shape = {view + 2, size_t(view[1])};
      field.size = 1;
      for (long length : field.shape) field.size *= length;
    }
    if (next > args.size() && field) prepare_result(field, call.members);
  }
  return call;
}

#ifdef __x86_64__
constexpr decltype(&baseline::run) kInstructionSets[] = {baseline::run, avx2::run, avx512::run};

int usable_instruction_sets() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  return avx512 ? 3 : 2;
}
#else
constexpr decltype(&baseline::run) kInstructionSets[] = {baseline::run};

int usable_instruction_sets() { return 1; }
#endif

struct LocalScratch {
#ifdef __SANITIZE_ADDRESS__
  char bytes[1];  // the sanitizer can only watch the bounds of what `new` gives
#else
  char bytes[32768];
#endif
  LocalScratch() { scratch = {bytes, bytes + sizeof bytes}; }
  ~LocalScratch() { scratch = {}; }
};

ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                  std::string_view kernel, int32_t instructions, int32_t depth,
                  ffi::Span<const int64_t> layout, ffi::Span<const uint32_t> names,
                  ffi::Span<const double> constants) {
  LocalScratch local;
  try {
    Call call = call_of(args, results, depth, layout);
    call.names = {names.begin(), names.size()};
    call.constants = constants.begin();
    call.threads.count = pool.num_threads();
    call.threads.schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
    // A cached program may have been compiled on a newer processor than this one.
    auto run = kInstructionSets[std::clamp(instructions, 0, usable_instruction_sets() - 1)];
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

#pragma GCC visibility push(default)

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

extern "C" {
const char* jaxblr_jaxlib_version() { return JAXLIB_VERSION; }
int jaxblr_instruction_sets() { return jaxblr::usable_instruction_sets(); }
int jaxblr_lapack_size() { return jaxblr::kLapackSize; }
void jaxblr_connect_lapack(const jaxblr::Lapack* routines) { jaxblr::lapack = *routines; }
}

#pragma GCC visibility pop
