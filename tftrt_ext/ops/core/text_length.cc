#include "tftrt_ext/ops/core/text_length.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tftrt_ext/ops/core/support.h"

namespace tftrt_ext {
namespace {

constexpr int64_t kStep = 8;
// An exact engine is taken to be at least this much faster than a range's.
constexpr int64_t kLeastPercent = 15;

// The number of columns up to the last real token, or 0 for a mask that the proof does not cover.
template <typename Number>
int64_t UsedLength(const TftrtTensor& mask, int64_t largest) {
  const int64_t length = mask.dims[1];
  int64_t used = 0;
  for (int64_t i = 0; i < mask.dims[0] * length; i += length) {
    for (int64_t column = 0; column < length; ++column) {
      Number value;
      std::memcpy(&value, static_cast<const Number*>(mask.data) + i + column, sizeof(value));
      if (value < (column == 0) || value > largest) return 0;
      if (value) used = std::max(used, column + 1);
    }
  }
  return used;
}

int64_t UsedLength(const TftrtTensor& mask, int64_t largest) {
  const size_t size = ElementSize(mask.dtype);
  return size == 8   ? UsedLength<int64_t>(mask, largest)
         : size == 4 ? UsedLength<int32_t>(mask, largest)
                     : UsedLength<int8_t>(mask, largest);
}

// Four lengths for each doubling keep the shapes few, so that they get CUDA graphs.
// profiles/text_lengths.py has the same rule.
int64_t RoundLength(int64_t used, int64_t given) {
  int64_t step = kStep;
  while (8 * step < used) step *= 2;
  return std::min(RoundUp(used, step), RoundUp(given, kStep));
}

class Lengths {
 public:
  Lengths(const Segment& segment, const Shapes& shapes) : segment_(segment), shapes_(shapes) {
    for (size_t i = 1; i < segment.text_inputs.size(); ++i) {
      size_t place = 1;
      for (int64_t j = 0; j < segment.text_inputs[i]; ++j) place += segment.inputs[j].Width();
      places_.push_back(place);
    }
  }

  const Shapes& With(int64_t length) {
    for (const size_t place : places_) shapes_[place] = length;
    return shapes_;
  }

  // The length with the least work among those that a saved profile serves, or else the given one.
  int64_t Choose(int64_t used, int64_t given) {
    const int64_t round = RoundLength(used, given);
    const int64_t percent = std::max(segment_.options.padding_percent, kLeastPercent);
    const double rows = shapes_[0];
    int64_t best = given;
    double least = INFINITY;
    for (const Profile& profile : segment_.profiles) {
      const bool is_exact = profile.min == profile.max;
      const int64_t longest = profile.max[places_[0]];
      const int64_t length = std::clamp(round, profile.min[places_[0]], longest);
      if (length < used || segment_.conditions.FirstBroken(With(length))) continue;
      const bool pads = segment_.options.pads_batch && profile.FitsPadded(segment_.inputs, shapes_);
      if (!pads && !profile.Fits(shapes_)) continue;
      const double work = length * (is_exact ? profile.max[0] : rows * (1 + percent / 100.0));
      if (work < least) best = length, least = work;
    }
    return best;
  }

