#include "tftrt_ext/ops/engine/engine_cache.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "tftrt_ext/ops/engine/background.h"
#include "tftrt_ext/ops/engine/disk_cache.h"

namespace tftrt_ext {

EngineCache::EngineCache(const EngineBuilder& builder, Counters& counters)
    : builder_(builder),
      counters_(counters),
      idle_time_(EnvNumber("TFTRT_EXT_IDLE_SECONDS", 300)),
      check_every_(EnvNumber("TFTRT_EXT_CHECK_EVERY", 0)) {
  for (const Profile& profile : builder.segment.profiles) {
    entries_.push_back(std::make_shared<Entry>(profile, entries_.size()));
  }
}

void EngineCache::Preload() {
  for (size_t i = 0; i < builder_.segment.profiles.size(); ++i) {
    std::unique_lock lock(mutex_);
    const EntryPtr entry = entries_[i];
    if (entry->state != State::kEmpty) continue;
    entry->state = State::kLoading;
    lock.unlock();
    Fill(entry, /*may_wait_for_build=*/false);
  }
}

Reason EngineCache::Run(const Shapes& shapes, Request& request) {
  const Step step = Acquire(shapes, &request.error);
  if (step.reason == Reason::kCacheFull) ++misses_;
  if (step.action != Step::kRun) return step.reason;
  Entry& entry = *step.entry;
  const Shapes& padded = entry.profile.Fits(shapes) ? shapes : entry.profile.max;
  const bool is_due = request.checks != Checks::kSkipped &&
                      (!entry.checklist.Covers(padded) || TakeSample(request));
  if (is_due && request.checks != Checks::kMade) {
    request.error = "its graph does not name them, as when an older model is frozen";
    return Reason::kUnproven;
  }
  Reason reason = step.engine->Run(padded, request);
  if (reason == Reason::kNone && !request.FinishOutputs()) reason = Reason::kOutOfMemory;
  if (reason == Reason::kNone) {
    entry.last_used.store(Clock::now(), std::memory_order_relaxed);
    entry.has_run.store(true, std::memory_order_relaxed);
    if (builder_.segment.has_guard) reason = ReadGuard(request, /*at_once=*/is_due);
    if (is_due && reason == Reason::kNone) reason = Check(entry, padded, request);
  } else if (reason == Reason::kInputsRejected && !entry.has_run) {
    // An engine made for a malformed request must not keep its place from the good ones.
    entry.last_used = Clock::time_point();
  }
  return reason;
}

EngineCache::Step EngineCache::Decide(const Shapes& shapes, std::string* error) const {
  const auto use = [](const EntryPtr& entry) -> Step {
    if (entry->state == State::kLoading) return {Step::kWait};
    return {entry->state == State::kReady ? Step::kRun : Step::kFill,
            entry,
            Reason::kNone,
            {},
            entry->engine};
  };
  bool building = false;  // Another profile may be ready to stand in.
  const EntryPtr* padded = FindPadded(shapes, &building);
  if (padded && 100.0 * ((*padded)->profile.max[0] - shapes[0]) / shapes[0] <=
                    builder_.segment.options.padding_percent) {
    return use(*padded);
  }

  const Entry* failed = nullptr;
  for (const EntryPtr& entry : entries_) {
    if (!entry->profile.Fits(shapes)) continue;
    if (entry->IsUsable()) return use(entry);
    building |= entry->state == State::kBuilding;
    if (entry->state == State::kFailed && !(failed && failed->is_retired)) failed = entry.get();
  }
  if (padded) return use(*padded);
  if (building) return {Step::kFallBack, nullptr, Reason::kBuilding};
  if (!failed) return DecideOnNewProfile(shapes, Reason::kNoProfile);
  // The builder is likely to repeat its fault, so no other engine is made for these shapes.
  Step step = failed->is_retired ? Step{Step::kFallBack, nullptr, Reason::kWrongAnswer}
                                 : DecideOnNewProfile(shapes, Reason::kBuildFailed);
  if (step.action == Step::kFallBack) *error = failed->error;
  return step;
}

const EngineCache::EntryPtr* EngineCache::FindPadded(const Shapes& shapes, bool* building) const {
  if (!builder_.segment.options.pads_batch) return nullptr;
  const EntryPtr* smallest = nullptr;
  for (const EntryPtr& entry : entries_) {
    const Profile& profile = entry->profile;
    if (profile.min == shapes && profile.max == shapes && entry->IsUsable()) return nullptr;
    if (!profile.FitsPadded(builder_.segment.inputs, shapes)) continue;
    *building |= entry->state == State::kBuilding;
    if (entry->IsUsable() && (!smallest || profile.max[0] < (*smallest)->profile.max[0])) {
      smallest = &entry;
    }
  }
  return smallest;
}

EngineCache::Step EngineCache::DecideOnNewProfile(const Shapes& shapes, Reason otherwise) const {
  const EngineOptions& options = builder_.segment.options;
  if (!options.allow_build_at_runtime) return {Step::kFallBack, nullptr, otherwise};

  const Clock::time_point now = Clock::now();
  int64_t engines = 0;
  size_t failures = 0;
  bool is_growing = false;
  const EntryPtr *idlest = nullptr, *oldest_failure = nullptr, *near = nullptr;
  for (const EntryPtr& entry : entries_) {
    if (entry->saved_index >= 0) continue;
    if (entry->state == State::kFailed && entry->retry_at == Clock::time_point::max()) {
      ++failures;
      if (!oldest_failure) oldest_failure = &entry;
      continue;
    }
    engines += entry->replaces.expired();
    const Clock::time_point used = entry->last_used;
    const bool settled = entry->state == State::kReady || entry->state == State::kFailed;
    if (settled && entry.use_count() == 1 && entry->replaces.expired() &&
        (used == Clock::time_point() || now - used >= idle_time_) &&
        (!idlest || used < (*idlest)->last_used.load())) {
      idlest = &entry;
    }
    // One outlier must not widen a profile, but requests that keep missing it must.
    const bool is_outgrown = entry->profile.IsNear(shapes) || misses_ >= kMissesBeforeGrowth;
    if (entry->state == State::kReady && is_outgrown) near = &entry;
    is_growing |= !entry->replaces.expired();
  }
  // Where every build fails, ever-new shapes must not keep the builder busy.
  if (failures >= kMaxFailures && now - (*oldest_failure)->failed_at < idle_time_) {
    return {Step::kFallBack, nullptr, Reason::kBuildFailed};
  }
  const bool full = engines >= options.maximum_cached_engines;
  const bool grows =
      (options.grows_profiles || options.batch_only) && otherwise == Reason::kNoProfile;
  if (full && !idlest) {
    if (grows && near && !is_growing) {
      return {Step::kGrow, *near, Reason::kNone, Grown(shapes, &(*near)->profile)};
    }
    return {Step::kFallBack, nullptr,
            otherwise == Reason::kNoProfile ? Reason::kCacheFull : otherwise};
  }

  const auto is_new = [&](const Profile& profile) {
    return std::none_of(entries_.begin(), entries_.end(),
                        [&](const EntryPtr& entry) { return entry->profile == profile; });
  };
  // After a failure only the exact shapes are worth a try.
  Profile profile = grows ? Grown(shapes, nullptr) : Profile::Exact(shapes);
  if (!is_new(profile)) return {Step::kFallBack, nullptr, otherwise};
  return {Step::kAdd, full ? *idlest : nullptr, Reason::kNone, std::move(profile)};
}

Profile EngineCache::Grown(const Shapes& shapes, const Profile* replaced) const {
  std::vector<Profile> known = builder_.segment.profiles;
  if (replaced) known.push_back(*replaced);
  const Conditions& conditions = builder_.segment.conditions;
  const Profile narrowest = builder_.segment.options.batch_only
                                ? Profile::UpToBatch(builder_.segment.inputs, shapes)
                                : Profile::Exact(shapes);
  if (known.empty()) return narrowest;
  for (const int64_t factor : {2, 1}) {
    Profile profile = Profile::Around(known, shapes, factor);
    for (size_t i = 0; i < shapes.size(); ++i) {
      profile.min[i] = std::min(profile.min[i], narrowest.min[i]);
    }
    if (replaced) profile.opt = replaced->opt;
    // A successor must cover its forerunner, so there the builder has the last word.
    if (replaced && factor == 1) return profile;
    if (!conditions.FirstBroken(profile.min) && !conditions.FirstBroken(profile.max))
      return profile;
  }
  return narrowest;
}

EngineCache::Step EngineCache::Acquire(const Shapes& shapes, std::string* error) {
  const auto is_final = [this](const Step& step) {
    return step.action == Step::kRun ||
           (step.action == Step::kFallBack &&
            (step.reason != Reason::kBuilding ||
             BuildsInBackground(builder_.segment.options.build_in_background)));
  };
  {
    std::shared_lock lock(mutex_);
    if (Step step = Decide(shapes, error); is_final(step)) return step;
  }
  EntryPtr filled;  // Held so that it cannot be evicted before its first request.
  for (;;) {
    EntryPtr evicted;
    std::unique_lock lock(mutex_);
    Step step = Decide(shapes, error);
    if (is_final(step)) return step;
    if (step.action == Step::kWait || step.action == Step::kFallBack) {
      settled_.wait(lock);
      continue;
    }
    if (step.action == Step::kAdd) {
      evicted = std::move(step.entry);
      entries_.erase(std::remove(entries_.begin(), entries_.end(), evicted), entries_.end());
      step.entry = entries_.emplace_back(std::make_shared<Entry>(std::move(step.profile), -1));
    } else if (step.action == Step::kGrow) {
      const EntryPtr narrower = std::move(step.entry);
      step.entry = entries_.emplace_back(std::make_shared<Entry>(std::move(step.profile), -1));
      step.entry->replaces = narrower;
      misses_ = 0;
    } else if (step.entry == filled) {
      // It has just run out of memory, and is due again already. That is for the next request.
      return {Step::kFallBack, nullptr, Reason::kOutOfMemory};
    }
    step.entry->state = State::kLoading;
    lock.unlock();
    evicted.reset();
    filled = std::move(step.entry);
    Fill(filled, /*may_wait_for_build=*/true);
  }
}

void EngineCache::Fill(const EntryPtr& entry, bool may_wait_for_build) {
  bool out_of_memory = false;
  if (const std::optional<std::string> why = ReadCacheFile(RetirementPath(entry->profile))) {
    Retire(*entry, *why, /*is_news=*/false);
  } else if (std::shared_ptr<Engine> engine = LoadStored(*entry, &out_of_memory)) {
    ++counters_.engines_loaded;
    Settle(*entry, State::kReady, std::move(engine));
  } else if (out_of_memory) {
    Fail(*entry, "there is no room on the device for its plan", /*out_of_memory=*/true);
  } else if (BuildsInBackground(builder_.segment.options.build_in_background)) {
    Settle(*entry, State::kBuilding);
    RunInBackground(weak_from_this(), [this, entry] { Build(entry); });
  } else if (may_wait_for_build) {
    Settle(*entry, State::kBuilding);
    Build(entry);
  } else {
    Settle(*entry, State::kEmpty);
  }
}

std::shared_ptr<Engine> EngineCache::LoadStored(Entry& entry, bool* out_of_memory) {
  const int64_t failed_allocations = builder_.device.failed_allocations();
  const std::string machine = backend().Target(builder_.device);
  std::string problem;
  for (const Plan& plan : builder_.segment.plans) {
    if (static_cast<int>(plan.profile) != entry.saved_index) continue;
    if (!Admits(plan.target, machine)) {
      problem = Concat("is for ", plan.target, ", and this is ", machine);
    } else if (const auto loaded = LoadOnce(plan.blob, &problem)) {
      if (const auto engine = Engine::Create(loaded, plan.index, &problem)) {
        if (plan.checked_on == builder_.Machine()) entry.checklist.Vouch();
        return engine;
      }
      problem = "does not load: " + problem;
    }
  }
  if (const std::optional<std::string> plan = ReadCacheFile(builder_.PlanPath({entry.profile}))) {
    std::string error;
    if (const auto engine = Engine::Create(builder_.Load(*plan, &error), 0, &error)) return engine;
    Warn(Concat("the cached plan ", builder_.PlanPath({entry.profile}), " does not load: ", error));
  }
  *out_of_memory = builder_.device.failed_allocations() != failed_allocations;
  if (!problem.empty() && !*out_of_memory && !warned_of_plans_.exchange(true)) {
    Warn(Concat("a plan of ", builder_.segment.name, " in ", builder_.bundle->path(), " ", problem,
                ". It will be built again from the stored graph."));
  }
  return nullptr;
}

std::shared_ptr<const LoadedPlan> EngineCache::LoadOnce(const Blob& blob, std::string* problem) {
  std::lock_guard lock(plans_mutex_);
  std::shared_ptr<const LoadedPlan> plan = plans_[blob.offset].lock();
  if (plan) return plan;
  if (!blob.Intact()) {
    *problem = "fails its checksum";
    return nullptr;
  }
  plans_[blob.offset] = plan = builder_.Load(blob.bytes, problem);
  if (!plan) *problem = "does not load: " + *problem;
  return plan;
}

void EngineCache::Build(const EntryPtr& entry) {
  const int64_t failed_allocations = builder_.device.failed_allocations();
  std::string error;
  const std::optional<std::string> plan = builder_.Build({entry->profile}, "", true, &error);
  std::shared_ptr<Engine> engine =
      plan ? Engine::Create(builder_.Load(*plan, &error), 0, &error) : nullptr;
  if (!engine) {
    ++counters_.build_failures;
    return Fail(*entry, error, builder_.device.failed_allocations() != failed_allocations);
  }
  builder_.CachePlan({entry->profile}, *plan);
  ++counters_.engines_built;
  Settle(*entry, State::kReady, std::move(engine));
}

void EngineCache::Settle(Entry& entry, State state, std::shared_ptr<Engine> engine) {
  EntryPtr replaced;
  std::lock_guard lock(mutex_);
  if (state == State::kReady && (replaced = std::exchange(entry.replaces, {}).lock())) {
    entries_.erase(std::remove(entries_.begin(), entries_.end(), replaced), entries_.end());
  }
  entry.state = state;
  entry.engine = std::move(engine);
  entry.last_used = Clock::now();
  settled_.notify_all();
}

void EngineCache::Fail(Entry& entry, const std::string& error, bool out_of_memory) {
  Warn(Concat("no ", backend()->name, " engine for ", builder_.segment.name, " with the shapes ",
              Describe(builder_.segment.inputs, entry.profile), ": ", error));
  std::lock_guard lock(mutex_);
  entry.state = State::kFailed;
  entry.error = error;
  entry.failed_at = Clock::now();
  // Memory may come back, so that failure is tried again, each time after twice as long.
  entry.retry_at =
      out_of_memory
          ? Clock::now() + std::chrono::seconds(1 << std::min(entry.memory_failures++, 20))
          : Clock::time_point::max();
  ForgetFailures(entry);
  settled_.notify_all();
}

void EngineCache::Retire(Entry& entry, const std::string& why, bool is_news) {
  std::shared_ptr<Engine> engine;  // Destroyed once the lock is free.
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(entry.is_retired, true)) return;
    engine.swap(entry.engine);
    entry.replaces.reset();
    entry.state = State::kFailed;
    entry.error = why;
    entry.failed_at = Clock::now();
    entry.retry_at = Clock::time_point::max();
    ForgetFailures(entry);
    settled_.notify_all();
  }
  // The node logs why, with the first request that falls back for it.
  if (is_news) WriteCacheFile(RetirementPath(entry.profile), why);
}

void EngineCache::ForgetFailures(const Entry& latest) {
  const auto is_failure = [](const EntryPtr& other) {
    return other->saved_index < 0 && other->state == State::kFailed &&
           other->retry_at == Clock::time_point::max();
  };
  if (std::count_if(entries_.begin(), entries_.end(), is_failure) > std::ptrdiff_t{kMaxFailures}) {
    entries_.erase(std::find_if(entries_.begin(), entries_.end(), [&](const EntryPtr& other) {
      return is_failure(other) && other.get() != &latest;
    }));
  }
}

std::string EngineCache::RetirementPath(const Profile& profile) const {
  const std::string identity = Concat(builder_.segment.key, " ", builder_.Machine());
  return CachePath(builder_.CacheFolder(), identity + profile.Identity(), ".retired");
}

}  // namespace tftrt_ext
