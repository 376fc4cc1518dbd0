// Lets a script build a model on the host that is larger than the host's memory.
//
// A large weight loses its values on the simulated GPU anyway. So it is made hollow: its pages go back to the
// system, and until training begins the operators that would initialise, load or convert it do nothing.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "operators.h"

namespace sim {
namespace {

// Each changes its first argument, and returns it.
constexpr std::pair<const char*, const char*> kInitialisers[] = {
    {"aten::uniform_", ""}, {"aten::normal_", ""},    {"aten::fill_", "Scalar"}, {"aten::zero_", ""},
    {"aten::erfinv_", ""},  {"aten::mul_", "Tensor"}, {"aten::div_", "Tensor"},  {"aten::add_", "Tensor"},
    {"aten::clamp_", ""},   {"aten::copy_", ""},
};

// Once there, the kernels stay: torch's Python dispatcher remembers which exist, and would crash without them.
torch::Library* hollow_kernels = nullptr;
std::atomic<bool> is_hollowing = false;

Operator skipping_hollow(const c10::OperatorHandle& op) {
  bool copies = op.schema().name() == "aten::copy_";
  return [copies, kernel = present_kernel(op, c10::DispatchKey::CPU)](const Values& arguments) {
    if (!is_hollowing) return kernel(arguments);
    const at::Tensor& target = arguments[0].toTensor();
    bool fills_storage = target.has_storage() && target.nbytes() >= target.storage().nbytes();
    if (copies && fills_storage && is_unknown(arguments[1].toTensor())) mark_unknown(target);
    return is_unknown(target) ? Values{target} : kernel(arguments);
  };
}

void release_pages(const c10::Storage& storage) {
  uintptr_t page = sysconf(_SC_PAGESIZE);
  uintptr_t address = reinterpret_cast<uintptr_t>(storage.data());
  uintptr_t first = (address + page - 1) / page * page;
  uintptr_t end = (address + storage.nbytes()) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

}  // namespace

extern "C" {

void simulated_gpu_make_hollow(c10::TensorImpl* weight) {
  if (!hollow_kernels) {
    hollow_kernels = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
    for (auto [name, overload] : kInitialisers) {
      c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
      override_kernel(*hollow_kernels, op, skipping_hollow(op));
    }
  }
  at::Tensor tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(weight));
  is_hollowing = true;
  mark_unknown(tensor);
  release_pages(tensor.storage());
}

// Has the CPU compute again, since what a step computes there takes real time.
void simulated_gpu_end_hollowing() { is_hollowing = false; }
}

}  // namespace sim
