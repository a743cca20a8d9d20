// A segment's inputs, a request's shapes, and the profiles that they are matched against.

#ifndef TFTRT_EXT_OPS_BUNDLE_PROFILE_H_
#define TFTRT_EXT_OPS_BUNDLE_PROFILE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "tftrt_ext/ops/engine/backend_api.h"

namespace tftrt_ext {

struct Binding {
  std::string name;
  int32_t dtype = 0;
  bool is_shape = false;
  std::vector<int64_t> dims;  // -1 where dynamic.

  // How many numbers it adds to `Shapes`.
  size_t Width() const;
};

// The dimensions of every input in a row, with its values in their place for a shape input.
using Shapes = std::vector<int64_t>;

struct Profile {
  Shapes min, opt, max;

  bool Fits(const Shapes& shapes) const;
  std::string Identity() const;  // Its numbers as text, for the names of cache files.
  // Whether it is exact, and has these shapes but for a batch of more rows in every input.
  bool FitsPadded(const std::vector<Binding>& bindings, const Shapes& shapes) const;
  // Whether no size is more than four times what it takes.
  bool IsNear(const Shapes& shapes) const;
  // The same range, with each tuned length rounded to a multiple of 8: up if the range holds that,
  // and otherwise down. A length is any axis but the first, in an input of up to three axes.
  Profile WithRoundTuning(const std::vector<Binding>& bindings) const;
  bool operator==(const Profile& other) const { return min == other.min && max == other.max; }

  static Profile Exact(const Shapes& shapes) { return {shapes, shapes, shapes}; }
  // These shapes at this batch size and every smaller one. The batch is the smallest dynamic first
  // dimension, and others may be multiples of it. profiles/strategies.py has the same rule.
  static Profile UpToBatch(const std::vector<Binding>& bindings, const Shapes& shapes);
  // Spans the known profiles and these shapes, and reaches `factor` times further wherever the
  // shapes lie outside them. Sizes that have never differed stay fixed.
  static Profile Around(const std::vector<Profile>& known, const Shapes& shapes, int64_t factor);
};

// Whether each input has its binding's rank and static dimensions.
bool Conforms(const std::vector<Binding>& bindings, const TftrtTensor* inputs);

// Reuses the capacity of `shapes`. The inputs must conform.
void ReadShapes(const std::vector<Binding>& bindings, const TftrtTensor* inputs, Shapes* shapes);

std::string Describe(const TftrtTensor* inputs, size_t count);
std::string Describe(const std::vector<Binding>& bindings, const Profile& profile);

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_BUNDLE_PROFILE_H_
