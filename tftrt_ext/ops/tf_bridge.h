// What the kernels share: TensorFlow's devices and types in the runtime's terms.

#ifndef TFTRT_EXT_OPS_TF_BRIDGE_H_
#define TFTRT_EXT_OPS_TF_BRIDGE_H_

#include <iterator>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>

#include "tensorflow/core/framework/op_kernel.h"
#include "tftrt_ext/ops/bundle/registry.h"

namespace tftrt_ext {

namespace tf = ::tensorflow;

inline constexpr char kEngineOp[] = "TftrtExt>TRTEngineOp";
// On an engine node that was moved to the host, it names the device on which its engines run.
inline constexpr char kEngineDevice[] = "_engine_device";

// The runtime's device for the one that a kernel is placed on, or that `kEngineDevice` names.
absl::Status GetDevice(tf::OpKernelConstruction* construction, Device** device);

inline tf::DataType FromOnnx(int32_t dtype) {
  static constexpr tf::DataType kTypes[] = {
      tf::DT_INVALID,    tf::DT_FLOAT,    tf::DT_UINT8,        tf::DT_INT8,    tf::DT_UINT16,
      tf::DT_INT16,      tf::DT_INT32,    tf::DT_INT64,        tf::DT_INVALID, tf::DT_BOOL,
      tf::DT_HALF,       tf::DT_DOUBLE,   tf::DT_UINT32,       tf::DT_UINT64,  tf::DT_COMPLEX64,
      tf::DT_COMPLEX128, tf::DT_BFLOAT16, tf::DT_FLOAT8_E4M3FN};
  return static_cast<size_t>(dtype) < std::size(kTypes) ? kTypes[dtype] : tf::DT_INVALID;
}

inline int32_t ToOnnx(tf::DataType dtype) {
  int32_t number = 17;
  while (number > 0 && FromOnnx(number) != dtype) --number;
  return number;
}

// A kernel for the segment that its "segment" attribute names. It does not keep the segment
// loaded, since TensorFlow may cache a kernel for as long as the process lives.
template <typename Base>
class SegmentKernel : public Base {
 protected:
  explicit SegmentKernel(tf::OpKernelConstruction* construction) : Base(construction) {
    OP_REQUIRES_OK(construction, construction->GetAttr("segment", &key_));
    OP_REQUIRES_OK(construction, GetDevice(construction, &device_));
  }

  // Whether this kernel's types are the segment's.
  virtual bool Matches(const Segment& segment) const = 0;

  absl::Status GetNode(std::shared_ptr<Node>* node) {
    {
      std::shared_lock lock(mutex_);
      *node = node_.lock();
    }
    if (*node) return absl::OkStatus();
    std::string error;
    *node = FindNode(key_, &error);
    if (!*node) return absl::FailedPreconditionError(error);
    if (!Matches((*node)->segment())) {
      return absl::InvalidArgumentError(
          Concat("the tensors of ", this->name(), " are not those of ", (*node)->segment().name,
                 " in ", (*node)->bundle()->path(), ". Convert the model again."));
    }
    std::lock_guard lock(mutex_);
    node_ = *node;
    return absl::OkStatus();
  }

  const std::string& key() const { return key_; }
  Device& device() const { return *device_; }

 private:
  std::string key_;
  Device* device_ = nullptr;
  std::shared_mutex mutex_;
  std::weak_ptr<Node> node_;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_TF_BRIDGE_H_
