// One number for each pair of an entry and a head, laid out so that the softmax fills its vectors
// whether a piece has many heads or many entries.
#pragma once

#include "cpu/common/access.h"
#include "cpu/pattern/pieces.h"

namespace gradops::cpu::GRADOPS_ISA {

template <class T>
constexpr int kLanesOf = kVectorBytes / sizeof(Acc<T>);
template <class T>
constexpr int kCacheLine = 64 / sizeof(T);

template <class T>
GRADOPS_INLINE Acc<T> load_one(const T* address) {
  if constexpr (sizeof(T) > 2) {
    return *address;
  } else {
    return load<1>(address)[0];
  }
}

template <class T>
GRADOPS_INLINE void store_one(T* address, Acc<T> x) {
  if constexpr (sizeof(T) > 2) {
    *address = x;
  } else {
    store<1>(address, Math<Acc<T>, 1>::splat(x));
  }
}

// Where an operand holds each pair of a block. A line's own operand has a stride of 0, so that
// one kernel serves the passes by rows and by columns.
template <class T>
struct Source {
  T* base = nullptr;
  const int64_t* indices = nullptr;
  int64_t stride = 0, head = 0;

  GRADOPS_INLINE T* at(int entry) const { return base + indices[entry] * stride; }
};

enum class By : uint8_t { kLine, kPartner, kEntry, kNothing };

// Up to a vector's worth of consecutive heads of a piece. Pair (entry, head) has the number
// entry * pitch + head, so a lane belongs to the same head in every vector.
template <class A>
class HeadBlock {
  using M = Math<A>;
  using V = typename M::Value;
  static constexpr int N = M::kLanes;

 public:
  // The last vector is room for a store that begins at the last entry.
  struct Pairs {
    V of[kPieceEntries + 1];
    GRADOPS_INLINE V& operator[](int vector) { return of[vector]; }
    GRADOPS_INLINE const V& operator[](int vector) const { return of[vector]; }
    GRADOPS_INLINE A* numbers() { return reinterpret_cast<A*>(of); }
    GRADOPS_INLINE const A* numbers() const { return reinterpret_cast<const A*>(of); }
  };

  const Piece& piece;
  const int64_t first_head, group;
  const int entries, heads, pitch, vectors;

  // Where heads share operands in groups, a block ends with its group: its strides stay constant.
  GRADOPS_INLINE HeadBlock(const Piece& piece, int64_t first_head, int64_t all_heads, int64_t group)
      : piece(piece),
        first_head(first_head),
        group(group),
        entries(piece.entries),
        heads(static_cast<int>(
            smaller(N, group > 1 ? group - first_head % group : all_heads - first_head))),
        pitch(heads == 1 ? 1 : 2 << (31 - __builtin_clz(heads - 1))),
        vectors((entries * pitch + N - 1) / N) {}

  // `shared`: the operand has one head for each group.
  template <class T>
  GRADOPS_INLINE Source<T> source(const HeadOperand& operand, By by, bool shared = false) const {
    if (operand.data == nullptr) return {nullptr, piece.partners};
    shared &= group > 1;
    const int64_t start = piece.batch * operand.batch +
                          (shared ? first_head / group : first_head) * operand.head +
                          (by == By::kLine ? piece.line * operand.index : 0);
    return {static_cast<T*>(operand.data) + start,
            by == By::kEntry ? piece.positions : piece.partners,
            by == By::kPartner || by == By::kEntry ? operand.index : 0, shared ? 0 : operand.head};
  }

  // `x` in the lanes of a vector that belong to an entry.
  GRADOPS_INLINE V existing(int vector, V x, V otherwise = V{}) const {
    return M::first_lanes(entries * pitch - vector * N) ? x : otherwise;
  }

  // Combines the lanes of each head, and leaves the result in all of them.
  template <class Op>
  GRADOPS_INLINE V fold(V x, Op op) const {
    return fold_from<N / 2>(x, op);
  }
  GRADOPS_INLINE V total(V x) const {
    return fold(x, [](V a, V b) { return a + b; });
  }
  GRADOPS_INLINE void store_heads(A* all_heads, V x) const {
    store<N>(all_heads + first_head, x, heads);
  }

