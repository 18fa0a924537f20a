// Decides, for each call under --shapes-only, whether a kernel runs. A call with a hollow argument or a large result
// gets only the shapes of its results, from torch's meta kernel. The answers are kept, since layers repeat.
#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/FunctionRef.h>

#include "core.h"

namespace drygpu {

// The most that is filled with stand-ins for one call: a fraction of a second, and little beside a rank's own memory.
constexpr size_t kLargestStandIn = 256 * kMiB;

class ShapeGate {
 public:
  struct Request {
    Arguments arguments;
    c10::function_ref<c10::Stack()> compute;  // runs the real kernel
    Launch launch{.device = -1};              // -1 for the CPU
    bool substituted = false;                 // the kernel is Python code
    uint32_t cpu_results = 0;
  };

  explicit ShapeGate(const c10::OperatorHandle& op) : op_(op), name_(c10::toString(op.operator_name())) {
    for (const c10::Argument& argument : op.schema().arguments()) {
      writes_ |= is_written(argument);
      resizes_ |= argument.is_out();
    }
    resizes_ |= name_.starts_with("aten::resize");
    for (const c10::Argument& result : op.schema().returns()) {
      bool is_tensor = result.type()->str().find("Tensor") != std::string::npos;
      makes_tensors_ |= is_tensor && !result.alias_info();
      is_view_ |= result.alias_info() && !result.alias_info()->isWrite();
    }
  }

  c10::Stack operator()(const Request& request) {
    if (is_view_) return request.compute();
    Inputs inputs = look_over(request.arguments);
    if (inputs.values == Values::kReal && !makes_tensors_ && !resizes_) return request.compute();
    if (!makes_tensors_ && !writes_) return read(request, inputs);
    bool hollow = inputs.values == Values::kHollow;
    if (hollow && (!inputs.dense || is(kRewritten)))
      if (IValue result = ask(inputs.dense ? "rewrite" : "with_sparse", {name_, list(request.arguments)});
          !result.isNone())
        return {result};
    if (!inputs.dense) return with_stand_ins(request, inputs, nullptr);

    std::shared_ptr<const Plan> plan = plan_for(request, inputs);
    if (!plan->known) return with_stand_ins(request, inputs, nullptr);
    bool needs_values = (is(kChooses) || (makes_tensors_ && !plan->floating && !plan->large && !is(kCounts))) &&
                        inputs.hollow_bytes <= kLargestStandIn;
    bool skipped = hollow ? !needs_values : plan->large || (inputs.values == Values::kMadeUp && is(kFindsInfinities));
    return skipped ? shapes_only(request, *plan) : with_stand_ins(request, inputs, plan.get());
  }

 private:
  // How an operator differs from the rule. shapes/operators.py has the same bits, and says what they mean.
  enum Trait { kChooses = 1, kCounts = 2, kFindsInfinities = 4, kIndexes = 8, kRewritten = 16, kOwnShapes = 32 };

  struct Inputs {
    Values values = Values::kReal;  // the worst among them
    size_t hollow_bytes = 0;
    bool dense = true, real_integers = true;
  };

  // What the meta kernel said.
  struct Plan {
    bool known = false, large = false, floating = false;
    c10::Stack results;
    std::vector<Tensor> written;  // the arguments that it may have resized
  };

  static constexpr size_t kMostPlans = 4096;  // of one operator; lengths that never repeat would otherwise add up

  c10::OperatorHandle op_;
  std::string name_;
  bool writes_ = false, resizes_ = false, makes_tensors_ = false, is_view_ = false;
  std::atomic<int64_t> traits_{-1};
  std::unordered_map<std::string, std::shared_ptr<const Plan>> plans_;

  bool is(Trait trait) {
    if (traits_ < 0) traits_ = ask("traits", {name_}).toInt();
    return traits_ & trait;
  }

  template <class Visit>
  void each_argument(Arguments arguments, Visit visit) const {
    for (size_t i = 0; i < arguments.size(); i++)
      each_tensor(arguments[i], [&](const Tensor& tensor) { visit(tensor, op_.schema().arguments()[i]); });
  }

  Inputs look_over(Arguments arguments) const {
    Inputs inputs;
    each_argument(arguments, [&](const Tensor& tensor, const c10::Argument&) {
      Block* block = tensor.is_cuda() && mark_of(tensor) ? block_of(storage_of(tensor)) : nullptr;
      if (int64_t token = block ? block->deferred.load() : 0; token && tensor.numel())
        ask("deferred_use", {token});  // what a collective brings may be made up
      Values values = values_in(tensor);
      inputs.values = std::max(inputs.values, values);
      inputs.dense &= is_dense(tensor) && !tensor.is_quantized() && tensor.has_storage();
      inputs.real_integers &= values == Values::kReal || is_floating(tensor.scalar_type());
      if (values == Values::kHollow) inputs.hollow_bytes += std::min(tensor.nbytes(), tensor.storage().nbytes());
    });
    return inputs;
  }

