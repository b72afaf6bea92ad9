// Output files on Windows. A pipe or a device is written as a stream. A regular file is replaced so that its
// name always holds the whole old content or the whole new content:
//
//   1. Create a hidden file in the target's folder, with the old file's access control list. Mark it for
//      deletion, so that Windows removes it however the process ends.
//   2. Reserve its size, so that a full disk fails at once. Then write it in order, since NTFS would fill any
//      gap with zeros first.
//   3. If the write is to be durable, flush it. Then take the mark off.
//   4. Rename it over the target. On NTFS that is one step, even while the target is open for reading.
//   5. If the write is to be durable, flush it again, which also commits the rename.
//
// FAT and network shares cannot rename over an open file, which the input of an edit in place is. The old
// file then steps aside under a hidden name first. A kill between the two renames leaves the name missing,
// but both versions whole in `.ferry-*.tmp` files.
//
// A program that has the target open without sharing it for deletion, as Python's open() does, prevents any
// rename. Virus scanners do so briefly, so the rename is tried for a second before the write fails.
#include <windows.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "base/fail.h"
#include "os/win32.h"

namespace ferry::detail::os {
namespace {

namespace fs = std::filesystem;

void check(bool succeeded, std::string_view name) {
  if (!succeeded) fail_windows(::GetLastError(), "write", name);
}

/// A regular file that is to be created or replaced.
struct Target {
  std::wstring path;                ///< It is an extended path, and no symlink.
  std::vector<std::byte> security;  ///< It holds the old file's access control list, if there is one.

  [[nodiscard]] std::wstring beside(const std::string& filename) const {
    return path.substr(0, path.rfind(L'\\') + 1) + fs::path(filename).native();
  }
};

std::wstring follow_links(const std::wstring& path, std::string_view name) {
  const File file = open_shared(path, 0);
  check(static_cast<bool>(file), name);
  std::wstring end(::GetFinalPathNameByHandleW(handle_of(file), nullptr, 0, 0), L'\0');
  end.resize(::GetFinalPathNameByHandleW(handle_of(file), end.data(), static_cast<DWORD>(end.size()), 0));
  check(!end.empty(), name);
  return end;
}

std::vector<std::byte> read_security(const std::wstring& path) {
  DWORD size = 0;
  ::GetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, nullptr, 0, &size);
  std::vector<std::byte> security(size);
  if (::GetFileSecurityW(path.c_str(), DACL_SECURITY_INFORMATION, security.data(), size, &size) == 0)
    return {};
  return security;
}

/// Makes the checks that a write and a dry run share, and changes nothing. Returns the file to replace, or
/// nothing if `path` is to be written as a stream.
std::optional<Target> preflight(const fs::path& path, std::string_view name) {
  refuse_null_byte(path, name);
  if (path.empty()) fail_system(ENOENT, "write", name);
  std::wstring full = extended_path(path);
  if (standard_stream(path) || full.starts_with(LR"(\\.\)")) return std::nullopt;
  if (!path.has_filename()) fail_system(EISDIR, "write", name);
  // NTFS would take what follows a colon for a stream within the file, and refuse only the final rename.
  if (path.filename().native().find(L':') != std::wstring::npos)
    fail_windows(ERROR_INVALID_NAME, "write", name);
  const DWORD link = ::GetFileAttributesW(full.c_str());
  if (link == INVALID_FILE_ATTRIBUTES) {
    check(::GetLastError() == ERROR_FILE_NOT_FOUND, name);
    return Target{std::move(full), {}};
  }
  if ((link & FILE_ATTRIBUTE_DIRECTORY) != 0) fail_system(EISDIR, "write", name);
  if ((link & FILE_ATTRIBUTE_REPARSE_POINT) != 0) full = follow_links(full, name);
  // Whoever made the file read-only meant to protect it.
  if ((::GetFileAttributesW(full.c_str()) & FILE_ATTRIBUTE_READONLY) != 0) fail_system(EACCES, "write", name);
  return Target{full, read_security(full)};
}

/// Renames an open file over whatever has the name `to`. Before Windows 10, and on some file systems, only
/// the second way exists, which fails if that file is open.
bool rename_over(const File& file, const std::wstring& to) {
  constexpr auto kRenameEx = static_cast<FILE_INFO_BY_HANDLE_CLASS>(22);
  constexpr DWORD kReplaceIfExists = 1;
  constexpr DWORD kPosixSemantics = 2;
  const auto rename = [&](FILE_INFO_BY_HANDLE_CLASS way, DWORD flags) {
    const std::size_t size = to.size() * sizeof(wchar_t);
    std::vector<std::byte> request(sizeof(FILE_RENAME_INFO) + size);
    const auto length = static_cast<DWORD>(size);
    std::memcpy(request.data(), &flags, sizeof flags);
    std::memcpy(&request[offsetof(FILE_RENAME_INFO, FileNameLength)], &length, sizeof length);
    std::memcpy(&request[offsetof(FILE_RENAME_INFO, FileName)], to.data(), size);
    return ::SetFileInformationByHandle(handle_of(file), way, request.data(),
                                        static_cast<DWORD>(request.size())) != 0;
  };
  return rename(kRenameEx, kReplaceIfExists | kPosixSemantics) || rename(FileRenameInfo, kReplaceIfExists);
}

bool mark_for_deletion(const File& file, bool marked) {
  FILE_DISPOSITION_INFO mark{static_cast<BOOLEAN>(marked)};
  return ::SetFileInformationByHandle(handle_of(file), FileDispositionInfo, &mark, sizeof mark) != 0;
}

/// A file system that has nothing to flush counts as a success.
bool flush(const File& file) {
  return ::FlushFileBuffers(handle_of(file)) != 0 || ::GetLastError() == ERROR_INVALID_FUNCTION;
}

/// Both kinds of output are written in order, and neither can share blocks with its input.
class InOrderOutput : public OutputFile {
 public:
  InOrderOutput(std::string name, bool durable) : name_(std::move(name)), durable_(durable) {}

