#include "optimizers.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <unordered_set>

#include "base/fail.h"
#include "value_items.h"

namespace ferry::detail {
namespace {

namespace optim = torch::optim;

// Each optimizer lists its fields once, under Python's names. The last argument for a field of the state
// says whether that field is in use.

struct Sgd {
  using Options = optim::SGDOptions;
  using State = optim::SGDParamState;
  static constexpr std::string_view kName = "SGD";
  static void settings(Options& o, const auto& visit) {
    visit("lr", o.lr());
    visit("momentum", o.momentum());
    visit("dampening", o.dampening());
    visit("weight_decay", o.weight_decay());
    visit("nesterov", o.nesterov());
  }
  static void state(State& s, const Options& /*o*/, const auto& visit) {
    visit("momentum_buffer", s.momentum_buffer(), true);
  }
};

template <typename OptionsType, typename StateType>
struct AnyAdam {
  using Options = OptionsType;
  using State = StateType;
  static constexpr std::string_view kName = std::same_as<Options, optim::AdamOptions> ? "Adam" : "AdamW";
  static void settings(Options& o, const auto& visit) {
    visit("lr", o.lr());
    visit("betas", o.betas());
    visit("eps", o.eps());
    visit("weight_decay", o.weight_decay());
    visit("amsgrad", o.amsgrad());
  }
  static void state(State& s, const Options& o, const auto& visit) {
    visit("step", s.step(), true);
    visit("exp_avg", s.exp_avg(), true);
    visit("exp_avg_sq", s.exp_avg_sq(), true);
    visit("max_exp_avg_sq", s.max_exp_avg_sq(), o.amsgrad());
  }
};

struct RmsProp {
  using Options = optim::RMSpropOptions;
  using State = optim::RMSpropParamState;
  static constexpr std::string_view kName = "RMSprop";
  static void settings(Options& o, const auto& visit) {
    visit("lr", o.lr());
    visit("momentum", o.momentum());
    visit("alpha", o.alpha());
    visit("eps", o.eps());
    visit("centered", o.centered());
    visit("weight_decay", o.weight_decay());
  }
  static void state(State& s, const Options& o, const auto& visit) {
    visit("step", s.step(), true);
    visit("square_avg", s.square_avg(), true);
    visit("momentum_buffer", s.momentum_buffer(), o.momentum() > 0);
    visit("grad_avg", s.grad_avg(), o.centered());
  }
};

auto with_kind(const optim::Optimizer& optimizer, const auto& work) {
  const optim::OptimizerOptions* options = &optimizer.defaults();
  if (dynamic_cast<const optim::SGDOptions*>(options) != nullptr) return work(Sgd());
  if (dynamic_cast<const optim::AdamOptions*>(options) != nullptr)
    return work(AnyAdam<optim::AdamOptions, optim::AdamParamState>());
  if (dynamic_cast<const optim::AdamWOptions*>(options) != nullptr)
    return work(AnyAdam<optim::AdamWOptions, optim::AdamWParamState>());
  if (dynamic_cast<const optim::RMSpropOptions*>(options) != nullptr) return work(RmsProp());
  fail(ErrorKind::unsupported, "this optimizer's state is unknown to tensorferry.",
       "It knows SGD, Adam, AdamW and RMSprop.");
}

/// LibTorch lists a tied parameter under each of its names, but Python lists it once.
std::vector<at::Tensor> distinct_parameters(const optim::OptimizerParamGroup& group) {
  std::unordered_set<const void*> seen;
  std::vector<at::Tensor> parameters = group.params();
  std::erase_if(parameters, [&](const at::Tensor& parameter) {
    return !seen.insert(parameter.unsafeGetTensorImpl()).second;
  });
  return parameters;
}

/// Calls `visit(number, parameter, name, field)` for the fields of the state that are in use.
template <typename Kind>
void for_each_field(const optim::Optimizer& optimizer, const auto& visit) {
  std::int64_t number = 0;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : distinct_parameters(group)) {
      if (const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
          found != optimizer.state().end()) {
        Kind::state(static_cast<typename Kind::State&>(*found->second),
                    static_cast<const typename Kind::Options&>(group.options()),
                    [&](const char* name, auto& field, bool used) {
                      if (used) visit(number, parameter, name, field);
                    });
      }
      ++number;
    }
  }
}

c10::IValue saved_field(const at::Tensor& tensor) { return tensor; }
c10::IValue saved_field(std::int64_t step) {
  return at::scalar_tensor(step, step < (1 << 24) ? at::kFloat : at::kDouble);
}

void restore_field(double& field, const Value& saved) { field = saved.real(); }
void restore_field(bool& field, const Value& saved) { field = saved.boolean(); }
void restore_field(std::int64_t& field, const Value& saved) { field = saved.integer(); }
void restore_field(at::Tensor& field, const Value& saved) { field = saved.tensor().detach(); }
void restore_field(std::tuple<double, double>& field, const Value& saved) {
  field = {saved["0"].real(), saved["1"].real()};
}

template <typename Kind>
Value state_dict_of(const optim::Optimizer& optimizer) {
  c10::impl::GenericDict state = new_dict();
  for_each_field<Kind>(
      optimizer, [&](std::int64_t number, const at::Tensor& /*parameter*/, const char* name, auto& field) {
        state.insert(number, new_dict()).first->value().toGenericDict().insert(name, saved_field(field));
      });
  std::vector<Value> groups;
  std::int64_t number = 0;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    Value& saved = groups.emplace_back(Value::dict());
    auto options = static_cast<const typename Kind::Options&>(group.options());
    Kind::settings(options, [&](const char* name, const auto& setting) { saved.set(name, setting); });
    if (Kind::kName.starts_with("Adam")) saved.set("decoupled_weight_decay", Kind::kName == "AdamW");
    std::vector<Value> numbers(distinct_parameters(group).size());
    for (Value& item : numbers) item = number++;
    saved.set("params", Value::list(numbers));
  }
  return Value::dict({{"state", state}, {"param_groups", Value::list(groups)}});
}

