#include "formats/not_a_checkpoint.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/fail.h"

namespace ferry::detail {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view bytes;
  std::string_view what;
  std::string_view remedy;
  std::size_t at = 0;
};

constexpr std::string_view kOtherFramework =
    "Convert it to a torch or safetensors file with the tools that made it.";

constexpr auto kSignatures = std::to_array<Signature>({
    {"\x04\x22\x4d\x18", "compressed with LZ4", "Unpack it with `unlz4`."},
    {"]\0\0"sv, "compressed with LZMA", "Unpack it with `unlzma`."},
    {"ZF0x", "a compressed file of joblib 0.9 or earlier",
     "If you trust it, load it with joblib.load and dump it again."},
    {"\x28\xb5\x2f\xfd", "compressed with zstd", "Unpack it with `unzstd` or `tar xf`."},
    {"\xfd\x37zXZ", "compressed with xz", "Unpack it with `unxz` or `tar xf`."},
    {"BZh", "compressed with bzip2", "Unpack it with `bunzip2` or `tar xf`."},
    {"7z\xbc\xaf", "a 7-Zip archive", "Unpack it with `7z x`."},
    {"Rar!", "a RAR archive", "Unpack it with `unrar x`."},
    {"GGUF", "a GGUF model, not a PyTorch checkpoint", kOtherFramework},
    {"lmgg", "a GGML model, not a PyTorch checkpoint", kOtherFramework},
    {"tjgg", "a GGML model, not a PyTorch checkpoint", kOtherFramework},
    {"TFL3", "a TensorFlow Lite model, not a PyTorch checkpoint", kOtherFramework, 4},
    {"PTMF", "a TorchScript program in the flatbuffer format, which tensorferry does not read",
     "If you trust it, load it with torch.jit.jit_module_from_flatbuffer, and call the module's save().", 4},
    {"ET12", "an ExecuTorch program, not a PyTorch checkpoint", kOtherFramework, 4},
    {"\x89HDF", "an HDF5 file, not a PyTorch checkpoint", kOtherFramework},
    {"\x93NUMPY", "a NumPy array, not a PyTorch checkpoint", "Open it with numpy.load."},
    {"/annex/objects/", "a git-annex pointer, not the checkpoint it stands for",
     "Run `git annex get` in its repository."},
});

constexpr auto kForeignEndings = std::to_array<std::pair<std::string_view, std::string_view>>({
    {".onnx", "an ONNX model"},
    {".gguf", "a GGUF model"},
    {".ggml", "a GGML model"},
    {".h5", "an HDF5 file"},
    {".hdf5", "an HDF5 file"},
    {".keras", "a Keras model"},
    {".pb", "a TensorFlow graph"},
    {".tflite", "a TensorFlow Lite model"},
    {".msgpack", "a Flax checkpoint"},
    {".npy", "a NumPy array"},
    {".npz", "a NumPy archive"},
    {".pte", "an ExecuTorch program"},
    {".engine", "a TensorRT engine"},
    {".mlmodel", "a Core ML model"},
    {".t7", "a Lua Torch file"},
    {".ot", "a tch-rs checkpoint"},
});

constexpr std::string_view kZeroRemedy =
    "Merge it with the zero_to_fp32.py that DeepSpeed saves beside it, and open the result.";

[[noreturn]] void fail_is(const Source& source, std::string_view what, std::string_view remedy) {
  fail(ErrorKind::format, text("{} is {}.", source.name(), what), remedy);
}

[[noreturn]] void fail_lfs_pointer(const Source& source, std::string_view head) {
  constexpr std::string_view kSizeLine = "\nsize ";
  std::uint64_t size = 0;
  if (const std::size_t at = head.find(kSizeLine); at != std::string_view::npos) {
    std::from_chars(head.data() + at + kSizeLine.size(), head.data() + head.size(), size);
  }
  fail_is(source,
          text("a Git LFS pointer ({}), not the {}checkpoint it stands for", counted(source.size(), "byte"),
               size > 0 ? human_size(size) + " " : ""),
          "Run `git lfs pull` in its repository.");
}

void check_text(const Source& source, std::string_view head) {
  if (head.starts_with("\xef\xbb\xbf")) head.remove_prefix(3);
  const std::string start = lowercase(head.substr(std::min(head.find_first_not_of(" \t\r\n"), head.size())));
  if (start.starts_with("version https://git-lfs")) fail_lfs_pointer(source, head);
  constexpr std::string_view kDownloadAgain =
      "The download saved a web page or an error in its place. Use the file's direct link, and sign in if "
      "the site asks.";
  if (start.starts_with("<?xml") && start.find("<html") == std::string::npos) {
    fail_is(source, "an XML document, not a checkpoint", kDownloadAgain);
  }
  if (start.starts_with('<')) fail_is(source, "an HTML page, not a checkpoint", kDownloadAgain);
  if (start.starts_with('{'))
    fail_is(source, "JSON text, not a checkpoint",
            "Open the file that holds the weights. An index of shards can be read only by its local path.");
}

std::string shell_word(const std::filesystem::path& path) { return text("'{}'", escaped(path.string())); }

}  // namespace