  [[nodiscard]] bool sequential() const final { return true; }

  void write(std::uint64_t /*offset*/, std::span<const std::byte> block) final {
    append(file_, block, "write", name_);
  }

  bool clone(const File& /*from*/, std::uint64_t /*from_offset*/, std::uint64_t /*offset*/,
             std::uint64_t /*size*/) final {
    return false;
  }

 protected:
  std::string name_;
  bool durable_;
  File file_;
};

class StreamOutput final : public InOrderOutput {
 public:
  StreamOutput(const fs::path& path, std::string name, bool durable)
      : InOrderOutput(std::move(name), durable) {
    std::optional<File> stream = standard_stream(path);
    file_ = stream ? std::move(*stream) : open_shared(extended_path(path), GENERIC_WRITE);
    check(static_cast<bool>(file_), name_);
  }

  void reserve(std::uint64_t /*size*/) override {}

  void commit() override {
    if (durable_ && ::GetFileType(handle_of(file_)) == FILE_TYPE_DISK) check(flush(file_), name_);
    file_ = {};
  }
};

class AtomicOutput final : public InOrderOutput {
 public:
  AtomicOutput(Target target, std::string name, const OutputOptions& options)
      : InOrderOutput(std::move(name), options.durable), target_(std::move(target)) {
    const std::wstring hidden =
        target_.beside(options.hidden_name.empty() ? hidden_name() : options.hidden_name);
    SECURITY_ATTRIBUTES access{sizeof access, target_.security.empty() ? nullptr : target_.security.data(),
                               FALSE};
    file_ = owning(::CreateFileW(hidden.c_str(), GENERIC_WRITE | DELETE, kShareAll, &access, CREATE_NEW,
                                 FILE_ATTRIBUTE_NORMAL, nullptr));
    check(static_cast<bool>(file_), name_);
    // No other process can open a file that has the mark.
    is_marked_ = options.try_unnamed && mark_for_deletion(file_, true);
  }

  ~AtomicOutput() override {
    if (!is_published_) mark_for_deletion(file_, true);
  }

