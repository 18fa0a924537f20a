// Writes down how this process ends. Its parent may be a shell or a `join()` that ignores the status, and Python
// cannot see its own status or a fatal signal. It is apart from the core, so that a process without torch can load it.
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ctime>

namespace {

constexpr int kFaults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
constexpr int kRequests[] = {SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGTRAP, SIGSYS};

char g_file[4096], g_none_lost[4096];
struct sigaction g_earlier[NSIG];
int g_instead_of_zero = 0;

// snprintf is not safe in a signal handler.
char* append(char* out, int64_t number, char separator) {
  if (number < 0) *out++ = '-';
  char digits[20];
  int count = 0;
  for (int64_t rest = std::abs(number); rest || !count; rest /= 10) digits[count++] = static_cast<char>('0' + rest % 10);
  while (count) *out++ = digits[--count];
  *out++ = separator;
  return out;
}

void write_end(int status, int sender) {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  char line[72];
  char* end = append(append(append(line, now.tv_sec * 1000000000LL + now.tv_nsec, ' '), status, ' '), sender, '\n');
  int file = open(g_file, O_WRONLY | O_CREAT | O_APPEND, 0600);
  if (file < 0 || write(file, line, static_cast<size_t>(end - line)) != end - line) unlink(g_none_lost);
  if (file >= 0) close(file);
}

void on_signal(int number, siginfo_t* info, void*) {
  write_end(-number, info->si_code == SI_USER ? info->si_pid : 0);
  sigaction(number, &g_earlier[number], nullptr);
  raise(number);
}

void catch_signal(int number, bool only_if_fatal) {
  sigaction(number, nullptr, &g_earlier[number]);
  if (only_if_fatal && g_earlier[number].sa_handler != SIG_DFL) return;
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  sigaction(number, &action, nullptr);
}

void on_status(int status, void*) {
  write_end(status & 255, 0);
  if (!(status & 255) && g_instead_of_zero) {
    std::fflush(nullptr);
    _exit(g_instead_of_zero);
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Call it again in a forked child, with the child's file.
void drygpu_watch_ending(const char* file, const char* none_lost) {
  bool first = !g_file[0];
  std::snprintf(g_file, sizeof g_file, "%s", file);
  std::snprintf(g_none_lost, sizeof g_none_lost, "%s", none_lost);
  if (!first) return;
  for (int number : kFaults) catch_signal(number, false);
  for (int number : kRequests) catch_signal(number, true);
#ifdef __GLIBC__
  on_exit(on_status, nullptr);
#else  // no other C library tells the status, so only the recorded errors and signals show a failure
  std::atexit([] { on_status(0, nullptr); });
#endif
}

void drygpu_exit_instead_of_zero(int status) { g_instead_of_zero = status; }

}  // extern "C"
#pragma GCC visibility pop
