// BatchNorm + shortcut + ReLU to second order, each in two passes over [pixel][channel] arrays.
// The formulas and notation are those of norm_kernels.py. `y` is null without a ReLU.
#include <cmath>

#include "simd.h"

namespace {

using Channels = std::vector<real>;

struct Layout {
  Index threads, pixels, channels;

  // Call visit(offset, channel) on every vector.
  template <class Visit>
  void each(Visit visit) const {
#pragma omp parallel for num_threads(threads) firstprivate(visit)
    for (Index pixel = 0; pixel < pixels; ++pixel)
      for (Index c = 0, count = channels; c < count; c += LANES) visit(pixel * count + c, c);
  }

  // Return the mean, in each channel, of the N vectors that terms(offset, channel) gives.
  // Short runs are summed on their own and then in double, so rounding does not grow with size.
  template <int N, class Terms>
  std::array<std::vector<double>, N> means(Terms terms) const {
    constexpr Index RUN = 256;
    const Index runs = (pixels + RUN - 1) / RUN;
    const Scratch partial(runs * N * channels);
#pragma omp parallel for num_threads(threads) firstprivate(terms)
    for (Index run = 0; run < runs; ++run) {
      const Index count = channels, end = std::min(pixels, (run + 1) * RUN);
      real* sums = partial + run * N * count;
      std::fill_n(sums, N * count, 0);
      for (Index pixel = run * RUN; pixel < end; ++pixel)
        for (Index c = 0; c < count; c += LANES) {
          const std::array<Vector, N> found = terms(pixel * count + c, c);
          UNROLL for (int n = 0; n < N; ++n)
            store(sums + n * count + c, load(sums + n * count + c) + found[n]);
        }
    }
    std::array<std::vector<double>, N> result;
    for (int n = 0; n < N; ++n) {
      result[n].resize(channels);
      for (Index run = 0; run < runs; ++run)
        for (Index c = 0; c < channels; ++c) result[n][c] += partial[(run * N + n) * channels + c];
      for (double& total : result[n]) total /= pixels;
    }
    return result;
  }
};

INLINE Vector masked(Vector value, const real* y, Index at) {
  return y ? where_positive(load(y + at), value) : value;
}

}  // namespace

extern "C" void norm_forward(Index threads, Index pixels, Index channels, const real* x,
                             const real* weight, const real* bias, const real* shortcut,
                             real* running_mean, real* running_var, double momentum, double eps,
                             Index relu, real* y, real* mean, real* invstd) {
  const Layout all{threads, pixels, channels}, first{1, std::min<Index>(pixels, 256), channels};
  // One pass gives both moments. Centring on the first pixels' mean keeps them from cancelling.
  const auto [pivot] = first.means<1>([=](Index at, Index) { return std::array{load(x + at)}; });
  std::copy(pivot.begin(), pivot.end(), mean);
  const auto [offset, square] = all.means<2>([=](Index at, Index c) {
    const Vector centred = load(x + at) - load(mean + c);
    return std::array{centred, centred * centred};
  });
  Channels scale(channels);
  for (Index c = 0; c < channels; ++c) {
    const double variance = std::max(square[c] - offset[c] * offset[c], 0.0);
    mean[c] += offset[c];
    invstd[c] = 1 / std::sqrt(variance + eps);
    scale[c] = weight[c] * invstd[c];
    running_mean[c] += momentum * (mean[c] - running_mean[c]);
    running_var[c] += momentum * (variance * pixels / (pixels - 1) - running_var[c]);
  }
  all.each([=, scale = scale.data()](Index at, Index c) {
    Vector value = (load(x + at) - load(mean + c)) * load(scale + c) + load(bias + c);
    if (shortcut) value += load(shortcut + at);
    store(y + at, relu ? where_positive(value, value) : value);
  });
}

extern "C" void norm_backward(Index threads, Index pixels, Index channels, const real* grad,
                              const real* x, const real* y, const real* weight, const real* mean,
                              const real* invstd, real* grad_x, real* sum_gx, real* sum_g,
                              real* grad_shortcut) {
  const Layout all{threads, pixels, channels};
  const auto [g_mean, g_centred] = all.means<2>([=](Index at, Index c) {
    const Vector g = masked(load(grad + at), y, at);
    return std::array{g, g * (load(x + at) - load(mean + c))};
  });
  for (Index c = 0; c < channels; ++c) {
    sum_g[c] = pixels * g_mean[c];
    sum_gx[c] = pixels * g_centred[c] * invstd[c];
  }
  const real share = real(1) / pixels;
  all.each([=](Index at, Index c) {
    const Vector g = masked(load(grad + at), y, at), s = load(invstd + c);
    const Vector x_hat = (load(x + at) - load(mean + c)) * s;
    const Vector projected_g = g - share * (load(sum_g + c) + x_hat * load(sum_gx + c));
    store(grad_x + at, load(weight + c) * s * projected_g);
    if (grad_shortcut) store(grad_shortcut + at, g);
  });
}

extern "C" void norm_second_order(Index threads, Index pixels, Index channels, const real* grad,
                                  const real* x, const real* y, const real* weight,
                                  const real* mean, const real* invstd, const real* sum_gx,
                                  const real* sum_g, const real* v, const real* a, const real* b,
                                  const real* r, real* for_grad, real* for_x, real* for_weight) {
  const Layout all{threads, pixels, channels};
  const real share = real(1) / pixels;
  const auto [v_means, v_centred, v_g] = all.means<3>([=](Index at, Index c) {
    const Vector value = load(v + at), g = masked(load(grad + at), y, at);
    return std::array{value, value * (load(x + at) - load(mean + c)),
                      value * (g - share * load(sum_g + c))};
  });
  const Channels v_mean(v_means.begin(), v_means.end());
  Channels vx_mean(channels), covariance(channels);
  for (Index c = 0; c < channels; ++c) {
    vx_mean[c] = v_centred[c] * invstd[c];
    covariance[c] = v_g[c] - double(vx_mean[c]) * sum_gx[c] / pixels;
    for_weight[c] = pixels * invstd[c] * covariance[c];
  }
  all.each([=, v_mean = v_mean.data(), vx_mean = vx_mean.data(), covariance = covariance.data()](
               Index at, Index c) {
    const Vector s = load(invstd + c), scale = load(weight + c) * s;
    const Vector x_hat = (load(x + at) - load(mean + c)) * s, gx_mean = share * load(sum_gx + c);
    const Vector projected_v = load(v + at) - load(v_mean + c) - x_hat * load(vx_mean + c);
    const Vector projected_g =
        masked(load(grad + at), y, at) - share * load(sum_g + c) - x_hat * gx_mean;
    Vector tangent = scale * projected_v + load(a + c) * x_hat + load(b + c);
    if (r) tangent += load(r + at);
    store(for_grad + at, masked(tangent, y, at));
    store(for_x + at, s * ((load(a + c) - scale * load(vx_mean + c)) * projected_g -
                           scale * (load(covariance + c) * x_hat + gx_mean * projected_v)));
  });
}
