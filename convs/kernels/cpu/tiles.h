// Cutting images, laid out as [image][row][column][channel], into tiles.
#pragma once

#include "winograd.h"

// The 4×4 tiles that cover a batch of images.
struct Tiles {
  const int height, width, down, across, count;

  Tiles(int images, int height, int width)
      : height(height), width(width), down((height + 3) / 4), across((width + 3) / 4),
        count(images * down * across) {}

  // The number of a tile's top left pixel.
  Index corner(int tile) const {
    const Index image = tile / across / down;
    return (image * height + tile / across % down * 4) * width + tile % across * 4;
  }

  // Point at the pixels of a tile widened to Size×Size, and at `outside` where there is none.
  template <int Size, class Pointer>
  INLINE auto pixels(int tile, Pointer images, Index channels, Pointer outside) const {
    constexpr int margin = (Size - 4) / 2;
    const int top = tile / across % down * 4, left = tile % across * 4;
    const unsigned rows = tile < count ? height : 0, columns = width;
    const Index start = corner(tile);
    std::array<Pointer, Size * Size> found;
    UNROLL for (int row = -margin; row < Size - margin; ++row)
      UNROLL for (int column = -margin; column < Size - margin; ++column) {
        const bool inside = unsigned(top + row) < rows && unsigned(left + column) < columns;
        found[(row + margin) * Size + column + margin] =
            inside ? images + (start + Index(row) * width + column) * channels : outside;
      }
    return found;
  }
};

// Tiles are worked on in groups that stay in the cache.
constexpr int GROUP = 32;

// A group's values at the 36 points, as [panel of channels][point][tile][channel in the panel].
class Group {
 public:
  // The gaps keep these strides from falling on the same few sets of the cache.
  static constexpr Index NEXT_POINT = (GROUP + 1) * PANEL, NEXT_PANEL = POINTS * NEXT_POINT + PANEL;

  Group(const Tiles& tiles, Index channels)
      : tiles_(tiles), channels_(channels), values_(channels / PANEL * NEXT_PANEL) {}

  real* at(Index point, Index tile, Index channel) const {
    return values_ + channel / PANEL * NEXT_PANEL + point * NEXT_POINT + tile * PANEL +
           channel % PANEL;
  }

  // Transform the tiles from `first` on. Those past the last are zero.
  template <int Size, Line<6> (*transform)(const Line<Size>&)>
  void read(int first, const real* images) {
    const std::vector<real> zeros(channels_);
    for (int tile = 0; tile < GROUP; ++tile) {
      const auto pixels = tiles_.pixels<Size>(first + tile, images, channels_, zeros.data());
      for (Index c = 0; c < channels_; c += LANES) {
        real* points = at(0, tile, c);
        both_axes<Size, 6, transform>(
            [&](int place) { return load(pixels[place] + c); },
            [&](int point, Vector value) { store(points + point * NEXT_POINT, value); });
      }
    }
  }

  // Transform the tiles back, and call `finish` with the offset of each pixel once it is written.
  template <class Finish>
  void write(int first, real* images, Finish finish) const {
    std::vector<real> discarded(channels_);
    for (int tile = 0; tile < GROUP; ++tile) {
      const auto pixels = tiles_.pixels<4>(first + tile, images, channels_, discarded.data());
      for (Index c = 0; c < channels_; c += LANES) {
        const real* points = at(0, tile, c);
        both_axes<6, 4, points_to_output>(
            [&](int point) { return load(points + point * NEXT_POINT); },
            [&](int place, Vector value) { store(pixels[place] + c, value); });
      }
      for (const real* pixel : pixels)
        if (pixel != discarded.data()) finish(pixel - images);
    }
  }

 private:
  const Tiles tiles_;
  const Index channels_;
  const Scratch values_;
};
