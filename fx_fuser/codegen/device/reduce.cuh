// Reducers, and the teams of threads that combine their states.
//
// A reducer starts as the state of no elements. `add` takes in an element, and `merge` another state.
namespace fxf {

template <class T>
struct Sum {
  T value = 0;
  FXF_DEVICE void add(T x) { value += x; }
  FXF_DEVICE void merge(Sum other) { add(other.value); }
};

template <class T>
struct Product {
  T value = 1;
  FXF_DEVICE void add(T x) { value = value * x; }
  FXF_DEVICE void merge(Product other) { add(other.value); }
};

template <class T>
struct Max {
  T value = lowest<T>();
  FXF_DEVICE void add(T x) { value = maximum(value, x); }
  FXF_DEVICE void merge(Max other) { add(other.value); }
};

template <class T>
struct Min {
  T value = highest<T>();
  FXF_DEVICE void add(T x) { value = minimum(value, x); }
  FXF_DEVICE void merge(Min other) { add(other.value); }
};

// The largest or the smallest element, with its position. NaN beats every number, and the first position wins a tie,
// so the order of the elements does not matter.
template <class T, class Position, bool LARGEST>
struct Best {
  T value = LARGEST ? lowest<T>() : highest<T>();
  Position position = highest<Position>();

  FXF_DEVICE void add(T x, Position at) {
    const bool earlier = at < position;
    const bool no_worse = !(LARGEST ? x < value : x > value);  // true also if either is NaN
    const bool wins = value != value ? (x != x) & earlier : no_worse & ((x != value) | earlier);
    value = wins ? x : value;
    position = wins ? at : position;
  }

  // Finding the best value first, and then its place, takes half the instructions.
  template <int N>
  FXF_DEVICE void add(const T (&xs)[N], const Position (&at)[N]) {
    const Position none = highest<Position>();
    T best = xs[0];
    Position first = none;
#pragma unroll
    for (int i = 1; i < N; ++i) best = LARGEST ? maximum(best, xs[i]) : minimum(best, xs[i]);
#pragma unroll
    for (int i = 0; i < N; ++i) first = smaller(first, (xs[i] == best) | (xs[i] != xs[i]) ? at[i] : none);
    add(best, first);
  }

  FXF_DEVICE void merge(Best other) { add(other.value, other.position); }
};

template <class T, class Position = i64> using ArgMax = Best<T, Position, true>;
template <class T, class Position = i64> using ArgMin = Best<T, Position, false>;

// The mean, and the sum of squared distances from it, without the cancellation of E[x^2] - E[x]^2.
template <class T>
struct Welford {
  T count = 0, mean = 0, m2 = 0;

  FXF_DEVICE void add(T x) {
    const T before = x - mean;
    count += 1;
    mean = fma(before, fast_reciprocal(count), mean);
    m2 = fma(before, x - mean, m2);
  }

  // An element for each of N states that have taken in equally many, and so share the reciprocal.
  template <int N>
  static FXF_DEVICE void add_across(Welford* states, const T (&xs)[N]) {
    const T count = states[0].count + 1, share = fast_reciprocal(count);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const T before = xs[i] - states[i].mean, mean = fma(before, share, states[i].mean);
      states[i] = {count, mean, fma(before, xs[i] - mean, states[i].m2)};
    }
  }

  template <int N>
  FXF_DEVICE void add(const T (&xs)[N]) {
    Welford batch{T(N)};
#pragma unroll
    for (int i = 0; i < N; ++i) batch.mean = fma(xs[i], T(1) / N, batch.mean);
#pragma unroll
    for (int i = 0; i < N; ++i) batch.m2 = fma(xs[i] - batch.mean, xs[i] - batch.mean, batch.m2);
    merge(batch);
  }

  FXF_DEVICE void merge(Welford other) {
    const T gap = other.mean - mean, total = count + other.count;
    const T share = count == 0 ? 1 : other.count * fast_reciprocal(total);
    mean = fma(gap, share, mean);
    m2 = fma(gap * share, gap * count, m2 + other.m2);
    count = total;
  }
};

// The maximum so far, and the sum of exp(x - max).
template <class T>
struct OnlineSoftmax {
  T max = lowest<T>(), sum = 0;

  // Rescales the sum for a new maximum, and returns what to subtract from an element: never minus infinity.
  FXF_DEVICE T raise(T peak) {
    const T shift = peak == lowest<T>() ? 0 : peak;
    sum *= fast_exp(max - shift);
    max = peak;
    return shift;
  }

  template <int N>
  FXF_DEVICE void add(const T (&xs)[N]) {
    T peak = max;
#pragma unroll
    for (int i = 0; i < N; ++i) peak = maximum(peak, xs[i]);
    const T shift = raise(peak);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += fast_exp(xs[i] - shift);
  }

  // Of the two factors that a merge would need, one is 1. Between equal infinities the gap is NaN, and counts as endless.
  FXF_DEVICE void add(T x) {
    const T factor = fast_exp(larger(-fabs(x - max), lowest<T>()));
    sum = x > max ? fma(sum, factor, T(1)) : sum + factor;
    max = maximum(max, x);
  }

  FXF_DEVICE void merge(OnlineSoftmax other) {
    const T shift = raise(maximum(max, other.max));
    sum = fma(other.sum, fast_exp(other.max - shift), sum);
  }
};

namespace element {

// The largest power of two that exceeds neither, or 1.
FXF_DEVICE constexpr int power_of_two_within(int a, int b) {
  return a < 2 || b < 2 ? 1 : 2 * power_of_two_within(a / 2, b / 2);
}

}  // namespace element

