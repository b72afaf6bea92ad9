// File descriptors: ownership, and system calls that finish their job.
#pragma once

#include <sys/types.h>

#include <cerrno>
#include <cstddef>
#include <span>
#include <string_view>
#include <utility>

namespace ferry::detail {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// Repeats a system call for as long as signals interrupt it.
template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

/// openat with O_CLOEXEC. After a failure the result is empty and errno says why.
[[nodiscard]] Descriptor open_at(int folder, const char* path, int flags, mode_t mode = 0);

/// Writes at the current position, or fails with "cannot ACTION FILE".
void write_all(const Descriptor& to, std::span<const std::byte> bytes, std::string_view action,
               std::string_view file);

}  // namespace ferry::detail
