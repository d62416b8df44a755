/* verdict.c - decides whether an import is a new version of its name, or a repetition.
 *
 * People repeat imports: a restart with --lora-modules, a script that adds a run's checkpoints. A
 * repetition must never undo a roll-out, even once the version that it repeats has been removed.
 */
#include <stdlib.h>
#include <string.h>

#include "adapters/catalog/state.h"
#include "adapters/import/state.h"

/* What is known of the name's past. */
struct past {
    uint32_t number;      /* the last that stood for this content and these defaults, or 0 */
    uint32_t ever_number; /* the same with any defaults, even before the name was removed whole */
    enum module_record record;
};

static bool read_past(const struct import *import, struct past *out, struct error *err)
{
    struct database *db = import->catalog->db;
    const struct import_request *request = import->request;
    const struct digest *content = &import->binding.row.digest;
    struct module_row module = import_module_row(import);
    database_begin_read(db);
    out->number = db_number_of(db, request->name, content, import->defaults.text,
                               request->intent == IMPORT_REPEAT);
    out->ever_number = db_number_ever_of(db, request->name, content);
    out->record = db_compare_module(db, &module);
    return database_finish(db, err);
}

struct module_row import_module_row(const struct import *import)
{
    return (struct module_row){import->request->name, import->binding.row.digest,
                               import_files_digest(import), import->defaults.text};
}

static bool has_same_defaults(const struct import *import, const struct version *version)
{
    return strcmp(sampling_defaults_text(&version->defaults).text, import->defaults.text) == 0 ||
           (version->defaults_unread && import->request->intent == IMPORT_REPEAT);
}

/* The name's version with this content: the live one if several have it. */
static const struct version *find_version(const struct import *import,
                                          const struct adapter *adapter, bool with_any_defaults)
{
    const struct version *found = NULL;
    uint32_t number = import->request->number;
    for (size_t i = 0; i < adapter->count; i++) {
        const struct version *version = &adapter->versions[i];
        if (digest_equal(&version->content->digest, &import->binding.row.digest) &&
            (with_any_defaults || has_same_defaults(import, version)) &&
            (number ? version->number == number : !found || version->number == adapter->state.live))
            found = version;
    }
    return found;
}

/* --lora-modules moves a name when what it gives has changed, and only then. */
static struct verdict judge_module(const struct import *import, const struct adapter *adapter,
                                   const struct past *past)
{
    const struct version *known = find_version(import, adapter, false);
    if (past->record == MODULE_CHANGED)
        return (struct verdict){known ? VERDICT_PROMOTE : VERDICT_NEW, .version = known};
    if (!known)
        known = find_version(import, adapter, true);
    if (known)
        return (struct verdict){VERDICT_KNOWN, .version = known};
    if (past->record == MODULE_UNCHANGED || past->ever_number)
        return (struct verdict){VERDICT_REMOVED, .removed_number = past->ever_number};
    return (struct verdict){.kind = VERDICT_NEW};
}

/* A request may give a repository no second name: not by another spelling, and not, where the first
 * is disabled, by one that the hub redirects. */
static bool check_only_name(const struct import *import, struct error *err)
{
    struct database *db = import->catalog->db;
    const char *source = import->request->source;
    char *other = catalog_name_of_repository(import->catalog, source);
    database_begin_read(db);
    char *disabled = db_disabled_name_with(db, &import->binding.row.digest, import->commit);
    bool ok = database_finish(db, err) &&
              ((!disabled && !other) || fail(err, ERR_CONFLICT, "'%s' is %s under another name",
                                             source, disabled ? "disabled" : "in the catalog"));
    free(disabled);
    free(other);
    return ok;
}

bool import_judge(const struct import *import, const struct adapter *adapter, struct verdict *out,
                  struct error *err)
{
    const struct import_request *request = import->request;
    struct past past;
    *out = (struct verdict){.kind = VERDICT_NEW};
    if (!adapter)
        return !request->on_demand || request->origin != IMPORT_HUB || check_only_name(import, err);
    if (!read_past(import, &past, err))
        return false;
    const struct version *known = find_version(import, adapter, false);
    if (request->intent == IMPORT_MODULE)
        *out = judge_module(import, adapter, &past);
    else if (known)
        *out = (struct verdict){VERDICT_KNOWN, .version = known};
    else if (past.number && !request->number && request->intent != IMPORT_FORCE)
        *out = (struct verdict){VERDICT_REMOVED, .removed_number = past.number};
    return true;
}
