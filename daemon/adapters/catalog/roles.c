/* roles.c - what each version is to its names, and which of them is the default adapter. */
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "base/text/cstring.h"

#define DIGEST_PREFIX "sha256:"

/* ---- The default adapter */

/* What follows NAME in --default-adapter: "", or "@" and a version. NULL for another name. */
static const char *default_suffix(const struct catalog *catalog, const char *name)
{
    const char *text = catalog->limits.default_adapter;
    if (!text || !text_starts_with(text, name))
        return NULL;
    text += strlen(name);
    return !*text || *text == '@' ? text : NULL;
}

bool catalog_is_default_name(const struct catalog *catalog, const char *name)
{
    return default_suffix(catalog, name) != NULL;
}

bool version_is_fixed_default(const struct catalog *catalog, const struct adapter *adapter,
                              const struct version *version)
{
    const char *suffix = default_suffix(catalog, adapter->name);
    if (!suffix || !*suffix++)
        return false;
    if (!text_starts_with(suffix, DIGEST_PREFIX))
        return strtoul(suffix, NULL, 10) == version->number;
    suffix += strlen(DIGEST_PREFIX);
    return strncasecmp(digest_text(&version->content->digest).text, suffix, strlen(suffix)) == 0;
}

bool adapter_check_not_default(const struct catalog *catalog, const struct adapter *adapter,
                               uint32_t number, struct error *err)
{
    const struct version *version = adapter_version(adapter, number);
    bool is_default = number ? version && version_is_fixed_default(catalog, adapter, version)
                             : default_suffix(catalog, adapter->name) != NULL;
    return !is_default ||
           fail(err, ERR_CONFLICT,
                "'%s' is the --default-adapter, which serves every request that names no adapter; "
                "restart lorad without that option first",
                catalog->limits.default_adapter);
}

/* ---- Roles */

void version_set_role(struct version *version, enum content_role role)
{
    atomic_uint *counts = internals_of(version->content)->roles;
    if (role != ROLE_NONE)
        counts[role]++;
    if (version->role != ROLE_NONE)
        counts[version->role]--;
    version->role = role;
}

static enum content_role role_of(const struct catalog *catalog, const struct adapter *adapter,
                                 const struct version *version)
{
    const struct adapter_state *state = &adapter->state;
    if (state->disabled)
        return ROLE_NONE;
    if (version->number == state->live || version->number == state->canary ||
        version_is_fixed_default(catalog, adapter, version))
        return ROLE_SERVING;
    return version->number == state->previous ? ROLE_PREVIOUS : ROLE_NONE;
}

void adapter_assign_roles(const struct catalog *catalog, struct adapter *adapter)
{
    for (size_t i = 0; i < adapter->count; i++)
        version_set_role(&adapter->versions[i], role_of(catalog, adapter, &adapter->versions[i]));
}

void adapter_assign_new_role(const struct catalog *catalog, struct adapter *adapter,
                             struct version *version)
{
    if (role_of(catalog, adapter, version) != ROLE_NONE)
        adapter_assign_roles(catalog, adapter);
}

enum content_role content_role(const struct content *content)
{
    const struct content_internals *internals = (const struct content_internals *)content;
    if (internals->roles[ROLE_SERVING] || internals->selections)
        return ROLE_SERVING;
    return internals->roles[ROLE_PREVIOUS] ? ROLE_PREVIOUS : ROLE_NONE;
}
