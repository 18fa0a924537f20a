// Memory that a CUDA kernel takes while it runs. rules/temporaries.py knows the sizes.
#include "core.h"

namespace drygpu {

// For one operator. Python is asked only about calls large enough to matter, and once for each of their shapes.
class Temporaries {
 public:
  // They are taken once the results are there, and given back at once.
  void count(const c10::OperatorHandle& op, Arguments arguments, DeviceIndex device) {
    bool dense = true, large = false;
    for (const IValue& argument : arguments)
      each_tensor(argument, [&](const Tensor& tensor) {
        dense &= is_dense(tensor);
        large |= dense && tensor.nbytes() > kMiB;
      });
    if (!dense || !large) return;
    std::vector<BlockPointer> blocks;
    Sizes wanted = sizes(op, arguments);
    for (const IValue& size : wanted->elements())
      if (size.toInt()) blocks.push_back(enter_block(size.toInt(), device, here()));
  }

 private:
  using Sizes = c10::intrusive_ptr<c10::ivalue::Tuple>;
  static constexpr size_t kMostKept = 4096;  // lengths that never repeat would otherwise add up
  std::unordered_map<std::string, Sizes> known_;

  Sizes sizes(const c10::OperatorHandle& op, Arguments arguments) {
    std::string key;
    for (const IValue& argument : arguments) describe(argument, key, false);
    {
      std::lock_guard lock(fork_safe_mutex<Temporaries>());
      if (auto found = known_.find(key); found != known_.end()) return found->second;
    }
    Sizes sizes = ask("temporaries", {c10::toString(op.operator_name()), list(meta_arguments(arguments))}).toTuple();
    std::lock_guard lock(fork_safe_mutex<Temporaries>());
    if (known_.size() >= kMostKept) known_.clear();
    return known_[key] = sizes;
  }
};

}  // namespace drygpu
