// Loads a plain dict of tensors once, and prints the seconds, the number of tensors and their sum.
#include <tensorferry/torch/checkpoint.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <chrono>
#include <fstream>
#include <iostream>

namespace {

/// Loads the file as torch::pickle_load does. That function takes bytes, so the file is first read in one
/// call.
c10::IValue pickle_load(const std::filesystem::path& path) {
  std::vector<char> bytes(std::filesystem::file_size(path));
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return torch::jit::pickle_load(bytes);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: time_load ferry|torch FILE");
  const auto start = std::chrono::steady_clock::now();
  const c10::IValue state =
      std::string_view(argv[1]) == "ferry" ? ferry::load(argv[2]).ivalue() : pickle_load(argv[2]);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  double sum = 0;
  for (const auto& item : state.toGenericDict()) sum += item.value().toTensor().sum().item<double>();
  std::cout << seconds.count() << ' ' << state.toGenericDict().size() << ' ' << sum << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
