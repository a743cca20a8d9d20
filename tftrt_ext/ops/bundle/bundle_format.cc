#include "tftrt_ext/ops/bundle/bundle_format.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "tftrt_ext/ops/bundle/checksum.h"
#include "tftrt_ext/ops/core/support.h"

namespace tftrt_ext {
namespace {

constexpr std::string_view kMagic = "TFTRTEXT";
constexpr uint64_t kMaxIndexBytes = 1 << 28;
constexpr int64_t kMaxCount = 1 << 20;
constexpr int64_t kMaxRank = 64;
constexpr int64_t kMaxShapeValues = 1 << 10;
constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

struct Header {
  char magic[8];
  uint64_t version;
  uint64_t index_offset;
  uint64_t index_size;
  char digest[32];
};
static_assert(sizeof(Header) == kBlobAlignment);

// After the first problem every read gives its lowest legal value and every list is empty, so
// the callers need not check as they go. Lists grow item by item, never ahead of the bytes read.
class IndexParser {
 public:
  IndexParser(std::string_view bytes, uint64_t index_offset, uint64_t version)
      : version_(version),
        data_(bytes.substr(0, index_offset)),
        rest_(bytes.substr(index_offset)) {}

  // Returns the problem, or null.
  const char* Parse(BundleContent* content) {
    ReadBlobs();
    Each([&] {
      content->segments.push_back(ReadSegment());
      content->segments.back().key = Concat(content->digest, ":", content->segments.size() - 1);
    });
    Require(rest_.empty(), "its index has bytes left over");
    for (size_t i = 0; i < blobs_.size() && !problem_; ++i) {
      Require(uses_[i] == kPlan || blobs_[i].Intact(), "a blob fails its checksum");
    }
    return problem_;
  }

 private:
  enum Use : uint8_t { kPlan = 1, kEssential = 2 };

  bool Require(bool condition, const char* problem) {
    if (!condition && !problem_) problem_ = problem;
    return !problem_;
  }

  std::string_view Take(size_t size) {
    if (!Require(size <= rest_.size(), "its index ends early")) return {};
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  int64_t Int(int64_t low, int64_t high) {
    int64_t value = low;
    Take(sizeof(value)).copy(reinterpret_cast<char*>(&value), sizeof(value));
    return Require(low <= value && value <= high, "a number is out of range") ? value : low;
  }

  bool Flag() { return Int(0, 1); }

  std::string Text() { return std::string(Take(Int(0, kMaxCount))); }

  template <typename Read>
  void Each(Read read, int64_t limit = kMaxCount) {
    for (int64_t left = Int(0, limit); left > 0 && !problem_; --left) read();
  }

  int32_t Dtype() {
    const int64_t dtype = Int(0, kLargest);
    return Require(ElementSize(dtype) > 0, "an element type is unknown") ? dtype : 0;
  }

  std::vector<int64_t> Dims(int64_t low) {
    std::vector<int64_t> dims;
    Each([&] { dims.push_back(Int(low, kLargest)); }, kMaxRank);
    return dims;
  }

  // Zeros do not excuse the other dimensions from the limit.
  int64_t Product(const std::vector<int64_t>& dims, int64_t start, int64_t limit) {
    bool empty = false;
    for (const int64_t dim : dims) {
      empty |= dim == 0;
      if (dim == 0) continue;
      if (!Require(dim > 0 && start <= limit / dim, "a tensor's size is out of range")) return 0;
      start *= dim;
    }
    return empty ? 0 : start;
  }

  void ReadBlobs() {
    uint64_t offset = sizeof(Header);
    Each([&] {
      const uint64_t size = Int(0, data_.size());
      const uint32_t crc = Int(0, std::numeric_limits<uint32_t>::max());
      std::string sha256 = Text();
      const uint64_t end = RoundUp(offset + size, kBlobAlignment);
      if (!Require(end <= data_.size(), "a blob lies outside the file")) return;
      const std::string_view padding = data_.substr(offset + size, end - offset - size);
      Require(padding.find_first_not_of('\0') == padding.npos, "its padding is not zero");
      blobs_.push_back({data_.substr(offset, size), offset, crc, std::move(sha256)});
      offset = end;
    });
    Require(offset == data_.size(), "its blobs do not end at its index");
    uses_.resize(blobs_.size());
  }

  Blob ReadBlob(Use use = kEssential) {
    const size_t number = IndexInto(blobs_);
    if (problem_) return {};
    uses_[number] |= use;
    return blobs_[number];
  }

  Binding ReadBinding() {
    Binding binding{Text(), Dtype(), Flag(), Dims(-1)};
    if (binding.is_shape) {
      Require(binding.dtype == kInt32 || binding.dtype == kInt64, "a shape input is no integer");
      Product(binding.dims, 1, kMaxShapeValues);
    }
    return binding;
  }

  Derivation ReadDerivation(const Weight& weight) {
    Derivation recipe{Dtype(), Dims(0), IndexInto(weight.dims), ReadBlob(), Text()};
    std::vector<int64_t> axes(weight.dims.size());
    std::iota(axes.begin(), axes.end(), 0);
    const auto& order = recipe.order;
    Require(!problem_ && weight.dtype == kFloat32 && !weight.blob.bytes.empty() &&
                (recipe.source_dtype == kFloat32 || recipe.source_dtype == kInt8) &&
                std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end()) &&
                recipe.scales.bytes.size() / sizeof(float) == uint64_t(weight.dims[recipe.axis]),
            "a derivation does not fit its weight");
    return recipe;
  }

