#include "control/tiers/pins.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "control/state.h"
#include "control/waiting.h"

struct pin_count {
    struct content *content; /* held */
    size_t holds;
};

struct pin {
    char *name;
    struct content *content;
};

/* The engine is told under the lock, so that it hears of pins and unpins in the order counted. */
bool pin_hold(struct control *control, struct content *content, int64_t timeout_us,
              struct error *err)
{
    pthread_mutex_lock(&control->lock);
    struct pin_count *count =
        table_get(&control->pin_counts, &content->digest, sizeof(struct digest));
    if (!count) {
        count = xcalloc(1, sizeof *count);
        count->content = content_hold(content);
        table_put(&control->pin_counts, &content->digest, sizeof(struct digest), count);
    }
    count->holds++;
    struct outcome *outcome = command_start(
        control, (struct engine_command){ENGINE_PIN, content, .timeout_us = timeout_us});
    pthread_mutex_unlock(&control->lock);

    if (outcome_finish(outcome, err))
        return true;
    pin_release(control, content);
    return false;
}

void pin_release(struct control *control, struct content *content)
{
    struct outcome *outcome = NULL;
    pthread_mutex_lock(&control->lock);
    struct pin_count *count =
        table_get(&control->pin_counts, &content->digest, sizeof(struct digest));
    if (--count->holds == 0) {
        outcome = command_start(control, (struct engine_command){ENGINE_UNPIN, .content = content});
        table_remove(&control->pin_counts, &content->digest, sizeof(struct digest));
        content_release(count->content);
        free(count);
    }
    pthread_mutex_unlock(&control->lock);

    struct error ignored; /* It fails only when the daemon stops. */
    if (outcome)
        outcome_finish(outcome, &ignored);
}

bool pin_move(struct control *control, const char *name, struct content *content,
              int64_t timeout_us, struct error *err)
{
    if (content && !pin_hold(control, content, timeout_us, err))
        return false;
    pthread_mutex_lock(&control->lock);
    struct pin *before = table_remove(&control->pins, name, strlen(name));
    if (content) {
        struct pin *pin = xmalloc(sizeof *pin);
        *pin = (struct pin){xstrdup(name), content};
        table_put(&control->pins, pin->name, strlen(name), pin);
    }
    pthread_mutex_unlock(&control->lock);
    if (before) {
        pin_release(control, before->content);
        free(before->name);
        free(before);
    }
    return true;
}

bool pin_settle(struct control *control, const char *name, int64_t timeout_us, struct error *err)
{
    struct adapter_list versions;
    const struct adapter_row *live = NULL;
    if (catalog_versions(control->catalog, name, &versions, err))
        live = adapter_list_find(&versions, versions.rows->live);
    bool wanted = live && live->pinned && !live->needs_rebase;
    bool ok = pin_move(control, name, wanted ? live->content : NULL, timeout_us, err);
    adapter_list_free(&versions);
    return ok;
}

bool pin_is_in_force(struct control *control, const char *name)
{
    pthread_mutex_lock(&control->lock);
    bool in_force = table_get(&control->pins, name, strlen(name));
    pthread_mutex_unlock(&control->lock);
    return in_force;
}

void pins_free(struct control *control)
{
    size_t cursor = 0;
    for (struct pin *pin; (pin = table_next(&control->pins, &cursor));) {
        free(pin->name);
        free(pin);
    }
    cursor = 0;
    for (struct pin_count *count; (count = table_next(&control->pin_counts, &cursor));) {
        content_release(count->content);
        free(count);
    }
    table_free(&control->pins);
    table_free(&control->pin_counts);
    json_decref(control->unkept_pins);
}
