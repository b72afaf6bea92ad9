#include "host_aliases.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "backend.h"

namespace ferry::sim {
namespace {

c10::DispatchKeySet keys_for(c10::Layout layout, c10::Device device) {
  using Key = c10::DispatchKey;
  const Key functionality = layout == c10::kStrided  ? Key::Dense
                            : layout == c10::kSparse ? Key::Sparse
                                                     : Key::SparseCsr;
  if (!device.is_cpu()) return c10::DispatchKeySet(simulated_key(functionality));
  return c10::DispatchKeySet(
      c10::toRuntimePerBackendFunctionalityKey(functionality, c10::BackendComponent::CPUBit));
}

void copy_geometry(const at::Tensor& from, const at::Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

at::Tensor dense_alias(const at::Tensor& tensor, c10::Storage storage) {
  c10::DispatchKeySet keys = keys_for(c10::kStrided, storage.device());
  if (tensor._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  copy_geometry(tensor, alias);
  c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
  if (tensor.is_conj()) impl._set_conj(true);
  if (tensor.is_neg()) impl._set_neg(true);
  return alias;
}

/// A nested tensor's sizes are on the CPU wherever its values are.
at::Tensor nested_alias(const at::Tensor& tensor, c10::Storage storage) {
  const auto& nested = *at::native::get_nested_tensor_impl(tensor);
  const auto length = static_cast<std::int64_t>(storage.nbytes() / tensor.itemsize());
  const c10::DispatchKeySet keys = keys_for(c10::kStrided, storage.device());
  const at::Tensor buffer =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  buffer.unsafeGetTensorImpl()->set_sizes_contiguous({length});
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      buffer, nested.get_nested_sizes(), nested.get_nested_strides(), nested.get_storage_offsets());
}

at::Tensor strided_alias(const at::Tensor& tensor, c10::Storage storage) {
  return (tensor.is_nested() ? nested_alias : dense_alias)(tensor, std::move(storage));
}

/// Gives the sparse tensor `to` the sizes of `from`, and its indices and values after `convert`.
template <typename Convert>
void copy_parts(const at::Tensor& from, const at::Tensor& to, const Convert& convert) {
  if (from.layout() == c10::kSparse) {
    const auto& source = *static_cast<at::SparseTensorImpl*>(from.unsafeGetTensorImpl());
    auto& target = *static_cast<at::SparseTensorImpl*>(to.unsafeGetTensorImpl());
    target.raw_resize_(source.sparse_dim(), source.dense_dim(), from.sizes());
    target.set_indices_and_values_unsafe(convert(source.indices()), convert(source.values()));
    target.set_coalesced(source.coalesced());
    return;
  }
  const auto& source = *static_cast<at::SparseCsrTensorImpl*>(from.unsafeGetTensorImpl());
  static_cast<at::SparseCsrTensorImpl*>(to.unsafeGetTensorImpl())
      ->set_member_tensors(convert(source.compressed_indices()), convert(source.plain_indices()),
                           convert(source.values()), from.sizes());
}

template <typename Convert>
at::Tensor sparse_alias(const at::Tensor& tensor, c10::Device device, const Convert& convert) {
  const c10::DeviceGuard guard(device);
  const c10::DispatchKeySet keys = keys_for(tensor.layout(), device);
  at::Tensor alias =
      tensor.layout() == c10::kSparse
          ? at::detail::make_tensor<at::SparseTensorImpl>(keys, tensor.dtype())
          : at::detail::make_tensor<at::SparseCsrTensorImpl>(keys, device, tensor.layout(), tensor.dtype());
  copy_parts(tensor, alias, convert);
  return alias;
}

const void* identity_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }
const void* identity_of(const c10::Storage& storage) { return storage.unsafeGetStorageImpl(); }

}  // namespace

template <typename T>
void HostAliases::AliasPairs<T>::add(T original, T host) {
  if (pairs_.size() >= kFew) {
    for (const void* identity : {identity_of(original), identity_of(host)})
      later_.emplace(identity, pairs_.size());
  }
  pairs_.push_back({std::move(original), std::move(host)});
}

template <typename T>
auto HostAliases::AliasPairs<T>::find(const T& value, T Pair::*side) const -> const Pair* {
  const auto matches = [&](const Pair& pair) { return identity_of(pair.*side) == identity_of(value); };
  for (std::size_t i = 0; i < std::min(pairs_.size(), kFew); ++i) {
    if (matches(pairs_[i])) return &pairs_[i];
  }
  const auto found = later_.find(identity_of(value));
  return found != later_.end() && matches(pairs_[found->second]) ? &pairs_[found->second] : nullptr;
}

c10::Storage HostAliases::host_storage(const c10::Storage& storage) {
  if (const StoragePair* pair = storages_.find(storage, &StoragePair::original)) return pair->host;
  // The storage borrows the device's memory. It allocates its own only if a kernel resizes it.
  c10::DataPtr data(storage.mutable_data(), c10::DeviceType::CPU);
  if (lifetime_ == Lifetime::keeps_originals) {
    data = {data.get(), new c10::Storage(storage),
            [](void* kept) { delete static_cast<c10::Storage*>(kept); }, c10::DeviceType::CPU};
  }
  c10::Storage host(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data),
                    c10::GetCPUAllocator(), storage.resizable());
  storages_.add(storage, host);
  return host;
}

