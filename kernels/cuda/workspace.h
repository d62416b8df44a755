/* workspace.h - a GPU's memory besides weights and pool. Plain C, so the daemon can size it.
 *
 * The host cuts each step into flat lists of equal pieces of work (struct step_metadata). Kernels
 * read these lists from fixed addresses, so one recorded graph serves any mix of adapters and
 * lengths.
 */
#pragma once

#include <stdint.h>

#include "kernels/config.h"
#include "kernels/cuda/delta_net/workspace.h"
#include "kernels/cuda/moe/workspace.h"

#define CUBLAS_WORKSPACE_BYTES (32U << 20)

/* The most rows of the stream-K GEMM. The partial sums of any GEMM have room for that many rows of
 * SPLIT_OUTPUTS outputs. */
#define STREAMED_ROWS 64
#define SPLIT_OUTPUTS 131072

/* The most projections that share an input: q, k and v. */
#define MAX_STACKED 3

/* A x may be cut into this many parts along x, when it has too few bands to fill the card. */
#define MOST_SHRINK_PARTS 3072

/* A warp of decode attention takes this many query heads of one KV head, and this many tokens at a
 * time. attention/decode.cuh says how the warps share the work. */
#define DECODE_HEADS 8
#define DECODE_RUN_TOKENS 16
#define MOST_DECODE_WARPS 1280

/* The oldest of `length` tokens that the newest sees. A window of 0 has all. */
SHARED_INLINE uint32_t first_in_window(uint32_t length, uint32_t window)
{
    return window && length > window ? length - window : 0;
}

/* Prefill attention takes this many (token, query head) pairs of one KV head at a time. */
#define PREFILL_QUERIES 128

struct cuda_header {
    char *pool;
    uint32_t rows; /* without a graph's padding */
    uint32_t row_bands;
    uint32_t output_bands;
    uint32_t pieces;   /* of the segment bands */
    uint32_t features; /* of all terms together */
};

/* The adapters of some rows. */
struct term_list {
    uint32_t first;
    uint32_t count;
    uint32_t features;
};

/* The block of a KV group that a row's KV goes to. Most have one page, which is here to save a
 * load.
 */
struct row_kv_block {
    uint32_t first_page_id;
    uint32_t first_page;
};

/* For each KV group, where a sequence's block 0 is in page_ids or, if its first blocks are not
 * listed, where it would be, modulo 2^32. */
struct kv_lists {
    uint32_t origins[KV_GROUPS];
};

struct cuda_row {
    uint32_t token;
    uint32_t position;
    struct row_kv_block blocks[KV_GROUPS];
    uint32_t token_in_block;
    bool is_long;      /* it takes the second RoPE table in place of the first */
    bool gives_scores; /* a classifier's, in place of logits */
    struct term_list terms;
    uint32_t first_band; /* these three of its row block */
    uint32_t bands;
    uint32_t row_in_block;
    uint32_t first_segment_band; /* where its segment has `bands` of them, or would have */
};

/* Up to 8 or 16 consecutive rows with the same adapters, or with none. */
struct row_block {
    uint32_t first_row;
    uint32_t rows; /* 0 in the padding of a graph's list */
    uint32_t first_band;
    uint32_t bands;
    struct term_list terms;
    uint32_t vocab;
};

/* Sixteen ranks of one term, for one row block. A mix or a high rank is just more bands. */
struct lora_band {
    uint32_t first_row;
    uint32_t rows;
    uint32_t index;
    uint32_t first_page_id;
    float weight;
};

struct lora_lists {
    struct row_block *blocks;
    struct lora_band *bands;
};

/* Sixteen ranks of one term, for all rows of its segment or, as a piece, for some of them. The
 * fused GEMM works from these, and its `low` is [projection][first_low + row][rank]. */
#define PIECE_ROWS 32U
#define LONG_PIECE_ROWS 64U

/* Among the first so many of a step's pieces, one may be listed for each of several parts. */
#define MOST_SPLIT_PIECES 256

/* Those of the fused GEMM's own shrink, which follow low_parts_done. */
#define SHRINK_COUNTERS 16

struct segment_band {
    uint32_t first_row;
    uint32_t rows;
    uint32_t index;
    uint32_t first_page_id;
    float weight;
    uint32_t first_low;
    uint32_t
        module_offset; /* where its rows are slots: from the first expert's modules to its own */
    bool gathers;      /* and its shrink copies their rows, being their first band */
    uint8_t part;      /* of the columns, for a piece of the step's rows */
    uint8_t parts;
};

