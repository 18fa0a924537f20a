// Quick passes over a tensor's bytes, for the warnings.
#include <bit>
#include <cstring>

#include "core.h"

namespace drygpu {

// Every warning that rests on values asks this first. Under --shapes-only no floating tensor has values that count,
// because the mark of made-up ones is lost in numpy and between processes.
static bool has_values(const Tensor& tensor) {
  if (!tensor.has_storage() || tensor.is_nested() || tensor.unsafeGetTensorImpl()->is_python_dispatch()) return false;
  const c10::DataPtr& pointer = tensor.unsafeGetTensorImpl()->unsafe_storage().data_ptr();
  if (C10_LIKELY(!g_hollow_above)) return pointer.get();
  Values* values = values_of(pointer);
  return pointer.get() && !is_floating(tensor.scalar_type()) && (!values || *values == Values::kReal);
}

// Tells apart bytes that differ by accident, at the speed of memory: its four lanes do not wait for one another.
static uint64_t checksum(const char* bytes, size_t size) {
  auto mix = [](uint64_t sum, uint64_t word) { return std::rotl((sum ^ word) * 0x9E3779B97F4A7C15u, 29); };
  std::array<uint64_t, 4> lanes{1, 2, 3, 4};
  auto add = [&](const char* row) {
    for (uint64_t& lane : lanes) {
      uint64_t word;
      std::memcpy(&word, row, sizeof word);
      lane = mix(lane, word);
      row += sizeof word;
    }
  };
  size_t whole_rows = size - size % sizeof lanes;
  for (size_t at = 0; at < whole_rows; at += sizeof lanes) add(bytes + at);
  char rest[sizeof lanes] = {};
  std::memcpy(rest, bytes + whole_rows, size - whole_rows);
  add(rest);
  return mix(mix(mix(mix(size, lanes[0]), lanes[1]), lanes[2]), lanes[3]);
}

// In inf and NaN every bit of the exponent is set, so adding one to it carries into the sign's place.
template <class Bits>
static bool exponents_are_finite(const Tensor& packed, Bits exponent) {
  const auto* numbers = reinterpret_cast<const Bits*>(access_now(packed, 0, nullptr).begin);
  auto one = static_cast<Bits>(exponent & -exponent);
  Bits carried = 0;
  for (int64_t i = 0, count = packed.numel(); i < count; i++)
    carried |= static_cast<Bits>((numbers[i] & exponent) + one);
  return !(carried >> (8 * sizeof(Bits) - 1));
}

// Integers, and numbers that cannot be read, count as finite.
static bool is_finite(const Tensor& tensor) {
  if (!tensor.is_floating_point() || !tensor.numel() || !has_values(tensor)) return true;
  if (!tensor.is_non_overlapping_and_dense()) return is_finite(host_view(tensor).contiguous());
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return exponents_are_finite<uint16_t>(tensor, 0x7C00);
    case at::kBFloat16:
      return exponents_are_finite<uint16_t>(tensor, 0x7F80);
    case at::kFloat:
      return exponents_are_finite<uint32_t>(tensor, 0x7F80'0000);
    case at::kDouble:
      return exponents_are_finite<uint64_t>(tensor, 0x7FF0'0000'0000'0000);
    default:
      return true;
  }
}

}  // namespace drygpu
