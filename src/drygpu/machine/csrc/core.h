// What the files of the core offer one another. They are compiled as one unit, since each would otherwise
// spend most of its time reading the same torch headers.
#pragma once
#define AT_PER_OPERATOR_HEADERS

#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "compat.h"
#include "site.h"

// In a unit this large the compiler stops inlining early, even torch's accessors. So a function that every operator
// runs has all its calls inlined, except those to functions that are marked as rare.
#define DRYGPU_HOT [[gnu::flatten]]
#define DRYGPU_RARE [[gnu::noinline]]

namespace drygpu {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;

constexpr auto kCuda = c10::DeviceType::CUDA;
constexpr int kMaxGpus = 64;

// A GPU's streams by id: the default one, a pool for each priority, and then those made outside torch.
// cuda/streams.py has the same numbers.
constexpr int kPriorities = 4, kStreamsPerPool = 32, kExternalStreams = 64;
constexpr int kStreamsPerGpu = 1 + kPriorities * kStreamsPerPool + kExternalStreams;

// A mutex that a forked child finds unlocked. Only for objects that live as long as the process.
template <class Owner>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static int once =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

// ---- python.cpp: policy lives in Python, and the core asks for it off the fast path

// Python implementations are registered under this key, which no tensor carries.
constexpr auto kPythonKey = DispatchKey::TESTING_ONLY_GenericWrapper;
DRYGPU_RARE IValue ask(const char* question, const std::vector<IValue>& arguments);
IValue list(c10::ArrayRef<IValue> values);
// Throws if the answer is a pair of an exception class's name and a message.
DRYGPU_RARE void throw_if_refusal(const IValue& answer);
const Site* here();
inline IValue address_of(const Site* site) { return reinterpret_cast<int64_t>(site); }

// ---- devices.cpp

int device_count();
DeviceIndex current_device();
DeviceIndex resolve(DeviceIndex index);  // -1 is the current device; refuses an invalid ordinal
void set_device(DeviceIndex index);
DRYGPU_RARE [[noreturn]] void throw_cuda_error(int code, const char* text);
[[noreturn]] void throw_device_assert(DeviceIndex index);  // and every later use of the device does too
void check_usable(DeviceIndex index);
bool thread_used_gpu();

// ---- streams.cpp

using StreamSlot = uint16_t;  // a device and one of its streams

// Bytes [begin, end) of a block were touched by a stream, during one of its epochs.
struct Access {
  const char *begin = nullptr, *end = nullptr;
  const Site* site = nullptr;
  uint32_t epoch = 0;
  StreamSlot stream = 0;
};

struct Block;
StreamSlot current_stream(DeviceIndex index);
Access access_now(const Tensor& tensor, StreamSlot stream, const Site* site);
void note_access(const Tensor& tensor, Block& block, bool writes, const Site* site);
void stream_waits(StreamSlot waiter, StreamSlot source);
void host_waits(StreamSlot stream);
bool syncs_are_watched(StreamSlot stream);
void debug_sync(StreamSlot stream);  // before the host waits: an error in sync debug mode and in graph capture

// ---- marks.cpp

// Python's tokens for what has gone into a block's numbers, or 0.
struct Marks {
  int64_t overflow = 0;  // the operator that made its inf or NaN from finite numbers
  int64_t cut = 0;       // a collective that passes no gradient back
};

// ---- reuse.cpp

// The latest use of a block by another stream than the one that allocated it.
struct Loan {
  Access use;
  const Site* made;
  bool inherited;  // from the tensor that had this memory before
};

void note_allocation(Block& block);
DRYGPU_RARE void note_stream_use(Block& block, const Access& now);
void note_recorded_stream(const c10::DataPtr& pointer, const c10::Stream& stream);
DRYGPU_RARE void note_free(const Block& block);  // of one that has a loan
void forget_freed_blocks();

// ---- uploads.cpp

void review_finished_uploads();

// ---- allocator.cpp

struct Extent;

// Under --shapes-only, what a storage holds. Made-up values are stand-ins, or were computed from some.
enum class Values : uint8_t { kReal, kMadeUp, kHollow };

// What a block is for, by the numbers of `ROLES` in findings.py.
using Role = uint8_t;
constexpr Role kActivations = 0, kWeights = 1;

// GPU memory: host memory, and what is known about it.
struct Block {
  c10::DataPtr host;
  c10::Storage lent;  // owns the memory instead, once a CPU tensor may outlive the block
  size_t requested = 0, size = 0;
  Extent* extent = nullptr;  // its place in the pool
  uint64_t number = 0;       // in the order of allocation
  int64_t stack = 0;         // Python's token for the stack that allocated it, while history is recorded
  Block *previous = nullptr, *next = nullptr;
  const Site* site = nullptr;
  std::atomic<int64_t> deferred{0};  // Python's token for a collective that has yet to fill it, or 0
  int64_t overwritten = 0;           // Python's token for the CUDA graph whose next run took its memory, or 0
  Marks marks;
  std::unique_ptr<Loan> loan;
  uint64_t recorded = 0;  // a bit for each stream that record_stream has named
  StreamSlot home = 0;    // the stream that allocated it
  Access write, read;
  DeviceIndex device = 0;
  Values values = Values::kReal;
  Role role = kActivations;
  bool large_and_real = false;  // when it was allocated
};

compat::AllocatorInterface* gpu_allocator();
c10::DataPtr relabel(c10::DataPtr host, size_t bytes, DeviceIndex device, const Site* site);
Block* block_of(const c10::StorageImpl& storage);  // null for empty and borrowed memory
void refuse_if_hopeless(size_t bytes, DeviceIndex device);
void reserve_blas_workspace(DeviceIndex device);
Device device_of_pointer(const void* pointer);

// ---- host_memory.cpp

c10::DataPtr allocate_host(size_t bytes, const Site* site);
const Site* host_site(const c10::DataPtr& pointer);
extern constinit thread_local DeviceIndex t_computing_for;  // the GPU whose kernel this thread is running, or -1
extern constinit thread_local bool t_computes;              // it is inside a kernel, where no tensor is hollow

// ---- values.cpp

Values* values_of(const c10::DataPtr& pointer);

// ---- pinned.cpp

c10::Allocator* pinned_allocator();
bool is_pinned(const void* pointer);
void note_copy_to_host(const Tensor& pinned, StreamSlot stream, const Site* site);
void forget_finished_copies();

// ---- generator.cpp

const at::Generator& default_generator(DeviceIndex index);
at::Generator new_generator(DeviceIndex index);
uint64_t draw_seed(const at::Generator& gpu);
void fill_keep_mask(bool* mask, size_t count, double keep, uint64_t seed);
at::Generator host_generator(const at::Generator& gpu);

// ---- call.cpp

Tensor host_view(const Tensor& tensor);
Tensor lend_to_host(const Tensor& tensor);
Tensor take_from_host(const Tensor& tensor, DeviceIndex device);

// ---- backward.cpp

void note_saved_tensor_hooks();

}  // namespace drygpu
