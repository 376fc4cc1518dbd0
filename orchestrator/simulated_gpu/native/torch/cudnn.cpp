// Kernels for the operators that would call cuDNN, whose planning of graphs is too large to stand in for.
// Each allocates the results that cuDNN's would, but no workspace, and queues one kernel.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <c10/cuda/CUDAStream.h>

#include "operators.h"

namespace sim {
namespace {

void launch(const char* name, const at::Tensor& input) {
  simulated_gpu_launch(name, c10::cuda::getCurrentCUDAStream(input.device().index()));
}

// Returns a setting, such as the stride, for one spatial dimension. A single number holds for all.
int64_t along(const c10::IValue& setting, size_t dimension) {
  std::vector<int64_t> numbers = setting.toIntVector();
  return numbers.at(numbers.size() == 1 ? 0 : dimension);
}

// cuDNN works with channels last if either tensor has them so.
at::MemoryFormat convolution_format(const at::Tensor& input, const at::Tensor& weight) {
  at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? weight.suggest_memory_format() : format;
}

// (input, weight, bias, stride, padding, dilation, transposed, output_padding, groups) -> output
Values convolution(const Values& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& weight = arguments[1].toTensor();
  bool transposed = arguments[6].toBool();
  int64_t groups = arguments[8].toInt();
  TORCH_CHECK(input.options().type_equal(weight.options()), "Input type (", input.toString(), ") and weight type (",
              weight.toString(), ") should be the same");
  int64_t channels_in = transposed ? weight.size(0) : weight.size(1) * groups;
  TORCH_CHECK(input.dim() == weight.dim() && input.size(1) == channels_in, "Given weight of size ", weight.sizes(),
              ", expected input", input.sizes(), " to have ", channels_in, " channels");

  std::vector<int64_t> shape = {input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (int64_t dimension = 0; dimension < input.dim() - 2; dimension++) {
    int64_t length = input.size(2 + dimension);
    int64_t stride = along(arguments[3], dimension);
    int64_t padding = 2 * along(arguments[4], dimension);
    int64_t reach = along(arguments[5], dimension) * (weight.size(2 + dimension) - 1) + 1;
    if (transposed) {
      shape.push_back((length - 1) * stride - padding + reach + along(arguments[7], dimension));
    } else {
      TORCH_CHECK(length + padding >= reach, "Kernel size can't be greater than actual input size");
      shape.push_back((length + padding - reach) / stride + 1);
    }
  }
  launch("convolution", input);
  return {at::empty(shape, input.options(), convolution_format(input, weight))};
}

// (grad_output, input, weight, ..., which gradients are wanted) -> the gradients of input, weight and bias
Values convolution_backward(const Values& arguments) {
  const at::Tensor& grad_output = arguments[0].toTensor();
  const at::Tensor& input = arguments[1].toTensor();
  const at::Tensor& weight = arguments[2].toTensor();
  c10::List<bool> wanted = arguments.back().toBoolList();
  at::MemoryFormat format = convolution_format(input, weight);

  Values gradients(3, at::Tensor());
  if (wanted[0]) gradients[0] = at::empty(input.sizes(), input.options(), format);
  if (wanted[1]) gradients[1] = at::empty(weight.sizes(), weight.options(), format);
  if (wanted[2]) gradients[2] = at::empty({grad_output.size(1)}, weight.options());
  launch("convolution_backward", input);
  return gradients;
}

// Torch's own batch norm keeps the same tensors for the backward pass, so it does this one's work.
// (input, weight, bias, running_mean, running_var, training, momentum, eps) -> output, mean, inverse deviation, reserve
Values batch_norm(const Values& arguments) {
  auto tensor = [&](int position) { return arguments[position].toOptional<at::Tensor>(); };
  auto [output, mean, inverse_deviation] =
      at::native_batch_norm(*tensor(0), tensor(1), tensor(2), tensor(3), tensor(4), arguments[5].toBool(),
                            arguments[6].toDouble(), arguments[7].toDouble());
  return {output, mean, inverse_deviation, at::empty({0}, output.options().dtype(at::kByte))};
}

// (input, grad_output, weight, running_mean, running_var, mean, inverse deviation, eps, reserve) -> three gradients
Values batch_norm_backward(const Values& arguments) {
  auto tensor = [&](int position) { return arguments[position].toOptional<at::Tensor>(); };
  auto [of_input, of_weight, of_bias] =
      at::native_batch_norm_backward(*tensor(1), *tensor(0), tensor(2), tensor(3), tensor(4), tensor(5), tensor(6),
                                     /*train=*/true, arguments[7].toDouble(), {true, true, true});
  return {of_input, of_weight, of_bias};
}

// (query, key, value, bias, whether to keep the log-sum-exp, ...) -> output, log-sum-exp, two tensors for ragged
// batches, both sequence lengths, dropout's seed and offset, and a mask for debugging
Values attention(const Values& arguments) {
  const at::Tensor& query = arguments[0].toTensor();
  const at::Tensor& key = arguments[1].toTensor();
  const at::Tensor& value = arguments[2].toTensor();
  int64_t batch = query.size(0);
  int64_t heads = query.size(1);
  int64_t length = query.size(2);

  // The output is laid out as the query is, so that joining its heads needs no copy.
  std::vector<int64_t> shape = {batch, heads, length, value.size(3)};
  at::Tensor output = query.sizes() == shape ? at::empty_like(query) : at::empty(shape, query.options());
  at::Tensor log_sum_exp;
  if (arguments[4].toBool()) log_sum_exp = at::empty({batch, heads, length, 1}, query.options().dtype(at::kFloat));
  at::Tensor seed = at::empty({}, query.options().dtype(at::kLong));
  at::Tensor none;
  launch("cudnn_attention", query);
  return {output, log_sum_exp, none, none, length, key.size(2), seed, at::empty_like(seed), none};
}

// (grad_output, query, key, value, ...) -> the gradients of query, key and value
Values attention_backward(const Values& arguments) {
  launch("cudnn_attention_backward", arguments[0].toTensor());
  Values gradients;
  for (int position : {1, 2, 3}) gradients.push_back(at::empty_like(arguments[position].toTensor()));
  return gradients;
}

}  // namespace

std::map<std::string, Operator> cudnn_operators() {
  return {
      {"aten::convolution", convolution},
      {"aten::convolution_backward", convolution_backward},
      {"aten::cudnn_batch_norm", batch_norm},
      {"aten::cudnn_batch_norm_backward", batch_norm_backward},
      {"aten::_scaled_dot_product_cudnn_attention", attention},
      {"aten::_scaled_dot_product_cudnn_attention_backward", attention_backward},
  };
}

}  // namespace sim
