/* scan.cu - carries the state through a sequence's chunks, and leaves each chunk's results in place
 * of its values.
 *
 * Columns of a state don't mix, so a block of four warps has half of one head's. It works on the
 * transposes: then each product's sums are the next one's first operand, and stay in registers.
 * Quad g of warp w has columns 8g + 2w and the next. Hopper uses wgmma and has the next chunks on
 * their way, and other cards use mma.
 */
#include "kernels/cuda/delta_net/tiles.cuh"
#include "kernels/cuda/runtime/sm90.cuh"
#include "kernels/cuda/runtime/wgmma.cuh"

constexpr uint32_t HOPPER_STAGES = 3;

struct alignas(1024) scan_stage {
    key_tiles keys;
    rule_tiles rule;
    value_tile values;
};

enum product_kind {
    SETS,            /* c = a b' */
    ADDS,            /* c += a b' */
    ADDS_TRANSPOSED, /* c += a b */
};

/* For a tile b of WIDTH columns. It is only queued: await_products<N> waits until at most the last
 * N still run. */
template <product_kind KIND, int WIDTH, int SUMS, int STEPS>
DEVICE_INLINE void queue_product(float (&c)[SUMS], const uint4 (&a)[STEPS], const uint16_t *b)
{
    constexpr bool TRANSPOSED = KIND == ADDS_TRANSPOSED;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    uint64_t start = operand_at(b, 16 * WIDTH);
    if constexpr (KIND != SETS)
        pin<SUMS>(c);
    wgmma_begin();
    wgmma<2 * SUMS>::template registers<__half, KIND != SETS, TRANSPOSED>(c, a[0], start);
#pragma unroll
    for (int i = 1; i < STEPS; i++)
        wgmma<2 * SUMS>::template registers<__half, 1, TRANSPOSED>(
            c, a[i], start + (TRANSPOSED ? i * 2 * WIDTH : i / 4 * 64 + i % 4 * 2));
    wgmma_commit();
#else
#pragma unroll
    for (int i = 0; i < SUMS && KIND == SETS; i++)
        c[i] = 0;
#pragma unroll
    for (int i = 0; i < STEPS; i++)
#pragma unroll
        for (int j = 0; j < SUMS / 8; j++)
            multiply_square<WIDTH, TRANSPOSED>(c + 8 * j, a[i], b, 16 * (TRANSPOSED ? i : j),
                                               16 * (TRANSPOSED ? j : i));
#endif
}

template <int PENDING, int SUMS>
DEVICE_INLINE void await_products([[maybe_unused]] float (&c)[SUMS])
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    wgmma_wait<PENDING>();
    pin<SUMS>(c);
#endif
}

template <int STEPS>
DEVICE_INLINE void make_operands(uint4 (&a)[STEPS], const float (&c)[8 * STEPS])
{
#pragma unroll
    for (int i = 0; i < STEPS; i++)
        a[i] = as_operand(c + 8 * i);
    pin(a);
}

/* A chunk's tiles for this block, on their way through shared memory. */
struct chunk_ring {
    const delta_arguments &work;
    uint32_t chunks;
    scan_stage *stages;
    const key_tiles *keys; /* these three of the first chunk */
    const rule_tiles *rules;
    value_tile *values;

    DEVICE_INLINE value_tile &values_of(uint32_t turn) const
    {
        return values[turn * gridDim.x];
    }

    /* Calls copy(to, from) for each part of a stage. */
    template <typename Copy>
    DEVICE_INLINE void fill(scan_stage &stage, uint32_t turn, Copy copy) const
    {
        copy(stage.keys, keys[turn * work.params.key_heads]);
        copy(stage.rule, rules[turn * work.params.value_heads]);
        copy(stage.values, values_of(turn));
    }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    DEVICE_INLINE mbarrier &full(uint32_t turn) const
    {
        return reinterpret_cast<mbarrier *>(stages + HOPPER_STAGES)[turn % HOPPER_STAGES];
    }

