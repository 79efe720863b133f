// The functions of CUDA's math library that the C library lacks.
#include <cmath>

extern "C" {

double fxf_rsqrt(double x) { return 1 / std::sqrt(x); }
double fxf_rcbrt(double x) { return 1 / std::cbrt(x); }
double fxf_normcdf(double x) { return std::erfc(-x * std::sqrt(0.5L)) / 2; }

double fxf_sinpi(double x) {
  const double whole = std::nearbyint(x);
  if (x - whole == 0) return std::copysign(0.0, x);
  return std::sin(M_PIl * (x - whole)) * (std::fmod(whole, 2) ? -1 : 1);
}

double fxf_cospi(double x) { return fxf_sinpi(0.5 - std::fabs(std::remainder(x, 2))); }

double fxf_erfcx(double x) {
  if (!(x > 25)) return std::exp(static_cast<long double>(x) * x) * std::erfc(static_cast<long double>(x));
  double sum = 0, term = 1;  // the asymptotic series
  for (int n = 1; n < 12; ++n) {
    sum += term;
    term *= (0.5 - n) / x / x;
  }
  return sum / x / std::sqrt(M_PI);
}

// Newton's method on log(erfc), which is concave, so that it converges from any start.
double fxf_erfcinv(double y) {
  if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
  if (y > 1) return -fxf_erfcinv(2 - y);
  long double x = std::sqrt(-std::log(y));
  for (int step = 0; step < 8; ++step) {
    const long double tail = std::erfc(x);
    x += std::log(tail / y) * tail * std::exp(x * x) / M_2_SQRTPIl;
  }
  return x;
}

double fxf_erfinv(double y) {
  if (!(std::fabs(y) < 0.5)) return std::copysign(fxf_erfcinv(1 - std::fabs(y)), y);
  double x = y;
  for (int step = 0; step < 6; ++step) x -= (std::erf(x) - y) * std::exp(x * x) / M_2_SQRTPI;
  return std::copysign(x, y);
}

double fxf_normcdfinv(double p) { return 0 - M_SQRT2 * fxf_erfcinv(2 * p); }
}

// The power series has only positive terms, so it is accurate until it overflows.
static double bessel_i(int order, double x) {
  long double sum = 0, term = order ? x / 2 : 1;
  for (int k = 1; sum + term != sum && std::isfinite(sum); ++k) {
    sum += term;
    term *= static_cast<long double>(x) * x / (4.0L * k * (k + order));
  }
  return sum;
}

extern "C" double fxf_cyl_bessel_i0(double x) { return bessel_i(0, x); }
extern "C" double fxf_cyl_bessel_i1(double x) { return bessel_i(1, x); }