  // Lanes that belong to no pair get 0, or the value of a pair that exists.
  template <class T>
  __attribute__((noinline)) void gather(const Source<T>& from, Pairs& to) const {
    const Source<T> source = from;
    const int count = entries, step = pitch, width = heads;
    A* numbers = to.numbers();
    if (count == 0) return;
    if (source.stride == 0 && (width == 1 || source.head == 1)) {
      const V repeated = M::look_up(load<N>(source.base, width), M::lanes() & (step - 1));
      for (int i = 0, end = vectors; i < end; ++i) to[i] = repeated;
      return;
    }
    to[vectors - 1] = V{};
    if (width == N / 2 && source.head == 1) {
      for (int entry = 0; entry < count; ++entry, numbers += N / 2) {
        prefetch(source.at(entry + kEntriesAhead));
        store<N / 2>(numbers, load<N / 2>(source.at(entry)));
      }
      return;
    }
    if (width > 1 && source.head == 1) {
      for (int entry = 0; entry < count; ++entry, numbers += step) {
        prefetch(source.at(entry + kEntriesAhead));
        store<N>(numbers, load<N>(source.at(entry), width));
      }
      return;
    }
    for (int i = 0; width < step && i < vectors; ++i) to[i] = V{};
    for (int head = 0; head < width; ++head) {
      for (int entry = 0; entry < count; ++entry)
        numbers[entry * step + head] = load_one(source.at(entry) + head * source.head);
    }
  }

  template <class T>
  __attribute__((noinline)) void scatter(const Pairs& from, const Source<T>& to) const {
    const Source<T> target = to;
    const int count = entries, step = pitch, width = heads;
    const A* numbers = from.numbers();
    if (width > 1 && target.head == 1) {
      for (int entry = 0; entry < count; ++entry, numbers += step) {
        prefetch_for_writing(target.at(entry + kEntriesAhead));
        store<N>(target.at(entry), load<N>(numbers), width);
      }
      return;
    }
    for (int head = 0; head < width; ++head) {
      for (int entry = 0; entry < count; ++entry)
        store_one(target.at(entry) + head * target.head, numbers[entry * step + head]);
    }
  }

  // For an operand by entry, which holds T unless it is wide.
  template <class T>
  GRADOPS_INLINE void read_entries(const HeadOperand& operand, Pairs& to) const {
    if (sizeof(T) == 2 && operand.wide) return gather(source<A>(operand, By::kEntry), to);
    gather(source<T>(operand, By::kEntry), to);
  }
  template <class T>
  GRADOPS_INLINE void write_entries(const Pairs& from, const HeadOperand& operand) const {
    if (sizeof(T) == 2 && operand.wide) return scatter(from, source<A>(operand, By::kEntry));
    scatter(from, source<T>(operand, By::kEntry));
  }

  // What dropout multiplies each pair by.
  __attribute__((noinline)) void draw(const Dropout& given, int64_t all_heads, Pairs& to) const {
    const Dropout dropout = given;
    const auto seed = static_cast<uint64_t>(dropout.seeds[piece.batch]);
    const auto gain = static_cast<A>(dropout.kept_gain);
    static_assert(N <= kEntriesAhead, "the last vector reads positions past the piece");
    const int pitch_bits = __builtin_ctz(pitch);
    for (int i = 0; i < vectors; ++i) {
      uint64_t places[N];
      for (int lane = 0; lane < N; ++lane) {
        const int pair = i * N + lane;
        places[lane] =
            piece.positions[pair >> pitch_bits] * all_heads + first_head + (pair & (pitch - 1));
      }
      for (int lane = 0; lane < N; ++lane)
        to.numbers()[i * N + lane] = dropout.drops(seed, places[lane]) ? 0 : gain;
    }
  }

 private:
  template <int kDistance, class Op>
  GRADOPS_INLINE V fold_from(V x, Op op) const {
    if constexpr (kDistance > 0) {
      if (kDistance >= pitch) {
        const V other = M::permute(x, [](size_t lane) { return lane ^ kDistance; });
        return fold_from<kDistance / 2>(op(x, other), op);
      }
    }
    return x;
  }
};

// Of 16-bit results, only `wide` ones are not rounded.
template <class T>
void finish_line(const LineResults& results, int64_t batch, int64_t line, void* all_sums) {
  using A = Acc<T>;
  constexpr int N = kLanesOf<T>;
  for (const LineResult& result : results.of) {
    const HeadOperand& to = result.operand;
    if (to.data == nullptr) continue;
    const int64_t group = result.group;
    const bool flat = group == 1 && to.head == to.width;
    const int64_t width = flat ? results.heads * to.width : to.width;
    const A* sums = static_cast<A*>(all_sums) + result.at;
    int64_t place = batch * to.batch + line * to.index;
    for (int64_t head = 0; head < (flat ? 1 : results.heads); head += group, place += to.head) {
      const auto write = [&](auto* target) {
        for_each_vector<N>(width, [&](int64_t at, auto count) {
          auto sum = load<N>(sums + head * width + at, count);
          for (int64_t i = 1; i < group; ++i) sum += load<N>(sums + (head + i) * width + at, count);
          store<N>(target + at, sum, count);
        });
      };
      if (sizeof(T) == 2 && to.wide) {
        write(static_cast<A*>(to.data) + place);
      } else {
        write(static_cast<T*>(to.data) + place);
      }
    }
  }
}

}  // namespace gradops::cpu::GRADOPS_ISA
