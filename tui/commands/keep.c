/* keep.c - shows and changes how many versions names keep. */
#include <math.h>
#include <string.h>

#include "base/text/name.h"
#include "tui/cli/grid.h"
#include "tui/cli/output.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"

static void add_rule(struct grid *grid, const char *glob, long long count)
{
    grid_add(grid, "%s", glob);
    if (count)
        grid_add(grid, "the newest %lld", count);
    else
        grid_add(grid, "all");
}

static void print_rules(const json_t *reply)
{
    struct grid grid = grid_start("NAMES|VERSIONS KEPT");
    const char *glob;
    json_t *count;
    json_object_foreach (json_object_get(reply, "rules"), glob, count)
        add_rule(&grid, glob, json_integer_value(count));
    add_rule(&grid, "(any other)", integer_at(reply, "keep_versions"));
    grid_finish(&grid);
}

static void print_change(const json_t *reply)
{
    const char *name;
    json_t *numbers;
    json_object_foreach (json_object_get(reply, "removed"), name, numbers)
        for (size_t i = 0; i < json_array_size(numbers); i++)
            print_line("%s %s@%lld", true_at(reply, "dry_run") ? "Would remove" : "Removed", name,
                       json_integer_value(json_array_get(numbers, i)));
    print_rules(reply);
    if (true_at(reply, "dry_run"))
        print_line("Nothing was changed");
}

/* 0 is refused, since it could be meant as none. */
static json_t *parse_count(const char *text)
{
    double count;
    if (strcmp(text, "default") == 0)
        return json_null();
    if (strcmp(text, "all") == 0)
        return json_integer(0);
    bool ok = parse_number(text, &count) && count >= 1 && count <= MAX_VERSION_NUMBER &&
              count == floor(count);
    return ok ? json_integer((json_int_t)count) : NULL;
}

bool run_keep(struct invocation *invocation, struct error *err)
{
    const char *glob = operand(invocation, 0), *text = operand(invocation, 1);
    if (!glob)
        return present(invocation, client_get(invocation->client, "/admin/retention", NULL, err),
                       print_rules);
    if (!name_check(glob, NULL, err))
        return false;
    json_t *count = text ? parse_count(text) : NULL;
    if (!count)
        return fail_usage(invocation, err,
                          "say how many versions '%s' keeps: a number from 1, all, or default",
                          glob);
    json_t *body = arguments_of(invocation, NULL, NULL);
    json_put(body, "rules", json_pack("{s:o}", glob, count));
    json_put(body, "dry_run", json_boolean(invocation->options[OPTION_DRY_RUN]));
    return present(invocation, client_post(invocation->client, "/admin/retention", body, err),
                   print_change);
}
