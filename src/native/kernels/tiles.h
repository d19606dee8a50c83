// Moving a few short rows to and from a tile, in which each row is one lane of every vector.
#pragma once

#include "kernels/vectors.h"

namespace {

// The wider the vectors, the more of a row's time goes to what is done once a row.
constexpr int longest_tiled_row = vector_bytes == 64 ? 128 : 64;

template <class T> using Tile = Vec<T>[longest_tiled_row];

// Whether part of a vector moves as fast as the whole of it.
constexpr bool has_masked_moves = vector_bytes == 64;

// The vectors of a square lie `from_step` bytes apart, and those of the result `to_step`.
template <class T>
OUTLINE void copy_transposed(void* to, int64_t to_step, const void* from, int64_t from_step) {
  Vec<T> square[lanes<T>];
#pragma GCC unroll 16
  for (int i = 0; i < lanes<T>; i++)
    square[i] = read<Vec<T>>(static_cast<const char*>(from) + i * from_step);
  transpose<T>(square);
#pragma GCC unroll 16
  for (int i = 0; i < lanes<T>; i++)
    memcpy(static_cast<char*>(to) + i * to_step, &square[i], vector_bytes);
}

// How many of the first entries of each row to move in squares. The others move one by one.
template <class T>
INLINE int in_squares(const Operand& rows, int length) {
  if (rows.step != size_of(rows.type) || rows.row_step == rows.step) return 0;
  int rest = length % lanes<T>;
  return has_masked_moves && rest >= 3 ? length : length - rest;
}

// Copies values of type E, which are side by side at one end, between rows and a tile.
template <class E, int Width>
INLINE void copy_lanes(char* to, int64_t to_step, const char* from, int64_t from_step, int count) {
  if (count < Width) return copy_spaced<E>(to, to_step, from, from_step, count);
#pragma GCC unroll 16
  for (int lane = 0; lane < Width; lane++)
    memcpy(to + lane * to_step, from + lane * from_step, sizeof(E));
}

// `rows` are stored as S. Returns how many entries of each it has applied `where` to.
template <class T, class S>
OUTLINE int read_tile_as(Tile<T>& tile, Operand rows, const Operand* where, int length, int count) {
  constexpr int width = lanes<T>;
  int squared = in_squares<T>(rows, length);
  bool masks = where && where->step == 1;
  for (int start = 0; start < squared; start += width) {
    int size = lesser(width, length - start);
    const char* from = rows.data + start * sizeof(S);
    if (same<S, T> && !masks && size == width && count == width) {
      copy_transposed<T>(tile + start, vector_bytes, from, rows.row_step);
      continue;
    }
    Vec<T> square[width];
    for (int lane = 0; lane < count; lane++) {
      square[lane] = load<T, S>(from + lane * rows.row_step, size);
      if (!masks) continue;
      Mask<T> live = load_flags<T>(where->data + lane * where->row_step + start, size);
      square[lane] = live ? square[lane] : -infinity<T>;
    }
    for (int lane = count; lane < width; lane++) square[lane] = Vec<T>{};
    copy_transposed<T>(tile + start, vector_bytes, square, vector_bytes);
  }

  if (rows.row_step == sizeof(S)) {
    for (int i = squared; i < length; i++) tile[i] = load<T, S>(rows.data + i * rows.step, count);
  } else {
    // All are packed before any is loaded, since a load waits for narrower stores to finish.
    for (int i = squared; i < length; i++) {
      if (count < width) tile[i] = Vec<T>{};
      copy_lanes<S, width>(reinterpret_cast<char*>(tile + i), sizeof(S), rows.data + i * rows.step,
                           rows.row_step, count);
    }
    for (int i = squared; !same<S, T> && i < length; i++)
      tile[i] = load<T, S>(reinterpret_cast<char*>(tile + i), width);
  }
  return masks ? squared : 0;
}

// Entries that `where` hides are -inf, and lanes past `count` are 0 or -inf.
template <class T>
OUTLINE void read_tile(Tile<T>& tile, const Operand& rows, const Operand* where, int length,
                       int count) {
  int masked = 0;
  if (rows.row_step == 0) {
    for (int i = 0; i < length; i++)
      tile[i] = splat(read_as<T>(rows.type, rows.data + i * rows.step));
  } else if (rows.type == type_of<T>) {
    masked = read_tile_as<T, T>(tile, rows, where, length, count);
  } else if (same<T, float> && rows.type <= Type::bf16) {
    if constexpr (same<T, float>) {
      auto read = rows.type == Type::f16 ? read_tile_as<T, Float16> : read_tile_as<T, BFloat16>;
      masked = read(tile, rows, where, length, count);
    }
  } else {
    for (int i = 0; i < length; i++)
      tile[i] = gather<T>(rows.type, rows.data + i * rows.step, rows.row_step, count);
  }
  for (int i = masked; where && i < length; i++) {
    Mask<T> live = gather_flags<T>(where->data + i * where->step, where->row_step, count);
    tile[i] = live ? tile[i] : -infinity<T>;
  }
}

template <class T, class S>
OUTLINE void write_tile_as(Tile<T>& tile, Operand rows, int length, int count) {
  constexpr int width = lanes<T>;
  int squared = in_squares<T>(rows, length);
  for (int start = 0; start < squared; start += width) {
    int size = lesser(width, length - start);
    char* to = rows.data + start * sizeof(S);
    if (same<S, T> && size == width && count == width) {
      copy_transposed<T>(to, rows.row_step, tile + start, vector_bytes);
      continue;
    }
    for (int i = size; i < width; i++) tile[start + i] = Vec<T>{};
    copy_transposed<T>(tile + start, vector_bytes, tile + start, vector_bytes);
    for (int lane = 0; lane < count; lane++)
      store<T, S>(to + lane * rows.row_step, tile[start + lane], size);
  }

  if (rows.row_step == sizeof(S)) {
    for (int i = squared; i < length; i++) {
      char* to = rows.data + i * rows.step;
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(to) + 128), 1, 2);
      store<T, S>(to, tile[i], count);
    }
  } else {
    for (int i = squared; i < length; i++) {
      char* packed = reinterpret_cast<char*>(tile + i);
      if constexpr (!same<S, T>) store<T, S>(packed, tile[i], width);
      copy_lanes<S, width>(rows.data + i * rows.step, rows.row_step, packed, sizeof(S), count);
    }
  }
}

// Overwrites the tile.
template <class T>
INLINE void write_tile(Tile<T>& tile, const Operand& rows, int length, int count) {
  if constexpr (same<T, float>) {
    if (rows.type == Type::f16) return write_tile_as<T, Float16>(tile, rows, length, count);
    if (rows.type == Type::bf16) return write_tile_as<T, BFloat16>(tile, rows, length, count);
  }
  write_tile_as<T, T>(tile, rows, length, count);
}

}  // namespace
