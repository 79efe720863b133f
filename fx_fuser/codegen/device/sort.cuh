// Sorting a row, or finding its first few elements in order, by a team of threads.
namespace fxf {

namespace sorting {

template <class T> constexpr bool is_float = element::same<T, float> || element::same<T, double>;

// An element as two unsigned numbers that compare as it must be ordered: by `key`, and on a tie by `tag`.
template <class Word>
struct alignas(2 * sizeof(Word)) Item {
  Word tag, key;

  static FXF_DEVICE Item last() { return {~Word(0), ~Word(0)}; }

  FXF_DEVICE bool operator<(Item other) const {
    if constexpr (sizeof(Word) == 4) return bit_cast<u64>(*this) < bit_cast<u64>(other);
    else return (key < other.key) | ((key == other.key) & (tag < other.tag));
  }
};

// Word by word, since nvcc may choose between two structs by their addresses, which puts them in local memory.
template <class Word>
FXF_DEVICE Item<Word> pick(bool first, Item<Word> a, Item<Word> b) {
  return {first ? a.tag : b.tag, first ? a.key : b.key};
}

// A float's key is its magnitude above or below the middle, so both zeros tie, and all NaNs tie above infinity.
// The tag is the position, followed by the sign bit that such a key loses.
template <class T, class Position, bool DESCENDING>
struct Coding {
  using Word = typename element::Unsigned<sizeof(T) == 8 || sizeof(Position) == 8 ? 8 : 4>::type;
  using Bits = element::bits_t<T>;
  static constexpr int SIGN = 8 * sizeof(T) - 1;
  static constexpr Word MIDDLE = Word(1) << SIGN, FLIP = DESCENDING ? ~Word(0) : 0;

  static FXF_DEVICE Item<Word> encode(T x, Position at) {
    if constexpr (is_float<T>) {
      const Word bits = bit_cast<Bits>(x), sign = bits >> SIGN, magnitude = bits & (MIDDLE - 1);
      const Word key = x != x ? MIDDLE + (MIDDLE - 1) : sign ? MIDDLE - magnitude : MIDDLE + magnitude;
      return {2 * Word(at) + sign, key ^ FLIP};
    } else {
      return {2 * Word(at), (Word(x) - Word(lowest<T>())) ^ FLIP};
    }
  }

  static FXF_DEVICE T value(Item<Word> item) {
    const Word key = item.key ^ FLIP;
    if constexpr (is_float<T>) return bit_cast<T>(Bits((key < MIDDLE ? MIDDLE - key : key - MIDDLE) | item.tag << SIGN));
    else return T(key + Word(lowest<T>()));
  }
};

// Batcher's odd-even merge sort, whose comparisons do not depend on the data, so the items stay in registers.
template <int RUN = 1, int GAP = 1, class Item, int N>
FXF_DEVICE void sort_registers(Item (&items)[N]) {
  if constexpr (RUN < N) {
#pragma unroll
    for (int i = GAP % RUN; i + GAP < N; ++i) {
      if ((i - GAP % RUN) / GAP % 2 || i / (2 * RUN) != (i + GAP) / (2 * RUN)) continue;
      const Item a = items[i], b = items[i + GAP];
      const bool swap = b < a;
      items[i] = pick(swap, b, a);
      items[i + GAP] = pick(swap, a, b);
    }
    sort_registers<GAP == 1 ? 2 * RUN : RUN, GAP == 1 ? 2 * RUN : GAP / 2>(items);
  }
}

}  // namespace sorting

// A merge sort that keeps the first COUNT elements. Each of MEMBERS threads sorts its own ELEMENTS, and then the runs
// are merged in pairs in shared memory. With 4 members of 4 elements and a COUNT of 6, four runs of 4 become two of 6,
// and then one. A row that takes several steps is STREAMED: the best so far join the elements of the next step.
template <class T, class Position, bool DESCENDING, int COUNT, int MEMBERS, int ELEMENTS, bool STREAMED>
struct Sorter {
  using Coding = sorting::Coding<T, Position, DESCENDING>;
  using Item = sorting::Item<typename Coding::Word>;
  static constexpr int CARRIED = STREAMED ? (COUNT + MEMBERS - 1) / MEMBERS : 0;
  static constexpr int HELD = ELEMENTS + CARRIED;
  static constexpr int FIRST_RUN = HELD < COUNT ? HELD : COUNT;

