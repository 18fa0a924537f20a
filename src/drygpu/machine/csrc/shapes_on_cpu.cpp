// Under --shapes-only the CPU's tensors can be hollow too, so every CPU kernel gets the gate in front of it. The place
// for that is the BackendSelect key, which every call passes, whatever its thread and tensors.
#include <ATen/ops/empty_cpu_dispatch.h>
#include <ATen/ops/empty_strided_cpu_dispatch.h>

#include "core.h"

namespace drygpu {

class CpuGate final : public c10::OperatorKernel {
 public:
  explicit CpuGate(const c10::OperatorHandle& op) : gate_(op), copies_(op.operator_name().name == "aten::copy_") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
    if (t_computes || keys.highestPriorityTypeId() != DispatchKey::CPU) return op.redispatchBoxed(keys, stack);
    c10::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    auto compute = [&] {
      Computing computing;
      c10::Stack results = arguments;
      op.redispatchBoxed(keys, &results);
      return results;
    };
    if (copies_ && copy_without_values(arguments[0].toTensor(), arguments[1].toTensor()))
      return stack->push_back(arguments[0]);
    for (IValue& result : copies_ ? compute() : gate_({arguments, compute})) stack->push_back(std::move(result));
  }

 private:
  ShapeGate gate_;
  bool copies_;
};

static void gate_on_cpu(const std::string& name) {
  auto op = find_operator(name);
  if (!op || op->hasKernelForDispatchKey(DispatchKey::BackendSelect)) return;
  library("aten", DispatchKey::BackendSelect)
      .impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CpuGate>(*op)));
}

static bool is_large_on_cpu(c10::SymIntArrayRef size, std::optional<c10::ScalarType> dtype) {
  return !t_computes && is_large_tensor(size, dtype);
}

// Pinned memory keeps its allocator, which touches none of it.
static Tensor hollow_if(bool large, Tensor tensor) {
  if (Values* mark = large ? mark_of(tensor) : nullptr) *mark = Values::kHollow;
  return tensor;
}

static Tensor empty_on_cpu(c10::SymIntArrayRef size, std::optional<c10::ScalarType> dtype,
                           std::optional<c10::Layout> layout, std::optional<Device> device, std::optional<bool> pinned,
                           std::optional<c10::MemoryFormat> format) {
  bool large = is_large_on_cpu(size, dtype);
  if (!large || pinned.value_or(false))
    return hollow_if(large, at::cpu::empty_symint(size, dtype, layout, device, pinned, format));
  return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(size), hollow_host_allocator(),
                                   c10::DispatchKeySet(DispatchKey::CPU), c10::dtype_or_default(dtype), format);
}

static Tensor empty_strided_on_cpu(c10::SymIntArrayRef size, c10::SymIntArrayRef stride,
                                   std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                                   std::optional<Device> device, std::optional<bool> pinned) {
  bool large = is_large_on_cpu(size, dtype);
  if (!large || pinned.value_or(false))
    return hollow_if(large, at::cpu::empty_strided_symint(size, stride, dtype, layout, device, pinned));
  return at::detail::empty_strided_generic(C10_AS_INTARRAYREF_SLOW(size), C10_AS_INTARRAYREF_SLOW(stride),
                                           hollow_host_allocator(), c10::DispatchKeySet(DispatchKey::CPU),
                                           c10::dtype_or_default(dtype));
}

static void install_cpu_factories() {
  QuietWarnings quiet;
  library("aten", DispatchKey::CPU)
      .impl("empty.memory_format", TORCH_FN(empty_on_cpu))
      .impl("empty_strided", TORCH_FN(empty_strided_on_cpu));
}

}  // namespace drygpu
