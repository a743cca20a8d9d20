// The CPU, or one of TensorFlow's GPUs with its compute stream and its allocator.

#ifndef TFTRT_EXT_OPS_CUDA_DEVICE_H_
#define TFTRT_EXT_OPS_CUDA_DEVICE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "tftrt_ext/ops/cuda/cuda_driver.h"

namespace tftrt_ext {

// Devices are never destroyed, and are compared by address.
class Device {
 public:
  struct Allocator {
    void* self;
    void* (*allocate)(void* self, size_t size);  // Null when there is no room.
    void (*deallocate)(void* self, void* memory);
  };

  struct Free {
    void operator()(void* memory) const { place->DeallocateQueued(memory); }
    const Device* place;
  };
  // Owns what `AllocateQueued` gave.
  using Memory = std::unique_ptr<void, Free>;

  // What TensorRT asks of scratch memory and of its own allocations.
  static constexpr size_t kAlignment = 512;

  static Device& Cpu();
  // Null if the CUDA driver does not know the stream.
  static Device* Gpu(void* stream, const Allocator& allocator);

  // Makes the GPU's CUDA context current on this thread.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const Cuda* const cuda_;
  };

  bool is_gpu() const { return cuda_ != nullptr; }
  void* stream() const { return stream_; }
  int compute_capability() const { return compute_capability_; }  // 90 for 9.0.
  const std::string& model() const { return model_; }             // Such as "NVIDIA H200".

  // Memory that outlives a request, and that any stream may use at once.
  void* Allocate(size_t size);
  // `user` is a stream on which work with that memory may still be queued.
  void Deallocate(void* memory, void* user = nullptr);
  int64_t failed_allocations() const { return failed_allocations_; }

  // Memory for the work on the stream alone, as a tensor's is. Neither waits for the GPU.
  void* AllocateQueued(size_t size) const;
  void DeallocateQueued(void* memory) const { allocator_.deallocate(allocator_.self, memory); }

  // These are ordered on the stream. The host's buffer is free again when they return.
  bool Copy(void* to, const void* from, size_t size) const;
  bool Upload(void* to, const void* from, size_t size) const;
  bool Download(void* to, const void* from, size_t size) const;
  bool Synchronize() const;

 private:
  Device() = default;

  const Cuda* cuda_ = nullptr;
  void* context_ = nullptr;
  void* stream_ = nullptr;
  int compute_capability_ = 0;
  std::string model_ = "CPU";
  Allocator allocator_ = {};
  std::atomic<int64_t> failed_allocations_{0};
  std::mutex mutex_;
  std::unordered_map<void*, void*> unaligned_;
};

inline void* Align(void* memory) {
  return static_cast<char*>(memory) + -reinterpret_cast<uintptr_t>(memory) % Device::kAlignment;
}

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_CUDA_DEVICE_H_