  Item items[HELD];
  Item* slots;
  u32 origin, member;

  // The block's teams share the slots, and each member of a team has its own number.
  FXF_DEVICE Sorter(char* shared, u32 team, u32 member)
      : slots(reinterpret_cast<Item*>(shared)), origin(team * MEMBERS * FIRST_RUN), member(member) {
#pragma unroll
    for (int i = ELEMENTS; i < HELD; ++i) items[i] = Item::last();
  }

  FXF_DEVICE void put(int place, T x, Position at, bool live = true) {
    items[place] = pick(live, Coding::encode(x, at), Item::last());
  }

  // Every thread of the block must call this, once it has put all its elements.
  FXF_DEVICE void sort() {
    sorting::sort_registers(items);
    if constexpr (STREAMED) sync_block();
#pragma unroll
    for (int i = 0; i < FIRST_RUN; ++i) store_shared(slot(member * FIRST_RUN + i), items[i]);
    sync_block();
    merge<MEMBERS, FIRST_RUN>();
#pragma unroll
    for (int i = 0; i < CARRIED; ++i) items[ELEMENTS + i] = read(0, i * MEMBERS + member, COUNT);
  }

  FXF_DEVICE T value(u32 rank) const { return Coding::value(load_shared(slot(rank))); }
  FXF_DEVICE i64 position(u32 rank) const { return load_shared(slot(rank)).tag / 2; }

  // One slot in 17 stays empty, so that threads which are a whole run apart use different banks.
  FXF_DEVICE Item* slot(u32 i) const { return slots + (origin + i) + (origin + i) / 16; }

  FXF_DEVICE Item read(u32 run, u32 i, u32 length) const {
    return i < length ? load_shared(slot(run + i)) : Item::last();
  }

  // Each thread makes SHARE neighbouring items of a merged run. It finds where they start by a binary search: if the
  // first 4 of the merge of [1, 5, 6] and [2, 3, 9] are another thread's, it starts at the 6 and the 9.
  template <int RUNS, int LENGTH>
  FXF_DEVICE void merge() {
    if constexpr (RUNS > 1) {
      constexpr int PAIRS = RUNS / 2, MERGED = 2 * LENGTH < COUNT ? 2 * LENGTH : COUNT;
      constexpr int SHARE = (MERGED * PAIRS + MEMBERS - 1) / MEMBERS, WORKERS = (MERGED + SHARE - 1) / SHARE;
      const u32 pair = member / WORKERS, first = member % WORKERS * SHARE;
      const u32 left = 2 * pair * LENGTH, right = left + LENGTH;
      const bool works = PAIRS * WORKERS == MEMBERS || pair < PAIRS;
      Item merged[SHARE];
      if (works) {
        u32 i = first > LENGTH ? first - LENGTH : 0, end = first < LENGTH ? first : LENGTH;
        while (i < end) {
          const u32 middle = (i + end) / 2;
          if (load_shared(slot(left + middle)) < load_shared(slot(right + first - 1 - middle))) i = middle + 1;
          else end = middle;
        }
        u32 j = first - i;
        Item a = read(left, i, LENGTH), b = read(right, j, LENGTH);
#pragma unroll
        for (int k = 0; k < SHARE; ++k) {
          const bool from_left = a < b;
          merged[k] = pick(from_left, a, b);
          if (k + 1 == SHARE) continue;
          i += from_left;
          j += !from_left;
          const Item next = read(from_left ? left : right, from_left ? i : j, LENGTH);
          a = pick(from_left, next, a);
          b = pick(from_left, b, next);
        }
      }
      sync_block();
#pragma unroll
      for (int k = 0; k < SHARE; ++k) {
        if (works && (MERGED % SHARE == 0 || first + k < MERGED)) store_shared(slot(pair * MERGED + first + k), merged[k]);
      }
      sync_block();
      merge<PAIRS, MERGED>();
    }
  }
};

}  // namespace fxf
