// Vectors as wide as the instruction set being compiled for, and moving them to and from memory.
// Everything here has internal linkage, or the linker could hand one set's code to another.
#pragma once

#include <string.h>

#include "runtime/run.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX2__) && !(defined(__FMA__) && defined(__F16C__))
#error "The AVX2 kernels also need FMA and F16C."
#endif

#if defined(LOGITKIT_SMALL_CODE)
#define INLINE inline
#define LAMBDA
#else
#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#endif
#define OUTLINE __attribute__((noinline))
#define RARELY(condition) __builtin_expect(bool(condition), false)

namespace {

#if defined(__AVX512F__)
constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
constexpr int vector_bytes = 32;
#else
constexpr int vector_bytes = 16;
#endif

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool has_fma = true;
#else
constexpr bool has_fma = false;
#endif

template <class E, int N>
struct VectorOf {
  typedef E type __attribute__((vector_size(sizeof(E) * N)));
};
template <class T> constexpr int lanes = vector_bytes / sizeof(T);
// Elements of type E, as many as a full vector has of type T.
template <class E, class T> using Lanes = typename VectorOf<E, lanes<T>>::type;
template <class T> using Vec = Lanes<T, T>;
template <class T> using Mask = decltype(Vec<T>{} < Vec<T>{});
template <class T> using MaskLane = decltype(+Mask<T>{}[0]);
using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<uint32_t>;

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr Type type_of = same<T, float> ? Type::f32 : Type::f64;
template <class T> constexpr T infinity = T(__builtin_inf());
template <class T> constexpr T largest = same<T, float> ? T(__FLT_MAX__) : T(__DBL_MAX__);
template <class T> constexpr T not_a_number = T(__builtin_nan(""));

template <class T> constexpr unsigned all_lanes = (1u << lanes<T>)-1;

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }
template <class T> INLINE Vec<T> splat(T value) { return value - Vec<T>{}; }

// Compiles `body` twice, so that the usual copy loses its tests for the rare case.
template <class Body>
INLINE auto unswitch(bool rare, Body body) {
  if (RARELY(rare)) return body();
  return body();
}

template <class T>
INLINE Vec<T> lane_numbers() {
  static constexpr T numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Vec<T> result;
  memcpy(&result, numbers, sizeof result);
  return result;
}

#if defined(__AVX512F__)
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
INLINE unsigned bits_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE unsigned bits_at_least(Doubles a, Doubles b) { return _mm512_cmp_pd_mask(a, b, _CMP_GE_OQ); }
#elif defined(__AVX2__)
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
INLINE unsigned bits_at_least(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a >= b)); }
INLINE unsigned bits_at_least(Doubles a, Doubles b) { return _mm256_movemask_pd(Doubles(a >= b)); }
#else
#if defined(__aarch64__)
INLINE Floats fma(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
INLINE Doubles fma(Doubles a, Doubles b, Doubles c) {
  return Doubles(vfmaq_f64(float64x2_t(c), float64x2_t(a), float64x2_t(b)));
}
#else
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }
#endif
template <class V>
INLINE unsigned bits_at_least(V a, V b) {
  auto mask = a >= b;
  unsigned bits = 0;
  for (unsigned lane = 0; lane < sizeof a / sizeof a[0]; lane++)
    bits |= unsigned(mask[lane] & 1) << lane;
  return bits;
}
#endif

template <class T>
INLINE bool any(Mask<T> flags) {
  return bits_at_least(flags ? splat(T(1)) : 0, splat(T(1)));
}

// For each set of lanes, their 32-bit words in order.
template <class T>
struct Packings {
  uint8_t words[256][8] = {};
  constexpr Packings() {
    for (int bits = 0; bits < 256; bits++) {
      for (int word = 0, count = 0; word < 8; word++) {
        if (bits >> (word * 4 / sizeof(T)) & 1) words[bits][count++] = word;
      }
    }
  }
};

