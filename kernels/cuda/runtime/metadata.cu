/* metadata.cu - cuts a step into the lists of struct step_metadata, and brings them to the device.
 *
 * A kernel fetches them from page-locked memory. A copy would do the same, but it would queue on
 * the copy engine behind any adapter that is being swapped in.
 */
#include <string.h>

#include "kernels/cuda/runtime/decode_runs.cuh"
#include "kernels/cuda/runtime/pages.cuh"

/* The used beginnings of the metadata's arrays, in units of 16 bytes from the metadata's start. */
struct span_list {
    struct {
        uint32_t first;
        uint32_t count;
    } spans[28];
    uint32_t count;
    uint32_t longest;

    template <typename Item> void add(const step_metadata &staged, const Item *items, uint64_t used)
    {
        auto first = uint32_t(reinterpret_cast<const uint4 *>(items) -
                              reinterpret_cast<const uint4 *>(staged.all.header));
        auto length = uint32_t(divide_up(used * sizeof(Item), sizeof(uint4)));
        if (length > 0)
            spans[count++] = {first, length};
        longest = std::max(longest, length);
    }
};

__global__ void fetch(const __grid_constant__ span_list list, const uint4 *staged, uint4 *metadata)
{
    const auto [first, count] = list.spans[blockIdx.y];
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        metadata[first + i] = staged[first + i];
}

static void send(struct device *device, const span_list &list)
{
    launch_shape shape = {dim3(std::min<uint32_t>(divide_up(list.longest, 256), 64), list.count),
                          256};
    shape.overlaps = false;
    launch(device, fetch, shape, list, reinterpret_cast<const uint4 *>(device->staged.all.header),
           reinterpret_cast<uint4 *>(device->space.metadata.all.header));
}

struct rope_tables {
    rope_table tables[MAX_ROPES];
    float *rotations[MAX_ROPES];
};

/* Each row's cosines and sines, which all layers share. One block for each row. */
__global__ void tabulate_rotations(const cuda_row *rows, const __grid_constant__ rope_tables ropes)
{
    const cuda_row &row = rows[blockIdx.x];
#pragma unroll 1
    for (uint32_t i = 0; i < MAX_ROPES; i++) {
        const rope_table &rope = ropes.tables[row.is_long ? 1 : i];
        if (threadIdx.x >= rope.pairs)
            continue;
        float sine, cosine, *out = ropes.rotations[i] + blockIdx.x * 2 * rope.pairs + threadIdx.x;
        sincosf(float(row.position) * rope.frequencies[threadIdx.x], &sine, &cosine);
        out[0] = cosine * rope.scale;
        out[rope.pairs] = sine * rope.scale;
    }
}

static void add_rows(span_list &list, const step_metadata &staged, const row_metadata &own,
                     const launch_sizes &launched, uint32_t segment_bands)
{
    list.add(staged, own.header, 1);
    list.add(staged, own.rows, launched.rows);
    list.add(staged, own.lists.blocks, launched.row_blocks);
    list.add(staged, own.lists.bands, own.header->row_bands);
    list.add(staged, own.segment_bands, segment_bands);
    list.add(staged, own.pieces, own.header->pieces);
}

static void send_forward(struct device *device, const step_counts &counts,
                         const launch_sizes &sizes, uint32_t segment_bands)
{
    const step_metadata &staged = device->staged;
    span_list list = {};
    add_rows(list, staged, staged.all, sizes, segment_bands);
    list.add(staged, staged.terms, counts.terms);
    list.add(staged, staged.page_ids, counts.page_ids);
    list.add(staged, staged.delta.recurrent, sizes.delta.recurrent);
    list.add(staged, staged.delta.chunked, sizes.delta.chunked);
    list.add(staged, staged.delta.chunks, sizes.delta.chunks);
    list.add(staged, staged.by_output.blocks, sizes.output_blocks);
    list.add(staged, staged.by_output.bands, staged.all.header->output_bands);
    list.add(staged, staged.output_rows, counts.outputs);
    if (sizes.outputs < sizes.rows)
        add_rows(list, staged, staged.kept, device->kept_sizes, device->kept_sizes.segment_bands);
    list.add(staged, staged.decode_rows, sizes.decode_rows + 1);
    list.add(staged, staged.prefill_parts, sizes.prefill_parts);
    send(device, list);

    const rope_table *tables = device->config.ropes;
    float *const *rotations = device->space.rotations;
    launch_shape shape = {sizes.rows, std::max({tables[0].pairs, tables[1].pairs, 1U})};
    shape.overlaps = false;
    launch(device, tabulate_rotations, shape, device->space.metadata.all.rows,
           rope_tables{{tables[0], tables[1]}, {rotations[0], rotations[1]}});
}

