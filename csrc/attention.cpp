// Schemas, argument checks and meta kernels of the attention operators. Sizes stay symbolic.

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "checks.h"

namespace bufops {
namespace {

using namespace checks;

constexpr const char* kOp = "bufops.attention";
constexpr int64_t kBand = 64, kSummaryFields = 5;  // as in kernels/attention/

void check_mask(const Tensor& mask, const Tensor& query, const Tensor& key) {
  dense_on_same_device(kOp, {"attn_mask", mask}, {"query", query});
  const at::ScalarType dtype = mask.scalar_type();
  TORCH_CHECK(dtype == at::kBool || dtype == at::kFloat || dtype == query.scalar_type(), kOp, ": attn_mask is ",
              name_of(dtype), "; use torch.bool, torch.float32 or the dtype of query");
  broadcasts(kOp, {"attn_mask", mask}, with_last_size(query, key.sym_size(2)), "the scores'");
}

void check_sinks(const Tensor& sinks, const Tensor& query) {
  dense_on_same_device(kOp, {"sinks", sinks}, {"query", query});
  TORCH_CHECK(is_real_float(sinks.scalar_type()), kOp, ": sinks is ", name_of(sinks.scalar_type()),
              "; use a floating type of 16 bits or more");
  broadcasts(kOp, {"sinks", sinks}, Shape{query.sym_size(0), query.sym_size(1)}, "the query's [batch, heads]");
}

void check_attention(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                     const MaybeTensor& sinks, std::optional<double> scale, std::optional<double> softcap,
                     at::OptionalIntArrayRef window, double dropout_p) {
  same_device_and_float(kOp, {"key", key}, {"query", query});
  same_device_and_float(kOp, {"value", value}, {"query", query});
  auto complaint = [&](const char* problem) {
    return c10::str("bufops.attention: ", problem, ": query has shape ", query.sym_sizes(), ", key ", key.sym_sizes(),
                    " and value ", value.sym_sizes(), "; pass each as [batch, heads, length, head size]");
  };
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4, complaint("wrong number of dimensions"));
  for (int64_t axis = 0; axis < 3; ++axis) {
    TORCH_SYM_CHECK(key.sym_size(axis).sym_eq(value.sym_size(axis)), complaint("key and value differ"));
  }
  TORCH_SYM_CHECK(query.sym_size(0).sym_eq(key.sym_size(0)), complaint("batch sizes differ"));
  TORCH_SYM_CHECK(query.sym_size(3).sym_eq(key.sym_size(3)), complaint("the head sizes of query and key differ"));
  TORCH_SYM_CHECK(key.sym_size(1).sym_gt(0), complaint("there are no key heads"));
  TORCH_SYM_CHECK((query.sym_size(1) % key.sym_size(1)).sym_eq(0),
                  complaint("query heads are not a multiple of key heads"));
  if (mask) check_mask(*mask, query, key);
  if (sinks) check_sinks(*sinks, query);
  finite_factor(kOp, "scale", scale.value_or(1), query);
  usable_softcap(kOp, softcap);
  TORCH_CHECK(dropout_p >= 0 && dropout_p <= 1, kOp, ": dropout_p is ", dropout_p, "; pass a probability from 0 to 1");
  TORCH_CHECK(!window || (window->size() == 2 && (*window)[0] >= -1 && (*window)[1] >= -1),
              "bufops.attention: window is ", *window, "; pass (left, right), each a count of keys or -1 for no limit");
}

// `like` with another head size. With `heads_inner` it lies in memory as [batch, length, heads, size].
Tensor allocate(const Tensor& like, const c10::SymInt& size, bool heads_inner) {
  const int64_t outer = heads_inner ? 2 : 1;
  const Tensor result =
      at::empty_symint({like.sym_size(0), like.sym_size(outer), like.sym_size(3 - outer), size}, like.options());
  if (!heads_inner) return result;
  const c10::SymIntArrayRef strides = result.sym_strides();
  return at::empty_strided_symint({like.sym_size(0), like.sym_size(1), like.sym_size(2), size},
                                  {strides[0], strides[2], strides[1], strides[3]}, like.options());
}

bool has_heads_inner(const Tensor& query) {
  return query.sym_stride(1).sym_lt(query.sym_stride(2)).guard_or_false(__FILE__, __LINE__);
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                 const MaybeTensor& sinks, bool /*is_causal*/, std::optional<double> scale,
                 std::optional<double> softcap, at::OptionalIntArrayRef window, double dropout_p) {
  check_attention(query, key, value, mask, sinks, scale, softcap, window, dropout_p);
  return allocate(query, value.sym_size(3), has_heads_inner(query));
}

std::tuple<Tensor, Tensor> fused_attention(const Tensor& query, const Tensor& /*key*/, const Tensor& value,
                                           const MaybeTensor& /*mask*/, const MaybeTensor& /*summary*/,
                                           const MaybeTensor& /*sinks*/, const MaybeTensor& /*seeds*/,
                                           at::TensorList /*inputs*/, std::string_view /*variant*/, bool heads_inner) {
  return {allocate(query, value.sym_size(3), heads_inner),
          at::empty_symint({query.sym_size(0), query.sym_size(1), 2, query.sym_size(2)},
                           query.options().dtype(at::kFloat))};
}

// The last results hold each row's gradient of its sink, and each score's of the learned input. Either may be empty.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> fused_attention_backward(
    const Tensor& /*gradient*/, const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& /*result*/,
    const Tensor& /*statistics*/, const MaybeTensor& /*mask*/, const MaybeTensor& /*summary*/, const MaybeTensor& sinks,
    const MaybeTensor& /*seeds*/, at::TensorList inputs, std::string_view /*variant*/, bool heads_inner,
    std::optional<int64_t> learned) {
  const auto wide = query.options().dtype(at::kFloat);
  auto gradient_of = [&](const Tensor& operand) { return allocate(operand, operand.sym_size(3), heads_inner); };
  return {gradient_of(query), gradient_of(key), gradient_of(value),
          at::empty_symint(with_last_size(query, sinks ? 1 : 0), wide),
          learned ? at::empty_symint(with_last_size(query, key.sym_size(2)), inputs.at(*learned).options())
                  : at::empty_symint(with_last_size(query, 0), wide)};
}

