// What stats() and the monitoring metrics report. Counters last as long as the process.

#ifndef TFTRT_EXT_OPS_CORE_COUNTERS_H_
#define TFTRT_EXT_OPS_CORE_COUNTERS_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace tftrt_ext {

// Why a request was not answered by an engine.
enum class Reason {
  kNone,
  kNoBackend,
  kShapeMismatch,
  kEmptyInput,
  kUnsuitedSizes,
  kNoProfile,
  kCacheFull,
  kBuilding,
  kBuildFailed,
  kNeedsInt64,
  kInt64OutOfRange,
  kInputsRejected,
  kOutOfMemory,
  kRunFailed,
  kOverflow,
  kUnsuitedValues,
  kUnproven,
  kWrongAnswer,
};
constexpr size_t kReasonCount = static_cast<size_t>(Reason::kWrongAnswer) + 1;

const char* NameOf(Reason reason);
const char* ExplanationOf(Reason reason);
// From the value of an engine's guard, which precision/guards/ computes.
Reason ReasonOfGuard(float value);

// The commonest shapes that found no engine, in bounded memory.
class MissedShapes {
 public:
  static constexpr size_t kMostKept = 16;

  // Returns how often these shapes have missed since they entered the table.
  int64_t Add(const std::string& shapes);
  // "count shapes" for each, parted by tabs.
  std::string Describe() const;

 private:
  // A newcomer takes the lowest row with its weight, so common shapes stay however late they come.
  struct Row {
    std::string shapes;
    int64_t count, weight;
  };
  mutable std::mutex mutex_;
  std::vector<Row> rows_;
};

// Whether the name is that of a segment which the package runs to check or time a plan.
inline bool IsTemporary(const std::string& node) { return node[0] == '.'; }

struct Counters {
  // The same object for the same name.
  static Counters& Of(const std::string& node);
  // In the order in which they were first asked for, without the temporary ones.
  static std::vector<const Counters*> All();

  int64_t FallbackRuns() const;

  std::string node;
  std::atomic<const char*> backend{""};
  std::atomic<int64_t> engine_runs{0};
  std::atomic<int64_t> engines_built{0};
  std::atomic<int64_t> engines_loaded{0};
  std::atomic<int64_t> build_failures{0};
  std::atomic<int64_t> checks{0};
  // In millionths: the sum over all checks, and the latest one's.
  std::atomic<int64_t> check_errors{0}, last_check_error{0};
  std::array<std::atomic<int64_t>, kReasonCount> fallbacks{};
  MissedShapes missed;
};

}  // namespace tftrt_ext

#endif  // TFTRT_EXT_OPS_CORE_COUNTERS_H_
