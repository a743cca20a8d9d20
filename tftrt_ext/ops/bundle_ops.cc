// The ops that hold and load a bundle, and that give its weights to the original ops and to
// variables.

#include <vector>

#include "tensorflow/core/common_runtime/device_mgr.h"
#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tftrt_ext/ops/tf_bridge.h"
#include "xla/stream_executor/stream.h"

namespace tftrt_ext {

absl::Status GetDevice(tf::OpKernelConstruction* construction, Device** device) {
  *device = &Device::Cpu();
  tf::DeviceBase* place = construction->device();
  if (std::string name; tf::TryGetNodeAttr(construction->def(), kEngineDevice, &name)) {
    tf::Device* named = nullptr;
    TF_RETURN_IF_ERROR(construction->function_library()->device_mgr()->LookupDevice(name, &named));
    place = named;
  }
  if (place->attributes().device_type() != tf::DEVICE_GPU) return absl::OkStatus();
  // A GPU's allocator and compute stream last as long as the process.
  const Device::Allocator allocator{
      place->GetAllocator({}),
      [](void* self, size_t size) {
        tf::AllocationAttributes attributes;
        attributes.retry_on_failure = false;
        return static_cast<tf::Allocator*>(self)->AllocateRaw(tf::Allocator::kAllocatorAlignment,
                                                              size, attributes);
      },
      [](void* self, void* memory) { static_cast<tf::Allocator*>(self)->DeallocateRaw(memory); }};
  const auto* info = place->tensorflow_accelerator_device_info();
  *device = info && info->stream
                ? Device::Gpu(info->stream->platform_specific_handle().stream, allocator)
                : nullptr;
  return *device ? absl::OkStatus()
                 : absl::FailedPreconditionError(
                       "tftrt_ext runs on CUDA GPUs only, with a driver for CUDA 11.4 or later. "
                       "Hide this GPU from TensorFlow to run on the CPU.");
}

namespace {

REGISTER_OP("TftrtExt>BundleHandle")
    .Output("handle: resource")
    .Attr("digest: string")
    .Attr("pinned: bool = false")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::ScalarShape);

REGISTER_OP("TftrtExt>LoadBundle")
    .Input("handle: resource")
    .Input("path: string")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

REGISTER_OP("TftrtExt>Weights")
    .Output("weights: dtypes")
    .Attr("segment: string")
    .Attr("dtypes: list(type) >= 0")
    .Attr("shapes: list(shape) >= 0")
    .SetIsStateful()
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      return context->num_outputs() ? tf::shape_inference::ExplicitShapes(context)
                                    : absl::OkStatus();
    });

REGISTER_OP("TftrtExt>Variables")
    .Output("values: dtypes")
    .Attr("segment: string")
    .Attr("dtypes: list(type) >= 1")
    .Attr("shapes: list(shape) >= 1")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::ExplicitShapes);

// Tells Python where the runtime's device is, so that it can build and run there. Never saved.
REGISTER_OP("TftrtExt>DeviceAddress")
    .Output("address: int64")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::ScalarShape);

struct BundleResource final : tf::ResourceBase {
  explicit BundleResource(std::shared_ptr<Holder> held) : holder(std::move(held)) {}
  std::string DebugString() const override { return "tftrt_ext bundle"; }

  const std::shared_ptr<Holder> holder;
};

class BundleHandleOp final : public tf::OpKernel {
 public:
  explicit BundleHandleOp(tf::OpKernelConstruction* construction) : OpKernel(construction) {
    OP_REQUIRES_OK(construction, construction->GetAttr("digest", &digest_));
    OP_REQUIRES_OK(construction, construction->GetAttr("pinned", &pinned_));
    holder_ = Holder::Acquire(digest_);
  }

