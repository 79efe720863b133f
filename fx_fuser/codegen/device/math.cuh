// The elementwise ops that CUDA's libm lacks, with eager's answers. ir/ops.py names them. Eager is
// built with contraction on, so an `fma` here is one that its compiler makes.
namespace fxf {

namespace element {

template <class T> constexpr bool is_floating = same<T, float> || same<T, double>;
template <class T> constexpr bool is_unsigned = same<T, bool> || same<T, u8>;

// Arithmetic in this type wraps, and is not promoted to a signed one.
template <class T> using wrapping_t = typename Unsigned<sizeof(T) == 8 ? 8 : 4>::type;

}  // namespace element

// ---- Limits and conversions

template <class T>
FXF_DEVICE T infinity() {
  return bit_cast<float>(0x7f800000u);
}

template <class T>
FXF_DEVICE T quiet_nan() {
  if constexpr (element::same<T, double>) return bit_cast<double>(0x7ff8000000000000ull);
  else return bit_cast<float>(0x7fc00000u);
}

template <class T>
FXF_DEVICE T highest() {
  if constexpr (element::is_floating<T>) return infinity<T>();
  else if constexpr (element::is_unsigned<T>) return static_cast<T>(0xff);
  else return static_cast<T>(~0ull >> (65 - 8 * sizeof(T)));
}

template <class T>
FXF_DEVICE T lowest() {
  if constexpr (element::is_floating<T>) return -infinity<T>();
  else if constexpr (element::is_unsigned<T>) return 0;
  else return -highest<T>() - 1;
}

// The GPU converts a byte at an eighth of its usual rate. Put in the last places of 2^23, the byte needs only a subtraction.
FXF_DEVICE float from_byte(u8 x) { return bit_cast<float>(0x4b000000u | x) - 0x1p23f; }
FXF_DEVICE float from_byte(i8 x) { return bit_cast<float>(0x4b000080u ^ static_cast<u8>(x)) - (0x1p23f + 128); }

// `Tensor.to`. A float reaches a narrow integer through a wide one, and then wraps.
template <class To, class From>
FXF_DEVICE To convert(From x) {
  if constexpr (element::same<To, bool>) return x != From(0);
  else if constexpr (element::is_floating<From> && element::same<To, u8>) return static_cast<u8>(static_cast<i64>(x));
  else if constexpr (element::is_floating<From> && sizeof(To) < 4) return static_cast<To>(static_cast<i32>(x));
  else if constexpr (element::same<To, float> && (element::same<From, i8> || element::same<From, u8>)) return from_byte(x);
  else return static_cast<To>(x);
}

// ---- Integers

template <class T> FXF_DEVICE T wrapping_add(T a, T b) { return static_cast<element::wrapping_t<T>>(a) + b; }
template <class T> FXF_DEVICE T wrapping_sub(T a, T b) { return static_cast<element::wrapping_t<T>>(a) - b; }
template <class T> FXF_DEVICE T wrapping_mul(T a, T b) { return static_cast<element::wrapping_t<T>>(a) * b; }
template <class T> FXF_DEVICE T wrapping_neg(T a) { return wrapping_sub(T(0), a); }

template <class T> FXF_DEVICE T bitwise_not(T a) { return ~a; }
FXF_DEVICE bool bitwise_not(bool a) { return !a; }

// A negative count is taken as a very large one.
template <class T>
FXF_DEVICE T shift_left(T a, T count) {
  using Word = element::wrapping_t<T>;
  return static_cast<Word>(count) < 8 * sizeof(T) ? static_cast<Word>(a) << count : 0;
}

template <class T>
FXF_DEVICE T shift_right(T a, T count) {
  using Word = element::wrapping_t<T>;
  constexpr Word last = 8 * sizeof(Word) - 1;
  return a >> (static_cast<Word>(count) < last ? static_cast<Word>(count) : last);
}

namespace element {

template <class T>
struct Division {
  T quotient, remainder;
};

// Truncating division that never traps. By zero, a GPU leaves all ones in both results, and it
// divides in 32 bits where it can. 64-bit division is a subroutine several times as long.
template <class T>
FXF_DEVICE Division<T> divide(T a, T b) {
  if (b == 0) {
    const T ones = sizeof(T) == 8 && static_cast<u64>(a) >> 32 == 0 ? 0xffffffffull : ~0ull;
    return {ones, ones};
  }
  if constexpr (sizeof(T) >= 4) {
    if (b == -1) return {wrapping_neg(a), 0};
  }
  if constexpr (sizeof(T) == 8) {
    const i32 short_a = a, short_b = b;
    if (short_a == a && short_b == b) return {short_a / short_b, short_a % short_b};
  }
  return {static_cast<T>(a / b), static_cast<T>(a % b)};
}

// Whether truncation rounded a quotient up, given its remainder.
template <class T>
FXF_DEVICE bool rounded_up(T remainder, T divisor) {
  if constexpr (is_unsigned<T>) return false;
  else return remainder != 0 && (remainder < 0) != (divisor < 0);
}

}  // namespace element

// ---- Integers and floats alike

template <class T>
FXF_DEVICE T trunc_divide(T a, T b) {
  if constexpr (element::is_floating<T>) return trunc(a / b);
  else return element::divide(a, b).quotient;
}

template <class T>
FXF_DEVICE T trunc_remainder(T a, T b) {
  if constexpr (element::is_floating<T>) return fmod(a, b);
  else return element::divide(a, b).remainder;
}

template <class T>
FXF_DEVICE T floor_remainder(T a, T b) {
  const T rest = trunc_remainder(a, b);
  return element::rounded_up(rest, b) ? rest + b : rest;
}

// For floats this is Python's `//`. It is not floor(a / b), whose division may round up to an integer.
template <class T>
FXF_DEVICE T floor_divide(T a, T b) {
  if constexpr (element::is_floating<T>) {
    if (b == 0) return a / b;
    const T rest = fmod(a, b);
    const T nearly = (a - rest) / b - T(element::rounded_up(rest, b));
    if (nearly == 0) return copysign(T(0), a / b);
    const T below = floor(nearly);
    return nearly - below > T(0.5) ? below + 1 : below;
  } else {
    if (b == 0) return 0;
    const element::Division<T> division = element::divide(a, b);
    return division.quotient - element::rounded_up(division.remainder, b);
  }
}

template <class T>
FXF_DEVICE bool sign_bit(T a) {
  if constexpr (element::is_floating<T>) return signbit(a);
  else if constexpr (element::is_unsigned<T>) return false;
  else return a < 0;
}

template <class T>
FXF_DEVICE T sign(T a) {
  if constexpr (element::is_unsigned<T>) return a != 0;
  else return a > 0 ? T(1) : a < 0 ? T(-1) : T(0);
}

template <class T>
FXF_DEVICE T absolute(T a) {
  if constexpr (element::is_floating<T>) return fabs(a);
  else return sign_bit(a) ? wrapping_neg(a) : a;
}

template <class T>
FXF_DEVICE T power(T base, T exponent) {
  if constexpr (element::is_floating<T>) {
    return pow(base, exponent);
  } else {
    if (sign_bit(exponent)) return absolute(base) != 1 ? 0 : exponent & 1 ? base : 1;
    T result = 1;
    for (; exponent != 0; exponent >>= 1) {
      if (exponent & 1) result = wrapping_mul(result, base);
      base = wrapping_mul(base, base);
    }
    return result;
  }
}

template <class T>
FXF_DEVICE T gcd(T a, T b) {
  a = absolute(a);
  b = absolute(b);
  while (a != 0) {
    const T rest = trunc_remainder(b, a);
    b = a;
    a = rest;
  }
  return b;
}

// A narrow type wraps only after the sign is dropped.
template <class T>
FXF_DEVICE T lcm(T a, T b) {
  using Wide = decltype(a * b);
  const T common = gcd(a, b);
  return common == 0 ? 0 : absolute(wrapping_mul<Wide>(trunc_divide<Wide>(a, common), b));
}

// A NaN loses in these two, and wins in the next two.
template <class T>
FXF_DEVICE T larger(T a, T b) {
  if constexpr (element::is_floating<T>) return fmax(a, b);
  else return a > b ? a : b;
}

template <class T>
FXF_DEVICE T smaller(T a, T b) {
  if constexpr (element::is_floating<T>) return fmin(a, b);
  else return a < b ? a : b;
}

template <class T>
FXF_DEVICE T maximum(T a, T b) {
  const T number = larger(a, b);
  if constexpr (element::is_floating<T>) return (a != a) | (b != b) ? quiet_nan<T>() : number;
  else return number;
}

template <class T>
FXF_DEVICE T minimum(T a, T b) {
  const T number = smaller(a, b);
  if constexpr (element::is_floating<T>) return (a != a) | (b != b) ? quiet_nan<T>() : number;
  else return number;
}

FXF_DEVICE float maximum(float a, float b) { return hardware::max_or_nan(a, b); }
FXF_DEVICE float minimum(float a, float b) { return hardware::min_or_nan(a, b); }

// ---- Arithmetic on floats that bf16 holds, with the bits of the float32 op rounded to bf16

namespace element {

// Such a float is a pair of bf16: itself and a zero. So one instruction both computes and rounds.
FXF_DEVICE float bf16_fma(float a, float b, float c) {
  return bit_cast<float>(hardware::fma_bf16x2(bit_cast<u32>(a), bit_cast<u32>(b), bit_cast<u32>(c)));
}

// ptxas takes the instruction apart unless the constant that makes it a sum or a product is in both halves.
FXF_DEVICE float in_both_halves(float x) { return bit_cast<float>(bit_cast<u32>(x) | bit_cast<u32>(x) >> 16); }

}  // namespace element

FXF_DEVICE float bf16_add(float a, float b) { return element::bf16_fma(a, element::in_both_halves(1), b); }
FXF_DEVICE float bf16_sub(float a, float b) { return element::bf16_fma(b, element::in_both_halves(-1), a); }
FXF_DEVICE float bf16_mul(float a, float b) { return element::bf16_fma(a, b, element::in_both_halves(-0.0f)); }

// A quotient of two 8-bit significands is at least 2^-17 of itself from a tie, so a rough one rounds the same way.
// The scale keeps the reciprocal a normal number.
FXF_DEVICE float bf16_div(float a, float b) {
  const float scale = fabsf(b) < 0x1p-64f ? 0x1p32f : fabsf(b) > 0x1p64f ? 0x1p-32f : 1.0f;
  return round_to<bf16>(a * approx_reciprocal(b * scale) * scale);
}

// ---- Floats

// Divides each by the same number, with the bits that `/` gives in a third of its instructions. Given the
// correctly rounded reciprocal, one correction rounds a quotient correctly, unless it is near an end of the range.
template <int N>
FXF_DEVICE void divide_all(float (&xs)[N], float by) {
  const float reciprocal = 1 / by;
  bool exact = (by > 0x1p-40f) & (by < 0x1p40f);
  float quotients[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float rough = xs[i] * reciprocal;
    quotients[i] = fma(-fma(by, rough, -xs[i]), reciprocal, rough);  // NaN if `rough` overflowed
    exact &= (fabsf(quotients[i]) >= 0x1p-60f) | (xs[i] == 0);
  }
  if (!exact) {
#pragma unroll
    for (int i = 0; i < N; ++i) quotients[i] = xs[i] / by;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) xs[i] = quotients[i];
}

namespace element {

[[maybe_unused]] constexpr double pi = 3.14159265358979323846;
constexpr double log2_e = 1.44269504088896340736;
[[maybe_unused]] constexpr double sqrt_half = 0.70710678118654752440;
constexpr double normal_peak = 0.39894228040143267794;  // 1 / sqrt(2 pi)

// The tanh form of GELU is x * (1 + tanh(gelu_scale * (x + gelu_cubic * x^3))) / 2.
constexpr double gelu_scale = 2 * normal_peak;
constexpr double gelu_cubic = 0.044715;

// Coefficients come lowest degree first.
template <class T>
FXF_DEVICE T polynomial(T, double constant) {
  return constant;
}

template <class T, class... Higher>
FXF_DEVICE T polynomial(T x, double constant, Higher... higher) {
  return fma(polynomial(x, higher...), x, T(constant));
}

}  // namespace element

// The two results of `frexp`.
template <class T>
FXF_DEVICE T mantissa(T x) {
  int power;
  return frexp(x, &power);
}

template <class T>
FXF_DEVICE int binary_exponent(T x) {
  int power;
  frexp(x, &power);
  return power;
}

// Starts from the nearer end, so that both ends are exact.
template <class T>
FXF_DEVICE T interpolate(T from, T to, T weight) {
  return fabs(weight) < T(0.5) ? fma(weight, to - from, from) : fma(weight - 1, to - from, to);
}

template <class T>
FXF_DEVICE T logaddexp(T a, T b) {
  return isinf(a) && a == b ? a : fmax(a, b) + log1p(exp(-fabs(a - b)));
}

template <class T>
FXF_DEVICE T logaddexp2(T a, T b) {
  return isinf(a) && a == b ? a : fma(log1p(exp2(-fabs(a - b))), T(element::log2_e), fmax(a, b));
}

template <class T> FXF_DEVICE T xlogy(T x, T y) { return x == 0 && y == y ? 0 : x * log(y); }
template <class T> FXF_DEVICE T xlog1py(T x, T y) { return x == 0 && y == y ? 0 : x * log1p(y); }

template <class T>
FXF_DEVICE T sinc(T x) {
  const T angle = T(element::pi) * x;
  return x == 0 ? 1 : sin(angle) / angle;
}

// ---- Activations

template <class T> FXF_DEVICE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <class T> FXF_DEVICE T silu(T x) { return x / (1 + exp(-x)); }
template <class T> FXF_DEVICE T log_sigmoid(T x) { return minimum(x, T(0)) - log1p(exp(-fabs(x))); }
template <class T> FXF_DEVICE T gelu(T x) { return x * T(0.5) * (1 + erf(x * T(element::sqrt_half))); }

// An IEEE division without its slow branch, which a zero dividend takes, such as a masked load's. The quarter keeps the
// rough reciprocal from being flushed. Corrections lose a zero's sign and make NaN of an infinity, so those go without.
FXF_DEVICE float silu(float x) {
  const float by = 1 + exp(-x), rough = 0.25f * approx_reciprocal(0.25f * by);
  const float reciprocal = fma(fma(-by, rough, 1.0f), rough, rough), first = x * reciprocal;
  const float quotient = fma(fma(-by, first, x), reciprocal, first);
  return fabs(quotient) > 0 ? quotient : x * rough;
}

namespace element {

template <class T>
FXF_DEVICE T gelu_switch(T x) {
  return tanh(T(gelu_scale) * fma(T(gelu_cubic), x * x * x, x));
}

}  // namespace element

template <class T> FXF_DEVICE T gelu_tanh(T x) { return T(0.5) * x * (1 + element::gelu_switch(x)); }

template <class T>
FXF_DEVICE T silu_backward(T grad, T x) {
  const T s = sigmoid(x);
  return grad * s * fma(x, 1 - s, T(1));
}

template <class T>
FXF_DEVICE T gelu_backward(T grad, T x) {
  const T density = exp(T(-0.5) * x * x) * T(element::normal_peak);
  return grad * fma(T(0.5), 1 + erf(x * T(element::sqrt_half)), x * density);
}

template <class T>
FXF_DEVICE T gelu_tanh_backward(T grad, T x) {
  const T t = element::gelu_switch(x);
  const T slope = T(element::gelu_scale) * fma(3 * T(element::gelu_cubic), x * x, T(1));
  return grad * fma(T(0.5), 1 + t, T(0.5) * x * fma(-t, t, T(1)) * slope);
}

// ---- Relaxed ops, of at most two special-function instructions each. docs/numerics.md has their bounds.

template <class T> FXF_DEVICE T fast_exp(T x) { return exp(x); }
template <class T> FXF_DEVICE T fast_expm1(T x) { return expm1(x); }
template <class T> FXF_DEVICE T fast_reciprocal(T x) { return 1 / x; }
template <class T> FXF_DEVICE T fast_sigmoid(T x) { return sigmoid(x); }
template <class T> FXF_DEVICE T fast_log_sigmoid(T x) { return log_sigmoid(x); }
template <class T> FXF_DEVICE T fast_silu(T x) { return silu(x); }
template <class T> FXF_DEVICE T fast_gelu(T x) { return gelu(x); }
template <class T> FXF_DEVICE T fast_gelu_tanh(T x) { return gelu_tanh(x); }
template <class T> FXF_DEVICE T fast_silu_backward(T grad, T x) { return silu_backward(grad, x); }
template <class T> FXF_DEVICE T fast_gelu_backward(T grad, T x) { return gelu_backward(grad, x); }
template <class T> FXF_DEVICE T fast_gelu_tanh_backward(T grad, T x) { return gelu_tanh_backward(grad, x); }

FXF_DEVICE float fast_exp(float x) { return approx_exp2(x * float(element::log2_e)); }
FXF_DEVICE float fast_reciprocal(float x) { return approx_reciprocal(x); }

// A reciprocal would flush a subnormal sigmoid to zero, where x times it is still a normal number.
FXF_DEVICE float fast_sigmoid(float x) {
  const float root = approx_rsqrt(1 + fast_exp(-x));
  return root * root;
}

FXF_DEVICE float fast_expm1(float x) {
  return fabs(x) < 0.0625f ? x * element::polynomial(x, 1, 1 / 2., 1 / 6.) : fast_exp(x) - 1;
}

// The polynomial is a minimax fit of log1p(t) / t on [0, 1]. The factor 2^16 delays underflow.
FXF_DEVICE float fast_log_sigmoid(float x) {
  const float t = approx_exp2(fma(fabs(x), float(-element::log2_e), 16.0f)) * 0x1p-16f;
  const float ratio = element::polynomial(
      t, 0.999999806, -0.499974063, 0.332754882, -0.244954970, 0.177453109, -0.107682441, 0.044089999, -0.008539275);
  return fma(-t, ratio, minimum(x, 0.0f));
}

FXF_DEVICE float fast_silu(float x) { return x * fast_sigmoid(x); }

FXF_DEVICE float fast_silu_backward(float grad, float x) {
  const float s = fast_sigmoid(x);
  return grad * s * fma(x, 1 - s, 1.0f);
}

// The polynomial is a minimax fit of log2 of the normal tail on [0, 5.6], beyond which eager's own
// formula has cancelled to zero. It keeps falling from there.
FXF_DEVICE float fast_gelu(float x) {
  const float tail = approx_exp2(
      element::polynomial(fabs(x), -1.0002104, -1.1479887, -0.46658284, -0.04647989, 0.0053214, -0.00026997834));
  return x * (x < 0 ? tail : 1 - tail);
}

// At -a the derivative is (root - a) * exp(-a^2 / 2) times a slow function, fitted as a cubic in
// 1 / (a + 3.125). At a it is one less that. The factor 2^16, which the fit undoes, delays underflow.
FXF_DEVICE float fast_gelu_backward(float grad, float x) {
  constexpr float root = 0.751791525f;
  const float a = fabs(x);
  const float bell = approx_exp2(fma(x * float(-element::log2_e / 2), x, 16.0f));
  const float t = approx_reciprocal(a + 3.125f);
  const float slow = element::polynomial(t, 6.06990398e-6, 5.17763375e-6, 4.68207281e-6, 5.92778996e-5);
  const float left = (root - a) * slow * bell;
  return grad * (x < 0 ? left : 1 - left);
}

namespace element {

// (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel where u is negative.
FXF_DEVICE float gelu_gate(float x) {
  constexpr double scale = -2 * gelu_scale * log2_e;
  return approx_reciprocal(1 + approx_exp2(x * polynomial(x * x, scale, scale * gelu_cubic)));
}

}  // namespace element

FXF_DEVICE float fast_gelu_tanh(float x) { return x * element::gelu_gate(x); }

FXF_DEVICE float fast_gelu_tanh_backward(float grad, float x) {
  constexpr double scale = 2 * element::gelu_scale;
  const float gate = element::gelu_gate(x);
  const float slope = element::polynomial(x * x, scale, 3 * scale * element::gelu_cubic);
  return grad * fma(x * fma(-gate, gate, gate), slope, gate);
}

}  // namespace fxf
