#include "control/tiers/moves.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"
#include "control/state.h"
#include "control/tiers/pins.h"
#include "control/tiers/placement.h"
#include "control/waiting.h"

/* Each glob is matched against the whole catalog. */
#define MAX_GLOBS 100

/* ---- Targets */

/* What a name without a version stands for. */
enum scope {
    SCOPE_LIVE,
    SCOPE_ALL_VERSIONS,
    SCOPE_NAME, /* one row for the name, whether or not it can be served */
};

struct target {
    char *name;
    uint32_t number;
    struct content *content; /* held */
    bool pinned;             /* it is the live version of a pinned name */
    bool live;
    bool named;    /* by name, and not only through a glob */
    char *kept_by; /* the pinned name because of which an eviction leaves it */
};

struct targets {
    struct target *items;
    size_t count, capacity;
    json_t *seen;   /* the names and globs that were read, as keys */
    json_t *places; /* in `items`, by NAME@NUMBER */
    size_t globs;
    bool in_glob;
};

static void add_target(struct targets *targets, const struct adapter_row *row)
{
    char *label = xasprintf("%s@%u", row->name, row->number);
    const json_t *place = json_object_get(targets->places, label);
    if (place && targets->items) {
        targets->items[json_integer_value(place)].named |= !targets->in_glob;
    } else {
        json_put_count(targets->places, label, targets->count);
        targets->items = array_reserve(targets->items, &targets->capacity, targets->count + 1,
                                       sizeof *targets->items);
        bool live = row->number == row->live;
        targets->items[targets->count++] = (struct target){
            .name = xstrdup(row->name),
            .number = row->number,
            .content = content_hold(row->content),
            .pinned = live && row->pinned,
            .live = live,
            .named = !targets->in_glob,
        };
    }
    free(label);
}

static void free_targets(struct targets *targets)
{
    for (size_t i = 0; i < targets->count; i++) {
        free(targets->items[i].name);
        free(targets->items[i].kept_by);
        content_release(targets->items[i].content);
    }
    free(targets->items);
    json_decref(targets->seen);
    json_decref(targets->places);
}

static bool add_versions(struct catalog *catalog, const char *text, enum scope scope,
                         const struct adapter_list *versions, struct targets *targets,
                         struct error *err)
{
    if (scope == SCOPE_LIVE || strchr(text, '@')) {
        struct selection selection;
        if (!catalog_find(catalog, text, &selection, err))
            return false;
        const struct adapter_row *row = adapter_list_find(versions, selection.terms->number);
        selection_free(&selection);
        if (row)
            add_target(targets, row);
        return row || fail(err, ERR_CONFLICT, "'%s' changed meanwhile; try again", text);
    }
    uint32_t shown = versions->rows->live ? versions->rows->live : versions->rows->number;
    for (size_t i = 0; i < versions->count; i++)
        if (scope == SCOPE_NAME ? versions->rows[i].number == shown
                                : !versions->rows[i].needs_rebase)
            add_target(targets, &versions->rows[i]);
    return true;
}

static bool add_named(struct catalog *catalog, const char *text, enum scope scope,
                      struct targets *targets, struct error *err)
{
    char *name = xmemdup(text, strcspn(text, "@"));
    struct adapter_list versions;
    bool ok = catalog_versions(catalog, name, &versions, err) &&
              add_versions(catalog, text, scope, &versions, targets, err);
    adapter_list_free(&versions);
    free(name);
    return ok;
}

/* A name in the catalog wins over reading it as a glob. */
static bool add_matching(struct catalog *catalog, const char *text, enum scope scope,
                         struct targets *targets, struct error *err)
{
    if (json_object_get(targets->seen, text))
        return true;
    json_put(targets->seen, text, json_true());
    targets->in_glob = false;
    if (add_named(catalog, text, scope, targets, err))
        return true;
    if (err->code != ERR_NOT_FOUND || !strpbrk(text, "*?[") || strchr(text, '@'))
        return false;
    if (++targets->globs > MAX_GLOBS)
        return fail_field(err, "names", "names may have at most %d globs", MAX_GLOBS);
    targets->in_glob = true;
    struct adapter_list list = catalog_list(catalog, text);
    bool ok = list.count || fail(err, ERR_NOT_FOUND, "no adapter matches '%s'", text);
    for (size_t i = 0; ok && i < list.count; i++)
        ok = add_named(catalog, list.rows[i].name, scope, targets, err);
    adapter_list_free(&list);
    return ok;
}

