/* decode_merge.cu - the end of decode attention: each row's partial softmaxes become its result. */
#include "kernels/cuda/attention/decode.cuh"

constexpr uint32_t MERGE_THREADS = 128;
constexpr uint32_t PARTS_AT_ONCE = 4;

/* A softmax in the making, for eight dimensions of one head. */
struct partial {
    float largest = NO_SCORE;
    float total = 0;
    octet sums = {};

    /* Makes this score the one with weight 1. */
    DEVICE_INLINE void raise_to(float score)
    {
        float fade = fast_exp2(largest - score);
        largest = score;
        total *= fade;
#pragma unroll
        for (float &sum : sums.at)
            sum *= fade;
    }

    DEVICE_INLINE void merge(const partial (&parts)[PARTS_AT_ONCE])
    {
        float best = largest;
#pragma unroll
        for (const partial &part : parts)
            best = fmaxf(best, part.largest);
        raise_to(best);
#pragma unroll
        for (const partial &part : parts) {
            float weight = fast_exp2(part.largest - best);
            total += weight * part.total;
            add_scaled(sums, part.sums, weight);
        }
    }

    DEVICE_INLINE void merge_lanes(uint32_t lanes)
    {
        float best = largest;
#pragma unroll 1
        for (uint32_t bit = 1; bit < lanes; bit *= 2)
            best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, bit));
        raise_to(best);
#pragma unroll 1
        for (uint32_t bit = 1; bit < lanes; bit *= 2) {
            total += __shfl_xor_sync(ALL_LANES, total, bit);
            add_scaled(sums, octet_of_lane_xor(sums, bit));
        }
    }
};

/* `spread` neighbouring lanes share the parts of eight columns of a row. */
template <typename T>
__global__
__launch_bounds__(MERGE_THREADS) void merge_parts(const __grid_constant__ decode_line line,
                                                  uint32_t spread, const float *sinks, bool gated,
                                                  T *attended_RHD)
{
    let_next_kernel_start();
    uint32_t first_run = line.first_run(blockIdx.x), end_run = line.first_run(blockIdx.x + 1);
    if (first_run == end_run)
        return;
    uint32_t each = line.runs_for_each_worker(), width = line.heads * line.head_dim;
    uint32_t thread = blockIdx.y * MERGE_THREADS + threadIdx.x, own = thread % spread;
    uint32_t column = min(thread / spread * 8, width - 8), head = column / line.head_dim;
    uint32_t slot = blockIdx.x + first_run / each + own;
    uint32_t last_slot = blockIdx.x + (end_run - 1) / each;
    bool stores = own == 0 && thread / spread * 8 < width;
    T *out = attended_RHD + uint64_t(line.rows[blockIdx.x].row) * width + column;

    partial merged;
    if (sinks && own == 0)
        merged = {fmaxf(sinks[head] * LOG2_E, NO_SCORE), 1, {}};
    await_inputs();
    uint4 gates = load_if(gated && stores, out);
#pragma unroll 1
    for (; slot <= last_slot; slot += PARTS_AT_ONCE * spread) {
        partial parts[PARTS_AT_ONCE];
#pragma unroll
        for (uint32_t i = 0; i < PARTS_AT_ONCE; i++) {
            uint64_t at = slot + i * spread;
            if (at <= last_slot) {
                float2 scales = line.part_scales[at * line.heads + head];
                parts[i] = {scales.x, scales.y, load_octet(line.part_sums + at * width + column)};
            }
        }
        merged.merge(parts);
    }
    merged.merge_lanes(spread);

    float inverse = __fdividef(1, merged.total);
    octet gate = unpack<T>(gates);
#pragma unroll
    for (int i = 0; i < 8; i++)
        merged.sums.at[i] *= inverse;
    if (gated)
#pragma unroll
        for (int i = 0; i < 8; i++)
            merged.sums.at[i] = __fdividef(merged.sums.at[i], 1 + __expf(-gate.at[i]));
    if (stores)
        store_octet(out, merged.sums);
}

void merge_decode_parts(const struct pass &pass, const struct attention &attention,
                        const decode_line &line)
{
    uint32_t spread = 1;
    while (spread < 32 && spread * PARTS_AT_ONCE * line.count < line.workers)
        spread *= 2;
    uint32_t threads = line.heads * line.head_dim / 8 * spread;
    launch_shape shape = {dim3(line.count, divide_up(threads, MERGE_THREADS)), MERGE_THREADS};
    shape.carveout = GEMM_CARVEOUT;
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, merge_parts<decltype(element)>, shape, line, spread, attention.sinks,
               attention.params.gated, pass.space.attended);
    });
}
