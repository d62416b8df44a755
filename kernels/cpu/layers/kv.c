#include "kernels/cpu/layers/kv.h"

#include "kernels/fp8_kv.h"

/* FP8 codes are widened for this many tokens at a time. */
#define WIDENED_TOKENS 32

/* E4M3's bits, moved to their places in an f16, stand for this much less. */
#define WIDENED_FACTOR 256.0F

static const struct cache_layer *layer_of(struct kv_head head)
{
    return &head.device->config.cache.layers[head.layer];
}

static struct fp8_head fp8_shape(struct kv_head head)
{
    return (struct fp8_head){head.device->config.page.tokens, layer_of(head)->need.head_dim};
}

/* The head's part of the block that holds a position. */
static char *head_in_block(struct kv_head head, uint32_t position)
{
    const struct cache_layout *cache = &head.device->config.cache;
    const struct cache_layer *own = layer_of(head);
    size_t block = position / cache->shape.block_tokens - head.row->first_blocks[own->group];
    const uint32_t *pages =
        head.row->pages[own->group] + block * cache->shape.block_pages[own->group];
    size_t slot = (size_t)head.side * own->need.kv_heads + head.index;
    return pool_page(head.device, pages[own->kv.page]) + own->kv.byte + slot * own->head_bytes;
}

static char *plain_token(struct kv_head head, uint32_t position)
{
    struct page_layout page = head.device->config.page;
    size_t index = (size_t)(position % page.tokens) * layer_of(head)->need.head_dim;
    return head_in_block(head, position) + index * dtype_bytes(page.dtype);
}

void kv_write(struct kv_head head, const float *values)
{
    const struct device_config *config = &head.device->config;
    uint32_t position = head.row->position;
    if (config->cache.format == KV_FP8)
        fp8_kv_write(fp8_shape(head), head_in_block(head, position), position % config->page.tokens,
                     values);
    else
        dtype_convert(plain_token(head, position), config->page.dtype, values, DTYPE_F32,
                      layer_of(head)->need.head_dim);
}

static void multiply(struct kv_head head, const void *kv, enum dtype dtype, uint32_t tokens,
                     struct kv_product by)
{
    const struct loops *loops = head.device->loops;
    uint32_t head_dim = layer_of(head)->need.head_dim;
    if (head.side == KV_KEYS)
        loops->multiply_transposed(&(struct gemm){by.scores, by.score_stride, by.queries, head_dim,
                                                  kv, head_dim, dtype, by.rows, .depth = head_dim,
                                                  .width = tokens});
    else
        loops->multiply(&(struct gemm){by.attended, head_dim, by.scores, by.score_stride, kv,
                                       head_dim, dtype, by.rows, .depth = tokens,
                                       .width = head_dim});
}

static void scale_scores(struct kv_product product, const float *scales, uint32_t tokens)
{
    for (size_t row = 0; row < product.rows; row++)
        for (uint32_t i = 0; i < tokens; i++)
            product.scores[row * product.score_stride + i] *= scales[i] * WIDENED_FACTOR;
}

static void multiply_fp8(struct kv_head head, uint32_t position, uint32_t tokens,
                         struct kv_product product)
{
    struct fp8_head shape = fp8_shape(head);
    const uint8_t *start = (const uint8_t *)head_in_block(head, position);
    const uint8_t *codes = start + fp8_codes_offset(shape, position % shape.tokens);
    uint16_t widened[WIDENED_TOKENS * MAX_HEAD_DIM];
    for (size_t i = 0; i < (size_t)tokens * shape.head_dim; i++)
        widened[i] = (uint16_t)((codes[i] & 0x80) << 8 | (codes[i] & 0x7f) << 7);
    float scales[WIDENED_TOKENS];
    dtype_convert(scales, DTYPE_F32, start + fp8_scale_offset(shape, position % shape.tokens),
                  KV_SCALE_DTYPE, tokens);

    if (head.side == KV_VALUES)
        scale_scores(product, scales, tokens);
    multiply(head, widened, DTYPE_F16, tokens, product);
    if (head.side == KV_KEYS)
        scale_scores(product, scales, tokens);
}

void kv_multiply(struct kv_head head, uint32_t first, uint32_t count, struct kv_product product)
{
    const struct device_config *config = &head.device->config;
    struct page_layout page = config->page;
    for (uint32_t position = first, tokens = 0; position < first + count; position += tokens) {
        tokens = smaller(page.tokens - position % page.tokens, first + count - position);
        if (config->cache.format == KV_FP8) {
            tokens = smaller(tokens, WIDENED_TOKENS);
            multiply_fp8(head, position, tokens, product);
        } else {
            multiply(head, plain_token(head, position), page.dtype, tokens, product);
        }
        product.scores += tokens;
    }
}
