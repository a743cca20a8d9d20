// A stream beside TensorFlow's, with memory of its own, on which one request runs from start to
// end.

#ifndef TFTRT_EXT_OPS_CUDA_LANE_H_
#define TFTRT_EXT_OPS_CUDA_LANE_H_

#include <bitset>
#include <chrono>
#include <memory>

#include "tftrt_ext/ops/cuda/device.h"

namespace tftrt_ext {

// Memory on a GPU, and for inputs and outputs as much pinned memory on the host.
struct Room {
  enum Kind { kInputs, kOutputs, kScratch };

  explicit Room(Device& device) : device(device) {}
  Room(const Room&) = delete;
  ~Room();

  Device& device;
  size_t size = 0;
  char* memory = nullptr;
  char* pinned = nullptr;
};

// Holds one of a GPU's lanes, and must leave no work on it. The GPU's context must be current.
class Lane {
 public:
  static constexpr size_t kCount = 8;
  // The first lanes are large: they take requests with much scratch memory too. Those fill the GPU
  // by themselves, so two are enough for one's copies to overlap another's kernels.
  static constexpr size_t kLargeCount = 2;
  using Set = std::bitset<kCount>;

  // Waits for one: for as long as `patience` allows, for one of those preferred. The lowest is
  // taken, so that few threads need few contexts and little memory.
  Lane(Device& device, Set preferred, std::chrono::microseconds patience, bool large = false);
  Lane(const Lane&) = delete;
  ~Lane();

  size_t number() const { return number_; }
  // Null if CUDA refused to make it.
  void* stream() const;

  // All engines share the lane's largest, which goes with the last of them. Null without memory.
  std::shared_ptr<Room> GetRoom(Room::Kind kind, size_t size);

 private:
  struct Pool;

  Device& device_;
  Pool& pool_;
  size_t number_ = 0;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_CUDA_LANE_H_