  Weight ReadWeight(std::string name) {
    Weight weight{std::move(name), Dtype(), Dims(0), ReadBlob(), std::nullopt};
    if (version_ >= 3 && Flag()) weight.derivation = ReadDerivation(weight);
    const int32_t stored = weight.derivation ? weight.derivation->source_dtype : weight.dtype;
    const uint64_t size = Product(weight.dims, ElementSize(stored), kLargest);
    Require(size == weight.blob.bytes.size(), "a weight's shape does not match its size");
    return weight;
  }

  GraphVariant ReadVariant() {
    GraphVariant variant{Text(), ReadBlob(), {}, {}, {}};
    Each([&] { variant.float32_nodes.push_back(Text()); });
    Each([&] {
      Weight& weight = variant.weights.emplace_back(ReadWeight(Text()));
      if (version_ < 3 || !Flag()) return;
      weight.rounded_to = Dtype();
      Require(weight.dtype == kFloat32 &&
                  (weight.rounded_to == kFloat16 || weight.rounded_to == kBfloat16),
              "a weight cannot be rounded to its type");
    });
    if (variant.name.rfind("typed", 0) == 0) Each([&] { variant.float16_nodes.push_back(Text()); });
    return variant;
  }

  Shapes ReadShapesOf(const std::vector<Binding>& inputs) {
    constexpr char kMismatch[] = "a profile does not match its segment's inputs";
    Shapes shapes;
    Require(Int(0, kMaxCount) == static_cast<int64_t>(inputs.size()), kMismatch);
    for (size_t i = 0; i < inputs.size() && !problem_; ++i) {
      const size_t end = shapes.size() + inputs[i].Width();
      Each([&] { shapes.push_back(Int(inputs[i].is_shape ? -kLargest - 1 : 0, kLargest)); });
      Require(shapes.size() == end, kMismatch);
    }
    return shapes;
  }

  template <typename Item>
  size_t IndexInto(const std::vector<Item>& items) {
    return Int(0, static_cast<int64_t>(items.size()) - 1);
  }

  template <typename Enum>
  Enum UpTo(Enum last) {
    return static_cast<Enum>(Int(0, static_cast<int64_t>(last)));
  }

  Conditions ReadConditions(const std::vector<Binding>& inputs) {
    Conditions conditions;
    auto& steps = conditions.steps;
    std::vector<int64_t> starts = {0};
    for (size_t i = 0; i < inputs.size() && !problem_; ++i) {
      starts.push_back(starts.back() + inputs[i].Width());
    }
    Each([&] {
      Conditions::Step step{UpTo(Conditions::Op::kBroadcast), 0, 0};
      if (step.op == Conditions::Op::kConstant) {
        step.a = Int(-kLargest, kLargest);
        Int(0, 0);
      } else if (step.op == Conditions::Op::kInput) {
        const size_t input = IndexInto(inputs);
        if (!problem_) step.a = starts[input] + Int(0, starts[input + 1] - starts[input] - 1);
      } else {
        step.a = IndexInto(steps);
        step.b = IndexInto(steps);
      }
      steps.push_back(step);
    });
    Each([&] {
      conditions.checks.push_back(
          {IndexInto(steps), UpTo(Conditions::Relation::kBroadcastsTo), IndexInto(steps), Text()});
    });
    return conditions;
  }

  static bool HaveRows(const std::vector<Binding>& bindings) {
    return !bindings.empty() &&
           std::none_of(bindings.begin(), bindings.end(), [](const Binding& binding) {
             return binding.is_shape || binding.dims.empty();
           });
  }

  // An optional field. Those that only Python reads need no mention here.
  void ReadField(Segment& segment) {
    const std::string name = Text();
    std::vector<int64_t> values;
    Each([&] { values.push_back(Int(-kLargest, kLargest)); });
    const int64_t first = values.empty() ? 0 : values[0];
    if (name == "has_guard") segment.has_guard = first;
    if (name == "waits_for_host") segment.waits_for_host = first;
    if (name == "text_inputs") segment.text_inputs = values;
    if (name == "text_outputs") segment.text_outputs = values;
    if (name == "refittable") segment.options.refittable = first;
    if (name == "same_compute_capability") segment.options.same_compute_capability = first;
  }

