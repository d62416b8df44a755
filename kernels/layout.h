/* layout.h - where bytes lie: the model's shape, KV in a page, and a packed adapter across pages.
 *
 * The daemon packs and plans by these rules and every back end reads by them.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/dtype.h"

SHARED_INLINE uint64_t divide_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) / unit;
}

SHARED_INLINE uint64_t round_up(uint64_t value, uint64_t unit)
{
    return divide_up(value, unit) * unit;
}

/* Where layers differ in their attention, these are the largest sizes. */
struct model_shape {
    uint32_t layers;
    uint32_t hidden;
    uint32_t intermediate;
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t vocab;
    uint32_t experts; /* in each layer, or 0 for a dense MLP; `intermediate` is one's width */
    uint32_t active_experts; /* how many of them a token goes through */
    uint32_t extra_sites;    /* see extra_module */
};

#define MAX_EXPERTS 512

/* ---- Base weights. Matrices are padded to whole groups of rows; vectors are always f32. */

#define MATRIX_ROW_GROUP 32
#define DEVICE_ALIGNMENT 256

SHARED_INLINE uint64_t matrix_bytes(uint32_t rows, uint32_t columns, enum dtype dtype)
{
    return round_up(round_up(rows, MATRIX_ROW_GROUP) * columns * dtype_bytes(dtype),
                    DEVICE_ALIGNMENT);
}

SHARED_INLINE uint64_t vector_bytes(uint32_t length)
{
    return round_up((uint64_t)length * sizeof(float), DEVICE_ALIGNMENT);
}

/* ---- Pages. Page p of a pool, or of the host cache, starts at byte p * page.bytes. */

struct page_layout {
    enum dtype dtype; /* of adapters' matrices, and of KV unless that is in FP8 */
    uint32_t tokens;  /* of a block of KV; a power of two, unless that is in FP8 */
    uint32_t bytes;   /* a multiple of DEVICE_ALIGNMENT that holds at least one full tile */
    uint32_t slices;  /* how many shards have a page of each id, for their own slice; 0 is 1 */
};

SHARED_INLINE uint32_t page_slices(struct page_layout page)
{
    return page.slices ? page.slices : 1;
}

/* What one id takes on all shards together. */
SHARED_INLINE uint64_t page_group_bytes(struct page_layout page)
{
    return (uint64_t)page.bytes * page_slices(page);
}

/* Consecutive pages of the host cache, and where they go in a pool. */
struct page_run {
    uint32_t host_page;
    uint32_t pool_page;
    uint32_t pages;
};

enum kv_side {
    KV_KEYS,
    KV_VALUES,
};

/* ---- Modules: the places in a model where an adapter can act. */

enum site {
    SITE_Q,
    SITE_K,
    SITE_V,
    SITE_O,
    SITE_GATE,
    SITE_UP,
    SITE_DOWN,
    SITE_ATTENTION_NORM,
    SITE_MLP_NORM,
    SITE_Q_NORM,
    SITE_K_NORM,
    SITE_COUNT,
    SITE_ROUTER = SITE_COUNT, /* only for router_module */

    /* The rest are extra sites. Those that are stacked must follow each other. */
    SITE_ATTENTION_OUTPUT_NORM,
    SITE_MLP_OUTPUT_NORM,
    SITE_DELTA_Z, /* a DeltaNet layer's other projections are at q, k, v and o */
    SITE_DELTA_B,
    SITE_DELTA_A,
    SITE_DELTA_CONV,
    SITE_DELTA_A_LOG,
    SITE_DELTA_DT_BIAS,
    SITE_DELTA_NORM,
    SITE_SHARED_GATE, /* the shared expert itself is at gate, up and down */
    SITE_SINKS,
    SITE_LAYER_SCALE,
    SITE_ROUTER_NORM,
    SITE_EXPERT_SCALES,
    SITE_EXPERTS_NORM,
    SITE_EXPERTS_OUTPUT_NORM,
    SITE_SHARED_OUTPUT_NORM,
    SITE_INPUTS_TABLE, /* these three make all layers' inputs, and count as the first layer's */
    SITE_INPUTS_PROJECTION,
    SITE_INPUTS_NORM,
    SITE_INPUT_GATE,
    SITE_INPUT_OUTPUT,
    SITE_INPUT_OUTPUT_NORM,
    SITE_END,
};

enum {
    MODULE_EMBEDDING,
    MODULE_FINAL_NORM,
    MODULE_HEAD,
    MODULE_FIRST_LAYER,
};

SHARED_INLINE uint32_t module_at(uint32_t layer, enum site site)
{
    return MODULE_FIRST_LAYER + layer * SITE_COUNT + site;
}

/* The modules of mixtures come after all others, so a dense model has no room kept for them. Each
 * layer has its router, then the gate, up and down projections of one expert after another. */
#define EXPERT_SITES 3

SHARED_INLINE uint32_t mixture_modules(const struct model_shape *shape)
{
    return shape->experts ? 1 + shape->experts * EXPERT_SITES : 0;
}

SHARED_INLINE uint32_t router_module(const struct model_shape *shape, uint32_t layer)
{
    return module_at(shape->layers, SITE_Q) + layer * mixture_modules(shape);
}

