#include "adapters/content_table.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/own_text.h"
#include "adapters/pack/pack.h"
#include "base/memory.h"

/* Packing reads the base for DoRA's gains, and to leave out saved weights that equal its own. So
 * every byte of it counts, and so does --quantize. */
static struct digest packing_of(const struct base_model *base)
{
    uint32_t layout[] = {PACK_FORMAT, base->page.dtype, base->page.bytes, page_slices(base->page),
                         base->config->quantization.quant.kind};
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, &base->fingerprint, sizeof base->fingerprint);
    hasher_add(hasher, &base->checksum, sizeof base->checksum);
    hasher_add(hasher, layout, sizeof layout);
    return hasher_finish(hasher);
}

bool content_table_open(struct content_table *contents, struct store *store,
                        const struct base_model *base, struct error *err)
{
    *contents = (struct content_table){.store = store, .base = *base, .packing = packing_of(base)};
    pthread_mutex_init(&contents->lock, NULL);
    pthread_mutex_init(&contents->loading_text, NULL);
    return own_text_digest_base(contents, err);
}

void content_table_close(struct content_table *contents)
{
    size_t cursor = 0;
    for (void *known; (known = table_next(&contents->tokenizer_digests, &cursor));)
        free(known);
    table_free(&contents->tokenizer_digests);
    table_free(&contents->tokenizers);
    table_free(&contents->by_digest);
    pthread_mutex_destroy(&contents->lock);
    pthread_mutex_destroy(&contents->loading_text);
}

struct content *content_table_stand_in(struct content_table *contents,
                                       const struct content_row *content, const char *name,
                                       uint32_t number)
{
    struct content_internals *internals = xcalloc(1, sizeof *internals);
    char *label = xasprintf("%s@%u", name, number);
    table_put(&internals->labels, label, strlen(label), label);
    internals->contents = contents;
    internals->holds = 1;
    internals->own = own_text_beyond_base(contents, &content->text);
    internals->content = (struct content){
        .digest = content->digest,
        .label = label,
        .rank = content->rank,
        .features = content->features,
        .vocab = content->vocab,
        .head = head_parse(content->head),
        .unmixable = *content->unmixable ? xstrdup(content->unmixable) : NULL,
        .own_text = digest_is_set(&internals->own.tokenizer) ||
                    digest_is_set(&internals->own.chat) ||
                    digest_is_set(&internals->own.end_tokens),
    };
    return &internals->content;
}

struct content *content_table_get(struct content_table *contents, const struct content_row *row,
                                  const char *name, uint32_t number)
{
    pthread_mutex_lock(&contents->lock);
    struct content *content = table_get(&contents->by_digest, &row->digest, sizeof(struct digest));
    if (content) {
        content_hold(content);
    } else {
        content = content_table_stand_in(contents, row, name, number);
        content->pages = row->pages;
        content->size_bytes = (uint64_t)row->pages * contents->base.page.bytes;
        table_put(&contents->by_digest, &content->digest, sizeof(struct digest), content);
    }
    pthread_mutex_unlock(&contents->lock);
    return content;
}

void content_table_relabel(struct content *content, const char *label)
{
    if (strcmp(content->label, label) == 0)
        return;
    struct content_internals *internals = internals_of(content);
    pthread_mutex_lock(&internals->contents->lock);
    char *kept = table_get(&internals->labels, label, strlen(label));
    if (!kept) {
        kept = xstrdup(label);
        table_put(&internals->labels, kept, strlen(kept), kept);
    }
    content->label = kept;
    pthread_mutex_unlock(&internals->contents->lock);
}

bool content_table_holds(struct content_table *contents, const struct digest *digest)
{
    pthread_mutex_lock(&contents->lock);
    bool held = table_get(&contents->by_digest, digest, sizeof *digest);
    pthread_mutex_unlock(&contents->lock);
    return held;
}

struct content *content_hold(struct content *content)
{
    internals_of(content)->holds++;
    return content;
}

void content_release(struct content *content)
{
    if (!content)
        return;
    struct content_internals *internals = internals_of(content);
    struct content_table *contents = internals->contents;

    /* Under the lock, so that content_table_get can't find it between the last release and the end.
     */
    pthread_mutex_lock(&contents->lock);
    bool last = --internals->holds == 0;
    if (last && content->pages)
        table_remove(&contents->by_digest, &content->digest, sizeof(struct digest));
    pthread_mutex_unlock(&contents->lock);
    if (!last)
        return;

    if (!content->merged)
        contents->released = true;
    own_text_unload(internals);
    size_t cursor = 0;
    for (char *label; (label = table_next(&internals->labels, &cursor));)
        free(label);
    table_free(&internals->labels);
    free((char *)content->unmixable);
    head_free(&content->head);
    free(internals);
}
