/* value.h - the values of a template, which behave as Python's do.
 *
 * They are passed by value and point into the run's memory or the caller's JSON. Only a namespace
 * and a loop change once they are built, so all others may share their parts.
 */
#pragma once

#include "base/json/json.h"
#include "text/jinja/run.h"

enum value_kind {
    VALUE_UNDEFINED, /* `text` says what was looked for */
    VALUE_NONE,
    VALUE_BOOL, /* `integer` is 0 or 1 */
    VALUE_INTEGER,
    VALUE_WIDE_INTEGER, /* beyond 64 bits: `text` has its digits, and it takes no arithmetic */
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN,
};

/* Python types that differ from a string or a list in some small way. */
enum value_flavor {
    FLAVOR_PLAIN,
    FLAVOR_MARKUP,    /* a string marked safe: it escapes what is added to it */
    FLAVOR_TUPLE,     /* prints in round brackets */
    FLAVOR_GENERATOR, /* true even when empty */
};

struct list {
    struct value *items;
    size_t count;
    size_t capacity;
};

/* In the order of insertion. Dicts in chats are small, so a search goes through all keys. */
struct dict {
    struct list keys;
    struct list values;
};

struct loop {
    struct list items;
    size_t index;
    unsigned depth;          /* from 0, in a recursive loop */
    const struct node *node; /* with `scope`, what a call of a recursive loop runs again */
    struct scope *scope;
    struct value *watched; /* the last arguments of loop.changed, or NULL */
};

struct value {
    enum value_kind kind;
    enum value_flavor flavor;
    union {
        struct {
            struct span text;
            struct room *room; /* spare bytes after the text; see text_concatenate */
        };
        int64_t integer;
        double real;
        struct list list;
        struct dict *dict; /* of a namespace too */
        struct loop *loop;
        struct {
            const struct node *macro;
            struct scope *closure;
        };
        struct {
            const struct builtin *builtin;
            const struct value *receiver; /* of a method; else NULL */
        };
    };
};

struct value value_undefined(struct span name);
struct value value_none(void);
struct value value_bool(bool truth);
struct value value_integer(int64_t integer);
struct value value_float(double real);
struct value value_string(struct span text);
struct value value_list(struct list list, enum value_flavor flavor);
struct value value_new_dict(struct run *run);
struct value value_from_json(struct run *run, const json_t *json);

void list_add(struct run *run, struct list *list, struct value item);

/* NULL when absent. */
struct value *dict_find(struct run *run, const struct dict *dict, struct value key);
void dict_put(struct run *run, struct dict *dict, struct value key, struct value value);
struct list dict_pairs(struct run *run, const struct dict *dict);

/* Python's name for the type. */
const char *value_type(struct value value);

/* Booleans count as integers, and integers as numbers. A wide integer is only a number. */
bool value_is_integer(struct value value);
bool value_is_number(struct value value);

/* Undefined or none, as an argument that was left out is. */
bool value_is_unset(struct value value);

bool value_is_true(struct value value);
bool value_equal(struct run *run, struct value a, struct value b);

/* Negative, zero or positive. Fails on values that have no order. */
int value_compare(struct run *run, struct value a, struct value b);

/* Fails, saying what was `wanted`, or that the value is undefined. */
_Noreturn void value_refuse(struct run *run, struct value value, const char *wanted);

/* Each fails on another type. */
int64_t value_as_integer(struct run *run, struct value value);
double value_as_float(struct run *run, struct value value);
struct span value_as_text(struct run *run, struct value value);

/* What a loop goes over: items, keys or characters. Don't add to the result. */
struct list value_items(struct run *run, struct value value);

/* The items, stably ordered by their keys. */
struct list list_sorted(struct run *run, struct list items, struct list keys, bool reverse);
