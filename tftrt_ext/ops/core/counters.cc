#include "tftrt_ext/ops/core/counters.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <unordered_map>

namespace tftrt_ext {
namespace {

constexpr struct {
  const char* name;
  const char* explanation;
} kReasons[] = {
    {"none", ""},
    {"no_backend", "no backend can run on this device"},
    {"shape_mismatch", "an input's rank or a fixed dimension is not what the model declares"},
    {"empty_input", "an input has no elements"},
    {"unsuited_sizes", "only the original op knows what to make of these sizes"},
    {"no_profile",
     "no profile covers these shapes; give build() such shapes, or set allow_build_at_runtime"},
    {"cache_full",
     "no profile covers these shapes, and the engine cache is full; give build() such shapes, or "
     "raise maximum_cached_engines"},
    {"building", "its engine is being built in the background"},
    {"build_failed", "its engine could not be built"},
    {"needs_int64", "it needs 64-bit integers, which came with TensorRT 10"},
    {"int64_out_of_range",
     "an int64 input does not fit in 32 bits; 64-bit integers came with TensorRT 10"},
    {"inputs_rejected", "the engine refused these inputs"},
    {"out_of_memory", "the device is out of memory"},
    {"run_failed", "the engine failed to run"},
    {"overflow", "a value is too large for the engine's precision, or is not a number"},
    {"unsuited_values",
     "a mask holds other values than it did in the build data, or hides all of a row's scores"},
    {"unproven", "its engine has yet to agree with the original ops on such a request"},
    {"wrong_answer", "its engine disagreed with the original ops, and is retired"},
};
static_assert(std::size(kReasons) == kReasonCount);

struct Table {
  std::mutex mutex;
  std::unordered_map<std::string, Counters> by_name;
  std::vector<const Counters*> in_order;
};

Table& TheTable() {
  static Table* const table = new Table;
  return *table;
}

}  // namespace

const char* NameOf(Reason reason) { return kReasons[static_cast<size_t>(reason)].name; }

const char* ExplanationOf(Reason reason) {
  return kReasons[static_cast<size_t>(reason)].explanation;
}

Reason ReasonOfGuard(float value) {
  return value >= 1 ? Reason::kNone : value == 0.5f ? Reason::kUnsuitedValues : Reason::kOverflow;
}

int64_t MissedShapes::Add(const std::string& shapes) {
  std::lock_guard lock(mutex_);
  auto row = std::find_if(rows_.begin(), rows_.end(),
                          [&](const Row& other) { return other.shapes == shapes; });
  if (row == rows_.end() && rows_.size() < kMostKept) {
    row = rows_.insert(row, {shapes, 0, 0});
  } else if (row == rows_.end()) {
    row = std::min_element(rows_.begin(), rows_.end(),
                           [](const Row& a, const Row& b) { return a.weight < b.weight; });
    *row = {shapes, 0, row->weight};
  }
  ++row->weight;
  return ++row->count;
}

std::string MissedShapes::Describe() const {
  std::lock_guard lock(mutex_);
  std::string text;
  for (const Row& row : rows_) text += std::to_string(row.count) + " " + row.shapes + "\t";
  return text;
}

Counters& Counters::Of(const std::string& node) {
  Table& table = TheTable();
  std::lock_guard lock(table.mutex);
  const auto [entry, is_new] = table.by_name.try_emplace(node);
  if (is_new) {
    entry->second.node = node;
    if (!IsTemporary(node)) table.in_order.push_back(&entry->second);
  }
  return entry->second;
}

std::vector<const Counters*> Counters::All() {
  Table& table = TheTable();
  std::lock_guard lock(table.mutex);
  return table.in_order;
}

int64_t Counters::FallbackRuns() const {
  int64_t total = 0;
  for (const auto& count : fallbacks) total += count;
  return total;
}

}  // namespace tftrt_ext
