// The one boxed kernel behind nearly every operator. It lets the common case through (one GPU, a dtype that both
// backends have) and asks Python to judge anything else.
#include "core.h"
#include "rule.h"

namespace drygpu {

// Computes a half-precision call in float32: CUDA accumulates so too, and most CPUs are slow at half or lack it.
class Widening {
 public:
  explicit Widening(c10::ScalarType dtype) : narrow_(c10::toRealValueType(dtype)) {}

  Tensor widen(Tensor tensor, bool writes) {
    if (c10::toRealValueType(tensor.scalar_type()) != narrow_) return tensor;
    Tensor wide = tensor.to(tensor.is_complex() ? at::kComplexFloat : at::kFloat);
    if (writes) outputs_.emplace_back(tensor, wide);
    return wide;
  }

  void write_back() {
    for (auto& [narrow, wide] : outputs_)
      (narrow.sizes() == wide.sizes() ? narrow : narrow.resize_(wide.sizes())).copy_(wide);
  }

  Tensor narrow(Tensor result, bool stays_wide) {
    for (auto& [narrow, wide] : outputs_)
      if (wide.is_same(result)) return narrow;
    if (stays_wide || c10::toRealValueType(result.scalar_type()) != at::kFloat) return result;
    if (!result.is_complex()) return result.to(narrow_);
    return narrow_ == at::kHalf ? result.to(at::kComplexHalf) : result;
  }

 private:
  c10::ScalarType narrow_;
  std::vector<std::pair<Tensor, Tensor>> outputs_;
};

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(const c10::OperatorHandle& op, DispatchKey host_key, const Rule& rule)
      : rule_(rule),
        host_key_(host_key),
        count_(op.schema().arguments().size()),
        update_(update_of(op.operator_name())),
        gate_(g_hollow_above ? std::make_unique<ShapeGate>(op) : nullptr) {
    auto listed = [](const char* names, const std::string& name) {
      return names && std::strstr(names, ("," + name + ",").c_str());
    };
    for (size_t i = 0; i < std::min<size_t>(count_, 64); i++) {
      const c10::Argument& argument = op.schema().arguments()[i];
      uint64_t bit = uint64_t{1} << i;
      if (is_written(argument)) written_ |= bit;
      if (listed(rule.cpu_scalars, argument.name())) cpu_scalars_ |= bit;
      if (listed(rule.cpu_arguments, argument.name())) cpu_arguments_ |= bit;
      if (auto optional = argument.type()->cast<c10::OptionalType>();
          optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType)
        generator_ = static_cast<int>(i);
    }
    rule_.cpu_scalars = rule_.cpu_arguments = nullptr;  // the caller owns these
  }

  // What the arguments say of a call. Python judges a doubtful one.
  struct Survey {
    DeviceIndex device = -1;
    c10::ScalarType dtype = c10::ScalarType::Undefined;
    bool doubtful = false;
    int scalars = 0;

