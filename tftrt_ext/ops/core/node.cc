#include "tftrt_ext/ops/core/node.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "tftrt_ext/ops/core/host.h"
#include "tftrt_ext/ops/core/text_length.h"

namespace tftrt_ext {
namespace {

// A request's inputs where Python can read them.
struct HostInputs {
  HostInputs(const Request& request, size_t count)
      : tensors(request.inputs, request.inputs + count) {
    Device::Scope scope(*request.device);
    for (TftrtTensor& tensor : tensors) {
      if (tensor.on_host) continue;
      std::vector<char>& copy = copies.emplace_back(ByteSize(tensor));
      ok &= request.device->Download(copy.data(), tensor.data, copy.size());
      tensor.data = copy.data();
    }
  }

  std::vector<TftrtTensor> tensors;
  std::vector<std::vector<char>> copies;
  bool ok = true;
};

bool SameTypes(const std::vector<Binding>& a, const std::vector<Binding>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const Binding& x, const Binding& y) {
    return x.dtype == y.dtype && x.is_shape == y.is_shape;
  });
}

}  // namespace

Node::Node(std::shared_ptr<const Bundle> bundle, const Segment& segment)
    : bundle_(std::move(bundle)), segment_(segment), counters_(Counters::Of(segment.name)) {}

std::shared_ptr<const Node::Engines> Node::ChooseBackend(Device& device) {
  auto fresh = std::make_shared<Engines>();
  if (const std::optional<Backend> backend = Backend::Choose(device.is_gpu(), &fresh->why_none)) {
    if ((*backend)->on_gpu && !device.is_gpu()) {
      fresh->why_none = Concat((*backend)->name, " needs a GPU, and this node is on the CPU");
    } else {
      const EngineBuilder builder{bundle_, segment_, *backend, device};
      fresh->cache = std::make_shared<EngineCache>(builder, counters_);
      counters_.backend = (*backend)->name;
    }
  }
  std::shared_ptr<const Engines> replaced;  // Destroyed once the lock is free.
  std::lock_guard lock(mutex_);
  std::shared_ptr<const Engines>& engines = engines_[&device];
  if (!engines || !engines->cache || !fresh->cache ||
      !(engines->cache->backend() == fresh->cache->backend())) {
    replaced = std::exchange(engines, std::move(fresh));
  }
  return engines;
}

void Node::Preload(Device& device) {
  if (segment_.profiles.empty()) return;
  const std::shared_ptr<EngineCache> cache = ChooseBackend(device)->cache;
  if (cache && (cache->backend()->has_int64 || !segment_.needs_int64)) cache->Preload();
}

Node::Outcome Node::Run(Request& request) {
  if (IsIntercepted(segment_.key)) return Intercept(request);
  auto [node, successor, engines] = FindServer(request.device);
  const Reason reason = node->RunEngine(request, std::move(engines));
  return request.pending_guard ? Outcome::kPending : node->Conclude(request, reason);
}

Node::Outcome Node::Conclude(Request& request, Reason reason) {
  if (reason != Reason::kNone) return FallBack(request, reason);
  counters_.engine_runs.fetch_add(1, std::memory_order_relaxed);
  return Outcome::kAnswered;
}

Counters* Node::TryRun(Request& request) {
  auto [node, successor, engines] = FindServer(request.device);
  // Hooks must see each request once.
  if (IsIntercepted(segment_.key) || node->segment_.live_requests > 0) return nullptr;
  return node->RunEngine(request, std::move(engines)) == Reason::kNone ? &node->counters_ : nullptr;
}

Node::Server Node::FindServer(const Device* device, bool may_pass_on) {
  // Both are read at once, so that a redirect cannot leave this request to build its engine anew.
  std::shared_lock lock(mutex_);
  const std::shared_ptr<Node> successor = may_pass_on ? successor_ : nullptr;
  const auto found = engines_.find(device);
  std::shared_ptr<const Engines> engines = found == engines_.end() ? nullptr : found->second;
  lock.unlock();
  if (!successor) return {this, nullptr, std::move(engines)};
  return {successor.get(), successor, successor->FindServer(device, false).engines};
}

Node::Outcome Node::FallBack(Request& request, Reason reason) {
  const auto explain = [&] {
    return Concat(segment_.name, " has no engine to answer the shapes ",
                  Describe(request.inputs, segment_.inputs.size()), " (", NameOf(reason),
                  "): ", ExplanationOf(reason), request.error.empty() ? "" : ": ", request.error);
  };
  if (!EnvFlag("TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION", true) &&
      !IsTemporary(segment_.name)) {
    request.error = explain() +
                    ". TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION is false, so the original "
                    "ops may not answer either.";
    return Outcome::kError;
  }
  const size_t index = static_cast<size_t>(reason);
  ++counters_.fallbacks[index];
  if (reason == Reason::kNoProfile || reason == Reason::kCacheFull) {
    const std::string shapes = Describe(request.inputs, segment_.inputs.size());
    if (const int64_t count = counters_.missed.Add(shapes);
        count == 10 || count == 100 || count == 1000) {
      Warn(Concat(segment_.name, " has had no engine for the shapes ", shapes, " ", count,
                  " times. tftrt-ext rebuild adds profiles, from --data or --shape."));
    }
  }
  static std::atomic<bool> logged_no_backend{false};  // It is the machine's lack, not the node's.
  if (!(reason == Reason::kNoBackend ? logged_no_backend : logged_[index]).exchange(true)) {
    Warn(explain() + ". The original ops answer; from now on this is only counted.");
  }
  return Outcome::kDeclined;
}

