// A signature that is nothing but engine nodes, run with no TensorFlow around them.

#ifndef TFTRT_EXT_OPS_CORE_PROGRAM_H_
#define TFTRT_EXT_OPS_CORE_PROGRAM_H_

#include <memory>
#include <vector>

#include "tftrt_ext/ops/core/node.h"

namespace tftrt_ext {

struct Value {
  TftrtTensor View() {
    return {"", data, dims.data(), int32_t(dims.size()), dtype, false, on_host};
  }

  void* data = nullptr;
  std::vector<int64_t> dims;
  int32_t dtype = 0;
  bool on_host = true;
  Device::Memory owned{nullptr, {}};  // Null for what the caller lends.
};

// Values are numbered: first the caller's, then the outputs of each step in turn.
struct Program {
  struct Step {
    std::shared_ptr<Node> node;
    std::vector<size_t> inputs;
  };
  struct Result {
    size_t value;
    bool on_host;  // Otherwise it is ready for the next work on the device's stream.
  };

  // Any thread may call this. The inputs are free again when it returns, and the outputs own their
  // memory. False if a node has no engine to answer; nothing has been counted then.
  bool Run(std::vector<Value> inputs, std::vector<Value>* outputs) const;

  Device& device;
  std::vector<Step> steps;
  std::vector<Result> results;
  Checks checks = Checks::kLeftToOp;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_CORE_PROGRAM_H_
