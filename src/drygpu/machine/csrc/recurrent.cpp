// LSTM, GRU and RNN as cuDNN runs them: whole, with its autocast and its refusals. The CPU's own operator computes
// them, and its graph lies between two nodes that carry tensors and gradients across.
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/custom_function.h>

#include "core.h"

namespace drygpu {

using Tensors = std::vector<Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::Function;

template <class Convert>
static Tensors each_defined(at::TensorList tensors, Convert convert) {
  return c10::fmap(tensors, [&](const Tensor& tensor) { return tensor.defined() ? convert(tensor) : tensor; });
}

static Tensors all_from_host(at::TensorList tensors, int64_t device) {
  return each_defined(tensors,
                      [&](const Tensor& tensor) { return take_from_host(tensor, static_cast<DeviceIndex>(device)); });
}

struct CudnnRnnGradient : Function<CudnnRnnGradient> {
  static Tensor forward(AutogradContext*, const Tensor& grad, int64_t device) {
    return take_from_host(grad, static_cast<DeviceIndex>(device));
  }
  static Tensors backward(AutogradContext*, const Tensors&) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        false,
        "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for CuDNN RNNs "
        "due to limitations in the CuDNN API. To run double backwards, please disable the CuDNN backend temporarily "
        "while running the forward pass of your RNN. For example: \n"
        "with torch.backends.cudnn.flags(enabled=False):\n    output = model(inputs)");
  }
};

// The two nodes save what cuDNN does: all arguments and the first result. Reading them back throws if one has been
// changed in place.
struct CudnnRnnInputs : Function<CudnnRnnInputs> {
  static Tensors forward(AutogradContext* context, at::TensorList tensors) {
    context->set_materialize_grads(false);
    context->save_for_backward(tensors.vec());
    return each_defined(tensors, lend_to_host);
  }
  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    int64_t device = context->get_saved_variables()[0].get_device();
    if (!c10::GradMode::is_enabled()) return all_from_host(grads, device);
    return each_defined(grads, [&](const Tensor& grad) { return CudnnRnnGradient::apply(grad, device); });
  }
};

struct CudnnRnn : Function<CudnnRnn> {
  static Tensors forward(AutogradContext* context, at::TensorList on_host, int64_t device, bool train) {
    Tensors results = all_from_host(on_host, device);
    context->set_materialize_grads(false);
    context->save_for_backward({results[0]});
    context->saved_data["train"] = train;
    return results;
  }
  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    context->get_saved_variables();
    TORCH_CHECK(context->saved_data["train"].toBool(), "cudnn RNN backward can only be called in training mode");
    Tensors on_host = each_defined(grads, lend_to_host);
    on_host.resize(grads.size() + 2);  // none for `device` and `train`
    return on_host;
  }
};

// One call. Every such operator takes: input, [batch_sizes,] state, weights, has_biases, layers, dropout, train, ...
class Recurrence {
 public:
  Recurrence(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments)
      : op_(op), arguments_(arguments), at_state_(op.operator_name().overload_name == "data" ? 2 : 1) {
    const IValue& state = arguments[at_state_];
    tensors_ = state.isTensor() ? Tensors{state.toTensor()} : state.toTensorVector();
    states_ = tensors_.size();
    tensors_.insert(tensors_.begin(), arguments[0].toTensor());
    for (const IValue& weight : arguments[at_state_ + kWeights].toListRef()) tensors_.push_back(weight.toTensor());
    for (size_t i = 1; i < tensors_.size(); i++)
      TORCH_CHECK(tensors_[i].device() == input().device(), "Input and ", role(i),
                  " tensors are not at the same device, found input tensor at ", input().device(), " and ", role(i),
                  " tensor at ", tensors_[i].device());
  }

  bool suits_cudnn() const {
    auto is_subclass = [](const Tensor& tensor) { return tensor.key_set().has(DispatchKey::Python); };
    return std::ranges::none_of(tensors_, is_subclass) && !c10::impl::TorchDispatchModeTLS::stack_len() &&
           !c10::impl::tls_is_dispatch_key_included(DispatchKey::FuncTorchDynamicLayerFrontMode) &&
           at::globalContext().userEnabledCuDNN() && input().is_cuda() && input().numel() &&
           input().is_floating_point() && input().itemsize() > 1 &&
           (at_state_ == 1 || !arguments_[1].toTensor().is_cuda());
  }