c10::Storage HostAliases::device_storage(const c10::Storage& host, c10::Device device) {
  if (const StoragePair* pair = storages_.find(host, &StoragePair::host)) {
    if (pair->original.data() != host.data()) {
      pair->original.set_data_ptr_noswap(adopt(host, pair->original.device()));
      pair->original.set_nbytes(host.nbytes());
    }
    return pair->original;
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), adopt(host, device),
                       device_allocator(), true);
  storages_.add(storage, host);
  return storage;
}

at::Tensor HostAliases::to_host(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (const TensorPair* pair = tensors_.find(tensor, &TensorPair::original)) return pair->host;
  at::Tensor host = tensor;
  if (is_simulated(tensor.device())) {
    host = tensor.layout() == c10::kStrided
               ? strided_alias(tensor, host_storage(tensor.storage()))
               : sparse_alias(tensor, c10::DeviceType::CPU,
                              [this](const at::Tensor& part) { return to_host(part); });
    // Some kernels save what their backward pass needs only if an input requires grad.
    if (tensor.requires_grad()) host.unsafeGetTensorImpl()->set_requires_grad(true);
  }
  tensors_.add(tensor, host);
  return host;
}

at::Tensor HostAliases::to_device(const at::Tensor& result, c10::Device device) {
  if (!result.defined() || !result.is_cpu() || !is_simulated(device)) return result;
  if (const TensorPair* pair = tensors_.find(result, &TensorPair::host)) return pair->original;
  if (result.is_quantized() || result.is_mkldnn())
    cannot_simulate("A quantized or MKL-DNN tensor on a device");
  if (result.layout() == c10::kStrided)
    return strided_alias(result, device_storage(result.storage(), device));
  return sparse_alias(result, device, [&](const at::Tensor& part) {
    return dense_alias(part, device_storage(part.storage(), device));
  });
}

void HostAliases::write_back(const at::Tensor& tensor) {
  // A nested tensor cannot be resized.
  if (!tensor.defined() || !is_simulated(tensor.device()) || tensor.is_nested()) return;
  const at::Tensor host = to_host(tensor);
  const c10::Device device = tensor.device();
  if (tensor.layout() != c10::kStrided) {
    return copy_parts(host, tensor, [&](const at::Tensor& part) {
      return dense_alias(part, device_storage(part.storage(), device));
    });
  }
  c10::Storage storage = device_storage(host.storage(), device);
  if (!storage.is_alias_of(tensor.storage()))
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides() ||
      host.storage_offset() != tensor.storage_offset()) {
    copy_geometry(host, tensor);
  }
}

}  // namespace ferry::sim
