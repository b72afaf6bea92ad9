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
};

constexpr std::string_view kOtherFramework =
    "Convert it to a torch or safetensors file with the tools that made it.";

constexpr auto kSignatures = std::to_array<Signature>({
    {"\x1f\x8b", "compressed with gzip", "Unpack it with `gunzip` or `tar xf`."},
    {"\x28\xb5\x2f\xfd", "compressed with zstd", "Unpack it with `unzstd` or `tar xf`."},
    {"\xfd\x37zXZ", "compressed with xz", "Unpack it with `unxz` or `tar xf`."},
    {"BZh", "compressed with bzip2", "Unpack it with `bunzip2` or `tar xf`."},
    {"7z\xbc\xaf", "a 7-Zip archive", "Unpack it with `7z x`."},
    {"Rar!", "a RAR archive", "Unpack it with `unrar x`."},
    {"GGUF", "a GGUF model, not a PyTorch checkpoint", kOtherFramework},
    {"\x89HDF", "an HDF5 file, not a PyTorch checkpoint", kOtherFramework},
    {"\x93NUMPY", "a NumPy array, not a PyTorch checkpoint", "Open it with numpy.load."},
    {"/annex/objects/", "a git-annex pointer, not the checkpoint it stands for",
     "Run `git annex get` in its repository."},
});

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
    if (head.starts_with(signature.bytes)) fail_is(source, signature.what, signature.remedy);
  }
  if (head.size() > 262 && head.substr(257).starts_with("ustar")) {
    fail_is(source, "a tar archive",
            "Unpack it with `tar xf`, and open the checkpoint inside. If it holds `storages`, `tensors` and "
            "`pickle`,\n"
            "it is in the format of PyTorch 0.1: load it with torch.load(..., weights_only=False) and save "
            "it again.");
  }
  check_text(source, head);
  if (head.size() <= 8) fail_truncated(source.name(), text("it has only {}", counted(head.size(), "byte")));
  if (head.find_first_not_of('\0') == std::string_view::npos) {
    fail_damaged(source.name(),
                 "it starts with nothing but zeros, as after a crash or an unfinished download");
  }
  fail(ErrorKind::format,
       text("{} is not a checkpoint: it starts with \"{}\".", source.name(), escaped(head.substr(0, 16))),
       "tensorferry reads the files of torch.save, torch.jit.save, pickle.dump and safetensors.");
}

void fail_folder(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  const std::string name = escaped(folder.string());
  std::error_code ignored;
  std::vector<fs::path> inside{folder};
  for (fs::directory_iterator entry(folder, ignored); entry != fs::directory_iterator();
       entry.increment(ignored)) {
    inside.push_back(entry->path());
  }
  std::ranges::sort(inside);
  std::vector<std::string> checkpoints;
  for (const fs::path& path : inside) {
    if (fs::exists(path / "data.pkl", ignored)) {
      const fs::path whole = fs::weakly_canonical(path, ignored);
      fail(ErrorKind::format,
           text("{} is an unzipped checkpoint folder: a checkpoint is the zip file itself.", name),
           text("Use the original file, or zip it again:\n  cd {} && zip -0 -r {} {}",
                shell_word(whole.parent_path()), shell_word(whole.filename() += ".zip"),
                shell_word(whole.filename())));
    }
    if (path.extension() == ".distcp") {
      fail(ErrorKind::damaged,
           text("{} holds the shards of a distributed checkpoint, but its .metadata is missing.", name),
           "That file is hidden, so `cp *` leaves it behind. If the save did not finish, use an earlier "
           "checkpoint.");
    }
    constexpr std::array kExtensions{".pt"sv, ".pth"sv, ".ckpt"sv, ".bin"sv, ".safetensors"sv};
    if (std::ranges::find(kExtensions, path.extension().string()) != kExtensions.end() && path != folder) {
      checkpoints.push_back(escaped(path.string()));
    }
  }
  fail(ErrorKind::format, text("{} is a folder, not a checkpoint file.", name),
       checkpoints.empty() ? "Name a checkpoint file."
                           : text("Name a file in it, such as {}.", checkpoints.front()));
}

}  // namespace ferry::detail
