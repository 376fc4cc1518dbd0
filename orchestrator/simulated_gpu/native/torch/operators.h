// What the files that run inside torch share.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <simulated_gpu.h>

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

// values.cpp: runs an operator on the device, and gives its results their values if all its tensors are small.
Values run_with_values(const c10::OperatorHandle& op, const Operator& on_device, const Values& arguments);

// values.cpp: runs an operator on the CPU alone, and moves its results to the device.
Values run_on_cpu_alone(const c10::OperatorHandle& op, const Values& arguments);

}  // namespace sim
