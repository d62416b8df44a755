/* tests.c - what may follow "is". */
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/operators.h"

#define KIND(name) (1 << VALUE_##name)

/* Jinja's undefined value can be iterated over and called, as far as these tests can tell. */
#define SEQUENCES (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(DICT))
#define CALLABLES (KIND(UNDEFINED) | KIND(MACRO) | KIND(BUILTIN))

/* The variant is the set of kinds that pass. */
static struct value test_kind(const struct call *call)
{
    return value_bool(call->variant & (1 << call->self.kind));
}

static struct value test_boolean(const struct call *call)
{
    return value_bool(call->self.kind == VALUE_BOOL && call->self.integer == call->variant);
}

static struct value test_operation(const struct call *call)
{
    return operate(call->run, call->variant, call->self, call->argument[0]);
}

static struct value leaves_remainder(const struct call *call, struct value divisor, int remainder)
{
    struct value actual = operate(call->run, OP_REMAINDER, call->self, divisor);
    return operate(call->run, OP_EQUAL, actual, value_integer(remainder));
}

static struct value test_parity(const struct call *call)
{
    return leaves_remainder(call, value_integer(2), call->variant);
}

static struct value test_divisible(const struct call *call)
{
    return leaves_remainder(call, call->argument[0], 0);
}

/* Templates use it with true, false and none, for which identity is equality within one type. */
static struct value test_same(const struct call *call)
{
    return value_bool(call->self.kind == call->argument[0].kind &&
                      value_equal(call->run, call->self, call->argument[0]));
}

const struct builtin jinja_tests[] = {
    {"defined", test_kind, ~KIND(UNDEFINED), {0}},
    {"undefined", test_kind, KIND(UNDEFINED), {0}},
    {"none", test_kind, KIND(NONE), {0}},
    {"boolean", test_kind, KIND(BOOL), {0}},
    {"integer", test_kind, KIND(INTEGER) | KIND(WIDE_INTEGER), {0}},
    {"float", test_kind, KIND(FLOAT), {0}},
    {"number", test_kind, KIND(BOOL) | KIND(INTEGER) | KIND(WIDE_INTEGER) | KIND(FLOAT), {0}},
    {"string", test_kind, KIND(STRING), {0}},
    {"mapping", test_kind, KIND(DICT), {0}},
    {"sequence", test_kind, SEQUENCES, {0}},
    {"iterable", test_kind, SEQUENCES, {0}},
    {"callable", test_kind, CALLABLES, {0}},
    {"true", test_boolean, true, {0}},
    {"false", test_boolean, false, {0}},
    {"even", test_parity, 0, {0}},
    {"odd", test_parity, 1, {0}},
    {"divisibleby", test_divisible, 0, {"num"}},
    {"sameas", test_same, 0, {"other"}},
    {"in", test_operation, OP_IN, {"seq"}},
    {"==", test_operation, OP_EQUAL, {"other"}},
    {"eq", test_operation, OP_EQUAL, {"other"}},
    {"equalto", test_operation, OP_EQUAL, {"other"}},
    {"!=", test_operation, OP_NOT_EQUAL, {"other"}},
    {"ne", test_operation, OP_NOT_EQUAL, {"other"}},
    {"<", test_operation, OP_LESS, {"other"}},
    {"lt", test_operation, OP_LESS, {"other"}},
    {"lessthan", test_operation, OP_LESS, {"other"}},
    {"<=", test_operation, OP_LESS_OR_EQUAL, {"other"}},
    {"le", test_operation, OP_LESS_OR_EQUAL, {"other"}},
    {">", test_operation, OP_GREATER, {"other"}},
    {"gt", test_operation, OP_GREATER, {"other"}},
    {"greaterthan", test_operation, OP_GREATER, {"other"}},
    {">=", test_operation, OP_GREATER_OR_EQUAL, {"other"}},
    {"ge", test_operation, OP_GREATER_OR_EQUAL, {"other"}},
    {0},
};
