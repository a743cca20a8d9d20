#include "tftrt_ext/ops/core/support.h"

#include <strings.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <iterator>

namespace tftrt_ext {
namespace {

std::atomic<void (*)(const std::string&)> warning_handler{nullptr};

}  // namespace

void Warn(const std::string& message) {
  if (auto handler = warning_handler.load()) {
    handler(message);
  } else {
    std::fprintf(stderr, "tftrt_ext: %s\n", message.c_str());
  }
}

void SetWarningHandler(void (*handler)(const std::string&)) { warning_handler = handler; }

std::string EnvString(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool EnvFlag(const char* name, bool otherwise) {
  const char* value = std::getenv(name);
  if (!value) return otherwise;
  for (const char* word : {"1", "true", "yes", "on"}) {
    if (strcasecmp(value, word) == 0) return true;
  }
  for (const char* word : {"0", "false", "no", "off"}) {
    if (strcasecmp(value, word) == 0) return false;
  }
  return otherwise;
}

double EnvNumber(const char* name, double otherwise) {
  const char* value = std::getenv(name);
  if (!value) return otherwise;
  char* end = nullptr;
  const double number = std::strtod(value, &end);
  return end != value && *end == '\0' ? number : otherwise;
}

TftrtSink SinkTo(std::string* text) {
  return {text, [](void* self, const void* data, size_t size) {
            *static_cast<std::string*>(self) =
                std::string_view(static_cast<const char*>(data), size);
          }};
}

size_t ElementSize(int64_t dtype) {
  static constexpr uint8_t kSizes[] = {0, 4, 1, 1, 2,  2, 4, 8, 0, 1, 2,
                                       8, 4, 8, 8, 16, 2, 1, 1, 1, 1};
  return static_cast<uint64_t>(dtype) < std::size(kSizes) ? kSizes[dtype] : 0;
}

int64_t ElementCount(const TftrtTensor& tensor) {
  int64_t count = 1;
  for (int i = 0; i < tensor.rank; ++i) count *= tensor.dims[i];
  return count;
}

}  // namespace tftrt_ext