void fail_unrecognised(const Source& source, std::string_view head) {
  if (head.empty()) {
    fail_is(source, "empty",
            "The save, copy or download that made it wrote nothing. Fetch it again, or use an earlier "
            "checkpoint.");
  }
  for (const Signature& signature : kSignatures) {
    if (head.substr(std::min(signature.at, head.size())).starts_with(signature.bytes))
      fail_is(source, signature.what, signature.remedy);
  }
  check_text(source, head);
  if (head.size() <= 8) fail_truncated(source.name(), text("it has only {}", counted(head.size(), "byte")));
  if (head.find_first_not_of('\0') == std::string_view::npos) {
    fail_damaged(source.name(),
                 "it starts with nothing but zeros, as after a crash or an unfinished download");
  }
  // These formats have no signature of their own, except that ONNX starts with its version and its producer.
  const bool is_onnx = head[0] == '\x08' && head[2] == '\x12';
  if (const auto named = foreign_format_named(source.name()); named || is_onnx) {
    fail(ErrorKind::format,
         text("{} seems to be {}, not a PyTorch checkpoint.", source.name(), named.value_or("an ONNX model")),
         kOtherFramework);
  }
  fail(ErrorKind::format,
       text("{} is not a checkpoint: it starts with \"{}\".", source.name(), escaped(head.substr(0, 16))),
       "tensorferry reads the files of torch.save, TorchScript, torch.export, pickle.dump, joblib and "
       "safetensors.");
}

bool is_failed_download(std::string_view head) {
  const std::string start = lowercase(head.substr(std::min(head.find_first_not_of(" \t\r\n"), head.size())));
  return head.find_first_not_of('\0') == std::string_view::npos ||
         start.starts_with("version https://git-lfs") || start.starts_with("/annex/objects/") ||
         start.starts_with("<!doctype") || start.starts_with("<html") || start.starts_with("<?xml");
}

std::optional<std::string_view> foreign_format_named(const std::filesystem::path& name) {
  const auto* found = std::ranges::find(kForeignEndings, lowercase(name.extension().string()),
                                        &decltype(kForeignEndings)::value_type::first);
  return found == kForeignEndings.end() ? std::nullopt : std::optional(found->second);
}

void refuse_foreign_zip(const Source& source, std::span<const std::string_view> names) {
  const auto count = [&](std::string_view ending) {
    return std::ranges::count_if(names, [&](std::string_view name) { return name.ends_with(ending); });
  };
  if (count(".data/extern_modules") > 0) {
    fail_is(source, "a torch.package archive, which holds Python code with its objects",
            "If you trust it, load the model with torch.package.PackageImporter, and save its state_dict() "
            "with torch.save.");
  }
  if (!names.empty() && count(".npy") == std::ssize(names))
    fail_is(source, "a NumPy archive, not a PyTorch checkpoint", "Unzip it, or open it with numpy.load.");
  if (count("model.weights.h5") > 0)
    fail_is(source, "a Keras model, not a PyTorch checkpoint", kOtherFramework);
}

void refuse_foreign_folder(const std::filesystem::path& folder, std::span<const std::string> names) {
  namespace fs = std::filesystem;
  const std::string name = escaped(folder.string());
  const auto has = [&](std::string_view part) {
    return std::ranges::any_of(
        names, [&](const std::string& entry) { return entry.find(part) != std::string::npos; });
  };
  const auto fail_named = [&](std::string_view what, std::string_view remedy) {
    fail(ErrorKind::format, text("{} is {}, which tensorferry does not read.", name, what), remedy);
  };
  if (has("zero_pp_rank_") || (has("zero_to_fp32.py") && has("latest")))
    fail_named("a DeepSpeed ZeRO checkpoint", kZeroRemedy);
  if (has("saved_model.pb")) fail_named("a TensorFlow SavedModel", kOtherFramework);
  if (has("_CHECKPOINT_METADATA") || has("manifest.ocdbt"))
    fail_named("an Orbax checkpoint of JAX", kOtherFramework);
  if (has(".distcp")) {
    fail(ErrorKind::damaged,
         text("{} holds the shards of a distributed checkpoint, but its .metadata is missing.", name),
         "That file is hidden, so `cp *` leaves it behind. If the save did not finish, use an earlier "
         "checkpoint.");
  }
  std::vector<fs::path> inside{folder};
  if (names.size() == 1) inside.push_back(folder / names.front());
  for (const fs::path& path : inside) {
    std::error_code ignored;
    if (fs::exists(path / ".zarray", ignored)) fail_named("a Zarr array", kOtherFramework);
    const bool has_layout = fs::is_directory(path / "data", ignored) || fs::exists(path / "version", ignored);
    if (!has_layout || !fs::exists(path / "data.pkl", ignored)) continue;
    const fs::path whole = fs::weakly_canonical(path, ignored);
    fail(ErrorKind::format,
         text("{} is an unzipped checkpoint folder: a checkpoint is the zip file itself.", name),
         text("Use the original file, or zip it again:\n  cd {} && zip -0 -r {} {}",
              shell_word(whole.parent_path()), shell_word(whole.filename() += ".zip"),
              shell_word(whole.filename())));
  }
}

void fail_folder(const std::filesystem::path& folder, std::span<const std::string> unread) {
  fail(ErrorKind::format,
       text("{} is a folder with no checkpoint that can be read{}{}.", escaped(folder.string()),
            unread.empty() ? "" : ": it holds ", listed(unread)),
       "Name a checkpoint file, or the folder that holds one.");
}

void warn_if_partitioned(const std::filesystem::path& path, Document& document) {
  if (path.filename().string().find("zero_pp_rank_") == std::string::npos) return;
  document.warnings.push_back(
      text("{} is only one rank's share of a DeepSpeed ZeRO checkpoint. {}", document.name, kZeroRemedy));
}

}  // namespace ferry::detail
