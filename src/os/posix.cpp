// What all POSIX systems share: input, locks, mappings, limits, the standard streams and signals. Output
// files are in posix_output.cpp. The steps that differ between systems are declared in posix.h.
//
// Three rules hold throughout. No program that a child executes inherits a file that is opened here. A call
// that a signal interrupts is repeated, and a short write is continued. Input is read with pread, which has
// no position for threads to race on, and which reports a file that has shrunk where a mapping would raise
// SIGBUS.
//
// Besides POSIX.1-2008, this file uses only flock and MAP_ANON, which Linux, macOS and the BSDs all have.
#include "os/posix.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <new>
#include <thread>

#include "base/fail.h"

namespace ferry::detail::os {
namespace {

constexpr std::array kStopSignals{SIGINT, SIGTERM, SIGHUP};

std::atomic<int> stop_signal = 0;

/// Ends the process by `signal`, so that a shell or a scheduler sees why it ended.
[[noreturn]] void die_by(int signal) noexcept {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  std::_Exit(128 + signal);  // The signal is blocked, or this is a container's first process.
}

/// Records stop signals while it lives. Its destructor then lets a recorded signal end the process.
class DeferredSignals {
 public:
  DeferredSignals() {
    struct sigaction record {};
    record.sa_handler = [](int signal) { stop_signal = signal; };
    record.sa_flags = static_cast<int>(SA_RESETHAND);
    for (std::size_t i = 0; i < kStopSignals.size(); ++i) {
      ::sigaction(kStopSignals.at(i), nullptr, &before_.at(i));
      // A signal that is ignored, as under `nohup`, stays ignored.
      if (before_.at(i).sa_handler != SIG_IGN) ::sigaction(kStopSignals.at(i), &record, nullptr);
    }
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() {
    for (std::size_t i = 0; i < kStopSignals.size(); ++i)
      ::sigaction(kStopSignals.at(i), &before_.at(i), nullptr);
    if (stop_signal != 0) die_by(stop_signal);
  }

 private:
  std::array<struct sigaction, kStopSignals.size()> before_{};
};

}  // namespace

File::~File() {
  if (handle_ >= 0) static_cast<void>(close_handle(handle_));
}

File open_at(int folder, const char* path, int flags, unsigned mode) {
  return File(retry_interrupted([&] { return ::openat(folder, path, flags | O_CLOEXEC, mode); }));
}

InputFile open_input(const std::filesystem::path& path, std::string_view name) {
  refuse_null_byte(path, name);
  File file = open_at(AT_FDCWD, path.c_str(), O_RDONLY | O_NOCTTY);
  struct stat status {};
  if (!file || ::fstat(file.handle(), &status) != 0) fail_system(errno, "open", name);
  if (S_ISDIR(status.st_mode)) fail_system(EISDIR, "open", name);
  file.set_path(path.native());

  // Seeking also finds the size of a disk, and makes an endless device such as /dev/zero empty.
  const off_t size = S_ISREG(status.st_mode) ? status.st_size : ::lseek(file.handle(), 0, SEEK_END);
  if (size < 0) return {std::move(file), std::nullopt};
  return {std::move(file), static_cast<std::uint64_t>(size)};
}

FileStamp stamp(const File& file, std::string_view name) {
  struct stat status {};
  if (::fstat(file.handle(), &status) != 0) fail_system(errno, "read", name);
#if defined(__APPLE__)
  const timespec modified = status.st_mtimespec;
#else
  const timespec modified = status.st_mtim;
#endif
  return {{status.st_dev, status.st_ino}, modified.tv_sec * std::int64_t{1'000'000'000} + modified.tv_nsec};
}

File duplicate(int descriptor, std::string_view name) {
  File copy(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_system(errno, "read", name);
  return copy;
}

std::size_t read(const File& file, std::optional<std::uint64_t> offset, std::span<std::byte> out,
                 std::string_view name) {
  const ssize_t count = retry_interrupted([&] {
    return offset ? ::pread(file.handle(), out.data(), one_request(out), static_cast<off_t>(*offset))
                  : ::read(file.handle(), out.data(), one_request(out));
  });
  if (count < 0) fail_system(errno, "read", name);
  return static_cast<std::size_t>(count);
}

File create_temporary(const std::filesystem::path& folder, std::string_view action, std::string_view name) {
  if (File file = create_unnamed(folder.c_str())) return file;
  const std::filesystem::path path = folder / hidden_name();
  File file = open_at(AT_FDCWD, path.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  if (!file) fail_system(errno, action, name);
  ::unlink(path.c_str());
  return file;
}

void append(const File& file, std::span<const std::byte> bytes, std::string_view action,
            std::string_view name) {
  while (!bytes.empty()) {
    const ssize_t count =
        retry_interrupted([&] { return ::write(file.handle(), bytes.data(), one_request(bytes)); });
    if (count <= 0) fail_system(count < 0 ? errno : ENOSPC, action, name);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

File lock_folder(const std::filesystem::path& folder, const std::function<void()>& waiting) {
  File lock =
      keep_from_forks([&] { return open_at(AT_FDCWD, (folder / ".").c_str(), O_RDONLY | O_DIRECTORY); });
  while (lock && ::flock(lock.handle(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) return {};
    waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return lock;
}

bool can_create_in(const std::filesystem::path& folder) {
  return ::access((folder / ".").c_str(), W_OK) == 0;
}

MappedMemory::MappedMemory(std::size_t size) {
  void* const start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  bytes_ = {static_cast<std::byte*>(start), size};
}

MappedMemory::MappedMemory(const File& file, std::size_t size, bool shared, std::string_view name) {
  const File writable = shared ? reopen_writable(file) : File();
  if (shared && !writable) fail_system(errno, "write to", name);
  void* const start =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, (shared ? MAP_SHARED : MAP_PRIVATE) | extra_map_flags(),
             (shared ? writable : file).handle(), 0);
  if (start == MAP_FAILED) fail_system(errno, "map", name);
  bytes_ = {static_cast<std::byte*>(start), size};
}

MappedMemory::~MappedMemory() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

void unmap(std::span<std::byte> range) noexcept {
  // Making a hole fails if the process has too many mappings.
  if (!range.empty() && ::munmap(range.data(), range.size()) != 0) advise(range, Advice::discard);
}

void allow_open_files(std::size_t count) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || count < limit.rlim_cur / 4) return;
  limit.rlim_cur += std::min<rlim_t>(2 * count, limit.rlim_max - limit.rlim_cur);
  ::setrlimit(RLIMIT_NOFILE, &limit);  // If this fails, opening a file fails later and gives the message.
}

std::string_view environment(const char* variable) noexcept {
  const char* const value = std::getenv(variable);
  return value != nullptr ? value : "";
}

std::vector<std::string> command_words(std::span<char* const> given) {
  return {given.begin() + (given.empty() ? 0 : 1), given.end()};
}

int descriptor_of(Stream stream) noexcept { return stream == Stream::output ? STDOUT_FILENO : STDERR_FILENO; }

int print(Stream stream, std::string_view content) noexcept {
  while (!content.empty()) {
    const ssize_t written = ::write(descriptor_of(stream), content.data(), content.size());
    if (written >= 0) {
      content.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {
      // Another program that shares the descriptor has left it non-blocking.
      pollfd ready{descriptor_of(stream), POLLOUT, 0};
      ::poll(&ready, 1, -1);
    } else if (errno == EPIPE && stream == Stream::output) {
      die_by(SIGPIPE);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

bool is_terminal(Stream stream) noexcept { return ::isatty(descriptor_of(stream)) != 0; }

bool is_standard_output(const std::filesystem::path& path) {
  struct stat file {};
  struct stat output {};
  return ::stat(path.c_str(), &file) == 0 && ::fstat(STDOUT_FILENO, &output) == 0 &&
         file.st_dev == output.st_dev && file.st_ino == output.st_ino && !S_ISCHR(file.st_mode);
}

void survive_file_size_limit() { std::signal(SIGXFSZ, SIG_IGN); }

std::error_code replace_process(const std::vector<std::string>& words,
                                const std::vector<std::pair<std::string, std::string>>& variables) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the command has started no threads.
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  ::execvp(arguments[0], arguments.data());
  return {errno, std::generic_category()};
}

void defer_stop_signals(const std::function<void(bool (*stop_requested)())>& work) {
  const DeferredSignals signals;
  work([] { return stop_signal != 0; });
}

}  // namespace ferry::detail::os
