#include "tftrt_ext/ops/bundle/profile.h"

#include <algorithm>

#include "tftrt_ext/ops/core/support.h"

namespace tftrt_ext {
namespace {

int64_t ValueAt(const TftrtTensor& tensor, int64_t i) {
  return tensor.dtype == kInt32 ? static_cast<const int32_t*>(tensor.data)[i]
                                : static_cast<const int64_t*>(tensor.data)[i];
}

template <typename Item>
std::string Join(size_t count, const char* separator, Item item) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += Concat(i ? separator : "", item(i));
  return text;
}

}  // namespace

size_t Binding::Width() const {
  if (!is_shape) return dims.size();
  size_t count = 1;
  for (const int64_t dim : dims) count *= dim;
  return count;
}

bool Profile::Fits(const Shapes& shapes) const {
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (shapes[i] < min[i] || shapes[i] > max[i]) return false;
  }
  return true;
}

std::string Profile::Identity() const {
  std::string text;
  for (const Shapes* shapes : {&min, &opt, &max}) {
    for (const int64_t number : *shapes) text += Concat(" ", number);
  }
  return text;
}

bool Profile::IsNear(const Shapes& shapes) const {
  return std::equal(shapes.begin(), shapes.end(), max.begin(), [](int64_t size, int64_t most) {
    return size <= most || (size - 1) / 4 < most;
  });
}

bool Profile::FitsPadded(const std::vector<Binding>& bindings, const Shapes& shapes) const {
  if (max[0] <= shapes[0] || min != max) return false;
  size_t at = 0;
  for (const Binding& binding : bindings) {
    if (shapes[at] != shapes[0] || max[at] != max[0]) return false;
    for (const size_t end = at + binding.Width(); ++at < end;) {
      if (shapes[at] != max[at]) return false;
    }
  }
  return true;
}

Profile Profile::WithRoundTuning(const std::vector<Binding>& bindings) const {
  constexpr int64_t kStep = 8;
  Profile tuned = *this;
  size_t at = 0;
  for (const Binding& binding : bindings) {
    if (binding.is_shape) return *this;  // What its values have to do with the lengths is unknown.
    for (size_t i = at + 1; i < at + binding.Width() && binding.Width() <= 3; ++i) {
      const int64_t below = opt[i] - opt[i] % kStep;
      if (below < opt[i] && max[i] - below >= kStep) {
        tuned.opt[i] = below + kStep;
      } else if (below >= std::max<int64_t>(min[i], 1)) {
        tuned.opt[i] = below;
      }
    }
    at += binding.Width();
  }
  return tuned;
}

Profile Profile::UpToBatch(const std::vector<Binding>& bindings, const Shapes& shapes) {
  std::vector<size_t> batched, values;
  size_t at = 0;
  for (const Binding& binding : bindings) {
    if (binding.is_shape && binding.Width() > 0) values.push_back(at);
    if (!binding.is_shape && !binding.dims.empty() && binding.dims[0] < 0) batched.push_back(at);
    at += binding.Width();
  }
  Profile profile = Exact(shapes);
  if (batched.empty()) return profile;
  int64_t batch = shapes[batched[0]];
  for (const size_t place : batched) batch = std::min(batch, shapes[place]);
  for (const size_t place : batched) {
    if (shapes[place] % batch != 0) return Exact(shapes);
    profile.min[place] /= batch;
  }
  for (const size_t place : values) {
    if (shapes[place] == batch) profile.min[place] = 1;
  }
  return profile;
}

Profile Profile::Around(const std::vector<Profile>& known, const Shapes& shapes, int64_t factor) {
  Profile profile = Exact(shapes);
  for (size_t i = 0; i < shapes.size() && !known.empty(); ++i) {
    int64_t low = known[0].min[i], high = known[0].max[i];
    for (const Profile& other : known) {
      low = std::min(low, other.min[i]);
      high = std::max(high, other.max[i]);
    }
    const int64_t size = shapes[i];
    const int64_t reach = size > 0 && size <= INT32_MAX / factor ? factor : 1;
    profile.min[i] = size < low ? size / (size >= reach ? reach : 1) : low;
    profile.max[i] = size > high ? size * reach : high;
  }
  return profile;
}

bool Conforms(const std::vector<Binding>& bindings, const TftrtTensor* inputs) {
  for (size_t i = 0; i < bindings.size(); ++i) {
    const std::vector<int64_t>& dims = bindings[i].dims;
    if (!std::equal(dims.begin(), dims.end(), inputs[i].dims, inputs[i].dims + inputs[i].rank,
                    [](int64_t wanted, int64_t got) { return wanted < 0 || wanted == got; })) {
      return false;
    }
  }
  return true;
}

void ReadShapes(const std::vector<Binding>& bindings, const TftrtTensor* inputs, Shapes* shapes) {
  shapes->clear();
  for (size_t i = 0; i < bindings.size(); ++i) {
    for (size_t j = 0, width = bindings[i].Width(); j < width; ++j) {
      shapes->push_back(bindings[i].is_shape ? ValueAt(inputs[i], j) : inputs[i].dims[j]);
    }
  }
}

std::string Describe(const TftrtTensor* inputs, size_t count) {
  constexpr int64_t kMostValuesShown = 16;
  return Join(count, " ", [&](size_t i) {
    const TftrtTensor& input = inputs[i];
    std::string text = "[" + Join(input.rank, ",", [&](size_t j) { return input.dims[j]; }) + "]";
    if (input.is_shape && ElementCount(input) <= kMostValuesShown) {
      const auto value = [&](size_t j) { return ValueAt(input, j); };
      text += "=(" + Join(ElementCount(input), ",", value) + ")";
    }
    return text;
  });
}

std::string Describe(const std::vector<Binding>& bindings, const Profile& profile) {
  size_t at = 0;
  const auto next = [&](size_t) {
    const int64_t low = profile.min[at], high = profile.max[at];
    ++at;
    return low == high ? Concat(low) : Concat(low, "..", high);
  };
  return Join(bindings.size(), " ",
              [&](size_t i) { return "[" + Join(bindings[i].Width(), ",", next) + "]"; });
}

}  // namespace tftrt_ext
