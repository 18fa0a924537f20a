// The functions that core.py calls through ctypes, with the GIL held.
#include <c10/util/python_stub.h>

#include <future>
#include <thread>

#include "core.h"
#include "rule.h"

// Declared here because their headers need Python's, which not every machine has.
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
namespace torch {
void translate_exception_to_python(const std::exception_ptr& error);
}

using namespace drygpu;

// Leaves a C++ exception as Python's pending one, which ctypes then raises.
template <class Action>
static auto guarded(Action action) -> decltype(action()) {
  try {
    return action();
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
    return decltype(action())();
  }
}

// An index that is out of range stays so.
static DeviceIndex narrowed(int index) { return static_cast<DeviceIndex>(std::clamp(index, -2, kMaxGpus)); }
static DeviceIndex ordinal(int index) { return resolve(narrowed(index)); }

static Tensor from_python(c10::TensorImpl* tensor) {
  return Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(tensor));
}

static PyObject* to_python(const at::TensorBase& tensor) { return THPVariable_Wrap(tensor); }

static Block* block_behind(c10::TensorImpl* tensor) {
  return tensor->has_storage() ? block_of(*tensor->unsafe_storage().unsafeGetStorageImpl()) : nullptr;
}

// Tells cheaply whether loading a native library defined operators, which then need routing.
struct DefinitionCounter final : c10::OpRegistrationListener {
  static inline std::atomic<int64_t> count{0};
  void onOperatorRegistered(const c10::OperatorHandle&) override { count++; }
  void onOperatorDeregistered(const c10::OperatorHandle&) override {}
};

#pragma GCC visibility push(default)
extern "C" {

void drygpu_install(int gpus, size_t memory, size_t blas_workspace, size_t hollow_above) {
  guarded([&] {
    g_hollow_above = hollow_above;
    if (hollow_above) install_cpu_factories();
    g_installed_gpus = gpus;
    g_blas_workspace_bytes = blas_workspace;
    for (int device = 0; device < kMaxGpus; device++) g_ledgers[device].capacity = memory;
    install_hooks();
    new c10::RegistrationHandleRAII(
        c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<DefinitionCounter>()));
  });
}
void drygpu_install_native_kernels() { guarded(install_native_kernels); }
void drygpu_route(const char* name, const char* layout, const Rule* rule) {
  guarded([&] { route(name, layout, *rule); });
}
void drygpu_route_recurrent(const char* name) {
  guarded([&] { route_recurrent(name); });
}
int64_t drygpu_definitions() { return DefinitionCounter::count; }
int drygpu_dtype_bit(c10::TensorImpl* tensor) { return static_cast<int>(from_python(tensor).scalar_type()); }
void drygpu_set_frame_reader(const Site* (*reader)()) { g_frame_reader = reader; }

// ---- Devices

// With `settle` it counts as the driver does: the answer is fixed from then on, and forked children are denied CUDA.
// Without, it counts as NVML does, with no effect.
int drygpu_device_count(bool settle) {
  if (!settle) return static_cast<int>(read_visible_devices().size());
  compat::deny_cuda_to_forks();
  return device_count();
}
bool drygpu_in_bad_fork() { return compat::in_bad_fork(); }
bool drygpu_thread_used_gpu() { return thread_used_gpu(); }
void drygpu_start() {
  guarded([] {
    pthread_atfork(nullptr, nullptr, [] { g_forked_after_init = true; });
    std::vector<IValue> generators;
    for (DeviceIndex device = 0; device < device_count(); device++) generators.emplace_back(default_generator(device));
    ask("default_generators", generators);
  });
}
int drygpu_physical_index(int index) {
  return guarded([&] { return visible_devices()[ordinal(index)]; });
}
int drygpu_get_device() { return current_device(); }
void drygpu_set_device(int index) {
  guarded([&] { set_device(ordinal(index)); });
}
bool drygpu_is_used(int index) { return index >= 0 && index < kMaxGpus && g_used[index]; }
uint64_t drygpu_draw_seed() {
  return guarded([] { return draw_seed(default_generator(-1)); });
}
void drygpu_fill_keep_mask(bool* mask, size_t count, double keep, uint64_t seed) {
  fill_keep_mask(mask, count, keep, seed);
}

