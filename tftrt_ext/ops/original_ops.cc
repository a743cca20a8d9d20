#include "tftrt_ext/ops/original_ops.h"

#include <algorithm>
#include <functional>

#include "absl/synchronization/notification.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/framework/device.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/graph/graph.h"
#include "tensorflow/core/graph/tensor_id.h"
#include "tensorflow/core/platform/threadpool.h"

namespace tftrt_ext {
namespace {

// savedmodel/rewrite/splice.py writes the first two as well, so that they outlive freezing.
constexpr char kFunction[] = "_original_ops";
constexpr char kArguments[] = "_original_arguments";
constexpr char kExtraInputs[] = "_extra_inputs";

// For a caller that holds one of TensorFlow's threads, since there may be no other.
void RunOnOwnThread(std::function<void()> work) {
  static auto* const pool = new tf::thread::ThreadPool(tf::Env::Default(), "tftrt_ext_check", 2);
  pool->Schedule(std::move(work));
}

bool IsUnlinked(const tf::NodeDef& node) {
  return node.op() == kEngineOp && !node.attr().count(kFunction);
}

using Nodes = std::map<std::string, tf::NodeDef*>;

tf::NodeDef* ProducerOf(const std::string& tensor, const Nodes& nodes) {
  const auto found = nodes.find(tensor.substr(0, tensor.find(':')));
  return found == nodes.end() ? nullptr : found->second;
}

const tf::NameAttrList* FallbackOf(const tf::NodeDef& choice,
                                   const tf::FunctionLibraryDefinition& library) {
  const tf::AttrValue* branches = tf::AttrSlice(choice).Find("branches");
  if (!branches || branches->list().func().empty()) return nullptr;
  const tf::FunctionDef* otherwise = library.Find(branches->list().func(0).name());
  if (!otherwise) return nullptr;
  for (const tf::NodeDef& node : otherwise->node_def()) {
    if (const tf::AttrValue* callee = tf::AttrSlice(node).Find("f")) return &callee->func();
  }
  return nullptr;
}

// The place of a tensor among the engine node's inputs, where it is added if it is missing.
int PlaceAmongInputs(const std::string& tensor, tf::DataType dtype, tf::NodeDef& engine) {
  auto& inputs = *engine.mutable_input();
  const auto found = std::find(inputs.begin(), inputs.end(), tensor);
  if (found != inputs.end()) return found - inputs.begin();
  auto& attributes = *engine.mutable_attr();
  const int place = attributes["Tin"].list().type_size();
  attributes["Tin"].mutable_list()->add_type(dtype);
  attributes[kExtraInputs].set_i(attributes[kExtraInputs].i() + 1);
  if (dtype == tf::DT_INT32) attributes["_input_hostmem"].mutable_list()->add_i(place);
  engine.add_input(tensor);
  for (int i = inputs.size() - 1; i > place; --i) inputs.SwapElements(i, i - 1);
  return place;
}

// Tells each engine node what its `Case` falls back to, and returns those that it changed.
std::vector<tf::NodeDef*> Link(const Nodes& nodes, const tf::FunctionLibraryDefinition& library) {
  std::vector<tf::NodeDef*> changed;
  for (const auto& [name, choice] : nodes) {
    if (choice->op() != "Case" || choice->input().empty()) continue;
    tf::NodeDef* engine = ProducerOf(choice->input(0), nodes);
    const tf::NameAttrList* fallback = FallbackOf(*choice, library);
    tf::DataTypeVector types, results;
    if (!engine || !IsUnlinked(*engine) || !fallback ||
        !tf::GetNodeAttr(*choice, "Tin", &types).ok() ||
        !tf::GetNodeAttr(*choice, "Tout", &results).ok() ||
        static_cast<size_t>(choice->input_size()) <= types.size()) {
      continue;
    }
    std::vector<int> arguments;
    for (int round = 0; round < 2; ++round) {  // Adding an input moves the shape values.
      arguments.clear();
      for (size_t i = results.size(); i < types.size(); ++i) {
        const tf::NodeDef* relay = ProducerOf(choice->input(i + 1), nodes);
        const bool is_relayed = relay && relay->op() == "Identity" && relay->input_size() > 1 &&
                                *relay->input().rbegin() == "^" + engine->name();
        const std::string tensor = is_relayed ? relay->input(0) : choice->input(i + 1);
        arguments.push_back(PlaceAmongInputs(tensor, types[i], *engine));
      }
    }
    tf::AddNodeAttr(kFunction, *fallback, engine);
    tf::AddNodeAttr(kArguments, arguments, engine);
    changed.push_back(engine);
  }
  return changed;
}

// Graphs of formats 1 and 2 lack the link, so it is made as TensorFlow prepares to run them.
class LinkOriginalOps final : public tf::GraphOptimizationPass {
 public:
  absl::Status Run(const tf::GraphOptimizationPassOptions& options) override {
    if (!options.graph || !options.flib_def) return absl::OkStatus();
    tf::FunctionLibraryDefinition& library = *options.flib_def;
    for (const std::string& name : library.ListFunctionNames()) {
      const auto& body = library.Find(name)->node_def();
      if (std::none_of(body.begin(), body.end(), IsUnlinked)) continue;
      tf::FunctionDef function = *library.Find(name);
      Nodes nodes;
      for (tf::NodeDef& node : *function.mutable_node_def()) nodes[node.name()] = &node;
      if (!Link(nodes, library).empty())
        TF_RETURN_IF_ERROR(library.ReplaceFunction(name, function));
    }
    return LinkInGraph(**options.graph, library);
  }