// Writes the lanes named by `bits` side by side, and may write a whole vector.
template <class T>
INLINE T* pack(T* to, Vec<T> values, unsigned bits) {
#if defined(__AVX512F__)
  if constexpr (same<T, float>) _mm512_storeu_ps(to, _mm512_maskz_compress_ps(bits, values));
  else _mm512_storeu_pd(to, _mm512_maskz_compress_pd(bits, values));
  return to + __builtin_popcount(bits);
#elif defined(__AVX2__)
  static constexpr Packings<T> packings;
  __m256i order = _mm256_cvtepu8_epi32(_mm_loadu_si64(packings.words[bits]));
  _mm256_storeu_ps(reinterpret_cast<float*>(to), _mm256_permutevar8x32_ps(__m256(values), order));
  return to + __builtin_popcount(bits);
#else
  if (!bits) return to;
#pragma GCC unroll 8
  for (int lane = 0; lane < lanes<T>; lane++) {
    *to = values[lane];
    to += bits >> lane & 1;
  }
  return to;
#endif
}

// Combines lane i with lane i + half, for ever smaller halves. Every lane gets the result.
template <class V, class Combine>
INLINE V fold(V values, Combine combine) {
  constexpr int count = sizeof values / sizeof values[0];
#pragma GCC unroll 4
  for (int half = count / 2; half; half /= 2) {
    V other;
#if defined(__clang__)
    for (int lane = 0; lane < count; lane++) other[lane] = values[lane ^ half];
#else
    using Index = decltype(+(values < values)[0]);
    other = __builtin_shuffle(values, lane_numbers<Index>() ^ half);
#endif
    values = combine(values, other);
  }
  return values;
}

template <class V> INLINE V max_of_lanes(V values) { return fold(values, greater<V>); }
template <class V>
INLINE V sum_of_lanes(V values) {
  return fold(values, [](V a, V b) LAMBDA { return a + b; });
}

// Transposes a square of vectors, by swapping ever smaller blocks across the diagonal.
template <class T, int Half = lanes<T> / 2>
INLINE void transpose(Vec<T> (&square)[lanes<T>]) {
#pragma GCC unroll 16
  for (int row = 0; row < lanes<T>; row++) {
    if (row & Half) continue;
    Vec<T> a = square[row], b = square[row + Half], first, second;
#if defined(__clang__)
#pragma unroll
    for (int lane = 0; lane < lanes<T>; lane++) {
      first[lane] = lane & Half ? b[lane ^ Half] : a[lane];
      second[lane] = lane & Half ? b[lane] : a[lane ^ Half];
    }
#else
    Mask<T> lane = lane_numbers<MaskLane<T>>();
    Mask<T> order = (lane & ~Half) + (lane & Half) * (lanes<T> / Half);
    first = __builtin_shuffle(a, b, order), second = __builtin_shuffle(a, b, order + Half);
#endif
    square[row] = first, square[row + Half] = second;
  }
  if constexpr (Half > 1) transpose<T, Half / 2>(square);
}

// Reads the first `bytes` of a V, and nothing past them. The rest is 0.
template <class V>
INLINE V read_bytes(const char* from, int bytes) {
  V result = {};
  if (bytes == sizeof result) {
    memcpy(&result, from, sizeof result);
  } else {
#if defined(__AVX512F__)
    __m512i wide = _mm512_maskz_loadu_epi8((uint64_t(1) << bytes) - 1, from);
    memcpy(&result, &wide, sizeof result);
#else
#if defined(__AVX2__)
    if constexpr (sizeof result == vector_bytes) {
      __m256i wanted = __m256i(lane_numbers<int32_t>() < bytes / 4);
      return V(_mm256_maskload_ps(reinterpret_cast<const float*>(from), wanted));
    }
#endif
    V part = {};
    memcpy(&part, from, bytes);
    result = part;
#endif
  }
  return result;
}

template <class V>
INLINE void write_bytes(char* to, V values, int bytes) {
  if (bytes == sizeof values) {
    memcpy(to, &values, sizeof values);
  } else {
#if defined(__AVX512F__)
    __m512i wide = {};
    memcpy(&wide, &values, sizeof values);
    _mm512_mask_storeu_epi8(to, (uint64_t(1) << bytes) - 1, wide);
#else
    V part = values;
    memcpy(to, &part, bytes);
#endif
  }
}

using Shorts = Lanes<uint16_t, float>;

INLINE Words widen(Shorts values) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(values)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(values)));
#else
  return __builtin_convertvector(values, Words);
#endif
}

