// A stand-in accelerator with two devices. Its memory is the host's and its kernels are the CPU's,
// but PyTorch treats it as it does a GPU: autograd gives it threads, it has generators and events
// of its own, and an op refuses operands from two devices.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/set_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {

using at::Tensor;
constexpr auto KIND = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex COUNT = 2;

thread_local c10::DeviceIndex current = 0;
// The device's clock is no timer: a kernel takes a microsecond for each element that it gives.
std::atomic<int64_t> microseconds, waits, bytes_in_use, peak_bytes;

c10::Device resolved(c10::Device device) {
  return {KIND, device.has_index() ? device.index() : current};
}

// Memory

struct Block {
  void* data;
  size_t size;
};

c10::DataPtr allocate_on(c10::Device device, size_t size) {
  void* data = size ? std::aligned_alloc(64, (size + 63) / 64 * 64) : nullptr;
  TORCH_CHECK_WITH(OutOfMemoryError, data || !size, "Tried to allocate ", size, " bytes");
  peak_bytes = std::max<int64_t>(peak_bytes, bytes_in_use += size);
  auto release = [](void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    bytes_in_use -= block->size;
    std::free(block->data);
  };
  return {data, new Block{data, size}, release, device};
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return allocate_on({KIND, current}, size); }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} allocator;
REGISTER_ALLOCATOR(KIND, &allocator)

void refill(const c10::Storage& storage, const void* data, size_t copied, size_t size) {
  auto fresh = allocate_on(storage.device(), size);
  if (copied) std::memcpy(fresh.get(), data, copied);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

void lay_out_as(const Tensor& tensor, const Tensor& model) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      model.sizes(), model.strides(), model.storage_offset());
}

Tensor tensor_like(const Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), model.dtype());
  lay_out_as(made, model);
  made._set_conj(model.is_conj());
  made._set_neg(model.is_neg());
  return made;
}

// Random numbers. As on CUDA, a state is a seed and a count, which no CPU generator accepts.

struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {0, 0};

  explicit Generator(c10::Device device)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state[0];
  }
  void set_state(const c10::TensorImpl& given) override {
    TORCH_CHECK(given.is_cpu() && given.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state, given.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    c10::Storage storage({}, sizeof state, c10::GetCPUAllocator(), true);
    std::memcpy(storage.mutable_data(), state, sizeof state);
    auto made = c10::make_intrusive<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
        caffe2::TypeMeta::Make<uint8_t>());
    made->set_sizes_contiguous({sizeof state});
    return made;
  }
  Generator* clone_impl() const override {
    auto* twin = new Generator(device());
    std::memcpy(twin->state, state, sizeof state);
    return twin;
  }
  uint64_t next_seed() { return (state[0] * 1000003 + ++state[1]) * 0x9E3779B97F4A7C15 >> 32; }
};

const at::Generator& default_generator(int64_t index) {
  static auto* all = new std::array{at::make_generator<Generator>(c10::Device(KIND, 0)),
                                    at::make_generator<Generator>(c10::Device(KIND, 1))};
  return all->at(index);
}

// While it lives, the CPU's generator draws in the place of a device's.
struct Drawing {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor before = host.get_state();

  explicit Drawing(const at::Generator& source) {
    host.set_current_seed(source.get<Generator>()->next_seed());
  }
  ~Drawing() { host.set_state(before); }
};

// Kernels

// One call's tensors, each with a CPU tensor over the same memory.
struct HostViews {
  std::vector<std::pair<Tensor, Tensor>> pairs;

  Tensor on_host(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
    const auto& own = tensor.storage();
    c10::Storage storage({}, own.nbytes(), {const_cast<void*>(own.data()), c10::kCPU},
                         c10::GetCPUAllocator(), true);
    for (const auto& [seen, view] : pairs) {
      if (seen.is_same(tensor)) return view;
      if (seen.is_alias_of(tensor)) storage = view.storage();
    }
    return pairs.emplace_back(tensor, tensor_like(tensor, storage, c10::DispatchKey::CPU)).second;
  }

  void follow_resizes() {
    for (const auto& [tensor, view] : pairs) {
      const auto& storage = view.storage();
      if (storage.nbytes() != tensor.storage().nbytes())
        refill(tensor.storage(), storage.data(), storage.nbytes(), storage.nbytes());
      if (tensor.sizes() != view.sizes() || tensor.strides() != view.strides())
        lay_out_as(tensor, view);
    }
  }

