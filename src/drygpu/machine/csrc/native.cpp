// The few kernels that cannot be borrowed from the CPU: allocation, copies and storage.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_cpu_dispatch.h>
#include <ATen/ops/as_strided_cpu_dispatch.h>
#include <ATen/ops/empty_cpu_dispatch.h>
#include <ATen/ops/view_cpu_dispatch.h>
#include <c10/util/strides.h>

#include "core.h"

namespace drygpu {

constexpr c10::DispatchKeySet kCudaKeys(DispatchKey::CUDA);

static Device target(std::optional<Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return {kCuda, resolve(device ? device->index() : -1)};
}

static bool is_large_tensor(c10::SymIntArrayRef size, std::optional<c10::ScalarType> dtype) {
  if (C10_LIKELY(!g_hollow_above)) return false;
  size_t bytes = c10::elementSize(c10::dtype_or_default(dtype));
  for (int64_t length : C10_AS_INTARRAYREF_SLOW(size)) bytes *= length;
  return is_large(c10::dtype_or_default(dtype), bytes) || is_one_weight_too_many(c10::dtype_or_default(dtype), bytes);
}

static c10::Allocator* allocator_for(c10::SymIntArrayRef size, std::optional<c10::ScalarType> dtype) {
  return is_large_tensor(size, dtype) ? hollow_gpu_allocator() : gpu_allocator();
}

// Deterministic mode fills new memory, and the CPU's `empty` knows with what.
static Tensor filled_if_asked(Tensor tensor) {
  const auto& context = at::globalContext();
  if (C10_UNLIKELY(context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory() &&
                   tensor.numel() && !is_hollow(tensor))) {
    Tensor fill =
        at::cpu::empty({static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize())}, tensor.scalar_type());
    std::memcpy(tensor.storage().mutable_data(), fill.const_data_ptr(), fill.nbytes());
  }
  return tensor;
}

static Tensor empty(c10::SymIntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                    std::optional<Device> device, std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  c10::DeviceGuard guard(target(device, pinned));
  return filled_if_asked(at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(size), allocator_for(size, dtype), kCudaKeys,
                                                   c10::dtype_or_default(dtype), format));
}

static Tensor empty_strided(c10::SymIntArrayRef size, c10::SymIntArrayRef stride, std::optional<c10::ScalarType> dtype,
                            std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool> pinned) {
  c10::DeviceGuard guard(target(device, pinned));
  return filled_if_asked(at::detail::empty_strided_generic(C10_AS_INTARRAYREF_SLOW(size),
                                                           C10_AS_INTARRAYREF_SLOW(stride), allocator_for(size, dtype),
                                                           kCudaKeys, c10::dtype_or_default(dtype)));
}

static Tensor zero_tensor(c10::SymIntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                          std::optional<Device> device, std::optional<bool> pinned) {
  c10::Storage nothing({}, 0, c10::DataPtr(nullptr, target(device, pinned)), nullptr, false);
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(nothing),
                                                           kCudaKeys | c10::DispatchKeySet(DispatchKey::ZeroTensor),
                                                           c10::scalarTypeToTypeMeta(c10::dtype_or_default(dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(C10_AS_INTARRAYREF_SLOW(size));
  tensor.storage().set_nbytes(tensor.nbytes());
  return tensor;
}

static Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta() || to.is_same(from)) return to;
  auto device = static_cast<DeviceIndex>(to.is_cuda() ? to.get_device() : from.get_device());
  StreamSlot stream = current_stream(device);
  check_usable(device);
  if (!to.numel() && !from.numel()) return to;

  // A copy between GPUs comes after the current streams of both, and before what either does next.
  bool between_gpus = to.is_cuda() && from.is_cuda() && from.get_device() != device;
  StreamSlot source = between_gpus ? current_stream(static_cast<DeviceIndex>(from.get_device())) : stream;
  if (between_gpus) {
    check_usable(static_cast<DeviceIndex>(from.get_device()));
    stream_waits(source, stream);
  }
  bool with_host = to.is_cpu() || from.is_cpu();
  if (with_host && !non_blocking) debug_sync(stream);
  if (with_host) review_uploads_of(to.is_cpu() ? to : from);

  const Site* site = Call::run({.device = device}, [&](Call& call) {
    Tensor source_alias = call.alias(from, false);
    if (between_gpus) stream_waits(stream, source);
    const Tensor& target_alias = call.alias(to, true);
    if (!copy_without_values(to, from)) target_alias.copy_(source_alias);
    return call.site();
  });
  if (between_gpus) stream_waits(source, stream);
  trace_copy(to, from);
  if (from.is_cpu() && non_blocking && from.numel() && is_pinned(from.const_data_ptr()))
    note_upload(from, stream, site);

  // A copy to the host is asynchronous only if the memory is pinned.
  if (to.is_cpu() && non_blocking && to.numel() && is_pinned(to.const_data_ptr()))
    note_copy_to_host(to, stream, site);
  else if (to.is_cpu() || (with_host && !non_blocking))
    host_waits(stream);
  return to;
}

static Tensor& set_storage(Tensor& tensor, c10::Storage storage, c10::SymInt offset, c10::SymIntArrayRef size,
                           c10::SymIntArrayRef stride) {
  TORCH_CHECK(!stride.data() || size.size() == stride.size(), "unequal size length (", size.size(),
              ") and stride length (", stride.size(), ")");
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on device \"",
              tensor.device(), "\" to a storage on different device \"", storage.device(),
              "\".  This is no longer allowed; the devices must match.");
  TORCH_CHECK(offset.expect_int() >= 0, "Tensor: invalid storage offset ", offset);
  auto sizes = C10_AS_INTARRAYREF_SLOW(size);
  at::detail::check_size_nonnegative(sizes);
  c10::DimVector strides =
      stride.data() ? c10::DimVector(C10_AS_INTARRAYREF_SLOW(stride)) : c10::contiguous_strides(sizes);
  size_t needed = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), offset.expect_int());
  if (needed > storage.nbytes()) resize_storage(*storage.unsafeGetStorageImpl(), needed);
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset.expect_int());
  return tensor;
}

static Tensor& set_empty(Tensor& tensor) {
  c10::DeviceGuard guard(tensor.device());
  c10::SymInt none(0);
  return set_storage(tensor, c10::Storage({}, 0, gpu_allocator(), true), 0, none, {});
}

static void record_stream(Tensor& tensor, c10::Stream stream) {
  note_recorded_stream(tensor.storage().data_ptr(), stream);
}

// torch's copy-on-write needs a DataPtr whose context is the data itself, and ours has a Block as its context.
static Tensor lazy_clone(const Tensor& tensor) { return tensor.clone(); }

static void install_native_kernels() {
  QuietWarnings quiet;
  library("aten", DispatchKey::CUDA)
      .impl("empty.memory_format", TORCH_FN(empty))
      .impl("empty_strided", TORCH_FN(empty_strided))
      .impl("_efficientzerotensor", TORCH_FN(zero_tensor))
      .impl("copy_", TORCH_FN(copy))
      .impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage))
      .impl("set_", TORCH_FN(set_empty))
      .impl("_lazy_clone", TORCH_FN(lazy_clone))
      .impl("detach", TORCH_FN(detach))
      .impl("record_stream", TORCH_FN(record_stream))
      // The commonest views, without the cost of boxing.
      .impl("view", TORCH_FN(at::cpu::view_symint))
      .impl("as_strided", TORCH_FN(at::cpu::as_strided_symint))
      .impl("_reshape_alias", TORCH_FN(at::cpu::_reshape_alias_symint));
}

}  // namespace drygpu
