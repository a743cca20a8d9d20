// Tests of the runtime without TensorFlow, for the sanitizers. test_native_code.py builds this,
// and gives it a bundle whose segments each negate an int64 vector: core_test BUNDLE DIGEST FOLDER

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <random>
#include <thread>
#include <vector>

#include "tests/runtime/cpp/toy_backend.h"
#include "tftrt_ext/ops/bundle/checksum.h"
#include "tftrt_ext/ops/bundle/registry.h"
#include "tftrt_ext/ops/core/program.h"
#include "tftrt_ext/ops/cuda/waiter.h"
#include "tftrt_ext/ops/engine/background.h"
#include "tftrt_ext/ops/engine/disk_cache.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                                         void (*)(const volatile void*));

namespace tftrt_ext {
namespace {

std::string bundle_path, bundle_digest, work_folder;
thread_local int64_t allocations = 0;

// The bundle's segments. kSaved has the profile 1..8 with a plan, and kUnplanned has it without.
// kPadded pads up to 16, and has the condition of at most 15. Each may add two engines at run time.
// kShared has one plan for the profiles 1..4 and 5..8.
enum SegmentNumber { kSaved, kUnplanned, kBare, kBatchOnly, kPadded, kShared };

class VectorRequest final : public Request {
 public:
  explicit VectorRequest(int64_t size, int64_t first = 1)
      : size_(size), input_(size), output_(size) {
    for (int64_t i = 0; i < size; ++i) input_[i] = first + i;
    tensor_ = {"x", input_.data(), &size_, 1, kInt64, false, true};
    inputs = &tensor_;
    device = &Device::Cpu();
  }

  bool AllocateOutput(size_t, const int64_t* dims, int, void** data) override {
    CHECK(dims[0] == size_);
    *data = output_.data();
    return has_room;
  }
  void* AllocateTemporary(size_t) override { return nullptr; }
  TftrtTensor Output(size_t) override {
    return {"y", output_.data(), &size_, 1, kInt64, false, true};
  }

  Reference RunOriginalOps(std::vector<HostTensor>* outputs) override {
    std::vector<int64_t> numbers = input_;
    for (int64_t& number : numbers) number *= original_factor;
    outputs->push_back(
        {kInt64, {size_}, {reinterpret_cast<char*>(numbers.data()), size_ * sizeof(int64_t)}});
    return Reference::kGiven;
  }

  bool RunOn(Node& node) {
    if (node.Run(*this) != Node::Outcome::kAnswered) return false;
    for (int64_t i = 0; i < size_; ++i) CHECK(output_[i] == -input_[i]);
    return true;
  }

  bool has_room = true;
  int64_t original_factor = -1;

 private:
  int64_t size_;
  std::vector<int64_t> input_, output_;
  TftrtTensor tensor_;
};

struct Model {
  explicit Model(SegmentNumber number) : holder(Holder::Acquire(bundle_digest)) {
    std::string error;
    CHECK(holder->Load(bundle_path, &error));
    node = FindNode(Concat(bundle_digest, ":", static_cast<int>(number)), &error);
  }

  bool Answers(int64_t size, int64_t first = 1) { return VectorRequest(size, first).RunOn(*node); }

  bool Declines(int64_t size, Reason reason, int64_t first = 1) {
    const auto& count = node->counters().fallbacks[static_cast<size_t>(reason)];
    const int64_t before = count;
    return !Answers(size, first) && count == before + 1;
  }

