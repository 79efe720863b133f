// TMA and wgmma, which work on shared memory while the threads go on. A copy is made when it starts and a product when
// it is waited for, which is the worst order that a GPU could take. Each 128-byte line remembers who last used it.
namespace {

constexpr int LINE_BYTES = 128, BOX = 64;

struct Line {
  int filler = -1;  // the mbarrier on which TMA last delivered it
  Time filled_in = 0;  // that one's phase
  int readers = 0;  // the products in flight
  Time read[MAX_WARPS] = {};  // when each warp last finished one
};

struct Product : FxfWgmma {
  int group;
};

std::vector<Line> lines;
std::vector<std::vector<Product>> products;  // in flight, by thread

void start_tensor_cores() {
  mbarriers.clear();
  lines.clear();
  products.clear();
}

Line& line_at(int offset) {
  if (lines.empty()) lines.resize(launch->shared_bytes / LINE_BYTES + 1);
  return lines[offset / LINE_BYTES];
}

int swizzled(int offset) { return offset ^ (offset >> 3 & 0x70); }

// Where element (i, k) of an operand lies before the swizzle.
int operand_offset(const FxfWgmma& product, int side, int i, int k) {
  const uint64_t descriptor = product.descriptors[side];
  const auto field = [=](int shift) { return static_cast<int>(descriptor >> shift & 0x3fff) * 16; };
  if (product.is_mn_major[side]) return field(0) + i / 64 * field(16) + k / 8 * field(32) + k % 8 * LINE_BYTES + i % 64 * 2;
  return field(0) + i / 8 * field(32) + i % 8 * LINE_BYTES + k * 2;
}

// Calls `visit` with the offset of each 16 bytes that the current warp reads for a product.
template <class Visit>
void each_piece(const FxfWgmma& product, Visit visit) {
  for (int side = 0; side < 2; ++side) {
    const int first = side ? 0 : current->index / 32 % 4 * 16, end = side ? product.columns : first + 16;
    const bool is_mn_major = product.is_mn_major[side];
    for (int i = first; i < end; i += is_mn_major ? 8 : 1) {
      for (int k = 0; k < 16; k += is_mn_major ? 1 : 8) visit(swizzled(operand_offset(product, side, i, k)));
    }
  }
}

void require_delivered(int offset) {
  const Line& line = line_at(shared_offset("wgmma", current->block->shared + offset, 16, 16));
  if (line.filler >= 0) {
    if (own_clock().phases[line.filler] > line.filled_in) return;
    fault("missing wait_for_phase: wgmma reads shared byte %d, which TMA may not have delivered", offset);
  }
  fxf_read_shared(current->block->shared + offset, 16, 16);
  const SharedByte& byte = current->block->history[offset];
  if (current->block->threads[byte.writer].proxy_fence <= byte.write) {
    fault("missing fence_async_proxy: wgmma reads shared byte %d, which thread %d has stored", offset, byte.writer);
  }
}

void require_unread(int offset) {
  const Line& line = line_at(offset);
  bool is_read = line.readers > 0;
  for (int warp = 0; warp < MAX_WARPS; ++warp) is_read |= line.read[warp] > own_clock().warps[warp];
  if (is_read) fault("missing wait_for_phase: TMA overwrites shared byte %d, which wgmma may still read", offset);
}

void multiply(const FxfWgmma& product) {
  const auto fetch = [&](float (&values)[16], int side, int i) {
    for (int k = 0; k < 16; ++k) {
      uint16_t bits;
      memcpy(&bits, current->block->shared + swizzled(operand_offset(product, side, i, k)), 2);
      values[k] = product.widen(bits);
    }
  };
  const int row = current->index / 32 % 4 * 16 + current->index % 32 / 4, t = current->index % 4;
  float left[2][16], right[16];
  for (int half = 0; half < 2; ++half) fetch(left[half], 0, row + 8 * half);
  for (int i = 0; i < product.columns / 4; ++i) {
    fetch(right, 1, i / 2 * 8 + 2 * t + i % 2);
    for (int half = 0; half < 2; ++half) {
      float sum = 0, &total = product.sums[i / 2 * 4 + 2 * half + i % 2];
      for (int k = 0; k < 16; ++k) sum += left[half][k] * right[k];
      total = product.adds ? total + sum : sum;
    }
  }
}

void require_no_products() {
  for (size_t thread = 0; thread < products.size(); ++thread) {
    if (products[thread].empty()) continue;
    switch_to(cluster.threads[thread]);
    fault("missing wgmma_wait: the thread exits while its sums are still being made");
  }
}

}  // namespace

void fxf_fence_async_proxy() { current->proxy_fence = ++now; }

void fxf_copy_box(void* shared, const FxfTensorMap* map, int element, int line, int matrix, const void* barrier) {
  const int start = shared_offset("TMA copy", shared, BOX * LINE_BYTES, 1024), number = mbarrier_number(barrier);
  if ((map->address | map->strides[0] | map->strides[1] | element * 2) % 16) fault("misaligned TMA copy");
  const long inside = std::clamp<long>(map->sizes[0] - element, 0, BOX);
  for (int i = 0; i < BOX; ++i) {
    const int offset = start + i * LINE_BYTES;
    require_unread(offset);
    line_at(offset).filler = number, line_at(offset).filled_in = mbarriers[number].phase;
    const char* source = reinterpret_cast<char*>(map->address + matrix * map->strides[1] + (line + i) * map->strides[0]);
    const int bytes = line + i < map->sizes[1] && matrix < map->sizes[2] ? 2 * inside : 0;
    char copied[LINE_BYTES] = {};
    for (int at = 0, width; at < bytes; at += width) fxf_read_global(source + 2 * element + at, width = bytes - at < 16 ? 2 : 16);
    if (bytes) memcpy(copied, source + 2 * element, bytes);
    for (int at = 0; at < LINE_BYTES; at += 16) memcpy(current->block->shared + swizzled(offset + at), copied + at, 16);
  }
  mbarriers[number].bytes -= BOX * LINE_BYTES;
  end_phase_if_complete(number);
}

void fxf_start_wgmma(const FxfWgmma& product) {
  for (uint64_t descriptor : product.descriptors) {
    if (descriptor >> 62 != 1) fault("the emulator's wgmma has only the 128-byte swizzle");
  }
  if (current->index % 32 == 0) each_piece(product, [](int offset) { require_delivered(offset), ++line_at(offset).readers; });
  products.resize(launch->threads);
  products[current->index].push_back({product, current->wgmma_groups});
}

void fxf_commit_wgmma() { ++current->wgmma_groups; }

void fxf_wait_for_wgmma(int pending_groups, int line) {
  products.resize(launch->threads);
  std::vector<Product>& own = products[current->index];
  const auto is_due = [=](const Product& product) { return product.group < current->wgmma_groups - pending_groups; };
  const auto end = std::partition_point(own.begin(), own.end(), is_due);
  std::for_each(own.begin(), end, multiply);
  fxf_converge(line);
  for (auto product = own.begin(); product != end && current->index % 32 == 0; ++product) {
    each_piece(*product, [](int offset) {
      Line& read = line_at(offset);
      --read.readers, read.read[current->index / 32] = now + 1;
      if (read.filler < 0) fxf_read_shared(current->block->shared + offset, 16, 16);
    });
  }
  own.erase(own.begin(), end);
}
