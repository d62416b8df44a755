/* decode_parts.cuh - the end of decode attention: a row's partial softmaxes become its result.
 *
 * Where several workers share a row, each leaves its part in memory. Those whose stretch ends
 * inside the row then each merge some columns of all parts, always in one order. A part is made of
 * packets that say themselves whether they have arrived, so it costs no fence and no counter.
 * Whoever reads a packet clears it.
 */
#pragma once

#include "kernels/cuda/attention/decode_ring.cuh"

constexpr uint32_t PARTS_AT_ONCE = 4;

/* A softmax in the making, for eight dimensions of one head. */
struct decode_part {
    float largest = NO_SCORE;
    float total = 0;
    octet sums = {};

    DEVICE_INLINE void merge(const decode_part &other)
    {
        float both = fmaxf(largest, other.largest);
        float mine = fast_exp2(largest - both), theirs = fast_exp2(other.largest - both);
        largest = both;
        total = mine * total + theirs * other.total;
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums.at[i] = mine * sums.at[i] + theirs * other.sums.at[i];
    }

    DEVICE_INLINE decode_part of_lane_xor(uint32_t bit) const
    {
        return {__shfl_xor_sync(ALL_LANES, largest, bit), __shfl_xor_sync(ALL_LANES, total, bit),
                octet_of_lane_xor(sums, bit)};
    }

    /* attended = the result, with any sink and gates. */
    template <typename T>
    DEVICE_INLINE void finish(const decode_arguments &work, uint32_t head, uint16_t *out) const
    {
        float sink = work.sinks ? fast_exp2(work.sinks[head] * LOG2_E - largest) : 0;
        octet result = {};
        add_scaled(result, sums, 1 / (total + sink));
        bool in_bf16 = work.batch.page.dtype == DTYPE_BF16;
        if (work.gated) {
            uint4 bits = load_if(true, out);
            octet gates = in_bf16 ? unpack<__nv_bfloat16>(bits) : unpack<__half>(bits);
#pragma unroll
            for (int i = 0; i < 8; i++)
                result.at[i] = __fdividef(result.at[i], 1 + __expf(-gates.at[i]));
        }
        *reinterpret_cast<uint4 *>(out) =
            in_bf16 ? pack<__nv_bfloat16>(result) : pack<__half>(result);
    }

    /* A packet has the logarithm of the sum of weights, never as zero bits, and the high 24 bits of
     * four means. */
    DEVICE_INLINE void send(uint4 *packets) const
    {
        float weight = total == 0 ? NO_SCORE : largest + __log2f(total);
        float scale = total == 0 ? 0 : 1 / total;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            auto mean = [&](int i) { return __float_as_uint(sums.at[4 * half + i] * scale); };
            asm volatile(
                "st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(packets + half),
                "r"(max(__float_as_uint(weight), 1U)), "r"(__byte_perm(mean(0), mean(3), 0x3215)),
                "r"(__byte_perm(mean(1), mean(3), 0x3216)),
                "r"(__byte_perm(mean(2), mean(3), 0x3217))
                : "memory");
        }
    }

    static DEVICE_INLINE decode_part of_packets(const uint4 (&packets)[2])
    {
        decode_part part = {__uint_as_float(packets[0].x), 1};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint4 bits = packets[half];
            float *means = part.sums.at + 4 * half;
            means[0] = __uint_as_float(bits.y);
            means[1] = __uint_as_float(bits.z);
            means[2] = __uint_as_float(bits.w);
            means[3] =
                __uint_as_float(__byte_perm(__byte_perm(bits.y, bits.z, 0x0400), bits.w, 0x4210));
        }
        return part;
    }
};

DEVICE_INLINE void poll_packet(uint4 &bits, const uint4 *packet)
{
    if (bits.x == 0)
        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                     : "l"(packet)
                     : "memory");
}

/* What one warp merges of a row. `spread` neighbouring lanes share the parts of an octet. */
struct merge_share {
    uint32_t first_slot;
    uint32_t parts;
    uint32_t first_octet; /* of the row */
    uint32_t octets;
    uint32_t spread;
    uint32_t row;

    template <typename T> DEVICE_INLINE void merge(const decode_arguments &work) const
    {
        const decode_line &line = work.line;
        uint32_t width = line.heads * line.head_dim, own = lane_id() & (spread - 1);
        uint32_t shift = __ffs(spread) - 1;
#pragma unroll 1
        for (uint32_t done = 0; done < octets; done += 32 >> shift) {
            uint32_t index = done + (lane_id() >> shift), column = 8 * (first_octet + index);
            uint32_t wanted = index < octets ? parts : 0;
            decode_part merged;
#pragma unroll 1
            for (uint32_t first = own; first < wanted; first += PARTS_AT_ONCE * spread) {
                auto packets_of = [&](uint32_t i) {
                    return reinterpret_cast<uint4 *>(line.part_sums) +
                           ((first_slot + first + i * spread) * width + column) / 4;
                };
                uint4 packets[PARTS_AT_ONCE][2];
#pragma unroll
                for (uint32_t i = 0; i < PARTS_AT_ONCE; i++)
                    packets[i][0] = packets[i][1] = {first + i * spread >= wanted, 0, 0, 0};
                for (;; __nanosleep(20)) {
                    bool arrived = true;
#pragma unroll
                    for (uint32_t i = 0; i < 2 * PARTS_AT_ONCE; i++)
                        poll_packet(packets[i / 2][i % 2], packets_of(i / 2) + i % 2);
#pragma unroll
                    for (uint32_t i = 0; i < 2 * PARTS_AT_ONCE; i++)
                        arrived &= packets[i / 2][i % 2].x != 0;
                    if (arrived)
                        break;
                }
#pragma unroll
                for (uint32_t i = 0; i < PARTS_AT_ONCE; i++) {
                    if (first + i * spread < wanted) {
                        merged.merge(decode_part::of_packets(packets[i]));
                        packets_of(i)[0] = packets_of(i)[1] = {};
                    }
                }
            }
#pragma unroll 1
            for (uint32_t bit = 1; bit < spread; bit *= 2)
                merged.merge(merged.of_lane_xor(bit));
            if (own == 0 && wanted)
                merged.finish<T>(work, column / line.head_dim,
                                 work.attended_RHD + uint64_t(row) * width + column);
        }
    }
};

/* For a worker whose stretch ends inside the row at `index` of the list. */
DEVICE_INLINE merge_share share_of_merge(const decode_line &line, uint32_t index, uint32_t worker,
                                         uint32_t each, uint32_t first_head, uint32_t heads)
{
    uint32_t first = line.first_run(index) / each;
    uint32_t mergers = (line.first_run(index + 1) - 1) / each - first;
    uint32_t all = heads * line.head_dim / 8, octets = (all + mergers - 1) / mergers;
    uint32_t skipped = min((worker - first) * octets, all), spread = 1;
    while (2 * spread * octets <= 32 && spread * PARTS_AT_ONCE <= mergers)
        spread *= 2;
    return {index + first,
            mergers + 1,
            first_head * line.head_dim / 8 + skipped,
            min(octets, all - skipped),
            spread,
            line.rows[index].row};
}
