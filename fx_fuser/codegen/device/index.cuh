// Index arithmetic that C++ lacks, or is slow at.
namespace fxf {

template <class T>
FXF_DEVICE T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FXF_DEVICE T greatest(T a, T b) {
  return a > b ? a : b;
}

// Division that rounds down, for a dividend that may be negative: -1 / 4 is -1, where C++ gives 0.
template <class T>
FXF_DEVICE T divide_down(T x, T divisor) {
  return x / divisor - (x % divisor < 0);
}

template <class T>
FXF_DEVICE T modulo(T x, T divisor) {
  return x - divide_down(x, divisor) * divisor;
}

// A divisor known only at launch. The host finds the multiplier, so that dividing takes three instructions.
// For 3 it is 0x55555556 with a shift of 2, and 10 / 3 is (mul_high(10, multiplier) + 10) >> 2 = 13 >> 2 = 3.
struct Divisor {
  int value;
  u32 multiplier;
  int shift;
};

FXF_DEVICE int operator/(int x, Divisor by) { return (mul_high(x, by.multiplier) + x) >> by.shift; }
FXF_DEVICE int operator%(int x, Divisor by) { return x - x / by * by.value; }

// An index that was read from data, asserted to lie in [0, extent). One that is not in use may hold anything, and
// gives 0 if it is outside.
FXF_DEVICE i64 checked_index(i64 index, i64 extent, bool in_use = true) {
  const bool inside = static_cast<u64>(index) < static_cast<u64>(extent);
  device_assert(inside || !in_use, "index out of range");
  return inside ? index : 0;
}

// The arguments of N parts that share one body. Part i takes the blocks from bounds[i] up to bounds[i + 1].
// With bounds {0, 4, 6}, block 5 is block 1 of part 1.
template <class Arguments, int N>
struct Parts {
  Arguments arguments[N];
  int bounds[N + 1];

  FXF_DEVICE bool holds(int block) const { return block < bounds[N]; }

  FXF_DEVICE int find(int block) const {
    int first = 0;
#pragma unroll
    for (int count = N; count > 1; count -= count / 2) {
      if (block >= bounds[first + count / 2]) first += count / 2;
    }
    return first;
  }
};

// The block whose work this one does, if the parts take turns: in each of ROUNDS rounds, each does its next share. A
// part has as many slots in a round as its largest share. A block in a spare slot gets one that no table holds.
template <int ROUNDS, class... Tables>
FXF_DEVICE int interleaved(int launched, const Tables&... tables) {
  const auto each_part = [&](auto visit) {
    const auto of_table = [&](const auto& table) {
#pragma unroll
      for (int i = 0; i + 1 < int(sizeof table.bounds / sizeof(int)); ++i) {
        const u32 count = table.bounds[i + 1] - table.bounds[i];
        visit(table.bounds[i], count, (count + ROUNDS - 1) / ROUNDS);
      }
    };
    (of_table(tables), ...);
  };
  u32 slots = 0;
  each_part([&](int, u32, u32 own) { slots += own; });
  const u64 round = launched / slots;
  u32 slot = launched % slots;
  int block = 0x7fffffff;
  each_part([&](int start, u32 count, u32 own) {
    const u32 first = round * count / ROUNDS, end = (round + 1) * count / ROUNDS;
    if (slot < end - first) block = start + first + slot;
    slot -= own;  // past the part that has it, this wraps around
  });
  return block;
}

}  // namespace fxf