  Tensor on_device(const Tensor& result, c10::Device device) {
    if (!result.defined()) return result;
    for (const auto& [tensor, view] : pairs)
      if (result.is_same(view)) return tensor;
    for (const auto& [tensor, view] : pairs)
      if (result.is_alias_of(view))
        return tensor_like(result, tensor.storage(), c10::DispatchKey::PrivateUse1);
    c10::Storage storage({}, 0, allocate_on(device, 0), &allocator, true);
    refill(storage, result.storage().data(), result.storage().nbytes(), result.storage().nbytes());
    return tensor_like(result, storage, c10::DispatchKey::PrivateUse1);
  }
};

c10::IValue map_tensors(const c10::IValue& item, const std::function<Tensor(const Tensor&)>& map) {
  if (item.isTensor()) return map(item.toTensor());
  if (!item.isTensorList() && !item.isOptionalTensorList()) return item;
  auto list = item.toList().copy();
  for (size_t at = 0; at < list.size(); at++) list.set(at, map_tensors(list.get(at), map));
  return list;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  HostViews views;
  std::optional<c10::Device> device;
  std::optional<at::Generator> generator;
  bool has_host_operand = false;
  for (auto item = stack->end() - op.schema().arguments().size(); item != stack->end(); item++) {
    if (item->isDevice()) {
      device = resolved(item->toDevice());
      *item = c10::Device(c10::kCPU);
    } else if (item->isGenerator()) {
      generator = item->toGenerator();
      TORCH_CHECK(generator->device().type() == KIND, "Expected a generator of the device");
      *item = c10::IValue();
    } else {
      bool is_indices = item->isOptionalTensorList();
      *item = map_tensors(*item, [&](const Tensor& tensor) {
        if (tensor.defined() && tensor.is_privateuseone()) {
          TORCH_CHECK(!device || device == tensor.device(), name, " got two devices");
          device = tensor.device();
        } else if (tensor.defined() && tensor.dim() && !is_indices) {
          has_host_operand = true;
        }
        return views.on_host(tensor);
      });
    }
  }
  TORCH_CHECK(device && !has_host_operand, "Expected all tensors to be on the same device: ", name);
  {
    std::optional<Drawing> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded))
      drawing.emplace(generator.value_or(default_generator(device->index())));
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  views.follow_resizes();
  bool computes = name.find("empty") == std::string::npos && name != "aten::resize_";
  const auto& returns = op.schema().returns();
  for (size_t at = 0; at < returns.size(); at++) {
    auto& item = (*stack)[stack->size() - returns.size() + at];
    const auto* alias = returns[at].alias_info();
    waits += item.isScalar() && name != "aten::is_set_to";
    item = map_tensors(item, [&](const Tensor& result) {
      if (computes && result.defined() && (!alias || alias->isWrite()))
        microseconds += result.numel();
      return views.on_device(result, *device);
    });
  }
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  HostViews views;
  waits += target.is_cpu();
  microseconds += target.numel();
  views.on_host(target).copy_(views.on_host(source));
  return target;
}

// The memory-efficient kernel where CUDA would take it, and else the composite one.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor&,
                         const std::optional<Tensor>&, double dropout, bool,
                         std::optional<double>, bool) {
  bool fits = query.dim() == 4 && key.dim() == 4 && query.size(1) == key.size(1);
  return fits && !dropout && query.scalar_type() != at::kDouble ? 2 : 0;
}

// Devices, streams and events

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return KIND; }
  c10::DeviceIndex deviceCount() const noexcept override { return COUNT; }
  c10::Device getDevice() const override { return {KIND, current}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current = resolved(device).index();
  }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {KIND, std::exchange(current, resolved(device).index())};
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolved(device));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { waits++; }
  void synchronizeDevice(c10::DeviceIndex) const override { waits++; }
  // An event is the clock's reading, plus one so that it is never null.
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(microseconds + 1);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return (reinterpret_cast<int64_t>(end) - reinterpret_cast<int64_t>(start)) / 1000.0;
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { waits++; }
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Runtime);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(resolved({KIND, index}));
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    refill(storage, storage.data(), std::min(size, storage.nbytes()), size);
  }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

auto on_host() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

}  // namespace

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose_attention)
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(on_host()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", copy_from);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  // These have a default for unknown devices, which would come before the fallback.
  for (auto* name : {"convolution", "convolution_backward", "native_layer_norm",
                     "native_group_norm"})
    library.impl(name, on_host());
}

TORCH_LIBRARY(standin, library) {
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
}

// Called through ctypes, since a trace would record an op.
extern "C" {
int64_t current_device() { return current; }
void set_device(int index) { current = index; }
int64_t wait_count() { return waits; }
int64_t memory_allocated() { return bytes_in_use; }
int64_t max_memory_allocated() { return peak_bytes; }
void reset_peak_memory_stats() { peak_bytes = bytes_in_use.load(); }
}