 private:
  static absl::Status LinkInGraph(tf::Graph& graph, const tf::FunctionLibraryDefinition& library) {
    bool has_any = false;
    for (const tf::Node* node : graph.op_nodes()) has_any |= IsUnlinked(node->def());
    if (!has_any) return absl::OkStatus();
    tf::GraphDef proto;
    graph.ToGraphDef(&proto, /*include_flib_def=*/false);
    Nodes nodes;
    for (tf::NodeDef& node : *proto.mutable_node()) nodes[node.name()] = &node;
    auto by_name = graph.BuildNodeNameIndex();
    for (const tf::NodeDef* linked : Link(nodes, library)) {
      TF_ASSIGN_OR_RETURN(tf::Node * fresh, graph.AddNode(*linked));
      tf::Node* old = std::exchange(by_name[linked->name()], fresh);
      fresh->set_assigned_device_name(old->assigned_device_name());
      for (int i = 0; i < linked->input_size(); ++i) {
        const tf::TensorId source = tf::ParseTensorName(linked->input(i));
        graph.AddEdge(by_name.at(std::string(source.node())), source.index(), fresh,
                      source.index() < 0 ? tf::Graph::kControlSlot : i);
      }
      if (linked->input().empty()) graph.AddControlEdge(graph.source_node(), fresh);
      for (const tf::Edge* edge : old->out_edges()) {
        graph.AddEdge(fresh, edge->src_output(), edge->dst(), edge->dst_input());
      }
      graph.RemoveNode(old);
    }
    return absl::OkStatus();
  }
};

// Before phase 9, which lowers each `Case`.
REGISTER_OPTIMIZATION(tf::OptimizationPassRegistry::PRE_PLACEMENT, 1, LinkOriginalOps);

}  // namespace

OriginalOps::OriginalOps(const tf::NodeDef& node) {
  const tf::AttrValue* function = tf::AttrSlice(node).Find(kFunction);
  if (function && tf::TryGetNodeAttr(node, kArguments, &arguments_)) function_ = function->func();
  tf::TryGetNodeAttr(node, kExtraInputs, &extra_inputs_);
  tf::TryGetNodeAttr(node, kEngineDevice, &target_);
}

OriginalOps::~OriginalOps() {
  for (const auto& [address, held] : handles_) {
    if (const auto library = held.first.GetNewRef())
      library->ReleaseHandle(held.second).IgnoreError();
  }
}

absl::Status OriginalOps::Instantiate(tf::OpKernelContext* context, Library::Handle* handle) {
  Library* library = context->function_library();
  std::lock_guard lock(mutex_);
  if (const auto found = handles_.find(library);
      found != handles_.end() && found->second.first.GetNewRef()) {
    *handle = found->second.second;
    return absl::OkStatus();
  }
  // TensorFlow places the ops, and moves their arguments and results from and to the host.
  Library::InstantiateOptions options;
  std::string host;
  options.target = is_moved() ? target_ : library->device()->name();
  TF_RETURN_IF_ERROR(tf::DeviceNameUtils::DeviceNameToCpuDeviceName(options.target, &host));
  options.is_multi_device_function = true;
  options.input_devices.assign(arguments_.size(), host);
  options.output_devices.assign(context->num_outputs() - 1, host);
  if (library->config_proto()) options.config_proto = *library->config_proto();
  options.config_proto.set_allow_soft_placement(true);
  TF_RETURN_IF_ERROR(
      library->Instantiate(function_.name(), tf::AttrSlice(&function_.attr()), options, handle));
  handles_.insert_or_assign(library, std::pair(tf::core::WeakPtr<Library>(library), *handle));
  return absl::OkStatus();
}

absl::Status OriginalOps::Run(tf::OpKernelContext* context, const Device& device,
                              std::vector<tf::Tensor>* results) {
  Library::Handle handle;
  TF_RETURN_IF_ERROR(Instantiate(context, &handle));
  std::vector<tf::Tensor> arguments;
  for (const int32_t index : arguments_) {
    if (index < 0 || index >= context->num_inputs()) {
      return absl::InternalError("the node lacks an input of its original ops");
    }
    const tf::Tensor& input = context->input(index);
    if (is_moved() || !device.is_gpu() || context->input_memory_type(index) == tf::HOST_MEMORY) {
      arguments.push_back(input);
      continue;
    }
    tf::Tensor& copy = arguments.emplace_back(input.dtype(), input.shape());
    Device::Scope scope(device);
    if (!device.Download(copy.data(), input.data(), input.TotalBytes())) {
      return absl::InternalError("cannot read an input from the GPU");
    }
  }

  // They get no part in this step's cancellation, so that their errors do not end the request.
  Library::Options options;
  std::function<void(std::function<void()>)> runner = RunOnOwnThread;
  options.runner = is_moved() ? context->runner() : &runner;
  absl::Status status;
  absl::Notification finished;
  context->function_library()->Run(options, handle, arguments, results,
                                   [&](const absl::Status& outcome) {
                                     status = outcome;
                                     finished.Notify();
                                   });
  finished.WaitForNotification();
  return status;
}

}  // namespace tftrt_ext
