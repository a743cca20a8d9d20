// TensorRT 8.6 chooses each layer's precision itself. backends/tensorrt_8.py does the same.

#ifdef TFTRT_EXT_WITH_TENSORRT

#include <string_view>
#include <unordered_set>
#include <vector>

#include "tftrt_ext/ops/tensorrt/common.h"
#include "tftrt_ext/ops/tensorrt/pinning.h"

#if NV_TENSORRT_MAJOR < 10

namespace tftrt_ext::tensorrt {
namespace {

using Layers = std::vector<nv::ILayer*>;
using Names = std::unordered_set<std::string_view>;

// The parser names one layer after each node. The others that it adds have no name of their own.
bool IsHelper(const nv::ILayer& layer) {
  return std::string_view(layer.getName()).rfind("(Unnamed Layer*", 0) == 0 ||
         layer.getType() == nv::LayerType::kCONSTANT;
}

bool IsQuantization(const nv::ILayer* layer) {
  return layer->getType() == nv::LayerType::kQUANTIZE ||
         layer->getType() == nv::LayerType::kDEQUANTIZE;
}

bool Gives(const nv::ILayer& layer, nv::DataType type) {
  return layer.getNbOutputs() > 0 && layer.getOutput(0)->getType() == type;
}

Wiring WiringOf(const nv::ILayer& layer, const Names& pinned) {
  Wiring wiring{pinned.count(layer.getName()) > 0, IsHelper(layer), {}, {}};
  for (int i = 0; i < layer.getNbInputs(); ++i) {
    if (const nv::ITensor* input = layer.getInput(i)) wiring.inputs.push_back(input->getName());
  }
  for (int i = 0; i < layer.getNbOutputs(); ++i) {
    wiring.outputs.push_back(layer.getOutput(i)->getName());
  }
  return wiring;
}

bool IsCast(const nv::ILayer& layer) {
  return layer.getType() == nv::LayerType::kCAST || layer.getType() == nv::LayerType::kIDENTITY;
}

void Demand(nv::ILayer& layer, nv::DataType type) {
  if (!IsCast(layer)) layer.setPrecision(type);  // A cast's would be taken for its input's type.
  layer.setOutputType(0, type);
}

// For a graph with casts. Until it builds, 8.6 calls most tensors FP32, whatever their casts say.
// The parser's helpers stay free. With their types demanded too, it refuses a transformer.
void DemandTypes(const Layers& layers, const Names& wide, const Names& narrow) {
  for (nv::ILayer* layer : layers) {
    const bool is_float = Gives(*layer, nv::DataType::kFLOAT) || Gives(*layer, nv::DataType::kHALF);
    if (!is_float || IsQuantization(layer)) continue;
    if (narrow.count(layer->getName())) {
      Demand(*layer, nv::DataType::kHALF);
    } else if (wide.count(layer->getName())) {
      Demand(*layer, nv::DataType::kFLOAT);
    }
  }
}

}  // namespace

void ConfigureWeakTyping(const TftrtSpec& spec, nv::INetworkDefinition& network,
                         nv::IBuilderConfig& config) {
  // Without this, an engine with dynamic shapes can have one execution context only.
  config.setPreviewFeature(nv::PreviewFeature::kPROFILE_SHARING_0806, true);
  // These libraries cost much memory, and would have to be of TensorRT's own CUDA version.
  nv::TacticSources sources = config.getTacticSources();
  for (const auto source :
       {nv::TacticSource::kCUBLAS, nv::TacticSource::kCUBLAS_LT, nv::TacticSource::kCUDNN}) {
    sources &= ~(1u << static_cast<int>(source));
  }
  config.setTacticSources(sources);

  Layers layers;
  bool has_half = false;
  for (int i = 0; i < network.getNbLayers(); ++i) {
    layers.push_back(network.getLayer(i));
    has_half |= Gives(*layers.back(), nv::DataType::kHALF);
  }
  const Names names(spec.float32_nodes, spec.float32_nodes + spec.float32_node_count);
  bool is_fp32 = std::string_view(spec.precision) == "FP32";
  for (int i = 0; i < network.getNbInputs(); ++i) {
    has_half |= network.getInput(i)->getType() == nv::DataType::kHALF;
    // With the FP16 flag, no constraint on its consumers keeps an input from being rounded.
    is_fp32 |= names.count(network.getInput(i)->getName()) > 0;
  }
  if (std::any_of(layers.begin(), layers.end(), IsQuantization)) {
    config.setFlag(nv::BuilderFlag::kINT8);
  }
  if (is_fp32 && !has_half) return;

  // An FP32 graph needs the flag for its own half tensors, but must not be changed by it.
  config.setFlag(nv::BuilderFlag::kFP16);
  if (spec.float16_node_count) {
    config.setFlag(nv::BuilderFlag::kPREFER_PRECISION_CONSTRAINTS);
    return DemandTypes(layers, names,
                       {spec.float16_nodes, spec.float16_nodes + spec.float16_node_count});
  }
  std::vector<Wiring> wirings;
  for (const nv::ILayer* layer : layers) wirings.push_back(WiringOf(*layer, names));
  const std::vector<bool> chosen = LayersOf(wirings);
  for (size_t i = 0; i < layers.size(); ++i) {
    nv::ILayer* layer = layers[i];
    if ((is_fp32 || chosen[i]) && Gives(*layer, nv::DataType::kFLOAT) && !IsQuantization(layer)) {
      Demand(*layer, nv::DataType::kFLOAT);
      // A mere preference lets it compute the FP32 layers of an FP32 graph in FP16.
      config.setFlag(is_fp32 ? nv::BuilderFlag::kOBEY_PRECISION_CONSTRAINTS
                             : nv::BuilderFlag::kPREFER_PRECISION_CONSTRAINTS);
    }
  }
}

}  // namespace tftrt_ext::tensorrt

#endif  // NV_TENSORRT_MAJOR < 10
#endif  // TFTRT_EXT_WITH_TENSORRT
