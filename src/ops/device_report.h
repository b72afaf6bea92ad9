// What is where in a checkpoint, and what is odd: the findings behind `ferry devices`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "graph/document.h"
#include "inventory/stray_moves.h"
#include "tensorferry/device.h"

namespace ferry::detail {

struct DeviceReport {
  struct Tally {
    std::size_t tensors = 0;
    std::uint64_t nbytes = 0;  ///< Of their storages, each counted once.
  };
  struct Section {
    std::string path;  ///< A top-level container, or kRootPath for the tensors that are in none.
    Tally tally;
  };
  struct Usage {
    Device device;
    Tally tally;
    std::vector<Section> sections;  ///< Largest first.
  };
  struct Stray {
    std::string path;
    Device device;
    Device belongs_on;
  };
  struct Mention {
    std::string path;
    Device device;
  };
  /// A storage of which its views use only a small part.
  struct SmallView {
    std::string path;      ///< Of the first view.
    std::uint64_t nbytes;  ///< That all its views use.
    std::uint64_t storage_nbytes;
  };

  Tally total;
  std::vector<Usage> devices;  ///< Largest first.
  std::vector<Stray> strays;
  StrayMoves moves;                     ///< Edits that put all the strays right, if there are such.
  std::vector<Mention> device_values;   ///< Stored `torch.device` values.
  std::vector<Mention> device_strings;  ///< Strings that spell a device.
  std::vector<SmallView> small_views;   ///< Most waste first.
};

[[nodiscard]] DeviceReport report_devices(const Document& document);

/// The devices of the document's storages, wrappers and `torch.device` values, sorted.
[[nodiscard]] std::vector<Device> devices_in(const Document& document);

}  // namespace ferry::detail
