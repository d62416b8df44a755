/* grouped.cu - a mixture's experts, where each has many slots.
 *
 * They run in the fused GEMM, as a dense MLP does, with slots for rows. What the host works out for
 * rows is here listed on the device: each expert's tiles, and in each tile the segment bands and
 * their pieces. Where in those two lists a band lands is up to chance, and changes no result.
 */
#include "kernels/cuda/gemm/job.cuh"

constexpr uint32_t LISTING_WARPS = 8;

/* What the blocks of list_tiles share out. All are 0 between kernels. */
struct list_counters {
    uint32_t bands;
    uint32_t pieces;
    uint32_t low_rows;
    uint32_t blocks_done;
};

struct list_arguments {
    struct batch batch;
    const segment_band *row_bands; /* the step's own */
    const uint32_t *first_slots;
    const uint32_t *slot_rows;
    const expert_choice *choices;
    grouped_lists lists;
    list_counters *counters;
    uint32_t tile_rows;
    uint32_t height_unit;
    uint32_t piece_rows;
};

/* An expert's slots, in tiles that are about equally high. */
struct expert_cut {
    uint32_t first;
    uint32_t end;
    uint32_t tiles;
    uint32_t height;

    DEVICE_INLINE expert_cut(const list_arguments &work, uint32_t expert)
        : first(work.first_slots[expert]), end(work.first_slots[expert + 1]),
          tiles((end - first + work.tile_rows - 1) / work.tile_rows)
    {
        uint32_t unit = max(tiles, 1) * work.height_unit;
        height = (end - first + unit - 1) / unit * work.height_unit;
    }
};

/* The tile's first slot with this row or a later one. */
DEVICE_INLINE uint32_t first_slot_from(const list_arguments &work, const expert_tile &tile,
                                       uint32_t row)
{
    uint32_t first = tile.first_slot, end = first + tile.slots;
    while (first < end) {
        uint32_t middle = (first + end) / 2;
        if (work.slot_rows[middle] < row)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

/* One of the step's segment bands, for those of its rows that have a slot in the tile. */
DEVICE_INLINE segment_band band_in_tile(const list_arguments &work, const expert_tile &tile,
                                        uint32_t index, uint32_t end)
{
    if (index >= end)
        return {};
    segment_band band = work.row_bands[index];
    band.gathers = work.batch.rows[band.first_row].first_segment_band == index;
    band.module_offset = tile.expert * EXPERT_SITES;
    uint32_t end_slot = first_slot_from(work, tile, band.first_row + band.rows);
    band.first_row = first_slot_from(work, tile, band.first_row);
    band.rows = end_slot - band.first_row;
    return band;
}

/* Takes `count` from a counter for each lane, in the lanes' order, and returns the first. */
DEVICE_INLINE uint32_t take_in_turn(uint32_t *counter, uint32_t count)
{
    uint32_t through = count;
    for (uint32_t back = 1; back < 32; back *= 2) {
        uint32_t earlier = __shfl_up_sync(ALL_LANES, through, back);
        through += lane_id() >= back ? earlier : 0;
    }
    uint32_t first = lane_id() == 31 ? atomicAdd(counter, through) : 0;
    return __shfl_sync(ALL_LANES, first, 31) + through - count;
}

/* One warp counts the tile's bands, and then lists them. */
DEVICE_INLINE void list_tile_bands(const list_arguments &work, expert_tile &tile)
{
    const cuda_row *rows = work.batch.rows;
    const cuda_row &last = rows[work.slot_rows[tile.first_slot + tile.slots - 1]];
    uint32_t first = rows[work.slot_rows[tile.first_slot]].first_segment_band,
             end = last.first_segment_band + last.bands;
    for (uint32_t at = first; at < end; at += 32)
        tile.bands += __popc(
            __ballot_sync(ALL_LANES, band_in_tile(work, tile, at + lane_id(), end).rows > 0));
    uint32_t listed = lane_id() == 0 ? atomicAdd(&work.counters->bands, tile.bands) : 0;
    tile.first_band = listed = __shfl_sync(ALL_LANES, listed, 0);

    for (uint32_t at = first; at < end; at += 32) {
        segment_band band = band_in_tile(work, tile, at + lane_id(), end);
        uint32_t present = __ballot_sync(ALL_LANES, band.rows > 0);
        uint32_t piece = take_in_turn(&work.counters->pieces,
                                      (band.rows + work.piece_rows - 1) / work.piece_rows);
        band.first_low = take_in_turn(&work.counters->low_rows, band.rows);
        if (band.rows > 0)
            work.lists.bands[listed + __popc(present & ((1U << lane_id()) - 1))] = band;
        listed += __popc(present);
        list_pieces(band, work.piece_rows, work.lists.pieces + piece);
    }
}

/* A block has an expert. The highest tiles come first, so that those of a wave take equally long.
 */
__global__ __launch_bounds__(32 * LISTING_WARPS) void list_tiles(
    const __grid_constant__ list_arguments work)
{
    await_inputs();
    uint32_t expert = blockIdx.x, before = 0, total = 0;
    expert_cut own(work, expert);
    for (uint32_t other = lane_id(); other < gridDim.x; other += 32) {
        expert_cut cut(work, other);
        bool is_before = cut.height > own.height || (cut.height == own.height && other < expert);
        before += is_before ? cut.tiles : 0;
        total += cut.tiles;
    }
    before = __reduce_add_sync(ALL_LANES, before);
    total = __reduce_add_sync(ALL_LANES, total);

    uint32_t swath = SWATH_ROWS / work.tile_rows;
    for (uint32_t i = warp_id(); i < own.tiles; i += LISTING_WARPS) {
        uint32_t first = own.first + i * own.height, above = i / swath * swath;
        expert_tile tile = {first,          min(own.end - first, own.height), expert, 0, 0,
                            before + above, min(own.tiles - above, swath)};
        list_tile_bands(work, tile);
        if (lane_id() == 0)
            work.lists.tiles[before + i] = tile;
    }
    if (arrives_last(&work.counters->blocks_done, gridDim.x) && threadIdx.x == 0) {
        *work.lists.counts = {total, __ldcg(&work.counters->pieces)};
        *work.counters = {};
    }
}

/* A warp copies a row to each of its slots, unless shrink_slots reads it, and so does that itself.
 */
__global__ __launch_bounds__(32 * LISTING_WARPS) void scatter_rows(
    const __grid_constant__ list_arguments work, const uint4 *x_RH, uint4 *routed_SH)
{
    constexpr uint32_t AT_ONCE = 4;
    let_next_kernel_start();
    uint32_t row = blockIdx.x * LISTING_WARPS + warp_id(), active = work.batch.shape.active_experts;
    uint64_t octets = work.batch.shape.hidden / 8;
    if (row >= work.batch.header->rows ||
        (work.piece_rows == LONG_PIECE_ROWS && work.batch.rows[row].bands > 0))
        return;
    for (uint32_t first = lane_id(); first < octets; first += 32 * AT_ONCE) {
        uint4 values[AT_ONCE];
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++)
            values[i] = load_if(first + 32 * i < octets, x_RH + row * octets + first + 32 * i);
        for (uint32_t turn = 0; turn < active; turn++) {
            uint4 *to = routed_SH + work.choices[row * active + turn].slot * octets + first;
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++)
                if (first + 32 * i < octets)
                    to[32 * i] = values[i];
        }
    }
}

