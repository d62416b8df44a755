/* catalog.c - ls and show. */
#include <unistd.h>

#include "base/os/clock.h"
#include "base/size.h"
#include "tui/cli/grid.h"
#include "tui/cli/output.h"
#include "tui/cli/rollout.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"
#include "tui/eval/report.h"

/* A version that awaits a rebase has not been measured for this base. */
static struct size_text packed_size(const json_t *version)
{
    long long size_bytes = integer_at(version, "bytes");
    return size_bytes ? size_text(size_bytes) : (struct size_text){"-"};
}

/* ---- ls */

#define TABLE_HEADINGS "NAME|>VER|?>RANK|?>SIZE|TIER|STATE|>REQUESTS|?>TO HOST|?>TO DEVICE"

static void print_adapters(const json_t *adapters)
{
    size_t i;
    const json_t *row;
    bool has_heads = false;
    json_array_foreach (adapters, i, row)
        has_heads |= !generates_text(row);
    struct grid grid = grid_start(has_heads ? TABLE_HEADINGS "|TASK" : TABLE_HEADINGS);
    json_array_foreach (adapters, i, row) {
        grid_text(&grid, row, "name");
        grid_count(&grid, row, "version");
        grid_count(&grid, row, "rank");
        grid_add(&grid, "%s", packed_size(row).text);
        if (integer_at(row, "copies") > 1)
            grid_add(&grid, "%lld replicas", integer_at(row, "copies"));
        else
            grid_text(&grid, row, "tier");
        grid_text(&grid, row, "state");
        grid_count(&grid, row, "requests");
        grid_duration(&grid, row, "last_read_ms");
        grid_duration(&grid, row, "last_swap_ms");
        if (has_heads)
            grid_text(&grid, row, "task");
    }
    grid_finish(&grid);
}

/* For --json into a pipe or a file, the daemon's rows are printed without being parsed here. */
static bool pass_rows_on(struct client *client, json_t *query, struct error *err)
{
    struct buffer rows = {0};
    json_object_set_new(query, "bare", json_true());
    bool ok = client_get_text(client, "/admin/adapters", query, &rows, err);
    if (ok)
        print_json_text(&rows);
    buffer_free(&rows);
    return ok;
}

#define TABLE_FIELDS \
    "name,version,rank,bytes,tier,copies,state,requests,last_read_ms,last_swap_ms,task"

/* Asks only for the fields that it shows, because listing a large catalog spends its time on
 * writing and reading JSON. */
bool run_ls(struct invocation *invocation, struct error *err)
{
    bool as_json = invocation->options[OPTION_JSON];
    const char *fields = as_json ? TABLE_FIELDS ",digest,pinned,disabled" : TABLE_FIELDS;
    json_t *query = arguments_of(invocation, "glob", operand(invocation, 0));
    json_object_set_new(query, "fields", json_string(fields));
    if (as_json && !isatty(STDOUT_FILENO))
        return pass_rows_on(invocation->client, query, err);
    json_t *reply = client_get(invocation->client, "/admin/adapters", query, err);
    bool empty = reply && !integer_at(reply, "total") && !operand(invocation, 0);
    bool ok = present_member(invocation, reply, "adapters", print_adapters);
    if (empty && !as_json)
        print_notice("the catalog is empty; `loractl add NAME SOURCE` imports an adapter");
    return ok;
}

/* ---- show */

static const json_t *find_version(const json_t *adapter, long long number)
{
    const json_t *versions = json_object_get(adapter, "versions"), *version;
    size_t i;
    json_array_foreach (versions, i, version)
        if (integer_at(version, "version") == number)
            return version;
    return json_array_get(versions, json_array_size(versions) - 1);
}

static void add_fact(struct grid *grid, const char *label, const json_t *object, const char *key)
{
    if (!json_field(object, key))
        return;
    grid_add(grid, "%s", label);
    grid_text(grid, object, key);
}

/* A trainer saves a tokenizer and a template unasked, and they then replace the base's. */
static void add_files(struct grid *grid, const json_t *files)
{
    struct buffer names = {0};
    size_t i;
    const json_t *file;
    json_array_foreach (files, i, file)
        buffer_printf(&names, "%s%s", i ? ", " : "", text_at(file, "name"));
    grid_add(grid, "Files");
    grid_add(grid, "%s", buffer_text(&names));
    buffer_free(&names);
}

