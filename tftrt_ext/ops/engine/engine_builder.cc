#include "tftrt_ext/ops/engine/engine_builder.h"

#include <map>
#include <mutex>

#include "tftrt_ext/ops/bundle/parser_model.h"
#include "tftrt_ext/ops/engine/disk_cache.h"

namespace tftrt_ext {
namespace {

// One timing cache. A backend merges what it finds here into its own before it writes.
struct Timings {
  static void Read(void* self, const TftrtSink* out) {
    const Timings& timings = *static_cast<Timings*>(self);
    std::optional<std::string> content = ReadCacheFile(timings.path);
    if (!content) {
      std::lock_guard lock(mutex);
      content = InMemory()[timings.machine];
    }
    tftrt_ext::Write(out, *content);
  }

  static void Write(void* self, const void* data, size_t size) {
    const Timings& timings = *static_cast<Timings*>(self);
    const std::string_view content(static_cast<const char*>(data), size);
    WriteCacheFile(timings.path, content);
    std::lock_guard lock(mutex);
    InMemory()[timings.machine] = content;
  }

  static std::map<std::string, std::string>& InMemory() {
    static auto* const by_machine = new std::map<std::string, std::string>;
    return *by_machine;
  }
  static inline std::mutex mutex;

  std::string machine;
  std::string path;
};

// A TftrtSpec and the arrays that it points to. What only a build needs is left null.
struct Spec : TftrtSpec {
  explicit Spec(const EngineBuilder& builder)
      : TftrtSpec{},
        input_list(TensorsOf(builder.segment.inputs)),
        output_list(TensorsOf(builder.segment.engine_outputs)) {
    const Segment& segment = builder.segment;
    key = segment.key.c_str();
    precision = segment.precision.c_str();
    inputs = input_list.data();
    input_count = input_list.size();
    outputs = output_list.data();
    output_count = output_list.size();
    workspace_bytes = segment.options.workspace_bytes;
    optimization_level = segment.options.optimization_level;
    hardware_compatible = segment.options.hardware_compatible;
    same_compute_capability = segment.options.same_compute_capability;
    version_compatible = segment.options.version_compatible;
    tf32 = segment.options.tf32;
    // TensorRT-RTX builds other plans with no GPU, but not these.
    refittable = segment.options.refittable && builder.device.is_gpu();
    if (builder.device.is_gpu()) {
      device = &builder.device;
      stream = builder.device.stream();
      allocate = [](void* self, size_t size) { return static_cast<Device*>(self)->Allocate(size); };
      deallocate = [](void* self, void* memory, void* user) {
        static_cast<Device*>(self)->Deallocate(memory, user);
      };
    }
  }
  Spec(const Spec&) = delete;

  bool AddModel(const Bundle& bundle, const GraphVariant& variant, std::string* error) {
    if (!parsed.Make(bundle, variant, error)) return false;
    for (const Weight& weight : parsed.weights()) {
      weight_list.push_back({weight.name.c_str(), const_cast<char*>(weight.blob.bytes.data()),
                             const_cast<int64_t*>(weight.dims.data()),
                             static_cast<int32_t>(weight.dims.size()), weight.dtype, false, true});
    }
    weights = weight_list.data();
    weight_count = weight_list.size();
    graph = variant.graph.bytes.data();
    graph_size = variant.graph.bytes.size();
    model = parsed.bytes().data();
    model_size = parsed.bytes().size();
    model_path = ParserModel::kPath;
    return true;
  }