static struct move_report report_on(const struct tiers *tiers, const struct targets *targets)
{
    struct move_report report = {xcalloc(targets->count + 1, sizeof *report.versions),
                                 targets->count};
    for (size_t i = 0; i < targets->count; i++) {
        const struct target *target = &targets->items[i];
        report.versions[i] = (struct moved_version){
            .name = xstrdup(target->name),
            .number = target->number,
            .size_bytes = target->content->size_bytes,
            .tier = placement_of(tiers, target->content).tier,
            .kept_by = target->kept_by ? xstrdup(target->kept_by) : NULL,
        };
    }
    return report;
}

void move_report_free(struct move_report *report)
{
    for (size_t i = 0; i < report->count; i++) {
        free(report->versions[i].name);
        free(report->versions[i].kept_by);
    }
    free(report->versions);
}

typedef bool mover(struct control *control, const struct move_order *order, struct targets *targets,
                   struct error *err);

static bool move_names(struct control *control, const struct move_order *order, enum scope scope,
                       mover *move, struct move_report *out, struct error *err)
{
    struct targets targets = {.seen = json_object(), .places = json_object()};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(order->names); i++)
        ok = add_matching(control->catalog, json_string_value(json_array_get(order->names, i)),
                          scope, &targets, err);
    ok = ok && move(control, order, &targets, err);
    if (ok)
        *out = report_on(&control->tiers, &targets);
    free_targets(&targets);
    return ok;
}

/* All at once, so that their loads or drains overlap. The first failure is the one reported. */
static bool command_all(struct control *control, const struct move_order *order,
                        const struct targets *targets, enum engine_command_kind kind,
                        struct error *err)
{
    struct outcome **outcomes = xcalloc(targets->count + 1, sizeof *outcomes);
    size_t count = 0;
    for (size_t i = 0; i < targets->count; i++)
        if (!targets->items[i].kept_by)
            outcomes[count++] =
                command_start(control, (struct engine_command){kind, targets->items[i].content,
                                                               .timeout_us = order->timeout_us});
    bool ok = true;
    struct error later;
    for (size_t i = 0; i < count; i++)
        ok = outcome_finish(outcomes[i], ok ? err : &later) && ok;
    free(outcomes);
    return ok;
}

/* ---- Preload */

/* The engine refuses one version that can't fit. Several would push each other out instead. */
static bool check_together(struct control *control, const struct targets *targets,
                           struct error *err)
{
    struct table counted = {0};
    uint64_t size_bytes = 0;
    for (size_t i = 0; i < targets->count; i++) {
        struct content *content = targets->items[i].content;
        struct resident_status resident;
        if (table_get(&counted, &content->digest, sizeof content->digest) ||
            (replicas_find_resident(control->tiers.replicas, &content->digest, &resident) &&
             resident.pinned))
            continue;
        table_put(&counted, &content->digest, sizeof content->digest, content);
        size_bytes += content->size_bytes;
    }
    size_t count = counted.count;
    table_free(&counted);
    struct memory_status memory = replicas_smallest_pool(control->tiers.replicas);
    if (count < 2 || size_bytes + memory.pinned_bytes <= memory.ceiling_bytes)
        return true;
    return fail(err, ERR_TOO_LARGE,
                "these %zu adapters take %s, but the adapter ceiling is %s, of which %s is pinned; "
                "name fewer, or raise it with `loractl set adapter-memory-fraction`",
                count, size_text(size_bytes).text, size_text(memory.ceiling_bytes).text,
                size_text(memory.pinned_bytes).text);
}

static bool preload(struct control *control, const struct move_order *order,
                    struct targets *targets, struct error *err)
{
    return check_together(control, targets, err) &&
           command_all(control, order, targets, ENGINE_PRELOAD, err);
}

bool tiers_preload(struct control *control, const struct move_order *order, struct move_report *out,
                   struct error *err)
{
    return move_names(control, order, SCOPE_LIVE, preload, out, err);
}

/* ---- Evict */

/* The host cache may have dropped what the device still has, so it is read from disk again first.
 */
