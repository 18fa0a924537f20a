// The one gate through which a kernel runs for a GPU, `Call::run`. GPU tensors go in as zero-copy CPU aliases, and CPU
// results come out as GPU tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "core.h"

namespace drygpu {

constexpr c10::DispatchKeySet kLazyKeys({DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor});

// A tensor like `like`, over another storage.
static Tensor rewrap(const Tensor& like, c10::Storage storage) {
  auto keys = c10::DispatchKeySet(storage.device_type() == kCuda ? DispatchKey::CUDA : DispatchKey::CPU) |
              (like.key_set() & kLazyKeys);
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return tensor;
}

static void release_held(void* held) { delete static_cast<c10::Storage*>(held); }

static c10::DataPtr hold(const c10::Storage& storage) {
  return {const_cast<void*>(storage.data()), new c10::Storage(storage), release_held, Device(c10::kCPU)};
}

Tensor host_view(const Tensor& tensor) {
  TORCH_CHECK(tensor.has_storage() && !tensor.is_nested(), "only a dense tensor has a host view");
  return rewrap(tensor, c10::Storage({}, tensor.storage().nbytes(), hold(tensor.storage()), nullptr, false));
}

// Gives `to` the shape of the sparse tensor `from`, and its members as `convert` turns them.
template <class Convert>
static void assign_sparse(const Tensor& to, const Tensor& from, Convert convert) {
  if (from.is_sparse()) {
    auto* source = static_cast<at::SparseTensorImpl*>(from.unsafeGetTensorImpl());
    auto* target = static_cast<at::SparseTensorImpl*>(to.unsafeGetTensorImpl());
    Tensor indices = convert(source->indices()), values = convert(source->values());
    bool may_change = target->allow_tensor_metadata_change();
    target->set_allow_tensor_metadata_change(true);
    target->raw_resize_(source->sparse_dim(), source->dense_dim(), source->sizes());
    target->set_indices_and_values_unsafe(indices, values);
    target->set_coalesced(source->coalesced());
    target->set_allow_tensor_metadata_change(may_change);
  } else {
    auto* source = static_cast<at::SparseCsrTensorImpl*>(from.unsafeGetTensorImpl());
    static_cast<at::SparseCsrTensorImpl*>(to.unsafeGetTensorImpl())
        ->set_member_tensors(convert(source->compressed_indices()), convert(source->plain_indices()),
                             convert(source->values()), source->sizes());
  }
}

// A sparse or nested tensor like `like` on another device, its members turned by `convert`.
template <class Convert>
static Tensor rebuild(const Tensor& like, Device device, Convert convert) {
  if (like.is_nested()) {
    auto* nested = static_cast<at::native::NestedTensorImpl*>(like.unsafeGetTensorImpl());
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        convert(nested->get_unsafe_storage_as_tensor()), nested->get_nested_sizes(), nested->get_nested_strides(),
        nested->get_storage_offsets());
  }
  c10::DispatchKeySet keys(c10::computeDispatchKey(like.scalar_type(), like.layout(), device));
  Tensor tensor = like.is_sparse()
                      ? at::detail::make_tensor<at::SparseTensorImpl>(keys, like.dtype())
                      : at::detail::make_tensor<at::SparseCsrTensorImpl>(keys, device, like.layout(), like.dtype());
  assign_sparse(tensor, like, convert);
  return tensor;
}

static bool is_dense(const Tensor& tensor) {
  return !tensor.key_set().has_any(c10::sparse_ks | c10::sparse_csr_ks |
                                   c10::DispatchKeySet(DispatchKey::NestedTensor));
}

