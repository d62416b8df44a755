/* command.h - what a command is, and what it is given. commands.c has the tables. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "tui/client/client.h"

enum option {
    OPTION_SOCKET, /* every command has those up to OPTION_HELP */
    OPTION_URL,
    OPTION_ADMIN_KEY,
    OPTION_CACERT,
    OPTION_JSON,
    OPTION_VERSION,
    OPTION_HELP,

    OPTION_FILTER,
    OPTION_SORT,
    OPTION_REVERSE,
    OPTION_LIMIT,
    OPTION_FOLLOW,
    OPTION_ASCII,
    OPTION_NO_MOUSE,
    OPTION_NO_PROMOTE,
    OPTION_RECURSIVE,
    OPTION_IGNORE_KEY,
    OPTION_LABELS,
    OPTION_MULTI_LABEL,
    OPTION_SHARE,
    OPTION_GUARD,
    OPTION_NO_GUARD,
    OPTION_EXPECT,
    OPTION_TO,
    OPTION_TIMEOUT,
    OPTION_DRY_RUN,
    OPTION_PRUNE,
    OPTION_FORCE,
    OPTION_ADAPTERS,
    OPTION_MAX_CONCURRENT,
    OPTION_TOKENS_PER_MINUTE,
    OPTION_BY,
    OPTION_SINCE,
    OPTION_UNTIL,
    OPTION_KEY,
    OPTION_CSV,
    OPTION_SYSTEM,
    OPTION_MAX_TOKENS,
    OPTION_TEMPERATURE,
    OPTION_BASE,
    OPTION_POPULARITY,
    OPTION_ZIPF_EXPONENT,
    OPTION_CONCURRENCY,
    OPTION_RATE,
    OPTION_PROMPT_TOKENS,
    OPTION_OUTPUT_TOKENS,
    OPTION_DURATION,
    OPTION_REQUESTS,
    OPTION_SEED,
    OPTION_DATA,
    OPTION_GENERATE,
    OPTION_IF_BETTER,
    OPTION_MARGIN,
    OPTION_COUNT,
};

enum value_kind {
    VALUE_NONE,
    VALUE_TEXT,
    VALUE_TEXTS, /* it may be repeated */
    VALUE_NUMBER,
};

struct option_row { /* NOLINT(clang-analyzer-optin.performance.Padding): in the table's order */
    const char *name;
    enum value_kind kind;
    const char *value_name;
    const char *help;
    const char *key; /* the admin API's argument that it stands for, if any */
    char letter;
};

#define WITH(option) ((uint64_t)1 << OPTION_##option)
#define ANY SIZE_MAX

struct invocation {
    const struct command *command; /* NULL when none was named */
    char **operands;
    size_t operand_count;
    json_t *options[OPTION_COUNT]; /* NULL, or true, a string, an array or a number */
    struct address address;
    struct client *client;
    bool misused; /* the error is one of usage */
};

typedef bool command_runner(struct invocation *invocation, struct error *err);

struct command {
    const char *name;
    const char *operands;
    size_t fewest, most;
    uint64_t options;
    command_runner *run;
    const char *summary;
    const char *examples; /* lines, without the "loractl " before each */
    const char *heading;  /* of the group that it starts, in the help */
};

extern const struct option_row option_rows[OPTION_COUNT];
extern const struct command commands[];
extern const size_t command_count;

/* ---- command_line.c */

/* `arguments` follow the program's name and end with NULL. Free it after a failure too. */
bool invocation_parse(char **arguments, struct invocation *out, struct error *err);
void invocation_free(struct invocation *invocation);

#define fail_usage(invocation, err, ...) \
    ((invocation)->misused = true, fail(err, ERR_INVALID, __VA_ARGS__))

/* A finite number, and nothing after it. */
bool parse_number(const char *text, double *out);

/* ---- help.c. With NULL, the list of commands. */

void print_help(const struct command *command);

/* ---- command.c: what most commands do */

/* NULL when there are not that many. */
const char *operand(const struct invocation *invocation, size_t index);

/* New JSON: the API's arguments for the options given, and `text` under `key` unless it is NULL. */
json_t *arguments_of(const struct invocation *invocation, const char *key, const char *text);

/* The operands from `first` on, as a new array. */
json_t *operands_json(const struct invocation *invocation, size_t first);

/* Prints a reply, as JSON under --json. Takes the reference, and is false for NULL. */
bool present(const struct invocation *invocation, json_t *reply,
             void (*print)(const json_t *reply));

/* The same for one member of it. */
bool present_member(const struct invocation *invocation, json_t *reply, const char *key,
                    void (*print)(const json_t *member));

/* From now on the first Ctrl-C only sets this flag, so that the command can tidy up. */
const atomic_bool *catch_interrupt(void);
