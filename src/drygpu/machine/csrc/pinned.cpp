// Pinned host memory, and the copies into it that a real GPU would not have finished yet.
#include <ATen/record_function.h>

#include "core.h"

namespace drygpu {

static auto& g_pinned_ranges = *new std::map<const char*, size_t>;
static auto& g_copies_in_flight = *new std::map<const char*, Access>;
static std::atomic<bool> g_watching{false};
static at::CallbackHandle g_watcher;

static void unpin(void* pointer) {
  std::lock_guard lock(fork_safe_mutex<c10::Allocator>());
  auto range = g_pinned_ranges.find(static_cast<char*>(pointer));
  if (range == g_pinned_ranges.end()) return;
  g_copies_in_flight.erase(g_copies_in_flight.lower_bound(range->first),
                           g_copies_in_flight.lower_bound(range->first + range->second));
  g_pinned_ranges.erase(range);
}

static void pin(void* pointer, size_t bytes) {
  std::lock_guard lock(fork_safe_mutex<c10::Allocator>());
  g_pinned_ranges[static_cast<char*>(pointer)] = bytes;
}

static void free_pinned(void* pointer) {
  unpin(pointer);
  free_host(pointer);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    resolve(-1);  // pinning needs a GPU
    void* pointer = allocate_host(bytes, here()).release_context();
    if (pointer) pin(pointer, bytes);
    return {pointer, pointer, free_pinned, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* pointer) {
  std::lock_guard lock(fork_safe_mutex<c10::Allocator>());
  auto range = g_pinned_ranges.upper_bound(static_cast<const char*>(pointer));
  return range != g_pinned_ranges.begin() && (--range, pointer < range->first + range->second);
}

static void check_host_read(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || !tensor.has_storage() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch())
    return;
  Access read = access_now(tensor, 0, nullptr);
  if (read.begin == read.end) read.end += tensor.numel() > 0;  // a view with gaps reads at least its first element
  const Site* copied_at;
  {
    std::lock_guard lock(fork_safe_mutex<c10::Allocator>());
    auto copy = g_copies_in_flight.lower_bound(read.end);
    if (copy == g_copies_in_flight.begin() || (--copy)->second.end <= read.begin) return;
    copied_at = copy->second.site;
    g_copies_in_flight.erase(copy);
  }
  ask("early_read", {address_of(here()), address_of(copied_at)});
}

// CPU operators do not pass through our kernel, so they are observed while a copy is in flight, and only then.
static std::unique_ptr<at::ObserverContext> watch_host_reads(const at::RecordFunction& call) {
  auto name = call.operator_name();
  if (t_computing_for >= 0 || !name) return nullptr;
  auto inputs = call.inputs();
  auto on_gpu = [](const IValue& input) {
    return input.isTensor() && input.toTensor().defined() && input.toTensor().is_cuda();
  };
  if (std::ranges::any_of(inputs, on_gpu)) return nullptr;
  if (name->name == "aten::copy_") {
    inputs = inputs.slice(1, 1);
  } else if (name->name != "aten::resolve_conj") {  // numpy() and tolist() call this before they read
    auto op = c10::Dispatcher::singleton().findSchema(*name);
    if (!op || !op->hasKernelForDispatchKey(DispatchKey::CPU) || name->name == "aten::set_") return nullptr;
    const auto& results = op->schema().returns();
    if (!results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite()) return nullptr;
  }
  for (const IValue& input : inputs) {
    if (input.isTensor()) check_host_read(input.toTensor());
    if (input.isTensorList())
      for (const Tensor& tensor : input.toTensorVector()) check_host_read(tensor);
  }
  return nullptr;
}

void note_copy_to_host(const Tensor& pinned, StreamSlot stream, const Site* site) {
  Access copy = access_now(pinned, stream, site);
  if (copy.begin == copy.end) return;
  std::lock_guard lock(fork_safe_mutex<c10::Allocator>());
  g_copies_in_flight[copy.begin] = copy;
  if (!g_watching.exchange(true))
    g_watcher = at::addGlobalCallback(
        at::RecordFunctionCallback(watch_host_reads).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

void forget_finished_copies() {
  if (!g_watching) return;
  Clock seen = host_clock();
  std::lock_guard lock(fork_safe_mutex<c10::Allocator>());
  std::erase_if(g_copies_in_flight, [&](const auto& copy) { return covers(seen, copy.second); });
  if (g_copies_in_flight.empty() && g_watching.exchange(false)) at::removeCallback(g_watcher);
}

}  // namespace drygpu
