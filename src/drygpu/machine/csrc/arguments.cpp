// The tensors among the boxed arguments and results of an operator.
#include "core.h"

namespace drygpu {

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

struct QuietWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

}  // namespace drygpu
