#include "control/imports/merging.h"

#include <stdlib.h>
#include <string.h>

#include "adapters/merge/merge.h"
#include "base/memory.h"

/* A bare name gets its live version's number, so that the merge never uses a canary. */
static bool append_term(struct catalog *catalog, const char *term, struct buffer *mix,
                        struct error *err)
{
    const char *weight = strrchr(term, ':');
    if (!weight)
        return fail_field(err, "merge", "'%.100s' has no weight; write NAME:WEIGHT, as in sql:0.7",
                          term);
    if (strchr(term, '@')) {
        buffer_append_text(mix, term);
        return true;
    }
    char *end = NULL;
    strtod(weight + 1, &end);
    if (end == weight + 1 || *end)
        return fail_field(err, "merge", "the weight in '%.100s' is not a number such as 0.7", term);
    char *name = xmemdup(term, weight - term);
    struct selection live;
    bool ok = catalog_find(catalog, name, &live, err);
    if (ok)
        buffer_printf(mix, "%s%s", live.label, weight);
    else if (err->code == ERR_NOT_FOUND && strchr(name, '+'))
        error_set(err, ERR_NOT_FOUND, "merge",
                  "no adapter is named '%.100s'; give each NAME:WEIGHT apart, with no '+'", name);
    selection_free(&live);
    free(name);
    return ok;
}

char *merge_source(struct catalog *catalog, const json_t *terms, struct error *err)
{
    struct buffer text = {0};
    bool ok = json_array_size(terms) || fail_field(err, "merge", "a merge needs at least one term");
    for (size_t i = 0; ok && i < json_array_size(terms); i++) {
        buffer_append_text(&text, i ? "+" : "");
        ok = append_term(catalog, json_string_value(json_array_get(terms, i)), &text, err);
    }
    struct selection mix = {0};
    char *source = ok && catalog_find_mix(catalog, buffer_text(&text), &mix, err)
                       ? xasprintf(MERGE_SOURCE_PREFIX "%s", mix.label)
                       : NULL;
    selection_free(&mix);
    buffer_free(&text);
    return source;
}

/* The weights are read from the source's text, as rounded there, so that the same source gives the
 * same digest. */
struct upload *merge_stage(struct catalog *catalog, struct store *store, const char *source,
                           struct sampling_defaults *defaults, struct error *err)
{
    struct selection mix;
    if (!catalog_find_mix(catalog, source + strlen(MERGE_SOURCE_PREFIX), &mix, err))
        return NULL;
    *defaults = selection_heaviest(&mix)->defaults;
    struct upload *upload = xcalloc(1, sizeof *upload);
    upload->folder = store_staging_folder(store, err);
    bool ok = upload->folder && merge_write(catalog, &mix, upload->folder, err);
    selection_free(&mix);
    if (!ok)
        upload_free(upload);
    return ok ? upload : NULL;
}
