// Schemas, argument checks and meta kernels. Sizes stay symbolic: size() would silently specialize them.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

namespace bufops {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Shape = std::vector<c10::SymInt>;

bool is_real_float(at::ScalarType dtype) {
  return dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kFloat || dtype == at::kDouble;
}

std::string name_of(at::ScalarType dtype) {
  return "torch." + std::string(c10::getDtypeNames(dtype).first);
}

Shape product_shape(const Tensor& a, c10::SymInt columns) {
  Shape shape = a.sym_sizes().vec();
  shape.back() = std::move(columns);
  return shape;
}

void check_device(const char* name, const Tensor& tensor, const Tensor& a) {
  TORCH_CHECK(tensor.device() == a.device(), "bufops.gemm: ", name, " is on ", tensor.device(), " but a is on ",
              a.device(), "; move them to one device");
}

void check_addend(const char* name, const MaybeTensor& addend, const Tensor& a, const Shape& shape,
                  at::ScalarType out_dtype) {
  if (!addend) return;
  check_device(name, *addend, a);
  TORCH_CHECK(addend->scalar_type() == a.scalar_type() || addend->scalar_type() == out_dtype, "bufops.gemm: ", name,
              " is ", name_of(addend->scalar_type()), " but a is ", name_of(a.scalar_type()),
              "; cast it to the dtype of a, or to out_dtype");
  auto complaint = [&] {
    return c10::str("bufops.gemm: ", name, " of shape ", addend->sym_sizes(), " must broadcast to the result's shape ",
                    c10::SymIntArrayRef(shape));
  };
  TORCH_CHECK(addend->dim() <= std::ssize(shape), complaint());
  for (int64_t back = 1; back <= addend->dim(); ++back) {
    c10::SymInt size = addend->sym_size(-back);
    TORCH_SYM_CHECK(size.sym_eq(1).sym_or(size.sym_eq(shape[shape.size() - back])), complaint());
  }
}

void check_gemm(const Tensor& a, const Tensor& b, const MaybeTensor& bias, const MaybeTensor& residual,
                std::string_view activation, std::optional<at::ScalarType> out_dtype) {
  TORCH_CHECK(activation == "none" || activation == "relu" || activation == "gelu" || activation == "gelu_tanh" ||
                  activation == "silu",
              "bufops.gemm: unknown activation '", activation, "'; use none, relu, gelu, gelu_tanh or silu");
  check_device("b", b, a);
  TORCH_CHECK(a.scalar_type() == b.scalar_type() && is_real_float(a.scalar_type()), "bufops.gemm: a is ",
              name_of(a.scalar_type()), " and b is ", name_of(b.scalar_type()),
              "; cast both to one of bfloat16, float16, float32 and float64");
  at::ScalarType result = out_dtype.value_or(a.scalar_type());
  TORCH_CHECK(is_real_float(result), "bufops.gemm: out_dtype is ", name_of(result),
              "; use bfloat16, float16, float32 or float64");
  auto complaint = [&](const char* problem) {
    return c10::str("bufops.gemm: ", problem, ": a has shape ", a.sym_sizes(), " and b has shape ", b.sym_sizes(),
                    "; pass a as [..., M, K] and b as [K, N] or [..., K, N]");
  };
  TORCH_CHECK(a.dim() >= 2 && (b.dim() == 2 || b.dim() == a.dim()), complaint("wrong number of dimensions"));
  TORCH_SYM_CHECK(a.sym_size(-1).sym_eq(b.sym_size(-2)), complaint("K differs"));
  for (int64_t axis = 0; axis < b.dim() - 2; ++axis) {
    TORCH_SYM_CHECK(a.sym_size(axis).sym_eq(b.sym_size(axis)), complaint("batch sizes differ"));
  }
  Shape shape = product_shape(a, b.sym_size(-1));
  check_addend("bias", bias, a, shape, result);
  check_addend("residual", residual, a, shape, result);
}

Tensor gemm(const Tensor& a, const Tensor& b, const MaybeTensor& bias, const MaybeTensor& residual,
            std::string_view activation, double /*alpha*/, std::optional<at::ScalarType> out_dtype) {
  check_gemm(a, b, bias, residual, activation, out_dtype);
  return at::empty_symint(product_shape(a, b.sym_size(-1)), a.options().dtype(out_dtype.value_or(a.scalar_type())));
}

std::tuple<Tensor, Tensor> gemm_with_preactivation(const Tensor& a, const Tensor& b, const MaybeTensor& bias,
                                                   const MaybeTensor& residual, std::string_view activation,
                                                   double alpha, std::optional<at::ScalarType> out_dtype) {
  Tensor result = gemm(a, b, bias, residual, activation, alpha, out_dtype);
  return {result, at::empty_symint(result.sym_sizes(), result.options())};
}

// Output i is widths[i] products wide. The spec is not parsed here.
std::vector<Tensor> fused_gemm(at::TensorList operands, int64_t first_b, at::IntArrayRef widths,
                               at::ArrayRef<at::ScalarType> dtypes, std::string_view /*spec*/,
                               std::string_view /*dynamic*/, bool /*forced*/, bool /*timed*/) {
  TORCH_CHECK(0 < first_b && first_b < std::ssize(operands) && widths.size() == dtypes.size(),
              "bufops._fused_gemm: the arguments describe no product");
  const Tensor& a = operands[0];
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < widths.size(); ++i) {
    Shape shape = product_shape(a, operands[first_b].sym_size(-1) * widths[i]);
    outputs.push_back(at::empty_symint(shape, a.options().dtype(dtypes[i])));
  }
  return outputs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(bufops, library) {
  const std::string arguments =
      "(Tensor a, Tensor b, Tensor? bias=None, Tensor? residual=None, *, str activation='none', float alpha=1.0, "
      "ScalarType? out_dtype=None)";
  library.def(("gemm" + arguments + " -> Tensor").c_str(), {at::Tag::pt2_compliant_tag});
  library.def(("_gemm_with_preactivation" + arguments + " -> (Tensor, Tensor)").c_str(), {at::Tag::pt2_compliant_tag});
  library.def(
      "_check_gemm(Tensor a, Tensor b, Tensor? bias, Tensor? residual, str activation, ScalarType? out_dtype) -> ()",
      &check_gemm);
  library.def(
      "_fused_gemm(Tensor[] operands, int first_b, int[] widths, ScalarType[] dtypes, str spec, str dynamic, "
      "bool forced, bool timed) -> Tensor[]",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(bufops, Meta, library) {
  library.impl("gemm", &gemm);
  library.impl("_gemm_with_preactivation", &gemm_with_preactivation);
  library.impl("_fused_gemm", &fused_gemm);
}

}  // namespace bufops