  Tensors run() {
    if (!c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutocastCUDA) && input().scalar_type() != at::kDouble)
      for (Tensor& tensor : tensors_) tensor = tensor.to(at::kHalf);
    check();
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    auto dtype = input().scalar_type();
    Tensors host = CudnnRnnInputs::apply(at::TensorList(tensors_));
    for (size_t i = 0; i < host.size(); i++) {
      if (!tensors_[i].requires_grad()) host[i] = host[i].variable_data();
      if (c10::isReducedFloatingType(dtype)) host[i] = host[i].to(at::kFloat);
    }
    at::TensorList all(host);
    Tensors results = layers(all[0], all.slice(1, states_), all.slice(1 + states_));
    for (Tensor& result : results)
      if (result.scalar_type() != dtype) result = result.to(dtype);
    return CudnnRnn::apply(at::TensorList(results), input().get_device(), training());
  }

 private:
  static constexpr size_t kWeights = 1, kLayers = 3, kDropout = 4, kTrain = 5;  // positions after the state's

  const c10::OperatorHandle& op_;
  c10::ArrayRef<IValue> arguments_;
  size_t at_state_, states_;
  Tensors tensors_;  // the input, the states, the weights

  const Tensor& input() const { return tensors_[0]; }
  bool training() const { return arguments_[at_state_ + kTrain].toBool(); }
  const char* role(size_t i) const { return i <= states_ ? "hidden" : "parameter"; }

  void check() const {
    for (size_t i = 1; i < tensors_.size(); i++)
      TORCH_CHECK(tensors_[i].scalar_type() == input().scalar_type(), "Input and ", role(i),
                  " tensors are not the same dtype, found input tensor with ", input().scalar_type(), " and ", role(i),
                  " tensor with ", tensors_[i].scalar_type());
    for (size_t i = 1; i <= states_; i++)
      TORCH_CHECK(tensors_[i].is_contiguous(), "rnn: ", i == 1 ? "hx" : "cx", " is not contiguous");
    for (const Tensor& tensor : tensors_)
      TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(),
                                  "Trying to use forward AD with _cudnn_rnn that does not support it because it has "
                                  "not been implemented yet.");
  }

  // The output, and then the last states.
  Tensors on_host(const Tensor& x, at::TensorList states, at::TensorList weights, int64_t count) const {
    c10::Stack stack = arguments_.vec();
    stack[0] = x;
    stack[at_state_] = arguments_[at_state_].isTensor() ? IValue(states[0]) : IValue(states);
    stack[at_state_ + kWeights] = weights;
    stack[at_state_ + kLayers] = count;
    stack[at_state_ + kDropout] = 0.0;
    Call::run({.device = static_cast<DeviceIndex>(input().get_device()), .keeps_graph = true},
              [&](Call&) { op_.callBoxed(stack); });
    return c10::fmap(stack, [](const IValue& result) { return result.toTensor(); });
  }

  // The GPU's own dropout makes the factors, so that the GPU's generator draws them.
  Tensor dropped(const Tensor& x, double p) const {
    return x.mul(lend_to_host(at::dropout(input().new_ones(x.sizes(), x.scalar_type()), p, true)));
  }

  // All at once, or with dropout one by one.
  Tensors layers(Tensor x, at::TensorList states, at::TensorList weights) const {
    int64_t count = arguments_[at_state_ + kLayers].toInt();
    double p = training() ? arguments_[at_state_ + kDropout].toDouble() : 0;
    if (!p || count <= 1) return on_host(x, states, weights, count);
    size_t per_layer = weights.size() / count;
    std::vector<Tensors> last(states.size());
    for (int64_t layer = 0; layer < count; layer++) {
      Tensors own = c10::fmap(states, [&](const Tensor& state) { return state.chunk(count).at(layer); });
      Tensors results = on_host(layer ? dropped(x, p) : x, own, weights.slice(layer * per_layer, per_layer), 1);
      x = results[0];
      for (size_t i = 0; i < last.size(); i++) last[i].push_back(results.at(i + 1));
    }
    Tensors results{x};
    for (const Tensors& parts : last) results.push_back(at::cat(parts));
    return results;
  }
};

static void recurrent(const c10::OperatorHandle& op, c10::Stack* stack) {
  size_t count = op.schema().arguments().size();
  Recurrence recurrence(op, torch::jit::last(*stack, count));
  if (!recurrence.suits_cudnn()) return op.callBoxedForDispatchKey(kPythonKey, *stack);
  Tensors results = recurrence.run();
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
}

static void route_recurrent(const char* name) {
  QuietWarnings quiet;
  for (auto key : {DispatchKey::AutogradCUDA, DispatchKey::CUDA})
    library("aten", key).impl(name, torch::CppFunction::makeFromBoxedFunction<recurrent>());
}

}  // namespace drygpu
