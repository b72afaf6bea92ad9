// An output in memory, for the tests and the fuzzer.
#pragma once

#include <string>

#include "io/sink.h"

namespace ferry::detail {

struct StringSink final : Sink {
  std::string bytes;

  [[nodiscard]] bool sequential() const override { return true; }
  void write(std::uint64_t /*offset*/, std::span<const std::byte> block) override {
    bytes.append(reinterpret_cast<const char*>(block.data()), block.size());
  }
  void commit() override {}
};

}  // namespace ferry::detail