    DEVICE_INLINE void ask_for(uint32_t turn) const
    {
        if (uniform_warp_id() != 0 || turn >= chunks || !is_elected())
            return;
        full(turn).arrive_expecting(sizeof(key_tiles) + sizeof(rule_tiles) + sizeof(value_tile));
        fill(stages[turn % HOPPER_STAGES], turn, [&](auto &to, const auto &from) {
            tma_copy(&to, &from, sizeof to, full(turn), evict_normal());
        });
    }

    DEVICE_INLINE void start() const
    {
        for (uint32_t turn = 0; turn < HOPPER_STAGES && threadIdx.x == 0; turn++)
            full(turn).start(1);
        publish_shared_writes();
        __syncthreads();
        await_inputs();
        for (uint32_t turn = 0; turn + 1 < HOPPER_STAGES; turn++)
            ask_for(turn);
    }

    DEVICE_INLINE scan_stage &await(uint32_t turn) const
    {
        full(turn).await(turn / HOPPER_STAGES);
        return stages[turn % HOPPER_STAGES];
    }

    /* Refills the stage of the turn before. */
    DEVICE_INLINE void look_ahead(uint32_t turn) const
    {
        __syncthreads();
        ask_for(turn + HOPPER_STAGES - 1);
    }
#else
    DEVICE_INLINE void start() const
    {
        await_inputs();
    }

    DEVICE_INLINE scan_stage &await(uint32_t turn) const
    {
        __syncthreads();
        fill(*stages, turn, [](auto &to, const auto &from) {
#pragma unroll 8
            for (uint32_t i = threadIdx.x; i < sizeof to / sizeof(uint4); i += WARP_GROUP_THREADS)
                reinterpret_cast<uint4 *>(&to)[i] = reinterpret_cast<const uint4 *>(&from)[i];
        });
        __syncthreads();
        return *stages;
    }

    DEVICE_INLINE void look_ahead(uint32_t) const
    {
    }
#endif
};

DEVICE_INLINE uint32_t own_column()
{
    return 8 * quad_id() + 2 * warp_id();
}

/* Calls visit(the sums of the lane's two columns, their place in the matrix) for each of its keys.
 */
template <typename Visit>
DEVICE_INLINE void along_state(const delta_params &params, float (&state)[DELTA_DIM / 2],
                               Visit visit)
{
    uint32_t column = blockIdx.x % 2 * 64 + own_column();
#pragma unroll
    for (int i = 0; i < DELTA_DIM / 4; i++) {
        uint32_t key = i / 2 * 8 + 2 * lane_in_quad() + i % 2;
        if (key < params.key_dim && column < params.value_dim)
            visit(state[i / 2 * 4 + i % 2], state[i / 2 * 4 + i % 2 + 2],
                  key * params.value_dim + column);
    }
}

/* Sums 2i and 2i + 1 of a lane are for two neighbouring rows, which are this word of a value tile.
 */
DEVICE_INLINE uint32_t *pair_in(value_tile &tile, int i)
{
    uint16_t *first = tile.values + value_index(2 * lane_in_quad(), own_column());
    return reinterpret_cast<uint32_t *>(first + value_index(i / 2 * 8, i % 2));
}