/* Up to `rows` of a band's rows, after the first `skipped`. */
SHARED_INLINE struct segment_band piece_of(struct segment_band band, uint32_t skipped,
                                           uint32_t rows)
{
    band.first_row += skipped;
    band.first_low += skipped;
    band.rows = band.rows - skipped < rows ? band.rows - skipped : rows;
    return band;
}

/* Returns their number. */
SHARED_INLINE uint32_t list_pieces(struct segment_band band, uint32_t rows,
                                   struct segment_band *pieces)
{
    uint32_t count = 0;
    for (uint32_t row = 0; row < band.rows; row += rows)
        pieces[count++] = piece_of(band, row, rows);
    return count;
}

/* The part of the metadata that says which rows there are, and what their adapters are. */
struct row_metadata {
    struct cuda_header *header;
    struct cuda_row *rows;
    struct lora_lists lists;
    struct segment_band *segment_bands;
    struct segment_band *pieces;
};

/* A row that decode attention takes. */
struct decode_row {
    uint32_t row;
    uint32_t length;  /* 0 in the padding of a graph's list */
    uint32_t settled; /* how many of its tokens earlier steps wrote */
    struct kv_lists pages;
    uint32_t first_runs[2]; /* the runs of the rows before it: in all, and within their windows */
};

struct prefill_part {
    struct step_sequence sequence;
    struct kv_lists pages;
    struct kv_lists widened; /* in FP8: the same for its widened pages, which lie in order */
    uint32_t first_query;
};

/* Laid out twice: in page-locked memory, where the host writes it, and on the device. */
struct step_metadata {
    struct row_metadata all;  /* comes first in memory */
    struct row_metadata kept; /* the step again, with only the outputs' rows */
    struct step_term *terms;
    uint32_t *page_ids;
    struct delta_lists delta;
    struct lora_lists by_output; /* for the head, whose rows are the outputs */
    uint32_t *output_rows;
    struct decode_row *decode_rows;
    struct prefill_part *prefill_parts;
    struct step_output *outputs;
    struct step_adjustment *adjustments;
    uint32_t *masks;
};

/* The rows of a tile of the fused GEMM, where those are slots. */
struct expert_tile {
    uint32_t first_slot;
    uint32_t slots;
    uint32_t expert;
    uint32_t first_band;
    uint32_t bands;
    uint32_t first_in_swath; /* the expert's tiles that go through all outputs together */
    uint32_t swath;
};

struct grouped_counts {
    uint32_t tiles;
    uint32_t pieces;
};

/* What gemm/grouped.cu lists for a layer. */
struct grouped_lists {
    struct grouped_counts *counts;
    struct expert_tile *tiles;
    struct segment_band *bands;
    struct segment_band *pieces;
};

/* The input of the next GEMM in FP8, with a scale for each row. */
struct fp8_rows {
    uint8_t *codes;
    float *scales;
};

/* TMA wants rows to start at multiples of 16 bytes. */
SHARED_INLINE uint32_t fp8_row_bytes(uint32_t width)
{
    return round_up(width, 16);
}

/* Activations are in the weights' dtype, with one row for each row of the step. */
struct cuda_workspace {
    struct step_metadata metadata;
    struct cuda_routing routing;
    struct mixture_rows mixture;
    struct grouped_lists grouped;
    struct fp8_rows fp8;
    struct delta_workspace delta;
    void *residual;
    void *normed;
    void *queries;
    void *attended;
    void *activated;
    void *layer_inputs;       /* [row][layer][width] */
    void *gemm_output;        /* W x, until the epilogue kernel has read it */
    void *gathered;           /* the outputs' rows of the residual, or of normed */
    void *routed;             /* the slots' rows of normed, where they are permuted next */
    void *permuted;           /* an input in a quantized matrix's order */
    void *dequantized;        /* a quantized matrix, unpacked for cuBLAS */
    void *low;                /* weight * scale * A x: [band][projection][row of the block][rank] */
    float *low_parts;         /* [part][row of the block][rank] */
    uint32_t *low_parts_done; /* 0 between kernels */
    float *rotations[MAX_ROPES]; /* [row][cos | sin][pair] */
    float *logits;               /* [output][limits.vocab], in the place of gemm_output */
    char *widened;               /* one layer's KV in 16 bits, where the pool has it in FP8 */
    float *part_sums;            /* these two as in struct decode_line */
    float *part_scales;
    void *cublas;
};

static inline struct lora_lists carve_lora_lists(struct carver *block, uint32_t rows,
                                                 uint32_t bands)
{
    /* The limit counts bands for blocks of 16 rows, and blocks of 8 can have twice as many. */
    struct lora_lists lists;
    lists.blocks = (struct row_block *)carve(block, rows, sizeof *lists.blocks);
    lists.bands = (struct lora_band *)carve(block, 2ULL * bands, sizeof *lists.bands);
    return lists;
}