void drygpu_reset() {
  for (auto& asserted : g_asserted) asserted = false;
  for (auto& capturing : g_capturing) capturing = false;
  std::ranges::fill(t_stream, 0);
  t_device = 0;
  g_sync_debug_mode = 0;
  for (DeviceIndex device = 0; device < g_installed_gpus; device++) host_waits_for_device(device);
}

// ---- Autograd

bool drygpu_try_keep_backward(c10::TensorImpl* output) {
  bool kept = guarded([&] { return may_keep_backward_here(from_python(output)); });
  if (kept) keep_backward_here(true);
  return kept;
}
void drygpu_end_kept_backward() { keep_backward_here(false); }

// Called at exit, without the GIL. A device's autograd thread drops its last task after backward() has returned, and
// if that needs the GIL once Python is finalizing, the process aborts. An empty task behind it proves it is done.
void drygpu_drain_autograd() {
  if (g_forked_after_init || std::ranges::none_of(g_used, [](auto& used) { return used.load(); })) return;
  std::packaged_task<void()> drain([] {
    for (DeviceIndex device = 0; device < device_count(); device++) {
      if (!g_used[device]) continue;
      try {
        Tensor leaf = empty(c10::SymInt(0), at::kFloat, {}, Device(kCuda, device), {}, {});
        leaf.requires_grad_().backward(leaf.detach());
      } catch (const std::exception&) {  // a sticky error, raised by that same thread
      }
    }
  });
  auto drained = drain.get_future();
  std::thread(std::move(drain)).detach();  // a new thread, whose state holds no Python object
  drained.wait_for(std::chrono::seconds(2));
}

// ---- Streams

int drygpu_get_stream(int index) {
  return guarded([&] { return static_cast<int>(t_stream[ordinal(index)]); });
}
void drygpu_set_stream(int index, int id) {
  guarded([&] {
    set_device(ordinal(index));
    Guard().exchangeStream(Guard::stream(Device(kCuda), id));
  });
}
int drygpu_get_sync_debug_mode() { return g_sync_debug_mode; }
void drygpu_set_sync_debug_mode(int mode) { g_sync_debug_mode = mode; }
bool drygpu_is_capturing() { return g_capturing[current_stream(current_device())]; }
void drygpu_set_capturing(bool capturing) { g_capturing[current_stream(current_device())] = capturing; }

// ---- Evidence for warnings

// For a tensor without gaps. False if it has no values.
bool drygpu_checksum(c10::TensorImpl* tensor, uint64_t* out) {
  return guarded([&] {
    Tensor packed = from_python(tensor);
    if (!has_values(packed)) return false;
    *out = checksum(access_now(packed, 0, nullptr).begin, packed.nbytes());
    return true;
  });
}
const Site* drygpu_last_writer(c10::TensorImpl* tensor) {
  Block* block = block_behind(tensor);
  return block ? block->write.site : nullptr;
}
int64_t drygpu_overflow_mark(c10::TensorImpl* tensor) {
  return guarded([&] {
    int64_t token = marks_on(from_python(tensor)).overflow;
    return token && !is_finite(from_python(tensor)) ? token : 0;
  });
}
int64_t drygpu_cut_mark(c10::TensorImpl* tensor) { return marks_on(from_python(tensor)).cut; }
void drygpu_mark_cut(c10::TensorImpl* tensor, int64_t token) { mark_cut(from_python(tensor), token); }
void drygpu_drop_cuts_before(int64_t token) { g_oldest_cut = token; }

// ---- Memory

