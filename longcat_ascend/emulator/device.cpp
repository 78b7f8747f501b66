// The part of the "npu" device that torch accepts only from C++: allocators, views and the stream interface.
// Device memory is host memory. Launches and the ordering of streams are handled in Python.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <map>
#include <mutex>

namespace {
using at::Tensor;
constexpr auto NPU = c10::DeviceType::PrivateUse1;
constexpr size_t MiB = 1 << 20, POISON_TILE = 16 * MiB, GRANULE = 512;
constexpr int POISON = 0xFF;  // NaN or -1, so that a read of torch.empty shows
constexpr int SIDE_STREAMS = 32;

int64_t device_count, capacity, allocated, peak;
bool poisoning, capturing;
c10::DeviceIndex current_index;
thread_local c10::StreamId current_stream;
c10::Device current_device() { return {NPU, current_index}; }

// ---- Address ranges ----

auto& lock = *new std::recursive_mutex;  // never destroyed, like the tables: tensors outlive static destructors
using Ranges = std::map<uintptr_t, size_t>;
auto &device_ranges = *new Ranges, &pinned_ranges = *new Ranges, &mapped_ranges = *new Ranges;

void add(Ranges& ranges, const void* start, size_t size) {
  std::lock_guard hold(lock);
  ranges[uintptr_t(start)] = size;
}
bool remove(Ranges& ranges, const void* start) {
  std::lock_guard hold(lock);
  return ranges.erase(uintptr_t(start));
}
// Where the range that holds this address ends, or 0.
uintptr_t end_of(const Ranges& ranges, uintptr_t address) {
  std::lock_guard hold(lock);
  auto range = ranges.upper_bound(address);
  if (range == ranges.begin()) return 0;
  --range;
  return address < range->first + range->second ? range->first + range->second : 0;
}

// ---- Host memory that costs no RAM until it is written ----

char* map_zeros(void* at, size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* start = mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  TORCH_CHECK(start != MAP_FAILED, "the host refused to map ", size, " bytes for the emulated NPU");
  return static_cast<char*>(start);
}

void map_poison(char* start, size_t size) {
  static const int tile = [] {
    int file = memfd_create("poison", MFD_CLOEXEC);
    TORCH_CHECK(write(file, std::string(POISON_TILE, char(POISON)).data(), POISON_TILE) == POISON_TILE);
    return file;
  }();
  for (size_t done = 0; done < size; done += POISON_TILE)
    TORCH_CHECK(MAP_FAILED != mmap(start + done, std::min(POISON_TILE, size - done), PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, tile, 0));
}

c10::DataPtr fresh_memory(size_t size) {
  // Mapping is slower than filling, but graphs keep their buffers, and most graphs are never replayed.
  const size_t lazy_from = !poisoning ? MiB / 64 : capturing ? MiB / 4 : 4 * MiB;
  if (size < lazy_from) {
    auto data = c10::GetDefaultCPUAllocator()->allocate(size);
    if (size) memset(data.get(), poisoning ? POISON : 0, size);
    return data;
  }
  char* start = map_zeros(nullptr, size);
  if (poisoning) map_poison(start, size);
  return c10::InefficientStdFunctionContext::makeDataPtr(start, [size](void* p) { munmap(p, size); }, c10::kCPU);
}

// Zero a contiguous host tensor by handing its whole pages back to the system.
void zero_lazily(const Tensor& host) {
  const uintptr_t page = getpagesize(), start = uintptr_t(host.data_ptr()), end = start + host.nbytes();
  const uintptr_t first = std::min(end, (start + page - 1) / page * page), last = std::max(first, end / page * page);
  memset(host.data_ptr(), 0, first - start);
  if (last > first) map_zeros(reinterpret_cast<void*>(first), last - first);
  memset(reinterpret_cast<void*>(last), 0, end - last);
}

// ---- Device memory ----

// A host storage, charged to the device for as long as a device tensor uses it.
struct Block {
  const c10::Storage host;
  const void* const start = host.data();
  const int64_t charge = (host.nbytes() + GRANULE - 1) / GRANULE * GRANULE;
  const bool in_graph_pool = capturing;

  explicit Block(c10::Storage storage) : host(std::move(storage)) {
    std::lock_guard hold(lock);
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + charge <= capacity, "NPU out of memory. Tried to allocate ",
                     charge / MiB, " MiB with ", allocated / MiB, " of ", capacity / MiB,
                     " MiB in use. The emulator's --memory sets the size of a device.");
    peak = std::max(peak, allocated += charge);
    add(device_ranges, start, charge);
  }
  ~Block() {
    std::lock_guard hold(lock);
    allocated -= charge;
    remove(device_ranges, start);
  }
};
void release_block(void* block) { delete static_cast<Block*>(block); }
c10::DataPtr charge(const c10::Storage& host, c10::Device device) {
  return {host.mutable_data(), new Block(host), release_block, device};
}

struct DeviceMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    return charge(c10::Storage({}, size, fresh_memory(size), c10::GetDefaultCPUAllocator(), true), current_device());
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} device_memory;

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* start = calloc(size + 1, 1);
    TORCH_CHECK(start, "the host has no ", size, " bytes to pin");
    add(pinned_ranges, start, size + 1);
    return {start, start, [](void* p) { remove(pinned_ranges, p), free(p); }, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} pinned_memory;

