// Part of keeper.cpp. A job may set LD_PRELOAD for an allocator, or start a child in an empty environment. The child
// could then overwrite files unseen, so each call that starts a program puts this library and its variables back.
#pragma once
#include <alloca.h>
#include <spawn.h>

namespace {

const char* value_in(const char* entry, const char* name) {
  size_t length = std::strlen(name);
  return !std::strncmp(entry, name, length) && entry[length] == '=' ? entry + length + 1 : nullptr;
}

// Calls `start` with the mended environment. It is made on the stack, because a child of `vfork` must not allocate.
auto with_keeper(char* const* given, auto start) {
  if (!g_library) return start(given);
  size_t count = 0;
  while (given && given[count]) ++count;
  char **mended = static_cast<char**>(alloca((count + 4) * sizeof(char*))), **end = mended;
  const char* others = "";
  bool has_store = false;  // it may be that of a run inside this one
  for (size_t i = 0; i < count; ++i) {
    has_store |= value_in(given[i], kStoreVariable) != nullptr;
    if (const char* libraries = value_in(given[i], "LD_PRELOAD"))
      others = libraries;
    else
      *end++ = given[i];
  }
  if (!has_store)
    for (char* entry : g_entries) *end++ = entry;
  const char* missing = std::strstr(others, g_library) ? "" : g_library;
  size_t size = sizeof "LD_PRELOAD=:" + std::strlen(others) + std::strlen(missing);
  *end = static_cast<char*>(alloca(size));
  std::snprintf(*end, size, "LD_PRELOAD=%s%s%s", others, *others && *missing ? ":" : "", missing);
  end[1] = nullptr;
  return start(mended);
}

// For the calls that can take no environment but the process's own.
void mend_own_environment() {
  if (!g_library) return;
  const char* others = std::getenv("LD_PRELOAD");
  if (char* both; !(others && std::strstr(others, g_library)) &&
                  asprintf(&both, "LD_PRELOAD=%s:%s", others ? others : "", g_library) > 0)
    putenv(both);
  if (!std::getenv(kStoreVariable))
    for (char* entry : g_entries) putenv(entry);
}

// Calls `start` with the arguments of an `execl` as an array. `rest` then stands behind their closing null.
int with_array(const char* first, va_list& rest, auto start) {
  va_list counted;
  va_copy(counted, rest);
  size_t count = 1;
  for (const char* each = first; each; each = va_arg(counted, char*)) ++count;
  va_end(counted);
  char** words = static_cast<char**>(alloca(count * sizeof(char*)));
  for (size_t i = 0; i < count; ++i) words[i] = i ? va_arg(rest, char*) : const_cast<char*>(first);
  return start(words);
}

}  // namespace

#define START(name, variables, ...) \
  NEXT(name);                       \
  return with_keeper(variables, [&](char* const* mended) { return next(__VA_ARGS__, mended); })

#define SPAWN(name)                                                                                                 \
  int name(pid_t* child, const char* path, const posix_spawn_file_actions_t* actions, const posix_spawnattr_t* how, \
           char* const words[], char* const variables[]) {                                                          \
    START(name, variables, child, path, actions, how, words);                                                       \
  }

#define WITH_LIST(name, call)                                                 \
  int name(const char* path, const char* first, ...) noexcept {               \
    va_list rest;                                                             \
    va_start(rest, first);                                                    \
    int status = with_array(first, rest, [&](char** words) { return call; }); \
    va_end(rest);                                                             \
    return status;                                                            \
  }

#pragma GCC visibility push(default)
extern "C" {

int execve(const char* path, char* const words[], char* const variables[]) noexcept {
  START(execve, variables, path, words);
}
int execvpe(const char* name, char* const words[], char* const variables[]) noexcept {
  START(execvpe, variables, name, words);
}
int fexecve(int file, char* const words[], char* const variables[]) noexcept { START(fexecve, variables, file, words); }
int execv(const char* path, char* const words[]) noexcept { return execve(path, words, environ); }
int execvp(const char* name, char* const words[]) noexcept { return execvpe(name, words, environ); }
WITH_LIST(execl, execv(path, words))
WITH_LIST(execlp, execvp(path, words))
WITH_LIST(execle, execve(path, words, va_arg(rest, char* const*)))
SPAWN(posix_spawn)
SPAWN(posix_spawnp)
int system(const char* command) {
  NEXT(system);
  mend_own_environment();
  return next(command);
}
FILE* popen(const char* command, const char* mode) {
  NEXT(popen);
  mend_own_environment();
  return next(command, mode);
}

}  // extern "C"
#pragma GCC visibility pop
