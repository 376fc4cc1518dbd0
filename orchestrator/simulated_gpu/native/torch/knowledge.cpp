// Which tensors hold real values, in a process that prices its operators.
//
// A result is unknown if it was not computed, or was computed from something unknown. It then reads as zero, and a
// program that steers by it may take a path that it would not really take. So each such reading is reported.
// One thing is assumed of unknown numbers: that they are finite.
#include <atomic>
#include <cmath>
#include <mutex>
#include <set>
#include <unordered_map>

#include "operators.h"

namespace sim {
namespace {

// A large mask holds no values, but one that tests for NaN or infinity is known to be the same throughout.
enum class Knowledge { kReal, kUnknown, kAllFalse, kAllTrue };

// It is told the kind of what was read: "size", "integer", "boolean" or "float".
using ReadingHandler = void (*)(const char* kind);
std::atomic<ReadingHandler> on_reading = nullptr;

// The work that these do, or the size of their results, depends on the values of their arguments.
const std::set<std::string> kSizing = {
    "aten::nonzero",    "aten::_unique",           "aten::_unique2",    "aten::unique_consecutive",
    "aten::unique_dim", "aten::repeat_interleave", "aten::_grouped_mm", "aten::unique_dim_consecutive",
};
// These do not read the tensor that they write.
const std::set<std::string> kOverwriting = {"aten::copy_", "aten::fill_", "aten::zero_"};
const std::set<std::string> kNeverTrue = {"aten::isnan", "aten::isposinf", "aten::isneginf"};
const std::set<std::string> kConjunctions = {"aten::mul", "aten::bitwise_and", "aten::logical_and", "aten::all"};
const std::set<std::string> kDisjunctions = {"aten::add", "aten::bitwise_or", "aten::logical_or", "aten::any"};
const std::set<std::string> kNegations = {"aten::bitwise_not", "aten::logical_not"};

class Ledger {
 public:
  Knowledge of(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.has_storage()) return Knowledge::kReal;
    std::lock_guard lock(mutex_);
    auto entry = entries_.find(tensor.storage().unsafeGetStorageImpl());
    return entry == entries_.end() ? Knowledge::kReal : entry->second.knowledge;
  }

  void set(const at::Tensor& tensor, Knowledge knowledge) {
    std::lock_guard lock(mutex_);
    c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
    if (knowledge == Knowledge::kReal) {
      entries_.erase(storage);
      return;
    }
    entries_.insert_or_assign(storage, Entry{tensor.storage().getWeakStorageImpl(), knowledge});
    if (entries_.size() < tidy_at_) return;
    std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
    tidy_at_ = 2 * entries_.size() + 1024;
  }

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // It keeps a new storage from getting this address.
    Knowledge knowledge;
  };
  std::mutex mutex_;
  std::unordered_map<c10::StorageImpl*, Entry> entries_;
  size_t tidy_at_ = 1024;
};
Ledger& ledger = *new Ledger;

Knowledge uniformly(bool value) { return value ? Knowledge::kAllTrue : Knowledge::kAllFalse; }

std::vector<at::Tensor> inputs_of(const c10::FunctionSchema& schema, const Values& arguments) {
  std::vector<at::Tensor> inputs;
  for (size_t position = kOverwriting.count(schema.name()); position < arguments.size(); position++) {
    if (schema.arguments()[position].is_out()) continue;
    for (const at::Tensor& tensor : tensors_in(arguments[position])) {
      if (tensor.defined() && tensor.is_cuda()) inputs.push_back(tensor);
    }
  }
  return inputs;
}

