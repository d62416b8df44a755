/* prepare.cu - what the delta rule needs of each chunk that doesn't depend on the state.
 *
 * A block convolves one chunk: q and k of a key head, or v of two value heads. The first kind goes
 * on to the reads and writes of each value head that uses its keys.
 */
#include "kernels/cuda/delta_net/tiles.cuh"

constexpr uint32_t PREPARE_WARPS = CHUNK / 8, SQUARES = CHUNK / 16;

struct prepare_memory {
    key_tiles tiles;
    uint16_t systems[2]
                    [CHUNK * CHUNK]; /* L, with inverses on the diagonal, of even and odd heads */
    uint16_t staged[PREPARE_WARPS][16 * CHUNK];
    float diagonal[SQUARES][16][20];
};

/* A warp has eight rows, and a lane eight channels of them. Calls take(row, values, whether it
 * exists). */
template <typename T, typename Take>
DEVICE_INLINE void convolve(const delta_arguments &work, const delta_chunk &chunk, uint32_t channel,
                            bool active, Take take)
{
    uint32_t first = 8 * warp_id(), rows = active ? chunk.rows : 0;
    uint32_t before = chunk.rows_before + first;
    octet taps[DELTA_TAPS], past[PAST_TAPS];
#pragma unroll
    for (int tap = 0; tap < DELTA_TAPS; tap++)
        taps[tap] =
            active && work.row_of_tap(tap) >= 0 ? load_octet(work.tap_at(tap, channel)) : octet{};

    await_inputs();
    uint4 inputs[PAST_TAPS + 8];
    const T *oldest =
        work.qkv.at<T>(chunk.first_row + first, channel) - PAST_TAPS * work.qkv.stride;
#pragma unroll
    for (uint32_t i = 0; i < PAST_TAPS + 8; i++)
        inputs[i] = load_if(before + i >= PAST_TAPS && first + i < rows + PAST_TAPS && active,
                            oldest + i * work.qkv.stride);
#pragma unroll
    for (int tap = 0; tap < PAST_TAPS; tap++)
        past[tap] = unpack<T>(inputs[tap]);
    if (active && before < PAST_TAPS) {
        const float *history = work.history_in(chunk.from, channel);
#pragma unroll
        for (int tap = 0; tap < PAST_TAPS; tap++)
            if (int kept = work.row_of_tap(tap) + before;
                history && kept >= 0 && before + tap < PAST_TAPS)
                past[tap] = load_octet(history + kept * CONV_CHANNELS);
    }

#pragma unroll
    for (uint32_t i = 0; i < 8; i++) {
        octet input = unpack<T>(inputs[PAST_TAPS + i]), sum = input;
#pragma unroll
        for (int j = 0; j < 8; j++) {
            sum.at[j] *= taps[PAST_TAPS].at[j];
#pragma unroll
            for (int tap = 0; tap < PAST_TAPS; tap++)
                sum.at[j] += taps[tap].at[j] * past[(i + tap) % PAST_TAPS].at[j];
            sum.at[j] = silu(sum.at[j]);
        }
        past[i % PAST_TAPS] = input;
        take(i, sum, first + i < rows);
    }
}

/* A head's decays and rates. Lane l has those of rows 2l and 2l + 1. */
struct chunk_gates {
    float2 logs; /* of the decay from the chunk's start */
    float2 rates;

    DEVICE_INLINE chunk_gates(const delta_arguments &work, const delta_chunk &chunk, uint32_t head)
    {
        auto at = [&](uint32_t row) {
            return row < chunk.rows
                       ? work.space.gates[(chunk.first_row + row) * work.params.value_heads + head]
                       : delta_gate{};
        };
        delta_gate even = at(2 * lane_id()), odd = at(2 * lane_id() + 1);
        rates = {even.rate, odd.rate};
        logs = {even.log2_decay, odd.log2_decay};
    }

    DEVICE_INLINE void accumulate()
    {
        float sum = logs.x + logs.y;
#pragma unroll
        for (uint32_t distance = 1; distance < 32; distance *= 2) {
            float earlier = __shfl_up_sync(ALL_LANES, sum, distance);
            sum += lane_id() >= distance ? earlier : 0;
        }
        logs = {sum - logs.y, sum};
    }

    /* Of an even row and the next. */
    static DEVICE_INLINE float2 pair_at(float2 values, uint32_t row)
    {
        return {__shfl_sync(ALL_LANES, values.x, row / 2),
                __shfl_sync(ALL_LANES, values.y, row / 2)};
    }

    static DEVICE_INLINE float one_at(float2 values, uint32_t row)
    {
        float2 pair = pair_at(values, row);
        return row % 2 ? pair.y : pair.x;
    }
};

/* Sixteen rows of a CHUNK x CHUNK matrix, which a warp has as squares in the order of mma's sums.
 */
using strip = float[SQUARES][8];

DEVICE_INLINE uint32_t row_in_strip(int element)
{
    return element % 4 / 2 * 8 + quad_id();
}

