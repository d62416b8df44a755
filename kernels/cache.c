#include "kernels/cache.h"

#include "kernels/fp8_kv.h"

/* Blocks may leave one part in this many unused before pages are made smaller. */
#define WASTE_DIVISOR 16

/* A page of few tokens loses much by rounding down, as from 7.9 to 7. So a block in FP8 gets up to
 * this many times the pages, until they hold this many times the tokens of plain KV. */
#define MOST_FP8_SPREAD 8
#define FP8_GAIN 1.85
#define LEAST_FP8_STEP 1.02 /* what a larger block has to gain over a smaller one */

static bool keeps_kv(const struct cache_need *need)
{
    return need->kv_heads && !need->borrows;
}

/* Of plain KV. */
static uint64_t layer_token_bytes(const struct cache_need *need, enum dtype dtype)
{
    return (uint64_t)2 * need->kv_heads * need->head_dim * dtype_bytes(dtype);
}

uint64_t cache_layer_bytes(const struct cache_layer *layer)
{
    return keeps_kv(&layer->need) ? (uint64_t)2 * layer->need.kv_heads * layer->head_bytes : 0;
}

/* KV is kept whole if any layer that reads it sees all tokens. */
static enum cache_group group_of(const struct cache_need *needs, uint32_t layers, uint32_t layer)
{
    if (!needs[layer].kv_heads)
        return CACHE_STATE;
    uint32_t owner = needs[layer].borrows ? needs[layer].lender : layer;
    for (uint32_t i = owner; i < layers; i++)
        if ((i == owner || (needs[i].borrows && needs[i].lender == owner)) && !needs[i].window)
            return CACHE_FULL;
    return CACHE_WINDOW;
}

/* Moves `end` past an array, and returns where the array starts. */
static struct place append(struct place *end, uint32_t items, uint32_t item_bytes,
                           uint32_t page_bytes)
{
    if (!items)
        return *end;
    struct place first = place_of_item(*end, 0, item_bytes, page_bytes);
    *end = place_of_item(first, items - 1, item_bytes, page_bytes);
    end->byte += item_bytes;
    return first;
}

static uint32_t pages_up_to(struct place end)
{
    return end.page + (end.byte > 0);
}

/* What a token takes in all KV groups, if it has `room` bytes in each page. */
static uint64_t bytes_taken(const struct cache_need *needs, uint32_t layers, enum dtype dtype,
                            uint64_t room)
{
    uint64_t left[KV_GROUPS] = {0}, taken = 0;
    for (uint32_t i = 0; i < layers; i++) {
        if (!keeps_kv(&needs[i]))
            continue;
        uint64_t bytes = layer_token_bytes(&needs[i], dtype);
        uint64_t *in_page = &left[group_of(needs, layers, i)];
        if (bytes > *in_page) {
            *in_page = room;
            taken += room;
        }
        *in_page -= bytes;
    }
    return taken;
}

/* The full group grows with the context, so it is the one whose pages are filled exactly: by all
 * its layers if the windows fit such pages well, and else by fewer. */
uint64_t cache_token_bytes(const struct cache_need *needs, uint32_t layers, enum dtype dtype)
{
    uint64_t sums[KV_GROUPS] = {0}, largest = 0;
    for (uint32_t i = 0; i < layers; i++) {
        if (!keeps_kv(&needs[i]))
            continue;
        uint64_t bytes = layer_token_bytes(&needs[i], dtype);
        sums[group_of(needs, layers, i)] += bytes;
        largest = bytes > largest ? bytes : largest;
    }
    uint64_t needed = sums[CACHE_FULL] + sums[CACHE_WINDOW];
    if (!sums[CACHE_FULL] || !sums[CACHE_WINDOW])
        return needed;
    for (uint64_t pages = 1; sums[CACHE_FULL] / pages > largest; pages++) {
        uint64_t room = divide_up(sums[CACHE_FULL], pages);
        uint64_t taken = bytes_taken(needs, layers, dtype, room);
        if (taken - needed <= taken / WASTE_DIVISOR)
            return room;
    }
    return largest;
}

uint32_t cache_item_bytes(const struct cache_need *needs, uint32_t layers)
{
    uint32_t largest = 0;
    for (uint32_t i = 0; i < layers; i++)
        for (int part = 0; part < STATE_PARTS; part++)
            if (needs[i].state[part].item_bytes > largest)
                largest = needs[i].state[part].item_bytes;
    return largest;
}

