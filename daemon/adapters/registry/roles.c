/* roles.c - what each version is to its names, and which of them is the default adapter. */
#include <stdlib.h>
#include <string.h>

#include "adapters/registry/state.h"
#include "base/text/cstring.h"

#define DIGEST_PREFIX "sha256:"

/* ---- The default adapter */

/* What follows NAME in --default-adapter: "", or "@" and a version. NULL for another name. */
static const char *default_suffix(const struct registry *registry, const char *name)
{
    const char *text = registry->limits.default_adapter;
    if (!text || !text_starts_with(text, name))
        return NULL;
    text += strlen(name);
    return !*text || *text == '@' ? text : NULL;
}

bool edition_is_fixed_default(const struct registry *registry, const struct adapter *adapter,
                              const struct edition *edition)
{
    const char *suffix = default_suffix(registry, adapter->name);
    if (!suffix || !*suffix++)
        return false;
    if (!text_starts_with(suffix, DIGEST_PREFIX))
        return strtoul(suffix, NULL, 10) == edition->number;
    suffix += strlen(DIGEST_PREFIX);
    return strncasecmp(digest_text(&edition->version->digest).text, suffix, strlen(suffix)) == 0;
}

bool adapter_check_not_default(const struct registry *registry, const struct adapter *adapter,
                               uint32_t number, struct error *err)
{
    const struct edition *edition = adapter_edition(adapter, number);
    bool is_default = number ? edition && edition_is_fixed_default(registry, adapter, edition)
                             : default_suffix(registry, adapter->name) != NULL;
    return !is_default ||
           fail(err, ERR_CONFLICT,
                "'%s' is the --default-adapter, which serves every request that names no adapter; "
                "restart lorad without that option first",
                registry->limits.default_adapter);
}

/* It does not resolve as a request would, because that would count as a draw for the canary. */
bool registry_check_default(struct registry *registry, struct error *err)
{
    struct selection selection;
    if (!registry_find(registry, registry->limits.default_adapter, &selection, err))
        return false;
    const char *name = selection.terms->name;
    pthread_rwlock_rdlock(&registry->view);
    const struct adapter *adapter = registry_adapter(registry, name);
    bool ok = (adapter && !adapter->state.disabled) ||
              fail(err, ERR_CONFLICT, "'%s' is disabled; `loractl enable %s` serves it again", name,
                   name);
    pthread_rwlock_unlock(&registry->view);
    selection_free(&selection);
    return ok;
}

/* ---- Roles */

void edition_set_role(struct edition *edition, enum version_role role)
{
    atomic_uint *counts = shelved_of(edition->version)->roles;
    if (role != ROLE_NONE)
        counts[role]++;
    if (edition->role != ROLE_NONE)
        counts[edition->role]--;
    edition->role = role;
}

static enum version_role role_of(const struct registry *registry, const struct adapter *adapter,
                                 const struct edition *edition)
{
    const struct adapter_state *state = &adapter->state;
    if (state->disabled)
        return ROLE_NONE;
    if (edition->number == state->live || edition->number == state->canary ||
        edition_is_fixed_default(registry, adapter, edition))
        return ROLE_SERVING;
    return edition->number == state->previous ? ROLE_PREVIOUS : ROLE_NONE;
}

void adapter_assign_roles(const struct registry *registry, struct adapter *adapter)
{
    for (size_t i = 0; i < adapter->count; i++)
        edition_set_role(&adapter->editions[i], role_of(registry, adapter, &adapter->editions[i]));
}

void adapter_assign_new_role(const struct registry *registry, struct adapter *adapter,
                             struct edition *edition)
{
    if (role_of(registry, adapter, edition) != ROLE_NONE)
        adapter_assign_roles(registry, adapter);
}

enum version_role version_role(const struct version *version)
{
    const struct shelved *shelved = (const struct shelved *)version;
    if (shelved->roles[ROLE_SERVING] || shelved->selections)
        return ROLE_SERVING;
    return shelved->roles[ROLE_PREVIOUS] ? ROLE_PREVIOUS : ROLE_NONE;
}