INLINE Floats from_float16(Shorts values) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(values));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(values));
#else
  Words bits = widen(values), size = bits & 0x7fff;
  Words normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : Words{} + (112u << 23));
  Words small = Words(__builtin_convertvector(Mask<float>(size), Floats) * 0x1p-24f);
  return Floats((size < 0x400 ? small : normal) | (bits & 0x8000) << 16);
#endif
}

INLINE Shorts to_float16(Floats values) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  Words size = Words(values) & 0x7fffffff;
  Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  Words small = Words(Floats(size) + 0.5f) - 0x3f000000;  // Adding 0.5 rounds to units of 2^-24.
  Words large = size > 0x7f800000 ? 0x7e00 : Words{} + 0x7c00;
  Words bits = size < 113u << 23 ? small : size < 143u << 23 ? normal : large;
  return __builtin_convertvector(bits | (Words(values) >> 16 & 0x8000), Shorts);
#endif
}

INLINE Shorts to_bfloat16(Floats values) {
  Words bits = Words(values);
  // Rounding could carry a NaN into another number. Cut short, a quiet one stays NaN.
  bits += (0x7fff + (bits >> 16 & 1)) & Words(values == values);
  return __builtin_convertvector(bits >> 16, Shorts);
}

// Reads `count` adjacent values stored as S.
template <class T, class S>
INLINE Vec<T> load(const char* from, int count) {
  if constexpr (same<S, Float16>) return from_float16(read_bytes<Shorts>(from, 2 * count));
  else if constexpr (same<S, BFloat16>)
    return Floats(widen(read_bytes<Shorts>(from, 2 * count)) << 16);
  else return read_bytes<Vec<T>>(from, sizeof(T) * count);
}

template <class T, class S>
INLINE void store(char* to, Vec<T> values, int count) {
  if constexpr (same<S, Float16>) write_bytes(to, to_float16(values), 2 * count);
  else if constexpr (same<S, BFloat16>) write_bytes(to, to_bfloat16(values), 2 * count);
  else write_bytes(to, values, sizeof(T) * count);
}

// Two whole vectors. Rounding to bfloat16 is cheaper with all of them in one register.
template <class T, class S>
INLINE void store_pair(char* to, Vec<T> first, Vec<T> second) {
#if defined(__AVX512F__)
  if constexpr (same<S, BFloat16>) {
    __m512i even = __m512i(lane_numbers<uint32_t>() * 0x40004 + 0x20000);
    __m512i low = _mm512_permutex2var_epi16(__m512i(first), even, __m512i(second));
    __m512i high =
        _mm512_permutex2var_epi16(__m512i(first), even | _mm512_set1_epi16(1), __m512i(second));
    // An odd number rounds up on a tie. Saturation keeps a NaN one.
    __mmask32 up =
        _mm512_cmpgt_epu16_mask(low | (high & _mm512_set1_epi16(1)), _mm512_set1_epi16(INT16_MIN));
    __m512i rounded = _mm512_mask_adds_epu16(high, up, high, _mm512_set1_epi16(1));
    return write_bytes(to, _mm512_max_epi16(rounded, high), vector_bytes);
  }
#elif defined(__AVX2__)
  if constexpr (same<S, BFloat16>) {
    __m256i order =
        _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0d0c090805040100, 0x0f0e0b0a07060302));
    __m256i a = _mm256_shuffle_epi8(__m256i(first), order),
            b = _mm256_shuffle_epi8(__m256i(second), order);
    __m256i high = _mm256_unpacklo_epi64(a, b), low = _mm256_unpackhi_epi64(a, b);
    // The average's top bit is the carry of rounding to even. Saturation keeps a NaN one.
    __m256i tie = (high & _mm256_set1_epi16(1)) | _mm256_set1_epi16(0x7ffe);
    __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(low, tie), 15);
    __m256i rounded = _mm256_max_epi16(_mm256_adds_epu16(high, carry), high);
    return write_bytes(to, _mm256_permute4x64_epi64(rounded, 0xd8), vector_bytes);
  }
#endif
  store<T, S>(to, first, lanes<T>);
  store<T, S>(to + lanes<T> * sizeof(S), second, lanes<T>);
}

template <class T>
INLINE Mask<T> load_flags(const char* from, int count) {
  auto flags = read_bytes<Lanes<uint8_t, T>>(from, count);
#if defined(__AVX512F__)
  if constexpr (same<T, float>)
    return Mask<T>(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(flags))) != 0;