static inline struct row_metadata carve_row_metadata(struct carver *block, uint32_t rows,
                                                     uint32_t bands)
{
    struct row_metadata metadata;
    metadata.header = (struct cuda_header *)carve(block, 1, sizeof *metadata.header);
    metadata.rows = (struct cuda_row *)carve(block, rows, sizeof *metadata.rows);
    metadata.lists = carve_lora_lists(block, rows, bands);
    metadata.segment_bands =
        (struct segment_band *)carve(block, bands, sizeof *metadata.segment_bands);
    metadata.pieces =
        (struct segment_band *)carve(block, bands + MOST_SPLIT_PIECES, sizeof *metadata.pieces);
    return metadata;
}

static inline struct step_metadata carve_step_metadata(struct carver *block,
                                                       const struct device_config *config)
{
    const struct step_limits *limits = &config->limits;
    uint64_t queries = (uint64_t)limits->rows * (config->shape.heads / config->shape.kv_heads);
    struct step_metadata metadata;
    metadata.all = carve_row_metadata(block, limits->rows, limits->bands);
    metadata.kept = carve_row_metadata(block, limits->outputs, limits->bands);
    metadata.terms = (struct step_term *)carve(block, limits->terms, sizeof *metadata.terms);
    metadata.page_ids = (uint32_t *)carve(block, limits->page_ids, sizeof *metadata.page_ids);
    metadata.delta = carve_delta_lists(block, config);
    metadata.by_output = carve_lora_lists(block, limits->outputs, limits->bands);
    metadata.output_rows = (uint32_t *)carve(block, limits->outputs, sizeof *metadata.output_rows);
    metadata.decode_rows =
        (struct decode_row *)carve(block, limits->sequences + 1, sizeof *metadata.decode_rows);
    metadata.prefill_parts = (struct prefill_part *)carve(
        block, queries / PREFILL_QUERIES + limits->sequences, sizeof *metadata.prefill_parts);
    metadata.outputs =
        (struct step_output *)carve(block, limits->outputs, sizeof *metadata.outputs);
    metadata.adjustments =
        (struct step_adjustment *)carve(block, limits->adjustments, sizeof *metadata.adjustments);
    metadata.masks =
        (uint32_t *)carve(block, limits->outputs, mask_words(limits) * sizeof *metadata.masks);
    return metadata;
}

