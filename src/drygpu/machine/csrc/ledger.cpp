// One GPU's memory as CUDA's caching allocator would count it, with what it held at its peak and over time.
#include <chrono>
#include <deque>

#include "core.h"

namespace drygpu {

// One line of the allocator's history. cuda/memory_history.py has the same fields and actions.
struct HistoryEntry {
  enum Action : int64_t { kAlloc, kFree, kSegmentAlloc, kSegmentFree, kSegmentMap, kSegmentUnmap, kOutOfMemory };
  int64_t action, address, size, stream, microseconds, stack;
};

static size_t g_traces_kept = 0;

// The highest use in each stretch of allocations. When it is full, the stretches double in length.
class Timeline {
 public:
  struct Sample {
    size_t allocated = 0, reserved = 0;
    void raise(Sample to) { *this = {std::max(allocated, to.allocated), std::max(reserved, to.reserved)}; }
  };
  std::vector<Sample> samples;

  void add(Sample now) {
    if (!left_) {
      if (samples.size() == kMostSamples) halve();
      samples.emplace_back();
      left_ = stretch_;
    }
    left_--;
    samples.back().raise(now);
  }

 private:
  static constexpr size_t kMostSamples = 512;  // about one for each pixel of a chart
  size_t stretch_ = 1, left_ = 0;

  void halve() {
    for (size_t i = 0; i < kMostSamples / 2; i++) {
      samples[i] = samples[2 * i];
      samples[i].raise(samples[2 * i + 1]);
    }
    samples.resize(kMostSamples / 2);
    stretch_ *= 2;
  }
};

class Ledger {
 public:
  c10::CachingDeviceAllocator::DeviceStats stats;
  size_t capacity = 0;
  size_t allowance = 0;  // what CUDA and NCCL take, past the allocator
  double fraction = 1;
  Block* blocks = nullptr;
  std::deque<Pool> pools;
  std::deque<HistoryEntry> traces;
  Timeline timeline;
  size_t peak = 0;  // unlike the statistics' peak, the program cannot reset it

  size_t reserved() const { return stats.reserved_bytes[kAll].current; }
  size_t allocated() const { return stats.allocated_bytes[kAll].current; }
  size_t unused() const { return capacity - std::min(capacity, reserved() + allowance); }
  size_t allowed() const { return static_cast<size_t>(static_cast<double>(capacity) * fraction); }

  static size_t rounded(size_t bytes) { return round_up(bytes, 512); }

  // False when it does not fit.
  bool add(Block& block) {
    size_t size = rounded(block.requested);
    Pool& pool = pool_of(block.home, Pool::is_small(size));
    Extent* extent = pool.best_fit(size);
    if (!extent && !(extent = grow(pool, size, block.stack))) {
      stats.num_alloc_retries++;
      empty_cache();
      if (!(extent = grow(pool, size, block.stack))) {
        trace(HistoryEntry::kOutOfMemory, 0, block.requested, pool, block.stack);
        return false;
      }
    }
    pool.take(extent, size);
    extent->block = &block;
    block.extent = extent;
    block.size = extent->size;
    for (size_t row : {kAll, row_of(pool)}) {
      stats.allocation[row].increase(1);
      stats.allocated_bytes[row].increase(block.size);
      stats.requested_bytes[row].increase(block.requested);
    }
    if ((block.next = blocks)) blocks->previous = &block;
    blocks = &block;
    block.number = ++entered_;
    if (allocated() > peak) {
      peak = allocated();
      entered_at_peak_ = entered_;
      freed_since_peak_.clear();
    }
    timeline.add({allocated(), reserved()});
    trace(HistoryEntry::kAlloc, extent->address, block.requested, pool, block.stack);
    return true;
  }

  void remove(Block& block) {
    (block.previous ? block.previous->next : blocks) = block.next;
    if (block.next) block.next->previous = block.previous;
    Pool& pool = *block.extent->pool;
    for (size_t row : {kAll, row_of(pool)}) {
      stats.allocation[row].decrease(1);
      stats.allocated_bytes[row].decrease(block.size);
      stats.requested_bytes[row].decrease(block.requested);
    }
    if (block.number <= entered_at_peak_) freed_since_peak_.push_back({block.site, block.role, block.size});
    trace(HistoryEntry::kFree, block.extent->address, block.requested, pool, block.stack);
    pool.put(block.extent, Extent::kFree);
  }

  DRYGPU_RARE void empty_cache() {
    for (Pool& pool : pools)
      pool.release_free([&](uint64_t address, size_t size, bool whole) {
        for (size_t row : {kAll, row_of(pool)}) {
          stats.segment[row].decrease(whole);
          stats.reserved_bytes[row].decrease(size);
        }
        stats.num_device_free++;
        trace(whole ? HistoryEntry::kSegmentFree : HistoryEntry::kSegmentUnmap, address, size, pool, 0);
      });
  }

