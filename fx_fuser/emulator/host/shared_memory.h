// Checks on shared memory. Two threads race on a byte if one reads it, the other writes it, and no
// barrier lies between them. That does not depend on which ran first, so one run finds every race.
namespace {

constexpr int16_t SEVERAL_THREADS = -1;
constexpr int16_t SEVERAL_LANES = 1024;  // plus 32 times their warp, which makes it a thread that none is
constexpr Time IN_FLIGHT = UINT32_MAX;  // the time of a copy that has not been waited for

void start_shared_memory(Block& block) {
  memset(block.shared, 0xff, launch->shared_bytes);  // a NaN in every floating type
  block.history.assign(launch->shared_bytes, {});
  block.copies.resize(launch->threads);
  for (auto& copies : block.copies) copies.clear();
  block.peer_read = 0;
}

int shared_offset(const char* access, const void* p, int bytes, int alignment) {
  const long offset = static_cast<const char*>(p) - current->block->shared;
  if (offset < 0 || offset + bytes > launch->shared_bytes) {
    fault("out-of-bounds %s of %d bytes at offset %ld of %d bytes of shared memory", access, bytes, offset,
          launch->shared_bytes);
  }
  if (offset & (alignment - 1)) {
    fault("misaligned %s of %d bytes at offset %ld of shared memory", access, bytes, offset);
  }
  return offset;
}

void require_landed(const SharedByte& byte, int offset) {
  if (byte.write == IN_FLIGHT) {
    fault("missing wait_for_copies: thread %d is still copying to shared byte %d", byte.writer, offset);
  }
}

bool in_current_warp(int thread) { return thread != SEVERAL_THREADS && thread % SEVERAL_LANES / 32 == current->index / 32; }

// Whether no barrier lies between the current thread and what another did at `time`.
bool races_with(int thread, Time time) {
  const Block& block = *current->block;
  const bool is_ordered = in_current_warp(thread) && time < block.warp_barriers[current->index / 32];
  return thread != current->index && time >= block.barrier && !is_ordered;
}

void write_shared(int offset, int bytes, Time time) {
  Block& block = *current->block;
  for (int at = offset; at < offset + bytes; ++at) {
    SharedByte& byte = block.history[at];
    require_landed(byte, at);
    if (races_with(byte.reader, byte.read)) {
      fault("missing sync_block: wrote shared byte %d, which another thread has read since the last barrier", at);
    }
    if (byte.peer_read >= cluster.barrier) {
      fault("missing sync_cluster: wrote shared byte %d, which another block has read since the last barrier", at);
    }
    byte.write = time;
    byte.writer = current->index;
  }
}

// Called when the cluster has finished, since every block exits after the last cluster barrier.
void require_no_peer_readers(Block& block) {
  if (block.peer_read < cluster.barrier) return;
  switch_to(block.threads[0]);
  fault("missing sync_cluster: the block may exit while block %d still reads its shared memory", block.peer_reader);
}

}  // namespace

void fxf_read_shared(const void* p, int bytes, int alignment) {
  const int offset = shared_offset("read", p, bytes, alignment);
  Block& block = *current->block;
  for (int at = offset; at < offset + bytes; ++at) {
    SharedByte& byte = block.history[at];
    require_landed(byte, at);
    if (races_with(byte.writer, byte.write)) {
      fault("missing sync_block: read shared byte %d, which thread %d has written since the last barrier", at,
            byte.writer);
    }
    const int several = in_current_warp(byte.reader) ? SEVERAL_LANES + current->index / 32 * 32 : SEVERAL_THREADS;
    byte.reader = races_with(byte.reader, byte.read) ? several : current->index;
    byte.read = now;
  }
}

void fxf_write_shared(const void* p, int bytes, int alignment) {
  write_shared(shared_offset("write", p, bytes, alignment), bytes, now);
}

const void* fxf_read_peer(const void* p, int bytes, int alignment, int rank) {
  if (rank < 0 || rank >= launch->cluster) fault("out-of-bounds rank %d in a cluster of %d", rank, launch->cluster);
  Block& peer = cluster.blocks[rank];
  if (&peer == current->block) {
    fxf_read_shared(p, bytes, alignment);
    return p;
  }
  const int offset = shared_offset("read", p, bytes, alignment);
  if (cluster.barrier == cluster.start) {
    fault("missing sync_cluster: read from block %d before any barrier", peer.index);
  }
  for (int at = offset; at < offset + bytes; ++at) {
    SharedByte& byte = peer.history[at];
    require_landed(byte, at);
    if (byte.write >= cluster.barrier) {
      fault("missing sync_cluster: read shared byte %d, which block %d has written since the last barrier", at,
            peer.index);
    }
    byte.peer_read = now;
  }
  peer.peer_read = now;
  peer.peer_reader = current->block->index;
  return peer.shared + offset;
}

void fxf_start_copy(const void* shared, int bytes) {
  const int offset = shared_offset("copy", shared, bytes, bytes);
  write_shared(offset, bytes, IN_FLIGHT);
  current->block->copies[current->index].push_back({offset, bytes, current->copy_groups});
}

void fxf_commit_copies() { ++current->copy_groups; }

void fxf_wait_for_copies(int pending_groups) {
  Block& block = *current->block;
  std::vector<Copy>& copies = block.copies[current->index];
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current->copy_groups - pending_groups; ++copy) {
    for (int at = copy->offset; at < copy->offset + copy->bytes; ++at) block.history[at].write = now;
  }
  copies.erase(copies.begin(), copy);
}
