// Paths, errors, input files and locks on Windows. Output files are in windows_output.cpp.
//
// No child process inherits a file that is opened here. Every file is shared for deletion, since otherwise
// nobody could replace a checkpoint while it is being read. Input is opened for overlapped I/O, since Windows
// would otherwise let only one thread read it at a time.
#include <windows.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <thread>

#include "base/fail.h"
#include "os/win32.h"

namespace ferry::detail::os {
namespace {

/// This is ERROR_DISK_QUOTA_EXCEEDED, which MinGW lacks.
constexpr DWORD kDiskQuotaExceeded = 1295;

/// Network shares refuse much larger requests than this.
constexpr std::size_t kLargestRequest = 16 << 20;

OVERLAPPED request_at(std::uint64_t offset) {
  OVERLAPPED request{};
  request.Offset = static_cast<DWORD>(offset);
  request.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return request;
}

std::uint64_t joined(DWORD high, DWORD low) { return std::uint64_t{high} << 32 | low; }

std::optional<FileStamp> stamp_of(HANDLE handle) {
  BY_HANDLE_FILE_INFORMATION facts{};
  if (::GetFileInformationByHandle(handle, &facts) == 0) return std::nullopt;
  // Windows counts in units of 100 ns since 1601, which would overflow as nanoseconds.
  constexpr std::int64_t kUnixEpoch = 116'444'736'000'000'000;
  const std::uint64_t ticks =
      joined(facts.ftLastWriteTime.dwHighDateTime, facts.ftLastWriteTime.dwLowDateTime);
  return FileStamp{{facts.dwVolumeSerialNumber, joined(facts.nFileIndexHigh, facts.nFileIndexLow)},
                   static_cast<std::int64_t>((ticks - kUnixEpoch) * 100)};
}

std::optional<FileStamp> stamp_of(const std::filesystem::path& path) {
  return stamp_of(handle_of(open_shared(extended_path(path), 0, FILE_FLAG_BACKUP_SEMANTICS)));
}

File create_self_deleting(const std::filesystem::path& folder) {
  return owning(::CreateFileW(extended_path(folder / hidden_name()).c_str(), GENERIC_READ | GENERIC_WRITE,
                              kShareAll, nullptr, CREATE_NEW,
                              FILE_ATTRIBUTE_TEMPORARY | FILE_FLAG_DELETE_ON_CLOSE, nullptr));
}

}  // namespace

const unsigned long kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

std::string_view implementation() { return "windows"; }

File::~File() {
  if (handle_ < 0) return;
  const DWORD code = ::GetLastError();
  ::CloseHandle(handle_of(*this));
  ::SetLastError(code);
}

void* handle_of(const File& file) { return file ? ::LongToHandle(file.handle()) : nullptr; }

File owning(void* handle) { return handle == nullptr ? File() : File(::HandleToLong(handle)); }

int errno_for(unsigned long code) noexcept {
  switch (code) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_DRIVE:
    case ERROR_BAD_NETPATH:
    case ERROR_BAD_NET_NAME: return ENOENT;
    case ERROR_DIRECTORY: return ENOTDIR;
    case ERROR_ACCESS_DENIED: return EACCES;
    case ERROR_WRITE_PROTECT: return EROFS;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL:
    case kDiskQuotaExceeded: return ENOSPC;
    case ERROR_FILE_TOO_LARGE: return EFBIG;
    case ERROR_FILENAME_EXCED_RANGE: return ENAMETOOLONG;
    case ERROR_BROKEN_PIPE:
    case ERROR_PIPE_NOT_CONNECTED:
    case ERROR_NO_DATA: return EPIPE;
    case ERROR_INVALID_NAME: return EINVAL;
    case ERROR_SHARING_VIOLATION:
    case ERROR_LOCK_VIOLATION:
    case ERROR_USER_MAPPED_FILE: return EBUSY;
    default: return EIO;
  }
}

void fail_windows(unsigned long code, std::string_view action, std::string_view name) {
  if (code == ERROR_NOT_ENOUGH_MEMORY) throw std::bad_alloc();
  const int number = errno_for(code);
  const auto fail_with = [&](std::string_view reason, const char* remedy) {
    throw Error(ErrorKind::io, text("cannot {} {}: {}.", action, name, reason), remedy, number);
  };
  if (number == EBUSY) fail_with("it is open elsewhere", "Close it there, or choose another name.");
  if (number == EINVAL)
    fail_with("Windows does not allow that name",
              "Use a name without < > : \" | ? or *. Wildcards are not expanded, so to mean several files, "
              "name their folder.");
  if (number == EIO) fail_with(text("Windows reports error {}", code), "Check the disk, then try again.");
  fail_system(number, action, name);
}

std::wstring extended_path(const std::filesystem::path& path) {
  const wchar_t* const given = path.generic_wstring() == L"/dev/null" ? L"NUL" : path.c_str();
  std::wstring full(::GetFullPathNameW(given, 0, nullptr, nullptr), L'\0');
  full.resize(::GetFullPathNameW(given, static_cast<DWORD>(full.size()), full.data(), nullptr));
  if (full.empty() || full.starts_with(LR"(\\?\)") || full.starts_with(LR"(\\.\)")) return full;
  return full.starts_with(LR"(\\)") ? LR"(\\?\UNC)" + full.substr(1) : LR"(\\?\)" + full;
}

File open_shared(const std::wstring& path, unsigned long access, unsigned long flags) {
  return owning(::CreateFileW(path.c_str(), access, kShareAll, nullptr, OPEN_EXISTING, flags, nullptr));
}

