// Parses and checks a bundle's bytes. docs/format.md gives the layout and the limits.

#ifndef TFTRT_EXT_OPS_BUNDLE_BUNDLE_FORMAT_H_
#define TFTRT_EXT_OPS_BUNDLE_BUNDLE_FORMAT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tftrt_ext/ops/bundle/conditions.h"
#include "tftrt_ext/ops/bundle/profile.h"

namespace tftrt_ext {

constexpr uint64_t kFormatVersion = 3;
constexpr uint64_t kBlobAlignment = 64;

struct Blob {
  std::string_view bytes;
  uint64_t offset = 0;
  uint32_t crc = 0;
  std::string sha256 = "";

  bool Intact() const;
};

// Says that a float weight is another array, transposed and then scaled along one axis.
struct Derivation {
  int32_t source_dtype = 0;
  std::vector<int64_t> order;  // The source's axis for each of the weight's.
  size_t axis = 0;
  Blob scales;
  std::string sha256;  // Of the weight.
};

struct Weight {
  std::string name;  // Empty for the fallback's.
  int32_t dtype = 0;
  std::vector<int64_t> dims;
  Blob blob;  // With a derivation it is the source, until `Bundle` puts the result in its place.
  std::optional<Derivation> derivation;
  int32_t rounded_to = 0;  // The 16-bit type in which the graph takes this float weight, if any.
};

struct GraphVariant {
  std::string name;
  Blob graph;
  std::vector<std::string> float32_nodes, float16_nodes;
  std::vector<Weight> weights;
};

struct Plan {
  size_t profile = 0;
  int32_t index = 0;  // That profile's number inside the plan.
  std::string target;
  Blob blob;               // Its checksum is left for whoever loads it.
  std::string checked_on;  // The machine on which it passed a check, if any.
};

struct EngineOptions {
  bool allow_build_at_runtime = true;
  int64_t maximum_cached_engines = 1;
  bool batch_only = false;
  int64_t workspace_bytes = 0;
  int32_t optimization_level = 3;
  bool hardware_compatible = false;
  bool version_compatible = false;
  bool tf32 = false;
  bool pads_batch = false;
  int64_t padding_percent = 0;
  bool shares_weights = false;
  bool grows_profiles = false;
  bool build_in_background = false;
  bool refittable = false;
  bool same_compute_capability = false;
};

struct Segment {
  std::string key;
  std::string name;
  std::string precision;
  bool needs_int64 = false;
  int64_t live_requests = 0;
  EngineOptions options;
  bool has_guard = false;
  bool waits_for_host = false;  // Such an engine cannot be recorded as a CUDA graph.
  // The mask's largest value, then the inputs that are texts, the mask first. See text_length.h.
  std::vector<int64_t> text_inputs;
  std::vector<int64_t> text_outputs;  // Their axis 1 is as long as the texts.
  std::vector<Binding> inputs, outputs;
  std::vector<Binding> engine_outputs;  // The outputs, and then the guard.
  Conditions conditions;
  std::vector<GraphVariant> variants;
  std::vector<Weight> variables;
  std::vector<Weight> fallback_weights;
  std::vector<Profile> profiles;
  std::vector<Plan> plans;

  const GraphVariant* FindVariant(std::string_view form_name) const;
};

struct BundleContent {
  std::string digest;
  std::vector<Segment> segments;
};

// The content points into `bytes`. `problem` completes a sentence that starts with the file's name.
bool ParseBundle(std::string_view bytes, BundleContent* content, std::string* problem);

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_BUNDLE_BUNDLE_FORMAT_H_