  Segment ReadSegment() {
    Segment segment;
    segment.name = Text();
    segment.precision = Text();
    segment.needs_int64 = Flag();
    segment.live_requests = Int(0, kLargest);
    segment.options = {Flag(),
                       Int(0, kLargest),
                       Flag(),
                       Int(0, kLargest),
                       static_cast<int32_t>(Int(0, 5)),
                       Flag(),
                       Flag(),
                       version_ >= 2 && Flag(),
                       version_ >= 2 && Flag(),
                       version_ >= 2 ? Int(0, kLargest) : 0,
                       version_ >= 2 && Flag(),
                       version_ >= 2 && Flag(),
                       version_ >= 2 && Flag()};
    if (version_ >= 3) Each([&] { ReadField(segment); });
    Each([&] { segment.inputs.push_back(ReadBinding()); });
    Require(std::is_partitioned(segment.inputs.begin(), segment.inputs.end(),
                                [](const Binding& input) { return !input.is_shape; }),
            "a segment's shape inputs do not come last");
    Each([&] { segment.outputs.push_back(ReadBinding()); });
    segment.engine_outputs = segment.outputs;
    if (segment.has_guard) segment.engine_outputs.push_back({"tftrt_guard", kFloat32, false, {1}});
    Require(!segment.options.pads_batch || (HaveRows(segment.inputs) && HaveRows(segment.outputs)),
            "a segment that pads its batch has a tensor without rows");
    if (version_ >= 2) segment.conditions = ReadConditions(segment.inputs);
    Each([&] { segment.variants.push_back(ReadVariant()); });
    Require(segment.FindVariant("float"), "a segment has no float variant");
    if (version_ >= 3) Each([&] { segment.variables.push_back(ReadWeight(Text())); });
    Each([&] { segment.fallback_weights.push_back(ReadWeight("")); });
    Each([&] {
      const std::vector<Binding>& inputs = segment.inputs;
      Profile profile{ReadShapesOf(inputs), ReadShapesOf(inputs), ReadShapesOf(inputs)};
      Require(problem_ || profile.Fits(profile.opt), "a profile's bounds are out of order");
      segment.profiles.push_back(std::move(profile));
    });
    Each([&] {
      const size_t profile = IndexInto(segment.profiles);
      // The blob may hold profiles that the segment has dropped.
      const int32_t index = version_ >= 2 ? Int(0, kMaxCount) : 0;
      segment.plans.push_back(
          {profile, index, Text(), ReadBlob(kPlan), version_ >= 3 ? Text() : ""});
    });
    ReadBlob();  // The notes, which only Python reads.
    return segment;
  }

  const uint64_t version_;
  const std::string_view data_;
  std::string_view rest_;
  std::vector<Blob> blobs_;
  std::vector<uint8_t> uses_;
  const char* problem_ = nullptr;
};

}  // namespace

bool Blob::Intact() const { return Crc32(bytes) == crc; }

const GraphVariant* Segment::FindVariant(std::string_view form_name) const {
  for (const GraphVariant& variant : variants) {
    if (variant.name == form_name) return &variant;
  }
  return nullptr;
}

bool ParseBundle(std::string_view bytes, BundleContent* content, std::string* problem) {
  const auto damaged = [&](const char* how) {
    *problem = Concat("is damaged: ", how, ". Copy the model again, or convert it again.");
    return false;
  };
  Header header;
  if (bytes.size() < sizeof(header)) return damaged("it is shorter than its header");
  std::memcpy(&header, bytes.data(), sizeof(header));
  if (bytes.substr(0, kMagic.size()) != kMagic || header.version == 0) {
    return damaged("it does not start as a bundle does");
  }
  if (header.version > kFormatVersion) {
    *problem = Concat("has format version ", header.version, ", and this tftrt_ext reads up to ",
                      "version ", kFormatVersion, ". Upgrade tftrt_ext.");
    return false;
  }
  if (header.index_offset < sizeof(header) || header.index_offset > bytes.size() ||
      header.index_size != bytes.size() - header.index_offset) {
    return damaged("its length is not the one in its header");
  }
  if (header.index_size > kMaxIndexBytes) return damaged("its index is over the size limit");
  const std::string digest = Sha256(bytes.substr(header.index_offset));
  if (digest != std::string_view(header.digest, sizeof(header.digest))) {
    return damaged("its index fails its checksum");
  }
  *content = {Hex(digest), {}};
  const char* how = IndexParser(bytes, header.index_offset, header.version).Parse(content);
  return how ? damaged(how) : true;
}

}  // namespace tftrt_ext
