// Marks pass from an operator's arguments to its results, so that the loss shows what went into it.
#include <ATen/ops/detach_native.h>
#include <c10/core/GradMode.h>

#include "core.h"

namespace drygpu {

template <class Visit>
static void each_tensor(const IValue& value, Visit&& visit);

static std::atomic<bool> g_any_marked{false};
static std::atomic<int64_t> g_oldest_cut{1};  // those before it have had their backward pass

static bool is_half(const Tensor& tensor) { return tensor.dtype() == at::kHalf || tensor.dtype() == at::kBFloat16; }

static Marks* marks_behind(const Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  Block* block = storage ? block_of(*storage.unsafeGetStorageImpl()) : nullptr;
  return block ? &block->marks : nullptr;
}

static Marks marks_on(const Tensor& tensor) {
  Marks* marks = marks_behind(tensor);
  return marks ? Marks{marks->overflow, marks->cut >= g_oldest_cut ? marks->cut : 0} : Marks{};
}

static void mark_cut(const Tensor& tensor, int64_t token) {
  if (Marks* marks = marks_behind(tensor)) marks->cut = token;
  g_any_marked = true;
}

// Whether a call with this argument needs a `Trace`.
static bool is_traced(const Tensor& tensor) {
  if (C10_UNLIKELY(is_half(tensor))) return true;
  if (C10_LIKELY(!g_any_marked.load(std::memory_order_relaxed))) return false;
  Marks marks = marks_on(tensor);
  return marks.overflow || marks.cut;
}

static bool any_is_traced(c10::ArrayRef<IValue> values) {
  bool traced = false;
  for (const IValue& value : values) each_tensor(value, [&](const Tensor& tensor) { traced |= is_traced(tensor); });
  return traced;
}

// Follows the marks through one call. It is made just before the kernel runs, when the arguments hold their values.
class Trace {
 public:
  // `written` has a bit for each argument that the operator changes.
  Trace(c10::ArrayRef<IValue> arguments, uint64_t written) : arguments_(arguments), written_(written) {
    for (bool writes : {false, true}) {
      each_argument(writes, [&](const Tensor& tensor) {
        Marks marks = marks_on(tensor);
        cut_ = std::max(cut_, marks.cut);
        may_inherit_ |= marks.overflow != 0;
        if (writes && (is_half(tensor) || marks.overflow)) examine(tensor);
      });
    }
    if (!c10::GradMode::is_enabled()) cut_ = 0;  // the program wants no gradient here
  }

  void finish(const std::string& name, c10::ArrayRef<IValue> results) {
    const c10::TensorImpl* last = nullptr;  // an operator that works in place also returns its argument
    auto mark = [&](const Tensor& tensor) {
      if (std::exchange(last, tensor.unsafeGetTensorImpl()) != tensor.unsafeGetTensorImpl()) mark_output(name, tensor);
    };
    each_argument(true, mark);
    for (const IValue& result : results) each_tensor(result, mark);
  }

 private:
  c10::ArrayRef<IValue> arguments_;
  uint64_t written_;
  int64_t cut_ = 0, overflow_ = 0;
  bool may_inherit_ = false, all_finite_ = true, examined_ = false;

  template <class Visit>
  void each_argument(bool writes, Visit&& visit) const {
    for (size_t i = 0; i < arguments_.size(); i++)
      if (writes == (i < 64 && (written_ >> i & 1))) each_tensor(arguments_[i], visit);
  }

  void examine(const Tensor& argument) {
    if (is_finite(argument)) return;
    all_finite_ = false;
    if (!overflow_) overflow_ = marks_on(argument).overflow;
  }

  void examine_what_was_read() {
    if (std::exchange(examined_, true)) return;
    each_argument(false, [&](const Tensor& tensor) { examine(tensor); });
    for (const IValue& argument : arguments_) all_finite_ &= !argument.isDouble() || std::isfinite(argument.toDouble());
  }

  void mark_output(const std::string& name, const Tensor& output) {
    Marks* marks = output.is_floating_point() ? marks_behind(output) : nullptr;
    if (!marks) return;
    if (cut_) marks->cut = cut_;
    if (!is_half(output) && !may_inherit_) return;
    if (is_finite(output)) {
      if (output.nbytes() == output.storage().nbytes()) marks->overflow = 0;
      return;
    }
    examine_what_was_read();
    // An inf that the program asked for, as in a mask, gets no mark.
    if (all_finite_ && is_half(output) && !overflow_) {
      IValue number = output.numel() == 1 ? IValue(host_view(output).item<double>()) : IValue();
      overflow_ = ask("overflow", {name, output.dtype() == at::kHalf, number}).toInt();
      g_any_marked = true;
    }
    marks->overflow = overflow_;
    if (overflow_ && output.numel() == 1) ask("overflow_in_number", {name, overflow_});
  }
};

static void trace_copy(const Tensor& to, const Tensor& from) {
  if (C10_LIKELY(!is_traced(to) && !is_traced(from))) return;
  const IValue source(from), target(to);
  Trace(source, 0).finish("aten::copy_", target);
}

// Whoever detaches a collective's result wants no gradient through it. A single number is rather a loss for the log.
static Tensor detach(const Tensor& tensor) {
  // torch.compile's tensors come here too. They have no memory, hence no marks, and may have no `numel`.
  if (C10_UNLIKELY(g_any_marked.load(std::memory_order_relaxed)) && marks_on(tensor).cut && tensor.numel() > 1)
    mark_cut(tensor, 0);
  return at::native::detach(tensor);
}

}  // namespace drygpu
