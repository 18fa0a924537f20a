// The tensors among the boxed arguments and results of an operator.
#include <ATen/EmptyTensor.h>

#include "core.h"

namespace drygpu {

using Arguments = c10::ArrayRef<IValue>;

// Calls `visit` on each defined tensor in an argument or result.
template <class Visit>
static void each_tensor(const IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef())
      if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  }
}

// `value` with each defined tensor converted.
template <class Convert>
static IValue map_tensors(const IValue& value, Convert&& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(convert(value.toTensor())) : value;
  if (!value.isList() || std::ranges::none_of(value.toListRef(), &IValue::isTensor)) return value;
  c10::impl::GenericList list(value.toList().elementType());
  list.reserve(value.toListRef().size());
  for (const IValue& item : value.toListRef())
    list.push_back(item.isTensor() && item.toTensor().defined() ? IValue(convert(item.toTensor())) : item);
  return list;
}

// The same for a result, which hands its tensors over: one that nothing else holds is relabelled in place.
template <class Convert>
static void replace_tensors(IValue& value, Convert&& convert) {
  if (value.isTensor() && value.toTensor().defined())
    value.toTensor() = convert(std::move(value.toTensor()));
  else if (value.isList())
    value = map_tensors(value, convert);
}

static bool has(uint64_t mask, size_t bit) { return bit < 64 && (mask >> bit & 1); }
static bool has(uint64_t dtypes, c10::ScalarType dtype) { return has(dtypes, static_cast<size_t>(dtype)); }

static bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite));
}

// Python sees these in place of the arguments, which would otherwise get Python objects for the rest of their lives.
static c10::Stack meta_arguments(Arguments arguments) {
  c10::Stack stack;
  for (const IValue& argument : arguments)
    stack.push_back(argument.isDevice()      ? IValue(Device(c10::kMeta))
                    : argument.isGenerator() ? IValue()
                                             : map_tensors(argument, [](const Tensor& tensor) -> Tensor {
                                                 if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
                                                 return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(),
                                                                                       tensor.scalar_type());
                                               }));
  return stack;
}

// Appends all that the shapes of a call's results can depend on.
static void describe(const IValue& value, std::string& key, bool with_floats) {
  auto add = [&](auto plain) { key.append(reinterpret_cast<const char*>(&plain), sizeof plain); };
  add(value.isTensor() ? 't' : value.isInt() ? 'i' : value.isDouble() ? 'd' : value.isNone() ? 'n' : '?');
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    add(tensor.scalar_type());
    add(tensor.unsafeGetTensorImpl()->is_wrapped_number() ? int64_t{-1} : tensor.dim());
    std::ranges::for_each(tensor.sizes(), add);
    std::ranges::for_each(tensor.strides(), add);
  } else if (value.isList()) {
    add(value.toListRef().size());
    for (const IValue& item : value.toListRef()) describe(item, key, with_floats);
  } else if (value.isInt()) {
    add(value.toInt());
  } else if (value.isBool()) {
    add(value.toBool());
  } else if (value.isDouble() && with_floats) {
    add(value.toDouble());
  } else if (value.isString()) {
    key += value.toStringRef();
  }
}

struct QuietWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

}  // namespace drygpu
