// Moves an engine node to the host, where its engine is all that a graph computes on a GPU.
//
// TensorFlow takes longer to pass a request between two devices than a small engine takes to answer
// it. On the host the node takes its tensors to the GPU and back itself, on a lane, and TensorFlow
// has one device to run. Only the placed graph shows whether that is so, and on which GPU.

#include <algorithm>
#include <vector>

#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/graph/graph.h"
#include "tftrt_ext/ops/original_ops.h"

namespace tftrt_ext {
namespace {

// On a function's result whose caller takes it from any device.
constexpr char kIsUnpinned[] = "_tftrt_ext_unpinned";

bool IsEngine(const tf::NodeDef& node) { return node.op() == kEngineOp; }

bool IsEnabled() { return EnvFlag("TFTRT_EXT_ROUND_TRIPS", true); }

// Any other node gives its op, which may be a function's name too.
const std::string& CalleeOf(const tf::Node& node) {
  const tf::AttrValue* callee = node.IsPartitionedCall() ? node.attrs().Find("f") : nullptr;
  return callee ? callee->func().name() : node.type_string();
}

bool ReachesEngine(const tf::Graph& graph, const tf::FunctionLibraryDefinition& library) {
  for (const tf::Node* node : graph.op_nodes()) {
    if (IsEngine(node->def())) return true;
  }
  for (const std::string& name : library.ListFunctionNames()) {
    const auto& body = library.Find(name)->node_def();
    if (std::any_of(body.begin(), body.end(), IsEngine)) return true;
  }
  return false;
}

class MarkUnpinnedResults final : public tf::GraphOptimizationPass {
 public:
  absl::Status Run(const tf::GraphOptimizationPassOptions& options) override {
    if (!options.graph || !options.flib_def || !options.is_function_graph ||
        !ReachesEngine(**options.graph, *options.flib_def)) {
      return absl::OkStatus();
    }
    for (tf::Node* node : (*options.graph)->op_nodes()) {
      if (node->IsRetval() && !node->has_assigned_device_name() &&
          node->requested_device().empty()) {
        node->AddAttr(kIsUnpinned, true);
      }
    }
    return absl::OkStatus();
  }
};

// A session gives a signature's call its arguments on the GPU, unless Grappler inlines it. Grappler
// does that to a stateful op that is no control output, as an engine node is, only on demand.
class InlineSignatures final : public tf::GraphOptimizationPass {
 public:
  absl::Status Run(const tf::GraphOptimizationPassOptions& options) override {
    if (!options.graph || !options.flib_def || options.is_function_graph || !IsEnabled()) {
      return absl::OkStatus();
    }
    for (tf::Node* node : (*options.graph)->op_nodes()) {
      const tf::FunctionDef* callee = options.flib_def->Find(CalleeOf(*node));
      if (callee && node->IsPartitionedCall() &&
          std::count_if(callee->node_def().begin(), callee->node_def().end(), IsEngine) == 1) {
        node->AddAttr("_lower_as_multi_device_function", true);
      }
    }
    return absl::OkStatus();
  }
};

// Without a guard a caller may queue its calls, and one with large outputs may want them on the
// GPU.
bool ResultsSuitHost(const tf::Node& engine) {
  std::string key, ignored;
  tf::TryGetNodeAttr(engine.attrs(), "segment", &key);
  const std::shared_ptr<Node> node = FindNode(key, &ignored);
  if (!node || !node->segment().has_guard) return false;
  const std::vector<Binding>& outputs = node->segment().outputs;
  return std::all_of(outputs.begin(), outputs.end(),
                     [](const Binding& output) { return output.dims.size() <= 2; });
}

// Whether it only hands tensors on, or is one that savedmodel/rewrite/ puts around an engine node.
bool ServesEngine(const tf::Node& node) {
  if (node.IsIdentity() || node.IsControlFlow() || node.IsConstant()) return true;
  const std::string& name = CalleeOf(node);
  if (name == "NoOp" || name == "IdentityN" || name == "TftrtExt>BundleHandle") return true;
  if (name == "Neg") return node.input_type(0) == tf::DT_INT32;
  // Python's loader puts a prefix before a function's name.
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  return has("tftrt_fallback") || has("tftrt_else") || has("tftrt_engine");
}

bool IsUnread(const tf::Node& node) {
  const auto readers = node.out_nodes();
  return std::all_of(readers.begin(), readers.end(), [](const tf::Node* n) { return n->IsSink(); });
}

class MoveLoneEngineToHost final : public tf::GraphOptimizationPass {
 public:
  absl::Status Run(const tf::GraphOptimizationPassOptions& options) override {
    if (!options.graph) return absl::OkStatus();
    const auto nodes = (*options.graph)->op_nodes();
    const auto found = std::find_if(nodes.begin(), nodes.end(),
                                    [](const tf::Node* node) { return IsEngine(node->def()); });
    if (found == nodes.end() || !IsEnabled()) return absl::OkStatus();
    tf::Node& engine = **found;
    const std::string device = engine.assigned_device_name();
    std::string host;
    if (!OriginalOps(engine.def()).is_known() ||
        !tf::DeviceNameUtils::DeviceNameToCpuDeviceName(device, &host).ok() || host == device) {
      return absl::OkStatus();
    }
    std::vector<tf::Node*> moved;
    for (tf::Node* node : nodes) {
      if (node->assigned_device_name() != device) continue;
      if (node->IsArg() && IsUnread(*node)) continue;
      const bool may_move = node->IsRetval()
                                ? node->attrs().Find(kIsUnpinned) && ResultsSuitHost(engine)
                                : node == &engine || ServesEngine(*node);
      if (!may_move) return absl::OkStatus();
      moved.push_back(node);
    }
    for (tf::Node* node : moved) node->set_assigned_device_name(host);
    engine.AddAttr(kEngineDevice, device);
    return absl::OkStatus();
  }
};

REGISTER_OPTIMIZATION(tf::OptimizationPassRegistry::PRE_PLACEMENT, 1, MarkUnpinnedResults);
REGISTER_OPTIMIZATION(tf::OptimizationPassRegistry::POST_PLACEMENT, 1, InlineSignatures);
// After Grappler has inlined the signature's calls, and before XLA's clusters are chosen.
REGISTER_OPTIMIZATION(tf::OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 0, MoveLoneEngineToHost);

}  // namespace
}  // namespace tftrt_ext