  std::shared_ptr<Holder> holder;
  std::shared_ptr<Node> node;
};

template <typename Work>
void InParallel(int count, Work work) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back(work, i);
  for (std::thread& thread : threads) thread.join();
}

template <typename Condition>
void Await(Condition condition) {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    CHECK(Clock::now() < deadline);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void ChecksumsMatchPublishedValues() {
  CHECK(Crc32("123456789") == 0xcbf43926);
  CHECK(Crc32("The quick brown fox jumps over the lazy dog") == 0x414fa339);
  CHECK(Hex(Sha256("")).substr(0, 16) == "e3b0c44298fc1c14");
  CHECK(Hex(Sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq")).substr(0, 16) ==
        "248d6a61d20638b8");
}

[[maybe_unused]] void EveryDamagedByteIsNoticed() {
  std::ifstream file(bundle_path, std::ios::binary);
  const std::string whole{std::istreambuf_iterator<char>(file), {}};
  for (size_t at = 0; at < whole.size(); ++at) {
    BundleContent content;
    std::string problem, bytes = whole;
    CHECK(!ParseBundle(whole.substr(0, at), &content, &problem));
    bytes[at] ^= 1 << at % 8;
    CHECK(!ParseBundle(bytes, &content, &problem) ||
          !content.segments[kSaved].plans[0].blob.Intact() ||
          !content.segments[kShared].plans[0].blob.Intact());
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  }
}

void TargetsAdmitOnlyWhatCanLoadThem() {
  const std::string here = "tensorrt 10.9.0 sm_90";
  for (const char* target : {"tensorrt 10.9.0 sm_90", "tensorrt 10.9.0 sm_80+",
                             "tensorrt 10.2.1+ sm_90", "tensorrt 10.9.0+ sm_80+"}) {
    CHECK(Admits(target, here));
  }
  for (const char* target :
       {"tensorrt 10.9.0 sm_80", "tensorrt 10.8.0 sm_90", "", "+ + +x", "tensorrt 10.10.0+ sm_90",
        "tensorrt 8.6.0+ sm_90", "tensorrt-rtx 10.9.0 sm_90", "tensorrt 10.9.0 sm_100+"}) {
    CHECK(!Admits(target, here));
  }
}

void ProfilesCoverDimensionsAndValues() {
  const std::vector<Binding> bindings = {
      {"a", 1, false, {-1, 3}}, {"b", 1, false, {5, -1}}, {"s", kInt32, true, {2}}};
  int64_t dims[] = {4, 3, 5, 7, 2};
  int32_t values[] = {-1, 9};
  const TftrtTensor inputs[] = {{"a", nullptr, dims, 2, 1, false, true},
                                {"b", nullptr, dims + 2, 2, 1, false, true},
                                {"s", values, dims + 4, 1, kInt32, true, true}};
  Shapes shapes;
  CHECK(Conforms(bindings, inputs));
  ReadShapes(bindings, inputs, &shapes);
  const Profile profile = Profile::UpToBatch(bindings, shapes);
  CHECK(Describe(bindings, profile) == "[1..4,3] [5,7] [-1,9]");
  CHECK(Describe(inputs, 3) == "[4,3] [5,7] [2]=(-1,9)");
  CHECK(profile.Fits({1, 3, 5, 7, -1, 9}) && !profile.Fits({4, 3, 5, 7, -1, 8}));
  dims[1] = 4;
  CHECK(!Conforms(bindings, inputs));
}

void AWarmRequestAllocatesNothing() {
  Model model(kSaved);
  VectorRequest small(3), large(8);
  CHECK(large.RunOn(*model.node));
  const int64_t before = allocations;
  CHECK(before > 0 && small.RunOn(*model.node) && large.RunOn(*model.node));
  CHECK(allocations == before && toy::builds == 0);
}

void Int64IsNarrowedOnlyWhereItFits() {
  Model model(kSaved);
  CHECK(model.Answers(4, INT32_MAX - 3) && model.Answers(4, -INT32_MAX));
  CHECK(model.Declines(4, Reason::kInt64OutOfRange, INT32_MAX - 2));
  CHECK(model.Declines(4, Reason::kInt64OutOfRange, int64_t{INT32_MIN} - 1));
}

void OneEngineAnswersEverySmallerBatchThatMeetsTheConditions() {
  Model model(kPadded);
  CHECK(model.Declines(16, Reason::kUnsuitedSizes) && toy::builds == 0);
  for (int size = 15; size > 0; --size) CHECK(model.Answers(size));
  VectorRequest request(7);
  const int64_t before = allocations;
  CHECK(request.RunOn(*model.node) && allocations == before && toy::builds == 1);
}

void ProfilesThatShareAPlanLoadItOnce() {
  Model model(kShared);
  InParallel(8, [&](int i) { CHECK(model.Answers(1 + i)); });
  CHECK(toy::engines == 1 && toy::builds == 0 && model.node->counters().engines_loaded == 2);
}

void OneBuildServesAllWhoWait() {
  Model model(kUnplanned);
  toy::hold_builds = true;
  InParallel(9, [&](int i) {
    if (i > 0) {
      CHECK(model.Answers(i));
      return;
    }
    Await([] { return toy::waiting == 1; });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    toy::hold_builds = false;
  });
  CHECK(toy::builds == 1);
}

void TheOriginalOpsAnswerDuringABackgroundBuild() {
  setenv("TFTRT_EXT_BUILD_IN_BACKGROUND", "1", 1);
  Model model(kUnplanned);
  toy::hold_builds = true;
  model.node->Preload(Device::Cpu());
  Await([] { return toy::waiting == 1; });
  CHECK(model.Declines(3, Reason::kBuilding));
  for (int size = 9; size < 500; ++size) {
    CHECK(model.Declines(size, size < 11 ? Reason::kBuilding : Reason::kCacheFull));
  }
  toy::hold_builds = false;
  Await([&] { return model.Answers(3) && model.Answers(9) && model.Answers(10); });
  CHECK(toy::builds == 3);
}

void UnloadingDuringABackgroundBuildIsSafe() {
  setenv("TFTRT_EXT_BUILD_IN_BACKGROUND", "1", 1);
  toy::hold_builds = true;
  {
    Model running(kBare), queued(kBatchOnly);
    CHECK(running.Declines(1, Reason::kBuilding));
    Await([] { return toy::waiting == 1; });
    CHECK(queued.Declines(1, Reason::kBuilding));
  }
  toy::hold_builds = false;
  Model again(kBare);
  Await([&] { return again.Answers(1); });
  CHECK(toy::builds == 2);  // The one that was only queued was dropped.
}

// Returns the builder's message, or nothing if that version builds the
// segment's profiles.
std::string Refusal(const Model& model, const Segment& segment, const std::string& version) {
  static TftrtBackend table;
  static const TftrtHost host = {
      [](const char*, const TftrtSink*) -> const TftrtBackend* { return &table; }, nullptr,
      nullptr};
  SetHost(&host);
  table = toy::kGpuBackend;
  table.strongly_typed = version[0] != '8';
  table.version = version.c_str();
  std::string error;
  const EngineBuilder builder{model.node->bundle(), segment, *Backend::Find("toy", &error),
                              toy::Gpu()};
  CHECK(builder.Build(segment.profiles, "", false, &error).has_value() == error.empty());
  SetHost(&toy::kHost);
  return error;
}

void Fp8NeedsVersionTenSeven() {
  Model model(kUnplanned);
  Segment segment = model.node->segment();
  segment.precision = "FP8";
  CHECK(Refusal(model, segment, "10.6.0").find("10.7 or later") != std::string::npos);
  CHECK(Refusal(model, segment, "10.16.1").empty() && Refusal(model, segment, "11.0.0").empty());
}

void ARangeIsTunedForARoundLengthIfTheBuilderTakesIt() {
  Model model(kUnplanned);
  Segment segment = model.node->segment();
  const auto tunings = [&](const Profile& profile) {
    segment.inputs[0].dims.assign(profile.opt.size(), -1);
    segment.profiles = {profile};
    toy::tuned_lengths.clear();
    CHECK(Refusal(model, segment, "8.6.0").empty());
    return toy::tuned_lengths;
  };
  CHECK(tunings({{1, 1}, {3, 69}, {5, 88}}) == Shapes{72});
  CHECK(tunings({{1, 17}, {3, 100}, {3, 100}}) == Shapes{96});
  CHECK(tunings({{1, 69}, {3, 69}, {5, 69}}) == Shapes{69});
  CHECK(tunings({{1, 1}, {3, 5}, {5, 7}}) == Shapes{5});
  CHECK(tunings({{1, 1, 1, 3}, {3, 69, 69, 3}, {5, 88, 88, 3}}) == Shapes{69});
  toy::refused_length = 72;
  CHECK(tunings({{1, 1}, {3, 69}, {5, 88}}) == (Shapes{72, 69}));
}

void AFailedBuildIsNotTriedAgain() {
  Model model(kBare);
  toy::refuse_all = true;
  for (int i = 0; i < 5; ++i) CHECK(model.Declines(3, Reason::kBuildFailed));
  CHECK(toy::builds == 1);
  for (int size = 4; size < 500; ++size) CHECK(model.Declines(size, Reason::kBuildFailed));
  CHECK(toy::builds == EngineCache::kMaxFailures);
}

void ExactShapesTakeOverFromAFailedRange() {
  toy::refuse_ranges = true;
  for (const SegmentNumber number : {kUnplanned, kBatchOnly}) {
    Model model(number);
    toy::builds = 0;
    CHECK(model.Answers(5) && model.Answers(3) && model.Answers(5));
    CHECK(toy::builds == 3 && model.Declines(4, Reason::kBuildFailed));
  }
}

void RunningOutOfMemoryPasses() {
  Model model(kBare);
  toy::exhaust_memory = true;
  CHECK(!model.Answers(3));
  toy::exhaust_memory = false;
  Await([&] { return model.Answers(3); });
  VectorRequest request(3);
  request.has_room = false;
  CHECK(!request.RunOn(*model.node) && model.Answers(3) && toy::builds == 2);
}

void OnlyIdleEnginesAreEvictedAndTheIdlestFirst() {
  setenv("TFTRT_EXT_IDLE_SECONDS", "0", 1);
  Model model(kBare);
  CHECK(model.Answers(1) && model.Answers(2) && model.Answers(1) && model.Answers(3));
  CHECK(model.Answers(1) && toy::builds == 3 && toy::engines == 2);
  toy::hold_runs = true;
  InParallel(3, [&](int i) {
    if (i < 2) {
      CHECK(model.Answers(1 + 2 * i));
      return;
    }
    Await([] { return toy::waiting == 2; });
    CHECK(model.Declines(4, Reason::kCacheFull));
    toy::hold_runs = false;
  });
}

void ReadersOfACacheFileSeeOneWholeVersion() {
  const std::string path = work_folder + "/shared.plan";
  WriteCacheFile(path, std::string(50000, 'a'));
  InParallel(4, [&](int i) {
    for (int round = 0; round < 30; ++round) {
      WriteCacheFile(path, std::string(50000 + i, 'a' + i));
      const std::optional<std::string> read = ReadCacheFile(path);
      CHECK(read && *read == std::string(50000 + (*read)[0] - 'a', (*read)[0]));
    }
  });
}

void AKilledWriterLeavesOneWholeVersion() {
  const std::string path = work_folder + "/killed.plan";
  const std::string versions[] = {std::string(300000, 'a'), std::string(400000, 'b')};
  WriteCacheFile(path, versions[0]);
  for (int round = 0; round < 20; ++round) {
    const pid_t writer = fork();
    CHECK(writer >= 0);
    for (int i = 1; writer == 0; ++i) WriteCacheFile(path, versions[i % 2]);
    std::this_thread::sleep_for(std::chrono::milliseconds(5 + round));
    CHECK(kill(writer, SIGKILL) == 0 && waitpid(writer, nullptr, 0) == writer);
    const std::optional<std::string> read = ReadCacheFile(path);
    CHECK(read == versions[0] || read == versions[1]);
  }
}

void ManyThreadsLoadRunAndUnload() {
  setenv("TFTRT_EXT_IDLE_SECONDS", "0", 1);
  for (const char* background : {"0", "1"}) {
    setenv("TFTRT_EXT_BUILD_IN_BACKGROUND", background, 1);
    std::atomic<int> answered{0};
    InParallel(16, [&](int seed) {
      std::mt19937 random(seed);
      for (int round = 0; round < 20; ++round) {
        Model model(static_cast<SegmentNumber>(random() % 6));
        if (random() % 2) model.node->Preload(Device::Cpu());
        model.holder.reset();
        for (int i = 0; i < 30; ++i) answered += model.Answers(1 + random() % 12, random() % 1000);
      }
    });
    CHECK(answered > 1000);
    Await([] { return toy::engines == 0; });
  }
}

void AnEngineIsRetiredWhileOthersRunIt() {
  Model model(kSaved);
  const int64_t checks = model.node->counters().checks;
  InParallel(8, [&](int thread) {
    for (int i = 0; i < 50; ++i) {
      VectorRequest request(thread == 0 && i == 20 ? 8 : 4);
      request.checks = Checks::kMade;
      request.original_factor = thread == 0 && i == 20 ? 2 : -1;
      const bool answered = request.RunOn(*model.node);
      CHECK(thread != 0 || answered == (i < 20));
    }
  });
  CHECK(model.Declines(4, Reason::kWrongAnswer) && toy::engines == 0 && toy::builds == 0);
  CHECK(model.node->counters().checks - checks <= 9);
}

void GuardsAreReadOnAnotherThread() {
  std::atomic<int> right{0};
  std::vector<float> values(40);
  InParallel(4, [&](int thread) {
    for (int i = thread; i < 40; i += 4) {
      toy::Queue(toy::Gpu().stream(), [&values, i] { values[i] = i; });
      ReadWhenReady(toy::Gpu(), &values[i],
                    [&right, i, caller = std::this_thread::get_id()](auto value) {
                      right += value == i && std::this_thread::get_id() != caller;
                    });
    }
  });
  Await([&] { return right == 40; });
  std::lock_guard lock(toy::pinned_mutex);
  toy::pinned.clear();  // The waiter keeps its slots.
}

// Negates a vector `steps` times, with no op around it.
struct Direct : Model {
  Direct(SegmentNumber number, Device& device, size_t steps = 1, bool to_host = true)
      : Model(number),
        program{device, {}, {{steps, to_host || !device.is_gpu()}}, Checks::kSkipped} {
    for (size_t i = 0; i < steps; ++i) program.steps.push_back({node, {i}});
  }

  bool Answers(int64_t size, int64_t first = 1) const {
    std::vector<int64_t> input(size), output(size);
    for (int64_t i = 0; i < size; ++i) input[i] = first + i;
    std::vector<Value> inputs(1), outputs;
    inputs[0] = {input.data(), {size}, kInt64, true};
    if (!program.Run(std::move(inputs), &outputs)) return false;
    CHECK(outputs[0].dims == Shapes{size} && outputs[0].on_host == program.results[0].on_host);
    const Device& place = outputs[0].on_host ? Device::Cpu() : program.device;
    CHECK(place.Download(output.data(), outputs[0].data, size * sizeof(int64_t)));
    for (int64_t i = 0; i < size; ++i)
      CHECK(output[i] == (program.steps.size() % 2 ? -1 : 1) * input[i]);
    return true;
  }

  Program program;
};

void ARepeatedRoundTripIsOneLaunchAndOneWait() {
  const Direct model(kPadded, toy::Gpu());
  for (const int size : {15, 3, 9}) CHECK(model.Answers(size));
  const int64_t calls = toy::stream_calls, launches = CudaGraph::launches,
                runs = HostRoundTrip::runs;
  CHECK(model.Answers(7, -100));
  CHECK(toy::stream_calls == calls + 2 && CudaGraph::launches == launches + 1 &&
        HostRoundTrip::runs == runs + 1);
}

void ABrokenCaptureIsTriedAgainLater() {
  const Direct model(kPadded, toy::Gpu());
  const int64_t launches = CudaGraph::launches;
  toy::break_captures = true;
  for (int i = 0; i < 5; ++i) CHECK(model.Answers(7));
  CHECK(CudaGraph::launches == launches);
  toy::break_captures = false;
  Await([&] { return model.Answers(7) && CudaGraph::launches > launches; });
}

void ADirectMissCountsNothing() {
  const Direct model(kSaved, toy::Gpu(), 1);
  const Counters& counters = model.node->counters();
  const int64_t runs = counters.engine_runs, fallbacks = counters.FallbackRuns();
  for (int i = 0; i < 5; ++i) CHECK(model.Answers(4) && !model.Answers(4, INT32_MAX));
  CHECK(counters.engine_runs == runs + 5 && counters.FallbackRuns() == fallbacks);
}

void RoundTripsOverlapUpToTheNumberOfLanes() {
  const Direct model(kUnplanned, toy::Gpu());
  CHECK(model.Answers(1));
  toy::hold_runs = true;
  InParallel(13, [&](int i) {
    if (i > 0) {
      CHECK(model.Answers(1 + i % 8));
      return;
    }
    Await([] { return toy::waiting == Lane::kCount; });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    CHECK(toy::waiting == Lane::kCount);
    toy::hold_runs = false;
  });
}

void MuchScratchMemoryIsHeldOnlyByTheLargeLanes() {
  const Direct model(kUnplanned, toy::Gpu());
  toy::scratch_bytes = 257 << 20;
  const int64_t runs = HostRoundTrip::runs;
  CHECK(model.Answers(1));
  toy::hold_runs = true;
  InParallel(6, [&](int i) {
    if (i > 0) {
      CHECK(model.Answers(1 + i));
      return;
    }
    Await([] { return toy::waiting == Lane::kLargeCount; });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    CHECK(toy::waiting == Lane::kLargeCount);
    toy::hold_runs = false;
  });
  CHECK(HostRoundTrip::runs == runs + 6);
  toy::scratch_bytes = 0;
}

void ALaneThatIsPreferredIsWorthAWait() {
  using namespace std::chrono_literals;
  Device::Scope scope(toy::Gpu());
  const Lane::Set third(0b100);
  std::optional<Lane> held(std::in_place, toy::Gpu(), third, 0us);
  CHECK(held->number() == 2 && Lane(toy::Gpu(), third, 1ms).number() == 0);
  std::thread freeing([&] {
    std::this_thread::sleep_for(20ms);
    held.reset();
  });
  CHECK(Lane(toy::Gpu(), third, 60s).number() == 2);
  freeing.join();
}

void ManyThreadsCallDirectlyWhileModelsComeAndGo() {
  setenv("TFTRT_EXT_IDLE_SECONDS", "0", 1);
  const int64_t runs = HostRoundTrip::runs, launches = CudaGraph::launches;
  InParallel(32, [&](int seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 8; ++round) {
      const auto number = static_cast<SegmentNumber>(random() % 6);
      const Direct model(number, random() % 4 ? toy::Gpu() : Device::Cpu(), 1 + (random() % 4 == 0),
                         random() % 4);
      for (int i = 0; i < 30; ++i) {
        const bool answered = model.Answers(1 + random() % 8, random() % 1000);
        CHECK(answered || number == kBare || number == kBatchOnly);
      }
    }
  });
  CHECK(HostRoundTrip::runs > runs + 1000 && CudaGraph::launches > launches + 100);
}

void Run(const char* name, void (*test)()) {
  std::fprintf(stderr, "%s\n", name);
  test();
  if (BuildsInBackground(false) && std::getenv("TFTRT_EXT_BUILD_IN_BACKGROUND")) {
    // A build that is under way has no engine yet, and would count for the next test.
    const auto is_idle = std::make_shared<std::atomic<bool>>(false);
    RunInBackground(is_idle, [&flag = *is_idle] { flag = true; });
    Await([&] { return is_idle->load(); });
  }
  Await([] { return toy::engines == 0; });
  toy::Gpu().Synchronize();
  CHECK(toy::gpu_blocks == 0 && toy::pinned.empty());
  toy::builds = 0;
  toy::refuse_all = toy::refuse_ranges = false;
  setenv("TFTRT_EXT_BUILD_IN_BACKGROUND", "0", 1);
  setenv("TFTRT_EXT_IDLE_SECONDS", "300", 1);
}

}  // namespace
}  // namespace tftrt_ext

