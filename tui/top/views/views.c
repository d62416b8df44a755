#include "tui/top/views/views.h"

#include "base/memory.h"
#include "tui/top/draw/layout.h"
#include "tui/top/views/format.h"

/* ---- Cells of any view */

static unsigned put(struct buffer *out, const char *text, unsigned style)
{
    buffer_append_text(out, text);
    return strcmp(text, "-") == 0 ? FAINT : style;
}

static unsigned as_text(struct cell_source cell, struct buffer *out)
{
    return put(out, json_field(cell.row, cell.key) ? text_at(cell.row, cell.key) : "-", PLAIN);
}

static unsigned as_aside(struct cell_source cell, struct buffer *out)
{
    return as_text(cell, out) | FAINT;
}

static unsigned as_count(struct cell_source cell, struct buffer *out)
{
    long long count = integer_at(cell.row, cell.key);
    return put(out, json_field(cell.row, cell.key) ? count_text(count).text : "-",
               count ? PLAIN : FAINT);
}

static unsigned as_waiting(struct cell_source cell, struct buffer *out)
{
    return as_count(cell, out) == PLAIN ? HUE_WAITING | BOLD : FAINT;
}

static unsigned as_errors(struct cell_source cell, struct buffer *out)
{
    return as_count(cell, out) == PLAIN ? HUE_FAILED : FAINT;
}

static unsigned as_figure(struct cell_source cell, struct buffer *out)
{
    return put(out, figure_at(cell.row, cell.key).text,
               number_at(cell.row, cell.key) ? PLAIN : FAINT);
}

static unsigned as_mebibytes(struct cell_source cell, struct buffer *out)
{
    double bytes = number_at(cell.row, cell.key);
    return put(out, bytes ? figure_text(bytes / MIB).text : "-", PLAIN);
}

static unsigned as_duration(struct cell_source cell, struct buffer *out)
{
    return put(out, duration_at(cell.row, cell.key).text, PLAIN);
}

static unsigned as_age(struct cell_source cell, struct buffer *out)
{
    return put(out, age_at(cell.row, cell.key, console_time_ms(cell.console)).text, PLAIN);
}

static void add_progress(const json_t *row, struct buffer *out)
{
    if (json_field(row, "progress"))
        buffer_printf(out, " %.0f%%", 100 * number_at(row, "progress"));
}

/* A word has the same style wherever it stands. */
static unsigned put_word(const char *word, struct buffer *out)
{
    static const struct {
        const char *word;
        unsigned style;
    } words[] = {
        {"device", HUE_ADAPTERS}, {"disk", FAINT},          {"pinned", BOLD},
        {"loading", HUE_WAITING}, {"waiting", HUE_WAITING}, {"evicting", HUE_WAITING},
        {"failed", HUE_FAILED},   {"failure", HUE_FAILED},  {"needs-rebase", HUE_WAITING},
        {"disabled", FAINT},      {"not-live", FAINT},      {"cancelled", FAINT},
        {"done", FAINT},          {"load", HUE_ADAPTERS},   {"running", HUE_WAITING},
    };
    unsigned style = PLAIN;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (strcmp(words[i].word, word) == 0)
            style = words[i].style;
    buffer_printf(out, "%s%s", style == HUE_FAILED ? "! " : "", word);
    return style;
}

static unsigned as_word(struct cell_source cell, struct buffer *out)
{
    return put_word(text_at(cell.row, cell.key), out);
}

static unsigned as_state(struct cell_source cell, struct buffer *out)
{
    unsigned style = put_word(text_at(cell.row, "state"), out);
    add_progress(cell.row, out);
    return style;
}

/* ---- Cells of one view */

static unsigned as_request_id(struct cell_source cell, struct buffer *out)
{
    return put(out, request_name(cell.row).text, PLAIN);
}

static unsigned as_request_adapter(struct cell_source cell, struct buffer *out)
{
    if (!json_field(cell.row, cell.key))
        return put(out, "(base)", FAINT);
    as_text(cell, out);
    if (integer_at(cell.row, "terms") > 1)
        buffer_printf(out, " +%lld", integer_at(cell.row, "terms") - 1);
    return PLAIN;
}

