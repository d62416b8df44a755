/* dialog.h - what is open over the view, and the action that it may lead to. */
#pragma once

#include "base/json/json.h"

/* One change, with its target fixed. It is sent at most once. */
struct action {
    const char *path;
    json_t *arguments;
    char *source; /* of an import; a folder is uploaded first */
    json_t *form; /* what was typed to ask for an import */
    char *doing;  /* "Pinning sql" */
    char *done;   /* "Pinned sql" */
    bool sent;
    struct action *next;
};

/* Takes the arguments. The verbs go before `what`. */
struct action *action_new(const char *path, json_t *arguments, const char *doing, const char *done,
                          const char *what);
void action_free(struct action *action);

enum dialog_kind {
    DIALOG_NONE,
    DIALOG_FILTER,
    DIALOG_SORT,
    DIALOG_HELP,
    DIALOG_DETAILS,
    DIALOG_VERSIONS,
    DIALOG_ADD,
    DIALOG_CONFIRM,
    DIALOG_EVICT,
    DIALOG_REMOVE,
    DIALOG_FRACTION,
    DIALOG_CANARY,
    DIALOG_COUNT,
};

/* What `choice` means in the add form. The first two are also fields. */
enum add_item {
    ADD_NAME,
    ADD_SOURCE,
    ADD_LIVE,
    ADD_ITEM_COUNT,
};

struct dialog {
    enum dialog_kind kind;
    json_t *target; /* the row as it was on opening, or an array of them */
    char *title;    /* with `lines`, the question and its consequences */
    json_t *lines;
    const char *consent;   /* the label of the button that says yes */
    struct action *action; /* what yes sends */
    struct buffer fields[ADD_LIVE];
    bool suggested;     /* the field holds a value that typing replaces */
    bool toggled;       /* evict to disk; add without going live; no guard */
    bool awaits_values; /* the daemon is yet to say what the field and the toggle start as */
    int choice;
    int scroll;
};

/* Closes what was open. Takes the reference to the target, which may be NULL. */
void dialog_open(struct dialog *dialog, enum dialog_kind kind, json_t *target);
void dialog_close(struct dialog *dialog);

void dialog_say(struct dialog *dialog, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

bool dialog_awaits_consent(const struct dialog *dialog);

/* The number in the fraction dialog, if it is one from 0 to 1. */
bool dialog_fraction(const struct dialog *dialog, double *out);
