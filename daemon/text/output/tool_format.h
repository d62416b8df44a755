/* tool_format.h - how each family of models writes a call, and the grammar that forces one.
 *
 * In all of them a call is a JSON object with a name and arguments. They differ in what surrounds
 * it.
 */
#pragma once

#include "base/json/json.h"
#include "text/chat/chat.h"

/* For --tool-call-parser, with vLLM's names. */
#define TOOL_FORMAT_NAMES "auto|hermes|mistral|llama3_json"

struct tool_format {
    const char *clue;      /* what a template that teaches it holds */
    const char *marker;    /* starts the calls; "" if a reply is either calls or text */
    const char *closer;    /* may follow a call; or "" */
    const char *filler;    /* other bytes that may lie between calls */
    const char *arguments; /* the key that it uses for them */
    bool short_ids;        /* its template takes only ids of nine letters and digits */

    /* Forced calls are laid out with these. They leave out a marker that is a special token. */
    const char *open, *before, *after, *separator, *close;
};

/* The format that `named` counts to in TOOL_FORMAT_NAMES. For "auto" it is the one that the
 * template teaches, or NULL. The chat may be NULL. */
const struct tool_format *tool_format_choose(uint32_t named, const struct chat *chat);

/* Bare JSON, for forcing calls from a model that knows no format. */
const struct tool_format *tool_format_plain(void);

/* The source of a GRAMMAR_LIST for calls to the tools, or only to the one with that name. */
json_t *tool_format_grammar(const struct tool_format *format, const json_t *tools, const char *name,
                            bool several);

/* Whether any of the tools has `strict: true`. */
bool tools_have_strict(const json_t *tools);

/* The source of a GRAMMAR_MARKED: any text, in which whatever the parser would take for a call is
 * one to one of the tools, with arguments that fit its schema if it is strict. */
json_t *tool_format_strict_grammar(const struct tool_format *format, const json_t *tools);

/* The tool with that name, or NULL. */
const json_t *tools_find(const json_t *tools, const char *name);
