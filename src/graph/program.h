// A program is a TorchScript archive or an exported program. Its code relies on every detail of the archive,
// so it is never rebuilt from the graph. It is written as the records that it was read from, with a patch at
// each place that spells a device.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "graph/document.h"
#include "tensorferry/error.h"

namespace ferry::detail {

// These are the names of a program's sections.
inline constexpr std::string_view kConstantsSection = "constants";
inline constexpr std::string_view kSampleInputsSection = "sample_inputs";
inline constexpr std::string_view kBytecodeSection = "bytecode";
/// This section has a `torch.device` value for each place in the code that names a device.
inline constexpr std::string_view kCodeSection = "code";

/// Replaces a range of a record by `before`, a device, and `after`. A patch with no storage and no node has
/// no device. It keeps the record valid around the other patches.
struct Patch {
  enum class Spelling : std::uint8_t { name, type, json };

  Extent range{};
  std::string_view before{};  ///< This and `after` refer to string literals or to the graph.
  std::string_view after{};
  StorageId storage = kNoStorage;  ///< The device is this storage's.
  NodeId node = kNoNode;           ///< Otherwise it is that of this `torch.device` value or wrapper tensor.
  Device saved{};                  ///< The input has this device here.
  Spelling spelling = Spelling::name;
  bool pickled = false;  ///< If true, the text is written as the opcode that pushes it.
  /// If true, the range computes an index, which the patch would lose. So it stays while its device does.
  bool only_if_moved = false;

  [[nodiscard]] bool has_device() const { return storage != kNoStorage || node != kNoNode; }
};

struct ProgramRecord {
  enum class Content : std::uint8_t {
    values,         ///< The graph holds what it says, or it only describes the archive.
    code,           ///< It is TorchScript source.
    source_ranges,  ///< It maps offsets in the code to the Python source.
    graph,          ///< It is the JSON of an exported graph.
    other,          ///< It is opaque.
  };

  std::string name;  ///< The name does not include the archive's folder.
  Blob blob;
  Content content = Content::values;
  StorageId storage = kNoStorage;
  std::vector<Patch> patches{};        ///< They are in order, and do not overlap.
  std::vector<ProgramRecord> inner{};  ///< A record that is a zip file itself has these records.
};

/// Says what a TorchScript class declares.
struct ScriptClass {
  using Names = std::set<std::string, std::less<>>;

  Names parameters;
  Names buffers;
  Names device_attributes;  ///< The code passes these strings, or those in them, to `torch.device`.
};

/// Describes a part of a program that runs on only one type of device.
struct DeviceBinding {
  Device type;
  std::string path;
  std::string what;  ///< This is a noun phrase, such as "code that AOTInductor compiled".
};

struct Program {
  std::string folder;  ///< The records lie in this folder, which is empty or ends in a slash.
  std::vector<ProgramRecord> records;
  std::vector<Patch> unpatchable;  ///< These devices are spelled in a way that no patch can replace.
  std::map<std::string, ScriptClass, std::less<>> classes;  ///< A key is "module\nname", as a global has it.
  ScriptClass::Names device_keys;  ///< If the code looks devices up in dicts by name, these are the names.
  std::vector<DeviceBinding> bindings;
  std::optional<Error> broken;  ///< After an edit that the program would not survive, saving throws this.
  bool is_compiled = false;     ///< If true, it holds the output of AOTInductor.
  NodeId first_node = 0;        ///< Its nodes lie between these two.
  NodeId end_node = 0;
  std::string structure;  ///< Within another file, this tells whether more than its devices has changed.
};

/// Returns the device that a patch stands for now.
[[nodiscard]] Device current_device(const Document& document, const Patch& patch);

/// Returns the document if it is a program, and the programs among the files within it.
[[nodiscard]] std::vector<const Document*> programs_in(const Document& document);

/// Returns the bindings of those programs.
[[nodiscard]] std::vector<DeviceBinding> bindings_in(const Document& document);

/// Returns "a TorchScript program" or "an exported program".
[[nodiscard]] std::string_view program_noun(const Document& document);

}  // namespace ferry::detail
