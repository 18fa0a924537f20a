// Work runs at once, so streams matter only for their order. Vector clocks record which work each stream, and
// the host, is sure to come after; an access that nothing orders is a race on a real GPU.
#include "core.h"

namespace drygpu {

// For each stream, how many of its epochs are known to be over. An epoch ends when something waits for it.
using Clock = std::map<StreamSlot, uint32_t>;

static std::atomic<uint32_t> g_epoch[kMaxGpus * kStreamsPerGpu];
static auto& g_stream_clocks = *new std::map<StreamSlot, Clock>;
static auto& g_host_clock = *new Clock;
static thread_local uint8_t t_stream[kMaxGpus];
static std::atomic<bool> g_stream_seen[kMaxGpus * kStreamsPerGpu];
static std::atomic<int> g_sync_debug_mode{0};
static std::atomic<bool> g_capturing[kMaxGpus * kStreamsPerGpu];

static StreamSlot slot_of(DeviceIndex device, c10::StreamId id) {
  TORCH_CHECK(id >= 0 && id < kStreamsPerGpu, "Unrecognized stream ", id, " on device ", static_cast<int>(device));
  auto slot = static_cast<StreamSlot>(device * kStreamsPerGpu + id);
  if (!g_stream_seen[slot].load(std::memory_order_relaxed)) g_stream_seen[slot] = true;
  return slot;
}

StreamSlot current_stream(DeviceIndex index) {
  return static_cast<StreamSlot>(index * kStreamsPerGpu + t_stream[index]);
}

static void merge(Clock& into, const Clock& from) {
  for (auto [stream, epochs] : from) into[stream] = std::max(into[stream], epochs);
}

static bool covers(const Clock& clock, const Access& access) {
  auto found = clock.find(access.stream);
  return found != clock.end() && found->second > access.epoch;
}

// The caller holds the clocks' mutex.
static bool comes_after(StreamSlot stream, const Access& access) {
  return stream == access.stream || covers(g_stream_clocks[stream], access) || covers(g_host_clock, access);
}

// Everything that is over once the work queued on this stream so far is.
static Clock end_epoch(StreamSlot stream) {
  std::lock_guard lock(fork_safe_mutex<Clock>());
  Clock clock = g_stream_clocks[stream];
  clock[stream] = ++g_epoch[stream];
  return clock;
}

static void stream_waits(StreamSlot waiter, const Clock& clock) {
  std::lock_guard lock(fork_safe_mutex<Clock>());
  merge(g_stream_clocks[waiter], clock);
}

static void host_waits(const Clock& clock) {
  {
    std::lock_guard lock(fork_safe_mutex<Clock>());
    merge(g_host_clock, clock);
  }
  forget_finished_copies();
  review_finished_uploads();
}

void stream_waits(StreamSlot waiter, StreamSlot source) { stream_waits(waiter, end_epoch(source)); }

void host_waits(StreamSlot stream) { host_waits(end_epoch(stream)); }

static void host_waits_for_device(DeviceIndex device) {
  Clock all = end_epoch(slot_of(device, 0));
  for (int slot = device * kStreamsPerGpu + 1; slot < (device + 1) * kStreamsPerGpu; slot++)
    if (g_stream_seen[slot]) merge(all, end_epoch(static_cast<StreamSlot>(slot)));
  host_waits(all);
}

static Clock host_clock() {
  std::lock_guard lock(fork_safe_mutex<Clock>());
  return g_host_clock;
}

static void refuse_if_capturing(StreamSlot stream) {
  if (g_capturing[stream]) throw_cuda_error(900, "operation not permitted when stream is capturing");
}

void debug_sync(StreamSlot stream) {
  refuse_if_capturing(stream);
  TORCH_CHECK(g_sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (g_sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

bool syncs_are_watched(StreamSlot stream) { return g_sync_debug_mode || g_capturing[stream]; }

// A view with gaps gets an empty range: another stream may rightly own what lies between its elements.
Access access_now(const Tensor& tensor, StreamSlot stream, const Site* site) {
  const auto* impl = tensor.unsafeGetTensorImpl();
  const char* begin =
      static_cast<const char*>(impl->unsafe_storage().data()) + impl->storage_offset() * impl->itemsize();
  size_t bytes = impl->is_non_overlapping_and_dense() ? impl->numel() * impl->itemsize() : 0;
  return {begin, begin + bytes, site, g_epoch[stream].load(std::memory_order_relaxed), stream};
}

static bool races(const Access& earlier, const Access& now) {
  if (std::max(earlier.begin, now.begin) >= std::min(earlier.end, now.end)) return false;
  std::lock_guard lock(fork_safe_mutex<Clock>());
  return !comes_after(now.stream, earlier);
}

DRYGPU_RARE static void check_order(Block& block, const Access& now, bool writes) {
  if (now.stream != block.home || block.loan) note_stream_use(block, now);
  bool after_write = races(block.write, now);
  if (!after_write && !(writes && races(block.read, now))) return;
  Access earlier = after_write ? block.write : block.read;
  ask("stream_race", {address_of(now.site), writes, now.stream % kStreamsPerGpu, address_of(earlier.site), after_write,
                      earlier.stream % kStreamsPerGpu, block.device});
}

void note_access(const Tensor& tensor, Block& block, bool writes, const Site* site) {
  StreamSlot stream = current_stream(block.device);
  auto by_another = [&](const Access& earlier) { return earlier.begin && earlier.stream != stream; };
  if (C10_UNLIKELY(stream != block.home || block.loan || by_another(block.write) || by_another(block.read)))
    check_order(block, access_now(tensor, stream, site), writes);
  (writes ? block.write : block.read) = access_now(tensor, stream, site);
}

}  // namespace drygpu
