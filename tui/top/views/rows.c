#include "tui/top/views/rows.h"

#include <stdlib.h>

#include "base/memory.h"
#include "tui/top/views/format.h"
#include "tui/top/views/views.h"

const char *const stage_keys[] = {"disk_to_host", "host_to_device"};

/* Takes the references to the row and its key. */
static void add_row(json_t *rows, json_t *row, json_t *key)
{
    json_object_set_new(row, "key", key);
    json_object_set_new(row, "order", json_integer((json_int_t)json_array_size(rows)));
    json_array_append_new(rows, row);
}

static void gather_requests(const struct console *console, json_t *rows)
{
    size_t i, j;
    json_t *request, *load;
    const json_t *loads = console_reply(console, SOURCE_SWAPS, "loading");
    json_array_foreach (console_reply(console, SOURCE_REQUESTS, "requests"), i, request) {
        json_array_foreach (loads, j, load)
            if (text_is(load, "digest", text_at(request, "digest")))
                json_object_set(request, "progress", json_object_get(load, "progress"));
        add_row(rows, json_incref(request), json_sprintf("%lld", integer_at(request, "ticket")));
    }
}

static void gather_events(const struct console *console, json_t *rows)
{
    size_t i;
    json_t *event;
    json_array_foreach (console->events, i, event)
        add_row(rows, json_incref(event), json_sprintf("%lld", integer_at(event, "id")));
}

/* ---- Swaps: imports and loads under way, the slowest recent loads, then imports that ended */

static void gather_imports(const struct console *console, bool running, json_t *rows)
{
    const json_t *jobs = console_reply(console, SOURCE_IMPORTS, "imports");
    for (size_t i = json_array_size(jobs); i-- > 0;) {
        const json_t *job = json_array_get(jobs, i);
        if (text_is(job, "state", "running") != running)
            continue;
        json_t *row =
            json_pack("{s:s, s:s, s:s, s:s, s:s, s:I, s:I, s:O*}", "import", text_at(job, "id"),
                      "subject", text_at(job, json_field(job, "name") ? "name" : "source"), "where",
                      text_at(job, "source"), "stage", running ? text_at(job, "stage") : "import",
                      "state", text_at(job, "state"), "bytes", integer_at(job, "total_bytes"),
                      "time_ms", integer_at(job, "started_ms"), "message",
                      json_field(json_field(job, "error"), "message"));
        if (running && number_at(job, "total_bytes") > 0)
            json_object_set_new(
                row, "progress",
                json_real(number_at(job, "done_bytes") / number_at(job, "total_bytes")));
        add_row(rows, row, json_string(text_at(job, "id")));
    }
}

static void add_load(json_t *rows, json_t *load, const char *stage, const char *state)
{
    json_t *row = json_pack("{s:s, s:s, s:O*}", "stage", stage, "state", state, "where",
                            json_field(load, "device"));
    json_object_update_missing(row, load);
    add_row(rows, row,
            json_sprintf("%s %s %s %lld", stage, text_at(load, "device"), text_at(load, "subject"),
                         integer_at(load, "time_ms")));
}

static void gather_swaps(const struct console *console, json_t *rows)
{
    size_t i;
    json_t *load;
    gather_imports(console, true, rows);
    json_array_foreach (console_reply(console, SOURCE_SWAPS, "loading"), i, load)
        add_load(rows, load, text_at(load, "stage"), "loading");
    for (int stage = 0; stage < STAGE_COUNT; stage++) {
        const json_t *summary = console_reply(console, SOURCE_SWAPS, stage_keys[stage]);
        json_array_foreach (json_field(summary, "slowest"), i, load)
            add_load(rows, load, stage_keys[stage], "done");
    }
    gather_imports(console, false, rows);
}

/* ---- Tenants: every key, then the revoked ones that have usage, and callers without a key */

