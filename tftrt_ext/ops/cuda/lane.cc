#include "tftrt_ext/ops/cuda/lane.h"

#include <array>
#include <condition_variable>
#include <map>
#include <mutex>

#include "tftrt_ext/ops/engine/engine_builder.h"

namespace tftrt_ext {

Room::~Room() {
  Device::Scope scope(device);
  device.Deallocate(memory);
  std::shared_lock lock(DeviceWideWork());
  if (pinned) Cuda::Get()->MemFreeHost(pinned);
}

struct Lane::Pool {
  static Pool& Of(const Device& device) {
    static std::mutex table_mutex;
    static auto& pools = *new std::map<const Device*, Pool>;
    std::lock_guard lock(table_mutex);
    return pools[&device];
  }

  std::mutex mutex;
  std::condition_variable freed;
  Set taken;
  int large_waiting = 0;
  // Only a lane's holder touches its part of these.
  std::array<void*, kCount> streams = {};
  std::array<std::array<std::weak_ptr<Room>, Room::kScratch + 1>, kCount> rooms;
};

Lane::Lane(Device& device, Set preferred, std::chrono::microseconds patience, bool large)
    : device_(device), pool_(Pool::Of(device)) {
  {
    std::unique_lock lock(pool_.mutex);
    const Set large_lanes = Set().set() >> (kCount - kLargeCount);
    // Other requests would otherwise take those lanes each time that they are freed.
    const auto allowed = [&] {
      return large ? large_lanes : pool_.large_waiting ? ~large_lanes : ~Set();
    };
    const auto free = [&] { return preferred & allowed() & ~pool_.taken; };
    const auto is_free = [&] { return free().any(); };
    pool_.large_waiting += large;
    if ((preferred & allowed()).none() || !pool_.freed.wait_for(lock, patience, is_free)) {
      preferred.set();
    }
    pool_.freed.wait(lock, is_free);
    while (!free()[number_]) ++number_;
    if (large && --pool_.large_waiting == 0) pool_.freed.notify_all();
    pool_.taken[number_] = true;
  }
  void*& stream = pool_.streams[number_];
  if (!stream && Cuda::Get()->StreamCreate(&stream, Cuda::kStreamNonBlocking) != 0) {
    stream = nullptr;
  }
}

Lane::~Lane() {
  std::lock_guard lock(pool_.mutex);
  pool_.taken[number_] = false;
  pool_.freed.notify_all();
}

void* Lane::stream() const { return pool_.streams[number_]; }

std::shared_ptr<Room> Lane::GetRoom(Room::Kind kind, size_t size) {
  std::weak_ptr<Room>& largest = pool_.rooms[number_][kind];
  std::shared_ptr<Room> room = largest.lock();
  if (room && room->size >= size) return room;

  room = std::make_shared<Room>(device_);
  // Recorded graphs keep the smaller ones. With doubling, those add up to less than this one.
  for (room->size = 1 << 16; room->size < size;) room->size *= 2;
  room->memory = static_cast<char*>(device_.Allocate(room->size));
  if (!room->memory) return nullptr;
  if (kind != Room::kScratch) {
    std::shared_lock lock(DeviceWideWork());
    void* pinned = nullptr;
    if (Cuda::Get()->MemHostAlloc(&pinned, room->size, 0) == 0) {
      room->pinned = static_cast<char*>(pinned);
    }
  }
  if (kind != Room::kScratch && !room->pinned) return nullptr;
  largest = room;
  return room;
}

}  // namespace tftrt_ext
