// A CUDA generator's state is a seed and an offset. Each random operator hashes the pair into a CPU generator
// and advances the offset, so saving, restoring and seeding behave as on CUDA, and the numbers are not the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "core.h"

namespace drygpu {

static uint64_t splitmix(uint64_t& state) {
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

struct GpuGenerator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  };
  std::shared_ptr<State> state = std::make_shared<State>();  // shared by graph-safe copies

  explicit GpuGenerator(DeviceIndex index) : GeneratorImpl({kCuda, index}, c10::DispatchKeySet(DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return state->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state->offset = offset;
  }
  uint64_t get_offset() const override { return state->offset; }

  void set_state(const c10::TensorImpl& saved) override {
    at::detail::check_rng_state(saved);
    auto bytes = static_cast<size_t>(saved.numel());
    TORCH_CHECK(bytes == sizeof(State) || bytes == sizeof(uint64_t), "RNG state is wrong size");
    uint64_t words[2] = {};
    std::memcpy(words, saved.data(), bytes);
    set_current_seed(words[0]);
    set_offset(words[1]);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto saved = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(saved.mutable_data_ptr(), state.get(), sizeof(State));
    return saved.getIntrusivePtr();
  }

  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
    state = static_cast<GpuGenerator&>(*other).state;
  }
  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    auto twin = c10::make_intrusive<GpuGenerator>(device_.index());
    twin->state = state;
    return twin;
  }
  GpuGenerator* clone_impl() const override {
    auto* copy = new GpuGenerator(device_.index());
    *copy->state = *state;
    return copy;
  }
};

at::Generator new_generator(DeviceIndex index) { return at::make_generator<GpuGenerator>(index); }

const at::Generator& default_generator(DeviceIndex index) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (DeviceIndex device = 0; device < device_count(); device++) all->emplace_back(new_generator(device)).seed();
    return all;
  }();
  return generators[resolve(index)];
}

uint64_t draw_seed(const at::Generator& gpu) {
  TORCH_CHECK(gpu.device().is_cuda(), "Expected a 'cuda' device type for generator but found '", gpu.device().type(),
              "'");
  auto* generator = gpu.get<GpuGenerator>();
  std::lock_guard lock(generator->mutex_);
  uint64_t seed = generator->state->seed;
  uint64_t mixed = splitmix(seed) ^ generator->state->offset;
  generator->state->offset += 4;
  return splitmix(mixed);
}

// Dropout's mask, several times faster than the CPU's bernoulli_, which otherwise dominates small transformers.
void fill_keep_mask(bool* mask, size_t count, double keep, uint64_t seed) {
  auto threshold = static_cast<uint64_t>(keep * 0x1p32);
  for (size_t i = 0; i + 1 < count; i += 2) {
    uint64_t bits = splitmix(seed);
    mask[i] = (bits >> 32) < threshold;
    mask[i + 1] = (bits & UINT32_MAX) < threshold;
  }
  if (count % 2) mask[count - 1] = (splitmix(seed) >> 32) < threshold;
}

at::Generator host_generator(const at::Generator& gpu) {
  // The engine's own seeding keeps 32 bits, which a long run would repeat.
  uint64_t seed = draw_seed(gpu);
  at::mt19937_data_pod data{seed, 1, true, 0, {}};
  for (auto& word : data.state_) word = static_cast<uint32_t>(splitmix(seed));
  at::Generator host = at::detail::createCPUGenerator();
  at::mt19937 engine = host.get<at::CPUGeneratorImpl>()->engine();
  engine.set_data(data);
  host.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return host;
}

}  // namespace drygpu
