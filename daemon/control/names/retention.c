#include "control/names/retention.h"

#include "adapters/catalog/retention.h"
#include "base/text/retention.h"
#include "control/names/rollout.h"
#include "control/state.h"
#include "control/waiting.h"

/* Puts the numbers that went under the name in `removed`. */
static bool prune(struct control *control, const char *name, int64_t timeout_us, json_t *removed,
                  struct error *err)
{
    if (!name_claim(control, name, timeout_us, err))
        return fail_context(err, "the rules are stored, but '%s' is yet to be pruned", name);
    struct adapter_list before, after;
    catalog_versions(control->catalog, name, &before, NULL);
    catalog_prune_name(control->catalog, name);
    catalog_versions(control->catalog, name, &after, NULL);
    json_t *numbers = json_array();
    for (size_t i = 0; i < before.count; i++)
        if (!adapter_list_find(&after, before.rows[i].number))
            json_array_append_new(numbers, json_integer(before.rows[i].number));
    if (json_array_size(numbers))
        json_object_set(removed, name, numbers);
    json_decref(numbers);
    adapter_list_free(&after);
    rollout_free_pruned(&(struct rollout){control, name, .timeout_us = timeout_us}, &before);
    name_give_up(control, name);
    return true;
}

json_t *retention_change(struct control *control, const struct retention_order *order,
                         struct error *err)
{
    if (!retention_check(order->change, true, err))
        return NULL;
    json_t *stored = catalog_change_retention(control->catalog, order->change, order->dry_run, err);
    json_t *removed = json_object(), *numbers;
    bool ok = stored != NULL;
    const char *name;
    json_object_foreach (json_object_get(stored, "surplus"), name, numbers)
        if (order->prunes && order->dry_run)
            json_object_set(removed, name, numbers);
        else if (order->prunes)
            ok = ok && prune(control, name, order->timeout_us, removed, err);
    json_t *report =
        ok ? json_pack("{s:O, s:O}", "rules", json_object_get(stored, "rules"), "removed", removed)
           : NULL;
    json_decref(removed);
    json_decref(stored);
    return report;
}
