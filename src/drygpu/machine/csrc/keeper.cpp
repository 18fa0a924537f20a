// Preloaded into every process of a shortened run. Before a file that is older than the run is emptied, replaced or
// removed, this puts it in the run's store; launch/kept_files.py hands it back. It sits below the C library's
// callers, so it sees shells, torch's C++ and Rust as well as Python. If a file cannot be kept, the call fails.
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <tuple>

namespace {

char g_store[PATH_MAX / 2], g_cache[PATH_MAX];

// Read at once, because a program may clear its environment.
__attribute__((constructor)) void read_settings() {
  if (const char* store = std::getenv("DRYGPU_KEEP_IN")) std::snprintf(g_store, sizeof g_store, "%s", store);
  if (const char* cache = std::getenv("DRYGPU_KEEP_NONE_IN")) std::snprintf(g_cache, sizeof g_cache, "%s/", cache);
}

struct File {
  int descriptor;
  File(int folder, const char* path, int flags)
      : descriptor(static_cast<int>(syscall(SYS_openat, folder, path, flags | O_CLOEXEC, 0600))) {}
  ~File() {
    if (descriptor >= 0) close(descriptor);
  }
};

// When it was made, or where the file system does not say, last written.
auto birth(const struct statx& facts) {
  const auto& time = facts.stx_mask & STATX_BTIME ? facts.stx_btime : facts.stx_mtime;
  return std::tuple(time.tv_sec, time.tv_nsec);
}

bool describe(int descriptor, struct statx* facts) {
  return statx(descriptor, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, facts) == 0;
}

bool is_disposable(const char* path) {
  for (const char* start : {"/proc/", "/sys/", "/dev/", static_cast<const char*>(g_cache)})
    if (*start && !std::strncmp(path, start, std::strlen(start))) return true;
  return std::strstr(path, "/__pycache__/") || std::strstr(path, "/.pytest_cache/") || std::strstr(path, g_store);
}

bool copy(const char* path, int store, const char* name) {
  File from(AT_FDCWD, path, O_RDONLY), to(store, name, O_WRONLY | O_CREAT | O_TRUNC);
  ssize_t sent;
  do sent = sendfile(to.descriptor, from.descriptor, nullptr, 1 << 30);
  while (sent > 0);
  return sent == 0;
}

// `emptied`: the file itself is about to change, so a second name for it would not do.
bool keep(int folder, const char* given, bool emptied) {
  if (!*g_store) return true;
  File file(folder, given, O_PATH | (emptied ? 0 : O_NOFOLLOW));
  struct statx facts, start;
  if (!describe(file.descriptor, &facts) || !S_ISREG(facts.stx_mode) || !facts.stx_size) return true;
  char link[64], path[PATH_MAX] = {}, name[64], index[80];
  std::snprintf(link, sizeof link, "/proc/self/fd/%d", file.descriptor);
  if (readlink(link, path, sizeof path - 1) < 0) return false;
  if (is_disposable(path)) return true;
  File store(AT_FDCWD, g_store, O_RDONLY | O_DIRECTORY), marker(store.descriptor, "start", O_RDONLY);
  if (!describe(marker.descriptor, &start)) return false;
  if (birth(facts) > birth(start)) return true;

  flock(marker.descriptor, LOCK_EX);  // another rank must not empty the file while this one copies it
  std::snprintf(name, sizeof name, "%u-%u-%llu", facts.stx_dev_major, facts.stx_dev_minor, facts.stx_ino + 0ULL);
  std::snprintf(index, sizeof index, "%s.path", name);
  if (faccessat(store.descriptor, index, F_OK, 0) == 0) return true;
  bool linked = !emptied && facts.stx_nlink == 1 && linkat(AT_FDCWD, path, store.descriptor, name, 0) == 0;
  if (!linked && !copy(path, store.descriptor, name)) return false;
  File list(store.descriptor, index, O_WRONLY | O_CREAT);
  return write(list.descriptor, path, std::strlen(path)) > 0;
}

bool may_open(int folder, const char* path, int flags) { return !(flags & O_TRUNC) || keep(folder, path, true); }

}  // namespace

#define NEXT(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))
#define CALL_IF(allowed, failure, name, ...) \
  static const auto next = NEXT(name);       \
  return (allowed) ? next(__VA_ARGS__) : failure

// The mode is there only if the file may be made.
#define MODE_AFTER(flags)                                                                    \
  va_list rest;                                                                              \
  va_start(rest, flags);                                                                     \
  mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0; \
  va_end(rest)

#define OPEN(name)                                                        \
  int name(const char* path, int flags, ...) {                            \
    MODE_AFTER(flags);                                                    \
    CALL_IF(may_open(AT_FDCWD, path, flags), -1, name, path, flags, mode); \
  }
#define OPEN_AT(name)                                                          \
  int name(int folder, const char* path, int flags, ...) {                     \
    MODE_AFTER(flags);                                                         \
    CALL_IF(may_open(folder, path, flags), -1, name, folder, path, flags, mode); \
  }
#define FOPEN(name) \
  FILE* name(const char* path, const char* mode) { CALL_IF(*mode != 'w' || keep(AT_FDCWD, path, true), nullptr, name, path, mode); }

#pragma GCC visibility push(default)
extern "C" {

OPEN(open)
OPEN(open64)
OPEN_AT(openat)
OPEN_AT(openat64)
FOPEN(fopen)
FOPEN(fopen64)
int creat(const char* path, mode_t mode) { CALL_IF(keep(AT_FDCWD, path, true), -1, creat, path, mode); }
int unlink(const char* path) noexcept { CALL_IF(keep(AT_FDCWD, path, false), -1, unlink, path); }
int remove(const char* path) noexcept { CALL_IF(keep(AT_FDCWD, path, false), -1, remove, path); }
int unlinkat(int folder, const char* path, int flags) noexcept {
  CALL_IF(keep(folder, path, false), -1, unlinkat, folder, path, flags);
}
int rename(const char* from, const char* to) noexcept { CALL_IF(keep(AT_FDCWD, to, false), -1, rename, from, to); }
int renameat(int here, const char* from, int there, const char* to) noexcept {
  CALL_IF(keep(there, to, false), -1, renameat, here, from, there, to);
}
int renameat2(int here, const char* from, int there, const char* to, unsigned flags) noexcept {
  CALL_IF(flags || keep(there, to, false), -1, renameat2, here, from, there, to, flags);
}
int truncate(const char* path, off_t size) noexcept { CALL_IF(keep(AT_FDCWD, path, true), -1, truncate, path, size); }
int truncate64(const char* path, off64_t size) noexcept {
  CALL_IF(keep(AT_FDCWD, path, true), -1, truncate64, path, size);
}

}  // extern "C"
#pragma GCC visibility pop
