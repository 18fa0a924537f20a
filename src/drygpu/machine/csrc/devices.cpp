// Which GPUs exist, which is current, and whether one can still be used.
#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "core.h"

namespace drygpu {

static int g_installed_gpus = 0;
static std::atomic<bool> g_asserted[kMaxGpus];
static bool g_forked_after_init = false;
static thread_local DeviceIndex t_device = 0;
static thread_local bool t_used_gpu = false;

// The physical indices that CUDA_VISIBLE_DEVICES selects now. A bad entry ends the list; a repeat empties it.
static std::vector<int> read_visible_devices() {
  std::vector<int> visible;
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) {
    for (int i = 0; i < g_installed_gpus; i++) visible.push_back(i);
    return visible;
  }
  std::istringstream entries(variable);
  for (std::string entry; std::getline(entries, entry, ',');) {
    bool uuid = entry.starts_with("GPU-");  // a virtual GPU's UUID begins with its index
    const char* digits = entry.c_str() + (uuid ? 4 : 0);
    char* end = nullptr;
    long index = std::strtol(digits, &end, uuid ? 16 : 10);
    if (end == digits || index < 0 || index >= g_installed_gpus) break;
    if (std::ranges::count(visible, index)) return {};
    visible.push_back(static_cast<int>(index));
  }
  return visible;
}

// Like the driver, read the variable at the first use and never again.
static const std::vector<int>& visible_devices() {
  static const auto& visible = *new std::vector<int>(read_visible_devices());
  return visible;
}

int device_count() { return static_cast<int>(visible_devices().size()); }

DeviceIndex current_device() { return t_device; }

void throw_cuda_error(int code, const char* text) {
  std::string message = c10::str("CUDA error: ", text, "\n");
  if (code == 101) message += "GPU device may be out of range, do you have enough GPUs?\n";
  message +=
      "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might "
      "be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n";
  throw compat::CudaError({__func__, __FILE__, __LINE__}, code, message);
}

DeviceIndex resolve(DeviceIndex index) {
  if (index == -1) index = t_device;
  if (C10_UNLIKELY(index < 0 || index >= device_count())) {
    TORCH_CHECK(device_count() > 0, "No CUDA GPUs are available");
    throw_cuda_error(101, "invalid device ordinal");
  }
  return index;
}

void set_device(DeviceIndex index) { t_device = resolve(index); }

void throw_device_assert(DeviceIndex index) {
  g_asserted[index] = true;
  throw_cuda_error(710, "device-side assert triggered");
}

bool thread_used_gpu() { return t_used_gpu; }

void check_usable(DeviceIndex index) {
  t_used_gpu = true;
  if (C10_UNLIKELY(g_forked_after_init)) throw_cuda_error(3, "initialization error");
  if (C10_UNLIKELY(g_asserted[index].load(std::memory_order_relaxed))) throw_device_assert(index);
}

}  // namespace drygpu
