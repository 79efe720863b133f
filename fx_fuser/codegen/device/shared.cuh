// Operands in shared memory: copying them there, and reading and writing them without bank conflicts.
namespace fxf {

// Copies to shared memory without passing through registers. Wait for the copy before reading.
template <int N, int W = N, class T>
FXF_DEVICE void copy_async(Pack<T, N>* shared, const T* global) {
  constexpr int bytes = element::Accesses<T, N, W>::bytes;
  if constexpr (bytes >= 4) {
#pragma unroll
    for (int i = 0; i < N / W; ++i) hardware::start_copy<bytes>(shared->words + i * bytes / 4, global + i * W);
  } else {
    store_shared(shared, load<N, W>(global));
  }
}

namespace element {

template <int BYTES>
struct alignas(BYTES) Piece {
  u32 words[BYTES / 4];
};

// Where the byte at `offset` lies: the 16-byte piece p of the 128-byte line l is at p ^ l % 8. Lanes that read 32, 64
// or 128 bytes apart then meet different banks.
template <class T>
FXF_DEVICE T* swizzled(const void* array, u32 offset) {
  return reinterpret_cast<T*>(const_cast<char*>(static_cast<const char*>(array)) + (offset ^ (offset >> 3 & 0x70)));
}

template <class T, bool SWIZZLED>
FXF_DEVICE T* located(const void* array, u32 offset) {
  return SWIZZLED ? swizzled<T>(array, offset) : reinterpret_cast<T*>(swizzled<char>(array, 0) + offset);
}

}  // namespace element

// `load` and `store` for an array in shared memory, whose size is whole lines of 128 bytes if it is swizzled.
template <int N, int W = N, bool SWIZZLED = true, class T>
FXF_DEVICE Pack<T, N> read_shared(const T* array, u32 index, bool on = true) {
  constexpr int bytes = element::Accesses<T, N, W>::bytes;
  Pack<T, N> packed = {};
#pragma unroll
  for (int i = 0; i < N / W; ++i) {
    const u32 offset = index * sizeof(T) + i * bytes;
    if (!on) continue;
    if constexpr (bytes >= 4) {
      const auto piece = load_shared(element::located<element::Piece<bytes>, SWIZZLED>(array, offset));
#pragma unroll
      for (int word = 0; word < bytes / 4; ++word) packed.words[i * bytes / 4 + word] = piece.words[word];
    } else {
      using Bits = typename element::Unsigned<bytes>::type;
      const u32 piece = load_shared(element::located<Bits, SWIZZLED>(array, offset));
      packed.words[i * bytes / 4] |= piece << i * bytes % 4 * 8;
    }
  }
  return packed;
}

template <int W, bool SWIZZLED = true, class T, int N>
FXF_DEVICE void write_shared(T* array, u32 index, const Pack<T, N>& packed) {
  constexpr int bytes = element::Accesses<T, N, W>::bytes;
#pragma unroll
  for (int i = 0; i < N / W; ++i) {
    const u32 offset = index * sizeof(T) + i * bytes;
    if constexpr (bytes >= 4) {
      element::Piece<bytes> piece;
#pragma unroll
      for (int word = 0; word < bytes / 4; ++word) piece.words[word] = packed.words[i * bytes / 4 + word];
      store_shared(element::located<element::Piece<bytes>, SWIZZLED>(array, offset), piece);
    } else {
      using Bits = typename element::Unsigned<bytes>::type;
      const Bits piece = static_cast<Bits>(packed.words[i * bytes / 4] >> i * bytes % 4 * 8);
      store_shared(element::located<Bits, SWIZZLED>(array, offset), piece);
    }
  }
}

// The same for a patch, which is padded in place of a swizzle, so that a thread's addresses differ by constants.
template <int N, int W = N, class T>
FXF_DEVICE Pack<T, N> read_patch(const T* p, bool on = true) {
  return read_shared<N, W, false>(p, 0, on);
}

template <int W, class T, int N>
FXF_DEVICE void write_patch(T* p, const Pack<T, N>& packed) {
  write_shared<W, false>(p, 0, packed);
}

// Starts copying an aligned piece of 16 bytes into a patch. The tensor ends `rest` elements from the piece's start.
template <class T>
FXF_DEVICE void fill_piece(T* shared, const T* global) {
  hardware::start_copy<16>(shared, global);
}

template <class T, class Index>
FXF_DEVICE void fill_piece(T* shared, const T* global, Index rest) {
  if (rest >= static_cast<int>(16 / sizeof(T))) return fill_piece(shared, global);
#pragma unroll 1
  for (int i = 0; i < rest; ++i) write_patch<1>(shared + i, load<1>(global + i));
}

template <class T>
FXF_DEVICE void drain_piece(T* global, const T* shared) {
  store<16 / sizeof(T)>(global, read_patch<16 / sizeof(T)>(shared));
}

// Stores one of the elements that a stretch has before its first whole piece, for a `job` under N, or after its last.
// The stretch starts `shift` elements into a piece of N, and only its elements from `begin` up to `end` count.
template <class T>
FXF_DEVICE void drain_edge(T* global, const T* shared, int shift, int begin, int end, int job) {
  constexpr int N = 16 / sizeof(T);
  const int body = begin + (-(shift + begin) & (N - 1)), tail = end - ((shift + end) & (N - 1));
  const int i = job < N ? begin + job : tail + job - N;
  if (i < end && (job < N) == (i < body)) store<1>(global + i, read_patch<1>(shared + i));
}

// A thread's pack in a stash. The block's threads lie side by side in each piece, so no banks conflict.
template <int THREADS, class T, int N>
FXF_DEVICE void write_stash(u32* stash, const Pack<T, N>& packed) {
  constexpr int WORDS = alignof(Pack<T, N>) / 4;
  auto* own = reinterpret_cast<element::Piece<4 * WORDS>*>(stash) + thread_index();
#pragma unroll
  for (int i = 0; i < Pack<T, N>::word_count / WORDS; ++i) {
    element::Piece<4 * WORDS> piece;
#pragma unroll
    for (int word = 0; word < WORDS; ++word) piece.words[word] = packed.words[i * WORDS + word];
    store_shared(own + i * THREADS, piece);
  }
}

template <class T, int N, int THREADS>
FXF_DEVICE Pack<T, N> read_stash(const u32* stash) {
  constexpr int WORDS = alignof(Pack<T, N>) / 4;
  const auto* own = reinterpret_cast<const element::Piece<4 * WORDS>*>(stash) + thread_index();
  Pack<T, N> packed;
#pragma unroll
  for (int i = 0; i < Pack<T, N>::word_count / WORDS; ++i) {
    const auto piece = load_shared(own + i * THREADS);
#pragma unroll
    for (int word = 0; word < WORDS; ++word) packed.words[i * WORDS + word] = piece.words[word];
  }
  return packed;
}

// `copy_async` by a whole warp, into 32 neighbouring packs of whole 16-byte pieces. `sync_warp` must follow the wait.
//
// Memory serves eight lanes at a time, best if their pieces are one line. So the lanes copy for each other: with packs
// of 32 bytes, lanes 0 to 7 take the packs of lanes 0 to 3. With STRIDE 4, neighbours in memory are four lanes apart.
template <int STRIDE, class T, int N, class Index>
FXF_DEVICE void copy_async_together(Pack<T, N>* own, const T* array, Index index) {
  constexpr int PIECES = N * sizeof(T) / 16, RUN = 32 / STRIDE;
  const u32 lane = thread_index() % 32;
#pragma unroll
  for (int i = 0; i < PIECES; ++i) {
    const u32 rank = (i * 32 + lane) / PIECES, piece = (i * 32 + lane) % PIECES, owner = rank % RUN * STRIDE + rank / RUN;
    const T* source = array + shuffle(index, owner) + piece * (16 / sizeof(T));
    hardware::start_copy<16>(element::swizzled<void>(own - lane, (owner * PIECES + piece) * 16), source);
  }
}

template <class T, int N>
FXF_DEVICE Pack<T, N> load_copied_together(const Pack<T, N>* own) {
  const u32 lane = thread_index() % 32;
  return read_shared<N, 16 / sizeof(T)>(reinterpret_cast<const T*>(own - lane), lane * N);
}

// The same for a pack of under four bytes, which is less than can be copied. The whole word around it is.
template <class T, int N, class Index>
FXF_DEVICE void copy_async_word(Pack<T, N>* own, const T* array, Index index) {
  hardware::start_copy<4>(own, array + (index & -static_cast<Index>(4 / sizeof(T))));
}

template <class T, int N>
FXF_DEVICE Pack<T, N> load_copied_word(const Pack<T, N>* own, u32 index) {
  return {{load_shared(own).words[0] >> index * sizeof(T) % 4 * 8}};
}

}  // namespace fxf
