// Prices each operator that launches kernels, once a process has asked for that.
//
// The model of prices is in Python. It is asked once for each signature: an operator with its tensors' types and
// layouts, and its settings. Later calls only look the price up, so the host runs at its real speed.
#include <atomic>
#include <mutex>
#include <sstream>
#include <unordered_map>

#include "operators.h"

namespace sim {
namespace {

struct Price {
  double device_s = 0;
  double host_s = 0;
  // The model's own number for the signature.
  int64_t number = 0;
};

// It gets a call's description, as JSON, and fills in the price.
using Pricer = void (*)(const char* description, Price* price);
std::atomic<Pricer> pricer = nullptr;

struct PriceList {
  std::mutex mutex;
  std::unordered_map<size_t, Price> by_signature;
  std::unordered_map<int64_t, int64_t> calls;  // By number.
};
PriceList& price_list = *new PriceList;

// Set while an operator runs that is priced with all those that it calls.
thread_local bool inside_whole = false;

// Scalars, such as a learning rate, change from step to step and cost nothing.
bool is_scalar(const c10::Argument& declared) {
  c10::TypePtr type = declared.type();
  if (!type->containedTypes().empty()) type = type->containedType(0);
  return type->kind() == c10::TypeKind::NumberType;
}

bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cuda() && tensor.layout() == at::kStrided && !tensor.is_nested();
}

void mix(size_t& signature, size_t part) { signature = (signature ^ part) * 0x9E3779B97F4A7C15 + (signature >> 29); }

// This and `describe` must look at the same things.
void sign(size_t& signature, const c10::IValue& value) {
  if (value.isTensor() && is_on_device(value.toTensor())) {
    const at::Tensor& tensor = value.toTensor();
    mix(signature, static_cast<size_t>(tensor.scalar_type()));
    for (int64_t size : tensor.sizes()) mix(signature, size);
    for (int64_t stride : tensor.strides()) mix(signature, stride);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) sign(signature, item);
  } else if (value.isInt()) {
    mix(signature, value.toInt());
  } else if (value.isBool()) {
    mix(signature, value.toBool());
  }
  mix(signature, 1);
}

void describe(std::ostream& json, const c10::IValue& value);

void describe_all(std::ostream& json, c10::ArrayRef<c10::IValue> values) {
  json << '[';
  for (size_t position = 0; position < values.size(); position++) {
    if (position) json << ',';
    describe(json, values[position]);
  }
  json << ']';
}

void describe(std::ostream& json, const c10::IValue& value) {
  if (value.isTensor() && is_on_device(value.toTensor())) {
    const at::Tensor& tensor = value.toTensor();
    json << "{\"dtype\":\"" << tensor.scalar_type() << "\",\"item_bytes\":" << tensor.element_size();
    json << ",\"shape\":" << tensor.sizes() << ",\"strides\":" << tensor.strides() << '}';
  } else if (value.isList()) {
    describe_all(json, value.toListRef());
  } else if (value.isInt()) {
    json << value.toInt();
  } else if (value.isBool()) {
    json << (value.toBool() ? "true" : "false");
  } else {
    json << "null";
  }
}

// Returns the JSON that `Call.parse` in simulation/prices/calls.py reads.
std::string description_of(const c10::OperatorHandle& op, const Values& arguments, const Values& results, int launches) {
  const c10::FunctionSchema& schema = op.schema();
  std::ostringstream json;
  json.imbue(std::locale::classic());
  json << "{\"name\":\"" << schema.name() << "\",\"launches\":" << launches << ",\"arguments\":[";
  for (size_t position = 0; position < arguments.size(); position++) {
    const c10::Argument& declared = schema.arguments()[position];
    const char* role = declared.is_out() ? "out" : is_written(declared) ? "changed" : "read";
    json << (position ? "," : "") << "[\"" << declared.name() << "\",\"" << role << "\",";
    describe(json, is_scalar(declared) ? c10::IValue() : arguments[position]);
    json << ']';
  }
  Values new_results;
  for (size_t position = 0; position < results.size(); position++) {
    if (!is_written(schema.returns()[position])) new_results.push_back(results[position]);
  }
  json << "],\"results\":";
  describe_all(json, new_results);
  json << ",\"pointwise\":" << (op.hasTag(at::Tag::pointwise) ? "true" : "false") << '}';
  return json.str();
}

Price price_of(const c10::OperatorHandle& op, const Values& arguments, const Values& results, int launches) {
  OwnTime own_time;
  size_t signature = reinterpret_cast<size_t>(&op.schema());
  for (size_t position = 0; position < arguments.size(); position++) {
    if (!is_scalar(op.schema().arguments()[position])) sign(signature, arguments[position]);
  }
  std::unique_lock lock(price_list.mutex);
  auto entry = price_list.by_signature.find(signature);
  if (entry == price_list.by_signature.end()) {
    lock.unlock();  // Python's lock must never be waited for while ours is held.
    Price price;
    pricer.load()(description_of(op, arguments, results, launches).c_str(), &price);
    lock.lock();
    entry = price_list.by_signature.emplace(signature, price).first;
  }
  price_list.calls[entry->second.number]++;
  return entry->second;
}

// While this lives, the thread's launches are counted and not queued.
class Holding {
 public:
  explicit Holding(bool whole) : outer_(simulated_gpu_hold_launches(&launches)) { inside_whole = whole; }
  ~Holding() {
    simulated_gpu_hold_launches(outer_);
    inside_whole = false;
  }
  HeldLaunches launches;

 private:
  HeldLaunches* outer_;
};

}  // namespace

bool prices_are_on() { return pricer != nullptr; }

Operator priced(const c10::OperatorHandle& op, Operator on_device, bool whole) {
  return [op, on_device, whole](const Values& arguments) {
    if (!prices_are_on() || inside_whole) return on_device(arguments);
    Holding holding(whole);
    Values results = on_device(arguments);
    if (holding.launches.count) {
      Price price = price_of(op, arguments, results, holding.launches.count);
      simulated_gpu_queue(holding.launches.stream, price.device_s, price.host_s);
    }
    return results;
  };
}

extern "C" {

void simulated_gpu_price_operators(Pricer model) { pricer = model; }

// Gives how often each of the first signatures has been called so far.
void simulated_gpu_count_calls(int64_t* calls, int64_t signatures) {
  std::lock_guard lock(price_list.mutex);
  for (int64_t number = 0; number < signatures; number++) calls[number] = price_list.calls[number];
}
}

}  // namespace sim