#define RUN(test) Run(#test, test)

int main(int argc, char** argv) {
  using namespace tftrt_ext;
  CHECK(argc == 4);
  bundle_path = argv[1];
  bundle_digest = argv[2];
  work_folder = argv[3];
  __sanitizer_install_malloc_and_free_hooks([](const volatile void*, size_t) { ++allocations; },
                                            [](const volatile void*) {});
  SetWarningHandler([](const std::string&) {});
  SetHost(&toy::kHost);
  RUN(ChecksumsMatchPublishedValues);
#ifndef __SANITIZE_THREAD__  // It has one thread, and takes the longest.
  RUN(EveryDamagedByteIsNoticed);
#endif
  RUN(AKilledWriterLeavesOneWholeVersion);  // It forks, so it comes before any thread.
  RUN(TargetsAdmitOnlyWhatCanLoadThem);
  RUN(ProfilesCoverDimensionsAndValues);
  RUN(AWarmRequestAllocatesNothing);
  RUN(Int64IsNarrowedOnlyWhereItFits);
  RUN(OneEngineAnswersEverySmallerBatchThatMeetsTheConditions);
  RUN(ProfilesThatShareAPlanLoadItOnce);
  RUN(OneBuildServesAllWhoWait);
  RUN(AFailedBuildIsNotTriedAgain);
  RUN(Fp8NeedsVersionTenSeven);
  RUN(ARangeIsTunedForARoundLengthIfTheBuilderTakesIt);
  RUN(ExactShapesTakeOverFromAFailedRange);
  RUN(RunningOutOfMemoryPasses);
  RUN(OnlyIdleEnginesAreEvictedAndTheIdlestFirst);
  RUN(ReadersOfACacheFileSeeOneWholeVersion);
  RUN(TheOriginalOpsAnswerDuringABackgroundBuild);
  RUN(UnloadingDuringABackgroundBuildIsSafe);
  RUN(ManyThreadsLoadRunAndUnload);
  RUN(AnEngineIsRetiredWhileOthersRunIt);
  RUN(GuardsAreReadOnAnotherThread);
  RUN(ARepeatedRoundTripIsOneLaunchAndOneWait);
  RUN(ABrokenCaptureIsTriedAgainLater);
  RUN(ADirectMissCountsNothing);
  RUN(RoundTripsOverlapUpToTheNumberOfLanes);
  RUN(MuchScratchMemoryIsHeldOnlyByTheLargeLanes);
  RUN(ALaneThatIsPreferredIsWorthAWait);
  RUN(ManyThreadsCallDirectlyWhileModelsComeAndGo);
}
