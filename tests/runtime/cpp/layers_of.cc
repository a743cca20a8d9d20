// Prints 1 or 0 for each layer, which is an argument such as "h:ab>c". test_twins.py explains them.

#include <cstdio>

#include "tftrt_ext/ops/tensorrt/pinning.h"

int main(int argc, char** argv) {
  std::vector<tftrt_ext::tensorrt::Wiring> layers;
  for (const std::string text : std::vector<char*>(argv + 1, argv + argc)) {
    auto& layer = layers.emplace_back();
    layer.is_pinned = text[0] == 'p';
    layer.is_helper = text[0] == 'h';
    for (size_t i = 2, arrow = text.find('>'); i < text.size(); ++i) {
      if (i != arrow) (i < arrow ? layer.inputs : layer.outputs).push_back(text.substr(i, 1));
    }
  }
  for (const bool chosen : tftrt_ext::tensorrt::LayersOf(layers)) std::printf("%d", chosen);
}
