#include "tftrt_ext/ops/cuda/host_round_trip.h"

#include <algorithm>
#include <cstring>
#include <future>

#include "tftrt_ext/ops/cuda/buffers.h"
#include "tftrt_ext/ops/cuda/cuda_graph.h"

namespace tftrt_ext {
namespace {

constexpr size_t kMaxSideBytes = 32 << 20;
constexpr int64_t kMaxLaneScratchBytes = 256 << 20;
constexpr int64_t kMaxLargeScratchBytes = 1 << 30;
constexpr size_t kLeastBytesPerThread = 2 << 20;
constexpr size_t kMaxCopyThreads = 4;

// One core takes as long to copy a batch of images as the GPU takes to answer it.
void CopyInParallel(const char* from, size_t size, char* to) {
  const size_t parts = std::clamp<size_t>(size / kLeastBytesPerThread, 1, kMaxCopyThreads);
  const auto copy = [=](size_t part) {
    const size_t start = size * part / parts;
    std::copy(from + start, from + size * (part + 1) / parts, to + start);
  };
  std::vector<std::future<void>> others;
  for (size_t part = 1; part < parts; ++part) others.push_back(std::async(copy, part));
  copy(0);
  for (std::future<void>& other : others) other.get();
}

// Writes `given` in the type of `wanted`, and again for the rows that it lacks.
bool Pack(const TftrtTensor& given, const TftrtTensor& wanted, char* to) {
  const size_t size = ElementCount(given) * ElementSize(wanted.dtype);
  if (given.dtype == wanted.dtype) {
    CopyInParallel(static_cast<const char*>(given.data), size, to);
  } else if (!Narrow(to, given.data, ElementCount(given))) {
    return false;
  }
  return Repeat(Device::Cpu(), to, size, ByteSize(wanted));
}

}  // namespace

HostRoundTrip::~HostRoundTrip() {
  if (executable_) Cuda::Get()->GraphExecDestroy(executable_);
}

size_t HostRoundTrip::InputBytes(const Segment& segment, const Request& request) {
  size_t size = 0;
  for (size_t i = 0; i < segment.inputs.size(); ++i) size += ByteSize(request.inputs[i]);
  return size;
}

bool HostRoundTrip::Suits(size_t input_bytes) { return input_bytes <= kMaxSideBytes; }

bool HostRoundTrip::NeedsLargeLane() const {
  return context_->scratch_size > kMaxLaneScratchBytes &&
         context_->scratch_size <= kMaxLargeScratchBytes;
}

bool HostRoundTrip::Side::Place(std::vector<TftrtTensor>& tensors, Room::Kind kind, Lane& lane) {
  used = 0;
  for (const TftrtTensor& tensor : tensors) used += AlignedSize(tensor);
  if (used > kMaxSideBytes || !(room = lane.GetRoom(kind, used))) return false;
  char* next = room->memory;
  for (TftrtTensor& tensor : tensors) {
    if (!tensor.on_host) tensor.data = next;
    next += AlignedSize(tensor);
  }
  return true;
}

bool HostRoundTrip::Bind(const Shapes& shapes, const Request& request, Lane& lane) {
  Context& context = *context_;
  for (size_t i = 0; i < context.inputs.size(); ++i) {
    TftrtTensor& input = context.inputs[i];
    std::copy_n(request.inputs[i].dims, input.rank, input.dims);
    if (segment_.options.pads_batch) input.dims[0] = shapes[0];
    if (!input.on_host) continue;
    // These are shape inputs, so their values stay the same while the shapes do.
    context.host_inputs[i].resize(std::max<size_t>(ByteSize(input), 1));
    input.data = context.host_inputs[i].data();
    if (!Pack(request.inputs[i], input, context.host_inputs[i].data())) return false;
  }
  std::string ignored;
  return in_.Place(context.inputs, Room::kInputs, lane) && context.Reshape(shapes, &ignored) &&
         context.scratch_size <=
             (lane.number() < Lane::kLargeCount ? kMaxLargeScratchBytes : kMaxLaneScratchBytes) &&
         out_.Place(context.outputs, Room::kOutputs, lane) &&
         (scratch_ = lane.GetRoom(Room::kScratch, context.scratch_size));
}

bool HostRoundTrip::Enqueue(void* stream, std::string* error) {
  const Cuda& cuda = *Cuda::Get();
  return cuda.MemcpyHtoDAsync(in_.room->memory, in_.room->pinned, in_.used, stream) == 0 &&
         context_->Enqueue(context_->outputs, scratch_->memory, stream, error) &&
         cuda.MemcpyDtoHAsync(out_.room->pinned, out_.room->memory, out_.used, stream) == 0;
}

bool HostRoundTrip::Run(Request& request, const Lane& lane) {
  for (size_t i = 0; i < context_->inputs.size(); ++i) {
    const TftrtTensor& input = context_->inputs[i];
    if (!input.on_host && !Pack(request.inputs[i], input, in_.Pinned(input))) return false;
  }
  const Cuda& cuda = *Cuda::Get();
  std::string ignored;
  const bool queued = executable_ ? cuda.GraphLaunch(executable_, lane.stream()) == 0
                                  : Enqueue(lane.stream(), &ignored);
  if (cuda.StreamSynchronize(lane.stream()) != 0 || !queued || !Deliver(request)) return false;
  runs.fetch_add(1, std::memory_order_relaxed);
  if (executable_) CudaGraph::launches.fetch_add(1, std::memory_order_relaxed);
  return true;
}

bool HostRoundTrip::Deliver(Request& request) {
  Context& context = *context_;
  context.bound_outputs = context.outputs;
  if (segment_.options.pads_batch && request.inputs[0].dims[0] != context.inputs[0].dims[0] &&
      !CutShapes(segment_, context.inputs[0].dims[0], request, context)) {
    return false;
  }
  for (size_t i = 0; i < context.bound_outputs.size(); ++i) {
    const TftrtTensor& output = context.bound_outputs[i];
    void* to = nullptr;
    if (!request.AllocateHostOutput(i, output.dims, output.rank, &to)) return false;
    if (output.dtype == segment_.engine_outputs[i].dtype) {
      std::copy_n(out_.Pinned(output), ByteSize(output), static_cast<char*>(to));
    } else {
      Widen(to, out_.Pinned(output), ElementCount(output));
    }
  }
  return true;
}

bool HostRoundTrip::Record(std::string* error) {
  executable_ = RecordGraph([&](void* stream) { return Enqueue(stream, error); }, error);
  return executable_ != nullptr;
}

}  // namespace tftrt_ext