  ParserModel parsed;
  std::vector<TftrtTensor> input_list, output_list, weight_list;
};

std::string Unsupported(const EngineBuilder& builder) {
  const Backend& backend = builder.backend;
  const std::string& precision = builder.segment.precision;
  if (backend->on_gpu && !backend->portable_plans && !builder.device.is_gpu()) {
    return Concat(backend->name, " needs a GPU, and TensorFlow sees none");
  }
  if (builder.segment.needs_int64 && !backend->has_int64) {
    return Concat("this segment needs 64-bit integers, which TensorRT ", backend->version,
                  " lacks. Use TensorRT 10 or later.");
  }
  if (backend->on_gpu && !backend->strongly_typed && (precision == "BF16" || precision == "FP8")) {
    return Concat("TensorRT ", backend->version, " cannot build ", precision,
                  " engines. Use TensorRT 10 or later, or convert to FP16 or INT8.");
  }
  if (precision == "FP8" && backend->on_gpu && !backend->portable_plans &&
      VersionNumbers(backend->version) < std::array{10, 7, 0}) {
    return Concat("FP8 with a scale for each channel needs TensorRT 10.7 or later, and this is ",
                  backend->version, ". Upgrade it, or convert to FP16 or INT8.");
  }
  if (builder.segment.options.same_compute_capability && backend->on_gpu &&
      !backend->portable_plans && VersionNumbers(backend->version) < std::array{10, 9, 0}) {
    return Concat("same_compute_capability needs TensorRT 10.9 or later, and this is ",
                  backend->version, ". Use hardware_compatible, or rebuild on each GPU model.");
  }
  return "";
}

// The only conversion at an engine's boundary is between int64 and int32.
bool TypesAgree(const std::vector<Binding>& bindings, const std::vector<TftrtTensor>& tensors,
                std::string* error) {
  for (size_t i = 0; i < bindings.size(); ++i) {
    const int32_t declared = bindings[i].dtype, actual = tensors[i].dtype;
    if (declared != actual && !(declared == kInt64 && actual == kInt32)) {
      *error = Concat("the engine has ONNX type ", actual, " for ", bindings[i].name, ", not ",
                      declared);
      return false;
    }
  }
  return true;
}

std::optional<std::string> BuildFrom(const EngineBuilder& builder, const GraphVariant& variant,
                                     const std::vector<Profile>& profiles,
                                     const std::string& timings_path, bool will_load,
                                     std::string* error) {
  const auto& [bundle, segment, backend, device, cancelled] = builder;
  Spec spec(builder);
  if (!spec.AddModel(*bundle, variant, error)) return std::nullopt;
  spec.will_load = will_load;
  if (will_load) spec.refittable = false;  // No conversion will refit a plan of run time.
  spec.cancelled = cancelled;

  std::vector<const char*> float32_nodes, float16_nodes;
  for (const std::string& node : variant.float32_nodes) float32_nodes.push_back(node.c_str());
  for (const std::string& node : variant.float16_nodes) float16_nodes.push_back(node.c_str());
  spec.float32_nodes = float32_nodes.data();
  spec.float32_node_count = float32_nodes.size();
  spec.float16_nodes = float16_nodes.data();
  spec.float16_node_count = float16_nodes.size();

  std::vector<TftrtRange> ranges;
  for (const Profile& profile : profiles) {
    size_t at = 0;
    for (const Binding& input : segment.inputs) {
      ranges.push_back({profile.min.data() + at, profile.opt.data() + at, profile.max.data() + at,
                        static_cast<int64_t>(input.Width())});
      at += input.Width();
    }
  }
  spec.ranges = ranges.data();
  spec.profile_count = profiles.size();

  const std::string machine = backend.Target(device);
  Timings timings{machine, timings_path.empty()
                               ? CachePath(builder.CacheFolder(), machine, ".timings")
                               : timings_path};
  spec.timings = &timings;
  spec.read_timings = Timings::Read;
  spec.write_timings = Timings::Write;

  std::shared_lock lock(DeviceWideWork());
  Device::Scope scope(device);
  std::string plan;
  const TftrtSink sink = SinkTo(&plan);
  if (backend.Call(&TftrtBackend::build, error, &spec, &sink)) return plan;
  if (error->find("libnvinfer_lean") != std::string::npos) {
    *error +=
        ". version_compatible needs TensorRT's lean runtime on LD_LIBRARY_PATH: install the "
        "package tensorrt-lean-cu12 or libnvinfer-lean, of TensorRT's own version";
  }
  return std::nullopt;
}

std::optional<std::string> BuildFromAnyVariant(const EngineBuilder& builder,
                                               const std::vector<Profile>& profiles,
                                               const std::string& timings_path, bool will_load,
                                               std::string* error) {
  const auto& [bundle, segment, backend, device, cancelled] = builder;
  const std::vector<const GraphVariant*> variants = backend.ChooseVariants(segment);
  for (size_t i = 0;; ++i) {
    error->clear();
    std::optional<std::string> plan =
        BuildFrom(builder, *variants[i], profiles, timings_path, will_load, error);
    if (plan || i + 1 == variants.size() || (cancelled && *cancelled)) return plan;
    Warn(Concat(segment.name, " is built from its ", variants[i + 1]->name, " graph, since ",
                backend->name, " refused its ", variants[i]->name, " graph: ", *error));
  }
}

}  // namespace

// Attention's FP16 kernels want aligned rows. Tuned for another length, TensorRT 8.6 puts the whole
// model in FP32 or compiles it wrongly. Tuned for a round one, a range serves the others too.
std::optional<std::string> EngineBuilder::Build(const std::vector<Profile>& profiles,
                                                const std::string& timings_path, bool will_load,
                                                std::string* error) const {
  *error = Unsupported(*this);
  if (!error->empty()) return std::nullopt;
  std::vector<Profile> rounded = profiles;
  bool differs = false;
  for (Profile& profile : rounded) {
    const Profile tuned = profile.WithRoundTuning(segment.inputs);
    if (tuned.opt == profile.opt || segment.conditions.FirstBroken(tuned.opt)) continue;
    profile = tuned, differs = true;
  }
  auto plan = BuildFromAnyVariant(*this, rounded, timings_path, will_load, error);
  if (plan || !differs || (cancelled && *cancelled)) return plan;
  // Only a shape that was seen is sure to be valid.
  return BuildFromAnyVariant(*this, profiles, timings_path, will_load, error);
}

std::string EngineBuilder::CacheFolder() const { return tftrt_ext::CacheFolder(backend->on_gpu); }

std::string EngineBuilder::PlanPath(const std::vector<Profile>& profiles) const {
  const EngineOptions& options = segment.options;
  // A compatible plan is filed under this machine too, so that lookups need one name only.
  std::string identity = Concat(backend.Target(device), " ", Target(), " ", segment.precision, " ",
                                options.workspace_bytes, " ", options.optimization_level, " ",
                                options.tf32, options.refittable ? " refittable" : "");
  for (const GraphVariant* variant : backend.ChooseVariants(segment)) {
    identity += variant->graph.sha256;
    for (const std::string& node : variant->float32_nodes) identity += " " + node;
    for (const Weight& weight : variant->weights) {
      identity += Concat(" ", weight.name, " ", weight.dtype, " ", weight.rounded_to, " ",
                         weight.blob.sha256);
      for (const int64_t size : weight.dims) identity += Concat(" ", size);
    }
  }
  for (const Profile& profile : profiles) identity += profile.Identity();
  return CachePath(CacheFolder(), identity, ".plan");
}

void EngineBuilder::CachePlan(const std::vector<Profile>& profiles, std::string_view plan) const {
  WriteCacheFile(PlanPath(profiles), plan);
  TrimCache(CacheFolder());
}

std::shared_ptr<const LoadedPlan> EngineBuilder::Load(std::string_view plan,
                                                      std::string* error) const {
  std::shared_lock lock(DeviceWideWork());
  Device::Scope scope(device);
  auto loaded = std::make_shared<LoadedPlan>(*this);
  // A stripped plan does not say which graph variant it was built from, so each is tried.
  for (const GraphVariant* variant : backend.ChooseVariants(segment)) {
    Spec spec(*this);
    if ((spec.refittable || !backend->on_gpu) && !spec.AddModel(*bundle, *variant, error)) break;
    loaded->handle = backend.Call(&TftrtBackend::load, error, &spec, plan.data(), plan.size());
    loaded->inputs = spec.input_list;
    loaded->outputs = spec.output_list;
    if (loaded->handle || !spec.refittable) break;
  }
  const bool ok = loaded->handle && TypesAgree(segment.inputs, loaded->inputs, error) &&
                  TypesAgree(segment.engine_outputs, loaded->outputs, error);
  return ok ? loaded : nullptr;
}

std::optional<std::string> EngineBuilder::Refit(std::string_view plan,
                                                const std::vector<TftrtTensor>& initializers,
                                                int64_t changed_count, std::string* error) const {
  const GraphVariant& variant = *backend.ChooseVariants(segment).front();
  Spec spec(*this);
  if (!spec.AddModel(*bundle, variant, error)) return std::nullopt;
  spec.initializers = initializers.data();
  spec.initializer_count = initializers.size();
  spec.changed_count = changed_count;
  std::shared_lock lock(DeviceWideWork());
  Device::Scope scope(device);
  std::string result;
  const TftrtSink sink = SinkTo(&result);
  if (backend.Call(&TftrtBackend::refit, error, &spec, plan.data(), plan.size(), &sink)) {
    return result;
  }
  return std::nullopt;
}

LoadedPlan::~LoadedPlan() {
  Device::Scope scope(builder.device);
  builder.backend.Release(&TftrtBackend::release_engine, handle);
}

std::vector<TftrtTensor> TensorsOf(const std::vector<Binding>& bindings) {
  std::vector<TftrtTensor> tensors;
  for (const Binding& binding : bindings) {
    tensors.push_back({binding.name.c_str(), nullptr, const_cast<int64_t*>(binding.dims.data()),
                       static_cast<int32_t>(binding.dims.size()), binding.dtype, binding.is_shape,
                       true});
  }
  return tensors;
}

std::shared_mutex& DeviceWideWork() {
  static auto* const mutex = new std::shared_mutex;
  return *mutex;
}

}  // namespace tftrt_ext