#elif defined(__AVX2__)
  if constexpr (same<T, float>)
    return Mask<T>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(flags)))) != 0;
#endif
  return __builtin_convertvector(flags, Mask<T>) != 0;
}

template <class E>
INLINE E read(const char* from) {
  E value;
  memcpy(&value, from, sizeof value);
  return value;
}

// Copies `count` values of type E between two evenly spaced series.
template <class E>
INLINE void copy_spaced(char* to, int64_t to_step, const char* from, int64_t from_step, int count) {
  for (int i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, sizeof(E));
}

template <class T, class S>
INLINE Vec<T> gather_as(const char* from, int64_t step, int count) {
  if (step == sizeof(S) || count == 1) return load<T, S>(from, count);
  char packed[sizeof(S) * lanes<T>] = {};
  copy_spaced<S>(packed, sizeof(S), from, step, count);
  return load<T, S>(packed, lanes<T>);
}

template <class T, class S>
INLINE void scatter_as(char* to, int64_t step, Vec<T> values, int count) {
  if (step == sizeof(S) || count == 1) return store<T, S>(to, values, count);
  char packed[sizeof(S) * lanes<T>];
  store<T, S>(packed, values, lanes<T>);
  copy_spaced<S>(to, step, packed, sizeof(S), count);
}

OUTLINE double read_real(Type type, const char* from) {
  if (type == Type::f64) return read<double>(from);
  if (type == Type::f32) return read<float>(from);
  return (type == Type::f16 ? load<float, Float16>(from, 1) : load<float, BFloat16>(from, 1))[0];
}

// Reads `count` floats of any type that lie `step` bytes apart. The other lanes are 0.
template <class T>
OUTLINE Vec<T> gather(Type type, const char* from, int64_t step, int count) {
  if (type == type_of<T>) return gather_as<T, T>(from, step, count);
  if constexpr (same<T, float>) {
    if (type == Type::f16) return gather_as<T, Float16>(from, step, count);
    if (type == Type::bf16) return gather_as<T, BFloat16>(from, step, count);
  }
  T values[lanes<T>] = {};
  if (type == Type::f64) {
    for (int lane = 0; lane < count; lane++) values[lane] = T(read<double>(from + lane * step));
  } else {
    for (int lane = 0; lane < count; lane++) values[lane] = T(read_real(type, from + lane * step));
  }
  return read<Vec<T>>(reinterpret_cast<char*>(values));
}

// Writes `count` values `step` bytes apart. They are T, or half precision for float.
template <class T>
OUTLINE void scatter(Type type, char* to, int64_t step, Vec<T> values, int count) {
  if constexpr (same<T, float>) {
    if (type == Type::f16) return scatter_as<T, Float16>(to, step, values, count);
    if (type == Type::bf16) return scatter_as<T, BFloat16>(to, step, values, count);
  }
  scatter_as<T, T>(to, step, values, count);
}

template <class T>
OUTLINE Mask<T> gather_flags(const char* from, int64_t step, int count) {
  if (step == 0) return Mask<T>{} - (*from != 0);
  if (step == 1) return load_flags<T>(from, count);
  char packed[lanes<T>] = {};
  copy_spaced<char>(packed, 1, from, step, count);
  return load_flags<T>(packed, lanes<T>);
}

template <class T>
INLINE T read_as(Type type, const char* from) {
  return type == type_of<T> ? read<T>(from) : T(read_real(type, from));
}

OUTLINE int64_t read_narrow_integer(Type type, const char* from) {
  switch (type) {
    case Type::i8: return read<int8_t>(from);
    case Type::i16: return read<int16_t>(from);
    case Type::u16: return read<uint16_t>(from);
    case Type::u32: return read<uint32_t>(from);
    case Type::u64: return int64_t(lesser<uint64_t>(read<uint64_t>(from), INT64_MAX));
    default: return read<uint8_t>(from);
  }
}

INLINE int64_t read_integer(Type type, const char* from) {
  if (type == Type::i64) return read<int64_t>(from);
  return type == Type::i32 ? read<int32_t>(from) : read_narrow_integer(type, from);
}

}  // namespace
