#pragma once

#include <memory>
#include <stdexcept>
#include <string>

namespace ferry {

/// Says why an operation failed. Later releases may add kinds.
enum class ErrorKind {
  io,           ///< The operating system refused a read or write: see Error::system_code().
  format,       ///< The input is not a checkpoint, or is one in a form that is not supported.
  damaged,      ///< The input is a checkpoint, but truncated, inconsistent or failing a checksum.
  limit,        ///< The input is beyond one of the documented limits.
  argument,     ///< A device, dtype, path or selector is misspelled.
  no_match,     ///< A selector or path names nothing in the input.
  unsupported,  ///< The request is well formed, but cannot be carried out on this input.
  device,       ///< This host lacks a device that the result needs.
  unsafe,       ///< Building the objects would run code that the input names.
  mismatch,     ///< The input's keys, shapes or kinds of value are not those that the caller expects.
};

/// This is the one type of exception that the library throws. Its what() gives the cause, followed by the
/// remedy on indented lines. Control characters from the input are already escaped in both.
class Error : public std::runtime_error {
 public:
  /// Makes an error from its cause and its remedy. `system_code` is an errno value, or 0.
  Error(ErrorKind kind, const std::string& cause, const std::string& remedy, int system_code = 0)
      : std::runtime_error(join(cause, remedy)),
        kind_(kind),
        system_code_(system_code),
        parts_(std::make_shared<const Parts>(Parts{cause, remedy})) {}

  /// Makes an error that has no remedy.
  Error(ErrorKind kind, const std::string& message, int system_code = 0)
      : Error(kind, message, std::string(), system_code) {}

  /// Returns the category of the failure.
  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

  /// Says what went wrong, and in which file.
  [[nodiscard]] const std::string& cause() const noexcept { return parts_->cause; }

  /// Says what to do about it. It may have several lines, or be empty.
  [[nodiscard]] const std::string& remedy() const noexcept { return parts_->remedy; }

  /// Returns the errno value behind an ErrorKind::io, and otherwise 0.
  [[nodiscard]] int system_code() const noexcept { return system_code_; }

 private:
  struct Parts {
    std::string cause;
    std::string remedy;
  };

  static std::string join(std::string message, const std::string& remedy) {
    if (!remedy.empty()) message += "\n  ";
    for (const char c : remedy) {
      message += c;
      if (c == '\n') message += "  ";
    }
    return message;
  }

  ErrorKind kind_;
  int system_code_;
  std::shared_ptr<const Parts> parts_;  // It is shared so that copying the exception cannot throw.
};

}  // namespace ferry
