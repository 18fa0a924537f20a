// Preloaded into every process of a shortened run. Before a file that is older than the run is changed, replaced or
// removed, this puts it in the run's store; launch/kept_files.py hands it back. It sits below the C library's
// callers, so it sees shells, torch's C++ and Rust as well as Python. If a file cannot be kept, the call fails.
//
// Writes through a memory map or a FILE cannot be seen, so a file is copied as soon as it is opened for writing, while
// such copies stay within a budget. Beyond that only its name is stored, and it is copied at the first visible write.
// HDF5 marks a file's header whenever it opens it for writing, so a write to the header copies only the header.
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <tuple>

namespace {

// In bytes, for a whole run. It has room for logs and databases, and stops short of copying a large dataset.
constexpr off64_t kBudget = 1 << 30;
constexpr off64_t kHeader = 4096;
constexpr auto kClone = _IOW(0x94, 9, int);  // FICLONE, whose header clashes with the C library's

enum class Event {
  Opened,    // for writing, which may never come
  Marked,    // its header is about to change
  Changed,   // the file itself is about to change, so a second name for it would not keep it
  Unlinked,  // it is about to lose its name
};

constexpr const char *kStoreVariable = "DRYGPU_KEEP_IN", *kCacheVariable = "DRYGPU_KEEP_NONE_IN";
char g_store[PATH_MAX / 2], g_cache[PATH_MAX];
// For the children: NAME=value of both variables, and this library's path, which is null outside a run.
char* g_entries[2];
const char* g_library;

// Read at once, because a program may clear its environment.
__attribute__((constructor)) void read_settings() {
  std::ignore = write(-1, "", 0);  // looks up the real `write` now, which a signal handler could not do safely
  const char *store = std::getenv(kStoreVariable), *cache = std::getenv(kCacheVariable);
  if (store) std::snprintf(g_store, sizeof g_store, "%s", store);
  if (cache) std::snprintf(g_cache, sizeof g_cache, "%s/", cache);
  if (Dl_info self; store && cache && asprintf(&g_entries[0], "%s=%s", kStoreVariable, store) > 0 &&
                    asprintf(&g_entries[1], "%s=%s", kCacheVariable, cache) > 0 && dladdr(&g_library, &self))
    g_library = self.dli_fname;
}

struct File {
  int descriptor;
  File(int folder, const char* path, int flags)
      : descriptor(static_cast<int>(syscall(SYS_openat, folder, path, flags | O_CLOEXEC, 0600))) {}
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }
};

// A file's names in the store: `index` has its path, and `contents` and `header` have its old bytes.
struct Entry {
  File store{AT_FDCWD, g_store, O_RDONLY | O_DIRECTORY};
  char contents[64], index[80], header[80];
  explicit Entry(const struct statx& facts) {
    std::snprintf(contents, sizeof contents, "%u-%u-%llu", facts.stx_dev_major, facts.stx_dev_minor,
                  facts.stx_ino + 0ULL);
    std::snprintf(index, sizeof index, "%s.path", contents);
    std::snprintf(header, sizeof header, "%s.header", contents);
  }
  bool has(const char* name) const { return faccessat(store.descriptor, name, F_OK, 0) == 0; }
};

// When it was made, or where the file system does not say, last written.
auto birth(const struct statx& facts) {
  const auto& time = facts.stx_mask & STATX_BTIME ? facts.stx_btime : facts.stx_mtime;
  return std::tuple(time.tv_sec, time.tv_nsec);
}

bool describe(int descriptor, struct statx* facts) {
  return statx(descriptor, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, facts) == 0;
}

bool has_contents(int descriptor, struct statx* facts) {
  return describe(descriptor, facts) && S_ISREG(facts->stx_mode) && facts->stx_size;
}

bool is_disposable(const char* path) {
  for (const char* start : {"/proc/", "/sys/", "/dev/", static_cast<const char*>(g_cache)})
    if (*start && !std::strncmp(path, start, std::strlen(start))) return true;
  return std::strstr(path, "/__pycache__/") || std::strstr(path, "/.pytest_cache/") || std::strstr(path, g_store);
}

// Makes a file in the store with the times of the user's file. It appears whole, even if the process is killed.
bool add(int store, const char* name, const struct statx& facts, auto fill) {
  unlinkat(store, "part", 0);
  File part(store, "part", O_WRONLY | O_CREAT);
  if (!fill(part.descriptor)) {
    unlinkat(store, "part", 0);
    return false;
  }
  const timespec times[] = {{facts.stx_atime.tv_sec, facts.stx_atime.tv_nsec},
                            {facts.stx_mtime.tv_sec, facts.stx_mtime.tv_nsec}};
  futimens(part.descriptor, times);
  return renameat(store, "part", store, name) == 0;
}

