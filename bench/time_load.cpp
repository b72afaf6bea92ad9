// Loads a plain dict of tensors once, and prints the seconds, the number of tensors and their sum.
#include <tensorferry/torch/checkpoint.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/nn/module.h>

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

/// Registers `tensor` under a dotted key, and adds the submodules that the key names.
void add_buffer(torch::nn::Module& module, const std::string& key, const at::Tensor& tensor) {
  const std::size_t dot = key.find('.');
  if (dot == std::string::npos) {
    module.register_buffer(key, tensor);
    return;
  }
  const std::string child = key.substr(0, dot);
  if (!module.named_children().contains(child))
    module.register_module(child, std::make_shared<torch::nn::Module>());
  add_buffer(*module.named_children()[child], key.substr(dot + 1), tensor);
}

/// Gives `module` zeros in the shapes of the file's tensors.
void build_like(torch::nn::Module& module, const std::filesystem::path& path) {
  const ferry::Value shapes = ferry::load(path, {.map = "meta"});
  for (const std::string& key : shapes.keys())
    add_buffer(module, key, at::zeros(shapes[key].tensor().sizes()));
}

c10::IValue load_into(torch::nn::Module& module, const std::filesystem::path& path, bool with_ferry) {
  if (with_ferry) {
    ferry::load_into(module, path);
  } else {
    const c10::impl::GenericDict state = pickle_load(path).toGenericDict();
    for (const auto& item : module.named_buffers()) item.value().copy_(state.at(item.key()).toTensor());
  }
  return ferry::state_dict(module).ivalue();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: time_load ferry|torch load|load_into FILE");
  const bool with_ferry = std::string_view(argv[1]) == "ferry";
  const bool into_module = std::string_view(argv[2]) == "load_into";
  const std::filesystem::path path = argv[3];
  torch::nn::Module module;
  if (into_module) build_like(module, path);
  const auto start = std::chrono::steady_clock::now();
  const c10::IValue state = into_module  ? load_into(module, path, with_ferry)
                            : with_ferry ? ferry::load(path).ivalue()
                                         : pickle_load(path);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  double sum = 0;
  for (const auto& item : state.toGenericDict()) sum += item.value().toTensor().sum().item<double>();
  std::cout << seconds.count() << ' ' << state.toGenericDict().size() << ' ' << sum << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