DEVICE_INLINE uint32_t column_in_strip(int square, int element)
{
    return 16 * square + element / 4 * 8 + 2 * lane_in_quad() + element % 2;
}

DEVICE_INLINE void store_square(uint16_t *strip_start, int square, uint4 values)
{
#pragma unroll
    for (int i = 0; i < 4; i++)
        *reinterpret_cast<uint32_t *>(
            strip_start + tile_index<CHUNK>(row_in_strip(2 * i), column_in_strip(square, 2 * i))) =
            word_of(values, i);
}

/* Through shared memory, so that whole lines are written. */
DEVICE_INLINE void write_strip(uint16_t *out, const strip &values, uint16_t *staged)
{
#pragma unroll
    for (int square = 0; square < SQUARES; square++)
        store_square(staged, square, as_operand(values[square]));
    __syncwarp();
#pragma unroll
    for (uint32_t i = lane_id(); i < 16 * CHUNK / 8; i += 32)
        reinterpret_cast<uint4 *>(out)[i] = reinterpret_cast<const uint4 *>(staged)[i];
    __syncwarp();
}

/* d(i, j) times the products for j <= i, or for L, b(i) times that for j < i. */
DEVICE_INLINE void decay_products(strip &out, const strip &products, const chunk_gates &gates,
                                  uint32_t own, bool is_system)
{
    float logs[2], factors[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        uint32_t row = 16 * own + row_in_strip(2 * i);
        logs[i] = gates.one_at(gates.logs, row);
        factors[i] = is_system ? gates.one_at(gates.rates, row) : 1;
    }
#pragma unroll
    for (int at = 0; at < 8 * SQUARES; at += 4) {
        float2 earlier = gates.pair_at(gates.logs, column_in_strip(at / 8, at % 8));
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int square = at / 8, element = at % 8 + i;
            bool counts =
                column_in_strip(square, element) + is_system <= 16 * own + row_in_strip(element);
            float decay = fast_exp2(logs[i / 2] - (i % 2 ? earlier.y : earlier.x));
            out[square][element] = counts ? factors[i / 2] * decay * products[square][element] : 0;
        }
    }
}

/* Stores the warp's strip of L. The square on the diagonal becomes the inverse of I + itself, by
 * forward substitution with a column in each lane. */
DEVICE_INLINE void store_system(uint16_t *system, const strip &values, uint32_t own,
                                float (&diagonal)[16][20])
{
    octet last = {};
#pragma unroll
    for (int square = 0; square < SQUARES; square++) {
        if (square < own)
            store_square(system + 16 * own * CHUNK, square, as_operand(values[square]));
#pragma unroll
        for (int i = 0; i < 8; i++)
            last.at[i] += square == own ? values[square][i] : 0; /* with no index into registers */
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        diagonal[row_in_strip(i)][column_in_strip(0, i)] = last.at[i];
    __syncwarp();

    float column[16];
#pragma unroll
    for (uint32_t i = 0; i < 16; i++) {
        column[i] = i == lane_id();
#pragma unroll
        for (uint32_t j = 0; j < 16; j++)
            if (j < i)
                column[i] -= diagonal[i][j] * column[j];
        if (lane_id() < 16)
            system[tile_index<CHUNK>(16 * own + i, 16 * own + lane_id())] =
                pack_pair<__half>(column[i], 0);
    }
}

/* Replaces a strip X with Y = X (I + L)^-1. Square by square from the right, Y(j) is
 * (X(j) - sum(Y(k) L(k, j) for k > j)) times the inverse on the diagonal. */
DEVICE_INLINE void solve(strip &values, const uint16_t *system, uint32_t own)
{
#pragma unroll
    for (int k = SQUARES - 1; k >= 0; k--) {
        if (k > own)
            continue;
        octet found = {};
        multiply_square<CHUNK, true>(found.at, as_operand(values[k]), system, 16 * k, 16 * k);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            values[k][i] = found.at[i];
            found.at[i] = -found.at[i];
        }
#pragma unroll
        for (int j = 0; j < SQUARES; j++)
            if (j < k)
                multiply_square<CHUNK, true>(values[j], as_operand(found.at), system, 16 * k,
                                             16 * j);
    }
}

DEVICE_INLINE void make_identity(strip &values, uint32_t own)
{
#pragma unroll
    for (int i = 0; i < 8 * SQUARES; i++)
        values[i / 8][i % 8] = column_in_strip(i / 8, i % 8) == 16 * own + row_in_strip(i % 8);
}

