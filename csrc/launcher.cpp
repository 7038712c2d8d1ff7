// Launches compiled kernels. Python works out a plan once for each geometry (sizes, strides and alignment) of a
// call's tensors. After that only addresses change, and a call is a lookup, a few TMA descriptors and the launch.
//
// The driver is opened at run time, so this builds and loads on a machine without one.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/hash.h>
#include <cuda.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

namespace bufops {
namespace {

using at::Tensor;

void* symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW);
  void* address = handle ? dlsym(handle, name) : nullptr;
  TORCH_CHECK(address, "bufops: cannot find ", name, " in ", library, "; a CUDA 12 driver or newer is needed");
  return address;
}

void check(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* message = "unknown error";
  reinterpret_cast<decltype(&cuGetErrorString)>(symbol("libcuda.so.1", "cuGetErrorString"))(status, &message);
  TORCH_CHECK(false, "bufops: ", call, " failed: ", message);
}

// C10_STRINGIZE expands the macros with which cuda.h picks a function's version.
#define DRIVER_FUNCTION(name)                                                                                  \
  [] {                                                                                                         \
    static const auto function = reinterpret_cast<decltype(&name)>(symbol("libcuda.so.1", C10_STRINGIZE(name))); \
    return function;                                                                                           \
  }()
#define DRIVER(name, ...) check(DRIVER_FUNCTION(name)(__VA_ARGS__), #name)

CUstream current_stream(c10::DeviceIndex device) {
  using Getter = int32_t (*)(int32_t, CUstream*);  // part of torch's stable C interface
  static const auto get = reinterpret_cast<Getter>(symbol("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream"));
  CUstream stream = nullptr;
  TORCH_CHECK(get(device, &stream) == 0, "bufops: cannot get the current stream of device ", int{device});
  return stream;
}

CUcontext primary_context(int64_t index) {
  CUdevice device;
  CUcontext context;
  DRIVER(cuDeviceGet, &device, static_cast<int>(index));
  DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

// A thread that has done no GPU work has no context, and the current one may belong to another device.
struct ContextGuard {
  explicit ContextGuard(CUcontext context) { DRIVER(cuCtxPushCurrent, context); }
  ~ContextGuard() { DRIVER_FUNCTION(cuCtxPopCurrent)(&popped); }
  CUcontext popped;
};

// The layout of a plan is written by runtime/launch.py.
enum Kind : int64_t { kLiteral, kPointer, kTensorMap };
constexpr int kMaxRank = 5;

struct Parameter {
  Kind kind;
  int64_t value;  // a literal, or a byte offset into the tensor
  int64_t tensor;
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion promotion;
  cuuint32_t rank;
  cuuint64_t sizes[kMaxRank], byte_strides[kMaxRank];  // innermost first
  cuuint32_t box[kMaxRank];
};

struct Launch {
  CUfunction function;
  CUlaunchConfig config;
  c10::SmallVector<CUlaunchAttribute, 2> attributes;
  std::vector<Parameter> parameters;
};

struct Plan {
  CUcontext context;
  int64_t workspace_bytes;  // allocated for each call, as one more tensor after the caller's
  std::vector<Launch> launches;
};

struct Reader {
  at::IntArrayRef words;
  size_t position = 0;
  bool done() const { return position == words.size(); }
  int64_t next() { return words.at(position++); }
};

Parameter read_parameter(Reader& reader) {
  Parameter parameter{};
  parameter.kind = static_cast<Kind>(reader.next());
  parameter.value = reader.next();
  if (parameter.kind == kLiteral) return parameter;
  parameter.tensor = reader.next();
  if (parameter.kind == kPointer) return parameter;
  const int64_t itemsize = reader.next();  // copies move bits, so the size is all that matters of a type
  parameter.type = itemsize == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                   : itemsize == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  parameter.swizzle = static_cast<CUtensorMapSwizzle>(reader.next());
  // L2 may fetch ahead as far as the tile's row goes anyway. Further than that, a streaming kernel got 4% slower.
  const int64_t row_bytes = reader.next() * itemsize;
  parameter.promotion = row_bytes >= 256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  parameter.rank = reader.next();
  TORCH_CHECK(parameter.rank <= kMaxRank && itemsize <= 4, "bufops: a descriptor's rank or element is too large");
  for (cuuint32_t axis = 0; axis < parameter.rank; ++axis) {
    parameter.sizes[axis] = reader.next();
    parameter.byte_strides[axis] = reader.next() * itemsize;
    parameter.box[axis] = reader.next();
  }
  return parameter;
}

Launch read_launch(Reader& reader) {
  Launch launch{};
  launch.function = reinterpret_cast<CUfunction>(reader.next());
  CUlaunchConfig& config = launch.config;
  for (unsigned* field : {&config.gridDimX, &config.gridDimY, &config.gridDimZ, &config.blockDimX, &config.sharedMemBytes}) {
    *field = reader.next();
  }
  config.blockDimY = config.blockDimZ = 1;
  if (reader.next()) {
    // The kernel sets itself up while its predecessor ends, and waits for it before touching global memory.
    CUlaunchAttribute& overlap = launch.attributes.emplace_back();
    overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    overlap.value.programmaticStreamSerializationAllowed = 1;
  }
  if (const unsigned blocks = reader.next(); blocks > 1) {
    CUlaunchAttribute& cluster = launch.attributes.emplace_back();
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {blocks, 1, 1};
  }
  for (int64_t count = reader.next(); count > 0; --count) launch.parameters.push_back(read_parameter(reader));
  return launch;
}

using Key = c10::SmallVector<int64_t, 96>;

Key key_of(int64_t route, at::TensorList tensors) {
  Key key{route};
  for (const Tensor& tensor : tensors) {
    const int64_t misalignment = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16;
    key.append({tensor.get_device(), static_cast<int64_t>(tensor.scalar_type()), misalignment, tensor.dim()});
    key.append(tensor.sizes().begin(), tensor.sizes().end());
    key.append(tensor.strides().begin(), tensor.strides().end());
  }
  return key;
}

struct KeyHash {
  size_t operator()(const Key& key) const { return c10::hash<at::IntArrayRef>()(key); }
};

constexpr size_t kMaxPlans = 8192;  // ever new shapes must not grow memory without bound
std::mutex plans_mutex;
std::unordered_map<Key, std::shared_ptr<const Plan>, KeyHash> plans;

void encode(CUtensorMap& map, const Parameter& tiles, char* address) {
  const cuuint32_t element_strides[kMaxRank] = {1, 1, 1, 1, 1};
  DRIVER(cuTensorMapEncodeTiled, &map, tiles.type, tiles.rank, address, tiles.sizes, tiles.byte_strides + 1, tiles.box,
         element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, tiles.swizzle, tiles.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  // Drivers up to 13.1 can set a bit that is valid only for tensors of 128 KiB or more. Triton clears it too.
  static const bool driver_sets_bit = [] {
    int version;
    DRIVER(cuDriverGetVersion, &version);
    return version <= 13010;
  }();
  uint64_t last_byte = 0;
  for (cuuint32_t axis = 0; axis < tiles.rank; ++axis) last_byte += (tiles.sizes[axis] - 1) * tiles.byte_strides[axis];
  if (driver_sets_bit && last_byte + 1 < 128 * 1024) map.opaque[1] &= ~(uint64_t{1} << 21);
}

void run(const Launch& launch, at::ArrayRef<char*> addresses, CUstream stream) {
  union Value {
    CUtensorMap map;
    int64_t literal;  // little-endian, so a 32-bit parameter reads its low half
    char* pointer;
  };
  thread_local std::vector<Value> values;
  values.resize(std::max(values.size(), launch.parameters.size()));
  c10::SmallVector<void*, 128> arguments;
  for (const Parameter& parameter : launch.parameters) {
    Value& value = values[arguments.size()];
    arguments.push_back(&value);
    if (parameter.kind == kLiteral) {
      value.literal = parameter.value;
    } else if (parameter.kind == kPointer) {
      value.pointer = addresses.at(parameter.tensor) + parameter.value;
    } else {
      encode(value.map, parameter, addresses.at(parameter.tensor) + parameter.value);
    }
  }
  CUlaunchConfig config = launch.config;
  config.hStream = stream;
  config.attrs = const_cast<CUlaunchAttribute*>(launch.attributes.data());
  config.numAttrs = launch.attributes.size();
  DRIVER(cuLaunchKernelEx, &config, launch.function, arguments.data(), nullptr);
}

void run(const Plan& plan, at::TensorList tensors) {
  c10::SmallVector<char*, 16> addresses;
  for (const Tensor& tensor : tensors) addresses.push_back(static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())));
  Tensor workspace;
  if (plan.workspace_bytes) workspace = at::empty({plan.workspace_bytes}, tensors[0].options().dtype(at::kByte));
  addresses.push_back(workspace.defined() ? static_cast<char*>(workspace.data_ptr()) : nullptr);
  const CUstream stream = current_stream(tensors[0].get_device());
  const ContextGuard guard(plan.context);
  for (const Launch& launch : plan.launches) run(launch, addresses, stream);
}

