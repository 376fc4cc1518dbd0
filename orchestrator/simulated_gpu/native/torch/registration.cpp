// Puts our kernel in front of each of torch's CUDA kernels. This library is loaded when CUDA starts.
#include <torch/library.h>

#include <set>

#include "operators.h"

namespace sim {
namespace {

constexpr auto kCuda = c10::DispatchKey::CUDA;

// These compute no element.
const std::set<std::string> kLeftAlone = {
    "aten::empty",     "aten::empty_strided",       "aten::resize_",           "aten::set_",
    "aten::is_set_to", "aten::_local_scalar_dense", "aten::_fused_sdp_choice", "aten::_efficientzerotensor",
    "aten::record_stream",
};

// Their CUDA kernels read the size of their result from the device, where nothing has computed it.
const std::set<std::string> kSizedByValues = {
    "aten::nonzero",    "aten::_unique",           "aten::_unique2", "aten::unique_consecutive",
    "aten::unique_dim", "aten::unique_dim_consecutive",
};

class Kernel : public c10::OperatorKernel {
 public:
  explicit Kernel(Operator run) : run_(std::move(run)) {}

  // Torch passes the arguments on top of a stack, and wants the results in their place.
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    Values arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    for (c10::IValue& result : run_(arguments)) stack->push_back(std::move(result));
  }

 private:
  Operator run_;
};

class IgnoreWarnings : public c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

bool is_view(const c10::FunctionSchema& schema) {
  for (const c10::Argument& result : schema.returns()) {
    if (result.alias_info() && !result.alias_info()->isWrite()) return true;
  }
  return false;
}

bool needs_values(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") return true;  // It has one kernel for all devices, which launches CUDA's directly.
  return op.hasKernelForDispatchKey(kCuda) && !kLeftAlone.count(name) && !is_view(op.schema());
}

Operator torchs_cuda_kernel(const c10::OperatorHandle& op) {
  auto kernel = std::make_shared<c10::SafeKernelFunction>(op.getComputedKernelForDispatchKey(kCuda));
  return [op, kernel](Values stack) {
    kernel->callBoxed(op, c10::DispatchKeySet(kCuda), &stack);
    return stack;
  };
}

Operator with_values(const c10::OperatorHandle& op, Operator on_device) {
  return [op, on_device](const Values& arguments) { return run_with_values(op, on_device, arguments); };
}

// Returns our kernel for an operator, or none if torch's is to stay.
Operator kernel_for(const c10::OperatorHandle& op, const std::map<std::string, Operator>& cudnn) {
  auto replacement = cudnn.find(c10::toString(op.operator_name()));
  if (replacement != cudnn.end()) {
    // Without a CPU kernel of its own, batch norm gets its values from the operator that it calls.
    bool delegates = replacement->first.find("batch_norm") != std::string::npos;
    return delegates ? replacement->second : with_values(op, replacement->second);
  }
  if (!needs_values(op)) return nullptr;
  if (kSizedByValues.count(op.schema().name())) {
    return [op](const Values& arguments) { return run_on_cpu_alone(op, arguments); };
  }
  return with_values(op, torchs_cuda_kernel(op));
}

bool register_kernels() {
  IgnoreWarnings ignore;  // Torch warns of each kernel that is overridden.
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  // Destroying a library would take its kernels back.
  auto library = new torch::Library(torch::Library::IMPL, "aten", kCuda, __FILE__, __LINE__);
  std::map<std::string, Operator> cudnn = cudnn_operators();

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    Operator kernel = kernel_for(*op, cudnn);
    if (!kernel) continue;
    auto function = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(kernel));
    library->impl(c10::toString(name).c_str(), std::move(function));
  }
  return true;
}

[[maybe_unused]] const bool registered = register_kernels();

}  // namespace
}  // namespace sim
