// Where CUDA's caching allocator would put each block: its two pools for each stream, and its segments, fixed or
// expandable. Only sizes and made-up addresses are kept here.
#include "core.h"

namespace drygpu {

constexpr size_t kMiB = 1 << 20;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

struct Pool;

// A piece of a segment. Only an expandable segment has unmapped ones.
struct Extent {
  enum State : uint8_t { kFree, kUsed, kUnmapped };

  size_t size;
  uint64_t address;
  Pool* pool;
  State state = kFree;
  bool expandable = false;
  Extent *before = nullptr, *after = nullptr;
  const Block* block = nullptr;
};

// The settings of PYTORCH_CUDA_ALLOC_CONF that are replayed.
static bool g_expandable_segments = false;
static size_t g_max_split_size = SIZE_MAX;

// The small or the large blocks of one stream.
struct Pool {
  StreamSlot stream;
  bool small;
  std::vector<Extent*> segments;  // the first extent of each

  // The sizes below are those of c10/core/AllocatorConfig.h.
  static bool is_small(size_t size) { return size <= kMiB; }
  static size_t segment_size(size_t size) {
    return is_small(size) ? 2 * kMiB : size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
  }
  size_t page_size() const { return small ? 2 * kMiB : 20 * kMiB; }
  const std::vector<Extent*>& free_extents() const { return free_; }

  // The smallest free extent that holds `size`, or null.
  Extent* best_fit(size_t size) const {
    auto found = std::ranges::partition_point(free_, [&](const Extent* extent) { return extent->size < size; });
    if (g_expandable_segments) {  // one that could grow counts as that large, so that it is used last
      auto reach = [](const Extent* extent) {
        return extent->size + (extent->after && extent->after->state == Extent::kUnmapped ? extent->after->size : 0);
      };
      while (free_.end() - found > 1 && reach(found[1]) < reach(found[0])) ++found;
    }
    if (found == free_.end()) return nullptr;
    bool wasteful = (*found)->size >= (size < g_max_split_size ? g_max_split_size : size + 20 * kMiB);
    return wasteful ? nullptr : *found;
  }

  void take(Extent* extent, size_t size) {
    unlist(extent);
    size_t rest = extent->size - size;
    if (small || extent->expandable ? rest >= 512 : rest > kMiB && size < g_max_split_size) enlist(split(extent, size));
    extent->state = Extent::kUsed;
  }

  // Gives an unlisted extent a state, and joins it to the neighbours that have that state too.
  Extent* put(Extent* extent, Extent::State state) {
    extent->state = state;
    extent->block = nullptr;
    if (extent->after && extent->after->state == state) {
      if (state == Extent::kFree) unlist(extent->after);
      join_next(extent);
    }
    if (extent->before && extent->before->state == state) {
      extent = extent->before;
      if (state == Extent::kFree) unlist(extent);
      join_next(extent);
    }
    if (state == Extent::kFree) enlist(extent);
    return extent;
  }

  Extent* add_segment(uint64_t address, size_t size, bool expandable) {
    segments.push_back(new Extent{size, address, this, Extent::kFree, expandable});
    return put(segments.back(), expandable ? Extent::kUnmapped : Extent::kFree);
  }

  // The first place in an expandable segment where `size` fits once pages are mapped, and the bytes of those pages.
  std::pair<Extent*, size_t> room_to_grow(size_t size) const {
    for (Extent* segment : segments)
      for (Extent* first = segment; first && segment->expandable; first = first->after) {
        size_t covered = 0, unmapped = 0;
        for (Extent* each = first; each && each->state != Extent::kUsed && covered < size; each = each->after) {
          bool mapped = each->state == Extent::kFree;
          size_t part = mapped ? each->size : std::min(each->size, round_up(size - covered, page_size()));
          covered += part;
          unmapped += mapped ? 0 : part;
        }
        if (covered >= size && unmapped) return {first, unmapped};
      }
    return {nullptr, 0};
  }

  Extent* map_pages(Extent* first, size_t size) {
    while (first->state == Extent::kUnmapped || first->size < size) {
      bool at_start = first->state == Extent::kUnmapped;
      Extent* pages = at_start ? first : first->after;
      size_t wanted = round_up(size - (at_start ? 0 : first->size), page_size());
      if (wanted < pages->size) split(pages, wanted);
      first = put(pages, Extent::kFree);
    }
    return first;
  }

  // Drops the free segments and pages, and calls `released(address, size, is a whole segment)` for each.
  template <class Released>
  void release_free(Released released) {
    for (Extent* extent : std::vector(free_)) {
      if (extent->expandable) {
        uint64_t begin = round_up(extent->address, page_size());
        uint64_t end = (extent->address + extent->size) / page_size() * page_size();
        if (begin >= end) continue;
        unlist(extent);
        if (end < extent->address + extent->size) enlist(split(extent, end - extent->address));
        if (begin > extent->address) enlist(std::exchange(extent, split(extent, begin - extent->address)));
        put(extent, Extent::kUnmapped);
        released(begin, end - begin, false);
      } else if (!extent->before && !extent->after) {
        unlist(extent);
        std::erase(segments, extent);
        released(extent->address, extent->size, true);
        unused_.push_back(extent);
      }
    }
  }

  Pool(StreamSlot stream, bool small) : stream(stream), small(small) {}

 private:
  std::vector<Extent*> free_;    // by size and then address. There are few, so a vector is faster than a tree
  std::vector<Extent*> unused_;  // objects to reuse: nearly every block splits one off

  std::vector<Extent*>::iterator place_of(const Extent* extent) {
    return std::ranges::partition_point(free_, [&](const Extent* other) {
      return std::tie(other->size, other->address) < std::tie(extent->size, extent->address);
    });
  }
  void enlist(Extent* extent) { free_.insert(place_of(extent), extent); }
  void unlist(Extent* extent) { free_.erase(place_of(extent)); }

  // Cuts an unlisted extent down to `size`, and returns the rest, unlisted.
  Extent* split(Extent* extent, size_t size) {
    if (unused_.empty()) unused_.push_back(new Extent{});
    Extent* rest = unused_.back();
    unused_.pop_back();
    *rest = {extent->size - size, extent->address + size, this, extent->state, extent->expandable, extent,
             extent->after};
    if (rest->after) rest->after->before = rest;
    extent->after = rest;
    extent->size = size;
    return rest;
  }

  void join_next(Extent* extent) {
    Extent* next = unused_.emplace_back(extent->after);
    extent->size += next->size;
    if ((extent->after = next->after)) extent->after->before = extent;
  }
};

}  // namespace drygpu
