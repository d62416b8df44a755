/* table.h - every option, declared once. Parsing, ranges and --help all follow from it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum option_kind {
    OPTION_SWITCH, /* bool */
    OPTION_TEXT,   /* char * */
    OPTION_LIST,   /* struct text_list */
    OPTION_TEXTS,  /* struct text_list, but a repeat replaces it, and its variable is one value */
    OPTION_CHOICE, /* uint32_t: which of the operand's words, as in "auto|dummy" */
    OPTION_COUNT,  /* uint32_t */
    OPTION_NUMBER, /* double */
    OPTION_SIZE,   /* uint64_t */
};

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): in the order that a row is read. */
struct option_row {
    const char *name;
    const char *operand;
    enum option_kind kind;
    size_t offset;        /* in struct options */
    const char *fallback; /* the default, as a user would write it; or NULL */
    const char *help;
    double lowest;
    double highest;
    const char *heading; /* starts a section of the help */
    bool plan_only;
    bool not_in_environment;
};

static inline bool option_takes_several(const struct option_row *row)
{
    return row->kind == OPTION_LIST || row->kind == OPTION_TEXTS;
}

struct option_variable {
    char name[64];
};

/* LORAD_POOL_SIZE for --pool-size. */
struct option_variable option_variable(const struct option_row *row);

extern const struct option_row option_rows[];
extern const size_t option_row_count;
