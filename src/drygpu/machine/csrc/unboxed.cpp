// A short cut past the boxed kernel for the commonest signatures, those of pointwise operators and matrix products.
// Boxing is much of what the core adds to a small operator. A call that needs a rule, another dtype or a
// substitute goes to the boxed kernel.
#include <torch/library.h>

#include "core.h"
#include "rule.h"

namespace drygpu {

template <class Result, class Self, class... Others>
class Unboxed {
 public:
  using Signature = Result(Self, Others...);
  static constexpr bool kInPlace = std::is_reference_v<Result>;

  Unboxed(const c10::OperatorHandle& op, const Rule& rule, std::unique_ptr<Kernel> boxed)
      : op_(op.typed<Signature>()),
        special_dtypes_(rule.widened_dtypes | rule.substituted_dtypes),
        blas_(rule.blas),
        temporaries_(rule.temporaries),
        kernel_(*boxed),
        boxed_(c10::BoxedKernel::makeFromFunctor(std::move(boxed))) {}

  Result operator()(c10::DispatchKeySet keys, Self self, Others... others) {
    Kernel::Survey survey;
    size_t position = 0;
    see(survey, position++, self);
    (see(survey, position++, others), ...);
    if (C10_UNLIKELY(kernel_.is_doubtful(survey) || has(special_dtypes_, survey.dtype)))
      return c10::impl::BoxedKernelWrapper<Signature>::call(boxed_, op_, keys, self, others...);
    try {
      return compute(survey.device, self, others...);
    } catch (const c10::Error& error) {
      Kernel::reword(error, op_, {self, others...}, survey.device);
      throw;
    }
  }

 private:
  c10::TypedOperatorHandle<Signature> op_;
  uint64_t special_dtypes_;
  bool blas_, temporaries_;
  const Kernel& kernel_;  // which `boxed_` owns
  c10::BoxedKernel boxed_;

  void see(Kernel::Survey&, size_t, const c10::Scalar&) const {}
  DRYGPU_HOT void see(Kernel::Survey& survey, size_t position, const Tensor& tensor) const {
    survey.doubtful |= !is_dense(tensor) || is_traced(tensor) || (temporaries_ && tensor.nbytes() > kMiB);
    kernel_.see(survey, position, tensor);
  }

  static const c10::Scalar& on_host(Call&, const c10::Scalar& scalar) { return scalar; }
  static const Tensor& on_host(Call& call, const Tensor& tensor) { return call.alias(tensor, false); }

  Result compute(DeviceIndex device, Self self, Others... others) const {
    return Call::run({.device = device, .blas = blas_}, [&](Call& call) -> Result {
      constexpr c10::DispatchKeySet cpu(DispatchKey::CPU);
      const Tensor& host = call.alias(self, kInPlace);
      if constexpr (kInPlace) {
        op_.redispatch(cpu, const_cast<Tensor&>(host), on_host(call, others)...);
        call.write_back();
        return self;
      } else {
        return call.adopt(op_.redispatch(cpu, host, on_host(call, others)...));
      }
    });
  }
};

// A letter for each argument and then for each result: T for a tensor, W for a written one, S for a scalar, else ?.
static std::string signature_of(const c10::FunctionSchema& schema) {
  std::string letters;
  auto add = [&](const c10::Argument& argument) {
    auto kind = argument.real_type()->kind();
    const c10::AliasInfo* alias = argument.alias_info();
    char tensor = !alias ? 'T' : alias->isWrite() ? 'W' : '?';
    letters += kind == c10::TypeKind::TensorType ? tensor : kind == c10::TypeKind::NumberType ? 'S' : '?';
  };
  std::ranges::for_each(schema.arguments(), add);
  letters += '>';
  std::ranges::for_each(schema.returns(), add);
  return letters;
}

// Takes `boxed` if the operator has a short cut. Only for aten does the schema settle the C++ signature.
static std::optional<torch::CppFunction> unboxed_kernel(const c10::OperatorHandle& op, const Rule& rule,
                                                        std::unique_ptr<Kernel>& boxed) {
  if (rule.missing || rule.direct || rule.resizes || rule.synchronizes || rule.cpu_results || g_hollow_above ||
      !op.operator_name().name.starts_with("aten::"))
    return std::nullopt;
  using T = const Tensor&;
  using W = Tensor&;
  using S = const c10::Scalar&;
  std::string signature = signature_of(op.schema());
  if (signature == "T>T") return torch::CppFunction(Unboxed<Tensor, T>(op, rule, std::move(boxed)));
  if (signature == "TT>T") return torch::CppFunction(Unboxed<Tensor, T, T>(op, rule, std::move(boxed)));
  if (signature == "TTS>T") return torch::CppFunction(Unboxed<Tensor, T, T, S>(op, rule, std::move(boxed)));
  if (signature == "WT>W") return torch::CppFunction(Unboxed<W, W, T>(op, rule, std::move(boxed)));
  if (signature == "WTS>W") return torch::CppFunction(Unboxed<W, W, T, S>(op, rule, std::move(boxed)));
  return std::nullopt;
}

}  // namespace drygpu
