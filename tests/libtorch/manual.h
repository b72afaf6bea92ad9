// The C++ of the README and the manual, which tests/support/manual.py has copied out.
#pragma once

#include <tensorferry/builder.h>

#include "support.h"

namespace ferry::test::manual {

#include "manual/types.inc"

struct Coder : torch::nn::Module {
  Coder(std::int64_t inputs, std::int64_t outputs)
      : first(register_module("0", torch::nn::Linear(inputs, 16))),
        last(register_module("2", torch::nn::Linear(16, outputs))) {}

  torch::nn::Linear first, last;
};

/// This is the model of examples/model.ckpt.
struct Autoencoder : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return encoder->first(x.to(best_image.options())); }

  std::shared_ptr<Coder> encoder = register_module("encoder", std::make_shared<Coder>(64, 4));
  std::shared_ptr<Coder> decoder = register_module("decoder", std::make_shared<Coder>(4, 64));
  at::Tensor best_image = register_buffer("best_image", torch::zeros({3, 32, 32}));
  at::Tensor worst_image = register_buffer("worst_image", torch::zeros({3, 32, 32}));
};

TEST(Manual, TheExamplesRun) {
  const std::filesystem::path before = std::filesystem::current_path();
  std::filesystem::current_path(made(""));
  std::filesystem::copy(lightning(), "model.ckpt", std::filesystem::copy_options::overwrite_existing);
  const auto model = std::make_shared<Autoencoder>();
  const auto encoder = std::make_shared<Coder>(64, 4);
  torch::optim::Adam optimizer(model->parameters());
  const at::Tensor batch = torch::ones({64});
  std::int64_t step = 7;

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-variable"
#include "manual/steps.inc"
#pragma GCC diagnostic pop

  EXPECT_EQ(load("run.ckpt", {.map = "cpu"})["step"].integer(), step);
  EXPECT_FALSE(load("deploy.ckpt", {.map = "cpu"}).contains("optimizer_states"));
  EXPECT_TRUE(model->best_image.device().is_privateuseone());
  std::filesystem::current_path(before);
  sim::enable({.devices = 4});  // Without the example's limit on memory.
}

TEST(Manual, TheTypesWork) {
  Parent<Tokenizer> saved;
  Parent<Tokenizer> loaded;
  saved.child->seen = 5;
  save(saved, made("tokenizer.ckpt"));
  load_into(loaded, made("tokenizer.ckpt"));
  EXPECT_EQ(loaded.child->seen, 5);

  Parent<Decoder> parent;
  parent.child->prior.loc = torch::ones({1});
  parent.to(sim_device(1));
  EXPECT_EQ(parent.child->prior.loc.device(), sim_device(1));
}

}  // namespace ferry::test::manual