Reason Node::RunEngine(Request& request, std::shared_ptr<const Engines> engines) {
  if (!Conforms(segment_.inputs, request.inputs)) return Reason::kShapeMismatch;
  for (size_t i = 0; i < segment_.inputs.size(); ++i) {
    if (!segment_.inputs[i].is_shape && ElementCount(request.inputs[i]) == 0) {
      return Reason::kEmptyInput;
    }
  }
  // Borrowed rather than shared: a collection in Python can run another node on this thread.
  thread_local Shapes spare;
  Shapes shapes = std::move(spare);
  ReadShapes(segment_.inputs, request.inputs, &shapes);
  const Reason reason = RunEngine(shapes, request, std::move(engines));
  spare = std::move(shapes);
  return reason;
}

Reason Node::RunEngine(Shapes& shapes, Request& request, std::shared_ptr<const Engines> engines) {
  if (const Conditions::Check* broken = segment_.conditions.FirstBroken(shapes)) {
    request.error = broken->origin;
    return Reason::kUnsuitedSizes;
  }
  if (!engines) engines = ChooseBackend(*request.device);
  if (segment_.live_requests > 0) ShareLiveRequest(request);
  if (!engines->cache) {
    request.error = engines->why_none;
    return Reason::kNoBackend;
  }
  if (segment_.needs_int64 && !engines->cache->backend()->has_int64) return Reason::kNeedsInt64;
  if (const int64_t length = ChooseTextLength(segment_, request, shapes)) {
    ResizedTexts resized(segment_, request, length);
    return engines->cache->Run(shapes, resized);
  }
  return engines->cache->Run(shapes, request);
}

Node::Outcome Node::Intercept(Request& request) const {
  // Hooks make profiles of what they see, calibrate on it and answer it from the segment's graph.
  if (Conforms(segment_.inputs, request.inputs)) {
    Shapes shapes;
    ReadShapes(segment_.inputs, request.inputs, &shapes);
    if (segment_.conditions.FirstBroken(shapes)) return Outcome::kDeclined;
  }
  const HostCall host;
  const HostInputs inputs(request, segment_.inputs.size());
  struct Answer {
    Request& request;
    size_t count;
    bool ok;
  } state{request, 0, inputs.ok};
  const TftrtAnswer answer{
      &state, [](void* self, const TftrtTensor* tensor) {
        Answer& to = *static_cast<Answer*>(self);
        Device::Scope scope(*to.request.device);
        void* data = nullptr;
        to.ok = to.ok && to.request.AllocateOutput(to.count++, tensor->dims, tensor->rank, &data) &&
                to.request.device->Upload(data, tensor->data, ByteSize(*tensor));
      }};
  const std::vector<TftrtTensor> outputs = TensorsOf(segment_.outputs);
  const bool answered =
      host && state.ok &&
      host->intercept(segment_.key.c_str(), inputs.tensors.data(), inputs.tensors.size(),
                      outputs.data(), outputs.size(), &answer);
  if (state.ok) return answered ? Outcome::kAnswered : Outcome::kDeclined;
  request.error = Concat("cannot move the tensors of ", segment_.name, " to or from its device");
  return Outcome::kError;
}

void Node::ShareLiveRequest(const Request& request) {
  if (const HostCall host; host) {
    const HostInputs inputs(request, segment_.inputs.size());
    if (!inputs.ok || host->live_request(segment_.key.c_str(), bundle_->CurrentPath().c_str(),
                                         inputs.tensors.data(), inputs.tensors.size())) {
      return;
    }
  }
  if (!logged_live_.exchange(true)) {
    Warn(Concat(segment_.name, " stays in ", segment_.precision, ": it was converted to calibrate ",
                "on live requests, which needs the tftrt_ext Python package in this process. To ",
                "serve INT8 here, calibrate when converting."));
  }
}

bool Node::Redirect(std::shared_ptr<Node> other, std::string* error) {
  if (!SameTypes(segment_.inputs, other->segment_.inputs) ||
      !SameTypes(segment_.outputs, other->segment_.outputs)) {
    *error =
        Concat(other->segment_.name, " does not have the inputs and outputs of ", segment_.name);
    return false;
  }
  if (other.get() == this) other = nullptr;
  decltype(engines_) unused;  // Destroyed, like the last successor, once the lock is free.
  std::lock_guard lock(mutex_);
  successor_.swap(other);
  if (successor_) engines_.swap(unused);
  return true;
}

std::shared_ptr<void> Node::FallbackWeights(const Device& device,
                                            const std::function<std::shared_ptr<void>()>& make) {
  {
    std::shared_lock lock(weights_mutex_);
    if (const auto found = weights_.find(&device); found != weights_.end() && found->second) {
      return found->second;
    }
  }
  std::lock_guard lock(weights_mutex_);
  std::shared_ptr<void>& weights = weights_[&device];
  if (!weights) weights = make();
  return weights;
}

}  // namespace tftrt_ext
