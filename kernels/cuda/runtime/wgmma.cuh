/* wgmma.cuh - Hopper's asynchronous MMAs by a warp group: c (64 x N) += a b^T, over 32 bytes of
 * columns, for N in steps of 16. Warp w of the four has rows from 16w, and c[4j] to c[4j + 3] are
 * as in mma, for columns from 8j.
 */
#pragma once

#include "kernels/cuda/runtime/warp.cuh"

constexpr uint32_t WARP_GROUP_THREADS = 128;

/* Describes an operand in shared memory: rows of ROW_BYTES in TMA's swizzle of that width, with
 * `eight_rows_bytes` from one group of eight rows to the next. A transposed operand that is wider
 * than a row goes on 1,024 bytes later. Adding n to it moves its start by 16n bytes. */
template <int ROW_BYTES = 128>
DEVICE_INLINE uint64_t operand_at(const void *start, uint32_t eight_rows_bytes = 8 * ROW_BYTES)
{
    static_assert(ROW_BYTES == 128 || ROW_BYTES == 64 || ROW_BYTES == 32);
    constexpr uint64_t SWIZZLE = (ROW_BYTES == 128 ? 1ULL : ROW_BYTES == 64 ? 2 : 3) << 62;
    return SWIZZLE | uint64_t(eight_rows_bytes / 16) << 32 | 1024 / 16 << 16 |
           (shared_address(start) & 0x3ffff) / 16;
}

/* Keeps the compiler from moving uses of these registers across this point. It sees a wgmma change
 * them where it starts, and not where it is awaited. */
template <int COUNT, int SIZE> DEVICE_INLINE void pin(float (&sums)[SIZE])
{
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}

template <int COUNT> DEVICE_INLINE void pin(uint4 (&fragments)[COUNT])
{
#pragma unroll
    for (uint4 &a : fragments)
        asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

DEVICE_INLINE void wgmma_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE_INLINE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Until at most PENDING of the committed groups still run. */
template <int PENDING> DEVICE_INLINE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int N> struct wgmma;

/* The instruction names each of its N / 2 sums, and inline assembly has no loops. */
// clang-format off
#define EIGHT_SUMS(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), \
                      "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define SUMS_16 EIGHT_SUMS(0)
#define SUMS_32 SUMS_16, EIGHT_SUMS(8)
#define SUMS_48 SUMS_32, EIGHT_SUMS(16)
#define SUMS_64 SUMS_48, EIGHT_SUMS(24)
#define SUMS_80 SUMS_64, EIGHT_SUMS(32)
#define SUMS_96 SUMS_80, EIGHT_SUMS(40)
#define SUMS_112 SUMS_96, EIGHT_SUMS(48)
#define SUMS_128 SUMS_112, EIGHT_SUMS(56)
#define SUMS_144 SUMS_128, EIGHT_SUMS(64)
#define SUMS_160 SUMS_144, EIGHT_SUMS(72)
#define SUMS_176 SUMS_160, EIGHT_SUMS(80)
#define SUMS_192 SUMS_176, EIGHT_SUMS(88)
#define SUMS_208 SUMS_192, EIGHT_SUMS(96)
#define SUMS_224 SUMS_208, EIGHT_SUMS(104)
#define SUMS_240 SUMS_224, EIGHT_SUMS(112)
#define SUMS_256 SUMS_240, EIGHT_SUMS(120)

#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define WGMMA(N, form, operands, ...)                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N form " {" NAMES_##N "}, " operands ";"     \
                 : SUMS_##N : __VA_ARGS__)
#define WGMMA_16_BITS(N, ...)                                                                      \
    if constexpr (is_bf16<T>) WGMMA(N, "k16.f32.bf16.bf16", __VA_ARGS__);                          \
    else WGMMA(N, "k16.f32.f16.f16", __VA_ARGS__)

/* I0 to I6 number the operands that follow the sums. */
#define WGMMA_WIDTH(N, I0, I1, I2, I3, I4, I5, I6)                                                 \
    template <> struct wgmma<N> {                                                                  \
        template <typename T> static DEVICE_INLINE void shared(float *c, uint64_t a, uint64_t b)   \
        {                                                                                          \
            WGMMA_16_BITS(N, "%" #I0 ", %" #I1 ", 1, 1, 1, 0, 0", "l"(a), "l"(b));                 \
        }                                                                                          \
        template <int ADDS = 1>                                                                    \
        static DEVICE_INLINE void shared_fp8(float *c, uint64_t a, uint64_t b)                     \
        {                                                                                          \
            WGMMA(N, "k32.f32.e4m3.e4m3", "%" #I0 ", %" #I1 ", %" #I2 ", 1, 1", "l"(a), "l"(b),    \
                  "n"(ADDS));                                                                      \
        }                                                                                          \
        /* With `a` in registers, as for mma. */                                                   \
        template <typename T, int ADDS = 1, int TRANSPOSES_B = 0>                                  \
        static DEVICE_INLINE void registers(float *c, uint4 a, uint64_t b)                         \
        {                                                                                          \
            WGMMA_16_BITS(N, "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", %" #I5           \
                          ", 1, 1, %" #I6, "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b),         \
                          "n"(ADDS), "n"(TRANSPOSES_B));                                           \
        }                                                                                          \
    };

WGMMA_WIDTH(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA_WIDTH(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA_WIDTH(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA_WIDTH(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_WIDTH(80, 40, 41, 42, 43, 44, 45, 46)
WGMMA_WIDTH(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA_WIDTH(112, 56, 57, 58, 59, 60, 61, 62)
WGMMA_WIDTH(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_WIDTH(144, 72, 73, 74, 75, 76, 77, 78)
WGMMA_WIDTH(160, 80, 81, 82, 83, 84, 85, 86)
WGMMA_WIDTH(176, 88, 89, 90, 91, 92, 93, 94)
WGMMA_WIDTH(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA_WIDTH(208, 104, 105, 106, 107, 108, 109, 110)
WGMMA_WIDTH(224, 112, 113, 114, 115, 116, 117, 118)
WGMMA_WIDTH(240, 120, 121, 122, 123, 124, 125, 126)
WGMMA_WIDTH(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
