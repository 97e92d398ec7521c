// 3×3 convolution at stride 1 and padding 1, as one matrix product at each of Winograd's 36 points.
// Filters are laid out as [row][column][input][output].
#include "tiles.h"

namespace {

// Eight independent sums keep two multiply-add units busy.
constexpr Index WIDE = PANEL / LANES, TALL = 8 / WIDE;

// TALL×PANEL entries of a matrix product, held in registers.
struct Block {
  Vector sums[TALL][WIDE] = {};

  // Add the product of a TALL×Inner matrix with the given strides and a dense Inner×PANEL one.
  template <Index Inner, Index NextRow, Index NextColumn>
  INLINE void add_product(const real* left, const real* right) {
    _Pragma("GCC unroll 4") for (Index k = 0; k < Inner; ++k)
      UNROLL for (Index i = 0; i < TALL; ++i)
        UNROLL for (Index j = 0; j < WIDE; ++j)
          sums[i][j] += left[i * NextRow + k * NextColumn] * load(right + k * PANEL + j * LANES);
  }

  template <bool Add>
  INLINE void write(real* to) const {
    UNROLL for (Index i = 0; i < TALL; ++i)
      UNROLL for (Index j = 0; j < WIDE; ++j, to += LANES)
        store(to, Add ? load(to) + sums[i][j] : sums[i][j]);
  }
};

// A filter's values at the 36 points, as [point][panel of outputs][input][output in the panel].
struct Filter {
  const Index inputs, outputs, next_point = inputs * outputs + PANEL;
  const Scratch values{POINTS * next_point};

  real* at(Index point, Index input, Index output) const {
    return values + point * next_point + (output / PANEL * inputs + input) * PANEL + output % PANEL;
  }
};

// Fetches a group's pixels a little at a time, while the products leave the memory idle.
class Prefetch {
 public:
  Prefetch(const real* images, Index offset, Index channels, Index calls)
      : next_(reinterpret_cast<std::uintptr_t>(images) + offset * sizeof(real)),
        lines_(images ? GROUP * 16 * channels * sizeof(real) / CACHE_LINE / calls + 1 : 0) {}

  INLINE void operator()() {
    for (Index line = 0; line < lines_; ++line, next_ += CACHE_LINE)
      __builtin_prefetch(reinterpret_cast<const void*>(next_));
  }

 private:
  static constexpr Index CACHE_LINE = 64;
  std::uintptr_t next_;  // An integer, because it may run past the end.
  const Index lines_;
};

}  // namespace

// y = x ⋆ filter + bias + addend, then a ReLU if asked for. Bias and addend may be null.
extern "C" void convolve(Index threads, Index images, Index height, Index width, Index inputs,
                         Index outputs, const real* x, const real* filter, const real* bias,
                         const real* addend, Index relu, real* y) {
  const Tiles tiles(images, height, width);
  const Filter weights{inputs, outputs};
  const Index blocks = POINTS * (outputs / PANEL) * (GROUP / TALL);
  const auto finish = [=](Index pixel) {
    for (Index c = 0; c < outputs; c += LANES) {
      Vector value = load(y + pixel + c);
      if (bias) value += load(bias + c);
      if (addend) value += load(addend + pixel + c);
      store(y + pixel + c, relu ? where_positive(value, value) : value);
    }
  };
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (Index input = 0; input < inputs; ++input)
      for (Index c = 0; c < outputs; c += LANES)
        both_axes<3, 6, filter_to_points>(
            [&](int place) { return load(filter + (place * inputs + input) * outputs + c); },
            [&](int point, Vector value) { store(weights.at(point, input, c), value); });

    Group in(tiles, inputs), out(tiles, outputs);
#pragma omp for nowait
    for (int first = 0; first < tiles.count; first += GROUP) {
      in.read<6, input_to_points>(first, x);
      Prefetch next_x(x, tiles.corner(first + GROUP) * inputs, inputs, blocks);
      Prefetch next_y(y, tiles.corner(first) * outputs, outputs, blocks);
      Prefetch next_addend(addend, tiles.corner(first) * outputs, outputs, blocks);
      for (Index point = 0; point < POINTS; ++point)
        for (Index c = 0; c < outputs; c += PANEL)
          for (Index tile = 0; tile < GROUP; tile += TALL) {
            next_x(), next_y(), next_addend();
            const real *left = in.at(point, tile, 0), *right = weights.at(point, 0, c);
            Block block;
            for (Index k = 0; k < inputs; k += PANEL, left += Group::NEXT_PANEL)
              block.add_product<PANEL, PANEL, 1>(left, right + k * PANEL);
            block.write<false>(out.at(point, tile, c));
          }
      if (bias || addend || relu)
        out.write(first, y, finish);
      else
        out.write(first, y, [](Index) {});
    }
  }
}

// Write each thread's share of the filter's gradient to shares[thread].
extern "C" void filter_gradient(Index threads, Index images, Index height, Index width,
                                Index inputs, Index outputs, const real* x, const real* grad,
                                real* shares) {
  const Tiles tiles(images, height, width);
  const Index blocks = POINTS * (outputs / PANEL) * (inputs / TALL);
#pragma omp parallel num_threads(threads)
  {
    Group in(tiles, inputs), out(tiles, outputs);
    const Filter sums{inputs, outputs};
    std::fill(sums.at(0, 0, 0), sums.at(POINTS, 0, 0), 0);
    // A static schedule adds in the same order every time.
#pragma omp for schedule(static) nowait
    for (int first = 0; first < tiles.count; first += GROUP) {
      in.read<6, input_to_points>(first, x);
      out.read<4, output_to_points>(first, grad);
      Prefetch next_x(x, tiles.corner(first + GROUP) * inputs, inputs, blocks);
      Prefetch next_grad(grad, tiles.corner(first + GROUP) * outputs, outputs, blocks);
      for (Index point = 0; point < POINTS; ++point)
        for (Index c = 0; c < outputs; c += PANEL)
          for (Index input = 0; input < inputs; input += TALL) {
            next_x(), next_grad();
            Block block;
            block.add_product<GROUP, 1, PANEL>(in.at(point, 0, input), out.at(point, 0, c));
            block.write<true>(sums.at(point, input, c));
          }
    }
    real* share = shares + omp_get_thread_num() * 9 * inputs * outputs;
    for (Index input = 0; input < inputs; ++input)
      for (Index c = 0; c < outputs; c += LANES)
        both_axes<6, 3, points_to_filter>(
            [&](int point) { return load(sums.at(point, input, c)); },
            [&](int place, Vector value) {
              store(share + (place * inputs + input) * outputs + c, value);
            });
  }
}
