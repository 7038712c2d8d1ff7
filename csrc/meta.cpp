// Schemas and meta kernels of the matmul operators.
//
// Each public operator has a private twin, `_check_<name>`, with its schema. That is the meta kernel again, run with
// real devices: the eager implementation calls it, so that eager and compiled calls fail with the same words.

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "checks.h"

namespace bufops {
namespace {

using namespace checks;

constexpr int64_t kScaleBlock = 128;   // as in epilogue/fp8.py

Tensor empty(const Tensor& like, const Shape& shape, at::ScalarType dtype) {
  return at::empty_symint(shape, like.options().dtype(dtype));
}

struct Result {
  Shape shape;
  at::ScalarType dtype;
};

void known_activation(const char* op, std::string_view activation) {
  TORCH_CHECK(activation == "none" || activation == "relu" || activation == "gelu" || activation == "gelu_tanh" ||
                  activation == "silu",
              op, ": unknown activation '", activation, "'; use none, relu, gelu, gelu_tanh or silu");
}

at::ScalarType result_dtype(const char* op, const Tensor& a, std::optional<at::ScalarType> out_dtype) {
  const at::ScalarType dtype = out_dtype.value_or(a.scalar_type());
  TORCH_CHECK(is_real_float(dtype), op, ": out_dtype is ", name_of(dtype), "; use bfloat16, float16, float32 or float64");
  return dtype;
}

void addend_suits(const char* op, Named addend, const Tensor& a, at::ScalarType result) {
  dense_on_same_device(op, addend, {"a", a});
  const at::ScalarType dtype = addend.tensor.scalar_type();
  TORCH_CHECK(dtype == a.scalar_type() || dtype == result, op, ": ", addend.name, " is ", name_of(dtype), " but a is ",
              name_of(a.scalar_type()), "; cast it to the dtype of a, or to out_dtype");
}

Result gemm(const Tensor& a, const Tensor& b, const MaybeTensor& bias, const MaybeTensor& residual,
            std::string_view activation, double alpha, std::optional<at::ScalarType> out_dtype) {
  const char* op = "bufops.gemm";
  known_activation(op, activation);
  Result result{product(op, a, b), result_dtype(op, a, out_dtype)};
  finite_factor(op, "alpha", alpha, a);
  auto check_addend = [&](Named addend) {
    addend_suits(op, addend, a, result.dtype);
    broadcasts(op, addend, result.shape);
  };
  if (bias) check_addend({"bias", *bias});
  if (residual) check_addend({"residual", *residual});
  return result;
}

Result grouped_gemm(const Tensor& a, const Tensor& b, const Tensor& offsets, const MaybeTensor& bias,
                    std::string_view activation, std::optional<at::ScalarType> out_dtype) {
  const char* op = "bufops.grouped_gemm";
  known_activation(op, activation);
  same_device_and_float(op, {"b", b}, {"a", a});
  dense_on_same_device(op, {"offsets", offsets}, {"a", a});
  TORCH_CHECK(offsets.scalar_type() == at::kInt, op, ": offsets is ", name_of(offsets.scalar_type()),
              "; pass the end of each group as torch.int32, for instance counts.cumsum(0, dtype=torch.int32)");
  auto complaint = [&](const char* problem) {
    return c10::str(op, ": ", problem, ": a has shape ", a.sym_sizes(), ", b ", b.sym_sizes(), " and offsets ",
                    offsets.sym_sizes(), "; pass them as [rows, K], [groups, K, N] and [groups]");
  };
  TORCH_CHECK(a.dim() == 2 && b.dim() == 3 && offsets.dim() == 1, complaint("wrong number of dimensions"));
  TORCH_SYM_CHECK(a.sym_size(1).sym_eq(b.sym_size(1)), complaint("K differs"));
  TORCH_SYM_CHECK(b.sym_size(0).sym_eq(offsets.sym_size(0)), complaint("the number of groups differs"));
  TORCH_SYM_CHECK(b.sym_size(0).sym_gt(0), complaint("there is no group"));
  Result result{with_last_size(a, b.sym_size(2)), result_dtype(op, a, out_dtype)};
  if (bias) {
    addend_suits(op, {"bias", *bias}, a, result.dtype);
    TORCH_SYM_CHECK(bias->dim() == 2 ? bias->sym_size(0).sym_eq(b.sym_size(0)).sym_and(bias->sym_size(1).sym_eq(b.sym_size(2)))
                                     : c10::SymBool(false),
                    op, ": bias has shape ", bias->sym_sizes(), " and b has shape ", b.sym_sizes(),
                    "; pass them as [groups, N] and [groups, K, N]");
  }
  return result;
}

Tensor grouped_outer_products(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  return empty(a, {offsets.sym_size(0), a.sym_size(1), b.sym_size(1)}, a.scalar_type());
}

// `depth_axis` is the axis along which both the operand and its scales have K.
void scales_suit(const char* op, Named scales, Named operand, int depth_axis) {
  const Tensor& scale = scales.tensor;
  TORCH_CHECK(scale.scalar_type() == at::kFloat, op, ": ", scales.name, " is ", name_of(scale.scalar_type()),
              "; cast it to torch.float32");
  auto blocks = [](const c10::SymInt& size, int64_t block) { return (size + (block - 1)) / block; };
  const c10::SymInt lines = operand.tensor.sym_size(1 - depth_axis), depth = operand.tensor.sym_size(depth_axis);
  auto shape = [&](const c10::SymInt& across, const c10::SymInt& along) {
    return c10::str("[", depth_axis ? across : along, ", ", depth_axis ? along : across, "]");
  };
  auto complaint = [&] {
    const char* line = depth_axis ? "row" : "column";
    return c10::str(op, ": ", scales.name, " has shape ", scale.sym_sizes(), " and ", operand.name, " has shape ",
                    operand.tensor.sym_sizes(), "; pass one element for the whole tensor, ", shape(lines, 1),
                    " for each ", line, ", ", shape(lines, blocks(depth, kScaleBlock)), " for each ", line,
                    " and 128 of K, or ", shape(blocks(lines, kScaleBlock), blocks(depth, kScaleBlock)),
                    " for blocks of 128 x 128; a block may also hold 256 of K");
  };
  if (scale.dim() != 2) {
    TORCH_SYM_CHECK(scale.sym_numel().sym_eq(1), complaint());
    return;
  }
  const c10::SymInt across = scale.sym_size(1 - depth_axis), along = scale.sym_size(depth_axis);
  TORCH_SYM_CHECK(across.sym_eq(lines).sym_or(across.sym_eq(1)).sym_or(across.sym_eq(blocks(lines, kScaleBlock))),
                  complaint());
  TORCH_SYM_CHECK(along.sym_eq(1).sym_or(along.sym_eq(blocks(depth, kScaleBlock)))
                      .sym_or(along.sym_eq(blocks(depth, 2 * kScaleBlock))),
                  complaint());
}

Result scaled_gemm(const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b, const MaybeTensor& bias,
                   const MaybeTensor& residual, std::string_view activation, std::optional<at::ScalarType> out_dtype) {
  const char* op = "bufops.scaled_gemm";
  known_activation(op, activation);
  for (Named each : {Named{"b", b}, Named{"scale_a", scale_a}, Named{"scale_b", scale_b}}) {
    dense_on_same_device(op, each, {"a", a});
  }
  for (Named each : {Named{"a", a}, Named{"b", b}}) {
    const at::ScalarType dtype = each.tensor.scalar_type();
    TORCH_CHECK(dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2, op, ": ", each.name, " is ", name_of(dtype),
                "; quantize it to float8_e4m3fn or float8_e5m2, or call bufops.gemm");
  }
  auto complaint = [&](const char* problem) {
    return c10::str(op, ": ", problem, ": a has shape ", a.sym_sizes(), " and b has shape ", b.sym_sizes(),
                    "; pass them as [M, K] and [K, N]");
  };
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2, complaint("wrong number of dimensions"));
  TORCH_SYM_CHECK(a.sym_size(1).sym_eq(b.sym_size(0)), complaint("K differs"));
  auto runs_along_k = [](const Tensor& operand, int axis) {
    return operand.sym_stride(axis).sym_le(1).sym_or(operand.sym_size(axis).sym_le(1)).sym_or(operand.sym_numel().sym_eq(0));
  };
  TORCH_SYM_CHECK(runs_along_k(a, 1), op, ": a has strides ", a.sym_strides(),
                  ", and FP8 tensor cores need K innermost; pass a.contiguous()");
  TORCH_SYM_CHECK(runs_along_k(b, 0), op, ": b has strides ", b.sym_strides(),
                  ", and FP8 tensor cores need K innermost; pass weight.t() of an [N, K] weight, or b.t().contiguous().t()");
  scales_suit(op, {"scale_a", scale_a}, {"a", a}, 1);
  scales_suit(op, {"scale_b", scale_b}, {"b", b}, 0);
  const Result result{with_last_size(a, b.sym_size(1)), out_dtype.value_or(at::kBFloat16)};
  auto is_served = [](at::ScalarType dtype) { return is_real_float(dtype) && dtype != at::kDouble; };
  TORCH_CHECK(is_served(result.dtype), op, ": out_dtype is ", name_of(result.dtype), "; use bfloat16, float16 or float32");
  auto check_addend = [&](Named addend) {
    dense_on_same_device(op, addend, {"a", a});
    TORCH_CHECK(is_served(addend.tensor.scalar_type()), op, ": ", addend.name, " is ", name_of(addend.tensor.scalar_type()),
                "; cast it to bfloat16, float16 or float32");
    broadcasts(op, addend, result.shape);
  };
  if (bias) check_addend({"bias", *bias});
  if (residual) check_addend({"residual", *residual});
  return result;
}

Result gemm_softmax(const Tensor& a, const Tensor& b, const MaybeTensor& bias, double scale, bool /*log*/) {
  const char* op = "bufops.gemm_softmax";
  Result result{product(op, a, b), a.scalar_type()};
  finite_factor(op, "scale", scale, a);
  if (bias) {
    same_device_and_float(op, {"bias", *bias}, {"a", a});
    broadcasts(op, {"bias", *bias}, result.shape);
  }
  return result;
}

at::ScalarType loss_dtype(const Tensor& input) {
  return input.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

Result linear_cross_entropy(const Tensor& input, const Tensor& weight, const Tensor& target, const MaybeTensor& bias,
                            int64_t /*ignore_index*/, std::string_view reduction, double label_smoothing,
                            std::optional<double> softcap) {
  const char* op = "bufops.linear_cross_entropy";
  TORCH_CHECK(reduction == "mean" || reduction == "sum" || reduction == "none", op, ": unknown reduction '", reduction,
              "'; use mean, sum or none");
  TORCH_CHECK(0 <= label_smoothing && label_smoothing <= 1, op, ": label_smoothing is ", label_smoothing,
              "; use a number from 0 to 1");
  usable_softcap(op, softcap);
  same_device_and_float(op, {"linear_weight", weight}, {"input", input});
  dense_on_same_device(op, {"target", target}, {"input", input});
  TORCH_CHECK(target.scalar_type() == at::kLong, op, ": target is ", name_of(target.scalar_type()),
              "; pass class indices as torch.int64");
  auto complaint = [&] {
    return c10::str(op, ": input has shape ", input.sym_sizes(), ", linear_weight ", weight.sym_sizes(), " and target ",
                    target.sym_sizes(), "; pass them as [..., H], [V, H] and [...]");
  };
  TORCH_CHECK(input.dim() == target.dim() + 1 && weight.dim() == 2, complaint());
  TORCH_SYM_CHECK(input.sym_size(-1).sym_eq(weight.sym_size(1)), complaint());
  TORCH_SYM_CHECK(weight.sym_size(0).sym_gt(0), complaint(), ", with at least one class");
  for (int64_t axis = 0; axis < target.dim(); ++axis) {
    TORCH_SYM_CHECK(input.sym_size(axis).sym_eq(target.sym_size(axis)), complaint());
  }
  if (bias) {
    same_device_and_float(op, {"linear_bias", *bias}, {"input", input});
    TORCH_SYM_CHECK(bias->dim() == 1 ? bias->sym_size(0).sym_eq(weight.sym_size(0)) : c10::SymBool(false), op,
                    ": linear_bias has shape ", bias->sym_sizes(), "; pass one number for each of the ",
                    weight.sym_size(0), " classes");
  }
  return {reduction == "none" ? target.sym_sizes().vec() : Shape{}, loss_dtype(input)};
}

// The kernels that follow from a function that checks the arguments and describes the result.
template <auto describe>
struct Kernels;
template <typename... Rest, Result (*describe)(const Tensor&, Rest...)>
struct Kernels<describe> {
  static void check(const Tensor& first, Rest... rest) { describe(first, rest...); }
  static Tensor meta(const Tensor& first, Rest... rest) {
    const Result result = describe(first, rest...);
    return empty(first, result.shape, result.dtype);
  }
  static std::tuple<Tensor, Tensor> meta_twice(const Tensor& first, Rest... rest) {
    return {meta(first, rest...), meta(first, rest...)};
  }
};

// A matrix for each of `wide`. `sizes` has the number of classes, and then two for each matrix.
std::vector<Tensor> token_losses(at::TensorList operands, at::TensorList /*upstream*/, at::TensorList /*kept*/,
                                 std::string_view /*program*/, std::string_view /*stage*/, at::IntArrayRef /*trained*/,
                                 c10::SymIntArrayRef sizes, c10::List<bool> wide, bool /*simulate*/,
                                 std::optional<int64_t> /*chunk_tokens*/) {
  TORCH_CHECK(!operands.empty() && sizes.size() == 1 + 2 * wide.size(), "bufops._token_losses: no loss is described");
  std::vector<Tensor> results;
  for (size_t i = 0; i < wide.size(); ++i) {
    const at::ScalarType dtype = wide.get(i) ? loss_dtype(operands[0]) : operands[0].scalar_type();
    results.push_back(empty(operands[0], {sizes[2 * i + 1], sizes[2 * i + 2]}, dtype));
  }
  return results;
}

std::tuple<Tensor, Tensor> top_k(const Tensor& scores, int64_t k) {
  const Shape shape = with_last_size(scores, k);
  return {empty(scores, shape, scores.scalar_type()), empty(scores, shape, at::kLong)};
}

Tensor snapshot(const Tensor& tensor) { return tensor.clone(); }

// Output i is widths[i] times as wide as operand rights[i]. Where it holds reductions, the product's columns or its rows
// shrink by column_groups[i] or row_groups[i], and groups of more than two columns come before the rows.
// The spec is not parsed here.
std::vector<Tensor> fused_gemm(at::TensorList operands, at::IntArrayRef rights, at::IntArrayRef widths,
                               at::IntArrayRef row_groups, at::IntArrayRef column_groups,
                               at::ArrayRef<at::ScalarType> dtypes, std::string_view /*spec*/,
                               std::string_view /*dynamic*/, bool /*forced*/, bool /*timed*/) {
  TORCH_CHECK(!operands.empty() && widths.size() == dtypes.size(), "bufops._fused_gemm: the arguments describe no product");
  const Tensor& a = operands[0];
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < widths.size(); ++i) {
    Shape shape = with_last_size(a, operands.at(rights.at(i)).sym_size(-1) * widths[i]);
    c10::SymInt &rows = shape[shape.size() - 2], &columns = shape.back();
    rows = (rows + (row_groups.at(i) - 1)) / row_groups[i];
    if (column_groups.at(i) == 2) columns = columns / 2;
    if (column_groups[i] > 2) columns = std::exchange(rows, (columns + (column_groups[i] - 1)) / column_groups[i]);
    outputs.push_back(empty(a, shape, dtypes[i]));
  }
  return outputs;
}

Tensor fused_gemm_single(at::TensorList operands, at::IntArrayRef rights, at::IntArrayRef widths,
                         at::IntArrayRef row_groups, at::IntArrayRef column_groups, at::ArrayRef<at::ScalarType> dtypes,
                         std::string_view spec, std::string_view dynamic, bool forced, bool timed) {
  return fused_gemm(operands, rights, widths, row_groups, column_groups, dtypes, spec, dynamic, forced, timed).at(0);
}

template <typename Kernel>
void define(torch::Library& library, const std::string& name, const std::string& signature, Kernel meta) {
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Meta, meta));
}

