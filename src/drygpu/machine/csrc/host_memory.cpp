// The CPU allocator, replaced by one that keeps the user's line in front of every block.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "core.h"

namespace drygpu {

constinit thread_local DeviceIndex t_computing_for = -1;
constinit thread_local bool t_computes = false;

// How --shapes-only stops a kernel. It is no std::exception, which some kernels catch to try another way.
struct AllocationTooLarge {};
static constinit thread_local size_t t_largest_allocation = SIZE_MAX;

struct HostHeader {
  const Site* site;
  void* allocation;
  bool small, profiled;
  Values values;
};

static HostHeader& header_of(void* data) { return static_cast<HostHeader*>(data)[-1]; }

static void free_host(void* data) {
  if (!data) return;
  HostHeader header = header_of(data);
  if (header.profiled) c10::profiledCPUMemoryReporter().Delete(data);
  header.small ? std::free(header.allocation) : c10::free_cpu(header.allocation);
}

c10::DataPtr allocate_host(size_t bytes, const Site* site) {
  if (!bytes) return {nullptr, nullptr, free_host, Device(c10::kCPU)};
  constexpr size_t kAlignment = 64;
  bool small = bytes < 4096;  // aligning by hand is cheaper than posix_memalign, which pays for the header
  void* allocation = small ? std::malloc(bytes + sizeof(HostHeader) + kAlignment) : c10::alloc_cpu(bytes + kAlignment);
  if (!allocation) throw std::bad_alloc();
  auto address = reinterpret_cast<uintptr_t>(allocation) + sizeof(HostHeader);
  void* data = reinterpret_cast<void*>((address + kAlignment - 1) & ~(kAlignment - 1));
  header_of(data) = {site, allocation, small, false, Values::kReal};
  return {data, data, free_host, Device(c10::kCPU)};
}

const Site* host_site(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == free_host && pointer.get_context() ? header_of(pointer.get_context()).site : nullptr;
}

struct HostAllocator final : c10::Allocator {
  DRYGPU_HOT c10::DataPtr allocate(size_t bytes) override {
    if (C10_UNLIKELY(t_computes && bytes > t_largest_allocation)) throw AllocationTooLarge();
    if (t_computing_for >= 0) {  // a result, which gets its line when it is adopted, or a temporary
      refuse_if_hopeless(bytes, t_computing_for);
      return allocate_host(bytes, nullptr);
    }
    c10::DataPtr pointer = allocate_host(bytes, here());
    if (bytes && c10::memoryProfilingEnabled()) {
      header_of(pointer.get()).profiled = true;
      c10::profiledCPUMemoryReporter().New(pointer.get(), bytes);
    }
    return pointer;
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_host; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace drygpu