  void Compute(tf::OpKernelContext* context) override {
    if (pinned_) {
      tf::ResourceMgr& resources = *context->resource_manager();
      const absl::Status status =
          resources.Create("tftrt_ext", digest_, new BundleResource(holder_));
      OP_REQUIRES(context, status.ok() || absl::IsAlreadyExists(status), status);
    }
    tf::Tensor* handle = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &handle));
    handle->scalar<tf::ResourceHandle>()() = tf::ResourceHandle::MakeRefCountingHandle(
        new BundleResource(holder_), context->device()->name());
  }

 private:
  std::string digest_;
  bool pinned_ = false;
  std::shared_ptr<Holder> holder_;
};

class LoadBundleOp final : public tf::OpKernel {
 public:
  explicit LoadBundleOp(tf::OpKernelConstruction* construction) : OpKernel(construction) {
    OP_REQUIRES_OK(construction, GetDevice(construction, &device_));
  }

  void Compute(tf::OpKernelContext* context) override {
    const tf::Tensor &handle = context->input(0), &path = context->input(1);
    OP_REQUIRES(context, handle.NumElements() == 1 && path.NumElements() == 1,
                absl::InvalidArgumentError("LoadBundle takes one handle and one path"));
    const auto resource = handle.flat<tf::ResourceHandle>()(0).GetResource<BundleResource>();
    OP_REQUIRES_OK(context, resource.status());
    OP_REQUIRES(context, *resource, absl::InvalidArgumentError("the handle holds no bundle"));
    Holder& holder = *(*resource)->holder;
    std::string error;
    OP_REQUIRES(context, holder.Load(path.flat<tf::tstring>()(0), &error),
                absl::DataLossError(error));
    for (const std::shared_ptr<Node>& node : holder.nodes()) node->Preload(*device_);
  }

 private:
  Device* device_ = nullptr;
};

// Part of the mapped file. It does not own its memory, so no kernel will reuse it for an output.
class MappedBuffer final : public tf::TensorBuffer {
 public:
  MappedBuffer(std::shared_ptr<const Bundle> bundle, std::string_view bytes)
      : TensorBuffer(const_cast<char*>(bytes.data())),
        bundle_(std::move(bundle)),
        size_(bytes.size()) {}

  size_t size() const override { return size_; }
  TensorBuffer* root_buffer() override { return this; }
  bool OwnsMemory() const override { return false; }
  void FillAllocationDescription(tf::AllocationDescription* description) const override {
    description->set_requested_bytes(size_);
  }

 private:
  const std::shared_ptr<const Bundle> bundle_;
  const size_t size_;
};

tf::Tensor MappedTensor(std::shared_ptr<const Bundle> bundle, const Weight& weight) {
  return {FromOnnx(weight.dtype), tf::TensorShape(weight.dims),
          tf::core::RefCountPtr<tf::TensorBuffer>(
              new MappedBuffer(std::move(bundle), weight.blob.bytes))};
}

// A kernel whose outputs are one of a segment's lists of arrays.
template <std::vector<Weight> Segment::* kList>
class ArraysKernel : public SegmentKernel<tf::OpKernel> {
 public:
  explicit ArraysKernel(tf::OpKernelConstruction* construction) : SegmentKernel(construction) {
    OP_REQUIRES_OK(construction, construction->GetAttr("shapes", &shapes_));
  }

 private:
  bool Matches(const Segment& segment) const override {
    const std::vector<Weight>& weights = segment.*kList;
    if (weights.size() != output_types().size() || weights.size() != shapes_.size()) return false;
    for (size_t i = 0; i < weights.size(); ++i) {
      if (FromOnnx(weights[i].dtype) != output_type(i) ||
          !shapes_[i].IsCompatibleWith(tf::PartialTensorShape(weights[i].dims))) {
        return false;
      }
    }
    return true;
  }

  std::vector<tf::PartialTensorShape> shapes_;
};

class VariablesOp final : public ArraysKernel<&Segment::variables> {
 public:
  using ArraysKernel::ArraysKernel;