template <auto describe>
void define_public(torch::Library& library, const std::string& name, const std::string& arguments) {
  define(library, name, arguments + " -> Tensor", &Kernels<describe>::meta);
  library.def(("_check_" + name + arguments + " -> ()").c_str(), &Kernels<describe>::check);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(bufops, library) {
  const std::string gemm_arguments =
      "(Tensor a, Tensor b, Tensor? bias=None, Tensor? residual=None, *, str activation='none', float alpha=1.0, "
      "ScalarType? out_dtype=None)";
  define_public<gemm>(library, "gemm", gemm_arguments);
  const std::string grouped_arguments =
      "(Tensor a, Tensor b, Tensor offsets, Tensor? bias=None, *, str activation='none', ScalarType? out_dtype=None)";
  define_public<grouped_gemm>(library, "grouped_gemm", grouped_arguments);
  define(library, "_grouped_gemm_with_preactivation", grouped_arguments + " -> (Tensor, Tensor)",
         &Kernels<grouped_gemm>::meta_twice);
  define(library, "_grouped_outer_products", "(Tensor a, Tensor b, Tensor offsets) -> Tensor", &grouped_outer_products);
  define_public<scaled_gemm>(library, "scaled_gemm",
                             "(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
                             "Tensor? residual=None, *, str activation='none', ScalarType? out_dtype=None)");
  define_public<gemm_softmax>(library, "gemm_softmax",
                              "(Tensor a, Tensor b, Tensor? bias=None, *, float scale=1.0, bool log=False)");
  define_public<linear_cross_entropy>(
      library, "linear_cross_entropy",
      "(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias=None, *, int ignore_index=-100, "
      "str reduction='mean', float label_smoothing=0.0, float? softcap=None)");
  define(library, "_gemm_with_preactivation", gemm_arguments + " -> (Tensor, Tensor)", &Kernels<gemm>::meta_twice);
  define(library, "_token_losses",
         "(Tensor[] operands, Tensor[] upstream, Tensor[] kept, str program, str stage, int[] trained, SymInt[] sizes, "
         "bool[] wide, *, bool simulate=False, int? chunk_tokens=None) -> Tensor[]",
         &token_losses);
  library.def("_row_results(Tensor[] operands, Tensor[] expected, str program, str way) -> Tensor[]");
  define(library, "_top_k", "(Tensor scores, int k) -> (Tensor, Tensor)", &top_k);
  define(library, "_snapshot", "(Tensor tensor) -> Tensor", &snapshot);
  const std::string fused_arguments =
      "(Tensor[] operands, int[] rights, int[] widths, int[] row_groups, int[] column_groups, ScalarType[] dtypes, "
      "str spec, str dynamic, bool forced, bool timed)";
  define(library, "_fused_gemm", fused_arguments + " -> Tensor[]", &fused_gemm);
  define(library, "_fused_gemm_single", fused_arguments + " -> Tensor", &fused_gemm_single);
}

}  // namespace bufops
