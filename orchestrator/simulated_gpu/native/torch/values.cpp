// Real values for small tensors.
//
// An operator first runs its CUDA kernel, which checks the arguments, allocates the results and takes its
// time, but computes nothing. If all its tensors are small, its CPU kernel then runs on the same memory, since
// device memory is the host's. Otherwise its small results are zero, and its large ones are left as they were.
#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDAStream.h>

#include "operators.h"

namespace sim {
namespace {

// Arithmetic costs the host time that a GPU would not, so floats are computed only up to this many. Integers
// and booleans are indices, masks and pickled objects, which steer more, and are real up to kMaxRealBytes.
constexpr int64_t kMaxRealFloats = 1 << 14;

}  // namespace

bool is_small(const at::Tensor& tensor) {
  bool is_plain = tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
                  !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
  if (!is_plain) return false;
  if (tensor.is_floating_point() || tensor.is_complex()) return tensor.numel() <= kMaxRealFloats;
  return tensor.numel() * tensor.element_size() <= static_cast<int64_t>(kMaxRealBytes);
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensor()) return {value.toTensor()};
  std::vector<at::Tensor> tensors;
  if (!value.isList()) return tensors;
  for (const c10::IValue& item : value.toListRef()) {
    if (item.isTensor()) tensors.push_back(item.toTensor());
  }
  return tensors;
}

