/* heads.cuh - the epilogue of q, k and v for heads of any kind, with one fragment in a thread.
 *
 * A head lies in a run of a block's threads, whose length is a power of two. A gate counts as a
 * head of its own.
 */
#pragma once

#include "kernels/cuda/epilogue/epilogue.cuh"

constexpr uint32_t HEAD_THREADS = 128; /* of a block */

inline uint32_t threads_for_head(uint32_t head_dim)
{
    uint32_t threads = 1;
    while (8 * threads < head_dim)
        threads *= 2;
    return threads;
}

/* How many blocks a row takes, when each thread has one fragment. */
inline uint32_t blocks_for_heads(const qkv_epilogue &qkv, uint32_t outputs)
{
    return divide_up(outputs / qkv.head_dim * qkv.head_threads, HEAD_THREADS);
}

/* This thread's first. */
DEVICE_INLINE uint32_t column_in_head(const qkv_epilogue &qkv)
{
    return 8 * (threadIdx.x & (qkv.head_threads - 1));
}

/* The threads of one head in one row, and what all of the row's heads have in common. Constructing
 * it needs nothing from earlier kernels. */
struct head_run {
    const qkv_epilogue &qkv;
    uint32_t row;
    uint32_t within;
    term_list terms;
    char *first_key;
    qkv_epilogue::rotation turn = {}; /* with the sines negated in the first of a pair */
    float growth = 1;

    DEVICE_INLINE head_run(const batch &batch, const qkv_epilogue &qkv, uint32_t row)
        : qkv(qkv), row(row), within(column_in_head(qkv)), terms(batch.rows[row].terms),
          first_key(qkv.kv.at<char>(batch, qkv.kv.slot_of_row(batch, row), KV_KEYS, 0))
    {
        uint32_t pairs = qkv.pairs;
        if (within < 2 * pairs && pairs % 8 == 0) {
            turn = qkv.rotation_at(row, pair_of(within));
            scale_by(turn.sines, within < pairs ? -1 : 1);
        } else if (within < 2 * pairs) {
#pragma unroll
            for (uint32_t i = 0, column = within; i < 8; i++, column++) {
                const float *cosine = qkv.cosines_of(row) + pair_of(column);
                turn.cosines.at[i] = column < 2 * pairs ? cosine[0] : 1;
                turn.sines.at[i] = column < pairs       ? -cosine[pairs]
                                   : column < 2 * pairs ? cosine[pairs]
                                                        : 0;
            }
        }
        if (qkv.growth.span)
            growth += qkv.growth.beta * logf(float(1 + batch.rows[row].position / qkv.growth.span));
    }

    DEVICE_INLINE uint32_t partner_of(uint32_t column) const
    {
        return column < qkv.pairs ? column + qkv.pairs : column - qkv.pairs;
    }

    DEVICE_INLINE uint32_t pair_of(uint32_t column) const
    {
        return column < qkv.pairs ? column : column - qkv.pairs;
    }

    /* The whole block calls these three. */
    DEVICE_INLINE void sync() const
    {
        if (qkv.head_threads > 32)
            __syncthreads();
        else
            __syncwarp();
    }

    template <typename Value, typename Combine>
    DEVICE_INLINE Value reduce(Value value, Combine combine) const
    {
        static_assert(MAX_HEAD_DIM <= 2 * 8 * 32, "a head lies in two warps at most");
        for (uint32_t bit = 1; bit < min(qkv.head_threads, 32U); bit *= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, bit));
        if (qkv.head_threads <= 32)
            return value;
        __shared__ Value of_warp[HEAD_THREADS / 32];
        if (lane_id() == 0)
            of_warp[warp_id()] = value;
        __syncthreads();
        value = combine(value, of_warp[warp_id() ^ 1]);
        __syncthreads();
        return value;
    }

    /* A pair can be any number of columns apart, so partners come through shared memory. */
    DEVICE_INLINE void rotate(octet &values, bool wanted) const
    {
        __shared__ float4 halves[2][HEAD_THREADS];
        const float *own = values.at;
        halves[0][threadIdx.x] = {own[0], own[1], own[2], own[3]};
        halves[1][threadIdx.x] = {own[4], own[5], own[6], own[7]};
        sync();
        if (wanted && within < 2 * qkv.pairs) {
            uint32_t first_thread = threadIdx.x - within / 8;
            octet partners;
            if (qkv.pairs % 8 == 0) {
                uint32_t thread = first_thread + partner_of(within) / 8;
                float4 low = halves[0][thread], high = halves[1][thread];
                partners = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
            } else {
#pragma unroll
                for (uint32_t i = 0; i < 8; i++) {
                    uint32_t partner = partner_of(within + i);
                    partners.at[i] = reinterpret_cast<const float *>(
                        &halves[partner / 4 % 2][first_thread + partner / 8])[partner % 4];
                }
            }
            multiply_by(values, turn.cosines);
            multiply_by(partners, turn.sines);
            add_scaled(values, partners);
        }
        sync();
    }
};

