// What the lanes of a warp do together. It is built without sanitizers, for speed.
#include "emulation.h"

namespace emulation {
namespace {

struct Parcel {
  uint64_t bits;
  uint64_t request;
  uint64_t result;
};

Parcel& At(void* const* parcels, int lane) { return *static_cast<Parcel*>(parcels[lane]); }

}  // namespace

uint64_t Exchange(Site site, unsigned mask, uint64_t bits, int source) {
  if (!(mask >> source & 1)) Fail(site, "a shuffle reads a lane outside its mask");
  Parcel parcel = {bits, uint64_t(source), 0};
  MeetWarp(site, mask, &parcel, [](Site, unsigned lanes, void* const* parcels) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lanes >> lane & 1) At(parcels, lane).result = At(parcels, At(parcels, lane).request).bits;
    }
  });
  return parcel.result;
}

unsigned LanesWith(Site site, unsigned mask, uint64_t bits, uint64_t wanted) {
  Parcel parcel = {bits, wanted, 0};
  MeetWarp(site, mask, &parcel, [](Site, unsigned lanes, void* const* parcels) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int other = 0; lanes >> lane & 1 && other < kLanes; ++other) {
        const bool matches = lanes >> other & 1 && At(parcels, other).bits == At(parcels, lane).request;
        At(parcels, lane).result |= unsigned{matches} << other;
      }
    }
  });
  return parcel.result;
}

}  // namespace emulation
