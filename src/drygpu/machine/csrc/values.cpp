// Whether a tensor's values are real, made up or absent, and the stand-ins for those that were not computed.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include "core.h"

namespace drygpu {

// Null for memory that torch borrows, such as numpy's, which counts as real.
Values* values_of(const c10::DataPtr& pointer) {
  void* context = pointer.get_context();
  c10::DeleterFnPtr deleter = pointer.get_deleter();
  if (!context) return nullptr;
  if (deleter == free_block) return &static_cast<Block*>(context)->values;
  if (deleter == free_hollow) return &static_cast<Hollow*>(context)->values;
  if (deleter == free_host || deleter == free_pinned) return &header_of(context).values;
  return deleter == release_held ? values_of(static_cast<c10::Storage*>(context)->data_ptr()) : nullptr;
}

static Values* mark_of(const Tensor& tensor) {
  return is_dense(tensor) && tensor.has_storage() ? values_of(tensor.unsafeGetTensorImpl()->unsafe_storage().data_ptr())
                                                  : nullptr;
}

static Values values_in(const Tensor& tensor) {
  Values* mark = mark_of(tensor);
  return mark ? *mark : Values::kReal;
}

static bool is_hollow(const Tensor& tensor) { return values_in(tensor) == Values::kHollow; }

static void mark_made_up(const Tensor& tensor) {
  if (Values* mark = mark_of(tensor)) *mark = std::max(*mark, Values::kMadeUp);
}

// While one lives, this thread's CPU operators compute whatever they are given.
struct Computing {
  bool outer = std::exchange(t_computes, true);
  ~Computing() { t_computes = outer; }
};

// Numbers between 0.05 and 0.95, which are valid as probabilities and under a logarithm, a root or a division; integers
// of 0, which is a valid index. They depend only on the position, so all ranks get the same and branch alike.
static void write_stand_ins(const Tensor& tensor, int64_t first_position, bool truth = true) {
  if (!tensor.numel() || !tensor.storage().data()) return;
  Computing computing;
  c10::impl::ExcludeDispatchKeyGuard below(kAboveBackend);
  Tensor host = host_view(tensor);
  for (int64_t dim = 0; dim < host.dim(); dim++)
    if (!host.stride(dim)) host = host.narrow(dim, 0, 1);
  if (host.itemsize() == 1) {
    host.view(at::kByte).fill_(static_cast<int>(truth && host.scalar_type() == at::kBool));
  } else if (!is_floating(host.scalar_type())) {
    host.zero_();
  } else {
    Tensor numbers = at::detail::empty_cpu(host.sizes(), at::kFloat);
    float* data = numbers.mutable_data_ptr<float>();
    for (int64_t i = 0, count = numbers.numel(); i < count; i++) {
      auto bits = static_cast<uint32_t>(first_position + i + 1) * 0x9E3779B9u;  // scrambled by MurmurHash3's last step
      bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
      bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
      data[i] = 0.05f + static_cast<float>(static_cast<int32_t>(bits >> 8)) * (0.9f / (1 << 24));
    }
    host.copy_(numbers);
  }
}

// `tensor` was to get values that nobody computed. If it keeps its own, they are only marked.
static void make_up(const Tensor& tensor, bool keeps_own = false, int64_t first_position = 0) {
  if (!is_dense(tensor) || !tensor.numel() || is_hollow(tensor)) return;
  Values* mark = mark_of(tensor);
  if (!is_large(tensor.scalar_type(), tensor.nbytes(), true)) {
    if (!keeps_own) write_stand_ins(tensor, first_position);
    mark_made_up(tensor);
  } else if (mark) {
    *mark = Values::kHollow;
  }
}

// Whether the copy is done with, because one side has no values.
static bool copy_without_values(const Tensor& to, const Tensor& from) {
  if (C10_LIKELY(!g_hollow_above) || from.is_meta()) return false;
  if (values_in(from) == Values::kMadeUp) mark_made_up(to);
  if (!is_hollow(to) && !is_hollow(from)) return false;
  c10::DimVector both = at::infer_size_dimvector(to.sizes(), from.sizes());
  TORCH_CHECK(to.sizes() == c10::IntArrayRef(both), "output with shape ", to.sizes(),
              " doesn't match the broadcast shape ", c10::IntArrayRef(both));
  make_up(to, false, from.storage_offset());
  return true;
}

}  // namespace drygpu