Tensor laid_out_like(const Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

const Block* block_of(const Tensor& tensor) { return tensor.storage().data_ptr().cast_context<Block>(release_block); }

// The same bytes as a CPU tensor. All aliases of one allocation share one storage object.
Tensor host_alias(const Tensor& tensor) {
  auto* block = block_of(tensor);
  return laid_out_like(tensor, block ? block->host : tensor.storage(), c10::DispatchKey::CPU);
}

// Hand a CPU kernel's fresh output over to the device.
Tensor adopt(const Tensor& host) {
  c10::Storage storage({}, host.storage().nbytes(), charge(host.storage(), current_device()), &device_memory, true);
  return laid_out_like(host, std::move(storage), c10::DispatchKey::PrivateUse1);
}

const c10::DispatchKeySet npu_keys(c10::DispatchKey::PrivateUse1);
Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &device_memory, npu_keys, c10::dtype_or_default(dtype), format);
}
Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &device_memory, npu_keys, c10::dtype_or_default(dtype));
}
// Pinned memory starts as zeros. Writing them again would make vLLM's token table cost a GiB of RAM.
Tensor host_zeros(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                  std::optional<at::Device> device, std::optional<bool> pinned) {
  Tensor tensor = at::detail::empty_cpu(size, dtype, layout, device, pinned, std::nullopt);
  if (!pinned.value_or(false) && tensor.nbytes()) memset(tensor.data_ptr(), 0, tensor.nbytes());
  return tensor;
}
void metadata_only(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// ---- Streams and events: each call goes on to streams.py, and an event holds whatever that returns ----

c10::IValue call(const char* name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack.empty() ? c10::IValue() : stack[0];
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, current_device(), id); }
  static c10::IValue& mark(void* event) { return *static_cast<c10::IValue*>(event); }

  c10::DeviceType type() const override { return NPU; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return current_device(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count, "there is no ", device, ": the emulator's --devices is ", device_count);
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = current_device();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device) const noexcept override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override {
    static std::atomic<int> made;
    return stream(1 + made++ % SIDE_STREAMS);
  }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return stream(std::exchange(current_stream, next.id()));
  }
  bool queryStream(const c10::Stream& s) const override { return call("npu_emulator::query_stream", {s.id()}), true; }
  void synchronizeStream(const c10::Stream& s) const override { call("npu_emulator::synchronize_stream", {s.id()}); }
  void synchronizeDevice(c10::DeviceIndex) const override { call("npu_emulator::synchronize_device", {}); }

  void record(void** event, const c10::Stream& s, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new c10::IValue;
    mark(*event) = call("npu_emulator::record_event", {s.id()});
  }
  void block(void* event, const c10::Stream& s) const override {
    if (event) call("npu_emulator::wait_event", {s.id(), mark(event)});
  }
  bool queryEvent(void* event) const override {
    if (event) call("npu_emulator::query_event", {mark(event)});
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event) call("npu_emulator::synchronize_event", {mark(event)});
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<c10::IValue*>(event); }
  double elapsedTime(void*, void*, c10::DeviceIndex) const override { return 0; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* p) const override { return end_of(pinned_ranges, uintptr_t(p)); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};
}  // namespace

// CANN's calls for host memory that kernels read in place. This library takes the name libascendcl.so.
extern "C" {
constexpr int ACL_SUCCESS = 0, ACL_ERROR_INVALID_PARAM = 100000;
int aclrtMallocHost(void** start, size_t size) {
  add(pinned_ranges, *start = map_zeros(nullptr, size), size);
  return ACL_SUCCESS;
}
int aclrtFreeHost(void* start) {
  const uintptr_t end = end_of(pinned_ranges, uintptr_t(start));
  if (!remove(pinned_ranges, start)) return ACL_ERROR_INVALID_PARAM;
  return munmap(start, end - uintptr_t(start));
}
int aclrtHostRegisterV2(void* start, uint64_t size, uint32_t) {
  if (!size || uintptr_t(start) % 4096 || end_of(mapped_ranges, uintptr_t(start))) return ACL_ERROR_INVALID_PARAM;
  add(mapped_ranges, start, size);
  return ACL_SUCCESS;
}
int aclrtHostGetDevicePointer(void* host, void** device, uint32_t) {
  *device = host;
  return end_of(mapped_ranges, uintptr_t(host)) ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM;
}
int aclrtHostUnregister(void* start) { return remove(mapped_ranges, start) ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM; }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  for (auto* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
                     "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&metadata_only>());
}

TORCH_LIBRARY_IMPL(aten, CPU, m) { m.impl("zeros", host_zeros); }

TORCH_LIBRARY(npu_emulator, m) {
  c10::SetAllocator(NPU, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("configure", [](int64_t devices, int64_t bytes, bool poison) {
    device_count = devices, capacity = bytes, poisoning = poison;
  });
  for (auto* schema : {"record_event(int stream) -> int[]", "wait_event(int stream, int[] mark) -> ()",
                       "query_event(int[] mark) -> ()", "synchronize_event(int[] mark) -> ()",
                       "query_stream(int stream) -> ()", "synchronize_stream(int stream) -> ()",
                       "synchronize_device() -> ()"})
    m.def(schema);  // implemented in streams.py
  m.def("host_alias", host_alias);
  m.def("adopt", adopt);
  m.def("zero_lazily", zero_lazily);
  m.def("current_stream", []() -> int64_t { return current_stream; });
  m.def("set_capturing", [](bool value) { capturing = value; });
  m.def("outside_graph_pool", [](const Tensor& tensor) { return tensor.numel() && !block_of(tensor)->in_graph_pool; });
  m.def("allocated", [] { return allocated; });
  m.def("peak", [] { return peak; });
  m.def("reset_peak", [] { peak = allocated; });
  m.def("reachable_until", [](int64_t address) -> int64_t {
    return std::max(end_of(device_ranges, address), end_of(mapped_ranges, address));
  });
}
