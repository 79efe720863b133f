// CUDA's math library on the host. <cmath> would take longer to parse than a batch of kernels.
#define FXF_C_1(name) extern "C" float name##f(float) noexcept; extern "C" double name(double) noexcept;
#define FXF_C_2(name) extern "C" float name##f(float, float) noexcept; extern "C" double name(double, double) noexcept;
#define FXF_OVERLOAD_1(name) inline float name(float x) { return name##f(x); }
#define FXF_OVERLOAD_2(name) inline float name(float x, float y) { return name##f(x, y); }
#define FXF_1(name) FXF_C_1(name) FXF_OVERLOAD_1(name)
#define FXF_2(name) FXF_C_2(name) FXF_OVERLOAD_2(name)

#pragma GCC visibility push(default)
FXF_1(acos) FXF_1(acosh) FXF_1(asin) FXF_1(asinh) FXF_1(atan) FXF_1(atanh)
FXF_1(cos) FXF_1(cosh) FXF_1(sin) FXF_1(sinh) FXF_1(tan) FXF_1(tanh)
FXF_1(exp) FXF_1(exp2) FXF_1(exp10) FXF_1(expm1) FXF_1(log) FXF_1(log2) FXF_1(log10) FXF_1(log1p) FXF_1(logb)
FXF_1(ceil) FXF_1(floor) FXF_1(trunc) FXF_1(round) FXF_1(rint) FXF_1(nearbyint) FXF_1(fabs)
FXF_1(sqrt) FXF_1(cbrt) FXF_1(erf) FXF_1(erfc) FXF_1(lgamma) FXF_1(tgamma) FXF_1(j0) FXF_1(j1) FXF_1(y0) FXF_1(y1)
FXF_2(atan2) FXF_2(copysign) FXF_2(fdim) FXF_2(fmax) FXF_2(fmin) FXF_2(fmod) FXF_2(hypot)
FXF_2(nextafter) FXF_2(pow) FXF_2(remainder)

extern "C" {
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
float ldexpf(float, int) noexcept;
double ldexp(double, int) noexcept;
float scalbnf(float, int) noexcept;
double scalbn(double, int) noexcept;
float frexpf(float, int*) noexcept;
double frexp(double, int*) noexcept;
float modff(float, float*) noexcept;
double modf(double, double*) noexcept;
void sincosf(float, float*, float*) noexcept;
void sincos(double, double*, double*) noexcept;
long long llrintf(float) noexcept;
long long llrint(double) noexcept;
void* memcpy(void*, const void*, decltype(sizeof(0))) noexcept;
}

// What the C library lacks is in special.h, in double precision.
#define FXF_SPECIAL(name)                                \
  extern "C" double fxf_##name(double);                  \
  inline double name(double x) { return fxf_##name(x); } \
  inline float name##f(float x) { return fxf_##name(x); } \
  FXF_OVERLOAD_1(name)

FXF_SPECIAL(rsqrt) FXF_SPECIAL(rcbrt) FXF_SPECIAL(sinpi) FXF_SPECIAL(cospi)
FXF_SPECIAL(erfinv) FXF_SPECIAL(erfcinv) FXF_SPECIAL(erfcx) FXF_SPECIAL(normcdf) FXF_SPECIAL(normcdfinv)
FXF_SPECIAL(cyl_bessel_i0) FXF_SPECIAL(cyl_bessel_i1)
#pragma GCC visibility pop

inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float ldexp(float x, int exponent) { return ldexpf(x, exponent); }
inline float frexp(float x, int* exponent) { return frexpf(x, exponent); }
inline float modf(float x, float* whole) { return modff(x, whole); }

template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }

#define FXF_INTEGER(T)                             \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a > b ? a : b; }
#define FXF_FLOATING(T)                          \
  inline T min(T a, T b) { return fmin(a, b); } \
  inline T max(T a, T b) { return fmax(a, b); } \
  inline T abs(T x) { return fabs(x); }

FXF_INTEGER(int) FXF_INTEGER(unsigned) FXF_INTEGER(long long) FXF_INTEGER(unsigned long long)
FXF_FLOATING(float) FXF_FLOATING(double)
inline int abs(int x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }

#undef FXF_C_1
#undef FXF_C_2
#undef FXF_OVERLOAD_1
#undef FXF_OVERLOAD_2
#undef FXF_1
#undef FXF_2
#undef FXF_SPECIAL
#undef FXF_INTEGER
#undef FXF_FLOATING