std::optional<File> standard_stream(const std::filesystem::path& path) {
  constexpr std::array<std::pair<std::wstring_view, DWORD>, 3> kStreams{{{L"/dev/stdin", STD_INPUT_HANDLE},
                                                                         {L"/dev/stdout", STD_OUTPUT_HANDLE},
                                                                         {L"/dev/stderr", STD_ERROR_HANDLE}}};
  for (const auto& [name, stream] : kStreams) {
    if (path.native() != name) continue;
    HANDLE copy = nullptr;
    ::DuplicateHandle(::GetCurrentProcess(), ::GetStdHandle(stream), ::GetCurrentProcess(), &copy, 0, FALSE,
                      DUPLICATE_SAME_ACCESS);
    return owning(copy);
  }
  return std::nullopt;
}

InputFile open_input(const std::filesystem::path& path, std::string_view name) {
  refuse_null_byte(path, name);
  std::optional<File> stream = standard_stream(path);
  File file =
      stream ? std::move(*stream) : open_shared(extended_path(path), GENERIC_READ, FILE_FLAG_OVERLAPPED);
  if (!file) {
    const DWORD code = ::GetLastError();
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored))
      fail_system(EISDIR, "open", name);
    fail_windows(code, "open", name);
  }
  if (::GetFileType(handle_of(file)) != FILE_TYPE_DISK) return {std::move(file), std::nullopt};
  LARGE_INTEGER size{};
  if (::GetFileSizeEx(handle_of(file), &size) == 0) fail_windows(::GetLastError(), "open", name);
  return {std::move(file), static_cast<std::uint64_t>(size.QuadPart)};
}

FileStamp stamp(const File& file, std::string_view name) {
  if (const std::optional<FileStamp> found = stamp_of(handle_of(file))) return *found;
  fail_windows(::GetLastError(), "read", name);
}

// A mere duplicate would share the caller's position, which on Windows even a read at an offset moves.
File duplicate(int descriptor, std::string_view name) {
  File copy = owning(::ReOpenFile(::LongToHandle(descriptor), GENERIC_READ, kShareAll, FILE_FLAG_OVERLAPPED));
  if (!copy) fail_windows(::GetLastError(), "read", name);
  return copy;
}

std::size_t read(const File& file, std::optional<std::uint64_t> offset, std::span<std::byte> out,
                 std::string_view name) {
  const File done = owning(::CreateEventW(nullptr, TRUE, FALSE, nullptr));
  OVERLAPPED request = request_at(offset.value_or(0));
  request.hEvent = handle_of(done);
  const auto size = static_cast<DWORD>(std::min(out.size(), kLargestRequest));
  DWORD count = 0;
  if (done && (::ReadFile(handle_of(file), out.data(), size, &count, &request) != 0 ||
               (::GetLastError() == ERROR_IO_PENDING &&
                ::GetOverlappedResult(handle_of(file), &request, &count, TRUE) != 0)))
    return count;
  const DWORD code = ::GetLastError();
  if (code == ERROR_HANDLE_EOF || code == ERROR_BROKEN_PIPE) return 0;
  fail_windows(code, "read", name);
}

bool is_uncached(const File& /*file*/, std::uint64_t /*offset*/) { return false; }

File reopen_direct(const File& /*file*/) { return {}; }

File create_temporary(const std::filesystem::path& folder, std::string_view action, std::string_view name) {
  File file = create_self_deleting(folder);
  if (!file) fail_windows(::GetLastError(), action, name);
  return file;
}

unsigned long write_all(void* handle, std::optional<std::uint64_t> offset,
                        std::span<const std::byte> bytes) noexcept {
  for (std::size_t done = 0; done < bytes.size();) {
    OVERLAPPED request = request_at(offset.value_or(0) + done);
    const auto size = static_cast<DWORD>(std::min(bytes.size() - done, kLargestRequest));
    DWORD count = 0;
    if (::WriteFile(handle, &bytes[done], size, &count, offset ? &request : nullptr) == 0)
      return ::GetLastError();
    if (count == 0) return ERROR_DISK_FULL;
    done += count;
  }
  return 0;
}

void append(const File& file, std::span<const std::byte> bytes, std::string_view action,
            std::string_view name) {
  if (const DWORD code = write_all(handle_of(file), std::nullopt, bytes)) fail_windows(code, action, name);
}

// Windows cannot lock a folder. The lock is an event that is named after the folder, and whoever creates it
// holds it. It therefore covers only this host.
File lock_folder(const std::filesystem::path& folder, const std::function<void()>& waiting) {
  const std::optional<FileStamp> found = stamp_of(folder / ".");
  if (!found) return {};
  const std::string name =
      text(R"(Global\tensorferry-{:x}-{:x})", found->identity.first, found->identity.second);
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    if (File lock = owning(::CreateEventA(nullptr, TRUE, FALSE, name.c_str()));
        !lock || ::GetLastError() != ERROR_ALREADY_EXISTS)
      return lock;
    waiting();
  }
}

bool can_create_in(const std::filesystem::path& folder) {
  return static_cast<bool>(
      open_shared(extended_path(folder / "."), FILE_ADD_FILE, FILE_FLAG_BACKUP_SEMANTICS));
}

void allow_open_files(std::size_t /*count*/) {}

bool is_standard_output(const std::filesystem::path& path) {
  HANDLE output = ::GetStdHandle(STD_OUTPUT_HANDLE);
  if (path.native() == L"/dev/stdout") return ::GetFileType(output) != FILE_TYPE_CHAR;
  if (::GetFileType(output) != FILE_TYPE_DISK) return false;
  const std::optional<FileStamp> ours = stamp_of(output);
  const std::optional<FileStamp> named = stamp_of(path);
  return ours && named && ours->identity == named->identity;
}

}  // namespace ferry::detail::os