kv_lists kv_lists_of(const struct device *device, const step_sequence &sequence)
{
    const cache_shape *cache = &device->config.cache.shape;
    kv_lists lists = {};
    uint32_t first_page_id = sequence.first_page_id;
    for (cache_group group : {CACHE_FULL, CACHE_WINDOW}) {
        uint32_t unlisted = cache_first_block(cache, group, sequence.position);
        lists.origins[group] = first_page_id - unlisted * cache->block_pages[group];
        first_page_id += cache_step_pages(cache, group, sequence.position, sequence.rows);
    }
    return lists;
}

static void place_row(const cache_shape &cache, const step *step, kv_lists pages, cuda_row &row)
{
    uint32_t block = row.position / cache.block_tokens;
    row.token_in_block = row.position % cache.block_tokens;
    for (int group = 0; group < KV_GROUPS; group++) {
        uint32_t first_page_id = pages.origins[group] + block * cache.block_pages[group];
        if (cache.block_pages[group])
            row.blocks[group] = {first_page_id, step->page_ids[first_page_id]};
    }
}

static void list_rows(const struct device *device, const step *step, launch_sizes &sizes)
{
    cuda_row *rows = device->staged.all.rows;
    for (uint32_t i = 0; i < step->counts->sequences; i++) {
        const step_sequence &sequence = step->sequences[i];
        kv_lists pages = kv_lists_of(device, sequence);
        for (uint32_t j = 0; j < sequence.rows; j++) {
            cuda_row &row = rows[sequence.first_row + j];
            row = {};
            row.token = step->tokens[sequence.first_row + j];
            row.position = sequence.position + j;
            row.is_long = device->config.limits.short_context && step->is_long[i];
            place_row(device->config.cache.shape, step, pages, row);
        }
    }
    for (uint32_t i = 0; i < step->counts->segments; i++) {
        const step_segment &segment = step->segments[i];
        term_list terms = {segment.first_term, segment.terms, 0};
        for (uint32_t j = 0; j < terms.count; j++)
            terms.features |= step->terms[terms.first + j].features;
        for (uint32_t j = 0; j < segment.rows; j++)
            rows[segment.first_row + j].terms = terms;
        sizes.features |= terms.features;
    }
}

/* Cuts `rows` rows into blocks and bands. terms_of(row) gives a row's adapters, and only blocks
 * with all of the `required` features are listed. */
template <typename TermsOf>
static void list_blocks(const step *step, uint32_t rows, uint32_t block_rows, uint32_t required,
                        TermsOf terms_of, lora_lists lists, uint32_t &blocks, uint32_t &bands)
{
    for (uint32_t first = 0, height = 0; first < rows; first += height) {
        term_list terms = terms_of(first);
        for (height = 1; height < block_rows && first + height < rows; height++)
            if (!same_terms(terms_of(first + height), terms))
                break;
        if ((terms.features & required) != required)
            continue;

        row_block &block = lists.blocks[blocks++];
        const step_term *own = step->terms + terms.first;
        block = {first, height, bands, 0, terms, terms.count ? own[terms.count - 1].vocab : 0};
        block.bands = list_bands(block, own, lists.bands + bands);
        bands += block.bands;
    }
}

/* In a small step, a sequence with a few rows, as when it has a draft, is taken row by row. That
 * spreads its context over the card, and lets the step replay a graph. */
bool decodes(const struct device *device, const step *step, const step_sequence &sequence)
{
    uint32_t most_rows = std::min<uint32_t>(STREAMED_ROWS, device->config.limits.sequences);
    return sequence.rows == 1 ||
           (sequence.rows <= MOST_DECODED_ROWS && step->counts->rows <= most_rows);
}

/* The entry after the last has the runs of all rows. */
static void list_decode(const struct device *device, const step *step, launch_sizes &sizes)
{
    decode_row *rows = device->staged.decode_rows;
    const run_layout layout(device->config.cache.shape.block_tokens);
    uint32_t runs = 0, windowed_runs = 0, window = device->config.cache.shape.window;
    for (uint32_t i = 0; i < step->counts->sequences; i++) {
        const step_sequence &sequence = step->sequences[i];
        for (uint32_t j = 0; j < sequence.rows && decodes(device, step, sequence); j++) {
            uint32_t length = sequence.position + j + 1;
            rows[sizes.decode_rows++] = {sequence.first_row + j,
                                         length,
                                         sequence.position,
                                         kv_lists_of(device, sequence),
                                         {runs, windowed_runs}};
            runs += layout.runs(length, 0);
            windowed_runs += layout.runs(length, window);
        }
    }
    rows[sizes.decode_rows] = {0, 0, 0, {}, {runs, windowed_runs}};
}

