// These limits bound the memory and time that untrusted input can use. docs/safety.md states the same
// figures.
#pragma once

#include <cstdint>
#include <optional>

namespace ferry::detail {

/// Five million transitions of five tensors each take 800 million opcodes and 25 million records.
inline constexpr std::uint64_t kMaxOpcodes = 1'000'000'000;
inline constexpr std::uint64_t kMaxValues = 1'000'000'000;  ///< This counts a graph's nodes, or its paths.
inline constexpr std::uint64_t kMaxZipRecords = 50'000'000;
inline constexpr std::uint64_t kMaxZipDirectoryBytes = 8ULL << 30U;
inline constexpr std::uint64_t kMaxStringBytes = (4ULL << 30U) - 1;  ///< Protocol 2 has the same limit.

/// These three bound what a small input can be expanded to, as by compression or by a program's code.
inline constexpr std::uint64_t kMaxPickleBytes = 2ULL << 30U;
inline constexpr std::uint64_t kMaxPickleSteps = 100'000'000;
inline constexpr std::uint64_t kMaxNodes = 20'000'000;
/// A compressed pickle may have this much more for each of its compressed bytes.
inline constexpr std::uint64_t kOpcodesPerCompressedByte = 16;
inline constexpr std::uint64_t kHeldBytesPerCompressedByte = 100;

inline constexpr std::uint64_t kMaxNesting = 10'000;
inline constexpr std::int64_t kMaxClassNesting = 16;  ///< This counts the dots in Outer.Inner.
inline constexpr std::uint64_t kMaxDimensions = 128;
inline constexpr std::uint64_t kUsualPathBytes = 256;
/// This counts the paths of all tensors together, each as far as it is longer than usual.
inline constexpr std::uint64_t kMaxPathBytes = 1ULL << 30U;
inline constexpr std::uint64_t kMaxInflatedBytes = 256ULL << 30U;
inline constexpr std::uint64_t kMaxFileDepth = 8;       ///< This counts files within files, and archives.
inline constexpr std::uint64_t kMaxNestedFiles = 4096;  ///< This counts the files that are held as bytes.
inline constexpr std::uint64_t kMaxMembers = 100'000;   ///< This counts the files of an archive or a folder.
inline constexpr std::uint64_t kMaxFolderDepth = 4;
inline constexpr std::uint64_t kMaxJsonBytes = 100'000'000;  ///< The safetensors library has the same limit.
inline constexpr std::uint64_t kMaxCodeBytes = 512ULL
                                               << 20U;  ///< This counts all of a program's code and graphs.
inline constexpr std::size_t kMaxCodeNesting = 1'000;   ///< This counts brackets within one another.
inline constexpr std::size_t kMaxCodeDevices = 1'000'000;

/// Returns a * b + c, or nullopt if that overflows int64, the type in which PyTorch keeps sizes.
[[nodiscard]] inline std::optional<std::int64_t> multiply_add(std::int64_t a, std::int64_t b,
                                                              std::int64_t c = 0) {
  std::int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result) || __builtin_add_overflow(result, c, &result))
    return std::nullopt;
  return result;
}

}  // namespace ferry::detail
