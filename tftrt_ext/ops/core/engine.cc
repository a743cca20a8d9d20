#include "tftrt_ext/ops/core/engine.h"

#include <algorithm>

#include "tftrt_ext/ops/core/buffers.h"

namespace tftrt_ext {
namespace {

constexpr int kRunsBeforeCapture = 3;

bool IsBuildInProgress() { return !std::unique_lock(DeviceWideWork(), std::try_to_lock); }

}  // namespace

// Portable plans get their best kernels as they run. A graph would keep the first, slow ones.
Engine::Engine(std::shared_ptr<const LoadedPlan> plan, int32_t index)
    : plan_(std::move(plan)),
      index_(index),
      recipe_(plan_->recipe),
      may_capture_(recipe_.device.is_gpu() && recipe_.backend->on_gpu &&
                   !recipe_.backend->portable_plans && EnvFlag("TFTRT_EXT_CUDA_GRAPHS", true)) {}

std::shared_ptr<Engine> Engine::Create(std::shared_ptr<const LoadedPlan> plan, int32_t index,
                                       std::string* error) {
  if (!plan) return nullptr;
  std::shared_ptr<Engine> engine(new Engine(std::move(plan), index));
  Device::Scope scope(engine->recipe_.device);
  engine->pool_.push_back(engine->NewContext(error));
  return engine->pool_.back() ? engine : nullptr;
}

Engine::~Engine() {
  Device::Scope scope(recipe_.device);
  recipe_.device.Synchronize();
  graphs_ = {};
  pool_.clear();
}

bool Engine::Inspect(std::string* json, std::string* error) const {
  Device::Scope scope(recipe_.device);
  const std::unique_ptr<Context> context = NewContext(error);
  return context && context->Inspect(json, error);
}

std::unique_ptr<Context> Engine::NewContext(std::string* error) const {
  return Context::Create(*plan_, index_, error);
}

std::unique_ptr<Context> Engine::TakeContext(const Shapes& shapes, std::string* error) {
  std::unique_lock lock(pool_mutex_);
  if (pool_.empty()) {
    lock.unlock();
    return NewContext(error);
  }
  // A change of shapes is slow in TensorRT, so prefer a context that has these already.
  const auto shaped = std::find_if(pool_.begin(), pool_.end(),
                                   [&](const auto& context) { return context->HasShapes(shapes); });
  if (shaped != pool_.end()) shaped->swap(pool_.back());
  std::unique_ptr<Context> context = std::move(pool_.back());
  pool_.pop_back();
  return context;
}

Reason Engine::Run(const Shapes& shapes, Request& request) {
  // A CPU backend may compute straight from the mapped file.
  if (!recipe_.backend->on_gpu && !recipe_.bundle->Unchanged(&request.error)) {
    return Reason::kBundleChanged;
  }
  Device::Scope scope(recipe_.device);
  std::unique_ptr<Context> context = TakeContext(shapes, &request.error);
  if (!context) return Reason::kOutOfMemory;
  const Reason reason = RunOn(*context, shapes, request);
  std::lock_guard lock(pool_mutex_);
  pool_.push_back(std::move(context));
  return reason;
}

Reason Engine::RunOn(Context& context, const Shapes& shapes, Request& request) {
  const std::vector<Binding>& bindings = recipe_.segment.outputs;
  const bool padded = recipe_.segment.options.pads_batch && request.inputs[0].dims[0] != shapes[0];
  CudaGraph* graph = FindGraph(shapes);
  Reason reason = StageInputs(request, context);
  // A graph's own buffers have the room, and hold rows of earlier requests beyond this one's.
  if (reason == Reason::kNone && padded && !graph) reason = PadInputs(shapes[0], request, context);
  if (reason != Reason::kNone) return reason;
  if (!graph && !context.Reshape(shapes, &request.error)) return Reason::kInputsRejected;
  context.bound_outputs = graph ? graph->outputs() : context.outputs;
  if (padded && !CutShapes(shapes[0], request, context)) return Reason::kInputsRejected;
  reason = StageOutputs(bindings, request, context);
  if (reason != Reason::kNone) return reason;

  if (graph) {
    if (!graph->Launch(context.inputs, context.bound_outputs)) return Reason::kRunFailed;
  } else {
    reason = Enqueue(context, padded, request);
    if (reason != Reason::kNone) return reason;
    if (may_capture_) CaptureIfRepeated(shapes, context);
  }
  return FinishOutputs(bindings, request, context);
}

Reason Engine::Enqueue(Context& context, bool padded, Request& request) const {
  void* scratch = nullptr;
  if (recipe_.backend->on_gpu) {  // TensorRT 8.6 wants an address even when it needs no room.
    scratch = request.AllocateTemporary(context.scratch_size + Device::kAlignment);
    if (!scratch) return Reason::kOutOfMemory;
    scratch = Align(scratch);
  }
  if (padded && !AllocatePaddedOutputs(request, context)) return Reason::kOutOfMemory;
  const bool queued = context.Enqueue(padded ? context.outputs : context.bound_outputs, scratch,
                                      recipe_.device.stream(), &request.error) &&
                      (!padded || CutOutputs(request, context));
  return queued ? Reason::kNone : Reason::kRunFailed;
}

CudaGraph* Engine::FindGraph(const Shapes& shapes) const {
  for (size_t i = 0, count = graph_count_; i < count; ++i) {
    if (graphs_[i]->HasShapes(shapes)) return graphs_[i].get();
  }
  return nullptr;
}

void Engine::CaptureIfRepeated(const Shapes& shapes, const Context& ran) {
  if (!CudaGraph::Suits(ran)) return;
  std::unique_lock lock(capture_mutex_, std::try_to_lock);
  if (!lock || !may_capture_ || FindGraph(shapes)) return;

  uint64_t hash = 0;
  for (const int64_t number : shapes) hash = (hash + number) * 0x9e3779b97f4a7c15;
  auto sighting = std::find_if(sightings_.begin(), sightings_.end(),
                               [&](const Sighting& seen) { return seen.hash == hash; });
  if (sighting == sightings_.end()) {
    sighting = sightings_.begin() + next_sighting_++ % sightings_.size();
    *sighting = {hash, 0};
  }
  if (++sighting->count < kRunsBeforeCapture) return;
  sighting->count = 0;
  if (IsBuildInProgress()) return;

  std::string error;
  std::unique_ptr<CudaGraph> graph;
  if (std::unique_ptr<Context> fresh = NewContext(&error)) {
    graph = CudaGraph::Capture(recipe_.device, shapes, ran, std::move(fresh), &error);
  }
  if (graph) {
    graphs_[graph_count_] = std::move(graph);
    may_capture_ = ++graph_count_ < kMaxGraphs;
  } else if (!error.empty()) {
    may_capture_ = false;
    Warn(Concat("an engine of ", recipe_.segment.name, " runs without CUDA graphs: ", error));
  }
}

}  // namespace tftrt_ext