static void print_facts(const json_t *adapter)
{
    const json_t *version = find_version(adapter, integer_at(adapter, "version")), *warning;
    struct grid grid = grid_start("|");
    add_fact(&grid, "Name", adapter, "name");
    grid_add(&grid, "Version");
    grid_add(&grid, "%lld, %s%s%s", integer_at(version, "version"),
             json_field(adapter, "version") ? "live" : "not live",
             true_at(adapter, "pinned") ? ", pinned" : "",
             true_at(adapter, "disabled") ? ", disabled" : "");
    grid_add(&grid, "Digest");
    grid_add(&grid, "sha256:%s", text_at(version, "digest"));
    add_fact(&grid, "Source", version, "source");
    add_fact(&grid, "Commit", version, "commit");
    add_fact(&grid, "Trained on", version, "declared_base");
    char *task = task_text(version);
    if (task) {
        grid_add(&grid, "Task");
        grid_add(&grid, "%s", task);
    }
    free(task);
    grid_add(&grid, "LoRA");
    grid_add(&grid, "rank %lld, alpha %g, on %s", integer_at(version, "rank"),
             number_at(version, "alpha"), text_at(version, "targets"));
    char *defaults = defaults_text(version);
    if (defaults) {
        grid_add(&grid, "Defaults");
        grid_add(&grid, "%s", defaults);
    }
    free(defaults);
    grid_add(&grid, "Size");
    grid_add(&grid, "%s, tier %s%s", packed_size(version).text, text_at(version, "tier"),
             true_at(version, "needs_rebase") ? "; not served until `loractl rebase`" : "");
    add_files(&grid, json_object_get(version, "files"));
    grid_add(&grid, "Last used");
    grid_age(&grid, adapter, "last_used_ms");
    size_t i;
    json_array_foreach (json_object_get(version, "warnings"), i, warning) {
        grid_add(&grid, "Warning");
        grid_add(&grid, "%s", json_string_value(warning));
    }
    grid_finish(&grid);
}

static void print_canary(const json_t *adapter)
{
    struct comparison_table table;
    if (comparison_table(adapter, clock_wall_ms(), &table)) {
        putchar('\n');
        print_line("%s:", table.title);
        struct grid grid = grid_start("|>|>");
        for (size_t i = 0; i < COMPARISON_ROWS; i++) {
            grid_add(&grid, "%s", table.rows[i].label);
            grid_add(&grid, "%s", table.rows[i].live);
            grid_add(&grid, "%s", table.rows[i].canary);
        }
        grid_finish(&grid);
    }
    size_t i;
    const json_t *verdict;
    json_array_foreach (json_field(adapter, "ended_by_guard"), i, verdict) {
        char *sentence = verdict_sentence(adapter, verdict, clock_wall_ms());
        if (i == 0)
            putchar('\n');
        print_line("%s", sentence);
        free(sentence);
    }
}

static void print_adapter(const json_t *adapter)
{
    print_facts(adapter);
    putchar('\n');
    struct grid grid =
        grid_start(">VER|ROLE|?DIGEST|TIER|>REQUESTS|>ERRORS|>FIRST TOKEN|>DURATION|?ADDED|SOURCE");
    size_t i;
    const json_t *version;
    json_array_foreach (json_object_get(adapter, "versions"), i, version) {
        grid_count(&grid, version, "version");
        grid_add(&grid, "%s", role_text(adapter, integer_at(version, "version")).text);
        grid_add(&grid, "%.12s", text_at(version, "digest"));
        grid_text(&grid, version, "tier");
        grid_count(&grid, version, "requests");
        grid_count(&grid, version, "errors");
        grid_duration(&grid, version, "mean_first_token_ms");
        grid_duration(&grid, version, "mean_duration_ms");
        grid_age(&grid, version, "added_ms");
        grid_text(&grid, version, "source");
    }
    grid_finish(&grid);
    print_kept_evaluations(adapter);
    print_canary(adapter);
}

bool run_show(struct invocation *invocation, struct error *err)
{
    json_t *query = arguments_of(invocation, "name", operand(invocation, 0));
    return present(invocation, client_get(invocation->client, "/admin/adapter", query, err),
                   print_adapter);
}
