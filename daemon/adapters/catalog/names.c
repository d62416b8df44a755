/* names.c - finds names and versions in memory, and says why one can't be had. */
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "base/cli/suggestion.h"
#include "base/memory.h"
#include "base/size.h"

#define MOST_SLIPS 3 /* keeps a search of thousands of long names short */

struct adapter *catalog_adapter(struct catalog *catalog, const char *name)
{
    return table_get(&catalog->adapters, name, strlen(name));
}

struct version *adapter_version(const struct adapter *adapter, uint32_t number)
{
    for (size_t i = adapter->count; i-- > 0;)
        if (adapter->versions[i].number == number)
            return &adapter->versions[i];
    return NULL;
}

const char *base_model_match(const struct base_model *base, const char *name)
{
    for (char *const *other = base->other_names; name && other && *other; other++)
        if (strcmp(name, *other) == 0)
            return name;
    return name && strcmp(name, base->served_name) == 0 ? name : NULL;
}

bool catalog_check_name(const struct catalog *catalog, const char *name, struct error *err)
{
    return name_check(name, base_model_match(&catalog->contents.base, name), err);
}

static bool is_match(const char *glob, const char *name)
{
    return strcmp(glob, name) == 0 || fnmatch(glob, name, 0) == 0;
}

bool catalog_name_matches(const char *glob, const char *name)
{
    if (!glob)
        return true;
    for (const char *end; (end = strchr(glob, '\n')); glob = end + 1) {
        char *first = xmemdup(glob, (size_t)(end - glob));
        bool matches = is_match(first, name);
        free(first);
        if (matches)
            return true;
    }
    return is_match(glob, name);
}

/* ---- Refusals */

static const char *nearest_name(struct catalog *catalog, const char *name, const char *visible)
{
    struct suggestion suggestion = suggestion_for(name);
    suggestion.distance = MIN(suggestion.distance, MOST_SLIPS + 1);
    size_t cursor = 0;
    for (const struct adapter *adapter; (adapter = table_next(&catalog->adapters, &cursor));)
        if (!adapter->versions[adapter->count - 1].restricted &&
            catalog_name_matches(visible, adapter->name))
            suggestion_consider(&suggestion, adapter->name);
    return suggestion.best;
}

bool catalog_fail_unknown(struct catalog *catalog, const char *name, const char *visible,
                          struct error *err)
{
    const char *nearest = nearest_name(catalog, name, visible);
    if (nearest)
        return fail(err, ERR_NOT_FOUND, "no adapter is named '%s'; did you mean '%s'?", name,
                    nearest);
    return fail(err, ERR_NOT_FOUND, "no adapter is named '%.*s'; %s", MAX_NAME_BYTES, name,
                strchr(name, '+') ? "a mix needs a weight for each term, as in 'a:0.7+b:0.3'"
                                  : "`loractl ls` and /v1/models list them");
}

bool adapter_fail_no_version(const struct adapter *adapter, const char *which, struct error *err)
{
    return fail(err, ERR_NOT_FOUND,
                "'%s' has no version '%.80s'; its newest is %u, and `loractl show` lists them all",
                adapter->name, which, adapter->versions[adapter->count - 1].number);
}

bool version_check_servable(const struct catalog *catalog, const struct adapter *adapter,
                            const struct version *version, struct error *err)
{
    const struct base_model *base = &catalog->contents.base;
    uint32_t room = MAX(base->max_vocab, base->config->shape.vocab);
    if (!version->content->pages)
        return fail(err, ERR_CONFLICT, "%s@%u %s, and is not served until `loractl rebase %s`",
                    adapter->name, version->number,
                    version->other_base ? "was checked against another base model"
                                        : "could not be read for the base model's page layout",
                    adapter->name);
    if (version->content->vocab > room)
        return fail(err, ERR_CONFLICT, "%s@%u has %u tokens, but the memory plan has room for %u",
                    adapter->name, version->number, version->content->vocab, room);
    return true;
}

bool adapter_check_expected(const struct adapter *adapter, const char *name, uint32_t expected_live,
                            struct error *err)
{
    uint32_t live = adapter ? adapter->state.live : 0;
    return expected_live == ANY_VERSION || expected_live == live ||
           fail(err, ERR_CONFLICT,
                "the live version of '%s' is now %u, not %u; nothing was changed, so look again",
                name, live, expected_live);
}

struct version *adapter_require_version(const struct adapter *adapter, uint32_t number,
                                        struct error *err)
{
    struct version *version = adapter_version(adapter, number);
    if (!version) {
        char text[16];
        snprintf(text, sizeof text, "%u", number);
        adapter_fail_no_version(adapter, text, err);
    }
    return version;
}