/* shrink_slots needs a piece for each of its blocks, while shrink_segments can share one out. */
static bool has_long_pieces(const struct pass &pass)
{
    uint32_t pieces = routed_slots(pass) / LONG_PIECE_ROWS + pass.config().shape.experts / 2;
    return pieces >= pass.card().multiprocessors;
}

/* Runs one projection of all experts, for which `job` is the first one's. */
static void project(const struct pass &pass, gemm_job job, const projection &next_expert,
                    gemm_choice choice, const void *x_by_row)
{
    job.grouped = true;
    job.rows = routed_slots(pass);
    job.expert_bytes =
        static_cast<char *>(next_expert.weight.data) - static_cast<char *>(job.weight->data);
    job.bias_stride = next_expert.bias - job.bias;
    if (job.bands > 0 && has_long_pieces(pass))
        shrink_slots(pass, job, x_by_row);
    else if (job.bands > 0)
        shrink_segments(pass, job);
    fused_gemm(pass, job, ordered_input(pass, job), choice);
}

static gemm_choice choice_for(const struct pass &pass, const mlp *experts)
{
    return choose_grouped(routed_slots(pass), pass.config().shape.experts,
                          experts->down.weight.columns,
                          experts->gate_up.weight.quant.kind != QUANT_NONE, pass.card());
}

bool takes_grouped(const struct pass &pass, const mlp *experts)
{

    return choice_for(pass, experts).kernel == GEMM_FUSED;
}

void grouped_experts(const struct pass &pass, const mlp *experts, const void *x)
{
    const cuda_workspace &space = pass.space;
    uint32_t count = pass.config().shape.experts;
    gemm_choice choice = choice_for(pass, experts);
    bool dequantizes = experts->gate_up.weight.quant.kind != QUANT_NONE;
    list_arguments work = {pass.batch,
                           space.metadata.all.segment_bands,
                           space.routing.first_slots,
                           space.routing.slot_rows,
                           space.routing.choices,
                           space.grouped,
                           reinterpret_cast<list_counters *>(space.low_parts_done),
                           choice.tile_rows,
                           dequantizes ? 32U : 16U,
                           has_long_pieces(pass) ? LONG_PIECE_ROWS : PIECE_ROWS};
    launch(pass.device, list_tiles, {count, 32 * LISTING_WARPS}, work);

    /* Later kernels read the lists before they wait, so none of them may start before this. */
    launch_shape shape = {uint32_t(divide_up(pass.sizes.rows, LISTING_WARPS)), 32 * LISTING_WARPS};
    shape.overlaps = false;
    launch(pass.device, scatter_rows, shape, work, static_cast<const uint4 *>(x),
           static_cast<uint4 *>(space.gemm_output));

    const mlp &next = experts[count > 1];
    project(pass, gate_up_job(pass, ROLE_GATE_UP, *experts, space.gemm_output), next.gate_up,
            choice, x);
    project(pass, job_for(pass, ROLE_RESIDUAL, experts->down, space.activated), next.down, choice,
            nullptr);
}