  void Compute(tf::OpKernelContext* context) override {
    std::shared_ptr<Node> node;
    OP_REQUIRES_OK(context, GetNode(&node));
    for (int i = 0; i < num_outputs(); ++i) {
      context->set_output(i, MappedTensor(node->bundle(), node->segment().variables[i]));
    }
  }
};

class WeightsOp final : public ArraysKernel<&Segment::fallback_weights> {
 public:
  using ArraysKernel::ArraysKernel;

  void Compute(tf::OpKernelContext* context) override {
    std::shared_ptr<Node> node;
    OP_REQUIRES_OK(context, GetNode(&node));
    const std::shared_ptr<void> cached = node->FallbackWeights(device(), [&] {
      auto tensors = std::make_shared<std::vector<tf::Tensor>>();
      const absl::Status status = Make(context, *node, tensors.get());
      if (!status.ok()) context->SetStatus(status);
      return status.ok() ? tensors : nullptr;
    });
    if (!cached) return;
    const auto& tensors = *static_cast<const std::vector<tf::Tensor>*>(cached.get());
    for (size_t i = 0; i < tensors.size(); ++i) context->set_output(i, tensors[i]);
  }

 private:
  absl::Status Make(tf::OpKernelContext* context, const Node& node,
                    std::vector<tf::Tensor>* tensors) const {
    Device::Scope scope(device());
    for (const Weight& weight : node.segment().fallback_weights) {
      const std::string_view bytes = weight.blob.bytes;
      const tf::DataType dtype = FromOnnx(weight.dtype);
      const tf::TensorShape shape(weight.dims);
      if (!device().is_gpu()) {
        tensors->push_back(MappedTensor(node.bundle(), weight));
        continue;
      }
      TF_RETURN_IF_ERROR(context->allocate_temp(dtype, shape, &tensors->emplace_back()));
      if (!device().Upload(tensors->back().data(), bytes.data(), bytes.size())) {
        return absl::InternalError("cannot copy the fallback's weights to the GPU");
      }
    }
    return absl::OkStatus();
  }
};

class DeviceAddressOp final : public tf::OpKernel {
 public:
  explicit DeviceAddressOp(tf::OpKernelConstruction* construction) : OpKernel(construction) {
    OP_REQUIRES_OK(construction, GetDevice(construction, &device_));
  }

  void Compute(tf::OpKernelContext* context) override {
    context->set_output(0, tf::Tensor(reinterpret_cast<int64_t>(device_)));
  }

 private:
  Device* device_ = nullptr;
};

REGISTER_KERNEL_BUILDER(Name("TftrtExt>BundleHandle").Device(tf::DEVICE_CPU), BundleHandleOp);
REGISTER_KERNEL_BUILDER(Name("TftrtExt>BundleHandle").Device(tf::DEVICE_GPU).HostMemory("handle"),
                        BundleHandleOp);
REGISTER_KERNEL_BUILDER(Name("TftrtExt>LoadBundle").Device(tf::DEVICE_CPU), LoadBundleOp);
REGISTER_KERNEL_BUILDER(
    Name("TftrtExt>LoadBundle").Device(tf::DEVICE_GPU).HostMemory("handle").HostMemory("path"),
    LoadBundleOp);
REGISTER_KERNEL_BUILDER(Name("TftrtExt>Weights").Device(tf::DEVICE_CPU), WeightsOp);
REGISTER_KERNEL_BUILDER(Name("TftrtExt>Weights").Device(tf::DEVICE_GPU), WeightsOp);
REGISTER_KERNEL_BUILDER(Name("TftrtExt>Variables").Device(tf::DEVICE_CPU), VariablesOp);
REGISTER_KERNEL_BUILDER(Name("TftrtExt>DeviceAddress").Device(tf::DEVICE_CPU), DeviceAddressOp);
REGISTER_KERNEL_BUILDER(Name("TftrtExt>DeviceAddress").Device(tf::DEVICE_GPU).HostMemory("address"),
                        DeviceAddressOp);

}  // namespace
}  // namespace tftrt_ext
