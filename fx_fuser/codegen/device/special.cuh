// The special functions that CUDA's libm lacks, or answers otherwise than eager at the edges.
namespace fxf {

template <class T>
FXF_DEVICE T log_ndtr(T x) {
  const T scaled = x * T(element::sqrt_half);
  return x < -1 ? fma(-scaled, scaled, log(erfcx(-scaled) / 2)) : log1p(-erfc(scaled) / 2);
}

// Eager divides one infinity by another here.
template <class T> FXF_DEVICE T bessel_i0(T x) { return isinf(x) ? quiet_nan<T>() : cyl_bessel_i0(x); }
template <class T> FXF_DEVICE T bessel_i1(T x) { return isinf(x) ? quiet_nan<T>() : cyl_bessel_i1(x); }

// That function times exp(-|x|). From 30 on, where the factors soon leave the range, it is the asymptotic series.
template <int order, class T>
FXF_DEVICE T scaled_bessel_i(T x) {
  const T size = fabs(x);
  if (size < 30) return (order ? cyl_bessel_i1(x) : cyl_bessel_i0(x)) * exp(-size);
  const T step = 1 / size;
  T sum = 1;
#pragma unroll
  for (int k = 2 * sizeof(T); k > 0; --k) {
    sum = fma(sum * step, T((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k), T(1));
  }
  const T result = sum * T(element::normal_peak) * rsqrt(size);
  return order ? copysign(result, x) : result;
}

// Reflects a negative x, steps it up to 10, and sums the asymptotic series in the Bernoulli numbers.
template <class T>
FXF_DEVICE T digamma(T x) {
  if (x == 0) return copysign(infinity<T>(), -x);
  T correction = 0;
  if (x < 0) {
    if (x == trunc(x)) return quiet_nan<T>();
    correction = -element::pi / tan(element::pi * (x - trunc(x)));
    x = 1 - x;
  }
  for (; x < 10; x += 1) correction -= 1 / x;
  const T z = 1 / (x * x);
  const T series = element::polynomial(z, 1 / 12., -1 / 120., 1 / 252., -1 / 240., 1 / 132., -691 / 32760., 1 / 12.);
  return log(x) - T(0.5) / x - z * series + correction;
}

// Reflects an x below one half, steps it up by six, and sums the asymptotic series as far as eager does.
template <class T>
FXF_DEVICE T trigamma(T x) {
  const T sine = sin(T(element::pi) * x);
  const bool reflects = x < T(0.5);
  T sum = reflects ? -T(element::pi * element::pi) / (sine * sine) : 0;
  if (reflects) x = 1 - x;
  for (int step = 0; step < 6; ++step, x += 1) sum += 1 / (x * x);
  sum += (element::polynomial(1 / (x * x), 1, 1 / 6., -1 / 30., 1 / 42.) + 1 / (2 * x)) / x;
  return reflects ? -sum : sum;
}

// Hurwitz's sum of (q + k)^-s over all k: ten terms or more as they are, and the rest by Euler and Maclaurin.
template <class T>
FXF_DEVICE T zeta(T s, T q) {
  if (s == 1) return infinity<T>();
  if (s < 1) return quiet_nan<T>();
  if (q <= 0 && q == floor(q)) return infinity<T>();
  if (q <= 0 && s != floor(s)) return quiet_nan<T>();
  constexpr T negligible = 0x1p-53;
  T term = pow(q, -s), sum = term;
  for (int k = 1; k < 10 || q <= 9; ++k) {
    q += 1;
    term = pow(q, -s);
    sum += term;
    if (fabs(term) < negligible * fabs(sum)) return sum;
  }
  sum += term * q / (s - 1) - term / 2;
  // The Bernoulli number B(2k) over (2k)!, from k = 1.
  constexpr double weights[] = {8.3333333333333333e-2,  -1.3888888888888889e-3, 3.3068783068783069e-5,
                                -8.2671957671957672e-7, 2.0876756987868099e-8,  -5.2841901386874932e-10,
                                1.3382536530684679e-11, -3.3896802963225829e-13, 8.5860620562778446e-15,
                                -2.1748686985580619e-16, 5.5090028283602295e-18, -1.3954464685812523e-19};
  T derivative = term * s / q;
#pragma unroll
  for (int k = 0; k < 12; ++k) {
    sum += derivative * T(weights[k]);
    derivative = derivative * ((s + (2 * k + 1)) / q) * ((s + (2 * k + 2)) / q);
  }
  return sum;
}

}  // namespace fxf