// Returns what a test for NaN or infinity gives, or logic on such tests. Of any other operator nothing is known.
Knowledge assuming_finite(const std::string& name, const Values& arguments, const std::vector<at::Tensor>& inputs) {
  if (kNeverTrue.count(name)) return Knowledge::kAllFalse;
  if (name == "aten::eq" || name == "aten::ne") {
    const c10::IValue& other = arguments[1];
    if (other.isTensor() && other.toTensor().is_same(arguments[0].toTensor())) return uniformly(name == "aten::eq");
    if (other.isDouble() && std::isinf(other.toDouble())) return uniformly(name == "aten::ne");
  }
  size_t all_true = 0;
  for (const at::Tensor& input : inputs) {
    Knowledge knowledge = ledger.of(input);
    if (knowledge != Knowledge::kAllTrue && knowledge != Knowledge::kAllFalse) return Knowledge::kUnknown;
    all_true += knowledge == Knowledge::kAllTrue;
  }
  if (kConjunctions.count(name)) return uniformly(all_true == inputs.size());
  if (kDisjunctions.count(name)) return uniformly(all_true > 0);
  if (kNegations.count(name)) return uniformly(all_true == 0);
  return Knowledge::kUnknown;
}

void note(const at::Tensor& result, Knowledge knowledge) {
  if (!result.defined() || !result.is_cuda() || !result.has_storage()) return;
  if (knowledge == Knowledge::kAllTrue || knowledge == Knowledge::kAllFalse) {
    if (result.scalar_type() != at::kBool) {
      knowledge = Knowledge::kUnknown;
    } else if (is_small(result)) {
      fill_unobserved(result, knowledge == Knowledge::kAllTrue);
      knowledge = Knowledge::kReal;
    }
  }
  // Writing a part of a storage tells nothing of the rest.
  if (result.nbytes() >= result.storage().nbytes()) {
    ledger.set(result, knowledge);
  } else if (knowledge != Knowledge::kReal) {
    ledger.set(result, Knowledge::kUnknown);
  }
}

const char* kind_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kBool) return "boolean";
  return at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) ? "integer" : "float";
}

}  // namespace

bool is_unknown(const at::Tensor& tensor) { return ledger.of(tensor) != Knowledge::kReal; }

void mark_unknown(const at::Tensor& tensor) { ledger.set(tensor, Knowledge::kUnknown); }

void follow(const c10::OperatorHandle& op, const Values& arguments, const Values& results, bool computed) {
  const c10::FunctionSchema& schema = op.schema();
  // The loss scaler's flag of infinite gradients stays lowered.
  if (!prices_are_on() || schema.name() == "aten::_amp_foreach_non_finite_check_and_unscale_") return;
  std::vector<at::Tensor> inputs = inputs_of(schema, arguments);
  Knowledge knowledge = Knowledge::kReal;
  if (!computed || std::any_of(inputs.begin(), inputs.end(), is_unknown)) {
    knowledge = assuming_finite(schema.name(), arguments, inputs);
  }
  for (size_t position = 0; position < arguments.size(); position++) {
    if (!is_written(schema.arguments()[position])) continue;
    for (const at::Tensor& tensor : tensors_in(arguments[position])) note(tensor, knowledge);
  }
  for (size_t position = 0; position < results.size(); position++) {
    if (is_written(schema.returns()[position])) continue;
    for (const at::Tensor& tensor : tensors_in(results[position])) note(tensor, knowledge);
  }
}

void notice_reading(const c10::OperatorHandle& op, const Values& arguments) {
  ReadingHandler report = on_reading;
  if (!report) return;
  const std::string& name = op.schema().name();
  if (kSizing.count(name)) {
    std::vector<at::Tensor> inputs = inputs_of(op.schema(), arguments);
    // Of a grouped product, only the offsets matter.
    if (name == "aten::_grouped_mm") inputs = tensors_in(arguments[2]);
    if (std::any_of(inputs.begin(), inputs.end(), is_unknown)) report("size");
    return;
  }
  bool downloads = name == "aten::copy_" && !arguments[0].toTensor().is_cuda();
  if (downloads || name == "aten::_local_scalar_dense") {
    const at::Tensor& source = arguments[downloads ? 1 : 0].toTensor();
    if (is_unknown(source)) report(kind_of(source));
  }
}

extern "C" {

void simulated_gpu_report_readings(ReadingHandler handler) { on_reading = handler; }

// Notes that a kernel from outside torch's operators has written a tensor.
void simulated_gpu_mark_written(c10::TensorImpl* written) {
  OwnTime own_time;
  at::Tensor tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(written));
  if (is_small(tensor) && !simulated_gpu_is_capturing()) fill_unobserved(tensor, false);
  mark_unknown(tensor);
}
}

}  // namespace sim
