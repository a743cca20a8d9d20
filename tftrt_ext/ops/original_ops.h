// Lets an engine node run its original ops: to check an engine, and on the host as its fallback.

#ifndef TFTRT_EXT_OPS_ORIGINAL_OPS_H_
#define TFTRT_EXT_OPS_ORIGINAL_OPS_H_

#include <map>
#include <mutex>
#include <vector>

#include "tensorflow/core/framework/function.h"
#include "tftrt_ext/ops/tf_bridge.h"

namespace tftrt_ext {

// Calls the function that the node's `Case` falls back to. Attributes of the node name it.
class OriginalOps {
 public:
  explicit OriginalOps(const tf::NodeDef& node);
  OriginalOps(const OriginalOps&) = delete;
  ~OriginalOps();

  bool is_known() const { return !function_.name().empty(); }
  // How many of the last tensors in the op's list `inputs` only the original ops read.
  int extra_inputs() const { return extra_inputs_; }

  // Whether the node was moved to the host from the device of its engines and original ops.
  bool is_moved() const { return !target_.empty(); }

  // Waits for them. The results are on the host.
  absl::Status Run(tf::OpKernelContext* context, const Device& device,
                   std::vector<tf::Tensor>* results);

 private:
  using Library = tf::FunctionLibraryRuntime;

  absl::Status Instantiate(tf::OpKernelContext* context, Library::Handle* handle);

  tf::NameAttrList function_;
  std::vector<int32_t> arguments_;  // The op's input for each.
  int32_t extra_inputs_ = 0;
  std::string target_;

  // A session shares a stateful kernel among its libraries, and may destroy those first.
  std::mutex mutex_;
  std::map<Library*, std::pair<tf::core::WeakPtr<Library>, Library::Handle>> handles_;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_ORIGINAL_OPS_H_
