// A segment, a backend and a device: all that it takes to build and load that segment's plans.

#ifndef TFTRT_EXT_OPS_CORE_RECIPE_H_
#define TFTRT_EXT_OPS_CORE_RECIPE_H_

#include <memory>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

#include "tftrt_ext/ops/core/backend.h"
#include "tftrt_ext/ops/core/bundle.h"
#include "tftrt_ext/ops/core/device.h"

namespace tftrt_ext {

struct Recipe {
  std::shared_ptr<const Bundle> bundle;
  const Segment& segment;
  Backend backend;
  Device& device;

  // `timings_path` is a file for the timing cache, or "" for the one in the cache folder.
  std::optional<std::string> Build(const Profile& profile, const std::string& timings_path,
                                   bool will_load, std::string* error) const;

  // Fills `inputs` and `outputs` with the types and places that the engine wants.
  void* Load(std::string_view plan, std::vector<TftrtTensor>* inputs,
             std::vector<TftrtTensor>* outputs, std::string* error) const;

  std::string Target() const { return backend.Target(device, segment.options); }
};

// Views of the bindings, with no data.
std::vector<TftrtTensor> TensorsOf(const std::vector<Binding>& bindings);

// Shared while building or loading. Those may synchronize the whole GPU, which CUDA refuses
// while any stream is being captured, so a capture holds it alone.
std::shared_mutex& DeviceWideWork();

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_CORE_RECIPE_H_
