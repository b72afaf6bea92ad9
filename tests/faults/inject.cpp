// A library for LD_PRELOAD that injects a fault at a chosen step of a write or a read. It simulates nothing
// else: every call but the one that has to fail reaches the kernel.
//
//   FAULT=kill|interrupt|ENOSPC|EIO|pause  FAULT_STEP=N   at the Nth call that changes a file or a folder
//   FAULT=shrink  FAULT_STEP=N  FAULT_FILE=PATH           before the Nth read, cut that file to 100 bytes
//   FAULT_NO_TMPFILE=1                                    refuse O_TMPFILE, as NFS does
//   FAULT_BUCKET=overwrite|delete                         also refuse renames and writes out of order, as a
//                                                         mounted bucket does; with "delete", O_TRUNC too
//
// Each step is logged to stderr as "<step NAME>", and the fault as "<fault>".
#include <dlfcn.h>
#include <linux/fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <string>

namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

void log(const std::string& line) { syscall(SYS_write, 2, line.data(), line.size()); }

bool is_bucket() { return !setting("FAULT_BUCKET").empty(); }

int refuse(int code) {
  errno = code;
  return -1;
}

bool is_due() {
  static std::atomic<int> steps = 0;
  if (std::to_string(++steps) != setting("FAULT_STEP")) return false;
  log("<fault>\n");
  return true;
}

/// Returns true, and sets errno, if the call has to fail.
bool fails(const std::string& call) {
  const std::string fault = setting("FAULT");
  if (fault.empty() || fault == "shrink") return false;
  log("<step " + call + ">\n");
  if (!is_due()) return false;
  errno = fault == "ENOSPC" ? ENOSPC : EIO;
  if (fault.starts_with('E')) return true;
  kill(getpid(), fault == "kill" ? SIGKILL : fault == "pause" ? SIGSTOP : SIGINT);
  return false;
}

template <typename Result, typename... Args>
Result real(const char* name, Args... args) {
  return reinterpret_cast<Result (*)(Args...)>(dlsym(RTLD_NEXT, name))(args...);
}

template <typename Result = int, typename... Args>
Result step(const char* name, Args... args) {
  return fails(name) ? -1 : real<Result>(name, args...);
}

}  // namespace

extern "C" {

ssize_t pwrite(int file, const void* data, size_t size, off_t offset) {
  struct stat status {};
  if (is_bucket() && fstat(file, &status) == 0 && status.st_size != offset) return refuse(ESPIPE);
  return step<ssize_t>("pwrite", file, data, size, offset);
}
int fallocate(int file, int mode, off_t offset, off_t size) {
  if (is_bucket()) return refuse(EOPNOTSUPP);
  return step("fallocate", file, mode, offset, size);
}
int fsync(int file) { return step("fsync", file); }
int linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  return step("linkat", from_folder, from, to_folder, to, flags);
}
int renameat(int from_folder, const char* from, int to_folder, const char* to) noexcept {
  if (is_bucket()) return refuse(ENOSYS);
  return step("renameat", from_folder, from, to_folder, to);
}
int remove(const char* path) noexcept { return step("remove", path); }

ssize_t pread(int file, void* data, size_t size, off_t offset) {
  if (setting("FAULT") == "shrink" && is_due()) syscall(SYS_truncate, setting("FAULT_FILE").c_str(), 100);
  return real<ssize_t>("pread", file, data, size, offset);
}

int openat(int folder, const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = va_arg(rest, mode_t);
  va_end(rest);
  if ((flags & O_TMPFILE) == O_TMPFILE && (is_bucket() || !setting("FAULT_NO_TMPFILE").empty()))
    return refuse(EOPNOTSUPP);
  if ((flags & O_TRUNC) != 0 && setting("FAULT_BUCKET") == "delete" && faccessat(folder, path, F_OK, 0) == 0)
    return refuse(EPERM);
  return static_cast<int>(syscall(SYS_openat, folder, path, flags, mode));
}
}
