// Reading and replacing real files.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "io/sink.h"
#include "io/transfer/write_layout.h"
#include "io_support.h"

namespace ferry::detail::io_test {
namespace {

namespace fs = std::filesystem;

std::string content(const fs::path& path) {
  const SourcePtr file = open_file(path);
  return read_string(*file, 0, file->size());
}

void fill(Sink& sink, const std::string& bytes) {
  Layout layout;
  layout.add_bytes(bytes);
  EXPECT_FALSE(write_layout(layout, sink));
}

void save(const fs::path& path, const std::string& bytes, bool durable = false) {
  const auto sink = create_file(path, durable);
  fill(*sink, bytes);
  sink->commit();
}

class Files : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "ferry-test-XXXXXX";
    ASSERT_NE(::mkdtemp(pattern.data()), nullptr);
    folder = pattern;
    path = folder / "model.pt";
  }
  void TearDown() override { fs::remove_all(folder); }

  [[nodiscard]] std::ptrdiff_t entries() const { return std::distance(fs::directory_iterator(folder), {}); }

  fs::path folder;
  fs::path path;
};

using FilesDeathTest = Files;

TEST_F(Files, TheOldContentStaysUntilCommit) {
  const std::string large = noise(9 * kMiB + 123);
  for (const bool unnamed : {true, false}) {
    save(path, "old");
    const SourcePtr reader = open_file(path);
    fill(*file_sink(os::create_output(path, "model.pt", {.try_unnamed = unnamed})), "abandoned");
    EXPECT_EQ(entries(), 1);
    const auto sink = file_sink(os::create_output(path, "model.pt", {.try_unnamed = unnamed}));
    fill(*sink, large);
    EXPECT_EQ(content(path), "old");
    sink->commit();
    EXPECT_TRUE(content(path) == large);
    EXPECT_EQ(read_string(*reader, 0, 3), "old");
    EXPECT_EQ(entries(), 1);
  }
}

TEST_F(Files, AWriteThatDirectIoRefusesIsBuffered) {
  std::string bytes = noise(8 * kMiB + 1);
  const auto sink = create_file(path, true);
  sink->reserve(8 * kMiB);
  sink->write(0, writable(bytes).subspan(1));
  sink->commit();
  EXPECT_TRUE(content(path) == bytes.substr(1));
}

TEST_F(Files, KeepsPermissionsAndAppliesTheUmaskToNewFiles) {
  const mode_t before = ::umask(027);
  save(path, "new");
  ::umask(before);
  EXPECT_EQ(fs::status(path).permissions(), fs::perms(0640));
  fs::permissions(path, fs::perms(0606));
  const uid_t owner = ::chown(path.c_str(), 1234, 1234) == 0 ? 1234 : ::geteuid();
  save(path, "newer");
  struct stat status {};
  ASSERT_EQ(::stat(path.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & ALLPERMS, 0606U);
  EXPECT_EQ(status.st_uid, owner);
}

TEST_F(Files, FollowsSymlinksEvenDanglingOnesToTheLongestName) {
  const std::string name(255, 'x');
  fs::create_directory(folder / "sub");
  fs::create_symlink("sub/link", path);
  fs::create_symlink("../" + name, folder / "sub/link");
  for (const char* bytes : {"first", "second"}) {
    save(path, bytes, true);
    EXPECT_TRUE(fs::is_symlink(path));
    EXPECT_EQ(content(folder / name), bytes);
  }
}

TEST_F(Files, ErrorsNameThePathThatWasGiven) {
  const fs::path loop = folder / "loop";
  fs::create_symlink("loop", loop);
  for (const fs::path& bad : {folder, folder / "missing/a.pt", folder / "missing/", loop}) {
    EXPECT_TRUE(fails_with(ErrorKind::io, "write " + bad.string() + ": ", [&] { save(bad, "x"); }));
    EXPECT_TRUE(fails_with(ErrorKind::io, "open " + bad.string() + ": ", [&] { content(bad); }));
  }
  EXPECT_TRUE(fails_with(ErrorKind::io, "not of a folder", [&] { content(folder); }));
  EXPECT_EQ(entries(), 1);
}

TEST_F(Files, AFileSizeLimitIsAnErrorAndNotASignal) {
  rlimit before{};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit low{1000, before.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &low), 0);
  const auto result = fails_with(ErrorKind::io, "ulimit -f", [&] { save(path, noise(1001)); });
  ::setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_TRUE(result);
  EXPECT_EQ(entries(), 0);
}