template <typename Kind>
class Restorer {
 public:
  Restorer(optim::Optimizer& optimizer, const Value& saved, std::string file)
      : optimizer_(&optimizer), file_(std::move(file)) {
    if (!saved.contains("state") || !saved.contains("param_groups"))
      fail_mismatch("it is not an optimizer's state dict");
    const std::size_t count = saved["param_groups"].keys().size();
    if (count != optimizer.param_groups().size())
      fail_mismatch(c10::str("it has ", count, " parameter groups, not ", optimizer.param_groups().size()));
    c10::impl::GenericDict states =
        saved["state"].ivalue().isGenericDict() ? saved["state"].ivalue().toGenericDict() : new_dict();
    for (std::size_t i = 0; i < count; ++i)
      read_group(optimizer.param_groups()[i], saved["param_groups"][std::to_string(i)], states);
  }

  void operator()() const {
    optimizer_->state().clear();
    for (std::size_t i = 0; i < options_.size(); ++i)
      optimizer_->param_groups()[i].set_options(std::make_unique<typename Kind::Options>(options_[i]));
    for (const auto& [parameter, state] : states_)
      optimizer_->state()[parameter.unsafeGetTensorImpl()] = std::make_unique<typename Kind::State>(state);
    for_each_state_tensor(*optimizer_,
                          [](const std::string& /*path*/, at::Tensor& tensor, const at::Tensor& parameter) {
                            tensor = tensor.to(parameter.device(), parameter.scalar_type(), false, true);
                          });
  }

 private:
  [[noreturn]] void fail_mismatch(const std::string& why) const {
    fail(ErrorKind::mismatch,
         c10::str("the optimizer state in ", file_, " does not fit this ", Kind::kName, ": ", why, "."),
         "Nothing is changed. Make the optimizer as it was made then, or start it afresh with load_into.");
  }

  void read_group(const optim::OptimizerParamGroup& group, const Value& saved,
                  const c10::impl::GenericDict& states) {
    auto& options = options_.emplace_back(static_cast<const typename Kind::Options&>(group.options()));
    Kind::settings(options, [&](const char* name, auto& setting) {
      if (!saved.contains(name))
        fail_mismatch(c10::str("it has no setting ", name, ", so it is another optimizer's"));
      restore_field(setting, saved[name]);
    });
    if (saved.contains("maximize") && saved["maximize"].boolean())
      fail_mismatch("it maximizes, which LibTorch cannot");
    if (saved.contains("decoupled_weight_decay") && options.weight_decay() != 0 &&
        saved["decoupled_weight_decay"].boolean() != (Kind::kName == "AdamW")) {
      fail_mismatch("Adam and AdamW decay weights differently");
    }
    const std::vector<at::Tensor> parameters = distinct_parameters(group);
    const std::vector<ValueItem> numbers = items_of(saved["params"].ivalue());
    if (numbers.size() != parameters.size())
      fail_mismatch(c10::str("a group has ", numbers.size(), " parameters, not ", parameters.size()));
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      if (const auto found = states.find(numbers[i].value); found != states.end())
        read_state(parameters[i], found->value(), options, numbers[i].value);
    }
  }

  void read_state(const at::Tensor& parameter, const Value& saved, const typename Kind::Options& options,
                  const c10::IValue& number) {
    // Python's SGD has an entry without a buffer until momentum is first used.
    if (saved.keys().empty() || (Kind::kName == "SGD" && saved["momentum_buffer"].ivalue().isNone())) return;
    auto& state = states_.emplace_back(parameter, typename Kind::State()).second;
    Kind::state(state, options, [&]<typename Field>(const char* name, Field& field, bool used) {
      if (!used) return;
      if (!saved.contains(name)) fail_mismatch(c10::str("state/", number, " has no ", name));
      restore_field(field, saved[name]);
      if constexpr (std::same_as<Field, at::Tensor>) {
        if (field.sizes() != parameter.sizes())
          fail_mismatch(c10::str("state/", number, "/", name, " is ", field.sizes(),
                                 ", but its parameter is ", parameter.sizes()));
      }
    });
  }

  optim::Optimizer* optimizer_;
  std::string file_;
  std::vector<typename Kind::Options> options_;
  std::vector<std::pair<at::Tensor, typename Kind::State>> states_;
};

}  // namespace

Value optimizer_state_dict(const optim::Optimizer& optimizer) {
  return with_kind(optimizer, [&]<typename Kind>(Kind) { return state_dict_of<Kind>(optimizer); });
}

std::function<void()> prepare_optimizer(optim::Optimizer& optimizer, const Value& saved,
                                        const std::string& file) {
  return with_kind(optimizer, [&]<typename Kind>(Kind) {
    return std::function<void()>(Restorer<Kind>(optimizer, saved, file));
  });
}

void for_each_state_tensor(
    const optim::Optimizer& optimizer,
    const std::function<void(const std::string&, at::Tensor&, const at::Tensor&)>& visit) {
  with_kind(optimizer, [&]<typename Kind>(Kind) {
    for_each_field<Kind>(optimizer, [&]<typename Field>(std::int64_t number, const at::Tensor& parameter,
                                                        const char* name, Field& field) {
      if constexpr (std::same_as<Field, at::Tensor>) {
        if (field.defined()) visit(c10::str("state/", number, "/", name), field, parameter);
      }
    });
  });
}

}  // namespace ferry::detail
