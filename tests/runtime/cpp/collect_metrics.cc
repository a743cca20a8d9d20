// Reads TensorFlow's monitoring metrics as an exporter does. Python has no call for that.

#include <string>

#include "tensorflow/core/lib/monitoring/collection_registry.h"

extern "C" const char* CollectMetrics() {
  static std::string text;
  text.clear();
  const auto metrics = tensorflow::monitoring::CollectionRegistry::Default()->CollectMetrics({});
  for (const auto& [name, point_set] : metrics->point_set_map) {
    if (name.rfind("/tftrt_ext/", 0) != 0) continue;
    for (const auto& point : point_set->points) {
      text += name;
      for (const auto& label : point->labels) text += " " + label.name + "=" + label.value;
      text += " " + std::to_string(point->int64_value) + "\n";
    }
  }
  return text.c_str();
}