static void gather_tenants(const struct console *console, json_t *rows)
{
    static const char *const counts[] = {"requests", "prompt_tokens", "cached_tokens",
                                         "output_tokens"};
    const json_t *used = console_reply(console, SOURCE_USAGE, "rows");
    json_t *by_name = json_object(), *row, *item;
    size_t i;
    json_array_foreach (console_reply(console, SOURCE_KEYS, "keys"), i, item) {
        row = json_copy(item);
        json_object_del(row, "name"); /* A row with a name is taken for an adapter. */
        for (size_t count = 0; count < COUNT_OF(counts); count++)
            json_object_set_new(row, counts[count], used ? json_integer(0) : json_null());
        json_object_set_new(by_name, text_at(item, "name"), row);
    }
    json_array_foreach (used, i, item) {
        const char *name = json_field(item, "key") ? text_at(item, "key") : "(no key)";
        if (!json_object_get(by_name, name))
            json_object_set_new(
                by_name, name,
                json_pack("{s:s*}", "adapters", json_field(item, "key") ? "(revoked)" : NULL));
        json_object_update(json_object_get(by_name, name), item);
    }
    const char *name;
    json_object_foreach (by_name, name, row) {
        json_object_set_new(row, "tenant", json_string(name));
        add_row(rows, json_incref(row), json_string(name));
    }
    json_decref(by_name);
}

/* ---- Filtering: each word must be in some cell, and HEADING:WORD in that one */

static bool row_has_word(const struct console *console, const json_t *row, const char *word)
{
    const struct view_row *view = &views[console->view];
    struct buffer text = {0};
    bool found = false;
    for (int i = 0; !found && i < view->column_count; i++) {
        const struct column *column = &view->columns[i];
        size_t length = strlen(column->heading);
        bool named = strncasecmp(word, column->heading, length) == 0 && word[length] == ':';
        buffer_truncate(&text, 0);
        column->write((struct cell_source){console, row, column->key}, &text);
        buffer_printf(&text, " %s", text_at(row, column->key));
        found = strcasestr(buffer_text(&text), named ? word + length + 1 : word);
    }
    buffer_free(&text);
    return found;
}

static bool row_matches(const struct console *console, const json_t *row)
{
    char *words = xstrdup(buffer_text(&console->lists[console->view].filter)), *rest = words;
    bool matches = true;
    for (const char *word; matches && (word = strsep(&rest, " "));)
        matches = !*word || row_has_word(console, row, word);
    free(words);
    return matches;
}

/* ---- Sorting */

static int compare_members(const json_t *a, const json_t *b, const char *key)
{
    int order = strcmp(text_at(a, key), text_at(b, key));
    return order
               ? order
               : (number_at(a, key) > number_at(b, key)) - (number_at(a, key) < number_at(b, key));
}

static int compare_rows(const void *left, const void *right, void *context)
{
    const struct console *console = context;
    const struct list *list = &console->lists[console->view];
    const json_t *a = *(json_t *const *)left, *b = *(json_t *const *)right;
    int order = compare_members(a, b, views[console->view].columns[list->sort].key);
    return order ? (list->reverse ? -order : order) : compare_members(a, b, "order");
}

void rows_rebuild(struct console *console)
{
    static const struct {
        enum source source;
        void (*gather)(const struct console *console, json_t *rows);
    } origins[VIEW_COUNT] = {
        [VIEW_REQUESTS] = {SOURCE_REQUESTS, gather_requests},
        [VIEW_SWAPS] = {SOURCE_SWAPS, gather_swaps},
        [VIEW_EVENTS] = {SOURCE_EVENTS, gather_events},
        [VIEW_TENANTS] = {SOURCE_KEYS, gather_tenants},
    };
    if (!origins[console->view].gather || !console->replies[origins[console->view].source])
        return;
    json_t *all = json_array(), *rows = json_array();
    origins[console->view].gather(console, all);
    json_t **kept = xcalloc(json_array_size(all) + 1, sizeof *kept);
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(all); i++)
        if (row_matches(console, json_array_get(all, i)))
            kept[count++] = json_array_get(all, i);
    qsort_r(kept, count, sizeof *kept, compare_rows, console);
    for (size_t i = 0; i < count; i++)
        json_array_append(rows, kept[i]);
    free(kept);
    json_decref(all);
    console_take_rows(console, rows, 0, (long)count);
}
