// Autograd runs a GPU's nodes on a separate thread. Hooks and custom Functions notice this, because that thread has its
// own thread-local state. The hand-off costs up to a tenth of a step, so a backward pass that runs no such code stays
// on the caller's thread.
#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include "core.h"

namespace drygpu {

using torch::autograd::Node;

// A node does not show whether its saved tensors have hooks, as those of a checkpoint do.
static std::atomic<bool> g_saved_tensors_had_hooks{false};

void note_saved_tensor_hooks() {
  if (C10_UNLIKELY(!at::SavedTensorDefaultHooks::get_tls_state().stack.empty()))
    g_saved_tensors_had_hooks.store(true, std::memory_order_relaxed);
}

// Whether the node is torch's or the core's own, judged by its type's mangled name.
static bool is_built_in(const Node& node) {
  std::string_view type = typeid(node).name();
  auto is_in_type = [&](std::string_view part) { return type.find(part) != type.npos; };
  return std::ranges::any_of(
      std::array{"5torch8autograd9generated", "8autograd14AccumulateGrad", "8autograd13CopyBackwards", "6drygpu"},
      is_in_type);
}

static bool has_hooks(Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() || !node.tensor_pre_hooks().empty() ||
         node.tensor_post_acc_grad_hooks();
}

// Whether the graph is torch's own nodes alone, over plain tensors on one GPU and perhaps the CPU.
static bool is_plain_graph(Node* root) {
  ska::flat_hash_set<Node*> seen{root};
  std::vector<Node*> left{root};
  DeviceIndex gpu = -1;
  while (!left.empty()) {
    Node& node = *left.back();
    left.pop_back();
    if (!is_built_in(node) || has_hooks(node)) return false;
    for (size_t i = 0; i < node.num_inputs(); i++) {
      const auto& input = node.input_metadata(i);
      if (input.is_tensor_subclass()) return false;
      if (!input.device().is_cuda()) continue;
      if (gpu >= 0 && gpu != input.device().index()) return false;
      gpu = input.device().index();
    }
    for (const auto& edge : node.next_edges())
      if (edge.function && seen.insert(edge.function.get()).second) left.push_back(edge.function.get());
  }
  return gpu >= 0;
}

static void keep_backward_here(bool keep) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(!keep);
  t_frames_hidden = keep;  // the GPU's thread has no Python frames, and findings must not depend on the thread
}

static bool may_keep_backward_here(const Tensor& output) {
  return c10::AutogradState::get_tls_state().get_multithreading_enabled() && !g_saved_tensors_had_hooks &&
         torch::autograd::get_current_graph_task_id() < 0 && !c10::impl::TorchDispatchModeTLS::stack_len() &&
         !at::hasCallbacks() && output.grad_fn() && is_plain_graph(output.grad_fn().get());
}

}  // namespace drygpu
