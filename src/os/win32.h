// What the Windows source files of this folder need from each other. Nothing outside src/os includes it.
//
// Text is UTF-8 everywhere else in the program, and MinGW's std::filesystem::path converts from and to that.
// These files call only the UTF-16 functions of Windows, so the code page never matters.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "os/os.h"

namespace ferry::detail::os {

/// Every file is opened with this mode, which lets others read, write, rename and delete it.
extern const unsigned long kShareAll;

/// Converts between a File and its HANDLE. Windows guarantees that a handle fits in 32 bits.
[[nodiscard]] void* handle_of(const File& file);
[[nodiscard]] File owning(void* handle);

/// Throws for the Windows error `code`. The error carries the errno value that means the same.
[[noreturn]] void fail_windows(unsigned long code, std::string_view action, std::string_view name);

/// Returns the errno value that means the same as a Windows error, or EIO if there is none.
[[nodiscard]] int errno_for(unsigned long code) noexcept;

/// Returns an absolute form of `path` that is not bound by the limit of 260 characters.
[[nodiscard]] std::wstring extended_path(const std::filesystem::path& path);

/// Opens a file that exists, with kShareAll.
[[nodiscard]] File open_shared(const std::wstring& path, unsigned long access, unsigned long flags = 0);

/// Windows has no /dev/stdin, /dev/stdout or /dev/stderr, so these names are given their usual meaning here.
/// Returns a new handle on that stream, or nothing for any other path.
[[nodiscard]] std::optional<File> standard_stream(const std::filesystem::path& path);

/// Writes all of `bytes` at `offset`, or at the file's position if there is none. Returns 0 or the error.
[[nodiscard]] unsigned long write_all(void* handle, std::optional<std::uint64_t> offset,
                                      std::span<const std::byte> bytes) noexcept;

}  // namespace ferry::detail::os
