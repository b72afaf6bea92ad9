// FlatMap is an open-addressing hash map that lives in two arrays. With an entry per tensor, the allocations
// and cache misses of std::unordered_map took a fifth of the time needed to open a file.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace ferry::detail {

/// Entries are never removed. A pointer to a value is valid until the next insertion.
template <typename Key, typename Value>
class FlatMap {
 public:
  explicit FlatMap(std::size_t expected = 0) : slots_(std::bit_ceil(2 * expected + 2)) {
    entries_.reserve(expected);
  }

  /// Inserts the key unless it is present. Returns its value, and whether it was inserted.
  std::pair<Value*, bool> try_emplace(const Key& key, Value value = {}) {
    if (2 * entries_.size() + 2 > slots_.size()) grow();
    const std::uint32_t hash = hash_of(key);
    Slot& slot = slots_[position(key, hash)];
    const bool added = slot.entry == 0;
    if (added) {
      entries_.emplace_back(key, std::move(value));
      slot = {hash, static_cast<std::uint32_t>(entries_.size())};
    }
    return {&entries_[slot.entry - 1].second, added};
  }

  [[nodiscard]] const Value* find(const Key& key) const {
    const Slot& slot = slots_[position(key, hash_of(key))];
    return slot.entry == 0 ? nullptr : &entries_[slot.entry - 1].second;
  }

 private:
  struct Slot {
    std::uint32_t hash = 0;
    std::uint32_t entry = 0;  ///< The index in `entries_` plus one, or 0 if the slot is empty.
  };

  /// The standard hash of a pointer is just its address, so a multiplication mixes the bits.
  static std::uint32_t hash_of(const Key& key) {
    return static_cast<std::uint32_t>(std::uint64_t{std::hash<Key>()(key)} * 0x9E3779B97F4A7C15ULL >> 32U);
  }

  [[nodiscard]] std::size_t position(const Key& key, std::uint32_t hash) const {
    for (std::size_t at = hash;; ++at) {
      at &= slots_.size() - 1;
      const Slot& slot = slots_[at];
      if (slot.entry == 0 || (slot.hash == hash && entries_[slot.entry - 1].first == key)) return at;
    }
  }

  void grow() {
    for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(slots_.size() * 4))) {
      if (slot.entry != 0) slots_[position(entries_[slot.entry - 1].first, slot.hash)] = slot;
    }
  }

  std::vector<Slot> slots_;
  std::vector<std::pair<Key, Value>> entries_;
};

}  // namespace ferry::detail
