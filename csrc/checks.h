// Argument checks that the operators share. Sizes stay symbolic: size() would silently specialize them.

#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <limits>

namespace bufops::checks {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Shape = std::vector<c10::SymInt>;

struct Named {
  const char* name;
  const Tensor& tensor;
};

inline bool is_real_float(at::ScalarType dtype) {
  return dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kFloat || dtype == at::kDouble;
}

inline std::string name_of(at::ScalarType dtype) {
  return "torch." + std::string(c10::getDtypeNames(dtype).first);
}

inline Shape with_last_size(const Tensor& tensor, c10::SymInt size) {
  Shape shape = tensor.sym_sizes().vec();
  shape.back() = std::move(size);
  return shape;
}

// Comes before any question about sizes, which a nested tensor cannot answer.
inline void dense(const char* op, Named one) {
  TORCH_CHECK(!one.tensor.is_nested(), op, ": ", one.name,
              " is a nested tensor; pad it with to_padded_tensor(), or pass its rows packed in one dense tensor");
  TORCH_CHECK(one.tensor.layout() == at::kStrided, op, ": ", one.name, " is not dense: its layout is ",
              one.tensor.layout(), "; call to_dense() on it");
}

// Arithmetic is in float32 for all but float64 operands.
inline void finite_factor(const char* op, const char* name, double value, const Tensor& operand) {
  const bool wide = operand.scalar_type() == at::kDouble;
  TORCH_CHECK(std::abs(value) <= (wide ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max()), op,
              ": ", name, " is ", value, "; use a number that is finite in ", wide ? "float64" : "float32");
}

// Both the cap and its reciprocal must be normal float32 numbers.
inline void usable_softcap(const char* op, std::optional<double> softcap) {
  TORCH_CHECK(!softcap || (1e-37 <= *softcap && *softcap <= 1e37), op, ": softcap is ", *softcap,
              "; use a finite, positive number from 1e-37 to 1e37, or None");
}

inline void dense_on_same_device(const char* op, Named one, Named first) {
  dense(op, first);
  dense(op, one);
  TORCH_CHECK(one.tensor.device() == first.tensor.device(), op, ": ", one.name, " is on ", one.tensor.device(), " but ",
              first.name, " is on ", first.tensor.device(), "; move them to one device");
}

inline void same_device_and_float(const char* op, Named one, Named first) {
  dense_on_same_device(op, one, first);
  const at::ScalarType dtype = first.tensor.scalar_type();
  TORCH_CHECK(one.tensor.scalar_type() == dtype && is_real_float(dtype), op, ": ", first.name, " is ", name_of(dtype),
              " and ", one.name, " is ", name_of(one.tensor.scalar_type()),
              "; cast both to one of bfloat16, float16, float32 and float64");
}

inline void broadcasts(const char* op, Named addend, const Shape& shape, const char* whose = "the result's") {
  auto complaint = [&] {
    return c10::str(op, ": ", addend.name, " of shape ", addend.tensor.sym_sizes(),
                    " must broadcast to ", whose, " shape ", c10::SymIntArrayRef(shape));
  };
  TORCH_CHECK(addend.tensor.dim() <= std::ssize(shape), complaint());
  for (int64_t back = 1; back <= addend.tensor.dim(); ++back) {
    c10::SymInt size = addend.tensor.sym_size(-back);
    TORCH_SYM_CHECK(size.sym_eq(1).sym_or(size.sym_eq(shape[shape.size() - back])), complaint());
  }
}

// Returns the shape of a @ b.
inline Shape product(const char* op, const Tensor& a, const Tensor& b) {
  same_device_and_float(op, {"b", b}, {"a", a});
  auto complaint = [&](const char* problem) {
    return c10::str(op, ": ", problem, ": a has shape ", a.sym_sizes(), " and b has shape ", b.sym_sizes(),
                    "; pass a as [..., M, K] and b as [K, N] or [..., K, N]");
  };
  TORCH_CHECK(a.dim() >= 2 && (b.dim() == 2 || b.dim() == a.dim()), complaint("wrong number of dimensions"));
  TORCH_SYM_CHECK(a.sym_size(-1).sym_eq(b.sym_size(-2)), complaint("K differs"));
  for (int64_t axis = 0; axis < b.dim() - 2; ++axis) {
    TORCH_SYM_CHECK(a.sym_size(axis).sym_eq(b.sym_size(axis)), complaint("batch sizes differ"));
  }
  return with_last_size(a, b.sym_size(-1));
}

}  // namespace bufops::checks