 private:
  const Segment& segment_;
  Shapes shapes_;
  std::vector<size_t> places_;
};

std::array<int64_t, 2> TextDims(const Segment& segment, const Request& request) {
  const int64_t* dims = request.inputs[segment.text_inputs[1]].dims;
  return {dims[0], dims[1]};
}

}  // namespace

int64_t ChooseTextLength(const Segment& segment, const Request& request, Shapes& shapes) {
  if (segment.text_inputs.size() < 2) return 0;
  const TftrtTensor* inputs = request.inputs;
  const int64_t mask = segment.text_inputs[1];
  const auto is_readable = [&](int64_t i) {
    return i >= 0 && i < static_cast<int64_t>(segment.inputs.size()) &&
           !segment.inputs[i].is_shape && inputs[i].rank == 2 &&
           (inputs[i].on_host || !request.device->is_gpu()) &&
           std::equal(inputs[i].dims, inputs[i].dims + 2, inputs[mask].dims);
  };
  if (!std::all_of(segment.text_inputs.begin() + 1, segment.text_inputs.end(), is_readable)) {
    return 0;
  }
  const int64_t given = inputs[mask].dims[1];
  const int64_t used = UsedLength(inputs[mask], segment.text_inputs[0]);
  if (!used) return 0;
  Lengths lengths(segment, shapes);
  const int64_t length = lengths.Choose(segment.text_outputs.empty() ? used : given, given);
  if (length == given) return 0;
  shapes = lengths.With(length);
  return length;
}

ResizedTexts::ResizedTexts(const Segment& segment, Request& given, int64_t length)
    : Request(given),
      segment_(segment),
      given_(given),
      given_dims_(TextDims(segment, given)),
      dims_{given_dims_[0], length},
      inputs_(given.inputs, given.inputs + segment.inputs.size()) {
  const auto [rows, old_length] = given_dims_;
  for (size_t i = 1; i < segment.text_inputs.size(); ++i) {
    const TftrtTensor& old = given.inputs[segment.text_inputs[i]];
    const size_t size = ElementSize(old.dtype);
    char* text = texts_.emplace_back(rows * length * size).data();
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(text + row * length * size,
                  static_cast<const char*>(old.data) + row * old_length * size,
                  std::min(length, old_length) * size);
    }
    inputs_[segment.text_inputs[i]].dims = dims_.data();
    inputs_[segment.text_inputs[i]].data = text;
  }
  inputs = inputs_.data();
}

ResizedTexts::~ResizedTexts() {
  given_.pending_guard = pending_guard;
  given_.error = std::move(error);
}

bool ResizedTexts::HasTokens(size_t output, const int64_t* dims, int rank) const {
  const std::vector<int64_t>& listed = segment_.text_outputs;
  return std::count(listed.begin(), listed.end(), static_cast<int64_t>(output)) && rank >= 2 &&
         std::equal(dims_.begin(), dims_.end(), dims);
}

size_t ResizedTexts::TokenSize(size_t output) const {
  const std::vector<int64_t>& dims = long_outputs_.at(output).dims;
  size_t size = ElementSize(segment_.engine_outputs[output].dtype);
  for (size_t axis = 2; axis < dims.size(); ++axis) size *= dims[axis];
  return size;
}

bool ResizedTexts::AllocateOutput(size_t index, const int64_t* dims, int rank, void** data) {
  if (!HasTokens(index, dims, rank)) return given_.AllocateOutput(index, dims, rank, data);
  LongOutput& output = long_outputs_[index] = {{dims, dims + rank}, nullptr, {}};
  void* memory =
      given_.AllocateTemporary(dims[0] * dims[1] * TokenSize(index) + Device::kAlignment);
  *data = output.data = memory ? Align(memory) : nullptr;
  return memory;
}

bool ResizedTexts::AllocateHostOutput(size_t index, const int64_t* dims, int rank, void** data) {
  if (!HasTokens(index, dims, rank)) return given_.AllocateHostOutput(index, dims, rank, data);
  LongOutput& output = long_outputs_[index] = {{dims, dims + rank}, nullptr, {}};
  output.on_host.resize(dims[0] * dims[1] * TokenSize(index) + 1);
  *data = output.data = output.on_host.data();
  return true;
}

bool ResizedTexts::FinishOutputs() {
  Device::Scope scope(*device);
  for (auto& [index, output] : long_outputs_) {
    std::vector<int64_t>& dims = output.dims;
    const size_t token = TokenSize(index);
    dims[1] = given_dims_[1];
    const bool on_host = !output.on_host.empty();
    void* cut = nullptr;
    if (!(on_host ? given_.AllocateHostOutput(index, dims.data(), dims.size(), &cut)
                  : given_.AllocateOutput(index, dims.data(), dims.size(), &cut))) {
      return false;
    }
    for (int64_t row = 0; token && row < dims[0]; ++row) {
      const char* from = static_cast<char*>(output.data) + row * dims_[1] * token;
      char* to = static_cast<char*>(cut) + row * dims[1] * token;
      if (!(on_host ? Device::Cpu() : *device).Copy(to, from, dims[1] * token)) return false;
    }
  }
  return true;
}

Request::Reference ResizedTexts::RunOriginalOps(std::vector<HostTensor>* outputs) {
  const Reference reference = given_.RunOriginalOps(outputs);
  error = given_.error;
  return reference;
}

}  // namespace tftrt_ext
