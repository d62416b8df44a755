/* usage.c - requests and tokens by key, adapter or day, as a table, JSON or CSV. */
#include <stdio.h>

#include "base/memory.h"
#include "base/os/clock.h"
#include "tui/cli/grid.h"
#include "tui/cli/moment.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

static const char *const counts[] = {"requests", "prompt_tokens", "cached_tokens", "output_tokens"};

static void print_table(const json_t *rows, const char *by)
{
    if (json_array_size(rows) == 0) {
        print_line("No requests were counted in that period");
        return;
    }
#define COUNTS "|>REQUESTS|>PROMPT TOKENS|>OF THOSE CACHED|>OUTPUT TOKENS"
    struct grid grid = grid_start(*by == 'k'   ? "KEY" COUNTS
                                  : *by == 'a' ? "ADAPTER" COUNTS
                                               : "DAY" COUNTS);
    long long totals[COUNT_OF(counts)] = {0};
    size_t i;
    const json_t *row;
    json_array_foreach (rows, i, row) {
        grid_add(&grid, "%s", json_field(row, by) ? text_at(row, by) : "(no key)");
        for (size_t column = 0; column < COUNT_OF(counts); column++) {
            grid_count(&grid, row, counts[column]);
            totals[column] += integer_at(row, counts[column]);
        }
    }
    if (json_array_size(rows) > 1) {
        grid_add(&grid, "(total)");
        for (size_t column = 0; column < COUNT_OF(counts); column++)
            grid_add(&grid, "%lld", totals[column]);
    }
    grid_finish(&grid);
}

/* ---- CSV */

/* The signs that start a formula in a spreadsheet, and their full-width forms, which do so in East
 * Asian locales. */
static bool starts_formula(const char *text)
{
    static const char *const signs[] = {"=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20"};
    text += strspn(text, " \"");
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (strncmp(text, signs[i], strlen(signs[i])) == 0)
            return true;
    return false;
}

/* An apostrophe keeps a cell text. A spreadsheet that splits at semicolons, as in much of Europe,
 * starts a cell after each one, quoted or not. print_line makes tabs and line ends escapes. */
static void append_cell(struct buffer *line, const char *text)
{
    bool quoted = strpbrk(text, ",\";");
    buffer_append_text(line, quoted ? "\"" : "");
    for (const char *at = text; *at; at++) {
        if ((at == text || at[-1] == ';') && (starts_formula(at) || *at == '\''))
            buffer_append_byte(line, '\'');
        if (*at == '"')
            buffer_append_byte(line, '"');
        buffer_append_byte(line, *at);
    }
    buffer_append_text(line, quoted ? "\"" : "");
}

static void print_csv(const json_t *rows, const char *by)
{
    print_line("%s,%s,%s,%s,%s", by, counts[0], counts[1], counts[2], counts[3]);
    size_t i;
    const json_t *row;
    json_array_foreach (rows, i, row) {
        struct buffer line = {0};
        append_cell(&line, text_at(row, by));
        for (size_t column = 0; column < COUNT_OF(counts); column++)
            buffer_printf(&line, ",%lld", integer_at(row, counts[column]));
        print_line("%s", buffer_text(&line));
        buffer_free(&line);
    }
}

/* ---- The command */

static bool read_moment(struct invocation *invocation, enum option option, const char *key,
                        json_t *query, struct error *err)
{
    const char *text = json_string_value(invocation->options[option]);
    int64_t time_s = 0;
    if (text && !moment_parse(text, clock_wall_ms() / 1000, &time_s))
        return fail_usage(invocation, err,
                          "--%s takes a time such as 2026-10, 2026-10-05, 2026-10-05T14:30+02:00, "
                          "today or 7d, not '%s'",
                          option_rows[option].name, text);
    if (text)
        json_put_count(query, key, (uint64_t)time_s * 1000);
    return true;
}

static bool read_query(struct invocation *invocation, json_t *query, struct error *err)
{
    if (invocation->options[OPTION_CSV] && invocation->options[OPTION_JSON])
        return fail_usage(invocation, err, "give --csv or --json, not both");
    return read_moment(invocation, OPTION_SINCE, "since_ms", query, err) &&
           read_moment(invocation, OPTION_UNTIL, "until_ms", query, err);
}

bool run_usage(struct invocation *invocation, struct error *err)
{
    json_t *query = arguments_of(invocation, NULL, NULL), *reply = NULL;
    if (read_query(invocation, query, err))
        reply = client_get(invocation->client, "/admin/usage", json_incref(query), err);
    json_decref(query);
    if (!reply)
        return false;
    long long precision_s = integer_at(reply, "precision_s");
    const char *span = precision_s > 3600 ? "day" : "hour";
    if (precision_s > 1)
        print_notice("warning: usage of that age is kept by the %s, and each %s counts for the "
                     "period that it starts in",
                     span, span);
    if (invocation->options[OPTION_JSON])
        return present_member(invocation, reply, "rows", NULL);
    (invocation->options[OPTION_CSV] ? print_csv : print_table)(json_object_get(reply, "rows"),
                                                                text_at(reply, "by"));
    json_decref(reply);
    return true;
}
