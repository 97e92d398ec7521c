// The transforms of Winograd's F(4×4, 3×3) (Lavin and Gray, CVPR 2016).
//
// With d a 6×6 tile of the input, w the filter and g a 4×4 tile of the output's gradient:
//
//     y = Aᵀ[(G·w·Gᵀ) ⊙ (Bᵀ·d·B)]A        ∂w = Gᵀ[(A·g·Aᵀ) ⊙ (Bᵀ·d·B)]G
//
// That is 36 multiplications a tile, where the direct method needs 144.
#pragma once

#include "simd.h"

// The interpolation points are 0, ±a, ±b and ∞. Both a and b are exact in binary.
constexpr real a = 0.75, b = 1.5, aa = a * a, bb = b * b;
constexpr real at_zero = 1 / (aa * bb), at_a = 1 / (2 * aa * (aa - bb)), at_b = -at_a * aa / bb;
constexpr Index POINTS = 36;

template <int N>
using Line = std::array<Vector, N>;

INLINE Line<6> input_to_points(const Line<6>& d) {  // Bᵀ
  const Vector even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
  const Vector even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
  return {aa * bb * d[0] - aa * d[2] + even_a,
          even_a + a * odd_a, even_a - a * odd_a,
          even_b + b * odd_b, even_b - b * odd_b,
          d[5] - aa * d[3] - bb * odd_b};
}

INLINE Line<4> points_to_output(const Line<6>& m) {  // Aᵀ
  const Vector even_a = m[1] + m[2], odd_a = m[1] - m[2];
  const Vector even_b = m[3] + m[4], odd_b = m[3] - m[4];
  return {m[0] + even_a + even_b,
          a * odd_a + b * odd_b,
          aa * even_a + bb * even_b,
          m[5] + aa * a * odd_a + bb * b * odd_b};
}

INLINE Line<6> output_to_points(const Line<4>& g) {  // A
  const Vector even_a = g[0] + aa * g[2], odd_a = g[1] + aa * g[3];
  const Vector even_b = g[0] + bb * g[2], odd_b = g[1] + bb * g[3];
  return {g[0],
          even_a + a * odd_a, even_a - a * odd_a,
          even_b + b * odd_b, even_b - b * odd_b,
          g[3]};
}

INLINE Line<6> filter_to_points(const Line<3>& w) {  // G
  const Line<6> m = output_to_points({w[0], w[1], w[2], Vector{}});
  return {at_zero * m[0], at_a * m[1], at_a * m[2], at_b * m[3], at_b * m[4], w[2]};
}

INLINE Line<3> points_to_filter(const Line<6>& m) {  // Gᵀ
  const Line<4> w = points_to_output(
      {at_zero * m[0], at_a * m[1], at_a * m[2], at_b * m[3], at_b * m[4], Vector{}});
  return {w[0], w[1], w[2] + m[5]};
}

// Transform the columns of a square and then its rows. `read` and `write` take row-major places.
template <int From, int To, Line<To> (*transform)(const Line<From>&), class Read, class Write>
INLINE void both_axes(Read read, Write write) {
  std::array<Line<From>, To> half;
  UNROLL for (int column = 0; column < From; ++column) {
    Line<From> line;
    UNROLL for (int row = 0; row < From; ++row) line[row] = read(row * From + column);
    const Line<To> result = transform(line);
    UNROLL for (int row = 0; row < To; ++row) half[row][column] = result[row];
  }
  UNROLL for (int row = 0; row < To; ++row) {
    const Line<To> result = transform(half[row]);
    UNROLL for (int column = 0; column < To; ++column) write(row * To + column, result[column]);
  }
}
