#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/device.h"
#include "tensorferry/edits.h"

namespace ferry {

/// Says what is on which device, what is odd, and how to fix it. `ferry devices` prints it.
/// Every `nbytes` of a group of tensors counts each of their storages once.
struct DeviceReport {
  /// The tensors of one device within one top-level container.
  struct Section {
    std::string path;  ///< This is "<root>" for the tensors that are in no container.
    std::size_t tensors = 0;
    std::uint64_t nbytes = 0;
  };
  struct Usage {
    Device device;
    std::size_t tensors = 0;
    std::uint64_t nbytes = 0;
    std::vector<Section> sections{};  ///< The largest comes first.
  };
  /// A tensor that is away from the weights that it belongs with.
  struct Stray {
    std::string path;
    Device device;
    Device belongs_on;
  };
  /// A value other than a tensor that names a device.
  struct Mention {
    std::string path;
    Device device;
  };
  /// A storage of which its views use only a small part.
  struct SmallView {
    std::string path;          ///< The path of the first view.
    std::uint64_t nbytes = 0;  ///< What all its views use.
    std::uint64_t storage_nbytes = 0;
  };
  /// Edits that leave no stray and no small view.
  struct Fix {
    std::string purpose;  ///< For example, "For a host with no GPU".
    Edits edits;          ///< Pass these to Checkpoint::edit().
    /// The same as a shell command that overwrites no file. It says FILE and OUT in place of the names if the
    /// checkpoint was not opened by its path, or has been edited since.
    std::string command;
  };

  std::string name;    ///< This is Checkpoint::name().
  std::string format;  ///< This is Checkpoint::format().
  std::size_t tensors = 0;
  std::uint64_t nbytes = 0;
  std::vector<Usage> devices;  ///< The fullest comes first.
  std::vector<Stray> strays;
  std::vector<Mention> device_values;   ///< Stored `torch.device` values.
  std::vector<Mention> device_strings;  ///< Strings that spell a device.
  std::vector<SmallView> small_views;   ///< The most wasteful comes first.
  std::vector<Fix> fixes;               ///< These are alternatives.
  std::string obstacle;  ///< If fixes are needed but the checkpoint cannot be rewritten, this says why.
};

/// Returns what `ferry devices` prints, which fits one screen.
[[nodiscard]] std::string to_text(const DeviceReport& report, bool colour = false);

/// Returns the document that `ferry devices --json` prints.
[[nodiscard]] std::string to_json(const DeviceReport& report);

}  // namespace ferry
