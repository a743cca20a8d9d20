// A request's whole way from the host, through an engine on a lane, and back to the host.
//
// The inputs are packed into pinned memory, so one copy takes them all, and another brings all the
// outputs. Once recorded, the copies and the kernels between them are one launch.

#ifndef TFTRT_EXT_OPS_CUDA_HOST_ROUND_TRIP_H_
#define TFTRT_EXT_OPS_CUDA_HOST_ROUND_TRIP_H_

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "tftrt_ext/ops/core/request.h"
#include "tftrt_ext/ops/cuda/lane.h"
#include "tftrt_ext/ops/engine/context.h"

namespace tftrt_ext {

// It belongs to one lane, and only that lane's holder may use it. What fails here is left to
// TensorFlow's stream, which finds the reason.
class HostRoundTrip {
 public:
  HostRoundTrip(const Segment& segment, std::unique_ptr<Context> context)
      : segment_(segment), context_(std::move(context)) {}
  HostRoundTrip(const HostRoundTrip&) = delete;
  ~HostRoundTrip();

  static size_t InputBytes(const Segment& segment, const Request& request);
  // Larger requests fill the GPU by themselves, and would make every lane hold much memory.
  static bool Suits(size_t input_bytes);

  bool HasShapes(const Shapes& shapes) const { return context_->HasShapes(shapes); }
  // Prepares for these shapes, which may have more rows than the request. Not after `Record`.
  bool Bind(const Shapes& shapes, const Request& request, Lane& lane);
  // Whether only a large lane has the scratch memory. Valid after `Bind`, even one that failed.
  bool NeedsLargeLane() const;
  // Returns once the request has its outputs.
  bool Run(Request& request, const Lane& lane);
  // After a run. False with no error means "try later".
  bool Record(std::string* error);

  static inline std::atomic<int64_t> runs{0};

 private:
  struct Side {
    // Gives an address to each tensor that the engine wants on the GPU.
    bool Place(std::vector<TftrtTensor>& tensors, Room::Kind kind, Lane& lane);
    char* Pinned(const TftrtTensor& tensor) const {
      return room->pinned + (static_cast<char*>(tensor.data) - room->memory);
    }

    std::shared_ptr<Room> room;
    size_t used = 0;
  };

  bool Enqueue(void* stream, std::string* error);
  bool Deliver(Request& request);

  const Segment& segment_;
  Side in_, out_;
  std::shared_ptr<Room> scratch_;
  std::unique_ptr<Context> context_;
  void* executable_ = nullptr;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_CUDA_HOST_ROUND_TRIP_H_
