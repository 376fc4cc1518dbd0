// The values of the fused attention operators, which have no CPU kernel. The CPU's own fused attention gives them.
// It applies no dropout, and gives no gradient for the bias.
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include "operators.h"

namespace sim {

bool is_fused_attention(const c10::FunctionSchema& schema) {
  for (std::string kernel : {"flash", "efficient", "cudnn"}) {
    std::string forward = "aten::_scaled_dot_product_" + kernel + "_attention";
    if (schema.name() == forward || schema.name() == forward + "_backward") return true;
  }
  return false;
}

Values attention_on_cpu(const c10::FunctionSchema& schema, const Values& arguments) {
  // The operators order their arguments differently, but name them alike.
  auto named = [&](const char* name) {
    std::optional<int> position = schema.argumentIndexWithName(name);
    return position ? arguments[*position] : c10::IValue();
  };
  at::Tensor query = named("query").toTensor();
  at::Tensor key = named("key").toTensor();
  at::Tensor value = named("value").toTensor();
  bool is_causal = named("is_causal").toBool();
  std::optional<double> scale = named("scale").toOptional<double>();
  std::optional<at::Tensor> bias = named("attn_bias").toOptional<at::Tensor>();
  if (bias && !bias->defined()) bias.reset();

  auto [output, log_sum_exp] =
      at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, bias, scale);
  if (!schema.name().ends_with("_backward")) return {output};

  auto [of_query, of_key, of_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      arguments[0].toTensor(), query, key, value, output, log_sum_exp, 0, is_causal, bias, scale);
  return {of_query, of_key, of_value};
}

}  // namespace sim
