// The steps of posix.h that Linux does faster or more cleanly than POSIX can.
//
// An output file is created with O_TMPFILE, so it has no name while it is written and even SIGKILL leaves
// nothing behind. It is later linked through /proc/self/fd, which needs no privileges. A large one is
// preallocated and written with O_DIRECT, so it does not push other data out of the page cache. Memory uses
// transparent huge pages, and goes back to the kernel through madvise.
//
// A file system, an old kernel or a sandbox may refuse any of this. The callers then go on as they do with
// posix_fallbacks.cpp, so a refusal costs speed or leaves a hidden file after a kill, but never risks the
// data.
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "base/text.h"
#include "os/posix.h"

namespace ferry::detail::os {
namespace {

constexpr const char* kAclAttribute = "system.posix_acl_access";

/// This is MADV_POPULATE_WRITE, which older C libraries do not define. Before Linux 5.14 it fails, and pages
/// are faulted in as they are written.
constexpr int kPopulateWrite = 23;

std::string proc_path(const File& file) { return text("/proc/self/fd/{}", file.handle()); }

int madvise_code(Advice advice) {
  switch (advice) {
    case Advice::huge_pages: return MADV_HUGEPAGE;
    case Advice::small_pages: return MADV_NOHUGEPAGE;
    case Advice::populate: return kPopulateWrite;
    case Advice::discard: return MADV_DONTNEED;
    case Advice::reclaimable: return MADV_FREE;
  }
  return MADV_NORMAL;
}

}  // namespace

std::string_view implementation() { return "linux"; }

File open_folder(const char* path) { return open_at(AT_FDCWD, path, O_PATH | O_DIRECTORY); }

bool names_descriptor(const std::filesystem::path& path, bool is_link) {
  struct statfs system {};
  return is_link && ::statfs((path.parent_path() / ".").c_str(), &system) == 0 &&
         system.f_type == PROC_SUPER_MAGIC;
}

File create_linkable(int folder, unsigned mode) {
  File file = keep_from_forks([&] { return open_at(folder, ".", O_WRONLY | O_TMPFILE, mode); });
  // The file could never be linked if /proc is not mounted.
  return file && ::access(proc_path(file).c_str(), F_OK) == 0 ? std::move(file) : File();
}

bool link_unnamed(const File& file, int folder, const char* name) {
  return ::linkat(AT_FDCWD, proc_path(file).c_str(), folder, name, AT_SYMLINK_FOLLOW) == 0;
}

File create_unnamed(const char* folder) {
  return open_at(AT_FDCWD, folder, O_RDWR | O_TMPFILE | O_EXCL, 0600);
}

std::string read_acl(const std::filesystem::path& path) {
  const ssize_t size = ::getxattr(path.c_str(), kAclAttribute, nullptr, 0);
  if (size <= 0) return {};
  std::string acl(static_cast<std::size_t>(size), '\0');
  return ::getxattr(path.c_str(), kAclAttribute, acl.data(), acl.size()) == size ? acl : std::string();
}

void write_acl(const File& file, const std::string& acl) {
  if (acl.empty()) {
    ::fremovexattr(file.handle(), kAclAttribute);
  } else {
    ::fsetxattr(file.handle(), kAclAttribute, acl.data(), acl.size(), 0);
  }
}

bool takes_any_order(const File& file) {
  // These have no unnamed files, yet gain from parallel writes: NFS, SMB, Ceph, Lustre, GPFS and BeeGFS.
  constexpr std::array<std::uint32_t, 6> kNetworkSystems{0x6969,     0xFE534D42, 0x00C36400,
                                                         0x0BD00BD0, 0x47504653, 0x19830326};
  struct statfs system {};
  return ::fstatfs(file.handle(), &system) == 0 &&
         std::ranges::count(kNetworkSystems, static_cast<std::uint32_t>(system.f_type)) > 0;
}

bool preallocate(const File& file, std::uint64_t size) {
  return retry_interrupted([&] { return ::fallocate(file.handle(), 0, 0, static_cast<off_t>(size)); }) == 0;
}

bool clone_range(const File& from, std::uint64_t from_offset, const File& file, std::uint64_t offset,
                 std::uint64_t size) {
  const file_clone_range range{from.handle(), from_offset, size, offset};
  return retry_interrupted([&] { return ::ioctl(file.handle(), FICLONERANGE, &range); }) == 0;
}

bool set_direct_io(const File& file, bool direct) {
  return ::fcntl(file.handle(), F_SETFL, direct ? O_DIRECT : 0) == 0;
}

bool flush_to_disk(const File& file) {
  return retry_interrupted([&] { return ::fsync(file.handle()); }) == 0 || errno == EINVAL;
}

bool flush_file_system(const File& file) { return ::syncfs(file.handle()) == 0; }

File reopen_writable(const File& file) { return open_at(AT_FDCWD, proc_path(file).c_str(), O_RDWR); }

File reopen_direct(const File& file) {
  return open_at(AT_FDCWD, proc_path(file).c_str(), O_RDONLY | O_DIRECT);
}

// The mapping is never touched, so it reads nothing. For a file that this user may not write, the kernel
// calls every page cached.
bool is_uncached(const File& file, std::uint64_t offset) {
  const auto start =
      static_cast<off_t>(offset - offset % static_cast<std::uint64_t>(::sysconf(_SC_PAGESIZE)));
  void* const page = ::mmap(nullptr, 1, PROT_READ, MAP_SHARED, file.handle(), start);
  if (page == MAP_FAILED) return false;
  unsigned char state = 1;
  ::mincore(page, 1, &state);
  ::munmap(page, 1);
  return (state & 1U) == 0;
}

// Without this flag, a private mapping that is larger than memory and swap together is refused.
int extra_map_flags() { return MAP_NORESERVE; }

void advise(std::span<std::byte> range, Advice advice) noexcept {
  ::madvise(range.data(), range.size(), madvise_code(advice));
}

std::filesystem::path own_program() {
  std::error_code unknown;
  return std::filesystem::read_symlink("/proc/self/exe", unknown);
}

std::size_t usable_cores() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    return static_cast<std::size_t>(CPU_COUNT(&allowed));
  }
  return std::max(1U, std::thread::hardware_concurrency());
}

// The bits are HWCAP_CRC32, HWCAP_PMULL and HWCAP2_BF16, of which older C libraries lack the last.
ArmFeatures arm_features() {
  const auto has = [](unsigned long word, int bit) { return (::getauxval(word) >> bit & 1) != 0; };
  return {.crc32 = has(AT_HWCAP, 7), .pmull = has(AT_HWCAP, 4), .bfloat16 = has(AT_HWCAP2, 14)};
}

std::size_t terminal_columns(Stream stream) {
  winsize size{};
  return ::ioctl(descriptor_of(stream), TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

}  // namespace ferry::detail::os