/* States go part by part, so that items of one size lie together and fill their pages. */
static uint32_t lay_out_states(uint32_t layers, uint32_t page_bytes, struct cache_layout *out)
{
    struct place end = {0};
    for (int part = 0; part < STATE_PARTS; part++)
        for (struct cache_layer *layer = out->layers; layer < out->layers + layers; layer++) {
            struct state_array array = layer->need.state[part];
            end.byte = round_up(end.byte, DEVICE_ALIGNMENT);
            layer->state[part] = append(&end, array.items, array.item_bytes, page_bytes);
        }
    return pages_up_to(end);
}

static uint32_t head_bytes(const struct cache_need *need, struct page_layout page,
                           enum kv_format format)
{
    if (!need->kv_heads)
        return 0;
    return format == KV_FP8 ? fp8_head_bytes((struct fp8_head){page.tokens, need->head_dim})
                            : (size_t)page.tokens * need->head_dim * dtype_bytes(page.dtype);
}

/* False if a layer's KV is larger than a page. */
static bool lay_out(const struct cache_need *needs, uint32_t layers, struct page_layout page,
                    enum kv_format format, struct cache_layout *out)
{
    *out = (struct cache_layout){.shape.block_tokens = page.tokens, .format = format};
    struct place ends[KV_GROUPS] = {0};
    for (uint32_t i = 0; i < layers; i++) {
        const struct cache_need *need = &needs[i];
        struct cache_layer *layer = &out->layers[i];
        *layer = (struct cache_layer){.group = group_of(needs, layers, i),
                                      .need = *need,
                                      .head_bytes = head_bytes(need, page, format)};
        if (cache_layer_bytes(layer) > page.bytes)
            return false;
        if (need->borrows)
            layer->kv = out->layers[need->lender].kv;
        else if (need->kv_heads)
            layer->kv = append(&ends[layer->group], 1, cache_layer_bytes(layer), page.bytes);
        if (layer->group == CACHE_WINDOW && need->window > out->shape.window)
            out->shape.window = need->window;
    }
    for (int group = 0; group < KV_GROUPS; group++)
        out->shape.block_pages[group] = pages_up_to(ends[group]);
    out->shape.block_pages[CACHE_STATE] = lay_out_states(layers, page.bytes, out);
    return true;
}

void cache_lay_out(const struct cache_need *needs, uint32_t layers, struct page_layout page,
                   struct cache_layout *out)
{
    lay_out(needs, layers, page, KV_PLAIN, out);
}

void cache_lay_out_fp8(const struct cache_need *needs, uint32_t layers, struct page_layout page,
                       struct cache_layout *out)
{
    lay_out(needs, layers, page, KV_FP8, out);
}

/* The most tokens whose blocks have at most `spread` times the pages of the plain ones, or 0. */
static uint32_t most_fp8_tokens(const struct cache_need *needs, uint32_t layers,
                                struct page_layout page, const struct cache_shape *plain,
                                uint32_t spread)
{
    uint32_t fitting = 0, too_many = spread * page.tokens * dtype_bytes(page.dtype);
    while (fitting + 1 < too_many) {
        struct cache_layout tried;
        page.tokens = (fitting + too_many) / 2;
        bool fits = lay_out(needs, layers, page, KV_FP8, &tried);
        for (int group = 0; group < KV_GROUPS; group++)
            fits &= tried.shape.block_pages[group] <= spread * plain->block_pages[group];
        *(fits ? &fitting : &too_many) = page.tokens;
    }
    return fitting;
}

uint32_t cache_fp8_tokens(const struct cache_need *needs, uint32_t layers, struct page_layout page)
{
    struct cache_layout plain;
    cache_lay_out(needs, layers, page, &plain);
    uint32_t best = 0;
    double best_gain = 0;
    for (uint32_t spread = 1; spread <= MOST_FP8_SPREAD && best_gain < FP8_GAIN; spread++) {
        uint32_t tokens = most_fp8_tokens(needs, layers, page, &plain.shape, spread);
        double gain = (double)tokens / spread / page.tokens;
        if (gain > best_gain * LEAST_FP8_STEP) {
            best = tokens;
            best_gain = gain;
        }
    }
    return best;
}

const char *cache_dtype_name(const struct cache_layout *cache, struct page_layout page)
{
    return cache->format == KV_FP8 ? "fp8" : dtype_name(page.dtype);
}