// SIZE threads, STRIDE apart in a block of THREADS, and those in the same places of the other BLOCKS of a cluster.
// Each of its WARPS warps holds LANES members. Those combine by shuffles, and the warps meet in shared memory.
// In Team<8, 32, 256>, thread 5 works with threads 37, 69... and 229, so LANES is 1 and WARPS is 8.
template <int SIZE, int STRIDE, int THREADS, int BLOCKS = 1>
struct Team {
  static constexpr int ROOM = 32 % STRIDE == 0 ? 32 / STRIDE : 1;
  static constexpr int LANES = (SIZE & -SIZE) < ROOM ? (SIZE & -SIZE) : ROOM;
  static constexpr int WARPS = SIZE / LANES, TEAMS = THREADS / SIZE;

  static FXF_DEVICE u32 thread() { return thread_index(); }
  static FXF_DEVICE u32 member() { return thread() / STRIDE % SIZE; }

  static FXF_DEVICE u32 slot(u32 warp) {
    const u32 team = STRIDE * SIZE == THREADS ? 0 : thread() / (STRIDE * SIZE);
    return (team * WARPS + warp) * STRIDE + thread() % STRIDE;
  }

  // Leaves each member with the state of its warp's members.
  template <class State>
  static FXF_DEVICE void combine(State& state) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) state.merge(shuffle_xor(state, distance * STRIDE));
  }

  template <class State>
  static FXF_DEVICE void publish(State state, State* slots) {
    combine(state);
    if (member() % LANES == 0) store_shared(slots + slot(member() / LANES), state);
  }

  template <class State>
  static FXF_DEVICE void take(State& state, State other, bool is_first) {
    if (is_first) state = other;
    else state.merge(other);
  }

  // The whole team's state, once a barrier has followed `publish`. Only the first warp's members get it unless `for_all`.
  template <class State>
  static FXF_DEVICE State collect(const State* slots, bool for_all) {
    constexpr bool SHARE_WORK = LANES > 1 && WARPS > 8;
    constexpr int STEP = SHARE_WORK ? LANES : 1;
    State state;
    if (for_all || member() < LANES) {
#pragma unroll
      for (int first = 0; first < WARPS; first += STEP) {
        const u32 i = first + member() % STEP;
        if (first + STEP <= WARPS || i < WARPS) take(state, load_shared(slots + slot(i)), first == 0);
      }
    }
    if constexpr (SHARE_WORK) combine(state);
    return state;
  }

  // In place of `collect`, for a cluster or for members that each hold HELD states: the block's threads share the slots
  // out, so that each is read once. A few neighbouring lanes make one total, which `total` reads after a barrier.
  template <int HELD, class State>
  static FXF_DEVICE void add_up(const State* slots, State* totals) {
    constexpr int TOTALS = HELD * TEAMS, COUNT = WARPS * BLOCKS;
    constexpr int HELPERS = element::power_of_two_within(THREADS / TOTALS, COUNT < 32 ? COUNT : 32), ACROSS = 32 / HELPERS;
    const u32 helper = thread() % 32 / ACROSS;
#pragma unroll
    for (int first = 0; first < TOTALS; first += THREADS / HELPERS) {
      const u32 of_warp = first + thread() / 32 * ACROSS, wanted = of_warp + thread() % ACROSS;
      if (of_warp >= TOTALS) break;
      const u32 own = wanted < TOTALS ? wanted : TOTALS - 1;
      const State* sources = slots + own / STRIDE * WARPS * STRIDE + own % STRIDE;
      State state;
#pragma unroll
      for (int turn = 0; turn < COUNT; turn += HELPERS) {
        const u32 i = turn + helper;
        if (turn + HELPERS > COUNT && i >= COUNT) continue;
        if constexpr (BLOCKS > 1) take(state, load_from_peer(sources + i % WARPS * STRIDE, i / WARPS), turn == 0);
        else take(state, load_shared(sources + i * STRIDE), turn == 0);
      }
#pragma unroll
      for (int distance = 16; distance >= ACROSS; distance /= 2) state.merge(shuffle_xor(state, distance));
      if (helper == 0 && wanted < TOTALS) store_shared(totals + own, state);
    }
  }

  template <class State>
  static FXF_DEVICE State total(const State* totals, int held) {
    return load_shared(totals + held * TEAMS + thread() / (STRIDE * SIZE) * STRIDE + thread() % STRIDE);
  }

  // Replaces each element by the result of `carry`, all earlier members' elements, and this member's up to it.
  // `carry` takes in the whole team's.
  template <class State, class T, int N>
  static FXF_DEVICE void scan(State& carry, T (&xs)[N], State* slots) {
    State own, before = carry;
#pragma unroll
    for (int i = 0; i < N; ++i) own.add(xs[i]);
#pragma unroll
    for (u32 distance = 1; distance < LANES; distance *= 2) {
      const State earlier = shuffle_up(own, distance * STRIDE);
      if (member() % LANES >= distance) own.merge(earlier);
    }
    if constexpr (WARPS > 1) {
      if (member() % LANES == LANES - 1) store_shared(slots + slot(member() / LANES), own);
      sync_block();
      for (u32 warp = 0; warp < WARPS; ++warp) {
        if (warp == member() / LANES) before = carry;
        carry.merge(load_shared(slots + slot(warp)));
      }
      sync_block();
    } else if constexpr (LANES > 1) {
      carry.merge(shuffle(own, thread() % 32 + (LANES - 1 - member()) * STRIDE));
    } else {
      carry.merge(own);
    }
    if constexpr (N == 1) {
      before.merge(own);
      xs[0] = before.value;
    } else {
      if constexpr (LANES > 1) {
        const State earlier = shuffle_up(own, STRIDE);
        if (member() % LANES > 0) before.merge(earlier);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        before.add(xs[i]);
        xs[i] = before.value;
      }
    }
  }
};

}  // namespace fxf