SHARED_INLINE uint32_t expert_module(const struct model_shape *shape, uint32_t layer,
                                     uint32_t expert, enum site site)
{
    return router_module(shape, layer) + 1 + expert * EXPERT_SITES + (site - SITE_GATE);
}

/* Last come the extra sites, which only some families have. A model numbers those that it uses from
 * 0, and each layer has room for that many. */
SHARED_INLINE uint32_t extra_module(const struct model_shape *shape, uint32_t layer, uint32_t slot)
{
    return router_module(shape, shape->layers) + layer * shape->extra_sites + slot;
}

SHARED_INLINE uint32_t module_count(const struct model_shape *shape)
{
    return extra_module(shape, shape->layers, 0);
}

/* ---- Packed adapters.
 *
 * A packed version is one run of pages that holds no address, so it works wherever a page list
 * puts it. Everything in it is an array of equal items, and an item never crosses a page: one
 * that would is moved to the start of the next. The array at place {0, 0} has one packed_module
 * for each module of the model, and these point to the rest.
 */

struct place {
    uint32_t page; /* an index into the version's page list */
    uint32_t byte;
};

/* Where item `index` of an array lies. */
SHARED_INLINE struct place place_of_item(struct place array, uint32_t index, uint32_t item_bytes,
                                         uint32_t page_bytes)
{
    struct place at = array;
    if (array.byte + (uint64_t)(index + 1) * item_bytes <= page_bytes) {
        at.byte += index * item_bytes;
        return at;
    }
    uint32_t beyond = index - (page_bytes - array.byte) / item_bytes;
    uint32_t each_page = page_bytes / item_bytes;
    at.page += 1 + beyond / each_page;
    at.byte = beyond % each_page * item_bytes;
    return at;
}

/* A matrix is cut into bands of TILE_ROWS rows, and each band into tiles of TILE_COLUMNS columns.
 * A tile is row-major, in the page layout's dtype. The last band keeps just the rows that are
 * left, so no rank is padded; the last tile of a band is padded with zero columns. */
#define TILE_ROWS 16
#define TILE_COLUMNS 64

struct tiled_matrix {
    struct place full; /* the tiles of the whole bands, band after band */
    struct place rest; /* the tiles of the short last band */
};

SHARED_INLINE uint32_t band_count(uint32_t rows)
{
    return (rows + TILE_ROWS - 1) / TILE_ROWS;
}

SHARED_INLINE uint32_t band_rows(uint32_t rows, uint32_t band)
{
    uint32_t left = rows - band * TILE_ROWS;
    return left < TILE_ROWS ? left : TILE_ROWS;
}

SHARED_INLINE uint32_t tile_count(uint32_t columns)
{
    return (columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
}

SHARED_INLINE struct place place_of_tile(struct tiled_matrix matrix, uint32_t rows,
                                         uint32_t columns, uint32_t band, uint32_t tile,
                                         struct page_layout page)
{
    uint32_t height = band_rows(rows, band);
    bool full = height == TILE_ROWS;
    return place_of_item(full ? matrix.full : matrix.rest,
                         full ? band * tile_count(columns) + tile : tile,
                         height * TILE_COLUMNS * dtype_bytes(page.dtype), page.bytes);
}

/* A vector is an array of lines of TILE_COLUMNS 4-byte values, the last one padded with zeros. */
#define LINE_BYTES (TILE_COLUMNS * 4)

SHARED_INLINE struct place place_of_value(struct place vector, uint32_t index, uint32_t page_bytes)
{
    struct place at = place_of_item(vector, index / TILE_COLUMNS, LINE_BYTES, page_bytes);
    at.byte += index % TILE_COLUMNS * 4;
    return at;
}

/* Every array of tiles or lines starts at a multiple of this. */
#define SECTION_ALIGNMENT 128

#define MAX_RANK 512

/* What one version does to one module; all zeros when nothing. With w the term's weight, summed
 * over a row's terms:
 *
 *   projection   y = gain * (W x + sum(w scale B A x)) + b + sum(w bias)
 *   head         the same, where W has `rows` in place of, or beyond, its own
 *   embedding    the same as the head, with x one-hot and `rows` replacing rows of the table
 *   norm         `gain` replaces the norm's weight
 *
 * A version with a gain or with rows is never mixed: it is its rows' only term, with weight 1.
 * For the head's outputs and the embedding's inputs, the count is the version's own vocabulary.
 */
struct packed_module {
    uint32_t rank;
    float scale;
    struct tiled_matrix a;    /* rank x inputs */
    struct tiled_matrix b;    /* rank x outputs: B transposed */
    struct tiled_matrix rows; /* row_count x hidden */
    struct place row_tokens;  /* uint32_t: the token of each row, ascending */
    struct place gain;        /* float */
    struct place bias;        /* float */
    uint32_t row_count;
    uint32_t has_gain;
    uint32_t has_bias;
    uint32_t reserved;
};

/* What a version holds beyond factors on the seven projections, so that a step without any of it
 * can skip looking. */
enum adapter_feature {
    FEATURE_VECTORS = 1,   /* a gain or a bias on one of the seven projections */
    FEATURE_NORMS = 2,     /* a replaced norm */
    FEATURE_EMBEDDING = 4, /* anything on the embedding */
    FEATURE_HEAD = 8,      /* anything on the head */
};
