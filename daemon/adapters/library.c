#include "adapters/library.h"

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
                         base->config->quantization.coding.kind};
    struct hasher *hasher = hasher_new();
    hasher_add(hasher, &base->fingerprint, sizeof base->fingerprint);
    hasher_add(hasher, &base->checksum, sizeof base->checksum);
    hasher_add(hasher, layout, sizeof layout);
    return hasher_finish(hasher);
}

bool library_open(struct library *library, struct store *store, const struct base_model *base,
                  struct error *err)
{
    *library = (struct library){.store = store, .base = *base, .packing = packing_of(base)};
    pthread_mutex_init(&library->lock, NULL);
    pthread_mutex_init(&library->loading_text, NULL);
    return own_text_digest_base(library, err);
}

void library_close(struct library *library)
{
    size_t cursor = 0;
    for (void *known; (known = table_next(&library->tokenizer_digests, &cursor));)
        free(known);
    table_free(&library->tokenizer_digests);
    table_free(&library->tokenizers);
    table_free(&library->versions);
    pthread_mutex_destroy(&library->lock);
    pthread_mutex_destroy(&library->loading_text);
}

struct version *library_stand_in(struct library *library, const struct content_row *content,
                                 const char *name, uint32_t number)
{
    struct shelved *shelved = xcalloc(1, sizeof *shelved);
    char *label = xasprintf("%s@%u", name, number);
    table_put(&shelved->labels, label, strlen(label), label);
    shelved->library = library;
    shelved->holds = 1;
    shelved->own = own_text_beyond_base(library, &content->text);
    shelved->version = (struct version){
        .digest = content->digest,
        .label = label,
        .rank = content->rank,
        .features = content->features,
        .vocab = content->vocab,
        .unmixable = *content->unmixable ? xstrdup(content->unmixable) : NULL,
        .own_text = digest_is_set(&shelved->own.tokenizer) || digest_is_set(&shelved->own.chat) ||
                    digest_is_set(&shelved->own.end_tokens),
    };
    return &shelved->version;
}

struct version *library_version(struct library *library, const struct content_row *content,
                                const char *name, uint32_t number)
{
    pthread_mutex_lock(&library->lock);
    struct version *version =
        table_get(&library->versions, &content->digest, sizeof(struct digest));
    if (version) {
        version_hold(version);
    } else {
        version = library_stand_in(library, content, name, number);
        version->pages = content->pages;
        version->size_bytes = (uint64_t)content->pages * library->base.page.bytes;
        table_put(&library->versions, &version->digest, sizeof(struct digest), version);
    }
    pthread_mutex_unlock(&library->lock);
    return version;
}

void library_relabel(struct version *version, const char *label)
{
    if (strcmp(version->label, label) == 0)
        return;
    struct shelved *shelved = shelved_of(version);
    pthread_mutex_lock(&shelved->library->lock);
    char *kept = table_get(&shelved->labels, label, strlen(label));
    if (!kept) {
        kept = xstrdup(label);
        table_put(&shelved->labels, kept, strlen(kept), kept);
    }
    version->label = kept;
    pthread_mutex_unlock(&shelved->library->lock);
}

bool library_holds(struct library *library, const struct digest *digest)
{
    pthread_mutex_lock(&library->lock);
    bool held = table_get(&library->versions, digest, sizeof *digest);
    pthread_mutex_unlock(&library->lock);
    return held;
}

struct version *version_hold(struct version *version)
{
    shelved_of(version)->holds++;
    return version;
}

void version_release(struct version *version)
{
    if (!version)
        return;
    struct shelved *shelved = shelved_of(version);
    struct library *library = shelved->library;

    /* Under the lock, so that library_version can't find it between the last release and the end.
     */
    pthread_mutex_lock(&library->lock);
    bool last = --shelved->holds == 0;
    if (last && version->pages)
        table_remove(&library->versions, &version->digest, sizeof(struct digest));
    pthread_mutex_unlock(&library->lock);
    if (!last)
        return;

    if (!version->merged)
        library->released = true;
    own_text_unload(shelved);
    size_t cursor = 0;
    for (char *label; (label = table_next(&shelved->labels, &cursor));)
        free(label);
    table_free(&shelved->labels);
    free((char *)version->unmixable);
    free(shelved);
}
