// Brings storages into host memory, by reading them or by mapping their file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include <vector>

#include "graph/document.h"
#include "io/memory/host_memory.h"
#include "os/os.h"
#include "tensorferry/progress.h"

namespace ferry::detail {

/// This memory stays valid until `release(context)` is called, which any thread may do.
struct HostBytes {
  std::byte* data = nullptr;
  void* context = nullptr;
  void (*release)(void*) noexcept = nullptr;
};

enum class Mapping : std::uint8_t { none, copy_on_write, shared };

struct HostOptions {
  bool verify = true;
  /// A storage that is compressed, converted or misaligned in the file is read instead of mapped.
  Mapping mapping = Mapping::none;
  Progress progress{};
};

class HostStorages {
 public:
  /// Damaged data throws ErrorKind::damaged, with the paths of the affected tensors.
  HostStorages(const Document& document, std::span<const StorageId> storages, const HostOptions& options);
  HostStorages(const HostStorages&) = delete;
  HostStorages& operator=(const HostStorages&) = delete;
  ~HostStorages() = default;

  /// Transfers ownership of the bytes of `storages[index]`. Bytes that are never taken are freed with this
  /// object.
  [[nodiscard]] HostBytes take(std::size_t index);

 private:
  struct FreeOnHeap {
    void operator()(void* block) const noexcept;
  };
  /// The bytes are in a file, on the heap, or else in the arena.
  struct Place {
    std::shared_ptr<os::MappedMemory> file{};
    std::unique_ptr<std::byte, FreeOnHeap> heap{};
    std::uint64_t at = 0;  ///< An offset in the file, or an index in the arena.
  };

  void map(const Document& document, std::span<const StorageId> storages, const HostOptions& options);

  std::vector<Place> places_;
  std::optional<HostArena> arena_;
};

}  // namespace ferry::detail
