// Loaded under the NVIDIA driver's name before anything asks for the real one, which is therefore never opened:
// whatever bypasses the virtual devices finds a machine without GPUs.
#pragma GCC visibility push(default)
extern "C" {

constexpr int kNoDevice = 100;

int cuInit(unsigned) { return kNoDevice; }

int cuDeviceGetCount(int* count) {
  *count = 0;
  return kNoDevice;
}

int cuDriverGetVersion(int* version) {
  *version = 0;
  return 0;
}

}  // extern "C"
#pragma GCC visibility pop
