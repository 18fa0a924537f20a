// Storages without values, for --shapes-only. A hollow storage is address space that no operator touches, so it costs
// no memory. Code that goes past the operators reads zeros there, never garbage.
#include <sys/mman.h>

#include "core.h"

namespace drygpu {

static size_t g_hollow_above = 0;  // bytes; 0 when the mode is off

// Programs branch on ids, masks and lengths, so these stay real up to a mask of 8,192 by 16,384 tokens.
constexpr size_t kLargestRealIntegers = 128 * kMiB;

static bool is_floating(c10::ScalarType dtype) { return c10::isFloatingType(dtype) || c10::isComplexType(dtype); }

// Whether a new storage gets no values. Integers that are computed from hollow tensors are not worth much room.
static bool is_large(c10::ScalarType dtype, size_t bytes, bool from_hollow = false) {
  size_t for_integers = std::max(g_hollow_above, from_hollow ? kMiB : kLargestRealIntegers);
  return g_hollow_above && bytes > (is_floating(dtype) ? g_hollow_above : for_integers);
}

// Quantized weights are integers too, and many. Once the GPUs hold this much in narrow ones, further ones are hollow.
constexpr size_t kMostRealWeights = 512 * kMiB;
static std::atomic<size_t> g_large_real_bytes{0};  // in blocks of more than 1 MiB

static bool is_one_weight_too_many(c10::ScalarType dtype, size_t bytes) {
  return bytes > kMiB && g_large_real_bytes > kMostRealWeights && dtype != at::kLong && dtype != at::kBool;
}

struct Hollow {
  void* data;
  size_t bytes;
  const Site* site;
  Values values = Values::kHollow;
};

static void free_hollow(void* context) {
  std::unique_ptr<Hollow> hollow(static_cast<Hollow*>(context));
  munmap(hollow->data, hollow->bytes);
}

static void* map_zeros(void* at, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* data = mmap(at, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (data == MAP_FAILED) ask("no_address_space", {static_cast<int64_t>(bytes)});
  return data;
}

static c10::DataPtr allocate_hollow(size_t bytes, const Site* site) {
  if (!bytes) return allocate_host(0, site);
  void* data = map_zeros(nullptr, bytes);
  return {data, new Hollow{data, bytes, site}, free_hollow, Device(c10::kCPU)};
}

// Gives back the pages that stand-ins were written to.
static void drop_pages(const c10::DataPtr& pointer) {
  if (Hollow* hollow = pointer.cast_context<Hollow>(free_hollow)) map_zeros(hollow->data, hollow->bytes);
}

static c10::Allocator* hollow_host_allocator() {
  struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override { return allocate_hollow(bytes, here()); }
    void copy_data(void*, const void*, size_t) const override {}
  };
  static auto* allocator = new Allocator;
  return allocator;
}

}  // namespace drygpu
