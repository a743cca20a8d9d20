// The C interface between the runtime and a backend. backends/interface.py mirrors it.

#ifndef TFTRT_EXT_OPS_ENGINE_BACKEND_API_H_
#define TFTRT_EXT_OPS_ENGINE_BACKEND_API_H_

#include <stddef.h>
#include <stdint.h>

extern "C" {

// Takes bytes from the callee: a plan, or the message of a failure.
struct TftrtSink {
  void* self;
  void (*write)(void* self, const void* data, size_t size);
};

struct TftrtTensor {
  const char* name;
  void* data;
  int64_t* dims;  // -1 where not known yet.
  int32_t rank;
  int32_t dtype;  // ONNX's number for it.
  int32_t is_shape;
  int32_t on_host;
};

// One input's part of a profile: dimensions, or for a shape input its values.
struct TftrtRange {
  const int64_t* min;
  const int64_t* opt;
  const int64_t* max;
  int64_t count;
};

// What one engine is made of. The weights and the device outlive the engine.
struct TftrtSpec {
  const char* key;  // The same for all of a segment's engines.
  const char* precision;
  const void* graph;  // An ONNX model that lacks the initializers in `weights`.
  int64_t graph_size;
  const void* model;  // The same with them as external data, relative to `model_path`.
  int64_t model_size;
  const char* model_path;
  const TftrtTensor* weights;
  int64_t weight_count;
  const char* const* float32_nodes;
  int64_t float32_node_count;
  const char* const* float16_nodes;
  int64_t float16_node_count;
  TftrtTensor* inputs;
  int64_t input_count;
  TftrtTensor* outputs;
  int64_t output_count;
  const TftrtRange* ranges;  // For each profile in turn, one for each input.
  int64_t profile_count;
  int64_t workspace_bytes;
  int32_t optimization_level;
  int32_t hardware_compatible;
  int32_t same_compute_capability;
  int32_t version_compatible;
  int32_t tf32;
  int32_t refittable;  // `build` makes such a plan, and `load` may have to supply its weights.
  int32_t will_load;   // `load` follows this `build` at once.
  const int32_t* cancelled;  // May be null. Once it points to nonzero, a build should give up.

  // For `refit` alone: all float initializers, however small. Those that have changed come first.
  const TftrtTensor* initializers;
  int64_t initializer_count;
  int64_t changed_count;

  void* device;  // Null when there is no GPU.
  void* stream;
  void* (*allocate)(void* device, size_t size);
  // Waits for the work on `stream`, if one is given.
  void (*deallocate)(void* device, void* memory, void* stream);

  void* timings;
  void (*read_timings)(void* timings, const TftrtSink* out);
  void (*write_timings)(void* timings, const void* data, size_t size);
};

// Each function returns 0 or null on failure, and says why in `error`. Any thread may call them,
// but a context serves one call at a time. The GPU's CUDA context is current.
struct TftrtBackend {
  const char* name;
  const char* family;   // Backends of one family load each other's plans.
  const char* version;  // major.minor.patch
  int32_t on_gpu;
  int32_t strongly_typed;
  int32_t has_int64;
  int32_t has_attention;         // Its parser reads ONNX's Attention op.
  int32_t portable_plans;        // Its plans suit every device, and building needs none.
  int32_t runs_to_learn_shapes;  // `reshape` computes the outputs, and `enqueue` delivers them.

  int32_t (*build)(const TftrtSpec* spec, const TftrtSink* plan, const TftrtSink* error);
  // Sets `dtype` and `on_host` of the spec's inputs and outputs to what the engine wants.
  void* (*load)(TftrtSpec* spec, const void* plan, size_t size, const TftrtSink* error);
  // `profile` counts those that the plan was built with. May queue work on the spec's stream.
  void* (*create_context)(void* engine, int32_t profile, const TftrtSink* error);
  // Describes the layers of the context's profile.
  int32_t (*inspect)(void* context, const TftrtSink* json, const TftrtSink* error);
  // Fills in the outputs' dimensions. Not called again while the shapes stay the same, unless
  // the backend runs to learn them.
  int32_t (*reshape)(void* context, const TftrtTensor* inputs, TftrtTensor* outputs,
                     int64_t* scratch_size, const TftrtSink* error);
  int32_t (*enqueue)(void* context, const TftrtTensor* inputs, const TftrtTensor* outputs,
                     void* scratch, int64_t scratch_size, void* stream, const TftrtSink* error);
  void (*release_context)(void* context);
  void (*release_engine)(void* engine);
  // Makes a plan with the spec's weights from a refittable one of the same graph.
  int32_t (*refit)(const TftrtSpec* spec, const void* plan, size_t size, const TftrtSink* result,
                   const TftrtSink* error);
};

}  // extern "C"

#endif  // TFTRT_EXT_OPS_ENGINE_BACKEND_API_H_
