// The core's way into Python. Questions travel through the dispatcher, so that torch converts the arguments,
// takes the GIL and carries exceptions back, and the core needs no Python header.
#include "core.h"

namespace drygpu {

static std::atomic<const Site* (*)()> g_frame_reader{nullptr};
static thread_local bool t_frames_hidden = false;

const Site* here() {
  auto* read = g_frame_reader.load(std::memory_order_relaxed);
  return read && !t_frames_hidden ? read() : nullptr;
}

IValue list(c10::ArrayRef<IValue> values) {
  c10::impl::GenericList items(c10::AnyType::get());
  for (const IValue& value : values) items.push_back(value);
  return items;
}

IValue ask(const char* question, const std::vector<IValue>& arguments) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("drygpu::ask", "");
  c10::Stack stack{question, list(arguments)};
  op.callBoxedForDispatchKey(kPythonKey, stack);
  return std::move(stack.back());
}

// Thrown here rather than in Python, so that the user's traceback has no frame of ours.
void throw_if_refusal(const IValue& answer) {
  if (!answer.isTuple()) return;
  const auto& kind = answer.toTupleRef().elements()[0].toStringRef();
  const auto& message = answer.toTupleRef().elements()[1].toStringRef();
  TORCH_CHECK_NOT_IMPLEMENTED(kind != "NotImplementedError", message);
  TORCH_CHECK_INDEX(kind != "IndexError", message);
  TORCH_CHECK_VALUE(kind != "ValueError", message);
  TORCH_CHECK_TYPE(kind != "TypeError", message);
  TORCH_CHECK(false, message);
}

}  // namespace drygpu
