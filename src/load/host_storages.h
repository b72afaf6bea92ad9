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

/// Memory that stays valid until `release(context)`, which any thread may call.
struct HostBytes {
  std::byte* data = nullptr;
  void* context = nullptr;
  void (*release)(void*) noexcept = nullptr;
};

enum class Mapping : std::uint8_t { none, copy_on_write, shared };

struct HostOptions {
  bool verify = true;
  /// Whatever is compressed, converted or misaligned in the file is read all the same.
  Mapping mapping = Mapping::none;
  Progress progress{};
};

class HostStorages {
 public:
  /// Damage is ErrorKind::damaged and names the tensors.
  HostStorages(const Document& document, std::span<const StorageId> storages, const HostOptions& options);
  HostStorages(const HostStorages&) = delete;
  HostStorages& operator=(const HostStorages&) = delete;
  ~HostStorages() = default;

  /// Hands over the bytes of `storages[index]`. Those that are not taken die with this object.
  [[nodiscard]] HostBytes take(std::size_t index);

 private:
  struct Place {
    std::shared_ptr<os::MappedMemory> file{};  ///< Null if the bytes are in the arena.
    std::uint64_t at = 0;                      ///< An offset in the file, or an index in the arena.
  };

  void map(const Document& document, std::span<const StorageId> storages, const HostOptions& options);

  std::vector<Place> places_;
  std::optional<HostArena> arena_;
};

}  // namespace ferry::detail
