// Checks on global memory: bounds, alignment, permission, and that what is read has been written.
namespace {

// A region that this launch has touched.
struct Touched : Region {
  int element_shift;
  Store* stores;  // by element; null until the first store

  size_t element(uintptr_t address) const { return (address - begin) >> element_shift; }
};

std::vector<Touched> touched;
size_t last_touched;  // where the search starts, so that a kernel with many tensors is no slower

void forget_touched_regions() {
  for (const Touched& region : touched) free(region.stores);
  touched.clear();
  last_touched = 0;
}

bool allows(const Region& region, uintptr_t address, int bytes, bool writes) {
  return address >= region.begin && address < region.end && address + bytes <= region.end && region.writable >= writes;
}

[[noreturn]] void explain_refusal(const char* access, uintptr_t address, int bytes) {
  const Region* nearest = nullptr;
  uintptr_t least = UINTPTR_MAX;
  for (const Region* region = launch->regions; region < launch->regions + launch->region_count; ++region) {
    if (allows(*region, address, bytes, false)) {
      fault("%s of %d bytes at offset %lu of a read-only tensor", access, bytes, address - region->begin);
    }
    const uintptr_t distance = std::max(address, region->begin) - std::min(address, region->end);
    if (distance < least) {
      least = distance;
      nearest = region;
    }
  }
  if (!nearest) fault("out-of-bounds %s of %d bytes at %#lx: no tensor was admitted", access, bytes, address);
  fault("out-of-bounds %s of %d bytes at offset %ld of the nearest tensor, which spans %lu bytes", access, bytes,
        static_cast<long>(address - nearest->begin), nearest->end - nearest->begin);
}

Touched& find_region(const char* access, uintptr_t address, int bytes, bool writes) {
  if (address & (bytes - 1)) fault("misaligned %s of %d bytes at %#lx in global memory", access, bytes, address);
  for (size_t left = touched.size(); left > 0; --left) {
    if (allows(touched[last_touched], address, bytes, writes)) return touched[last_touched];
    if (++last_touched == touched.size()) last_touched = 0;
  }
  for (int i = launch->region_count - 1; i >= 0; --i) {
    const Region& region = launch->regions[i];
    if (allows(region, address, bytes, writes)) {
      return touched.emplace_back(Touched{region, __builtin_ctz(region.element_bytes), nullptr});
    }
  }
  explain_refusal(access, address, bytes);
}

void require_written(const char* access, const Touched& region, uintptr_t address, int bytes) {
  if (!region.written) return;
  const size_t offset = address - region.begin;
  for (size_t at = offset; at < offset + bytes; ++at) {
    if (!region.written[at]) {
      fault("%s of unwritten memory at offset %zu of a tensor of %lu bytes", access, at, region.end - region.begin);
    }
  }
}

}  // namespace

void fxf_read_global(const void* p, int bytes) {
  const auto address = reinterpret_cast<uintptr_t>(p);
  const Touched& region = find_region("read", address, bytes, false);
  require_written("read", region, address, bytes);
  if (!region.stores) return;
  for (size_t i = region.element(address); i <= region.element(address + bytes - 1); ++i) {
    if (region.stores[i].time) require_visible(region.stores[i]);
  }
}

void fxf_write_global(const void* p, int bytes) {
  const auto address = reinterpret_cast<uintptr_t>(p);
  Touched& region = find_region("write", address, bytes, true);
  if (!region.stores) region.stores = static_cast<Store*>(calloc(region.element(region.end), sizeof(Store)));
  if (!region.stores) fault("the emulator is out of memory");
  const bool first = region.written && !region.written[address - region.begin];
  if (region.written) memset(region.written + (address - region.begin), 1, bytes);
  for (size_t i = region.element(address), last = region.element(address + bytes - 1); i <= last; ++i) {
    Store& store = region.stores[i];
    store = {now, current->block->index, static_cast<int16_t>(current->index), first || store.first};
  }
}

void fxf_atomic(const void* p, int bytes) {
  const auto address = reinterpret_cast<uintptr_t>(p);
  require_written("atomic update", find_region("atomic update", address, bytes, true), address, bytes);
}