DEVICE_INLINE void scan_chunk(float (&state)[DELTA_DIM / 2], const chunk_ring &ring, uint32_t turn)
{
    uint4 before[DELTA_DIM / 16], errors[CHUNK / 16], changes[CHUNK / 16];
    float recalled[CHUNK / 2], results[CHUNK / 2], written[CHUNK / 2];
    make_operands(before, state);
    scan_stage &stage = ring.await(turn);
    const rule_tiles &rule = stage.rule;
    queue_product<SETS, DELTA_DIM>(recalled, before, stage.keys.keys);
    float2 decays[CHUNK / 8];
    uint32_t pairs[CHUNK / 4];
#pragma unroll
    for (int i = 0; i < CHUNK / 4; i++) {
        decays[i / 2] = reinterpret_cast<const float2 *>(rule.decays)[i / 2 * 4 + lane_in_quad()];
        pairs[i] = *pair_in(stage.values, i);
    }
    queue_product<SETS, DELTA_DIM>(results, before, stage.keys.queries);
    ring.look_ahead(turn);

    await_products<1>(recalled);
    float sums[CHUNK / 2];
#pragma unroll
    for (int i = 0; i < CHUNK / 4; i++) {
        float2 values = unpack_pair<__half>(pairs[i]);
        sums[2 * i] = values.x - decays[i / 2].x * recalled[2 * i];
        sums[2 * i + 1] = values.y - decays[i / 2].y * recalled[2 * i + 1];
    }
    make_operands(errors, sums);
    queue_product<SETS, CHUNK>(written, errors, rule.writes);

    await_products<1>(results);
#pragma unroll
    for (int i = 0; i < CHUNK / 4; i++) {
        results[2 * i] *= decays[i / 2].x;
        results[2 * i + 1] *= decays[i / 2].y;
    }
    queue_product<ADDS, CHUNK>(results, errors, rule.reads);
#pragma unroll
    for (float &value : state)
        value *= rule.decays[CHUNK - 1];

    await_products<1>(written);
    make_operands(changes, written);
    queue_product<ADDS_TRANSPOSED, DELTA_DIM>(state, changes, stage.keys.keys);

    await_products<1>(results);
#pragma unroll
    for (int i = 0; i < CHUNK / 4; i++)
        *pair_in(ring.values_of(turn), i) = pack_pair<__half>(results[2 * i], results[2 * i + 1]);
    await_products<0>(state);
}

/* The grid's x is the half of a value head, and its y the sequence. */
__global__ __launch_bounds__(WARP_GROUP_THREADS,
                             1) void delta_scan(const __grid_constant__ delta_arguments work)
{
    extern __shared__ __align__(1024) char shared_memory[];
    const chunked_sequence &sequence = work.lists.chunked[blockIdx.y];
    uint32_t head = blockIdx.x / 2, chunk = sequence.first_chunk;
    chunk_ring ring = {work,
                       sequence.chunks,
                       reinterpret_cast<scan_stage *>(shared_memory),
                       work.space.keys + chunk * work.params.key_heads +
                           head / work.heads_per_key(),
                       work.space.rules + chunk * work.params.value_heads + head,
                       work.space.values + chunk * gridDim.x + blockIdx.x};
    float state[DELTA_DIM / 2] = {};
    if (const float *matrix = work.matrix_in(sequence.spans.items[0].from, head))
        along_state(work.params, state, [&](float &first, float &second, uint32_t at) {
            float2 pair = *reinterpret_cast<const float2 *>(matrix + at);
            first = pair.x;
            second = pair.y;
        });

    ring.start();
    let_next_kernel_start(); /* only now, so that it can take this kernel's inputs for ready */
    for (uint32_t i = 0, turn = 0; i < sequence.spans.count; i++) {
        step_span span = sequence.spans.items[i];
        float *matrix = work.matrix_in(span.to, head);
#pragma unroll 1
        for (uint32_t done = 0; done < span.rows; done += CHUNK)
            scan_chunk(state, ring, turn++);
        along_state(work.params, state, [&](float first, float second, uint32_t at) {
            *reinterpret_cast<float2 *>(matrix + at) = {first, second};
        });
    }
}

void scan_chunks(const struct pass &pass, const delta_arguments &work)
{
    uint32_t shared_bytes = pass.card().is_hopper
                                ? HOPPER_STAGES * (sizeof(scan_stage) + sizeof(mbarrier))
                                : sizeof(scan_stage);
    launch(pass.device, delta_scan,
           {dim3(2 * work.params.value_heads, pass.sizes.delta.chunked), WARP_GROUP_THREADS,
            shared_bytes},
           work);
}
