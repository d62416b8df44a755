#include "adapters/pack/binding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/pack/pack.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "formats/fingerprint.h"
#include "formats/peft/peft.h"

/* The version records the daemon's keys with its own, so that it still opens after a restart
 * without them, and on a machine that a manifest takes it to. */
static json_t *all_ignored_keys(const struct base_model *base, const json_t *own)
{
    json_t *keys = own ? json_deep_copy(own) : json_array();
    for (char *const *key = base->ignored_keys; key && *key; key++) {
        size_t i = 0;
        while (i < json_array_size(keys) &&
               strcmp(json_string_value(json_array_get(keys, i)), *key) != 0)
            i++;
        if (i == json_array_size(keys))
            json_array_append_new(keys, json_text(*key));
    }
    return keys;
}

static struct peft_adapter *open_peft(const struct base_model *base, const char *folder,
                                      const json_t *ignored_keys, struct error *err)
{
    size_t key_count = json_array_size(ignored_keys);
    const char **keys = xcalloc(key_count + 1, sizeof *keys);
    for (size_t i = 0; i < key_count; i++)
        keys[i] = json_string_value(json_array_get(ignored_keys, i));

    uint32_t vocab = base->config->shape.vocab;
    struct peft_options options = {
        .model = base->config,
        .base = base->checkpoint,
        .base_name = base->source,
        .ignore_keys = keys,
        .ignore_key_count = key_count,
        .max_added_tokens = MAX(base->max_vocab, vocab) - vocab,
    };
    struct peft_adapter *peft = peft_open(folder, &options, err);
    free(keys);
    return peft;
}

/* The workers have the weights as they were at the start, so nothing may be derived from others. */
static bool check_base_unchanged(const struct base_model *base, struct error *err)
{
    if (!base->checkpoint || !checkpoint_was_overwritten(base->checkpoint))
        return true;
    struct checkpoint *now = checkpoint_open(base->folder, base->config, err);
    struct digest checksum = now ? checkpoint_checksum(now, NULL) : (struct digest){0};
    checkpoint_close(now);
    return digest_equal(&checksum, &base->checksum) ||
           fail(err, ERR_CONFLICT,
                "the base's weights have been overwritten since lorad started; put the earlier "
                "ones back, or restart lorad");
}

bool binding_open(struct content_table *contents, const char *folder, json_t *ignored_keys,
                  struct binding *out, struct error *err)
{
    *out = (struct binding){0};
    json_t *keys = all_ignored_keys(&contents->base, ignored_keys);
    if (check_base_unchanged(&contents->base, err))
        out->peft = open_peft(&contents->base, folder, keys, err);
    if (!out->peft) {
        json_decref(keys);
        return false;
    }

    const struct peft_summary *summary = peft_summary(out->peft);
    struct pack_size size = pack_measure(out->peft, contents->base.page);
    out->used_bytes = size.used_bytes;
    out->row = (struct content_row){
        .packing = contents->packing,
        .pages = size.pages,
        .rank = size.largest_rank,
        .features = size.features,
        .vocab = size.vocab,
        .head = json_dumps(summary->head, JSON_COMPACT),
        .saves_weights = summary->saves_weights,
    };
    if (summary->unmixable)
        snprintf(out->row.unmixable, sizeof out->row.unmixable, "%s", summary->unmixable);

    out->warnings = json_array();
    for (size_t i = 0; i < summary->warning_count; i++)
        json_array_append_new(out->warnings, json_text(summary->warnings[i]));
    out->details = json_pack("{s:o, s:o, s:o, s:o}", "alpha", json_finite(summary->alpha),
                             "targets", json_text(summary->targets), "declared_base",
                             json_text(summary->declared_base), "ignored_keys", keys);
    if (summary->head)
        json_put(out->details, "head", json_deep_copy(summary->head));
    return true;
}

bool binding_open_stored(struct content_table *contents, const struct digest *digest,
                         enum blob_check check, struct binding *out, struct error *err)
{
    *out = (struct binding){0};
    json_t *details = NULL;
    char *view = blobs_view(contents->store, digest, check, &details, err);
    bool ok = view && binding_open(contents, view, json_field(details, "ignored_keys"), out, err);
    json_decref(details);
    out->view = view;
    out->row.digest = *digest;
    return ok;
}

bool binding_pack(struct content_table *contents, struct binding *binding, struct error *err)
{
    binding->run = malloc(binding->used_bytes);
    if (!binding->run)
        return fail(err, ERR_MEMORY, "packing needs %s of RAM",
                    size_text(binding->used_bytes).text);
    return pack_write(binding->peft, contents->base.page, jobs_core_count(), binding->run, err);
}

void binding_close(struct binding *binding)
{
    peft_close(binding->peft);
    store_discard(binding->view);
    json_decref(binding->warnings);
    json_decref(binding->details);
    free(binding->run);
    free((char *)binding->row.head);
    *binding = (struct binding){0};
}
