// Vectors as wide as the instruction set being compiled for, and moving them to and from memory.
// Everything here has internal linkage, or the linker could hand one set's code to another.
#pragma once

#include <string.h>

#include "run.h"

#if defined(__AVX2__)
#include <immintrin.h>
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

constexpr bool has_fused = vector_bytes > 16;

template <class E, int N>
struct VectorOf {
  typedef E type __attribute__((vector_size(sizeof(E) * N)));
};
template <class T> constexpr int lanes = vector_bytes / sizeof(T);
// Elements of type E, as many as a full vector has of type T.
template <class E, class T> using Lanes = typename VectorOf<E, lanes<T>>::type;
template <class T> using Vec = Lanes<T, T>;
template <class T> using Mask = decltype(Vec<T>{} < Vec<T>{});
using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<uint32_t>;

struct Half {
  uint16_t bits;
};
struct BrainHalf {
  uint16_t bits;
};

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr Type type_of = same<T, float> ? Type::f32 : Type::f64;
template <class T> constexpr T infinity = T(__builtin_inf());
template <class T> constexpr T not_a_number = T(__builtin_nan(""));

template <class T> constexpr unsigned all_lanes = (1u << lanes<T>)-1;

template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }
template <class T> INLINE Vec<T> splat(T value) { return value - Vec<T>{}; }

// Compiles `body` twice, so that the usual copy loses its tests for the rare case.
template <class Body>
INLINE auto apart(bool rare, Body body) {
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
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
INLINE unsigned bits_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE unsigned bits_at_least(Doubles a, Doubles b) { return _mm512_cmp_pd_mask(a, b, _CMP_GE_OQ); }
#elif defined(__AVX2__)
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
INLINE unsigned bits_at_least(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a >= b)); }
INLINE unsigned bits_at_least(Doubles a, Doubles b) { return _mm256_movemask_pd(Doubles(a >= b)); }
#else
template <class V> INLINE V fused(V a, V b, V c) { return a * b + c; }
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

INLINE Floats from_half(Shorts values) {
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

INLINE Shorts to_half(Floats values) {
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

INLINE Shorts to_brain_half(Floats values) {
  Words bits = Words(values);
  // Rounding could carry a NaN into another number. Cut short, a quiet one stays NaN.
  bits += (0x7fff + (bits >> 16 & 1)) & Words(values == values);
  return __builtin_convertvector(bits >> 16, Shorts);
}

// Reads `count` adjacent values stored as S.
template <class T, class S>
INLINE Vec<T> load(const char* from, int count) {
  if constexpr (same<S, Half>) return from_half(read_bytes<Shorts>(from, 2 * count));
  else if constexpr (same<S, BrainHalf>)
    return Floats(widen(read_bytes<Shorts>(from, 2 * count)) << 16);
  else return read_bytes<Vec<T>>(from, sizeof(T) * count);
}

template <class T, class S>
INLINE void store(char* to, Vec<T> values, int count) {
  if constexpr (same<S, Half>) write_bytes(to, to_half(values), 2 * count);
  else if constexpr (same<S, BrainHalf>) write_bytes(to, to_brain_half(values), 2 * count);
  else write_bytes(to, values, sizeof(T) * count);
}

// Two whole vectors. Rounding to bfloat16 is cheaper with all of them in one register.
template <class T, class S>
INLINE void store_pair(char* to, Vec<T> first, Vec<T> second) {
#if defined(__AVX512F__)
  if constexpr (same<S, BrainHalf>) {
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
  if constexpr (same<S, BrainHalf>) {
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

// Reads `count` values that lie `step` bytes apart. They are T, or half precision for float.
template <class T>
OUTLINE Vec<T> gather(Type type, const char* from, int64_t step, int count) {
  if constexpr (same<T, float>) {
    if (type == Type::f16) return gather_as<T, Half>(from, step, count);
    if (type == Type::bf16) return gather_as<T, BrainHalf>(from, step, count);
  }
  return gather_as<T, T>(from, step, count);
}

template <class T>
OUTLINE void scatter(Type type, char* to, int64_t step, Vec<T> values, int count) {
  if constexpr (same<T, float>) {
    if (type == Type::f16) return scatter_as<T, Half>(to, step, values, count);
    if (type == Type::bf16) return scatter_as<T, BrainHalf>(to, step, values, count);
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

// A per-row parameter that is a float.
INLINE double number_at(const Operand& operand, int64_t row) {
  const char* from = operand.data + row * operand.row_step;
  return operand.type == Type::f32 ? read<float>(from) : read<double>(from);
}

// A per-row parameter of any integer type.
INLINE int64_t integer_at(const Operand& operand, int64_t row) {
  const char* from = operand.data + row * operand.row_step;
  if (operand.type == Type::i64) return read<int64_t>(from);
  switch (operand.type) {
    case Type::i8: return read<int8_t>(from);
    case Type::u8: return read<uint8_t>(from);
    case Type::i16: return read<int16_t>(from);
    case Type::u16: return read<uint16_t>(from);
    case Type::i32: return read<int32_t>(from);
    case Type::u32: return read<uint32_t>(from);
    default: return int64_t(lesser<uint64_t>(read<uint64_t>(from), INT64_MAX));
  }
}

}  // namespace
