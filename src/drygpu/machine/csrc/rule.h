#pragma once

#include <cstdint>

// How one operator differs from "every tensor on one GPU, then the CPU's kernel". Mirrored by `Rule` in rule.py,
// which documents the fields. Dtype sets are masks over c10::ScalarType and test the operator's first tensor.
struct Rule {
  const char* cpu_scalars;  // argument names, each between commas
  const char* cpu_arguments;
  uint64_t judged_dtypes, widened_dtypes, substituted_dtypes;
  uint32_t cpu_results, wide_results;
  bool missing, direct, foreach, same_dtype, nondeterministic, resizes, blas, synchronizes, temporaries;
};
