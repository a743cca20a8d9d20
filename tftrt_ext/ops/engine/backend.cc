#include "tftrt_ext/ops/engine/backend.h"

#include <cstdio>
#include <cstdlib>
#include <sstream>

namespace tftrt_ext {
namespace {

struct TargetParts {
  explicit TargetParts(const std::string& target) {
    std::istringstream parts(target);
    std::getline(parts >> family >> version >> architecture >> std::ws, model);
  }

  std::array<int, 3> Version() const { return VersionNumbers(version); }

  int ComputeCapability() const {
    int number = 0;
    std::sscanf(architecture.c_str(), "sm_%4d", &number);
    return number;
  }

  std::string family, version, architecture, model;
};

bool IsOpenEnded(const std::string& part) { return !part.empty() && part.back() == '+'; }

}  // namespace

std::optional<Backend> Backend::Find(const std::string& name, std::string* why_not) {
  if (name == "tensorrt-native") {
    if (const TftrtBackend* api = NativeBackend(why_not)) return Backend(api, false);
  } else if (HostCall host; host) {
    const TftrtSink sink = SinkTo(why_not);
    if (const TftrtBackend* api = host->find_backend(name.c_str(), &sink))
      return Backend(api, true);
  } else {
    *why_not = "tensorrt-native is the only backend in a process without Python";
  }
  return std::nullopt;
}

std::optional<Backend> Backend::Choose(bool for_gpu, std::string* why_not) {
  std::vector<std::string> names = {EnvString("TFTRT_EXT_BACKEND")};
  if (names[0].empty()) {
    names = {"onnxruntime"};
    if (for_gpu) names = {"tensorrt-native", "tensorrt", "tensorrt-rtx"};
    if (for_gpu && !HasHost()) names.resize(1);
  }
  why_not->clear();
  for (const std::string& name : names) {
    std::string why;
    if (std::optional<Backend> backend = Find(name, &why)) return backend;
    *why_not += Concat(why_not->empty() ? "" : "; ", name, ": ", why);
  }
  return std::nullopt;
}

void Backend::Release(void (*TftrtBackend::*function)(void*), void* object) const {
  std::optional<HostCall> call;
  if (object && (!hosted_ || call.emplace())) (api_->*function)(object);
}

std::vector<const GraphVariant*> Backend::ChooseVariants(const Segment& segment) const {
  const GraphVariant* variant = segment.FindVariant(api_->strongly_typed ? "strong" : "weak");
  if (!variant) variant = segment.FindVariant("float");
  const GraphVariant* better = nullptr;
  if (api_->has_attention) better = segment.FindVariant("attention");
  if (api_->on_gpu && !api_->strongly_typed) better = segment.FindVariant("typed");
  if (better) return {better, variant};
  return {variant};
}

std::string Backend::Target(const Device& device, const EngineOptions& options) const {
  const std::string start = Concat(api_->family, " ", api_->version);
  if (!api_->on_gpu) return start + " cpu";
  if (api_->portable_plans) return start + " any";
  const std::string gpu = Concat(device.compute_capability(), " ",
                                 options.same_compute_capability ? "any" : device.model());
  return Concat(start, options.version_compatible ? "+" : "", " sm_",
                options.hardware_compatible ? "80+" : gpu);
}

std::array<int, 3> VersionNumbers(const std::string& version) {
  std::array<int, 3> numbers = {};
  std::sscanf(version.c_str(), "%4d.%4d.%4d", &numbers[0], &numbers[1], &numbers[2]);
  return numbers;
}

bool Admits(const std::string& target, const std::string& machine) {
  const TargetParts plan(target), here(machine);
  const bool version_fits = IsOpenEnded(plan.version) ? here.Version()[0] == plan.Version()[0] &&
                                                            here.Version() >= plan.Version()
                                                      : here.version == plan.version;
  const bool architecture_fits = IsOpenEnded(plan.architecture)
                                     ? here.ComputeCapability() >= plan.ComputeCapability()
                                     : here.architecture == plan.architecture;
  // Plans of formats 1 and 2 name no model. They prove themselves on their first request.
  const bool model_fits = plan.model.empty() || plan.model == "any" || plan.model == here.model;
  return plan.family == here.family && version_fits && architecture_fits && model_fits;
}

}  // namespace tftrt_ext
