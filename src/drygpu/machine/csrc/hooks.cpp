// The slots that torch keeps for a CUDA backend, besides the guard and the allocator.
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "core.h"

namespace drygpu {

// cuDNN is denied here, so that composite operators choose the native kernels. Python still reports it.
struct Hooks final : compat::HooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return device_count() > 0; }
  bool hasCUDART() const override { return true; }
  bool hasCuBLASLt() const override { return true; }
  bool hasCuSOLVER() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index >= 0 && index < kMaxGpus && g_used[index]; }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
  long versionCUDART() const override { return 13000; }
  std::string showConfig() const override { return "  - CUDA: virtual devices, by drygpu\n"; }

  int getNumGPUs() const override { return device_count(); }
  DeviceIndex deviceCount() const override { return static_cast<DeviceIndex>(device_count()); }
  DeviceIndex current_device() const override { return t_device; }
  DeviceIndex getCurrentDevice() const override { return t_device; }
  void deviceSynchronize(DeviceIndex index) const override { Guard().synchronizeDevice(index); }

  c10::Allocator* getCUDADeviceAllocator() const override { return gpu_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  Device getDeviceFromPtr(void* pointer) const override { return device_of_pointer(pointer); }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }

  static inline int64_t plan_cache_limit[kMaxGpus];  // 0 stands for the default
  int64_t cuFFTGetPlanCacheMaxSize(DeviceIndex index) const override { return plan_cache_limit[resolve(index)] + 4096; }
  void cuFFTSetPlanCacheMaxSize(DeviceIndex index, int64_t size) const override {
    plan_cache_limit[resolve(index)] = size - 4096;
  }
  int64_t cuFFTGetPlanCacheSize(DeviceIndex) const override { return 0; }
  void cuFFTClearPlanCache(DeviceIndex) const override {}
};

// The profiler's "CUDA time" is the host's.
struct ProfilerStubs final : torch::profiler::impl::ProfilerStubs {
  using Event = torch::profiler::impl::ProfilerVoidEventStub;

  void record(DeviceIndex* device, Event* event, int64_t* nanoseconds) const override {
    int64_t now = c10::getTime();
    if (device) *device = t_device;
    if (nanoseconds) *nanoseconds = now;
    *event = std::make_shared<int64_t>(now);
  }
  float elapsed(const Event* start, const Event* end) const override {
    return static_cast<float>(*static_cast<int64_t*>(end->get()) - *static_cast<int64_t*>(start->get())) / 1e3f;
  }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> action) const override {
    for (int device = 0; device < device_count(); device++) action(device);
  }
  void synchronize() const override {}
};

// DDP's reducer refuses a device type that has no timer.
struct ReducerTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    auto from = getTimestamp(start), to = getTimestamp(end);
    return from && to && *to >= *from ? std::optional(*to - *from) : std::nullopt;
  }
};

static int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const std::optional<Tensor>& mask, double dropout, bool causal, std::optional<double>,
                                bool grouped) {
  IValue answer = ask("attention_backend", {query, key, value, mask, dropout, causal, grouped});
  throw_if_refusal(answer);
  return answer.toInt();
}

static void install_hooks() {
  // torch has cached its hooks object by now. Both classes are a bare vtable pointer, so ours is built over it.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  // torch allows one accelerator, and every macOS wheel has MPS. The bare interface answers as a build without it.
  new (const_cast<at::MPSHooksInterface*>(&at::detail::getMPSHooks())) at::MPSHooksInterface;
  c10::impl::DeviceGuardImplRegistrar{kCuda, new Guard};
  c10::SetAllocator(kCuda, gpu_allocator(), UINT8_MAX);
  c10::SetAllocator(c10::kCPU, new HostAllocator, 1);
  torch::profiler::impl::registerCUDAMethods(new ProfilerStubs);
  c10d::TimerRegistry()->Register(
      kCuda, [](Device) { return std::make_unique<ReducerTimer>(); }, c10::REGISTRY_PREFERRED);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  compat::add_reduce_op_method();
}

}  // namespace drygpu
