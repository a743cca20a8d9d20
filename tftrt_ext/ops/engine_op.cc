// TftrtExt>TRTEngineOp, and the runtime's counters as TensorFlow monitoring metrics.

#include "absl/container/inlined_vector.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/lib/monitoring/collection_registry.h"
#include "tensorflow/core/platform/unbounded_work_queue.h"
#include "tftrt_ext/ops/cuda/waiter.h"
#include "tftrt_ext/ops/original_ops.h"
#include "tftrt_ext/ops/tf_bridge.h"

namespace tftrt_ext {
namespace {

// When `ok` is 0 the outputs are empty, and the graph must compute them another way. It is no
// bool, which TensorFlow would copy to the GPU to branch on, and so wait for the engine's work.
REGISTER_OP("TftrtExt>TRTEngineOp")
    .Input("inputs: Tin")
    .Input("shape_values: Tshape")
    .Output("ok: int32")
    .Output("outputs: Tout")
    .Attr("segment: string")
    .Attr("Tin: list(type) >= 0")
    .Attr("Tshape: list({int32, int64}) >= 0")
    .Attr("Tout: list(type) >= 0")
    .Attr("unchecked: bool = false")
    .SetIsStateful()
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      context->set_output(0, context->Scalar());
      for (int i = 1; i < context->num_outputs(); ++i) {
        context->set_output(i, context->UnknownShape());
      }
      return absl::OkStatus();
    });

// It has room for the tensors of all but unusually wide segments.
class KernelRequest final : public Request {
 public:
  KernelRequest(tf::OpKernelContext* context, const Segment& segment, Device& on,
                OriginalOps& original_ops)
      : context_(context), original_ops_(original_ops), outputs_(segment.outputs.size() + 1) {
    is_round_trip = original_ops.is_moved();
    if (is_round_trip) on_device_.resize(outputs_.size());
    for (int i = 0; i < context->num_inputs(); ++i) {
      const tf::Tensor& input = context->input(i);
      for (int axis = 0; axis < input.dims(); ++axis) dims_.push_back(input.dim_size(axis));
    }
    int64_t* dims = dims_.data();
    int next = 0;
    for (size_t i = 0; i < segment.inputs.size(); ++i) {
      const Binding& binding = segment.inputs[i];
      const int index = i + (binding.is_shape ? original_ops.extra_inputs() : 0);
      while (next < index) dims += context->input(next++).dims();
      const tf::Tensor& input = context->input(index);
      const bool on_host =
          is_round_trip || !on.is_gpu() || context->input_memory_type(index) == tf::HOST_MEMORY;
      inputs_.push_back({binding.name.c_str(), input.data(), dims, input.dims(), binding.dtype,
                         binding.is_shape, on_host});
    }
    device = &on;
    inputs = inputs_.data();
  }

  bool AllocateOutput(size_t index, const int64_t* dims, int rank, void** data) override {
    if (!AllocateResult(index, dims, rank, data)) return false;
    if (!is_round_trip) return true;
    return (*data = on_device_[index] = AllocateTemporary(outputs_[index].TotalBytes()));
  }

  bool AllocateHostOutput(size_t index, const int64_t* dims, int rank, void** data) override {
    if (!is_round_trip || !AllocateResult(index, dims, rank, data)) return false;
    on_device_[index] = nullptr;
    return true;
  }

  void* AllocateTemporary(size_t size) override {
    return temporaries_.emplace_back(device->AllocateQueued(size), Device::Free{device}).get();
  }

  // Its dimensions last until the next call.
  TftrtTensor Output(size_t index) override {
    const tf::Tensor& output = outputs_[index];
    output_dims_ = output.shape().dim_sizes();
    void* staged = is_round_trip ? on_device_[index] : nullptr;
    const bool on_host = !device->is_gpu() || (is_round_trip && !staged);
    return {"",
            staged ? staged : output.data(),
            output_dims_.data(),
            output.dims(),
            ToOnnx(output.dtype()),
            false,
            on_host};
  }

  Reference RunOriginalOps(std::vector<HostTensor>* outputs) override {
    std::vector<tf::Tensor> results;
    const absl::Status status = original_ops_.Run(context_, *device, &results);
    if (!status.ok()) {
      error = status.message();
      const bool lacks_kernel = absl::IsUnimplemented(status) || absl::IsNotFound(status) ||
                                error.find("only supports NHWC") != std::string::npos;
      return lacks_kernel ? Reference::kUnrunnable : Reference::kRefused;
    }
    for (const tf::Tensor& result : results) {
      const auto dims = result.shape().dim_sizes();
      outputs->push_back(
          {ToOnnx(result.dtype()), {dims.begin(), dims.end()}, std::string(result.tensor_data())});
    }
    return Reference::kGiven;
  }

  // Takes the place of the graph's fallback, which would run on the host with the node.
  absl::Status SetOutputsFromOriginalOps() {
    std::vector<tf::Tensor> results;
    TF_RETURN_IF_ERROR(original_ops_.Run(context_, *device, &results));
    for (size_t i = 0; i < results.size(); ++i) context_->set_output(i + 1, std::move(results[i]));
    return absl::OkStatus();
  }

