// In-place foreach arithmetic with plain numbers, which is much of an optimizer's step. For each tensor the CPU's
// kernel makes a tensor of the number and sets up an iterator, which takes far longer than a small update.
#include <span>

#include "core.h"

namespace drygpu {

using Update = void (*)(const Tensor& tensor, float number);

// Each of these operations is rounded once, so a plain loop gives the same bits as the CPU's `kernel`.
template <class Operation, Tensor& (*kernel)(const Tensor&, float)>
static void update_one(const Tensor& tensor, float number) {
  constexpr int64_t kSmall = 4096;  // above this, the kernel's wider vectors and threads pay for its set-up
  if (!is_dense(tensor) || !tensor.is_non_overlapping_and_dense() || tensor.numel() > kSmall) {
    kernel(tensor, number);
    return;
  }
  for (float& element : std::span(tensor.mutable_data_ptr<float>(), tensor.numel()))
    element = Operation()(element, number);
}

static Tensor& cpu_add(const Tensor& tensor, float number) { return tensor.add_(number); }
static Tensor& cpu_multiply(const Tensor& tensor, float number) { return tensor.mul_(number); }
static Tensor& cpu_divide(const Tensor& tensor, float number) { return tensor.div_(number); }

// Null for every other operator.
static Update update_of(const c10::OperatorName& op) {
  if (op.overload_name != "Scalar" && op.overload_name != "ScalarList") return nullptr;
  if (op.name == "aten::_foreach_add_") return update_one<std::plus<>, cpu_add>;
  if (op.name == "aten::_foreach_mul_") return update_one<std::multiplies<>, cpu_multiply>;
  if (op.name == "aten::_foreach_div_") return update_one<std::divides<>, cpu_divide>;
  return nullptr;
}

// Runs the call on the stack, with the CPU's very results, if it is all float32 tensors and real numbers.
static bool update_each(Update update, c10::Stack& stack) {
  c10::ArrayRef<IValue> tensors = stack[stack.size() - 2].toListRef();
  const IValue& given = stack.back();
  c10::ArrayRef<IValue> numbers = given.isList() ? given.toListRef() : c10::ArrayRef<IValue>(given);
  auto is_float32 = [](const IValue& item) { return item.toTensor().scalar_type() == at::kFloat; };
  if ((given.isList() && numbers.size() != tensors.size()) || !std::ranges::all_of(tensors, is_float32) ||
      !std::ranges::all_of(numbers, &IValue::isDouble))
    return false;
  for (size_t i = 0; i < tensors.size(); i++)
    update(tensors[i].toTensor(), static_cast<float>(numbers[given.isList() ? i : 0].toDouble()));
  stack.resize(stack.size() - 2);
  return true;
}

}  // namespace drygpu