  struct Holding {
    const Site* site;
    Role role;
    size_t size;
  };

  // Each block has the role that it was last given, which is often learnt only after the peak.
  std::vector<Holding> held_at_peak() const {
    std::vector<Holding> held = freed_since_peak_;
    for (const Block* block = blocks; block; block = block->next)
      if (block->number <= entered_at_peak_) held.push_back({block->site, block->role, block->size});
    return held;
  }

  c10::CachingDeviceAllocator::DeviceStats snapshot() const {
    auto copy = stats;
    copy.active = stats.allocation;
    copy.active_bytes = stats.allocated_bytes;
    copy.max_split_size = static_cast<int64_t>(g_max_split_size);
    for (const Pool& pool : pools)
      for (const Extent* extent : pool.free_extents()) {
        if (extent->expandable || (!extent->before && !extent->after)) continue;
        for (size_t row : {kAll, row_of(pool)}) {
          copy.inactive_split[row].increase(1);
          copy.inactive_split_bytes[row].increase(extent->size);
        }
      }
    return copy;
  }

  template <class Visit>
  void each_stat(Visit visit) {
    for (auto* row :
         {&stats.allocation, &stats.segment, &stats.allocated_bytes, &stats.reserved_bytes, &stats.requested_bytes})
      for (auto& stat : *row) visit(stat);
  }

 private:
  static constexpr size_t kAll = 0, kSmall = 1, kLarge = 2;

  uint64_t next_address_ = uint64_t{1} << 40;  // not 0, which torch's viewer takes for no address
  uint64_t entered_ = 0, entered_at_peak_ = 0;
  std::vector<Holding> freed_since_peak_;
  std::array<std::array<Pool*, 2>, kStreamsPerGpu> pool_by_stream_{};

  static size_t row_of(const Pool& pool) { return pool.small ? kSmall : kLarge; }

  Pool& pool_of(StreamSlot stream, bool small) {
    Pool*& pool = pool_by_stream_[stream % kStreamsPerGpu][small];
    return pool ? *pool : *(pool = &pools.emplace_back(stream, small));
  }

  Extent* add_segment(Pool& pool, size_t size, bool expandable) {
    uint64_t address = round_up(next_address_, pool.page_size());
    next_address_ = address + size;
    return pool.add_segment(address, size, expandable);
  }

  // A free extent of at least `size` in memory that is reserved for it now, or null if the GPU has too little.
  DRYGPU_RARE Extent* grow(Pool& pool, size_t size, int64_t stack) {
    if (size > capacity) return nullptr;
    bool expands = g_expandable_segments;
    if (expands && !pool.room_to_grow(size).first)  // torch sets aside addresses for 9/8 of the GPU
      add_segment(pool, round_up(capacity + capacity / 8, pool.page_size()), true);
    auto [place, bytes] =
        expands ? pool.room_to_grow(size) : std::pair<Extent*, size_t>(nullptr, Pool::segment_size(size));
    if (bytes > unused() || reserved() + bytes > allowed()) return nullptr;
    for (size_t row : {kAll, row_of(pool)}) {
      stats.segment[row].increase(!expands);
      stats.reserved_bytes[row].increase(bytes);
    }
    stats.num_device_alloc++;
    uint64_t first_page = !expands ? 0 : (place->state == Extent::kUnmapped ? place : place->after)->address;
    Extent* extent = expands ? pool.map_pages(place, size) : add_segment(pool, bytes, false);
    trace(expands ? HistoryEntry::kSegmentMap : HistoryEntry::kSegmentAlloc, expands ? first_page : extent->address,
          bytes, pool, stack);
    return extent;
  }

  void trace(HistoryEntry::Action action, uint64_t address, size_t size, const Pool& pool, int64_t stack) {
    if (C10_UNLIKELY(g_traces_kept)) keep_trace(action, address, size, pool, stack);
  }

  DRYGPU_RARE void keep_trace(HistoryEntry::Action action, uint64_t address, size_t size, const Pool& pool,
                              int64_t stack) {
    auto now = std::chrono::system_clock::now().time_since_epoch();
    traces.push_back({action, static_cast<int64_t>(address), static_cast<int64_t>(size), pool.stream % kStreamsPerGpu,
                      std::chrono::duration_cast<std::chrono::microseconds>(now).count(), stack});
    while (traces.size() > g_traces_kept) traces.pop_front();
  }
};

}  // namespace drygpu