  std::shared_ptr<const Plan> plan_for(const Request& request, const Inputs& inputs) {
    std::string key{static_cast<char>(inputs.values == Values::kHollow),
                    static_cast<char>(c10::get_default_dtype_as_scalartype())};
    for (const IValue& argument : request.arguments) describe(argument, key, makes_tensors_ || resizes_);
    {
      std::lock_guard lock(fork_safe_mutex<ShapeGate>());
      if (auto found = plans_.find(key); found != plans_.end()) return found->second;
    }
    auto plan = std::make_shared<const Plan>(make_plan(request, inputs));
    if (plan->large && !writes_ && can_stop(request)) let_kernel_check(request);
    decltype(plans_) dropped;  // outside the lock, because freeing a tensor may take the GIL
    std::lock_guard lock(fork_safe_mutex<ShapeGate>());
    if (plans_.size() >= kMostPlans) plans_.swap(dropped);
    plans_.try_emplace(std::move(key), plan);
    return plan;
  }

  Plan make_plan(const Request& request, const Inputs& inputs) {
    c10::Stack arguments = meta_arguments(request.arguments);
    Plan plan{.known = true, .results = arguments, .written = {}};
    try {
      run_meta_kernel(plan.results);
    } catch (const std::exception& error) {
      bool lacks_kernel = dynamic_cast<const c10::NotImplementedError*>(&error) ||
                          std::string_view(error.what()).starts_with("NotImplementedError");
      if (lacks_kernel && !makes_tensors_ && !resizes_) {
        plan.results.assign(op_.schema().returns().size(), IValue());
        return plan;
      }
      if (lacks_kernel || inputs.hollow_bytes <= kLargestStandIn) return {};
      if (can_stop(request) && !let_kernel_check(request)) return {};
      throw;
    }
    auto weigh = [&](const Tensor& result) {
      plan.known &= is_dense(result) && !result.is_quantized();
      if (!plan.known) return;
      plan.floating |= is_floating(result.scalar_type());
      plan.large |= is_large(result.scalar_type(), result.nbytes(), inputs.values == Values::kHollow);
    };
    for (const IValue& result : plan.results) each_tensor(result, weigh);
    if (resizes_)
      each_argument(arguments, [&](const Tensor& tensor, const c10::Argument& argument) {
        if (is_written(argument)) weigh(plan.written.emplace_back(tensor));
      });
    return plan;
  }

  // Neither the program's modes nor its warning filters must see this.
  void run_meta_kernel(c10::Stack& stack) {
    using at::impl::PythonTorchFunctionTLS;
    auto outer = PythonTorchFunctionTLS::get_disabled_state();
    PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
    auto restore = c10::make_scope_exit([&] { PythonTorchFunctionTLS::set_disabled_state(outer); });
    c10::impl::ExcludeDispatchKeyGuard below(kAboveBackend);
    Computing computing;
    QuietWarnings quiet;
    if (is(kOwnShapes))
      stack = ask("shapes", {name_, list(stack)}).toTupleRef().elements().vec();
    else
      op_.redispatchBoxed(c10::DispatchKeySet(DispatchKey::Meta), &stack);
  }

  // AllocationTooLarge must not unwind through Python's interpreter, and another package's kernel may be Python code.
  bool can_stop(const Request& request) const { return !request.substituted && name_.starts_with("aten::"); }

  // Meta kernels check less than real ones, and word their errors differently. A real kernel checks its arguments
  // before it allocates its result, so it is run that far. True if it was stopped there.
  static bool let_kernel_check(const Request& request) { return !run_within(request, g_hollow_above); }

  static std::optional<c10::Stack> run_within(const Request& request, size_t largest_allocation) {
    size_t outer = std::exchange(t_largest_allocation, largest_allocation);
    auto restore = c10::make_scope_exit([&] { t_largest_allocation = outer; });
    try {
      return request.compute();
    } catch (const AllocationTooLarge&) {
      return std::nullopt;
    }
  }

  void fill_hollow(Arguments arguments) const {
    each_argument(arguments, [](const Tensor& tensor, const c10::Argument&) {
      if (is_hollow(tensor)) write_stand_ins(tensor, tensor.storage_offset());
    });
  }

  void empty_hollow(Arguments arguments) const {
    each_argument(arguments, [](const Tensor& tensor, const c10::Argument&) {
      if (!is_hollow(tensor)) return;
      Block* block = block_of(storage_of(tensor));
      drop_pages(block ? block->host : tensor.storage().data_ptr());
    });
  }