  // Outputs are set only now, since a request can still fail after they are allocated.
  absl::Status SetOutputs(bool answered) {
    for (size_t i = 0; i + 1 < outputs_.size(); ++i) {
      if (!answered) {
        outputs_[i] = tf::Tensor(context_->expected_output_dtype(i + 1));
      } else if (is_round_trip) {
        if (on_device_[i]) TF_RETURN_IF_ERROR(Download(on_device_[i], &outputs_[i]));
      } else if (device->is_gpu() && context_->output_memory_type(i + 1) == tf::HOST_MEMORY) {
        TF_RETURN_IF_ERROR(MoveToHost(&outputs_[i]));
      }
      context_->set_output(i + 1, std::move(outputs_[i]));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status MoveToHost(tf::Tensor* tensor) {
    tf::AllocatorAttributes pinned;
    pinned.set_on_host(true);
    pinned.set_gpu_compatible(true);
    tf::Tensor copy;
    TF_RETURN_IF_ERROR(context_->allocate_temp(tensor->dtype(), tensor->shape(), &copy, pinned));
    TF_RETURN_IF_ERROR(Download(tensor->data(), &copy));
    *tensor = std::move(copy);
    return absl::OkStatus();
  }

  absl::Status Download(const void* from, tf::Tensor* to) {
    Device::Scope scope(*device);
    return device->Download(to->data(), from, to->TotalBytes())
               ? absl::OkStatus()
               : absl::InternalError("cannot read an engine's output from the GPU");
  }

  // On the node's own device.
  bool AllocateResult(size_t index, const int64_t* dims, int rank, void** data) {
    if (index >= outputs_.size()) return false;
    const bool is_guard = index + 1 == outputs_.size();
    const tf::DataType dtype = is_guard ? tf::DT_FLOAT : context_->expected_output_dtype(index + 1);
    // Falling back at once is better than the allocator's ten seconds of waiting for room.
    tf::AllocationAttributes attributes;
    attributes.retry_on_failure = false;
    tf::TensorShape shape;
    if (!tf::TensorShape::BuildTensorShape(absl::MakeConstSpan(dims, rank), &shape).ok() ||
        !context_->allocate_temp(dtype, shape, &outputs_[index], {}, attributes).ok()) {
      return false;
    }
    *data = outputs_[index].data();
    return true;
  }

  tf::OpKernelContext* const context_;
  OriginalOps& original_ops_;
  absl::InlinedVector<int64_t, 4> output_dims_;
  absl::InlinedVector<int64_t, 128> dims_;
  absl::InlinedVector<TftrtTensor, 32> inputs_;
  absl::InlinedVector<tf::Tensor, 32> outputs_;  // The last is for the guard.
  // Where a round trip that found no lane has the engine write each output first.
  absl::InlinedVector<void*, 32> on_device_;
  absl::InlinedVector<Device::Memory, 8> temporaries_;
};

class EngineOp final : public SegmentKernel<tf::AsyncOpKernel> {
 public:
  explicit EngineOp(tf::OpKernelConstruction* construction)
      : SegmentKernel(construction), original_ops_(construction->def()) {
    if (!construction->status().ok()) return;
    bool unchecked = false;
    OP_REQUIRES_OK(construction, construction->GetAttr("Tshape", &shape_types_));
    OP_REQUIRES_OK(construction, construction->GetAttr("unchecked", &unchecked));
    checks_ = unchecked                  ? Checks::kSkipped
              : original_ops_.is_known() ? Checks::kMade
                                         : Checks::kImpossible;
    // A node with an output on the host waits for the GPU anyway.
    const tf::MemoryTypeVector& places = output_memory_types();
    std::string ignored;
    const std::shared_ptr<Node> node = FindNode(key(), &ignored);
    is_async_ = original_ops_.is_moved() ||
                (device().is_gpu() && (!node || node->segment().has_guard) &&
                 std::count(places.begin(), places.end(), tf::HOST_MEMORY) == 1);
  }

  // What follows an asynchronous kernel starts on another thread, so it is one only if it waits.
  tf::AsyncOpKernel* AsAsync() override { return is_async_ ? this : nullptr; }

  // `OP_REQUIRES` would end the process in an asynchronous kernel.
  void Compute(tf::OpKernelContext* context) override { context->SetStatus(Answer(context)); }

  void ComputeAsync(tf::OpKernelContext* context, DoneCallback done) override {
    if (original_ops_.is_moved()) {
      static auto& threads =
          *new tf::UnboundedWorkQueue(tf::Env::Default(), "tftrt_ext_round_trip");
      return threads.Schedule([this, context, done = std::move(done)] {
        Compute(context);
        done();
      });
    }
    std::shared_ptr<Node> node;
    OP_REQUIRES_OK_ASYNC(context, GetNode(&node), done);
    auto request =
        std::make_shared<KernelRequest>(context, node->segment(), device(), original_ops_);
    request->checks = checks_;
    request->can_wait = true;
    if (const Node::Outcome outcome = node->Run(*request); outcome != Node::Outcome::kPending) {
      context->SetStatus(Finish(context, *request, outcome));
      return done();
    }
    const void* guard = request->pending_guard;
    ReadWhenReady(device(), guard,
                  [this, context, node = std::move(node), request = std::move(request),
                   done = std::move(done)](std::optional<float> value) mutable {
                    const Reason reason = value ? ReasonOfGuard(*value) : Reason::kRunFailed;
                    context->SetStatus(Finish(context, *request, node->Conclude(*request, reason)));
                    request.reset();
                    node.reset();  // The caller may unload the model as soon as it has its answer.
                    done();
                  });
  }

 private:
  absl::Status Answer(tf::OpKernelContext* context) {
    std::shared_ptr<Node> node;
    TF_RETURN_IF_ERROR(GetNode(&node));
    KernelRequest request(context, node->segment(), device(), original_ops_);
    request.checks = checks_;
    return Finish(context, request, node->Run(request));
  }

  absl::Status Finish(tf::OpKernelContext* context, KernelRequest& request,
                      Node::Outcome outcome) const {
    if (outcome == Node::Outcome::kError) return absl::FailedPreconditionError(request.error);
    const bool answered = outcome == Node::Outcome::kAnswered;
    context->set_output(0, answered || request.is_round_trip ? one_ : zero_);
    return !answered && request.is_round_trip ? request.SetOutputsFromOriginalOps()
                                              : request.SetOutputs(answered);
  }

  bool Matches(const Segment& segment) const override {
    const int extra = original_ops_.extra_inputs();
    if (extra < 0 || segment.inputs.size() + extra != input_types().size() ||
        segment.outputs.size() + 1 != output_types().size()) {
      return false;
    }
    for (size_t i = 0; i < segment.inputs.size(); ++i) {
      const bool is_shape = i + shape_types_.size() >= segment.inputs.size();
      const Binding& input = segment.inputs[i];
      if (FromOnnx(input.dtype) != input_type(i + is_shape * extra) || input.is_shape != is_shape)
        return false;
    }
    for (size_t i = 0; i < segment.outputs.size(); ++i) {
      if (FromOnnx(segment.outputs[i].dtype) != output_type(i + 1)) return false;
    }
    return true;
  }

  OriginalOps original_ops_;
  Checks checks_ = Checks::kMade;
  bool is_async_ = false;
  tf::DataTypeVector shape_types_;
  const tf::Tensor one_{int32_t{1}};
  const tf::Tensor zero_{int32_t{0}};
};

REGISTER_KERNEL_BUILDER(Name("TftrtExt>TRTEngineOp").Device(tf::DEVICE_CPU), EngineOp);
REGISTER_KERNEL_BUILDER(
    Name("TftrtExt>TRTEngineOp").Device(tf::DEVICE_GPU).HostMemory("shape_values").HostMemory("ok"),
    EngineOp);

namespace monitoring = tf::monitoring;
using Metric = monitoring::MetricDef<monitoring::MetricKind::kCumulative, int64_t, 2>;

// The metrics read the counters when they are collected, so a request pays nothing for them.
template <typename Collect>
void Export(const char* name, const char* description, const char* label, Collect collect) {
  const Metric* metric = new Metric(name, description, "node", label);
  const auto on_collection = [=](monitoring::MetricCollectorGetter getter) {
    auto collector = getter.Get(metric);
    for (const Counters* counters : Counters::All()) collect(*counters, collector);
  };
  // The registration is never undone.
  static_cast<void>(
      monitoring::CollectionRegistry::Default()->Register(metric, on_collection).release());
}

void Export(const char* name, const char* description, std::atomic<int64_t> Counters::* counter) {
  Export(name, description, "backend", [=](const Counters& counters, auto& collector) {
    collector.CollectValue({counters.node, counters.backend.load()}, (counters.*counter).load());
  });
}

[[maybe_unused]] const bool kConnected = [] {
  SetWarningHandler([](const std::string& message) { LOG(WARNING) << "tftrt_ext: " << message; });
  Export("/tftrt_ext/engine_runs", "Requests that an engine answered.", &Counters::engine_runs);
  Export("/tftrt_ext/engines_built", "Engines built.", &Counters::engines_built);
  Export("/tftrt_ext/engines_loaded", "Engines loaded from plans.", &Counters::engines_loaded);
  Export("/tftrt_ext/build_failures", "Builds that failed.", &Counters::build_failures);
  Export("/tftrt_ext/checks", "Requests on which an engine was compared with the original ops.",
         &Counters::checks);
  Export("/tftrt_ext/check_error_ppm", "The sum of those comparisons' errors, in millionths.",
         &Counters::check_errors);
  Export("/tftrt_ext/fallback_runs", "Requests that the original ops answered.", "reason",
         [](const Counters& counters, auto& collector) {
           for (size_t i = 0; i < kReasonCount; ++i) {
             if (const int64_t count = counters.fallbacks[i]) {
               collector.CollectValue({counters.node, NameOf(static_cast<Reason>(i))}, count);
             }
           }
         });
  return true;
}();

}  // namespace
}  // namespace tftrt_ext
