#include "tftrt_ext/ops/engine/engine.h"

#include <algorithm>

#include "tftrt_ext/ops/cuda/buffers.h"

namespace tftrt_ext {
namespace {

// A recording uses up a context, and making the next stalls all lanes for many requests' time. So a
// request waits a little for a lane that has its shapes, and other lanes copy it only now and then.
constexpr std::chrono::microseconds kPatience{1000};
constexpr int kPauseOverContextTime = 50;
constexpr Clock::duration kLongestPause = std::chrono::seconds(5);
std::atomic<Clock::duration> copy_pause{Clock::duration()};
std::atomic<Clock::time_point> next_copy{Clock::time_point()};

bool ClaimCopy() {
  const Clock::time_point now = Clock::now();
  Clock::time_point due = next_copy;
  return now >= due && next_copy.compare_exchange_strong(due, now + copy_pause.load());
}

bool IsBuildInProgress() { return !std::unique_lock(DeviceWideWork(), std::try_to_lock); }

}  // namespace

// Portable plans get their best kernels as they run. A graph would keep the first, slow ones.
Engine::Engine(std::shared_ptr<const LoadedPlan> plan, int32_t index)
    : plan_(std::move(plan)),
      index_(index),
      builder_(plan_->builder),
      may_capture_(builder_.device.is_gpu() && builder_.backend->on_gpu &&
                   !builder_.backend->portable_plans && !builder_.segment.waits_for_host &&
                   EnvFlag("TFTRT_EXT_CUDA_GRAPHS", true)),
      suits_lanes_(builder_.device.is_gpu() && builder_.backend->on_gpu &&
                   std::none_of(plan_->outputs.begin(), plan_->outputs.end(),
                                [](const TftrtTensor& output) { return output.on_host; })) {}

std::shared_ptr<Engine> Engine::Create(std::shared_ptr<const LoadedPlan> plan, int32_t index,
                                       std::string* error) {
  if (!plan) return nullptr;
  std::shared_ptr<Engine> engine(new Engine(std::move(plan), index));
  Device::Scope scope(engine->builder_.device);
  engine->pool_.push_back(engine->NewContext(error));
  return engine->pool_.back() ? engine : nullptr;
}

Engine::~Engine() {
  Device::Scope scope(builder_.device);
  builder_.device.Synchronize();
  graphs_ = {};
  trips_ = {};
  pool_.clear();
}

bool Engine::Inspect(std::string* json, std::string* error) const {
  Device::Scope scope(builder_.device);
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
  Device::Scope scope(builder_.device);
  if (request.is_round_trip && suits_lanes_ && RunOnLane(shapes, request)) {
    return Reason::kNone;
  }
  std::unique_lock turn(enqueue_mutex_, std::defer_lock);
  if (builder_.backend->on_gpu && !FindGraph(shapes)) turn.lock();
  std::unique_ptr<Context> context = TakeContext(shapes, &request.error);
  if (!context) return Reason::kOutOfMemory;
  const Reason reason = RunOn(*context, shapes, request);
  std::lock_guard lock(pool_mutex_);
  pool_.push_back(std::move(context));
  return reason;
}

bool Engine::RunOnLane(const Shapes& shapes, Request& request) {
  const size_t size = HostRoundTrip::InputBytes(builder_.segment, request);
  if (!HostRoundTrip::Suits(size)) return false;
  const Lane::Set preferred = LanesThatRecorded(shapes);
  const bool may_copy = preferred.any() && Clock::now() >= next_copy.load() && MayCapture();
  Lane lane(builder_.device, preferred, may_copy ? kPatience.zero() : kPatience,
            size >= large_from_);
  if (!lane.stream()) return false;
  auto& [recorded, open, sightings] = trips_[lane.number()];
  for (const std::unique_ptr<HostRoundTrip>& trip : recorded) {
    if (trip->HasShapes(shapes)) return trip->Run(request, lane);
  }
  std::string error;
  if (!open) {
    const Clock::time_point start = Clock::now();
    std::unique_ptr<Context> context = NewContext(&error);
    // A new context may have work on the device's stream.
    if (!context || !builder_.device.Synchronize()) return false;
    open = std::make_unique<HostRoundTrip>(builder_.segment, std::move(context));
    copy_pause = std::min((Clock::now() - start) * kPauseOverContextTime, kLongestPause);
    next_copy = Clock::now() + copy_pause.load();
  }
  const bool is_bound = open->Bind(shapes, request, lane);
  if (open->NeedsLargeLane()) large_from_ = std::min<size_t>(large_from_, size);
  if (!is_bound || !open->Run(request, lane)) return false;
  if (!MayCapture() || recorded.size() == kMaxGraphs) return true;
  if (preferred.any() ? !ClaimCopy() : !sightings.IsRepeated(shapes)) return true;
  if (open->Record(&error)) {
    recorded.push_back(std::move(open));
    std::lock_guard lock(recorded_mutex_);
    recorded_on_[shapes].set(lane.number());
  } else if (!error.empty()) {
    open.reset();  // A capture that failed may have left its context in any state.
    PauseCaptures(error);
  }
  return true;
}

Lane::Set Engine::LanesThatRecorded(const Shapes& shapes) {
  std::lock_guard lock(recorded_mutex_);
  const auto found = recorded_on_.find(shapes);
  return found == recorded_on_.end() ? Lane::Set() : found->second;
}

Reason Engine::RunOn(Context& context, const Shapes& shapes, Request& request) {
  const std::vector<Binding>& bindings = builder_.segment.engine_outputs;
  const bool padded = builder_.segment.options.pads_batch && request.inputs[0].dims[0] != shapes[0];
  CudaGraph* graph = FindGraph(shapes);
  Reason reason = StageInputs(request, context, /*upload=*/!graph);
  // A graph's own buffers have the room.
  if (reason == Reason::kNone && padded && !graph) reason = PadInputs(shapes[0], request, context);
  if (reason != Reason::kNone) return reason;
  if (!graph && !context.Reshape(shapes, &request.error)) return Reason::kInputsRejected;
  context.bound_outputs = graph ? graph->outputs() : context.outputs;
  if (padded && !CutShapes(builder_.segment, shapes[0], request, context))
    return Reason::kInputsRejected;
  reason = StageOutputs(bindings, request, context);
  if (reason != Reason::kNone) return reason;

  if (graph) {
    if (!graph->Launch(context, builder_.segment.has_guard)) return Reason::kRunFailed;
  } else {
    reason = Enqueue(context, padded, request);
    if (reason != Reason::kNone) return reason;
    if (may_capture_) CaptureIfRepeated(shapes, context);
  }
  return FinishOutputs(bindings, request, context);
}

Reason Engine::Enqueue(Context& context, bool padded, Request& request) const {
  Device& device = builder_.device;
  if (padded && !AllocatePaddedOutputs(request, context)) return Reason::kOutOfMemory;
  // The stream orders its use, so the next request may have it before this one has its answer.
  void* scratch = nullptr;
  if (builder_.backend->on_gpu) {  // TensorRT 8.6 wants an address even when it needs no room.
    scratch = device.AllocateQueued(context.scratch_size + Device::kAlignment);
    if (!scratch) return Reason::kOutOfMemory;
  }
  const bool queued = context.Enqueue(padded ? context.outputs : context.bound_outputs,
                                      Align(scratch), device.stream(), &request.error) &&
                      (!padded || CutOutputs(request, context));
  if (scratch) device.DeallocateQueued(scratch);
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
  if (!lock || !MayCapture() || graph_count_ == kMaxGraphs || FindGraph(shapes)) return;
  if (!sightings_.IsRepeated(shapes) || IsBuildInProgress()) return;

  std::string error;
  std::unique_ptr<CudaGraph> graph;
  if (std::unique_ptr<Context> fresh = NewContext(&error)) {
    graph = CudaGraph::Capture(builder_.device, shapes, ran, std::move(fresh), &error);
  }
  if (graph) {
    graphs_[graph_count_] = std::move(graph);
    ++graph_count_;
  } else if (!error.empty()) {
    PauseCaptures(error);
  }
}

void Engine::PauseCaptures(const std::string& error) {
  // Another thread's device-wide sync breaks a capture too, so each pause is only twice the last.
  const int failures = capture_failures_++;
  next_capture_ = Clock::now() + std::chrono::milliseconds(250) * (1 << std::min(failures, 20));
  if (failures > 0) return;
  Warn(
      Concat("an engine of ", builder_.segment.name, " runs without CUDA graphs for now: ", error));
}

}  // namespace tftrt_ext