// Of a dense tensor. `storage()` is a virtual call.
static c10::StorageImpl& storage_of(const Tensor& tensor) {
  return *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// Keys above the backend have had their turn, and must not see the operators that a CPU kernel is made of.
constexpr auto kAboveBackend = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

// Where a kernel runs, and what it needs.
struct Launch {
  DeviceIndex device;
  bool blas = false;         // it is a matrix product, for which cuBLAS keeps a workspace
  bool shares = false;       // Python or autograd may keep its tensors, so none is reused or relabelled in place
  bool keeps_graph = false;  // autograd records the CPU's operators that it is made of
};

class Call {
 public:
  // Calls `kernel(call)`, which takes its arguments from `alias` and gives its results to `adopt`.
  template <class Kernel>
  static decltype(auto) run(Launch launch, Kernel&& kernel) {
    check_usable(launch.device);
    if (launch.blas) reserve_blas_workspace(launch.device);
    c10::impl::ExcludeDispatchKeyGuard below(launch.keeps_graph ? c10::autocast_dispatch_keyset : kAboveBackend);
    Call call(launch);
    return kernel(call);
  }

  DRYGPU_HOT ~Call() {
    t_device = outer_device_;
    t_computing_for = outer_computing_;
    t_computes = outer_computes_;
    for (Pair& pair : pairs_)
      if (pair.reusable && pair.host.use_count() == 1 && pair.host.storage().use_count() == 1 &&
          spare_aliases_.size() < kSpareAliases)
        spare_aliases_.push_back(std::move(pair.host));
  }

  Call(const Call&) = delete;
  const Site* site() const { return site_; }

  // The caller keeps `tensor` alive until the call ends. The result is good for the call's first six dense tensors,
  // and otherwise until the next. `resized`: the operator is about to give it storage, so it need not have enough now.
  DRYGPU_HOT const Tensor& alias(const Tensor& tensor, bool writes, bool resized = false) {
    if (!tensor.is_cuda()) {
      if (tensor.has_storage()) host_arguments_.push_back(tensor.storage().unsafeGetStorageImpl());
      return tensor;
    }
    if (C10_UNLIKELY(!is_dense(tensor))) return alias_composite(tensor, writes);
    c10::StorageImpl& storage = storage_of(tensor);
    if (!resized) use(tensor, storage, writes);

    const c10::Storage* shadow = nullptr;  // one for each storage, so that the kernel's overlap checks work
    for (Pair& pair : pairs_) {
      if (pair.gpu->is_same(tensor)) {
        pair.written |= writes;
        return pair.host;
      }
      if (pair.storage == &storage) shadow = &pair.host.storage();
    }
    bool reusable = recycles_ && !shadow && !tensor.key_set().has_any(kLazyKeys);
    Tensor host =
        reusable && !spare_aliases_.empty() ? reuse_alias(tensor, storage) : new_alias(tensor, storage, shadow);
    return pairs_.emplace_back(Pair{Gpu::borrowed(tensor), std::move(host), &storage, writes, reusable}).host;
  }

  // For a call that computes nothing, these two stand for `alias` and `adopt`.
  void touch(const Tensor& tensor, bool writes) {
    if (tensor.is_cuda()) use(tensor, storage_of(tensor), writes);
  }

  Tensor written(Tensor tensor) {
    if (Block* block = block_of(storage_of(tensor)))
      block->write = access_now(tensor, current_stream(block->device), site_);
    return tensor;
  }

  // The kernel may have resized what it wrote to.
  void write_back() {
    for (size_t i = 0; i < pairs_.size(); i++)
      if (pairs_[i].written && pairs_[i].storage) write_back_dense(pairs_[i]);
    for (size_t i = 0; i < pairs_.size(); i++) {
      if (!pairs_[i].written || pairs_[i].storage || pairs_[i].gpu->is_nested()) continue;
      Pair pair = pairs_[i];  // adopting may move the pairs
      assign_sparse(*pair.gpu, pair.host, [this](const Tensor& member) { return adopt(member); });
    }
  }

  // The argument that this alias stands for; any other tensor as it is.
  Tensor original(Tensor tensor) const {
    for (const Pair& pair : pairs_)
      if (pair.host.is_same(tensor)) return *pair.gpu;
    return tensor;
  }

  DRYGPU_HOT Tensor adopt(Tensor result) {
    if (!is_new_and_plain(result)) return adopt_other(original(std::move(result)));
    c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
    c10::StorageImpl& storage = storage_of(result);
    storage.set_data_ptr_noswap(relabel(storage.set_data_ptr({}), storage.nbytes(), device_, site_));
    storage.set_allocator(gpu_allocator());
    storage.set_resizable(true);
    impl._change_backend_component_keys({kCuda, device_});
    impl.set_storage_keep_dtype(impl.unsafe_storage());
    return written(std::move(result));
  }

 private:
  using Gpu = c10::MaybeOwned<Tensor>;  // a second reference to a tensor that Python holds would take the GIL
  struct Pair {
    Gpu gpu;
    Tensor host;
    c10::StorageImpl* storage;  // the GPU's; null for a sparse or nested tensor
    bool written, reusable;
  };

  static constexpr size_t kSpareAliases = 32;  // more than the tensors of any operator that takes no list

  DeviceIndex device_, outer_device_, outer_computing_;
  const Site* site_;
  bool recycles_, outer_computes_;
  c10::SmallVector<Pair, 6> pairs_;
  c10::SmallVector<c10::StorageImpl*, 4> host_arguments_;
  std::vector<Tensor>& spare_aliases_ = spare_aliases();
  std::vector<Tensor> members_;  // of sparse and nested arguments, which may drop them

  explicit Call(Launch launch)
      : device_(launch.device),
        outer_device_(std::exchange(t_device, device_)),
        outer_computing_(std::exchange(t_computing_for, device_)),
        site_(here()),
        recycles_(!launch.shares),
        outer_computes_(std::exchange(t_computes, !launch.keeps_graph)) {
    note_saved_tensor_hooks();
  }

  // Whether the result is a dense CPU tensor that nothing else holds, so that it can become the GPU's in place.
  bool is_new_and_plain(const Tensor& result) const {
    return recycles_ && result.is_cpu() && is_dense(result) && !result.is_quantized() && !result.is_mkldnn() &&
           result.use_count() == 1 && result.storage().use_count() == 1;
  }

  DRYGPU_RARE Tensor adopt_other(Tensor result) {
    if (!result.is_cpu()) return result;
    if (C10_UNLIKELY(result.is_quantized() || result.is_mkldnn()))
      ask("unsupported", {"quantized and MKL-DNN tensors on a GPU"});
    if (C10_UNLIKELY(!is_dense(result)))
      return rebuild(result, {kCuda, device_}, [this](const Tensor& member) { return adopt(member); });

    c10::StorageImpl& storage = storage_of(result);
    for (Pair& pair : pairs_)
      if (pair.storage && &storage_of(pair.host) == &storage) return rewrap(result, pair.gpu->storage());
    if (std::ranges::count(host_arguments_, &storage)) return adopt(result.clone());

    c10::DataPtr memory = relabel(hold(result.storage()), storage.nbytes(), device_, site_);
    Tensor gpu = rewrap(result, c10::Storage({}, storage.nbytes(), std::move(memory), gpu_allocator(), true));
    pairs_.push_back({Gpu::owned(Tensor(gpu)), result, &storage_of(gpu), false, false});
    return written(std::move(gpu));
  }

  // Making an alias costs three allocations, a fifth of a small operator's time.
  static std::vector<Tensor>& spare_aliases() {
    static thread_local std::vector<Tensor> spare;
    return spare;
  }

  static c10::DataPtr borrow(const c10::StorageImpl& storage) {
    return {const_cast<void*>(storage.data()), Device(c10::kCPU)};
  }

  DRYGPU_RARE static Tensor new_alias(const Tensor& tensor, c10::StorageImpl& storage, const c10::Storage* shadow) {
    c10::InferenceMode ordinary(false);  // it may be reused outside inference mode
    return rewrap(tensor, shadow ? *shadow
                                 : c10::Storage({}, storage.nbytes(), borrow(storage), c10::GetAllocator(c10::kCPU),
                                                storage.resizable()));
  }

  Tensor reuse_alias(const Tensor& tensor, c10::StorageImpl& storage) {
    Tensor host = std::move(spare_aliases_.back());
    spare_aliases_.pop_back();
    c10::TensorImpl& impl = *host.unsafeGetTensorImpl();
    c10::StorageImpl& shadow = storage_of(host);
    shadow.set_data_ptr_noswap(borrow(storage));
    shadow.set_nbytes(storage.nbytes());
    shadow.set_resizable(storage.resizable());
    if (impl.dtype() != tensor.dtype()) impl.set_storage_and_dtype(impl.unsafe_storage(), tensor.dtype());
    if (impl.sizes() != tensor.sizes() || impl.strides() != tensor.strides() ||
        impl.storage_offset() != tensor.storage_offset())
      impl.set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return host;
  }

  DRYGPU_RARE const Tensor& alias_composite(const Tensor& tensor, bool writes) {
    for (Pair& pair : pairs_) {
      if (!pair.gpu->is_same(tensor)) continue;
      pair.written |= writes;
      return pair.host;
    }
    Tensor host = rebuild(tensor, Device(c10::kCPU),
                          [&](const Tensor& member) { return alias(members_.emplace_back(member), writes); });
    for (Pair& pair : pairs_) pair.reusable = false;
    return pairs_.emplace_back(Pair{Gpu::borrowed(tensor), std::move(host), nullptr, writes, false}).host;
  }

  void use(const Tensor& tensor, c10::StorageImpl& storage, bool writes) {
    if (!tensor.numel() || tensor._is_zerotensor()) return;
    size_t needed = tensor.is_contiguous()
                        ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
                        : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                           tensor.storage_offset());
    if (C10_UNLIKELY(needed > storage.nbytes() || !storage.data()))
      throw_cuda_error(700, "an illegal memory access was encountered");
    Block* block = block_of(storage);
    if (!block) return;
    if (C10_UNLIKELY(block->overwritten))
      throw_if_refusal(ask("overwritten_use", {block->overwritten, address_of(site_)}));
    if (int64_t token = block->deferred.load(std::memory_order_acquire); C10_UNLIKELY(token)) {
      DeviceIndex computing = std::exchange(t_computing_for, -1);
      auto resume = c10::make_scope_exit([&] { t_computing_for = computing; });
      ask("deferred_use", {token});
    }
    note_access(tensor, *block, writes, site_);
  }

  void write_back_dense(Pair& pair) {
    const Tensor &gpu = *pair.gpu, &host = pair.host;
    c10::StorageImpl& shadow = storage_of(host);
    if (shadow.data() != pair.storage->data()) {
      c10::DataPtr grown = shadow.data_ptr().get_context() && host.storage().use_count() == 1
                               ? shadow.set_data_ptr(borrow(shadow))
                               : hold(host.storage());
      pair.storage->set_data_ptr_noswap(
          relabel(std::move(grown), shadow.nbytes(), static_cast<DeviceIndex>(gpu.get_device()), site_));
      pair.storage->set_nbytes(shadow.nbytes());
      pair.reusable = false;
    }
    if (gpu.sizes() != host.sizes() || gpu.strides() != host.strides() ||
        gpu.storage_offset() != host.storage_offset()) {
      gpu.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      written(gpu);
    }
    if (host.is_conj() != gpu.is_conj()) {
      gpu._set_conj(host.is_conj());
      pair.reusable = false;
    }
  }
};

