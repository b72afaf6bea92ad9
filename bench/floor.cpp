// Moves a file's bytes and does nothing else: no parsing, no checksums, no tensors. It prints the seconds
// that took.
//
//   floor JOB WAY THREADS INPUT [OUTPUT]
//
//   JOB   load       reads the file into new memory
//         fill       reads it into memory that is already in use
//         save       writes that many bytes from memory, and waits for the disk
//         copy       copies the file, and waits for the disk
//   WAY   buffered   uses pread and pwrite through the page cache
//         small      does the same, with small pages in place of huge ones
//         mapped     copies from a mapping of the input
//         direct     bypasses the page cache for the file that has to come from or go to the disk
//         kernel     uses copy_file_range, for a copy
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t kPage = 4096;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kBlock = 2 * kHugePage;
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;

void require(bool succeeded) {
  if (succeeded) return;
  std::perror("floor");
  std::_Exit(1);
}

char* allocate(std::size_t size, bool huge) {
  void* start =
      mmap(nullptr, size + kBlock + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED);
  char* aligned = static_cast<char*>(start) + kHugePage - reinterpret_cast<std::size_t>(start) % kHugePage;
  madvise(aligned, size + kBlock, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return aligned;
}

/// Calls `work(offset, count, buffer)` for each block, where `buffer` is the thread's own.
template <typename Work>
void for_each_block(std::size_t size, int threads, const Work& work) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::thread> workers;
  workers.reserve(static_cast<std::size_t>(threads));
  while (std::ssize(workers) < threads) {
    workers.emplace_back([&] {
      char* buffer = allocate(0, true);
      for (std::size_t at = next.fetch_add(kBlock); at < size; at = next.fetch_add(kBlock))
        work(at, std::min(kBlock, size - at), buffer);
    });
  }
  for (std::thread& worker : workers) worker.join();
}

std::size_t whole_pages(std::size_t size) { return (size + kPage - 1) / kPage * kPage; }

char* map_input(int input, std::size_t size) {
  void* start = mmap(nullptr, size, PROT_READ, MAP_SHARED, input, 0);
  require(start != MAP_FAILED);
  return static_cast<char*>(start);
}

void read_all(std::string_view way, int threads, const char* path, std::size_t size, char* memory) {
  const int input = open(path, way == "direct" ? O_RDONLY | O_DIRECT : O_RDONLY);
  const bool is_new = memory == nullptr;
  if (is_new) memory = allocate(size, way != "small");
  char* mapping = way == "mapped" ? map_input(input, size) : nullptr;
  for_each_block(size, threads, [&](std::size_t start, std::size_t count, char* /*buffer*/) {
    const std::size_t step = way == "direct" ? kBlock : kHugePage;
    for (std::size_t at = start; at < start + count; at += step) {
      const std::size_t part = std::min(step, start + count - at);
      if (is_new) madvise(memory + at, whole_pages(part), kPopulateWrite);
      if (mapping == nullptr) {
        require(pread(input, memory + at, whole_pages(part), static_cast<off_t>(at)) > 0);
        continue;
      }
      madvise(mapping + at, part, kPopulateRead);
      std::memcpy(memory + at, mapping + at, part);
    }
  });
  if (mapping != nullptr) munmap(mapping, size);
}

void write_all(std::string_view way, int threads, int input, const char* path, std::size_t size,
               char* memory) {
  const bool is_direct = way == "direct" || way == "mapped";
  const int output = open(path, O_WRONLY | O_CREAT | O_TRUNC | (is_direct ? O_DIRECT : 0), 0644);
  require(output >= 0);
  if (way != "kernel") fallocate(output, 0, 0, static_cast<off_t>(whole_pages(size)));
  if (way == "mapped" && memory == nullptr) memory = map_input(input, size);
  for_each_block(size, threads, [&](std::size_t at, std::size_t count, char* buffer) {
    auto from = static_cast<off_t>(at);
    auto to = from;
    if (way == "kernel") return require(copy_file_range(input, &from, output, &to, count, 0) > 0);
    if (memory == nullptr) require(pread(input, buffer, count, from) > 0);
    require(pwrite(output, memory == nullptr ? buffer : memory + at, whole_pages(count), to) > 0);
    if (!is_direct) sync_file_range(output, to, static_cast<off_t>(count), SYNC_FILE_RANGE_WRITE);
  });
  require(fsync(output) == 0);
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc < 5) return 2;
  const std::string_view job = argv[1];
  const int threads = std::stoi(argv[3]);
  const int input = open(argv[4], O_RDONLY);
  require(input >= 0);
  const auto size = static_cast<std::size_t>(lseek(input, 0, SEEK_END));
  char* memory = nullptr;
  if (job == "fill" || job == "save") std::memset(memory = allocate(size, true), 1, size);
  // A disk may take a run of equal bytes faster than real values.
  if (job == "save") read_all("buffered", 1, argv[4], size, memory);

  const auto start = std::chrono::steady_clock::now();
  argc == 5 ? read_all(argv[2], threads, argv[4], size, memory)
            : write_all(argv[2], threads, input, argv[5], size, memory);
  std::printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
}