/* Multiplies columns by their rates and, for the writes, rows by the decay after them. */
DEVICE_INLINE void weigh(strip &values, const chunk_gates &gates, uint32_t own, bool are_writes)
{
    float whole = gates.one_at(gates.logs, CHUNK - 1), lasting[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        lasting[i] = are_writes
                         ? exp2f(whole - gates.one_at(gates.logs, 16 * own + row_in_strip(2 * i)))
                         : 1;
#pragma unroll
    for (int at = 0; at < 8 * SQUARES; at += 4) {
        float2 rates = gates.pair_at(gates.rates, column_in_strip(at / 8, at % 8));
#pragma unroll
        for (int i = 0; i < 4; i++)
            values[at / 8][at % 8 + i] *= lasting[i / 2] * (i % 2 ? rates.y : rates.x);
    }
}

/* The first four warps have a strip of L and then of the writes, and the others one of the reads.
 */
DEVICE_INLINE void prepare_rules(const delta_arguments &work, const delta_chunk &chunk,
                                 uint32_t key_head, prepare_memory &memory)
{
    uint32_t own = warp_id() % SQUARES, first_head = key_head * work.heads_per_key();
    bool writes = warp_id() < SQUARES;
    chunk_gates next(work, chunk, first_head);
    __syncthreads();

    strip products = {};
#pragma unroll 2
    for (uint32_t column = 0; column < DELTA_DIM; column += 16) {
        uint4 rows = load_square<DELTA_DIM>(writes ? memory.tiles.keys : memory.tiles.queries,
                                            16 * own, column);
#pragma unroll
        for (int square = 0; square < SQUARES; square++)
            if (square <= own)
                multiply_square<DELTA_DIM, false>(products[square], rows, memory.tiles.keys,
                                                  16 * square, column);
    }

#pragma unroll 1
    for (uint32_t head = first_head; head < first_head + work.heads_per_key(); head++) {
        rule_tiles &out = work.space.rules[blockIdx.y * work.params.value_heads + head];
        chunk_gates gates = next;
        next = chunk_gates(work, chunk, min(head + 1, work.params.value_heads - 1));
        gates.accumulate();
        if (warp_id() == SQUARES)
            reinterpret_cast<float2 *>(out.decays)[lane_id()] = {exp2f(gates.logs.x),
                                                                 exp2f(gates.logs.y)};

        strip values;
        decay_products(values, products, gates, own, writes);
        if (writes) {
            store_system(memory.systems[head % 2], values, own, memory.diagonal[own]);
            make_identity(values, own);
        }
        __syncthreads();
        solve(values, memory.systems[head % 2], own);
        weigh(values, gates, own, writes);
        write_strip((writes ? out.writes : out.reads) + 16 * own * CHUNK, values,
                    memory.staged[warp_id()]);
    }
}

/* The grid's y is the chunk. So blocks that mostly compute run beside those that mostly copy. */
template <typename T>
__global__ __launch_bounds__(32 * PREPARE_WARPS,
                             2) void delta_prepare(const __grid_constant__ delta_arguments work)
{
    extern __shared__ __align__(1024) char shared_memory[];
    auto &memory = *reinterpret_cast<prepare_memory *>(shared_memory);
    let_next_kernel_start();
    const delta_params &params = work.params;
    delta_chunk chunk = work.lists.chunks[blockIdx.y];
    bool has_keys = blockIdx.x < params.key_heads;
    uint32_t side = lane_id() / 16, column = lane_id() % 16 * 8, input = has_keys ? side : DELTA_V;
    uint32_t head = has_keys ? blockIdx.x : 2 * (blockIdx.x - params.key_heads) + side;
    uint32_t channel = work.first_channel(input, head) + column;
    bool active = column < work.dim_of(input) && head < params.value_heads;

    uint4 rows[8];
    convolve<T>(work, chunk, channel, active, [&](uint32_t row, octet values, bool exists) {
        if (has_keys) {
            float scale = rsqrtf(lanes_sum<1, 8>(sum_of_squares(values)) + LENGTH_EPSILON);
#pragma unroll
            for (float &value : values.at)
                value *= scale;
        }
        rows[row] = exists ? pack<__half>(values) : uint4{};
    });

    if (!has_keys) {
        transpose_octets(rows);
#pragma unroll
        for (uint32_t i = 0; i < 8 && head < params.value_heads; i++)
            *values_at(work, blockIdx.y, head, 8 * warp_id(), column + i) = rows[i];
        return;
    }
    key_tiles &out = work.space.keys[blockIdx.y * params.key_heads + head];
#pragma unroll
    for (uint32_t i = 0; i < 8; i++) {
        uint32_t at = tile_index<DELTA_DIM>(8 * warp_id() + i, column);
        *reinterpret_cast<uint4 *>((side ? out.keys : out.queries) + at) = rows[i];
        *reinterpret_cast<uint4 *>((side ? memory.tiles.keys : memory.tiles.queries) + at) =
            rows[i];
    }
    prepare_rules(work, chunk, head, memory);
}

void prepare_chunks(const struct pass &pass, const delta_arguments &work)
{
    uint32_t blocks = work.params.key_heads + divide_up(work.params.value_heads, 2);
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, delta_prepare<decltype(element)>,
               {dim3(blocks, pass.sizes.delta.chunks), 32 * PREPARE_WARPS, sizeof(prepare_memory)},
               work);
    });
}