// Takes `size` from the budget, if that much is left. The size of the file "spent" is the count.
bool spend(int store, off64_t size) {
  File spent(store, "spent", O_WRONLY | O_CREAT);
  off64_t total = lseek64(spent.descriptor, 0, SEEK_END) + size;
  return total <= kBudget && ftruncate64(spent.descriptor, total) == 0;
}

bool copy(const char* path, int to, const Entry& entry, const struct statx& facts, Event event) {
  File from(AT_FDCWD, path, O_RDONLY), header(entry.store.descriptor, entry.header, O_RDONLY);
  // A file system that shares blocks makes a clone at no cost.
  bool done = event == Event::Marked ? sendfile(to, from.descriptor, nullptr, kHeader) > 0
                                     : ioctl(to, kClone, from.descriptor) == 0;
  if (!done && event != Event::Marked && (event != Event::Opened || spend(entry.store.descriptor, facts.stx_size))) {
    ssize_t sent;
    do sent = sendfile(to, from.descriptor, nullptr, 1 << 30);
    while (sent > 0);
    done = sent == 0;
  }
  if (done && header.descriptor >= 0)
    done = lseek64(to, 0, SEEK_SET) == 0 && sendfile(to, header.descriptor, nullptr, kHeader) > 0;
  std::ignore = fchown(to, facts.stx_uid, facts.stx_gid);
  fchmod(to, facts.stx_mode & 0777);
  // Closing any descriptor of a file drops the process's locks on it, on which a database depends.
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  if (fcntl(from.descriptor, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK) from.descriptor = -1;
  return done;
}

// Not inlined, because a `write` in a signal handler may have no room on its stack for `path`.
[[gnu::noinline]] bool keep(int descriptor, const struct statx& facts, Event event) {
  char link[64], path[PATH_MAX] = {};
  std::snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (readlink(link, path, sizeof path - 1) < 0) return false;
  if (is_disposable(path)) return true;
  Entry entry(facts);
  int store = entry.store.descriptor;
  File marker(store, "start", O_RDONLY);
  struct statx start;
  if (!describe(marker.descriptor, &start)) return event == Event::Opened;  // the run must still write its records
  if (birth(facts) > birth(start) && !entry.has(entry.index)) return true;

  flock(marker.descriptor, LOCK_EX);  // another rank must not change the file while this one copies it
  bool was_opened = entry.has(entry.index);
  const char* name = event == Event::Marked ? entry.header : entry.contents;
  if (entry.has(entry.contents) || entry.has(name) || (was_opened && event == Event::Opened)) return true;
  auto write_path = [&](int to) { return write(to, path, std::strlen(path)) > 0; };
  if (!was_opened && !add(store, entry.index, facts, write_path)) return false;
  bool can_link = event == Event::Unlinked && facts.stx_nlink == 1 && !was_opened;
  if (can_link && linkat(AT_FDCWD, path, store, entry.contents, 0) == 0) return true;
  auto write_contents = [&](int to) { return copy(link, to, entry, facts, event); };
  return add(store, name, facts, write_contents) || event == Event::Opened;
}

bool keep(int folder, const char* path, Event event) {
  if (!*g_store) return true;
  File file(folder, path, O_PATH | (event == Event::Unlinked ? O_NOFOLLOW : 0));
  struct statx facts;
  if (!has_contents(file.descriptor, &facts)) return true;
  // Opening /dev/stdout leads to the file into which the user has sent the run's output.
  return (event == Event::Opened && is_disposable(path)) || keep(file.descriptor, facts, event);
}

bool may_open(int folder, const char* path, int flags) {
  if (flags & O_TRUNC) return keep(folder, path, Event::Changed);
  return (flags & O_ACCMODE) == O_RDONLY || keep(folder, path, Event::Opened);
}

bool may_open(const char* path, const char* mode) {
  return may_open(AT_FDCWD, path, *mode == 'w' ? O_TRUNC : *mode == 'a' || std::strchr(mode, '+') ? O_RDWR : O_RDONLY);
}

// Keeps a file that was too large to copy when it was opened. Without an `offset`, the write is at the file's position.
bool may_write(int descriptor, off64_t size = kHeader + 1, off64_t offset = -1) {
  struct statx facts;
  if (!*g_store || !has_contents(descriptor, &facts)) return true;
  Entry entry(facts);
  if (!entry.has(entry.index) || entry.has(entry.contents)) return true;
  if (offset < 0) offset = lseek64(descriptor, 0, SEEK_CUR);
  bool in_header = offset + size <= kHeader && facts.stx_size > kHeader && !(fcntl(descriptor, F_GETFL) & O_APPEND);
  return keep(descriptor, facts, in_header ? Event::Marked : Event::Changed);
}

bool may_empty(const char* path) { return keep(AT_FDCWD, path, Event::Changed); }
bool may_unlink(const char* path, int folder = AT_FDCWD) { return keep(folder, path, Event::Unlinked); }

}  // namespace