static unsigned as_request_state(struct cell_source cell, struct buffer *out)
{
    if (json_field(cell.row, "cause")) {
        const char *cause = brief_name(text_at(cell.row, "cause")), *stage = strstr(cause, ", ");
        buffer_printf(out, "wait: %s", stage ? stage + 2 : cause);
        add_progress(cell.row, out);
        return HUE_WAITING;
    }
    unsigned style = put_word(text_at(cell.row, "state"), out);
    if (text_is(cell.row, "state", "prefill"))
        buffer_printf(out, " %s/%s", count_text(integer_at(cell.row, "computed_tokens")).text,
                      count_text(integer_at(cell.row, "prompt_tokens")).text);
    /* A narrow terminal has no column for the generated tokens, so they go here. */
    else if (cell.console->width < ROOMY_WIDTH)
        buffer_printf(out, ", %s", counted(integer_at(cell.row, "generated_tokens"), "token").text);
    return style;
}

static unsigned as_stage(struct cell_source cell, struct buffer *out)
{
    return put(out, brief_name(text_at(cell.row, cell.key)), PLAIN);
}

static unsigned as_event_time(struct cell_source cell, struct buffer *out)
{
    return put(out, clock_text(integer_at(cell.row, "time_ms")).text, FAINT);
}

/* ---- The tables. The key "order" is a row's place in what the daemon sent. */

/* clang-format off */
static const struct column overview_columns[] = {
    /* heading    key             spelling      fit        width growth from */
    {"NAME",      "name",         as_text,      FIT_NAME,   12, 1,   0},
    {"VER",       "version",      as_count,     FIT_NUMBER,  3, 0,  80},
    {"RANK",      "rank",         as_count,     FIT_NUMBER,  4, 0, 100},
    {"MiB",       "bytes",        as_mebibytes, FIT_NUMBER,  5, 0,  80},
    {"TIER",      "tier",         as_word,      FIT_NAME,    6, 0,   0},
    {"STATE",     "state",        as_state,     FIT_NAME,   12, 0,   0},
    {"RUN",       "running",      as_count,     FIT_NUMBER,  3, 0,   0},
    {"WAIT",      "waiting",      as_waiting,   FIT_NUMBER,  4, 0,   0},
    {"REQ/s",     "rate",         as_figure,    FIT_NUMBER,  5, 0, 100},
    {"SWAP ms",   "last_swap_ms", as_figure,    FIT_NUMBER,  7, 0,  80},
    {"REQUESTS",  "requests",     as_count,     FIT_NUMBER, 10, 0, 115},
    {"LAST USED", "last_used_ms", as_age,       FIT_NUMBER, 15, 0, 135},
    {"SOURCE",    "source",       as_aside,     FIT_NAME,   12, 2, 170},
};

static const struct column adapter_columns[] = {
    {"NAME",      "name",         as_text,      FIT_NAME,   14, 1,   0},
    {"VER",       "version",      as_count,     FIT_NUMBER,  3, 0,   0},
    {"TASK",      "task",         as_word,      FIT_NAME,    8, 0, 165},
    {"RANK",      "rank",         as_count,     FIT_NUMBER,  4, 0, 115},
    {"MiB",       "bytes",        as_mebibytes, FIT_NUMBER,  5, 0,  80},
    {"TIER",      "tier",         as_word,      FIT_NAME,    6, 0,   0},
    {"STATE",     "state",        as_state,     FIT_NAME,   12, 0,   0},
    {"WAIT",      "waiting",      as_waiting,   FIT_NUMBER,  4, 0,   0},
    {"REQ/s",     "rate",         as_figure,    FIT_NUMBER,  5, 0, 150},
    {"REQUESTS",  "requests",     as_count,     FIT_NUMBER, 10, 0, 130},
    {"ERRORS",    "errors",       as_errors,    FIT_NUMBER,  6, 0, 150},
    {"LAST USED", "last_used_ms", as_age,       FIT_NUMBER, 15, 0,  80},
    {"ADDED",     "added_ms",     as_age,       FIT_NUMBER, 15, 0, 180},
    {"SOURCE",    "source",       as_aside,     FIT_NAME,   14, 1, 100},
};

static const struct column request_columns[] = {
    {"ID",        "id",               as_request_id,      FIT_NAME,    8, 0,   0},
    {"CLIENT",    "client",           as_text,            FIT_NAME,    7, 2,  80},
    {"ADAPTER",   "adapter",          as_request_adapter, FIT_NAME,   11, 8,   0},
    {"AGE",       "age_ms",           as_duration,        FIT_NUMBER,  7, 0,   0},
    {"PROMPT",    "prompt_tokens",    as_count,           FIT_NUMBER,  7, 0, 100},
    {"TOKENS",    "generated_tokens", as_count,           FIT_NUMBER,  6, 0, 100},
    {"PREEMPTED", "preemptions",      as_waiting,         FIT_NUMBER,  9, 0, 130},
    {"STATE",     "order",            as_request_state,   FIT_PROSE,  22, 1,   0},
};

