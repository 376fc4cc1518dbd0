// Puts our kernel in front of each of torch's CUDA kernels. This library is loaded when CUDA starts.
#include <set>

#include "operators.h"

namespace sim {
namespace {

constexpr auto kCuda = c10::DispatchKey::CUDA;

// These compute no element.
const std::set<std::string> kLeftAlone = {
    "aten::empty",     "aten::empty_strided",       "aten::resize_",           "aten::set_",
    "aten::is_set_to", "aten::record_stream",       "aten::_fused_sdp_choice", "aten::_efficientzerotensor",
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

Operator with_values(const c10::OperatorHandle& op, Operator on_device) {
  Operator kernel = priced(op, on_device);
  return [op, kernel](const Values& arguments) { return run_with_values(op, kernel, arguments); };
}

// Returns the kernel of `item()`, by which the host reads one element.
Operator reading(const c10::OperatorHandle& op) {
  return [op, kernel = present_kernel(op, kCuda)](const Values& arguments) {
    {
      OwnTime own_time;
      notice_reading(op, arguments);
    }
    return kernel(arguments);
  };
}

// Returns our kernel for an operator, or none if torch's is to stay.
Operator kernel_for(const c10::OperatorHandle& op, const std::map<std::string, Operator>& cudnn) {
  auto replacement = cudnn.find(c10::toString(op.operator_name()));
  if (replacement != cudnn.end()) {
    // Without a CPU kernel of its own, batch norm gets its values from the operator that it calls.
    bool delegates = replacement->first.find("batch_norm") != std::string::npos;
    return delegates ? priced(op, replacement->second, /*whole=*/true) : with_values(op, replacement->second);
  }
  if (!needs_values(op)) return nullptr;
  if (op.schema().name() == "aten::_local_scalar_dense") return reading(op);
  if (kSizedByValues.count(op.schema().name())) {
    return priced(op, [op](const Values& arguments) { return run_on_cpu_alone(op, arguments); });
  }
  return with_values(op, present_kernel(op, kCuda));
}

bool register_kernels() {
  // Destroying a library would take its kernels back.
  auto library = new torch::Library(torch::Library::IMPL, "aten", kCuda, __FILE__, __LINE__);
  std::map<std::string, Operator> cudnn = cudnn_operators();

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    Operator kernel = kernel_for(*op, cudnn);
    if (kernel) override_kernel(*library, *op, kernel);
  }
  return true;
}

[[maybe_unused]] const bool registered = register_kernels();

}  // namespace

Operator present_kernel(const c10::OperatorHandle& op, c10::DispatchKey key) {
  auto kernel = std::make_shared<c10::SafeKernelFunction>(op.getComputedKernelForDispatchKey(key));
  return [op, key, kernel](Values stack) {
    kernel->callBoxed(op, c10::DispatchKeySet(key), &stack);
    return stack;
  };
}

void override_kernel(torch::Library& library, const c10::OperatorHandle& op, Operator kernel) {
  IgnoreWarnings ignore;  // Torch warns of each kernel that is overridden.
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  auto function = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(kernel));
  library.impl(c10::toString(op.operator_name()).c_str(), std::move(function));
}

}  // namespace sim