/* With more rows to an adapter, tensor cores that read its B once are faster. Not so
 * with few rows in all, where only waits and launches count. */
static bool is_rowwise(const struct device *device, const launch_sizes &sizes)
{
    constexpr uint32_t FEW_ROWS = 32;
    return device->card.is_hopper && sizes.rows <= MOST_ROWWISE_ROWS &&
           sizes.deep_rows <= MOST_DEEP_ROWS &&
           (sizes.rows <= FEW_ROWS || sizes.row_bands == 0 || sizes.row_bands > sizes.rows / 4) &&
           device->config.shape.hidden <= MOST_ROWWISE_HIDDEN;
}

/* Lists the bands of each run of rows with the same adapters. */
static void list_segments(const step *step, const row_metadata &metadata, launch_sizes &sizes)
{
    uint32_t low_rows = 0;
    for (uint32_t first = 0, end = 0; first < sizes.rows; first = end) {
        term_list terms = metadata.rows[first].terms;
        for (; end < sizes.rows && same_terms(metadata.rows[end].terms, terms); end++)
            metadata.rows[end].first_segment_band = sizes.segment_bands;
        for (uint32_t i = terms.first; i < terms.first + terms.count; i++) {
            const step_term &term = step->terms[i];
            for (uint32_t index = 0; index < band_count(term.rank); index++) {
                segment_band band = {
                    first, end - first, index, term.first_page_id, term.weight, low_rows, 0,
                    false, 0,           1};
                metadata.segment_bands[sizes.segment_bands++] = band;
                low_rows += end - first;
            }
        }
    }
}

/* A GEMM's first tile has to be long enough for the shrink to end beside it. In a short step that
 * gains only where all rows decode, and the main loop doesn't dequantize. */
static bool takes_side_shrink(const struct device *device, const launch_sizes &sizes)
{
    constexpr uint32_t LEAST_HIDDEN = 3584;
    const device_config &config = device->config;
    bool gains_if_short =
        sizes.outputs == sizes.rows && (!config.quantized || config.fp8_activations);
    return config.shape.hidden >= LEAST_HIDDEN &&
           sizes.rows > (gains_if_short ? MOST_SPLIT_K_ROWS : LARGEST_GRAPH_ROWS);
}

/* Cuts those bands into pieces, and returns their number. For a side shrink it cuts these into
 * about as many equal parts as the card has multiprocessors, and the prompts' come first. */
static uint32_t cut_segments(const row_metadata &metadata, const launch_sizes &sizes,
                             struct card card)
{
    constexpr uint32_t PIECE_COST = 32 /* in rows */, MOST_PARTS = 8;
    uint32_t count = 0, cost = 0;
    const segment_band *first = metadata.segment_bands, *end = first + sizes.segment_bands;
    if (!sizes.side_shrink) {
        for (const segment_band *band = first; band < end; band++)
            count += list_pieces(*band, PIECE_ROWS, metadata.pieces + count);
        return count;
    }
    for (const segment_band *band = first; band < end; band++)
        cost += band->rows + PIECE_COST * divide_up(band->rows, LONG_PIECE_ROWS);
    while (end-- > first) {
        for (uint32_t row = 0; row < end->rows; row += LONG_PIECE_ROWS) {
            segment_band piece = piece_of(*end, row, LONG_PIECE_ROWS);
            if (count + MOST_PARTS <= MOST_SPLIT_PIECES)
                piece.parts = std::clamp((piece.rows + PIECE_COST) * card.multiprocessors / cost,
                                         1U, MOST_PARTS);
            for (; piece.part < piece.parts; piece.part++)
                metadata.pieces[count++] = piece;
        }
    }
    return count;
}

/* Completes row metadata that has its rows. */
static void list_adapters(const struct device *device, const step *step,
                          const row_metadata &metadata, launch_sizes &sizes)
{
    cuda_row *rows = metadata.rows;
    lora_lists lists = metadata.lists;
    sizes.block_rows = block_rows_for(sizes.rows);
    list_blocks(
        step, sizes.rows, sizes.block_rows, 0, [&](uint32_t row) { return rows[row].terms; }, lists,
        sizes.row_blocks, sizes.row_bands);
    for (const row_block *block = lists.blocks; block < lists.blocks + sizes.row_blocks; block++) {
        sizes.deep_rows += block->bands > MOST_ROWWISE_BANDS ? block->rows : 0;
        for (uint32_t i = 0; i < block->rows; i++) {
            cuda_row &row = rows[block->first_row + i];
            row.first_band = block->first_band;
            row.bands = block->bands;
            row.row_in_block = i;
        }
    }
    sizes.rowwise = is_rowwise(device, sizes);
    list_segments(step, metadata, sizes);
    sizes.side_shrink = takes_side_shrink(device, sizes);
    uint32_t pieces = cut_segments(metadata, sizes, device->card);
    *metadata.header = {device->pool,       sizes.rows, sizes.row_bands,
                        sizes.output_bands, pieces,     sizes.features};
}

