#include "formats/fingerprint.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "formats/quantized.h"

/* ---- The fingerprint. Every list here is frozen: a model that lorad has ever served must go on
 * hashing the same bytes in the same order. Add to a list only what such models lack. */

/* Each sample may cost a seek, so there are few. Training moves nearly every value of a tensor. */
#define SAMPLE_COUNT 3
#define SAMPLE_VALUES 256
#define QUANTIZED_SAMPLE_BYTES 1024

static const uint32_t outer_modules[] = {MODULE_EMBEDDING, MODULE_FINAL_NORM, MODULE_HEAD};

static const enum site layer_sites[] = {
    SITE_Q,        SITE_K,      SITE_V,      SITE_O,
    SITE_GATE,     SITE_UP,     SITE_DOWN,   SITE_ATTENTION_NORM,
    SITE_MLP_NORM, SITE_Q_NORM, SITE_K_NORM,
};

static const enum site expert_sites[] = {SITE_GATE, SITE_UP, SITE_DOWN};

static const enum quantized_part quantized_parts[] = {
    QUANTIZED_CODES, QUANTIZED_SCALES, QUANTIZED_ZEROS,         QUANTIZED_GROUPS,
    QUANTIZED_STATE, QUANTIZED_TABLE,  QUANTIZED_NESTED_SCALES, QUANTIZED_NESTED_TABLE,
};

/* Without a default, so that the compiler asks for a new packing's number. */
static uint32_t packing_number(enum packing packing)
{
    switch (packing) {
    case PACKING_NONE:
        break;
    case PACKING_GPTQ:
        return 1;
    case PACKING_GPTQ_V2:
        return 2;
    case PACKING_AWQ:
        return 3;
    case PACKING_BNB_NF4:
        return 4;
    case PACKING_BNB_INT8:
        return 5;
    case PACKING_BYTES:
        return 6;
    case PACKING_MXFP4:
        return 7;
    }
    return 0;
}

static struct module_info first_layer(const struct model_config *model, enum site site)
{
    return model_module(model, module_at(0, site));
}

static struct hasher *hash_model(const struct model_config *model)
{
    const struct model_shape *shape = &model->shape;
    const uint32_t sizes[] = {shape->layers,   shape->hidden,   shape->intermediate, shape->heads,
                              shape->kv_heads, shape->head_dim, shape->vocab};
    const uint32_t experts[] = {shape->experts, shape->active_experts};
    const float epsilon = model->norm_epsilon;
    const uint8_t flags[] = {model->tied_head, first_layer(model, SITE_Q).has_bias,
                             first_layer(model, SITE_O).has_bias,
                             first_layer(model, SITE_GATE).has_bias,
                             first_layer(model, SITE_Q_NORM).kind != MODULE_ABSENT};
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, sizes, sizeof sizes);
    if (shape->experts)
        hasher_add(hasher, experts, sizeof experts);
    hasher_add(hasher, &epsilon, sizeof epsilon);
    hasher_add(hasher, flags, sizeof flags);
    return hasher;
}

/* The start, the middle and the end, as floats, so that a widened copy is the same model. */
static void hash_samples(struct hasher *hasher, const struct tensor *tensor)
{
    for (uint64_t i = 0; tensor && i < SAMPLE_COUNT; i++) {
        float values[SAMPLE_VALUES];
        size_t count = MIN(SAMPLE_VALUES, tensor->count);
        tensor_read(tensor, (tensor->count - count) * i / (SAMPLE_COUNT - 1), count, values);
        hasher_add(hasher, values, count * sizeof *values);
    }
}

static void hash_module(struct hasher *hasher, const struct checkpoint *checkpoint, uint32_t module)
{
    hash_samples(hasher, checkpoint_stored(checkpoint, module).weight);
    hash_samples(hasher, checkpoint_stored(checkpoint, module).bias);
    const struct quantized *matrix = checkpoint_quantized(checkpoint, module);
    if (!matrix)
        return;
    uint32_t packing = packing_number(matrix->scheme->packing);
    hasher_add(hasher, &packing, sizeof packing);
    for (size_t i = 0; i < COUNT_OF(quantized_parts); i++) {
        const struct tensor *tensor = matrix->parts[quantized_parts[i]];
        if (tensor)
            hasher_add(hasher, tensor->data, MIN(tensor->size_bytes, QUANTIZED_SAMPLE_BYTES));
    }
}

