// Makes CPU tensors that alias the memory of simulated tensors, for the duration of one operator call.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

namespace ferry::sim {

class HostAliases {
 public:
  /// Says whether an alias only borrows its memory, or may outlive the call and the original tensor.
  enum class Lifetime : std::uint8_t { borrows, keeps_originals };

  explicit HostAliases(Lifetime lifetime = Lifetime::borrows) : lifetime_(lifetime) {}

  /// Returns the CPU alias of a simulated tensor, and any other tensor unchanged. If tensors share a storage,
  /// so do their aliases.
  [[nodiscard]] at::Tensor to_host(const at::Tensor& tensor);

  /// Converts a CPU kernel's result to a tensor on `device`. The result can be an argument, a view of one, or
  /// new memory that the device then adopts.
  [[nodiscard]] at::Tensor to_device(const at::Tensor& result, c10::Device device);

  /// Updates a tensor that a kernel wrote to, in case the kernel resized its alias or gave it new memory.
  void write_back(const at::Tensor& tensor);

 private:
  /// Pairs tensors or storages with their aliases. Most calls have a few, but `cat` may have thousands.
  template <typename T>
  class AliasPairs {
   public:
    struct Pair {
      T original;
      T host;
    };

    void add(T original, T host);
    /// Returns the pair that has `value` on that side, or null.
    [[nodiscard]] const Pair* find(const T& value, T Pair::*side) const;

   private:
    static constexpr std::size_t kFew = 8;

    c10::SmallVector<Pair, kFew> pairs_;
    ska::flat_hash_map<const void*, std::size_t> later_;  ///< This finds the pairs beyond the first few.
  };
  using TensorPair = AliasPairs<at::Tensor>::Pair;
  using StoragePair = AliasPairs<c10::Storage>::Pair;

  c10::Storage host_storage(const c10::Storage& storage);
  c10::Storage device_storage(const c10::Storage& host, c10::Device device);

  Lifetime lifetime_;
  AliasPairs<at::Tensor> tensors_;
  AliasPairs<c10::Storage> storages_;
};

}  // namespace ferry::sim
