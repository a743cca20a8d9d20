// One profile of a loaded plan, with its pool of execution contexts and its CUDA graphs.

#ifndef TFTRT_EXT_OPS_ENGINE_ENGINE_H_
#define TFTRT_EXT_OPS_ENGINE_ENGINE_H_

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "tftrt_ext/ops/core/counters.h"
#include "tftrt_ext/ops/core/request.h"
#include "tftrt_ext/ops/cuda/cuda_graph.h"
#include "tftrt_ext/ops/cuda/host_round_trip.h"
#include "tftrt_ext/ops/engine/context.h"
#include "tftrt_ext/ops/engine/engine_builder.h"

namespace tftrt_ext {

class Engine {
 public:
  // Null for a null plan too.
  static std::shared_ptr<Engine> Create(std::shared_ptr<const LoadedPlan> plan, int32_t index,
                                        std::string* error);
  Engine(const Engine&) = delete;
  // Waits for the work that it has queued.
  ~Engine();

  // Any thread may call this. Where the segment allows it, `shapes` may have more rows than the
  // request, which is then padded.
  Reason Run(const Shapes& shapes, Request& request);

  bool Inspect(std::string* json, std::string* error) const;

 private:
  static constexpr size_t kMaxGraphs = 16;

  Engine(std::shared_ptr<const LoadedPlan> plan, int32_t index);

  std::unique_ptr<Context> NewContext(std::string* error) const;
  std::unique_ptr<Context> TakeContext(const Shapes& shapes, std::string* error);
  bool RunOnLane(const Shapes& shapes, Request& request);
  Lane::Set LanesThatRecorded(const Shapes& shapes);
  Reason RunOn(Context& context, const Shapes& shapes, Request& request);
  Reason Enqueue(Context& context, bool padded, Request& request) const;
  CudaGraph* FindGraph(const Shapes& shapes) const;
  void CaptureIfRepeated(const Shapes& shapes, const Context& ran);
  void PauseCaptures(const std::string& error);

  const std::shared_ptr<const LoadedPlan> plan_;
  const int32_t index_;
  const EngineBuilder& builder_;

  // Requests share one stream, so those with no graph take turns, and share one context and one
  // scratch memory too. A collection in Python's backend may run this engine again.
  std::recursive_mutex enqueue_mutex_;
  std::mutex pool_mutex_;
  std::vector<std::unique_ptr<Context>> pool_;

  // Graphs are only added, so finding one takes no lock.
  std::array<std::unique_ptr<CudaGraph>, kMaxGraphs> graphs_;
  std::atomic<size_t> graph_count_{0};
  bool MayCapture() const { return may_capture_ && Clock::now() >= next_capture_.load(); }
  const bool may_capture_;
  std::atomic<int> capture_failures_{0};
  std::atomic<Clock::time_point> next_capture_{Clock::time_point()};
  std::mutex capture_mutex_;
  Sightings sightings_;

  // What the engine keeps for one lane. Only the lane's holder touches it.
  struct Trips {
    std::vector<std::unique_ptr<HostRoundTrip>> recorded;
    std::unique_ptr<HostRoundTrip> open;  // For all other shapes.
    Sightings sightings;
  };
  std::array<Trips, Lane::kCount> trips_;
  // The inputs' size from which a request has needed a large lane.
  std::atomic<size_t> large_from_{SIZE_MAX};
  std::mutex recorded_mutex_;
  std::map<Shapes, Lane::Set> recorded_on_;
  const bool suits_lanes_;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_ENGINE_ENGINE_H_