static bool keep_on_host(struct control *control, const struct move_order *order,
                         const struct targets *targets, struct error *err)
{
    for (size_t i = 0; i < targets->count; i++) {
        struct content *content = targets->items[i].content;
        if (!targets->items[i].kept_by &&
            placement_of(&control->tiers, content).tier == TIER_DEVICE &&
            !load_to_host(control, content, order->timeout_us, err))
            return false;
    }
    return true;
}

/* Names may share content, and a pin is on the content. */
static void mark_pinned_content(struct control *control, struct targets *targets)
{
    const struct adapter_list *list = catalog_share_list(control->catalog);
    struct table pinned = {0};
    for (size_t i = list->count; i-- > 0;) {
        const struct adapter_row *row = &list->rows[i];
        if (row->pinned && pin_is_in_force(control, row->name) &&
            !table_get(&pinned, &row->content->digest, sizeof(struct digest)))
            table_put(&pinned, &row->content->digest, sizeof(struct digest), row->name);
    }
    for (size_t i = 0; i < targets->count; i++) {
        struct target *target = &targets->items[i];
        const char *name = table_get(&pinned, &target->content->digest, sizeof(struct digest));
        if (name)
            target->kept_by = xstrdup(target->pinned ? target->name : name);
    }
    table_free(&pinned);
    shared_list_release(list);
}

static bool evict(struct control *control, const struct move_order *order, struct targets *targets,
                  struct error *err)
{
    for (size_t i = 0; i < targets->count; i++)
        if (targets->items[i].pinned && targets->items[i].named)
            return fail(err, ERR_CONFLICT, "'%s' is pinned; `loractl unpin` it first",
                        targets->items[i].name);
    mark_pinned_content(control, targets);

    if (!order->to_disk)
        return keep_on_host(control, order, targets, err) &&
               command_all(control, order, targets, ENGINE_EVICT, err);
    bool ok = command_all(control, order, targets, ENGINE_EVICT, err);
    for (size_t i = 0; (ok || err->code == ERR_TIMEOUT) && i < targets->count; i++)
        if (!targets->items[i].kept_by)
            host_cache_drop(control->tiers.host_cache, targets->items[i].content, "on command");
    return ok;
}

bool tiers_evict(struct control *control, const struct move_order *order, struct move_report *out,
                 struct error *err)
{
    return move_names(control, order, SCOPE_ALL_VERSIONS, evict, out, err);
}

/* ---- Pin and unpin */

/* The version is held on the device already, so only the catalog can refuse. */
static bool record_pin(struct control *control, const struct move_order *order,
                       const struct target *target, bool pinned, struct error *err)
{
    if (!name_claim(control, target->name, order->timeout_us, err))
        return false;
    bool ok = catalog_set_pinned(control->catalog, target->name, pinned,
                                 pinned ? target->number : ANY_VERSION, err) &&
              pin_settle(control, target->name, order->timeout_us, err);
    name_give_up(control, target->name);
    return ok;
}

/* No name is pinned until all of them have fitted. */
static bool pin(struct control *control, const struct move_order *order, struct targets *targets,
                struct error *err)
{
    for (size_t i = 0; i < targets->count; i++)
        if (!targets->items[i].live)
            return fail(err, ERR_CONFLICT,
                        "a pin keeps a name's live version, which %s@%u is not; promote or "
                        "preload it",
                        targets->items[i].name, targets->items[i].number);
    size_t held = 0;
    bool ok = check_together(control, targets, err);
    while (ok && held < targets->count) {
        ok = pin_hold(control, targets->items[held].content, order->timeout_us, err);
        held += ok;
    }
    for (size_t i = 0; ok && i < targets->count; i++)
        ok = record_pin(control, order, &targets->items[i], true, err);
    while (held > 0)
        pin_release(control, targets->items[--held].content);
    return ok;
}

static bool unpin(struct control *control, const struct move_order *order, struct targets *targets,
                  struct error *err)
{
    for (size_t i = 0; i < targets->count; i++)
        if (!record_pin(control, order, &targets->items[i], false, err))
            return false;
    return true;
}

bool tiers_pin(struct control *control, const struct move_order *order, struct move_report *out,
               struct error *err)
{
    return move_names(control, order, SCOPE_LIVE, pin, out, err);
}

bool tiers_unpin(struct control *control, const struct move_order *order, struct move_report *out,
                 struct error *err)
{
    return move_names(control, order, SCOPE_NAME, unpin, out, err);
}
