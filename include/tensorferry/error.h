#pragma once

#include <stdexcept>
#include <string>

namespace ferry {

/// Why an operation failed. Later releases may add kinds.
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
  mismatch,     ///< The input's keys or shapes are not those of the module that it is loaded into.
};

/// The one exception that the library throws. what() gives the file and the cause on its first line and
/// the remedy on the following, indented ones. Control characters from the input are already escaped.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, int system_code = 0)
      : std::runtime_error(message), kind_(kind), system_code_(system_code) {}

  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

  /// The errno value behind an ErrorKind::io, otherwise 0.
  [[nodiscard]] int system_code() const noexcept { return system_code_; }

 private:
  ErrorKind kind_;
  int system_code_;
};

}  // namespace ferry
