/* blend.h - adapters combined with the arithmetic of LoRAX's merged_adapters.
 *
 * The A factors are combined with each other, element by element, and so are the B factors. That is
 * not the weighted sum of the adapters, which is a mix: `linear` gives s(Σ w·B)(Σ w·A), with the
 * first part's scale s. So a blend needs weights of its own. It is a version without a name, made
 * on first use and kept while it is among the latest used. Any thread may call in.
 */
#pragma once

#include <stdbool.h>

#include "adapters/catalog/catalog.h"

struct blend_recipe {
    enum blend_pruning {
        PRUNE_NOTHING,
        PRUNE_SMALLEST,
        PRUNE_AT_RANDOM, /* the same elements each time, and without rescaling the rest */
    } pruning;
    enum blend_election {
        ELECT_NOTHING, /* a plain sum */
        ELECT_BY_TOTAL,
        ELECT_BY_FREQUENCY,
    } election;
    float density; /* the share that pruning keeps */
};

struct blend {
    const struct selected *parts; /* in the request's order */
    uint32_t count;
    struct blend_recipe recipe;
};

struct blends;

struct blends *blends_new(struct catalog *catalog);

/* Before the catalog closes. NULL is allowed. */
void blends_free(struct blends *blends);

/* Both return a version for blend_release, or NULL. The second makes it if need be, and so blocks.
 */
struct content *blends_find(struct blends *blends, const struct blend *blend);
struct content *blends_make(struct blends *blends, const struct blend *blend, struct error *err);

/* NULL is allowed. */
void blend_release(struct content *content);

/* Gives back the room that imports or other programs have come to need. It blocks. */
void blends_trim(struct blends *blends);

/* ---- blend_write.c */

struct content_table;

/* Writes it as a PEFT adapter. `seed` decides what random pruning keeps. */
bool blend_write(struct content_table *contents, const struct blend *blend, uint64_t seed,
                 const char *folder, struct error *err);
