// Finds the user's innermost expression on this thread's Python stack, without the GIL: a thread that is inside
// torch cannot change its own frames. Frame layout changes with each CPython minor, so this is a library of its
// own, and frames.py has a slower way for where it does not build.
#define Py_BUILD_CORE
#include <Python.h>
#if PY_VERSION_HEX >= 0x030E0000 || defined(Py_GIL_DISABLED)
#error "the frame layout of this Python is not known"
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif
#include <pthread.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "site.h"

namespace {

#if PY_VERSION_HEX >= 0x030B0000
using Frame = _PyInterpreterFrame;
Frame* caller(Frame* frame) { return frame->previous; }
int offset(Frame* frame) { return _PyInterpreterFrame_LASTI(frame) * 2; }
#else
using Frame = PyFrameObject;
Frame* caller(Frame* frame) { return frame->f_back; }
int offset(Frame* frame) { return frame->f_lasti * 2; }
#endif

#if PY_VERSION_HEX >= 0x030D0000
Frame* innermost(PyThreadState* thread) { return thread->current_frame; }
PyCodeObject* code_of(Frame* frame) { return PyCode_Check(frame->f_executable) ? _PyFrame_GetCode(frame) : nullptr; }
#elif PY_VERSION_HEX >= 0x030B0000
Frame* innermost(PyThreadState* thread) { return thread->cframe->current_frame; }
PyCodeObject* code_of(Frame* frame) { return frame->f_code; }
#else
Frame* innermost(PyThreadState* thread) { return thread->frame; }
PyCodeObject* code_of(Frame* frame) { return frame->f_code; }
#endif

std::mutex g_mutex;
auto& g_rules = *new std::vector<std::pair<std::string, bool>>;
auto& g_seen = *new std::vector<const Site*>;

struct File {
  std::string characters;  // as the str object stores them
  std::string path;
  bool is_users;
};

std::string utf8(PyObject* text) {
  std::string out;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); i++) {
    Py_UCS4 c = PyUnicode_READ_CHAR(text, i);
    int extra = (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
    out += static_cast<char>(extra ? (0xFF80 >> extra) | (c >> 6 * extra) : c);
    while (extra--) out += static_cast<char>(0x80 | (c >> 6 * extra & 0x3F));
  }
  return out;
}

const File* intern_file(PyObject* name, std::string_view characters) {
  static auto& files = *new std::map<std::string, File>;
  std::string path = utf8(name);
  std::lock_guard lock(g_mutex);
  auto [entry, is_new] = files.try_emplace(path, File{std::string(characters), path, true});
  for (size_t i = 0; is_new && i < g_rules.size(); i++) {
    if (("\n" + path).find(g_rules[i].first) == std::string::npos) continue;
    entry->second.is_users = g_rules[i].second;
    break;
  }
  return &entry->second;
}

const Site* intern_site(const File* file, PyCodeObject* code, int at) {
  static auto& sites = *new std::map<std::tuple<const File*, int, int, int, int>, Site>;
  Site site{file->path.c_str(), -1, -1, -1, -1};
#if PY_VERSION_HEX >= 0x030B0000
  PyCode_Addr2Location(code, at, &site.line, &site.column, &site.end_line, &site.end_column);
#else
  site.line = PyCode_Addr2Line(code, at);
#endif
  if (site.line <= 0) site.line = code->co_firstlineno;
  std::lock_guard lock(g_mutex);
  auto [entry, is_new] = sites.try_emplace({file, site.line, site.column, site.end_line, site.end_column}, site);
  if (is_new) g_seen.push_back(&entry->second);
  return &entry->second;
}

// No reference can be taken without the GIL, so an address may come back as another object. The caches
// therefore confirm a file by its text, and a site by its file and by the code's line table.
struct Caches {
  const File* files[256];
  struct {
    PyCodeObject* code;
    const File* file;
    PyObject* lines;
    Py_ssize_t lines_size;
    int first_line, at;
    const Site* site;
  } sites[512];
};

const File* file_of(Caches& caches, PyObject* name) {
  std::string_view characters(static_cast<const char*>(PyUnicode_DATA(name)),
                              PyUnicode_GET_LENGTH(name) * PyUnicode_KIND(name));
  const File*& file = caches.files[(reinterpret_cast<uintptr_t>(name) >> 4) % 251];
  if (!file || file->characters != characters) file = intern_file(name, characters);
  return file;
}

const Site* site_of(Caches& caches, const File* file, PyCodeObject* code, int at) {
  auto& entry = caches.sites[((reinterpret_cast<uintptr_t>(code) >> 4) + at / 2) % 509];
  PyObject* lines = code->co_linetable;
  if (entry.code != code || entry.at != at || entry.file != file || entry.lines != lines ||
      entry.lines_size != Py_SIZE(lines) || entry.first_line != code->co_firstlineno)
    entry = {code, file, lines, Py_SIZE(lines), code->co_firstlineno, at, intern_site(file, code, at)};
  return entry.site;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void drygpu_add_file_rule(const char* text, bool is_users) {
  if (g_rules.empty()) pthread_atfork([] { g_mutex.lock(); }, [] { g_mutex.unlock(); }, [] { g_mutex.unlock(); });
  g_rules.emplace_back(text, is_users);
}

// The sites that have been read so far, by number. Null after the last.
const Site* drygpu_seen_site(size_t number) {
  std::lock_guard lock(g_mutex);
  return number < g_seen.size() ? g_seen[number] : nullptr;
}

const Site* drygpu_read_frames() {
  static thread_local Caches caches;
  PyThreadState* thread = PyGILState_GetThisThreadState();
  for (Frame* frame = thread ? innermost(thread) : nullptr; frame; frame = caller(frame)) {
    PyCodeObject* code = code_of(frame);
    if (!code) continue;
    if (const File* file = file_of(caches, code->co_filename); file->is_users)
      return site_of(caches, file, code, offset(frame));
  }
  return nullptr;
}

}  // extern "C"
#pragma GCC visibility pop