struct digest checkpoint_fingerprint(const struct checkpoint *checkpoint)
{
    const struct model_shape *shape = &checkpoint_model(checkpoint)->shape;
    struct hasher *hasher = hash_model(checkpoint_model(checkpoint));
    for (size_t i = 0; i < COUNT_OF(outer_modules); i++)
        hash_module(hasher, checkpoint, outer_modules[i]);
    for (uint32_t layer = 0; layer < shape->layers; layer++)
        for (size_t i = 0; i < COUNT_OF(layer_sites); i++)
            hash_module(hasher, checkpoint, module_at(layer, layer_sites[i]));
    for (uint32_t layer = 0; shape->experts && layer < shape->layers; layer++) {
        hash_module(hasher, checkpoint, router_module(shape, layer));
        for (uint32_t expert = 0; expert < shape->experts; expert++)
            for (size_t i = 0; i < COUNT_OF(expert_sites); i++)
                hash_module(hasher, checkpoint,
                            expert_module(shape, layer, expert, expert_sites[i]));
    }
    /* In the order in which a family's file first adds each site. */
    for (uint32_t module = extra_module(shape, 0, 0); module < module_count(shape); module++)
        hash_module(hasher, checkpoint, module);
    return hasher_finish(hasher);
}

struct digest model_fingerprint(const struct model_config *model)
{
    return hasher_finish(hash_model(model));
}

/* ---- The checksum. It guards against accidents, so XXH3 will do, at the speed of memory. */

#define PIECE_BYTES (16 * MIB)

struct piece {
    const char *bytes;
    size_t size_bytes;
    uint32_t dtype;
    XXH128_hash_t sum;
};

struct pieces {
    struct piece *items;
    size_t count, capacity;
    const atomic_bool *cancel;
};

static void add_pieces(struct pieces *pieces, const struct tensor *tensor)
{
    for (uint64_t start = 0; tensor && start < tensor->size_bytes; start += PIECE_BYTES) {
        pieces->items = array_reserve(pieces->items, &pieces->capacity, pieces->count + 1,
                                      sizeof *pieces->items);
        pieces->items[pieces->count++] =
            (struct piece){(const char *)tensor->data + start,
                           MIN(PIECE_BYTES, tensor->size_bytes - start), .dtype = tensor->dtype};
    }
}

static void sum_piece(void *context, size_t index)
{
    const struct pieces *pieces = context;
    struct piece *piece = &pieces->items[index];
    if (pieces->cancel && *pieces->cancel)
        return;
    size_t offset = (uintptr_t)piece->bytes % (size_t)getpagesize();
    void *first_page = (void *)(piece->bytes - offset);
    piece->sum = XXH3_128bits_withSeed(piece->bytes, piece->size_bytes, piece->dtype);

    /* The pages stay in the kernel's cache, but no longer count as this process's memory. */
    madvise(first_page, offset + piece->size_bytes, MADV_DONTNEED);
}

struct digest checkpoint_checksum(const struct checkpoint *checkpoint, const atomic_bool *cancel)
{
    const struct model_config *model = checkpoint_model(checkpoint);
    struct pieces pieces = {.cancel = cancel};
    for (uint32_t module = 0; module < module_count(&model->shape); module++) {
        const struct quantized *matrix = checkpoint_quantized(checkpoint, module);
        if (module != MODULE_HEAD || !model->tied_head)
            add_pieces(&pieces, checkpoint_stored(checkpoint, module).weight);
        add_pieces(&pieces, checkpoint_stored(checkpoint, module).bias);
        for (size_t part = 0; matrix && !matrix->first_row && part < QUANTIZED_PART_COUNT; part++)
            add_pieces(&pieces, matrix->parts[part]);
    }
    jobs_for_each(jobs_core_count(), pieces.count, sum_piece, &pieces);
    struct hasher *hasher = hasher_new();
    for (size_t i = 0; i < pieces.count; i++)
        hasher_add(hasher, &pieces.items[i].sum, sizeof pieces.items[i].sum);
    free(pieces.items);
    return hasher_finish(hasher);
}
