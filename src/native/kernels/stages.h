// Running a kernel one pass at a time, so that a pass can be cut into parts.
//
// That serves a very long row, whose segments go to different threads, and long rows that lie side
// by side, which are read a block at a time in the order of memory. The kernel is called again for
// each part of each pass. Earlier passes then return their recorded results at once, the wanted
// pass visits the entries of that part, and later ones visit none.
#pragma once

#include "kernels/maths.h"
#include "runtime/memory.h"

namespace {

constexpr int most_passes = 6, most_sums = 5;

struct Span {
  int64_t start, stop;
};

// What a pass found, in one segment or in the whole rows.
template <class T>
struct PassResult {
  bool is_argmax;
  int sums;
  Vec<T> values[most_sums];
  Mask<T> index;
};

// What Across carries from one block of a segment to the next.
template <class T>
struct RunningSums {
  CompensatedSum<T> of[most_sums][lanes<T>];
};

// One call of a kernel, for one part of one pass.
template <class T>
struct Stage {
  const PassResult<T>* earlier;
  int wanted;
  Span part, segment;
  PassResult<T>* result;  // Null in a call that only finds whether there is such a pass.
  RunningSums<T>* running;
  int passes = 0;  // How many the kernel has made.

  bool settled() const { return !result && passes <= wanted; }
  bool active() const { return result && passes == wanted; }
  Span next_span() const { return active() ? part : Span{0, 0}; }

  void end_fill() {
    if (active()) result->is_argmax = false, result->sums = 0;
    passes++;
  }
  OUTLINE void end_sums(Vec<T>* sums, int count) {
    if (passes < wanted) memcpy(sums, earlier[passes].values, count * sizeof *sums);
    if (active()) {
      result->is_argmax = false, result->sums = count;
      memcpy(result->values, sums, count * sizeof *sums);
    }
    passes++;
  }
  OUTLINE void end_argmax(Vec<T>& value, Mask<T>& index) {
    if (passes < wanted) value = earlier[passes].values[0], index = earlier[passes].index;
    if (active()) {
      if (part.start == segment.start) start_argmax(*result);
      merge_argmax(*result, value, index);
    }
    passes++;
  }

  static void start_argmax(PassResult<T>& all) {
    all.is_argmax = true, all.sums = 0;
    all.values[0] = splat(-infinity<T>), all.index = Mask<T>{} - 1;
  }
  static void merge_argmax(PassResult<T>& all, Vec<T> value, Mask<T> index) {
    all.index = value > all.values[0] ? index : all.index;
    all.values[0] = greater(value, all.values[0]);
  }
};

// Applies a kernel to the rows from `first` to `stop`.
template <class T> using ApplyToRows = void (*)(const Run&, int64_t first, int64_t stop, Stage<T>*);

// A panel is the rows that are walked together: one for Along, or some vectors' worth for Across.
template <class T>
class Panel {
 public:
  static constexpr int most_groups = 512 / vector_bytes < 16 ? 512 / vector_bytes : 16;
  static constexpr int64_t long_segment = 1 << 16, block = 128;

  // A group is the rows that one call of the kernel takes.
  static OUTLINE void apply_to_all(const Run& run, ApplyToRows<T> apply, int group_size) {
    Panel panel(run, apply, group_size);
    int groups = group_size == 1 ? 1 : most_groups;
    Scratch scratch(sizeof(PassResult<T>) * groups * (most_passes + panel.segments_));
    if ((run.tally->out_of_memory |= !scratch.data)) return;
    panel.whole_ = static_cast<PassResult<T>*>(scratch.data);
    panel.parts_ = panel.whole_ + groups * most_passes;
    for (int64_t first = 0; first < run.rows; first += groups * group_size)
      panel.run_passes(first, lesser(run.rows, first + groups * group_size));
  }

 private:
  Panel(const Run& run, ApplyToRows<T> apply, int group_size)
      : run_(run),
        apply_(apply),
        group_size_(group_size),
        segment_size_(run.length > longest_whole_row ? long_segment : run.length),
        segments_((run.length + segment_size_ - 1) / segment_size_),
        pieces_(int(lesser<int64_t>(segments_, most_pieces))) {}

  void run_passes(int64_t first, int64_t stop) {
    first_ = first, stop_ = stop;
    unfinished_ = (1u << (stop - first + group_size_ - 1) / group_size_) - 1;
    for (pass_ = 0;; pass_++) {
      // A call that visits no entries writes the per-row results that are known by now.
      each_group([&](int group) {
        Stage<T> stage = {whole_ + group * most_passes, pass_, {}, {}, nullptr, nullptr};
        call(group, stage);
        if (stage.passes <= pass_) unfinished_ &= ~(1u << group);
      });
      if (!unfinished_) return;
      if (pass_ == most_passes) __builtin_trap();
      auto run_piece = [](void* self, int piece) { static_cast<Panel*>(self)->run_piece(piece); };
      run_on_threads({run_piece, this, pieces_}, run_.threads);
      each_group([&](int group) { merge(parts_ + group * segments_, group); });
    }
  }

  void run_piece(int piece) const {
    RunningSums<T> running[most_groups];
    int64_t step = unfinished_ == 1 ? segment_size_ : block;
    for (int64_t number = piece * segments_ / pieces_; number < (piece + 1) * segments_ / pieces_;
         number++) {
      Span segment = {number * segment_size_, lesser(run_.length, (number + 1) * segment_size_)};
      for (int64_t start = segment.start; start < segment.stop; start += step) {
        Span part = {start, lesser(start + step, segment.stop)};
        each_group([&](int group) {
          Stage<T> stage = {whole_ + group * most_passes,        pass_,          part, segment,
                            parts_ + group * segments_ + number, running + group};
          call(group, stage);
        });
      }
    }
  }

  // The segments merge in order, whichever threads took them.
  void merge(const PassResult<T>* parts, int group) const {
    PassResult<T>& all = whole_[group * most_passes + pass_];
    if (parts->is_argmax) {
      Stage<T>::start_argmax(all);
      for (int64_t i = 0; i < segments_; i++)
        Stage<T>::merge_argmax(all, parts[i].values[0], parts[i].index);
    }
    for (int term = 0; term < parts->sums; term++) {
      CompensatedSum<T> sum = {};
      for (int64_t i = 0; i < segments_; i++) sum.add(parts[i].values[term]);
      all.values[term] = sum.value();
    }
  }

  template <class Visit>
  INLINE void each_group(Visit visit) const {
    for (unsigned left = unfinished_; left; left &= left - 1) visit(__builtin_ctz(left));
  }
  void call(int group, Stage<T>& stage) const {
    int64_t first = first_ + group * group_size_;
    apply_(run_, first, lesser(first + group_size_, stop_), &stage);
  }

  const Run& run_;
  ApplyToRows<T> apply_;
  int group_size_;
  int64_t segment_size_, segments_;
  int pieces_;
  PassResult<T>*whole_ = nullptr, *parts_ = nullptr;
  int64_t first_ = 0, stop_ = 0;
  int pass_ = 0;
  unsigned unfinished_ = 0;  // A bit for each group.
};

}  // namespace
