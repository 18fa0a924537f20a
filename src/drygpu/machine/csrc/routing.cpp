// Registers the core's kernel in the place of a CUDA kernel.
#include <torch/library.h>

#include "core.h"
#include "rule.h"

namespace drygpu {

static std::optional<c10::OperatorHandle> find_operator(const std::string& name) {
  size_t dot = name.find('.');
  return c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)});
}

static torch::Library& library(const std::string& space, DispatchKey key) {
  static auto& libraries = *new std::map<std::pair<std::string, DispatchKey>, torch::Library>;
  return libraries.try_emplace({space, key}, torch::Library::IMPL, space, key, __FILE__, __LINE__).first->second;
}

// `layout` is the prefix that a dispatch key has before "CUDA" and "CPU".
static void route(const std::string& name, const std::string& layout, const Rule& rule) {
  auto op = find_operator(name);
  if (!op) return;
  QuietWarnings quiet;  // torch warns when a kernel is replaced
  auto boxed = std::make_unique<Kernel>(*op, c10::parseDispatchKey(layout + "CPU"), rule);
  auto unboxed = layout.empty() ? unboxed_kernel(*op, rule, boxed) : std::nullopt;
  library(name.substr(0, name.find(':')), c10::parseDispatchKey(layout + "CUDA"))
      .impl(name.c_str(), unboxed ? std::move(*unboxed) : torch::CppFunction::makeFromBoxedFunctor(std::move(boxed)));
}

}  // namespace drygpu
