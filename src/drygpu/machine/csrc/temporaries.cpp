// Memory that a CUDA kernel takes while it runs. rules/temporaries.py knows the sizes.
#include "core.h"

namespace drygpu {

class Temporaries {
 public:
  // Takes what the kernel allocates before its results. Python is asked only about calls large enough to matter.
  Temporaries(const c10::OperatorHandle& op, Arguments arguments, DeviceIndex device) : device_(device) {
    bool dense = true, large = false;
    for (const IValue& argument : arguments)
      each_tensor(argument, [&](const Tensor& tensor) {
        dense &= is_dense(tensor);
        large |= dense && tensor.nbytes() > kMiB;
      });
    if (!dense || !large) return;
    sizes_ = ask("temporaries", {c10::toString(op.operator_name()), list(meta_arguments(arguments))});
    take(0);
  }

  void take_after_results() { take(1); }

 private:
  DeviceIndex device_;
  IValue sizes_;
  std::vector<BlockPointer> blocks_;

  void take(size_t stage) {
    if (!sizes_.isTuple()) return;
    for (const IValue& size : sizes_.toTupleRef().elements()[stage].toTupleRef().elements())
      if (size.toInt()) blocks_.push_back(enter_block(size.toInt(), device_, here()));
  }
};

}  // namespace drygpu
