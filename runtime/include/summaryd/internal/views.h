// Internal to summaryd: nothing in this header is public API.
// Describes the user's arrays as TensorViews.
#pragma once

#include <Eigen/Core>
#include <array>
#include <bit>
#include <concepts>
#include <cstdint>
#include <ranges>
#include <type_traits>
#include <unsupported/Eigen/CXX11/Tensor>

#include "summaryd/internal/tensor_view.h"

namespace summaryd::internal {

template <typename T>
constexpr DataType DataTypeOf() {
  using enum DataType;
  if constexpr (std::same_as<T, double>) {
    return kFloat64;
  } else if constexpr (std::same_as<T, float>) {
    return kFloat32;
  } else if constexpr (std::same_as<T, Eigen::half>) {
    return kFloat16;
  } else if constexpr (std::same_as<T, Eigen::bfloat16>) {
    return kBFloat16;
  } else if constexpr (std::same_as<T, bool>) {
    return kBool;
  } else {
    static_assert(std::integral<T> && sizeof(T) <= 8,
                  "summaryd takes double, float, Eigen::half, Eigen::bfloat16, integers and bool");
    constexpr std::array kSigned = {kInt8, kInt16, kInt32, kInt64};
    constexpr std::array kUnsigned = {kUint8, kUint16, kUint32, kUint64};
    return (std::is_signed_v<T> ? kSigned : kUnsigned)[std::countr_zero(sizeof(T))];
  }
}

// A view of elements that lie side by side, with the given sizes.
template <typename T, typename Sizes>
TensorView DenseView(const T* data, const Sizes& sizes, size_t rank, bool row_major) {
  TensorView view = {.data = data, .type = DataTypeOf<T>(), .dimensions = {}};
  view.dimensions.resize(rank);
  auto stride = static_cast<int64_t>(sizeof(T));
  for (size_t i = 0; i < rank; ++i) {
    const size_t at = row_major ? rank - 1 - i : i;
    view.dimensions[at] = {.size = static_cast<int64_t>(sizes[at]), .stride_bytes = stride};
    stride *= view.dimensions[at].size;
  }
  return view;
}

template <typename T>
concept EigenDense =
    requires(const T& array) { []<typename D>(const Eigen::DenseBase<D>&) {}(array); };

template <typename T>
concept EigenTensor = requires(const T& array) {
  []<typename D>(const Eigen::TensorBase<D, Eigen::ReadOnlyAccessors>&) {}(array);
};

// It may refer to an expression, and then has no data.
template <typename T>
inline constexpr bool kIsTensorRef = false;
template <typename T>
inline constexpr bool kIsTensorRef<Eigen::TensorRef<T>> = true;

// Calls `use` with a view of `array`. An expression with no storage of its own is evaluated first.
template <typename Array, typename Use>
void WithView(const Array& array, const Use& use) {
  if constexpr (EigenDense<Array>) {
    using Scalar = std::remove_const_t<typename Array::Scalar>;
    if constexpr ((Array::Flags & Eigen::DirectAccessBit) != 0) {
      constexpr auto kBytes = static_cast<int64_t>(sizeof(Scalar));
      use(TensorView{
          .data = array.data(),
          .type = DataTypeOf<Scalar>(),
          .dimensions = {{.size = array.rows(), .stride_bytes = array.rowStride() * kBytes},
                         {.size = array.cols(), .stride_bytes = array.colStride() * kBytes}}});
    } else {
      WithView(array.eval(), use);
    }
  } else if constexpr (EigenTensor<Array>) {
    using Traits = Eigen::internal::traits<Array>;
    constexpr auto kLayout = static_cast<int>(Traits::Layout);
    if constexpr (requires { array.data(), array.rank(); } && !kIsTensorRef<Array>) {
      use(DenseView(array.data(), array.dimensions(), Traits::NumDimensions,
                    kLayout == Eigen::RowMajor));
    } else {
      using Scalar = std::remove_const_t<typename Traits::Scalar>;
      WithView(Eigen::Tensor<Scalar, Traits::NumDimensions, kLayout, typename Traits::Index>(array),
               use);
    }
  } else {
    static_assert(
        std::ranges::contiguous_range<const Array>,
        "summaryd takes a span or another contiguous range, or an Eigen matrix or tensor");
    use(DenseView(std::ranges::data(array), std::array{std::ranges::size(array)}, 1, true));
  }
}

}  // namespace summaryd::internal
