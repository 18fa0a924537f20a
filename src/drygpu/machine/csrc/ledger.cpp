// One GPU's memory as CUDA's caching allocator would count it. Only sizes are kept here; the bytes are the host's.
// The large pool is replayed block by block. The small pool is taken to be free of fragmentation.
#include <set>

#include "core.h"

namespace drygpu {

constexpr size_t kMiB = 1 << 20;

// A piece of a large segment.
struct Extent {
  size_t size;
  uint64_t address;
  bool used = false;
  Extent *before = nullptr, *after = nullptr;
};

class Ledger {
 public:
  c10::CachingDeviceAllocator::DeviceStats stats;
  size_t capacity = 0;
  double fraction = 1;
  Block* blocks = nullptr;

  size_t reserved() const { return stats.reserved_bytes[kAll].current; }
  size_t allocated() const { return stats.allocated_bytes[kAll].current; }
  size_t allowed() const { return static_cast<size_t>(static_cast<double>(capacity) * fraction); }

  static size_t rounded(size_t bytes) { return round_up(bytes, 512); }
  static size_t segment_size(size_t size) {
    return size <= kMiB ? 2 * kMiB : size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
  }

  // False when it does not fit.
  bool add(Block& block) {
    block.size = rounded(block.requested);
    if (block.size > kMiB) {
      if (!(block.extent = take_extent(block.size))) return false;
      block.size = block.extent->size;
    } else if (stats.allocated_bytes[kSmall].current + static_cast<int64_t>(block.size) >
                   stats.reserved_bytes[kSmall].current &&
               !reserve(kSmall, 2 * kMiB)) {
      return false;
    }
    for (size_t pool : {kAll, block.extent ? kLarge : kSmall}) {
      stats.allocation[pool].increase(1);
      stats.allocated_bytes[pool].increase(block.size);
      stats.requested_bytes[pool].increase(block.requested);
    }
    if ((block.next = blocks)) blocks->previous = &block;
    blocks = &block;
    return true;
  }

  void remove(Block& block) {
    (block.previous ? block.previous->next : blocks) = block.next;
    if (block.next) block.next->previous = block.previous;
    for (size_t pool : {kAll, block.extent ? kLarge : kSmall}) {
      stats.allocation[pool].decrease(1);
      stats.allocated_bytes[pool].decrease(block.size);
      stats.requested_bytes[pool].decrease(block.requested);
    }
    if (block.extent) give_back(block.extent);
  }

  void empty_cache() {
    std::erase_if(spare_, [this](Extent* extent) {
      if (extent->before || extent->after) return false;
      release(kLarge, extent->size);
      delete extent;
      return true;
    });
    while (stats.reserved_bytes[kSmall].current - stats.allocated_bytes[kSmall].current >=
           static_cast<int64_t>(2 * kMiB))
      release(kSmall, 2 * kMiB);
  }

  c10::CachingDeviceAllocator::DeviceStats snapshot() const {
    auto copy = stats;
    copy.active = stats.allocation;
    copy.active_bytes = stats.allocated_bytes;
    copy.max_split_size = -1;
    for (const Extent* extent : spare_) {
      if (!extent->before && !extent->after) continue;
      for (size_t pool : {kAll, kLarge}) {
        copy.inactive_split[pool].increase(1);
        copy.inactive_split_bytes[pool].increase(extent->size);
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

  struct Smaller {
    bool operator()(const Extent* a, const Extent* b) const {
      return std::tie(a->size, a->address) < std::tie(b->size, b->address);
    }
  };
  std::set<Extent*, Smaller> spare_;
  uint64_t next_address_ = 0;

  static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

  bool reserve(size_t own_pool, size_t bytes) {
    if (reserved() + bytes > allowed()) {
      stats.num_alloc_retries++;
      empty_cache();
      if (reserved() + bytes > allowed()) return false;
    }
    for (size_t pool : {kAll, own_pool}) {
      stats.segment[pool].increase(1);
      stats.reserved_bytes[pool].increase(bytes);
    }
    stats.num_device_alloc++;
    return true;
  }

  void release(size_t own_pool, size_t bytes) {
    for (size_t pool : {kAll, own_pool}) {
      stats.segment[pool].decrease(1);
      stats.reserved_bytes[pool].decrease(bytes);
    }
    stats.num_device_free++;
  }

  Extent* take_extent(size_t size) {
    Extent wanted{size, 0};
    Extent* extent;
    if (auto best = spare_.lower_bound(&wanted); best != spare_.end()) {
      extent = spare_.extract(best).value();
    } else {
      if (!reserve(kLarge, segment_size(size))) return nullptr;
      extent = new Extent{segment_size(size), next_address_};
      next_address_ += extent->size;
    }
    if (extent->size - size > kMiB) {
      auto* rest = new Extent{extent->size - size, extent->address + size, false, extent, extent->after};
      if (rest->after) rest->after->before = rest;
      extent->after = rest;
      extent->size = size;
      spare_.insert(rest);
    }
    extent->used = true;
    return extent;
  }

  void give_back(Extent* extent) {
    extent->used = false;
    if (extent->after && !extent->after->used) {
      spare_.erase(extent->after);
      swallow_next(extent);
    }
    if (extent->before && !extent->before->used) {
      extent = extent->before;
      spare_.erase(extent);
      swallow_next(extent);
    }
    spare_.insert(extent);
  }

  static void swallow_next(Extent* extent) {
    std::unique_ptr<Extent> next(extent->after);
    extent->size += next->size;
    if ((extent->after = next->after)) extent->after->before = extent;
  }
};

}  // namespace drygpu
