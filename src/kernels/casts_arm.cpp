// Casts on 64-bit Arm, with NEON and, where the processor has it, the instruction that rounds to bfloat16.
// They give the same bits as the scalar loop.
#include "kernels/cast_formats.h"

#if defined(__aarch64__)

#include <arm_neon.h>

#include "os/os.h"

namespace ferry::detail::casts {
namespace {

template <typename Items>
Items load_items(const std::byte* in) {
  Items items;
  std::memcpy(&items, in, sizeof items);
  return items;
}

template <typename Items>
void store_items(std::byte* out, Items items) {
  std::memcpy(out, &items, sizeof items);
}

/// Loads four items of a format as float32, and stores four float32 values in that format.
template <typename Format>
struct Vector;

template <>
struct Vector<Float64> {
  static float32x4_t load(const std::byte* in) {
    return vcvt_high_f32_f64(vcvt_f32_f64(load_items<float64x2_t>(in)), load_items<float64x2_t>(in + 16));
  }
  static void store(std::byte* out, float32x4_t values) {
    store_items(out, vcvt_f64_f32(vget_low_f32(values)));
    store_items(out + 16, vcvt_high_f64_f32(values));
  }
};

template <>
struct Vector<Float64RoundedToOdd> {
  static float32x4_t load(const std::byte* in) {
    return vcvtx_high_f32_f64(vcvtx_f32_f64(load_items<float64x2_t>(in)), load_items<float64x2_t>(in + 16));
  }
};

template <>
struct Vector<Float32> {
  static float32x4_t load(const std::byte* in) { return load_items<float32x4_t>(in); }
  static void store(std::byte* out, float32x4_t values) { store_items(out, values); }
};

template <>
struct Vector<Float16> {
  static float32x4_t load(const std::byte* in) { return vcvt_f32_f16(load_items<float16x4_t>(in)); }
  static void store(std::byte* out, float32x4_t values) { store_items(out, vcvt_f16_f32(values)); }
};

template <std::uint16_t NaN>
struct Vector<BFloat16<NaN>> {
  static float32x4_t load(const std::byte* in) {
    return vreinterpretq_f32_u32(vshll_n_u16(load_items<uint16x4_t>(in), 16));
  }
  static void store(std::byte* out, float32x4_t values) {
    const uint32x4_t bits = vreinterpretq_u32_f32(values);
    const uint32x4_t odd = vshrq_n_u32(bits, 16) & vdupq_n_u32(1);
    store_rounded(out, values, vaddhn_u32(bits, odd + vdupq_n_u32(0x7FFF)));
  }
  static void store_rounded(std::byte* out, float32x4_t values, uint16x4_t rounded) {
    store_items(out, vbsl_u16(vmovn_u32(vceqq_f32(values, values)), rounded, vdup_n_u16(NaN)));
  }
};

template <typename From, typename To>
struct NeonLoop {
  static void run(const std::byte* in, std::byte* out, std::size_t count) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < count / 4; ++i) {
      Vector<To>::store(out, Vector<From>::load(in));
      in += 4 * sizeof(typename From::Item);
      out += 4 * sizeof(typename To::Item);
    }
    ScalarLoop<From, To>::run(in, out, count % 4);
  }
};

template <typename From, typename To>
struct Bf16Loop : NeonLoop<From, To> {};

template <typename From, std::uint16_t NaN>
struct Bf16Loop<From, BFloat16<NaN>> {
  [[gnu::target("+bf16")]] static void run(const std::byte* in, std::byte* out, std::size_t count) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < count / 4; ++i) {
      const float32x4_t values = Vector<From>::load(in);
      // GCC offers the intrinsic only to code that is compiled for Armv8.2.
      uint16x4_t rounded;
      asm("bfcvtn %0.4h, %1.4s" : "=w"(rounded) : "w"(values));
      Vector<BFloat16<NaN>>::store_rounded(out, values, rounded);
      in += 4 * sizeof(typename From::Item);
      out += sizeof rounded;
    }
    ScalarLoop<From, BFloat16<NaN>>::run(in, out, count % 4);
  }
};

}  // namespace

CastKernel tuned_cast(DType from, DType to) {
  static const bool has_bfloat16 = os::arm_features().bfloat16;
  return has_bfloat16 ? choose<Bf16Loop>(from, to) : choose<NeonLoop>(from, to);
}

}  // namespace ferry::detail::casts

#endif
