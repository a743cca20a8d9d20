// Gives a request's texts the length at which an engine is fastest.
//
// The converter has proved that no output depends on the columns after the last real token. So they
// are cut, or more are added. Where an output has a value for each token, columns are only added,
// and the output is cut back. Only texts on the host are resized, since reading a mask from the GPU
// would wait for it.

#ifndef TFTRT_EXT_OPS_CORE_TEXT_LENGTH_H_
#define TFTRT_EXT_OPS_CORE_TEXT_LENGTH_H_

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "tftrt_ext/ops/bundle/bundle_format.h"
#include "tftrt_ext/ops/core/request.h"

namespace tftrt_ext {

// Returns the length to which the request's texts should be resized, or 0 to leave them. `shapes`
// must meet the segment's conditions, and become those of the resized inputs.
int64_t ChooseTextLength(const Segment& segment, const Request& request, Shapes& shapes);

// A request with texts of another length, whose answer goes to the given one.
class ResizedTexts final : public Request {
 public:
  ResizedTexts(const Segment& segment, Request& given, int64_t length);
  ResizedTexts(const ResizedTexts&) = delete;
  ~ResizedTexts();

  bool AllocateOutput(size_t index, const int64_t* dims, int rank, void** data) override;
  bool AllocateHostOutput(size_t index, const int64_t* dims, int rank, void** data) override;
  void* AllocateTemporary(size_t size) override { return given_.AllocateTemporary(size); }
  bool FinishOutputs() override;
  TftrtTensor Output(size_t index) override { return given_.Output(index); }
  Reference RunOriginalOps(std::vector<HostTensor>* outputs) override;

 private:
  struct LongOutput {
    std::vector<int64_t> dims;
    void* data = nullptr;
    std::vector<char> on_host;  // Empty if `data` is on the device.
  };

  bool HasTokens(size_t output, const int64_t* dims, int rank) const;
  size_t TokenSize(size_t output) const;  // In bytes.

  const Segment& segment_;
  Request& given_;
  const std::array<int64_t, 2> given_dims_;
  std::array<int64_t, 2> dims_;
  std::vector<TftrtTensor> inputs_;
  std::vector<std::vector<char>> texts_;
  std::map<size_t, LongOutput> long_outputs_;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_CORE_TEXT_LENGTH_H_
