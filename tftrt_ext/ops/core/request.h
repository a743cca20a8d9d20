// One call of an engine node, as the runtime sees it.

#ifndef TFTRT_EXT_OPS_CORE_REQUEST_H_
#define TFTRT_EXT_OPS_CORE_REQUEST_H_

#include <string>
#include <vector>

#include "tftrt_ext/ops/cuda/device.h"
#include "tftrt_ext/ops/engine/backend_api.h"

namespace tftrt_ext {

struct HostTensor {
  int32_t dtype = 0;
  std::vector<int64_t> dims;
  std::string bytes;
};

// What a request does when its engine is due for a check against the original ops.
enum class Checks {
  kSkipped,     // The caller wants this engine's outputs, right or wrong.
  kMade,        // `RunOriginalOps` works.
  kLeftToOp,    // The caller turns to the op next.
  kImpossible,  // The graph does not say which ops those are.
};

class Request {
 public:
  enum class Reference {
    kGiven,
    kRefused,     // The original ops raise an error for this request.
    kUnrunnable,  // They do for any request, as where TensorFlow lacks a kernel.
  };

  // An engine with a guard has one more output than its segment.
  // Both give memory on the device, and fail when there is no room. An empty output's is null.
  virtual bool AllocateOutput(size_t index, const int64_t* dims, int rank, void** data) = 0;
  // Valid for the work that this request queues.
  virtual void* AllocateTemporary(size_t size) = 0;
  // Takes the place of `AllocateOutput` where a round trip ends on the host.
  virtual bool AllocateHostOutput(size_t, const int64_t*, int, void**) { return false; }
  // Called once the engine is queued, and before any output is read.
  virtual bool FinishOutputs() { return true; }
  // One that has been allocated.
  virtual TftrtTensor Output(size_t index) = 0;
  virtual Reference RunOriginalOps(std::vector<HostTensor>*) { return Reference::kUnrunnable; }

  Device* device = nullptr;
  // Of the segment's types. Each says whether it is on the host, as shape inputs always are.
  const TftrtTensor* inputs = nullptr;
  // The inputs are on the host, and stay there until the caller has the outputs there too. So the
  // work need not be on the device's stream.
  bool is_round_trip = false;
  Checks checks = Checks::kSkipped;
  // The caller can wait for a guard on the GPU itself. It must if `pending_guard` is then set.
  bool can_wait = false;
  const void* pending_guard = nullptr;
  // What the backend said, if it failed.
  std::string error;

 protected:
  ~Request() = default;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_CORE_REQUEST_H_