static const struct column swap_columns[] = {
    {"ADAPTER",   "subject", as_text,      FIT_NAME,   12, 1,   0},
    {"STAGE",     "stage",   as_stage,     FIT_NAME,   11, 0,   0},
    {"STATE",     "order",   as_state,     FIT_NAME,   12, 0,   0},
    {"MiB",       "bytes",   as_mebibytes, FIT_NUMBER,  5, 0,  80},
    {"WAIT",      "waiting", as_waiting,   FIT_NUMBER,  4, 0,  80},
    {"TOOK",      "ms",      as_duration,  FIT_NUMBER,  7, 0,   0},
    {"WHEN",      "time_ms", as_age,       FIT_NUMBER, 11, 0, 100},
    {"WHERE",     "where",   as_aside,     FIT_NAME,    8, 1, 115},
};

static const struct column event_columns[] = {
    {"TIME",      "order",   as_event_time, FIT_NAME,   8, 0,  0},
    {"KIND",      "kind",    as_word,       FIT_NAME,   9, 0, 80},
    {"SUBJECT",   "subject", as_text,       FIT_NAME,  16, 1,  0},
    {"CAUSE",     "message", as_text,       FIT_PROSE, 22, 7,  0},
};

static const struct column tenant_columns[] = {
    {"KEY",        "tenant",            as_text,   FIT_NAME,   10, 1,   0},
    {"OPEN",       "in_flight",         as_count,  FIT_NUMBER,  4, 0,   0},
    {"LIMIT",      "max_concurrent",    as_count,  FIT_NUMBER,  5, 0, 130},
    {"REQUESTS",   "requests",          as_count,  FIT_NUMBER, 10, 0,   0},
    {"PROMPT",     "prompt_tokens",     as_count,  FIT_NUMBER, 13, 0,  80},
    {"CACHED",     "cached_tokens",     as_count,  FIT_NUMBER, 13, 0, 115},
    {"OUTPUT",     "output_tokens",     as_count,  FIT_NUMBER, 13, 0,   0},
    {"TOKENS/min", "tokens_per_minute", as_count,  FIT_NUMBER, 10, 0, 100},
    {"LEFT",       "tokens_left",       as_count,  FIT_NUMBER, 10, 0, 150},
    {"REFUSED",    "refused",           as_errors, FIT_NUMBER,  7, 0,   0},
    {"ADAPTERS",   "adapters",          as_aside,  FIT_NAME,    9, 1, 100},
};

#define COLUMNS_OF(table) table, COUNT_OF(table)
#define NO_ADAPTERS "No adapters yet. Press a to add one from the hub or a folder."

const struct view_row views[] = {
    [VIEW_OVERVIEW] = {"Overview", COLUMNS_OF(overview_columns), "waiting", "name", "name", NO_ADAPTERS},
    [VIEW_ADAPTERS] = {"Adapters", COLUMNS_OF(adapter_columns), "name", "name", "name", NO_ADAPTERS},
    [VIEW_REQUESTS] = {"Requests", COLUMNS_OF(request_columns), "order", "id", "id", "No request is running or waiting."},
    [VIEW_SWAPS]    = {"Swaps", COLUMNS_OF(swap_columns), "order", "subject", "subject", "Nothing was loaded in the last minute."},
    [VIEW_EVENTS]   = {"Events", COLUMNS_OF(event_columns), "order", "subject", "", "Nothing has happened yet."},
    [VIEW_TENANTS]  = {"Tenants", COLUMNS_OF(tenant_columns), "output_tokens", "tenant", "", "No keys, and no requests. `loractl key add` makes a key."},
};
/* clang-format on */

bool view_is_catalog(enum view view)
{
    return view == VIEW_OVERVIEW || view == VIEW_ADAPTERS;
}

void view_sort_by(enum view view, struct list *list, int column)
{
    const struct column *chosen = &views[view].columns[column];
    list->sort = column;
    list->reverse = chosen->fit == FIT_NUMBER || strcmp(chosen->key, "tier") == 0 ||
                    strcmp(chosen->key, "state") == 0;
}

/* In a view whose rows come and go by themselves, nothing is selected at first. A selection would
 * make the view scroll to follow its row. */
struct list view_new_list(enum view view)
{
    struct list list = {
        .height = 1,
        .cursor = view == VIEW_ADAPTERS ? 0 : NO_ROW,
        .tails = view == VIEW_EVENTS,
    };
    for (int i = 0; i < views[view].column_count; i++)
        if (strcmp(views[view].columns[i].key, views[view].sort) == 0)
            view_sort_by(view, &list, i);
    return list;
}
