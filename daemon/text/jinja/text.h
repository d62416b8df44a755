/* text.h - Python's string operations, which filters, methods and operators share. */
#pragma once

#include "text/jinja/value.h"

enum side {
    SIDE_LEFT = 1,
    SIDE_RIGHT = 2,
    SIDE_BOTH = SIDE_LEFT | SIDE_RIGHT,
};

enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZED,
    CASE_TITLE,       /* str.title: a word starts after anything but a letter */
    CASE_TITLE_WORDS, /* the title filter: after a space, a hyphen or an opening bracket */
};

struct span text_strip_space(struct span text, enum side side);

/* Strips white space if `characters` is unset. */
struct span text_strip(struct run *run, struct span text, struct value characters, enum side side);

/* span_find, paid for. */
size_t text_find(struct run *run, struct span text, size_t from, struct span wanted);

/* A negative `limit` means none. An unset separator means runs of white space. */
struct list text_split(struct run *run, struct span text, struct value separator, int64_t limit);
struct span text_replace(struct run *run, struct span text, struct span old, struct span new,
                         int64_t limit);
struct list text_lines(struct run *run, struct span text);

struct span text_join(struct run *run, struct list items, struct span separator);
struct span text_repeat(struct run *run, struct span text, int64_t times);
struct span text_recase(struct run *run, struct span text, enum letter_case letter_case);

/* Of two string values. Adding to one string again and again takes linear time and memory. */
struct value text_concatenate(struct run *run, struct value left, struct value right);

/* The value as markup, with HTML's special characters escaped unless it is markup already. */
struct value text_escape(struct run *run, struct value value);

/* format % values, for %s, %r, %d and %%. */
struct span text_percent_format(struct run *run, struct span format, struct list values);
