// Goes on with a run that Python began on cuda:3, and saves it for Python without its scratch images.
#include <tensorferry/torch.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <iostream>

namespace {

/// Python's Sequential(Linear, ReLU, Linear), with the noise level as a plain member.
struct Coder : ferry::Movable {
  Coder(std::int64_t inputs, std::int64_t outputs)
      : first(register_module("0", torch::nn::Linear(inputs, 16))),
        last(register_module("2", torch::nn::Linear(16, outputs))) {
    track("noise", &Coder::noise);
  }

  at::Tensor forward(const at::Tensor& x) { return last(first(x + noise * at::randn_like(x)).relu()); }

  void on_move(const ferry::Move& move) override {
    std::cout << "on_move: a coder is on " << move.device << " as " << move.dtype << ", and its noise is "
              << noise.scalar_type() << '\n';
  }

  torch::nn::Linear first, last;
  at::Tensor noise = torch::full({1}, 0.01);
};

/// An ordinary module, which knows nothing of tensorferry.
struct Autoencoder : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return decoder->forward(encoder->forward(x)); }

  std::shared_ptr<Coder> encoder = register_module("encoder", std::make_shared<Coder>(64, 4));
  std::shared_ptr<Coder> decoder = register_module("decoder", std::make_shared<Coder>(4, 64));
  at::Tensor best_image = register_buffer("best_image", torch::zeros({3, 32, 32}));
  at::Tensor worst_image = register_buffer("worst_image", torch::zeros({3, 32, 32}));
};

void fine_tune(const char* input, const char* output) {
  constexpr int kSteps = 100;
  torch::manual_seed(0);
  Autoencoder model;
  model.to(torch::kFloat64);  // The parent's own to(). A device works in the same way.

  torch::optim::Adam optimizer(model.parameters());
  const std::int64_t begun = ferry::resume(model, optimizer, input)["global_step"].integer();
  std::cout << "resumed at step " << begun << " on " << model.encoder->device() << '\n';

  const at::Tensor batch = torch::rand({8, 64}, model.best_image.options());
  for (int step = 1; step <= kSteps; ++step) {
    optimizer.zero_grad();
    const at::Tensor loss = ferry::explain(model, [&] { return at::mse_loss(model.forward(batch), batch); });
    loss.backward();
    optimizer.step();
    if (step % 25 == 0) std::cout << "step " << begun + step << ": loss " << loss.item<double>() << '\n';
  }

  ferry::save(model, output,
              {.optimizer = &optimizer, .values = {{"global_step", begun + kSteps}}, .exclude = {"*_image"}});
  std::cout << "wrote " << output << " with";
  for (const std::string& key : ferry::load(output, {.root = "state_dict"}).keys()) std::cout << ' ' << key;
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: fine_tune IN.ckpt OUT.ckpt\n";
    return 2;
  }
  fine_tune(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
