/* translation.h - for dialects that are read by rewriting their body as that of a chat completion.
 *
 * The rewrite starts from a copy, so a field that chat knows, such as `seed` or `cache_salt`, works
 * in every such dialect. Messages are then checked and normalised in one place for all of them.
 */
#pragma once

#include "api/dialects/unsupported.h"
#include "api/generation/inference.h"
#include "api/generation/request.h"

/* ---- Fields */

/* The member as a string that holds no NUL, which must be there. */
bool translation_need_string(const json_t *object, const char *key, const char **out,
                             struct error *err);

/* The member, which must be an object if it is set. */
bool translation_read_object(const json_t *object, const char *key, const json_t **out,
                             struct error *err);

/* Whether the value is this string. */
bool translation_is(const json_t *value, const char *word);

/* A chat tool from the `name`, `description` and `strict` of this one, and the schema under
 * `schema_key`. It is appended to `tools`. */
bool translation_add_tool(json_t *tools, const json_t *tool, const char *schema_key,
                          struct error *err);

/* ---- The chat body */

#define MAX_RENAMED_FIELDS 8

struct translation {
    json_t *chat;

    /* The rest is private. */
    struct {
        const char *chat, *own;
    } renamed[MAX_RENAMED_FIELDS];
    size_t renamed_count;
    json_t *messages;
    json_t *turn;            /* the last message, while more may join it */
    struct buffer reasoning; /* of that message */
};

struct translation translation_start(const json_t *body);

/* Sets a chat field from the dialect's own, which errors then name. Takes the value, and does
 * nothing for NULL. Fails if the body has both. */
bool translation_set(struct translation *translation, const char *chat_name, const char *own_name,
                     json_t *value, struct error *err);

/* Replaces the body's `tools` with what `read` appends for each. */
typedef bool tool_reader(json_t *tools, const json_t *tool, struct error *err);
bool translation_read_tools(struct translation *translation, tool_reader *read, struct error *err);

/* Goes on with the last message if it has this role, and otherwise starts one. */
void translation_turn(struct translation *translation, const char *role);
void translation_end_turn(struct translation *translation);

/* These add to that message. Its texts become lines. Arguments are an object, or JSON in a string.
 */
void translation_add_text(struct translation *translation, const json_t *text);
void translation_add_reasoning(struct translation *translation, const json_t *text);
void translation_add_call(struct translation *translation, const char *id, const char *name,
                          const json_t *arguments);

/* Starts the message that holds a call's result. */
void translation_start_result(struct translation *translation, const char *call_id);

/* Ends the last message, puts them all in the chat body, and returns them. */
json_t *translation_end_messages(struct translation *translation);

/* Reads the chat body, and refuses what only a chat completion can carry back. */
bool translation_parse(const struct translation *translation, struct generation_request *request,
                       struct error *err);

/* Or counts its prompt instead: a new {input_tokens}, or NULL. */
json_t *translation_count_tokens(struct translation *translation, const struct inference *inference,
                                 const struct caller *caller, struct error *err);
void translation_free(struct translation *translation);

/* ---- Streams */

/* Appends a server-sent event that is named after its `type`, and takes the reference. */
void translation_write_event(struct buffer *out, json_t *event);
