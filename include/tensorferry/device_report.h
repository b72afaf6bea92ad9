#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "tensorferry/device.h"
#include "tensorferry/edits.h"
#include "tensorferry/inventory.h"

namespace ferry {

/// Says what is on which device, what is odd, and how to fix it. `ferry devices` prints it.
/// Every `nbytes` of a group of tensors counts each of their storages once.
struct DeviceReport {
  /// Counts the tensors of one device within one top-level container.
  struct Section {
    std::string path;  ///< This is "<root>" for the tensors that are in no container.
    std::size_t tensors = 0;
    std::uint64_t nbytes = 0;
  };
  /// Counts the tensors of one device.
  struct Usage {
    Device device;
    std::size_t tensors = 0;
    std::uint64_t nbytes = 0;
    std::vector<Section> sections{};  ///< The largest comes first.
  };
  /// Describes a tensor that is on another device than the weights that it belongs with.
  struct Stray {
    std::string path;
    Device device;
    Device belongs_on;  ///< The weights are on this device.
  };
  /// Describes a value, other than a tensor, that names a device.
  struct Mention {
    std::string path;
    Device device;
  };
  /// Describes a storage whose views use only a small part of it.
  struct SmallView {
    std::string path;                  ///< This is the path of the first view.
    std::uint64_t nbytes = 0;          ///< Its views need this many bytes in all.
    std::uint64_t storage_nbytes = 0;  ///< This is the size of the whole storage.
  };
  /// Suggests edits that leave no stray and no small view.
  struct Fix {
    std::string purpose;  ///< This is a heading, such as "For a host with no GPU".
    Edits edits;          ///< Pass these to Checkpoint::edit().
    /// This shell command makes the same edits, and overwrites no file. It says FILE and OUT in place of the
    /// names if the checkpoint was not opened by its path, or has been edited since.
    std::string command;
  };

  std::string name;    ///< This is Checkpoint::name().
  std::string format;  ///< This is Checkpoint::format().
  std::size_t tensors = 0;
  std::uint64_t nbytes = 0;
  std::vector<Usage> devices;  ///< The device that holds the most bytes comes first.
  std::vector<Stray> strays;
  std::vector<Mention> device_values;   ///< These are the stored `torch.device` values.
  std::vector<Mention> device_strings;  ///< These are the strings that name a device.
  std::vector<SmallView> small_views;   ///< The most wasteful comes first.
  std::vector<Fix> fixes;               ///< These are alternatives.
  std::string obstacle;  ///< If fixes are needed but the checkpoint cannot be rewritten, this says why.
  /// Each names a part of the input that was not searched for devices, and says why.
  std::vector<std::string> unexamined;
  /// These are the paths of the tensors of which the file holds only one rank's shard.
  std::vector<std::string> partial{};
  std::uint64_t other_nbytes = 0;       ///< This is the size of all that is not a tensor.
  std::vector<OtherData> other_data{};  ///< These values hold most of that. The largest comes first.
};

/// Returns what `ferry devices` prints, which fits one screen.
[[nodiscard]] std::string to_text(const DeviceReport& report, bool colour = false);

/// Returns the document that `ferry devices --json` prints.
[[nodiscard]] std::string to_json(const DeviceReport& report);

}  // namespace ferry