/* Where this thread's fragment lies, in one of a row's blocks. */
struct head_place {
    stacked_part part;
    uint32_t head;   /* these two within the part */
    uint32_t column; /* the part's width for a thread without a fragment */

    DEVICE_INLINE head_place(const qkv_epilogue &qkv, stacking widths, uint32_t outputs,
                             uint32_t block)
    {
        head = (block * HEAD_THREADS + threadIdx.x) >> (__ffs(qkv.head_threads) - 1);
        uint32_t dim = qkv.head_dim, within = column_in_head(qkv);
        bool exists = head * dim < outputs && within < dim;
        part = widths.part_at(min(head * dim, outputs - dim));
        if (part.index != SITE_Q)
            head -= (qkv.gates_RHD ? 2 : 1) * qkv.heads + (part.index - 1) * qkv.kv.kv_heads;
        column = exists ? head * dim + within : part.width;
    }

    DEVICE_INLINE bool exists() const
    {
        return column < part.width;
    }
};

/* What becomes of it. Constructing it needs nothing from earlier kernels. */
template <typename T> struct head_fragment {
    const struct batch &batch;
    const head_run &run;
    stacked_part part;
    uint32_t head;
    bool is_gate;
    bool is_normed;
    octet weights = {{1, 1, 1, 1, 1, 1, 1, 1}};
    char *target;

    DEVICE_INLINE head_fragment(const struct batch &batch, const head_run &run, head_place place)
        : batch(batch), run(run), part(place.part), head(place.head)
    {
        const qkv_epilogue &qkv = run.qkv;
        bool has_gates = part.index == SITE_Q && qkv.gates_RHD;
        is_gate = has_gates && head % 2;
        head >>= has_gates;
        target =
            part.index == SITE_Q
                ? qkv.in_heads<T>(is_gate ? qkv.gates_RHD : qkv.queries_RHD, run.row, head)
                : run.first_key + ((part.index - 1) * qkv.kv.kv_heads + head) * qkv.kv.head_bytes;

        struct norm norm = part.index == SITE_Q ? qkv.q_norm : qkv.k_norm;
        is_normed = part.index == SITE_V ? qkv.norms_values : norm.weight && !is_gate;
        if (place.exists() && is_normed && part.index != SITE_V)
            weights = norm_weights(batch, run.terms, norm, run.within);
    }

    DEVICE_INLINE void store(uint32_t site, char *to, const octet &values, bool wanted) const
    {
        octet fragments[] = {values};
        run.qkv.template store<T>(
            batch, run.row, site, head, to, run.within, fragments, wanted, [&](uint32_t size) {
                return run.reduce(size, [](uint32_t a, uint32_t b) { return max(a, b); });
            });
    }

    /* The whole block calls it. A thread without a fragment passes zeros. */
    DEVICE_INLINE void finish(octet values, bool wanted) const
    {
        const qkv_epilogue &qkv = run.qkv;
        float inverse_size = 1;
        if (qkv.q_norm.weight || qkv.k_norm.weight || qkv.norms_values) {
            float squares =
                run.reduce(sum_of_squares(values), [](float a, float b) { return a + b; });
            inverse_size = rsqrtf(squares / qkv.head_dim + qkv.epsilon);
        }
        if (qkv.keys_as_values) {
            octet same = values;
            scale_by(same, qkv.norms_values ? inverse_size : 1);
            store(SITE_V, target + qkv.kv.key_to_value_bytes(), same,
                  wanted && part.index == SITE_K);
        }
        if (is_normed)
            multiply_by(values, weights, inverse_size);
        if (qkv.pairs)
            run.rotate(values, part.index != SITE_V && !is_gate);
        if (qkv.growth.span && part.index == SITE_Q && !is_gate)
            scale_by(values, run.growth);
        store(part.index, target, values, wanted);
    }
};
