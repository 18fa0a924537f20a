// A non-blocking copy from pinned memory reads its source when its stream gets there. Until the host has waited for
// that, the source must stay as it is. Its bytes are compared, so a write through numpy is seen too.
#include "core.h"

namespace drygpu {

struct Upload {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  const void* data;
  Access copy;
  uint64_t sample;
};

constexpr size_t kUploadsKept = 64;
static auto& g_uploads = *new std::vector<Upload>;  // oldest first
static std::atomic<bool> g_any_upload{false};

// Refilling a buffer changes it throughout, so a large one is sampled.
static uint64_t sample_of(const Access& range) {
  constexpr size_t kPieces = 64, kPiece = 1024;
  size_t size = range.end - range.begin;
  if (size <= kPieces * kPiece) return checksum(range.begin, size);
  uint64_t sum = 0;
  for (size_t piece = 0; piece < kPieces; piece++)
    sum = 31 * sum + checksum(range.begin + piece * (size - kPiece) / (kPieces - 1), kPiece);
  return sum;
}

static bool was_changed(const Upload& upload) {
  auto storage = upload.storage.lock();
  return storage && storage->data() == upload.data && sample_of(upload.copy) != upload.sample;
}

// Stops watching the uploads that `chosen` picks, and reports one whose source has changed.
template <class Choose>
static void review_uploads(Choose chosen) {
  if (C10_LIKELY(!g_any_upload.load(std::memory_order_relaxed))) return;
  std::vector<Upload> picked;
  {
    std::lock_guard lock(fork_safe_mutex<Upload>());
    std::erase_if(g_uploads, [](const Upload& upload) { return upload.storage.expired(); });
    std::ranges::copy_if(g_uploads, std::back_inserter(picked), chosen);
    std::erase_if(g_uploads, chosen);
    g_any_upload = !g_uploads.empty();
    // Under the lock, since another thread that has waited for the copy may refill the source once it is past here.
    std::erase_if(picked, [](const Upload& upload) { return !was_changed(upload); });
  }
  for (const Upload& upload : picked) ask("source_overwritten", {address_of(upload.copy.site)});
}

// Called before every copy between the host and a GPU. The streams order those among themselves.
static void review_uploads_of(const Tensor& host) {
  if (!g_any_upload.load(std::memory_order_relaxed) || !host.has_storage()) return;
  Access range = access_now(host, 0, nullptr);
  if (range.begin == range.end) {
    range.begin = static_cast<const char*>(host.storage().data());
    range.end = range.begin + host.storage().nbytes();
  }
  review_uploads([&](const Upload& upload) { return upload.copy.begin < range.end && range.begin < upload.copy.end; });
}

void review_finished_uploads() {
  if (!g_any_upload.load(std::memory_order_relaxed)) return;
  review_uploads([seen = host_clock()](const Upload& upload) { return covers(seen, upload.copy); });
}

static void note_upload(const Tensor& pinned, StreamSlot stream, const Site* site) {
  Access copy = access_now(pinned, stream, site);
  // A graph copies again at each replay, from whatever the source then holds.
  if (copy.begin == copy.end || !site || g_capturing[stream] || !has_values(pinned)) return;
  Upload upload{pinned.storage().getWeakStorageImpl(), pinned.storage().data(), copy, sample_of(copy)};
  std::lock_guard lock(fork_safe_mutex<Upload>());
  if (g_uploads.size() == kUploadsKept) g_uploads.erase(g_uploads.begin());
  g_uploads.push_back(std::move(upload));
  g_any_upload = true;
}

}  // namespace drygpu
