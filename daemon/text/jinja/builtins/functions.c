/* functions.c - the global functions: Jinja's, and the two that transformers adds. */
#include <time.h>

#include "base/text/utf8.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

/* As in Jinja's sandbox. */
#define RANGE_LIMIT 100000

static struct value function_range(const struct call *call)
{
    struct run *run = call->run;
    bool has_start = call->all.positional.count > 1;
    int64_t next = has_start ? value_as_integer(run, call->argument[0]) : 0;
    int64_t stop = value_as_integer(run, call->argument[has_start]);
    int64_t step = integer_argument(call, 2, 1);
    if (step == 0)
        run_fail(run, ERR_INVALID, "a range's step cannot be zero");
    struct list numbers = {0};
    while (step > 0 ? next < stop : next > stop) {
        if (numbers.count == RANGE_LIMIT)
            run_fail(run, ERR_TOO_LARGE, "a range has more than %d items", RANGE_LIMIT);
        list_add(run, &numbers, value_integer(next));
        if (__builtin_add_overflow(next, step, &next))
            break;
    }
    return value_list(numbers, FLAVOR_PLAIN);
}

static void put_pairs(struct run *run, struct dict *dict, struct list pairs)
{
    for (size_t i = 0; i < pairs.count; i++)
        dict_put(run, dict, get_item(run, pairs.items[i], value_integer(0)),
                 get_item(run, pairs.items[i], value_integer(1)));
}

/* The variant is the kind: a dict or a namespace. */
static struct value function_mapping(const struct call *call)
{
    struct run *run = call->run;
    struct value mapping = value_new_dict(run);
    mapping.kind = call->variant;
    for (size_t i = 0; i < call->all.positional.count; i++) {
        struct value source = call->all.positional.items[i];
        put_pairs(run, mapping.dict,
                  source.kind == VALUE_DICT ? dict_pairs(run, source.dict)
                                            : value_items(run, source));
    }
    put_pairs(run, mapping.dict, dict_pairs(run, &call->all.keywords));
    return mapping;
}

static struct value function_raise_exception(const struct call *call)
{
    struct span message = value_to_string(call->run, call->argument[0]).text;
    call->run->line = 0; /* the message is meant for the client, who doesn't see the template */
    run_fail(call->run, ERR_INVALID, "%.*s", SPAN_ARGS(message));
}

static struct value function_strftime_now(const struct call *call)
{
    enum {
        CLOCK_STEPS = 256
    };
    struct run *run = call->run;
    run_spend(run, CLOCK_STEPS);
    size_t begin = capture_begin(run);
    emit(run, value_as_text(run, call->argument[0]));
    struct span format = capture_end(run, begin);

    time_t now = time(NULL);
    struct tm local;
    char text[256];
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral" /* strftime takes no arguments to misread */
    size_t length = strftime(text, sizeof text, format.data, localtime_r(&now, &local));
#pragma GCC diagnostic pop
    if ((length == 0 && format.length > 0) || !utf8_is_valid(text, length))
        run_fail(run, ERR_INVALID, "strftime_now cannot use the format '%.*s'", SPAN_ARGS(format));
    emit(run, (struct span){text, length});
    return value_string(capture_end(run, begin));
}

const struct builtin jinja_functions[] = {
    {"dict", function_mapping, VALUE_DICT, {"*"}},
    {"namespace", function_mapping, VALUE_NAMESPACE, {"*"}},
    {"raise_exception", function_raise_exception, 0, {"message"}},
    {"range", function_range, 0, {"start", "stop", "step"}},
    {"strftime_now", function_strftime_now, 0, {"format"}},
    {0},
};