// Fills `out` in the order that cuda/memory.py reads.
void drygpu_memory_stats(int index, int64_t* out) {
  guarded([&] {
    auto stats = gpu_allocator()->getDeviceStats(narrowed(index));
    for (int64_t count : {stats.num_alloc_retries, stats.num_ooms, stats.num_device_alloc, stats.num_device_free})
      *out++ = count;
    for (auto* pools :
         {&stats.allocation, &stats.segment, &stats.active, &stats.inactive_split, &stats.allocated_bytes,
          &stats.reserved_bytes, &stats.active_bytes, &stats.inactive_split_bytes, &stats.requested_bytes})
      for (auto& stat : *pools)
        for (int64_t figure : {stat.current, stat.peak, stat.allocated, stat.freed}) *out++ = figure;
  });
}
void drygpu_reset_peak_stats(int index) {
  guarded([&] { gpu_allocator()->resetPeakStats(narrowed(index)); });
}
void drygpu_reset_accumulated_stats(int index) {
  guarded([&] { gpu_allocator()->resetAccumulatedStats(narrowed(index)); });
}
void drygpu_empty_cache() { gpu_allocator()->emptyCache({}); }
size_t drygpu_free_memory(int index) {
  return guarded([&] { return gpu_allocator()->getMemoryInfo(narrowed(index)).first; });
}
double drygpu_get_memory_fraction(int index) {
  return guarded([&] { return g_ledgers[ordinal(index)].fraction; });
}
void drygpu_set_memory_fraction(double fraction, int index) {
  guarded([&] { g_ledgers[ordinal(index)].fraction = fraction; });
}
void drygpu_free_blas_workspaces() {
  for (auto& workspace : g_blas_workspaces) free_block(workspace.exchange(nullptr));
}
void drygpu_pin(void* pointer, size_t bytes) { pin(pointer, bytes); }
void drygpu_unpin(void* pointer) { unpin(pointer); }
void drygpu_resize(c10::StorageImpl* storage, size_t bytes) {
  guarded([&] { resize_storage(*storage, bytes); });
}

// From now on `storage` lives in the memory of `host`, which other processes may share.
void drygpu_back_with(c10::StorageImpl* storage, c10::StorageImpl* host) {
  guarded([&] {
    c10::Storage shared(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(host));
    storage->set_data_ptr_noswap(relabel(hold(shared), host->nbytes(), storage->device().index(), here()));
    storage->set_nbytes(host->nbytes());
  });
}

PyObject* drygpu_host_view(c10::TensorImpl* tensor) {
  return guarded([&] { return to_python(host_view(from_python(tensor))); });
}

void drygpu_defer(c10::TensorImpl* tensor, int64_t token) {
  guarded([&] {
    if (Block* block = block_behind(tensor)) block->deferred = token;
  });
}

void drygpu_mark_overwritten(c10::StorageImpl* storage, int64_t token) {
  guarded([&] {
    if (Block* block = block_of(*storage)) block->overwritten = token;
  });
}

const Site* drygpu_origin(c10::TensorImpl* tensor) {
  return guarded([&]() -> const Site* {
    if (!tensor->has_storage()) return nullptr;
    if (Block* block = block_behind(tensor)) return block->site;
    const c10::DataPtr& pointer = tensor->unsafe_storage().data_ptr();
    if (Hollow* hollow = pointer.cast_context<Hollow>(free_hollow)) return hollow->site;
    return pointer.get_deleter() == free_pinned && pointer.get() ? header_of(pointer.get()).site : host_site(pointer);
  });
}

void drygpu_memory_by_site(int index, void (*add)(const Site*, size_t bytes, size_t blocks)) {
  guarded([&] {
    std::map<const Site*, std::pair<size_t, size_t>> totals;
    with_ledger(ordinal(index), [&](Ledger& ledger) {
      for (Block* block = ledger.blocks; block; block = block->next) {
        totals[block->site].first += block->size;
        totals[block->site].second++;
      }
    });
    for (auto& [site, total] : totals) add(site, total.first, total.second);
  });
}

// ---- The memory report and the allocator's history

void drygpu_configure_allocator(bool expandable_segments, size_t max_split_size) {
  g_expandable_segments = expandable_segments;
  g_max_split_size = max_split_size ? max_split_size : SIZE_MAX;
}

