// The expected digests are those of Python's hashlib.
#include "kernels/sha256.h"

#include <gtest/gtest.h>

#include <map>
#include <string>

#include "base/text.h"

namespace ferry::detail {
namespace {

std::string sha256_in_two_parts(std::string_view message, std::size_t split) {
  Sha256 hash;
  hash.update(std::as_bytes(std::span(message.data(), split)));
  hash.update(std::as_bytes(std::span(message.data() + split, message.size() - split)));
  std::string digits;
  for (const std::uint8_t byte : hash.digest()) digits += text("{:02x}", byte);
  return digits;
}

TEST(Sha256, AgreesWithHashlibWhereverTheMessageIsSplit) {
  // A message of 55 bytes is the longest whose padding fits in its block.
  const std::map<std::size_t, std::string_view> digests{
      {0, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},
      {55, "c7d053ff9b2f821dec7e62ccc69fcbb4c87e6160886f4e00c97785b0ecbeca09"},
      {56, "ad33529839481919ab4435bc653a1e85b72fe0c585b8807fecb54774dc141093"},
      {64, "bf86051d941bc496b3a75d2229962c216e614e8e67b4b73e293aa6960db28aba"},
      {200, "57fb93675c569d9653ef474aad301b1a651052770b7e63e7ed184b6e6df4555b"}};
  for (const auto& [size, digest] : digests) {
    std::string message;
    for (std::size_t i = 0; i < size; ++i) message += static_cast<char>(255 - i);
    for (std::size_t split = 0; split <= size; ++split)
      EXPECT_EQ(sha256_in_two_parts(message, split), digest) << size << ' ' << split;
  }
}

}  // namespace
}  // namespace ferry::detail
