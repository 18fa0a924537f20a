// GPU memory: host blocks that say they are on a device, entered in that device's ledger.
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/graph_task.h>

#include "core.h"

namespace drygpu {

static Ledger* const g_ledgers = new Ledger[kMaxGpus];
static std::atomic<bool> g_used[kMaxGpus];
static std::atomic<Block*> g_blas_workspaces[kMaxGpus * 2];
static size_t g_blas_workspace_bytes = 0;
static bool g_stacks_kept = false;
static constinit thread_local Role t_role = kActivations;  // of the blocks that this thread allocates

template <class Action>
static auto with_ledger(DeviceIndex device, Action action) {
  std::lock_guard lock(fork_safe_mutex<Ledger>());
  return action(g_ledgers[device]);
}

DRYGPU_RARE [[noreturn]] static void throw_out_of_memory(size_t bytes, DeviceIndex device) {
  using compat::size_text;
  std::string message = with_ledger(device, [&](Ledger& ledger) {
    ledger.stats.num_ooms++;
    return c10::str("CUDA out of memory. Tried to allocate ", size_text(Pool::segment_size(Ledger::rounded(bytes))),
                    ". GPU ", static_cast<int>(device), " has a total capacity of ", size_text(ledger.capacity),
                    " of which ", size_text(ledger.unused()), " is free. ",
                    ledger.fraction < 1 ? size_text(ledger.allowed()) + " allowed; " : "", "Of the allocated memory ",
                    size_text(ledger.allocated()), " is allocated by PyTorch, and ",
                    size_text(ledger.reserved() - ledger.allocated()),
                    " is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try setting "
                    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.");
  });
  t_role = kActivations;  // the error leaves whatever had set it
  ask("out_of_memory", {device, static_cast<int64_t>(bytes)});
  TORCH_CHECK_WITH(OutOfMemoryError, false, message);
}

// Spares the host from computing a result that the GPU could not hold. A request of up to 1 GiB does the host no harm
// and may be a temporary that only the CPU's kernel needs, so it is judged only if it becomes a result.
void refuse_if_hopeless(size_t bytes, DeviceIndex device) {
  if (C10_UNLIKELY(bytes > 1024 * kMiB && bytes > g_ledgers[device].capacity)) throw_out_of_memory(bytes, device);
}

static void tell_profiler(const Block& block, int64_t change) {
  if (C10_LIKELY(!c10::memoryProfilingEnabled())) return;
  const Ledger& ledger = g_ledgers[block.device];
  c10::reportMemoryUsageToProfiler(block.host.get(), change, ledger.allocated(), ledger.reserved(),
                                   {kCuda, block.device});
}

DRYGPU_HOT static void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (!block) return;
  if (C10_UNLIKELY(block->large_and_real)) g_large_real_bytes -= block->requested;
  if (C10_UNLIKELY(block->loan)) note_free(*block);
  with_ledger(block->device, [&](Ledger& ledger) { ledger.remove(*block); });
  tell_profiler(*block, -static_cast<int64_t>(block->size));
}

using BlockPointer = std::unique_ptr<Block, void (*)(void*)>;

static BlockPointer enter_block(size_t bytes, DeviceIndex device, const Site* site) {
  if (C10_UNLIKELY(!g_used[device].load(std::memory_order_relaxed)) && !g_used[device].exchange(true))
    ask("first_use", {device});
  std::unique_ptr<Block> block(new Block);  // `make_unique` would clear it first, which is slow
  block->requested = bytes;
  block->device = device;
  block->home = current_stream(device);
  block->site = site;
  block->role = t_role;
  if (C10_UNLIKELY(g_stacks_kept)) block->stack = ask("allocation_stack", {}).toInt();
  if (!with_ledger(device, [&](Ledger& ledger) { return ledger.add(*block); })) throw_out_of_memory(bytes, device);
  return {block.release(), free_block};
}

static c10::DataPtr back_with(BlockPointer block, c10::DataPtr host) {
  note_allocation(*block);
  block->host = std::move(host);
  if (Values* values = C10_UNLIKELY(g_hollow_above) ? values_of(block->host) : nullptr) block->values = *values;
  block->large_and_real = g_hollow_above && block->requested > kMiB && block->values != Values::kHollow;
  if (C10_UNLIKELY(block->large_and_real)) g_large_real_bytes += block->requested;
  tell_profiler(*block, static_cast<int64_t>(block->size));
  Block* owned = block.release();
  return {owned->host.get(), owned, free_block, Device(kCuda, owned->device)};
}

DRYGPU_HOT c10::DataPtr relabel(c10::DataPtr host, size_t bytes, DeviceIndex device, const Site* site) {
  if (!bytes) return {nullptr, nullptr, free_block, Device(kCuda, device)};
  c10::DataPtr memory = back_with(enter_block(bytes, device, site), std::move(host));
  // A kernel's result is written as soon as it is allocated.
  if (Block& block = *static_cast<Block*>(memory.get_context()); C10_UNLIKELY(block.loan))
    note_stream_use(block, {.stream = block.home});
  return memory;
}

Block* block_of(const c10::StorageImpl& storage) { return storage.data_ptr().cast_context<Block>(free_block); }

static c10::Allocator* hollow_gpu_allocator() {
  struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
      DeviceIndex device = resolve(-1);
      if (!bytes) return relabel({}, 0, device, nullptr);
      BlockPointer block = enter_block(bytes, device, here());
      return back_with(std::move(block), allocate_hollow(bytes, nullptr));
    }
    void copy_data(void*, const void*, size_t) const override {}
  };
  static auto* allocator = new Allocator;
  return allocator;
}

