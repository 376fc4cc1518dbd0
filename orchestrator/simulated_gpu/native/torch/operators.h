// What the files that run inside torch share.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <simulated_gpu.h>
#include <torch/library.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace sim {

// An operator's arguments or results, in the order of its schema.
using Values = std::vector<c10::IValue>;
using Operator = std::function<Values(const Values& arguments)>;

// attention.cpp: computes the leading results of a fused attention operator, from arguments on the CPU.
bool is_fused_attention(const c10::FunctionSchema& schema);
Values attention_on_cpu(const c10::FunctionSchema& schema, const Values& arguments);

// cudnn.cpp: returns our kernels for the operators that would call cuDNN, by their names.
std::map<std::string, Operator> cudnn_operators();

// values.cpp: tells whether a tensor is small enough to hold real values.
bool is_small(const at::Tensor& tensor);
bool all_small(const Values& values);
bool is_written(const c10::Argument& argument);
// Returns the tensors in a value, which may be one, a list, or neither. Undefined ones keep their places.
std::vector<at::Tensor> tensors_in(const c10::IValue& value);
// Sets every element of a small tensor, unseen by the program.
void fill_unobserved(const at::Tensor& tensor, bool value);

// prices.cpp: tells whether this process prices its operators.
bool prices_are_on();
// Returns a kernel that is priced as one operator. With `whole`, so are the operators that it calls.
Operator priced(const c10::OperatorHandle& op, Operator on_device, bool whole = false);

// knowledge.cpp: notes whether an operator's results are real, given whether it was computed.
void follow(const c10::OperatorHandle& op, const Values& arguments, const Values& results, bool computed);
// Reports it if the operator is about to show the host a value that is not real.
void notice_reading(const c10::OperatorHandle& op, const Values& arguments);
bool is_unknown(const at::Tensor& tensor);
void mark_unknown(const at::Tensor& tensor);

// registration.cpp: has the operator run this kernel on one kind of device, for as long as the library lives.
void override_kernel(torch::Library& library, const c10::OperatorHandle& op, Operator kernel);
Operator present_kernel(const c10::OperatorHandle& op, c10::DispatchKey key);

// values.cpp: runs an operator on the device, and gives its results their values if all its tensors are small.
Values run_with_values(const c10::OperatorHandle& op, const Operator& on_device, const Values& arguments);

// values.cpp: runs an operator on the CPU alone, and moves its results to the device.
Values run_on_cpu_alone(const c10::OperatorHandle& op, const Values& arguments);

}  // namespace sim
