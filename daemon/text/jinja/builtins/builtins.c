#include "text/jinja/builtins/builtins.h"

#include <string.h>

/* What a call costs beyond its function's own work, the search of a table included. */
#define CALL_STEPS 8

const struct builtin *find_builtin(const struct builtin *table, struct span name)
{
    for (; table->name && name.length > 0; table++)
        if (table->name[0] == name.data[0] && span_is(name, table->name))
            return table;
    return NULL;
}

const struct builtin *find_filter(struct span name)
{
    const struct builtin *filter = find_builtin(jinja_text_filters, name);
    return filter ? filter : find_builtin(jinja_list_filters, name);
}

const struct builtin *require_filter(struct run *run, struct span name)
{
    const struct builtin *filter = find_filter(name);
    if (!filter)
        run_fail(run, ERR_UNSUPPORTED, "the filter '%.*s' is not supported", SPAN_ARGS(name));
    return filter;
}

const struct builtin *require_test(struct run *run, struct span name)
{
    const struct builtin *test = find_builtin(jinja_tests, name);
    if (!test)
        run_fail(run, ERR_UNSUPPORTED, "the test '%.*s' is not supported", SPAN_ARGS(name));
    return test;
}

static size_t parameter_index(struct run *run, const struct builtin *builtin, struct span name)
{
    for (size_t i = 0; i < PARAMETER_LIMIT && builtin->parameters[i]; i++)
        if (span_is(name, builtin->parameters[i]))
            return i;
    run_fail(run, ERR_UNSUPPORTED, "the argument '%.*s' of '%s' is not supported", SPAN_ARGS(name),
             builtin->name);
}

static void bind_arguments(struct call *call, const struct builtin *builtin)
{
    for (size_t i = 0; i < PARAMETER_LIMIT && builtin->parameters[i]; i++)
        call->argument[i] = value_undefined(span_of(builtin->parameters[i]));
    for (size_t i = 0; i < call->all.positional.count; i++) {
        if (i == PARAMETER_LIMIT || !builtin->parameters[i])
            run_fail(call->run, ERR_UNSUPPORTED,
                     "'%s' with more than %zu arguments is not supported", builtin->name, i);
        call->argument[i] = call->all.positional.items[i];
    }
    const struct dict *keywords = &call->all.keywords;
    for (size_t i = 0; i < keywords->keys.count; i++)
        call->argument[parameter_index(call->run, builtin, keywords->keys.items[i].text)] =
            keywords->values.items[i];
}

struct value call_builtin(struct run *run, const struct builtin *builtin, struct value self,
                          struct arguments arguments)
{
    struct call call = {.run = run, .self = self, .all = arguments, .variant = builtin->variant};
    if (!builtin->parameters[0] || strcmp(builtin->parameters[0], "*") != 0)
        bind_arguments(&call, builtin);
    run_spend(run, CALL_STEPS);
    run_enter(run);
    struct value result = builtin->function(&call);
    run_leave(run);
    return result;
}

int64_t integer_argument(const struct call *call, size_t index, int64_t fallback)
{
    struct value argument = call->argument[index];
    return value_is_unset(argument) ? fallback : value_as_integer(call->run, argument);
}