// Declares `next` as the C library's own function of this name.
#define NEXT(name) static const auto next = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

#include "keeper_children.h"

#define CALL_IF(allowed, failure, name, ...) \
  NEXT(name);                                \
  return (allowed) ? next(__VA_ARGS__) : failure

// The mode is there only if the file may be made.
#define MODE_AFTER(flags)                                                                         \
  va_list rest;                                                                                   \
  va_start(rest, flags);                                                                          \
  mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
  va_end(rest)

// The C library has each of these twice: as it is, and with 64 after its name. `__open_2` is the fortified `open`.
#define WITH_SUFFIX(N)                                                                                                 \
  int open##N(const char* path, int flags, ...) {                                                                      \
    MODE_AFTER(flags);                                                                                                 \
    CALL_IF(may_open(AT_FDCWD, path, flags), -1, open##N, path, flags, mode);                                          \
  }                                                                                                                    \
  int openat##N(int folder, const char* path, int flags, ...) {                                                        \
    MODE_AFTER(flags);                                                                                                 \
    CALL_IF(may_open(folder, path, flags), -1, openat##N, folder, path, flags, mode);                                  \
  }                                                                                                                    \
  int __open##N##_2(const char* path, int flags) { return open##N(path, flags, 0); }                                   \
  int __openat##N##_2(int folder, const char* path, int flags) { return openat##N(folder, path, flags, 0); }           \
  FILE* fopen##N(const char* path, const char* mode) { CALL_IF(may_open(path, mode), nullptr, fopen##N, path, mode); } \
  FILE* freopen##N(const char* path, const char* mode, FILE* stream) {                                                 \
    CALL_IF(may_open(path, mode), nullptr, freopen##N, path, mode, stream);                                            \
  }                                                                                                                    \
  int creat##N(const char* path, mode_t mode) { CALL_IF(may_empty(path), -1, creat##N, path, mode); }                  \
  int truncate##N(const char* path, off##N##_t size) noexcept {                                                        \
    CALL_IF(may_empty(path), -1, truncate##N, path, size);                                                             \
  }                                                                                                                    \
  int ftruncate##N(int file, off##N##_t size) noexcept { CALL_IF(may_write(file), -1, ftruncate##N, file, size); }     \
  int fallocate##N(int file, int mode, off##N##_t at, off##N##_t size) {                                               \
    CALL_IF(may_write(file), -1, fallocate##N, file, mode, at, size);                                                  \
  }                                                                                                                    \
  ssize_t pwrite##N(int file, const void* bytes, size_t size, off##N##_t at) {                                         \
    CALL_IF(may_write(file, size, at), -1, pwrite##N, file, bytes, size, at);                                          \
  }                                                                                                                    \
  ssize_t pwritev##N(int file, const iovec* parts, int count, off##N##_t at) {                                         \
    CALL_IF(may_write(file), -1, pwritev##N, file, parts, count, at);                                                  \
  }                                                                                                                    \
  ssize_t sendfile##N(int to, int from, off##N##_t* at, size_t size) noexcept {                                        \
    CALL_IF(may_write(to), -1, sendfile##N, to, from, at, size);                                                       \
  }

#pragma GCC visibility push(default)
extern "C" {

WITH_SUFFIX()
WITH_SUFFIX(64)
ssize_t write(int file, const void* bytes, size_t size) {
  CALL_IF(may_write(file, size), -1, write, file, bytes, size);
}
ssize_t writev(int file, const iovec* parts, int count) { CALL_IF(may_write(file), -1, writev, file, parts, count); }
ssize_t pwritev64v2(int file, const iovec* parts, int count, off64_t at, int flags) {
  CALL_IF(may_write(file), -1, pwritev64v2, file, parts, count, at, flags);
}
ssize_t copy_file_range(int from, off64_t* from_at, int to, off64_t* to_at, size_t size, unsigned flags) {
  CALL_IF(may_write(to), -1, copy_file_range, from, from_at, to, to_at, size, flags);
}
int unlink(const char* path) noexcept { CALL_IF(may_unlink(path), -1, unlink, path); }
int remove(const char* path) noexcept { CALL_IF(may_unlink(path), -1, remove, path); }
int unlinkat(int folder, const char* path, int flags) noexcept {
  CALL_IF(may_unlink(path, folder), -1, unlinkat, folder, path, flags);
}
int rename(const char* from, const char* to) noexcept { CALL_IF(may_unlink(to), -1, rename, from, to); }
int renameat(int here, const char* from, int there, const char* to) noexcept {
  CALL_IF(may_unlink(to, there), -1, renameat, here, from, there, to);
}
int renameat2(int here, const char* from, int there, const char* to, unsigned flags) noexcept {
  CALL_IF(flags || may_unlink(to, there), -1, renameat2, here, from, there, to, flags);
}

}  // extern "C"
#pragma GCC visibility pop
