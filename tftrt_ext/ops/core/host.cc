#include "tftrt_ext/ops/core/host.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <set>
#include <thread>

namespace tftrt_ext {
namespace {

std::atomic<const TftrtHost*> the_host{nullptr};
std::atomic<int64_t> calls_in_flight{0};

std::atomic<bool> any_intercepted{false};
std::mutex intercepted_mutex;
std::set<std::string>& InterceptedKeys() {
  static auto* const keys = new std::set<std::string>;
  return *keys;
}

}  // namespace

void SetHost(const TftrtHost* host) { the_host = host; }

bool HasHost() { return the_host != nullptr; }

void CloseHost() {
  the_host = nullptr;
  while (calls_in_flight > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

HostCall::HostCall() : host_(the_host) {
  if (!host_) return;
  // Counting before the second look means that CloseHost either sees this call or stops it.
  ++calls_in_flight;
  host_ = the_host;
  if (!host_) --calls_in_flight;
}

HostCall::~HostCall() {
  if (host_) --calls_in_flight;
}

void SetIntercepted(const std::string& key, bool intercepted) {
  std::lock_guard lock(intercepted_mutex);
  if (intercepted) {
    InterceptedKeys().insert(key);
  } else {
    InterceptedKeys().erase(key);
  }
  any_intercepted = !InterceptedKeys().empty();
}

bool IsIntercepted(const std::string& key) {
  if (!any_intercepted) return false;
  std::lock_guard lock(intercepted_mutex);
  return InterceptedKeys().count(key) > 0;
}

}  // namespace tftrt_ext