// Counts as a kernel's read, and makes the host wait for nothing. The result keeps the bytes even if the GPU's storage
// is resized, as FSDP's is.
Tensor lend_to_host(const Tensor& tensor) {
  return Call::run({.device = static_cast<DeviceIndex>(tensor.get_device()), .shares = true}, [&](Call& call) {
    Tensor alias = call.alias(tensor, false);
    Block* block = block_of(storage_of(tensor));
    if (!block) return alias.clone();
    if (!block->lent) {
      c10::DataPtr borrowed(block->host.get(), Device(c10::kCPU));
      block->lent = c10::Storage({}, block->requested, std::exchange(block->host, std::move(borrowed)), nullptr, false);
    }
    if (Values* values = values_of(block->lent.data_ptr())) *values = block->values;
    return rewrap(tensor, c10::Storage({}, block->requested, hold(block->lent), nullptr, false));
  });
}

// Counts as a kernel's result, and the caller gives `tensor` up. Memory that another tensor shares, or that is not all
// this one's, is copied.
Tensor take_from_host(const Tensor& tensor, DeviceIndex device) {
  const c10::Storage& storage = tensor.storage();
  bool alone = storage.use_count() == 1 && storage.resizable() && storage.nbytes() == tensor.nbytes() &&
               tensor.is_non_overlapping_and_dense();
  c10::impl::ExcludeDispatchKeyGuard below(kAboveBackend);
  Tensor own = alone ? tensor : tensor.clone();
  return Call::run({.device = device, .shares = true}, [&](Call& call) { return call.adopt(own); });
}

}  // namespace drygpu