    void on(DeviceIndex index) {
      doubtful |= device >= 0 && device != index;
      if (device < 0) device = index;
    }
  };

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    if (rule_.direct) return op.redispatchBoxed(c10::DispatchKeySet(host_key_), stack);
    size_t base = stack->size() - count_;
    c10::SmallVector<IValue, 8> arguments(std::make_move_iterator(stack->begin() + base),
                                          std::make_move_iterator(stack->end()));
    DeviceIndex device = -1;
    try {
      Survey survey = look_over(arguments);
      device = survey.device;
      bool doubtful = is_doubtful(survey);
      if (C10_UNLIKELY(doubtful)) device = judge(op, arguments, device);
      if (C10_UNLIKELY(rule_.foreach && (doubtful || gate_))) {  // position by position
        std::ranges::copy(arguments, stack->begin() + base);
        return op.redispatchBoxed(c10::DispatchKeySet(host_key_), stack);
      }
      if (C10_UNLIKELY(rule_.missing)) ask("missing", {name(op), c10::toString(host_key_)});
      if (rule_.synchronizes) synchronize(op, arguments, device);
      Launch launch{.device = device, .blas = rule_.blas, .shares = has(rule_.substituted_dtypes, survey.dtype)};
      if (C10_UNLIKELY(gate_))
        pass_gate(launch, op, arguments, *stack, survey.dtype);
      else
        Call::run(launch, [&](Call& call) { compute(call, op, arguments, *stack, survey.dtype); });
      if (rule_.temporaries) temporaries_.count(op, arguments, device);
      // No key above the backend counts the writes of an in-place foreach operator.
      if (rule_.foreach && has(written_, 0) && !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::ADInplaceOrView))
        each_tensor(arguments[0], [](const Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); });
    } catch (const c10::Error& error) {
      reword(error, op, arguments, device);
      throw;
    }
  }

  void see(Survey& survey, size_t position, const Tensor& tensor) const {
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
    if (survey.dtype == c10::ScalarType::Undefined) survey.dtype = tensor.scalar_type();
    survey.doubtful |= rule_.same_dtype && tensor.scalar_type() != survey.dtype;
    if (tensor.is_cuda()) return survey.on(static_cast<DeviceIndex>(tensor.get_device()));
    bool excused = has(cpu_arguments_, position) ||
                   (has(cpu_scalars_, position) && !has(written_, position) && tensor.dim() == 0 && !survey.scalars++);
    survey.doubtful |= !tensor.is_cpu() || !excused;
  }

  bool is_doubtful(const Survey& survey) const {
    return survey.doubtful || survey.device < 0 || has(rule_.judged_dtypes, survey.dtype) ||
           (rule_.nondeterministic && at::globalContext().deterministicAlgorithms());
  }

  // Tells Python of an error, and throws CUDA's in its place if that is another.
  static void reword(const c10::Error& error, const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments,
                     DeviceIndex device) {
    IValue answer = ask("failure", {name(op), list(arguments), error.what_without_backtrace()});
    if (answer.isBool() && device >= 0) throw_device_assert(device);
    throw_if_refusal(answer);
  }

 private:
  Rule rule_;
  DispatchKey host_key_;
  size_t count_;
  Update update_;
  std::unique_ptr<ShapeGate> gate_;  // only under --shapes-only
  Temporaries temporaries_;
  uint64_t written_ = 0, cpu_scalars_ = 0, cpu_arguments_ = 0;
  int generator_ = -1;

  static IValue name(const c10::OperatorHandle& op) { return c10::toString(op.operator_name()); }

  Survey look_over(c10::ArrayRef<IValue> arguments) const {
    Survey survey;
    for (size_t i = 0; i < count_; i++) {
      if (arguments[i].isDevice() && arguments[i].toDevice().is_cuda())
        survey.on(resolve(arguments[i].toDevice().index()));
      survey.doubtful |= arguments[i].isDevice() && !arguments[i].toDevice().is_cuda();
      each_tensor(arguments[i], [&](const Tensor& tensor) { see(survey, i, tensor); });
    }
    return survey;
  }

  // Python refuses the call, or names the GPU that runs it.
  static DeviceIndex judge(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments, DeviceIndex first) {
    IValue answer = ask("judge", {name(op), list(arguments)});
    throw_if_refusal(answer);
    return resolve(answer.isInt() ? static_cast<DeviceIndex>(answer.toInt()) : first);
  }

  // Indexing makes the host wait only for masks and host tensors. Python is asked for the exact answer when the
  // program can see it: in sync debug mode and during graph capture.
  void synchronize(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments, DeviceIndex device) const {
    bool may_wait = !cpu_arguments_;
    for (const IValue& argument : arguments)
      each_tensor(argument, [&](const Tensor& tensor) { may_wait |= tensor.is_cpu() || tensor.itemsize() == 1; });
    if (!may_wait) return;
    StreamSlot stream = current_stream(device);
    if (syncs_are_watched(stream)) {
      if (!ask("synchronizes", {name(op), list(arguments)}).toBool()) return;
      debug_sync(stream);
    }
    host_waits(stream);
  }

  void pass_gate(Launch launch, const c10::OperatorHandle& op, Arguments arguments, c10::Stack& stack,
                 c10::ScalarType dtype) const {
    auto real = [&] {
      c10::Stack results(count_);
      Call::run(launch, [&](Call& call) { compute(call, op, arguments, results, dtype); });
      return results;
    };
    std::optional<Trace> trace;
    if (g_any_marked && !rule_.resizes) trace.emplace(arguments, written_);
    c10::Stack results = (*gate_)({arguments, real, launch, launch.shares, rule_.cpu_results});
    if (trace) trace->finish(op.operator_name().name, results);
    torch::jit::drop(stack, count_);
    std::ranges::move(results, std::back_inserter(stack));
  }

  // The top of the stack has an empty place for each argument, and gets the results.
  void compute(Call& call, const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments, c10::Stack& stack,
               c10::ScalarType dtype) const {
    size_t base = stack.size() - count_;
    std::optional<Widening> widening;
    if (has(rule_.widened_dtypes, dtype)) widening.emplace(dtype);

    for (size_t i = 0; i < count_; i++) {
      IValue& argument = stack[base + i];
      argument = map_tensors(arguments[i],
                             [&](const Tensor& tensor) { return call.alias(tensor, has(written_, i), rule_.resizes); });
      if (argument.isDevice() && argument.toDevice().is_cuda()) argument = Device(c10::kCPU);
      if (widening)
        replace_tensors(argument, [&](Tensor tensor) { return widening->widen(std::move(tensor), has(written_, i)); });
    }
    if (generator_ >= 0) {
      IValue& generator = stack[base + generator_];
      generator = host_generator(generator.isGenerator() && generator.toGenerator().defined()
                                     ? generator.toGenerator()
                                     : default_generator(current_device()));
    }

    std::optional<Trace> trace;
    if (C10_UNLIKELY(any_is_traced(arguments)) && !rule_.resizes) trace.emplace(arguments, written_);

    if (has(rule_.substituted_dtypes, dtype))
      op.callBoxedForDispatchKey(kPythonKey, stack);
    else if (!update_ || !update_each(update_, stack))
      op.redispatchBoxed(c10::DispatchKeySet(host_key_), &stack);

    if (widening) widening->write_back();
    if (written_) call.write_back();
    for (size_t i = 0; base + i < stack.size(); i++) {
      if (widening)
        replace_tensors(stack[base + i],
                        [&](Tensor result) { return widening->narrow(std::move(result), has(rule_.wide_results, i)); });
      const c10::AliasInfo* alias = op.schema().returns()[i].alias_info();
      bool is_argument = alias && alias->isWrite();  // which may rightly be on the CPU, as in cpu.fill_(gpu_scalar)
      if (!has(rule_.cpu_results, i))
        replace_tensors(stack[base + i], [&](Tensor result) {
          return is_argument ? call.original(std::move(result)) : call.adopt(std::move(result));
        });
    }
    if (trace) trace->finish(op.operator_name().name, c10::ArrayRef(stack).slice(base));
  }
};

}  // namespace drygpu
