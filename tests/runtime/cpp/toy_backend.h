// A backend for testing the cache with no library behind it. It negates one vector of 32-bit
// integers, and checks the promises that the runtime makes to every backend.

#ifndef TESTS_RUNTIME_CPP_TOY_BACKEND_H_
#define TESTS_RUNTIME_CPP_TOY_BACKEND_H_

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "tests/runtime/cpp/toy_cuda.h"
#include "tftrt_ext/ops/core/host.h"
#include "tftrt_ext/ops/core/support.h"
#include "tftrt_ext/ops/cuda/device.h"

#define CHECK(condition)                                                       \
  do {                                                                         \
    if (!(condition)) {                                                        \
      std::fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                            \
    }                                                                          \
  } while (false)

namespace toy {

inline std::atomic<int> builds{0}, engines{0}, waiting{0};
inline std::atomic<int64_t> scratch_bytes{0};
inline std::atomic<bool> hold_builds{false}, hold_runs{false};
inline std::atomic<bool> refuse_all{false}, refuse_ranges{false}, exhaust_memory{false};

struct Engine {
  std::vector<int64_t> bounds;  // Each profile's lowest and highest size.
  std::atomic<int> contexts{0};
};

struct Context {
  Engine& engine;
  int64_t low, high;
  int64_t size = -1;
  std::atomic<bool> busy{false};
};

inline void WaitWhile(const std::atomic<bool>& flag) {
  if (!flag) return;
  ++waiting;
  while (flag) std::this_thread::yield();
  --waiting;
}

inline std::vector<int64_t> tuned_lengths;  // Of each build whose input has a second axis.
inline int64_t refused_length = 0;

inline int32_t Build(const TftrtSpec* spec, const TftrtSink* plan, const TftrtSink* error) {
  ++builds;
  WaitWhile(hold_builds);
  const int64_t range[] = {spec->ranges[0].min[0], spec->ranges[0].max[0]};
  if (spec->ranges[0].count > 1) {
    tuned_lengths.push_back(spec->ranges[0].opt[1]);
    if (tuned_lengths.back() == refused_length) return false;
  }
  if (exhaust_memory) tftrt_ext::Device::Cpu().Allocate(SIZE_MAX);
  if (refuse_all || exhaust_memory || (refuse_ranges && range[0] != range[1])) {
    tftrt_ext::Write(error, "the toy refuses");
    return false;
  }
  plan->write(plan->self, range, sizeof(range));
  return true;
}

inline void* Load(TftrtSpec* spec, const void* plan, size_t size, const TftrtSink*) {
  std::vector<int64_t> bounds(size / sizeof(int64_t));
  std::memcpy(bounds.data(), plan, size);
  spec->inputs[0].dtype = spec->outputs[0].dtype = tftrt_ext::kInt32;
  spec->inputs[0].on_host = spec->outputs[0].on_host = !spec->device;
  ++engines;
  return new Engine{bounds};
}

inline void* CreateContext(void* handle, int32_t profile, const TftrtSink*) {
  Engine& engine = *static_cast<Engine*>(handle);
  ++engine.contexts;
  return new Context{engine, engine.bounds.at(2 * profile), engine.bounds.at(2 * profile + 1)};
}

inline int32_t Reshape(void* handle, const TftrtTensor* inputs, TftrtTensor* outputs,
                       int64_t* scratch_size, const TftrtSink*) {
  Context& context = *static_cast<Context*>(handle);
  outputs[0].dims[0] = context.size = inputs[0].dims[0];
  CHECK(context.low <= context.size && context.size <= context.high);
  *scratch_size = scratch_bytes;
  return true;
}

inline int32_t Enqueue(void* handle, const TftrtTensor* inputs, const TftrtTensor* outputs, void*,
                       int64_t, void* stream, const TftrtSink*) {
  Context& context = *static_cast<Context*>(handle);
  CHECK(!context.busy.exchange(true) && context.size == inputs[0].dims[0]);
  WaitWhile(hold_runs);
  const auto kernel = [size = context.size, from = inputs[0].data, to = outputs[0].data] {
    for (int64_t i = 0; i < size; ++i) {
      static_cast<int32_t*>(to)[i] = -static_cast<const int32_t*>(from)[i];
    }
  };
  stream ? static_cast<void>(Queue(stream, kernel)) : kernel();
  context.busy = false;
  return true;
}

inline void ReleaseContext(void* handle) {
  Context* context = static_cast<Context*>(handle);
  CHECK(!context->busy);
  --context->engine.contexts;
  delete context;
}

inline void ReleaseEngine(void* handle) {
  CHECK(static_cast<Engine*>(handle)->contexts == 0);
  delete static_cast<Engine*>(handle);
  --engines;
}

inline const TftrtBackend kBackend = {
    "toy", "toy", "1.0.0",       false,   false,   false,   false,          true,          false,
    Build, Load,  CreateContext, nullptr, Reshape, Enqueue, ReleaseContext, ReleaseEngine, nullptr};
inline const TftrtBackend kGpuBackend = [] {
  TftrtBackend backend = kBackend;
  backend.on_gpu = true;
  backend.portable_plans = false;
  return backend;
}();
inline const TftrtHost kHost = {[](const char* name, const TftrtSink*) {
                                  return std::strcmp(name, "tensorrt") ? &kBackend : &kGpuBackend;
                                },
                                nullptr, nullptr};

}  // namespace toy

#endif  // TESTS_RUNTIME_CPP_TOY_BACKEND_H_
