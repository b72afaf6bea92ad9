// Feeds a runtime of its own from a PyTorch file, with no PyTorch, and saves the result for PyTorch.
//
//     run_mlp model.ckpt state_dict/encoder result.pt
//
// The runtime is a stack of linear layers with a ReLU between them, as `nn.Sequential` names them.

#include <tensorferry/builder.h>
#include <tensorferry/checkpoint.h>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Vector = std::vector<float>;

struct Linear {
  Vector weight;  // It has one row per output.
  Vector bias;

  [[nodiscard]] std::size_t inputs() const { return weight.size() / bias.size(); }

  [[nodiscard]] Vector apply(const Vector& x) const {
    Vector y = bias;
    for (std::size_t row = 0; row < y.size(); ++row)
      y[row] = std::inner_product(x.begin(), x.end(), &weight[row * x.size()], y[row]);
    return y;
  }
};

/// The values come in row-major order and with their checksums verified, wherever the tensor was saved.
Vector read_floats(const ferry::Item& item) {
  Vector values(item.tensor().nbytes / sizeof(float));
  item.read(std::as_writable_bytes(std::span(values)));
  return values;
}

std::vector<Linear> read_layers(const ferry::Checkpoint& weights) {
  std::vector<Linear> layers;
  for (const ferry::Item& item : weights.root().children()) {
    const std::string key = item.key();
    if (!key.ends_with(".weight")) continue;
    const ferry::Item bias = weights[key.substr(0, key.rfind('.')) + ".bias"];
    const std::vector<std::int64_t> shape = item.tensor().shape;
    const bool follows = layers.empty() || (shape.size() == 2 && shape[1] == std::ssize(layers.back().bias));
    if (shape.size() != 2 || shape[0] == 0 || bias.tensor().shape != std::vector{shape[0]} || !follows ||
        item.tensor().dtype != ferry::DType::float32 || bias.tensor().dtype != ferry::DType::float32) {
      throw std::runtime_error(item.path() + " is not the next linear layer.");
    }
    layers.push_back({read_floats(item), read_floats(bias)});
  }
  if (layers.empty()) throw std::runtime_error(weights.name() + " has no linear layers there.");
  return layers;
}

ferry::TensorData borrow(const Vector& values) {
  return {.shape = {std::ssize(values)}, .bytes = std::as_bytes(std::span(values))};
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: run_mlp CHECKPOINT ROOT OUTPUT\n";
    return 2;
  }
  try {
    auto checkpoint = ferry::Checkpoint::open(argv[1]);
    // The cast happens as the data is read, so this runtime needs to know only float32.
    checkpoint.edit({.cast = ferry::DType::float32, .root = argv[2]});
    const std::vector<Linear> layers = read_layers(checkpoint);

    Vector input(layers.front().inputs());
    std::iota(input.begin(), input.end(), 0.0F);
    Vector output = layers.front().apply(input);
    for (const Linear& layer : std::span(layers).subspan(1)) {
      for (float& value : output) value = std::max(value, 0.0F);
      output = layer.apply(output);
    }

    ferry::CheckpointBuilder result;
    result.add_tensor("input", borrow(input));
    result.add_tensor("output", borrow(output));
    result.build().save(argv[3]);
    std::cout << layers.size() << " layers turned " << input.size() << " inputs into " << output.size()
              << " outputs\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