/* `sizes` has what the whole step and its outputs have in common. */
static void list_kept_rows(struct device *device, const step *step, launch_sizes sizes)
{
    const step_metadata &staged = device->staged;
    sizes.rows = sizes.outputs;
    for (uint32_t i = 0; i < sizes.rows; i++)
        staged.kept.rows[i] = staged.all.rows[staged.output_rows[i]];
    list_adapters(device, step, staged.kept, sizes);
    device->kept_sizes = sizes;
}

launch_sizes graph_sizes(const struct device *device, uint32_t rows, uint32_t bands,
                         uint32_t deep_rows)
{
    launch_sizes sizes = {};
    sizes.rows = sizes.outputs = rows;
    sizes.block_rows = block_rows_for(rows);
    sizes.row_blocks = std::clamp<uint32_t>(bands, divide_up(rows, sizes.block_rows), rows);
    sizes.row_bands = bands > rows ? std::max(bands, band_count(MAX_RANK)) : bands;
    sizes.delta.recurrent = device->config.widest.delta.value_heads ? rows : 0;
    sizes.deep_rows = deep_rows;
    sizes.rowwise = is_rowwise(device, sizes);
    sizes.side_shrink = takes_side_shrink(device, sizes);
    sizes.decode_rows = rows;
    return sizes;
}

launch_sizes metadata_write(struct device *device, const step *step)
{
    const step_metadata &staged = device->staged;
    const step_counts &counts = *step->counts;
    launch_sizes sizes = {};
    sizes.rows = counts.rows;
    sizes.outputs = counts.outputs;

    std::copy_n(step->terms, counts.terms, staged.terms);
    std::copy_n(step->page_ids, counts.page_ids, staged.page_ids);
    for (uint32_t i = 0; i < counts.outputs; i++)
        staged.output_rows[i] = step->outputs[i].row;
    list_rows(device, step, sizes);
    for (const step_reading *at = step->readings; at < step->readings + counts.readings; at++)
        if (at->kind == OUTPUT_SCORES && at->outputs > 0)
            staged.all.rows[staged.output_rows[at->first_output]].gives_scores = true;
    list_blocks(
        step, counts.outputs, block_rows_for(counts.outputs), FEATURE_HEAD,
        [&](uint32_t output) { return staged.all.rows[staged.output_rows[output]].terms; },
        staged.by_output, sizes.output_blocks, sizes.output_bands);
    if (sizes.outputs < sizes.rows)
        list_kept_rows(device, step, sizes);
    list_adapters(device, step, staged.all, sizes);
    sizes.delta = list_delta_sequences(device, step);
    list_decode(device, step, sizes);
    list_prefill(device, step, sizes);
    return sizes;
}

void metadata_send(struct device *device, const step *step, const launch_sizes &used,
                   const launch_sizes &sizes)
{
    const step_metadata &staged = device->staged;

    std::fill(staged.delta.recurrent + used.delta.recurrent,
              staged.delta.recurrent + sizes.delta.recurrent, step_spans{});
    std::fill(staged.all.rows + used.rows, staged.all.rows + sizes.rows, cuda_row{});
    std::fill(staged.all.lists.blocks + used.row_blocks, staged.all.lists.blocks + sizes.row_blocks,
              row_block{});
    std::fill(staged.decode_rows + used.decode_rows + 1, staged.decode_rows + sizes.decode_rows + 1,
              staged.decode_rows[used.decode_rows]);
    send_forward(device, *step->counts, sizes, used.segment_bands);
}

void metadata_send_sampling(struct device *device, const step *step)
{
    const step_metadata &staged = device->staged;
    const step_counts &counts = *step->counts;
    uint64_t words = uint64_t(counts.masks) * mask_words(&device->config.limits);
    std::copy_n(step->outputs, counts.outputs, staged.outputs);
    std::copy_n(step->adjustments, counts.adjustments, staged.adjustments);
    std::copy_n(step->masks, words, staged.masks);

    span_list list = {};
    list.add(staged, staged.outputs, counts.outputs);
    list.add(staged, staged.adjustments, counts.adjustments);
    list.add(staged, staged.masks, words);
    send(device, list);
}

void metadata_load_kernels()
{
    cudaFuncAttributes unused;
    CHECK(cudaFuncGetAttributes(&unused, fetch));
    CHECK(cudaFuncGetAttributes(&unused, tabulate_rotations));
}
