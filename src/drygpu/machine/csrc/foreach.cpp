// In-place foreach arithmetic with plain numbers, which is much of an optimizer's step. For each tensor the CPU's
// kernel makes a tensor of the number and then a float32 copy of that, which takes longer than a small update.
#include <ATen/EmptyTensor.h>

#include "core.h"

namespace drygpu {

using Update = void (*)(const Tensor& tensor, const Tensor& number);

// Null for every other operator.
static Update update_of(const c10::OperatorName& op) {
  if (op.overload_name != "Scalar" && op.overload_name != "ScalarList") return nullptr;
  if (op.name == "aten::_foreach_add_") return [](const Tensor& tensor, const Tensor& number) { tensor.add_(number); };
  if (op.name == "aten::_foreach_mul_") return [](const Tensor& tensor, const Tensor& number) { tensor.mul_(number); };
  if (op.name == "aten::_foreach_div_") return [](const Tensor& tensor, const Tensor& number) { tensor.div_(number); };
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
  Tensor number = at::detail::empty_cpu({}, at::kFloat);
  for (size_t i = 0; i < tensors.size(); i++) {
    *number.mutable_data_ptr<float>() = static_cast<float>(numbers[given.isList() ? i : 0].toDouble());
    update(tensors[i].toTensor(), number);
  }
  stack.resize(stack.size() - 2);
  return true;
}

}  // namespace drygpu
