// The fingerprints that `exclude_frozen` saves in place of frozen weights. docs/training.md defines the
// format of a fingerprint, and of the state dict's entry that holds them.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/document.h"
#include "kernels/sha256.h"

namespace ferry::detail {

/// The entry has this key, after the prefix of the module that `exclude_frozen` was called on.
inline constexpr std::string_view kFingerprintsKey = "_frozen_fingerprints";

/// A fingerprint is this many hexadecimal digits from the start of a SHA-256 digest.
inline constexpr std::size_t kFingerprintDigits = 32;

/// Returns the text that is hashed before a tensor's elements.
[[nodiscard]] std::string fingerprint_header(std::string_view dtype, Dims shape);

/// Returns the fingerprint, once `hash` has been given the header and the elements.
[[nodiscard]] std::string to_fingerprint(const Sha256& hash);

/// Maps a parameter's name, relative to the entry's module, to its fingerprint.
using Fingerprints = std::map<std::string, std::string, std::less<>>;

/// Returns the entry's bytes for pairs of a name, which must be UTF-8, and a fingerprint.
[[nodiscard]] std::string encode_fingerprints(std::span<const std::pair<std::string, std::string>> pairs);

/// Reads the entry's bytes. Errors call the entry `subject`.
[[nodiscard]] Fingerprints decode_fingerprints(std::string_view bytes, std::string_view subject);

/// Reads the entry `node`, and verifies its checksum. Errors call it by `path`, which is already escaped.
[[nodiscard]] Fingerprints read_fingerprints(const Document& document, NodeId node, std::string_view path);

}  // namespace ferry::detail