  void reserve(std::uint64_t size) override {
    FILE_ALLOCATION_INFO room{};
    room.AllocationSize.QuadPart = static_cast<LONGLONG>(size);
    check(::SetFileInformationByHandle(handle_of(file_), FileAllocationInfo, &room, sizeof room) != 0 ||
              errno_for(::GetLastError()) != ENOSPC,
          name_);
  }

  void commit() override {
    if (durable_) check(flush(file_), name_);
    if (is_marked_) check(mark_for_deletion(file_, false), name_);
    constexpr int kTries = 20;
    for (int tries = 1; !rename_over(file_, target_.path) && !replace_in_two_steps(); ++tries) {
      check(::GetLastError() == ERROR_SHARING_VIOLATION && tries < kTries, name_);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    is_published_ = true;
    if (durable_ && !flush(file_)) {
      const DWORD code = ::GetLastError();
      fail_windows(code, "flush", name_ + ", which is written but may not survive a power cut");
    }
    file_ = {};
  }

 private:
  /// If this fails, the old file has its name, and GetLastError() tells why.
  [[nodiscard]] bool replace_in_two_steps() const {
    const DWORD first_refusal = ::GetLastError();
    const File old = open_shared(target_.path, DELETE);
    if (!old && ::GetLastError() == ERROR_FILE_NOT_FOUND) ::SetLastError(first_refusal);
    const std::string aside = hidden_name();
    if (!old || !rename_over(old, target_.beside(aside))) return false;
    if (rename_over(file_, target_.path)) {
      mark_for_deletion(old, true);
      return true;
    }
    const DWORD code = ::GetLastError();
    if (!rename_over(old, target_.path))
      fail_windows(code, "write", text("{}, whose old content is now {} in the same folder", name_, aside));
    ::SetLastError(code);
    return false;
  }

  Target target_;
  bool is_marked_ = false;
  bool is_published_ = false;
};

class WindowsSharedOutput final : public SharedOutput {
 public:
  WindowsSharedOutput(const fs::path& path, std::string name)
      : name_(std::move(name)), file_(open_shared(extended_path(path), GENERIC_WRITE)) {
    check(static_cast<bool>(file_), name_);
  }

  void set_size(std::uint64_t size) override {
    FILE_END_OF_FILE_INFO end{};
    end.EndOfFile.QuadPart = static_cast<LONGLONG>(size);
    check(::SetFileInformationByHandle(handle_of(file_), FileEndOfFileInfo, &end, sizeof end) != 0, name_);
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes, bool /*aligned*/) override {
    if (const DWORD code = write_all(handle_of(file_), offset, bytes)) fail_windows(code, "write", name_);
  }

  // Only a flush makes the client of a network share send its writes, so this is always durable.
  void finish(bool /*durable*/) override { check(flush(file_), name_); }

 private:
  std::string name_;
  File file_;
};

}  // namespace

std::unique_ptr<OutputFile> create_output(const fs::path& path, std::string name,
                                          const OutputOptions& options) {
  std::optional<Target> target = preflight(path, name);
  if (!target) return std::make_unique<StreamOutput>(path, std::move(name), options.durable);
  return std::make_unique<AtomicOutput>(std::move(*target), std::move(name), options);
}

fs::path replaced_file(const fs::path& path, const std::string& name) {
  if (const std::optional<Target> target = preflight(path, name)) return target->path;
  refuse_shared_stream(name);
}

void check_output(const fs::path& path, const std::string& name, std::uint64_t size, std::uint64_t others) {
  const std::optional<Target> target = preflight(path, name);
  if (!target) return;
  const std::wstring folder = target->beside("");
  check(static_cast<bool>(open_shared(folder, FILE_ADD_FILE, FILE_FLAG_BACKUP_SEMANTICS)), name);
  ULARGE_INTEGER room{};
  if (::GetDiskFreeSpaceExW(folder.c_str(), &room, nullptr, nullptr) != 0 && size + others > room.QuadPart)
    fail_system(ENOSPC, "write", name);
}

std::unique_ptr<SharedOutput> open_shared_output(const fs::path& path, std::string name) {
  return std::make_unique<WindowsSharedOutput>(path, std::move(name));
}

}  // namespace ferry::detail::os