static void resize_storage(c10::StorageImpl& storage, size_t bytes, bool hollow) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::Allocator* on_gpu = hollow ? hollow_gpu_allocator() : gpu_allocator();
  c10::Allocator* on_host = hollow ? hollow_host_allocator() : c10::GetAllocator(c10::kCPU);
  c10::DataPtr fresh = (storage.device_type() == kCuda ? on_gpu : on_host)->allocate(bytes);
  Values *old = values_of(storage.data_ptr()), *values = values_of(fresh);
  if (old && values) *values = std::max(*values, std::min(*old, Values::kMadeUp));
  if (Block* block = block_of(storage); block && block->deferred && bytes)
    ask("deferred_use", {block->deferred.load()});
  if (bytes && storage.data() && !hollow) std::memcpy(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr(std::move(fresh));
  storage.set_nbytes(bytes);
}

// A storage does not know its dtype. One that had no bytes is mostly a weight that FSDP gathers again.
static void resize_storage(c10::StorageImpl& storage, size_t bytes) {
  Values* values = values_of(storage.data_ptr());
  bool was_empty = !storage.nbytes(), has_values = !was_empty && (!values || *values != Values::kHollow);
  resize_storage(storage, bytes, !has_values && is_large(at::kFloat, bytes));
  if (Block* block = was_empty ? block_of(storage) : nullptr) block->role = kWeights;
}

// The first matrix product on a GPU leaves a cuBLAS workspace allocated, and so does the first in autograd's thread.
void reserve_blas_workspace(DeviceIndex device) {
  auto& workspace = g_blas_workspaces[2 * device + (torch::autograd::get_current_graph_task_id() >= 0)];
  if (C10_UNLIKELY(!workspace.load(std::memory_order_relaxed)))
    free_block(workspace.exchange(enter_block(g_blas_workspace_bytes, device, nullptr).release()));
}

Device device_of_pointer(const void* pointer) {
  auto holds = [&](Ledger& ledger) {
    for (Block* block = ledger.blocks; block; block = block->next) {
      const char* begin = static_cast<const char*>(block->host.get());
      if (begin && pointer >= begin && pointer < begin + block->requested) return true;
    }
    return false;
  };
  for (DeviceIndex device = 0; device < device_count(); device++)
    if (with_ledger(device, holds)) return {kCuda, device};
  TORCH_CHECK(!pointer, "The specified pointer resides on host memory and is not registered with any CUDA device.");
  return {kCuda, current_device()};
}

struct GpuAllocator final : compat::AllocatorInterface {
  c10::DataPtr allocate(size_t bytes) override {
    DeviceIndex device = resolve(-1);
    if (!bytes) return relabel({}, 0, device, nullptr);
    BlockPointer block = enter_block(bytes, device, here());
    try {
      return back_with(std::move(block), allocate_host(bytes, nullptr));
    } catch (const c10::Error&) {
      ask("host_is_full", {});
      throw;
    }
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override { note_recorded_stream(pointer, stream); }
  void emptyCache(compat::PoolId) override {
    forget_freed_blocks();
    for (DeviceIndex device = 0; device < kMaxGpus; device++)
      with_ledger(device, [](Ledger& ledger) { ledger.empty_cache(); });
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    return with_ledger(checked(device), [](Ledger& ledger) { return ledger.snapshot(); });
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    with_ledger(checked(device), [](Ledger& ledger) {
      ledger.each_stat([](auto& stat) { stat.reset_accumulated(); });
      ledger.stats.num_ooms = ledger.stats.num_alloc_retries = ledger.stats.num_device_alloc =
          ledger.stats.num_device_free = 0;
    });
  }
  void resetPeakStats(DeviceIndex device) override {
    with_ledger(checked(device), [](Ledger& ledger) { ledger.each_stat([](auto& stat) { stat.reset_peak(); }); });
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return with_ledger(resolve(device), [](Ledger& ledger) { return std::pair(ledger.unused(), ledger.capacity); });
  }

  static DeviceIndex checked(DeviceIndex device) {
    TORCH_CHECK(device >= 0 && device < device_count(), "Invalid device argument ", static_cast<int>(device),
                ": did you call init?");
    return device;
  }
};

compat::AllocatorInterface* gpu_allocator() {
  static auto* allocator = new GpuAllocator;
  return allocator;
}

}  // namespace drygpu