bool all_small(const Values& values) {
  for (const c10::IValue& value : values) {
    for (const at::Tensor& tensor : tensors_in(value)) {
      if (tensor.defined() && !is_small(tensor)) return false;
    }
  }
  return true;
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

namespace {

// While this lives, our own work on the CPU is hidden from autograd, autocast, dispatch modes and the profiler.
class Unobserved {
  c10::impl::ExcludeDispatchKeyGuard keys_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard profiler_;
};

// While this lives, the CPU draws numbers that follow from the state of the GPU's generator, and its own is kept.
class SeededAsDevice {
 public:
  explicit SeededAsDevice(const Values& arguments) {
    at::Generator device = at::globalContext().defaultGenerator(at::kCUDA);
    for (const c10::IValue& argument : arguments) {
      if (argument.isGenerator() && argument.toGenerator().device().is_cuda()) device = argument.toGenerator();
    }
    cpu_.set_current_seed(c10::get_hash(device.current_seed(), device.get_offset()));
  }
  ~SeededAsDevice() { cpu_.set_state(state_); }

 private:
  at::Generator cpu_ = at::globalContext().defaultGenerator(at::kCPU);
  at::Tensor state_ = cpu_.get_state();
};

// Returns a CPU tensor over the same memory.
at::Tensor host_view(const at::Tensor& tensor) {
  auto options = at::TensorOptions().dtype(tensor.dtype());
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

bool is_half(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

// A tensor that will be written is copied, since the CUDA kernel runs first and may overwrite it. Halves are
// widened, since the CPU is slow with them or lacks the kernel; they are rounded when the result is stored.
at::Tensor tensor_for_cpu(const at::Tensor& tensor, bool written) {
  if (!tensor.defined()) return tensor;
  at::Tensor on_cpu = tensor.is_cuda() ? host_view(tensor) : tensor;
  if (is_half(on_cpu.scalar_type())) return on_cpu.to(at::kFloat);
  return written ? on_cpu.clone() : on_cpu;
}

c10::IValue value_for_cpu(const c10::IValue& value, bool written) {
  if (value.isTensor()) return tensor_for_cpu(value.toTensor(), written);
  if (value.isDevice()) return c10::Device(at::kCPU);
  if (value.isGenerator()) return {};
  if (!value.isList()) return value;
  c10::impl::GenericList items(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) items.push_back(value_for_cpu(item, written));
  return items;
}

Values arguments_for_cpu(const c10::FunctionSchema& schema, const Values& arguments) {
  Unobserved unobserved;
  Values converted;
  for (size_t position = 0; position < arguments.size(); position++) {
    const c10::Argument& declared = schema.arguments()[position];
    c10::IValue value = value_for_cpu(arguments[position], is_written(declared));
    // Softmax is told by these that its input is a half, which it no longer is.
    if (declared.name() == "half_to_float") value = false;
    if (declared.name() == "input_dtype" && is_half(value.toScalarType())) value = at::kFloat;
    converted.push_back(std::move(value));
  }
  return converted;
}

bool has_cpu_kernel(const c10::OperatorHandle& op) {
  return op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) || is_fused_attention(op.schema());
}

Values call_cpu_kernel(const c10::OperatorHandle& op, Values stack) {
  if (!op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) return attention_on_cpu(op.schema(), stack);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

// Copies computed tensors into those that the program holds. The two kernels' by-products may differ in shape.
void store(const c10::IValue& computed, const c10::IValue& held) {
  std::vector<at::Tensor> sources = tensors_in(computed);
  std::vector<at::Tensor> targets = tensors_in(held);
  for (size_t position = 0; position < std::min(sources.size(), targets.size()); position++) {
    const at::Tensor& source = sources[position];
    const at::Tensor& target = targets[position];
    if (source.defined() && target.defined() && source.sizes() == target.sizes()) host_view(target).copy_(source);
  }
}

// Returns false if the CPU could not compute it.
bool compute(const c10::OperatorHandle& op, const Values& cpu_arguments, const Values& arguments, Values& results) {
  std::optional<SeededAsDevice> seeded;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) seeded.emplace(arguments);
  Values cpu_results;
  try {
    cpu_results = call_cpu_kernel(op, cpu_arguments);
  } catch (const std::exception&) {
    // The CUDA kernel took these arguments. So the CPU lacks a type, or objects to a value that was never computed.
    return false;
  }
  const c10::FunctionSchema& schema = op.schema();
  for (size_t position = 0; position < arguments.size(); position++) {
    if (is_written(schema.arguments()[position])) store(cpu_arguments[position], arguments[position]);
  }
  for (size_t position = 0; position < cpu_results.size(); position++) {
    if (results[position].isBool()) results[position] = cpu_results[position];  // As that of torch.equal.
    if (!is_written(schema.returns()[position])) store(cpu_results[position], results[position]);
  }
  return true;
}

// A new tensor holds what the allocator's last one left. Zero is a finite loss, a valid index and a lowered flag.
void clear_small_results(const c10::FunctionSchema& schema, const Values& results) {
  for (size_t position = 0; position < results.size(); position++) {
    if (is_written(schema.returns()[position])) continue;
    for (const at::Tensor& tensor : tensors_in(results[position])) {
      bool is_new = tensor.defined() && tensor.is_cuda() && tensor.has_storage() && tensor.storage().unique();
      if (is_new && is_small(tensor)) host_view(tensor).zero_();
    }
  }
}

}  // namespace

void fill_unobserved(const at::Tensor& tensor, bool value) {
  Unobserved unobserved;
  if (tensor.numel()) host_view(tensor).fill_(value);
}

Values run_with_values(const c10::OperatorHandle& op, const Operator& on_device, const Values& arguments) {
  bool runs_now = !simulated_gpu_is_capturing();
  bool computable = runs_now && has_cpu_kernel(op) && all_small(arguments);
  Values cpu_arguments;
  {
    OwnTime own_time;
    notice_reading(op, arguments);
    if (computable) cpu_arguments = arguments_for_cpu(op.schema(), arguments);
  }

  Values results = on_device(arguments);

  OwnTime own_time;
  Unobserved unobserved;
  if (runs_now) clear_small_results(op.schema(), results);
  bool computed = computable && all_small(results) && compute(op, cpu_arguments, arguments, results);
  follow(op, arguments, results, computed);
  cpu_arguments.clear();
  return results;
}

Values run_on_cpu_alone(const c10::OperatorHandle& op, const Values& arguments) {
  notice_reading(op, arguments);
  const at::Tensor& input = arguments[0].toTensor();
  c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(input.device().index());
  simulated_gpu_launch(op.schema().name().c_str(), stream);
  stream.synchronize();  // As the CUDA kernel does, to learn the size of its result.

  Unobserved unobserved;
  Values results;
  {
    OwnTime own_time;
    results = call_cpu_kernel(op, arguments_for_cpu(op.schema(), arguments));
  }
  for (c10::IValue& result : results) {
    const at::Tensor& tensor = result.toTensor();
    bool was_widened = tensor.is_floating_point();
    result = tensor.to(input.device(), was_widened ? input.scalar_type() : tensor.scalar_type());
  }
  if (op.schema().arguments().back().is_out()) {
    const at::Tensor& computed = results[0].toTensor();
    results[0] = arguments.back().toTensor().resize_(computed.sizes()).copy_(computed);
  }
  follow(op, arguments, results, /*computed=*/true);
  return results;
}

}  // namespace sim
