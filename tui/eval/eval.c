/* eval.c - `loractl eval`, and `promote --if-better`. */
#include "tui/eval/eval.h"

#include <stdlib.h>

#include "base/text/cstring.h"
#include "tui/client/reply.h"
#include "tui/commands/runners.h"
#include "tui/eval/data.h"
#include "tui/eval/evaluation.h"
#include "tui/eval/report.h"

#define DEFAULT_ROWS_AT_ONCE 8

static bool read_order(struct invocation *invocation, enum option file,
                       struct evaluation_order *order, struct error *err)
{
    json_t *const *options = invocation->options;
    int64_t at_once = DEFAULT_ROWS_AT_ONCE;
    if (options[OPTION_CONCURRENCY] && (!json_as_integer(options[OPTION_CONCURRENCY], &at_once) ||
                                        at_once < 1 || at_once > MOST_ROWS_AT_ONCE))
        return fail_usage(invocation, err, "--concurrency takes a whole number from 1 to %d",
                          MOST_ROWS_AT_ONCE);
    *order = (struct evaluation_order){.path = json_string_value(options[file]),
                                       .generates = options[OPTION_GENERATE],
                                       .max_tokens = options[OPTION_MAX_TOKENS],
                                       .rows_at_once = at_once,
                                       .margin = json_number_value(options[OPTION_MARGIN])};
    if (!order->path)
        return fail_usage(invocation, err, "give the data with --%s FILE", option_rows[file].name);
    return order->margin >= 0 || fail_usage(invocation, err, "--margin can't be negative");
}

static bool put_base_first(struct client *client, json_t *names, struct error *err)
{
    json_t *status = client_get(client, "/admin/status", NULL, err);
    bool ok = status && json_array_insert_new(names, 0, json_text(text_at(status, "model"))) == 0;
    json_decref(status);
    return ok;
}

bool run_eval(struct invocation *invocation, struct error *err)
{
    struct evaluation_order order;
    if (!read_order(invocation, OPTION_DATA, &order, err))
        return false;
    if (!invocation->operand_count && !invocation->options[OPTION_BASE])
        return fail_usage(invocation, err, "name a version to evaluate, or give --base");
    json_t *names = operands_json(invocation, 0);
    order.names = names;
    bool ok =
        (!invocation->options[OPTION_BASE] || put_base_first(invocation->client, names, err)) &&
        present(invocation, evaluate(invocation->client, &order, err), print_evaluation);
    json_decref(names);
    return ok;
}

/* ---- promote --if-better */

/* Returns the live version and the one to promote, or NULL. */
static json_t *find_rivals(const struct invocation *invocation, json_t *body, struct error *err)
{
    const char *target = text_at(body, "name");
    json_t *adapter =
        client_get(invocation->client, "/admin/adapter", json_pack("{s:s}", "name", target), err);
    if (!adapter)
        return NULL;
    const char *name = text_at(adapter, "name");
    long long live = integer_at(adapter, "version");
    json_t *rivals = json_pack("[o, s]", json_sprintf("%s@%lld", name, live), target);
    err->code = ERR_NONE;
    if (!strchr(target, '@'))
        error_set(err, ERR_INVALID, "", "say which version to promote, as %s@NUMBER", name);
    else if (!live)
        error_set(err, ERR_CONFLICT, "",
                  "'%s' has no live version to compare with; promote it without --if-better", name);
    else if (json_equal(json_array_get(rivals, 0), json_array_get(rivals, 1)))
        error_set(err, ERR_CONFLICT, "", "%s is the live version already", target);
    else if (json_field(body, "expected_version") &&
             number_at(body, "expected_version") != (double)live)
        error_set(err, ERR_CONFLICT, "",
                  "'%s' has moved from version %g to %lld; nothing was changed", name,
                  number_at(body, "expected_version"), live);
    json_put(body, "expected_version", json_integer(live));
    json_decref(adapter);
    if (!err->code)
        return rivals;
    json_decref(rivals);
    return NULL;
}

static bool judge(const json_t *report, double margin, struct error *err)
{
    const json_t *comparison = json_array_get(json_field(report, "comparisons"), 0);
    const char *name = text_at(comparison, "name"), *live = text_at(comparison, "reference");
    long long rows = integer_at(report, "rows");
    if (text_is(comparison, "verdict", "better") || text_is(comparison, "verdict", "within_margin"))
        return true;
    if (text_is(comparison, "verdict", "too_few_rows"))
        return fail(err, ERR_CONFLICT,
                    "%s was not promoted: %lld row%s is too little data, and it takes at least %d "
                    "different ones",
                    name, rows, plural(rows), FEWEST_ROWS);
    return fail(err, ERR_CONFLICT,
                "%s was not promoted: its %s less that of %s is between %+.4f and %+.4f, which "
                "does not show it to be better%s",
                name, text_at(comparison, "metric"), live, number_at(comparison, "low"),
                number_at(comparison, "high"), margin > 0 ? ", or within the margin" : "");
}

bool check_if_better(struct invocation *invocation, json_t *body, json_t **evidence,
                     struct error *err)
{
    struct evaluation_order order;
    *evidence = NULL;
    if (!invocation->options[OPTION_IF_BETTER])
        return !invocation->options[OPTION_MARGIN] ||
               fail_usage(invocation, err, "--margin needs --if-better FILE");
    const json_t *share = invocation->options[OPTION_SHARE];
    if (share && (json_number_value(share) <= 0 || json_number_value(share) > 1))
        return fail_usage(invocation, err,
                          "with --if-better, --share must be above 0 and at most 1");
    json_t *rivals = read_order(invocation, OPTION_IF_BETTER, &order, err)
                         ? find_rivals(invocation, body, err)
                         : NULL;
    order.names = rivals;
    json_t *report = rivals ? evaluate(invocation->client, &order, err) : NULL;
    json_decref(rivals);
    if (!report)
        return false;

    bool passed = judge(report, order.margin, err);
    json_put(report, "promoted", json_boolean(passed));
    json_object_set(body, "name",
                    json_field(json_array_get(json_field(report, "versions"), 1), "name"));
    if (passed && invocation->options[OPTION_JSON])
        *evidence = report;
    else
        present(invocation, report, print_evaluation);
    return passed;
}
