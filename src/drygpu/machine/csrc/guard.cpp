// torch's interface to devices, streams and events. Autograd and torch.accelerator come through here.
#include <chrono>

#include "core.h"

namespace drygpu {

struct Guard final : compat::GuardInterface {
  struct Event {
    Clock clock;
    std::chrono::steady_clock::time_point time;
    DeviceIndex device;
  };

  static c10::Stream stream(Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kCuda, resolve(device.index())}, id);
  }
  static StreamSlot slot(const c10::Stream& stream) { return slot_of(resolve(stream.device_index()), stream.id()); }

  // The host is about to block on a device. Collectives that were only posted must finish first.
  static void drain(DeviceIndex index) {
    check_usable(index);
    ask("synchronize", {index});
  }

  c10::DeviceType type() const override { return kCuda; }
  DeviceIndex deviceCount() const noexcept override { return static_cast<DeviceIndex>(device_count()); }
  Device getDevice() const override { return {kCuda, t_device}; }
  void setDevice(Device device) const override { set_device(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.index() >= 0 && device.index() < device_count()) t_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(Device device) const noexcept(kStreamsNoexcept) override {
    return stream(device, t_stream[resolve(device.index())]);
  }
  c10::Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  // Priorities run from 0 down. Each has a pool, whose streams are handed out in turn.
  c10::Stream getNewStream(Device device, int priority) const override {
    static std::atomic<unsigned> handed_out[kMaxGpus][kPriorities];
    int pool = -std::clamp(priority, 1 - kPriorities, 0);
    return stream(device, 1 + pool * kStreamsPerPool + handed_out[resolve(device.index())][pool]++ % kStreamsPerPool);
  }
  c10::Stream getStreamFromGlobalPool(Device device, bool urgent) const override {
    return getNewStream(device, urgent ? 1 - kPriorities : 0);
  }
  c10::Stream exchangeStream(c10::Stream next) const noexcept(kStreamsNoexcept) override {
    c10::Stream previous = getStream(next.device());
    t_stream[previous.device_index()] = static_cast<uint8_t>(slot(next) % kStreamsPerGpu);
    return previous;
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(static_cast<uintptr_t>(stream.id() ? slot(stream) : 0));
  }
  bool isStreamCapturing(const c10::Stream& stream) const override { return g_capturing[slot(stream)]; }
  bool queryStream(const c10::Stream& stream) const override {
    check_usable(stream.device_index());
    host_waits(slot(stream));  // a program that is told that the work is done may read its results
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    debug_sync(slot(stream));
    drain(stream.device_index());
    host_waits(slot(stream));
  }
  void synchronizeDevice(const DeviceIndex index) const override {
    DeviceIndex device = resolve(index);
    refuse_if_capturing(current_stream(device));
    drain(device);
    host_waits_for_device(device);
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    note_recorded_stream(pointer, stream);
  }
  void waitStream(const c10::Stream& waiter, const c10::Stream& source) const override {
    stream_waits(slot(waiter), slot(source));
  }

  void record(void** handle, const c10::Stream& stream, const DeviceIndex index, const c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "Event device ", static_cast<int>(index),
                " does not match recording stream's device ", static_cast<int>(stream.device_index()), ".");
    if (!*handle) *handle = new Event;
    *static_cast<Event*>(*handle) = {end_epoch(slot(stream)), std::chrono::steady_clock::now(), stream.device_index()};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) stream_waits(slot(stream), static_cast<Event*>(event)->clock);
  }
  bool queryEvent(void* event) const override {
    if (event) host_waits(static_cast<Event*>(event)->clock);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event) drain(static_cast<Event*>(event)->device);
    queryEvent(event);
  }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    if (static_cast<Event*>(start)->device != static_cast<Event*>(end)->device)
      throw_cuda_error(400, "invalid resource handle");
    return std::chrono::duration<double, std::milli>(static_cast<Event*>(end)->time - static_cast<Event*>(start)->time)
        .count();
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

}  // namespace drygpu