// Returns false, having done nothing, if `route` has no plan for this geometry.
bool launch_known(int64_t route, at::TensorList tensors) {
  const Key key = key_of(route, tensors);
  std::shared_ptr<const Plan> plan;
  {
    const std::lock_guard lock(plans_mutex);
    const auto found = plans.find(key);
    if (found == plans.end()) return false;
    plan = found->second;
  }
  run(*plan, tensors);
  return true;
}

void launch_new(int64_t route, at::TensorList tensors, int64_t workspace_bytes, at::IntArrayRef words) {
  auto plan = std::make_shared<Plan>(Plan{primary_context(tensors.at(0).get_device()), workspace_bytes, {}});
  for (Reader reader{words}; !reader.done();) plan->launches.push_back(read_launch(reader));
  run(*plan, tensors);
  const std::lock_guard lock(plans_mutex);
  if (plans.size() >= kMaxPlans) plans.clear();
  plans[key_of(route, tensors)] = std::move(plan);
}

int64_t load_kernel(int64_t cubin_address, std::string name, int64_t shared_bytes, int64_t device) {
  const ContextGuard guard(primary_context(device));
  CUmodule module;
  CUfunction function;
  DRIVER(cuModuleLoadData, &module, reinterpret_cast<const void*>(cubin_address));
  DRIVER(cuModuleGetFunction, &function, module, name.c_str());
  DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(shared_bytes));
  return reinterpret_cast<int64_t>(function);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(bufops, library) {
  library.def("_launch_known(int route, Tensor[] tensors) -> bool", &launch_known);
  library.def("_launch_new(int route, Tensor[] tensors, int workspace_bytes, int[] plan) -> ()", &launch_new);
  library.def("_load_kernel(int cubin_address, str name, int shared_bytes, int device) -> int", &load_kernel);
}

}  // namespace bufops