  // The host asks for a number, as in item().
  c10::Stack read(const Request& request, const Inputs& inputs) const {
    if (inputs.hollow_bytes <= kLargestStandIn) fill_hollow(request.arguments);
    c10::Stack results = request.compute();
    empty_hollow(request.arguments);
    if (!results.empty()) ask("made_up_read", {address_of(here()), results[0].isBool()});
    return results;
  }

  c10::Stack with_stand_ins(const Request& request, const Inputs& inputs, const Plan* plan) {
    if (inputs.values == Values::kReal) return request.compute();
    std::optional<c10::Stack> results;
    if (inputs.hollow_bytes <= kLargestStandIn) {
      fill_hollow(request.arguments);
      auto tidy = c10::make_scope_exit([&] { empty_hollow(request.arguments); });
      try {
        results = run_within(request, can_stop(request) ? 4 * kLargestStandIn : SIZE_MAX);
      } catch (const c10::Error& error) {
        if (!ask("rests_on_values", {name_, error.what_without_backtrace(), inputs.real_integers}).toBool()) throw;
      }
    }
    if (!results && plan) return shapes_only(request, *plan);
    if (!results) ask("needs_values", {name_});
    for (const IValue& result : *results) each_tensor(result, mark_made_up);
    each_argument(request.arguments, [](const Tensor& tensor, const c10::Argument& argument) {
      if (is_written(argument)) mark_made_up(tensor);
    });
    return std::move(*results);
  }

  c10::Stack shapes_only(const Request& request, const Plan& plan) {
    if (request.launch.device < 0) return make_results(request, plan, nullptr);
    return Call::run(request.launch, [&](Call& call) { return make_results(request, plan, &call); });
  }

  c10::Stack make_results(const Request& request, const Plan& plan, Call* call) {
    Computing computing;
    size_t next = 0;
    each_argument(request.arguments, [&](const Tensor& tensor, const c10::Argument& argument) {
      if (resizes_ && is_written(argument)) reshape_like(tensor, plan.written.at(next++));
      if (call) call->touch(tensor, is_written(argument));
    });
    if (is(kIndexes)) throw_if_refusal(ask("check_indices", {name_, list(request.arguments)}));
    each_argument(request.arguments, [&](const Tensor& tensor, const c10::Argument& argument) {
      if (is_written(argument)) make_up(tensor, !argument.is_out());
    });

    c10::Stack results;
    for (const c10::Argument& result : op_.schema().returns()) {
      size_t position = results.size();
      if (result.alias_info()) {
        results.push_back(request.arguments[argument_behind(result)]);
        continue;
      }
      bool on_gpu = call && !has(request.cpu_results, position);
      results.push_back(map_tensors(plan.results.at(position), [&](const Tensor& meta) {
        Tensor tensor = like(meta, on_gpu);
        return on_gpu ? call->written(std::move(tensor)) : tensor;
      }));
    }
    return results;
  }

  size_t argument_behind(const c10::Argument& result) const {
    const auto& arguments = op_.schema().arguments();
    return std::ranges::find_if(arguments,
                                [&](const c10::Argument& argument) {
                                  return argument.alias_info() &&
                                         argument.alias_info()->beforeSets() == result.alias_info()->beforeSets();
                                }) -
           arguments.begin();
  }

  Tensor like(const Tensor& meta, bool on_gpu) {
    bool hollow = is_large(meta.scalar_type(), meta.nbytes(), true);
    c10::Allocator* on_host = hollow ? hollow_host_allocator() : c10::GetAllocator(c10::kCPU);
    Tensor tensor = at::detail::empty_strided_generic(
        meta.sizes(), meta.strides(),
        !on_gpu  ? on_host
        : hollow ? hollow_gpu_allocator()
                 : gpu_allocator(),
        c10::DispatchKeySet(on_gpu ? DispatchKey::CUDA : DispatchKey::CPU), meta.scalar_type());
    if (!hollow) {
      write_stand_ins(tensor, 0, !is(kCounts));
      mark_made_up(tensor);
    }
    return tensor;
  }

  static void reshape_like(const Tensor& tensor, const Tensor& meta) {
    if (tensor.sizes() == meta.sizes() && tensor.storage().nbytes()) return;
    c10::StorageImpl& storage = storage_of(tensor);
    size_t needed =
        at::detail::computeStorageNbytes(meta.sizes(), meta.strides(), tensor.itemsize(), tensor.storage_offset());
    if (needed > storage.nbytes()) resize_storage(storage, needed, is_large(tensor.scalar_type(), needed, true));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(meta.sizes(), meta.strides());
  }
};

}  // namespace drygpu
