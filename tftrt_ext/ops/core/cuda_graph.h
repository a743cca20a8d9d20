// An engine's kernel launches for one set of shapes, recorded once and replayed with one call.
//
// A graph fixes its addresses, and TensorFlow's buffers move. So the graph has buffers of its
// own, and a replay copies the inputs in and the outputs out. That only pays for small requests.

#ifndef TFTRT_EXT_OPS_CORE_CUDA_GRAPH_H_
#define TFTRT_EXT_OPS_CORE_CUDA_GRAPH_H_

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "tftrt_ext/ops/core/context.h"
#include "tftrt_ext/ops/core/device.h"

namespace tftrt_ext {

class CudaGraph {
 public:
  static bool Suits(const Context& ran);

  // Records what `ran` has just done, on `fresh`, which the graph keeps: TensorRT allows no
  // change to a context that a graph was captured from. Null with no error means "try later".
  static std::unique_ptr<CudaGraph> Capture(Device& device, const Shapes& shapes,
                                            const Context& ran, std::unique_ptr<Context> fresh,
                                            std::string* error);
  CudaGraph(const CudaGraph&) = delete;
  ~CudaGraph();

  bool HasShapes(const Shapes& shapes) const { return context_->HasShapes(shapes); }
  const std::vector<TftrtTensor>& outputs() const { return context_->outputs; }

  // Any thread may call this. The tensors may have fewer rows than the graph's own.
  bool Launch(const std::vector<TftrtTensor>& inputs, const std::vector<TftrtTensor>& outputs);

  static inline std::atomic<int64_t> launches{0};

 private:
  struct Scratch;

  explicit CudaGraph(Device& device) : device_(device) {}
  bool Bind(const Shapes& shapes, const Context& ran, std::string* error);
  bool CopyInputs(const std::vector<TftrtTensor>& inputs);
  bool Record(std::string* error);

  Device& device_;
  std::unique_ptr<Context> context_;
  std::shared_ptr<Scratch> scratch_;
  void* buffers_ = nullptr;
  void* executable_ = nullptr;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_CORE_CUDA_GRAPH_H_
