// Every difference between releases of torch that the core meets. compat.py has those that Python meets.
// Nothing here tests a version number, because a pre-release build lies somewhere between two releases.
#pragma once

#include <ATen/core/builtin_function.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/custom_class.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

// Stand-ins for names that older releases lack. Each comment gives the first release that has the name.
namespace stand_ins {

using MempoolId_t = std::pair<unsigned long long, unsigned long long>;  // 2.9
using DeviceAllocator = c10::Allocator;                                 // 2.9

struct AcceleratorError : c10::Error {  // 2.8
  AcceleratorError(c10::SourceLocation where, int, const std::string& message) : Error(where, message) {}
};

inline bool g_in_bad_fork = false;
inline bool is_device_in_bad_fork(c10::DeviceType) { return g_in_bad_fork; }  // 2.8
inline void register_fork_handler_for_device_init(c10::DeviceType) {          // 2.8
  [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] {
    g_in_bad_fork = true;
    torch::utils::set_requires_device_init(c10::kCUDA, true);
  });
}

}  // namespace stand_ins

// Inside torch's namespaces a name means torch's own if there is one, and otherwise the stand-in.
namespace c10::CachingAllocator {}
namespace c10::CachingDeviceAllocator::resolved {
using namespace stand_ins;
using namespace c10::CachingAllocator;
using PoolId = MempoolId_t;
using Allocator = DeviceAllocator;
using CudaError = AcceleratorError;
inline std::string size_text(size_t bytes) { return format_size(bytes); }  // it changed namespace in 2.7
}  // namespace c10::CachingDeviceAllocator::resolved
namespace torch::utils::resolved {
using namespace stand_ins;
inline bool in_bad_fork() { return is_device_in_bad_fork(c10::kCUDA); }
inline void deny_cuda_to_forks() { register_fork_handler_for_device_init(c10::kCUDA); }
}  // namespace torch::utils::resolved

namespace drygpu::compat {

using namespace c10::CachingDeviceAllocator::resolved;
using namespace torch::utils::resolved;

// torch's interfaces with the methods that later releases added, so that the core can say `override` on all.
struct AllocatorInterface : Allocator {
  virtual bool initialized() = 0;  // these six came in 2.9
  virtual void recordStream(const c10::DataPtr&, c10::Stream) = 0;
  virtual void emptyCache(PoolId) = 0;
  virtual c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) = 0;
  virtual void resetAccumulatedStats(c10::DeviceIndex) = 0;
  virtual void resetPeakStats(c10::DeviceIndex) = 0;
  virtual std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) = 0;  // 2.10
};

struct GuardInterface : c10::impl::DeviceGuardImplInterface {
  // In 2.6, getStream and exchangeStream are noexcept.
  static constexpr bool kStreamsNoexcept =
      noexcept(std::declval<DeviceGuardImplInterface&>().getStream(std::declval<c10::Device>()));
  virtual void* getStreamNativeHandle(const c10::Stream) const = 0;           // 2.11
  virtual bool isStreamCapturing(const c10::Stream&) const = 0;               // 2.12
  virtual void waitStream(const c10::Stream&, const c10::Stream&) const = 0;  // 2.15
};

struct HooksInterface : at::CUDAHooksInterface {
  virtual bool isBuilt() const = 0;              // 2.7
  virtual bool isAvailable() const = 0;          // 2.7
  virtual long versionRuntimeCuDNN() const = 0;  // 2.9
};

// A c10d operator gets its ReduceOp boxed, and before 2.10 the box has no method that tells Python which one it is.
inline void add_reduce_op_method() {
  c10::ClassTypePtr type = torch::getCustomClass("__torch__.torch.classes.c10d.ReduceOp");
  if (!type || type->findMethod("op")) return;
  c10::FunctionSchema schema("op", "", {c10::Argument("self", type)}, {c10::Argument("", c10::IntType::get())});
  type->addMethod(
      new torch::jit::BuiltinOpFunction(c10::QualifiedName(*type->name(), "op"), schema, [](c10::Stack& stack) {
        stack.back() = static_cast<int64_t>(stack.back().toCustomClass<c10d::ReduceOp>()->op_);
      }));
}

}  // namespace drygpu::compat