Tensor summarize_mask(const Tensor& mask, c10::SymInt queries, c10::SymInt keys, bool /*finite_hides*/,
                      bool /*keep_empty_rows*/) {
  const c10::SymInt bands = (queries + (kBand - 1)) / kBand + (keys + (kBand - 1)) / kBand;
  return at::empty_symint({mask.sym_size(0), mask.sym_size(1), bands, kSummaryFields}, mask.options().dtype(at::kInt));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(bufops, library) {
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, Tensor? sinks=None, *, "
      "bool is_causal=False, float? scale=None, float? softcap=None, int[]? window=None, "
      "float dropout_p=0.0) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "_check_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? sinks, float? scale, "
      "float? softcap, int[]? window, float dropout_p) -> ()",
      &check_attention);
  library.def(
      "_fused_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? summary, Tensor? sinks, "
      "Tensor? seeds, Tensor[] inputs, str variant, bool heads_inner) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "_fused_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor result, "
      "Tensor statistics, Tensor? mask, Tensor? summary, Tensor? sinks, Tensor? seeds, Tensor[] inputs, "
      "str variant, bool heads_inner, int? learned) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "_summarize_mask(Tensor mask, SymInt queries, SymInt keys, bool finite_hides, bool keep_empty_rows) -> Tensor",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(bufops, Meta, library) {
  library.impl("attention", &attention);
  library.impl("_fused_attention", &fused_attention);
  library.impl("_fused_attention_backward", &fused_attention_backward);
  library.impl("_summarize_mask", &summarize_mask);
}

}  // namespace bufops