TEST_F(Files, PipesAreWrittenAndReadAsStreams) {
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  const std::string bytes = noise(5 * kMiB);
  std::thread writer([&] { save(path, bytes, true); });
  EXPECT_TRUE(content(path) == bytes);
  writer.join();
  EXPECT_TRUE(fs::is_fifo(path));
}

TEST_F(Files, AnOpenDescriptorIsWrittenAndNotReplaced) {
  const os::File held(::open(path.c_str(), O_RDWR | O_CREAT, 0600));
  const std::string through = "/dev/fd/" + std::to_string(held.handle());
  save(through, "new");
  EXPECT_EQ(content(through), "new");
  EXPECT_TRUE(fails_with(ErrorKind::unsupported, "holds data", [&] { save(through, "newer"); }));
  EXPECT_EQ(content(path), "new");
}

TEST_F(Files, AWriteSurvivesAChangeOfTheCurrentFolder) {
  const fs::path before = fs::current_path();
  fs::current_path(folder);
  const auto sink = create_file("model.pt", true);
  fs::current_path(before);
  fill(*sink, "new");
  sink->commit();
  EXPECT_EQ(content(path), "new");
}

TEST_F(Files, ASharedMappingWritesToItsFileAndNeverToAReplacement) {
  save(path, "old");
  const SourcePtr first = open_file(path);
  const auto overwrite = [&](const os::File& file, char letter) {
    os::MappedMemory(file, 3, true, "model.pt").bytes()[0] = static_cast<std::byte>(letter);
  };
  overwrite(*first->file(), 'a');
  EXPECT_EQ(content(path), "ald");
  overwrite(os::File(::open(path.c_str(), O_RDWR)), 'b');
  EXPECT_EQ(content(path), "bld");

  save(path, "new");
  if (os::implementation() == "linux") {
    overwrite(*first->file(), 'c');
    EXPECT_EQ(read_string(*first, 0, 3), "cld");
  } else {
    EXPECT_TRUE(fails_with(ErrorKind::io, "write to model.pt", [&] { overwrite(*first->file(), 'c'); }));
  }
  EXPECT_EQ(content(path), "new");
}

TEST_F(Files, AFileThatShrinksSaysSo) {
  save(path, noise(1000));
  const std::vector<Blob> blobs{{open_file(path), 0, 1000}};
  fs::resize_file(path, 10);
  EXPECT_TRUE(fails_with(ErrorKind::damaged, "shrank", [&] { (void)read_blobs(blobs, {}); }));
  EXPECT_TRUE(
      fails_with(ErrorKind::damaged, "truncated", [&] { (void)read_string(*blobs[0].source, 1, SIZE_MAX); }));
}

TEST_F(FilesDeathTest, AKillLeavesTheOldFileAndOnLinuxNothingElse) {
  save(path, "old");
  const auto killed_while_saving = [&] {
    const auto sink = create_file(path, true);
    fill(*sink, "new");
    (void)std::raise(SIGKILL);
  };
  EXPECT_EXIT(killed_while_saving(), testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(content(path), "old");
  EXPECT_EQ(entries(), os::implementation() == "linux" ? 1 : 2);
}

TEST_F(FilesDeathTest, AReadOnlyFileIsRefused) {
  save(path, "old");
  fs::permissions(path, fs::perms(0444));
  fs::permissions(folder, fs::perms::all);
  const auto save_as_a_plain_user = [&] {
    if (::geteuid() == 0 && ::setuid(65534) != 0) std::_Exit(2);
    save(folder / "allowed.pt", "new");
    std::_Exit(fails_with(ErrorKind::io, "Permission denied", [&] { save(path, "new"); }) ? 0 : 1);
  };
  EXPECT_EXIT(save_as_a_plain_user(), testing::ExitedWithCode(0), "");
  EXPECT_EQ(content(path), "old");
}

}  // namespace
}  // namespace ferry::detail::io_test