static inline uint64_t larger_of(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t smaller_of(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* Prefill attention widens KV in FP8 to 16 bits, in pages of this many tokens. */
#define WIDENED_TOKENS 64
#define USUAL_WIDENED_BYTES (128U << 20)

/* One head's keys and values in such a page. */
static inline uint32_t widened_head_bytes(uint32_t head_dim)
{
    return 2 * WIDENED_TOKENS * head_dim * (uint32_t)sizeof(uint16_t);
}

static inline uint64_t widest_widened_page(const struct device_config *config)
{
    uint64_t widest = 0;
    for (uint32_t layer = 0; layer < config->shape.layers; layer++) {
        const struct cache_need *need = &config->cache.layers[layer].need;
        widest = larger_of(widest, (uint64_t)need->kv_heads * widened_head_bytes(need->head_dim));
    }
    return widest;
}

/* There is always room for one head of the longest sequence. */
static inline uint64_t widened_bytes(const struct device_config *config)
{
    if (config->cache.format != KV_FP8)
        return 0;
    uint64_t longest = divide_up(config->limits.context, WIDENED_TOKENS);
    uint64_t whole = (longest + config->limits.sequences) * widest_widened_page(config);
    return larger_of(smaller_of(whole, USUAL_WIDENED_BYTES),
                     longest * widened_head_bytes(config->shape.head_dim));
}

static inline struct grouped_lists carve_grouped_lists(struct carver *block,
                                                       const struct device_config *config)
{
    /* At worst, every slot has bands of its own. No tile is limited to fewer than 64 slots. */
    uint64_t active = config->shape.active_experts, experts = config->shape.experts;
    uint64_t bands = active * config->limits.bands * TILE_ROWS;
    struct grouped_lists lists;
    lists.counts = (struct grouped_counts *)carve(block, experts > 0, sizeof *lists.counts);
    lists.tiles = (struct expert_tile *)carve(block, experts + active * config->limits.rows / 64,
                                              sizeof *lists.tiles);
    lists.bands = (struct segment_band *)carve(block, bands, sizeof *lists.bands);
    lists.pieces = (struct segment_band *)carve(block, bands, sizeof *lists.pieces);
    return lists;
}

static inline struct cuda_workspace cuda_workspace_carve(struct carver *block,
                                                         const struct device_config *config)
{
    const struct model_shape *shape = &config->shape;
    const struct step_limits *limits = &config->limits;
    uint64_t element = dtype_bytes(config->weight_dtype);
    uint64_t query_width =
        larger_of((uint64_t)shape->heads * shape->head_dim, config->widest.attended);
    uint64_t channels = larger_of(shape->intermediate, config->widest.activated);
    uint64_t part_heads =
        (uint64_t)limits->sequences * shape->heads + (uint64_t)MOST_DECODE_WARPS * DECODE_HEADS;
    uint64_t slots = (uint64_t)limits->rows * shape->active_experts;
    uint64_t mlp_rows = larger_of(limits->rows, slots);

    /* Of the matrices that read the hidden state. The others are no larger. */
    uint64_t qkv_outputs = round_up(
        larger_of(query_width + 2ULL * shape->kv_heads * shape->head_dim, config->widest.projected),
        MATRIX_ROW_GROUP);
    uint64_t mlp_outputs = round_up(2ULL * shape->intermediate, MATRIX_ROW_GROUP);
    uint64_t hidden = round_up(shape->hidden, MATRIX_ROW_GROUP);
    uint64_t gemm_outputs =
        larger_of(limits->rows * qkv_outputs, mlp_rows * larger_of(mlp_outputs, hidden));
    uint64_t inputs = larger_of(limits->rows * larger_of(query_width, channels),
                                mlp_rows * larger_of(shape->intermediate, hidden));
    uint64_t largest_matrix = hidden * larger_of(qkv_outputs, shape->experts ? 0 : mlp_outputs);

    struct cuda_workspace space;
    space.metadata = carve_step_metadata(block, config);
    space.routing = carve_routing(block, config);
    space.mixture = carve_mixture_rows(block, config, (uint64_t)STREAMED_ROWS * SPLIT_OUTPUTS);
    space.grouped = carve_grouped_lists(block, config);
    uint64_t fp8_count = config->fp8_activations ? limits->rows : 0;
    uint64_t widest_input = larger_of(larger_of(query_width, hidden), channels);
    space.fp8.codes = (uint8_t *)carve(block, fp8_count, fp8_row_bytes(widest_input));
    space.fp8.scales = (float *)carve(block, fp8_count, sizeof(float));
    space.delta =
        carve_delta_workspace(block, config, element * STREAMED_ROWS * SPLIT_OUTPUTS,
                              element * limits->bands * MAX_STACKED * TILE_ROWS * TILE_ROWS);
    space.residual = carve(block, limits->rows, shape->hidden * element);
    space.normed = carve(block, limits->rows, shape->hidden * element);
    space.queries = carve(block, limits->rows, query_width * element);
    space.attended = carve(block, limits->rows, query_width * element);
    space.activated =
        carve(block, larger_of(limits->rows * channels, mlp_rows * shape->intermediate), element);
    space.gemm_output =
        carve(block, 1,
              larger_of((gemm_outputs + (uint64_t)STREAMED_ROWS * SPLIT_OUTPUTS) * element,
                        sizeof(float) * limits->outputs * limits->vocab));
    space.layer_inputs = carve(block, limits->rows, config->widest.layer_inputs * element);
    space.gathered = carve(block, limits->outputs, shape->hidden * element);
    space.routed = carve(block, config->permutes_inputs ? slots : 0, shape->hidden * element);
    space.permuted = carve(block, config->permutes_inputs ? inputs : 0, element);
    space.dequantized = carve(block, config->quantized ? largest_matrix : 0, element);
    space.low = carve(block, limits->bands, element * MAX_STACKED * TILE_ROWS * TILE_ROWS);
    space.low_parts =
        (float *)carve(block, MOST_SHRINK_PARTS, sizeof(float) * TILE_ROWS * TILE_ROWS);
    space.low_parts_done =
        (uint32_t *)carve(block, MOST_SHRINK_PARTS + SHRINK_COUNTERS, sizeof(uint32_t));
    for (int i = 0; i < MAX_ROPES; i++)
        space.rotations[i] =
            (float *)carve(block, limits->rows, sizeof(float) * 2 * config->ropes[i].pairs);
    space.logits = (float *)space.gemm_output;
    space.part_sums = (float *)carve(block, part_heads, shape->head_dim * sizeof(float));
    space.part_scales = (float *)carve(block, part_heads, 2 * sizeof(float));
    space.widened = (char *)carve(block, 1, widened_bytes(config));
    space.cublas = carve(block, 1, CUBLAS_WORKSPACE_BYTES);
    return space;
}

static inline uint64_t cuda_workspace_bytes(const struct device_config *config)
{
    struct carver block = {NULL, 0};
    cuda_workspace_carve(&block, config);
    return block.used_bytes;
}