void drygpu_set_role(c10::TensorImpl* tensor, int role, bool if_unknown) {
  guarded([&] {
    if (Block* block = block_behind(tensor); block && !(if_unknown && block->role))
      block->role = static_cast<Role>(role);
  });
}
void drygpu_set_role_of_new_blocks(int role) { t_role = static_cast<Role>(role); }

size_t drygpu_peak(int index) { return g_ledgers[index].peak; }
size_t drygpu_sum_of_peaks() {
  size_t sum = 0;
  for (int index = 0; index < g_installed_gpus; index++) sum += g_ledgers[index].peak;
  return sum;
}
void drygpu_set_allowance(int index, size_t bytes) { g_ledgers[index].allowance = bytes; }

void drygpu_held_at_peak(int index, void (*add)(const Site*, size_t role, size_t bytes)) {
  std::map<std::pair<const Site*, Role>, size_t> totals;
  for (auto& held : with_ledger(narrowed(index), [](Ledger& ledger) { return ledger.held_at_peak(); }))
    totals[{held.site, held.role}] += held.size;
  for (auto& [key, bytes] : totals) add(key.first, key.second, bytes);
}

void drygpu_timeline(int index, void (*add)(const int64_t* row)) {
  for (auto sample : with_ledger(narrowed(index), [](Ledger& ledger) { return ledger.timeline.samples; }))
    add(std::array{static_cast<int64_t>(sample.allocated), static_cast<int64_t>(sample.reserved)}.data());
}

void drygpu_keep_history(size_t traces, bool stacks, bool clear) {
  for (DeviceIndex device = 0; device < kMaxGpus; device++)
    with_ledger(device, [&](Ledger& ledger) {
      g_traces_kept = traces;
      if (clear) ledger.traces.clear();
    });
  g_stacks_kept = stacks;
}

void drygpu_traces(int index, void (*add)(const int64_t* row)) {
  for (const HistoryEntry& each : with_ledger(narrowed(index), [](Ledger& ledger) { return ledger.traces; }))
    add(std::array{each.action, each.address, each.size, each.stream, each.microseconds, each.stack}.data());
}

// Each mapped extent, in the order of its segment, with the fields of `_Extent` in cuda/memory_history.py.
void drygpu_extents(int index, void (*add)(const int64_t* row)) {
  std::vector<std::array<int64_t, 8>> rows;
  with_ledger(narrowed(index), [&](Ledger& ledger) {
    for (const Pool& pool : ledger.pools)
      for (const Extent* segment : pool.segments)
        for (const Extent* each = segment; each; each = each->after)
          if (each->state != Extent::kUnmapped)
            rows.push_back(
                {!each->before || each->before->state == Extent::kUnmapped, pool.stream % kStreamsPerGpu, pool.small,
                 each->expandable, static_cast<int64_t>(each->address), static_cast<int64_t>(each->size),
                 static_cast<int64_t>(each->block ? each->block->requested : 0), each->block ? each->block->stack : 0});
  });
  for (auto& row : rows) add(row.data());
}

// ---- Shapes only

void drygpu_gate_on_cpu(const char* name) {
  guarded([&] { gate_on_cpu(name); });
}
bool drygpu_set_computing(bool computes) { return std::exchange(t_computes, computes); }
int drygpu_values(c10::TensorImpl* tensor) {
  return guarded([&] { return static_cast<int>(values_in(from_python(tensor))); });
}
void drygpu_make_up(c10::TensorImpl* tensor, bool keeps_own) {
  guarded([&] { make_up(from_python(tensor), keeps_own); });
}
// For code that reads a hollow tensor's bytes directly.
void drygpu_write_stand_ins(c10::TensorImpl* tensor) {
  guarded([&] {
    if (from_python(tensor).nbytes() <= kLargestStandIn) write_stand_ins(from_python(tensor), tensor->storage_offset());
  });
}

}  // extern "C"
#pragma GCC visibility pop
