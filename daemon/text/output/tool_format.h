/* tool_format.h - how each family of models writes a call, and the grammar that forces one.
 */
#pragma once

#include "base/json/json.h"
#include "text/chat/chat.h"
#include "text/grammar/grammar.h"
#include "text/grammar/schema/notation.h"

/* For --tool-call-parser, with vLLM's names. */
#define TOOL_FORMAT_NAMES                                                                   \
    "auto|hermes|mistral|llama3_json|qwen3_xml|qwen3_coder|gemma4|openai|granite|granite4|" \
    "phi4_mini_json"

struct tool_format {
    const char *clue;   /* what a template that teaches it holds */
    const char *marker; /* starts the calls; "" if a reply is either calls or text */
    const char *closer; /* may follow a call; or "" */
    const char *filler; /* other bytes that may lie between calls */

    /* Another spelling of the marker, which differs from its second byte on; or NULL. */
    const char *other_marker;

    /* A call is a JSON object with a name, and with its arguments under this key. */
    const char *arguments;

    /* Or, if that is NULL, it is a name between these two, and then arguments in the notation. */
    const char *name_start, *name_end;
    enum notation notation;
    bool has_channels;           /* channels.h reads it, and the marker is in a message's header */
    bool short_ids;              /* its template takes only ids of nine letters and digits */
    const char *const *specials; /* that it may have beside the marker; NULL, or ends with NULL */

    /* Forced calls are laid out with these. Those in JSON leave out a marker that is special. */
    const char *open, *before, *after, *separator, *close;
};

/* The format that `named` counts to in TOOL_FORMAT_NAMES. For "auto" it is the one that the
 * template teaches, or NULL. The chat may be NULL. */
const struct tool_format *tool_format_choose(uint32_t named, const struct chat *chat);

/* Bare JSON, for forcing calls from a model that knows no format. */
const struct tool_format *tool_format_plain(void);

/* Appends a message's `tool_calls` as the model would write them, for a template that leaves them
 * out. Unless the format has calls in JSON, the plain one is used. */
void tool_format_write_calls(const struct tool_format *format, const json_t *calls,
                             struct buffer *out);

/* A GRAMMAR_LIST for calls to the tools, or only to the one with that name. */
struct grammar_source tool_format_grammar(const struct tool_format *format, const json_t *tools,
                                          const char *name, bool several);

/* A GRAMMAR_LIST for either an answer that satisfies the schema, or calls that start with the
 * marker, which can't be empty. Only the arguments of strict tools follow their schemas. */
struct grammar_source tool_format_answer_grammar(const struct tool_format *format,
                                                 const json_t *tools, const json_t *schema,
                                                 bool several);

bool tool_is_strict(const json_t *tool);

/* Whether any of the tools has `strict: true`. */
bool tools_have_strict(const json_t *tools);

/* A GRAMMAR_MARKED: any text, in which whatever the parser would take for a call is
 * one to one of the tools, with arguments that fit its schema if it is strict. */
struct grammar_source tool_format_strict_grammar(const struct tool_format *format,
                                                 const json_t *tools);

/* The tool with that name, or NULL. */
const json_t *tools_find(const json_t *tools, const char *name);
